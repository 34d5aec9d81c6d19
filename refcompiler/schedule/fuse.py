"""Fusion: goes through the steps in order, and merges each with its neighbours wherever the group rule allows.

Every unit of work holds a position in one valid order. Two may merge if some position lies after all that they need
and before all that needs them, once small work has been moved out of the way. That never makes a cycle, and costs no
search of the graph.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from refcompiler.backends.device import Targets
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Value
from refcompiler.ir.index import Index
from refcompiler.options import Function
from refcompiler.schedule.group import Dependency, Group, Refused, crosses_rows
from refcompiler.schedule.in_place import shared_storage
from refcompiler.schedule.nest import Nest, make_nest
from refcompiler.schedule.policy import consult
from refcompiler.schedule.short_runs import cuts_a_run_short
from refcompiler.schedule.steering import UNSTEERED, Steering

_SIBLINGS_TRIED = 3
_NEGLIGIBLE_BYTES, _SMALL_RESULTS = 1 << 22, 1 << 18


class Refusal(NamedTuple):
    first: pg.Origin
    second: pg.Origin
    reason: str


@dataclass(eq=False)
class _Unit:
    position: float
    work: Group | pg.Step  # a step stands alone if it runs on the host or has nothing to do
    needs: set[_Unit] = field(default_factory=set)
    needed_by: set[_Unit] = field(default_factory=set)
    early_bytes: int = 0  # of the results that it computes ahead of their turn


def fuse(
    program: pg.Program, targets: Targets, policy: Function | None = None, steering: Steering = UNSTEERED
) -> tuple[list[Group | pg.Step], list[Refusal]]:
    fuser = _Fuser(program, targets, policy, steering)
    for position, step in enumerate(program.steps):
        fuser.add(position, step)
    units = sorted(dict.fromkeys(fuser.unit_of.values()), key=lambda unit: unit.position)
    return [unit.work for unit in units], fuser.refusals


class _Fuser:
    def __init__(self, program: pg.Program, targets: Targets, policy: Function | None, steering: Steering) -> None:
        self.program, self.targets, self.policy, self.steering = program, targets, policy, steering
        self.unit_of: dict[pg.Step, _Unit] = {}
        self.refusals: list[Refusal] = []
        self.nests: dict[pg.Step, Nest] = {}
        self.dependencies: defaultdict[Nest, list[Dependency]] = defaultdict(list)
        self.definer: dict[object, pg.Step] = {}
        self.readers: defaultdict[Value, list[pg.Step]] = defaultdict(list)  # of each storage's current version
        self.views, self.inputs = shared_storage(program), set(program.inputs)
        self.updates: set[Nest] = set()  # those that write to an input
        self.barrier: pg.Step | None = None
        self.turn = {step: position for position, step in enumerate(program.steps)}

    def add(self, position: int, step: pg.Step) -> None:
        work: Group | pg.Step = step
        if isinstance(step, pg.Loop) and 0 not in step.extents:
            device = self.targets(step.device)
            assert device is not None
            self.nests[step] = make_nest(step, self.program)
            if not self.inputs.isdisjoint(map(self.program.root, step.writes)):
                self.updates.add(self.nests[step])
            about = self.nests[step], device.capabilities, self.program.hints
            work = Group.of(*about, self.steering.choose("stream", crosses_rows(*about), [step], self.program))
        unit = _Unit(position, work)
        unit.needs = {self.unit_of[earlier] for earlier in self._predecessors(step)}
        for earlier in unit.needs:
            earlier.needed_by.add(unit)
        self.unit_of[step] = unit
        if step in self.nests:
            refused: dict[_Unit, Refusal] = {}
            for here, there in list(self._links(self.nests[step])):
                other = self.unit_of[there[0].step]
                try:
                    self._merge(here, there)
                except Refused as why:
                    refused[other] = Refusal(there[0].step.origins[-1], step.origins[-1], str(why))
            self.refusals += [why for other, why in refused.items() if other is not self.unit_of[step]]
        self._record(step)

    def _predecessors(self, step: pg.Step) -> Iterator[pg.Step]:
        """The steps that must come first. Those that both touch a tensor as loops also become dependencies."""
        program, nest = self.program, self.nests.get(step)
        if isinstance(step, pg.Extern) and step.mutates:
            yield from self.unit_of
        if self.barrier is not None:
            yield self.barrier
        layouts = [[value.shape, program.strides.get(value, ())] for value in (*step.reads, *step.writes)]
        needed = (*step.reads, *step.symbols, *pg.symbols_in(layouts))
        yield from (self.definer[x] for x in needed if x in self.definer)
        for value, address in nest.reads if nest else ():
            if (writer := self.nests.get(self.definer.get(value))) and nest:  # type: ignore[arg-type]
                self._depend(Dependency(writer, writer.address_of(value), nest, address, value))
        for value in step.writes:
            root = program.root(value)
            for reader in self.readers.pop(root, ()):
                yield reader
                if nest and (earlier := self.nests.get(reader)):
                    for read, address in earlier.reads:
                        if program.root(read) is root or root in self.views.get(read, ()):
                            known = address if program.root(read) is root else None
                            self._depend(Dependency(earlier, known, nest, nest.address_of(value), None))

    def _depend(self, dependency: Dependency) -> None:
        self.dependencies[dependency.earlier].append(dependency)
        self.dependencies[dependency.later].append(dependency)

    def _record(self, step: pg.Step) -> None:
        for value in step.reads:
            for root in (self.program.root(value), *self.views.get(value, ())):
                self.readers[root].append(step)
        self.definer.update(dict.fromkeys((*step.writes, *step.binds), step))
        if isinstance(step, pg.Check) or (isinstance(step, pg.Extern) and step.mutates):
            self.barrier = step

    def _size(self, value: Value) -> int:
        return ix.estimate(value.numel, self.program.hints) * value.dtype.itemsize

    def _early_bytes(self, early: _Unit, late: _Unit) -> int:
        """Memory that a merge would hold while the earlier results are used up. About one tensor's worth may."""
        assert isinstance(early.work, Group) and isinstance(late.work, Group)
        first, second = sorted((early, late), key=lambda unit: unit.position)
        total = early.early_bytes + late.early_bytes
        if any(unit.position < second.position for unit in first.needed_by):
            steps = [nest.step for nest in (*early.work.members, *late.work.members)]
            inside = {value for step in steps for value in step.reads}
            newest = max(steps, key=lambda step: self.turn[step])
            total += sum(self._size(v) for v in newest.writes if v not in inside and v not in self.program.storage)
            if total > max(_NEGLIGIBLE_BYTES, 1.5 * max(map(self._size, inside), default=0)):
                raise Refused("too many results would wait in memory")
        return total

    def _links(self, nest: Nest) -> Iterator[tuple[tuple[Nest, Index], tuple[Nest, Index]]]:
        """Pairs of accesses through which to try a merge: producers, largest first, and then fellow readers."""
        flows = [dependency for dependency in self.dependencies[nest] if dependency.value]
        for flow in sorted(flows, key=lambda flow: -self._size(flow.value)):  # type: ignore[arg-type]
            yield (nest, flow.later_address), (flow.earlier, flow.earlier_address)
            producer = self.unit_of[flow.earlier.step].work
            if isinstance(flow.earlier.step, pg.SplitReduce) and isinstance(
                producer, Group
            ):  # what finishes its other sums
                others = (d for each in producer.members if each in producer.crossing for d in self.dependencies[each])
                alike = (
                    d for d in others if d.value and d.later.extents == nest.extents and d.later not in producer.members
                )
                yield from (((nest, flow.later_address), (d.later, d.later_address)) for d in alike)
        for value, address in nest.reads:
            if all(ix.stride_of(address, axis) not in (0, None) for axis in ix.axes(len(nest.extents))):
                for reader in self.readers[self.program.root(value)][: -_SIBLINGS_TRIED - 1 : -1]:
                    sibling = self.nests.get(reader)
                    if sibling and ix.mul(*sibling.extents) == ix.mul(*nest.extents):
                        yield from (((nest, address), (sibling, at)) for read, at in sibling.reads if read is value)
        if type(nest.step) is pg.Reduce:
            yield from self._twin_links(nest)

    def _twin_links(self, nest: Nest) -> Iterator[tuple[tuple[Nest, Index], tuple[Nest, Index]]]:
        """Reductions over the same loops, with a read in common, match axis for axis.

        No address need tell their iterations apart, as none does where windows overlap.
        """
        position = ix.flatten(pg.own_indices(nest.extents), ix.dense_strides(nest.extents))
        folded = ix.axes(nest.folded, len(nest.extents) - nest.folded)
        for value, address in nest.reads:
            if ix.symbols(address).issuperset(folded):
                for reader in self.readers[self.program.root(value)][-1:]:
                    twin = self.nests.get(reader) if type(reader) is pg.Reduce else None
                    if twin and (twin.extents, twin.folded) == (nest.extents, nest.folded):
                        yield from (((nest, position), (twin, position)) for x in twin.reads if x == (value, address))

    def _advanced(self, units: list[_Unit], limit: float) -> dict[_Unit, float]:
        """Positions before the limit for those of some units that could run so soon, and whose results are small."""
        found = {}
        for unit in units:
            soonest = max((each.position for each in unit.needs), default=limit - 1)
            if isinstance(unit.work, Group) and soonest < (position := (soonest + limit) / 2) < limit:
                results = (value for nest in unit.work.members for value in nest.step.writes)
                if self.updates.isdisjoint(unit.work.members) and sum(map(self._size, results)) <= _SMALL_RESULTS:
                    found[unit] = position
        return found

    def _merge(self, here: tuple[Nest, Index], there: tuple[Nest, Index]) -> None:
        late, early = self.unit_of[here[0].step], self.unit_of[there[0].step]
        if late is early:
            return
        assert isinstance(late.work, Group) and isinstance(early.work, Group)
        if isinstance(here[0].step, pg.Scatter) or isinstance(there[0].step, pg.Scatter):
            raise Refused("a scatter must finish before anything else touches its result")
        both = [*early.work.members, *late.work.members]
        if any(nest in self.updates for nest in both) and any(nest.can_fault for nest in both):
            raise Refused("an input may be updated only once a bad index has been ruled out")
        needs, needed_by = (
            (early.needs | late.needs) - {early, late},
            (early.needed_by | late.needed_by) - {early, late},
        )
        before = min((unit.position for unit in needed_by), default=math.inf)
        advanced = self._advanced([x for x in needs if x.position >= before], min(early.position, late.position))
        after = max((advanced.get(unit, unit.position) for unit in needs), default=-math.inf)
        choices = (*sorted([early.position, late.position]), (after + before) / 2)
        position = next((choice for choice in choices if after < choice < before), None)
        if position is None:
            raise Refused("other work has to run between them")
        members, early_bytes = early.work.members, self._early_bytes(early, late)
        between = [
            d
            for nest in late.work.members
            for d in self.dependencies[nest]
            if d.earlier in members or d.later in members
        ]
        try:
            group = early.work.joined(late.work, there, here, between)
        except Refused as first_reason:
            try:
                group = late.work.joined(early.work, here, there, between)
            except Refused as second_reason:
                raise (second_reason if late.work.folds and not early.work.folds else first_reason) from None
        if cuts_a_run_short(group):
            raise Refused("each row would take only a few neighbours from each run of memory")
        if self.policy:
            consult(self.policy, early.work, late.work)
        if not self.steering.choose("fuse", (True, False), [nest.step for nest in both], self.program):
            raise Refused("the schedule chose to keep them apart")
        for unit, sooner in advanced.items():
            unit.position = sooner
        for unit in late.needs:
            unit.needed_by.discard(late)
        for unit in late.needed_by:
            unit.needs.discard(late)
        for unit in needs:
            unit.needed_by.add(early)
        for unit in needed_by:
            unit.needs.add(early)
        self.unit_of.update((nest.step, early) for nest in late.work.members)
        early.position, early.work, early.needs, early.needed_by = position, group, needs, needed_by
        early.early_bytes = early_bytes
