"""Links a plan to its built kernels, and sets up what must hold around each call."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import traceback
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from refcompiler import cache
from refcompiler import torch_internals as internals
from refcompiler.backends.device import BuildOptions, Device, KernelSource, Launcher
from refcompiler.ir import memo
from refcompiler.ir.errors import RefcompilerError
from refcompiler.ir.plan import Allocate, Call, Launch, Plan, reads, uses
from refcompiler.ir.program import Bind, Operator
from refcompiler.options import NONE, Options
from refcompiler.runtime import host, printer
from refcompiler.runtime.batches import batch_launches, named
from refcompiler.runtime.graphs.graphed import GraphedPlan
from refcompiler.runtime.graphs.tree import Tree, tree_of
from refcompiler.runtime.native_loops import with_native_loops
from refcompiler.torch_internals import Boxed


def _without_kernel_numbers(plan: Plan) -> Plan:
    """Fake tensors have no values to read. A number that only kernels take is not needed, since none is launched."""
    needed, instructions = set(uses(plan.outputs)), []
    for i in reversed(plan.instructions):
        if isinstance(i, Bind) and i.symbol not in needed:
            i = replace(i, formula="0", operands=())
        if not isinstance(i, Launch):
            needed.update(reads(i))
        instructions.append(i)
    return replace(plan, instructions=tuple(reversed(instructions)))


def _naming_lines(run: Any, plan: Plan) -> Boxed:
    """Adds the user's line to an error from a library call. The error keeps eager's type and words."""

    def call(args: list[Any]) -> Sequence[Any]:
        try:
            return run(args)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_globals is run.__globals__]
            failed = printer.call_on_line(plan, lines[-1]) if lines else None
            if failed and failed.origins and error.args == (str(error),) and not isinstance(error, RefcompilerError):
                error.args = (f"{error}\n  in {failed.origins[-1]}",)
            raise

    return call


class Executable:
    def __init__(self, plan: Plan, sources: Mapping[torch.device, Sequence[KernelSource]], options: Options) -> None:
        self.plan, self.sources, self.options = plan, sources, options
        # Otherwise the indices of discarded graphs would stay, until newer ones pushed them out.
        weakref.finalize(self, memo.forget).atexit = False
        used = [*(i.device for i in plan.every(Allocate | Launch)), *(x for i in plan.every(Call) for x in i.devices)]
        self.devices: dict[torch.device, Device] = {x: target for x in used if (target := options.target(x))}
        self.launchers: dict[str, Launcher] = {}
        self.stand_in: Boxed | None = None  # runs in the plan's place, for one who measures it

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, (self.plan, self.sources, replace(self.options, extensions=NONE))

    def built(self) -> Executable:
        """Itself, with its launchers."""
        for where, kernels in () if self.options.absent else self.sources.items():
            if (names := self._names(where))[0] not in self.launchers:
                self.launchers.update(
                    zip(names, self.devices[where].build(kernels, self._building(where)), strict=True)
                )
        return self

    def export(self) -> dict[torch.device, Any]:
        """What was built, for `restore` in another process."""
        launchers = self.built().launchers
        return {
            where: self.devices[where].export([launchers[name] for name in self._names(where)])
            for where in self.sources
        }

    def restore(self, exported: Mapping[torch.device, Any]) -> None:
        """In place of `built`. Raises DeviceError if this machine cannot run what the other built."""
        for where, kernels in self.sources.items():
            launchers = self.devices[where].restore(kernels, exported[where], self._building(where))
            self.launchers.update(zip(self._names(where), launchers, strict=True))

    def _names(self, where: torch.device) -> list[str]:
        return [printer.kernel_name(kernel.name, where) for kernel in self.sources[where]]

    def _building(self, where: torch.device) -> BuildOptions:
        autotune = self.options.autotune and not self.options.extensions.schedule_policy
        return BuildOptions(cache.directory(), where.index, autotune)

    @functools.cached_property
    def graphed(self) -> GraphedPlan | None:
        """The plan cut up for graph trees, if they are asked for and one of its devices has them."""
        has_trees = self.options.graph_trees and any(map(self._tree, self.devices))
        return GraphedPlan(self.plan, self._tree, self.link) if has_trees else None

    def _tree(self, where: torch.device) -> Tree | None:
        target = None if self.options.absent else self.options.target(where)
        return tree_of(target, where.index) if target else None

    def link(
        self,
        plan: Plan,
        fake: bool = False,
        recorded: bool = False,
        callees: Mapping[Operator, Any] | None = None,
        launchers: Mapping[str, Launcher] | None = None,
    ) -> Boxed:
        """A bare function for this plan, or for any other that launches its kernels.

        A `fake` one launches nothing. A `recorded` one allocates where a graph driver can see it. `callees` are what
        it calls beside PyTorch's operators, and `launchers` what it launches beside or in place of our own.
        """
        scope: dict[str, Any] = {"math": math, "operator": operator, "torch": torch, "host": host}
        scope["view"] = host.tracked_view if fake else host.view
        scope["constants"] = {part.name: part.constants for part in plan.with_bodies()}
        scope |= dict.fromkeys(self.launchers, lambda *_: 0) if fake else {**self.launchers, **(launchers or {})}
        scope |= {
            printer.op_name(op): (callees or {}).get(op) or host.operator(op.path) for op in printer.operators(plan)
        }
        # The fast allocators use whichever device of their type is current.
        types = [where.type for where in self.devices]
        for where in printer.allocating_devices(plan):
            direct = not (fake or recorded) and types.count(where.type) == 1
            scope[printer.identifier("empty", where)] = (
                internals.fast_allocator(where) if direct else functools.partial(internals.allocate, where)
            )
        exec(compile(printer.functions(plan), f"<refcompiler {plan.name}>", "exec"), scope)
        run = scope[printer.identifier("run", plan.name)]
        return _naming_lines(run, plan) if printer.operators(plan) else run

    def batched(self, plan: Plan, profiled: bool, callees: Mapping[Operator, Any] | None = None) -> Boxed:
        plan, loops = (plan, {}) if profiled else with_native_loops(plan, self.devices, self.launchers)
        batched, batches = batch_launches(plan, self.devices, self.launchers, profiled)
        singles = {name: named((name, launcher)) for name, launcher in self.launchers.items()} if profiled else {}
        return self.link(batched, callees={**loops, **(callees or {})}, launchers=singles | batches)

    def entry_point(self) -> Boxed:
        plan = self.built().plan
        run = self.stand_in or self.graphed or self.batched(plan, profiled=False)
        # A replay has no launches to name, and the profiler gets its kernels' names from the device.
        profiled = functools.cache(lambda: run if self.stand_in or self.graphed else self.batched(plan, profiled=True))
        contexts = [
            functools.partial(d.context, where.index) for where, d in self.devices.items() if d.context(where.index)
        ]
        calls_library = any(isinstance(instruction, Call) for instruction in plan.instructions)
        modes_active, autocast_enabled = internals.dispatch_modes_active, internals.any_autocast_enabled
        profiling = internals.profiler_enabled

        can_fault = any(kernel.can_fault for kernel in plan.every_kernel.values())
        reporting_late = [(device, where.index) for where, device in self.devices.items() if device.reports_late]

        def checked(results: Sequence[Any]) -> Sequence[Any]:
            """If the call has waited for the device, as `.item()` does, its own faults have arrived by now."""
            for device, index in reporting_late:
                if fault := device.pending_faults(index):
                    host.fail(fault, "")
            return results

        direct = (lambda args: checked(run(args))) if can_fault and reporting_late else run

        def call(args: list[Any]) -> Sequence[Any]:
            if not (contexts or modes_active() or profiling() or (calls_library and autocast_enabled())):
                return direct(args)
            # Tracing has baked autocast in already.
            with internals.autocast_disabled(), contextlib.ExitStack() as stack:
                if internals.fake_mode_active():
                    return self.link(_without_kernel_numbers(plan), fake=True)(args)
                for context in contexts:
                    stack.enter_context(context())  # type: ignore[arg-type]
                return checked((profiled() if profiling() else run)(args))

        return call
