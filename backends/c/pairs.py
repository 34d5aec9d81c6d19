"""The micro-kernel for bf16 numbers, on the instructions that take them in pairs: AMX, or else `vdpbf16ps`.

A task is a block of rows times 32 columns. Those columns are computed once, whatever their expression, and kept as
pairs in the first cache while the rows pass them. Few rows take each step of the columns as soon as it is computed, so
that reading memory and multiplying overlap. See pairs.h.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.nodes import Routine, Verbatim, each_row
from refcompiler.backends.c.operands import Matrix, Operand, Part
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder

LANES, SIDE = 16, 32
BEGIN, END = Verbatim("if (task == begin) begin_pairs();"), Verbatim("if (task == end - 1) end_pairs();")


def has_pairs(instruction_sets: frozenset[str]) -> bool:
    return instruction_sets >= {"avx512_bf16", "avx512_bw", "avx512_dq", "avx512_vl"}


def _unrounded(x: ex.Expr) -> ex.Expr:
    """Making a pair rounds anyway."""
    inner = ex.unwidened(x)
    is_rounded = isinstance(inner, ex.Cast) and (inner.operand.dtype, inner.dtype) == (torch.float32, torch.bfloat16)
    return inner.operand if isinstance(inner, ex.Cast) and is_rounded else x


def uses_pairs(kernel: kn.Kernel, instruction_sets: frozenset[str]) -> bool:
    if not kernel.is_product or len(kernel.phases[0].inner) > 1 or not has_pairs(instruction_sets):
        return False
    (dot,), rows = kernel.dots, ix.estimate(kernel.rows, kernel.hints)
    kinds = {ex.unwidened(x).dtype for x in dot.exprs} - {torch.int8, torch.uint8}
    is_wide = any(node.dtype.itemsize > 4 for x in dot.exprs for node in _by_lane(x, kernel))
    right = Operand(ExpressionWriter(kernel, LANES), Matrix.in_kernel(kernel, kernel.phases[0]), SIDE)
    is_cheaper = rows >= TUNING.fewest_paired_rows or (
        "amx_bf16" in instruction_sets and _unrounded(dot.right) is not dot.right
    )
    return kinds == {torch.bfloat16} and right.along_depth and is_cheaper and not is_wide


def _by_lane(x: ex.Expr, kernel: kn.Kernel) -> Iterator[ex.Expr]:
    return (node for node in ex.walk([x]) if ix.axis(len(kernel.outer)) in node.symbols)


def _operand(w: ExpressionWriter, matrix: Matrix) -> tuple[Operand, Index]:
    """The right operand, and how many steps of 32 its depth takes."""
    right = Operand(w.with_width(LANES), matrix, SIDE, least_span=SIDE)
    return right, ix.mul(ix.ceildiv(right.length, right.span), right.span // SIDE)


def rows_in_a_block(kernel: kn.Kernel) -> int:
    _, steps = _operand(ExpressionWriter(kernel, LANES), Matrix.in_kernel(kernel, kernel.phases[0]))
    rows, steps = (ix.estimate(size, kernel.hints) for size in (kernel.rows, steps))
    blocks = -(-rows // max(TUNING.paired_row_bytes // (64 * steps), 2 * SIDE))
    return -(-rows // blocks // SIDE) * SIDE if rows > LANES else LANES


@dataclass(frozen=True)
class Squares:
    """One product's operands, as squares of pairs in local arrays."""

    dot: tl.Dot
    extents: Shape
    steps: Index
    held: Index  # the steps of the right operand that are in memory at once
    left: ex.Value
    right: ex.Value
    sums: ex.Value

    @classmethod
    def of(cls, b: Builder, dot: tl.Dot) -> Squares:
        right, steps = _operand(ExpressionWriter(b.kernel, LANES), Matrix.of(dot, b.extents))
        held = steps if dot.rows.block > SIDE else right.span // SIDE
        left = b.local("left", ix.mul(dot.rows.block, steps, LANES), torch.int32)
        columns = b.local("right", ix.mul(SIDE, held, LANES), torch.int32)
        return cls(dot, b.extents, steps, held, left, columns, b.local("sums", SIDE * SIDE))

    @property
    def has_many_rows(self) -> bool:
        return self.dot.rows.block > SIDE

    def operand(self, w: ExpressionWriter) -> Operand:
        return _operand(w, Matrix.of(self.dot, self.extents))[0]

    def fill(self, right: Operand, parent: Block, into: ex.Value, number: str, parts: list[Part], masked: bool) -> None:
        """One step of a row or a column, which is that `number` of the block."""
        lanes, is_whole = right.lanes(parent), into is self.left or self.has_many_rows
        before = f"{len(parts) // 2} * {right.step}" if is_whole else 0
        for k, (first, second) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            load = ex.unwidened(first.expr)
            is_stored = isinstance(load, ex.Load) and load.dtype == torch.bfloat16 and right.period == 1 and not masked
            if isinstance(load, ex.Load) and is_stored and right.is_contiguous(load, ex.unwidened(second.expr)):
                pairs = f"pairs_at({right.w.address(load.value, load.at[0], lanes)})"
            else:
                halves = (right.vector(x._replace(expr=_unrounded(x.expr)), lanes, masked) for x in (first, second))
                pairs = f"to_pairs({', '.join(halves)})"
            square = f"{number} / 16 * {right.w.size(self.steps if is_whole else self.held)} + {before} + {k}"
            lanes.lines.append(f"((i32x16 *){into.name})[16 * ({square}) + {number} % 16] = {pairs};")
        lanes.close("")

    def copy_columns(self, right: Operand, step: Block, masked: bool, loop: str) -> None:
        parts, column, columns = right.parts(), step.child([right.column]), self.dot.columns
        column.lines.append(f"i64 {right.column} = min_index({columns.first} + c, {columns.end} - 1);")
        if not self.has_many_rows and not masked:
            right.prefetch(column, parts, right.column, SIDE)
        self.fill(right, column, self.right, "c", parts, masked)
        column.close(loop)


