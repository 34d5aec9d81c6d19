"""The whole pipeline, top to bottom. Each stage is a function from one value to the next.

capture -> functionalize -> partition -> lower -> schedule -> emit -> run
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import KernelSource
from refcompiler.cache import graph_cache, keys
from refcompiler.capture.backend import Backend, capture
from refcompiler.capture.derivative import Derivative
from refcompiler.capture.inputs import flatten_inputs
from refcompiler.capture.limits import check_size
from refcompiler.collectives.buckets import mark_small_collectives, merge_small_collectives
from refcompiler.collectives.recompute import pin_recomputed_collectives
from refcompiler.collectives.waits import remove_repeated_waits
from refcompiler.functionalize import Traced, functionalize
from refcompiler.functionalize.passes import run_pass
from refcompiler.functionalize.strided_writes import pinned_inputs
from refcompiler.ir import tile
from refcompiler.ir.errors import CompileError, RefcompilerError
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.plan import Launch, Plan
from refcompiler.ir.program import Boundary, Origin, Program
from refcompiler.ir.verify import verify_program
from refcompiler.library_trials import keep_faster_library_calls
from refcompiler.lower import cheap_ops, lower
from refcompiler.lower.registry import Unsupported
from refcompiler.optimizers.graph import is_an_update
from refcompiler.options import Options
from refcompiler.partition import Halves, partition, traceable
from refcompiler.runtime import gate
from refcompiler.runtime.executable import Executable
from refcompiler.runtime.link import Compiled, Later, Runnable, link
from refcompiler.schedule import Schedule, schedule
from refcompiler.schedule.loop_passes import run_loop_pass
from refcompiler.schedule.steering import UNSTEERED, Decision, Steering, take_default
from refcompiler.search import search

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
    passed: Sequence[Program] = ()  # what each loop pass made of `program`
    decisions: Sequence[Decision] = ()  # known if it was observed or steered
    captured: fx.GraphModule | None = None  # the graph that `aten` was traced from
    emitted: Mapping[str, Kernel] = field(default_factory=dict)  # the kernels as the policy left them, if there was one
    first_saved: int | None = None  # a forward's outputs from this one on are for its backward

    def tiles(self, kernel: str, where: torch.device) -> list[tile.Step]:
        """What each pass on the tile IR made of a kernel. Nothing, if its device writes it in another way."""
        return self.executable.devices[where].tiles(self.emitted.get(kernel) or self.plan.every_kernel[kernel])


Observer = Callable[[CompiledGraph], None]
# Compiles an ATen graph that has a role. Also returns the saved values that it made channels-last.
Build = Callable[[fx.GraphModule, str, Boundary], tuple[Runnable, tuple[int, ...]]]


def backend(options: Options, observe: Observer | None = None) -> Backend:
    """With an observer, every stage runs whatever is cached, so that there is something to observe."""
    return Backend(options, compile_captured, observe)


def compile_captured(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    observe: Observer | None = None,
    build: Build | None = None,
) -> Callable[..., Any]:
    """`build` stands in for all stages after the partition."""
    if is_an_update(captured):
        return compile_update(captured, options, observe, build)
    internals.guard_offsets(pinned_inputs(captured))
    captured, inputs, adapted = flatten_inputs(captured, inputs)
    ambient = internals.ambient_state()

    def run_stages() -> Compiled:
        start = time.perf_counter()
        traced, operands = trace(captured, inputs, options)
        watch = observe and functools.partial(_observe, observe, captured, time.perf_counter() - start)
        return compile_traced(traced, operands, options, build or functools.partial(build_graph, options, watch))

    key = None if observe or build or options.absent else keys.of_captured(captured, inputs, options)
    compiled = graph_cache.whole_graph(key, run_stages, Compiled.when_complete)
    return adapted(linked(compiled, lambda: captured, ambient, options, observe, key))


def compile_update(
    aten: fx.GraphModule, options: Options, observe: Observer | None, build: Build | None
) -> Callable[..., Any]:
    """An optimizer's step arrives as an ATen graph, and checks its own operands."""
    # It is a few launches whose numbers change at every call, so there is nothing for a graph tree to replay.
    options = replace(options, mode="max-autotune-no-cudagraphs" if options.autotune else "default")
    watch = observe and functools.partial(_observe, observe, internals.copy_of_graph(aten), 0.0)
    build = build or functools.partial(build_graph, options, watch)
    with internals.compiling_alone():
        mark_small_collectives(aten)
        built, _ = build(aten, "inference", Boundary(tf32=_devices_with_tf32(aten, options)))
    run = built.entry_point() if isinstance(built, Executable) else built
    return lambda *args: run(list(args))


