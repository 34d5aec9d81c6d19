"""Writes a matrix product with its epilogue.

A task is a block of rows times one panel of columns. With many rows it goes through the summed axes in slices that
keep the panel in cache, around the inner loops of product.h, and runs the epilogue on each tile of results as soon as
the last slice has finished it. With few rows there is no panel to pay for: see thin.py.
"""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from refcompiler.backends.c import prefetch, thin
from refcompiler.backends.c.expressions import Block
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.backends.c.operands import Operand
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

TILE_ROWS = 6
_TILE_VECTORS = {64: 4, 16: 2}  # by the width of a panel
_DEEPEST_SLICE = 1024
_STRIDED_SLICE = 256  # when each step of the sum is a new cache line of the rows
_MOST_ROWS = 528
_COPIED_ROW_BYTES = 2 << 20
_LONGEST_STRETCH, _LONGEST_RUN = 384, 1024
_ROW_BLOCK_BYTES, _CACHED_BYTES = 256 * 1024, 512 * 1024


def panel_width(vector_bytes: int) -> int:
    return {64: 64, 32: 16}.get(vector_bytes, 0)


def row_count(kernel: kn.Kernel) -> Index:
    return ix.mul(*(kernel.outer[k] for k in kernel.row_axes))


def uses_panels(kernel: kn.Kernel, panel: int) -> bool:
    """Whether there are many rows, and every left operand is float32 in memory."""
    for phase in kernel.phases:
        if (dot := phase.dot) and not dot.crosses_rows:
            depth = ix.axis(len(kernel.outer) + len(phase.inner) - 1)
            if not isinstance(dot.left, ex.Load) or ix.stride_of(dot.left.at[0], depth) is None:
                return False
    is_window = kernel.is_product and len(kernel.phases[0].inner) > 1
    return bool(panel) and (is_window or ix.estimate(row_count(kernel), kernel.hints) > thin.MOST_ROWS)


class BlockWriter(KernelWriter):
    """For kernels whose tasks take the rows from `top` to `bottom` of one batch."""

    block: int
    takes_any_tasks = False

    def __init__(self, name: str, kernel: kn.Kernel, width: int) -> None:
        super().__init__(name, kernel, width)
        self.rows = row_count(kernel)

    def batch_grid(self) -> list[tuple[str, Index, int]]:
        return [(f"i{k}", self.kernel.outer[k], 1) for k in self.kernel.batch_axes]

    def each_row(self, parent: Block, count: str | int, body: Callable[[Block], None], first: str = "top") -> None:
        """A loop in which `r` counts rows. Past the bottom, it takes the last one again."""
        numbers, block = self.kernel.row_axes, parent.child(conditional=True)
        extents = tuple(self.kernel.outer[k] for k in numbers)
        block.lines.append(f"i64 row = min_index({first} + r, bottom - 1);")
        for place, (k, stride) in enumerate(zip(numbers, ix.dense_strides(extents), strict=True)):
            block.lines.append(
                f"i64 i{k} = row / {self.size(stride)}{f' % {self.size(extents[place])}' * bool(place)};"
            )
        body(block)
        block.close(f"for (i64 r = 0; r < {count}; r++)")

    def once_for(self, task: Block, tasks: Index) -> tuple[Block, str]:
        """A block for what so many consecutive tasks share, and the test that closes it."""
        return task.child(conditional=True), f"if (task == begin || task % {self.size(tasks)} == 0)"

    def array(self, name: str, size: Index, dtype: torch.dtype = torch.float32) -> ex.Value:
        return ex.Value(name, dtype, (size,), self.kernel.buffers[0].device)

    def bytes_of(self, *arrays: ex.Value) -> dict[ex.Value, Index]:
        return {x: ix.mul(ix.ceildiv(ix.mul(x.shape[0], x.dtype.itemsize), 64), 64) for x in arrays}


