"""Checks that memory stays flat in a long job: `python -m tools.soak`.

It trains one compiled model for many steps, and then compiles and discards many different models, beside PyTorch's
`aot_eager` back end, which runs the same tracing and builds nothing. Each part has a process and a cache of its own.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import refcompiler

NOISE = 1 << 20  # bytes; the resident size of a process that leaks nothing moves by less than this


class Usage(NamedTuple):
    resident: int
    objects: int
    mappings: int
    files: int

    def __str__(self) -> str:
        counts = f"{self.objects:+8} objects {self.mappings:+5} mappings {self.files:+3} open files"
        return f"{self.resident / 2**20:+7.2f} MiB {counts}"


def usage() -> Usage:
    while gc.collect():
        pass
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    mappings = Path("/proc/self/maps").read_text().count("\n")
    return Usage(resident, len(gc.get_objects()), mappings, len(os.listdir("/proc/self/fd")))


def growth(work: Callable[[int], None], warm_up: int, count: int) -> Usage:
    for number in range(warm_up):
        work(number)
    before = usage()
    for number in range(warm_up, warm_up + count):
        work(number)
    return Usage(*(late - early for late, early in zip(usage(), before, strict=True)))


def training(steps: int) -> Usage:
    layers = [nn.Embedding(50, 32), nn.Linear(32, 64), nn.GELU(), nn.Dropout(), nn.LayerNorm(64), nn.Linear(64, 50)]
    model = refcompiler.compile(nn.Sequential(*layers), fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(_: int) -> None:
        tokens = torch.randint(50, (64,))
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return growth(step, 50, steps)


class Gate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x * self.gain).relu().sum(1)


def cycles(count: int, backend: str, warm_up: int = 10) -> Usage:
    """Each model has its own sizes, so no kernel or index serves twice."""

    def cycle(number: int) -> None:
        model: Any = Gate(8 + number)
        ours = backend == "refcompiler"
        compiled = refcompiler.compile(model) if ours else torch.compile(model, backend=backend)
        compiled(torch.randn(4, 8 + number)).sum().backward()
        torch.compiler.reset()

    return growth(cycle, warm_up, count)


def in_new_process(part: Callable[..., Usage], *args: Any) -> Usage:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn, _use_cache, (cache,)) as pool:
        return pool.submit(part, *args).result()


def _use_cache(folder: str) -> None:
    os.environ["REFCOMPILER_CACHE_DIR"] = folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=200)
    arguments = parser.parse_args()
    trained = in_new_process(training, arguments.steps)
    print(f"{arguments.steps:6} training steps      {trained}", flush=True)
    grown = {}
    for backend in ("aot_eager", "refcompiler"):
        grown[backend] = in_new_process(cycles, arguments.cycles, backend)
        print(f"{arguments.cycles:6} cycles, {backend:11} {grown[backend]}", flush=True)
    return int(trained.resident > NOISE or grown["refcompiler"].resident > grown["aot_eager"].resident)


if __name__ == "__main__":
    sys.exit(main())
