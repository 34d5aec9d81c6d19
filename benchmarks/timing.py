"""Times steps with the code behind `refcompiler.compare`, and by the accelerator's own clock."""

import importlib.util
from collections import Counter
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.workload import Step

PROFILED_STEPS = 5


def load_alone(name: str) -> ModuleType:
    """A module of the workbench. An import would bring the compiler, which must count towards a first result."""
    package = Path(importlib.util.find_spec("refcompiler").origin).parent
    spec = importlib.util.spec_from_file_location(name, package / "workbench" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


measure = load_alone("measure")
interleave, orders, seconds_per_call = measure.interleave, measure.orders, measure.seconds_per_call


def kernel_seconds(step: Step, device: torch.device) -> dict[str, float]:
    """The time that an accelerator spends in each of a step's kernels and copies, by name, the longest first."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.type.upper())]) as profile:
        seconds_per_call(step, device, PROFILED_STEPS)
    events = profile.profiler.kineto_results.events()
    on_device = [each for each in events if each.device_type().name != "CPU" and not each.is_user_annotation()]
    nanoseconds = Counter[str]()
    for each in on_device:
        nanoseconds[each.name()] += each.duration_ns()
    return {name: total / 1e9 / PROFILED_STEPS for name, total in nanoseconds.most_common()}
