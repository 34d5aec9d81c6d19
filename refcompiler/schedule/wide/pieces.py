"""Splits one dimension of a region's values into pieces that are values of their own. This is index-set splitting.

A few coordinates become a matrix each, so that vectors run along the pairs and a sum over coordinates is an addition:

    d[i, j, c] = x[i, c] - y[j, c]                 d0[i, j] = x[0, i] - y[0, j];  d1[i, j] = ..
    r[i, j]    = sum over c of d[i, j, c]**2  ->   r[i, j]  = d0[i, j]**2 + d1[i, j]**2

A few columns that are joined to a matrix, as attention's sinks are, become thin values beside it:

    s[i, j] = scores[i, j] if j < n else sink      top[i] = max(max over j of scores[i, j], sink)
    top[i]  = max over j of s[i, j]           ->
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, replaced
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.schedule.wide.regions import Region

_MOST_COORDINATES = 16  # with more, they fill vectors themselves
_MOST_RESULTS = 4  # coordinates of a sum, each of which becomes a reduction


class _Split(NamedTuple):
    """Of a value, along a dimension. Or of a step, along an axis."""

    dim: int
    sizes: Shape

    @property
    def starts(self) -> list[Index]:
        return list(itertools.accumulate(self.sizes[:-1], ix.add, initial=0))


def split_into_pieces(program: pg.Program, region: Region) -> pg.Program:
    if region.has_states:  # a scan takes all of a state at once
        return program
    splitter, touching = _Splitter(program, region), set(region.steps)
    for step in program.steps:
        if step in touching and type(step) in (pg.Map, pg.Reduce) and program.versioned.isdisjoint(step.writes):
            splitter.add(step)  # type: ignore[arg-type]
        elif step in touching and isinstance(step, pg.Extern):
            splitter.steps.append(step.with_arguments(splitter.operand))
        else:
            splitter.steps.append(step)
    return splitter.result()


class _Splitter(Editor):
    def __init__(self, program: pg.Program, region: Region) -> None:
        super().__init__(program)
        self.region = region
        self.pieces: dict[ex.Value, tuple[_Split, list[ex.Value]]] = {}
        self.by_coordinates: dict[tuple[ex.Value, int], ex.Value] = {}

    # Where to split

    def _split_of(self, step: pg.Map | pg.Reduce) -> _Split | None:
        for load in (load for load in step.loads if load.value in self.pieces):
            split, _ = self.pieces[load.value]
            axis = ix.axis_number(load.at[split.dim])
            if axis is not None and step.extents[axis] == load.value.shape[split.dim]:
                return _Split(axis, split.sizes)
        rank = len(step.writes[0].shape)
        if isinstance(step, pg.Reduce) and step in self.region.seeds:  # a distance
            return self._each_alone(step, rank, _MOST_COORDINATES) if len(step.reduced) == 1 else None
        if isinstance(step, pg.Reduce):  # a product with a few columns
            is_wanted = rank > 1 and not self.region.has_products and step.outputs[0] not in self.region.values
            spans = any(ix.axis(rank - 1) in load.symbols for load in step.loads if load.value in self.region.values)
            return self._each_alone(step, rank - 1, _MOST_RESULTS) if is_wanted and not spans else None
        if step.output not in self.region.values:
            return None
        return self._joined(step) or (
            self._each_alone(step, rank - 1, _MOST_COORDINATES) if step in self.region.seeds else None
        )

    @staticmethod
    def _each_alone(step: pg.Loop, axis: int, most: int) -> _Split | None:
        extent = step.extents[axis]
        return _Split(axis, (1,) * extent) if type(extent) is int and 1 < extent <= most else None

    def _joined(self, step: pg.Map) -> _Split | None:
        """For a concatenation or a padding that adds a few columns to a matrix."""
        test, axis = step.body.condition if isinstance(step.body, ex.Guarded) else None, len(step.extents) - 1
        if not isinstance(test, ex.NonNegative) or set(ix.linear(test.index)[0]) != {ix.axis(axis)}:
            return None
        slope, offset = ix.stride_of(test.index, ix.axis(axis)), ix.linear(test.index)[1]
        if slope not in (1, -1):
            return None
        first = ix.mul(offset, -1) if slope == 1 else ix.add(offset, 1)
        sizes = first, ix.sub(step.extents[axis], first)
        is_few = any(type(size) is int and size <= _MOST_RESULTS for size in sizes)
        return _Split(axis, sizes) if is_few and all(ix.proves_le(1, size) for size in sizes) else None

    # Reading pieces

    def _element(self, value: ex.Value, at: Shape, extents: Shape) -> ex.Expr:
        if value in self.pieces:
            split, pieces = self.pieces[value]
            for piece, start, size in zip(pieces, split.starts, split.sizes, strict=True):
                if ix.proves_within(place := ix.sub(at[split.dim], start), size, extents):
                    return ex.Load(piece, replaced(at, split.dim, place))
        return ex.Load(value, at)

    def operand(self, x: object) -> object:
        """A view that lies within one piece is taken from that."""
        if not isinstance(x, pg.Ref) or x.value not in self.pieces or x.strides is None:
            return x
        load = self._element(x.value, x.at, x.shape)
        assert isinstance(load, ex.Load)
        strides = self.steps_through(load, x.shape)
        if load.value is x.value or None in strides:
            return x
        each = zip(x.shape, strides, x.strides, strict=True)
        return pg.Ref(load.value, x.shape, load.at, tuple(old if size == 1 else new for size, new, old in each))

    def _with_coordinates_apart(self, step: pg.Loop, axis: int) -> pg.Loop:
        """Thin operands are copied so that each coordinate is contiguous, where they were interleaved."""

        def on_load(value: ex.Value, at: Shape) -> ex.Expr:
            dim = at.index(ix.axis(axis)) if ix.axis(axis) in at else None
            if dim is None or value in self.region.values or self.strides[value][dim] != 1 or len(at) == 1:
                return ex.Load(value, at)
            if (value, dim) not in self.by_coordinates:
                order = [dim, *(other for other in range(len(at)) if other != dim)]
                copy = self.temporary(value, f"apart{len(self.strides)}", value.shape, order)
                self.by_coordinates[value, dim] = self.fill(step, copy, Array.of(value)).load.value
            return ex.Load(self.by_coordinates[value, dim], at)

        return step.rewritten(ex.Rewriter({}, step.extents, on_load))

    # Writing them

    def add(self, step: pg.Map | pg.Reduce) -> None:
        if (split := self._split_of(step)) is None:
            rewrite = ex.Rewriter({}, step.extents, functools.partial(self._element, extents=step.extents))
            return self.steps.append(step.rewritten(rewrite) if self.pieces.keys() & set(step.reads) else step)
        if set(split.sizes) == {1}:
            step = self._with_coordinates_apart(step, split.dim)  # type: ignore[assignment]
        parts = [self._part(step, split, number) for number in range(len(split.sizes))]
        if isinstance(step, pg.Reduce) and split.dim >= len(step.outputs[0].shape):
            totals = functools.reduce(step.combiner.combine, parts)
            return self.steps.extend(
                pg.Map(x, y, origins=step.origins) for x, y in zip(step.outputs, totals, strict=True)
            )
        for output, loads in zip(step.writes, zip(*parts, strict=True), strict=True):
            self.pieces[output] = split, [load.value for load in loads]
            self.steps.append(pg.Map(output, self._concatenated(output), origins=step.origins))
        return None

    def _part(self, step: pg.Map | pg.Reduce, split: _Split, number: int) -> tuple[ex.Expr, ...]:
        """Adds the step for one piece, and gives its results."""
        axis, start, size = ix.axis(split.dim), split.starts[number], split.sizes[number]
        extents, rank = replaced(step.extents, split.dim, size), len(step.writes[0].shape)
        place = start if size == 1 else ix.add(start, axis)
        rewrite = ex.Rewriter({axis: place}, extents, functools.partial(self._element, extents=extents))
        bodies = tuple(map(rewrite, step.exprs))
        if isinstance(step, pg.Reduce) and ix.mul(*extents[rank:]) == 1:
            return bodies
        order = sorted(range(rank), key=lambda dim: -self.typical(self.strides[step.writes[0]][dim]))
        outputs = tuple(self.temporary(output, f"piece{number}", extents[:rank], order) for output in step.writes)
        if isinstance(step, pg.Reduce):
            self.steps.append(replace(step, outputs=outputs, body=bodies, reduced=extents[rank:]))
        else:
            self.steps.append(replace(step, output=outputs[0], body=bodies[0]))
        return tuple(Array.of(output).expr for output in outputs)

    def _concatenated(self, value: ex.Value) -> ex.Expr:
        """For whatever still needs the value whole."""
        (split, pieces), own = self.pieces[value], pg.own_indices(value.shape)
        whole: ex.Expr | None = None
        for piece, start, size in zip(pieces, split.starts, split.sizes, strict=True):
            place = ix.sub(own[split.dim], start)
            element = ex.Load(piece, replaced(own, split.dim, 0 if size == 1 else place))
            whole = element if whole is None else ex.guarded(ex.NonNegative(place), element, whole)
        assert whole is not None
        return whole
