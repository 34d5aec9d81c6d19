"""How fast the CPU's kernels and the library's convolutions are taken to be."""

from __future__ import annotations

import math

import torch

from refcompiler.backends.c import gemm
from refcompiler.backends.c.configure import Machine
from refcompiler.backends.c.pairs import has_pairs
from refcompiler.backends.device import Layer, Speeds
from refcompiler.ir.ops import HALVES

_CYCLES = 2.9e9  # in a second
_EFFICIENCY = 0.92  # of two fused multiply-adds in a cycle
_BYTES_IN_A_CYCLE = 4.5  # for one thread

# For each kind, direct or not: the library's time over the multipliers' least, and its cycles for each element of the
# two images, which it converts to its own layout and back. Its kernels for 8 lanes and for 16 differ, so each has its
# own figures. They are fitted to seeds 0 to 149 of `benchmarks.costs`.
_LIBRARY = {
    ("plain", True): {8: (1.25, 3), 16: (1.2, 2)},
    ("plain", False): {8: (1.4, 5), 16: (1.6, 3)},
    ("transposed", True): {8: (1.05, 12), 16: (1.0, 8)},
    ("transposed", False): {8: (1.7, 12), 16: (2.0, 6)},
    ("filters", True): {8: (1.5, 17), 16: (1.5, 3)},
    ("filters", False): {8: (3.0, 4), 16: (2.2, 8)},
}
_FOR_A_WEIGHT, _LIBRARY_CALL = 12, 3e-5  # cycles, and seconds


def of_kernels(machine: Machine, dtype: torch.dtype) -> Speeds | None:
    """Halves are widened, or multiplied in pairs. Neither can match AMX, so with that the library keeps bf16."""
    lanes, panel = machine.vector_bytes // 4, gemm.panel_width(machine.vector_bytes)
    has_matrix_units = dtype == torch.bfloat16 and "amx_bf16" in machine.instruction_sets
    if not panel or dtype not in (torch.float32, *HALVES) or has_matrix_units:
        return None
    cycles = _CYCLES * machine.threads
    rates = _EFFICIENCY * 2 * lanes * cycles, _BYTES_IN_A_CYCLE * cycles, 2e-6
    return Speeds(*rates, lanes, gemm.TILE_VECTORS[panel], 8, 8, _takes_pairs(machine, dtype))


def _takes_pairs(machine: Machine, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and machine.vector_bytes == 64 and has_pairs(machine.instruction_sets)


def of_library(machine: Machine, layer: Layer, dtype: torch.dtype) -> float:
    """oneDNN has direct kernels for whole vectors of channels, which skip the zeros around an image. Other groups are
    unfolded into matrices."""
    lanes, cycles = machine.vector_bytes // 4, _CYCLES * machine.threads
    if _takes_pairs(machine, dtype):
        cycles *= 2
    elif dtype in HALVES:  # it has no vector code for them
        return math.inf
    is_direct = layer.groups == 1 or layer.inputs % lanes == layer.outputs % lanes == 0
    filled = math.ceil(layer.outputs / lanes) * lanes / layer.outputs
    multiplications = layer.weights * layer.pixels * (layer.inside * filled if is_direct else 1)
    slowdown, for_an_element = _LIBRARY[layer.kind, is_direct][lanes]
    reordering = for_an_element * layer.elements + _FOR_A_WEIGHT * layer.weights
    return _LIBRARY_CALL + (slowdown * multiplications / (2 * lanes) + reordering) / cycles
