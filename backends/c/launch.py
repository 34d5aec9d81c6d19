"""Calls built kernels from Python, one at a time or in batches. ctypes pays for each argument, so all travel in one."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from refcompiler.backends.device import BatchEntry, Launcher, Offset, Repeat
from refcompiler.ir.index import Symbol


def scalar_codes(symbols: Sequence[Symbol]) -> str:
    return "".join("q" if symbol.is_integer else "d" for symbol in symbols)


@functools.cache
def _maker(tensors: int, scalars: str, is_batch: bool = False) -> Callable[..., Any]:
    """Launchers are written out for their number of arguments, so that they need no loop."""
    parameters = [f"a{k}" for k in range(tensors + len(scalars))]
    packed = [f"{name}.data_ptr()" for name in parameters[:tensors]] + parameters[tensors:] + ["threads()"]
    layout = f"={'Q' * tensors}{scalars}q"
    scope: dict[str, Any] = {"threads": torch.get_num_threads}
    if not is_batch:
        scope["pack"] = struct.Struct(layout).pack
        return eval(f"lambda entry: lambda {', '.join(parameters)}: entry(pack({', '.join(packed)}))", scope)
    scope |= {"pack": struct.Struct(layout + "Qq").pack, "this_thread": _this_thread, "new_workspace": _new_workspace}
    exec(_BATCH.format(parameters=", ".join(parameters), packed=", ".join(packed)), scope)
    return scope["make"]


# A signal handler may run in a pause, and call another batch. So the workspace is taken away for as long as it is used.
_BATCH = """
def make(entry, table, size, fail):
    def launch({parameters}):
        workspace, this_thread.workspace = this_thread.workspace, None
        if workspace is None or workspace.size < size:
            workspace = new_workspace(size)
        status = entry(table, pack({packed}, workspace.address, 0))
        while status and not status & 255:
            status = entry(table, pack({packed}, workspace.address, status >> 8))
        this_thread.workspace = workspace
        return status and fail(status >> 8, status & 255)

    return launch
"""


def single(library: ctypes.CDLL, name: str, tensors: int, scalars: str) -> Launcher:
    entry = getattr(library, name)
    launcher = _maker(tensors, scalars)(entry)
    launcher.address, launcher.library = ctypes.cast(entry, ctypes.c_void_p).value, library
    return launcher


class _Workspace(NamedTuple):
    memory: torch.UntypedStorage
    size: int
    address: int


def _new_workspace(size: int) -> _Workspace:
    memory = torch.UntypedStorage(size, device="cpu")
    return _Workspace(memory, size, memory.data_ptr())


class _ThisThread(threading.local):
    workspace: _Workspace | None = None  # shared by all its batches


_this_thread = _ThisThread()


def batch(
    entries: Sequence[BatchEntry],
    tensors: int,
    scalars: str,
    workspace: int,
    fail: Callable[[int, int], None],
    repeat: Repeat | None = None,
) -> Launcher:
    """Writes the table that `run_batch` in threads.h reads."""
    threads = tensors + len(scalars)
    table = [threads + 1]
    for launcher, arguments in entries:
        table += [launcher.address, len(arguments) + 1]  # type: ignore[attr-defined]
        table += [*(~x.bytes if isinstance(x, Offset) else x for x in arguments), threads]
    library = entries[0].launcher.library.threads  # type: ignore[attr-defined]
    entry = library.refcompiler_loop if repeat else library.refcompiler_batch
    if repeat:
        entry.restype, condition = ctypes.c_int64, -1 if repeat.condition is None else repeat.condition
        table[:0] = [repeat.steps, condition, len(repeat.moves), *itertools.chain(*repeat.moves)]
    packed = struct.pack(f"={len(table) + 1}q", *table, 0)
    batched = _maker(tensors, scalars, True)(entry, packed, workspace, fail)
    batched.members = [launcher for launcher, _ in entries]  # the table's addresses keep no library loaded
    return batched
