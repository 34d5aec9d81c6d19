"""Runs a graph once in eager mode and keeps every node's value, so that any part of it can be cut out and run alone."""

from __future__ import annotations

import contextlib
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.workbench.verify.call import Evidence
from refcompiler.workbench.verify.replay import copied

_SET_STATE = (internals.ENTER_AUTOCAST, internals.EXIT_AUTOCAST, internals.SET_GRAD_ENABLED)


class State(NamedTuple):
    autocast: dict[str, torch.dtype]
    grad_enabled: bool


def is_item_of_results(node: fx.Node) -> bool:
    """Whether it only picks one result of a node that has several."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(internals.example(source), list | tuple)


class Recording(fx.Interpreter):
    """`steps` are the nodes that can be kept or left out. The state that each ran in replaces the nodes that set it."""

    def __init__(self, evidence: Evidence, is_aten: bool) -> None:
        super().__init__(evidence.graph, garbage_collect_values=False)
        self.ambient = State(evidence.autocast, evidence.grad_enabled)
        self.states: dict[fx.Node, State] = {}
        self._is_aten = is_aten
        self._given = dict(zip(self.graph.find_nodes(op="placeholder"), evidence.inputs, strict=True))
        inputs = zip(copied(list(evidence.inputs)), evidence.inputs, strict=True)
        with contextlib.ExitStack() as stack, torch.random.fork_rng([]):
            stack.enter_context(torch.set_grad_enabled(evidence.grad_enabled))
            # An ATen graph has its casts written out, and autocast must add no more.
            for name, dtype in ({} if is_aten else evidence.autocast).items():
                stack.enter_context(torch.autocast(name, dtype))
            self.run(
                *(internals.as_non_leaf(x) if getattr(x, "requires_grad", False) else x for x, _ in inputs),
                enable_io_processing=False,
            )
        computes = (node for node in self.graph.nodes if node.op.startswith("call_"))
        self.steps = [node for node in computes if node.target not in _SET_STATE and not is_item_of_results(node)]

    def run_node(self, n: fx.Node) -> Any:
        self.states[n] = self.ambient if self._is_aten else State(internals.autocast_state(), torch.is_grad_enabled())
        return super().run_node(n)

    def value(self, node: fx.Node) -> Any:
        """An input as it was before the graph changed it."""
        return self._given[node] if node in self._given else self.env[node]
