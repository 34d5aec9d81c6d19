"""Cuts a plan into tasks, and finds which must come before which, so that they can be put in another order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from refcompiler.backends.registry import HOST
from refcompiler.collectives import kinds
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.evaluate import find_operator

# Effects are ordered as if each wrote to a tensor of one of these names.
_NETWORK, _GENERATOR, _CHECKS, _FAULTS, _EVERYTHING = "<network>", "<generator>", "<checks>", "<faults>", "<everything>"
_GLOO = "<gloo>"

# Any other op may hold a collective of its own, as a user's custom op or the body of a `cond` can.
_NEVER_COMMUNICATE = (
    "aten.",
    "prims.",
    "higher_order.flex_attention",
    "higher_order.run_and_save_rng_state",
    "higher_order.run_with_rng_state",
    "higher_order.triton_kernel",
)


@dataclass(eq=False)
class Task:
    """An instruction, with the allocations before it and the checks of its results' layout after it."""

    place: int  # in the order that the program was written in
    main: pl.Instruction
    instructions: list[pl.Instruction]
    needs: set[Task] = field(default_factory=set)
    needed_by: set[Task] = field(default_factory=set)
    start: Task | None = None  # if it is a wait, the collective that it waits for
    memory: set[str] = field(default_factory=set)  # the storages that must be alive while it runs
    allocates: dict[str, int] = field(default_factory=dict)  # bytes, by storage


def starts_a_collective(instruction: pl.Instruction) -> bool:
    return isinstance(instruction, pl.Call) and instruction.op.path in kinds.STARTS


def is_a_wait(instruction: pl.Instruction) -> bool:
    return isinstance(instruction, pl.Call) and instruction.op.path == kinds.WAIT


def sizes_in(plan: pl.Plan, hints: Mapping[ix.Symbol, int]) -> dict[str, int]:
    """The bytes of each tensor that the plan allocates or gets from the library, at the sizes that were traced."""
    described = (i for i in plan.instructions if isinstance(i, pl.Allocate | pl.Conform))
    return {i.tensor: ix.estimate(ix.storage_extent(i.shape, i.strides), hints) * i.dtype.itemsize for i in described}


def _cut(instructions: tuple[pl.Instruction, ...]) -> Iterator[Task]:
    runs: list[list[pl.Instruction]] = []
    for instruction in instructions:
        last = runs[-1] if runs else []
        is_prepared = bool(last) and isinstance(last[-1], pl.Allocate)
        is_a_result = isinstance(instruction, pl.Conform) and any(instruction.tensor in pl.defines(i) for i in last)
        if is_prepared or is_a_result:
            last.append(instruction)
        else:
            runs.append([instruction])
    for place, run in enumerate(runs):
        yield Task(place, next((i for i in run if not isinstance(i, pl.Allocate)), run[0]), run)


class Tasks:
    """A plan's tasks, in its order. The plan has no `Free` yet, and reuses no memory.

    Collectives on the host go through gloo, unless its tensors only `stand_in` for another device's.
    """

    def __init__(self, plan: pl.Plan, hints: Mapping[ix.Symbol, int], stand_in: bool) -> None:
        self.plan, self.sizes, self._stand_in = plan, sizes_in(plan, hints), stand_in
        self.in_order = list(_cut(plan.instructions))
        self._views: dict[object, set[str]] = {}  # the storages that a library's result may be a view of
        self._pending: dict[str, Task] = {}  # the collective that fills a tensor
        self._writer: dict[object, Task] = {}
        self._readers: defaultdict[object, list[Task]] = defaultdict(list)  # since the last write
        for task in self.in_order:
            self._add(task)

    def storages(self, names: list[str]) -> set[str]:
        return {storage for name in names for storage in self._views.get(name, {name})}

    def _add(self, task: Task) -> None:
        main = task.main
        if is_a_wait(main):
            task.start = self._pending.get(pl.tensors_of(main)[0])  # without one, it stays in line as any other op
        reads, writes = self._effects(task)
        if isinstance(main, pl.Allocate | pl.Launch | pl.Call | pl.Conform | pg.Bind | pg.Check):
            self._note_results(task)
            for instruction in task.instructions:
                reads.update(pl.reads(instruction))
                writes.update(pl.defines(instruction))
                task.memory |= self.storages(pl.tensors_of(instruction))
            writes |= self.storages(self.plan.writes(main))
        if task.start:
            # Until its wait, a collective goes on reading its operands and filling its result.
            task.memory |= task.start.memory
            writes.add(pl.tensors_of(main)[0])
        collective = (task.start or task).main
        if isinstance(collective, pl.Call) and starts_a_collective(collective) and self._uses_gloo(collective):
            (writes if kinds.is_unsafe_beside_others_on_gloo(collective.op.path) else reads).add(_GLOO)
        self._order(task, reads | task.memory, writes)

    def _uses_gloo(self, collective: pl.Call) -> bool:
        return not self._stand_in and all(device.type == HOST for device in collective.devices)

    def _note_results(self, task: Task) -> None:
        main = task.main
        made = [name for i in task.instructions for name in pl.defines(i) if isinstance(name, str)]
        if starts_a_collective(main):
            self._pending |= dict.fromkeys(made, task)
        elif isinstance(main, pl.Call) and main.aliases:
            bases = self.storages(pl.tensors_in(main.arguments))
            self._views |= {name: bases | {name} for name in pl.defines(main) if isinstance(name, str)}
        if not is_a_wait(main):  # a wait returns its operand
            task.allocates = {name: self.sizes.get(name, 0) for name in made}

    def _effects(self, task: Task) -> tuple[set[object], set[object]]:
        """What a task reads and writes beside its operands and results."""
        main = task.main
        reads: set[object] = {_EVERYTHING, _CHECKS}
        writes: set[object] = set()
        match main:
            case pl.Launch():
                if self.plan.kernels[main.kernel].can_fault:
                    reads.add(_FAULTS)
                if not self.plan.mutated.isdisjoint(self.plan.writes(main)):
                    writes.add(_FAULTS)  # an input is updated only once the bad indices before it are ruled out
            case pl.Call() if starts_a_collective(main):
                writes.add(_NETWORK)
            case pl.Call() if not task.start:
                writes |= _effects_of_call(main)
            case pg.Bind():
                writes.add(main.symbol)
            case pg.Check():
                writes.add(_CHECKS)
            case pl.Conform():
                writes.add(main.tensor)
            case pl.Allocate() | pl.Call():
                pass
            case _:
                writes.add(_EVERYTHING)
        return reads, writes

    def _order(self, task: Task, reads: set[object], writes: set[object]) -> None:
        task.needs = {self._writer[name] for name in reads | writes if name in self._writer}
        for name in writes:
            task.needs.update(self._readers.pop(name, ()))
            self._writer[name] = task
        for name in reads - writes:
            self._readers[name].append(task)
        for earlier in task.needs:
            earlier.needed_by.add(task)


def _effects_of_call(call: pl.Call) -> set[object]:
    path = call.op.path
    if call.mutates:
        return {_EVERYTHING}
    effects: set[object] = set()
    if not path.startswith(_NEVER_COMMUNICATE):
        effects.add(_NETWORK)
    op: Any = find_operator(path) if path.startswith("aten.") else None
    if op is None or torch.Tag.nondeterministic_seeded in op.tags:
        effects.add(_GENERATOR)
    if not (call.writes or pl.defines(call)):  # all that it can do is raise
        effects.add(_CHECKS)
    return effects
