"""Splits the reductions and scans that have too few rows to keep the device busy.

    y[i0] = sum over i1 < 65536 of x[i0, i1]    ->    partial[i0, i1] = sum over i2 < 2048 of x[i0, 2048*i1 + i2]
                                                      y[i0]           = sum over i1 < 32 of partial[i0, i1]

A sum of whole rows becomes a `SplitReduce` instead, where the device has that. A scan first reduces its pieces, and
then scans each piece on from the total of those before it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from refcompiler.backends.device import Capabilities, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range, non_negative, where
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.schedule import partials
from refcompiler.schedule.group import FEWEST_CROSSED_ROWS
from refcompiler.schedule.nest import Nest, make_nest
from refcompiler.schedule.steering import Steering

_SHORTEST_PART = 16  # or storing the partial results would cost as much as reading the rows
_LEAST_FILL = 32  # a split that fills less of the device than one part in so many saves less than its launch costs
_PIECE_COUNTS = 2, 8, 32, 128, 512  # that a policy is offered


def split_long_reductions(program: pg.Program, targets: Targets, steering: Steering) -> pg.Program:
    editor = Editor(program)
    folds = {(ix.mul(*s.extents), ix.mul(*s.reduced)) for s in program.steps if type(s) is pg.Reduce}
    for step in program.steps:
        if type(step) in (pg.Reduce, pg.Scan) and isinstance(step, pg.Folding) and 0 not in step.extents:
            device = targets(step.device)
            assert device is not None
            editor.steps += _Splitter(step, editor, device.capabilities).steps(steering, folds)
        else:
            editor.steps.append(step)
    return editor.result()


def _evenly(total: Index, wanted: int) -> int:
    """A count of pieces that is near the wanted one, and leaves none of them short if that can be."""
    counts = range(wanted, wanted // 2, -1) if type(total) is int else ()
    return next((count for count in counts if total % count == 0), 1 << wanted.bit_length() - 1)


class _Splitter:
    def __init__(self, step: pg.Folding, editor: Editor, limits: Capabilities) -> None:
        self.step, self.editor, self.program, self.limits = step, editor, editor.program, limits
        folded = (step.extents[step.dim],) if isinstance(step, pg.Scan) else step.extents[len(step.outputs[0].shape) :]
        self.total = ix.mul(*folded)
        self.length = editor.typical(self.total)
        self.rows = editor.typical(*step.extents) // self.length

    def steps(self, steering: Steering, folds: Container[tuple[Index, Index]]) -> Sequence[pg.Step]:
        """`folds` has the iterations and the length of a row, for each of the program's reductions."""
        step, limits = self.step, self.limits
        if self.length == 1 or (isinstance(step, pg.Scan) and (step.is_serial or not limits.splits_scans)):
            return [step]
        is_taken = isinstance(step, pg.Scan) or self.rows > 1 or not limits.cross_row_reductions
        nest, pieces = None, 1
        if is_taken and self.rows * self.length >= limits.shortest_split:
            nest = make_nest(step, self.program) if limits.narrowest_tile > 1 or limits.shared_rows else None
            usual = self._part_count(nest, folds) if nest and isinstance(step, pg.Reduce) else 0
            counts = usual, 0, *(n for n in (usual // 2, usual * 2) if 2 <= n <= self.length // 2)
            if isinstance(step, pg.Reduce) and (parts := steering.choose("shares", counts, [step], self.program)):
                return partials.split_by_rows(self.editor, step, parts)
            pieces = self._piece_count(nest)
        counts = pieces, 1, *(_evenly(self.total, n) for n in _PIECE_COUNTS if steering and 2 * n <= self.length)
        if (pieces := steering.choose("split", counts, [step], self.program)) == 1:
            return [step]
        columnar = nest is not None and nest.is_columnar
        if isinstance(step, pg.Scan):
            return self._scan_in_pieces(step, pieces, columnar)
        assert isinstance(step, pg.Reduce)
        return self._reduce_in_pieces(step, pieces, columnar)

    def _largest_load(self) -> ex.Load | None:
        return max(self.step.loads, key=lambda load: ix.estimate(load.value.numel, self.program.hints), default=None)

    def _tile(self) -> int:
        load = self._largest_load()
        return max(self.limits.narrowest_tile // load.dtype.itemsize, 1) if load else 1

    def _piece_count(self, nest: Nest | None) -> int:
        limits, tile = self.limits, self._tile() if nest and nest.is_columnar else 1
        elements = self.length * min(tile, self.rows)
        tiles = -(-self.rows // tile)
        wanted = limits.parallel_rows // tiles
        if elements < limits.shortest_split or wanted < limits.fewest_pieces:
            return 1
        wanted = min(wanted, elements // limits.shortest_piece, self.length // 2)
        pays = wanted >= limits.fewest_pieces and wanted * tiles >= limits.parallel_rows // _LEAST_FILL
        return _evenly(self.total, wanted) if pays else 1

    def _part_count(self, nest: Nest, folds: Container[tuple[Index, Index]]) -> int:
        limits, width = self.limits, self.step.outputs[0].numel
        fits = type(width) is int and 1 < width <= limits.widest_cross_row_result and nest.folds_slowest_axes
        is_long = self.length >= FEWEST_CROSSED_ROWS and self.length * self.rows >= 8 * limits.shortest_split
        if not (limits.shared_rows and fits and is_long):
            return 0
        count = limits.parallel_rows
        if (ix.mul(*self.step.extents), width) not in folds:  # no row is needed whole, so columns can be shared out too
            return max(min(count // -(-width // self._tile()), self.length // _SHORTEST_PART), 2)
        # A further part gains less than the one before, and costs as much: its results are stored and read again.
        each, turns = max(count // limits.fewest_pieces, 1), math.isqrt(3 * limits.widest_cross_row_result // width)
        turns = max(min(turns, limits.fewest_pieces, self.length // (each * _SHORTEST_PART)), 1)
        return max(min(each * turns, self.length // 2), 2)

    def _values(self, role: str, shape: Shape, order: Sequence[int] | None = None) -> tuple[ex.Value, ...]:
        return tuple(self.editor.temporary(output, role, shape, order) for output in self.step.outputs)

    def _slowest_first(self, axes: Shape) -> list[int]:
        """The numbers of some axes, in the order that memory has them."""
        load, numbers = self._largest_load(), list(range(len(axes)))
        address = self.editor.address(load, self.step.extents) if load else 0
        strides = [ix.stride_of(address, axis) for axis in axes]
        if None in strides or 0 in strides:
            return numbers
        return sorted(numbers, key=lambda k: -abs(ix.estimate(strides[k], self.program.hints)))

    def _cut(self, dims: Sequence[int], pieces: int) -> list[Array]:
        """The body with the other dimensions first, then the piece, and then the place in it."""
        extents = self.step.extents
        others = [dim for dim in range(len(extents)) if dim not in dims]
        shape = (*(extents[dim] for dim in others), pieces, ix.ceildiv(self.total, pieces))
        *own, piece, place = pg.own_indices(shape)
        position = ix.add(ix.mul(piece, shape[-1]), place)
        at = dict(zip([*others, *dims], [*own, *ix.unflatten(position, tuple(extents[d] for d in dims), shape)]))  # noqa: B905
        parts = (Array(extents, part).reindex(shape, map(at.get, range(len(extents)))) for part in self.step.body)
        inside, identity = in_range(shape, position, self.total), self.step.combiner.identity
        return [guarded(inside, part, Array((), idle)) for part, idle in zip(parts, identity, strict=True)]

    @staticmethod
    def _order(terms: Sequence[Array], columnar: bool) -> list[int] | None:
        """Where results are neighbours in memory, each piece's partial results are too."""
        pieces = terms[0].rank - 2
        return [pieces, *range(pieces)] if columnar else None

    def _reduce_in_pieces(self, step: pg.Reduce, pieces: int, columnar: bool) -> Sequence[pg.Step]:
        rank = len(step.outputs[0].shape)
        terms = self._cut([rank + k for k in self._slowest_first(ix.axes(len(step.reduced), rank))], pieces)
        return partials.split(self.editor, step, terms, 1, self._order(terms, columnar))

    def _scan_in_pieces(self, step: pg.Scan, pieces: int, columnar: bool) -> list[pg.Step]:
        state, combiner = self._cut([step.dim], pieces), step.combiner
        shape = state[0].shape
        totals = partials.partial_results(self.editor, step, state, shape[:-1], self._order(state, columnar))
        rank = len(shape)
        pairs = (*shape[:-1], pieces)
        *own, piece, other = pg.own_indices(pairs)
        is_before = non_negative(pairs, ix.add(ix.sub(piece, other), -1))
        earlier = [
            where(is_before, Array.of(value).reindex(pairs, [*own, other]), Array((), idle)).expr
            for value, idle in zip(totals.outputs, combiner.identity, strict=True)
        ]
        before = replace(totals, outputs=self._values("before", shape[:-1]), body=tuple(earlier), reduced=(pieces,))
        order = [rank - 2, rank - 1, *range(rank - 2)] if columnar else None
        within = self._values("within", shape, order)
        scan = replace(step, outputs=within, body=tuple(part.expr for part in state), dim=rank - 1)

        own = list(pg.own_indices(step.extents))
        position = own.pop(step.dim)
        at = [*own, *ix.unflatten(position, shape[-2:], step.extents)]
        parts = [Array.of(value).reindex(step.extents, at[: len(value.shape)]) for value in (*before.outputs, *within)]
        results = combiner.combine([x.expr for x in parts[: len(within)]], [x.expr for x in parts[len(within) :]])
        ends = [pg.Map(output, body, origins=step.origins) for output, body in zip(step.outputs, results, strict=True)]
        return [totals, before, scan, *ends]
