"""The calls around the float32 micro-kernels of product.h, which multiply six rows by one packed panel of columns.

A single product packs one slice of a panel at a time, which stays in cache while all the rows of a block pass it. A
wide and shallow one packs several panels. A chain's operands are small, so it packs each whole, once for a batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.nodes import Routine, each_row
from refcompiler.backends.c.operands import Matrix, Operand
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder

TILE_ROWS = 6
TILE_VECTORS = {64: 4, 16: 2}  # by the width of a panel
SPARE_STEPS = 3  # that `pack_tiles` leaves after each tile


def panel_width(vector_bytes: int) -> int:
    return {64: 64, 32: 16}.get(vector_bytes, 0)


def _point_at_rows(w: ExpressionWriter, block: Block, rows: tl.Axis, left: ex.Load, address: Index) -> None:
    """Declares `rows`, a pointer into each row of the current block. So the left operand is read where it lies."""
    block.lines.append(f"const f32 *rows[{rows.block}];")
    each_row(
        w, block, rows, lambda row: row.lines.append(f"rows[r] = {w.address(left.value, address, row)};"), rows.block
    )


# One product


@dataclass(frozen=True)
class Sliced:
    """A product whose K is cut into slices, unless one slice takes it all."""

    dot: tl.Dot
    extents: Shape
    config: CpuConfig
    is_one_slice: bool
    sums: ex.Value
    panel: ex.Value | None  # None if the right operand is packed already
    packed_rows: ex.Value | None
    terms: tl.Span  # the part of K that is summed

    @property
    def length(self) -> Index:
        return ix.sub(self.terms.stop, self.terms.start)

    @property
    def done(self) -> Index:
        """How many terms lie before the current slice."""
        return ix.sub(self.dot.axis.first, self.terms.start)

    @property
    def left(self) -> ex.Load:
        assert isinstance(self.dot.left, ex.Load)
        return self.dot.left

    @property
    def depth(self) -> Index:
        """Of the current slice."""
        axis = self.dot.axis
        return self.length if self.is_one_slice else ix.minimum(axis.block, ix.sub(self.terms.stop, axis.first))

    def at_slice(self, load: ex.Load) -> Index:
        """A load's address at the start of the current slice, and of the current panel."""
        dot = self.dot
        start = {
            dot.axis.symbol: dot.axis.first,
            dot.twin.symbol: dot.axis.first,
            dot.columns.symbol: dot.columns.first,
        }
        return ex.Rewriter(start).index(load.at[0])

    @cached_property
    def is_last(self) -> ex.Expr:
        """Whether the current slice completes the sums."""
        if self.is_one_slice:
            return ex.TRUE
        axis = self.dot.axis
        return ex.NonNegative(ix.sub(ix.add(axis.first, axis.block), self.terms.stop))

    @property
    def fetches_rows(self) -> bool:
        return ix.stride_of(self.left.at[0], self.dot.axis.symbol) == 1


@dataclass(frozen=True)
class PackRows(Routine):
    product: Sliced

    def write(self, w: ExpressionWriter, block: Block) -> None:
        product, dot, left = self.product, self.product.dot, self.product.left
        assert product.packed_rows is not None
        start = ix.substitute(left.at[0], {dot.rows.symbol: dot.rows.first, dot.axis.symbol: product.terms.start})
        sizes = ix.sub(dot.rows.end, dot.rows.first), product.length, ix.stride_of(left.at[0], dot.axis.symbol)
        source = w.address(left.value, start, block)
        block.lines.append(f"pack_tiles({product.packed_rows.name}, {source}, {', '.join(map(w.size, sizes))});")


