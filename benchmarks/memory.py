"""Counts live tensor bytes at PyTorch's allocator, which serves eager and every compiler alike."""

import contextlib
import gc

import torch

from benchmarks.timing import measure

peak_bytes = measure.peak_bytes


def _owns_memory(tensor: torch.Tensor) -> bool:
    """Tracing leaves wrappers behind, of functionalization and of `vmap`."""
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def held_bytes() -> int:
    """The size of every storage that a Python object holds, with a tensor or, as our workspace is, without one."""
    gc.collect()
    objects = gc.get_objects()
    tensors = [each for each in objects if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [each for each in objects if type(each) is torch.UntypedStorage and each.device.type != "meta"]
    for tensor in tensors:
        if tensor.layout == torch.strided and not tensor.is_meta and _owns_memory(tensor):
            storages.append(tensor.untyped_storage())
    sizes = {}
    for storage in storages:
        with contextlib.suppress(RuntimeError):  # the storage of a wrapper subclass has no memory, and no address
            sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())
