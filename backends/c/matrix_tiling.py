"""Chooses the micro-kernel and the blocks of a kernel that has matrix products. A task's rows belong to one batch.

gemm      many rows, over packed panels of float32               gemm.py
windows   terms that do not lie evenly apart, as in convolutions windows.py
gemv      few rows, with the right operand widened in registers  gemv.py
integers  few rows of rounded activations, by small integers     integers.py
pairs     bf16 numbers, with `vdpbf16ps` or with AMX             pairs.py
"""

from __future__ import annotations

from dataclasses import replace

from refcompiler.backends.c import gemm, gemv, integers, pairs, ragged, windows
from refcompiler.backends.c.config import ALIGNMENT, CpuConfig
from refcompiler.backends.c.expressions import ExpressionWriter
from refcompiler.backends.c.gemm import TILE_ROWS
from refcompiler.backends.c.lanes import has_wide_lanes
from refcompiler.backends.c.operands import Matrix, Operand
from refcompiler.backends.c.rounding import packing_for
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.vectors import work_of
from refcompiler.backends.c.words import Packing
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.program import NARROW
from refcompiler.ir.tile.config import Blocking, Choose, GridAxis, held_extents
from refcompiler.ir.tile.strip_mine import arrays_in_memory, strip_mine
from refcompiler.ir.tile.trim import window_of


def tile(
    kernel: kn.Kernel, vector_bytes: int, instruction_sets: frozenset[str], threads: int, choose: Choose
) -> tuple[CpuConfig, Index]:
    """The configuration, and its number of tasks."""
    tiler = _Tiler(kernel, vector_bytes, threads, choose)
    has_panels = _uses_panels(kernel, tiler.panel)
    if not kernel.is_product:
        config = tiler.chain() if has_panels else tiler.skinny_chain()
    elif kernel.is_ragged:
        config = tiler.ragged_product()
    elif windows.has_windows(kernel, tiler.panel, instruction_sets):
        config = tiler.over_windows()
    elif packing := tiler.packing():
        config = tiler.integer_product(packing)
    elif pairs.uses_pairs(kernel, instruction_sets):
        config = replace(tiler.paired(), microkernel="amx" if "amx_bf16" in instruction_sets else "pairs")
    else:
        config = tiler.product() if has_panels else tiler.skinny_product()
    if kernel.row_group:
        return config, ragged.tasks(kernel, config)
    grid = config.grid[:-1] if any(dot.crosses_rows for dot in kernel.dots) else config.grid
    return config, ix.mul(*(ix.ceildiv(ix.mul(*(kernel.outer[k] for k in x.axes)), x.block or 1) for x in grid))


def _uses_panels(kernel: kn.Kernel, panel: int) -> bool:
    """Whether there are many rows, and every left operand is float32 in memory."""
    for phase in kernel.phases:
        if (dot := phase.dot) and not dot.crosses_rows:
            depth = ix.axis(len(kernel.outer) + len(phase.inner) - 1)
            if not isinstance(dot.left, ex.Load) or ix.stride_of(dot.left.at[0], depth) is None:
                return False
    return bool(panel) and ix.estimate(kernel.rows, kernel.hints) > TUNING.most_skinny_rows


