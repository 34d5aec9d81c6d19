"""The fused graph: which launch or call of a plan takes the results of which."""

from __future__ import annotations

from dataclasses import dataclass

from refcompiler.ir.plan import Call, Launch, Plan, defines, reads, tensors_in, tensors_of
from refcompiler.ir.program import Bind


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

    for i in plan.instructions:
        # What is updated in place is taken from whatever wrote it before.
        after = {position for name in reads(i) for position in makers.get(name, ())}
        if isinstance(i, Bind):
            makers[i.symbol] = after
        if not isinstance(i, Launch | Call):
            continue
        for body in i.bodies if isinstance(i, Call) else ():
            start = len(graph)
            _add(body, graph)
            after.update(position for position in range(start, len(graph)) if graph[position].outputs)
        inputs = [name for name in dict.fromkeys(tensors_of(i)) if name in given and name not in makers]
        writes = [*plan.writes(i), *defines(i)]
        makers.update({name: {len(graph)} for name in writes})
        graph.append(Work(i, sorted(after), inputs, [name for name in dict.fromkeys(writes) if name in leaving]))
