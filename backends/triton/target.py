"""What the emitter knows of a GPU."""

from dataclasses import dataclass
from typing import Literal

import torch

WORD_DTYPES = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})
SECTOR = 32  # bytes: the least that a request takes from memory
NARROWEST_TILE = 128  # bytes: a cache line, which the threads of a warp fetch together


@dataclass(frozen=True)
class Target:
    processors: int  # how many programs it takes to give each multiprocessor, or Xe core, one
    warp_size: int = 32
    max_warps: int = 16  # in one program
    vector_bytes: int = 16  # the widest load of one thread
    fp64: bool = True
    # Whether its compiler may drop a rounding to fp16 or bf16 when the result is widened again.
    drops_roundings: bool = False
    # How a float32 product keeps its accuracy: Triton splits the operands into TF32 parts for the matrix units, or the
    # kernel does that itself, or the hardware multiplies float32 as it is.
    exact_products: Literal["tf32x3", "parts", "ieee"] = "tf32x3"
    has_tf32: bool = True
    converts_float8: bool = False  # whether some GPUs of its maker have instructions for that
    atomic_add: frozenset[torch.dtype] = WORD_DTYPES
    vector_atomic_add: frozenset[torch.dtype] = frozenset()  # of those, the ones that one instruction adds several of

    @property
    def programs(self) -> int:
        """How many keep it busy."""
        return 4 * self.processors

    @property
    def longest_held_row(self) -> int:
        """The elements of a row that one program can keep in registers, with several values for each."""
        return self.max_warps * self.warp_size * 16
