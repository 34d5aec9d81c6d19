"""Writes a matrix product with its epilogue, around the inner loops of product.h.

A task is a block of rows times one panel of columns. It goes through the summed axes in slices that keep the panel
in cache, and runs the epilogue on each tile of results as soon as the last slice has finished it.
"""

from __future__ import annotations

import os

import torch

from refcompiler.backends.c.expressions import Block
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

TILE_ROWS = 6
_DEEPEST_SLICE = 1024
_STRIDED_SLICE = 256  # when each step of the sum is a new cache line of the rows
_MOST_ROWS = 528
_ROW_BLOCK_BYTES = 256 * 1024


def panel_width(vector_bytes: int) -> int:
    return {64: 64, 32: 16}.get(vector_bytes, 0)


class ProductWriter(KernelWriter):
    def __init__(self, name: str, kernel: kn.Kernel, width: int, panel: int) -> None:
        super().__init__(name, kernel, width)
        operands = kernel.product_operands()
        self.panel, self.fold, self.left, self.right = panel, operands.fold, operands.left, operands.right
        self.row_axes, self.batch_axes = operands.row_axes, operands.batch_axes
        self.column = ix.axis(len(kernel.outer) - 1)
        self.rows = ix.mul(*(kernel.outer[k] for k in self.row_axes))
        # The summed axes are runs of equal length, or one such run.
        inner = kernel.phases[0].inner
        self.summed = ix.axes(len(inner), len(kernel.outer))
        self.runs, self.length = (1, *inner)[-2:]
        self.gap, self.step = (0, *(ix.stride_of(self.left.at[0], axis) for axis in self.summed))[-2:]
        self.packed = ix.stride_of(self.right.at[0], self.summed[-1]) == panel and (
            (
                ix.exact_div(kernel.outer[-1], panel) is not None
                and ix.stride_of(self.right.at[0], self.column) in (1, None)
            )
            or ix.stride_of(self.right.at[0], self.column) is None
        )
        deepest = _DEEPEST_SLICE if self.step == 1 else _STRIDED_SLICE
        length = ix.estimate(self.length, kernel.hints)
        self.slice = -(-length // -(-length // deepest) // 16) * 16
        fits = ix.proves_le(self.length, self.slice) and ix.proves_le(ix.mul(*inner), 2 * deepest)
        self.one_slice = fits and (self.packed or self.runs == 1)  # a panel is copied one run at a time
        self.block = self._rows_per_block(ix.estimate(ix.mul(*inner), kernel.hints))

    def _rows_per_block(self, depth: int) -> int:
        """Many rows pay for copying a panel. If it needs no copy, few enough to stay in cache are better."""
        kernel = self.kernel
        rows = ix.estimate(self.rows, kernel.hints)
        most = min(max(_ROW_BLOCK_BYTES // (4 * depth), 96), _MOST_ROWS) if self.packed else _MOST_ROWS
        others = ix.mul(*(kernel.outer[k] for k in self.batch_axes), ix.ceildiv(kernel.outer[-1], self.panel))
        others, blocks, cores = ix.estimate(others, kernel.hints), -(-rows // most), os.cpu_count() or 1
        while blocks * others % cores and blocks * others < 8 * cores and rows // (blocks + 1) >= 8 * TILE_ROWS:
            blocks += 1
        return -(-rows // blocks // TILE_ROWS) * TILE_ROWS

    def task_grid(self) -> list[tuple[str, Index, int]]:
        return [
            *((f"i{k}", self.kernel.outer[k], 1) for k in self.batch_axes),
            ("top", ix.ceildiv(self.rows, self.block), self.block),
            ("start", ix.ceildiv(self.kernel.outer[-1], self.panel), self.panel),
        ]

    def work(self) -> Index:
        return ix.mul(*self.kernel.outer, *self.kernel.phases[0].inner)

    def private_arrays(self) -> dict[ex.Value, Index]:
        rows = {"sums": TILE_ROWS if self.one_slice else self.block} | ({} if self.packed else {"panel": self.slice})
        device = self.left.value.device
        return {
            ex.Value(name, torch.float32, (n * self.panel,), device): 4 * n * self.panel for name, n in rows.items()
        }

    def _enter_row(self, row: str, block: Block) -> None:
        extents = tuple(self.kernel.outer[k] for k in self.row_axes)
        for place, (k, stride) in enumerate(zip(self.row_axes, ix.dense_strides(extents), strict=True)):
            block.lines.append(
                f"i64 i{k} = {row} / {self.size(stride)}{f' % {self.size(extents[place])}' * bool(place)};"
            )

    def _address(self, load: ex.Load, block: Block) -> str:
        return f"&{load.value.name}[{self.w.index(load.at[0], block)}]"

    def _copy_panel(self, block: Block) -> None:
        """Declares `columns`, this slice of the panel, and `ahead`, the memory that the next one comes from."""
        column, columns = self.column, self.size(self.kernel.outer[-1])
        block.lines += [f"i64 {column} = start;", f"const f32 *columns = {self._address(self.right, block)};"]
        if self.packed:
            block.lines.append("struct lookahead ahead = {0};")
            return
        along, down = (self.size(ix.stride_of(self.right.at[0], axis)) for axis in (column, self.summed[-1]))
        if along == "1":
            way, extents, stride = "along", "next_depth, next_width", down
        else:
            way, extents, stride = "across", "next_width, next_depth", along
        rest = f"{self.size(self.length)} - {self.summed[-1]} - depth"
        block.lines += [
            f"pack_{way}(panel, columns, depth, stop - start, {stride});",
            f"i64 next_depth = min_index({self.slice}, last ? {self.size(self.length)} : {rest});",
            f"i64 next_width = last ? min_index({self.panel}, {columns} - stop) : stop - start;",
            f"columns += last ? (stop - start) * {along} - {self.summed[-1]} * {down} : depth * {down};",
            f"struct lookahead ahead = look_at(columns, {extents}, {stride});",
            "columns = panel;",
        ]

    def task(self, task: Block) -> None:
        w, kernel, length = self.w, self.kernel, self.size(self.length)
        w.extents = kernel.outer + kernel.phases[0].inner
        task.lines.append(f"i64 stop = min_index(start + {self.panel}, {self.size(kernel.outer[-1])});")
        task.lines.append(f"i64 bottom = min_index(top + {self.block}, {self.size(self.rows)});")
        run, offset = ("run", *self.summed)[-2:]
        runs_at_once = self.size(self.runs) if self.one_slice else "1"

        piece = task.child(conditional=True)
        piece.lines.append(f"i64 depth = min_index({self.slice}, {length} - {offset});")
        piece.lines.append(
            f"i32 last = {run} + {runs_at_once} == {self.size(self.runs)} && {offset} + depth == {length};"
        )
        self._copy_panel(piece)
        tile = piece.child(conditional=True)
        tile.lines.append(f"f32 *tile = sums{'' if self.one_slice else f' + (first - top) * {self.panel}'};")
        tile.lines.append(f"const f32 *rows[{TILE_ROWS}];")
        pointer = tile.child(conditional=True)
        self._enter_row("min_index(first + r, bottom - 1)", pointer)
        pointer.lines.append(f"rows[r] = {self._address(self.left, pointer)};")
        pointer.close(f"for (int r = 0; r < {TILE_ROWS}; r++)")
        steps = f"{runs_at_once}, {self.size(self.gap)}, depth, {self.size(self.step)}"
        tile.lines.append(f"multiply_tile(tile, {run} || {offset}, rows, {steps}, columns, &ahead);")
        self._epilogue(tile)
        tile.close(f"for (i64 first = top; first < bottom; first += {TILE_ROWS})")
        piece.close(
            f"for (i64 {run} = 0; {run} < {self.size(self.runs)}; {run} += {runs_at_once}) "
            f"for (i64 {offset} = 0; {offset} < {length}; {offset} += {self.slice})"
        )

    def _epilogue(self, tile: Block) -> None:
        w, row = self.w, tile.child(conditional=True)
        self._enter_row("row", row)

        def body(block: Block, _copy: str) -> None:
            (total,) = self.fold.vars
            read = f"load_f32x{w.width}(&tile[(row - first) * {self.panel} + {self.column} - start], {self.all_lanes})"
            block.known[total] = w.declare(block, total.dtype, True, read, total.name)
            for phase in self.kernel.phases[1:]:
                self.statements(phase, block)

        self.vector_loops(row, self.column, ("start", "stop"), self.kernel.outer[-1], 1, body)
        row.close(f"if (last) for (i64 row = first; row < min_index(first + {TILE_ROWS}, bottom); row++)")
