"""The whole pipeline, top to bottom. Each stage is a function from one value to the next.

capture -> functionalize -> partition -> lower -> schedule -> emit -> run
"""

from __future__ import annotations

import contextlib
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from refcompiler import partition
from refcompiler import torch_internals as internals
from refcompiler.attention import recognize_attention
from refcompiler.backends.device import KernelSource
from refcompiler.functionalize import functionalize
from refcompiler.ir.errors import CompileError, RefcompilerError
from refcompiler.ir.plan import Launch, Plan
from refcompiler.ir.program import Program
from refcompiler.ir.verify import verify_program
from refcompiler.lower import lower
from refcompiler.options import Options
from refcompiler.runtime.executable import Executable
from refcompiler.schedule import Handover, Schedule, schedule
from refcompiler.shortcuts import Shortcuts
from refcompiler.torch_internals import Boxed

log = logging.getLogger("refcompiler")


@dataclass(frozen=True)
class CompiledGraph:
    """What each stage made of one graph."""

    role: str  # "inference", "forward" or "backward"
    aten: fx.GraphModule
    program: Program
    schedule: Schedule
    plan: Plan
    executable: Executable
    seconds: dict[str, float]


def compile_captured(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    observe: Callable[[CompiledGraph], None] | None = None,
) -> Callable[..., Any]:
    """With an observer, every stage runs whatever is cached, so that there is something to observe."""
    shortcuts = Shortcuts(captured, inputs, options, use_cache=observe is None)
    if cached := shortcuts.load_all():
        return cached
    cut = partition.TrainingCut()
    weights = {k for k, x in enumerate(inputs) if options.freeze and internals.stays_in_place(x)}

    def compile_one(aten: fx.GraphModule, role: str) -> Boxed:
        handover = cut.handover(aten, role)
        if role == "inference":
            numbers = map(internals.input_number, aten.graph.find_nodes(op="placeholder"))
            handover.weights = [k for k, number in enumerate(numbers) if number in weights]

        def run_stages() -> Executable:
            compiled = compile_aten(aten, role, options, handover)
            if observe:
                observe(compiled)
            return compiled.executable

        return shortcuts.load_or_compile(aten, role, handover, run_stages)

    recognize_attention(captured, any_float=options.numerics == "fast")
    compiled = functionalize(captured, inputs, cut, compile_one)
    return shortcuts.direct_call() or compiled


def compile_aten(aten: fx.GraphModule, role: str, options: Options, handover: Handover | None = None) -> CompiledGraph:
    seconds: dict[str, float] = {}
    with _stage("lower", seconds):
        program = lower(aten, role, options.target, options)
        verify_program(program)
    with _stage("schedule", seconds):
        record = Schedule()
        plan = schedule(program, options.target, options, record, handover)
    with _stage("emit", seconds):
        sources = emit(plan, options)
    with _stage("build", seconds):
        executable = Executable(plan, sources, options)
    log.info(
        "compiled a %s graph to %d kernels in %.2f s", role, sum(map(len, sources.values())), sum(seconds.values())
    )
    return CompiledGraph(role, aten, program, record, plan, executable, seconds)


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
                places = "".join(f"\n  in {origin}" for origin in next(i for i in launches if i.kernel == name).origins)
                raise CompileError(f"stage 'emit' failed on {name}: {type(error).__name__}: {error}{places}") from error
    return sources


@contextlib.contextmanager
def _stage(name: str, seconds: dict[str, float]) -> Iterator[None]:
    # A stage makes many objects that live on, and collections that walk them all would make it grow faster than them.
    start, collecting = time.perf_counter(), gc.isenabled()
    gc.disable()
    try:
        yield
    except RefcompilerError:
        raise
    except Exception as error:
        raise CompileError(f"stage '{name}' failed: {type(error).__name__}: {error}") from error
    finally:
        if collecting:
            gc.enable()
    seconds[name] = time.perf_counter() - start
