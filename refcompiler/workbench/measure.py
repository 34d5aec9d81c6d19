"""Measures the time and memory of steps, side by side, so that drift and noise in the machine fall on all alike.

It imports nothing of ours, because the benchmark loads it alone: there, importing us counts as compile time.
"""

import contextlib
import functools
import gc
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

Step = Callable[[], Any]

# Short steps are timed in batches of about this long, which dwarfs the cost of the clock and of synchronizing.
SAMPLE_SECONDS = 0.01
PROBE_SECONDS = 0.05
MIN_ROUNDS = 6
MOST_RESETS = 10  # in one batch: a reset may take far longer than its step


def _is_host(device: torch.device) -> bool:
    return torch.get_device_module(device) is torch.cpu


def has_other_ranks() -> bool:
    """A step may then hold collectives, so how often it runs must not follow from this rank's clock."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def seconds_per_call(step: Step, device: torch.device, calls: int = 1, reset: Step | None = None) -> float:
    """`reset` runs before each call, off the clock."""
    if reset is not None:
        total = 0.0
        for _ in range(calls):
            reset()
            total += seconds_per_call(step, device)
        return total / calls
    # A device whose module cannot wait has no queue.
    synchronize = getattr(torch.get_device_module(device), "synchronize", lambda device: None)
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def _best_seconds(step: Step, device: torch.device) -> float:
    deadline = time.perf_counter() + PROBE_SECONDS
    samples: list[float] = []
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(seconds_per_call(step, device))
    return min(samples)


def gemm_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """The most FLOPs a second that PyTorch's libraries reach in a matrix product."""
    rates, on_host = [], _is_host(device)
    for size in (768, 1536) if on_host else (4096, 8192):
        a, b, out = torch.rand(3, size, size, generator=torch.Generator(), device="cpu").to(device, dtype)
        steps: list[Step] = [functools.partial(torch.mm, a, b, out=out)]
        if on_host and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            steps.append(functools.partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()))
        rates += [2 * size**3 / _best_seconds(step, device) for step in steps]
        if 2 * size**3 / max(rates) > PROBE_SECONDS:  # a dtype that the hardware lacks
            break
    return max(rates)


def bandwidth(size: int, device: torch.device) -> float:
    """The most bytes a second of a copy, a sum or an update in place that moves `size`, and so fits the same caches."""
    both = torch.ones(2, max(size // 8, 1), dtype=torch.float32, device=device)
    source, target = both
    steps = lambda: target.copy_(source), both.sum, source.neg_
    return both.nbytes / min(_best_seconds(step, device) for step in steps)


def orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Every rotation, then every rotation backwards, for ever.

    A step inherits the caches and the heap of the one before it, and rotation alone would never change which that is.
    """
    for order in itertools.cycle((list(names), list(reversed(names)))):
        for shift in range(len(order)):
            yield order[shift:] + order[:shift]


def interleave(
    steps: Mapping[str, Step], device: torch.device, budget: float, reset: Step | None = None
) -> tuple[dict[str, list[float]], dict[str, Exception]]:
    """Sample each step once a round for about `budget` seconds in all.

    Returns the seconds per call of each sample, and the exceptions of the steps that dropped out.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    errors: dict[str, Exception] = {}
    calls, in_lockstep = dict.fromkeys(steps, 1), has_other_ranks()

    def run_round(order: Sequence[str]) -> None:
        for name in order:
            if name in errors:
                continue
            try:
                samples[name].append(seconds_per_call(steps[name], device, calls[name], reset))
            except Exception as error:
                errors[name] = error
                del samples[name]

    # Compiling leaves millions of objects, and a collection that walked them would be charged to whoever was running.
    gc.collect()
    gc.freeze()
    try:
        # These rounds size the batches, and let the graph modes record before they are timed.
        for _ in range(2):
            run_round(list(steps))
            for name, taken in samples.items():
                seconds = taken.pop()
                fitting = 1 if in_lockstep else math.ceil(SAMPLE_SECONDS / max(seconds, 1e-7))
                calls[name] = fitting if reset is None else min(fitting, MOST_RESETS)
        deadline = time.perf_counter() + budget
        for done, order in enumerate(orders(list(samples)) if samples else (), start=1):
            run_round(order)
            whole_rotation = done % len(order) == 0
            if whole_rotation and done >= MIN_ROUNDS and (in_lockstep or time.perf_counter() >= deadline):
                break
    finally:
        gc.unfreeze()
    return samples, errors


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    usual, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(usual, 2)
        os.close(usual)
        os.close(nowhere)


def profiled(step: Step, memory: bool = False, accelerator: str | None = None) -> Any:
    """The profile of a step. The profiler's C++ announces each start and stop, which is kept from the user."""
    profile = torch.autograd.profiler.profile(
        profile_memory=memory, use_device=accelerator, use_kineto=bool(accelerator)
    )
    with _no_stderr():
        profile.__enter__()
    try:
        step()
    finally:
        with _no_stderr():
            profile.__exit__(None, None, None)
    return profile


def knows_memory(device: torch.device) -> bool:
    return _is_host(device) or hasattr(torch.get_device_module(device), "max_memory_allocated")


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that a step has allocated and not yet freed. That has its gradients, and not its weights or inputs."""
    if not _is_host(device):
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        step()
        return module.max_memory_allocated(device) - before
    events = [event for event in profiled(step, memory=True).kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