@dataclass(frozen=True)
class PackSlice(Routine):
    """Declares `columns`, this slice of the panel, and `ahead`, the memory that the next one comes from."""

    product: Sliced

    def write(self, w: ExpressionWriter, block: Block) -> None:
        product, dot = self.product, self.product.dot
        matrix = Matrix.of(dot, product.extents)._replace(starts_anywhere=product.terms.start != 0)
        right = Operand(w, matrix, product.config.panel)
        block.lines += [f"i64 depth = {w.size(product.depth)};", "struct lookahead ahead = {0};"]
        if product.fetches_rows:
            block.lines.append(f"i32 fetches_rows = {int(product.panel is None)};")
        if product.panel is None:
            return self._point_at_panel(w, block, right)
        columns, depths = (
            (str(dot.columns.first), str(dot.columns.end)),
            (str(dot.axis.first), f"{dot.axis.first} + depth"),
        )
        right.pack(block, product.config.panel, product.panel.name, columns, depths)
        w.extents = product.extents
        block.lines.append(f"const f32 *columns = {product.panel.name};")
        self._look_ahead(w, block, right)

    def _point_at_panel(self, w: ExpressionWriter, block: Block, right: Operand) -> None:
        product, main = self.product, right.main
        assert main is not None
        block.lines.append(f"const f32 *columns = {w.address(main.value, product.at_slice(main), block)};")
        if ix.estimate(main.value.numel, w.kernel.hints) * main.dtype.itemsize > TUNING.cached_bytes:
            size = f"depth * {product.config.panel}"
            block.lines.append(f"ahead = look_at(columns + {size}, 1, {size}, 0, 4);")

    def _look_ahead(self, w: ExpressionWriter, block: Block, right: Operand) -> None:
        """The next slice is further along K, or after the last one, at the start of the next panel."""
        product, main, axis, columns = self.product, right.main, self.product.dot.axis, self.product.dot.columns
        strides = [ix.stride_of(main.at[0], x) for x in (right.column, right.depth)] if main else []
        if not main or 1 not in strides or None in strides:
            return
        along, down = map(w.size, strides)
        extents, stride = ("next_depth, next_width", down) if along == "1" else ("next_width, next_depth", along)
        last, length, width = (
            w.write(product.is_last, block).text,
            w.size(product.length),
            f"({columns.end} - {columns.first})",
        )
        done = w.size(product.done)
        onward = f"({last} ? {width} * {along} - {done} * {down} : depth * {down})"
        here = w.address(main.value, product.at_slice(main), block)
        next_width = f"min_index({columns.block}, {w.size(columns.extent)} - {columns.end})"
        block.lines += [
            f"i64 next_depth = min_index({axis.block}, {last} ? {length} : {length} - {done} - depth);",
            f"i64 next_width = {last} ? {next_width} : {width};",
            f"ahead = look_at({here} + {onward}, {extents}, {stride}, {main.dtype.itemsize});",
        ]


@dataclass(frozen=True)
class MultiplyTile(Routine):
    """Adds the current slice's terms to the sums of six rows, which start at that place in their array."""

    product: Sliced
    tile: tl.Axis
    place: Index

    def write(self, w: ExpressionWriter, block: Block) -> None:
        product, dot, (address,) = self.product, self.product.dot, self.product.left.at
        step = ix.stride_of(address, dot.axis.symbol)
        if product.packed_rows is not None:
            tiles = ix.mul(ix.sub(self.tile.first, dot.rows.first), ix.add(product.length, SPARE_STEPS))
            start, step = w.size(ix.add(tiles, ix.mul(TILE_ROWS, product.done))), TILE_ROWS
            block.lines.append(f"const f32 *rows[{TILE_ROWS}];")
            block.lines.append(
                f"for (i64 r = 0; r < {TILE_ROWS}; r++) rows[r] = {product.packed_rows.name} + {start} + r;"
            )
        else:
            _point_at_rows(w, block, self.tile, product.left, product.at_slice(product.left))
        if product.fetches_rows:
            # Once the next panel to pack is fetched, the first to meet these rows fetches those of the next tile.
            apart = "(rows[1] - rows[0])"
            next_rows = f"look_at(rows[{TILE_ROWS - 1}] + {apart}, {TILE_ROWS}, max_index(depth - 16, 0), {apart}, 4)"
            block.lines.append(f"if (!{dot.columns.first} && (fetches_rows |= !ahead.lines)) ahead = {next_rows};")
        resumes = 0 if product.is_one_slice else f"({w.size(product.done)}) > 0"
        sums = w.address(product.sums, self.place, block)
        block.lines.append(f"{self._routine()}({sums}, {resumes}, rows, depth, {w.size(step)}, columns, &ahead);")

    def _routine(self) -> str:
        """The last panel may take fewer vectors than the others."""
        columns, panel = self.product.dot.columns, self.product.config.panel
        vectors = TILE_VECTORS[panel]
        last = vectors if ix.is_symbolic(columns.extent) else (columns.extent - 1) % panel * vectors // panel + 1
        if last == vectors or columns.extent < panel:
            return f"multiply_tile_{last}"
        return f"({columns.end} - {columns.first} < {panel} ? multiply_tile_{last} : multiply_tile_{vectors})"


# Chains


