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

_SHARED = ".shared"  # ends the name of a library that kernels call
_SHARD_SIZE = 12_000  # characters of kernel source that are worth starting another compiler for
_MOST_SHARDS = min(os.cpu_count() or 1, 8)  # each one compiles the headers again


@functools.cache
def header(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


@functools.cache
def _for_width(name: str, lanes: int) -> str:
    return re.sub(r"(?<=x)W\b|\bW\b", str(lanes), header(name))


def _products(lanes: int) -> str:
    return _for_width("product.h", lanes) + _for_width("windows.h", lanes)


def _routines(lanes: int) -> list[str]:
    """The micro-kernels. They take longer to build than most kernels, so one library holds them for all others."""
    tiles = (f"multiply_tile_{vectors + 1}" for vectors in range(4 if lanes == 16 else 2))
    return ["pack_along", "pack_across", "pack_tiles", "multiply_block", "add_across", "multiply_windows", *tiles]


def _routines_unit(lanes: int) -> str:
    pointers = (f"__typeof__({name}) *refcompiler_{name} = {name};" for name in _routines(lanes))
    return "\n".join([header("common.h"), _for_width("vector.h", lanes), _products(lanes), *pointers])


def translation_unit(sources: Sequence[KernelSource], is_whole: bool = True) -> str:
    """A C file for some kernels. If it is not whole, it calls `_routines` through pointers that the loader sets."""
    products = {source.settings["product_lanes"] for source in sources if "product_lanes" in source.settings}
    pairs = {source.settings["has_tiles"] for source in sources if "has_tiles" in source.settings}
    widths = sorted(products.union((source.settings["lanes"] for source in sources), [16] * len(pairs)))
    headers = [_for_width(name, lanes) for lanes in widths for name in ("vector.h", "math.h")]
    headers += map(_products, products)
    headers += ["DEFINE_MULTIPLY(paired_windows)"] * any("has_paired_windows" in x.settings for x in sources)
    integers = sorted({source.settings["integer_lanes"] for source in sources if "integer_lanes" in source.settings})
    headers += [_for_width("integers.h", lanes) for lanes in integers]
    for name in () if is_whole else (name for lanes in products for name in _routines(lanes)):
        headers.append(f"__typeof__({name}) *refcompiler_{name};\n#define {name} refcompiler_{name}")
    headers += [f"#define HAS_TILES {has_tiles}\n{header('pairs.h')}" for has_tiles in pairs]
    if imports := vector_math.declarations("".join(source.text for source in sources)):
        headers += [header("imports.h"), *imports]
    return "\n".join([header("common.h"), *headers, *(source.text for source in sources)])


def _shards(sources: Sequence[KernelSource]) -> list[list[KernelSource]]:
    count = min(max(sum(len(source.text) for source in sources) // _SHARD_SIZE, 1), _MOST_SHARDS, len(sources))
    shards: list[list[KernelSource]] = [[] for _ in range(1 << count.bit_length() - 1)]
    for source in sorted(sources, key=lambda source: -len(source.text)):
        min(shards, key=lambda shard: sum(len(member.text) for member in shard)).append(source)
    return shards


@functools.cache
def _openmp() -> list[int]:
    """The entry points of the OpenMP runtime that PyTorch loaded. GNU's, LLVM's and Intel's all export these."""
    try:
        loaded = vector_math.pytorch_library()
        names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
        return [ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value or 0 for name in names]
    except (OSError, AttributeError, StopIteration):
        log.warning("this PyTorch has no OpenMP runtime that kernels can share, so they run on one thread")
        return [0, 0, 0]


# Each launcher holds its library, and graphs that have the same kernels share one.
_loaded: weakref.WeakValueDictionary[str, ctypes.CDLL] = weakref.WeakValueDictionary()
_kept: set[ctypes.CDLL] = set()  # the shared ones, once for each toolchain


class Binary(NamedTuple):
    """A library as it was built."""

    name: str  # in the cache
    contents: bytes
    vector_bytes: int
    instruction_sets: frozenset[str]
    threads: Binary | None  # None for that library itself
    routines: Binary | None = None


def _open(binary: Binary, cache: Path | None) -> ctypes.CDLL:
    if known := _loaded.get(binary.name):
        return known
    library: Any = scratch.open_library(binary.contents, cache)
    library.binary = binary
    if binary.threads:
        library.threads = _open(binary.threads, cache)
        share_tasks = ctypes.cast(library.threads.refcompiler_share_tasks, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, "refcompiler_run_tasks").value = share_tasks.value
        vector_math.bind(library, binary.vector_bytes)
    else:
        may_spin = os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive"
        (ctypes.c_void_p * 4).in_dll(library, "refcompiler_openmp")[:] = [*_openmp(), int(may_spin)]
    if binary.routines and hasattr(library, "refcompiler_pack_along"):
        routines = _open(binary.routines, cache)
        for name in (f"refcompiler_{name}" for name in _routines(binary.vector_bytes // 4)):
            ctypes.c_void_p.in_dll(library, name).value = ctypes.c_void_p.in_dll(routines, name).value
    if not binary.threads or binary.name.endswith(_SHARED):
        _kept.add(library)
    _loaded[binary.name] = library  # only now may another thread see it
    return library


def _build(units: Mapping[str, str], toolchain: Toolchain, cache: Path | None) -> dict[str, bytes]:
    def build_in(directory: Path) -> list[bytes]:
        jobs = [((directory / name).with_suffix(".c"), directory / name) for name in units]
        for (source, _), text in zip(jobs, units.values(), strict=True):
            source.write_bytes(text.encode())
        at_once = 2 * (os.cpu_count() or 1)
        for start in range(0, len(jobs), at_once):
            toolchain.build(jobs[start : start + at_once])
        return [library.read_bytes() for _, library in jobs]

    return dict(zip(units, scratch.in_directory(build_in, cache), strict=True)) if units else {}


def _libraries(units: Mapping[str, str], toolchain: Toolchain, cache: Path | None, afresh: bool = False) -> list[Any]:
    """One for each translation unit, by its name. Threads come first, and then the routines if there are any."""
    held: dict[str, Any] = {name: library for name in units if (library := _loaded.get(name))}
    cached = {name: found for name in units if not afresh and (found := store.read(cache, name))}
    built = _build({name: text for name, text in units.items() if name not in held | cached}, toolchain, cache)
    contents = built | cached | {name: library.binary.contents for name, library in held.items()}
    libraries: list[Any] = []
    for name in units:
        threads, routines, *_ = *(x.binary for x in libraries if x.binary.name.endswith(_SHARED)), None, None
        binary = Binary(name, contents[name], toolchain.vector_bytes, toolchain.instruction_sets, threads, routines)
        try:
            libraries.append(_open(binary, cache))
        except OSError as error:
            if name in cached:  # as when machines with different C libraries share a cache
                log.warning("a library in the compile cache does not load here, and will be rebuilt: %s", error)
                return _libraries(units, toolchain, cache, afresh=True)
            raise BuildError(
                f"what {toolchain.command[0]} built cannot be loaded: {error}\n"
                "Check that CC builds for this machine, and that TMPDIR is not mounted noexec."
            ) from None
        if name in built or (name.endswith(_SHARED) and name not in cached):  # those outlive any cache
            store.add(cache, name, binary.contents)
    return libraries


def load(sources: Sequence[KernelSource], toolchain: Toolchain, cache: Path | None) -> list[Launcher]:
    def unit(text: str, suffix: str) -> tuple[str, str]:
        return hashlib.sha256((toolchain.fingerprint + text).encode()).hexdigest()[:32] + suffix, text

    shared = [header("common.h") + header("threads.h")]
    if any("product_lanes" in source.settings for source in sources):
        shared.append(_routines_unit(toolchain.vector_bytes // 4))
    shards = _shards(sources)
    units = [unit(text, _SHARED) for text in shared] + [unit(translation_unit(x, False), ".so") for x in shards]
    libraries = _libraries(dict(units), toolchain, cache)[len(shared) :]
    library_of = {source.name: library for shard, library in zip(shards, libraries, strict=True) for source in shard}
    return [_launcher(library_of[source.name], source) for source in sources]


def _launcher(library: ctypes.CDLL, source: KernelSource) -> Launcher:
    return launch.single(library, source.name, source.settings["tensors"], source.settings["scalars"])


def restore(sources: Sequence[KernelSource], binaries: Sequence[Binary], cache: Path | None) -> list[Launcher]:
    """Loads the binary of each kernel, which another machine may have built. It takes no compiler."""
    if lacking := frozenset().union(*(binary.instruction_sets for binary in binaries)) - instruction_sets():
        raise DeviceError(f"its code uses instructions that this processor lacks ({', '.join(sorted(lacking))})")
    try:
        libraries = [_open(binary, cache) for binary in binaries]
    except OSError as error:
        raise DeviceError(f"its code does not load here ({error})") from None
    return list(map(_launcher, libraries, sources))
