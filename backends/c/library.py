"""Turns kernel sources into shared libraries, and loads them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import re
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refcompiler.backends import store
from refcompiler.backends.c import launch, scratch, vector_math
from refcompiler.backends.c.toolchain import Toolchain, instruction_sets
from refcompiler.backends.device import KernelSource, Launcher
from refcompiler.ir.errors import BuildError, DeviceError

log = logging.getLogger("refcompiler")

_SHARD_SIZE = 12_000  # characters of kernel source that are worth starting another compiler for
_MOST_SHARDS = min(os.cpu_count() or 1, 8)  # each one compiles the headers again


@functools.cache
def _header(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


@functools.cache
def _for_width(name: str, lanes: int) -> str:
    return re.sub(r"(?<=x)W\b|\bW\b", str(lanes), _header(name))


def translation_unit(sources: Sequence[KernelSource]) -> str:
    """A whole C file for some kernels."""
    products = {source.settings["product_lanes"] for source in sources if "product_lanes" in source.settings}
    pairs = {source.settings["has_tiles"] for source in sources if "has_tiles" in source.settings}
    widths = sorted(products.union((source.settings["lanes"] for source in sources), [16] * len(pairs)))
    headers = [_for_width(name, lanes) for lanes in widths for name in ("vector.h", "math.h")]
    headers += [_for_width("product.h", lanes) for lanes in products]
    headers += [f"#define HAS_TILES {has_tiles}\n{_header('pairs.h')}" for has_tiles in pairs]
    if imports := vector_math.declarations("".join(source.text for source in sources)):
        headers += [_header("imports.h"), *imports]
    return "\n".join([_header("common.h"), *headers, *(source.text for source in sources)])


def _shards(sources: Sequence[KernelSource]) -> list[list[KernelSource]]:
    count = min(max(sum(len(source.text) for source in sources) // _SHARD_SIZE, 1), _MOST_SHARDS, len(sources))
    shards: list[list[KernelSource]] = [[] for _ in range(1 << count.bit_length() - 1)]
    for source in sorted(sources, key=lambda source: -len(source.text)):
        min(shards, key=lambda shard: sum(len(member.text) for member in shard)).append(source)
    return shards


@functools.cache
def _openmp() -> list[int] | None:
    """The entry points of the OpenMP runtime that PyTorch loaded. GNU's, LLVM's and Intel's all export these."""
    try:
        loaded = vector_math.pytorch_library()
        names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
        return [ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value or 0 for name in names]
    except (OSError, AttributeError, StopIteration):
        log.warning("this PyTorch has no OpenMP runtime that kernels can share, so they run on one thread")
        return None


@functools.cache
def _crew_variable() -> list[int]:
    """A thread-local variable for C, as Python's functions to get and set it, and its key. They need no lock."""
    if os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive":  # the user wants no thread to spin
        return [0, 0, 0]
    python = ctypes.pythonapi
    key = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", python))()
    python.PyThread_tss_create(ctypes.c_void_p(key))
    return [ctypes.cast(x, ctypes.c_void_p).value or 0 for x in (python.PyThread_tss_get, python.PyThread_tss_set, key)]


# Each launcher holds its library, and graphs that have the same kernels share one.
_loaded: weakref.WeakValueDictionary[str, ctypes.CDLL] = weakref.WeakValueDictionary()


class Binary(NamedTuple):
    """A library as it was built."""

    key: str
    contents: bytes
    vector_bytes: int
    instruction_sets: frozenset[str]


def _open(binary: Binary, cache: Path | None) -> ctypes.CDLL:
    library: Any = scratch.open_library(binary.contents, cache)
    library.binary = binary
    if entry_points := _openmp():
        (ctypes.c_void_p * 6).in_dll(library, "refcompiler_openmp")[:] = [*entry_points, *_crew_variable()]
    vector_math.bind(library, binary.vector_bytes)
    _loaded[binary.key] = library  # only now may another thread see it
    return library


def _recall(key: str, toolchain: Toolchain, cache: Path | None) -> ctypes.CDLL | None:
    if (library := _loaded.get(key)) or (contents := store.read(cache, f"{key}.so")) is None:
        return library
    try:
        return _open(Binary(key, contents, toolchain.vector_bytes, toolchain.instruction_sets), cache)
    except OSError as error:  # as when machines with different C libraries share a cache
        log.warning("a library in the compile cache does not load here, and will be rebuilt: %s", error)
        return None


def _build(units: Mapping[str, str], toolchain: Toolchain, cache: Path | None) -> dict[str, ctypes.CDLL]:
    def build_in(directory: Path) -> list[bytes]:
        jobs = [(directory / f"{key}.c", directory / f"{key}.so") for key in units]
        for (source, _), text in zip(jobs, units.values(), strict=True):
            source.write_bytes(text.encode())
        at_once = 2 * (os.cpu_count() or 1)
        for start in range(0, len(jobs), at_once):
            toolchain.build(jobs[start : start + at_once])
        return [library.read_bytes() for _, library in jobs]

    libraries = {}
    for key, contents in zip(units, scratch.in_directory(build_in, cache), strict=True):
        try:
            libraries[key] = _open(Binary(key, contents, toolchain.vector_bytes, toolchain.instruction_sets), cache)
        except OSError as error:
            raise BuildError(
                f"what {toolchain.command[0]} built cannot be loaded: {error}\n"
                "Check that CC builds for this machine, and that TMPDIR is not mounted noexec."
            ) from None
        store.add(cache, f"{key}.so", contents)
    return libraries


def load(sources: Sequence[KernelSource], toolchain: Toolchain, cache: Path | None) -> list[Launcher]:
    units = {}
    key_of: dict[str, str] = {}
    for shard in _shards(sources):
        text = translation_unit(shard)
        key = hashlib.sha256((toolchain.fingerprint + text).encode()).hexdigest()[:32]
        units[key] = text
        key_of.update((source.name, key) for source in shard)
    libraries = {key: library for key in units if (library := _recall(key, toolchain, cache))}
    if missing := {key: text for key, text in units.items() if key not in libraries}:
        libraries |= _build(missing, toolchain, cache)
    return [_launcher(libraries[key_of[source.name]], source) for source in sources]


def _launcher(library: ctypes.CDLL, source: KernelSource) -> Launcher:
    return launch.single(library, source.name, source.settings["tensors"], source.settings["scalars"])


def restore(sources: Sequence[KernelSource], binaries: Sequence[Binary], cache: Path | None) -> list[Launcher]:
    """Loads the binary of each kernel, which another machine may have built. It takes no compiler."""
    if lacking := frozenset().union(*(binary.instruction_sets for binary in binaries)) - instruction_sets():
        raise DeviceError(f"its code uses instructions that this processor lacks ({', '.join(sorted(lacking))})")
    try:
        libraries = [_loaded.get(binary.key) or _open(binary, cache) for binary in binaries]
    except OSError as error:
        raise DeviceError(f"its code does not load here ({error})") from None
    return list(map(_launcher, libraries, sources))
