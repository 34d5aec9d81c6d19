"""Tells the partitioner not to save wide matrices, such as the scores of attention or the logits before a loss.

The scheduler keeps them out of memory (see schedule/wide/), in the backward as in the forward. So memory grows with the
sum of their two lengths, and not with the product.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from refcompiler.backends.device import ProductShape, Targets
from refcompiler.ir.ops import compute_dtype
from refcompiler.ir.program import LOPSIDED, NARROW
from refcompiler.partition.early import take_gradients_early
from refcompiler.partition.states import expanded_states
from refcompiler.partition.wide import ancestors, is_cheap, made_of_positions, shape_of, wide_matrices

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.baddbmm.default)
_EXTREMES = (aten.amax, aten.amin, aten.max, aten.min, aten.linalg_vector_norm)
_LEAST_WIDTH = 4  # times the depth; a narrower matrix costs less to save than to compute twice more


def _is_seed(node: fx.Node, targets: Targets) -> bool:
    if node.target not in _PRODUCTS or not (shape := shape_of(node)) or not (left := shape_of(node.args[-2])):
        return False
    traced, depth = node.meta["val"], left[-1]
    device, width = targets(traced.device), _LEAST_WIDTH if len(shape) > 2 else LOPSIDED
    if (
        device is None
        or compute_dtype(traced.dtype) != torch.float32
        or not 1 < depth <= min(NARROW, min(shape[-2:]) // width)
    ):
        return False
    if not device.capabilities.scratch and not isinstance(node.args[-2].meta["val"].shape[-1], int):  # type: ignore[union-attr]
        return False
    sizes = ProductShape(math.prod(shape[:-2]), shape[-2], shape[-1], depth, by_rows=True)
    return device.product_panel(sizes, torch.float32, False) is not None


def recompute_wide_matrices(
    joint: fx.Graph, first_saved: int, fusible: Collection[Any], views: Collection[Any], targets: Targets
) -> list[tuple[fx.Node, fx.Node]]:
    """Marks the nodes. The first `first_saved` outputs are the forward's. Returns as `take_gradients_early` does."""
    outputs: Any = joint.output_node().args[0]
    results, cheap, early = list(outputs[:first_saved]), {*fusible, *views}, list[tuple[fx.Node, fx.Node]]()
    chained = _recompute_chains(joint, results, cheap, targets)
    for nodes in list(expanded_states(joint, results, cheap, targets)):
        recompute(nodes)
        chained |= nodes
    for matrix in list(wide_matrices(joint, results, cheap, targets)):
        if chained.isdisjoint(matrix.nodes):
            recompute([*matrix.nodes, *_compared_extremes(matrix.nodes)])
            early += take_gradients_early(joint, matrix, views) if matrix.is_product else []
    return early


def recompute(nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def _compared_extremes(wide: set[fx.Node]) -> list[fx.Node]:
    """The gradient of a maximum goes to the elements that equal it. Another kernel may round those differently, so the
    backward finds the maximum again, among its own."""
    found = [user for node in wide for user in node.users if getattr(user.target, "overloadpacket", None) in _EXTREMES]
    found = [node for node in found if isinstance(node.meta["val"], torch.Tensor)]  # the others give positions
    for node in found:
        found += (user for user in node.users if getattr(user.target, "is_view", False))
    return found


def _recompute_chains(joint: fx.Graph, results: list[Any], cheap: Collection[Any], targets: Targets) -> set[fx.Node]:
    """Those from one product to another, which one kernel computes again at little cost whatever their size."""
    seeds = [node for node in joint.nodes if _is_seed(node, targets)]
    forward, marked = ancestors(results) if seeds else set(), set[fx.Node]()
    for seed in filter(forward.__contains__, seeds):
        size, chain, is_summed = math.prod(shape_of(seed)), [seed], False
        in_chain = {seed}
        for node in chain:
            for user in node.users:
                if user.target in _PRODUCTS and user in forward:
                    is_summed |= min(shape_of(user)[-2:]) <= NARROW
                elif is_cheap(user, cheap) and user not in in_chain and math.prod(shape_of(user)) == size:
                    if user not in forward and len(user.all_input_nodes) > 1:
                        continue
                    chain.append(user)
                    in_chain.add(user)
        sides = {source for node in chain[1:] for source in node.all_input_nodes} - in_chain
        masks = [made_of_positions(side, math.prod(shape_of(seed)[-2:]), cheap) for side in sides]
        is_stored_anyway = any(
            mask is None and side.op != "placeholder" and math.prod(shape_of(side)) == size
            for side, mask in zip(sides, masks, strict=True)
        )
        if is_summed and not is_stored_anyway:
            marked |= forward.intersection([*chain, *(node for mask in masks for node in mask or ())])
    recompute(marked)
    return marked
