"""Each optimizer's update of one parameter, as a function from the old tensors to the new ones.

A rule keeps three things apart, by how often they change:

    settings    decide which ops run, so that a change compiles again: is there momentum at all?
    numbers     are the same for every element, and may differ at each step: the rate over its bias correction
    update      is the work on tensors

The state has the names and shapes that PyTorch gives it, so that checkpoints pass between the two. `update` gets
float32 in place of fp16 and bf16, and its results are rounded once, as in PyTorch's fused optimizers.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from refcompiler import torch_internals as internals

Group = Mapping[str, Any]  # one of `optimizer.param_groups`
Tensors = dict[str, Tensor]

PARAMETER, GRADIENT, STEP = "parameter", "gradient", "step"

# All but the last only choose among PyTorch's implementations.
_OTHER_KEYS = {"capturable", "differentiable", "foreach", "fused", "maximize"}


@dataclass(frozen=True)
class Rule(abc.ABC):
    """Its fields are the settings."""

    maximize: bool
    decays: bool

    keys: ClassVar[tuple[str, ...]]  # the arguments of the optimizer that it implements

    @classmethod
    def implements(cls, defaults: Group) -> bool:
        """A later PyTorch may give an optimizer an argument that changes its algorithm."""
        return defaults.keys() <= {*cls.keys, *_OTHER_KEYS}

    @classmethod
    @abc.abstractmethod
    def of(cls, group: Group) -> Self: ...

    @abc.abstractmethod
    def hyperparameters(self, group: Group) -> dict[str, Any]:
        """What `numbers` needs of a group, each a float or a tensor with one element."""

    @abc.abstractmethod
    def numbers(self, given: Mapping[str, Any], count: Any) -> dict[str, Any]:
        """For the step that has this count, from 1. A fused or capturable optimizer gives tensors in place of floats.

        With no `step` in the state, the count is 1 while the state is new, and 2 ever after.
        """

    @abc.abstractmethod
    def state_names(self, parameter: Tensor) -> tuple[str, ...]: ...

    def new_state(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(parameter)

    @abc.abstractmethod
    def update(self, old: Tensors, n: Tensors) -> Tensors:
        """The new parameter and state, from the old ones and the gradient. `n` has the numbers."""


def _shared_settings(group: Group) -> tuple[bool, bool]:
    return bool(group.get("maximize")), _is_on(group["weight_decay"])


def _is_on(hyperparameter: Any) -> bool:
    """To read a tensor would wait for its device."""
    return isinstance(hyperparameter, Tensor) or hyperparameter != 0


def _picked(group: Group, *keys: str) -> dict[str, Any]:
    return {key: group[key] for key in keys}


@dataclass(frozen=True)
class SGD(Rule):
    has_momentum: bool
    nesterov: bool

    keys = "lr", "momentum", "dampening", "weight_decay", "nesterov"

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(*_shared_settings(group), _is_on(group["momentum"]), group["nesterov"])

    def hyperparameters(self, group: Group) -> dict[str, Any]:
        return _picked(group, "lr", "momentum", "dampening", "weight_decay")

    def numbers(self, given: Mapping[str, Any], count: Any) -> dict[str, Any]:
        # The first step copies the gradient into a buffer of zeros. As a factor, that needs no graph of its own.
        undamped = 1 - given["dampening"] * (count - 1)
        return _picked(given, "lr", "momentum", "weight_decay") | {"undamped": undamped}

    def state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.has_momentum else ()

    def new_state(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient)

    def update(self, old: Tensors, n: Tensors) -> Tensors:
        parameter, direction, new = old[PARAMETER], old[GRADIENT], {}
        if self.decays:
            direction = direction + n["weight_decay"] * parameter
        if self.has_momentum:
            velocity = new["momentum_buffer"] = old["momentum_buffer"] * n["momentum"] + n["undamped"] * direction
            direction = direction + n["momentum"] * velocity if self.nesterov else velocity
        return new | {PARAMETER: parameter - n["lr"] * direction}


@dataclass(frozen=True)
class Adam(Rule):
    """AdamW is Adam with `decoupled_weight_decay`."""

    decoupled: bool
    amsgrad: bool

    keys = "lr", "betas", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay"

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(*_shared_settings(group), group["decoupled_weight_decay"], group["amsgrad"])

    def hyperparameters(self, group: Group) -> dict[str, Any]:
        beta1, beta2 = group["betas"]
        return _picked(group, "lr", "eps", "weight_decay") | {"beta1": beta1, "beta2": beta2}

    def numbers(self, given: Mapping[str, Any], count: Any) -> dict[str, Any]:
        lr, beta1, beta2, decay = given["lr"], given["beta1"], given["beta2"], given["weight_decay"]
        return {
            "decay": 1 - lr * decay if self.decoupled else decay,
            "mean_weight": 1 - beta1,
            "beta2": beta2,
            "square_weight": 1 - beta2,
            "step_size": lr / (1 - beta1**count),
            "root_correction": (1 - beta2**count) ** 0.5,
            "eps": given["eps"],
        }

    def state_names(self, parameter: Tensor) -> tuple[str, ...]:
        usual = STEP, "exp_avg", "exp_avg_sq"
        return (*usual, "max_exp_avg_sq") if self.amsgrad else usual

    def update(self, old: Tensors, n: Tensors) -> Tensors:
        parameter, gradient = old[PARAMETER], old[GRADIENT]
        if self.decays and self.decoupled:
            parameter = parameter * n["decay"]
        elif self.decays:
            gradient = gradient + n["decay"] * parameter
        mean = torch.lerp(old["exp_avg"], gradient, n["mean_weight"])
        square = old["exp_avg_sq"] * n["beta2"] + n["square_weight"] * gradient * gradient
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = new["max_exp_avg_sq"] = torch.maximum(old["max_exp_avg_sq"], square)
        scale = square.sqrt() / n["root_correction"] + n["eps"]
        return new | {PARAMETER: parameter - n["step_size"] * mean / scale}


@dataclass(frozen=True)
class RMSprop(Rule):
    has_momentum: bool
    centered: bool

    keys = "lr", "alpha", "eps", "weight_decay", "momentum", "centered"

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(*_shared_settings(group), _is_on(group["momentum"]), group["centered"])

    def hyperparameters(self, group: Group) -> dict[str, Any]:
        return _picked(group, "lr", "alpha", "eps", "weight_decay", "momentum")

    def numbers(self, given: Mapping[str, Any], count: Any) -> dict[str, Any]:
        return {**given, "weight": 1 - given["alpha"]}

    def state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return STEP, "square_avg", *["momentum_buffer"] * self.has_momentum, *["grad_avg"] * self.centered

    def update(self, old: Tensors, n: Tensors) -> Tensors:
        parameter, gradient = old[PARAMETER], old[GRADIENT]
        if self.decays:
            gradient = gradient + n["weight_decay"] * parameter
        variance = old["square_avg"] * n["alpha"] + n["weight"] * gradient * gradient
        new = {"square_avg": variance}
        if self.centered:
            mean = new["grad_avg"] = torch.lerp(old["grad_avg"], gradient, n["weight"])
            variance = variance - mean * mean
        direction = gradient / (variance.sqrt() + n["eps"])
        if self.has_momentum:
            direction = new["momentum_buffer"] = old["momentum_buffer"] * n["momentum"] + direction
        return new | {PARAMETER: parameter - n["lr"] * direction}


@dataclass(frozen=True)
class Adafactor(Rule):
    """It needs three passes: for the gradient's row and column means, for the size of the update, and to apply it."""

    keys = "lr", "beta2_decay", "eps", "d", "weight_decay"

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(*_shared_settings(group))

    def hyperparameters(self, group: Group) -> dict[str, Any]:
        least_variance, least_size = group["eps"]
        if least_variance is None:
            least_variance = torch.finfo(group["params"][0].dtype).eps
        floors = {"least_variance": least_variance, "least_size": least_size}
        return _picked(group, "lr", "beta2_decay", "d", "weight_decay") | floors

    def numbers(self, given: Mapping[str, Any], count: Any) -> dict[str, Any]:
        return _picked(given, "d", "least_variance", "least_size") | {
            "weight": count ** given["beta2_decay"],
            "relative_step": min(given["lr"], 1 / count**0.5),
            "decay": 1 - given["lr"] * given["weight_decay"],
            "least_estimate": given["least_variance"] ** 2,
        }

    def state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return (STEP, "row_var", "col_var") if parameter.dim() > 1 else (STEP, "variance")

    def new_state(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        if name == "variance":
            return torch.zeros_like(gradient)
        shape = list(gradient.shape)
        shape[-1 if name == "row_var" else -2] = 1
        return gradient.new_zeros(shape)

    def update(self, old: Tensors, n: Tensors) -> Tensors:
        parameter, gradient = old[PARAMETER], old[GRADIENT]
        squares = gradient * gradient
        if parameter.dim() > 1:
            rows = torch.lerp(old["row_var"], _mean(squares, -1), n["weight"])
            columns = torch.lerp(old["col_var"], _mean(squares, -2), n["weight"])
            new = {"row_var": rows, "col_var": columns}
            variance = rows / torch.maximum(_mean(rows, -2), n["least_variance"]) * columns
        else:
            variance = torch.lerp(old["variance"], squares, n["weight"])
            new = {"variance": variance}
        variance = torch.maximum(variance, n["least_estimate"])

        # The direction's size is found without the direction, which would otherwise be stored between two passes.
        # Python's `max`, which PyTorch uses here, passes over a NaN as `fmax` does.
        excess = torch.fmax(_root_of_mean(squares / variance) / n["d"], torch.ones_like(n["d"]))
        size = torch.fmax(_root_of_mean(parameter * parameter), n["least_size"]) * n["relative_step"]
        if self.decays:
            parameter = parameter * n["decay"]
        return new | {PARAMETER: parameter - size / excess * (variance.rsqrt() * gradient)}


def _mean(x: Tensor, dim: int) -> Tensor:
    """As a sum, which is right also over shards of unequal sizes."""
    return internals.gathered(x.sum(dim, keepdim=True)) / x.shape[dim]


def _root_of_mean(x: Tensor) -> Tensor:
    return (internals.gathered(x.sum()) / x.numel()).sqrt()


@dataclass(frozen=True)
class Muon(Rule):
    """One pass updates the momentum, matrix products orthogonalize it, and one more pass applies it."""

    nesterov: bool
    coefficients: tuple[float, ...]
    iterations: int
    eps: float
    adjustment: str | None

    keys = "lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(
            *_shared_settings(group),
            nesterov=group["nesterov"],
            coefficients=tuple(group["ns_coefficients"]),
            iterations=group["ns_steps"],
            eps=group["eps"],
            adjustment=group["adjust_lr_fn"],
        )

    def hyperparameters(self, group: Group) -> dict[str, Any]:
        return _picked(group, "lr", "weight_decay", "momentum")

    def numbers(self, given: Mapping[str, Any], count: Any) -> dict[str, Any]:
        derived = {"weight": 1 - given["momentum"], "decay": 1 - given["lr"] * given["weight_decay"]}
        return _picked(given, "lr", "momentum") | derived

    def state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def new_state(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient)

    def update(self, old: Tensors, n: Tensors) -> Tensors:
        parameter, gradient = old[PARAMETER], old[GRADIENT]
        velocity = torch.lerp(old["momentum_buffer"], gradient, n["weight"])
        direction = torch.lerp(gradient, velocity, n["momentum"]) if self.nesterov else velocity
        # A sharded matrix is gathered once. Left in shards, it would need a collective for each product.
        direction = self._orthogonalized(internals.gathered(direction.bfloat16())).to(parameter.dtype)
        rate = n["lr"] * internals.muon_rate_factor(self.adjustment, parameter.shape)
        return {"momentum_buffer": velocity, PARAMETER: parameter * n["decay"] - rate * direction}

    def _orthogonalized(self, x: Tensor) -> Tensor:
        """Newton-Schulz iterations, which take the singular values towards 1."""
        if x.shape[0] > x.shape[1]:  # the Gram matrix of the shorter side is the smaller
            return self._orthogonalized(x.T).T
        linear, cubic, quintic = self.coefficients
        x = x / torch.linalg.vector_norm(x).clamp(min=self.eps)
        for _ in range(self.iterations):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x


RULES: dict[type, type[Rule]] = {
    torch.optim.SGD: SGD,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
    torch.optim.RMSprop: RMSprop,
    torch.optim.Adafactor: Adafactor,
    torch.optim.Muon: Muon,
}
