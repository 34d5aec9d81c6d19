"""Remembers what a graph computes from its frozen weights, and notices when one of them changes.

Version counters miss much: fused optimizers, `.data`, and tensors made in inference mode. So each weight's storage gets
a mark, which PyTorch clears whenever it hands out a pointer to write through. Kernels ask for such pointers too, and so
they get a double of the weight, in the same memory.

A weight that cannot be marked is not frozen. If one takes a frozen weight's place later, it is new in every call.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.torch_internals import Boxed


class _Double(NamedTuple):
    tensor: torch.Tensor
    version: int


# By a weight's storage, and then by whose input it is and the address of its first element.
_doubles: dict[int, dict[tuple[object, int, int, int], _Double]] = {}
_watchers: dict[int, weakref.ref[torch.UntypedStorage]] = {}


def _new_double(x: torch.Tensor, key: tuple[object, int, int, int]) -> torch.Tensor:
    storage = internals.storage_id(x)

    def forget(_: object) -> None:
        _doubles.pop(storage, None)
        _watchers.pop(storage, None)

    if not internals.can_be_marked(x):
        forget(None)
        return internals.double_of(x)
    if storage not in _doubles or not internals.is_unwritten(x):
        _doubles[storage] = {}  # other graphs must learn of the write too, before the mark is set again
        _watchers[storage] = weakref.ref(x.untyped_storage(), forget)
    internals.mark_unwritten(x)
    double = _doubles[storage][key] = _Double(internals.double_of(x), internals.version_of(x))
    return double.tensor


def watching(run: Boxed, weights: Sequence[int]) -> Boxed:
    """Gives `run` the same double of each weight for as long as that is unchanged."""
    if not weights:
        return run
    storage_id, address_of = internals.storage_id, internals.storage_address
    is_unwritten, version_of = internals.is_unwritten, internals.version_of
    owner, none = object(), dict[Any, _Double]()

    def call(args: list[Any]) -> Sequence[Any]:
        for k in () if internals.fake_mode_active() else weights:
            x = args[k]
            key = owner, k, address_of(x), x.storage_offset()  # resizing moves a storage, and leaves its mark
            double = _doubles.get(storage_id(x), none).get(key)
            if double and is_unwritten(x) and double.version == version_of(x):
                args[k] = double.tensor
            else:
                args[k] = _new_double(x, key)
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
