"""Lowerings for pooling and patches, in two and three dimensions. A window is a reduction over extra axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, as_array, guarded, in_range, index_array, position_dtype, where, within
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import highest, lowest
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder, position
from refcompiler.lower.registry import Unsupported, aten, lowers


class Windows(NamedTuple):
    """For each element of a result, the elements of a source that it covers."""

    domain: Shape  # the result's shape, and then the window's
    at: list[Index]  # in the source
    inside: Array  # false in the padding
    dims: range  # the window's axes

    def read(self, x: Array, padding: Any) -> Array:
        return guarded(self.inside, x.reindex(self.domain, self.at), padding).expand(self.domain)


def _per_dim(n: int, *settings: Any) -> list[Sequence[Index]]:
    """The kernel size, the stride and further settings, each for all n dimensions. The stride defaults to the size."""
    lists = [list(x) if isinstance(x, list | tuple) else [x] for x in settings]
    return [(x or lists[0]) * (n // len(x or lists[0])) for x in lists]


def _windows(
    source: Shape, result: Shape, sizes: Sequence[Index], starts: Sequence[Index], steps: Sequence[Index]
) -> Windows:
    n, domain = len(sizes), (*result, *sizes)
    offsets = own_indices(domain)[-n:]
    at = [ix.add(start, ix.mul(offset, step)) for start, offset, step in zip(starts, offsets, steps, strict=True)]
    inside = within(domain, at, source[-n:])
    return Windows(domain, [*own_indices(result)[:-n], *at], inside, range(len(result), len(domain)))


def _starts(result: Shape, strides: Sequence[Index], pads: Sequence[Index]) -> list[Index]:
    return list(map(ix.sub, map(ix.mul, own_indices(result)[-len(pads) :], strides), pads))


def _adaptive(n: int, source: Shape, result: Shape) -> tuple[Windows, Array]:
    """The windows, and how many elements each has."""
    if 0 in result:
        raise Unsupported("its result is empty")
    spans = list(zip(own_indices(result)[-n:], source[-n:], result[-n:], strict=True))
    starts = [ix.floordiv(ix.mul(i, size), parts, result) for i, size, parts in spans]
    ends = [ix.floordiv(ix.add(ix.mul(ix.add(i, 1), size), parts, -1), parts, result) for i, size, parts in spans]
    sizes = [ix.exact_div(size, parts) or ix.add(ix.ceildiv(size, parts), 1) for _, size, parts in spans]
    windows = _windows(source, result, sizes, starts, [1] * n)
    inside = within(windows.domain, windows.at[-n:], ends)
    lengths = [index_array(result, ix.sub(end, start)) for start, end in zip(starts, ends, strict=True)]
    return windows._replace(inside=inside), functools.reduce(Array.__mul__, lengths)


def _largest(b: Builder, x: Array, windows: Windows) -> list[Array]:
    plane = x.shape[-len(windows.dims) :]
    values, dtype = windows.read(x.widen(), lowest(x.widen().dtype)), position_dtype(ix.mul(*plane))
    place = index_array(windows.domain, ix.flatten(windows.at[-len(plane) :], ix.dense_strides(plane)), dtype)
    # Eager takes the first of equal numbers but the last NaN. Complementing a position reverses the order.
    state = [values, where(windows.inside, where(values.ne(values), ~place, place), highest(dtype))]
    found = b.reduce_state("argmax", state, windows.dims)[1]
    return [b.reduce("max", values, windows.dims), found.max(~found)]


def _max_pool(
    n: int, b: Builder, x: Array, size: Any, stride: Any = (), pad: Any = 0, dilation: Any = 1, *_: Any
) -> Any:
    sizes, strides, pads, dilations = _per_dim(n, size, stride, pad, dilation)
    return _largest(b, x, _windows(x.shape, b.shape, sizes, _starts(b.shape, strides, pads), dilations))


def _max_pool_backward(n: int, b: Builder, g: Array, x: Array, *settings: Any) -> Array:
    plane = x.shape[-n:]
    place, valid = position(b, settings[-1], ix.mul(*plane))
    at = [*own_indices(g.shape)[:-n], *ix.unflatten(place, plane)]
    return b.scatter(as_array(0, g.widen().dtype).expand(x.shape), at, g, "sum", valid)


def _average_settings(
    n: int, source: Shape, result: Shape, size: Any, stride: Any = (), pad: Any = 0, *flags: Any
) -> tuple[Sequence[Index], Sequence[Index], Sequence[Index], Array]:
    """The sizes, strides and paddings, and what each window's sum is divided by."""
    sizes, strides, pads = _per_dim(n, size, stride, pad)
    defaults: tuple[Any, ...] = (False, True, None)
    _, counts_padding, override = flags + defaults[len(flags) :]
    divisor = as_array(override or 1, torch.int64)
    for start, length, extent, margin in zip(_starts(result, strides, pads), sizes, source[-n:], pads, strict=True):
        margin = margin if counts_padding else 0
        end = ix.minimum(ix.add(start, length), ix.add(extent, margin), result)
        covered = ix.sub(end, ix.maximum(start, ix.mul(margin, -1), result))
        divisor = divisor if override else divisor * index_array(result, covered)
    return sizes, strides, pads, divisor