class EpilogueWriter(BlockWriter):
    panel: int

    def __init__(self, name: str, kernel: kn.Kernel, width: int) -> None:
        super().__init__(name, kernel, width)
        (self.dot,), self.column = kernel.dots, ix.axis(len(kernel.outer) - 1)

    def task_grid(self) -> list[tuple[str, Index, int]]:
        top = "top", ix.ceildiv(self.rows, self.block), self.block
        return [*self.batch_grid(), top, ("start", ix.ceildiv(self.kernel.outer[-1], self.panel), self.panel)]

    def work(self) -> Index:
        return ix.mul(*self.kernel.outer, *self.kernel.phases[0].inner)

    def begin(self, task: Block) -> None:
        task.lines.append(f"i64 stop = min_index(start + {self.panel}, {self.size(self.kernel.outer[-1])});")
        task.lines.append(f"i64 bottom = min_index(top + {self.block}, {self.size(self.rows)});")

    def epilogue(self, parent: Block, sums: str, first: str, count: str) -> None:
        w, total = self.w, self.dot.result
        assert isinstance(total, ex.Var)
        w.extents = self.kernel.outer

        def body(block: Block, _copy: str) -> None:
            place = f"&{sums}[r * {self.panel} + {self.column} - start]"
            read = f"load_{w.vector.type(total.dtype)}({place}, {self.all_lanes})"
            block.known[total] = w.declare(block, total.dtype, True, read, total.name)
            for phase in self.kernel.phases[1:]:
                self.statements(phase, block)

        def row(block: Block) -> None:
            self.vector_loops(block, self.column, ("start", "stop"), self.kernel.outer[-1], 1, body)

        self.each_row(parent, count, row, first)


