"""A workload is a function with its inputs: what every contender compiles, runs and is checked on."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

Function = Callable[..., Any]
Step = Callable[[], Any]
Results = dict[str, Tensor]

GRADIENT = "gradient of "


@dataclass(frozen=True)
class Workload:
    """`function(*inputs)` returns a tensor or a tuple of tensors, and may update its inputs in place.

    With a `cotangent`, the gradient of the first output, a step is a forward and a backward pass. A `random`
    workload draws random numbers, so its results are taken from a fixed seed.
    """

    function: Function
    inputs: tuple[Tensor, ...]
    cotangent: Tensor | None = None
    random: bool = False

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device

    @property
    def float64_device(self) -> torch.device:
        """Its own, but for those of Intel's GPUs that have no fp64. The CPU takes minutes over a GPU's step."""
        lacks_it = self.device.type == "xpu" and not torch.xpu.get_device_properties(self.device).has_fp64
        return torch.device("cpu") if lacks_it else self.device

    def grad_mode(self) -> torch.set_grad_enabled:
        """The context that steps run in. Callers enter it, since doing so costs as much as a tiny step."""
        return torch.set_grad_enabled(self.cotangent is not None)

    def step(self, function: Function) -> Step:
        """One step through `function`, which is `self.function` or a compiled form of it."""
        inputs, cotangent = self.inputs, self.cotangent
        if cotangent is None:
            return lambda: (function(*inputs), ())
        leaves = list(self._leaves().values())

        def forward_and_backward() -> Any:
            outputs = function(*inputs)
            # Unlike backward(), this accumulates nothing, so no step depends on the one before it.
            return outputs, torch.autograd.grad(_as_tuple(outputs)[0], leaves, cotangent)

        return forward_and_backward

    def results(self, function: Function) -> Results:
        """Copies of all that one step returns or could overwrite. The inputs and buffers are left as they were."""
        state = self._state()
        before = _copies(state)
        if self.random:
            torch.manual_seed(0)
        try:
            with self.grad_mode():
                outputs, gradients = self.step(function)()
            named = {f"output {i}": output for i, output in enumerate(_as_tuple(outputs))}
            named |= {GRADIENT + name: gradient for name, gradient in zip(self._leaves(), gradients, strict=True)}
            return _copies(named | state)
        finally:
            self.restore(before)

    def save(self) -> Results:
        """Copies of the inputs and buffers, for `restore`."""
        return _copies(self._state())

    def restore(self, saved: Results) -> None:
        with torch.no_grad():
            for name, tensor in self._state().items():
                tensor.copy_(saved[name])

    def in_float64(self) -> "Workload":
        """The same workload in double precision."""
        function, device = self.function, self.float64_device
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).to(device).double()
        inputs = tuple(_widened(tensor, device) for tensor in self.inputs)
        cotangent = None if self.cotangent is None else _widened(self.cotangent, device)
        return replace(self, function=function, inputs=inputs, cotangent=cotangent)

    def least_bytes(self) -> int:
        """What a step cannot avoid moving: it reads each input, and writes each result and each input that it changes.

        A backward pass also reads the cotangent, and one saved tensor, taken to be as large as the largest input.
        """
        before, after = self.save(), self.results(self.function)
        written = [tensor for name, tensor in after.items() if name not in before or not tensor.equal(before[name])]
        total = sum(tensor.nbytes for tensor in (*self.inputs, *written))
        if self.cotangent is not None:
            total += self.cotangent.nbytes + max(tensor.nbytes for tensor in self.inputs)
        return total

    def _named_inputs(self) -> Results:
        return {f"input {i}": tensor for i, tensor in enumerate(self.inputs)}

    def _leaves(self) -> Results:
        if self.cotangent is None:
            return {}
        parameters = dict(self.function.named_parameters()) if isinstance(self.function, nn.Module) else {}
        return {name: tensor for name, tensor in (self._named_inputs() | parameters).items() if tensor.requires_grad}

    def _state(self) -> Results:
        buffers = dict(self.function.named_buffers()) if isinstance(self.function, nn.Module) else {}
        return self._named_inputs() | buffers


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def _copies(tensors: Results) -> Results:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _widened(tensor: Tensor, device: torch.device) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)
