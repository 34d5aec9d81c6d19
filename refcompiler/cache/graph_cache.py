"""Keeps compiled graphs on disk, so that a warm process skips our stages and, where it is safe, tracing too."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from refcompiler import cache
from refcompiler import torch_internals as internals
from refcompiler.backends import store

log = logging.getLogger("refcompiler")

T = TypeVar("T")

_MOST_VARIANTS = 16


def plan(key: str | None, compile_graph: Callable[[], T]) -> T:
    """What `compile_graph` gives for the ATen graph with this key."""
    if key is None:
        return compile_graph()
    if (entry := _load(key)) is None:
        _save(key, entry := compile_graph())
    return entry


def whole_graph(
    key: str | None, compile_graph: Callable[[], T], when_complete: Callable[[T, Callable[[], None]], None]
) -> T:
    """What `compile_graph` gives for the captured graph with this key. `when_complete` is to call back to store it.

    Tracing branches on symbolic sizes, so a key has variants, each valid under what its trace assumed.
    """
    if key is None:
        return compile_graph()
    for variant in range(_MOST_VARIANTS):
        name = f"{key}{variant:02x}"
        if (entry := _load(name)) is None:
            break
        assumptions, contents = entry
        if assumptions.hold():
            assumptions.repeat()
            return contents
    assumed = internals.noting_assumptions()
    try:
        compiled = compile_graph()
    except internals.FloatsMustBeFixed:
        if (assumptions := assumed()).fixed_floats:
            _save(name, (assumptions, None))
        raise
    entry = assumed(), compiled
    when_complete(compiled, lambda: _save(name, entry))
    return compiled


def _load(name: str) -> Any:
    contents = store.read(cache.directory(), f"{name}.graph")
    try:
        return None if contents is None else pickle.loads(contents)
    except Exception as error:  # it may name a class that this process cannot import
        log.warning("a graph in the compile cache cannot be read here, and will be rebuilt: %r", error)
        return None


def _save(name: str, entry: object) -> None:
    try:
        contents = pickle.dumps(entry)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        log.debug("a graph holds something that cannot be stored, so it is not cached: %s", error)
        return
    store.add(cache.directory(), f"{name}.graph", contents)
