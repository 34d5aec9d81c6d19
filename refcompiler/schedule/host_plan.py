"""Writes the host's instructions for a program whose loops have been grouped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import Targets
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Value
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.loops import LOOP
from refcompiler.ir.verify import verify_kernel
from refcompiler.schedule.assemble import assemble, short_name
from refcompiler.schedule.group import Group
from refcompiler.schedule.loop_calls import hoist_from_loop
from refcompiler.schedule.pieces import side_by_side

_OPS_IN_A_NAME = 4


def make_plan(
    program: pg.Program,
    targets: Targets,
    work: list[Group | pg.Step],
    kernel_names: dict[tuple[str, Kernel], str],
    schedule_body: Callable[[pg.Program, pg.Extern], pl.Plan],
    checks_inputs: bool,
) -> pl.Plan:
    planner = _Planner(program, targets, kernel_names, schedule_body)
    input_sizes = [item for item in work if isinstance(item, pg.Bind) and not item.origins]
    for bind in input_sizes:
        planner.step(bind)
    # An empty input has no layout to check, and the token that orders effects is traced as one but arrives as None.
    planner.conform([x for x in program.inputs if isinstance(x, Value) and 0 not in x.shape] if checks_inputs else [])
    for item in work:
        if isinstance(item, Group):
            planner.launch(item)
        elif item not in input_sizes:
            planner.step(item)
    inputs = tuple(x.name if isinstance(x, Value) else x for x in program.inputs)
    outputs = pg.map_tree(planner.argument, program.outputs)
    mutated = frozenset(root.name for root in program.storage.values() if root in program.inputs)
    constants = dict(program.constants)
    return pl.Plan(program.name, inputs, tuple(planner.instructions), outputs, planner.kernels, constants, mutated)


class _Planner:
    def __init__(
        self,
        program: pg.Program,
        targets: Targets,
        names: dict[tuple[str, Kernel], str],
        schedule_body: Callable[[pg.Program, pg.Extern], pl.Plan],
    ) -> None:
        self.program, self.targets, self.names, self.schedule_body = program, targets, names, schedule_body
        self.prologues: dict[tuple[str, Kernel], tuple[Kernel, Kernel] | None] = {}
        self.instructions: list[pl.Instruction] = []
        self.kernels: dict[str, Kernel] = {}
        self.order = {step: position for position, step in enumerate(program.steps)}
        self.outliving = {*program.returned, *program.versioned}
        self.readers: defaultdict[Value, list[pg.Step]] = defaultdict(list)
        for step in program.steps:
            for value in step.reads:
                self.readers[value].append(step)

    def allocate(self, value: Value) -> None:
        if value not in self.program.storage:
            strides = self.program.strides[value]
            self.instructions.append(pl.Allocate(value.name, value.shape, strides, value.dtype, value.device))

    def conform(self, values: list[Value]) -> None:
        for value in values:
            if value in self.program.strides and (self.readers[value] or value in self.outliving):
                strides = self.program.strides[value]
                self.instructions.append(pl.Conform(value.name, value.shape, strides, value.dtype, value.device))

    def launch(self, group: Group) -> None:
        steps = sorted((nest.step for nest in group.members), key=self.order.__getitem__)

        def escapes(value: Value) -> bool:
            return value in self.outliving or any(reader not in steps for reader in self.readers[value])

        kernel, roots = assemble(group, self.program, self.order, escapes)
        kernel = side_by_side(kernel)
        origins = tuple(dict.fromkeys(origin for step in steps for origin in step.origins))
        device, tensors = steps[0].device, dict(zip(kernel.buffers, (root.name for root in roots), strict=True))
        ops = list(dict.fromkeys(map(short_name, origins)))[-_OPS_IN_A_NAME:]
        for value in (value for step in steps for value in step.writes if value in roots):
            self.allocate(value)
        if both := self._with_prologue(kernel, device):
            first, kernel = both
            result = first.buffers[-1]
            tensors[result] = steps[-1].writes[0].derived(result.name).name
            self.instructions.append(pl.Allocate(tensors[result], result.shape, (1,), result.dtype, device))
            self._launch(first, [result.name], tensors, device, origins)
        self._launch(kernel, ops, tensors, device, origins)

    def _with_prologue(self, kernel: Kernel, device: torch.device) -> tuple[Kernel, Kernel] | None:
        if (key := (device.type, kernel)) not in self.prologues:
            target = self.targets(device)
            self.prologues[key] = target.prologue(kernel) if target else None
        return self.prologues[key]

    def _launch(
        self,
        kernel: Kernel,
        words: list[str],
        tensors: Mapping[Value, str],
        device: torch.device,
        origins: tuple[pg.Origin, ...],
    ) -> None:
        """`words` name the kernel, if it is new. `tensors` has the one for each of its buffers."""
        if (device.type, kernel) not in self.names:
            verify_kernel(kernel, origins)
            half = ["bwd"] * self.program.name.startswith("backward")  # so that no name is the forward's too
            self.names[device.type, kernel] = "_".join([f"kernel{len(self.names)}", *half, *words])
        name = self.names[device.type, kernel]
        self.kernels[name] = kernel
        given = tuple(tensors[buffer] for buffer in kernel.buffers)
        self.instructions.append(pl.Launch(name, given, kernel.scalars, device, origins))

    def step(self, step: pg.Step) -> None:
        match step:
            case pg.Bind():
                self.instructions.append(step.with_arguments(self.argument))
            case pg.Check():
                place = f"\n  in {step.origins[-1]}" if step.origins else ""
                self.instructions.append(replace(step, message=step.message + place).with_arguments(self.argument))
            case pg.Extern():
                self._call(step)
            case _:  # a loop with no iterations
                for value in step.writes:
                    self.allocate(value)
                if isinstance(step, pg.Reduce):
                    assert 0 in step.outputs[0].shape, "a reduction over nothing has become a Map by now"

    def _call(self, step: pg.Extern) -> None:
        ours = [leaf.value for leaf in pg.flat(step.arguments) if isinstance(leaf, pg.Into)]
        ours += [new for new, _ in step.updates]
        for value in ours:
            self.allocate(value)

        def argument(x: Any) -> Any:
            return self.schedule_body(x, step) if isinstance(x, pg.Program) else self.argument(x)

        args, kwargs = pg.map_tree(argument, step.arguments)
        if step.op == LOOP:
            hoisted, args = hoist_from_loop(args, kwargs["chunk"])
            self.instructions += hoisted
        results = pg.map_tree(lambda x: (None if x in ours else x.name) if isinstance(x, Value) else x, step.results)
        devices = tuple(dict.fromkeys(value.device for value in (*step.reads, *step.writes)))
        effects = step.aliases, step.mutates, tuple(self.program.root(value).name for value in ours)
        self.instructions.append(pl.Call(step.op, args, kwargs, results, step.reason, devices, step.origins, *effects))
        self.instructions += [pg.Bind(f"{{0}}.{how}", (pl.View(x.name),), symbol) for symbol, x, how in step.reveals]
        self.conform([value for value in step.writes if value not in ours])

    def argument(self, x: Any) -> Any:
        if isinstance(x, pg.Into):
            return pl.View(x.value.name)
        if not isinstance(x, pg.Ref):
            return x
        name, layout = self.program.root(x.value).name, self.program.strides.get(x.value)
        if x.strides is None or layout is None:
            return pl.View(name)
        address = ix.flatten(x.at, layout, x.shape)
        found = [
            None if size == 1 or 0 in x.shape else ix.stride_of(address, ix.axis(k)) for k, size in enumerate(x.shape)
        ]
        strides = tuple(traced if stride is None else stride for stride, traced in zip(found, x.strides, strict=True))
        offset = ix.substitute(address, dict.fromkeys(ix.axes(len(x.shape)), 0))
        return (
            pl.View(name)
            if (x.shape, strides, offset) == (x.value.shape, layout, 0)
            else pl.View(name, x.shape, strides, offset)
        )
