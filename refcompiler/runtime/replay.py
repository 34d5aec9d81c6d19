"""Keeps what it takes to run a forward again: its inputs, and the state of the generators that it draws from.

An input that the gradients do not need is let go, as in eager, and zeros stand in for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import RefcompilerError
from refcompiler.partition import Cut
from refcompiler.runtime.gate import Operands
from refcompiler.runtime.rng_state import RngState

_LARGEST_STATE = 1 << 14  # elements; to copy more before a forward overwrites them would slow every training step


@dataclass(slots=True)
class Replay:
    witnesses: list[Any]  # for each input, something that shares its version counter
    versions: list[int]
    stand_ins: dict[int, Any]  # for some inputs, what has their old values and history, or None if nothing has
    draws: RngState
    steady: tuple[int, ...]  # the inputs that must not change
    released: dict[int, tuple[Any, Any]]  # the shape and strides of each input whose memory is not kept

    def inputs(self) -> list[Any]:
        inputs = [self._witness(k) for k in range(len(self.witnesses))]
        inputs = [x if self.stand_ins.get(k) is None else self.stand_ins[k] for k, x in enumerate(inputs)]
        for k, (shape, strides) in self.released.items():
            inputs[k].data = inputs[k].data.new_empty_strided(shape, strides).zero_()
        return inputs

    def obstacle(self) -> str | None:
        """Why running it again would not give the same values."""
        if any(x is None for x in self.stand_ins.values()):
            return f"it overwrote an input of more than {_LARGEST_STATE:,} elements"
        if internals.versions_of([self._witness(k) for k in self.steady]) != self.versions:
            return "one of its inputs has since been modified by an inplace operation"
        return None

    def _witness(self, number: int) -> Any:
        x = self.witnesses[number]
        if isinstance(x, weakref.ref) and (x := x()) is None:
            raise RefcompilerError(
                "a compiled forward must run again, for a second derivative or because an output was changed in place, "
                "but an input is gone: under saved-tensor hooks, as in a checkpoint, only the caller keeps them alive"
            )
        return x


def recorder(operands: Operands, cut: Cut) -> Callable[[list[Any]], Replay]:
    """A function of a forward's inputs, to call just before it."""
    steady = tuple(k for k in operands.tensors if k not in operands.written)
    passing = [k for k in operands.strided if k not in operands.resident]
    unread = [k for k in cut.unread.inputs if k in passing and k not in operands.written]
    generators, no_draws = list(map(internals.generator, cut.generators)), RngState(only=True)
    versions_of, hooks_active, state = internals.versions_of, internals.saved_tensor_hooks_active, cut.state

    def record(args: list[Any]) -> Replay:
        witnesses, hooked = args.copy(), hooks_active(True)
        stand_ins: dict[int, Any] = {}
        for k in passing:
            if not isinstance(x := args[k], torch.Tensor):
                continue
            # Never an input that could become the result of this call, by `x += f(x)`: that cycle would not be freed.
            if hooked:
                witnesses[k] = weakref.ref(x)
            elif x.grad_fn is not None:
                witnesses[k], stand_ins[k] = x.detach(), internals.twin(x)
            elif not x.requires_grad:
                witnesses[k] = x.detach()
        released: dict[int, tuple[Any, Any]] = {}
        for k in () if hooked else unread:
            if witnesses[k] is not (x := args[k]):  # autograd itself keeps a leaf that has a gradient
                released[k], nothing = (x.shape, x.stride()), witnesses[k].new_empty(0)
                witnesses[k].data = nothing  # it keeps its version counter, and a stand-in its history
                if k in stand_ins:
                    stand_ins[k].data = nothing
        for k in state:
            if args[k].numel() <= _LARGEST_STATE:
                stand_ins[k] = args[k].clone()
            else:
                witnesses[k], stand_ins[k] = stand_ins.get(k, witnesses[k]), None
        versions = versions_of(args if len(steady) == len(args) else [args[k] for k in steady])
        draws = RngState(generators, True) if generators else no_draws
        return Replay(witnesses, versions, stand_ins, draws, steady, released)

    return record
