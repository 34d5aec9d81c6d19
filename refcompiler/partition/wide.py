"""Finds the wide matrices of a training graph that are too large to save, such as the logits of a language model.

It applies to ATen nodes the test that schedule/wide/regions.py applies to steps: a matrix is made from two thin ones,
and all that the forward does with it is to reduce it again.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.ir.program import ROOM_TO_GROW, THIN, WIDE, flat

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.mv.default)


class WideMatrix(NamedTuple):
    nodes: set[fx.Node]  # its forms in the forward, and the masks that meet it
    size: int  # in elements
    is_product: bool


def shape_of(node: Any) -> list[int]:
    """As it was when traced. It is empty for anything but a plain tensor."""
    return list(map(internals.typical, x.shape)) if internals.is_plain(x := internals.example(node)) else []


def size_of(node: fx.Node) -> int:
    """Of its largest result."""
    tensors = filter(internals.is_plain, flat(internals.example(node)))
    return max((math.prod(map(internals.typical, x.shape)) for x in tensors), default=0)


def ancestors(nodes: Collection[Any]) -> set[fx.Node]:
    """With the nodes themselves."""
    found, pending = set[fx.Node](), [node for node in nodes if isinstance(node, fx.Node)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def is_cheap(node: fx.Node, cheap: Collection[Any]) -> bool:
    is_lowered = node.target is operator.getitem or getattr(node.target, "overloadpacket", None) in cheap
    return is_lowered and not internals.draws(node)


def made_of_positions(mask: fx.Node, area: int, cheap: Collection[Any]) -> set[fx.Node] | None:
    """The nodes that make a mask out of much smaller tensors, or None if it is not made so."""
    found, pending = set[fx.Node](), [mask]
    while pending:
        node = pending.pop()
        if node in found or 4 * math.prod(shape_of(node)) <= area:
            continue
        if not is_cheap(node, cheap):
            return None
        found.add(node)
        pending += node.all_input_nodes
    return found


def _is_seed(node: fx.Node, cheap: Collection[Any], targets: Targets) -> bool:
    traced, size = node.meta.get("val"), math.prod(shape := shape_of(node))
    if len(shape) < 2 or not isinstance(traced, torch.Tensor) or (device := targets(traced.device)) is None:
        return False
    if size * (1 if internals.is_static(traced) else ROOM_TO_GROW) < device.capabilities.smallest_wide_matrix:
        return False
    if node.target in PRODUCTS:
        depth = shape_of(node.args[-2])[-1]
        return shape[-1] > WIDE * depth and shape[-2] > depth
    operands = [size_of(each) for each in node.all_input_nodes if shape_of(each)]
    is_pairwise = len(operands) > 1 and max(operands) * THIN <= size
    return (is_pairwise or node.target is aten._cdist_forward.default) and is_cheap(node, cheap)


def _area(seed: fx.Node) -> int:
    """The pairs in a matrix. A difference of two sets of points also has a last dimension for their coordinates."""
    shape = shape_of(seed)
    has_coordinates = len(shape) > 2 and all(shape_of(x)[-1:] in ([], shape[-1:]) for x in seed.all_input_nodes)
    return math.prod(shape[:-1] if has_coordinates and seed.target not in PRODUCTS else shape)


def wide_matrices(
    joint: fx.Graph, results: list[Any], cheap: Collection[Any], targets: Targets
) -> Iterator[WideMatrix]:
    """`results` are the forward's."""
    seeds = [node for node in joint.nodes if _is_seed(node, cheap, targets)]
    forward = ancestors(results) if seeds else set()
    seeds = sorted(filter(forward.__contains__, seeds), key=lambda seed: seed.target not in PRODUCTS)
    while seeds:
        nodes, size = [seeds[0]], _area(seeds[0])
        is_needed = False
        for node in nodes:
            for user in (user for user in node.users if user in forward and user.target not in PRODUCTS):
                is_needed |= bool(size_of(user)) and not is_cheap(user, cheap)
                if size_of(user) * THIN > size and user not in nodes:
                    nodes.append(user)
            for source in () if node.target in PRODUCTS else node.all_input_nodes:
                if size_of(source) * THIN > size and source not in nodes and _is_recomputable(source, seeds, cheap):
                    nodes.append(source)
        sides = {source for node in nodes if node.target not in PRODUCTS for source in node.all_input_nodes}
        is_stored_anyway = any(x.op != "placeholder" and 4 * size_of(x) > size for x in sides.difference(nodes))
        is_returned = any(node in results and 4 * size_of(node) > size for node in nodes)
        if not (is_needed or is_stored_anyway or is_returned):
            yield WideMatrix(set(nodes), size, seeds[0].target in PRODUCTS)
        seeds = [seed for seed in seeds if seed not in nodes]


def _is_recomputable(node: fx.Node, seeds: Collection[fx.Node], cheap: Collection[Any]) -> bool:
    """Whether it is another seed, or a step on the way from one or from positions."""
    return node in seeds or (is_cheap(node, cheap) and len(shape_of(node)) > 1)
