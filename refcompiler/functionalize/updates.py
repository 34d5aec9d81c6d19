"""Mends what functionalization would get wrong about in-place ops.

x.expand(3, 4).fill_(1)      would add up the three rows, and is refused
y.t().tril_()                would change the strides of y, and is made to write through a copy
x.chunk(2)[1], x.add_(1)     would be refused with gradients, and is made to narrow x
x.tril_()[1:]                would be returned with the strides of a new tensor, and is made a view of x
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture import origins
from refcompiler.ir.errors import CompileError
from refcompiler.ir.program import flat
from refcompiler.torch_internals import called_name, example

_CUTS = {"chunk": 2, "split": 2, "split_with_sizes": 2, "unbind": 1}  # where each takes its dimension
# The forms of these that return a new tensor do not keep the strides of the old one. No schema or tag says so.
_RELAYING = {
    *("addbmm_", "addmm_", "baddbmm_"),
    *("cumprod_", "cumsum_", "mvlgamma_", "renorm_", "tril_", "triu_"),
    *("index_add_", "index_copy_", "index_fill_", "index_reduce_", "masked_fill_", "masked_scatter_"),
    *("put_", "scatter_", "scatter_add_", "scatter_reduce_"),
}


def destinations(node: fx.Node) -> list[fx.Node]:
    """The nodes whose elements a captured call overwrites."""
    written = internals.written_by(node)
    return [] if written and internals.changes_only_metadata(node) else written


def mend(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if not node.args or node.args[0] not in destinations(node):
            continue
        destination = example(node.args[0])
        if not isinstance(destination, torch.Tensor) or internals.is_row_major(destination):
            continue
        # Zeros add up to zero, so that trace is true.
        if internals.layout_of(destination).overlaps and called_name(node) != "zero_":
            origin = origins.origin_of(node)
            raise CompileError(
                f"{origin}\n  writes to a tensor whose elements share memory, as those of an expanded one do."
                "\n  Write to the tensor that it is a view of, or to a clone.",
                stage="functionalize",
                origins=[origin],
            )
        if called_name(node) in _RELAYING:
            _through_a_copy(node)
            module.recompile()


def keep_outputs_in_order(captured: fx.GraphModule) -> None:
    """AOTAutograd puts a returned input in the wrong slot if a differentiable one has changed too. A view is safe."""
    inputs = map(example, captured.graph.find_nodes(op="placeholder"))
    changed = [x for x in inputs if isinstance(x, torch.Tensor) and internals.version_of(x)]
    if len(changed) < 2 or not any(x.requires_grad and not x.is_leaf for x in changed):
        return
    output = captured.graph.output_node()
    for node in output.all_input_nodes:
        if any(example(node) is x for x in changed):
            with captured.graph.inserting_before(output):
                output.replace_input_with(node, captured.graph.call_function(torch.ops.aten.alias.default, (node,)))
    captured.recompile()


def narrow_returned_pieces(captured: fx.GraphModule) -> None:
    """Autograd refuses a look at one of an op's several views once their memory has changed, and tracing takes one."""
    graph = captured.graph
    returned = internals.storages_in(example(graph.output_node().all_input_nodes))
    for node in [node for node in graph.nodes if node.op != "placeholder" and called_name(node) in _CUTS and node.args]:
        whole, pieces = example(node.args[0]), example(node)
        is_cut = isinstance(pieces, list | tuple) and all(user.target is operator.getitem for user in node.users)
        if not is_cut or not internals.version_of(whole) or internals.storage_id(whole) not in returned:
            continue
        written = [*graph.find_nodes(op="placeholder"), *(destinations(x) for x in graph.nodes if x > node)]
        if not internals.share_storage(whole, example(written)):  # an intermediate that changed only before the cut
            continue
        dim = node.kwargs.get("dim", next(iter(node.args[_CUTS[called_name(node)] :]), 0))
        for user in list(node.users):
            with graph.inserting_before(user):
                user.replace_all_uses_with(piece := _piece(node, dim, user.args[1] % len(pieces)))
            piece.meta = dict(user.meta)
            graph.erase_node(user)
        captured.recompile()


def _piece(cut: fx.Node, dim: Any, number: int) -> fx.Node:
    graph = cut.graph
    if called_name(cut) == "unbind":
        return graph.call_method("select", (cut.args[0], dim, number))
    *before, size = (
        graph.call_method("size", (graph.call_function(operator.getitem, (cut, k)), dim)) for k in range(number + 1)
    )
    return graph.call_method("narrow", (cut.args[0], dim, graph.call_function(sum, (before,)), size))


def view_inputs_themselves(traced: fx.GraphModule, convention: internals.Convention) -> None:
    """A returned view of an input gets the strides and offset that it has in the graph. If the input is updated, it is
    traced as a view of the new value, which may be laid out otherwise. So it is taken of the input once more."""
    graph, output = traced.graph, traced.graph.output_node()

    def again(view: Any, new: fx.Node, old: fx.Node) -> fx.Node:
        steps = []  # from the view back to the new value
        while view is not new:
            steps.append(view)
            view = view.args[0]
        base = old
        for step in reversed(steps):
            with graph.inserting_after(step):
                made = graph.node_copy(step)
            made.update_arg(0, base)
            made.meta["val"] = internals.retrace(made.target, *example((made.args, made.kwargs)))
            base = made
        return base

    if views := list(internals.views_of_updated_inputs(graph, convention)):
        results = list(flat(output.args))
        for place, old, new in views:
            results[place] = again(results[place], new, old)
        output.args = (tuple(results),)
        traced.recompile()


def _through_a_copy(node: Any) -> None:
    destination, graph = node.args[0], node.graph
    with graph.inserting_after(node):
        node.replace_all_uses_with(written := graph.call_method("copy_"))
        written.args, written.meta = (destination, node), dict(node.meta)
    with graph.inserting_before(node):
        node.update_arg(0, graph.call_method("clone", (destination,)))
