"""Tells the partitioner not to save the wide matrices between two products, such as the scores of attention.

The scheduler keeps such a chain in one kernel (see schedule/wide.py), in the backward as in the forward. So computing
it again is cheap, and memory grows with the length of a sequence and not with its square.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from refcompiler import torch_internals as internals
from refcompiler.backends.device import ProductShape, Targets
from refcompiler.ir.ops import compute_dtype
from refcompiler.ir.program import LOPSIDED, NARROW

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.baddbmm.default)
_LEAST_WIDTH = 4  # times the depth; a narrower matrix costs less to save than to compute twice more


def _shape(node: Any) -> list[int]:
    return list(map(internals.typical, x.shape)) if internals.is_plain(x := node.meta.get("val")) else []


def _is_seed(node: fx.Node, targets: Targets) -> bool:
    if node.target not in _PRODUCTS or not (shape := _shape(node)) or not (left := _shape(node.args[-2])):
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


def recompute_wide_chains(joint: fx.Graph, first_saved: int, cheap: Collection[Any], targets: Targets) -> None:
    """Marks the nodes. The first `first_saved` outputs are the forward's."""
    seeds = [node for node in joint.nodes if _is_seed(node, targets)]
    if not seeds:
        return
    outputs: Any = joint.output_node().args[0]
    forward, pending = set[fx.Node](), [x for x in outputs[:first_saved] if isinstance(x, fx.Node)]
    while pending:
        if (node := pending.pop()) not in forward:
            forward.add(node)
            pending += node.all_input_nodes

    def is_cheap(node: fx.Node) -> bool:
        return getattr(node.target, "overloadpacket", None) in cheap and not internals.draws(node)

    def made_of_positions(mask: fx.Node, area: int) -> set[fx.Node] | None:
        """The nodes that make a mask out of much smaller tensors, or None if it is not made so."""
        found, pending = set[fx.Node](), [mask]
        while pending:
            node = pending.pop()
            if node in found or 4 * math.prod(_shape(node)) <= area:
                continue
            if not is_cheap(node):
                return None
            found.add(node)
            pending += node.all_input_nodes
        return found

    for seed in filter(forward.__contains__, seeds):
        size, chain, is_summed = math.prod(_shape(seed)), [seed], False
        in_chain = {seed}
        for node in chain:
            for user in node.users:
                if user.target in _PRODUCTS and user in forward:
                    is_summed |= min(_shape(user)[-2:]) <= NARROW
                elif is_cheap(user) and user not in in_chain and math.prod(_shape(user)) == size:
                    if user not in forward and len(user.all_input_nodes) > 1:
                        continue
                    chain.append(user)
                    in_chain.add(user)
        sides = {source for node in chain[1:] for source in node.all_input_nodes} - in_chain
        masks = [made_of_positions(side, math.prod(_shape(seed)[-2:])) for side in sides]
        is_stored_anyway = any(
            mask is None and side.op != "placeholder" and math.prod(_shape(side)) == size
            for side, mask in zip(sides, masks, strict=True)
        )
        if is_summed and not is_stored_anyway:
            for node in (*chain, *(node for mask in masks for node in mask or ())):
                if node in forward:
                    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
