"""Lowerings for sort and median of short rows. They compare integer keys, and none branches on data."""

from __future__ import annotations

import functools

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import (
    Array,
    as_array,
    index_array,
    non_negative,
    tree_sum,
    where,
)
from refcompiler.ir.ops import highest
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import narrow

_LONGEST_SORTED = 32  # each element is compared with every other


def sort_keys(x: Array, descending: bool) -> Array:
    """Integers in the order of eager's sort: NaN is the largest, and the two zeros are equal."""
    x = x.widen()
    dtype = torch.int64 if x.dtype.itemsize == 8 else torch.int32
    if x.dtype.is_floating_point:
        size = Array(x.shape, ex.Bitcast(x.expr, dtype)) & highest(dtype)
        x = where(x.ne(x), highest(dtype), where(x < 0, -size, size))
    return ~x.to(dtype) if descending else x.to(dtype)


def row_length(x: Array, dim: int, longest: int) -> int:
    if not x.rank or type(length := x.shape[dim]) is not int or length > longest:
        raise Unsupported(f"its rows may be longer than {longest}")
    return length


@functools.cache
def _host_sort_is_stable(length: int) -> bool:
    """The C++ library sorts short rows by insertion, which is stable. Which rows are short is up to that library."""
    rows = torch.randint(3, (64, length), generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.equal(rows.argsort(), rows.argsort(stable=True))


@lowers(aten.sort.default, aten.sort.stable)
def sort(b: Builder, x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> list[Array]:
    """An element's rank is how many come before it. Each place then takes the element that has its rank."""
    length = row_length(x, dim := x.dim(dim), _LONGEST_SORTED)
    is_stable = stable or (b.target.eager.sorts_on_host and _host_sort_is_stable(length))
    if 1 in b.used and not (is_stable or b.options.numerics == "fast"):
        raise Unsupported("the order of equal elements is up to the library")
    # CUDA's stable sort goes by the bits, so it puts a NaN first if its sign bit is set.
    if stable and x.dtype.is_floating_point and not (b.target.eager.sorts_on_host or b.options.numerics == "fast"):
        raise Unsupported("the place of a NaN is up to the library")
    place = index_array(x.shape, pg.own_indices(x.shape)[dim], torch.int32)
    return _with_rank(b, x, dim, place, descending)


def _with_rank(b: Builder, x: Array, dim: int, place: Array, descending: bool = False) -> list[Array]:
    """The element that a stable sort puts in that place, and its position."""
    keys, own, length = sort_keys(x, descending), pg.own_indices(x.shape)[dim], row_length(x, dim, _LONGEST_SORTED)
    before = (
        where(non_negative(x.shape, ix.sub(own, k + 1)), other <= keys, other < keys).to(torch.int32)
        for k, other in enumerate(narrow(keys, dim, k, 1) for k in range(length))
    )
    ranks = b.store(tree_sum(list(before)))
    picks = [narrow(ranks, dim, k, 1).eq(place) for k in range(length)]
    values = _chosen(picks, [narrow(x, dim, k, 1) for k in range(length)])[1]
    return [values, _chosen(picks, [as_array(k, torch.int32) for k in range(length)])[1]]


def _median(
    skips_nan: bool, b: Builder, x: Array, dim: int | None = None, keepdim: bool = False
) -> Array | list[Array]:
    """The lower of the middle two. NaNs are sorted last, and the first is the median unless they are skipped."""
    if dim is None or not x.rank:
        found = _median(skips_nan, b, x.reshape([x.numel]), 0)
        return found[0] if dim is None else found
    length, dim = row_length(x, dim, _LONGEST_SORTED), x.dim(dim)
    # On the host, eager orders equal numbers by position, but not NaNs.
    if 1 in b.used and b.options.numerics == "eager" and (skips_nan or not b.target.eager.sorts_on_host):
        raise Unsupported("the order of equal elements is up to the library")
    numbers = b.reduce("sum", (x.widen() == x.widen()).to(torch.int32), dim)
    place = (numbers - 1).max(0) >> 1 if skips_nan else where(numbers < length, numbers, (length - 1) // 2)
    return [y.reshape(b.shape) for y in _with_rank(b, x, dim, place)]


lowers(aten.median.default, aten.median.dim)(functools.partial(_median, False))
lowers(aten.nanmedian.default, aten.nanmedian.dim)(functools.partial(_median, True))


def _chosen(picks: list[Array], choices: list[Array]) -> tuple[Array, Array]:
    """Whether any is picked, and the one that is."""
    if not (middle := len(picks) // 2):
        return picks[0], choices[0]
    early, first = _chosen(picks[:middle], choices[:middle])
    late, second = _chosen(picks[middle:], choices[middle:])
    return early | late, where(early, first, second)
