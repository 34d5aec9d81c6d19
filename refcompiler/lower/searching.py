"""Lowerings that find positions from values: binary search, membership, binning, and ranking within a mask."""

from __future__ import annotations

import math
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, as_array, checked, index_array, position_dtype, replaced, where
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import Fault
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder, position, trusted
from refcompiler.lower.promotion import common_dtype, promote
from refcompiler.lower.registry import Unsupported, aten, expect, lowers
from refcompiler.lower.views import narrow

_LONGEST_SCANNED = 32  # candidates that `isin` compares one by one. With more, the library's sort wins.
_PROBES_PER_STEP = 4  # a probe's address holds all the earlier ones, so the bounds get a step now and then


@lowers(aten.searchsorted)
def searchsorted(
    b: Builder,
    ordered: Array,
    x: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
    **_: Any,
) -> Array:
    expect(ordered.rank == 1 or (isinstance(x, Array) and ordered.rank > 1 and ordered.shape[:-1] == x.shape[:-1]))
    expect(side in (None, "right") or (side == "left" and not right))
    expect(sorter is None or (sorter.shape == ordered.shape and sorter.dtype == torch.int64))
    return _search(b, ordered, x, right or side == "right", sorter)


def _search(b: Builder, ordered: Array, x: Operand, right: bool, sorter: Array | None = None) -> Array:
    """Makes eager's own probes, so that it gives eager's answer on a sequence with NaN, too."""
    if type(length := ordered.shape[-1]) is not int:
        raise Unsupported("the number of probes depends on a size")
    dtype, shape = common_dtype(ordered, x), x.shape if isinstance(x, Array) else ()
    x, row = promote(x, dtype), own_indices(shape)[: ordered.rank - 1]
    low, high = (as_array(bound, position_dtype(2 * length)).expand(shape) for bound in (0, length))
    for probe in range(1, length.bit_length() + 1):
        middle = (low + high) >> 1
        at = trusted(middle.min(length - 1), length)
        if sorter is not None:
            at = position(b, sorter.reindex(shape, [*row, at]), length)[0]
        found = promote(ordered.reindex(shape, [*row, at]), dtype)
        beyond = (low < high) & ~(found > x if right else found >= x)
        low, high = where(beyond, middle + 1, low), where(beyond, high, middle)
        if probe % _PROBES_PER_STEP == 0:
            low, high = b.store(low), b.store(high)
    return low


@lowers(aten.bucketize)
def bucketize(b: Builder, x: Operand, boundaries: Array, *, right: bool = False, **_: Any) -> Array:
    expect(boundaries.rank == 1)
    return _search(b, boundaries, x, right)


@lowers(aten.isin)
def isin(b: Builder, x: Operand, candidates: Operand, *, assume_unique: bool = False, invert: bool = False) -> Array:
    dtype = common_dtype(x, candidates)
    expect(all(common_dtype(operand) != torch.bool for operand in (x, candidates)))
    x, candidates = promote(x, dtype), promote(candidates, dtype)
    if not ix.proves_le(candidates.numel, _LONGEST_SCANNED):
        raise Unsupported(f"it may look among more than {_LONGEST_SCANNED} values")
    matches = x.placed(range(x.rank), x.rank + 1).eq(candidates.reshape([candidates.numel]))
    found = b.reduce("max", matches, [x.rank])
    return ~found if invert else found


def _ranks(b: Builder, mask: Array) -> Array:
    """For each element, how many are set before it in row-major order, if it is set itself."""
    flat = mask.reshape([mask.numel]).to(position_dtype(mask.numel))
    return (b.scan("sum", flat, 0) - 1).reshape(mask.shape)


@lowers(aten.masked_scatter)
def masked_scatter(b: Builder, x: Array, mask: Array, source: Array) -> Array:
    expect(mask.dtype == torch.bool and source.dtype == x.dtype)
    mask = mask.expand(b.shape)
    at, _ = position(b, _ranks(b, mask), source.numel, ignored=~mask)
    return where(mask, source.reshape([source.numel]).reindex(b.shape, [at]), x)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(b: Builder, g: Array, mask: Array, sizes: ix.Shape) -> Array:
    mask, size = mask.expand(g.shape), ix.mul(*b.shape)
    at, taken = position(b, _ranks(b, mask), size, ignored=~mask)
    return b.scatter(as_array(0, g.dtype).expand([size]), [at], g, None, taken).reshape(b.shape)


