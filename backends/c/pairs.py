"""Writes a product of bf16 numbers for the instructions that take them in pairs: AMX, or else `vdpbf16ps`.

A task is a block of rows times 32 columns. Those columns are computed once, whatever their expression, and kept as
pairs in the first cache while the rows pass them. Few rows take each step of the columns as soon as it is computed, so
that reading memory and multiplying overlap. See pairs.h.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.operands import Operand, Part
from refcompiler.backends.c.product import EpilogueWriter, row_count
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

_LANES, _SIDE = 16, 32
_ROW_BLOCK_BYTES = 512 * 1024
_FEWEST_ROWS = 7  # with fewer, widening is as fast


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
    (dot,), rows = kernel.dots, ix.estimate(row_count(kernel), kernel.hints)
    kinds = {ex.unwidened(x).dtype for x in dot.exprs} - {torch.int8, torch.uint8}
    is_wide = any(node.dtype.itemsize > 4 for x in dot.exprs for node in _by_lane(x, kernel))
    right = Operand(ExpressionWriter(kernel, _LANES), kernel.phases[0], ix.axis(len(kernel.outer) - 1), _SIDE)
    is_cheaper = rows >= _FEWEST_ROWS or ("amx_bf16" in instruction_sets and _unrounded(dot.right) is not dot.right)
    return kinds == {torch.bfloat16} and right.along_depth and is_cheaper and not is_wide


def _by_lane(x: ex.Expr, kernel: kn.Kernel) -> Iterator[ex.Expr]:
    return (node for node in ex.walk([x]) if ix.axis(len(kernel.outer)) in node.symbols)


class PairWriter(EpilogueWriter):
    panel = _SIDE

    def __init__(self, name: str, kernel: kn.Kernel, width: int) -> None:
        super().__init__(name, kernel, width)
        self.right = Operand(self.w.with_width(_LANES), kernel.phases[0], self.column, _SIDE, least_span=_SIDE)
        self.steps = ix.mul(ix.ceildiv(self.right.length, self.right.span), self.right.span // _SIDE)
        rows, steps = (ix.estimate(size, kernel.hints) for size in (self.rows, self.steps))
        blocks = -(-rows // max(_ROW_BLOCK_BYTES // (64 * steps), 2 * _SIDE))
        self.block = -(-rows // blocks // _SIDE) * _SIDE if rows > _LANES else _LANES
        self.held = self.steps if self.block > _SIDE else self.right.span // _SIDE  # the steps of `right` in memory

    def work(self) -> Index:
        return ix.mul(super().work(), 4)

    def private_arrays(self) -> dict[ex.Value, Index]:
        counts = {"left": ix.mul(self.block, self.steps), "right": ix.mul(_SIDE, self.held)}
        squares = (self.array(name, ix.mul(count, _LANES), torch.int32) for name, count in counts.items())
        return self.bytes_of(*squares, self.array("sums", _SIDE * _SIDE))

    def _fill(self, parent: Block, name: str, number: str, parts: list[Part], masked: bool) -> None:
        """One step of a row or a column, which is that `number` of the block."""
        right, lanes, is_whole = self.right, self.right.lanes(parent), name == "left" or self.block > _SIDE
        before = f"{len(parts) // 2} * {right.step}" if is_whole else 0
        for k, (first, second) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            load = ex.unwidened(first.expr)
            is_stored = isinstance(load, ex.Load) and load.dtype == torch.bfloat16 and right.period == 1 and not masked
            if isinstance(load, ex.Load) and is_stored and right.is_contiguous(load, ex.unwidened(second.expr)):
                pairs = f"pairs_at(&{load.value.name}[{right.w.index(load.at[0], lanes)}])"
            else:
                halves = (right.vector(x._replace(expr=_unrounded(x.expr)), lanes, masked) for x in (first, second))
                pairs = f"to_pairs({', '.join(halves)})"
            square = f"{number} / 16 * {self.size(self.steps if is_whole else self.held)} + {before} + {k}"
            lanes.lines.append(f"((i32x16 *){name})[16 * ({square}) + {number} % 16] = {pairs};")
        lanes.close("")

    def _copy_rows(self, block: Block) -> None:
        parts, squares = self.right.parts(self.dot.left), f"(bottom - top + 15) / 16 * {self.size(self.steps)}"

        def row(inside: Block) -> None:
            self.right.depth_steps(inside, lambda step, masked: self._fill(step, "left", "r", parts, masked))

        self.each_row(block, "bottom - top", row)
        block.lines.append(f"turn_squares((i32x16 *)left, {squares});")

    def _copy_columns(self, step: Block, masked: bool, loop: str) -> None:
        right, parts, column = self.right, self.right.parts(), step.child([self.right.column])
        column.lines.append(f"i64 {right.column} = min_index(start + c, stop - 1);")
        if self.block <= _SIDE and not masked:
            right.prefetch(column, parts, right.column, _SIDE)
        self._fill(column, "right", "c", parts, masked)
        column.close(loop)

    def _few_rows(self, task: Block) -> None:
        halves, steps = self.block // _LANES, self.size(self.steps)

        def step(block: Block, masked: bool) -> None:
            self._copy_columns(block, masked, f"for (u32 c = 0; c < {_SIDE}; c++)")
            operands = f"(i32x16 *)left + {_LANES * self.held} * {self.right.step}, {steps}, (i32x16 *)right"
            block.lines.append(f"add_squares(totals, {operands}, {self.held}, {halves}, &(struct upcoming){{0}});")

        task.lines += [f"f32x16 totals[2][{_SIDE}];", "clear_sums(totals);"]
        self.right.depth_steps(task, step)
        task.lines.append(f"finish_sums(sums, totals, {halves});")
        self.epilogue(task, "sums", "top", "bottom - top")

    def _many_rows(self, task: Block) -> None:
        column, steps = task.child(conditional=True), self.size(self.steps)
        self.right.depth_steps(column, lambda step, masked: self._copy_columns(step, masked, ""))
        column.close(f"for (u32 c = 0; c < {_SIDE}; c++)")
        task.lines.append(f"struct upcoming next = {self._upcoming(task)};")
        tile = task.child(conditional=True)
        operands = f"(i32x16 *)left + (first - top) * {steps}, (i32x16 *)right"
        tile.lines.append(f"multiply_squares(sums, {operands}, {steps}, &next);")
        self.epilogue(tile, "sums", "first", f"min_index({_SIDE}, bottom - first)")
        tile.close(f"for (i64 first = top; first < bottom; first += {_SIDE})")

    def _upcoming(self, block: Block) -> str:
        """What the rows fetch as they go: the next task's columns."""
        right, main = self.right, self.right.main
        if main is None or main.children:
            return "{0}"
        if (stride := ix.stride_of(main.at[0], right.column)) is None:
            return "{0}"
        right.w.extents = right.extents
        first = right.w.index(ix.substitute(main.at[0], {right.column: 0, right.depth: 0}), block)
        size, steps = self.size(ix.mul(stride, _SIDE * main.dtype.itemsize)), self.size(self.steps)
        lines = f"min_index({size} / 64 / ((bottom - top + 31) / 32 * {steps}) + 1, 32)"
        return f"{{(const char *)&{main.value.name}[{first} + stop * {self.size(stride)}], {lines}}}"

    def task(self, task: Block) -> None:
        self.begin(task)
        task.lines.append("if (task == begin) begin_pairs();")
        shared, test = self.once_for(task, ix.ceildiv(self.kernel.outer[-1], self.panel))
        self._copy_rows(shared)
        shared.close(test)
        (self._many_rows if self.block > _SIDE else self._few_rows)(task)
        task.lines.append("if (task == end - 1) end_pairs();")
