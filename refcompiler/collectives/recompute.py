"""Keeps the cut between forward and backward from deciding which collectives a backward repeats, or when.

A collective inside a checkpoint runs again in the backward, if its result is needed there. What is needed follows from
the cut, and the cut follows from sizes:

    total = checkpoint(all_reduce, x)
    y = total[:rows].sum(0).sin()

A rank with many rows would save their sum, while one with few would compute it again, and wait for an
all-reduce that the other never joins. So what the rest of the forward computes from such a result is never recomputed.
The backward then asks for the collective only where the program itself does.
"""

from __future__ import annotations

import operator

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from refcompiler import torch_internals as internals
from refcompiler.collectives import kinds

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def pin_recomputed_collectives(joint: fx.GraphModule) -> None:
    """Marks nodes of a graph that has both halves, in the way that a checkpoint does."""
    needing_one: set[fx.Node] = set()  # to compute any of these again would take a collective
    for node in joint.graph.nodes:
        if node.op != "call_function" or internals.is_backward(node):
            continue
        sources = [source for source in node.all_input_nodes if source in needing_one]
        policy = node.meta.get("recompute")
        if policy in _RECOMPUTED:
            if sources or kinds.path_of(node) in kinds.STARTS:
                needing_one.add(node)
        elif sources and policy is None and _has_tensors(node):
            if _is_a_view(node):
                # To save a view of a gathered weight is to save the weight, which the checkpoint is there to avoid.
                node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
                if "ac_graph_id" in sources[0].meta:
                    node.meta["ac_graph_id"] = sources[0].meta["ac_graph_id"]
                needing_one.add(node)
            else:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _has_tensors(node: fx.Node) -> bool:
    return bool(internals.storages_in(internals.example(node)))


def _is_a_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)
