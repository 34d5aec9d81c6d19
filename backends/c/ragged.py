"""The CPU's choices for ragged products: which are generated, and how they are cut into tasks."""

from __future__ import annotations

import torch

from refcompiler.backends.c import pairs
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.device import ProductShape
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.kernel import Kernel


def pays(shape: ProductShape, dtype: torch.dtype, instruction_sets: frozenset[str]) -> bool:
    """They are multiplied in float32. The library makes a call for each group, but may multiply bf16 as it is."""
    waits_for_memory = min(shape.rows, shape.depth) <= TUNING.most_skinny_rows
    if dtype == torch.bfloat16 and pairs.has_pairs(instruction_sets) and not waits_for_memory:
        return False
    return shape.multiplications >= TUNING.smallest_skinny_product


def most_rows(kernel: Kernel, mean_depth: int, threads: int) -> int:
    """In a block. Where batches differ in length, threads even out only if each has several tasks."""
    if kernel.row_group:
        return TUNING.most_rows
    all_rows = ix.estimate(ix.mul(*kernel.outer[:-1]), kernel.hints)
    most = min(all_rows // (TUNING.ragged_tasks * threads), TUNING.packed_row_bytes // (4 * mean_depth))
    return min(max(most, TUNING.fewest_ragged_rows), TUNING.most_ragged_rows)


def tasks(kernel: Kernel, config: CpuConfig) -> Index:
    """For a kernel whose rows come in groups."""
    assert kernel.row_group
    return ix.mul(kernel.row_group.matrices, config.group_parts, ix.ceildiv(kernel.outer[-1], config.panel))
