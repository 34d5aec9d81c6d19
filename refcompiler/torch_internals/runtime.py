"""What compiled code needs at run time. These sit on the path of every call, so they are PyTorch's fastest forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

Boxed = Callable[[list[Any]], Sequence[Any]]  # takes a list, and empties it so that inputs can be freed early

any_autocast_enabled = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast
dispatch_modes_active = torch._C._len_torch_dispatch_stack
profiler_enabled = torch._C._autograd._profiler_enabled
profiler_range = torch._C._profiler._RecordFunctionFast
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
storage_id = torch._C._storage_id  # type: ignore[attr-defined]


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def tensor_at(address: int, length: int, dtype: torch.dtype, device: torch.device, keeping: object) -> torch.Tensor:
    """A row over memory that it does not own. `keeping` lives for as long as its storage does."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, length * dtype.itemsize)
    vars(storage)["keeping"] = keeping
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (length,), (1,))


def stays_in_place(x: torch.Tensor) -> bool:
    """Whether it is a parameter, a module's buffer, or was given to `mark_static_address`."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


def fake_mode_active() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fast_allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """(shape, strides, dtype) -> an uninitialized tensor. The caller has made `device` current."""
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return direct or functools.partial(allocate, device)


def allocate(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


bump_versions = torch._C._increment_version
is_view = torch.Tensor._is_view


def version_of(x: torch.Tensor) -> int:
    """How often a tensor has been changed in place. Those made in inference mode do not count."""
    return 0 if x.is_inference() else x._version
