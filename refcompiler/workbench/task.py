"""Makes of a user's function one step that can be run over and over in a sandbox."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refcompiler.backends import registry
from refcompiler.torch_internals import peer
from refcompiler.workbench.measure import Step
from refcompiler.workbench.sandbox import Trial

Function = Callable[..., Any]
Results = list[list[Tensor]]  # each output by itself, then the gradients together, then the tensors that were changed


def _tensors_in(result: Any, seen: tuple[int, ...] = ()) -> list[Tensor]:
    """Looks into objects too, such as a dataclass or a key-value cache. A number counts as a tensor."""
    found = []
    for leaf in peer.leaves_of(result):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, int | float):
            found.append(torch.tensor(float(leaf), dtype=torch.float64, device=registry.HOST))
        elif hasattr(leaf, "__dict__") and not callable(leaf) and id(leaf) not in seen:
            found += _tensors_in([x for _, x in sorted(vars(leaf).items())], (*seen, id(leaf)))
    return found


def _on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    dense = (x.to_padded_tensor(0.0) if x.is_nested else x.to_dense() for x in map(Tensor.detach, tensors))
    return [x.to(registry.HOST, copy=True) for x in dense]


class Task:
    """One step of the user's function: the call, and a backward pass if a result requires grad."""

    def __init__(self, trial: Trial, args: list[Any]) -> None:
        self.trial, self.args = trial, args
        self.leaves = [twin.leaf for twin in trial.twins if twin.leaf.requires_grad]
        self.cotangents: dict[int, Tensor] = {}  # by the position of a tensor in the result

    def prepare(self, fn: Function) -> None:
        """Runs it once in eager mode, to learn what it changes and what can be differentiated."""
        outputs = _tensors_in(fn(*self.args))
        # The gradient of a plain sum is zero after a softmax or a norm, which would leave only rounding to compare.
        # These values are exact in every dtype.
        draws = torch.Generator().manual_seed(0)
        for k, x in enumerate(outputs if self.leaves else ()):
            if x.requires_grad:
                drawn = torch.randint(-64, 65, x.shape, generator=draws, device=registry.HOST) / 64 if x.dim() else 1
                self.cotangents[k] = torch.as_tensor(drawn).to(x.device, x.dtype)
        try:
            self._backward(outputs)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            self.cotangents = {}  # it has run its own backward pass
        self.trial.notice_changes()

    def _backward(self, outputs: list[Tensor]) -> Sequence[Tensor | None]:
        if not self.cotangents:
            return ()
        differentiable = [outputs[k] for k in self.cotangents]
        return torch.autograd.grad(differentiable, self.leaves, list(self.cotangents.values()), allow_unused=True)

    def step(self, fn: Function) -> Step:
        if not self.cotangents:
            return lambda: fn(*self.args)
        return lambda: self._backward(_tensors_in(fn(*self.args)))

    def results(self, fn: Function, changing: Sequence[int]) -> Results:
        outputs = _tensors_in(fn(*self.args))
        copies = [_on_host([x]) for x in outputs]
        found = zip(self._backward(outputs), self.leaves, strict=False)
        gradients = [torch.zeros_like(leaf) if x is None else x for x, leaf in found]
        gradients += [leaf.grad for leaf in self.leaves if leaf.grad is not None]
        return [*copies, _on_host(gradients), _on_host([self.trial.twins[k].tensor for k in changing])]
