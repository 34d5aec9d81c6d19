"""What the emitter knows of a GPU."""

from dataclasses import dataclass

import torch

WORD_DTYPES = frozenset({torch.int32, torch.int64, torch.float32, torch.float64})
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
    # Whether its matrix units take TF32, and its compiler does not split a float32 into such parts for them.
    needs_parts: bool = False
    atomic_add: frozenset[torch.dtype] = WORD_DTYPES

    @property
    def programs(self) -> int:
        """How many keep it busy."""
        return 4 * self.processors

    @property
    def longest_held_row(self) -> int:
        """The elements of a row that one program can keep in registers: two full loads of float32 for each thread."""
        return self.max_warps * self.warp_size * self.vector_bytes // 2
