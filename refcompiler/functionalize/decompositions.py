"""The decomposition table: ops that are traced as other ops, because that is simpler than a lowering.

A few more mend a meta function that disagrees with eager's kernel, since lowering believes what was traced.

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
from refcompiler.ir.ops import FLOATS, HALVES, compute_dtype
from refcompiler.lower.registry import rounds_between_steps
from refcompiler.options import Extensions

aten = torch.ops.aten

# PyTorch's own definitions serve for these.
_STOCK = """
    _chunk_cat addr block_diag channel_shuffle glu_backward logit_backward native_channel_shuffle
    pixel_shuffle pixel_unshuffle rot90
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""

# An op over lists is its op on each element.
_FOREACH = """
    abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg pow reciprocal rsqrt sigmoid
    sign sqrt sub tanh
"""

_BATCH_NORMS = (
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit_functional.default,
    aten._batch_norm_with_update_functional.default,
)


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
    """Eager keeps an image channels-last, and the op's own meta function does not."""
    n = len(size)
    planes = x.new_zeros(*x.shape[:-n], math.prod(size)).scatter(-1, indices.flatten(-n), x.flatten(-n))
    layout = internals.suggest_memory_format(x) if n == 2 else torch.contiguous_format
    return planes.unflatten(-1, size).contiguous(memory_format=layout)


def _normal(mean: torch.Tensor, std: torch.Tensor, *, generator: Any = None) -> Any:
    """Eager gives the dtype of the mean, and the op's own meta function promotes."""
    if mean.dtype == std.dtype:
        return _contiguous(aten.normal.Tensor_Tensor, mean, std, generator=generator)
    aten._assert_async.msg((std >= 0).all(), "normal expects all elements of std >= 0.0")
    noise = aten.normal_functional(mean.new_empty(torch.broadcast_shapes(mean.shape, std.shape)), generator=generator)
    return (noise * std).to(mean.dtype) + mean


def _normalize_in_float32(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """With float32 parameters eager saves float32 statistics, where meta functions give the input's dtype."""
    if x.dtype not in HALVES or not any(getattr(arg, "dtype", None) == torch.float32 for arg in args):
        return NotImplemented
    result, *statistics = op(x.float(), *args)
    return result.to(x.dtype), *statistics


def _batch_norm(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """Eager's result is contiguous or channels-last, where the meta functions follow any input's layout."""
    if x.is_contiguous(memory_format=(layout := internals.suggest_memory_format(x))):
        return _normalize_in_float32(op, x, *args)
    return op(x.contiguous(memory_format=layout), *args)


def _group_norm(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """PyTorch 2.14 traces a contiguous result even where eager's is channels-last."""
    device, layout = registry.get(x.device.type), internals.suggest_memory_format(x)
    if device is None or not device.eager.channels_last_group_norm or x.is_contiguous():
        return _normalize_in_float32(op, x, *args)
    result, *statistics = op(x.contiguous(), *args)
    return result.contiguous(memory_format=layout), *statistics


def _index_fill(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """Eager lays the result out like `x`, and the meta function does not."""
    return NotImplemented if x.is_contiguous() else aten.copy(torch.empty_like(x), op(x.contiguous(), *args))


def _divide(x: Any, y: Any, *, rounding_mode: str | None) -> Any:
    """Eager lays a floored quotient out like any other pointwise result, and the meta function does not."""
    if rounding_mode != "floor" or all(t.is_contiguous() for t in (x, y) if isinstance(t, torch.Tensor)):
        return NotImplemented
    dense = (t.contiguous() if isinstance(t, torch.Tensor) else t for t in (x, y))
    return aten.copy(torch.empty_like(x * y), aten.div.Tensor_mode(*dense, rounding_mode="floor"))


def _ldexp(x: torch.Tensor, exponent: torch.Tensor) -> Any:
    """Eager multiplies by a contiguous power of two unless the exponent is whole, and the meta function does not."""
    is_traced_right = exponent.is_contiguous() or not exponent.is_floating_point()
    return NotImplemented if is_traced_right else aten.ldexp.Tensor(x, exponent.contiguous())


def _zero(x: torch.Tensor) -> Any:
    """PyTorch 2.11 traces a contiguous result, though this stands for an update in place."""
    return NotImplemented if x.is_contiguous() else torch.zeros_like(x)


def _contiguous(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager's result is contiguous, where the meta function follows the layout of an argument."""
    if all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor)):
        return NotImplemented
    return op(*(arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)


def _unique_slices(x: torch.Tensor, dim: int | None, along: Callable[[torch.Tensor, int], Any]) -> Any:
    """The meta functions give a contiguous result on every device, and one gives the wrong rank for dim=-1."""
    device = registry.get(x.device.type)
    if not dim or not x.dim():
        return NotImplemented
    if device is None or not device.eager.stacked_uniques:
        return along(x, x.dim() + dim) if dim < 0 else NotImplemented
    slices, *others = along(x.movedim(dim, 0), 0)
    return slices.movedim(0, dim), *others


def _unique_dim(x: torch.Tensor, dim: int, *flags: bool) -> Any:
    return _unique_slices(x, dim, lambda x, dim: aten.unique_dim(x, dim, *flags))


def _unique_consecutive(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    return _unique_slices(x, dim, lambda x, dim: aten.unique_consecutive(x, inverse, counts, dim))


def _dropout_backward(g: torch.Tensor, mask: torch.Tensor, scale: float) -> Any:
    """Where dropout is a product, so is its gradient: it keeps the layout of `g`, and rounds the scale."""
    device = registry.get(g.device.type)
    return NotImplemented if device is None or device.eager.fused_dropout else g * (mask.to(g.dtype) * scale)


def _in_one_dtype(op: Any, g: torch.Tensor, x: torch.Tensor, target: torch.Tensor, *args: Any) -> Any:
    """The library's gradient of a loss has the dtype of `x`, where the meta function promotes."""
    dtype = torch.promote_types(x.dtype, target.dtype)
    return NotImplemented if x.dtype == dtype else op(g, x.to(dtype), target, *args)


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
    wrappers: dict[Callable[..., Any], tuple[Any, ...]] = {
        _normalize_in_float32: (aten.native_layer_norm.default,),
        _group_norm: (aten.native_group_norm.default,),
        _batch_norm: _BATCH_NORMS,
        _in_one_dtype: (aten.mse_loss_backward.default, aten.smooth_l1_loss_backward.default),
        _index_fill: (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
        _contiguous: (aten.nll_loss2d_forward.default, aten.normal.Tensor_float, aten.normal.float_Tensor),
    }
    mended: dict[Any, Any] = {op: functools.partial(wrapper, op) for wrapper, ops in wrappers.items() for op in ops}
    mended |= dict.fromkeys((aten.max_unpool2d.default, aten.max_unpool3d.default), _max_unpool)
    mended |= {aten.unique_dim.default: _unique_dim, aten.unique_consecutive.default: _unique_consecutive}
    mended |= {aten.native_dropout_backward.default: _dropout_backward, aten.div.Tensor_mode: _divide}
    mended |= {aten.ldexp.Tensor: _ldexp, aten.zero.default: _zero}
    return {
        **stock,
        **mended,
        aten.normal.Tensor_Tensor: _normal,
        aten._log_softmax.default: _log_softmax,
        **_foreach_entries(),
    }
