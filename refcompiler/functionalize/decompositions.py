"""The decomposition table: ops that are traced as other ops, because that is simpler than a lowering.

Every entry is chosen. A decomposition that does not end in fusable ops is slower than the library, and one that
covers an op but not its backward can give wrong gradients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends import registry
from refcompiler.functionalize import changing_numbers, repairs
from refcompiler.ir.ops import FLOATS, HALVES, compute_dtype
from refcompiler.options import Extensions

aten = torch.ops.aten

# PyTorch's own definitions serve for these.
_STOCK = """
    _chunk_cat addr block_diag channel_shuffle glu_backward logit_backward native_channel_shuffle
    pixel_shuffle pixel_unshuffle rot90
"""

repairs.COMPILED.update(getattr(aten, name) for name in [*_STOCK.split(), "max_unpool2d", "max_unpool3d"])

# An op over lists is its op on each element.
_FOREACH = """
    abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow reciprocal rsqrt sigmoid
    sign sqrt sub tanh
"""

# In fp16 and bf16, eager's kernels for these round between their own steps, and not alike on every device.
_STEPWISE = """
    _trilinear addbmm addr arange binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    col2im embedding_renorm glu_backward histc huber_loss huber_loss_backward linalg_cross log_sigmoid_backward logit
    logit_backward mvlgamma renorm segment_reduce smooth_l1_loss soft_margin_loss soft_margin_loss_backward
    softshrink special_entr special_xlog1py xlogy
"""


def rounds_between_steps(op: Any, tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.dtype in HALVES and op.__name__.partition(".")[0] in _STEPWISE.split()


def _each(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * count for arg in args), strict=True)
    return [op(*row, **kwargs) for row in rows]


def _scaled(op: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, y, z, value=1: op(x, y, z, value=value)


def _foreach_entries() -> dict[Any, Callable[..., Any]]:
    special: dict[str, Any] = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}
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


def _max_unpool(x: torch.Tensor, indices: torch.Tensor, size: list[int], *_: Any) -> torch.Tensor:
    n = len(size)
    planes = x.new_zeros(*x.shape[:-n], math.prod(size)).scatter(-1, indices.flatten(-n), x.flatten(-n))
    return planes.unflatten(-1, size)


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """In parts, so that a backward can recompute it from two numbers a row, and the forward need not store it."""
    if x.dtype not in FLOATS | HALVES or not x.dim() or not all(map(internals.typical, x.shape)):
        return NotImplemented
    if not x.is_contiguous() or (device := registry.get(x.device.type)) is None:
        return NotImplemented
    wide = x.to(compute_dtype(x.dtype))
    between = x.dtype if device.eager.narrow_intermediates and dim % x.dim() == x.dim() - 1 else wide.dtype
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).to(between).log().to(wide.dtype)
    return result if half_to_float else result.to(x.dtype)


def _euclidean_distance(x: torch.Tensor, y: torch.Tensor) -> Any:
    """|x|^2 + |y|^2 - 2 x.y as one product, which is how eager computes it, and so how it rounds."""
    if x.dtype not in FLOATS or x.dtype != y.dtype or not all(map(internals.typical, (*x.shape, *y.shape))):
        return NotImplemented
    x_squares, y_squares = (each.square().sum(-1, keepdim=True) for each in (x, y))
    left = torch.cat([-2 * x, x_squares, torch.ones_like(x_squares)], -1)
    right = torch.cat([y, torch.ones_like(y_squares), y_squares], -1)
    with internals.autocast_disabled():
        return (left @ right.mT).clamp_min(0).sqrt()


def _unless_stepwise(op: Any, decomposition: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    keep_whole = isinstance(x, torch.Tensor) and rounds_between_steps(op, x)
    return NotImplemented if keep_whole else decomposition(x, *args, **kwargs)


def table(extensions: Extensions) -> dict[Any, Callable[..., Any]]:
    """Ours, with the user's over them. An op that the user lowers must reach lowering whole."""
    lowered = dict.fromkeys(extensions.lowerings)
    return {op: entry for op, entry in {**_ours(), **lowered, **extensions.decompositions}.items() if entry}


@functools.cache
def _ours() -> dict[Any, Callable[..., Any]]:
    stock = internals.stock_decompositions([getattr(aten, name) for name in _STOCK.split()])
    stock = {op: functools.partial(_unless_stepwise, op, decomposition) for op, decomposition in stock.items()}
    stock |= dict.fromkeys((aten.max_unpool2d.default, aten.max_unpool3d.default), _max_unpool)
    stock = {op: functools.partial(repairs.laid_out_as, op, decomposition) for op, decomposition in stock.items()}
    return {
        **stock,
        **repairs.DECOMPOSITIONS,
        **changing_numbers.DECOMPOSITIONS,
        aten._log_softmax.default: _log_softmax,
        aten._euclidean_dist.default: _euclidean_distance,
        **_foreach_entries(),
    }
