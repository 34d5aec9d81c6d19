"""Replaces each Dot by the calls of a micro-kernel, with the local arrays that it packs into and sums into.

    parallel for m by 528, n by 16:                 parallel for m by 528, n by 16:
        for k by 256, carrying sums:                    for k by 256:
            next sums = sums + dot of a, b      ->          pack this slice of b
        out[..] = max(sums, 0)                              for tile in m by 6:
                                                                multiply the tile
                                                                if last slice: out[..] = max(sums[..], 0)

So an epilogue meets each tile of results while that is still in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from refcompiler.backends.c import gemm, gemv, integers, pairs, windows
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.nodes import Lanes, Rows
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder

Statements = list[tl.Statement]


def microkernels(function: tl.Function) -> tl.Function:
    b = Builder(function)
    return b.finish((_Product if function.kernel.is_product else _Chain)(b).rewritten())


def _before_loop(body: tl.Body, axis: tl.Axis, shared: Sequence[tl.Statement]) -> tl.Body:
    """Adds work that all the iterations of a loop share."""

    def in_body(statements: tl.Body) -> Iterator[tl.Statement]:
        for s in statements:
            yield from [*shared, s] if isinstance(s, tl.Loop) and s.axis == axis else [s]

    return tl.each_body(body, in_body)


class _Product:
    def __init__(self, b: Builder) -> None:
        assert isinstance(b.config, CpuConfig)
        self.b, self.config, statements = b, b.config, list(tl.walk(b.function.body))
        (self.dot,) = (s for s in statements if isinstance(s, tl.Dot))
        *_, self.task = (
            s for s in statements if isinstance(s, tl.Loop) and s.axis in (self.dot.rows, self.dot.columns)
        )
        # A task is the block of K if that is held, then the Dot or the loops around it, and then the epilogue.
        place = next(k for k, s in enumerate(self.task.body) if self.dot in tl.walk([s]))
        self.before, summing, self.after = self.task.body[:place], self.task.body[place], self.task.body[place + 1 :]
        self.loops = [s for s in tl.walk([summing]) if isinstance(s, tl.Loop)]
        (self.result,) = summing.writes

    def rewritten(self) -> tl.Body:
        ways = {"gemm": self._gemm, "windows": self._windows, "gemv": self._gemv, "integers": self._integers}
        ways |= {"pairs": self._pairs, "amx": self._pairs}
        for_rows, task = ways[self.config.microkernel or ""]()
        # Where batches differ in length, threads must be able to take over any task. So one packs its own rows.
        is_serial = self.b.kernel.is_ragged and self.config.packs_rows
        loop = replace(self.task, parallel=False) if is_serial else self.task

        def in_body(body: tl.Body) -> Iterator[tl.Statement]:
            for s in body:
                is_task = isinstance(s, tl.Loop) and s.axis == self.task.axis
                yield from [*for_rows, loop.with_body([*self.before, *task])] if is_task else [s]

        return tl.each_body(self.b.function.body, in_body)

    def _epilogue(self, rows: tl.Axis, sums: ex.Value, place: Index) -> tl.Statement:
        """For some rows of the block, whose sums start at that place in their array."""
        columns = self.dot.columns
        address = ix.add(place, ix.mul(rows.place, columns.block), columns.place)
        return Rows(rows, (Lanes(columns, (tl.Let(self.result, ex.Load(sums, (address,))), *self.after)),))

    def _tile(self, height: int) -> tl.Axis:
        return replace(self.dot.rows, name="tile", block=height)

    def _over(self, tile: tl.Axis, body: Statements) -> tl.Loop:
        return tl.Loop(tile, tl.Span(self.dot.rows.first, self.dot.rows.end), tuple(body))

    def _gemv(self) -> tuple[Statements, Statements]:
        dot = self.dot
        sums = self.b.local("sums", dot.rows.block * dot.columns.block, dot.var.dtype)
        copy, multiply = gemv.routines(self.b, dot, sums, dot.columns.block)
        return [copy], [multiply, self._epilogue(dot.rows, sums, 0)]

    def _windows(self) -> tuple[Statements, Statements]:
        multiply = windows.MultiplyWindows.of(self.b, self.dot, self.config.panel)
        return [], [multiply, self._epilogue(self.dot.rows, multiply.sums, 0)]

    def _integers(self) -> tuple[Statements, Statements]:
        sums = self.b.local("sums", self.dot.rows.block * self.dot.columns.block)
        copy, multiply = integers.routines(self.b, self.dot, sums, self.config.lanes)
        return [copy], [multiply, self._epilogue(self.dot.rows, sums, 0)]

    def _pairs(self) -> tuple[Statements, Statements]:
        squares, tile = pairs.Squares.of(self.b, self.dot), self._tile(pairs.SIDE)
        task: Statements = [pairs.MultiplyFewRows(squares), self._epilogue(self.dot.rows, squares.sums, 0)]
        if squares.has_many_rows:
            each_tile = [pairs.MultiplyTile(squares, tile), self._epilogue(tile, squares.sums, 0)]
            task = [pairs.PackColumns(squares), self._over(tile, each_tile)]
        return [pairs.PackRows(squares)], [pairs.BEGIN, *task, pairs.END]

    def _several_panels(self) -> tuple[Statements, Statements]:
        dot, tile = self.dot, self._tile(TUNING.wide_product_rows)
        panels = gemm.PackPanels.of(self.b, dot, self.config, dot.columns)
        sums = self.b.local("sums", tile.block * dot.columns.block)
        each = ex.Load(sums, (ix.add(ix.mul(tile.place, dot.columns.block), dot.columns.place),))
        assert isinstance(dot.left, ex.Load)
        multiply = gemm.MultiplyBlock(replace(dot, rows=tile), dot.left, panels, each, resumes=False)
        return [], [
            *[panels] * (not self.config.is_packed),
            self._over(tile, [multiply, self._epilogue(tile, sums, 0)]),
        ]

    def _gemm(self) -> tuple[Statements, Statements]:
        if self.dot.columns.block != self.config.panel:
            return self._several_panels()
        b, dot, config, tile = self.b, self.dot, self.config, self._tile(gemm.TILE_ROWS)
        is_one_slice = not self.loops
        # With one slice, a tile is finished at once, and the next can take its place.
        sums = b.local("sums", (tile if is_one_slice else dot.rows).block * config.panel)
        place = 0 if is_one_slice else ix.mul(ix.sub(tile.first, dot.rows.first), config.panel)
        panel = None if config.is_packed else b.local("panel", dot.axis.block * config.panel)
        length = ix.add(dot.axis.extent, gemm.SPARE_STEPS)
        packed_rows = b.local("left", ix.mul(dot.rows.block, length)) if config.packs_rows else None
        for_rows, terms = self._terms()
        product = gemm.Sliced(dot, b.extents, config, is_one_slice, sums, panel, packed_rows, terms)
        epilogue = self._epilogue(tile, sums, place)
        finish = epilogue if is_one_slice else tl.If(product.is_last, (epilogue,))
        task: Statements = [
            gemm.PackSlice(product),
            self._over(tile, [gemm.MultiplyTile(product, tile, place), finish]),
        ]
        if not is_one_slice:
            # The epilogue runs in the last slice, so there must be one, even of nothing.
            slices = tl.Span(terms.start, ix.maximum(terms.stop, ix.add(terms.start, 1)))
            task = [tl.Loop(dot.axis, slices, tuple(task))]
        return [*for_rows, *[gemm.PackRows(product)] * config.packs_rows], task

    def _terms(self) -> tuple[Statements, tl.Span]:
        """The part of K that is summed. Ends that are read from data get names, as those of a block."""
        axis = self.dot.axis
        (span,) = (s.span for s in (*self.before, *self.loops) if isinstance(s, tl.Block | tl.Loop) and s.axis == axis)
        if not self.b.kernel.is_ragged:
            return [], span
        terms = self.b.axis("terms", axis.extent, axis.extent)
        return [tl.Block(terms, span)], tl.Span(0 if span.start == 0 else terms.first, terms.end)


class _Chain:
    """Each result of a Dot lies in a local array, and so does each operand that is not in memory already."""

    def __init__(self, b: Builder) -> None:
        assert isinstance(b.config, CpuConfig)
        self.b, self.config, statements = b, b.config, list(tl.walk(b.function.body))
        dots = [s for s in statements if isinstance(s, tl.Dot)]
        self.rows = next(dot.rows if not dot.sums_rows else dot.axis for dot in dots)
        self.results: dict[ex.Expr, ex.Load] = {}
        for dot in (dot for dot in dots if not dot.sums_rows and dot.var not in self.results):
            self.results[dot.var] = self._array(dot.var, dot.columns)
        # A sum that is carried through a loop is added to in place.
        carries = (carry for s in statements if isinstance(s, tl.Loop) for carry in s.carries)
        self.results |= {carry.var: self.results[carry.next] for carry in carries if carry.next in self.results}
        self.in_arrays = ex.Rewriter(known=self.results)
        self.operands: dict[tuple[ex.Expr, tl.Axis], ex.Load] = {}
        for dot in dots:
            self._place_operands(dot)
        self.lets = {s.var for s in statements if isinstance(s, tl.Let)}
        self.panels: dict[int, gemm.PackPanels] = {}

    def _array(self, like: ex.Expr, along: tl.Axis) -> ex.Load:
        pitch, stem = self.config.pitch(along.block), like.name if isinstance(like, tl.Tile) else "operand"
        array = self.b.local(f"{stem}_rows", ix.mul(self.rows.block, pitch), like.dtype)
        return ex.Load(array, (ix.add(ix.mul(self.rows.place, pitch), along.place),))

    def _place_operands(self, dot: tl.Dot) -> None:
        if dot.sums_rows:
            wanted = [(dot.left, dot.rows), (dot.right, dot.columns)]
        else:
            has_variables = any(isinstance(node, ex.Var) for node in ex.walk([dot.left]))
            has_steps = isinstance(dot.left, ex.Load) and ix.stride_of(dot.left.at[0], dot.axis.symbol) is not None
            is_readable = not has_variables and (has_steps or self.config.microkernel == "gemv")
            wanted = [] if is_readable else [(dot.left, dot.axis)]
        for operand, along in wanted:
            if operand not in self.results and (operand, along) not in self.operands:
                self.operands[operand, along] = self._array(operand, along)

    def rewritten(self) -> tl.Body:
        body = tl.each_body(self.b.function.body, self._in_body)
        return _before_loop(body, self.rows, list(self.panels.values()))

    def _store(self, array: ex.Load, value: ex.Expr) -> tl.Statement:
        return tl.Store(array.value, array.at[0], self.in_arrays(value))

    def _in_body(self, body: tl.Body) -> Iterator[tl.Statement]:
        stored: set[ex.Load] = set()
        crossing = {s.var: s for s in body if isinstance(s, tl.Dot) and s.sums_rows}

        def operand(x: ex.Expr, along: tl.Axis) -> Iterator[tl.Statement]:
            if (array := self.operands.get((x, along))) and x not in self.lets and array not in stored:
                stored.add(array)
                yield self._store(array, x)

        for s in body:
            if isinstance(s, tl.Dot) and s.var not in crossing:
                yield from operand(s.left, s.axis)
                yield from self._multiply(s)
            elif isinstance(s, tl.Update):
                dot = crossing[s.value]  # type: ignore[index]
                yield from (*operand(dot.left, dot.rows), *operand(dot.right, dot.columns))
                left, right = self._operand(dot.left, dot.rows), self._operand(dot.right, dot.columns)
                assert isinstance(left, ex.Load) and isinstance(right, ex.Load)
                yield gemm.AddAcrossRows(dot, left, right, ex.Load(s.buffer, (s.address,)))
            elif isinstance(s, tl.Loop):
                yield from (self._store(self.results[x.var], x.initial) for x in s.carries if x.var in self.results)
                others = (carry for carry in s.carries if carry.var not in self.results)
                yield replace(s, carries=tuple(carry._replace(next=self.in_arrays(carry.next)) for carry in others))
            elif not isinstance(s, tl.Dot):
                yield s if isinstance(s, tl.Compound) else s.rewritten(self.in_arrays)
                # An operand is stored where it is computed, which may be outside the loop that multiplies it.
                yield from (self._store(array, x) for (x, _), array in self.operands.items() if x in s.writes)

    def _operand(self, x: ex.Expr, along: tl.Axis) -> ex.Expr:
        return self.operands.get((x, along)) or self.in_arrays(x)

    def _multiply(self, dot: tl.Dot) -> Iterator[tl.Statement]:
        sums, left = self.results[dot.var], self._operand(dot.left, dot.axis)
        if self.config.microkernel == "gemv":
            pitch = ix.stride_of(sums.at[0], self.rows.symbol)
            yield from gemv.routines(self.b, replace(dot, left=left), sums.value, pitch)
            return
        if dot.addend is not None and self.in_arrays(dot.addend) is not sums:
            yield self._store(sums, dot.addend)
        if dot.source not in self.panels:
            self.panels[dot.source] = gemm.PackPanels.of(self.b, dot, self.config)
        assert isinstance(left, ex.Load)
        yield gemm.MultiplyBlock(dot, left, self.panels[dot.source], sums, dot.addend is not None)
