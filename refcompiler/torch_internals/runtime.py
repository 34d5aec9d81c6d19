"""What compiled code needs at run time. These sit on the path of every call, so they are PyTorch's fastest forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

Boxed = Callable[[list[Any]], Sequence[Any]]  # takes a list, and empties it so that inputs can be freed early

any_autocast_enabled = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast
dispatch_keys_kept = torch._C._PreserveDispatchKeyGuard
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


def release_workspaces(device_type: str) -> None:
    """Frees the scratch memory that PyTorch keeps for cuBLAS on each stream. The next matrix product allocates anew."""
    if release := getattr(torch._C, f"_{device_type}_clearCublasWorkspaces", None):
        release()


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


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [x._version for x in tensors]
    except RuntimeError:
        return list(map(version_of, tensors))


# Tensors that are more than an address and strides

is_zero_tensor = torch.Tensor._is_zerotensor
_has_storage, _functorch_active = torch._C._has_storage, torch._C._are_functorch_transforms_active


def transforms_active() -> bool:
    return forward_ad._current_level >= 0 or _functorch_active()


def are_ordinary(tensors: Sequence[Any]) -> bool:
    """A quick test, for when no transform is active. It passes over what `resolved` puts right for certain."""
    for x in tensors:  # noqa: SIM110
        if type(x) is not torch.Tensor or not _has_storage(x):
            return False
    return True


def resolved(x: Any) -> Any:
    """The same values in a dense tensor of their own, if `x` only describes them, or a collective will bring them."""
    if type(x).__name__ == "AsyncCollectiveTensor":
        return x.trigger_wait()
    if type(x) is not torch.Tensor:
        return x
    if x._is_zerotensor():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)  # keeps its gradient
    return (x if x.layout == torch.strided else x.to_dense()).resolve_conj().resolve_neg()


def is_transformed(x: Any) -> bool:
    """Whether ops on a tensor do more than compute on its memory. Only PyTorch's dispatcher can run those."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or fake_mode_active():
        return False
    is_wrapper = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_wrapper or not _has_storage(x) or forward_ad.unpack_dual(x).tangent is not None


# Watching a weight

storage_address = torch._C._data_address  # type: ignore[attr-defined]  # unlike `data_ptr`, it counts as no write


def double_of(x: torch.Tensor) -> torch.Tensor:
    """A tensor in the same memory, which has a storage of its own, and so does not keep that memory alive."""
    storage = torch._C._construct_storage_from_data_pointer(storage_address(x), x.device, x.untyped_storage().nbytes())
    with torch.inference_mode(False):
        double = torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, x.storage_offset(), x.shape, x.stride())
    double._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]
    return double
