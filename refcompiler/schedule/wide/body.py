"""Writes one pass over a region as a loop: the steps for a chunk of rows, and the results that leave each chunk.

    top[i0] = max over i1 of logits[i0, i1] + bias[i0]      ->      .. of logits[i0, i1] + bias[position + i0]

A value keeps its rank. Of the dimensions that number its rows, the last takes the chunk and the others shrink to 1.
A result for each row is written through a window that moves with the loop. One across rows is combined with a total.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.combiner import Combiner, Recurrence
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.loops import POSITION, SIZE, Window, loop_over
from refcompiler.ir.ops import compute_dtype
from refcompiler.schedule.wide.accesses import operand_axes
from refcompiler.schedule.wide.cuts import Cut, Dims, count, row_number

REASON = "a wide matrix is computed a chunk at a time"


def write_loop(
    outer: Editor, storage: dict[ex.Value, ex.Value], cut: Cut, number: int, sinks: list[pg.Step], rows: int
) -> None:
    """Adds pass `number` to the outer program, whose `storage` gains the totals."""
    body = _Body(outer, storage, cut, number, rows)
    for step in cut.steps_of(number, sinks):
        body.add(step, step in sinks)
    body.finish(tuple(dict.fromkeys(origin for sink in sinks for origin in sink.origins)))


def _shrunk(items: Sequence[Index], dims: Dims, last: Index, others: Index = 1) -> Shape:
    return tuple(last if dim == dims[-1] else others if dim in dims else item for dim, item in enumerate(items))


class _OnChunks(ex.Rewriter):
    """`from_chunk` gives what stands for a load, or None if it reads the whole of a tensor in memory."""

    from_chunk: Callable[[ex.Load], ex.Expr | None]

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        found = self.from_chunk(node) if isinstance(node, ex.Load) else None
        return super()._rewrite(node) if found is None else found


class _Body:
    def __init__(self, outer: Editor, storage: dict[ex.Value, ex.Value], cut: Cut, number: int, rows: int) -> None:
        self.outer, self.outer_storage, self.cut, self.number, self.rows = outer, storage, cut, number, rows
        self.size = SIZE if ix.exact_div(cut.length, rows) is None else rows
        self.inner = Editor(cut.program)
        self.storage: dict[ex.Value, ex.Value] = {}
        self.chunks: dict[ex.Value, ex.Value] = {}
        self.results: dict[ex.Value, tuple[pg.Ref, Window | None]] = {}  # by the input through which each is written
        self.updates: list[tuple[ex.Value, ex.Value | None]] = []
        self.write_backs: list[pg.Step] = []
        self.afterwards: list[pg.Step] = []

    # Rows

    def _in_own_rows(self, row: Index, rows: Index) -> tuple[Index, ex.Expr]:
        """The number of one of the loop's rows in a value that has so many, and whether the value has that row."""
        if rows == self.cut.length:
            return row, ex.TRUE
        run, own = (ix.exact_div(each, self.cut.runs) for each in (self.cut.length, rows))
        place = row if self.cut.runs == 1 else ix.mod(row, run)
        start = 0 if self.cut.runs == 1 else ix.mul(ix.floordiv(row, run), own)
        return ix.add(start, place), ex.NonNegative(ix.sub(ix.add(own, -1), place))

    def _in_loop_rows(self, load: ex.Load, extents: Shape) -> Index:
        """The other way round: which of the loop's rows a load reads."""
        dims, runs = self.cut.dims[load.value], self.cut.runs
        number, rows = row_number(load, dims, extents), count(load.value.shape, dims)
        if rows == self.cut.length:
            return number
        run, own = (ix.exact_div(each, runs) for each in (self.cut.length, rows))
        return ix.add(ix.mul(ix.floordiv(number, own, extents), run), ix.mod(number, own, extents))

    def _order(self, value: ex.Value) -> list[int]:
        strides = self.outer.strides[value]
        return sorted(range(len(value.shape)), key=lambda dim: -self.outer.typical(strides[dim]))

    def _chunk(self, value: ex.Value) -> ex.Value:
        """A value that is combined across rows has its own shape, and holds one chunk's share."""
        if value not in self.cut.dims:
            return value
        if value not in self.chunks:
            dims = self.cut.dims[value]
            self.chunks[value] = chunk = value.derived("chunk", _shrunk(value.shape, dims, self.size))
            self.inner.strides[chunk] = ix.dense_strides(_shrunk(value.shape, dims, self.rows), self._order(value))
        return self.chunks[value]

    def _rewriter(self, step: pg.Step) -> tuple[_OnChunks, Shape, ex.Expr]:
        """What takes a step's expressions to one chunk, its extents there, and whether it has the current row."""
        axes, extents = self.cut.axes[step], self.cut.accesses[step].extents
        place = 0 if self.size == 1 else ix.axis(axes[-1])
        own, has_row = self._in_own_rows(ix.add(POSITION, place), count(extents, axes))
        digits = ix.unflatten(own, tuple(extents[k] for k in axes))
        extents = _shrunk(extents, axes, self.size)
        rewrite = _OnChunks(dict(zip(map(ix.axis, axes), digits, strict=True)), extents)

        def from_chunk(load: ex.Load) -> ex.Expr | None:
            if not self.cut.is_computed_in(self.number, step, load):
                return None
            at = _shrunk([rewrite.index(index) for index in load.at], self.cut.dims[load.value], place, 0)
            return ex.Load(self._chunk(load.value), at)

        rewrite.from_chunk = from_chunk
        return rewrite, extents, has_row

    # Steps

    def add(self, step: pg.Step, is_sink: bool) -> None:
        if step in self.cut.picks:
            assert isinstance(step, pg.Map)
            return self._pick(step)
        self.inner.steps.append(self._call(step) if isinstance(step, pg.Extern) else self._loop(step))
        if is_sink and self.cut.is_across(step):
            self._accumulate(step)
        elif is_sink:
            for value in step.writes:
                self._write_rows(value, step)
        return None

    def _loop(self, step: Any) -> pg.Step:
        rewrite, extents, has_row = self._rewriter(step)
        rows = {ix.axis(k) for k in self.cut.axes[step]}
        reads_rows = any(rows & load.symbols and rewrite.from_chunk(load) is None for load in step.loads)
        # A row that the step lacks may hold anything, so long as it reads no memory and counts in no total.
        has_row = has_row if reads_rows or self.cut.is_across(step) else ex.TRUE
        if isinstance(step, pg.Map):
            body = ex.guarded(has_row, rewrite(step.body), ex.const(0, step.output.dtype))
            return replace(step, output=self._chunk(step.output), body=body)
        if isinstance(step, pg.Scatter):
            changed = rewrite(ex.Load(step.output, step.at))
            assert isinstance(changed, ex.Load)
            base, condition = self._chunk(step.base), ex.guarded(has_row, rewrite(step.condition), ex.FALSE)
            self.storage[changed.value] = self.storage.get(base, base)
            return pg.Scatter(
                changed.value,
                base,
                extents,
                changed.at,
                rewrite(step.update),
                condition,
                step.combiner,
                origins=step.origins,
            )
        # A recurrence has no identity, and its rows never meet.
        is_serial = isinstance(step.combiner, Recurrence)
        idle = [ex.const(0, x.dtype) for x in step.body] if is_serial else step.combiner.identity
        states = tuple(ex.guarded(has_row, rewrite(x), other) for x, other in zip(step.body, idle, strict=True))
        step = replace(step, outputs=tuple(map(self._chunk, step.outputs)), body=states)
        return replace(step, reduced=extents[len(step.outputs[0].shape) :]) if isinstance(step, pg.Reduce) else step

    def _call(self, call: pg.Extern) -> pg.Step:
        rewrite, extents, has_row = self._rewriter(call)
        own, refs = self.cut.axes[call], dict[int, pg.Ref]()
        for (ref, axes), load in zip(operand_axes(call), self.cut.accesses[call].reads, strict=True):
            shape = tuple(
                extents[k] if k in own and size != 1 else size for k, size in zip(axes, ref.shape, strict=True)
            )
            element = rewrite(load)
            if shape != ref.shape and rewrite.from_chunk(load) is None:
                element = ex.guarded(has_row, element, ex.const(0, load.dtype))
            to_dims = dict(zip(map(ix.axis, axes), pg.own_indices(shape), strict=True))
            refs[id(ref)] = self._as_operand(call, len(refs), Array(shape, ex.Rewriter(to_dims, shape)(element)), ref)

        def on_chunk(x: Any) -> Any:
            if isinstance(x, ex.Value | pg.Into):
                return self._chunk(x) if isinstance(x, ex.Value) else pg.Into(self._chunk(x.value))
            return refs.get(id(x), x)

        return replace(call.with_arguments(on_chunk), results=pg.map_tree(on_chunk, call.results), optional=True)

    def _as_operand(self, call: pg.Extern, number: int, x: Array, whole: pg.Ref) -> pg.Ref:
        """A view where the rows lie evenly apart, and otherwise a copy."""
        assert whole.strides is not None
        strides = self.inner.steps_through(x.expr, x.shape) if isinstance(x.expr, ex.Load) else [None]
        if None in strides:
            x = self.inner.fill(
                call, self.inner.temporary(call.writes[0], f"operand{number}", x.shape, None, x.dtype), x
            )
            return pg.Ref.whole(x.load.value, self.inner.strides[x.load.value])
        each = zip(x.shape, strides, whole.strides, strict=True)
        return pg.Ref(x.load.value, x.shape, x.load.at, tuple(old if size == 1 else new for size, new, old in each))

    # Results

    def _write_back(self, given: ex.Value, new: ex.Expr, step: pg.Step) -> None:
        """They come last, since one total may be needed to update another."""
        value, version = (self.inner.temporary(given, role, given.shape) for role in ("next", "updated"))
        self.inner.strides[value] = ix.dense_strides(given.shape, self._order(self.results[given][0].value))
        self.inner.strides[version], self.storage[version] = self.inner.strides[given], given
        self.inner.steps.append(pg.Map(value, new, origins=step.origins))
        self.write_backs.append(pg.Map(version, Array.of(value).expr, origins=step.origins))

    def _give(self, value: ex.Value, role: str, shape: Shape, window: Window | None) -> ex.Value:
        """The input of the body through which it writes one of the outer program's values."""
        given = value.derived(role, shape)
        self.inner.strides[given] = self.outer.strides[value]
        self.results[given] = pg.Ref.whole(value, self.outer.strides[value]), window
        return given

    def _write_rows(self, value: ex.Value, step: pg.Step) -> None:
        dims, chunk, by_rows = self.cut.dims[value], self._chunk(value), value
        if value.shape != (shape := _shrunk(value.shape, dims, self.cut.length)):
            by_rows = self.outer.temporary(value, "rows", shape, self._order(value))
            own = Array.of(value).load
            at = _shrunk(own.at, dims, self._in_loop_rows(own, value.shape), 0)
            self.afterwards.append(pg.Map(value, ex.Load(by_rows, at), origins=step.origins))
        self.updates.append((by_rows, None))
        self._write_back(self._give(by_rows, "window", chunk.shape, Window(dims[-1])), Array.of(chunk).expr, step)

    def _total(self, value: ex.Value, start: ex.Expr, step: pg.Step) -> ex.Value:
        """The input of the body that carries a result from one chunk to the next."""
        total, strides = value, self.outer.strides[value]
        if start.dtype != value.dtype:
            total = value.derived("exact", dtype=start.dtype)
            self.afterwards.append(pg.Map(value, Array.of(total).to(value.dtype).expr, origins=step.origins))
        first = total.derived("initial")
        self.outer.strides[total] = self.outer.strides[first] = strides
        self.outer.steps.append(pg.Map(first, start, origins=step.origins))
        self.outer_storage[total] = first
        self.updates.append((total, first))
        return self._give(total, "total", total.shape, None)

    def _accumulate(self, step: pg.Step) -> None:
        combiner = (
            step.combiner if isinstance(step, pg.Reduce) else Combiner("sum", (compute_dtype(step.writes[0].dtype),))
        )
        totals = [self._total(value, idle, step) for value, idle in zip(step.writes, combiner.identity, strict=True)]
        shares = [Array.of(value).widen().expr for value in step.writes]
        for total, new in zip(totals, combiner.combine([Array.of(x).expr for x in totals], shares), strict=True):
            self._write_back(total, new, step)

    def _pick(self, step: pg.Map) -> None:
        """Each element is taken in the chunk that has its row."""
        load, total = step.body, self._total(step.output, ex.const(0, step.output.dtype), step)
        assert isinstance(load, ex.Load)
        place = ix.sub(self._in_loop_rows(load, step.extents), POSITION)
        found = ex.Load(self._chunk(load.value), _shrunk(load.at, self.cut.dims[load.value], place, 0))
        self._write_back(total, ex.guarded(ex.in_range(place, self.size), found, Array.of(total).expr), step)

    # The loop

    def finish(self, origins: tuple[pg.Origin, ...]) -> None:
        program, steps = self.cut.program, (*self.inner.steps, *self.write_backs)
        made = {*self.results, *(value for step in steps for value in step.writes)}
        taken = list(dict.fromkeys(value for step in steps for value in step.reads if value not in made))
        values = [*taken, *made]
        layouts = [[value.shape, self.inner.strides[value]] for value in values]
        sizes = pg.symbols_in(layouts).union(*(step.symbols for step in steps)) - {POSITION, SIZE}
        operands = {
            **{size: (size, None) for size in sorted(sizes, key=str)},
            **{value: (pg.Ref.whole(value, self.outer.strides[value]), None) for value in taken},
            **self.results,
        }
        body = pg.Program(
            f"{program.name}_{self.cut.matrix.name}_pass{self.number}",
            (POSITION, SIZE, *operands),
            steps,
            (),
            {value: self.inner.strides[value] for value in values},
            self.storage,
            {},
            {**program.hints, POSITION: self.rows, SIZE: self.rows},
        )
        loop = loop_over(body, self.cut.length, self.rows, list(operands.values()), self.updates, REASON, origins)
        self.outer.steps += [loop, *self.afterwards]
