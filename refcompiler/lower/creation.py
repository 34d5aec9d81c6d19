"""Lowerings for ops that make a tensor from numbers, or copy one."""

from __future__ import annotations

from typing import Any

import torch

from refcompiler.ir import float8
from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, apply, as_array, in_range, index_array, non_negative, where
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder
from refcompiler.lower.promotion import fitted
from refcompiler.lower.registry import Unsupported, aten, lowers, prims


def _filled(b: Builder, value: Operand, options: dict[str, Any]) -> Array:
    if options.get("pin_memory"):
        raise Unsupported("it asks for pinned memory")
    return fitted(value, b.dtype)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, empty=True)
@lowers(aten.empty, aten.empty_like, aten.new_empty, empty=True)
@lowers(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted, empty=True)
def zeros(b: Builder, *_: Any, **options: Any) -> Array:
    return _filled(b, 0, options)


lowers(aten.ones, aten.ones_like, aten.new_ones, empty=True)(lambda b, *_, **options: _filled(b, 1, options))
lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, empty=True)(
    lambda b, *args, **options: _filled(b, args[-1], options)
)


@lowers(aten.clone, aten.lift_fresh_copy, aten._to_copy, prims.convert_element_type, empty=True, float8=True)
def copy_of(b: Builder, x: Array, *_: Any, **options: Any) -> Array:
    if options.get("pin_memory"):
        raise Unsupported("it asks for pinned memory")
    return float8.converted(x, b.dtype, b.target.capabilities.casts_float8)


lowers(aten.copy.default, empty=True)(lambda b, destination, source, non_blocking=False: fitted(source, b.dtype))


def _progression(b: Builder, start: Operand, step: Operand) -> Array:
    (position,) = own_indices(b.shape)
    if all(isinstance(x, int) or (ix.is_symbolic(x) and (x.is_integer or not ix.is_symbol(x))) for x in (start, step)):
        return index_array(b.shape, ix.add(int(start) if isinstance(start, bool) else start, ix.mul(position, step)))
    dtype = torch.int64 if not b.dtype.is_floating_point else torch.promote_types(b.wide_dtype, b.dtype)
    return index_array(b.shape, position).to(dtype) * step + start


lowers(aten.arange.default)(lambda b, end, **_: _progression(b, 0, 1))
lowers(aten.arange.start, aten.arange.start_step)(lambda b, start, end, step=1, **_: _progression(b, start, step))
lowers(prims.iota)(lambda b, length, *, start, step, **_: _progression(b, start, step))


@lowers(aten.linspace)
def linspace(b: Builder, start: Operand, end: Operand, steps: ix.Index, **_: Any) -> Array:
    if not b.dtype.is_floating_point or b.dtype.itemsize < 4:
        raise Unsupported("eager rounds the steps of an integer or half-precision linspace in its own way")
    return _evenly(b, as_array(start, b.dtype), as_array(end, b.dtype), steps)


@lowers(aten.logspace)
def logspace(b: Builder, start: Operand, end: Operand, steps: ix.Index, base: Operand = 10.0, **_: Any) -> Array:
    if not b.dtype.is_floating_point or b.dtype.itemsize < 4:
        raise Unsupported("eager rounds the steps of an integer or half-precision logspace in its own way")
    first, last = (as_array(x, b.dtype).to(torch.promote_types(b.dtype, b.wide_dtype)) for x in (start, end))
    return apply("pow", base, _evenly(b, first, last, steps))


def _evenly(b: Builder, first: Array, last: Array, steps: ix.Index) -> Array:
    if steps in (0, 1):
        return first
    # Each half counts from its own end, so that both ends are exact.
    position, step = index_array(b.shape, ix.axis(0)).to(first.dtype), (last - first) / ix.add(steps, -1)
    early = non_negative(b.shape, ix.sub(ix.add(ix.floordiv(steps, 2), -1), ix.axis(0)))
    return where(early, first + step * position, last - step * (as_array(ix.add(steps, -1), step.dtype) - position))


@lowers(aten.eye)
def eye(b: Builder, *_: Any, **options: Any) -> Array:
    return in_range(b.shape, ix.sub(*own_indices(b.shape)), 1)


def _triangle(x: Array, diagonal: ix.Index, sign: int) -> Array:
    row, column = own_indices(x.shape)[-2:]
    return where(non_negative(x.shape, ix.mul(ix.sub(ix.sub(column, row), diagonal), sign)), x, 0)


lowers(aten.triu)(lambda b, x, diagonal=0: _triangle(x, diagonal, 1))
lowers(aten.tril)(lambda b, x, diagonal=0: _triangle(x, diagonal, -1))
