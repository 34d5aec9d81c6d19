"""Chooses a kernel's configuration, and puts the alternatives before the schedule policy."""

from __future__ import annotations

import math
from dataclasses import replace

from refcompiler.backends.triton import matrix_tiling, scatter
from refcompiler.backends.triton.row_tiling import RowTiler
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import GpuConfig, Tiler
from refcompiler.ir.combiner import Recurrence
from refcompiler.ir.kernel import Dot, Fold, Kernel, Update
from refcompiler.ir.tile.config import Choose


def configure(kernel: Kernel, target: Target, choose: Choose) -> GpuConfig:
    config = _default(kernel, target, choose)
    tiles = [tuple(candidate[block] for block in config.sizes) for candidate in config.candidates]
    tile = choose("tile", tiles[0], tiles)
    candidate = config.candidates[tiles.index(tile)]
    # Threads with no element of their own would repeat another's work. Products and scatters count on their warps.
    is_free = not any(isinstance(statement, Dot | Update) for statement in kernel.statements)
    most = min(math.prod(tile) // target.warp_size, target.max_warps) * is_free
    warps = choose("warps", candidate["num_warps"], (2**k for k in range(most.bit_length())))
    return config.with_first({**candidate, "num_warps": warps})


def _default(kernel: Kernel, target: Target, choose: Choose) -> GpuConfig:
    if kernel.dots:
        return (matrix_tiling.tile_product if kernel.is_product else matrix_tiling.tile_chain)(kernel, target)
    if isinstance(update := next(kernel.statements, None), Update):
        tiler = Tiler(kernel, target)
        if not scatter.can_run_in_parallel(update, target):
            return tiler.tile_in_order()
        order_shows = kernel.phases[0].inner and (update.combiner is None or update.buffer.dtype.is_floating_point)
        return replace(tiler.tile_parallel_scatter(), ordered=tiler.tile_in_order() if order_shows else None)
    if any(isinstance(s, Fold) and isinstance(s.combiner, Recurrence) for s in kernel.statements):
        return Tiler(kernel, target).tile_in_order()
    if not kernel.is_horizontal and any(phase.inner for phase in kernel.phases):
        return RowTiler(kernel, target).tile_rows(choose)
    return Tiler(kernel, target).tile()
