"""Removes a wait for what has been awaited already. Tracing DTensor leaves many, and each would hold others back."""

from __future__ import annotations

from typing import Any

from torch import fx

from refcompiler.collectives import kinds


def remove_repeated_waits(module: fx.GraphModule) -> None:
    repeated = [node for node in module.graph.nodes if kinds.path_of(node) == kinds.WAIT and _is_awaited(node.args[0])]
    for node in repeated:
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
    if repeated:
        module.recompile()


def _is_awaited(node: Any) -> bool:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return kinds.path_of(node) == kinds.WAIT
