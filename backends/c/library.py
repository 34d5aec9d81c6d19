"""Turns kernel sources into shared libraries, and loads them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from refcompiler.backends import store
from refcompiler.backends.c import launch
from refcompiler.backends.c.toolchain import Toolchain
from refcompiler.backends.device import KernelSource, Launcher

log = logging.getLogger("refcompiler")

_SHARD_SIZE = 12_000  # characters of kernel source that are worth starting another compiler for
_MOST_SHARDS = 8  # not the core count, so that what is cached does not depend on it


@functools.cache
def _header(name: str) -> str:
    return (Path(__file__).parent / name).read_text()


@functools.cache
def _for_width(name: str, lanes: int) -> str:
    return re.sub(r"(?<=x)W\b|\bW\b", str(lanes), _header(name))


def translation_unit(sources: Sequence[KernelSource]) -> str:
    """A whole C file for some kernels."""
    products = {source.settings["product_lanes"] for source in sources if "product_lanes" in source.settings}
    widths = sorted(products.union(source.settings["lanes"] for source in sources))
    headers = [_for_width(name, lanes) for lanes in widths for name in ("vector.h", "math.h")]
    headers += [_for_width("product.h", lanes) for lanes in products]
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
        loaded = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))
        names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
        return [ctypes.cast(getattr(loaded, name), ctypes.c_void_p).value or 0 for name in names]
    except (OSError, AttributeError, StopIteration):
        log.warning("this PyTorch has no OpenMP runtime that kernels can share, so they run on one thread")
        return None


_loaded: dict[str, ctypes.CDLL] = {}


def _open(key: str, path: Path) -> None:
    library = _loaded[key] = ctypes.CDLL(str(path))
    if entry_points := _openmp():
        (ctypes.c_void_p * 3).in_dll(library, "refcompiler_openmp")[:] = [*entry_points]


def load(sources: Sequence[KernelSource], toolchain: Toolchain, cache: Path | None) -> list[Launcher]:
    units = {}
    key_of: dict[str, str] = {}
    for shard in _shards(sources):
        text = translation_unit(shard)
        key = hashlib.sha256((toolchain.fingerprint + text).encode()).hexdigest()[:32]
        units[key] = text
        key_of.update((source.name, key) for source in shard)
    for key in units.keys() - _loaded.keys():
        if path := store.find(cache, f"{key}.so"):
            _open(key, path)
    if missing := [key for key in units if key not in _loaded]:
        with tempfile.TemporaryDirectory(prefix="refcompiler-") as directory:
            jobs = [(Path(directory, f"{key}.c"), Path(directory, f"{key}.so")) for key in missing]
            for key, (source_file, _) in zip(missing, jobs, strict=True):
                source_file.write_text(units[key])
            cores = os.cpu_count() or 1
            for start in range(0, len(jobs), 2 * cores):
                toolchain.build(jobs[start : start + 2 * cores])
            for key, (_, library) in zip(missing, jobs, strict=True):
                _open(key, store.add(cache, library.name, library.read_bytes()) or library)
    return [
        launch.single(_loaded[key_of[s.name]], s.name, s.settings["tensors"], s.settings["scalars"]) for s in sources
    ]
