"""Each stage's output for one graph: its value, and its text, with every line tied to the nodes that it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler.capture.origins import input_name, origin_of
from refcompiler.ir.ops import dtype_name
from refcompiler.ir.plan import Call, Launch, Plan
from refcompiler.ir.printer import format_kernel
from refcompiler.ir.program import Extern, Origin, Program
from refcompiler.ir.tile.nodes import Function
from refcompiler.ir.tile.text import format_function
from refcompiler.pipeline import CompiledGraph
from refcompiler.runtime import printer
from refcompiler.torch_internals import example


class Line(NamedTuple):
    text: str
    origins: tuple[Origin, ...] = ()


@dataclass(frozen=True, repr=False)
class Stage:
    value: Any
    text: str

    def __repr__(self) -> str:
        return self.text


def graph_modules(module: fx.GraphModule | None) -> dict[str, fx.GraphModule]:
    """A graph, under the name "", and the bodies of its higher-order ops."""
    return {name: part for name, part in (module.named_modules() if module else ()) if isinstance(part, fx.GraphModule)}


def _type_of(traced: Any) -> str:
    if isinstance(traced, torch.Tensor):
        return f"{dtype_name(traced.dtype)}[{'nested' if traced.is_nested else ', '.join(map(str, traced.shape))}]"
    if isinstance(traced, list | tuple):
        return f"({', '.join(_type_of(item) or '_' for item in traced)})"
    return str(traced) if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool) else ""


class _Name(str):
    """Prints bare among arguments, however they nest."""

    __repr__ = str.__str__


def _node_line(node: fx.Node) -> Line:
    kind = _type_of(example(node))
    target = input_name(node) + (f": {kind}" if kind else "")
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda other: _Name(input_name(other)))
    arguments = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
    match node.op:
        case "placeholder":
            return Line(f"    {target} = input")
        case "get_attr":
            return Line(f"    {target} = self.{node.target}")
        case "output":
            return Line(f"    return {arguments}")
    origin = origin_of(node)
    return Line(f"    {target} = {origin.op}({arguments})", (origin,))


def _graph_lines(module: fx.GraphModule | None, name: str) -> Iterator[Line]:
    for path, part in graph_modules(module).items():
        yield from [Line(""), Line(f"graph {path}:")] if path else [Line(f"graph {name}:")]
        yield from map(_node_line, part.graph.nodes)


def _with_bodies(program: Program) -> Iterator[Program]:
    for body in (body for step in program.steps if isinstance(step, Extern) for body in step.bodies):
        yield from _with_bodies(body)
    yield program


def _program_lines(programs: Iterable[Program]) -> Iterator[Line]:
    """A program prints as its bodies, and then a heading, a line for each step among comments, and a return."""
    for number, program in enumerate(programs):
        heading, *lines = str(program).rpartition("\n\n")[2].split("\n")
        yield from [Line("")] * bool(number) + [Line(heading)]
        origins = (step.origins for step in program.steps)
        yield from (Line(text, () if text.startswith("    #") else next(origins, ())) for text in lines)


def _host_lines(plan: Plan) -> Iterator[Line]:
    pending = plan.every(Launch | Call)[::-1]
    for text in printer.functions(plan).rstrip().split("\n"):
        is_next = pending and f"{_callee(pending[-1])}(" in text
        yield Line(text, pending.pop().origins if is_next else ())


def _callee(work: Launch | Call) -> str:
    return printer.kernel_name(work.kernel, work.device) if isinstance(work, Launch) else printer.op_name(work.op)


LISTINGS: dict[str, Callable[[CompiledGraph], Iterator[Line]]] = {
    "captured": lambda graph: _graph_lines(graph.captured, "captured"),
    "aten": lambda graph: _graph_lines(graph.aten, graph.role),
    "lowered": lambda graph: _program_lines(_with_bodies(graph.program)),
    "scheduled": lambda graph: _program_lines(graph.schedule.programs),
    "host": lambda graph: _host_lines(graph.plan),
}


def _listed(name: str, value: Callable[[CompiledGraph], Any]) -> Callable[[CompiledGraph], Stage]:
    return lambda graph: Stage(value(graph), "\n".join(line.text for line in LISTINGS[name](graph)))


def _loops(graph: CompiledGraph) -> Stage:
    kernels = graph.plan.every_kernel
    return Stage(kernels, "\n\n".join(format_kernel(kernel, name) for name, kernel in kernels.items()))


def tile_steps(graph: CompiledGraph) -> dict[str, dict[str, Function]]:
    """For each kernel that is printed from the tile IR, what each pass made of it."""
    kernels = ((source.name, where) for where, sources in graph.executable.sources.items() for source in sources)
    return {name: dict(steps) for name, where in kernels if (steps := graph.tiles(name, where))}


def tile_text(name: str, steps: dict[str, Function]) -> str:
    return format_function([*steps.values()][-1], name)


def _tiles(graph: CompiledGraph) -> Stage:
    steps = tile_steps(graph)
    return Stage(steps, "\n\n".join(tile_text(name, each) for name, each in steps.items()))


def _source(graph: CompiledGraph) -> Stage:
    sources = [source for on_device in graph.executable.sources.values() for source in on_device]
    return Stage(sources, "\n".join(source.text for source in sources))


STAGES: dict[str, Callable[[CompiledGraph], Stage]] = {
    "captured": _listed("captured", lambda graph: graph.captured),
    "aten": _listed("aten", lambda graph: graph.aten),
    "lowered": _listed("lowered", lambda graph: graph.program),
    "scheduled": _listed("scheduled", lambda graph: graph.schedule.programs[0]),
    "loops": _loops,
    "tiles": _tiles,
    "source": _source,
    "host": _listed("host", lambda graph: graph.plan),
}
