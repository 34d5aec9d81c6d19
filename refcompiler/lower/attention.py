"""Lowerings for fused attention, as the products and reductions that it stands for.

They make the same steps as attention that is written out, so the scheduler needs to know nothing of them. A backward
computes the scores again, and turns them into weights with the logarithm of each row's sum, which the forward saved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler.backends.device import ProductShape
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import (
    Array,
    Operand,
    as_array,
    exp,
    guarded,
    in_range,
    index_array,
    log,
    non_negative,
    replaced,
    sqrt,
    where,
)
from refcompiler.ir.expr import unwidened
from refcompiler.ir.index import Index
from refcompiler.ir.ops import compute_dtype
from refcompiler.lower.block_masks import kept_scores
from refcompiler.lower.builder import Builder
from refcompiler.lower.modifiers import Modifier
from refcompiler.lower.registry import Unsupported, aten, expect, lowers

_LIBRARY = "attention is a library call"
_BLOCK_OF_QUERIES, _BLOCK_OF_KEYS = 64, 128  # what one program takes, and a BlockMask's usual block
_higher_order = torch.ops.higher_order


class _Heads:
    """Queries, keys and values, widened, with a key head for each query head."""

    def __init__(self, b: Builder, q: Array, k: Array, v: Array) -> None:
        expect(q.rank == k.rank == v.rank == 4 and q.dtype == k.dtype == v.dtype and k.shape[:3] == v.shape[:3])
        group = ix.exact_div(q.shape[1], k.shape[1])
        if group is None and ix.is_symbolic(ix.add(q.shape[1], k.shape[1])):
            group = ix.floordiv(q.shape[1], k.shape[1])
            b.check("{0} % {1} == 0", q.shape[1], k.shape[1], message="the key heads must divide the query heads")
        expect(group is not None and k.shape[0] in (1, q.shape[0]) and k.shape[3] == q.shape[3])
        self.b, self.group, self.dtype, self.key_shape = b, group, q.dtype, k.shape
        self.q, self.k, self.v = q.widen(), self._for_each_query_head(k, q), self._for_each_query_head(v, q)
        self.shape = (*q.shape[:3], k.shape[2])
        self.pieces: tuple[Index, Index] | None = None  # how many the keys are split into, and the size of each

    def _for_each_query_head(self, x: Array, q: Array) -> Array:
        shape = (*q.shape[:2], *x.shape[2:])
        batch, head, *rest = pg.own_indices(shape)
        return x.widen().reindex(shape, [0 if x.shape[0] == 1 else batch, ix.floordiv(head, self.group, shape), *rest])

    def _for_each_key_head(self, x: Array) -> Array:
        x = x.reshape((x.shape[0], self.key_shape[1], self.group, *x.shape[2:]))
        dims = [0] * (self.key_shape[0] != x.shape[0]) + [2] * (self.group != 1)
        return (self.b.reduce("sum", x, dims) if dims else x).reshape((*self.key_shape[:3], x.shape[-1]))

    def split_keys(self) -> None:
        """With too few queries to fill the device, as in decoding, each piece of the keys is attended to on its own."""
        batch, heads, queries, keys = (ix.estimate(size, self.b.sizes.hints) for size in self.shape)
        group = ix.estimate(self.group, self.b.sizes.hints)  # the heads that share their keys also share a program
        programs = batch * heads // group * -(-group * queries // _BLOCK_OF_QUERIES)
        wanted = self.b.target.capabilities.parallel_rows
        if 4 * programs <= wanted and (count := min(wanted // (2 * programs), keys // (2 * _BLOCK_OF_KEYS))) > 1:
            size = ix.mul(ix.ceildiv(self.shape[3], count * _BLOCK_OF_KEYS), _BLOCK_OF_KEYS)
            self.pieces = (ix.ceildiv(self.shape[3], size) if type(size) is int else count), size

    def _in_pieces(self, x: Array, keys: int, fill: float) -> Array:
        """With a new dimension after the heads for the piece, and one piece along the dimension of the keys."""
        if self.pieces is None:
            return x
        count, size = self.pieces
        shape = (*x.shape[:2], count, *replaced(x.shape, keys, size)[2:])
        batch, head, piece, *rest = pg.own_indices(shape)
        at = replaced([batch, head, *rest], keys, ix.add(ix.mul(piece, size), rest[keys - 2]))
        narrow = Array(x.shape, unwidened(x.expr))  # so that matrix units still see halves
        return guarded(in_range(shape, at[keys], x.shape[keys]), narrow.reindex(shape, at), fill).to(x.dtype)

    def scores(self) -> Array:
        if self.pieces is None:
            return self.b.product(self.q, self.k.permute([0, 1, 3, 2]))
        scores = self.b.product(self.q[:, :, None], self._in_pieces(self.k, 2, 0).permute([0, 1, 2, 4, 3]))
        batch, head, query, key = pg.own_indices(self.shape)
        piece, place = ix.unflatten(key, self.pieces, self.shape)
        return scores.reindex(self.shape, [batch, head, piece, query, place])

    def _operand(self, x: Array) -> Array:
        """Matrix units need both operands in half precision."""
        return x.rounded(self.dtype) if self.b.target.capabilities.matrix_units else x

    def forward(self, scores: Array) -> tuple[Array, Array, Array]:
        """The result, and each row's maximum and sum. A row that is masked entirely has a maximum of -inf."""
        b, scores = self.b, self.b.store(self._in_pieces(scores.expand(self.shape), 3, -math.inf))
        top = b.reduce("max", scores, [-1])
        weights = b.store(exp(scores - self._shift(top)))
        total = b.reduce("sum", weights, [-1])
        sums = b.product(self._operand(weights), self._in_pieces(self.v, 2, 0))
        if self.pieces:
            overall = b.reduce("max", top, [2])
            share = b.store(exp(top - self._shift(overall)))
            sums, total = (b.reduce("sum", x * share, [2])[:, :, 0] for x in (sums, total))
            top = overall[:, :, 0]
        return sums * b.store(where(total.eq(0), 0, 1 / total)), top, total

    def _shift(self, top: Array) -> Array:
        return self.b.store(where(top.eq(-math.inf), 0, top))

    def backward(
        self, weights: Array, gradient: Array, mean: Array, to_scores: Callable[[Array], Array], scale: Operand
    ) -> list[Array]:
        """`mean` is each row's weighted mean of the weights' gradients."""
        b, turn, weights = self.b, [0, 1, 3, 2], self.b.store(weights)
        change = weights * (b.product(gradient, self.v.permute(turn)) - b.store(mean))
        change = b.store(self._operand(to_scores(change)))
        keys, values = (
            b.product(change.permute(turn), self.q),
            b.product(self._operand(weights).permute(turn), gradient),
        )
        return [
            b.product(change, self.k) * scale,
            self._for_each_key_head(keys) * scale,
            self._for_each_key_head(values),
        ]


