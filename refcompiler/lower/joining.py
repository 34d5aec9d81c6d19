"""Lowerings that rearrange or join tensors by position: cat, pad, flip, roll, repeat, and writes into a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcompiler.ir import index as ix
from refcompiler.ir.array import (
    Array,
    Operand,
    ShapeError,
    as_array,
    from_end,
    guarded,
    in_range,
    non_negative,
    replaced,
    within,
)
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder
from refcompiler.lower.promotion import fitted
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import narrow, slice_start

_MOST_PARTS = 48  # every part is a kernel argument and a branch
_TO_THE_END = 2**63 - 1


def concatenate(parts: Sequence[Array], dim: int) -> Array:
    dim = parts[0].dim(dim)
    if any((part.rank, part.dtype) != (parts[0].rank, parts[0].dtype) for part in parts):
        raise ShapeError("the arrays to join differ in rank or dtype")
    parts = [part.expand(replaced(parts[0].shape, dim, part.shape[dim])) for part in parts]
    shape = replaced(parts[0].shape, dim, ix.add(*(part.shape[dim] for part in parts)))
    position = own_indices(shape)[dim]
    starts = [ix.add(*(part.shape[dim] for part in parts[:k])) for k in range(len(parts))]

    def search(low: int, high: int) -> Array:
        if high - low == 1:
            return parts[low].along(dim, shape[dim], ix.sub(position, starts[low]))
        middle = (low + high) // 2
        return guarded(non_negative(shape, ix.sub(position, starts[middle])), search(middle, high), search(low, middle))

    return search(0, len(parts))


@lowers(aten.cat, empty=True)
def cat(b: Builder, parts: Sequence[Array], dim: int = 0) -> Array | None:
    parts = [part.to(b.dtype) for part in parts if 0 not in part.shape]
    if len(parts) > _MOST_PARTS:
        raise Unsupported(f"it joins more than {_MOST_PARTS} tensors")
    return concatenate(parts, dim) if parts else None


@lowers(aten.stack)
def stack(b: Builder, parts: Sequence[Array], dim: int = 0) -> Array | None:
    return cat(b, [part.reshape(replaced(b.shape, dim % len(b.shape), 1)) for part in parts], dim)


@lowers(aten.flip)
def flip(b: Builder, x: Array, dims: Sequence[int]) -> Array:
    flipped = {x.dim(dim) for dim in dims}
    pairs = enumerate(zip(x.shape, own_indices(x.shape), strict=True))
    return x.reindex(x.shape, [ix.sub(ix.add(size, -1), i) if dim in flipped else i for dim, (size, i) in pairs])


@lowers(aten.roll)
def roll(b: Builder, x: Array, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Array:
    if not dims:
        return roll(b, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, map(x.dim, dims), strict=True):
        if not ix.proves_le(1, size := x.shape[dim]):
            raise Unsupported("the dimension may be empty")
        tail = ix.mod(shift, size)
        x = concatenate([narrow(x, dim, ix.sub(size, tail), tail), narrow(x, dim, 0, ix.sub(size, tail))], dim)
    return x


@lowers(aten.repeat)
def repeat(b: Builder, x: Array, repeats: Shape) -> Array:
    own = own_indices(b.shape)[len(repeats) - x.rank :]
    return x.reindex(b.shape, [ix.mod(i, size, b.shape) for i, size in zip(own, x.shape, strict=True)])


# Padding


def _unpadded(shape: Shape, padding: Sequence[Index]) -> list[Index]:
    """Each position of a padded tensor as one in the original, where it may be out of range."""
    before = [0] * (len(shape) - len(padding) // 2) + list(padding[-2::-2])
    return list(map(ix.sub, own_indices(shape), before))


@lowers(aten.constant_pad_nd, empty=True)
def constant_pad(b: Builder, x: Array, padding: Sequence[Index], value: Operand = 0) -> Array:
    if 0 in x.shape:
        return fitted(value, b.dtype)
    at = _unpadded(b.shape, padding)
    return guarded(within(b.shape, at, x.shape), x.reindex(b.shape, at), fitted(value, b.dtype))


def _reflect(i: Index, last: Index, extents: Shape) -> Index:
    i = ix.maximum(i, ix.mul(i, -1), extents)
    return ix.minimum(i, ix.sub(ix.mul(last, 2), i), extents)


def _replicate(i: Index, last: Index, extents: Shape) -> Index:
    return ix.minimum(ix.maximum(i, 0, extents), last, extents)


def _register_edge_padding(name: str, fold: Callable[[Index, Index, Shape], Index]) -> None:
    def source(padded: Shape, original: Shape, padding: Sequence[Index]) -> list[Index]:
        return [fold(i, ix.add(size, -1), padded) for i, size in zip(_unpadded(padded, padding), original, strict=True)]

    @lowers(*(getattr(aten, f"{name}_pad{n}d") for n in (1, 2, 3)))
    def forward(b: Builder, x: Array, padding: Sequence[Index]) -> Array:
        return x.reindex(b.shape, source(b.shape, x.shape, padding))

    @lowers(*(getattr(aten, f"{name}_pad{n}d_backward") for n in (1, 2, 3)))
    def backward(b: Builder, g: Array, x: Array, padding: Sequence[Index]) -> Array:
        zeros = as_array(0, g.widen().dtype).expand(x.shape)
        return b.scatter(zeros, source(g.shape, x.shape, padding), g, "sum")


_register_edge_padding("reflection", _reflect)
_register_edge_padding("replication", _replicate)


# Writes into a view, as functionalization and the gradients of views express them


def _overwrite(b: Builder, base: Array, part: Array, dim: int, start: Index, step: Index = 1) -> Array:
    part = part.to(base.dtype)
    if 0 in part.shape:
        return base
    if b.updates_input:
        own = own_indices(part.shape)
        return b.scatter(base, replaced(own, dim, ix.add(start, ix.mul(own[dim], step))), part)
    distance = ix.sub(own_indices(base.shape)[dim], start)
    position = ix.floordiv(distance, step, base.shape)
    inside = within(base.shape, [position, ix.mod(distance, step, base.shape)], [part.shape[dim], 1])
    return guarded(inside, part.along(dim, base.shape[dim], position), base)


@lowers(aten.slice_scatter, empty=True)
def slice_scatter(
    b: Builder, base: Array, part: Array, dim: int = 0, start: Index = None, end: Index = None, step: Index = 1
) -> Array:
    dim, size = base.dim(dim), base.shape[dim]
    start, end = slice_start(start, size), size if end is None or end == _TO_THE_END else from_end(end, size)
    length = ix.maximum(ix.ceildiv(ix.sub(ix.minimum(end, size), start), step), 0)
    return _overwrite(b, base, part.expand(replaced(base.shape, dim, length)), dim, start, step)


@lowers(aten.select_scatter)
def select_scatter(b: Builder, base: Array, part: Array, dim: int, position: Index) -> Array:
    dim, position = base.dim(dim), from_end(position, base.shape[dim])
    if not ix.proves_within(position, base.shape[dim]) and not ix.symbols(position) <= b.sizes.hints.keys():
        raise Unsupported("its position depends on data")
    return _overwrite(b, base, part.reshape(replaced(base.shape, dim, 1)), dim, position)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(b: Builder, base: Array, part: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    own, dims = own_indices(base.shape), (base.dim(dim1), base.dim(dim2))
    row, column = own[dim1], own[dim2]
    at = [*(i for dim, i in enumerate(own) if dim not in dims), row if offset >= 0 else column]
    on_diagonal = in_range(base.shape, ix.sub(ix.sub(column, row), offset), 1)
    return guarded(on_diagonal, part.to(base.dtype).reindex(base.shape, at), base)


def _zeros(b: Builder) -> Array:
    return as_array(0, b.dtype).expand(b.shape)


lowers(aten.slice_backward, empty=True)(lambda b, g, sizes, *where: slice_scatter(b, _zeros(b), g, *where))
lowers(aten.select_backward)(lambda b, g, sizes, *where: select_scatter(b, _zeros(b), g, *where))
lowers(aten.diagonal_backward)(lambda b, g, sizes, *where: diagonal_scatter(b, _zeros(b), g, *where))
lowers(aten.diag_embed)(lambda b, x, offset=0, dim1=-2, dim2=-1: diagonal_scatter(b, _zeros(b), x, offset, dim1, dim2))


@lowers(aten.unfold_backward)
def unfold_backward(b: Builder, g: Array, sizes: Shape, dim: int, size: Index, step: Index) -> Array:
    if not b.shape:
        return g
    # PyTorch's own definition of istft counts on the gradient being broadcast.
    g = g.expand((*replaced(b.shape, dim % len(b.shape), g.shape[:-1][dim]), size))
    *own, within = own_indices(g.shape)
    at = replaced(own, dim % len(own), ix.add(ix.mul(own[dim], step), within))
    return b.scatter(_zeros(b).widen(), at, g, "sum")