def trace(captured: fx.GraphModule, inputs: Sequence[Any], options: Options) -> tuple[Traced, gate.Operands]:
    check_size(len(captured.graph.nodes), "functionalize")
    traced = functionalize(captured, inputs, options, functools.partial(_halves, options))
    if options.merge_collectives:
        mark_small_collectives(traced.graph)
    operands = gate.describe(inputs, traced.convention.written(len(inputs)))
    if options.freeze:  # only weights whose changes can be seen
        watched = (k for k in operands.resident if internals.can_be_marked(inputs[k]))
        operands = operands._replace(resident=tuple(watched))
    return traced, operands


def _halves(options: Options, traced: Traced) -> Halves:
    pin_recomputed_collectives(traced.graph)
    return partition(traced, *cheap_ops(), options.target)


def compile_traced(traced: Traced, operands: gate.Operands, options: Options, build: Build | None = None) -> Compiled:
    build = build or functools.partial(build_graph, options, None)
    graph, convention = traced
    tf32 = _devices_with_tf32(graph, options)
    with internals.compiling_alone():
        if not convention.trains:
            weights = _weights(graph, operands) if options.freeze else ()
            return Compiled(convention, operands, build(graph, "inference", Boundary(weights, tf32=tf32))[0], weights)
        with _stage("partition", {}):
            forward, backward, cut = _halves(options, traced)
        first = convention.first_saved
        built, moved = build(forward, "forward", Boundary(first_saved=first, tf32=tf32))
    boundary = Boundary(moved_inputs=tuple(k - first for k in moved), checks_inputs=True, tf32=tf32)
    inline = traceable(backward) if internals.compiled_autograd_is_on() else None
    later = Later(lambda: build(backward, "backward", boundary)[0])
    if internals.backward_is_wanted_now():
        later.get()
    return Compiled(convention, operands, built, (), cut, later, inline)


