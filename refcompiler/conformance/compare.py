"""Find where two observations differ, with a float64 run as the judge of rounding."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from refcompiler.conformance.observe import Observation
from refcompiler.conformance.records import Program
from refcompiler.workbench.differences import mismatch, numbers

Differences = dict[str, str]  # "output 0 strides": "(1, 3), eager (4, 1)"
Judge = Callable[[], Observation]  # gives the float64 run, which is needed only where values differ

# (relative, absolute): the defaults of torch.testing.assert_close.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
# A sum in another order errs about as much as eager's, but its worst element may be a few times less lucky.
ROUNDING_MARGIN = 3


def differences(program: Program, got: Observation, want: Observation, judge: Judge) -> Differences:
    """Compare a compiled run with eager's."""
    if got.keys() != want.keys():
        return {"results": f"only one run has {', '.join(sorted(got.keys() ^ want.keys()))}"}
    found: Differences = {}
    got_facts, want_facts = _metadata(got, program), _metadata(want, program)
    for place in want:
        ours, eager = got_facts[place], want_facts[place]
        differing = [fact for fact in eager if ours.get(fact) != eager[fact]]
        found |= {f"{place} {fact}": f"{ours.get(fact)}, eager {eager[fact]}" for fact in differing}
        if {"type", "shape"} & set(differing) or (program.uninitialized and place.startswith("output")):
            continue
        if not isinstance(want[place], torch.Tensor | float | complex):
            if got[place] != want[place]:
                found[f"{place} values"] = f"{got[place]!r}, eager {want[place]!r}"
        elif message := _value_difference(program, place, got[place], want[place], judge):
            found[f"{place} values"] = message
    return found


def _metadata(seen: Observation, program: Program) -> dict[str, dict[str, Any]]:
    owners: dict[int, str] = {}
    facts: dict[str, dict[str, Any]] = {}
    for place, value in seen.items():
        if not isinstance(value, torch.Tensor):
            facts[place] = {"type": type(value).__name__}
            continue
        fact = facts[place] = {"type": "Tensor", "dtype": value.dtype, "shape": tuple(value.shape)}
        fact |= {"layout": value.layout, "requires_grad": value.requires_grad}
        if not program.eager_on_host:
            fact["device"] = value.device
        # Autograd promises nothing about a gradient's memory, and a stride means nothing where the size is 0 or 1.
        if value.layout == torch.strided and value.numel() and not place.startswith("gradient"):
            fact["strides"] = tuple(step for size, step in zip(value.shape, value.stride(), strict=True) if size > 1)
            fact["storage"] = f"that of {owners.setdefault(value.untyped_storage().data_ptr(), place)}"
    return facts


def _value_difference(program: Program, place: str, got: Any, want: Any, judge: Judge) -> str | None:
    dtype = torch.as_tensor(want).dtype.to_real()
    if torch.as_tensor(got).is_complex() != torch.as_tensor(want).is_complex():
        return "not comparable"
    relative, absolute = TOLERANCES.get(dtype, (0.0, 0.0))

    def excuses(ours: torch.Tensor, eager: torch.Tensor) -> Iterator[torch.Tensor]:
        if not dtype.is_floating_point:
            return
        yield torch.isclose(ours.double(), eager, relative, absolute)
        if place in judge() and (exact := numbers(judge()[place])).shape == eager.shape:
            epsilon = max(torch.finfo(each).eps for each in (dtype, program.autocast or dtype))
            slack = absolute + relative * exact.abs() + ROUNDING_MARGIN * _eager_error(eager, exact, absolute, epsilon)
            yield ((ours - exact).abs() <= slack) & exact.isfinite() & eager.isfinite()

    return mismatch(got, want, excuses)


def _eager_error(eager: torch.Tensor, exact: torch.Tensor, zero: float, epsilon: float) -> torch.Tensor:
    """For each element, the rounding error that eager shows at its worst, scaled to that element's size.

    An element that has lost over half its digits is no evidence of rounding: there the float64 run drew another
    random number or fell on the other side of a step, and counting it would excuse any answer.
    """
    cancelled = exact.abs() <= zero  # these have no size to scale by, so they are measured among themselves
    bound = torch.zeros_like(exact)
    for group, size in ((cancelled, torch.ones_like(exact)), (~cancelled, exact.abs() + exact.abs().nanmedian())):
        error = (eager - exact).abs() / size
        worst = error.where(group & (error <= math.sqrt(epsilon)), 0).max()
        bound = torch.where(group, worst * size, bound)
    return bound
