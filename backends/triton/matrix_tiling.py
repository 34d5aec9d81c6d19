"""Chooses the blocks of a kernel that has matrix products. A program's rows all belong to one batch.

In a single product, a program owns YBLOCK rows and XBLOCK columns, and steps through K by RBLOCK. In a chain, as in
FlashAttention, it owns YBLOCK rows, holds the narrow axes whole, and steps through the wide one by RBLOCK.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from refcompiler.backends.triton.matrices import operand_dtype
from refcompiler.backends.triton.spec import Config
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import GpuConfig, gpu_config, power_of_two
from refcompiler.backends.triton.tuning import TUNING
from refcompiler.ir import index as ix
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import HALVES
from refcompiler.ir.program import NARROW
from refcompiler.ir.tile.config import Blocking, held_extents, tuned

SMALLEST_BLOCK = 16  # the least that tl.dot takes


def _config(
    kernel: Kernel, target: Target, candidates: Sequence[Config], inner: Mapping[ix.Shape, Blocking]
) -> GpuConfig:
    grid = {"b": kernel.batch_axes, "y": kernel.row_axes} | (
        {"x": (len(kernel.outer) - 1,)} if kernel.is_product else {}
    )
    candidates = [{**each, "num_warps": min(each["num_warps"], target.max_warps)} for each in candidates]
    return gpu_config(grid, candidates, inner=inner)


def tile_product(kernel: Kernel, target: Target) -> GpuConfig:
    names = "YBLOCK", "XBLOCK", "RBLOCK", "num_warps", "num_stages"
    candidates = [dict(zip(names, tile, strict=True)) for tile in _product_tiles(kernel, target)]
    config = _config(kernel, target, candidates, {kernel.phases[0].inner: Blocking(tuned("RBLOCK"))})
    if not kernel.row_group:
        return config
    # A group that is up to twice as long as the mean has a program for each block.
    return replace(config, group_parts=ix.ceildiv(ix.mul(kernel.mean_rows, 2), candidates[0]["YBLOCK"]))


def _product_tiles(kernel: Kernel, target: Target) -> list[tuple[int, ...]]:
    batch = kernel.row_group.matrices if kernel.row_group else ix.mul(*(kernel.outer[k] for k in kernel.batch_axes))
    rows, columns = (ix.estimate(count, kernel.hints) for count in (kernel.mean_rows, ix.mul(batch, kernel.outer[-1])))
    if kernel.row_group:
        rows += rows // 2  # many groups are longer than the mean, and a second block would read their matrix again
    if rows > TUNING.most_skinny_rows:
        return list(TUNING.product_tiles)
    height, is_half = max(power_of_two(rows), SMALLEST_BLOCK), operand_dtype(kernel, kernel.dots[0]) in HALVES
    first = 0 if columns >= 64 * target.programs // 2 else 1 if columns >= 32 * target.programs // 2 else 2
    tiles = [TUNING.skinny_tiles[first], *TUNING.skinny_tiles[:first], *TUNING.skinny_tiles[first + 1 :]]
    return [(height, width, k if is_half else k // 2, *rest) for width, k, *rest in tiles]


def tile_chain(kernel: Kernel, target: Target) -> GpuConfig:
    held = held_extents(kernel, lambda extent: ix.proves_le(extent, NARROW))
    looped = Blocking(tuned("RBLOCK"), skip=tuned("RBLOCK"))
    inner = {(extent,): looped for phase in kernel.phases for extent in phase.inner}
    inner |= {(extent,): Blocking(max(power_of_two(extent), SMALLEST_BLOCK), held=True) for extent in held}
    registers, in_halves = 0.0, True
    for phase in kernel.phases:
        if phase.dot:
            (columns, depth), is_half = phase.inner, operand_dtype(kernel, phase.dot) != torch.float32
            registers += power_of_two(columns) * (1 if is_half else 1.5) if columns in held else 0
            registers += power_of_two(depth) * (0.5 if is_half else 2) if depth in held else 0
            in_halves &= is_half
    is_light = in_halves and max(held) <= 128
    candidates = _chain_candidates(registers, is_light)
    if type(kernel.rows) is int:  # as few as in decoding
        most = max(power_of_two(kernel.rows), SMALLEST_BLOCK)
        candidates = [{**each, "YBLOCK": min(each["YBLOCK"], most)} for each in candidates]
    unswitches = is_light and registers <= TUNING.most_unswitched_registers
    return replace(_config(kernel, target, candidates, inner), unswitches=unswitches, merges_scales=in_halves)


def _chain_candidates(registers: float, is_light: bool) -> list[Config]:
    """`registers` is how many a row takes. The default is the largest tile that builds with no spill."""
    limits = TUNING.light_chain_registers if is_light else TUNING.chain_registers
    first = 1 + sum(registers > limit for limit in limits)
    sizes = [
        TUNING.chain_tiles[first],
        TUNING.chain_tiles[first - 1],
        *TUNING.chain_tiles[first + 1 : first + 2],
        (32, 32, 4),
    ]
    usual, *others = ({"YBLOCK": y, "RBLOCK": r, "num_warps": warps, "num_stages": 2} for y, r, warps in sizes)
    smallest = {**usual, "YBLOCK": SMALLEST_BLOCK, "RBLOCK": SMALLEST_BLOCK, "num_stages": 1}
    return [usual, {**usual, "num_stages": 3}, *others, smallest]