def linked(
    compiled: Compiled,
    captured: Callable[[], fx.GraphModule],
    ambient: Mapping[str, Any],
    options: Options,
    observe: Observer | None = None,
    key: str | None = None,
) -> internals.Boxed:
    """The function to call. Its second derivative comes back through this pipeline, on first need."""

    def compile_derivative(fn: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
        return capture(fn, backend(options, observe), dynamic, fullgraph=True)

    derivative = Derivative(captured, ambient, compiled.convention, compile_derivative, key)
    return link(compiled, lambda *args: captured()(*args), derivative)


def _devices_with_tf32(graph: fx.GraphModule, options: Options) -> tuple[str, ...]:
    inputs = internals.example(graph.graph.find_nodes(op="placeholder"))
    devices = {x.device for x in inputs if isinstance(x, torch.Tensor)}
    return tuple(sorted({x.type for x in devices if (target := options.target(x)) and target.allows_tf32()}))


def _weights(graph: fx.GraphModule, operands: gate.Operands) -> tuple[int, ...]:
    """The inputs to freeze: parameters and buffers, or their parts, that the graph neither changes nor returns."""
    shared = internals.storages_in(internals.example(graph.graph.output_node().all_input_nodes))
    steady = set(operands.resident) - operands.written
    return tuple(
        k
        for k, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if internals.input_number(node, whole=False) in steady and internals.is_plain(x := node.meta["val"])
        if internals.is_static(x) and x.numel() and internals.storage_id(x) not in shared
    )


def build_graph(
    options: Options, observe: Observer | None, aten: fx.GraphModule, role: str, boundary: Boundary
) -> tuple[Runnable, tuple[int, ...]]:
    for function in options.extensions.passes:
        run_pass(function, aten, role)
    remove_repeated_waits(aten)
    merge_small_collectives(aten)

    def run_stages() -> tuple[Runnable, tuple[int, ...]]:
        compiled = compile_aten(aten, role, options, boundary, notes_choices=bool(observe))
        if observe:
            observe(replace(compiled, first_saved=boundary.first_saved))
        return fx.Interpreter(
            aten
        ).boxed_run if options.absent else compiled.executable, compiled.schedule.moved_outputs

    return graph_cache.plan(
        None if observe or options.absent else keys.of_aten(aten, options, role, boundary), run_stages
    )


def _observe(observe: Observer, captured: fx.GraphModule, tracing_time: float, graph: CompiledGraph) -> None:
    # One trace gives a forward and its backward, and the forward is charged for it.
    seconds = {} if graph.role == "backward" else {"functionalize": tracing_time}
    observe(replace(graph, captured=captured, seconds=seconds | graph.seconds))


def compile_aten(
    aten: fx.GraphModule, role: str, options: Options, boundary: Boundary | None = None, notes_choices: bool = False
) -> CompiledGraph:
    check_size(len(aten.graph.nodes), "lower")
    seconds: dict[str, float] = {}
    declined: dict[Origin, str] = {}
    while True:  # again whenever ops go to the library because the device cannot write their kernel
        with _stage("lower", seconds):
            program, nodes = lower(aten, role, options.target, options, declined)
            verify_program(program)
        versions = [program]
        for function in options.extensions.loop_passes:
            with _stage("pass", seconds):
                versions.append(run_loop_pass(function, versions[-1]))
        with _stage("schedule", seconds):
            edited = keep_faster_library_calls(versions[-1], options, emit)
        policy, boundary = options.extensions.schedule_policy, boundary or Boundary()
        if options.autotune and not policy:
            with _stage("search", seconds):
                policy = search(edited, options, boundary)
        steering = Steering(policy or (take_default if notes_choices else None))
        with _stage("schedule", seconds):
            scheduled = schedule(edited, options.target, options, boundary, steering)
            plan = scheduled.plan
        with _stage("emit", seconds):
            sources, refused = emit(plan, options, declined, steering)
        if not refused:
            break
        declined |= refused
    with _stage("build", seconds):
        executable = Executable(plan, sources, options).built()
    log.info(
        "compiled a %s graph to %d kernels in %.2f s", role, sum(map(len, sources.values())), sum(seconds.values())
    )
    results = role, aten, program, nodes, scheduled, plan, executable, seconds, versions[1:], steering.decisions
    return CompiledGraph(*results, emitted=steering.emitted)


def emit(
    plan: Plan, options: Options, declined: Container[Origin] = (), steering: Steering = UNSTEERED
) -> tuple[dict[torch.device, list[KernelSource]], dict[Origin, str]]:
    """The sources, and the further ops whose kernels their device has declined, with why.

    A kernel never spans devices: data crosses in library calls, and a 0-d CPU operand as a number.
    """
    by_device: dict[torch.device, dict[str, Kernel]] = {}
    uses: dict[str, list[tuple[Origin, ...]]] = {}
    every_kernel = plan.every_kernel
    for launch in plan.every(Launch):
        by_device.setdefault(launch.device, {})[launch.kernel] = every_kernel[launch.kernel]
        uses.setdefault(launch.kernel, []).append(launch.origins)
    sources: dict[torch.device, list[KernelSource]] = {}
    refused: dict[Origin, str] = {}
    for where, kernels in by_device.items():
        device = options.target(where)
        assert device is not None, "ops on a device with no back end are library calls"
        for name, kernel in kernels.items():
            try:
                sources.setdefault(where, []).append(steering.emit(device, name, kernel, uses[name][0]))
            except RefcompilerError:
                raise
            except Exception as error:
                origins, fresh = (
                    uses[name][0],
                    [origin for each in uses[name] for origin in each if origin not in declined],
                )
                if isinstance(error, Unsupported) and fresh:
                    refused |= dict.fromkeys(fresh, f"{device.name} declined its kernel: {error}")
                    continue
                cause = f"{type(error).__name__}: {error}" + "".join(f"\n  in {origin}" for origin in origins)
                raise CompileError(f"stage 'emit' failed on {name}: {cause}", origins=origins) from error
    return sources, refused


@contextlib.contextmanager
def _stage(name: str, seconds: dict[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    try:
        with internals.collecting_seldom():
            yield
    except RefcompilerError as error:
        if isinstance(error, CompileError):
            error.stage = name
        raise
    except Exception as error:
        raise CompileError(f"stage '{name}' failed: {type(error).__name__}: {error}", stage=name) from error
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
