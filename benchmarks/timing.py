"""Times several steps side by side, so that drift and noise in the machine fall on all of them alike."""

import gc
import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from benchmarks.workload import Step

# Short steps are timed in batches of about this long, which dwarfs the cost of the clock and of synchronizing.
SAMPLE_SECONDS = 0.01
MIN_ROUNDS = 6
PROFILED_STEPS = 5


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def seconds_per_call(step: Step, device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def device_seconds(step: Step, device: torch.device) -> float:
    """The time that an accelerator spends in a step's kernels and copies, by the profiler. The rest is the host's."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.type.upper())]) as profile:
        seconds_per_call(step, device, PROFILED_STEPS)
    events = profile.profiler.kineto_results.events()
    on_device = [each for each in events if each.device_type().name != "CPU" and not each.is_user_annotation()]
    return sum(each.duration_ns() for each in on_device) / 1e9 / PROFILED_STEPS


def orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Every rotation, then every rotation backwards, for ever.

    A step inherits the caches and the heap of the one before it, and rotation alone would never change which that is.
    """
    for order in itertools.cycle((list(names), list(reversed(names)))):
        for shift in range(len(order)):
            yield order[shift:] + order[:shift]


def interleave(
    steps: Mapping[str, Step], device: torch.device, budget: float
) -> tuple[dict[str, list[float]], dict[str, Exception]]:
    """Sample each step once a round for about `budget` seconds in all.

    Returns the seconds per call of each sample, and the exceptions of the steps that dropped out.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    errors: dict[str, Exception] = {}
    calls = dict.fromkeys(steps, 1)

    def run_round(order: Sequence[str]) -> None:
        for name in order:
            if name in errors:
                continue
            try:
                samples[name].append(seconds_per_call(steps[name], device, calls[name]))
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
                calls[name] = math.ceil(SAMPLE_SECONDS / max(taken.pop(), 1e-7))
        deadline = time.perf_counter() + budget
        for done, order in enumerate(orders(list(samples)) if samples else (), start=1):
            run_round(order)
            whole_rotation = done % len(order) == 0
            if whole_rotation and done >= MIN_ROUNDS and time.perf_counter() >= deadline:
                break
    finally:
        gc.unfreeze()
    return samples, errors
