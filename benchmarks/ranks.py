"""Runs a function on several ranks of this machine, over gloo on loopback, and can slow their collectives down."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=120)  # for one collective, during which another rank may be compiling

# Every rank is forked from one process that has imported these, which is most of what it costs to start one.
_PRELOADED = ["refcompiler.api", "torch.distributed.tensor.parallel", "torch.distributed.fsdp"]
_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast")


def loopback() -> dict[str, str]:
    """The environment that keeps gloo on this machine."""
    return {"GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo"))}


def _run_rank(function: Callable[[], Any], rank: int, count: int, folder: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=TIMEOUT)
    try:
        result = function()
        dist.barrier()  # or one rank may close its connections under another
    except Exception:
        result = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
    (folder / str(rank)).write_bytes(pickle.dumps(result))


def run_on_ranks(function: Callable[[], Any], count: int) -> list[Any]:
    """What each rank returned. For one that raised or died, that is a RuntimeError which says so."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as name:
        folder, environment = Path(name), {**os.environ, **loopback()}
        arguments = ((function, rank, count, folder, environment) for rank in range(count))
        ranks = [context.Process(target=_run_rank, args=each) for each in arguments]
        try:
            for rank in ranks:
                rank.start()
            multiprocessing.connection.wait([rank.sentinel for rank in ranks])
            for rank in ranks:  # once one has ended, another that goes on for long is stuck
                rank.join(TIMEOUT.total_seconds())
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join()
        files = [folder / str(number) for number in range(count)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else RuntimeError(f"a rank died with {rank.exitcode}")
            for file, rank in zip(files, ranks, strict=True)
        ]


def results_of_ranks(function: Callable[[], Any], count: int) -> list[Any]:
    """As `run_on_ranks`, but it raises if any rank did."""
    results = run_on_ranks(function, count)
    if errors := [result for result in results if isinstance(result, RuntimeError)]:
        raise RuntimeError("\n".join(map(str, errors)))
    return results


@contextlib.contextmanager
def fake_group(count: int, rank: int = 0) -> Iterator[None]:
    """This process plays one of many ranks, whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Network:
    """While it is entered, it logs the functional collectives on CPU tensors, and adds a delay to each.

    The delay is that of one link: it begins when a collective starts or when the one before has ended, whichever is
    later. A wait first waits for the real transfer, and then sleeps for the delay that was left when it was called.
    """

    def __init__(self, delay: float = 0.0) -> None:
        self.delay = delay
        self.log: list[tuple[str, int]] = []  # each collective's name, and the elements that this rank gave it
        self.slept = 0.0
        self._free_at = 0.0
        self._ends: dict[int, float] = {}  # by the address of a result's storage

    def __enter__(self) -> "Network":
        self._library = torch.library.Library("_c10d_functional", "IMPL")
        for name in (*_COLLECTIVES, "wait_tensor"):
            # PyTorch has one kernel for all devices, so the key of another device still leads to it. To call it
            # through `get_kernel` would hold Python's lock, which gloo's threads need.
            keys = torch.DispatchKeySet(torch.DispatchKey.PrivateUse3)
            usual = partial(getattr(torch.ops._c10d_functional, name).default.redispatch, keys)
            ours = partial(self._wait, usual) if name == "wait_tensor" else partial(self._start, name, usual)
            self._library.impl(name, ours, "CPU")
        return self

    def __exit__(self, *_: object) -> None:
        self._library._destroy()

    def _start(self, name: str, usual: Callable[..., Any], x: torch.Tensor, *args: Any) -> torch.Tensor:
        result = usual(x, *args)
        self.log.append((name, x.numel()))
        self._free_at = max(self._free_at, time.perf_counter()) + self.delay
        self._ends[result.untyped_storage().data_ptr()] = self._free_at
        return result

    def _wait(self, usual: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
        left = self._ends.pop(x.untyped_storage().data_ptr(), 0.0) - time.perf_counter()
        result = usual(x)
        if left > 0:
            time.sleep(left)
            self.slept += left
        return result
