"""Runs a loop inside a trace: its step is traced on its own, and the loop becomes one differentiable node.

The step is cut into a forward and a backward as any graph is. What it saves is stacked, and its gradient is a second
loop, which runs the other way:

    for t:            h, y[t], saved[t] = forward(h, x[t], w)
    for t, reversed:  dh, dx[t], share = backward(dh, dy[t], saved[t], w);  dw += share
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Targets
from refcompiler.functionalize.loops.steps import Step, TracedStep, Tracer, call, trace_step

Tensors = Sequence[torch.Tensor]


@dataclass
class Looper:
    tracer: Tracer
    targets: Targets
    _traces: dict[Any, TracedStep | None] = field(default_factory=dict)  # AOTAutograd runs a graph twice

    def run(
        self, step: Step, carries: Tensors, sequences: Tensors, fixed: Sequence[Any], length: Any, reverse: bool = False
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """`step(*carries, *slices, *fixed)` gives the next carries and then its results. Returns the last carries, and
        the results stacked in the order of the `sequences`, whose first dimension is time."""
        operands = [*carries, *sequences, *fixed]
        is_worth_a_trace = not (isinstance(length, int) and length == 1) and internals.can_trace_apart(operands)
        traced = self._traced(step, carries, sequences, fixed) if is_worth_a_trace else None
        if traced is None:
            return _unrolled(step, carries, sequences, fixed, length, reverse)
        carries = list(map(in_order, carries, traced.carry_orders))
        if traced.backward is None:
            results = internals.record_loop(traced.forward, carries, sequences, fixed, length, reverse)
        else:
            results = list(_Loop.apply(traced, length, reverse, *carries, *sequences, *fixed))
        return results[: len(carries)], results[len(carries) :]

    def _traced(self, step: Step, carries: Tensors, sequences: Tensors, fixed: Sequence[Any]) -> TracedStep | None:
        operands = [*carries, *sequences, *fixed]
        kinds = [(internals.layout_text(x), x.requires_grad) if isinstance(x, torch.Tensor) else x for x in operands]
        key = step, repr([kinds, internals.ambient_state(), internals.settings()])
        if key not in self._traces:
            self._traces[key] = trace_step(self.tracer, step, carries, sequences, fixed)
        return self._traces[key]


def in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """Dense, with its dimensions in that order in memory, from slowest to fastest."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def _unrolled(
    step: Step, carries: Tensors, sequences: Tensors, fixed: Sequence[Any], length: Any, reverse: bool
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    direction, history = -1 if reverse else 1, []
    for position in range(length)[::direction]:
        results = call(step, [*carries, *(x[position] for x in sequences), *fixed])
        carries = results[: len(carries)]
        history.append(results[len(carries) :])
    return list(carries), [torch.stack(column[::direction]) for column in zip(*history, strict=True)]


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: TracedStep, length: Any, reverse: bool, *operands: Any) -> tuple[Any, ...]:
        results = internals.record_loop(traced.forward, *traced.split(operands), length, reverse)
        results, stacks = results[: traced.result_count], results[traced.result_count :]
        ctx.loop = traced, length, reverse, list(map(internals.snapshot, operands)), stacks
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for k, x in enumerate(results) if k not in traced.tangents))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        traced, length, reverse, operands, stacks = ctx.loop
        step = traced.backward_for(frozenset(k for k, x in enumerate(gradients) if x is not None))
        known = dict(zip(traced.inputs, operands, strict=True)) | dict(zip(traced.stacked, stacks, strict=True))

        def value_of(source: fx.Node | int) -> Any:
            """A node of the forward, or the number of a result whose gradient it is."""
            if isinstance(source, fx.Node):
                return _outside(source, known)
            return zeros_of(source) if gradients[source] is None else gradients[source]

        def zeros_of(number: int) -> torch.Tensor:
            like = internals.example(traced.forward.graph.output_node().args[0][number])
            return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

        carries, sequences, fixed = (list(map(value_of, sources)) for sources in step.operands)
        orders = (
            internals.layout_of(x).order for x in internals.example(step.graph.graph.find_nodes(op="placeholder"))
        )
        carries = list(map(in_order, carries, orders))
        results = internals.record_loop(step.graph, carries, sequences, fixed, length, not reverse, step.sums)
        found = dict(zip(step.gradient_of, results, strict=True))
        return None, None, None, *(found.get(number) for number in range(len(operands)))


def _outside(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """What the step saves that is the same every time, such as a cast of the weights, is computed outside the loop."""
    if node not in known:
        if isinstance(value := internals.example(node), torch.SymInt):
            known[node] = value
        elif node.op == "get_attr":
            known[node] = operator.attrgetter(str(node.target))(node.graph.owning_module)
        else:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: _outside(source, known))
            function: Callable[..., Any] = node.target  # type: ignore[assignment]
            known[node] = function(*args, **kwargs)
    return known[node]