def _avg_pool(n: int, b: Builder, x: Array, *settings: Any) -> Array:
    if not x.dtype.is_floating_point:
        raise Unsupported("a mean of integers")
    sizes, strides, pads, divisor = _average_settings(n, x.shape, b.shape, *settings)
    return _average(b, x, _windows(x.shape, b.shape, sizes, _starts(b.shape, strides, pads), [1] * n), divisor)


def _average(b: Builder, x: Array, windows: Windows, divisor: Array) -> Array:
    total = b.reduce("sum", windows.read(x.widen(), 0), windows.dims).reshape(b.shape)
    return total / divisor.to(total.dtype)


def _avg_pool_backward(n: int, b: Builder, g: Array, x: Array, *settings: Any) -> Array:
    """Each input gathers from the few windows that cover it, counting back from the last."""
    sizes, strides, pads, divisor = _average_settings(n, x.shape, g.shape, *settings)
    padded = list(map(ix.add, own_indices(x.shape)[-n:], pads))
    last = [ix.floordiv(i, stride, x.shape) for i, stride in zip(padded, strides, strict=True)]
    windows = _windows(g.shape, x.shape, list(map(ix.ceildiv, sizes, strides)), last, [-1] * n)
    inside = windows.inside
    for i, stride, size, back in zip(padded, strides, sizes, own_indices(windows.domain)[-n:], strict=True):
        inside = inside & in_range(windows.domain, ix.add(ix.mod(i, stride, x.shape), ix.mul(back, stride)), size)
    shares = g.widen() / divisor.to(g.widen().dtype)
    return b.reduce("sum", windows._replace(inside=inside).read(shares, 0), windows.dims)


def _adaptive_avg_pool(n: int, b: Builder, x: Array, size: Shape) -> Array:
    return _average(b, x, *_adaptive(n, x.shape, b.shape))


def _adaptive_avg_pool_backward(n: int, b: Builder, g: Array, x: Array) -> Array:
    windows, divisor = _adaptive(n, x.shape, g.shape)
    shares = (g.widen() / divisor.to(g.widen().dtype)).reindex(windows.domain, own_indices(g.shape))
    return b.scatter(as_array(0, shares.dtype).expand(x.shape), windows.at, shares, "sum", windows.inside)


def _adaptive_max_pool(n: int, b: Builder, x: Array, size: Shape) -> list[Array]:
    return _largest(b, x, _adaptive(n, x.shape, b.shape)[0])


def _patches(image: Shape, size: Any, dilation: Any, pad: Any, stride: Any) -> tuple[Windows, Shape]:
    """The windows of `im2col`, and the order of their axes in its result."""
    sizes, strides, pads, dilations = _per_dim(2, size, stride, pad, dilation)
    spans = [ix.add(ix.mul(d, ix.add(k, -1)), 1) for k, d in zip(sizes, dilations, strict=True)]
    slack = [ix.sub(ix.add(extent, p, p), span) for extent, p, span in zip(image[-2:], pads, spans, strict=True)]
    result = (*image[:-2], *(ix.add(ix.floordiv(room, s), 1) for room, s in zip(slack, strides, strict=True)))
    n = len(image) - 2
    order = (*range(n), n + 2, n + 3, n, n + 1)
    return _windows(image, result, sizes, _starts(result, strides, pads), dilations), order


@lowers(aten.im2col)
def im2col(b: Builder, x: Array, *settings: Any) -> Array:
    windows, order = _patches(x.shape, *settings)
    return windows.read(x, 0).permute(order).reshape(b.shape)


@lowers(aten.col2im)
def col2im(b: Builder, columns: Array, image: Shape, *settings: Any) -> Array:
    if not b.dtype.is_floating_point:
        raise Unsupported(f"it adds up {b.dtype}")
    windows, order = _patches(b.shape, *settings)
    patches = columns.widen().reshape([windows.domain[dim] for dim in order]).permute(order)
    return b.scatter(as_array(0, patches.dtype).expand(b.shape), windows.at, patches, "sum", windows.inside)


_POOLS: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
}
for _name, _lowering in _POOLS.items():
    for _n in (2, 3):
        lowers(getattr(aten, _name.format(_n)))(functools.partial(_lowering, _n))
