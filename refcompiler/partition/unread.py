"""Finds the inputs that need not outlive the forward, though a second derivative runs the forward again.

For example:

    loss = (x.mean(0) * w).sum()      forward: saves the mean

The gradients depend on `x` through the mean alone. So the forward can run again on zeros, if the saved mean then takes
the place of theirs. Such a saved value is a *shortcut*.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.provenance import captured_name
from refcompiler.ir.program import flat


class Unread(NamedTuple):
    inputs: tuple[int, ...] = ()  # of the captured graph
    shortcuts: tuple[tuple[str, int], ...] = ()  # a captured node's name, and which saved value is its result


def find_unread(forward: fx.GraphModule, saved: Sequence[fx.Node], overwritten: Collection[fx.Node]) -> Unread:
    places = {node: place for place, node in enumerate(saved)}
    shortcuts = {node: name for node in saved if (name := captured_name(node)) and internals.is_checked_save(node)}

    # The nodes whose true values a second run needs, even with every shortcut taken.
    needed: set[fx.Node] = set()
    for node in reversed(forward.graph.nodes):
        if node.op == "output" or _is_size(node):
            continue
        is_read = node in places or not needed.isdisjoint(node.users)
        if (is_read and node not in shortcuts) or not _runs_on_zeros(node):
            needed.add(node)

    unread = {
        node: number
        for node in forward.graph.find_nodes(op="placeholder")
        if node not in needed and node not in overwritten and internals.is_plain(internals.example(node))
        if (number := internals.input_number(node)) is not None
    }
    made_from_zeros, taken = set(unread), []
    for node in forward.graph.nodes:
        if not made_from_zeros.isdisjoint(node.all_input_nodes) and not _is_size(node):
            if node in shortcuts:
                taken.append((shortcuts[node], places[node]))
            else:
                made_from_zeros.add(node)
    return Unread(tuple(unread.values()), tuple(taken))


def _is_size(node: fx.Node) -> bool:
    """Zeros have the sizes of the input that they stand for."""
    value = internals.example(node)
    return isinstance(value, torch.SymInt) and not internals.depends_on_data(value)


def _runs_on_zeros(node: fx.Node) -> bool:
    """Not a check, a size or a number read from data, a draw, or a look at the memory around a tensor."""
    results = list(flat(internals.example(node)))
    if not all(isinstance(x, torch.Tensor) for x in results) or node.meta.get("unbacked_bindings"):
        return False
    return not internals.draws(node) and "as_strided" not in str(node.target)
