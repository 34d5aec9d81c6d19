"""Slots: memory at a fixed address for the values that enter or leave a recording.

A slot is lent out as ordinary tensors. It is free when nothing but the slot refers to its storage, so a view, a saved
activation or a `.grad` keeps it busy. Its memory is allocated outside capture, from PyTorch's ordinary allocator, or it
is *adopted*: the place in a graph pool where a library call leaves its result.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.layout import Layout

# Storages that are expected to come back at the same address, and so are read where they are: slots and parameters.
resident: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_by_storage: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()


def span(x: torch.Tensor, extent: int) -> torch.Tensor:
    """The memory of a tensor as one row. Copying that keeps any strides, even those of an expanded tensor."""
    return internals.reinterpret(x, (extent,), (1,), 0)


def with_headroom(extent: int) -> int:
    """At most a quarter more, so that slowly growing shapes do not need a new slot each."""
    step = 1 << max(extent.bit_length() - 3, 0)
    return -(-extent // step) * step


def slot_of(x: torch.Tensor) -> Slot | None:
    return _by_storage.get(id(x.untyped_storage()))


class Slot:
    def __init__(self, memory: torch.Tensor, is_adopted: bool = False) -> None:
        """`memory` is one row, which nobody else holds."""
        self.memory, self.capacity, self.is_adopted = memory, len(memory), is_adopted
        # The runner that was last given it as an input, and left a result of its own there.
        self.tenant: Callable[[], Any] | None = None
        self._storage = memory.untyped_storage()
        self._idle, self._place = self._holders(), self._whereabouts()
        resident.add(self._storage)
        _by_storage[id(self._storage)] = self

    def _holders(self) -> tuple[int, int]:
        return internals.storage_use_count(self._storage), sys.getrefcount(self._storage)

    def _whereabouts(self) -> tuple[int, int]:
        return self._storage.data_ptr(), self._storage.nbytes()

    def is_intact(self) -> bool:
        """Whoever held a tensor may have resized its storage."""
        return self._whereabouts() == self._place

    def is_free(self) -> bool:
        return self._holders() == self._idle and self._whereabouts() == self._place

    def lend(self, layout: Layout, offset: int = 0) -> torch.Tensor:
        if layout.dtype is self.memory.dtype:
            return internals.reinterpret(self.memory, layout.shape, layout.strides, offset)
        return self.memory.new_empty(0, dtype=layout.dtype).set_(self._storage, offset, layout.shape, layout.strides)


class Pool:
    """Lives as long as a recording uses it. PyTorch does not allow a pool to be used again after its last graph.

    The allocator takes all of a pool to be free between captures, adopted slots included. So a replay may overwrite any
    of them, and none may start until the pool is idle.
    """

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self._slots: weakref.WeakValueDictionary[tuple[int, Layout], Slot] = weakref.WeakValueDictionary()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def is_idle(self) -> bool:
        # A storage that has outlived its slot is still held by someone.
        return len(self._storages) == len(self._slots) and all(slot.is_free() for slot in self._slots.values())

    def adopt(self, address: int, layout: Layout, device: torch.device, graph: Any) -> Slot:
        """`graph` keeps the pool's memory from being released."""
        if (slot := self._slots.get((address, layout))) is None:
            memory = internals.tensor_at(address, layout.extent, layout.dtype, device, keeping=graph)
            slot = self._slots[address, layout] = Slot(memory, is_adopted=True)
            self._storages.add(memory.untyped_storage())
        return slot
