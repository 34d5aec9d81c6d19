"""Proves that a step loads and stores inside its tensors, or says which condition on sizes would make it so.

    y[i0] = x[i0 + 2]    with y: [8]      proved for x: [10], never for x: [9], and for x: [s0] if s0 - 10 >= 0

An index read from data carries its own range, which the kernel checks before it uses the index.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.memo import memoized

Facts = tuple[Index, ...]  # indices that are known not to be negative


class Need(NamedTuple):
    """`margin >= 0`, unless the loop has no iterations. Both are functions of sizes alone."""

    margin: Index
    iterations: Index = 1

    def as_check(self, message: str) -> SizeCheck:
        return SizeCheck("{0} >= 0" if self.iterations == 1 else "{1} == 0 or {0} >= 0", self, message)


class SizeCheck(pg.Check):
    """Tests a need on the host."""

    @property
    def need(self) -> Need:
        return Need(*self.operands)


def needs_of(step: pg.Step) -> set[Need]:
    """What is left to check at run time. A need whose margin is a number can never be met."""
    if not isinstance(step, pg.Loop):
        return set()
    extents = step.extents
    needs = {need for load in step.loads for need in needs_of_access(load.value.shape, load.at, extents)}
    if needs:  # the conditions that a load lies under are worth collecting only now
        accesses = ((load.value.shape, load.at, extents, facts) for load, facts in _guarded_loads(step.exprs))
        needs = {need for access in accesses for need in needs_of_access(*access)}
    if isinstance(step, pg.Scatter):
        needs.update(needs_of_access(step.output.shape, step.at, extents, _facts(step.condition, True)))
    return needs


@memoized
def needs_of_access(shape: Shape, at: Shape, extents: Shape, facts: Facts = ()) -> tuple[Need, ...]:
    if 0 in extents:
        return ()
    if len(at) != len(shape):
        return (Need(-1),)
    margins = [
        _least(margin, extents, facts)
        for index, size in zip(at, shape, strict=True)
        if not _is_own_axis(index, size, extents)
        for margin in (index, ix.sub(ix.add(size, -1), index))
    ]
    iterations = ix.mul(*(extent for extent in extents if not ix.proves_le(1, extent)))
    return tuple(Need(margin, iterations) for margin in margins if not _holds(margin, extents))


def _is_own_axis(index: Index, size: Index, extents: Shape) -> bool:
    number = ix.axis_number(index)
    return number is not None and number < len(extents) and extents[number] == size


def _holds(margin: Index, extents: Shape) -> bool:
    """Inside a loop, no extent is 0."""
    return ix.proves_le(0, margin) or any(ix.proves_le(ix.add(extent, -1), margin) for extent in extents)


def _facts(condition: ex.Expr, holds: bool) -> Facts:
    return tuple(
        part.index if is_true else ix.sub(-1, part.index)
        for part, is_true in ex.conjuncts(condition, holds)
        if isinstance(part, ex.NonNegative)
    )


def _guarded_loads(roots: Iterable[ex.Expr]) -> Iterator[tuple[ex.Load, Facts]]:
    stack: list[tuple[ex.Expr, Facts]] = [(root, ()) for root in roots]
    seen = set()
    while stack:
        if (item := stack.pop()) in seen:
            continue
        seen.add(item)
        node, facts = item
        if isinstance(node, ex.Guarded):
            stack.append((node.condition, facts))
            stack.append((node.value, facts + _facts(node.condition, True)))
            stack.append((node.otherwise, facts + _facts(node.condition, False)))
            continue
        if isinstance(node, ex.Load):
            yield node, facts
        stack += [(child, facts) for child in node.children]


def _least(x: Index, extents: Shape, facts: Facts) -> Index:
    """A function of sizes that x never falls below, wherever the facts hold. -1 stands for "unknown"."""
    related = (fact for fact in facts if any(map(ix.varies, ix.symbols(fact) & ix.symbols(x))))
    lows = []
    for fact in (0, *related):
        if (low := ix.bounds(ix.sub(x, fact), extents)[0]) is not None:
            if ix.proves_le(0, low):
                return 0
            lows.append(low)
    # The range of max(i, -i) forgets that it takes the larger side, so each side is tried alone.
    for atom, weight in ix.linear(x)[0].items():
        if isinstance(atom, ix.Min | ix.Max):
            a, b = ix.operands(atom)
            sides = ((a, b), (b, a))
            cases = (
                _least(ix.add(x, ix.mul(weight, ix.sub(taken, atom))), extents, (*facts, _takes(atom, taken, other)))
                for taken, other in sides
            )
            lows.append(ix.minimum(*cases))
            break
    return functools.reduce(ix.maximum, lows) if lows else -1


def _takes(atom: ix.Atom, taken: Index, other: Index) -> Index:
    """The fact that a minimum or maximum takes one side, in lowest terms."""
    lead = ix.sub(taken, other) if isinstance(atom, ix.Max) else ix.sub(other, taken)
    weights = ix.linear(lead)[0].values()
    return ix.floordiv(lead, math.gcd(*weights) or 1) if all(type(w) is int for w in weights) else lead
