"""Memo tables for pure functions of indices. Each is bounded, and all can be emptied at once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_tables: list[Any] = []


def memoized(function: Callable[..., T]) -> Callable[..., T]:
    _tables.append(functools.lru_cache(maxsize=1 << 14)(function))
    return _tables[-1]


def forget() -> None:
    for table in _tables:
        table.cache_clear()
