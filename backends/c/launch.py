"""Calls built kernels from Python, one at a time or in batches. ctypes pays for each argument, so all travel in one."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler.backends.device import BatchEntry, Launcher, Offset
from refcompiler.ir.index import Symbol


def scalar_codes(symbols: Sequence[Symbol]) -> str:
    return "".join("q" if symbol.is_integer else "d" for symbol in symbols)


@functools.cache
def _maker(tensors: int, scalars: str, is_batch: bool = False) -> Callable[..., Any]:
    """Launchers are written out for their number of arguments, so that they need no loop."""
    parameters = [f"a{k}" for k in range(tensors + len(scalars))]
    packed = [f"{name}.data_ptr()" for name in parameters[:tensors]] + parameters[tensors:] + ["threads()"]
    layout = f"={'Q' * tensors}{scalars}q"
    scope = {"threads": torch.get_num_threads, "pack": struct.Struct(layout + "Q" * is_batch).pack}
    if not is_batch:
        return eval(f"lambda entry: lambda {', '.join(parameters)}: entry(pack({', '.join(packed)}))", scope)
    call = f"(status := entry(table, pack({', '.join(packed)}, workspace(size)))) and fail(status >> 8, status & 255)"
    return eval(f"lambda entry, table, workspace, size, fail: lambda {', '.join(parameters)}: {call}", scope)


def single(library: ctypes.CDLL, name: str, tensors: int, scalars: str) -> Launcher:
    entry = getattr(library, name)
    launcher = _maker(tensors, scalars)(entry)
    launcher.address, launcher.library = ctypes.cast(entry, ctypes.c_void_p).value, library
    return launcher


class _Workspace(threading.local):
    """One for each thread, shared by all its batches. None of them can call another."""

    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self.memory = torch.UntypedStorage(size, device="cpu")
            self.size, self.address = size, self.memory.data_ptr()
        return self.address


_workspace = _Workspace()


def batch(
    entries: Sequence[BatchEntry], tensors: int, scalars: str, workspace: int, fail: Callable[[int, int], None]
) -> Launcher:
    """Writes the table that `refcompiler_batch` in threads.h reads."""
    threads = tensors + len(scalars)
    table = [threads + 1]
    for launcher, arguments in entries:
        table += [launcher.address, len(arguments) + 1]  # type: ignore[attr-defined]
        table += [*(~x.bytes if isinstance(x, Offset) else x for x in arguments), threads]
    entry = entries[0].launcher.library.threads.refcompiler_batch  # type: ignore[attr-defined]
    packed = struct.pack(f"={len(table) + 1}q", *table, 0)
    batched = _maker(tensors, scalars, True)(entry, packed, _workspace.reserve, workspace, fail)
    batched.members = [launcher for launcher, _ in entries]  # the table's addresses keep no library loaded
    return batched
