"""Finds somewhere to build and to load libraries from, when a directory may be full, read-only or mounted noexec."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from refcompiler.backends import store
from refcompiler.ir.errors import BuildError

log = logging.getLogger("refcompiler")

T = TypeVar("T")

_SHARED_MEMORY = "/dev/shm"  # the other places are often on one disk, and fill up together


def _places(cache: Path | None) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir())
    if cache is not None:
        yield cache
    if os.path.isdir(_SHARED_MEMORY):
        yield Path(_SHARED_MEMORY)


_tidy_once = functools.cache(store.remove_abandoned)


def in_directory(work: Callable[[Path], T], cache: Path | None) -> T:
    """Runs `work` in a new private directory, and again in another place if it raises OSError."""
    problems = []
    for place in _places(cache):
        _tidy_once(place)
        try:
            with store.partial(place) as directory:
                directory.mkdir(mode=0o700)
                result = work(directory)
        except OSError as error:
            problems.append(f"{place}: {error.strerror or error}")
            continue
        if problems:
            _warn_once(problems[0], place)
        return result
    lines = "".join(f"\n  {problem}" for problem in problems)
    raise BuildError(f"there is nowhere to build kernels; set TMPDIR to a directory with some free space{lines}")


@functools.cache
def _warn_once(problem: str, place: Path) -> None:
    log.warning("cannot build kernels in %s, so they are built in %s", problem, place)


def open_library(contents: bytes, cache: Path | None) -> ctypes.CDLL:
    """Loads a private copy, which no eviction, clearing or overwriting of the cache can pull from under a kernel.

    It is unloaded with its last reference. Raises OSError if it cannot be loaded from anywhere.
    """
    problem = OSError("no directory can be written")
    for place in _places(cache):
        try:
            with store.partial(place) as path:
                store.write_private(path, contents)
                library = ctypes.CDLL(str(path))
        except OSError as error:
            problem = error
            continue
        unload = weakref.finalize(library, _dlclose(), ctypes.c_void_p(library._handle))
        unload.atexit = False  # a daemon thread may still be inside a kernel
        return library
    if not hasattr(os, "memfd_create"):
        raise problem
    # The loader knows a library by its path, so this descriptor's number must never come up again: it stays open.
    descriptor = os.memfd_create("refcompiler")
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(contents)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError:
        os.close(descriptor)
        raise problem from None


@functools.cache
def _dlclose() -> Callable[[ctypes.c_void_p], int]:
    return ctypes.CDLL(None).dlclose
