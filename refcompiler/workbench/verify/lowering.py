"""Checks lowering, node by node: the evaluator runs a node's steps, and PyTorch its op, on the very same operands."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.origins import origin_of
from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.evaluate import Machine
from refcompiler.pipeline import CompiledGraph
from refcompiler.runtime import host
from refcompiler.runtime.rng_state import RngState
from refcompiler.workbench.verify.closeness import Judge, coarsest
from refcompiler.workbench.verify.findings import Finding


def check_lowering(graph: CompiledGraph, inputs: Sequence[Any]) -> Machine:
    """Returns the evaluator once it has run the whole program, so that it holds the right contents of every value."""
    machine = Machine(graph.program, inputs, host.operator)
    steps = collections.deque(graph.program.steps)
    while steps and not steps[0].origins:
        machine.run(steps.popleft())
    values: dict[fx.Node, Any] = {}
    for node, formal, given in zip(graph.aten.graph.nodes, graph.program.inputs, inputs, strict=False):
        values[node] = machine.conform(formal) if isinstance(formal, ex.Value) else given
    for node in graph.aten.graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(graph.aten)
        elif node.op == "call_function":
            own = []
            while steps and steps[0].origins[-1].node == node.name:
                own.append(steps.popleft())
            try:
                values[node] = _run_node(node, own, graph, machine, values)
            except Finding:
                raise
            except Exception as error:
                raise Finding.of_crash("lower", error, [origin_of(node)]) from error
    for step in steps:
        machine.run(step)
    return machine


def is_unset(op: str) -> bool:
    """Whether an op's result has whatever its memory held."""
    return "empty" in op


def _is_library_call(steps: Sequence[pg.Step]) -> bool:
    calls = [step for step in steps if isinstance(step, pg.Extern)]
    return bool(calls) and not any(call.bodies for call in calls) and all(isinstance(step, pg.Host) for step in steps)


def _result_of_call(machine: Machine, x: Any) -> Any:
    return machine.known[ex.loads([x.expr])[0].value] if isinstance(x, Array) else machine.argument(x)


def _run_node(
    node: fx.Node, steps: Sequence[pg.Step], graph: CompiledGraph, machine: Machine, values: dict[fx.Node, Any]
) -> Any:
    """The node's result by our steps. Later nodes get that, so that differences in rounding never add up."""
    op: Any = node.target
    given: Any = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    lowered, rng_state = graph.nodes[node], RngState()
    for step in steps:
        machine.run(step)
    if op is internals.USER_KERNEL_ON_COPIES:
        strides = {name: given[1]["kwargs"][name].stride() for name in lowered}
        return {
            name: machine.argument(pg.Ref(x.expr.value, x.shape, x.expr.at, strides[name]))
            for name, x in lowered.items()
        }
    if _is_library_call(steps):
        return pg.map_tree(functools.partial(_result_of_call, machine), lowered)
    if op is torch.ops.aten.copy_.default:
        return given[0][1].to(given[0][0].dtype)
    if lowered is None:
        return None
    with rng_state.again():
        result = op(*given[0], **given[1])
    if op is operator.getitem or not any(isinstance(x, Array) for x in pg.flat(lowered)):
        return result
    # One op on halves computes in float32. Where eager's kernel does not, the float64 run shows it.
    precision = torch.float64 if coarsest([given, result]) == torch.float64 else torch.float32
    judge = Judge.of_call(op, given, rng_state, precision, widen=True)
    draws_its_own = graph.executable.options.numerics == "fast" and torch.Tag.nondeterministic_seeded in op.tags
    used = {user.args[1] for user in node.users} if isinstance(lowered, list | tuple) else {0}
    results = list(pg.flat(result))
    for number, (array, want) in enumerate(zip(pg.flat(lowered), results, strict=True)):
        if not isinstance(array, Array) or want is None or number not in used:
            continue
        got = machine.elements(array.shape, array.expr)
        if not (draws_its_own or is_unset(str(op))) and (problem := judge.difference(number, got, want)):
            raise Finding("lower", f"its lowering differs from eager: {problem}", [origin_of(node)], origin_of(node).op)
        if not internals.share_storage(want, given):
            results[number] = torch.empty_like(want, dtype=got.dtype).copy_(got)
    return results if isinstance(lowered, list | tuple) else results[0]
