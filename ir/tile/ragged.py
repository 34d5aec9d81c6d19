"""The loops of a ragged product, whose ends are read from data. Strip-mining writes them.

    parallel for i0 < 4096, i1 < 512:                  parallel for group < 9, part < 2, n < 512 by 16:
        out[..] = dot(x[..], w[<group_of[i0]>, ..])  ->    for bounds[group] <= m < bounds[group + 1] by 64:
                                                               out[..] = dot of x[..], w[group, ..]

So a block of rows never spans two matrices, and no row is padded. Each part takes its share of a group's blocks.
"""

from __future__ import annotations

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.program import RowGroup
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder


def span_of_terms(axis: tl.Axis, first: ex.Expr, end: ex.Expr) -> tl.Span:
    """One that takes all of the axis or nothing keeps its blocks aligned."""
    start, stop = ex.as_index(first), ex.as_index(end)
    is_aligned = start == 0 and ix.exact_div(stop, axis.extent) is not None
    return tl.Span(start, stop, axis.block if is_aligned else 1)


class Groups:
    """The parallel axes that take the place of a kernel's rows. `to_tiles` renames the kernel's axes."""

    def __init__(self, b: Builder, rows: RowGroup, to_tiles: ex.Rewriter) -> None:
        number = ex.as_index(rows.number)
        self.b, self.row = b, ex.as_index(to_tiles(rows.row))
        self.group, self.part = b.axis("group", number.bound), b.axis("part", b.config.group_parts)
        self.positions = {number: self.group.symbol}
        self.first, self.end = (ex.as_index(ex.Rewriter(self.positions)(x)) for x in (rows.first, rows.end))

    def over_rows(self, rows: tl.Axis, body: list[tl.Statement]) -> list[tl.Statement]:
        """Runs the body for the blocks of this part of the group."""
        assert self.row == rows.symbol, "the kernel must count its rows as the groups do"
        if self.part.extent == 1:
            return [tl.Loop(rows, tl.Span(self.first, self.end), tuple(body))]
        before: list[tl.Statement] = []
        start = self._start_of(self.part.symbol, rows, before)
        stop = self._start_of(ix.add(self.part.symbol, 1), rows, before)
        return [*before, tl.Loop(rows, tl.Span(start, stop), tuple(body))]

    def _start_of(self, part: Index, rows: tl.Axis, into: list[tl.Statement]) -> Index:
        # An index cannot multiply two numbers that vary, so this is an expression.
        blocks, height, parts, first, end = map(
            ex.index_value,
            (ix.ceildiv(ix.sub(self.end, self.first), rows.block), rows.block, self.part.extent, self.first, self.end),
        )
        blocks_before = ex.op("idiv", ex.op("mul", blocks, ex.index_value(part)), parts)
        start = ex.op("min", ex.op("add", first, ex.op("mul", blocks_before, height)), end)
        return ix.Indirect(self.b.let(into, "bound", start), ix.add(rows.extent, 1))
