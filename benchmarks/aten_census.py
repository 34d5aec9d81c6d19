"""Counts the ATen ops that a step runs, to show what a compiler left to PyTorch."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch.autograd.profiler_util import FunctionEvent

from benchmarks.workload import Step

MATMULS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "matmul", "linear"}
RANDOM_DRAWS = {"bernoulli", "uniform", "normal", "random", "rand", "randn", "randint", "rand_like", "randn_like"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize"}
# Views whose schema does not say so.
VIEWS = {"_unsafe_view", "set", "detach"}

COMPUTE = "other compute"


def census(step: Step) -> Counter[tuple[str, str]]:
    """How often the profiler sees each (kind, op) outside any other ATen op. The kind of a forbidden op is COMPUTE."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    roots = [event for event in profile.events() if event.cpu_parent is None]
    return Counter((_kind(event), event.name) for event in _outermost(roots))


def _outermost(events: list[FunctionEvent]) -> Iterator[FunctionEvent]:
    for event in events:
        if event.name.startswith("aten::"):
            yield event
        else:
            yield from _outermost(event.cpu_children)


def _kind(event: FunctionEvent) -> str:
    name = event.name.removeprefix("aten::")
    functional = name.removesuffix("_")
    if functional in MATMULS:
        return "matmul"
    if "convolution" in name or name in ("conv1d", "conv2d", "conv3d"):
        return "convolution"
    if "attention" in name:
        return "attention"
    if functional in RANDOM_DRAWS:
        return "random draw"
    # reshape, contiguous and to are views by their schema, and copy when they have to.
    if any(_kind(child) == COMPUTE for child in _outermost(event.cpu_children)):
        return COMPUTE
    if functional in ALLOCATIONS:
        return "allocation"
    return "view" if functional in VIEWS or _is_view(functional) else COMPUTE


def _is_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())
