"""Files in the compile cache. They hold code that we load, so each is written whole and checked before it is used."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger("refcompiler")

_DIGEST_SIZE = 32


def read(cache: Path | None, name: str) -> bytes | None:
    """An entry's contents, or None if it is missing or damaged."""
    if cache is None:
        return None
    try:
        data = (cache / name).read_bytes()
    except OSError:
        return None
    contents, digest = data[:-_DIGEST_SIZE], data[-_DIGEST_SIZE:]
    if hashlib.sha256(name.encode() + contents).digest() != digest:
        log.warning("the cache entry %s is damaged, and will be rebuilt", cache / name)
        return None
    with contextlib.suppress(OSError):
        os.utime(cache / name)  # eviction goes by last use
    return contents


def find(cache: Path | None, name: str) -> Path | None:
    """The path of a sound entry. Its digest trails the contents, where a loader of shared libraries ignores it."""
    return cache / name if cache is not None and read(cache, name) is not None else None


def add(cache: Path | None, name: str, contents: bytes) -> Path | None:
    """Writes an entry and returns its path. If that fails it warns and returns None: a compile needs no cache."""
    if cache is None:
        return None
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(dir=cache, suffix=".partial")
        with os.fdopen(descriptor, "wb") as file:
            file.write(contents + hashlib.sha256(name.encode() + contents).digest())
        os.replace(partial, cache / name)
    except OSError as error:
        _warn_once(cache, error.strerror or str(error))
        return None
    finally:
        if partial is not None:
            with contextlib.suppress(OSError):
                os.unlink(partial)
    return cache / name


@functools.cache
def _warn_once(cache: Path, reason: str) -> None:
    log.warning("cannot write to the compile cache in %s (%s), so kernels will be built again next time", cache, reason)
