"""Lowerings for gathers and scatters: ops whose positions are read from a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from refcompiler.ir.array import (
    ALWAYS,
    Array,
    Operand,
    as_array,
    broadcast_shapes,
    guarded,
    in_range,
    replaced,
    where,
)
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import indirect_exprs
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder, position
from refcompiler.lower.promotion import fitted, promote
from refcompiler.lower.registry import Unsupported, aten, expect, lowers

_COMBINERS = {"add": "sum", "multiply": "prod", "sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}


def _at_least_1d(x: Array) -> Array:
    return x if x.rank else x.reshape([1])


def _accumulator(b: Builder, x: Array, kind: str) -> Array:
    """What a scatter of this kind combines into. Its result is rounded to the op's dtype afterwards."""
    return x.widen() if kind in b.target.eager.wide_scatters else x


def _corner(x: Operand, shape: Shape, dtype: torch.dtype) -> Array:
    """The leading corner of a tensor, or a number, in that shape."""
    x = fitted(x, dtype)
    return x.reindex(shape, own_indices(shape)) if x.rank else x.expand(shape)


@lowers(aten.gather)
def gather(b: Builder, x: Array, dim: int, indices: Array, *, sparse_grad: bool = False) -> Array:
    x, indices = _at_least_1d(x), _at_least_1d(indices)
    at = replaced(own_indices(indices.shape), x.dim(dim), position(b, indices, x.shape[dim])[0])
    return x.reindex(indices.shape, at)


def slices_at(b: Builder, x: Array, dim: int, indices: Array, wraps: bool = False) -> tuple[Shape, Shape, Array]:
    """Picks whole slices along one dimension. Returns their shape, their positions in x, and which are valid."""
    dim, indices = x.dim(dim), indices.reshape([indices.numel])
    shape = replaced(x.shape, dim, indices.numel)
    at, valid = position(b, indices.placed([dim], x.rank).expand(shape), x.shape[dim], wraps)
    return shape, replaced(own_indices(shape), dim, at), valid


@lowers(aten.index_select)
def index_select(b: Builder, x: Array, dim: int, indices: Array) -> Array:
    x = _at_least_1d(x)
    return x.reindex(*slices_at(b, x, dim, indices)[:2])


@lowers(aten.embedding)
def embedding(b: Builder, table: Array, indices: Array, *_: Any) -> Array:
    row, _valid = position(b, indices.placed(range(indices.rank), indices.rank + 1).expand(b.shape), table.shape[0])
    return table.reindex(b.shape, [row, own_indices(b.shape)[-1]])


@lowers(aten.take)
def take(b: Builder, x: Array, indices: Array) -> Array:
    return x.reshape([x.numel]).reindex(indices.shape, [position(b, indices, x.numel, wraps=True)[0]])


@lowers(aten.put, empty=True)
def put(b: Builder, x: Array, indices: Array, source: Array, accumulate: bool = False) -> Array:
    expect(source.numel == indices.numel and source.dtype == x.dtype and indices.dtype == torch.int64)
    if 0 in indices.shape:
        return x
    expect(0 not in x.shape)
    at, valid = position(b, indices, x.numel, wraps=True)
    flat = b.scatter(x.reshape([x.numel]), [at], source.reshape(indices.shape), "sum" if accumulate else None, valid)
    return flat.reshape(x.shape)


