"""The value that says how one kernel is written for the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.tile.config import TileConfig

ALIGNMENT = 64  # elements: a whole number of panels, and of the vectors that a loop takes at once


@dataclass(frozen=True, kw_only=True)
class CpuConfig(TileConfig):
    lanes: int  # in a vector
    work: Index = 0  # in additions
    grain: int = 1  # the work for which a further thread is woken
    prefetch: bool = True

    # For a kernel with no matrix product.
    across_rows: bool = False  # whether each lane is made a row of its own, though rows run along memory
    stretch: int = 0  # the rows in one task, where each lane is a row
    unroll: Mapping[int, int] = field(default_factory=dict)  # by phase, the vectors in one iteration
    # If rows were short when they were traced, the configuration for calls in which they are long.
    for_long_rows: CpuConfig | None = None

    # For a kernel with some.
    microkernel: Literal["gemm", "windows", "gemv", "integers", "pairs", "amx"] | None = None
    panel: int = 0  # the columns in a panel of the GEMM's right operand
    is_packed: bool = False  # whether that operand lies in panels already
    packs_rows: bool = False  # whether the left one is packed too

    def pitch(self, length: Index) -> Index:
        """Rows hold whole panels, and lie an odd number of cache lines apart, so that they fall in different sets."""
        return ix.add(ix.mul(ix.ceildiv(length, ALIGNMENT), ALIGNMENT), 16)
