"""Traces the step of a loop to ATen graphs: a forward, and a backward for whichever of its results have gradients."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.program import flat
from refcompiler.torch_internals import example

aten = torch.ops.aten
Step = Callable[..., Sequence[Any]]  # a captured graph, or a function


class Tracer(NamedTuple):
    """The stages of the pipeline that a step goes through by itself."""

    trace: Callable[[torch.nn.Module, Sequence[Any]], tuple[fx.GraphModule, internals.Convention]]
    # Gives the forward and the backward. One's outputs end with what it saves, and the other's inputs begin with it.
    partition: Callable[[fx.GraphModule, internals.Convention], Sequence[Any]]


class BackwardStep(NamedTuple):
    graph: fx.GraphModule
    # Its carries, sequences and fixed operands. Each is a node of the forward, or the number of a result's gradient.
    operands: tuple[list[fx.Node | int], ...]
    gradient_of: list[int | None]  # for each result, the number of one of the forward's operands
    sums: int


def call(step: Step, operands: Sequence[Any]) -> list[Any]:
    """A graph is run node by node, so that its ops are traced with its own source lines."""
    return list(flat(fx.Interpreter(step).run(*operands) if isinstance(step, fx.GraphModule) else step(*operands)))


class _WithOwnResults(torch.nn.Module):
    """AOTAutograd would treat a result that is also an operand, or another result, as a view to take afterwards."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.steps = [step]

    def forward(self, *operands: Any) -> list[torch.Tensor]:
        return [x.clone() for x in call(self.steps[0], operands)]


def trace_step(tracer: Tracer, step: Step, carries: Any, sequences: Any, fixed: Any) -> TracedStep | None:
    """None for a step that cannot stand for all the others: one that changes a carry's type, or has side effects."""
    operands, count = [*carries, *sequences, *fixed], len(carries)
    with internals.tracing_apart(operands):
        given = [internals.stand_in(x, is_steady=False) for x in carries]
        given += [internals.dense_like(internals.stand_in(x, is_steady=True)[0]) for x in sequences]
        given += [internals.stand_in(x, is_steady=True) for x in fixed]
        for x, original in zip(given, operands, strict=True):
            if isinstance(x, torch.Tensor):
                x.requires_grad_(original.requires_grad and torch.is_grad_enabled())
        # A carry has the layout that the step gives it, and has a gradient if it comes to depend on something that has.
        while True:
            results = call(step, given)
            if not all(map(internals.is_plain, results)) or not all(map(_has_same_type, given[:count], results)):
                return None
            before = [x.requires_grad for x in given[:count]]
            after = [had or x.requires_grad for had, x in zip(before, results, strict=False)]
            given[:count] = [
                internals.dense_like(x).requires_grad_(has) for x, has in zip(results, after, strict=False)
            ]
            if before == after:
                break
        graph, convention = tracer.trace(_WithOwnResults(step), given)
        if convention.tokens or convention.written(len(given)):
            return None
        forward, backward = tracer.partition(graph, convention) if convention.trains else (graph, None)
    orders = [internals.layout_of(x).order for x in given[:count]]
    return TracedStep(forward, backward, orders, len(sequences), len(results), convention.with_tangents)


def _has_same_type(a: torch.Tensor, b: torch.Tensor) -> bool:
    same_shape = a.dim() == b.dim() and all(internals.guard_or_false(m == n) for m, n in zip(a.shape, b.shape))  # noqa: B905
    return same_shape and (a.dtype, a.device) == (b.dtype, b.device)