@lowers(aten.nonzero_static)
def nonzero_static(b: Builder, x: Array, *, size: ix.Index, fill_value: int = -1) -> Array | None:
    if 0 in b.shape:
        return None
    mask, result = x.to(torch.bool), as_array(fill_value, torch.int64).expand(b.shape)
    ranks = _ranks(b, mask)
    row, kept = position(b, ranks, size, ignored=~mask | (ranks >= size))
    for dim, coordinate in enumerate(own_indices(x.shape)):
        result = b.scatter(result, [row, dim], index_array(x.shape, coordinate), None, kept)
    return result


@lowers(aten.histc, empty=True)
def histc(b: Builder, x: Array, bins: int = 100, low: Operand = 0, high: Operand = 0) -> Array:
    if not x.dtype.is_floating_point or ix.is_symbolic(low) or ix.is_symbolic(high) or not 0 <= high - low < math.inf:
        raise Unsupported("it counts integers, or its range is not a constant interval")
    if 0 in x.shape:
        return as_array(0, b.dtype)
    x = x.reshape([x.numel]).widen()
    first, last = (as_array(low, x.dtype), as_array(high, x.dtype))
    if low == high:
        first, last = b.reduce("min", x, [0]), b.reduce("max", x, [0])
        first = checked((abs(first) < math.inf) & (abs(last) < math.inf), first, 0, Fault.DOMAIN)
        first, last = (b.store(where(first.eq(last), end + way, end)) for end, way in ((first, -1), (last, 1)))
    inside = (x >= first) & (x <= last)
    place = (x - first) * bins / (last - first)
    at = trusted(where(inside & (place >= 0), place.min(bins), 0).to(torch.int64).min(ix.add(bins, -1)), bins)
    return b.scatter(as_array(0, x.dtype).expand(b.shape), [at], as_array(1, x.dtype).expand(x.shape), "sum", inside)


@lowers(aten.segment_reduce)
def segment_reduce(
    b: Builder, x: Array, how: str, *, lengths: Any = None, offsets: Any = None, initial: Operand = None, **options: Any
) -> Array:
    """Each row finds its segment by searching their ends, and is then scattered there."""
    given = lengths if offsets is None else offsets
    expect(given is not None and x.dtype.is_floating_point and x.dim(options.get("axis", 0)) == given.rank - 1)
    expect(given.shape[:-1] == x.shape[: given.rank - 1])
    dim, given = given.rank - 1, given.to(torch.int64)
    count, rows = b.shape[dim], x.shape[: dim + 1]
    if offsets is None:
        ends = b.scan("sum", given, dim)
        if not options.get("unsafe"):
            is_whole = (given >= 0) & narrow(ends, dim, ix.add(count, -1), 1).eq(x.shape[dim])
            ends = b.store(checked(is_whole, ends, 0, Fault.DOMAIN))
        starts = ends - given
    else:
        starts, ends = narrow(given, dim, 0, count), narrow(given, dim, 1, count)
    row = index_array(rows, own_indices(rows)[dim])
    segment = b.store(where(row >= narrow(starts, dim, 0, 1), _search(b, ends, row, right=True), count))
    segment = segment.placed(range(dim + 1), x.rank).expand(x.shape)
    at, valid = position(b, segment, count, ignored=segment >= count)
    combiner = Combiner("sum" if how == "mean" else how.removeprefix("a"), (x.widen().dtype,))
    start = Array((), combiner.identity[0]) if initial is None else as_array(initial, x.widen().dtype)
    total = b.scatter(start.expand(b.shape), replaced(own_indices(x.shape), dim, at), x, combiner.name, valid)
    if how != "mean":
        return total
    sizes = (ends - starts).placed(range(dim + 1), x.rank).to(total.dtype)
    return total / (sizes if initial is None else sizes.max(1))
