"""Looking at eager mode from below: the ops that it runs, and the autocast state that it runs them in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SET_GRAD_ENABLED = torch._C._set_grad_enabled  # a node of a captured graph


class OpWatcher(TorchDispatchMode):
    """While it is entered, `run(op, args, kwargs)` stands in for every ATen op."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # in eager mode, a higher-order op compiles itself

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, args, kwargs or {})


def autocast_state() -> dict[str, torch.dtype]:
    """The dtype of each device type for which autocast is on."""
    names = torch._C._autocast_supported_devices()
    return {name: torch.get_autocast_dtype(name) for name in names if torch.is_autocast_enabled(name)}


def as_non_leaf(leaf: torch.Tensor) -> torch.Tensor:
    """The same memory and layout, as the result of an op, which autograd allows to be changed in place."""
    with torch.enable_grad():
        return _Alias.apply(leaf)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