def _following(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose elements depend on some. A size does not."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) and not isinstance(example(node), torch.SymInt):
            found.add(node)
    return found


@dataclass
class TracedStep:
    forward: fx.GraphModule  # after the step's own results, it returns those of `stacked`
    backward: fx.GraphModule | None
    carry_orders: list[list[int]]
    sequence_count: int
    result_count: int
    tangents: list[int]  # the results that can have a gradient
    _backwards: dict[frozenset[int], BackwardStep] = field(default_factory=dict)

    def __post_init__(self) -> None:
        graph = self.forward.graph
        self.inputs = graph.find_nodes(op="placeholder")
        carries, slices, _ = self.split(self.inputs)
        outputs: list[Any] = list(flat(graph.output_node().args[0]))
        self.saved = outputs[self.result_count :]
        self.varying = _following(graph, [*carries, *slices, *filter(internals.draws, graph.nodes)])
        self.stacked = [node for node in dict.fromkeys(self.saved) if node in self.varying and node not in slices]
        graph.output_node().args = ([*outputs[: self.result_count], *self.stacked],)
        self.forward.recompile()

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """Into the carries, the sequences and the fixed ones."""
        first, second = len(self.carry_orders), len(self.carry_orders) + self.sequence_count
        return operands[:first], operands[first:second], operands[second:]

    def backward_for(self, with_gradients: frozenset[int]) -> BackwardStep:
        if with_gradients not in self._backwards:
            self._backwards[with_gradients] = self._specialized(with_gradients)
        return self._backwards[with_gradients]

    def _specialized(self, with_gradients: Collection[int]) -> BackwardStep:
        """Eager computes nothing for a result with no gradient. Zeros would cost time, and 0 * inf is NaN."""
        assert self.backward is not None
        graph = copy.deepcopy(self.backward.graph)
        inputs = graph.find_nodes(op="placeholder")
        tangents = dict(zip(self.tangents, inputs[len(self.saved) :], strict=True))
        gradients: list[Any] = list(flat(graph.output_node().args[0]))
        carries, slices, fixed = self.split(range(len(self.inputs)))
        live = set(with_gradients)
        while True:
            reached = _following(graph, (tangents[k] for k in live if k in tangents))
            if live >= (handed_on := {k for k in carries if gradients[k] in reached}):
                break
            live |= handed_on
        carried = [k for k in carries if k in live]
        for k in carried:
            tangents[k] = tangents.get(k) or _like(graph, graph.placeholder, f"unused_{k}", self.inputs[k])
        results = [gradients[k] if gradients[k] in reached else _zeros_like(graph, tangents[k]) for k in carried]
        stacked, summed = ([k for k in numbers if gradients[k] in reached] for numbers in (slices, fixed))
        graph.output_node().args = ([*results, *(gradients[k] for k in (*stacked, *summed))],)
        _drop_terms(graph, _following(graph, tangents.values()) - reached)

        sources: dict[fx.Node, fx.Node | int] = dict(zip(inputs, self.saved, strict=False))
        sources |= {node: k for k, node in tangents.items() if k not in carried}
        used = [node for node in sources if node.users]
        moving = [node for node in used if sources[node] in self.varying or sources[node] in live]
        steady = [node for node in used if node not in moving]
        _order_inputs(graph, [*(tangents[k] for k in carried), *moving, *steady])
        operands = [*carried], [sources[node] for node in moving], [sources[node] for node in steady]
        gradient_of = [*(k if gradients[k] in reached else None for k in carried), *stacked, *summed]
        return BackwardStep(fx.GraphModule(self.backward, graph), operands, gradient_of, len(summed))


def _like(graph: fx.Graph, make: Callable[[Any], fx.Node], argument: Any, other: fx.Node) -> fx.Node:
    with graph.inserting_before(graph.output_node()):
        node = make(argument)
    node.meta["val"] = other.meta["val"]
    return node


def _zeros_like(graph: fx.Graph, x: fx.Node) -> fx.Node:
    return _like(graph, lambda source: graph.call_function(aten.zeros_like.default, (source,)), x, x)


def _drop_terms(graph: fx.Graph, zeros: set[fx.Node]) -> None:
    """Takes what follows from missing gradients alone out of the sums that it enters, and removes it."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        kept = [term for term in node.args if term not in zeros]
        is_whole = len(kept) == 1 and internals.layout_text(example(kept[0])) == internals.layout_text(example(node))
        if is_whole and not node.kwargs:
            node.replace_all_uses_with(kept[0])
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and example(node) is not None:
            graph.erase_node(node)


def _order_inputs(graph: fx.Graph, inputs: list[fx.Node]) -> None:
    for node in graph.find_nodes(op="placeholder"):
        if node not in inputs:
            graph.erase_node(node)
    for node in reversed(inputs):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)
