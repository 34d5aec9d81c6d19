"""Lowerings for grid sampling and its gradients, in two and three dimensions.

Sampling is separable: each dimension gives a few taps, and a result sums the input over every combination of them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from refcompiler.ir import index as ix
from refcompiler.ir.array import (
    ALWAYS,
    Array,
    apply,
    as_array,
    floor,
    guarded,
    in_range,
    position_dtype,
    trunc,
    where,
)
from refcompiler.ir.index import Index
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import select_at

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
_SHARPNESS = -0.75  # of Keys's cubic kernel


class Tap(NamedTuple):
    at: Index
    inside: Array
    weight: Array
    slope: Array  # of the weight, as the grid's coordinate moves


def _padded(x: Array, size: Index, padding: int, aligned: bool) -> tuple[Array, Array]:
    """A coordinate moved into the image, and its slope."""
    slope, last = as_array(1, x.dtype), as_array(ix.add(size, -1), x.dtype)
    if padding == REFLECTION:
        edge, period = (0, last * 2) if aligned else (-0.5, (last + 1) * 2)
        rest = abs(x - edge) - trunc(abs(x - edge) / period) * period
        slope = where((x < edge) ^ (rest > period - rest), -slope, slope)
        x = where(period.eq(0), 0, rest.min(period - rest) + edge)
    if padding != ZEROS:
        x, slope = where(x > 0, x, 0).min(last), where((x > 0) & (x < last), slope, 0)
    return x, slope


def cubic(distance: Array, near: bool) -> tuple[Array, Array]:
    """The kernel's value and slope."""
    a, d = _SHARPNESS, distance
    if near:
        return (d * (a + 2) - (a + 3)) * d * d + 1, (d * (3 * (a + 2)) - 2 * (a + 3)) * d
    return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a, (d * (3 * a) - 10 * a) * d + 8 * a


def _taps(b: Builder, x: Array, size: Index, mode: int, padding: int, aligned: bool) -> list[Tap]:
    """`x` runs from -1 to 1 across the image."""
    scale = as_array(ix.add(size, -1) if aligned else size, x.dtype) / 2
    x = (x + 1) * scale if aligned else (x + 1) * scale - 0.5
    x, slope = _padded(x, size, ZEROS if mode == CUBIC else padding, aligned)
    x, slope = b.store(x), slope * scale
    past = x - floor(x)
    if mode == NEAREST:
        parts = [(apply("round", x), as_array(1, x.dtype), as_array(0, x.dtype))]
    elif mode == LINEAR:
        parts = [(floor(x), 1 - past, -slope), (floor(x) + 1, past, slope)]
    else:
        kernels = {k: cubic(past - k if k < 1 else k - past, k in (0, 1)) for k in range(-1, 3)}
        parts = [
            (_padded(floor(x) + k, size, padding, aligned)[0], weight, change * (slope if k < 1 else -slope))
            for k, (weight, change) in kernels.items()
        ]
    taps = []
    for place, weight, change in parts:
        # Tested as floats, since NaN and huge numbers have no defined integer.
        inside = (place >= 0) & (place < size)
        at = b.store(where(inside, place, -1).to(position_dtype(size)))  # once for all the channels
        taps.append(Tap(trusted(at.max(0), size), at >= 0, b.store(weight), change))
    return taps


def _corners(b: Builder, x: Array, grid: Array, *settings: Any) -> Iterator[tuple[list[Index], Array, Sequence[Tap]]]:
    """Each combination of taps, with its position in `x` and whether that exists. The axes are the result's."""
    if x.dtype.itemsize < 4 or grid.dtype != x.dtype:
        raise Unsupported("its coordinates are of half precision, or of another dtype")
    n = x.rank - 2
    coordinates = [select_at(grid, n + 1, n - 1 - dim).placed([0, *range(2, n + 2)], n + 2) for dim in range(n)]
    per_dim = [_taps(b, coordinate, size, *settings) for coordinate, size in zip(coordinates, x.shape[2:], strict=True)]
    for taps in itertools.product(*per_dim):
        inside = functools.reduce(Array.__and__, (tap.inside for tap in taps), ALWAYS)
        yield [*own_indices(x.shape)[:2], *(tap.at for tap in taps)], inside, taps


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(b: Builder, x: Array, grid: Array, *settings: Any) -> Array:
    terms = (
        where(inside, x.reindex(b.shape, at), 0) * math.prod(tap.weight for tap in taps)
        for at, inside, taps in _corners(b, x, grid, *settings)
    )
    return functools.reduce(Array.__add__, terms)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(b: Builder, g: Array, x: Array, grid: Array, *settings: Any) -> list[Array]:
    n, dx = x.rank - 2, as_array(0, x.dtype).expand(x.shape)
    slopes = [as_array(0, x.dtype)] * n
    for at, inside, taps in _corners(b, x, grid, *settings[:3]):
        dx = b.scatter(dx, at, g * math.prod(tap.weight for tap in taps), "sum", inside)
        value = where(inside, x.reindex(g.shape, at), 0)
        for dim in range(n):
            factors = (tap.slope if d == dim else tap.weight for d, tap in enumerate(taps))
            slopes[dim] = slopes[dim] + value * math.prod(factors)
    dgrid = as_array(0, x.dtype)
    for dim, slope in enumerate(slopes):
        total = b.reduce("sum", g * slope, [1]).permute([0, *range(2, n + 2), 1])
        dgrid = guarded(in_range(grid.shape, ix.sub(own_indices(grid.shape)[-1], n - 1 - dim), 1), total, dgrid)
    return [dx, dgrid]
