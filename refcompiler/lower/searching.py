"""Lowerings that find positions from values: binary search, membership, and ranking the elements of a mask."""

from __future__ import annotations

from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.program import own_indices
from refcompiler.lower.array import Array, Operand, as_array, index_array, position_dtype, where
from refcompiler.lower.builder import Builder
from refcompiler.lower.indexing import position, trusted
from refcompiler.lower.promotion import common_dtype, promote
from refcompiler.lower.registry import Unsupported, aten, lowers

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
    """Makes eager's own probes, so that it gives eager's answer on a sequence with NaN, too."""
    if type(length := ordered.shape[-1]) is not int:
        raise Unsupported("the number of probes depends on a size")
    dtype, shape = common_dtype(ordered, x), b.shape
    x, row = promote(x, dtype).expand(shape), own_indices(shape)[: ordered.rank - 1]
    low, high = (as_array(bound, position_dtype(2 * length)).expand(shape) for bound in (0, length))
    for probe in range(1, length.bit_length() + 1):
        middle = (low + high) >> 1
        at = trusted(middle.min(length - 1), length)
        if sorter is not None:
            at = position(b, sorter.reindex(shape, [*row, at]), length)[0]
        found = promote(ordered.reindex(shape, [*row, at]), dtype)
        beyond = (low < high) & ~(found > x if right or side == "right" else found >= x)
        low, high = where(beyond, middle + 1, low), where(beyond, high, middle)
        if probe % _PROBES_PER_STEP == 0:
            low, high = b.store(low), b.store(high)
    return low


lowers(aten.bucketize)(lambda b, x, boundaries, **options: searchsorted(b, boundaries, x, **options))


@lowers(aten.isin)
def isin(b: Builder, x: Operand, candidates: Operand, *, assume_unique: bool = False, invert: bool = False) -> Array:
    dtype = common_dtype(x, candidates)
    x, candidates = promote(x, dtype), promote(candidates, dtype)
    if not ix.proves_le(candidates.numel, _LONGEST_SCANNED):
        raise Unsupported(f"it may look among more than {_LONGEST_SCANNED} values")
    matches = x.placed(range(x.rank), x.rank + 1).eq(candidates.reshape([candidates.numel]))
    found = b.reduce("max", matches, [x.rank])
    return ~found if invert else found


def _ranks(b: Builder, mask: Array) -> Array:
    """For each element, how many are set before it in row-major order, if it is set itself."""
    flat = mask.reshape([mask.numel]).to(position_dtype(mask.numel))
    return (b.scan("sum", [flat], 0)[0] - 1).reshape(mask.shape)


@lowers(aten.masked_scatter)
def masked_scatter(b: Builder, x: Array, mask: Array, source: Array) -> Array:
    mask = mask.expand(b.shape)
    at, _ = position(b, _ranks(b, mask), source.numel, ignored=~mask)
    return where(mask, source.reshape([source.numel]).reindex(b.shape, [at]), x)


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
