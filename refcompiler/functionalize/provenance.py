"""Finds the ATen nodes that hold the result of a captured node.

For example:

    %y = linear(%x, %w)      was traced as      %t = t(%w); %mm = mm(%x, %t); %view = view(%mm)

Both `%view` and `%mm` hold the elements of `%y`, in order. If the forward saves one, a second derivative can start from
it, and need not keep `%x` to compute it again.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.program import flat
from refcompiler.torch_internals import example

_RESHAPES = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def captured_name(node: fx.Node) -> str | None:
    """The name of the captured node whose result an ATen node holds, if that is certain."""
    return node.meta.get("captured_name")


def name_results(joint: fx.GraphModule, captured: fx.GraphModule) -> None:
    if any(isinstance(child, fx.GraphModule) for child in captured.children()):
        return  # a body's nodes have names of their own, and may have a backward of their own
    values = flat(example(list(captured.graph.nodes)))
    if any(internals.is_func_wrapper(x) for x in values):
        return  # under a transform of torch.func, a node's result is not what its ATen nodes compute
    traced_from: dict[str, set[fx.Node]] = defaultdict(set)
    for node in joint.graph.nodes:
        if node.op == "call_function" and node.meta.get("from_node") and not internals.is_backward(node):
            traced_from[node.meta["from_node"][-1].name].add(node)
    given = set(internals.storages_in(example(captured.graph.find_nodes(op="placeholder"))))
    for source in captured.graph.nodes:
        group = traced_from[source.name]
        holder: Any = _result_among(group, source, given)
        while holder in group and holder.target is not operator.getitem:  # one of several results is no node's own
            holder.meta["captured_name"] = source.name
            holder = holder.args[0] if holder.target in _RESHAPES else None


def _result_among(group: set[fx.Node], source: fx.Node, given: set[int]) -> fx.Node | None:
    """The only node traced from `source` that the rest of the forward uses. `given` are the inputs' storages."""
    result = example(source)
    if not group or not internals.is_plain(result) or internals.base_of(result) is not None:
        return None  # an update of a view is traced as one of its base
    if internals.storage_id(result) in given:
        return None
    used = [node for node in group if any(not internals.is_backward(user) for user in node.users.keys() - group)]
    if len(used) != 1 or used[0].meta.get("source_fn_stack") != source.meta.get("source_fn_stack"):
        return None
    return used[0] if internals.layout_text(example(used[0])) == internals.layout_text(result) else None
