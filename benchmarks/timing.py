"""Times steps with the code behind `refcompiler.compare`, and by the accelerator's own clock."""

import importlib.util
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


def device_seconds(step: Step, device: torch.device) -> float:
    """The time that an accelerator spends in a step's kernels and copies, by the profiler. The rest is the host's."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.type.upper())]) as profile:
        seconds_per_call(step, device, PROFILED_STEPS)
    events = profile.profiler.kineto_results.events()
    on_device = [each for each in events if each.device_type().name != "CPU" and not each.is_user_annotation()]
    return sum(each.duration_ns() for each in on_device) / 1e9 / PROFILED_STEPS
