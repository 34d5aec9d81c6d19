"""Runs a user's pass over an ATen graph, and traces the nodes that it adds."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import blaming
from refcompiler.ir.program import flat
from refcompiler.options import Function


def run_pass(function: Function, aten: fx.GraphModule, role: str) -> None:
    """The pass edits the graph in place. It may not change what goes in or comes out, which callers rely on."""
    aten.meta["role"] = role
    before, operands = _interface(aten), {node: (node.target, node.args, node.kwargs) for node in aten.graph.nodes}
    with blaming("pass", function, f" on the {role} graph"):
        returned = function(aten)
        if isinstance(returned, fx.GraphModule | fx.Graph) and returned not in (aten, aten.graph):
            raise TypeError("it returned another graph, and must edit the one that it is given")
        aten.graph.lint()
        _trace_changes(aten, operands)
        if _interface(aten) != before:
            raise TypeError("it changed the number, dtypes, shapes or strides of the graph's inputs or outputs")
    aten.recompile()


def _layout(traced: object) -> list[str]:
    """As text, since comparing symbolic sizes would guard on them."""
    return [internals.layout_text(x) for x in flat(traced)]


def _interface(aten: fx.GraphModule) -> list[list[str]]:
    ends = [*aten.graph.find_nodes(op="placeholder"), *flat(aten.graph.output_node().args)]
    return [_layout(x.meta.get("val")) if isinstance(x, fx.Node) else [] for x in ends]


def _trace_changes(aten: fx.GraphModule, before: Mapping[fx.Node, object]) -> None:
    """Lowering believes each node's traced result, so those that the pass may have outdated are traced again."""
    relaid: set[fx.Node] = set()
    for node in aten.graph.nodes:
        is_same = before.get(node) == (node.target, node.args, node.kwargs) and relaid.isdisjoint(node.all_input_nodes)
        if node.op != "call_function" or is_same:
            continue
        if "stack_trace" not in node.meta:
            node.meta["stack_trace"] = next(filter(None, (x.stack_trace for x in node.users)), "")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
        traced = internals.retrace(node.target, args, kwargs, near=aten)
        if _layout(traced) != _layout(node.meta.get("val")):
            relaid.add(node)
        node.meta["val"] = traced
