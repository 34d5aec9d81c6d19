"""The fused graph: which launch or call of a plan takes the results of which."""

from __future__ import annotations

from dataclasses import dataclass

from refcompiler.ir.plan import Call, Compute, Launch, Plan, tensors_in
from refcompiler.ir.program import flat, symbols_in


@dataclass(frozen=True)
class Work:
    instruction: Launch | Call
    after: list[int]  # the positions of the work whose results it takes
    inputs: list[str]  # those of the plan's inputs that it reads
    outputs: list[str]  # those of the plan's outputs that it writes, and the inputs that it changes


def fused_graph(plan: Plan) -> list[Work]:
    """In the order of the plan, with the work in the bodies of a higher-order op just before that op."""
    graph: list[Work] = []
    _add(plan, graph)
    return graph


def _add(plan: Plan, graph: list[Work]) -> None:
    makers: dict[object, set[int]] = {}  # of each tensor and each number that is read from one
    given, leaving = {*plan.inputs, *plan.constants}, {*tensors_in(plan.outputs), *plan.mutated}

    def makers_of(names: list) -> set[int]:
        return {position for name in names for position in makers.get(name, ())}

    for i in plan.instructions:
        if isinstance(i, Compute):
            makers[i.symbol] = makers_of([*tensors_in(i.operands), *symbols_in(i.operands)])
        if isinstance(i, Launch):
            kernel = plan.kernels[i.kernel]
            writes = [name for name, buffer in zip(i.tensors, kernel.buffers, strict=True) if buffer in kernel.written]
            # What a kernel updates in place, it takes from whatever wrote it before.
            reads, after = list(i.tensors), makers_of([*i.tensors, *i.scalars])
        elif isinstance(i, Call):
            arguments = [i.args, dict(i.kwargs)]
            reads = tensors_in(arguments)
            writes = [name for name in reads if i.mutates or name in i.writes]
            writes += [leaf for leaf in flat(i.results) if leaf is not None]
            after = makers_of([*reads, *symbols_in(arguments)])
            for body in i.bodies:
                start = len(graph)
                _add(body, graph)
                after.update(position for position in range(start, len(graph)) if graph[position].outputs)
        else:
            continue
        inputs = [name for name in dict.fromkeys(reads) if name in given and name not in makers]
        makers.update({name: {len(graph)} for name in writes})
        graph.append(Work(i, sorted(after), inputs, [name for name in dict.fromkeys(writes) if name in leaving]))