@dataclass(frozen=True)
class PackPanels(Routine):
    """Packs the whole of a right operand, or the current `block` of its columns. Each panel is `depth` deep."""

    matrix: Matrix
    panel: int
    depth: Index
    panels: ex.Value
    block: tl.Axis | None
    start: Index | None = None  # if they lie packed in one of the kernel's buffers already, where

    @classmethod
    def of(cls, b: Builder, dot: tl.Dot, config: CpuConfig, block: tl.Axis | None = None) -> PackPanels:
        matrix, panel = Matrix.of(dot, b.extents), config.panel
        if config.is_packed and isinstance(dot.right, ex.Load):
            start = ix.substitute(dot.right.at[0], {matrix.column: 0, matrix.depth: 0})
            return cls(matrix, panel, dot.axis.extent, dot.right.value, None, start)
        multiple = Operand(ExpressionWriter(b.kernel, config.lanes), matrix, panel).grain
        depth = ix.mul(ix.ceildiv(dot.axis.extent, multiple), multiple)
        count = ix.ceildiv(block.block if block else dot.columns.extent, panel)
        return cls(matrix, panel, depth, b.local("panels", ix.mul(count, depth, panel)), block)

    def origin(self, w: ExpressionWriter, block: Block) -> str:
        """Where the panel of column 0 would lie."""
        if self.start is not None:
            return w.address(self.panels, self.start, block)
        return f"{self.panels.name} - {self.block.first} * {w.size(self.depth)}" if self.block else self.panels.name

    def write(self, w: ExpressionWriter, block: Block) -> None:
        right, loop = Operand(w, self.matrix, self.panel), block.child(conditional=True)
        first, end = (self.block.first, self.block.end) if self.block else (0, w.size(right.columns))
        loop.lines.append(f"f32 *panel = {self.origin(w, loop)} + start * {w.size(self.depth)};")
        loop.lines.append(f"i64 stop = min_index(start + {self.panel}, {end});")
        right.pack(loop, self.panel, "panel", ("start", "stop"), ("0", w.size(right.length)))
        loop.close(f"for (i64 start = {first}; start < {end}; start += {self.panel})")


def _as_matrix(w: ExpressionWriter, block: Block, load: ex.Load, rows: tl.Axis, along: tl.Axis) -> str:
    """The arguments for a local array: where position 0 of the block's first row would lie, and its pitch."""
    start = ix.substitute(load.at[0], {rows.symbol: rows.first, along.symbol: 0})
    return f"{load.value.name} + {w.size(start)}, {w.size(ix.stride_of(load.at[0], rows.symbol))}"


@dataclass(frozen=True)
class MultiplyBlock(Routine):
    """sums = left * panels, for the current blocks of all three axes. It adds to the sums if it `resumes`."""

    dot: tl.Dot
    left: ex.Load
    right: PackPanels
    sums: ex.Load
    resumes: bool

    @property
    def exprs(self) -> tuple[ex.Expr, ...]:
        return self.left, self.sums

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.sums.value})

    def write(self, w: ExpressionWriter, parent: Block) -> None:
        rows, columns, axis, block = self.dot.rows, self.dot.columns, self.dot.axis, parent.child(conditional=True)
        _point_at_rows(w, block, rows, self.left, ex.Rewriter({axis.symbol: 0}).index(self.left.at[0]))
        sums = f"{_as_matrix(w, block, self.sums, rows, columns)}, {int(self.resumes)}"
        left = f"rows, {rows.end} - {rows.first}, {w.size(ix.stride_of(self.left.at[0], axis.symbol))}"
        right = f"{self.right.origin(w, block)}, {w.size(self.right.depth)}"
        spans = f"{columns.first}, {columns.end}, {axis.first}, {axis.end}"
        block.lines.append(f"multiply_block({sums}, {left}, {right}, {spans});")
        block.close("")


@dataclass(frozen=True)
class AddAcrossRows(Routine):
    """totals += left^T * right, where both operands are local arrays with a row for each of the block's."""

    dot: tl.Dot
    left: ex.Load
    right: ex.Load
    totals: ex.Load

    @property
    def exprs(self) -> tuple[ex.Expr, ...]:
        return self.left, self.right, self.totals

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.totals.value})

    def write(self, w: ExpressionWriter, block: Block) -> None:
        rows, along, columns = self.dot.axis, self.dot.rows, self.dot.columns
        pitch = w.size(ix.stride_of(self.totals.at[0], along.symbol))
        left, right = _as_matrix(w, block, self.left, rows, along), _as_matrix(w, block, self.right, rows, columns)
        totals, count = f"{self.totals.value.name}, {pitch}, {w.size(columns.extent)}", f"{rows.end} - {rows.first}"
        block.lines.append(f"add_across({totals}, {left}, {right}, {count}, {along.first}, {along.end});")
