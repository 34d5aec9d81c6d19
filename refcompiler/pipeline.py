"""The whole pipeline, top to bottom. Each stage is a function from one value to the next.

capture -> functionalize -> partition -> lower -> schedule -> emit -> run
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from refcompiler import partition
from refcompiler import torch_internals as internals
from refcompiler.backends.device import KernelSource
from refcompiler.cache.shortcuts import Shortcuts
from refcompiler.capture.limits import check_size
from refcompiler.functionalize import functionalize
from refcompiler.functionalize.attention import recognize_attention
from refcompiler.functionalize.passes import run_pass
from refcompiler.ir.errors import CompileError, RefcompilerError
from refcompiler.ir.plan import Launch, Plan
from refcompiler.ir.program import Boundary, Program
from refcompiler.ir.verify import verify_program
from refcompiler.lower import lower
from refcompiler.options import Options
from refcompiler.runtime.executable import Executable
from refcompiler.schedule import Schedule, schedule
from refcompiler.torch_internals import Boxed

log = logging.getLogger("refcompiler")


@dataclass(frozen=True)
class CompiledGraph:
    """What each stage made of one graph."""

    role: str  # "inference", "forward" or "backward"
    aten: fx.GraphModule
    program: Program
    nodes: Mapping[fx.Node, Any]  # what lowering made of each of `aten`'s
    schedule: Schedule
    plan: Plan
    executable: Executable
    seconds: dict[str, float]
    captured: fx.GraphModule | None = None  # the graph that `aten` was traced from


def compile_captured(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    observe: Callable[[CompiledGraph], None] | None = None,
) -> Callable[..., Any]:
    """With an observer, every stage runs whatever is cached, so that there is something to observe."""
    check_size(len(captured.graph.nodes), "functionalize")
    shortcuts = Shortcuts(captured, inputs, options, use_cache=observe is None)
    if cached := shortcuts.load_all():
        return cached
    start, observed = time.perf_counter(), captured if observe else None

    def compile_one(aten: fx.GraphModule, role: str, boundary: Boundary) -> tuple[Boxed, tuple[int, ...]]:
        # One trace gives a forward and its backward, and the forward is charged for it.
        traced_in = {} if role == "backward" else {"functionalize": time.perf_counter() - start}
        for function in options.extensions.passes:
            run_pass(function, aten, role)

        def run_stages() -> CompiledGraph:
            compiled = compile_aten(aten, role, options, boundary)
            if observe:
                observe(replace(compiled, captured=observed, seconds=traced_in | compiled.seconds))
            return compiled

        if options.absent:
            return functools.partial(fx.Interpreter(aten).boxed_run), run_stages().schedule.moved_outputs
        return shortcuts.load_or_compile(aten, role, boundary, run_stages)

    compiled = trace(captured, inputs, options, compile_one)
    return shortcuts.direct_call() or compiled


def trace(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    compile_one: Callable[[fx.GraphModule, str, Boundary], tuple[Boxed, tuple[int, ...]]],
) -> Callable[..., Any]:
    """Functionalizes and partitions a captured graph, and has each ATen graph that results compiled."""
    cut = partition.TrainingCut()
    weights = {k for k, x in enumerate(inputs) if options.freeze and internals.stays_in_place(x)}

    def hand_over(aten: fx.GraphModule, role: str) -> Boxed:
        boundary = cut.boundary(aten, role)
        if role == "inference":
            numbers = map(internals.input_number, aten.graph.find_nodes(op="placeholder"))
            boundary = Boundary(weights=tuple(k for k, number in enumerate(numbers) if number in weights))
        run, cut.moved_outputs = compile_one(aten, role, boundary)
        return run

    recognize_attention(captured, any_float=options.numerics == "fast")
    return functionalize(captured, inputs, cut, hand_over, options.extensions)


def compile_aten(aten: fx.GraphModule, role: str, options: Options, boundary: Boundary | None = None) -> CompiledGraph:
    check_size(len(aten.graph.nodes), "lower")
    seconds: dict[str, float] = {}
    with _stage("lower", seconds):
        program, nodes = lower(aten, role, options.target, options)
        verify_program(program)
    with _stage("schedule", seconds):
        scheduled = schedule(program, options.target, options, boundary or Boundary())
        plan = scheduled.plan
    with _stage("emit", seconds):
        sources = emit(plan, options)
    with _stage("build", seconds):
        executable = Executable(plan, sources, options)
    log.info(
        "compiled a %s graph to %d kernels in %.2f s", role, sum(map(len, sources.values())), sum(seconds.values())
    )
    return CompiledGraph(role, aten, program, nodes, scheduled, plan, executable, seconds)


def emit(plan: Plan, options: Options) -> dict[torch.device, list[KernelSource]]:
    sources: dict[torch.device, list[KernelSource]] = {}
    for where, kernels in partition.kernels_by_device(plan).items():
        device = options.target(where)
        assert device is not None, "ops on a device with no back end are library calls"
        for name, kernel in kernels.items():
            try:
                sources.setdefault(where, []).append(device.emit(name, kernel))
            except RefcompilerError:
                raise
            except Exception as error:
                launches = (i for part in plan.with_bodies() for i in part.instructions if isinstance(i, Launch))
                origins = next(i for i in launches if i.kernel == name).origins
                cause = f"{type(error).__name__}: {error}" + "".join(f"\n  in {origin}" for origin in origins)
                raise CompileError(f"stage 'emit' failed on {name}: {cause}", origins=origins) from error
    return sources


@contextlib.contextmanager
def _stage(name: str, seconds: dict[str, float]) -> Iterator[None]:
    # A stage makes many objects that live on, and collections that walk them all would make it grow faster than them.
    start, collecting = time.perf_counter(), gc.isenabled()
    if collecting:  # or a stage in another thread could switch it back on between these lines, and we off for good
        gc.disable()
    try:
        yield
    except RefcompilerError as error:
        if isinstance(error, CompileError):
            error.stage = name
        raise
    except Exception as error:
        raise CompileError(f"stage '{name}' failed: {type(error).__name__}: {error}", stage=name) from error
    finally:
        if collecting:
            gc.enable()
    seconds[name] = time.perf_counter() - start
