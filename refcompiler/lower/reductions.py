"""Lowerings for reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, apply, as_array, exp, index_array, log, position_dtype, sqrt, where
from refcompiler.ir.index import Index
from refcompiler.ir.ops import compute_dtype
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder
from refcompiler.lower.pointwise import constant_power
from refcompiler.lower.registry import Unsupported, aten, lowers

Dims = int | Sequence[int] | None


def dims_of(x: Array, dims: Dims) -> list[int]:
    """The dimensions to reduce, in order. None and the empty list both mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted({x.dim(dim) for dim in listed}) if x.rank else []


def count(x: Array, dims: Sequence[int]) -> Index:
    return ix.mul(*(x.shape[dim] for dim in dims))


def _fold(b: Builder, combiner: str, x: Array, dims: Dims) -> Array:
    return b.reduce(combiner, x.widen(), dims_of(x, dims))


def mean_over(b: Builder, x: Array, dims: Sequence[int]) -> Array:
    return b.reduce("sum", x, dims) / count(x, dims)


# Results keep their reduced dimensions here. The caller drops them if the traced result has none.


@lowers(aten.sum, empty=True)
def sum_(b: Builder, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return _fold(b, "sum", x.to(b.dtype), dims)


@lowers(aten.nansum, empty=True)
def nansum(b: Builder, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return sum_(b, where(x.widen().ne(x.widen()), 0, x) if x.dtype.is_floating_point else x, dims)


@lowers(aten.prod, empty=True)
def prod(b: Builder, x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return _fold(b, "prod", x.to(b.dtype), dim)


@lowers(aten.mean, empty=True)
def mean(b: Builder, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    return mean_over(b, x.to(compute_dtype(b.dtype)), dims_of(x, dims))


def _extreme(combiner: str, b: Builder, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    _require_elements(b, x, dims_of(x, dims))
    return _fold(b, combiner, x, dims)


def _require_elements(b: Builder, x: Array, dims: Sequence[int]) -> None:
    if not ix.proves_le(1, size := count(x, dims)):
        b.check("{0} > 0", size, message="a reduction with no identity got a dimension of size 0")


lowers(aten.amax, aten.max.default)(functools.partial(_extreme, "max"))
lowers(aten.amin, aten.min.default)(functools.partial(_extreme, "min"))
lowers(aten.aminmax)(lambda b, x, *, dim=None, keepdim=False: [_extreme(name, b, x, dim) for name in ("min", "max")])
lowers(aten.count_nonzero, empty=True)(lambda b, x, dims=None: sum_(b, x.to(torch.bool), dims))


def _logical(combiner: str, b: Builder, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    reduces_nothing = isinstance(dims, Sequence) and not dims
    return x.to(torch.bool) if reduces_nothing else _fold(b, combiner, x.to(torch.bool), dims)


lowers(aten.any, empty=True)(functools.partial(_logical, "max"))
lowers(aten.all, empty=True)(functools.partial(_logical, "min"))


def _with_positions(x: Array, dims: Sequence[int]) -> list[Array]:
    """The state of an arg-reduction. Positions count in row-major order, whatever the order in memory."""
    own = own_indices(x.shape)
    position = ix.flatten([own[dim] for dim in dims], ix.dense_strides(tuple(x.shape[dim] for dim in dims)))
    values = x.to(torch.uint8) if x.dtype == torch.bool else x.widen()
    return [values, index_array(x.shape, position, position_dtype(count(x, dims)))]


def _arg_extreme(combiner: str, b: Builder, x: Array, dim: int | None = None, keepdim: bool = False) -> list[Array]:
    dims = dims_of(x, dim)
    _require_elements(b, x, dims)
    return b.reduce_state(combiner, _with_positions(x, dims), dims)


lowers(aten.max.dim)(functools.partial(_arg_extreme, "argmax"))
lowers(aten.min.dim)(functools.partial(_arg_extreme, "argmin"))
lowers(aten.argmax)(lambda *args: _arg_extreme("argmax", *args)[1])
lowers(aten.argmin)(lambda *args: _arg_extreme("argmin", *args)[1])


def moments(b: Builder, x: Array, dims: Sequence[int], dtype: torch.dtype) -> tuple[Array, Array]:
    """The mean, and the sum of squared deviations from it, computed in `dtype`."""
    size = count(x, dims)
    if dtype.itemsize <= x.widen().dtype.itemsize or not ix.proves_le(1, size):
        centre = b.store(mean_over(b, x.to(dtype), dims))
        return centre, b.reduce("sum", (x.to(dtype) - centre) * (x.to(dtype) - centre), dims)
    # With precision to spare one pass will do, if it measures from a point among the data.
    shape = tuple(1 if dim in dims else extent for dim, extent in enumerate(x.shape))
    first = x.reindex(shape, own_indices(shape)).to(dtype)
    anchor = b.store(where(abs(first) < math.inf, first, 0))
    offset = x.to(dtype) - anchor
    total, squares = b.reduce("sum", offset, dims), b.reduce("sum", offset * offset, dims)
    return anchor + total / size, (squares - total * total / size).max(0)


def _variance_and_mean(
    b: Builder, x: Array, dims: Dims = None, *, correction: Operand = None, keepdim: bool = False
) -> tuple[Array, Array]:
    dims = dims_of(x, dims)
    centre, squares = moments(b, x, dims, torch.promote_types(x.widen().dtype, b.wide_dtype))
    freedom = as_array(count(x, dims), squares.dtype) - (1 if correction is None else correction)
    return squares / freedom.max(0), centre


lowers(aten.var_mean.correction, empty=True)(_variance_and_mean)
lowers(aten.var.correction, empty=True)(lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0])
lowers(aten.std.correction, empty=True)(lambda *args, **kwargs: sqrt(_variance_and_mean(*args, **kwargs)[0]))


@lowers(aten.std_mean.correction, empty=True)
def std_mean(*args: Any, **kwargs: Any) -> tuple[Array, Array]:
    variance, centre = _variance_and_mean(*args, **kwargs)
    return sqrt(variance), centre


@lowers(aten.linalg_vector_norm, aten.norm)
def vector_norm(b: Builder, x: Array, order: Operand = 2, dims: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return norm_over(b, x.to(b.dtype), 2 if order is None else order, dims)


def norm_over(b: Builder, x: Array, order: Operand, dims: Dims) -> Array:
    if not isinstance(order, int | float):
        raise Unsupported("its order is not a constant")
    x = x.widen()
    if order == 2:
        return sqrt(_fold(b, "sum", x * x, dims))
    if abs(order) == math.inf:
        return _extreme("max" if order > 0 else "min", b, abs(x), dims)
    if order in (0, 1):
        return _fold(b, "sum", abs(x) if order else x.ne(0).to(x.dtype), dims)
    return apply("pow", _fold(b, "sum", constant_power(abs(x), order), dims), 1 / order)


@lowers(aten.logsumexp)
def logsumexp(b: Builder, x: Array, dims: Dims, keepdim: bool = False) -> Array:
    x = x.to(b.dtype).widen()
    top = _fold(b, "max", x, dims)
    top = b.store(where(abs(top).eq(math.inf), 0, top))
    # Eager composes this from other ops, and each rounds.
    total = _fold(b, "sum", exp((x - top).rounded(b.dtype)).rounded(b.dtype), dims)
    return log(total.rounded(b.dtype)).rounded(b.dtype) + top


@lowers(aten.trace)
def trace(b: Builder, x: Array) -> Array:
    shape = (ix.minimum(*x.shape),)
    return sum_(b, x.reindex(shape, own_indices(shape) * 2))


# Scans


def _running(combiner: str, b: Builder, x: Array, dim: int, *, dtype: Any = None) -> Array:
    if combiner == "logsumexp" and not x.dtype.is_floating_point:
        raise Unsupported("eager rejects integers")
    return b.scan(combiner, x.to(b.dtype).to(b.wide_dtype if b.dtype == torch.float32 else b.dtype), dim)


lowers(aten.cumsum)(functools.partial(_running, "sum"))
lowers(aten.cumprod)(functools.partial(_running, "prod"))
lowers(aten.logcumsumexp, aten._logcumsumexp)(functools.partial(_running, "logsumexp"))


def _running_extreme(combiner: str, b: Builder, x: Array, dim: int) -> list[Array]:
    if not x.rank:
        return [x, as_array(0, torch.int64)]
    return b.scan_state(combiner, _with_positions(x, [x.dim(dim)]), x.dim(dim))


lowers(aten.cummax)(functools.partial(_running_extreme, "lastmax"))
lowers(aten.cummin)(functools.partial(_running_extreme, "lastmin"))
