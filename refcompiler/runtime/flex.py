"""Flex attention in PyTorch's ops, for a `score_mod` or a `mask_mod` that no kernel of ours can hold.

Eager's own implementation cannot stand in. It overlooks a `BlockMask`'s lists of blocks, which generated code heeds
(see lower/block_masks.py), and it has no gradient for a captured tensor that is used whole. This module stores the
scores, as eager does.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from refcompiler import torch_internals as internals

_PER_SCORE = "per score"  # marks an argument that has a number for each score
_POSITIONS = (0, 1, 2, 3)  # these mark the positions along a dimension of the scores


class _Scores:
    """The scaled products of queries and keys, and what the two functions make of them."""

    def __init__(
        self, q: Tensor, k: Tensor, score_mod: Any, block_mask: Sequence[Any], scale: float, captured: Sequence[Any]
    ) -> None:
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.raw = q.to(self.dtype) @ _for_each_query_head(k, q).to(self.dtype).mT * scale
        self.positions = [torch.arange(size, device=q.device) for size in self.raw.shape]
        allowed = _vectorized(block_mask[-1], _POSITIONS, captured[1])(*self.positions)
        self.kept = self._heeding_blocks(allowed.bool(), block_mask)
        modified = _vectorized(score_mod, (_PER_SCORE, *_POSITIONS), captured[0])(self.raw, *self.positions)
        self.modified = torch.where(self.kept, modified.to(self.dtype), -math.inf)

    def _heeding_blocks(self, allowed: Tensor, block_mask: Sequence[Any]) -> Tensor:
        (partial_counts, partial_columns, full_counts, full_columns), block = block_mask[2:6], block_mask[-3:-1]
        kept = allowed & self._is_listed(partial_counts, partial_columns, block)
        return kept if full_counts is None else kept | self._is_listed(full_counts, full_columns, block)

    def _is_listed(self, counts: Tensor, columns: Tensor, block: Sequence[int]) -> Tensor:
        """Whether each score lies in a block of these lists."""
        width = -(-self.raw.shape[3] // block[1])
        columns = columns.reshape((1,) * (4 - columns.dim()) + columns.shape).long()
        is_entry = torch.arange(columns.shape[3], device=columns.device) < counts[..., None]
        # What is no entry goes to a spare column at the end.
        columns = torch.where(is_entry & (columns >= 0) & (columns < width), columns, width)
        table = columns.new_zeros((*columns.shape[:3], width + 1), dtype=torch.bool).scatter_(3, columns, True)
        batch, head, query, key = self.positions
        table = table[batch % table.shape[0]][:, head % table.shape[1]]
        return table[:, :, query // block[0]][..., key // block[1]]

    def weights(self, logsumexp: Tensor) -> Tensor:
        """A row that keeps nothing has weights of 0."""
        return (self.modified - logsumexp.masked_fill(logsumexp == -math.inf, 0)[..., None]).exp()


def _vectorized(
    function: Callable[..., Any], kinds: Sequence[int | str], captured: Sequence[Any], out_dims: Any = 0
) -> Callable[..., Any]:
    """Maps a function of single numbers over the four dimensions of the scores. `kinds` mark its arguments."""

    def mapped(*numbers: Tensor) -> Any:
        return function(*numbers, *captured)

    for dim in reversed(_POSITIONS):
        mapped = torch.vmap(mapped, tuple(0 if kind in (_PER_SCORE, dim) else None for kind in kinds), out_dims)
    return mapped


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _for_each_key_head(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient.unflatten(1, (x.shape[1], -1)).sum(2).sum_to_size(x.shape).to(x.dtype)


def forward(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scale: float, _options: Any, *captured: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's logsumexp and maximum, both to base 2."""
    scores = _Scores(q, k, score_mod, block_mask, scale, captured)
    top = scores.modified.amax(3)
    weights = scores.modified.softmax(3).masked_fill((top == -math.inf)[..., None], 0)
    result = weights.to(q.dtype) @ _for_each_query_head(v, q)
    return result, scores.modified.logsumexp(3) / math.log(2), top / math.log(2)


def backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The gradients of queries, keys and values, and a tuple with those of what `score_mod` captured."""
    result, logsumexp, gradient, logsumexp_gradient, score_mod, joint, block_mask, scale, _options, *captured = rest
    scores = _Scores(q, k, score_mod, block_mask, scale, captured)
    weights = scores.weights(logsumexp * math.log(2))
    gradient = (torch.zeros_like(result) if gradient is None else gradient).to(scores.dtype)
    mean = (gradient * result).sum(3)  # of each row's gradients of its weights
    if logsumexp_gradient is not None:
        mean = mean - logsumexp_gradient / math.log(2)
    change = weights * (gradient @ _for_each_query_head(v, q).to(scores.dtype).mT - mean[..., None])
    of_scores, *of_captured = _through_score_mod(joint, scores, change, captured[0])
    of_scores = torch.where(scores.kept, of_scores, 0) * scale
    return (
        (of_scores @ _for_each_query_head(k, q).to(scores.dtype)).to(q.dtype),
        _for_each_key_head(of_scores.mT @ q.to(scores.dtype), k),
        _for_each_key_head(weights.mT @ gradient, v),
        tuple(of_captured),
    )


def _through_score_mod(joint: fx.GraphModule, scores: _Scores, change: Tensor, captured: Sequence[Any]) -> list[Any]:
    """The gradients of the raw scores and of each captured tensor, given `change`, that of the modified scores.

    Under `vmap`, the gradient of a gather comes out summed over all scores, and any other comes out once for each
    score. A captured tensor may have both kinds, so its gradient is taken term by term.
    """
    graph = copy.deepcopy(joint.graph)
    results: Any = graph.output_node().args[0]
    of_score, of_captured = results[0], results[1 + len(_POSITIONS) :]
    terms = [(0, of_score)] if of_score is not None else []
    terms += [(place, term) for place, total in enumerate(of_captured, 1) for term in _terms(total)]
    graph.output_node().args = (tuple(term for _, term in terms),)
    graph.eliminate_dead_code()
    summed = _summed_already(graph)
    for node in graph.nodes:
        if internals.is_gradient_of_a_gather(node):
            node.target, node.args = _scatter_by_elements, (node.target, *node.args)

    totals = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in (change, *captured)]
    if not terms:
        return totals
    out_dims = tuple(None if term in summed else 0 for _, term in terms)
    function = _vectorized(fx.GraphModule(joint, graph), (_PER_SCORE, *_POSITIONS, _PER_SCORE), captured, out_dims)
    for (place, term), value in zip(terms, function(scores.raw, *scores.positions, change), strict=True):
        totals[place] += value if place == 0 or term in summed else value.sum(_POSITIONS)
    return totals


def _scatter_by_elements(scatter: Any, shape: Sequence[int], indices: Sequence[Tensor], update: Tensor) -> Tensor:
    """Under `vmap` PyTorch's op needs an index for every dimension, which a gather of whole rows does not give it."""
    for size in shape[len(indices) :]:
        indices = [*(index[..., None] for index in indices), torch.arange(size, device=update.device)]
    return scatter(shape, [index.expand(update.shape) for index in indices], update)


def _terms(total: fx.Node | None) -> list[fx.Node]:
    """The nodes that autograd has added up to this gradient."""
    found, pending = [], [] if total is None else [total]
    while pending:
        node = pending.pop()
        is_sum = node.target is torch.ops.aten.add.Tensor and not node.kwargs
        if is_sum and all(isinstance(x, fx.Node) for x in node.args):
            pending += node.args  # type: ignore[arg-type]
        else:
            found.append(node)
    return found


def _summed_already(graph: fx.Graph) -> set[fx.Node]:
    """The gradients of gathers, and all that is computed from them."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if internals.is_gradient_of_a_gather(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
