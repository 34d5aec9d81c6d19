"""Finds the loops whose states are far larger than all that goes in or comes out, as a selective scan's are.

    a = exp(dt[b, d, t] * rate[d, n])                   expanded, by the size n of the state
    h = loop over t of a * h + x[b, d, t] * B[b, t, n]
    y = sum over n of h * C[b, t, n]                    thin again

The backward runs such a loop again. The scheduler then computes its states a chunk at a time, in both halves.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.ir.program import EXPANDED, ROOM_TO_GROW, flat
from refcompiler.partition.wide import ancestors, is_cheap, size_of

aten = torch.ops.aten
_COSTLY = (aten.mm.default, aten.addmm.default, aten.convolution.default)


def expanded_states(
    joint: fx.Graph, results: list[Any], cheap: Collection[Any], targets: Targets
) -> Iterator[set[fx.Node]]:
    """Each such loop of the forward, whose `results` are given, with the expanded values before and after it."""
    loops = [
        node for node in joint.find_nodes(op="call_function", target=internals.LOOP) if _is_a_candidate(node, targets)
    ]
    forward = ancestors(results) if loops else set()
    for loop in filter(forward.__contains__, loops):
        size, nodes = max(map(size_of, [loop, *loop.all_input_nodes])), [loop]
        for node in nodes:
            neighbours = (x for x in (*node.all_input_nodes, *node.users) if x in forward and x not in nodes)
            nodes += [x for x in neighbours if EXPANDED * size_of(x) > size]
        is_free = all(node is loop or node.target is aten.bmm.default or is_cheap(node, cheap) for node in nodes)
        if is_free and not any(node in results for node in nodes):
            yield set(nodes)


def _is_a_candidate(loop: fx.Node, targets: Targets) -> bool:
    step = getattr(loop.graph.owning_module, loop.args[0].target)  # type: ignore[union-attr, arg-type]
    if not loop.args[2] or not loop.users or internals.draws(loop):
        return False
    largest = max(flat(internals.example(loop)), key=lambda x: internals.typical(x.numel()))
    if (device := targets(largest.device)) is None:
        return False
    size = size_of(loop) * (1 if internals.is_static(largest) else ROOM_TO_GROW)
    return size >= device.capabilities.smallest_wide_matrix and not any(x.target in _COSTLY for x in step.graph.nodes)