def _per_row(x: Array) -> Array:
    return x.placed([0, 1, 2], 4)


def _dot_product_heads(b: Builder, q: Array, k: Array, v: Array, dropout: float) -> _Heads:
    heads = _Heads(b, q, k, v)
    sizes = ix.mul(*q.shape[:2]), *heads.shape[2:], q.shape[3]
    batch, rows, columns, depth = (ix.estimate(size, b.sizes.hints) for size in sizes)
    shape = ProductShape(batch, rows, columns, depth, by_rows=True)
    if dropout or compute_dtype(q.dtype) != torch.float32 or 1 in (q.shape[3], v.shape[3], k.shape[2]):
        raise Unsupported(_LIBRARY)
    if (
        shape.depth > pg.NARROW
        or not b.target.capabilities.generates_attention
        or b.target.product_panel(shape, q.dtype, False) is None
    ):
        raise Unsupported(_LIBRARY)
    return heads


def _scale(heads: _Heads, scale: Operand | None) -> Operand:
    if scale is None and ix.is_symbolic(size := heads.q.shape[3]):
        return 1 / sqrt(as_array(size, heads.q.dtype))
    return heads.q.shape[3] ** -0.5 if scale is None else scale


def _masked_scores(heads: _Heads, is_causal: bool, mask: Array | None, scale: Operand) -> Array:
    scores, (*_, query, key) = heads.scores() * scale, pg.own_indices(heads.shape)
    if mask is not None:
        expect(mask.dtype in (heads.dtype, torch.float32) and mask.rank in (2, 4))
        scores = scores + mask.widen().expand(heads.shape)
    return where(non_negative(heads.shape, ix.sub(query, key)), scores, -math.inf) if is_causal else scores


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def dot_product_attention(
    b: Builder,
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: Operand | None = None,
) -> tuple[Array, Array]:
    heads = _dot_product_heads(b, q, k, v, dropout_p)
    heads.split_keys()
    result, top, total = heads.forward(_masked_scores(heads, is_causal, attn_mask, _scale(heads, scale)))
    return result, where(total.eq(0), 0, top + log(total))


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def dot_product_attention_backward(
    b: Builder,
    gradient: Array,
    q: Array,
    k: Array,
    v: Array,
    result: Array,
    logsumexp: Array,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Array | None = None,
    scale: Operand | None = None,
) -> list[Array]:
    heads = _dot_product_heads(b, q, k, v, dropout_p)
    scale, gradient = _scale(heads, scale), gradient.widen()
    weights = exp(_masked_scores(heads, is_causal, attn_mask, scale) - _per_row(logsumexp))
    return heads.backward(weights, gradient, b.reduce("sum", gradient * result.widen(), [3]), lambda x: x, scale)


