"""Running code in double precision, and how far a result is from that."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from refcompiler.workbench.sandbox import widened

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


def relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """|actual - expected| / |expected| in the 2-norm, over all the tensors as one.

    It is infinite if they differ in a shape, a NaN or an infinity.
    """
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    distances, scales = [], []
    for own, other in zip(actual, expected, strict=True):
        own, other = (x.to(torch.complex128 if x.is_complex() else torch.float64) for x in (own, other))
        same = (own == other) | (own.isnan() & other.isnan())
        distances.append((own - other).masked_fill_(same, 0).norm().item())
        scales.append(other[other.isfinite()].norm().item())
    distance, scale = math.hypot(*distances), math.hypot(*scales)
    if distance == 0:
        return 0.0
    return distance / scale if scale > 0 and math.isfinite(distance) else math.inf
