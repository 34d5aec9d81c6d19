"""Loop nests: a step over flat addresses, with its axes split, ordered and merged to suit memory.

For example:

    y[i0, i1, i2] = x[i0, i1, i2] + bias[i2]      ->      for i0 < 6, i1 < 8:  y[8*i0 + i1] = x[8*i0 + i1] + bias[i1]
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.memo import memoized


@dataclass(frozen=True, eq=False)
class Nest:
    """Independent axes come first. The last `folded` axes are reduced, scanned, or may collide in a scatter."""

    step: pg.Loop
    extents: Shape
    folded: int
    by_speed: tuple[int, ...]  # all the axes, from slowest to fastest in memory
    exprs: tuple[ex.Expr, ...]  # the step's, with one address in each load
    addresses: Shape  # where each output is written

    @functools.cached_property
    def reads(self) -> list[tuple[ex.Value, Index]]:
        return [(load.value, load.at[0]) for load in ex.loads([*self.exprs, *ex.indirect_exprs(self.addresses)])]

    @functools.cached_property
    def can_fault(self) -> bool:
        return any(isinstance(node, ex.Checked) for node in ex.walk(self.exprs))

    @property
    def is_columnar(self) -> bool:
        """Whether it is the results, and not the terms of one result, that are neighbours in memory."""
        return bool(self.folded) and self.by_speed[-1] < len(self.extents) - self.folded

    @property
    def folds_slowest_axes(self) -> bool:
        return all(axis >= len(self.extents) - self.folded for axis in self.by_speed[: self.folded])

    def address_of(self, output: ex.Value) -> Index:
        return self.addresses[self.step.writes.index(output)]


class _Axis(NamedTuple):
    symbol: Symbol
    extent: Index
    role: int


_FREE, _COLUMNS, _FOLDED = range(3)  # in the order in which they are nested
_LONG_SUM = 256


def _folded_axes(step: pg.Loop) -> set[Symbol]:
    if isinstance(step, pg.Reduce | pg.LastState | pg.Product):
        return set(ix.axes(len(step.reduced), len(step.extents) - len(step.reduced)))
    if isinstance(step, pg.Scan):
        return {ix.axis(step.dim)}
    if isinstance(step, pg.Scatter):
        # An axis that has a dimension of the destination to itself cannot collide.
        alone = {next(iter(terms)) for index in step.at if len(terms := ix.linear(index)[0]) == 1}
        return set(ix.axes(len(step.extents))) - alone
    return set()


def _find_split(indices: Shape, loops: list[_Axis], splits_folded: bool) -> tuple[int, Index] | None:
    """An axis, and a factor of its extent at which to split it so that a division goes away."""
    for atom in (atom for index in indices for atom in ix.atoms(index) if isinstance(atom, ix.FloorDiv | ix.Mod)):
        number, divisor = ix.operands(atom)
        for k, loop in enumerate(loops):
            coefficient = ix.linear(number)[0].get(loop.symbol)
            if coefficient is None or (loop.role != _FREE and not splits_folded):
                continue
            positive = coefficient if ix.proves_le(0, coefficient) else ix.mul(coefficient, -1)
            factor = ix.exact_div(divisor, positive)
            if factor not in (None, 1) and ix.exact_div(loop.extent, factor) not in (None, 1):
                return k, factor
    return None


def _speed(loop: _Axis, accesses: Shape, hints: Mapping[Symbol, int], in_order: bool) -> float:
    """The axis's stride in the most important access that it moves.

    Between equals, the faster is the one along which fewer accesses jump, since a vector must gather each of those.
    """
    jumps = sum(ix.stride_of(access, loop.symbol) not in (0, 1, -1) for access in accesses)
    for access in accesses:
        terms = ix.linear(access)[0]
        direct = [
            c for atom, c in terms.items() if not isinstance(atom, ix.Indirect) and loop.symbol in ix.leaves(atom)
        ]
        if direct:
            return min(abs(ix.estimate(coefficient, hints)) for coefficient in direct) + jumps / (len(accesses) + 1)
    # Vectors are best run along a long sum that touches no memory, such as one over a broadcast.
    is_long_sum = loop.role == _FOLDED and not in_order and ix.estimate(loop.extent, hints) >= _LONG_SUM
    return 0 if is_long_sum else float("inf")


def _can_merge(slow: _Axis, fast: _Axis, indices: Shape) -> bool:
    for index in indices:
        terms = ix.linear(index)[0]
        nested = (leaf for atom in terms if not ix.is_symbol(atom) for leaf in ix.leaves(atom))
        if any(leaf in (slow.symbol, fast.symbol) for leaf in nested):
            return False
        if terms.get(slow.symbol, 0) != ix.mul(terms.get(fast.symbol, 0), fast.extent):
            return False
    return slow.role == fast.role


@memoized
def _arrange(
    given: tuple[_Axis, ...],
    indices: Shape,
    ranked: int,
    in_order: bool,
    splits: bool,
    hints: tuple[tuple[Symbol, int], ...],
) -> tuple[tuple[Shape, Shape, Shape], Shape, int, tuple[int, ...]]:
    """Returns the change of axes (split, its extents, merged), the new extents, the folded count, the order by speed.

    The first `ranked` indices are the accesses that decide the order. With `in_order`, folded axes keep theirs.
    """
    loops, old = list(given), tuple(loop.symbol for loop in given)
    extents = [loop.extent for loop in given]
    while splits and (split := _find_split(indices, loops, not in_order)):
        (k, factor), fast = split, ix.axis(len(extents))
        slow = loops[k]._replace(extent=ix.exact_div(loops[k].extent, factor))
        loops[k : k + 1] = [slow, _Axis(fast, factor, slow.role)]
        extents[ix.axis_number(slow.symbol) or 0] = slow.extent
        extents.append(factor)
        change = {slow.symbol: ix.add(ix.mul(slow.symbol, factor), fast)}
        indices, old = (tuple(ix.substitute(x, change, tuple(extents)) for x in xs) for xs in (indices, old))

    speed = {loop.symbol: _speed(loop, indices[:ranked], dict(hints), in_order) for loop in loops}
    loops = [loop for loop in loops if loop.extent != 1]
    loops.sort(key=lambda loop: (loop.role, 0 if loop.role and in_order else -speed[loop.symbol]))
    merged: list[_Axis] = []
    for previous, loop in zip([None, *loops], loops, strict=False):
        if previous is not None and _can_merge(previous, loop, indices):
            merged[-1] = loop._replace(extent=ix.mul(merged[-1].extent, loop.extent))
        else:
            merged.append(loop)
    # In a merged run the slow axes are set to 0, and the fastest runs on through them.
    renumbered = dict.fromkeys(ix.axes(len(extents)), 0) | {loop.symbol: ix.axis(k) for k, loop in enumerate(merged)}
    by_speed = sorted(range(len(merged)), key=lambda k: -speed[merged[k].symbol])
    new_extents = tuple(loop.extent for loop in merged)
    steps = old, tuple(extents), tuple(renumbered.values())
    return steps, new_extents, sum(loop.role == _FOLDED for loop in merged), tuple(by_speed)


def column_of(step: pg.Product, strides: Mapping[ex.Value, Shape]) -> int:
    layout = enumerate(zip(step.output.shape, strides[step.output], strict=True))
    return max(dim for dim, (size, stride) in layout if stride == 1 and size != 1)


def make_nest(step: pg.Loop, program: pg.Program) -> Nest:
    extents, folded = step.extents, _folded_axes(step)

    def address(value: ex.Value, at: Shape) -> Index:
        return ix.flatten(at, program.strides[value], extents)

    flatten = ex.Rewriter({}, extents, lambda value, at: ex.Load(value, (address(value, at),)))
    exprs = tuple(map(flatten, step.exprs[:2] if isinstance(step, pg.Scatter) else step.exprs))
    own = tuple(map(flatten.index, step.at)) if isinstance(step, pg.Scatter) else pg.own_indices(step.writes[0].shape)
    if isinstance(step, pg.SplitReduce):
        own = (0, *pg.own_indices(step.writes[0].shape[1:]))
    writes = tuple(address(output, own) for output in step.writes)

    nodes = list(ex.walk([*exprs, *ex.indirect_exprs(writes)]))
    loads = sorted(
        (node for node in nodes if isinstance(node, ex.Load)), key=lambda load: -len(ix.linear(load.at[0])[0])
    )
    reads = tuple(load.at[0] for load in loads)
    ranked = reads + writes if isinstance(step, pg.Reduce | pg.LastState | pg.Scatter) else writes
    indices = (*ranked, *reads, *(index for node in nodes if not isinstance(node, ex.Load) for index in node.indices))
    roles = dict.fromkeys(folded, _FOLDED)
    if isinstance(step, pg.Product):
        roles[ix.axis(column_of(step, program.strides))] = _COLUMNS
    loops = tuple(_Axis(ix.axis(k), extent, roles.get(ix.axis(k), _FREE)) for k, extent in enumerate(extents))
    splits = not isinstance(step, pg.Product) or step.by_rows
    in_order = isinstance(step, pg.Scan | pg.LastState | pg.Scatter | pg.Product)
    (split, split_extents, merged), new_extents, count, by_speed = _arrange(
        loops, indices, len(ranked), in_order, splits, tuple(program.hints.items())
    )
    # Splitting comes first and on its own, because it is the split axes' ranges that remove the divisions.
    changes = [(split, split_extents)] if len(split_extents) > len(extents) else []
    for indices, ranges in [*changes, (merged, new_extents)]:
        rewrite = ex.Rewriter(ex.at_indices(indices), ranges)
        exprs, writes = tuple(map(rewrite, exprs)), tuple(map(rewrite.index, writes))
    return Nest(step, new_extents, count, by_speed, exprs, writes)
