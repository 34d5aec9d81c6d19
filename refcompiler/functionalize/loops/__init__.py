"""Loops: each way to write one becomes the same operator, whose step is traced once.

    scan, map, associative_scan      operators.py
    nn.LSTM, nn.GRU, nn.RNN          networks.py
    for t in range(T)                rolling.py, which finds them with rounds.py and parts.py

All three call `Looper.run`, in looper.py, which also differentiates the loop. lower/loops/ takes it from there.
"""

from __future__ import annotations

from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.loops import networks, operators, rolling
from refcompiler.functionalize.loops.looper import Looper


def with_loops(captured: fx.GraphModule, looper: Looper) -> fx.GraphModule:
    """A copy to trace in its place, if it has any loop. A second derivative starts from the graph as it was."""
    has_one = any(operators.is_a_loop(node) or networks.is_a_network(node) for node in captured.graph.nodes)
    if not has_one and next(rolling.loops_in(captured), None) is None:
        return captured
    return _replaced(internals.copy_of_graph(captured), looper)


def _replaced(module: fx.GraphModule, looper: Looper) -> fx.GraphModule:
    def with_inner_loops(step: fx.GraphModule) -> fx.GraphModule:
        return _replaced(step, looper)

    for found in rolling.loops_in(module):
        rolling.roll(module, found, looper, with_inner_loops)
    for node in list(module.graph.nodes):
        if operators.is_a_loop(node):
            operators.replace(node, looper, with_inner_loops)
        elif networks.is_a_network(node):
            networks.replace(node, looper)
    return module
