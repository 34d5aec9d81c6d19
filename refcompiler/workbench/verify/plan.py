"""Checks scheduling, emitting and running, by going through a plan with each launch and library call intercepted.

A kernel in the evaluator must give what the lowered program did, or scheduling is wrong. Its tile IR must give the
same, or a pass on that is. So must the built kernel, or emitting is. Then its results are set to the program's, so that
each kernel is judged alone.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir import tile
from refcompiler.ir.errors import raise_fault
from refcompiler.ir.evaluate import Machine, evaluate_kernel
from refcompiler.ir.kernel import Kernel, Update
from refcompiler.ir.tile.evaluate import evaluate_function
from refcompiler.ir.tile.verify import verify_function
from refcompiler.pipeline import CompiledGraph
from refcompiler.runtime import host, printer
from refcompiler.runtime.rng_state import RngState
from refcompiler.schedule.activations import has_rounded_activations
from refcompiler.workbench.verify.closeness import Judge, coarsest
from refcompiler.workbench.verify.findings import Finding
from refcompiler.workbench.verify.lowering import is_unset
from refcompiler.workbench.verify.replay import copied
from refcompiler.workbench.verify.trace import precision_of

_GRAPH_TREE_CALLS = 3  # a warm-up, a recording and a replay


def check_loop_pass(
    name: str, graph: CompiledGraph, before: pg.Program, after: pg.Program, inputs: Sequence[Any], rng_state: RngState
) -> Machine:
    """Returns the evaluator once it has run the new program, which is what the plan was made of."""

    def run(program: pg.Program, given: Sequence[Any]) -> Machine:
        machine = Machine(program, copied(list(given)), host.operator)
        with rng_state.again():
            for step in program.steps:
                machine.run(step)
        return machine

    judge = Judge(lambda given: _results(graph, run(before, given)), list(inputs), precision_of([graph.aten]))
    got, want = (_results(graph, run(program, inputs)) for program in (after, before))
    for number in _settled(graph, len(want)):
        if difference := judge.difference(number, got[number], want[number]):
            changed = [origin for step in before.steps if step not in after.steps for origin in step.origins]
            raise Finding("pass", f"the program changed: in result {number}, {difference}", changed, name)
    return run(after, inputs)


def _results(graph: CompiledGraph, machine: Machine) -> list[Any]:
    outputs = list(pg.flat(machine.finish()))
    return outputs + [machine.known[x] for x in graph.program.inputs if getattr(x, "name", None) in graph.plan.mutated]


def check_plan(graph: CompiledGraph, machine: Machine, inputs: Sequence[Any], rng_state: RngState) -> None:
    """`machine` has run the lowered program on copies of `inputs`, from the same `draws`."""
    checked = _Interception(graph, machine).link()
    executable = graph.executable

    def run(function: Callable[[list[Any]], Any], given: Sequence[Any]) -> list[Any]:
        args = copied(list(given))
        with rng_state.again():
            results = list(pg.flat(function(list(args))))
        # The rest of a forward's results are saved for its backward, and some library calls leave parts of them unset.
        return [*results, *(x for name, x in zip(graph.plan.inputs, args, strict=True) if name in graph.plan.mutated)]

    def compare(stage: str, problem: str, function: Callable[[list[Any]], Any], want: Sequence[Any]) -> None:
        try:
            got = run(function, inputs)
        except Finding:
            raise
        except Exception as error:
            raise Finding.of_crash(stage, error) from error
        for number in _settled(graph, len(want)):
            if difference := judge.difference(number, got[number], want[number]):
                raise Finding(stage, f"{problem}: in result {number}, {difference}")

    one_by_one = functools.partial(run, executable.link(graph.plan))
    judge = Judge(one_by_one, list(inputs), precision_of([graph.aten]))
    compare("schedule", "the plan differs from the lowered program", checked, _results(graph, machine))
    want, whole = one_by_one(inputs), executable.entry_point()
    for _ in range(_GRAPH_TREE_CALLS if executable.graphed else 1):
        compare("run", "the whole call differs from its launches one by one", whole, want)


def _settled(graph: CompiledGraph, count: int) -> list[int]:
    """The results that must be the same on every run. A library call may return a seed or a workspace, left unset."""
    calls = (i for i in graph.plan.instructions if isinstance(i, pl.Call))
    loose = {name for call in calls for k, name in enumerate(pg.flat(call.results)) if k or is_unset(call.op.path)}
    names = [getattr(x, "tensor", "") for x in pg.flat(graph.plan.outputs)]
    return [k for k in range(count) if k >= len(names) or names[k] not in loose]


def _blame_first(steps: Sequence[tile.Step], check: Callable[[tile.Step], None]) -> None:
    """If what the last pass on the tile IR made is wrong, names the first pass whose result is."""
    with contextlib.suppress(Finding):
        return check(steps[-1]) if steps else None
    for step in steps:
        try:
            check(step)
        except Finding as finding:
            raise replace(finding, stage="tiles", culprit=step.name) from finding


class _Interception:
    def __init__(self, graph: CompiledGraph, machine: Machine) -> None:
        self.graph, self.right = graph, dict(machine.known)
        self.executable = graph.executable
        self.launchers: dict[str, Callable[..., int]] = {}
        self.callees: dict[pg.Operator, Callable[..., Any]] = {}
        scheduled = graph.schedule.programs[0]
        self.writers: defaultdict[str, list[tuple[pg.Step, ex.Value]]] = defaultdict(list)  # by storage
        for step in scheduled.steps:
            for value in step.writes:
                self.writers[scheduled.root(value).name].append((step, value))

    def link(self) -> Callable[[list[Any]], Any]:
        return self.executable.link(self._intercepted(self.graph.plan), callees=self.callees, launchers=self.launchers)

    def _intercepted(self, plan: pl.Plan) -> pl.Plan:
        """Every launch and call gets a name of its own. In a body, only emitting is checked."""
        is_top, kernels, instructions = plan is self.graph.plan, {}, []
        unset: set[str] = set()
        for i in plan.instructions:
            if isinstance(i, pl.Launch):
                name, kernel = f"kernel{len(self.launchers)}_checked", plan.kernels[i.kernel]
                right = self._right_after(i, kernel) if is_top else {}
                launcher = functools.partial(self._launch, i, kernel, right, unset.intersection(i.tensors))
                self.launchers[printer.kernel_name(name, i.device)], kernels[name] = launcher, kernel
                i = replace(i, kernel=name)
            elif isinstance(i, pl.Call):
                op = pg.Operator(f"checked.call{len(self.callees)}") if is_top else i.op
                if is_top:
                    self.callees[op] = functools.partial(self._call, i, host.operator(i.op.path))
                i = replace(i, op=op).with_each_body(self._intercepted)
            unset = unset | {i.tensor} if isinstance(i, pl.Allocate) else unset.difference(pl.tensors_of(i))
            instructions.append(i)
        return replace(plan, instructions=tuple(instructions), kernels=kernels)

    def _right_after(self, launch: pl.Launch, kernel: Kernel) -> dict[int, torch.Tensor]:
        """By argument number, what the lowered program has for the version of each tensor that a launch writes."""
        is_scatter, right = isinstance(next(kernel.statements, None), Update), {}
        for number, (name, buffer) in enumerate(zip(launch.tensors, kernel.buffers, strict=True)):
            for step, value in self.writers[name] if buffer in kernel.written else ():
                is_here = isinstance(step, pg.Scatter) == is_scatter and set(step.origins) <= set(launch.origins)
                if is_here and isinstance(step, pg.Loop) and value in self.right:
                    right[number] = self.right[value]
        return right

    def _launch(
        self, launch: pl.Launch, kernel: Kernel, right: dict[int, torch.Tensor], unset: set[str], *args: Any
    ) -> int:
        written = [k for k, buffer in enumerate(kernel.buffers) if buffer in kernel.written]
        # What fresh memory happens to hold must have no part in the tolerance.
        for k in (k for k in written if launch.tensors[k] in unset):
            args[k].fill_(torch.nan if args[k].is_floating_point() else 1)
        before = [copied(x) if k in written else x for k, x in enumerate(args)]

        def evaluate(given: Sequence[Any], run: Callable[..., int] | None = None) -> list[Any]:
            given = [copied(x) if k in written else x for k, x in enumerate(given)]
            if fault := run(*given) if run else evaluate_kernel(kernel, *given):
                raise_fault(fault, launch.kernel)
            return given

        def run_built() -> Sequence[Any]:
            device = self.executable.devices[launch.device]
            fault = self.executable.launchers[printer.kernel_name(launch.kernel, launch.device)](*args)
            device.synchronize(launch.device.index)
            if fault := fault | device.pending_faults(launch.device.index):
                raise_fault(fault, launch.kernel)
            return args

        judge = Judge(evaluate, before, coarsest(kernel.nodes))
        # The lowered program does not round activations to 8 bits, which is about as coarse as bf16.
        of_schedule = Judge(evaluate, before, torch.bfloat16) if has_rounded_activations(kernel) else judge

        def check(stage: str, run: Callable[[], Sequence[Any]], want: dict[int, Any], problem: str) -> Sequence[Any]:
            try:
                got = run()
            except Exception as error:
                raise Finding.of_crash(stage, error, launch.origins, launch.kernel) from error
            for k in want:
                if difference := (of_schedule if stage == "schedule" else judge).difference(k, got[k], want[k]):
                    where = f"{problem}: in {launch.tensors[k]}, {difference}"
                    raise Finding(stage, where, launch.origins, kernel=launch.kernel)
            return got

        evaluated = check("schedule", lambda: evaluate(before), right, "its loops differ from the lowered program")
        want = {k: evaluated[k] for k in written}

        def check_step(step: tile.Step) -> None:
            def run() -> Sequence[Any]:
                verify_function(step.function, step.name)
                return evaluate(before, functools.partial(evaluate_function, step.function))

            check("tiles", run, want, f"its tiles differ from its loops after the pass '{step.name}'")

        _blame_first(self.graph.tiles(launch.kernel, launch.device), check_step)
        check("emit", run_built, want, "the built kernel differs from its loops")
        for k, value in right.items():
            args[k].copy_(value)
        return 0

    def _call(self, call: pl.Call, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rng_state, results = RngState(), function(*args, **kwargs)
        filled = [x.tensor for x in (*call.args[:1], call.kwargs.get("out")) if isinstance(x, pl.View)]
        names = filled[-1:] if call.results is None else list(pg.flat(call.results))
        judge = Judge.of_call(function, (args, kwargs), rng_state, coarsest([args, kwargs]), widen=False)
        for number, (name, got) in enumerate(zip(names, pg.flat(results), strict=False)):
            for step, value in self.writers.get(name, ())[:1]:
                if value not in self.right or not isinstance(step, pg.Extern) or call.aliases or got is None:
                    continue
                is_checked = number == 0 and not is_unset(call.op.path)
                if is_checked and (difference := judge.difference(number, got, self.right[value])):
                    problem = f"{call.op.path} differs from the lowered program's call: {difference}"
                    raise Finding("schedule", problem, call.origins)
                if got.shape == self.right[value].shape and 0 not in got.stride():
                    got.copy_(self.right[value])
        return results
