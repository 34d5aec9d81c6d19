"""The lowering of top-k. Which of equal elements the library takes follows from its algorithm, so it gets such rows."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import torch

from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range, index_array, replaced, where
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import FLOATS, highest, lowest
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.joining import concatenate
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.sorting import row_length, sort_keys

_MOST_PASSES, _MOST_PASSED_OVER = 8, 8192  # a short row is passed over once for each of the k
_FEWEST_ROWS_WITH_TIES = 128  # for fewer, looking for ties costs what the library's top-k does
# Longer rows are taken in groups, of two vectors or more. That takes several kernels, which many elements must pay for.
_SHORTEST_GROUPED, _SMALLEST_GROUP, _FEWEST_GROUPED = 2048, 16, 1 << 16
_MOST_PASSES_OVER_GROUPS = 16  # each is a loop in the source
_BREAK_TIES = pg.Operator("refcompiler.break_ties.default")  # runtime/ties.py defines it


@lowers(aten.topk)
def topk(b: Builder, x: Array, k: Index, dim: int = -1, largest: bool = True, ordered: bool = True) -> list[Array]:
    if type(k) is not int or k < 1 or not ordered or not x.rank:
        raise Unsupported("its k is not a positive constant, or it leaves the order of its results to the library")
    dim = x.dim(dim)
    return (_of_long_rows if _has_long_rows(b, x, k, dim) else _of_short_rows)(b, x, k, dim, largest)


def _as_in_eager(b: Builder, x: pg.Ref, indices: Array, tied: Array, dim: int, largest: bool) -> Array:
    refs = x, b.ref(indices), b.ref(tied)
    result = b.new_value(torch.int64, indices.shape, refs[1].strides)
    b.emit(pg.Extern(_BREAK_TIES, (*refs, dim, largest), {}, result, "rows with equal elements go to the library"))
    return Array.of(result)


def _of_short_rows(b: Builder, x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    """Each pass finds the best of what comes after the last one's find."""
    if k > _MOST_PASSES:
        raise Unsupported(f"it takes more than {_MOST_PASSES} from short rows")
    row_length(x, dim, _MOST_PASSED_OVER // k)
    rows, ties_matter = replaced(x.shape, dim, 1), 1 in b.used and b.options.numerics == "eager"
    is_worth_it = ix.estimate(ix.mul(*rows), b.sizes.hints) >= _FEWEST_ROWS_WITH_TIES
    if ties_matter and not (b.target.eager.sorts_on_host and is_worth_it):
        raise Unsupported("the order of equal elements is up to the library")
    keys = b.store(sort_keys(x, not largest), ix.dense_strides(x.shape, b.order_of(b.given[0])))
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
        whole = b.ref(x, b.sizes.shape(b.given[0].stride()))
        indices = _as_in_eager(b, whole, b.store(indices.to(torch.int64)), b.store(tied), dim, largest)
    return [values, indices]


def _has_long_rows(b: Builder, x: Array, k: int, dim: int) -> bool:
    """Halves have so few values that most rows would have ties."""
    length, elements = (ix.estimate(size, b.sizes.hints) for size in (x.shape[dim], x.numel))
    is_long = length >= max(_SHORTEST_GROUPED, 4 * _SMALLEST_GROUP * k) and elements >= _FEWEST_GROUPED
    return b.target.eager.sorts_on_host and x.dtype in FLOATS and is_long and b.sizes(b.given[0].stride(dim)) == 1


def _of_long_rows(b: Builder, x: Array, k: int, dim: int, largest: bool) -> list[Array]:
    """The k best elements lie in the k groups with the best maxima. So one pass leaves two short rows to search."""
    order, length = [*(d for d in range(x.rank) if d != dim), dim], x.shape[dim]
    x, strides = x.permute(order), b.sizes.shape([b.given[0].stride(d) for d in order])
    bits = max(math.isqrt(ix.estimate(length, b.sizes.hints) // k), _SMALLEST_GROUP).bit_length() - 1
    size, rows, last = 1 << bits, x.shape[:-1], x.rank - 1
    own, worst = pg.own_indices(rows), -math.inf if largest else math.inf

    def in_groups(count: Index, group: Index) -> Array:
        shape, position = (*rows, count, size), ix.add(ix.mul(group, size), ix.axis(last + 1))
        return guarded(in_range(shape, position, length), x.reindex(shape, [*own, position]), worst)

    groups = ix.maximum(ix.ceildiv(length, size), k + 1)
    extremes = b.reduce("max" if largest else "min", in_groups(groups, ix.axis(last)), [-1])[..., 0]
    chosen, are_groups_tied = _best(b, extremes, k, largest)
    candidates = _stored(b, in_groups(k, trusted(chosen, groups))).reshape((*rows, k * size))
    places, are_tied = _best(b, candidates, k, largest)
    indices = chosen.reindex(places.shape, [*own, trusted(places >> bits, k)]) * size + (places & size - 1)
    tied = _stored(b, are_groups_tied | are_tied)
    indices = _as_in_eager(b, b.ref(x, strides), _stored(b, indices), tied, last, largest)
    values, back = x.reindex(indices.shape, [*own, trusted(indices, length)]), [*range(dim), last, *range(dim, last)]
    return [values.permute(back), indices.permute(back)]


def _stored(b: Builder, x: Array) -> Array:
    return b.store(x, ix.dense_strides(x.shape))


def _best(b: Builder, x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The places of each row's k best, and whether those are in doubt: if another element is as good, or is NaN."""

    def is_worse(than: Array) -> Array:
        return x < than if largest else x > than

    if k <= _MOST_PASSES_OVER_GROUPS:
        own, worst = index_array(x.shape, ix.axis(x.rank - 1), torch.int32), -math.inf if largest else math.inf
        found: list[list[Array]] = []
        while len(found) < k:  # equal elements are taken as one, which the count below then shows
            left = where(is_worse(found[-1][0]), x, worst) if found else x
            found.append(b.reduce_state("argmax" if largest else "argmin", [left, own], [-1]))
        places, least = _stored(b, concatenate([place for _, place in found], -1)), found[-1][0]
        return places.to(torch.int64), b.reduce("sum", (~is_worse(least)).to(torch.int32), [-1]) > k
    shape: Shape = (*x.shape[:-1], k)
    results, reason = [b.new_value(x.dtype, shape), b.new_value(torch.int64, shape)], "it searches only a short row"
    arguments = b.ref(_stored(b, x)), k, -1, largest
    b.emit(pg.Extern(pg.Operator("aten.topk.default"), arguments, {}, results, reason, optional=True))
    best, places = map(Array.of, results)
    has_equals = b.reduce("max", best[..., 1:].eq(best[..., :-1]) | best[..., :-1].ne(best[..., :-1]), [-1])
    return places, has_equals | (b.reduce("sum", (~is_worse(best[..., -1:])).to(torch.int32), [-1]) > k)