def _advanced(
    b: Builder, x: Array, indices: Sequence[Array | None], ignored: Array = ~ALWAYS
) -> tuple[Shape, list[Index], Array]:
    """x[indices] as its shape, the position in x of each element, and which are valid."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("it selects with a mask, so its size depends on data")
    block = broadcast_shapes(index.shape for index in given.values())
    others = [dim for dim in range(x.rank) if dim not in given]
    # Indexed dimensions that are neighbours stay where they are. Scattered ones go first.
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    shape = (*(x.shape[dim] for dim in others[:start]), *block, *(x.shape[dim] for dim in others[start:]))
    own = own_indices(shape)
    at, valid = dict(zip(others, own[:start] + own[start + len(block) :], strict=True)), ALWAYS
    for dim, index in given.items():
        spread = index.expand(block).reindex(shape, own[start : start + len(block)])
        at[dim], inside = position(b, spread, x.shape[dim], wraps=True, ignored=ignored)
        valid = valid & inside
    return shape, [at[dim] for dim in range(x.rank)], valid


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(b: Builder, x: Array, indices: Sequence[Array | None]) -> Array:
    return x.reindex(*_advanced(b, x, indices)[:2])


@lowers(aten._unsafe_masked_index)
def masked_index(b: Builder, x: Array, mask: Array, indices: Sequence[Array | None], fill: Operand) -> Array:
    return guarded(mask, index(b, x, indices), fill)


@lowers(aten._unsafe_masked_index_put_accumulate)
def masked_index_add(b: Builder, x: Array, mask: Array, indices: Sequence[Array | None], values: Array) -> Array:
    if not x.rank:
        raise Unsupported("it indexes a 0-d tensor")
    shape, at, valid = _advanced(b, x, indices, ignored=~mask)
    return b.scatter(_accumulator(b, x, "index_put"), at, values.to(x.dtype).expand(shape), "sum", valid)


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(b: Builder, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    values = values.to(x.dtype)
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        dim, mask = given[0]
        # Values that are the same for each selected slice need no count of the slices.
        within = min(values.rank, x.rank - dim - mask.rank)
        if all(size == 1 for size in values.shape[: values.rank - within]):
            values = values.reshape(values.shape[values.rank - within :])
            if accumulate:
                values = (promote(x, x.dtype) + promote(values, x.dtype)).to(x.dtype)
            return where(mask.placed(range(dim, dim + mask.rank), x.rank), values, x)
    shape, at, valid = _advanced(b, x, indices)
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :]).expand(shape)
    if accumulate:
        return b.scatter(_accumulator(b, x, "index_put"), at, values, "sum", valid)
    return b.scatter(x, at, values, None, valid)


def scatter_reduce(
    b: Builder, x: Array, at: Sequence[Index], valid: Array, update: Array, how: str | None, include_self: bool = True
) -> Array:
    combiner = "sum" if how == "mean" else _COMBINERS[how] if how else None
    if combiner and not include_self:
        identity = Array((), Combiner(combiner, (x.widen().dtype,)).identity[0]).to(x.dtype)
        x = where(_slices_met(b, x.shape, at, valid, update.shape, counts=False), identity, x)
    result = b.scatter(x, at, update, combiner, valid)
    if how != "mean":
        return result
    if not x.dtype.is_floating_point:
        raise Unsupported("a mean of integers")
    counts = _slices_met(b, x.shape, at, valid, update.shape, counts=True) + int(include_self)
    return result.widen() / counts.max(1).to(result.widen().dtype)


def _slices_met(b: Builder, shape: Shape, at: Sequence[Index], valid: Array, domain: Shape, counts: bool) -> Array:
    """How many of a scatter's updates meet each element, or only whether any does.

    Where whole slices move, their elements share one answer, so that this scatter is a small one.
    """
    own, used = own_indices(domain), valid.expr.symbols.union(*(node.symbols for node in indirect_exprs(at)))
    whole = [i == own[k] and i not in used for k, i in enumerate(at)]
    slices, points = (tuple(1 if w else size for w, size in zip(whole, each, strict=True)) for each in (shape, domain))
    at = [0 if w else i for w, i in zip(whole, at, strict=True)]
    none, one = (as_array(k, torch.int32 if counts else torch.bool) for k in (0, 1))
    met = b.scatter(none.expand(slices), at, one.expand(points), "sum" if counts else None, Array(points, valid.expr))
    for k in (k for k, is_whole in enumerate(whole) if is_whole):  # the slices may be narrower than the tensor
        met = where(in_range(shape, own_indices(shape)[k], domain[k]), met, none)
    return met


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    b: Builder,
    x: Array,
    dim: int,
    indices: Array,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Array:
    x, indices = _at_least_1d(x), _at_least_1d(indices)
    at, valid = position(b, indices, x.shape[dim])
    update = _corner(source, indices.shape, x.dtype)
    x = _accumulator(b, x, "scatter") if reduce and _COMBINERS.get(reduce) not in ("min", "max") else x
    return scatter_reduce(
        b, x, replaced(own_indices(indices.shape), x.dim(dim), at), valid, update, reduce, include_self
    )


lowers(aten.scatter_add)(lambda *args: scatter(*args, reduce="sum"))  # type: ignore[misc]


@lowers(aten.index_copy, aten.index_reduce)
def index_reduce(
    b: Builder, x: Array, dim: int, indices: Array, source: Array, how: str | None = None, *, include_self: bool = True
) -> Array:
    x = _at_least_1d(x)
    shape, at, valid = slices_at(b, x, dim, indices)
    expect(_at_least_1d(source).shape == shape and indices.rank <= 1)
    return scatter_reduce(b, x, at, valid, source.reshape(shape), how, include_self)


@lowers(aten.index_add)
def index_add(b: Builder, x: Array, dim: int, indices: Array, source: Array, *, alpha: Operand = 1) -> Array:
    expect(source.dtype == x.dtype)
    if alpha != 1 and x.dtype == torch.bool:
        raise Unsupported("it scales booleans")
    # Eager hands these to its scatter.
    if x.rank > 1 and x.dim(dim) in (0, x.rank - 1) and indices.dtype == torch.int64 and alpha == 1:
        x = _accumulator(b, x, "scatter")
    return index_reduce(b, x, dim, indices, source if alpha == 1 else source.widen() * alpha, "sum")


@lowers(aten.index_fill)
def index_fill(b: Builder, x: Array, dim: int, indices: Array, value: Operand) -> Array:
    x = _at_least_1d(x)
    shape, at, valid = slices_at(b, x, dim, indices, wraps=True)
    return b.scatter(x, at, fitted(value, x.dtype).expand(shape), None, valid)


@lowers(aten.embedding_dense_backward)
def embedding_backward(b: Builder, g: Array, indices: Array, rows: Index, padding: Index, by_frequency: bool) -> Array:
    if by_frequency:
        raise Unsupported("it scales by frequency")
    indices = indices.placed(range(indices.rank), g.rank).expand(g.shape).to(torch.int64)
    row, valid = position(b, indices, rows, ignored=indices.eq(padding))
    zeros = _accumulator(b, as_array(0, g.dtype), "embedding").expand(b.shape)
    return b.scatter(zeros, [row, own_indices(g.shape)[-1]], g, "sum", valid)
