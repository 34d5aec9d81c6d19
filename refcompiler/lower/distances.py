"""Lowerings for distances between rows, and for limiting a row's norm."""

from __future__ import annotations

import math

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, as_array, index_array, where
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.indexing import slices_at
from refcompiler.lower.pointwise import constant_power, sign
from refcompiler.lower.promotion import promote
from refcompiler.lower.reductions import norm_over
from refcompiler.lower.registry import Unsupported, aten, lowers


@lowers(aten.dist)
def dist(b: Builder, x: Array, y: Array, order: Operand = 2) -> Array:
    return norm_over(b, (promote(x, b.dtype) - promote(y, b.dtype)).to(b.dtype), order, None)


def _differences(x: Array, y: Array) -> Array:
    """[..., row of x, row of y, column]"""
    rows = x.placed([*range(x.rank - 1), x.rank], x.rank + 1)
    return rows.widen() - y.placed([*range(y.rank - 2), y.rank - 1, y.rank], y.rank + 1).widen()


@lowers(aten._cdist_forward)
def cdist(b: Builder, x: Array, y: Array, order: Operand, mode: int | None) -> Array:
    few_rows = ix.proves_le(x.shape[-2], 25) and ix.proves_le(y.shape[-2], 25)
    if order == 2 and mode != 2 and (mode == 1 or not few_rows):
        raise Unsupported("eager computes these distances with a matmul")
    return norm_over(b, _differences(x, y), order, -1)


@lowers(aten._cdist_backward)
def cdist_backward(b: Builder, g: Array, x: Array, y: Array, order: Operand, distance: Array) -> Array:
    if not isinstance(order, int | float):
        raise Unsupported("its order is not a constant")
    g, distance = (t.placed(range(t.rank), t.rank + 1).widen() for t in (g, distance))
    gap = _differences(x, y)
    if order == 0:
        return as_array(0, b.dtype)
    if order == math.inf:
        slope = where(abs(gap).eq(distance), sign(gap), 0)
    elif order in (1, 2):
        slope = sign(gap) if order == 1 else where(distance.eq(0), 0, gap / distance)
    else:
        slope = where(distance.eq(0) | gap.eq(0), 0, sign(gap) * constant_power(abs(gap) / distance, order - 1))
    return b.reduce("sum", g * slope, [g.rank - 2]).reshape(b.shape)


@lowers(aten._pdist_forward)
def pdist(b: Builder, x: Array, order: Operand = 2) -> Array | None:
    """Row i meets the n / 2 rows after it, counting round the end: a rectangle that holds every pair."""
    if 0 in b.shape:
        return None
    rows, columns = x.shape
    domain = (rows, ix.floordiv(rows, 2), columns)
    i, step, column = own_indices(domain)
    j = ix.mod(ix.add(i, step, 1), rows, domain)
    distances = norm_over(b, x.reindex(domain, [i, column]).widen() - x.reindex(domain, [j, column]).widen(), order, 2)
    low, high = (index_array(distances.shape, pick(i, j, domain)) for pick in (ix.minimum, ix.maximum))
    place = trusted((low * (-low + ix.add(rows, rows, -3)) >> 1) + high - 1, b.shape[0])
    return b.scatter(as_array(0, b.dtype).expand(b.shape), [place], distances.to(b.dtype))


@lowers(aten.renorm)
def renorm(b: Builder, x: Array, order: Operand, dim: int, limit: Operand) -> Array:
    norm = norm_over(b, x, order, [d for d in range(x.rank) if d != x.dim(dim)])
    return x.widen() * b.store(where(norm > limit, limit / (norm + 1e-7), 1))


@lowers(aten.embedding_renorm)
def embedding_renorm(b: Builder, table: Array, indices: Array, limit: Operand, order: Operand) -> Array:
    shape, at, valid = slices_at(b, table, 0, indices, wraps=True)
    # The rows are stored first, so that one that is named twice is scaled once.
    return b.scatter(table, at, b.store(renorm(b, table.reindex(shape, at), order, 0, limit).to(b.dtype)), None, valid)
