"""Makes every tensor that a captured graph reads an input of its own, so that no later stage meets another kind."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from refcompiler.torch_internals import Boxed, unboxed

Call = Callable[..., Any]


def flatten_inputs(
    captured: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[fx.GraphModule, Sequence[Any], Callable[[Boxed], Call]]:
    """The graph, its inputs, and what turns a boxed function of those into one that takes what the old graph took.

    Compiled autograd passes a list, and a graph may hold parameters and buffers itself.
    """
    held = dict([*captured.named_parameters(remove_duplicate=False), *captured.named_buffers(remove_duplicate=False)])
    lists = [k for k, x in enumerate(inputs) if isinstance(x, list | tuple)]
    if not held and not lists:
        return captured, inputs, unboxed
    graph = copy.deepcopy(captured.graph)
    placeholders = graph.find_nodes(op="placeholder")
    places: list[Any] = [(k, None) for k in range(len(inputs)) if k not in lists]
    lifted: list[Any] = [(item, (k, item.args[1])) for k in lists for item in placeholders[k].users]
    lifted += [(node, held[node.target]) for node in graph.find_nodes(op="get_attr") if node.target in held]
    start = next(node for node in graph.nodes if node.op != "placeholder").prev
    for node, place in lifted:
        with graph.inserting_after(start):
            start = graph.placeholder(f"{node.name}_")
        start.meta.update(node.meta)
        node.replace_all_uses_with(start)
        graph.erase_node(node)
        places.append(place)
    emptied = [k for k in lists if placeholders[k].meta.get("steal_arg")]
    for k in lists:
        graph.erase_node(placeholders[k])

    def flat(args: Sequence[Any]) -> list[Any]:
        return [x if type(x) is not tuple else args[x[0]] if x[1] is None else args[x[0]][x[1]] for x in places]

    def adapted(call: Boxed) -> Call:
        def with_lists(*args: Any) -> Any:
            given = flat(args)
            for k in emptied:  # so that each saved tensor is freed after its last use
                args[k].clear()
            return call(given)

        return with_lists

    return fx.GraphModule(captured, graph), flat(inputs), adapted
