"""The least time that a step could take on this machine, from its arithmetic or from its memory traffic."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.generation import NEW_TOKENS, Generation
from benchmarks.timing import seconds_per_call
from benchmarks.workload import Step, Workload

PROBE_SECONDS = 0.15
GEMM_SIZES = {"cpu": (768, 1536), "cuda": (4096, 8192), "xpu": (4096, 8192)}


@dataclass(frozen=True)
class Floor:
    """`work` is in `unit`, "FLOP" or "B", and `rate` is how many of them the machine was seen to do in a second."""

    work: int
    unit: str
    rate: float


def floor_of(
    workload: Workload, alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
) -> Floor:
    # One token at a time, a model waits for its weights and not for arithmetic.
    generates = isinstance(workload, Generation)
    if isinstance(workload.function, nn.Module) and not generates:
        flops = count_flops(workload)
        with alone():
            return Floor(flops, "FLOP", gemm_rate(workload.device))
    size = workload.least_bytes()
    with alone():
        return Floor(size * (NEW_TOKENS if generates else 1), "B", copy_bandwidth(size, workload.device))


def count_flops(workload: Workload) -> int:
    """Those of matrix products, convolutions and attention."""
    from torch.utils.flop_counter import FlopCounterMode

    # The counter has no formula for the CPU's fused attention.
    with workload.grad_mode(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        workload.step(workload.function)()
    return counter.get_total_flops()


def gemm_rate(device: torch.device) -> float:
    """The best float32 rate of the libraries that PyTorch has."""
    rates = []
    for size in GEMM_SIZES[device.type]:
        a, b, out = torch.rand(3, size, size, device=device)
        steps = [lambda a=a, b=b, out=out: torch.mm(a, b, out=out)]
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            x, weight = a.to_mkldnn(), b.to_mkldnn()
            steps.append(lambda x=x, weight=weight: nn.functional.linear(x, weight))
        rates += [2 * size**3 / _best_seconds(step, device) for step in steps]
    return max(rates)


def copy_bandwidth(size: int, device: torch.device) -> float:
    """Bytes read and written a second by a copy that moves `size` in all, and so fits the caches as the step does."""
    source, target = torch.ones(2, max(size // 8, 1), device=device)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)


def _best_seconds(step: Step, device: torch.device) -> float:
    deadline = time.perf_counter() + PROBE_SECONDS
    samples: list[float] = []
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(seconds_per_call(step, device))
    return min(samples)
