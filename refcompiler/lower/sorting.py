"""Lowerings for sort, median and top-k. Those of short rows compare integer keys, and none branches on data."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, as_array, guarded, in_range, index_array, non_negative, replaced, tree_sum, where
from refcompiler.ir.ops import FLOATS, highest, lowest
from refcompiler.ir.program import Operator
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.joining import concatenate
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import narrow

_LONGEST_SORTED = 32  # each element is compared with every other
_MOST_PASSES, _MOST_PASSED_OVER = 8, 8192  # top-k passes over a row once for each of its k
# Longer rows are taken in groups, of two vectors or more. That takes several calls, which many elements must pay for.
_SHORTEST_GROUPED, _SMALLEST_GROUP, _FEWEST_GROUPED = 2048, 16, 1 << 16
_BREAK_TIES = Operator("refcompiler.break_ties.default")  # runtime/ties.py defines it
_FEWEST_ROWS_WITH_TIES = 128  # for fewer, looking for ties costs what the library's top-k does


def _keys(x: Array, descending: bool) -> Array:
    """Integers in the order of eager's sort: NaN is the largest, and the two zeros are equal."""
    x = x.widen()
    dtype = torch.int64 if x.dtype.itemsize == 8 else torch.int32
    if x.dtype.is_floating_point:
        size = Array(x.shape, ex.Bitcast(x.expr, dtype)) & highest(dtype)
        x = where(x.ne(x), highest(dtype), where(x < 0, -size, size))
    return ~x.to(dtype) if descending else x.to(dtype)


def _length(x: Array, dim: int, longest: int) -> int:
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
    length = _length(x, dim := x.dim(dim), _LONGEST_SORTED)
    is_stable = stable or (b.target.eager.sorts_on_host and _host_sort_is_stable(length))
    if 1 in b.used and not (is_stable or b.options.numerics == "fast"):
        raise Unsupported("the order of equal elements is up to the library")
    place = index_array(x.shape, pg.own_indices(x.shape)[dim], torch.int32)
    return _with_rank(b, x, dim, place, descending)


def _with_rank(b: Builder, x: Array, dim: int, place: Array, descending: bool = False) -> list[Array]:
    """The element that a stable sort puts in that place, and its position."""
    keys, own, length = _keys(x, descending), pg.own_indices(x.shape)[dim], _length(x, dim, _LONGEST_SORTED)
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
    length, dim = _length(x, dim, _LONGEST_SORTED), x.dim(dim)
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


@lowers(aten.topk)
def topk(b: Builder, x: Array, k: ix.Index, dim: int = -1, largest: bool = True, ordered: bool = True) -> list[Array]:
    if x.rank and type(k) is int and ordered and _has_long_rows(b, x, k, x.dim(dim)):
        return _top_of_best_groups(b, x, k, x.dim(dim), largest)
    return _top_in_passes(b, x, k, dim, largest, ordered)


def _has_long_rows(b: Builder, x: Array, k: int, dim: int) -> bool:
    """Halves have so few values that most rows would have ties."""
    length, elements = (ix.estimate(size, b.sizes.hints) for size in (x.shape[dim], x.numel))
    is_long = length >= max(_SHORTEST_GROUPED, 4 * _SMALLEST_GROUP * (k + 1)) and elements >= _FEWEST_GROUPED
    return b.target.eager.sorts_on_host and x.dtype in FLOATS and k > 0 and is_long and b.sizes(b.given[0].stride(dim)) == 1


