"""Lowerings for `interpolate` and its gradients: nearest, linear and cubic, in one to three dimensions.

Along each dimension, a result takes a few taps of its source. Their places and weights are the same for every row, so
for a CPU they stand in small tables. It resizes one dimension at a time, which keeps each pass's loads in whole
vectors. A GPU computes them once for each row and column of a tile, which costs no more than loading them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, as_array, floor, index_array, position_dtype, replaced
from refcompiler.ir.index import Index
from refcompiler.ir.program import own_indices, symbols_in
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.joining import concatenate
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.sampling import cubic
from refcompiler.lower.views import select_at


class Resize(NamedTuple):
    """What happens along one dimension."""

    dim: int
    old: Index
    new: Index
    repeats: int | None  # how often each element is repeated, if that is all
    places: Sequence[Array] = ()  # for each tap, over the new size
    weights: Sequence[Array] = ()  # likewise, or none for the nearest element


def _refuse_odd_sizes(b: Builder, old: Index, new: Index, scale: float | None) -> None:
    """Where a size stays or doubles by rounding alone, some of eager's kernels ignore the scale. Tracing guards it."""
    if scale is None or scale <= 1 or float(scale).is_integer():
        return
    gaps = [ix.sub(new, ix.mul(old, k)) for k in (1, 2)]
    if not symbols_in(gaps) <= b.sizes.hints.keys() or not all(ix.estimate(gap, b.sizes.hints) for gap in gaps):
        raise Unsupported("its size stays or doubles by rounding, where eager's kernels differ")
    if symbols_in(gaps):
        b.check("{0} != 0 and {1} != 0", *gaps, message="a size now stays or doubles by rounding: use F.interpolate")


def _along(b: Builder, mode: str, dim: int, old: Index, new: Index, aligned: bool, scale: float | None) -> Resize:
    _refuse_odd_sizes(b, old, new, scale)
    is_nearest, factor = mode.startswith("nearest"), ix.exact_div(new, old)
    if (factor == 1 or (is_nearest and factor in (2, 4, 8))) and scale in (None, factor):
        return Resize(dim, old, new, factor)
    if is_nearest and b.dtype == torch.float64:
        raise Unsupported("eager's kernels find the nearest float64 element in different ways")
    dtype = torch.float64 if b.dtype == torch.float64 else torch.float32
    own, last = (
        index_array((new,), own_indices((new,))[0], position_dtype(new)).to(dtype),
        as_array(ix.sub(old, 1), dtype),
    )
    step = as_array(1 / scale, dtype) if scale and scale > 0 else as_array(old, dtype) / new
    source = last / as_array(ix.sub(new, 1), dtype).max(1) * own if aligned else step * (own + 0.5) - 0.5
    if is_nearest:
        places, weights = [floor(step * (own if mode == "nearest" else own + 0.5))], []
    else:
        source = source.max(0) if mode == "linear" else source
        first = floor(source).min(last)
        past = (source - first).max(0).min(1)
        if mode == "linear":
            places, weights = [first, first + 1], [1 - past, past]
        else:
            places = [first + k for k in range(-1, 3)]
            weights = [cubic(past - k if k < 1 else k - past, k in (0, 1))[0] for k in range(-1, 3)]
    # Clamped as integers, since a large size has no exact float.
    places = [place.to(position_dtype(old)).max(0).min(ix.sub(old, 1)) for place in places]
    return Resize(dim, old, new, None, places, weights)


def _resizes(b: Builder, mode: str, old: ix.Shape, new: ix.Shape, settings: Sequence[object]) -> list[Resize]:
    """In the order that leaves the least for the pass along the last dimension, which has to turn its rows."""
    is_nearest = mode.startswith("nearest")
    if not b.dtype.is_floating_point and not (is_nearest and b.dtype == torch.uint8):
        raise Unsupported("eager resizes integers with weights of its own, or not at all")
    aligned, *scales = (False, *settings) if is_nearest else settings
    scales += [None] * len(old)
    found = [_along(b, mode, dim, old[dim], new[dim], bool(aligned), scales[dim - 2]) for dim in range(2, len(old))]  # type: ignore[arg-type]
    grows = ix.estimate(ix.mul(*new), b.sizes.hints) > ix.estimate(ix.mul(*old), b.sizes.hints)
    return [each for each in (found[::-1] if grows else found) if each.repeats != 1]


def _resize(mode: str, b: Builder, x: Array, size: ix.Shape, *settings: object) -> Array:
    x, resizes = x.widen(), _resizes(b, mode, x.shape, b.shape, settings)
    in_passes = b.target.capabilities.cheap_kernels and b.result_strides[-1] == 1
    tabulate = b.store if b.target.capabilities.cheap_kernels else lambda taps: taps
    for each in resizes:
        shape = replaced(x.shape, each.dim, each.new)
        if each.repeats:
            x = x.along(each.dim, each.new, ix.floordiv(own_indices(shape)[each.dim], each.repeats, shape))
            continue
        places, weights = ([tabulate(t).placed([each.dim], x.rank) for t in table] for table in each[-2:])
        taps = [x.along(each.dim, each.new, trusted(place, each.old)) for place in places]
        x = functools.reduce(operator.add, map(operator.mul, taps, weights)) if weights else taps[0]
        x = b.store(x) if in_passes and each is not resizes[-1] else x
    return x


def _resize_backward(mode: str, b: Builder, g: Array, size: ix.Shape, input_size: ix.Shape, *settings: object) -> Array:
    g, order = g.widen(), b.order_of(b.traced[0])
    for each in reversed(_resizes(b, mode, b.shape, g.shape, settings)):
        dim, shape = each.dim, replaced(g.shape, each.dim, each.old)
        if each.repeats:
            groups = g.reshape((*shape[: dim + 1], each.repeats, *shape[dim + 1 :]))
            g = functools.reduce(operator.add, (select_at(groups, dim + 1, k) for k in range(each.repeats)))
            continue
        # The taps get a dimension of their own, after the one that is resized.
        rank, dims = g.rank + 1, [k for k in range(g.rank + 1) if k != dim + 1]
        places, *weights = (
            b.store(concatenate([t.placed([0], 2) for t in table], 1)).placed([dim, dim + 1], rank)
            for table in filter(None, each[-2:])
        )
        update = functools.reduce(operator.mul, weights, g.placed(dims, rank))
        at = replaced([own_indices(update.shape)[k] for k in dims], dim, trusted(places, each.old))
        g = b.scatter(as_array(0, g.dtype).expand(shape), at, update, "sum", strides=ix.dense_strides(shape, order))
    return g


_MODES = {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest-exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}
for _mode, _names in _MODES.items():
    for _name in _names.split():
        lowers(getattr(aten, _name).default)(functools.partial(_resize, _mode))
        lowers(getattr(aten, f"{_name}_backward").default)(functools.partial(_resize_backward, _mode))
