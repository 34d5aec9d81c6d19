"""Checks what happens to a graph before lowering: each decomposition, the whole trace, and each of a user's passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.origins import origin_of
from refcompiler.ir.program import flat
from refcompiler.runtime.rng_state import RngState
from refcompiler.workbench.verify.closeness import Judge, coarsest
from refcompiler.workbench.verify.findings import Finding
from refcompiler.workbench.verify.replay import as_traced, copied, run_aten


def precision_of(graphs: Sequence[fx.GraphModule]) -> torch.dtype:
    return coarsest([node.meta.get("val") for each in graphs for node in each.graph.nodes])


def observe(function: Callable[..., Any], inputs: Sequence[Any], rng_state: RngState) -> dict[str, Any]:
    """Runs on copies, forward and then backward from seeded gradients, and returns all that a caller could see."""
    leaves, mode = copied(list(inputs)), torch.is_grad_enabled()
    # A leaf may not be changed in place, and the real input may be no leaf.
    inner = [isinstance(x, torch.Tensor) and not x.is_leaf for x in inputs]
    args = [internals.as_non_leaf(x) if is_inner else x for x, is_inner in zip(leaves, inner, strict=True)]
    with rng_state.again(), torch.set_grad_enabled(mode):
        seen = {f"output {k}": x for k, x in enumerate(flat(function(*args)))}
        seen |= {f"input {k} afterwards": x for k, x in enumerate(args) if isinstance(x, torch.Tensor)}
        live = [x for name, x in seen.items() if name.startswith("output") and getattr(x, "requires_grad", False)]
        wanted = {k: x for k, x in enumerate(leaves) if getattr(x, "requires_grad", False)}
        if live and wanted:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(x.shape, generator=generator).to(x.device, x.dtype) for x in live]
            with internals.autocast_disabled():
                gradients = torch.autograd.grad(live, list(wanted.values()), seeds, materialize_grads=True)
            seen |= {f"the gradient of input {k}": x for k, x in zip(wanted, gradients, strict=True)}
    return seen


class DecompositionCheck:
    """While `watching`, holds each op that eager runs against its decomposition, on the same arguments."""

    def __init__(self, table: Mapping[Any, Callable[..., Any]]) -> None:
        self._table, self._wrong = table, list[tuple[Any, str]]()
        self.watching = functools.partial(internals.OpWatcher, self._run)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op not in self._table or self._wrong or internals.mutates_arguments(op):
            return op(*args, **kwargs)
        rng_state, want = RngState(), op(*args, **kwargs)
        with as_traced():
            with rng_state.again():
                got = self._table[op](*args, **kwargs)
            if got is not NotImplemented:
                judge = Judge.of_call(op, (args, kwargs), rng_state, coarsest([args, want]), widen=True)
                if problem := judge.first_difference([got], [want]):
                    self._wrong.append((op, problem))
        return want

    def conclude(self, graphs: Sequence[fx.GraphModule]) -> None:
        for op, problem in self._wrong:
            nodes = (node for each in graphs for node in each.graph.nodes if node.meta.get("original_aten") is op)
            origins = [origin_of(node)._replace(op=str(op)) for node in nodes]
            raise Finding("functionalize", f"its decomposition differs from eager: {problem}", origins, str(op))


def check_trace(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    rng_state: RngState,
    seen: tuple[Mapping[str, Any], Mapping[str, Any]],
    precision: torch.dtype,
) -> None:
    """`seen` is what `observe` gave for the ATen graphs, run in eager mode, and for the captured graph."""
    got, want = seen
    if got.keys() != want.keys():
        raise Finding("functionalize", f"only one of eager and its trace has {min(got.keys() ^ want.keys())}")
    judge = Judge(lambda given: list(observe(captured, given, rng_state).values()), list(inputs), precision)
    if problem := judge.first_difference([got[name] for name in want], list(want.values()), list(want)):
        raise Finding("functionalize", f"the ATen graphs differ from eager: {problem}")


def check_pass(name: str, before: fx.GraphModule, after: fx.GraphModule, inputs: Sequence[Any]) -> None:
    rng_state = RngState()

    def run(graph: fx.GraphModule, given: Sequence[Any]) -> list[Any]:
        with rng_state.again():
            return list(flat([run_aten(graph, args := copied(list(given))), args]))

    judge = Judge(functools.partial(run, before), list(inputs), precision_of([before, after]))
    if problem := judge.first_difference(run(after, inputs), run(before, inputs)):
        kept = {node.format_node() for node in after.graph.nodes}
        changed = [node for node in before.graph.nodes if node.op == "call_function" and node.format_node() not in kept]
        raise Finding("pass", f"the graph's results changed: {problem}", list(map(origin_of, changed)), name)
