"""Remembers what a graph computes from its frozen weights."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch

from refcompiler import torch_internals as internals
from refcompiler.torch_internals import Boxed


class Once:
    """Calls a body only when its weights are new. Several models may share one graph, so each gets an entry."""

    def __init__(self) -> None:
        self._entries: dict[
            tuple[int, ...], tuple[object, Sequence[torch.Tensor], list[weakref.ref[torch.Tensor]]]
        ] = {}

    def __call__(self, body: Boxed, *weights: torch.Tensor) -> Sequence[torch.Tensor]:
        if internals.dispatch_modes_active():
            return body(list(weights))
        key = tuple(map(id, weights))
        stamp = [(x.data_ptr(), internals.version_of(x)) for x in weights]
        entry = self._entries.get(key)
        if entry is None or entry[0] != stamp:
            entries = self._entries
            watchers = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in weights]
            entry = entries[key] = stamp, body(list(weights)), watchers
        return entry[1]
