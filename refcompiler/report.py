"""What `explain` returns."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from refcompiler.ir.plan import Call, Instruction, Launch
from refcompiler.ir.program import Origin
from refcompiler.pipeline import CompiledGraph


@dataclass(frozen=True)
class KernelReport:
    name: str
    device: str
    source: str
    graph: str  # "inference", "forward" or "backward"
    launches: int  # repeated layers share a kernel
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class LibraryCall:
    op: str
    reason: str
    graph: str
    origins: tuple[Origin, ...]


def _instructions(graph: CompiledGraph) -> list[Instruction]:
    return [instruction for plan in graph.plan.with_bodies() for instruction in plan.instructions]


def _kernels(graph: CompiledGraph) -> list[KernelReport]:
    launches = [instruction for instruction in _instructions(graph) if isinstance(instruction, Launch)]
    found = []
    for where, sources in graph.executable.sources.items():
        for source in sources:
            own = [launch for launch in launches if (launch.kernel, launch.device) == (source.name, where)]
            origins = tuple(dict.fromkeys(origin for launch in own for origin in launch.origins))
            device = graph.executable.devices[where].name
            found.append(KernelReport(source.name, device, source.text, graph.role, len(own), origins))
    return found


def _library_calls(graph: CompiledGraph) -> list[LibraryCall]:
    calls = (instruction for instruction in _instructions(graph) if isinstance(instruction, Call))
    return [
        LibraryCall(re.sub(r"\.out$", ".default", call.op.path), call.reason, graph.role, call.origins)
        for call in calls
        if not call.bodies
    ]


def _lines_of(origins: tuple[Origin, ...]) -> list[str]:
    return list(dict.fromkeys(f"{origin.file}:{origin.line}: {origin.code}" for origin in origins if origin.file))


def _graph_tree_lines(graph: CompiledGraph) -> list[str]:
    if (split := graph.executable.split) is None:
        return ["  no device graphs: none of its devices has them"] if graph.executable.options.graph_trees else []
    lines = []
    for runner in graph.executable.runners.values():
        region = runner.region
        count = sum(isinstance(instruction, Launch | Call) for instruction in region.plan.instructions)
        refusal = f", not recorded: {runner.refusal}" if runner.refusal else ""
        lines.append(f"  device graph {region.plan.name}: {count} launch{'es' * (count != 1)}{refusal}")
    for outside in dict.fromkeys(split.outside):
        lines.append(f"  outside device graphs: {outside.what}: {outside.reason}")
        lines += [textwrap.indent(line, " " * 6) for line in _lines_of(outside.origins)]
    return lines


@dataclass(frozen=True)
class Report:
    graphs: list[CompiledGraph]  # each stage's output; their classes are not a stable interface
    result: Any  # what the call returned

    @cached_property
    def kernels(self) -> list[KernelReport]:
        return [kernel for graph in self.graphs for kernel in _kernels(graph)]

    @cached_property
    def library_calls(self) -> list[LibraryCall]:
        return [call for graph in self.graphs for call in _library_calls(graph)]

    def __str__(self) -> str:
        counts = {"graph": len(self.graphs), "kernel": len(self.kernels), "library call": len(self.library_calls)}
        lines = [", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())]
        for graph in self.graphs:
            times = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in graph.seconds.items())
            lines += ["", f"{graph.role} graph ({times})"]
            for kernel in _kernels(graph):
                repeats = f", launched {kernel.launches} times" if kernel.launches > 1 else ""
                lines.append(f"  {kernel.name} on {kernel.device}{repeats}")
                lines += [textwrap.indent(line, " " * 6) for line in _lines_of(kernel.origins)]
            for (op, reason), count in Counter((call.op, call.reason) for call in _library_calls(graph)).items():
                lines.append(f"  {op}{f' x{count}' if count > 1 else ''}: {reason}")
            for refusal in dict.fromkeys(
                f"{r.first.op} and {r.second.op}: {r.reason}" for r in graph.schedule.refusals
            ):
                lines.append(f"  not fused: {refusal}")
            lines += _graph_tree_lines(graph)
        return "\n".join(lines)
