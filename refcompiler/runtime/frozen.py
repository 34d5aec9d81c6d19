"""Remembers what a graph computes from its frozen weights, and notices when one of them changes.

Version counters miss much: fused optimizers, `.data`, and tensors made in inference mode. So each weight's storage is
marked copy-on-write. Nothing shares it, so nothing is ever copied, but PyTorch clears the mark whenever it hands out a
pointer to write through. Kernels ask for such pointers too, and so they get a double of the weight, in the same memory.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.layout import Layout
from refcompiler.torch_internals import Boxed

_SAMPLES = 61


class _Double(NamedTuple):
    tensor: torch.Tensor
    version: int
    sample: Callable[[], bytes] | None  # for memory that PyTorch does not own, and so cannot mark
    sampled: bytes


# By the address of a weight's storage, and then by whose input it is and where it starts.
_doubles: dict[int, dict[tuple[object, int, int], _Double]] = {}
_watchers: dict[int, weakref.ref[torch.UntypedStorage]] = {}


def _double(x: torch.Tensor, key: tuple[object, int, int]) -> _Double:
    address, storage, sample = internals.storage_address(x), x.untyped_storage(), None
    is_markable = storage.resizable() and not (x.is_cpu and storage.is_shared())
    if address not in _doubles or (is_markable and not internals.is_unwritten(x)):
        _doubles[address] = {}  # other graphs must learn of the write too, before the mark is set again
        _watchers[address] = weakref.ref(storage, lambda _: (_doubles.pop(address, None), _watchers.pop(address, None)))
    tensor = internals.double_of(x)
    if is_markable:
        internals.mark_unwritten(x)
    else:
        size = Layout.of(x).nbytes if x.is_cpu else 0
        memory = memoryview((ctypes.c_char * size).from_address(tensor.data_ptr())).cast("B")
        sample = memory[:: size // _SAMPLES // x.itemsize * x.itemsize | 1].tobytes
    double = _doubles[address][key] = _Double(tensor, internals.version_of(x), sample, sample() if sample else b"")
    return double


def watching(run: Boxed, weights: Sequence[int]) -> Boxed:
    """Gives `run` the same double of each weight for as long as that is unchanged."""
    if not weights:
        return run
    address_of, is_unwritten, version_of = internals.storage_address, internals.is_unwritten, internals.version_of
    owner, none = object(), dict[Any, _Double]()

    def call(args: list[Any]) -> Sequence[Any]:
        for k in () if internals.fake_mode_active() else weights:
            x = args[k]
            double = _doubles.get(address_of(x), none).get(key := (owner, k, x.storage_offset()))
            is_current = double and (double.sample() == double.sampled if double.sample else is_unwritten(x))
            args[k] = (double if double and is_current and double.version == version_of(x) else _double(x, key)).tensor
        return run(args)

    return call


class Once:
    """Calls a body only when its operands are new. Several models may share one graph, so each gets an entry."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, ...], tuple[Sequence[torch.Tensor], list[int], object]] = {}

    def __call__(self, body: Boxed, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
        if internals.fake_mode_active():
            return body(list(weights))
        entries, key = self._entries, tuple(map(id, weights))
        versions = internals.versions_of(weights)
        if (entry := entries.get(key)) is None or entry[1] != versions:
            watchers = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in weights]
            entry = entries[key] = body(list(weights)), versions, watchers
        return entry[0]