@dataclass(frozen=True)
class PackRows(Routine):
    squares: Squares

    def write(self, w: ExpressionWriter, block: Block) -> None:
        squares, dot, right = self.squares, self.squares.dot, self.squares.operand(w)
        parts = right.parts(ex.Rewriter({dot.axis.symbol: dot.twin.symbol})(dot.left))

        def row(inside: Block) -> None:
            right.depth_steps(inside, lambda step, masked: squares.fill(right, step, squares.left, "r", parts, masked))

        each_row(w, block, dot.rows, row)
        count = f"({dot.rows.end} - {dot.rows.first} + 15) / 16 * {w.size(squares.steps)}"
        block.lines.append(f"transpose_squares((i32x16 *){squares.left.name}, {count});")


@dataclass(frozen=True)
class MultiplyFewRows(Routine):
    """Takes each step of the columns as soon as it is computed."""

    squares: Squares

    def write(self, w: ExpressionWriter, block: Block) -> None:
        squares, right, halves = self.squares, self.squares.operand(w), self.squares.dot.rows.block // LANES

        def step(inside: Block, masked: bool) -> None:
            squares.copy_columns(right, inside, masked, f"for (u32 c = 0; c < {SIDE}; c++)")
            left = f"(i32x16 *){squares.left.name} + {LANES * squares.held} * {right.step}, {w.size(squares.steps)}"
            columns = f"(i32x16 *){squares.right.name}, {squares.held}"
            inside.lines.append(f"add_squares(totals, {left}, {columns}, {halves}, &(struct upcoming){{0}});")

        block.lines += [f"f32x16 totals[2][{SIDE}];", "clear_sums(totals);"]
        right.depth_steps(block, step)
        block.lines.append(f"finish_sums({squares.sums.name}, totals, {halves});")


@dataclass(frozen=True)
class PackColumns(Routine):
    """It also declares `next`, which is what the rows fetch as they go: the next task's columns."""

    squares: Squares

    def write(self, w: ExpressionWriter, block: Block) -> None:
        right, column = self.squares.operand(w), block.child(conditional=True)
        right.depth_steps(column, lambda step, masked: self.squares.copy_columns(right, step, masked, ""))
        column.close(f"for (u32 c = 0; c < {SIDE}; c++)")
        block.lines.append(f"struct upcoming next = {self._upcoming(right, block)};")

    def _upcoming(self, right: Operand, block: Block) -> str:
        w, main, rows = right.w, right.main, self.squares.dot.rows
        if main is None or main.children or (stride := ix.stride_of(main.at[0], right.column)) is None:
            return "{0}"
        w.extents = right.extents
        first = ix.substitute(main.at[0], {right.column: self.squares.dot.columns.end, right.depth: 0})
        size, steps = w.size(ix.mul(stride, SIDE * main.dtype.itemsize)), w.size(self.squares.steps)
        lines = f"min_index({size} / 64 / (({rows.end} - {rows.first} + 31) / 32 * {steps}) + 1, 32)"
        return f"{{(const char *){w.address(main.value, first, block)}, {lines}}}"


@dataclass(frozen=True)
class MultiplyTile(Routine):
    """For 32 rows of the block."""

    squares: Squares
    tile: tl.Axis

    def write(self, w: ExpressionWriter, block: Block) -> None:
        squares, steps = self.squares, w.size(self.squares.steps)
        left = f"(i32x16 *){squares.left.name} + ({self.tile.first} - {squares.dot.rows.first}) * {steps}"
        block.lines.append(
            f"multiply_squares({squares.sums.name}, {left}, (i32x16 *){squares.right.name}, {steps}, &next);"
        )
