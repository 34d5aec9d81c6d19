"""How fast the CPU's kernels and the library's convolutions are taken to be."""

from __future__ import annotations

import torch

from refcompiler.backends.c import gemm
from refcompiler.backends.c.configure import Machine
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.device import Layer, Speeds
from refcompiler.ir.ops import HALVES

_CYCLES = 2.9e9  # in a second
_EFFICIENCY = 0.92  # of two fused multiply-adds in a cycle
_BYTES_IN_A_CYCLE = 4.5  # for one thread


def of_kernels(machine: Machine, dtype: torch.dtype) -> Speeds | None:
    """Halves are widened. So where the processor multiplies bf16 itself, the library keeps those."""
    lanes, panel = machine.vector_bytes // 4, gemm.panel_width(machine.vector_bytes)
    has_units = dtype == torch.bfloat16 and any(name in machine.instruction_sets for name, _ in TUNING.bf16_speedups)
    if not panel or dtype not in (torch.float32, *HALVES) or has_units:
        return None
    cycles = _CYCLES * machine.threads
    return Speeds(
        _EFFICIENCY * 2 * lanes * cycles, _BYTES_IN_A_CYCLE * cycles, 2e-6, lanes, gemm.TILE_VECTORS[panel], 8, 8
    )


def of_library(machine: Machine, layer: Layer, dtype: torch.dtype, is_channels_last: bool) -> float:
    return 1.0
