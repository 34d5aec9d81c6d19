"""Copies of tensors that keep their strides and offsets, and share memory as their originals do."""

from __future__ import annotations

import torch

from refcompiler.torch_internals.values import is_plain


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def memory_of(x: torch.Tensor, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """All of a tensor's storage, as one row."""
    storage = x.untyped_storage()
    return x.new_empty(0, dtype=dtype).set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


class Copier:
    """With `wide`, the copies are in double precision."""

    def __init__(self, wide: bool = False) -> None:
        self._wide = wide
        # The original is kept, so that no other takes its address.
        self._storages: dict[tuple[object, ...], tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __call__(self, x: torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
        x, dtype, device = x.detach(), widened(x.dtype) if self._wide else x.dtype, device or x.device
        if not is_plain(x):
            return x.to(device, dtype, copy=True)
        storage, unit = x.untyped_storage(), (torch.uint8 if dtype == x.dtype else x.dtype)
        key = x.device, storage.data_ptr() or id(storage), storage.nbytes(), unit, device
        if key not in self._storages:
            memory = memory_of(x, unit).to(device, unit if dtype == x.dtype else dtype, copy=True)
            self._storages[key] = storage, memory.untyped_storage()
        blank = torch.empty(0, dtype=dtype, device=device)
        return blank.set_(self._storages[key][1], x.storage_offset(), x.shape, x.stride())

    def leaf(self, x: torch.Tensor, device: torch.device | str | None = None) -> torch.Tensor:
        """It is a parameter, and requires grad, if the original is and does."""
        if isinstance(x, torch.nn.Parameter):
            return torch.nn.Parameter(self(x, device), x.requires_grad)
        return self(x, device).requires_grad_(x.requires_grad)
