"""Lowerings for views. Each is an index map, composed into the loads of whatever reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, from_end, replaced
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import LOWERINGS, Unsupported, aten, lowers


def _axis(size: Index, dim: int) -> Index:
    return 0 if size == 1 else ix.axis(dim)


def narrow(x: Array, dim: int, start: Index, length: Index, step: Index = 1) -> Array:
    dim = x.dim(dim)
    return x.along(dim, length, ix.add(start, ix.mul(_axis(length, dim), step)))


def slice_start(start: Index | None, size: Index) -> Index:
    """Where a slice that is not empty starts."""
    return 0 if start is None else ix.maximum(from_end(start, size), 0)


@lowers(aten.alias, aten.detach, aten.lift_fresh, view=True)
def alias(b: Builder, x: Array) -> Array:
    return x


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, view=True)
def reshape(b: Builder, x: Array, *_: Any) -> Array:
    return x.reshape(b.shape)


@lowers(aten.expand, view=True)
def expand(b: Builder, x: Array, size: Shape, *, implicit: bool = False) -> Array:
    return x.expand(b.shape)


@lowers(aten.permute, view=True)
def permute(b: Builder, x: Array, dims: Sequence[int]) -> Array:
    return x.permute(dims)


@lowers(aten.transpose.int, aten.t, view=True)
def transpose(b: Builder, x: Array, first: int = 0, second: int = -1) -> Array:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return x.permute([swap.get(dim, dim) for dim in range(x.rank)])


@lowers(aten.slice.Tensor, view=True)
def slice_(b: Builder, x: Array, dim: int = 0, start: Index = None, end: Index = None, step: Index = 1) -> Array:
    first = slice_start(start, x.shape[dim])
    return narrow(x, dim, ix.minimum(first, x.shape[dim]) if b.shape[dim] == 0 else first, b.shape[dim], step)


@lowers(aten.narrow_copy)
def narrow_copy(b: Builder, x: Array, dim: int, start: Index, length: Index) -> Array:
    return narrow(x, dim, from_end(start, x.shape[dim]), length)


def select_at(x: Array, dim: int, position: Index) -> Array:
    shape = x.shape[:dim] + x.shape[dim + 1 :]
    own = own_indices(shape)
    return x.reindex(shape, (*own[:dim], position, *own[dim:]))


@lowers(aten.select.int, view=True)
def select(b: Builder, x: Array, dim: int, position: Index) -> Array:
    position, size = from_end(position, x.shape[dim]), x.shape[dim]
    if not ix.proves_within(position, size) and not ix.symbols(position) <= b.sizes.hints.keys():
        raise Unsupported("its position depends on data")
    return select_at(x, x.dim(dim), position)


@lowers(aten.unbind.int, view=True)
def unbind(b: Builder, x: Array, dim: int = 0) -> list[Array]:
    return [select_at(x, x.dim(dim), position) for position in range(len(b.traced))]


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes, view=True)
def split(b: Builder, x: Array, sizes: Any, dim: int = 0) -> list[Array]:
    lengths = [b.sizes(part.shape[dim]) for part in b.traced]
    return [narrow(x, dim, ix.add(*lengths[:k]), length) for k, length in enumerate(lengths)]


@lowers(aten.diagonal.default, view=True)
def diagonal(b: Builder, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    *others, position = own_indices(b.shape)
    moved = {
        x.dim(dim1): ix.add(position, ix.maximum(-offset, 0)),
        x.dim(dim2): ix.add(position, ix.maximum(offset, 0)),
    }
    return x.reindex(b.shape, [moved[dim] if dim in moved else others.pop(0) for dim in range(x.rank)])


@lowers(aten.unfold, view=True)
def unfold(b: Builder, x: Array, dim: int, size: Index, step: Index) -> Array:
    if not x.rank:
        return x.expand(b.shape)
    *own, within = own_indices(b.shape)
    return x.reindex(b.shape, replaced(own, x.dim(dim), ix.add(ix.mul(own[dim], step), within)))


# The `_copy` form of a view is the same index map, stored.
for _op, _lowering in list(LOWERINGS.items()):
    _name, _, _overload = _op.__name__.partition(".")
    if _lowering.is_view and hasattr(aten, f"{_name}_copy") and _name != "lift_fresh":
        _copy = getattr(aten, f"{_name}_copy")
        lowers(getattr(_copy, _overload) if _overload else _copy)(_lowering.function)
