"""Counts live tensor bytes at PyTorch's allocator, which serves eager and every compiler alike."""

import gc
import itertools

import torch

from benchmarks.workload import Step


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that a step has allocated and not yet freed. That has its gradients, and not its weights or inputs."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        before = module.memory_allocated(device)
        step()
        return module.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def held_bytes() -> int:
    """The size of every storage that a Python object holds."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    sizes = {}
    for tensor in tensors:
        if tensor.layout == torch.strided and not tensor.is_meta and not torch._is_functional_tensor(tensor):
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())