def _positions(heads: _Heads) -> list[Array]:
    return [index_array(heads.shape, index, torch.int32) for index in pg.own_indices(heads.shape)]


def _flex_scores(
    heads: _Heads, scores: Array, score_mod: Any, block_mask: Any, captured: Sequence[Any], is_backward: bool
) -> tuple[Array, Array]:
    """The modified scores, and where the mask keeps them."""
    b, positions = heads.b, _positions(heads)
    (modified,) = Modifier(b, score_mod).outputs(heads.shape, [scores, *positions, *captured[0]])
    (allowed,) = Modifier(b, block_mask[-1]).outputs(heads.shape, [*positions, *captured[1]])
    kept = kept_scores(b, block_mask, allowed.to(torch.bool).expand(heads.shape), is_backward)
    return where(kept, modified.to(scores.dtype), -math.inf), kept


@lowers(_higher_order.flex_attention)
def flex_attention(
    b: Builder, q: Array, k: Array, v: Array, score_mod: Any, block_mask: Any, scale: Operand, _: Any, *captured: Any
) -> list[Array]:
    heads = _Heads(b, q, k, v)
    heads.split_keys()
    scores, _ = _flex_scores(heads, heads.scores() * scale, score_mod, block_mask, captured, is_backward=False)
    result, top, total = heads.forward(scores)
    return [result, (top + log(total)) / math.log(2), top / math.log(2)]


@lowers(_higher_order.flex_attention_backward)
def flex_attention_backward(b: Builder, q: Array, k: Array, v: Array, *rest: Any) -> list[Any]:
    result, logsumexp, gradient, logsumexp_gradient, score_mod, joint, block_mask, scale, _, *captured = rest
    heads = _Heads(b, q, k, v)
    scores, shift = b.store(heads.scores() * scale), _per_row(logsumexp) * math.log(2)
    modified, kept = _flex_scores(heads, scores, score_mod, block_mask, captured, is_backward=True)
    gradient = as_array(0, q.dtype).expand(result.shape) if gradient is None else gradient
    mean = b.reduce("sum", gradient.widen() * result.widen(), [3])
    if logsumexp_gradient is not None:
        mean = mean - _per_row(logsumexp_gradient).to(mean.dtype) / math.log(2)
    others: list[Array | None] = []

    def to_scores(change: Array) -> Array:
        inputs = [scores, *_positions(heads), b.store(change), *captured[0]]
        of_score, *of_others = Modifier(b, joint).outputs(heads.shape, inputs)
        for each, operand in zip(of_others[4:], captured[0], strict=True):  # the four positions have none
            # A number has a gradient for each score. That of a gathered tensor is summed already.
            is_per_score = each is not None and operand.rank == 0
            others.append(b.reduce("sum", each, range(4)) if is_per_score else each)
        if of_score is None:  # the function ignores the score
            return as_array(0, change.dtype).expand(heads.shape)
        return where(kept, of_score.to(change.dtype), 0)

    weights = exp(modified - b.store(where(shift.eq(-math.inf), 0, shift)))
    return [*heads.backward(weights, gradient.widen(), mean, to_scores, scale), *others]
