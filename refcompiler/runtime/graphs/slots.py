"""Slots: memory at a fixed address for the values that enter or leave a recording.

A slot is allocated outside capture, from PyTorch's ordinary allocator, and is lent out as ordinary tensors. It is free
when nothing but the slot refers to its storage, so a view, a saved activation or a `.grad` keeps it busy.
"""

from __future__ import annotations

import sys
import weakref
from typing import NamedTuple

import torch

from refcompiler import torch_internals as internals

# Storages that are expected to come back at the same address, and so are read where they are: slots and parameters.
resident: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: torch.Tensor) -> Layout:
        return cls(tuple(x.shape), x.stride(), x.dtype)

    @property
    def extent(self) -> int:
        """How many elements lie between the first and the last, with any gaps."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def span(x: torch.Tensor, extent: int) -> torch.Tensor:
    """The memory of a tensor as one row. Copying that keeps any strides, even those of an expanded tensor."""
    return internals.reinterpret(x, (extent,), (1,), 0)


def with_headroom(extent: int) -> int:
    """At most a quarter more, so that slowly growing shapes do not need a new slot each."""
    step = 1 << max(extent.bit_length() - 3, 0)
    return -(-extent // step) * step


class Slot:
    def __init__(self, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.memory = torch.empty(capacity, dtype=dtype, device=device)
        self.capacity = capacity
        self._storage = self.memory.untyped_storage()
        self._idle, self._place = self._holders(), self._whereabouts()
        resident.add(self._storage)

    def _holders(self) -> tuple[int, int]:
        return internals.storage_use_count(self._storage), sys.getrefcount(self._storage)

    def _whereabouts(self) -> tuple[int, int]:
        return self._storage.data_ptr(), self._storage.nbytes()

    def is_intact(self) -> bool:
        """Whoever held a tensor may have resized its storage."""
        return self._whereabouts() == self._place

    def is_free(self) -> bool:
        return self._holders() == self._idle and self._whereabouts() == self._place

    def lend(self, layout: Layout) -> torch.Tensor:
        return internals.reinterpret(self.memory, layout.shape, layout.strides, 0)