def _top_of_best_groups(b: Builder, x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    """The k best elements lie in the k groups with the best maxima, and maxima are found a vector at a time.

    So the library chooses only among groups, and then among the elements of those. It is asked for one more than k,
    which shows whether any are equal.
    """
    order, length = [*(d for d in range(x.rank) if d != dim), dim], x.shape[dim]
    x, strides = x.permute(order), b.sizes.shape([b.given[0].stride(d) for d in order])
    ideal = math.isqrt(ix.estimate(length, b.sizes.hints) // (k + 1))
    size, worst = max(1 << ideal.bit_length() - 1, _SMALLEST_GROUP), -math.inf if largest else math.inf
    rows, last = x.shape[:-1], x.rank - 1

    def in_groups(count: ix.Index, group: ix.Index) -> Array:
        shape = (*rows, count, size)
        position = ix.add(ix.mul(group, size), ix.axis(last + 1))
        return guarded(in_range(shape, position, length), x.reindex(shape, [*pg.own_indices(rows), position]), worst)

    groups = ix.maximum(ix.ceildiv(length, size), k + 1)
    extremes = b.reduce("max" if largest else "min", in_groups(groups, ix.axis(last)), [-1])[..., 0]
    chosen = _top_by_library(b, extremes, k + 1, largest, ordered=False)[1]
    candidates = in_groups(k + 1, trusted(chosen, groups)).reshape((*rows, -1))
    best, places = _top_by_library(b, candidates, k + 1, largest, ordered=True)
    places = places[..., :k]
    group = chosen.reindex(places.shape, [*pg.own_indices(rows), trusted(places >> size.bit_length() - 1, k + 1)])
    indices = b.store(group * size + (places & size - 1), ix.dense_strides(places.shape))
    # A NaN hides the rest of its group.
    tied = b.reduce("max", best[..., :k].eq(best[..., 1:]), [-1]) | b.reduce("max", extremes.ne(extremes), [-1])
    indices = _as_in_eager(b, x, strides, indices, b.store(tied, ix.dense_strides(tied.shape)), last, largest)
    values = x.reindex(indices.shape, [*pg.own_indices(rows), trusted(indices, length)])
    back = [*range(dim), last, *range(dim, last)]
    return [values.permute(back), indices.permute(back)]


def _top_by_library(b: Builder, x: Array, k: int, largest: bool, ordered: bool) -> list[Array]:
    x = b.store(x, ix.dense_strides(x.shape))
    results = [b.new_value(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, torch.int64)]
    reason = "it chooses among the maxima of groups, and then within the best groups"
    b.emit(pg.Extern(Operator("aten.topk.default"), (b.ref(x), k, -1, largest, ordered), {}, results, reason, optional=True))
    return list(map(Array.of, results))


def _top_in_passes(b: Builder, x: Array, k: ix.Index, dim: int, largest: bool, ordered: bool) -> list[Array]:
    """Each pass finds the best of what comes after the last one's find."""
    if type(k) is not int or not 0 < k <= _MOST_PASSES or not ordered:
        raise Unsupported(f"it may take more than {_MOST_PASSES}, or leaves their order to the library")
    _length(x, dim, _MOST_PASSED_OVER // k)
    dim, ties_matter = x.dim(dim), 1 in b.used and b.options.numerics == "eager"
    rows = replaced(x.shape, dim, 1)
    is_worth_it = ix.estimate(ix.mul(*rows), b.sizes.hints) >= _FEWEST_ROWS_WITH_TIES
    if ties_matter and not (b.target.eager.sorts_on_host and is_worth_it):
        raise Unsupported("the order of equal elements is up to the library")
    keys = b.store(_keys(x, not largest), ix.dense_strides(x.shape, b.order_of(b.given[0])))
    own = index_array(x.shape, pg.own_indices(x.shape)[dim], torch.int32)
    found = [b.reduce_state("argmax", [keys, own], [dim])]
    while len(found) < k:
        key, place = found[-1]
        is_left = (keys < key) | (keys.eq(key) & (own > place))
        state = [where(is_left, keys, lowest(keys.dtype)), where(is_left, own, highest(torch.int32))]
        found.append(b.reduce_state("argmax", state, [dim]))
    places = [place for _, place in found]
    at = (replaced(pg.own_indices(rows), dim, trusted(place, x.shape[dim])) for place in places)
    values, indices = concatenate([x.reindex(rows, each) for each in at], dim), concatenate(places, dim)
    if ties_matter:
        spills_over = b.reduce("sum", (keys >= found[-1][0]).to(torch.int32), [dim]) > k
        tied = functools.reduce(operator.or_, (a[0].eq(c[0]) for a, c in itertools.pairwise(found)), spills_over)
        indices = _as_in_eager(b, x, b.sizes.shape(b.given[0].stride()), b.store(indices.to(torch.int64)), b.store(tied), dim, largest)
    return [values, indices]


def _as_in_eager(b: Builder, x: Array, strides: ix.Shape, indices: Array, tied: Array, dim: int, largest: bool) -> Array:
    """Which of equal elements the library takes follows from its algorithm, so it gets the rows that have any."""
    refs = b.ref(x, strides), b.ref(indices), b.ref(tied)
    result = b.new_value(torch.int64, indices.shape, refs[1].strides)
    b.emit(pg.Extern(_BREAK_TIES, (*refs, dim, largest), {}, result, "rows with equal elements go to the library"))
    return Array.of(result)
