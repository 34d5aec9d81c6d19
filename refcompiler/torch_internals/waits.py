"""Sees when an operator makes the host wait for its device, however deep inside PyTorch that happens.

A dispatch mode would see only the outermost call. So a spare dispatch key is given kernels for the few primitives that
read from a device, and lets every other operator fall through. It is switched on for one thread at a time.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

_KEY = "TESTING_ONLY_GenericMode"
_READS = ("_local_scalar_dense", "nonzero", "equal", "_to_copy")
_watch = threading.local()


def _kernel(name: str, keys: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, torch.Tensor):  # a Python number that PyTorch had wrapped
        x = torch.tensor(x, dtype={float: torch.float64, complex: torch.complex128}.get(type(x)), device="cpu")
    elif name == "_to_copy":
        ends = {x.device.type, (kwargs.get("device") or x.device).type}
        if len(ends) == 2 and _watch.device_type in ends and "meta" not in ends:
            _watch.notify()
    elif x.device.type == _watch.device_type:
        _watch.notify()
    return getattr(torch.ops.aten, name).default.redispatch(keys.remove(_registered()[0]), x, *args, **kwargs)


@functools.cache
def _registered() -> tuple[Any, ...]:
    """The key, and the libraries whose life is that of its kernels."""
    others, reads = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _READS:
        reads.impl(name, functools.partial(_kernel, name), _KEY, with_keyset=True)
    return torch._C._parse_dispatch_key(_KEY), others, reads


@contextlib.contextmanager
def watching_for_waits(device_type: str, notify: Callable[[], None]) -> Iterator[None]:
    """`notify` is called before each wait, and prevents it by raising."""
    _watch.device_type, _watch.notify = device_type, notify
    with torch._C._IncludeDispatchKeyGuard(_registered()[0]):
        yield
