"""What `explain` returns."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from refcompiler.backends.registry import HOST
from refcompiler.ir.errors import UsageError
from refcompiler.ir.expr import unwidened
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.ir.plan import Call, Launch
from refcompiler.ir.printer import format_kernel
from refcompiler.ir.program import Origin
from refcompiler.pipeline import CompiledGraph
from refcompiler.schedule.steering import Decision
from refcompiler.workbench import export
from refcompiler.workbench.explain import advice
from refcompiler.workbench.explain.collectives import Collective, collectives_of
from refcompiler.workbench.explain.hotspots import Expense, Hotspot, costliest, estimate, traced_costs
from refcompiler.workbench.explain.memory import Footprint, footprint
from refcompiler.workbench.explain.stages import STAGES, Stage
from refcompiler.workbench.explain.stopwatch import Cost, Rates, Stopwatch, Timing, rates_of
from refcompiler.workbench.explain.traffic import kernel_bytes, kernel_flops
from refcompiler.workbench.units import counted, duration, flop_rate, size

_RATES: dict[str | None, str] = {"bandwidth": "bandwidth", "arithmetic": "arithmetic rate"}
_SLOWEST = 12
_OUTSIDE = "code outside the graphs"
_LINES_OF_A_HOTSPOT = 3


@dataclass(frozen=True)
class TakenChoice:
    kind: str
    pick: Any
    options: tuple[Any, ...]  # the default first
    about: str  # "phase 1", the op that the scheduler decided on, or "" for the whole kernel

    def __str__(self) -> str:
        default = "" if self.pick == self.options[0] else f" (default {self.options[0]})"
        return f"{self.kind}{f' of {self.about}' if self.about else ''} = {self.pick}{default}"


@dataclass(frozen=True)
class KernelReport:
    name: str
    device: str
    source: str = field(repr=False)
    graph: str  # "inference", "forward" or "backward"
    launches: int  # repeated layers share a kernel
    origins: tuple[Origin, ...] = field(repr=False)
    loops: str = field(repr=False)
    bytes_moved: int  # by one launch, which reads or writes each element once
    bytes_written: int  # of those
    bytes_reread: int  # beyond those, by the later passes over rows that are too long to hold
    programs: int | None  # the size of its grid, on a GPU
    flops: int  # of one launch
    # With `measure=True`: the time of one launch, and the share that it reaches of the rate that binds it.
    seconds: float | None = None
    share: float | None = None
    bound: str | None = None  # "bandwidth" or "arithmetic"
    choices: tuple[TakenChoice, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class LibraryCall:
    op: str
    reason: str
    graph: str
    origins: tuple[Origin, ...] = field(repr=False)
    # With `measure=True`, as for a kernel. Arithmetic is known for products, convolutions and attention.
    flops: int | None = None
    bytes_moved: int | None = None
    seconds: float | None = None
    share: float | None = None
    bound: str | None = None
    advice: str = ""  # what the user could change, or that nothing is needed


@dataclass(frozen=True)
class RefusedFusion:
    first: Origin
    second: Origin
    reason: str
    graph: str


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    file: str
    line: int
    code: str
    advice: str = ""  # as for a library call


def kernels_of(graph: CompiledGraph, stopwatch: Stopwatch | None = None) -> list[KernelReport]:
    launches = defaultdict(list)
    for work in graph.plan.every(Launch):
        launches[work.kernel, work.device].append(work)
    kernels = graph.plan.every_kernel
    deciding: defaultdict[str | Origin, list[Decision]] = defaultdict(list)
    for decision in graph.decisions:
        deciding[decision.kernel or decision.origins[-1]].append(decision)
    found = []
    for where, sources in graph.executable.sources.items():
        device = graph.executable.devices[where]
        for source in sources:
            own, kernel = launches[source.name, where], kernels[source.name]
            origins = tuple(dict.fromkeys(origin for launch in own for origin in launch.origins))
            occupancy, tiles = device.occupancy(source), graph.tiles(source.name, where) if kernel.dots else []
            programs, (read, reread, written) = occupancy.programs, kernel_bytes(kernel, occupancy, tiles)
            about = source.name, device.name, source.text, graph.role, len(own), origins
            loops = format_kernel(kernel, source.name)
            choices = _choices(deciding[source.name], [d for origin in own[0].origins for d in deciding[origin]])
            cost = Cost(flops := kernel_flops(kernel, tiles), read + written, _arithmetic_dtype(kernel), where)
            timing = stopwatch.of_kernel(graph.executable, source.name, cost) if stopwatch else Timing()
            found.append(
                KernelReport(*about, loops, read + written, written, reread, programs, flops, *timing, choices)
            )
    return found


def _choices(own: Iterable[Decision], earlier: Iterable[Decision]) -> tuple[TakenChoice, ...]:
    about = [(d, d.origins[-1].op) for d in earlier]
    about += [(d, "" if d.choice.phase is None else f"phase {d.choice.phase}") for d in own]
    return tuple(dict.fromkeys(TakenChoice(d.choice.kind, d.pick, d.choice.options, what) for d, what in about))


def _arithmetic_dtype(kernel: Kernel) -> torch.dtype:
    """Only a matrix product computes in halves."""
    operands = {unwidened(x).dtype for dot in kernel.dots for x in dot.operands} & (FLOATS | HALVES)
    dtypes = operands or {buffer.dtype for buffer in kernel.buffers} & FLOATS
    return (max if operands else min)(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)


def op_of(call: Call) -> str:
    return re.sub(r"\.out$", ".default", call.op.path)


def library_call(call: Call, graph: CompiledGraph, stopwatch: Stopwatch | None) -> LibraryCall:
    cost, timing = stopwatch.of_call(call) if stopwatch else (None, Timing())
    flops, moved = (cost.flops, cost.bytes_moved) if cost else (None, None)
    advised = advice.for_library_call(op_of(call), call.reason, graph.executable.options.numerics)
    return LibraryCall(op_of(call), call.reason, graph.role, call.origins, flops, moved, *timing, advised)


def library_calls_of(graph: CompiledGraph, stopwatch: Stopwatch | None = None) -> list[LibraryCall]:
    return [library_call(call, graph, stopwatch) for call in graph.plan.every(Call) if not call.bodies]


def total_seconds(work: KernelReport | LibraryCall) -> float:
    return (work.seconds or 0.0) * getattr(work, "launches", 1)


def _expenses(graph: CompiledGraph, stopwatch: Stopwatch | None) -> Iterator[Expense]:
    for kernel in kernels_of(graph, stopwatch):
        seconds, bound = estimate(kernel.flops, kernel.bytes_moved, kernel.device)
        total = total_seconds(kernel) if stopwatch else seconds * kernel.launches
        advised = advice.for_kernel(bound and (kernel.bound or bound), kernel.share)
        yield Expense(kernel.name, graph.role, total, advised, kernel.origins)
    calls = [call for call in graph.plan.every(Call) if not call.bodies]
    for call, cost in zip(calls, traced_costs(graph, calls), strict=True):
        # By the device that was asked for, since host tensors stand in for an absent or emulated one's.
        targets = (target.name for where in call.devices if (target := graph.executable.devices.get(where)))
        device, work = next((name for name in targets if name != HOST), HOST), library_call(call, graph, stopwatch)
        total = total_seconds(work) if stopwatch else estimate(*cost, device)[0]
        yield Expense(work.op, graph.role, total, work.advice, work.origins)


def hotspot_title(spot: Hotspot) -> str:
    where = f" ({spot.graph})" if spot.graph else ""
    return f"{spot.share:.0%}{f', {duration(spot.seconds)}' if spot.seconds else ''}: {spot.what}{where}"


def measured(work: KernelReport | LibraryCall) -> str:
    return f"{duration(work.seconds)}, {work.share:.0%} of the {_RATES[work.bound]}" if work.seconds else ""


def refusals_of(graph: CompiledGraph) -> list[RefusedFusion]:
    return [RefusedFusion(r.first, r.second, r.reason, graph.role) for r in dict.fromkeys(graph.schedule.refusals)]


def _places(origins: Iterable[Origin | GraphBreak]) -> list[str]:
    return list(dict.fromkeys(f"      {at.file}:{at.line}: {at.code}" for at in origins if at.file))


def grouped(entries: Iterable[LibraryCall | RefusedFusion]) -> list[tuple[str, str, str, int, list[Origin]]]:
    """Repeated layers give the same reasons, which are told once: what, why, any advice, how often, and from where."""
    found = defaultdict(list)
    for x in entries:
        what, origins = (
            (x.op, x.origins)
            if isinstance(x, LibraryCall)
            else (f"{x.first.op} and {x.second.op}", (x.first, x.second))
        )
        found[what, x.reason, x.advice if isinstance(x, LibraryCall) else ""].append(origins)
    return [(*key, len(each), [origin for origins in each for origin in origins]) for key, each in found.items()]


def _times(seconds: dict[str, float]) -> str:
    return ", ".join(f"{stage} {duration(taken)}" for stage, taken in seconds.items())


def _graph_tree_lines(graph: CompiledGraph) -> list[str]:
    if (graphed := graph.executable.graphed) is None:
        options = graph.executable.options
        why = "they are planned only for a device that is there" if options.absent else "none of its devices has them"
        return [f"  no device graphs: {why}"] if options.graph_trees else []
    lines = []
    for runner in graphed.runners.values():
        region = runner.region
        count = sum(isinstance(instruction, Launch | Call) for instruction in region.plan.instructions)
        refusal = f", not recorded: {runner.refusal}" if runner.refusal else ""
        lines.append(f"  device graph {region.plan.name}: {counted(count, 'launch')}{refusal}")
    for outside in dict.fromkeys(graphed.split.outside):
        lines += [f"  outside device graphs: {outside.what}: {outside.reason}", *_places(outside.origins)]
    return lines


def _graph_lines(graph: CompiledGraph) -> Iterator[str]:
    yield f"{graph.role} graph ({_times(graph.seconds)})"
    for kernel in kernels_of(graph):
        repeats = f", launched {kernel.launches} times" if kernel.launches > 1 else ""
        spread = "" if kernel.programs is None else f" in {counted(kernel.programs, 'program')}"
        again = f", reads {size(kernel.bytes_reread)} again" if kernel.bytes_reread else ""
        yield f"  {kernel.name} on {kernel.device}{spread}, moves {size(kernel.bytes_moved)}{repeats}{again}"
        if steered := [str(choice) for choice in kernel.choices if choice.pick != choice.options[0]]:
            yield f"    with {', '.join(steered)}"
        yield from _places(kernel.origins)
    for prefix, entries in ("", grouped(library_calls_of(graph))), ("not fused: ", grouped(refusals_of(graph))):
        for what, reason, advised, count, origins in entries:
            yield from [f"  {prefix}{what}{f' x{count}' if count > 1 else ''}: {reason}", *_places(origins)]
            yield from [f"    {advised}"] if advised else []
    for collective in collectives_of(graph):
        yield from [f"  {collective}", *_places(collective.origins)]
    yield from _graph_tree_lines(graph)


@dataclass(frozen=True, repr=False)
class Report:
    graphs: list[CompiledGraph]  # their classes are not a stable interface
    result: Any  # what the call returned
    name: str  # of the function
    graph_breaks: list[GraphBreak]
    seconds: dict[str, float]  # by stage, over all graphs
    absent: str | None  # if the device is not there, a sentence on what was done in its place
    stopwatch: Stopwatch | None = None

    @cached_property
    def kernels(self) -> list[KernelReport]:
        return [kernel for graph in self.graphs for kernel in kernels_of(graph, self.stopwatch)]

    @cached_property
    def library_calls(self) -> list[LibraryCall]:
        return [call for graph in self.graphs for call in library_calls_of(graph, self.stopwatch)]

    @cached_property
    def collectives(self) -> list[Collective]:
        return [collective for graph in self.graphs for collective in collectives_of(graph)]

    @cached_property
    def refusals(self) -> list[RefusedFusion]:
        return [refusal for graph in self.graphs for refusal in refusals_of(graph)]

    @cached_property
    def hotspots(self) -> list[Hotspot]:
        """The three things that take the most time. Without `measure=True`, that is an estimate."""
        expenses = [expense for graph in self.graphs for expense in _expenses(graph, self.stopwatch)]
        if self.stopwatch and self.graph_breaks:
            origins = tuple(Origin("", "graph break", at.file, at.line, at.code) for at in self.graph_breaks)
            advised = " ".join(dict.fromkeys(at.advice for at in self.graph_breaks))
            expenses.append(Expense(_OUTSIDE, None, self.stopwatch.seconds_outside_graphs, advised, origins))
        return costliest(expenses, are_measured=bool(self.stopwatch))

    @property
    def bytes_moved(self) -> int:
        """By every launch of a generated kernel. What the library moves is not known."""
        return sum(kernel.bytes_moved * kernel.launches for kernel in self.kernels)

    @cached_property
    def _footprint(self) -> Footprint:
        return footprint(self.graphs)

    @property
    def peak_bytes(self) -> int:
        """The most that the call and its backward hold at once, their inputs aside."""
        return self._footprint.peak_bytes

    @property
    def saved_bytes(self) -> int:
        """What the forward makes and keeps for the backward."""
        return self._footprint.saved_bytes

    @cached_property
    def rates(self) -> list[Rates]:
        """With `measure=True`, what each device that it uses was seen to do at best."""
        devices = dict.fromkeys(where for graph in self.graphs for where in graph.executable.devices)
        return list(map(rates_of, devices)) if self.stopwatch else []

    @property
    def _work(self) -> list[KernelReport | LibraryCall]:
        return [*self.kernels, *self.library_calls]

    @property
    def run_seconds(self) -> float | None:
        """With `measure=True`, the sum over all launches and library calls, with none of the host's time between."""
        return sum(map(total_seconds, self._work)) if self.stopwatch else None

    def to_json(self) -> str:
        names = ["name", "absent", "seconds", "run_seconds", "bytes_moved", "peak_bytes", "saved_bytes", "rates"]
        names += ["hotspots", "kernels", "library_calls", "refusals", "graph_breaks"]
        fields = {name: getattr(self, name) for name in names}
        return export.to_json("refcompiler.report", graphs=[graph.role for graph in self.graphs], **fields)

    def _hotspot_lines(self) -> Iterator[str]:
        if not self.hotspots:
            return
        left_out = f", without {_OUTSIDE}" if self.graph_breaks else ""
        yield "\nmost of the time" + ("" if self.stopwatch else f" (an estimate{left_out}: measure=True times it)")
        for spot in self.hotspots:
            yield f"  {hotspot_title(spot)}"
            yield from _places(spot.origins)[:_LINES_OF_A_HOTSPOT]
            yield f"    {spot.advice}"
        yield ""

    def _measured_lines(self) -> Iterator[str]:
        yield f"\nlaunches and calls take {duration(self.run_seconds or 0)}"
        for rates in self.rates:
            yield f"  {rates.device} reaches {size(rates.bandwidth)}/s in main memory, and {flop_rate(rates.flops)}"
        for work in sorted(self._work, key=total_seconds, reverse=True)[:_SLOWEST]:
            if work.seconds:
                name = work.op if isinstance(work, LibraryCall) else work.name
                repeats = f"{work.launches} x " if isinstance(work, KernelReport) and work.launches > 1 else ""
                yield f"  {name} ({work.graph}): {repeats}{measured(work)}"

    def stage(self, name: str, graph: int = 0) -> Stage:
        """What a stage made of one of `graphs`, as `.value` and as `.text`."""
        if name not in STAGES:
            raise UsageError(f"Unknown stage {name!r}. The choices are {', '.join(STAGES)}.")
        if graph not in range(-len(self.graphs), len(self.graphs)):
            raise UsageError(f"There is no graph {graph!r}: this report has {counted(len(self.graphs), 'graph')}.")
        return STAGES[name](self.graphs[graph])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no network. It quotes the source lines that were compiled, and those nearby."""
        from refcompiler.workbench.explain.page import document

        Path(path).write_text(document(self), encoding="utf-8", newline="\n")

    def _repr_html_(self) -> str:
        from refcompiler.workbench.explain.page import embedded

        return embedded(self)

    def __repr__(self) -> str:
        counts = {"graph": self.graphs, "kernel": self.kernels, "library call": self.library_calls}
        counts |= {"graph break": self.graph_breaks} if self.graph_breaks else {}
        return ", ".join(counted(len(items), noun) for noun, items in counts.items())  # type: ignore[arg-type]

    def __str__(self) -> str:
        lines = [repr(self), *([self.absent] if self.absent else []), *self._hotspot_lines()]
        lines.append(f"kernels move {size(self.bytes_moved)}")
        saved = f", and saves {size(self.saved_bytes)} for the backward" if self.saved_bytes else ""
        lines.append(f"the call holds {size(self.peak_bytes)} at its peak{saved}")
        lines.append(f"compiled in {duration(sum(self.seconds.values()))} ({_times(self.seconds)})")
        lines += self._measured_lines() if self.stopwatch else []
        if self.graph_breaks:
            lines += ["", "graph breaks"]
            for at in self.graph_breaks:
                lines += [f"  {at.reason}", *_places([at]), f"    {at.advice}"]
        for graph in self.graphs:
            lines += ["", *_graph_lines(graph)]
        return "\n".join(lines)
