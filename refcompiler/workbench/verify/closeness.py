"""Tells a wrong result from one that is only rounded differently.

A difference is rounding if moving the inputs, and the results of inexact functions, by a few units in the last place
changes the reference about as much.
So the tolerance follows each computation's own conditioning: it is tight for a product, and wide where terms cancel or
a comparison is on its edge. No tolerance is absolute, because a gradient may be tiny and still wrong.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from refcompiler import torch_internals as internals
from refcompiler.ir.ops import HALVES, OPS, compute_dtype
from refcompiler.ir.program import flat, map_tree
from refcompiler.runtime.rng_state import RngState
from refcompiler.workbench.differences import distance, mismatch, numbers
from refcompiler.workbench.verify.replay import copied, floats_in

_RELATIVE, _FLOOR = 64, 8  # in epsilons of float32 or float64: of a result's size, and of the smallest input's
_NUDGE, _MARGIN = 4, 16
_HALF_NUDGE, _HALF_MARGIN = 1, 4
_DIRECTIONS = 3
_INEXACT = {name for name, op in OPS.items() if op.cost >= OPS["exp"].cost} - {"fmod", "nextafter"}


class _OtherLibrary(TorchFunctionMode):
    """Errs the other way in functions such as erf, which no two math libraries round alike."""

    def __init__(self, units: int) -> None:
        self._units = units

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_inexact = getattr(function, "__name__", "").partition(".")[0] in _INEXACT
        if is_inexact and floats_in(result) and result.dtype not in HALVES and "out" not in (kwargs or {}):
            return result * (1 + self._units * torch.finfo(result.dtype).eps)
        return result


def coarsest(tree: Any) -> torch.dtype:
    """Of the floats among some tensors or expressions."""
    floats = (x.dtype for x in flat(tree) if getattr(x, "dtype", None) in (*HALVES, torch.float32, torch.float64))
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


class Judge:
    """`reference(inputs)` gives a list of results. It is run again, on copies, only once a result differs.

    `precision` is the coarsest dtype that the computation rounds to. With `widen`, a float64 run shows how much of a
    difference is the reference's own error.
    """

    def __init__(
        self, reference: Callable[[Any], Sequence[Any]], inputs: Any, precision: torch.dtype, widen: bool = False
    ) -> None:
        self._reference, self._inputs, self._precision, self._widen = reference, inputs, precision, widen

    @classmethod
    def of_call(
        cls, op: Callable[..., Any], given: Any, rng_state: RngState, precision: torch.dtype, widen: bool
    ) -> Judge:
        """`given` are its args and kwargs."""

        def reference(arguments: Any) -> list[Any]:
            with rng_state.again():
                return list(flat(op(*arguments[0], **arguments[1])))

        return cls(reference, given, precision, widen)

    def _rerun(self, inputs: Any) -> Sequence[Any] | None:
        try:
            return self._reference(inputs)
        except (RuntimeError, IndexError, ValueError):  # a probability has passed 1, say
            return None

    @functools.cached_property
    def _exact(self) -> Sequence[Any] | None:
        def widened(x: Any) -> Any:
            return x.double() if floats_in(x) else torch.float64 if x is self._precision else x

        return self._rerun(map_tree(widened, copied(self._inputs))) if self._widen else None

    @functools.cached_property
    def _neighbours(self) -> list[Sequence[Any]]:
        """A plain run, and then nudged ones. Each direction goes both ways, so a value on an edge falls off it."""
        step = torch.finfo(self._precision).eps * (_HALF_NUDGE if self._precision in HALVES else _NUDGE)
        runs = [self._rerun(copied(self._inputs))]
        for seed in range(2 * _DIRECTIONS):
            inputs, generator = copied(self._inputs), torch.Generator().manual_seed(seed // 2)
            for memory in {
                x.untyped_storage().data_ptr(): internals.memory_of(x, x.dtype) for x in floats_in(inputs)
            }.values():
                signs = (torch.randint(2, memory.shape, generator=generator) * 2 - 1).to(memory)
                memory.add_(memory.nan_to_num(0, 0, 0) * signs * (-step if seed % 2 else step))
            runs.append(self._rerun(inputs))
        for units in (1, -1):
            with _OtherLibrary(units):
                runs.append(self._rerun(copied(self._inputs)))
        return [run for run in runs if run is not None]

    def _allowances(self, number: int, want: torch.Tensor, dtype: torch.dtype) -> Iterable[torch.Tensor | float]:
        """From the cheapest to find to the dearest."""
        if want.is_floating_point():
            size = want.abs().nan_to_num(0, 0)
            fine = torch.finfo(compute_dtype(coarsest([dtype, self._precision]))).eps
            own = torch.finfo(dtype)
            yield _RELATIVE * fine * (size + size.mean()) + own.eps * (size + own.tiny)
            largest = (numbers(x).abs().nan_to_num(0, 0).max().item() for x in floats_in(self._inputs) if x.numel())
            yield _FLOOR * fine * min(filter(None, largest), default=0)
            if self._exact and (exact := numbers(self._exact[number])).shape == want.shape:
                error = (distance(want, exact) - own.eps * size / 2).nan_to_num(0, 0, 0).clamp_min(0)
                yield 3 * error.max()
        others = [x for run in self._neighbours if (x := numbers(run[number])).shape == want.shape]
        if others:
            spread = torch.stack([distance(other, others[0]) for other in others]).amax(0)
            typical = spread.median().nan_to_num(0, 0) if want.is_floating_point() else 0
            yield (_HALF_MARGIN if self._precision in HALVES else _MARGIN) * (spread + typical)

    def difference(self, number: int, got: Any, want: Any) -> str | None:
        """What is wrong with `got`, where `want` is right and is like the reference's result with that number."""
        if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
            return None if got == want or (got != got and want != want) else f"it is {got!r}, and should be {want!r}"
        if got.shape != want.shape:
            return f"its shape is {list(got.shape)}, and should be {list(want.shape)}"
        if want.is_meta or want.is_nested or want.is_quantized:
            return None

        def excuses(ours: torch.Tensor, right: torch.Tensor) -> Iterable[torch.Tensor]:
            apart = distance(ours, right)
            return (apart <= x for x in itertools.accumulate(self._allowances(number, right, want.dtype.to_real())))

        return mismatch(got, want, excuses)

    def first_difference(self, got: Sequence[Any], want: Sequence[Any], names: Sequence[str] = ()) -> str | None:
        for number, pair in enumerate(zip(flat(got), flat(want), strict=True)):
            if problem := self.difference(number, *pair):
                return f"in {names[number] if names else f'result {number}'}, {problem}"
        return None