class ThinWriter(EpilogueWriter):
    def __init__(self, name: str, kernel: kn.Kernel, width: int) -> None:
        super().__init__(name, kernel, width)
        rows = min(ix.estimate(self.rows, kernel.hints), thin.MOST_ROWS)
        self.product = thin.ThinProduct(self.w, kernel.phases[0], self.column, rows, "left")
        self.block, self.panel = self.product.block, thin.STRETCH
        if self.product.right.along_depth or self.product.slab:  # long stretches, and as many for each thread
            grain, longest = (thin.STRETCH, _LONGEST_RUN) if self.product.slab else (16, _LONGEST_STRETCH)
            columns, cores = ix.estimate(kernel.outer[-1], kernel.hints), os.cpu_count() or 1
            self.panel = -(-columns // (-(-columns // (cores * longest)) * cores * grain)) * grain

    def work(self) -> Index:
        return ix.mul(super().work(), 8)  # it waits for memory, and so gains from a second thread sooner

    def private_arrays(self) -> dict[ex.Value, Index]:
        return self.bytes_of(self.product.left, self.array("sums", self.block * self.panel, self.product.dtype))

    def task(self, task: Block) -> None:
        self.begin(task)
        shared, test = self.once_for(task, ix.ceildiv(self.kernel.outer[-1], self.panel))
        self.each_row(shared, self.block, lambda row: self.product.copy_left(row, "r"))
        shared.close(test)
        self.product.multiply(task, "sums", str(self.panel), "bottom - top", "start", "stop")
        self.epilogue(task, "sums", "top", "bottom - top")


class TileWriter(EpilogueWriter):
    def __init__(self, name: str, kernel: kn.Kernel, width: int, panel: int) -> None:
        super().__init__(name, kernel, width)
        assert isinstance(self.dot.left, ex.Load)
        self.panel, self.left = panel, self.dot.left
        self.right = Operand(self.w, kernel.phases[0], self.column, panel)
        # The summed axes are runs of equal length, or one such run.
        inner = kernel.phases[0].inner
        self.summed = ix.axes(len(inner), len(kernel.outer))
        self.runs, self.length = (1, *inner)[-2:]
        self.gap, self.step = (0, *(ix.stride_of(self.left.at[0], axis) for axis in self.summed))[-2:]
        self.packed = isinstance(right := self.dot.right, ex.Load) and self._is_in_panels(right.at[0])
        length, self.copies_rows = ix.estimate(self.length, kernel.hints), self._should_copy_rows()
        deepest = _DEEPEST_SLICE if self.step == 1 or self.copies_rows else _STRIDED_SLICE
        grain, self.takes_any_tasks = self.right.grain, not self.copies_rows
        slices = [-(-length // -(-length // most) // grain) * grain for most in (deepest, 128, 256, 512, 1024)]
        self.slice = kernel.choose("slice", slices[0], slices)
        fits = ix.proves_le(self.length, self.slice) and ix.proves_le(ix.mul(*inner), 2 * deepest)
        self.one_slice = fits and (self.packed or self.runs == 1)  # a panel is copied one run at a time
        self.block = self._rows_per_block(ix.estimate(ix.mul(*inner), kernel.hints))
        self.w.ahead = prefetch.for_epilogue(kernel, TILE_ROWS)

    def task_grid(self) -> list[tuple[str, Index, int]]:
        """Batches whose results lie within a row's, as a convolution's groups do, take a block of rows in turn."""
        *batch, top, start = super().task_grid()
        outside = sum(k < max(self.kernel.row_axes, default=0) for k in self.kernel.batch_axes)
        return [*batch[:outside], top, *batch[outside:], start]

    def _should_copy_rows(self) -> bool:
        """Steps that lie far apart, as in a weight's gradient, push each other out of the cache."""
        kernel, strides = self.kernel, [ix.stride_of(self.left.at[0], ix.axis(k)) for k in self.kernel.row_axes]
        step, columns, length = (ix.estimate(x, kernel.hints) for x in (self.step, kernel.outer[-1], self.length))
        pays = step >= 2 * self.panel and columns >= 2 * self.panel and 4 * 48 * length <= _COPIED_ROW_BYTES
        return self.runs == 1 and strides == [1] and pays

    def _is_in_panels(self, address: Index) -> bool:
        columns, lane = self.kernel.outer[-1], ix.mod(self.column, self.panel, self.kernel.outer)
        rest = ix.linear(ix.sub(address, lane))[0]
        whole = ix.floordiv(self.column, self.panel, self.kernel.outer)
        grain = self.panel if ix.is_symbolic(columns) else self.panel // _TILE_VECTORS[self.panel]
        is_filled = ix.exact_div(columns, grain) is not None or whole in rest
        if ix.stride_of(address, self.summed[-1]) != self.panel or not is_filled:
            return False
        return all(atom == whole or self.column not in ix.symbols(atom) for atom in rest)

    def _rows_per_block(self, depth: int) -> int:
        """Many rows pay for copying a panel. If it needs no copy, few enough to stay in cache are better."""
        kernel = self.kernel
        rows = ix.estimate(self.rows, kernel.hints)
        most = min(max(_ROW_BLOCK_BYTES // (4 * depth), 96), _MOST_ROWS) if self.packed else _MOST_ROWS
        most = min(most, _COPIED_ROW_BYTES // (4 * depth)) if self.copies_rows else most
        others = ix.mul(*(kernel.outer[k] for k in kernel.batch_axes), ix.ceildiv(kernel.outer[-1], self.panel))
        others, blocks, cores = ix.estimate(others, kernel.hints), -(-rows // most), os.cpu_count() or 1
        fewest = TILE_ROWS * (2 if others < cores and depth > _DEEPEST_SLICE else 8)
        while blocks * others % cores and blocks * others < 8 * cores and rows // (blocks + 1) >= fewest:
            blocks += 1
        counts = blocks, -(-blocks // 2), 2 * blocks, 4 * blocks
        sizes = [max(-(-rows // count // TILE_ROWS), 1) * TILE_ROWS for count in counts]
        return kernel.choose("tile", sizes[0], sizes)

    def private_arrays(self) -> dict[ex.Value, Index]:
        rows = {"sums": TILE_ROWS if self.one_slice else self.block} | ({} if self.packed else {"panel": self.slice})
        left = [self.array("left", ix.mul(self.block, ix.add(self.length, 3)))] * self.copies_rows
        return self.bytes_of(*(self.array(name, count * self.panel) for name, count in rows.items()), *left)

    def _address(self, load: ex.Load, block: Block) -> str:
        return f"&{load.value.name}[{self.w.index(load.at[0], block)}]"

    def _copy_panel(self, block: Block) -> None:
        """Declares `columns`, this slice of the panel, and `ahead`, the memory that the next one comes from."""
        column, offset, main = self.column, self.summed[-1], self.right.main
        block.lines += [f"i64 {column} = start;", "struct lookahead ahead = {0};"]
        if self.packed and main:
            block.lines.append(f"const f32 *columns = {self._address(main, block)};")
            if ix.estimate(main.value.numel, self.kernel.hints) * main.dtype.itemsize > _CACHED_BYTES:
                size = f"depth * {self.size(ix.mul(self.runs if self.one_slice else 1, self.panel))}"
                block.lines.append(f"ahead = look_at(columns + {size}, 1, {size}, 0, 4);")
            return None
        self.right.pack(block, self.panel, "panel", ("start", "stop"), (str(offset), f"{offset} + depth"))
        self.w.extents = self.right.extents
        block.lines.append("const f32 *columns = panel;")
        strides = [ix.stride_of(main.at[0], axis) for axis in (column, offset)] if main else []
        if not main or 1 not in strides or None in strides:
            return None
        along, down = map(self.size, strides)
        extents, stride = ("next_depth, next_width", down) if along == "1" else ("next_width, next_depth", along)
        length, columns = self.size(self.length), self.size(self.kernel.outer[-1])
        onward = f"(last ? (stop - start) * {along} - {offset} * {down} : depth * {down})"
        block.lines += [
            f"i64 next_depth = min_index({self.slice}, last ? {length} : {length} - {offset} - depth);",
            f"i64 next_width = last ? min_index({self.panel}, {columns} - stop) : stop - start;",
            f"ahead = look_at({self._address(main, block)} + {onward}, {extents}, {stride}, {main.dtype.itemsize});",
        ]

    def _multiply(self) -> str:
        """The last panel may take fewer vectors than the others."""
        columns, vectors = self.kernel.outer[-1], _TILE_VECTORS[self.panel]
        last = vectors if ix.is_symbolic(columns) else (columns - 1) % self.panel * vectors // self.panel + 1
        if last == vectors or columns < self.panel:
            return f"multiply_tile_{last}"
        return f"(stop - start < {self.panel} ? multiply_tile_{last} : multiply_tile_{vectors})"

    def task(self, task: Block) -> None:
        length, self.w.extents = self.size(self.length), self.right.extents
        self.begin(task)
        run, offset = ("run", *self.summed)[-2:]
        runs_at_once = self.size(self.runs) if self.one_slice else "1"

        if self.copies_rows:
            shared, test = self.once_for(task, ix.ceildiv(self.kernel.outer[-1], self.panel))
            shared.lines.append(f"i64 {ix.axis(self.kernel.row_axes[0])} = top, {offset} = 0;")
            source = self._address(self.left, shared)
            shared.lines.append(f"pack_tiles(left, {source}, bottom - top, {length}, {self.size(self.step)});")
            shared.close(test)

        piece = task.child(conditional=True)
        piece.lines.append(f"i64 depth = min_index({self.slice}, {length} - {offset});")
        piece.lines.append(
            f"i32 last = {run} + {runs_at_once} == {self.size(self.runs)} && {offset} + depth == {length};"
        )
        self._copy_panel(piece)
        tile = piece.child(conditional=True)
        tile.lines.append(f"f32 *tile = sums{'' if self.one_slice else f' + (first - top) * {self.panel}'};")
        tile.lines.append(f"const f32 *rows[{TILE_ROWS}];")
        if self.copies_rows:
            place = f"left + (first - top) * ({length} + 3) + {TILE_ROWS} * {offset} + r"
            tile.lines.append(f"for (i64 r = 0; r < {TILE_ROWS}; r++) rows[r] = {place};")
        else:
            self.each_row(
                tile, TILE_ROWS, lambda row: row.lines.append(f"rows[r] = {self._address(self.left, row)};"), "first"
            )
        if self.runs == self.step == 1:
            # Once the next panel to copy is fetched, the first to meet these rows fetches those of the next tile.
            apart = "(rows[1] - rows[0])"
            next_rows = f"look_at(rows[{TILE_ROWS - 1}] + {apart}, {TILE_ROWS}, max_index(depth - 16, 0), {apart}, 4)"
            piece.lines.append(f"i32 fetches_rows = {int(self.packed)};")
            tile.lines.append(f"if (!start && (fetches_rows |= !ahead.lines)) ahead = {next_rows};")
        steps = (
            f"{runs_at_once}, {self.size(self.gap)}, depth, {TILE_ROWS if self.copies_rows else self.size(self.step)}"
        )
        tile.lines.append(f"{self._multiply()}(tile, {run} || {offset}, rows, {steps}, columns, &ahead);")
        self.epilogue(tile, "tile", "first", f"last * min_index({TILE_ROWS}, bottom - first)")
        tile.close(f"for (i64 first = top; first < bottom; first += {TILE_ROWS})")
        piece.close(
            f"for (i64 {run} = 0; {run} < {self.size(self.runs)}; {run} += {runs_at_once}) "
            f"for (i64 {offset} = 0; {offset} < {length}; {offset} += {self.slice})"
        )