def _even_blocks(count: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks of at most about `most` that cover a count."""
    return -(-count // -(-count // most) // multiple) * multiple


class _Tiler:
    def __init__(self, kernel: kn.Kernel, vector_bytes: int, threads: int, choose: Choose) -> None:
        self.kernel, self.threads, self.choose, self.panel = kernel, threads, choose, gemm.panel_width(vector_bytes)
        self.w = ExpressionWriter(kernel, vector_bytes // 4)
        if has_wide_lanes(kernel, self._lane_of) or any(map(self._has_wide_operand, kernel.phases)):
            self.w = self.w.with_width(vector_bytes // 8)
        self.rows, self.first = self.typical(kernel.rows), kernel.phases[0]

    def typical(self, *sizes: Index) -> int:
        return ix.estimate(ix.mul(*sizes), self.kernel.hints)

    def _lane_of(self, phase: kn.Phase) -> Symbol | None:
        kernel = self.kernel
        if phase.dot:
            return Operand(self.w, Matrix.in_kernel(kernel, phase), ALIGNMENT).axis
        return ix.axis(len(kernel.outer + phase.inner) - 1) if phase.inner or kernel.is_product else None

    def _has_wide_operand(self, phase: kn.Phase) -> bool:
        """An operand that differs from row to row is computed before its product, with the lanes along its row."""
        if (dot := phase.dot) is None:
            return False
        rank = len(self.kernel.outer)
        lanes = [(dot.left, ix.axis(rank + len(phase.inner) - 1)), *[(dot.right, ix.axis(rank))] * dot.crosses_rows]
        return any(x.dtype.itemsize > 4 and lane in x.symbols for operand, lane in lanes for x in ex.walk([operand]))

    def _config(self, rows: int, columns: int | None, inner: dict[Shape, Blocking], work: Index) -> CpuConfig:
        kernel = self.kernel
        grid = [*(GridAxis("b", (k,)) for k in kernel.batch_axes), GridAxis("m", kernel.row_axes, rows)]
        grid += [GridAxis("n", (len(kernel.outer) - 1,), columns)] if columns else []
        return CpuConfig(grid=tuple(grid), inner=inner, packs_operands=True, lanes=self.w.width, work=work)

    # One product, with its epilogue

    def _whole_depth(self, rows: int, columns: int, work_factor: int) -> CpuConfig:
        inner, work = self.first.inner, ix.mul(*self.kernel.outer, *self.first.inner, work_factor)
        return self._config(rows, columns, {inner: Blocking(inner[-1], held=True)}, work)

    def paired(self) -> CpuConfig:
        return self._whole_depth(pairs.rows_in_a_block(self.kernel), pairs.SIDE, 4)

    def _gemv(self, phase: kn.Phase) -> gemv.Gemv:
        assert phase.dot
        rows = min(self.rows, TUNING.most_skinny_rows)
        return gemv.Gemv(self.w, phase.dot.left, Matrix.in_kernel(self.kernel, phase), rows)

    def _stretch(self, longest: int, multiple: int) -> int:
        """The columns in a task, such that each thread gets as many tasks."""
        count = self.typical(self.kernel.outer[-1])
        return -(-count // (-(-count // (self.threads * longest)) * self.threads * multiple)) * multiple

    def packing(self) -> Packing | None:
        (dot,), matrix = self.kernel.dots, Matrix.in_kernel(self.kernel, self.first)
        return packing_for(dot.left, matrix, self.w.width, self.kernel.hints) if self.w.width >= 4 else None

    def integer_product(self, packing: Packing) -> CpuConfig:
        rows, columns = min(self.rows, TUNING.most_skinny_rows), self._stretch(TUNING.gemv_stretch, packing.tile)
        together = integers.rows_together(rows)
        return replace(self._whole_depth(-(-rows // together) * together, columns, 8), microkernel="integers")

    def skinny_product(self) -> CpuConfig:
        kernel, columns = self._gemv(self.first), gemv.STRETCH
        if kernel.right.along_depth or kernel.slab:  # long stretches, and as many for each thread
            multiple, longest = (gemv.STRETCH, TUNING.gemv_run) if kernel.slab else (16, TUNING.gemv_stretch)
            columns = self._stretch(longest, multiple)
        elif -(-self.typical(self.kernel.outer[-1]) // columns) % self.threads:  # one thread would have a task more
            columns = max(kernel.right.span, columns // 2)
        # It waits for memory, and so gains from a second thread sooner.
        return replace(self._whole_depth(kernel.block, columns, 8), microkernel="gemv")

    def product(self) -> CpuConfig:
        """K is taken in slices."""
        kernel, inner, (dot,) = self.kernel, self.first.inner, self.kernel.dots
        assert isinstance(dot.left, ex.Load)
        right, (extent,) = Operand(self.w, Matrix.in_kernel(kernel, self.first), self.panel), inner
        step, length = ix.stride_of(dot.left.at[0], right.depth), self.typical(extent)
        is_packed, packs_rows = self._is_in_panels(right), self._should_pack_rows(dot.left, step)
        deepest = TUNING.deepest_slice if step == 1 or packs_rows else TUNING.strided_slice
        slices = [_even_blocks(length, most, right.grain) for most in (deepest, 128, 256, 512, 1024)]
        rows = self._rows_per_block(is_packed, packs_rows)
        depth = self.choose("slice", slices[0], slices)
        is_one_slice = ix.proves_le(extent, min(depth, 2 * deepest))
        blocking = Blocking(depth, held=is_one_slice)
        is_dense = not is_packed or self._panel_pitch(right) == ix.mul(extent, self.panel)
        is_wide = is_one_slice and is_dense and not packs_rows and self._is_wide()
        columns = TUNING.wide_product_columns if is_wide else self.panel
        config = self._config(rows, columns, {inner: blocking}, ix.mul(*kernel.outer, *inner))
        grid = self._in_memory_order(config)
        return replace(
            config, grid=grid, microkernel="gemm", panel=self.panel, is_packed=is_packed, packs_rows=packs_rows
        )

    def over_windows(self) -> CpuConfig:
        """A deep product takes more rows at once, since each task reads its part of the right operand anew."""
        kernel, (depth,) = self.kernel, self.first.inner
        width, batch = self.typical(kernel.outer[-1]), self.typical(*(kernel.outer[k] for k in kernel.batch_axes))
        columns = _even_blocks(width, TUNING.window_columns, self.panel)
        most = max(TUNING.window_sums // columns, 2 * TILE_ROWS) * (
            4 if self.typical(depth) > TUNING.window_slice else 1
        )
        blocks, others = -(-self.rows // most), batch * -(-width // columns)
        # Where tasks are few, each thread should get as many.
        while blocks * others % self.threads and blocks * others < 8 * self.threads and blocks * TILE_ROWS < self.rows:
            blocks += 1
        sizes = [-(-self.rows // count // TILE_ROWS) * TILE_ROWS for count in (blocks, -(-blocks // 2), 2 * blocks)]
        inner, work = {(depth,): Blocking(depth, held=True)}, ix.mul(*kernel.outer, depth)
        config = self._config(self.choose("tile", sizes[0], sizes), columns, inner, work)
        return replace(config, grid=self._in_memory_order(config), microkernel="windows", panel=self.panel)

    def _in_memory_order(self, config: CpuConfig) -> tuple[GridAxis, ...]:
        """Batches whose results lie within a row's, as a convolution's groups do, take a block of rows in turn."""
        *batch, by_rows, by_columns = config.grid
        outside = sum(k < max(self.kernel.row_axes, default=0) for k in self.kernel.batch_axes)
        return *batch[:outside], by_rows, *batch[outside:], by_columns

    def ragged_product(self) -> CpuConfig:
        """Its slices suit the longest sum that it may have, and its blocks of rows the mean one."""
        kernel, (extent,), (dot,) = self.kernel, self.first.inner, self.kernel.dots
        assert isinstance(dot.left, ex.Load)
        right = Operand(self.w, Matrix.in_kernel(kernel, self.first), self.panel)
        step, mean_depth = ix.stride_of(dot.left.at[0], right.depth), kernel.mean_inner(self.first)[0]
        is_transposed = [ix.stride_of(dot.left.at[0], ix.axis(k)) for k in kernel.row_axes] == [1]
        packs_rows = is_transposed and not kernel.row_group
        deepest = TUNING.deepest_slice if step == 1 or packs_rows else TUNING.strided_slice
        slices = [_even_blocks(self.typical(extent), most, right.grain) for most in (deepest, 128, 256, 512)]
        depth = self.choose("slice", slices[0], slices)
        most = ragged.most_rows(kernel, self.typical(mean_depth), self.threads)
        sizes = [_even_blocks(self.rows, rows, TILE_ROWS) for rows in (most, max(most // 2, TILE_ROWS), 2 * most)]
        rows = self.choose("tile", sizes[0], sizes)
        blocking = Blocking(depth, held=ix.proves_le(extent, depth))
        config = self._config(rows, self.panel, {(extent,): blocking}, ix.mul(*kernel.outer, mean_depth))
        parts = ix.ceildiv(kernel.mean_rows, rows) if kernel.row_group else 1
        return replace(config, microkernel="gemm", panel=self.panel, packs_rows=packs_rows, group_parts=parts)

    def _is_wide(self) -> bool:
        """Whether its time would go to writing its results, if each task wrote just one panel's part of each row."""
        columns, depth = self.typical(self.kernel.outer[-1]), self.typical(*self.first.inner)
        is_large = self.rows * columns >= TUNING.smallest_wide_product
        return is_large and depth <= NARROW and columns >= 8 * TUNING.wide_product_columns

    def _should_pack_rows(self, left: ex.Load, step: Index) -> bool:
        """Steps that lie far apart, as in a weight's gradient, push each other out of the cache."""
        strides = [ix.stride_of(left.at[0], ix.axis(k)) for k in self.kernel.row_axes]
        is_wide = min(self.typical(step), self.typical(self.kernel.outer[-1])) >= 2 * self.panel
        return strides == [1] and is_wide and 4 * 48 * self.typical(self.first.inner[-1]) <= TUNING.packed_row_bytes

    def _is_in_panels(self, right: Operand) -> bool:
        if not isinstance(right.expr, ex.Load):
            return False
        outer, (address,) = self.kernel.outer, right.expr.at
        rest = ix.linear(ix.sub(address, ix.mod(right.column, self.panel, outer)))[0]
        whole = ix.floordiv(right.column, self.panel, outer)
        multiple = self.panel if ix.is_symbolic(outer[-1]) else self.panel // gemm.TILE_VECTORS[self.panel]
        is_filled = ix.exact_div(outer[-1], multiple) is not None or whole in rest
        if ix.stride_of(address, right.depth) != self.panel or not is_filled:
            return False
        return all(atom == whole or right.column not in ix.symbols(atom) for atom in rest)

    def _panel_pitch(self, right: Operand) -> Index | None:
        assert isinstance(right.expr, ex.Load)
        return ix.linear(right.expr.at[0])[0].get(ix.floordiv(right.column, self.panel, self.kernel.outer))

    def _rows_per_block(self, is_packed: bool, packs_rows: bool) -> int:
        """Many rows pay for packing a panel. If it is packed already, few enough to stay in cache are better."""
        kernel, rows, depth, most = self.kernel, self.rows, self.typical(*self.first.inner), TUNING.most_rows
        most = min(max(TUNING.row_block_bytes // (4 * depth), 96), most) if is_packed else most
        most = min(most, TUNING.packed_row_bytes // (4 * depth)) if packs_rows else most
        others = self.typical(*(kernel.outer[k] for k in kernel.batch_axes), ix.ceildiv(kernel.outer[-1], self.panel))
        blocks, fewest = (
            -(-rows // most),
            TILE_ROWS * (2 if others < self.threads and depth > TUNING.deepest_slice else 8),
        )
        # Where tasks are few, each thread should get as many.
        while blocks * others % self.threads and blocks * others < 8 * self.threads and rows // (blocks + 1) >= fewest:
            blocks += 1
        counts = blocks, -(-blocks // 2), 2 * blocks, 4 * blocks
        sizes = [max(-(-rows // count // TILE_ROWS), 1) * TILE_ROWS for count in counts]
        return self.choose("tile", sizes[0], sizes)

    # Chains of products

    def _all_held(self) -> dict[Shape, Blocking]:
        shapes = {(extent,) for phase in self.kernel.phases if phase.dot for extent in phase.inner}
        shapes.update(phase.inner for phase in self.kernel.phases if phase.inner and not phase.dot)
        return {shape: Blocking(shape[-1], held=True, nested=len(shape) > 1) for shape in shapes}

    def skinny_chain(self) -> CpuConfig:
        block = self._gemv(next(phase for phase in self.kernel.phases if phase.dot)).block
        config = self._config(block, None, self._all_held(), ix.mul(work_of(self.kernel), 2))
        return replace(config, microkernel="gemv")

    def chain(self) -> CpuConfig:
        inner = {
            shape: blocking._replace(skip=0 if ix.proves_le(shape[-1], ALIGNMENT) else ALIGNMENT)
            for shape, blocking in self._all_held().items()
        }
        usual, lanes = TUNING.chain_rows, self.panel // gemm.TILE_VECTORS[self.panel]
        config = replace(self._config(usual, None, inner, work_of(self.kernel)), microkernel="gemm", panel=self.panel)
        if (wide := self._streamed_extent()) is not None:
            inner[wide,] = Blocking(TUNING.chain_vectors * lanes, skip=ALIGNMENT)
            _, window = window_of(strip_mine(self.kernel, config)) or (None, None)
            is_band = window and window.first != 0 and window.end != wide
            usual = usual if is_band else TUNING.streamed_chain_rows
        sizes = [_even_blocks(self.rows, most, TILE_ROWS) for most in (usual, usual // 2, 2 * usual)]
        rows = config.grid[-1]._replace(block=self.choose("tile", sizes[0], sizes))
        return replace(config, grid=(*config.grid[:-1], rows))

    def _streamed_extent(self) -> Index | None:
        """The wide axis, if its rows are too long to hold, and every product has it."""
        kernel = self.kernel
        if arrays_in_memory(kernel) or (kernel.read & kernel.written).difference(kernel.scratch):
            return None
        held = held_extents(kernel, lambda extent: self.typical(extent) <= NARROW)
        wide = {extent for phase in kernel.phases for extent in phase.inner}.difference(held)
        # A short loop of its own, such as that over a row of the left operand, is held too.
        of_products = {extent for phase in kernel.phases if phase.dot for extent in phase.inner}
        wide = {extent for extent in wide if extent in of_products or self.typical(extent) > NARROW}
        if len(wide) != 1 or any(len(phase.inner) > 1 + bool(phase.dot) for phase in kernel.phases):
            return None
        (extent,) = wide
        places = [
            (phase.inner.count(extent), phase.dot.crosses_rows and phase.inner[0])
            for phase in kernel.phases
            if phase.dot
        ]
        is_in_each = all(count == 1 and columns != extent for count, columns in places)
        return extent if is_in_each and not ix.proves_le(extent, TUNING.longest_held_row) else None
