"""For graphs from `torch.compile`: inlines each `nested_compile_region`, and finds what autocast has made wrong.

%out = invoke_subgraph(block, %x); %y = %out[0]      ->      %y = %x.relu()

AOTAutograd would trace a region's backward apart from its callers, under whatever autocast state holds by then, so
that half and float meet in a matmul. Inlining also lets kernels fuse across regions, and equal kernels build once.
Under `refcompiler.compile` there is nothing to do here, since Dynamo has traced regions as plain calls.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.origins import origin_of
from refcompiler.ir.errors import CompileError

_REGION = torch.ops.higher_order.invoke_subgraph
_TOO_LATE = "torch.compile reaches a back end too late to put that right: call refcompiler.compile in its place."


def _body(module: fx.GraphModule, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def inline_regions(module: fx.GraphModule) -> None:
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            inline_regions(child)
    graph = module.graph
    if not (calls := graph.find_nodes(op="call_function", target=_REGION)):
        return
    for call in calls:
        region, _, *operands = call.args
        body = _body(module, region).graph
        copies = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
        with graph.inserting_before(call):
            results: Any = graph.graph_copy(body, copies)
        for node in body.find_nodes(op="get_attr"):
            copies[node].target = f"{region.target}.{node.target}"
        for node in body.nodes:
            if node.op == "call_function":
                copies[node].meta.pop("unbacked_bindings", None)  # each call reads its own sizes from data
        for item in list(call.users):
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
        graph.erase_node(call)
        if not region.users:
            graph.erase_node(region)
    module.recompile()


def with_autocast(module: fx.GraphModule, outer: dict[Any, Any]) -> Iterator[tuple[fx.Node, Any, dict[Any, Any]]]:
    """Each node of a graph and its bodies, with its module and the autocast dtype of each device type that has one."""
    states = [outer]
    for node in module.graph.nodes:
        if node.target is internals.ENTER_AUTOCAST:
            device, dtype, enabled = (*node.args, None, None)[:3]
            others = {key: value for key, value in states[-1].items() if key != device}
            states.append(others if enabled is False else others | {device: dtype})
        elif node.target is internals.EXIT_AUTOCAST and len(states) > 1:
            states.pop()
        yield node, module, states[-1]
        for source in node.all_input_nodes:
            if source.op == "get_attr" and isinstance(body := _body(module, source), fx.GraphModule):
                yield from with_autocast(body, states[-1])


def refuse_mistraced_autocast(captured: fx.GraphModule, device_types: set[str]) -> None:
    """For a graph that was traced without our two changes to Dynamo."""
    ambient = {name: torch.get_autocast_dtype(name) for name in device_types if _autocast_is_on(name)}
    first_state: dict[fx.GraphModule, dict[Any, Any]] = {}
    for node, module, state in with_autocast(captured, ambient):
        if node.target in internals.FUSED_ATTENTION_LAYERS and state:
            raise CompileError(
                f"{origin_of(node)}\n  This layer kept its fused fast path, which ignores autocast. {_TOO_LATE} "
                "Or call torch.backends.mha.set_fastpath_enabled(False)."
            )
        if node.target is _REGION and first_state.setdefault(_body(module, node.args[0]), state) != state:  # type: ignore[arg-type]
            raise CompileError(
                f"{origin_of(node)}\n  This nested_compile_region runs under two autocast settings, and was traced "
                f"under one. {_TOO_LATE} Or remove the decorator."
            )


def _autocast_is_on(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
