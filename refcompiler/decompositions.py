"""The decomposition table: ops that are traced as other ops, because that is simpler than a lowering.

Every entry is chosen. A decomposition that does not end in fusable ops is slower than the library, and one that
covers an op but not its backward can give wrong gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from refcompiler import torch_internals as internals

aten = torch.ops.aten

# PyTorch's own definitions serve for these.
_STOCK = """
    addr channel_shuffle glu_backward logit_backward native_channel_shuffle pixel_shuffle pixel_unshuffle rot90
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""

# An op over lists is its op on each element.
_FOREACH = """
    abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow reciprocal rsqrt sigmoid
    sign sqrt sub tanh
"""


def _each(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * count for arg in args), strict=True)
    return [op(*row, **kwargs) for row in rows]


def _scaled(op: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, y, z, value=1: op(x, y, z, value=value)


def _foreach_entries() -> dict[Any, Callable[..., Any]]:
    special = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}
    special |= {"addcmul": _scaled(torch.addcmul), "addcdiv": _scaled(torch.addcdiv)}
    table: dict[Any, Callable[..., Any]] = {}
    for name in _FOREACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            takes_packed_scalars = name.startswith("addc") and overload == "Tensor"
            if "out" not in overload and not takes_packed_scalars:
                table[getattr(packet, overload)] = functools.partial(_each, special.get(name) or getattr(torch, name))
    table[aten._foreach_copy.default] = functools.partial(_each, aten.copy.default)
    table[aten._foreach_norm.Scalar] = lambda xs, order=2, dtype=None: _each(
        torch.linalg.vector_norm, xs, order, dtype=dtype
    )
    return table


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    stock = internals.stock_decompositions([getattr(aten, name) for name in _STOCK.split()])
    return {**stock, **_foreach_entries()}
