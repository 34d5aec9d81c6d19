"""Finds the stretches of a captured graph that repeat, as a model's layers do, so that tracing pays for each once.

    embed  [norm attend norm feed]  [norm attend norm feed]  [norm attend norm feed]  head

Only speed depends on what is found here. Tracing checks for itself that one stretch can stand for another.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.program import flat
from refcompiler.torch_internals import Layer, example

_SHORTEST = 4  # nodes
_MOST_PERIODS_TRIED = 8


def repeated_layers(captured: fx.GraphModule) -> list[Layer]:
    nodes = [node for node in captured.graph.nodes if node.op not in ("placeholder", "output")]
    layers = [layer for period in _periods(*kinds_of(nodes)) for layer in _layers(nodes[period])]
    counts = collections.Counter(layer.form for layer in layers)
    return [layer for layer in layers if counts[layer.form] > 1]


def kinds_of(nodes: Sequence[fx.Node]) -> tuple[list[int], Mapping[int, list[int]]]:
    """A number for each node, which those share that make the same call from the same line, and where each occurs."""
    numbers: dict[Any, int] = {}
    kinds = [numbers.setdefault((node.target, node.stack_trace), len(numbers)) for node in nodes]
    places = collections.defaultdict(list)
    for position, kind in enumerate(kinds):
        places[kind].append(position)
    return kinds, places


def _repeats(kinds: list[int], start: int, length: int) -> bool:
    middle, end = start + length, start + 2 * length
    return end <= len(kinds) and kinds[middle - 1] == kinds[end - 1] and kinds[start:middle] == kinds[middle:end]


def periods_from(start: int, kinds: list[int], places: Mapping[int, list[int]], shortest: int) -> Iterator[int]:
    """The lengths of the stretches that begin there, and repeat at once."""
    first = bisect.bisect_left(later := places[kinds[start]], start + shortest)
    lengths = (position - start for position in later[first : first + _MOST_PERIODS_TRIED])
    return (length for length in lengths if _repeats(kinds, start, length))


def _periods(kinds: list[int], places: Mapping[int, list[int]]) -> Iterator[slice]:
    """Each round of each run that repeats at once."""
    start = 0
    while start < len(kinds):
        length = next(periods_from(start, kinds, places, _SHORTEST), 0)
        goes_on = length > 0
        while goes_on:
            yield slice(start, start + length)
            goes_on, start = _repeats(kinds, start, length), start + length
        start += not length


def _layers(stretch: Sequence[fx.Node]) -> Iterator[Layer]:
    """The parts of a stretch that only compute: they change nothing outside, and give tensors of their own."""
    pending = [stretch]  # a cut gives its parts new inputs and outputs, so they are looked at again
    while pending:
        if len(nodes := pending.pop()) < _SHORTEST:
            continue
        inside = set(nodes)
        inputs = tuple(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
        outputs = tuple(node for node in nodes if not inside.issuperset(node.users))
        if cuts := _cuts(nodes, inputs, outputs):
            parts = [list(part) for is_cut, part in itertools.groupby(nodes, cuts.__contains__) if not is_cut]
            pending += reversed(parts)
        else:
            yield Layer(tuple(nodes), inputs, outputs, _form(nodes, inputs, outputs))


def _cuts(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> set[fx.Node]:
    given, made = {x for node in inputs for x in _memory(node)}, collections.Counter(flat(list(map(_memory, outputs))))
    cuts = {node for node in outputs if any(x in given or made[x] > 1 for x in _memory(node))}
    return cuts | {node for node in nodes if not computes(node) or _updates(node, given)}


def _form(nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Hashable:
    name: dict[fx.Node, Any] = {node: f"%{k}" for k, node in enumerate([*inputs, *nodes])}
    arguments = [(fx.node.map_arg((x.args, x.kwargs), name.__getitem__), x.meta.get("custom")) for x in nodes]
    return *((node.target, node.stack_trace) for node in nodes), repr([arguments, [name[node] for node in outputs]])


def computes(node: fx.Node) -> bool:
    """Whether we know that a node gives a value, and does the same each time that it is traced.

    A node with no value switches a mode, and a user's function may do anything. Under a transform of `torch.func`, a
    call also leaves something in that transform's own records, which a copy of its ATen nodes would not.
    """
    if example(node) is None or node.meta.get("unbacked_bindings"):
        return False
    if any(map(internals.is_func_wrapper, flat(example([node, *node.all_input_nodes])))):
        return False
    if node.op == "call_method":
        return hasattr(torch.Tensor, str(node.target))
    return bool(internals.called_name(node) or internals.namespace_of(node.target))


def _updates(node: fx.Node, memory: set[int]) -> bool:
    return any(memory.intersection(_memory(written)) for written in internals.written_by(node))


def _memory(node: fx.Node) -> list[int]:
    return internals.storages_in(example(node))
