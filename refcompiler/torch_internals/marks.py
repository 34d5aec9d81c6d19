"""A mark on a storage, which PyTorch clears whenever it hands out a pointer to write through.

Up to PyTorch 2.11, the mark is that the storage is copy-on-write. Nothing shares it, so nothing is ever copied.

Later releases make that copy in a hook, which a storage calls once before a write and then clears. But they leave the
hook behind when they resize a copy-on-write storage, and from then on every write to it fails an assertion. So there
the mark is a hook of our own, which does nothing. Python has no function to set one, so we write the field ourselves.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch

from refcompiler.torch_internals.runtime import storage_id

__all__ = ["can_be_marked", "is_unwritten", "mark_unwritten"]

_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS_SEARCHED = 10  # every release's StorageImpl is longer
_DOES_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value  # it needs no lock either


class _Fields(NamedTuple):
    """Offsets into a StorageImpl."""

    hook: int
    has_checks: int  # a bool, without which the hook is not looked at


def _find_fields() -> _Fields | None:
    """They are what is set while a storage is copy-on-write, and zero before and after. None if there is no hook."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        probe = torch.empty(1, device="cpu")
        memory = (ctypes.c_ubyte * (_WORDS_SEARCHED * _WORD)).from_address(storage_id(probe))
        before = bytes(memory)
        torch._lazy_clone(probe)
        during = bytes(memory)
        probe.zero_()
        after = bytes(memory)

    def is_set_only_during(start: int, length: int) -> bool:
        field = slice(start, start + length)
        return any(during[field]) and not any(before[field] + after[field])

    hooks = [start for start in range(0, len(before), _WORD) if is_set_only_during(start, _WORD)]
    if len(hooks) != 1:
        return None
    flags = [start for start in range(hooks[0] - _WORD, hooks[0]) if is_set_only_during(start, 1)]
    return _Fields(hooks[0], flags[0]) if len(flags) == 1 else None


_FIELDS = _find_fields()


def can_be_marked(x: torch.Tensor) -> bool:
    """Whether every write goes through this storage. NumPy, a mapped file or another process would not tell it."""
    if hasattr(x, "__tensor_flatten__"):
        parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
        return all(can_be_marked(part) for part in parts if isinstance(part, torch.Tensor))
    if not torch._C._has_storage(x):
        return False
    storage = x.untyped_storage()
    return storage.resizable() and not (x.is_cpu and storage.is_shared())


def mark_unwritten(x: torch.Tensor) -> None:
    if _FIELDS is None:
        torch._lazy_clone(x)
        return
    x.data_ptr()  # runs the hook that it has, if it is someone's lazy clone
    ctypes.c_void_p.from_address(storage_id(x) + _FIELDS.hook).value = _DOES_NOTHING
    ctypes.c_bool.from_address(storage_id(x) + _FIELDS.has_checks).value = True


def is_unwritten(x: torch.Tensor) -> bool:
    if _FIELDS is None:
        return torch._C._is_cow_tensor(x)  # type: ignore[attr-defined]
    return ctypes.c_void_p.from_address(storage_id(x) + _FIELDS.hook).value == _DOES_NOTHING
