"""The least time that a step could take on this machine, from its arithmetic or from its memory traffic."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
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


def floor_of_either_kind(workload: Workload) -> Floor:
    """For a module of which we know nothing: that of its arithmetic or of its traffic, whichever takes longer."""
    weights = [parameter.nbytes for parameter in workload.function.parameters()]
    size = workload.least_bytes() + sum(weights)
    floors = Floor(size, "B", measure.bandwidth(size, workload.device)), floor_of(workload)
    return max(floors, key=lambda floor: floor.work / floor.rate)


def count_flops(workload: Workload) -> int:
    """Those of matrix products, convolutions and attention."""
    from torch.utils.flop_counter import FlopCounterMode

    formulas = {
        torch.ops.aten.convolution_backward: _convolution_backward,
        torch.ops.aten._grouped_mm: _grouped_product,
    }
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    # It would follow gradients through modules, to count for each, and cannot follow that of a leaf.
    counter.mod_tracker = mock.MagicMock(parents={"Global"})
    # The counter has no formula for the CPU's fused attention.
    with workload.grad_mode(), sdpa_kernel(SDPBackend.MATH), counter:
        # It refuses `scan`, which then runs uncounted. A floor may be too low, but never too high.
        counter.mode._handle_higher_order_ops = lambda operator, _, args, kwargs: operator(*args, **kwargs)
        workload.step(workload.function)()
    return counter.get_total_flops()


def _grouped_product(left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    """Whichever dimension is cut into groups, each of its positions is in one. Only stacks of matrices make a batch."""
    batch = left[0] if len(left) == len(right) == 3 else 1
    return 2 * batch * math.prod(left[-2:]) * right[-1]


def _convolution_backward(
    gradient: torch.Size, image: torch.Size, filters: torch.Size, *settings: Any, **_: Any
) -> int:
    """Each gradient takes as much as the forward. PyTorch's own formula counts the filter's as if it had no groups."""
    *_, transposed, _, _, wanted = settings
    batch, _, *sides = image if transposed else gradient
    return 2 * batch * math.prod(sides) * math.prod(filters) * sum(wanted[:2])
