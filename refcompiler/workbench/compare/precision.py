"""Running code in double precision."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from refcompiler.torch_internals import widened

_NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)


class _NoNarrowing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(x: Any) -> Any:
            return widened(x) if isinstance(x, torch.dtype) else x

        if function in _NARROWING:
            function = Tensor.double
        elif function is not Tensor.view:  # which takes a dtype to read the same bits as
            args, kwargs = map(wide, args), {key: wide(x) for key, x in (kwargs or {}).items()}
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def in_double_precision() -> Iterator[None]:
    """New tensors are float64, and casts to narrower floats stay so. Autocast leaves float64 alone."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _NoNarrowing():
            yield
    finally:
        torch.set_default_dtype(default)
