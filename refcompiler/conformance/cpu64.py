"""Judges a run on any device by the same program in float64 on the CPU, with bounds that follow from the dtype alone.

Holding compiled code against the device's own eager mode cannot show a fault that the two share, as they do in every
library call. Here each is held against a reference that owes nothing to the device. An element may be off by

    tolerance * (|exact| + the median |exact| + how far the exact element moves with the inputs)

The last term is the result's condition. It is measured, by running the reference with its inputs a rounding off, and
with the terms of its sums so.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.conformance.observe import Observation, copy_arguments, observe
from refcompiler.conformance.records import HOST, Program
from refcompiler.conformance.torch_testing import map_leaves, tree_leaves
from refcompiler.workbench.compare.precision import in_double_precision
from refcompiler.workbench.differences import distance, mismatch, numbers

# In units of epsilon. A result is rounded to its dtype a few times, and computed in float32 or wider, where a library's
# `tanh` or a sum in any order loses some more.
_ROUNDINGS, _ROUNDINGS_IN_ARITHMETIC = 2, 16
# The first are so many that a tie between two elements is seldom missed.
_RUNS_WITH_OTHER_INPUTS, _RUNS_WITH_OTHER_TERMS = 12, 4
_SUMS = (torch.ops.aten.add, torch.ops.aten.sub, torch.ops.aten.rsub, torch.ops.aten.sum, torch.ops.aten.mean)
_ZERO = 1e-10  # less than this, in float64, is what cancellation leaves of a zero


def tolerance(dtype: torch.dtype) -> float:
    arithmetic = torch.float64 if dtype == torch.float64 else torch.float32
    return _ROUNDINGS * torch.finfo(dtype).eps + _ROUNDINGS_IN_ARITHMETIC * torch.finfo(arithmetic).eps


class Judgement(NamedTuple):
    share: float  # of its bound that the worst element takes, so over 1 if there is a fault
    fault: str | None


@dataclass(frozen=True)
class Reference:
    """The exact results of a program, and how far each element may be from them. Both are by place."""

    exact: Observation
    bounds: dict[str, torch.Tensor]

    def judge(self, place: str, got: Any) -> Judgement:
        want, bound = self.exact[place], self.bounds[place]
        if _shape_of(got) != _shape_of(want):
            return Judgement(math.inf, f"its shape is {_shape_of(got)}, and should be {_shape_of(want)}")
        ours, exact = numbers(got), numbers(want)
        apart = distance(ours, exact)
        if ours.is_floating_point():
            # What is too large for the dtype, or within a bound of that, rounds to an infinity.
            overflows = exact.abs() + bound > torch.finfo(torch.as_tensor(got).dtype).max
            apart = apart.masked_fill(overflows & (ours == exact.sign() * math.inf), 0)
        shares = (apart / bound).nan_to_num(0, math.inf)  # the NaNs are no error in no bound, and any in any
        share = float(shares.max()) if shares.numel() else 0.0
        return Judgement(share, mismatch(got, want, lambda *_: [shares <= 1]))


def reference_for(program: Program, eager: Observation) -> Reference | None:
    """None if float64 has no say: the program draws random numbers, has no one right answer, or cannot run in it.

    The program is `on_the_host`. Of `eager`, the device's own run, only the dtypes count.
    """
    if not program.judged or program.uninitialized or not program.has_one_answer:
        return None
    try:
        exact = _in_float64(program)
    except Exception:
        return None
    if exact.keys() != eager.keys() or not torch.get_rng_state().equal(torch.manual_seed(0).get_state()):
        return None
    dtypes = [x.dtype.to_real() for x in eager.values() if isinstance(x, torch.Tensor)]
    floats = [dtype for dtype in (*dtypes, program.autocast) if dtype and dtype.is_floating_point]
    narrowest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
    nudged = list(_nudged_runs(program, torch.finfo(narrowest).eps)) if floats else []
    bounds = {
        place: _bound(numbers(value), [run[place] for run in nudged if _alike(run.get(place), value)], narrowest)
        for place, value in exact.items()
        if isinstance(value, torch.Tensor | int | float | complex) and _is_judged(program, place, value)
    }
    return Reference(exact, bounds)


def on_the_host(program: Program, device: torch.device) -> Program:
    """An op that makes a tensor is told its device by an argument."""
    names = {device.type, str(device), f"{device.type}:0"}

    def moved(leaf: str | torch.device) -> str | torch.device:
        return HOST if isinstance(leaf, torch.device) or leaf in names else leaf

    args, kwargs = map_leaves((str, torch.device), moved, (program.args, program.kwargs))
    return replace(program, args=args, kwargs=kwargs)


def _in_float64(program: Program, around: Any = None) -> Observation:
    widened = in_double_precision()(lambda *args, **kwargs: program.fn(*args, **kwargs))
    return observe(program, widened, HOST, widen=True, around=around)


def _is_judged(program: Program, place: str, value: Any) -> bool:
    is_index = place.startswith("output") and getattr(value, "dtype", None) == torch.int64
    return not (program.breaks_ties_freely and is_index)


def _shape_of(x: Any) -> tuple[int, ...]:
    """With a last dimension for the parts of a complex number."""
    x = torch.as_tensor(x)
    return (*x.shape, 2) if x.is_complex() else tuple(x.shape)


def _alike(a: Any, b: Any) -> bool:
    return type(a) is type(b) and _shape_of(a) == _shape_of(b)


def _bound(exact: torch.Tensor, nudged: list[Any], dtype: torch.dtype) -> torch.Tensor:
    moved = torch.zeros_like(exact, dtype=torch.float64)
    for values in map(numbers, nudged):
        # A nudge that leaves the op's domain says nothing of rounding.
        moved = torch.maximum(moved, (values - exact).double().abs().nan_to_num(0, 0))
    if not exact.is_floating_point():  # an index or a comparison is exact, unless a rounding can tip it
        return moved.masked_fill(moved > 0, math.inf)
    size, limits = exact.abs().nan_to_num(0, 0), torch.finfo(dtype)
    typical = size[size > _ZERO].median() if (size > _ZERO).any() else 1.0
    return tolerance(dtype) * (size + typical + limits.tiny + moved / limits.eps)


def _nudged_runs(program: Program, epsilon: float) -> Iterator[Observation]:
    generator = torch.Generator().manual_seed(0)

    def nudged(x: torch.Tensor) -> torch.Tensor:
        change = epsilon * (2 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 1)
        # A whole number is often a label, an exponent or the end of a domain, and is exact in any case.
        return x * (1 + change.masked_fill(x == x.round(), 0))

    def nudging_terms(op: Any, args: Any, kwargs: Any) -> Any:
        is_sum = getattr(op, "overloadpacket", None) in _SUMS
        if is_sum and internals.is_plain(args[0]) and args[0].dtype == torch.float64:
            args = nudged(args[0]), *args[1:]
        return op(*args, **kwargs)

    for _ in range(_RUNS_WITH_OTHER_INPUTS):
        args, kwargs = copy_arguments((program.args, program.kwargs), HOST, widen=True)
        tensors = [x for x in tree_leaves((args, kwargs)) if internals.is_plain(x)]
        # By storage, so that tensors which share memory still do.
        for x in {internals.storage_id(x): x for x in tensors if x.dtype.to_real() == torch.float64}.values():
            memory = internals.memory_of(x.detach(), torch.float64)
            memory.copy_(nudged(memory))
        with contextlib.suppress(RuntimeError, ValueError):  # the nudge has left the op's domain
            yield _in_float64(replace(program, args=args, kwargs=kwargs))
    # Terms that the program makes itself are rounded too, and may cancel: a window function has no inputs at all.
    for _ in range(_RUNS_WITH_OTHER_TERMS):
        with contextlib.suppress(RuntimeError, ValueError):
            yield _in_float64(program, around=internals.OpWatcher(nudging_terms))
