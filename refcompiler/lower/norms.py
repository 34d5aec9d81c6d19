"""Lowerings for softmax and the normalizations, as plain reductions. The scheduler's one rule fuses them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, exp, log, sqrt, where
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import HALVES
from refcompiler.lower.builder import Builder
from refcompiler.lower.reductions import count, dims_of, mean_over, moments
from refcompiler.lower.registry import Unsupported, aten, lowers

Results = Sequence[Array | None]


@lowers(aten._softmax)
def softmax(b: Builder, x: Array, dim: int, half_to_float: bool = False, *, zero_if_masked: bool = False) -> Array:
    x, dims = x.widen(), dims_of(x, dim)
    top = b.reduce("max", x, dims)
    weights = b.store(exp(x - top))
    result = weights * b.store(1 / b.reduce("sum", weights, dims))
    return where(top.eq(-math.inf), 0, result) if zero_if_masked else result


lowers(aten._safe_softmax)(lambda b, x, dim, dtype=None: softmax(b, x.to(b.dtype), dim, zero_if_masked=True))


@lowers(aten._log_softmax)
def log_softmax(b: Builder, x: Array, dim: int, half_to_float: bool) -> Array:
    x, dims = x.widen(), dims_of(x, dim)
    shifted = x - b.reduce("max", x, dims)
    between = b.dtype if b.target.eager.narrow_intermediates and dims == [x.rank - 1] else x.dtype
    return shifted - b.store(log(b.reduce("sum", exp(shifted), dims).rounded(between)).rounded(between))


@lowers(aten._softmax_backward_data)
def softmax_backward(b: Builder, g: Array, y: Array, dim: int, input_dtype: torch.dtype) -> Array:
    dims = dims_of(y, dim)
    if b.target.eager.narrow_gradients and y.dtype in HALVES:
        product = (g.widen() * y.widen()).rounded(y.dtype)
        return product - y.widen() * b.reduce("sum", product, dims)
    g, y = g.widen(), y.widen()
    return y * (g - b.reduce("sum", g * y, dims))


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(b: Builder, g: Array, y: Array, dim: int, input_dtype: torch.dtype) -> Array:
    g, y = g.widen(), y.widen()
    return g - exp(y) * b.reduce("sum", g, dims_of(y, dim))


# Each normalization standardizes over some dimensions, and then scales and shifts along others.


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _statistics(b: Builder, x: Array, dims: Sequence[int], eps: Operand) -> tuple[Array, Array]:
    """The mean and the reciprocal of the standard deviation."""
    centre, squares = moments(b, x, dims, x.dtype)
    # Squares that overflow would give a row of zeros, and hide that a run has diverged. Eager's mostly give NaN.
    variance = where(squares.eq(math.inf), math.nan, squares / count(x, dims))
    return centre, b.store(b.rsqrt(variance + eps))


def _standardize_backward(b: Builder, g: Array, unit: Array, scale: Array, dims: Sequence[int]) -> Array:
    """The gradient of unit = (x - mean) * scale."""
    shift, slope = mean_over(b, g, dims), mean_over(b, g * unit, dims)
    return (g - b.store(shift) - unit * b.store(slope)) * scale


def _last(x: Array, shape: Shape) -> tuple[list[int], list[int]]:
    """The leading dimensions, and those that `shape` covers."""
    return list(range(x.rank - len(shape))), list(range(x.rank - len(shape), x.rank))


@lowers(aten.native_layer_norm)
def layer_norm(b: Builder, x: Array, shape: Shape, weight: Array | None, bias: Array | None, eps: Operand) -> Results:
    x = x.widen()
    centre, scale = _statistics(b, x, _last(x, shape)[1], eps)
    return _affine((x - centre) * scale, weight, bias), centre, scale


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    b: Builder, g: Array, x: Array, shape: Shape, centre: Array, scale: Array, weight: Array | None, *_: Any
) -> Results:
    g, x = g.widen(), x.widen()
    (rows, dims), scale = _last(x, shape), scale.to(x.dtype)
    unit = (x - centre.to(x.dtype)) * scale
    dx = _standardize_backward(b, _affine(g, weight), unit, scale, dims)
    return dx, b.reduce("sum", g * unit, rows), b.reduce("sum", g, rows)


@lowers(aten._fused_rms_norm)
def rms_norm(b: Builder, x: Array, shape: Shape, weight: Array | None, eps: Operand) -> Results:
    x = x.widen()
    scale = b.store(
        b.rsqrt(mean_over(b, x * x, _last(x, shape)[1]) + (torch.finfo(x.dtype).eps if eps is None else eps))
    )
    return _affine(x * scale, weight), scale


@lowers(aten._fused_rms_norm_backward)
def rms_norm_backward(
    b: Builder, g: Array, x: Array, shape: Shape, scale: Array, weight: Array | None, _: Any
) -> Results:
    g, (rows, dims) = g.widen(), _last(x, shape)
    unit, inner = x.widen() * scale, _affine(g, weight)
    return (inner - unit * b.store(mean_over(b, inner * unit, dims))) * scale, b.reduce("sum", g * unit, rows)


def _grouped(x: Array | None, shape: Shape, groups: Index) -> Any:
    """A tensor shaped like the input as [N, groups, channels per group, ...], or a parameter broadcast to that."""
    split = (groups, ix.floordiv(shape[1], groups))
    if x is None:
        return None
    return x.reshape([*split, *[1] * (len(shape) - 2)] if x.rank == 1 else [shape[0], *split, *shape[2:]]).widen()


@lowers(aten.native_group_norm)
def group_norm(b: Builder, x: Array, weight: Array | None, bias: Array | None, *sizes: Any) -> Results:
    groups, eps = sizes[-2:]
    grouped, weight, bias = (_grouped(t, x.shape, groups) for t in (x, weight, bias))
    centre, scale = _statistics(b, grouped, range(2, grouped.rank), eps)
    return _affine((grouped - centre) * scale, weight, bias).reshape(x.shape), centre, scale


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    b: Builder, g: Array, x: Array, centre: Array, scale: Array, weight: Array | None, *sizes: Any
) -> Results:
    shape = x.shape
    g, x, weight = (_grouped(t, shape, sizes[3]) for t in (g, x, weight))
    centre, scale = (t.placed([0, 1], x.rank).to(x.dtype) for t in (centre, scale))
    unit, others = (x - centre) * scale, [0, *range(3, x.rank)]
    dx = _standardize_backward(b, _affine(g, weight), unit, scale, range(2, x.rank))
    return dx.reshape(shape), b.reduce("sum", g * unit, others), b.reduce("sum", g, others)


def _per_channel(x: Array, *parameters: Array | None) -> list[Any]:
    return [None if p is None else p.placed([1], x.rank).to(x.widen().dtype) for p in parameters]


@lowers(aten._native_batch_norm_legit_functional)
def batch_norm(b: Builder, x: Array, *args: Any) -> Results:
    (weight, bias, running_mean, running_variance), (training, momentum, eps) = _per_channel(x, *args[:4]), args[4:]
    dims, dtype = [0, *range(2, x.rank)], x.widen().dtype
    if training:
        centre, squares = moments(b, x, dims, torch.promote_types(dtype, b.wide_dtype))
        # Eager normalizes with the statistics that it saves, which may be of half precision.
        size, saved = count(x, dims), b.traced[1].dtype
        centre, variance = b.store(centre.rounded(saved)), (squares / size).to(dtype)
        if running_mean is not None:
            running_mean = running_mean + (centre - running_mean) * momentum
            running_variance = running_variance + ((squares / ix.add(size, -1)).to(dtype) - running_variance) * momentum
    else:
        centre, variance = running_mean, running_variance
    scale = 1 / sqrt(variance + eps)
    scale = scale.rounded(saved) if training else scale
    result = _affine(x.widen() - centre, b.store(_affine(scale, weight)), bias)
    return result, centre, scale, running_mean, running_variance


@lowers(aten._batch_norm_with_update_functional)
def batch_norm_with_update(b: Builder, x: Array, *args: Any) -> Results:
    if 0 not in b.sizes.shape(b.traced[3].shape):
        raise Unsupported("the library keeps a workspace for its backward")
    result, centre, scale, *running = batch_norm(b, x, *args[:4], True, *args[4:])
    return result, centre, scale, None, *running


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_inference(b: Builder, x: Array, *args: Any) -> Results:
    return batch_norm(b, x, *args[:4], False, *args[4:])[:3]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(b: Builder, x: Array, weight: Any, bias: Any, training: bool, *args: Any) -> Results:
    if not training:
        raise Unsupported("it has no statistics to normalize with")
    return batch_norm(b, x, weight, bias, None, None, True, *args)[:3]


@lowers(aten.native_batch_norm_backward, empty=True)
def batch_norm_backward(b: Builder, g: Array, x: Array, weight: Array | None, *args: Any) -> Results:
    if 0 in x.shape:
        raise Unsupported("an argument is empty")
    training, eps, dims = args[4], args[5], [0, *range(2, x.rank)]
    weight, centre, spread = _per_channel(x, weight, *(args[2:4] if training else args[:2]))
    g, deviation, scale = g.widen(), x.widen() - centre, spread if training else 1 / sqrt(spread + eps)
    total, moment = b.reduce("sum", g, dims), b.reduce("sum", g * deviation, dims)
    if training:
        size = count(x, dims)
        g = g - b.store(total / size) - deviation * b.store(moment * scale * scale / size)
    return g * b.store(_affine(scale, weight)), moment * scale, total
