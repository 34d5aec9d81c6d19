"""Takes the gradients through a wide matrix in the forward, where each chunk of the matrix is at hand anyway.

    forward:   loss = cross_entropy(h @ w.T)             forward:   loss, and dh, dw as if g were 1
    backward:  logits = h @ w.T, again            ->     backward:  g * dh, g * dw
               dh, dw = two more products

So a step takes three products where recomputing takes four. It is valid when the gradient arrives as one number, and
every op on its way is linear in it. A custom backward need not be, so that is checked op by op.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.program import THIN, flat
from refcompiler.partition.wide import PRODUCTS, WideMatrix, ancestors, size_of

aten = torch.ops.aten
_LINEAR_IN_FIRST = (aten.neg, aten.sum, aten.mean, aten.clone, aten._to_copy, aten.div, aten.new_zeros, aten.zeros_like)
_LINEAR_IN_EITHER = (aten.mul, aten.mm, aten.bmm, aten.mv)
# The arguments that must all be linear in the gradient, or zero, for the result to be.
_LINEAR_IN_ALL: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((aten.add, aten.sub), (0, 1)),
    **dict.fromkeys((aten.cat, aten.stack), (0,)),
    **dict.fromkeys((aten.masked_fill, aten.index_put), (0, 2)),
    **dict.fromkeys((aten.scatter, aten.scatter_add, aten.index_add), (0, 3)),
    aten.where: (1, 2),
}


def take_gradients_early(joint: fx.Graph, matrix: WideMatrix, views: Collection[Any]) -> list[tuple[fx.Node, fx.Node]]:
    """Returns the nodes that the forward must now save, each with the new input through which the backward gets it."""
    wide = _in_both_halves(matrix)
    tangents = [node for node in joint.find_nodes(op="placeholder") if node.name.startswith("tangents")]
    dependent = _descendants(joint, tangents)
    needed = ancestors([user for node in wide for user in node.users if user in dependent])
    path = [node for node in joint.nodes if node in needed and node in dependent]
    if not path or not _is_worth_moving(path, wide, views):
        return []
    (tangent, *steps), on_path = path, set(path)
    with joint.inserting_before(steps[0]):
        like = tangent.meta["val"]
        copies = {tangent: _call(joint, aten.full.default, [], 1, dtype=like.dtype, device=like.device)}
    for node in steps:
        with joint.inserting_after(node):
            copies[node] = joint.node_copy(node, lambda source: copies.get(source, source))
    for node in ancestors(copies.values()):
        internals.move_to_forward(node)
    leaving = (node for node in steps if node in _descendants(joint, wide) and not on_path.issuperset(node.users))
    saves = [_scaled_later(joint, node, copies[node], tangent, on_path) for node in list(leaving)]
    for node in reversed(steps):
        if not node.users:
            joint.erase_node(node)
    return saves


def _in_both_halves(matrix: WideMatrix) -> set[fx.Node]:
    """The matrix and its gradient."""
    nodes = list(matrix.nodes)
    for node in nodes:
        neighbours = [*node.users, *(() if node.target in PRODUCTS else node.all_input_nodes)]
        others = (x for x in neighbours if x.op == "call_function" and x not in nodes)
        nodes += [x for x in others if size_of(x) * THIN > matrix.size and x.target not in PRODUCTS]
    return set(nodes)


def _descendants(joint: fx.Graph, sources: Collection[fx.Node]) -> set[fx.Node]:
    found = set(sources)
    for node in joint.nodes:
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _is_worth_moving(path: list[fx.Node], wide: set[fx.Node], views: Collection[Any]) -> bool:
    """`path` is all that lies between the gradients that arrive and those that leave the matrix."""
    (tangent, *steps), on_path = path, set(path)
    tensors = list(flat(internals.example(path)))
    if not all(map(internals.is_plain, tensors)) or tangent.meta["val"].dim():
        return False
    # Float16's gradients are scaled up on purpose, and with a gradient of 1 they would underflow.
    if any(x.dtype not in (torch.float32, torch.float64, torch.bfloat16) for x in tensors):
        return False
    if any(node.target in PRODUCTS and wide.isdisjoint(node.all_input_nodes) for node in steps):
        return False  # the matrix lies deep in a network, whose backward would run twice
    return all(_is_linear(node, on_path, views) for node in steps)


def _is_zero(x: Any) -> bool:
    if not isinstance(x, fx.Node):
        return isinstance(x, int | float) and x == 0
    op = getattr(x.target, "overloadpacket", None)
    return op in (aten.zeros, aten.new_zeros, aten.zeros_like) or (op is aten.scalar_tensor and _is_zero(x.args[0]))


def _is_linear(node: fx.Node, on_path: set[fx.Node], views: Collection[Any]) -> bool:
    def is_on_path(x: Any) -> bool:
        return isinstance(x, fx.Node) and x in on_path

    op, name = getattr(node.target, "overloadpacket", node.target), str(node.target)
    varying = {k for k, arg in enumerate(node.args) if any(map(is_on_path, flat(arg)))}
    if node.op != "call_function" or any(map(is_on_path, flat(dict(node.kwargs)))):
        return False
    if {"rounding_mode", "reduce"} & node.kwargs.keys():
        return False
    if op in _LINEAR_IN_ALL:
        terms = flat([node.args[k] for k in _LINEAR_IN_ALL[op]])
        return varying <= set(_LINEAR_IN_ALL[op]) and all(is_on_path(x) or _is_zero(x) for x in terms)
    if op in _LINEAR_IN_EITHER:
        return len(varying) == 1
    is_derivative = name.startswith("aten.") and "_backward" in name
    return varying == {0} and (op in _LINEAR_IN_FIRST or op in views or op is operator.getitem or is_derivative)


def _call(joint: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = joint.call_function(op, args, kwargs)
    node.meta["val"] = internals.retrace(op, internals.example(args), kwargs, joint.owning_module)
    return node


def _scaled_later(
    joint: fx.Graph, node: fx.Node, early: fx.Node, tangent: fx.Node, on_path: set[fx.Node]
) -> tuple[fx.Node, fx.Node]:
    """Gives the rest of the backward the tangent times what was saved, in place of a node."""
    with joint.inserting_after(joint.find_nodes(op="placeholder")[-1]):
        saved = joint.placeholder(f"tangents_{node.name}")
    saved.meta["val"] = traced = node.meta["val"]
    with joint.inserting_before(node):
        exact = _call(joint, aten._to_copy.default, saved, dtype=torch.promote_types(traced.dtype, torch.float32))
        scaled = _call(joint, aten.mul.Tensor, exact, tangent)
        rounded = _call(joint, aten._to_copy.default, scaled, dtype=traced.dtype)
    for each in (exact, scaled, rounded):
        each.meta = node.meta | each.meta
    node.replace_all_uses_with(rounded, lambda user: user not in on_path)
    return early, saved
