"""The least time that a step could take on this machine, from its arithmetic or from its memory traffic."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.generation import NEW_TOKENS, Generation
from benchmarks.timing import measure
from benchmarks.workload import Workload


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
            return Floor(flops, "FLOP", measure.gemm_rate(workload.device))
    size = workload.least_bytes()
    with alone():
        return Floor(size * (NEW_TOKENS if generates else 1), "B", measure.bandwidth(size, workload.device))


def count_flops(workload: Workload) -> int:
    """Those of matrix products, convolutions and attention."""
    from torch.utils.flop_counter import FlopCounterMode

    # The counter has no formula for the CPU's fused attention.
    with workload.grad_mode(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        workload.step(workload.function)()
    return counter.get_total_flops()
