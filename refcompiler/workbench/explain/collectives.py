"""Reads from a plan what runs while each of its collectives is under way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from refcompiler.collectives.tasks import is_a_wait, sizes_in, starts_a_collective
from refcompiler.ir import plan as pl
from refcompiler.ir.program import Origin
from refcompiler.pipeline import CompiledGraph
from refcompiler.workbench.units import size

_MOST_NAMED = 6


@dataclass(frozen=True)
class Collective:
    op: str  # such as "all_reduce"
    graph: str
    bytes: int  # of its result
    overlaps: tuple[str, ...]  # the kernels and library calls between its start and its wait
    origins: tuple[Origin, ...] = field(repr=False)
    overlapped_origins: tuple[Origin, ...] = field(repr=False)

    def __str__(self) -> str:
        names = [f"{name} x{count}" if count > 1 else name for name, count in Counter(self.overlaps).items()]
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
        return f"{self.op} of {size(self.bytes)} overlaps {', '.join(names) or 'nothing'}"


def collectives_of(graph: CompiledGraph) -> list[Collective]:
    """In the order that they start in. Those in the bodies of `cond` and `while_loop` come first."""
    return [each for plan in graph.plan.with_bodies() for each in _in_plan(plan, graph)]


def _in_plan(plan: pl.Plan, graph: CompiledGraph) -> Iterator[Collective]:
    work = [i for i in plan.instructions if isinstance(i, pl.Launch | pl.Call)]
    waits = {pl.tensors_of(i)[0]: place for place, i in enumerate(work) if is_a_wait(i)}
    sizes = sizes_in(plan, graph.program.hints)
    for place, start in enumerate(work):
        if isinstance(start, pl.Call) and starts_a_collective(start):
            ends = [waits[result] for result in pl.defines(start) if result in waits]
            between = work[place + 1 : min(ends, default=len(work))]
            between = [i for i in between if not (starts_a_collective(i) or is_a_wait(i))]
            names = tuple(i.kernel if isinstance(i, pl.Launch) else i.op.path.rpartition(".")[0] for i in between)
            nbytes = sum(sizes.get(result, 0) for end in ends for result in pl.defines(work[end]))
            origins = tuple(origin for i in between for origin in i.origins)
            yield Collective(start.op.path.split(".")[1], graph.role, nbytes, names, start.origins, origins)
