"""The schedule policy of `max-autotune` on the host: it times other options, and keeps those that win twice.

First the scheduler's choices are changed one at a time, and the work that this removes from the plan races the work
that it adds. Then each kernel is emitted with each of its other options. Both go from the slowest work to the fastest.
"""

from __future__ import annotations

import ast
import hashlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from refcompiler import cache
from refcompiler.backends import store
from refcompiler.backends.device import BuildOptions, Device, KernelSource, Launcher
from refcompiler.backends.registry import HOST
from refcompiler.cache.keys import RELEASE
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.printer import format_kernel
from refcompiler.options import Options
from refcompiler.schedule import Schedule, schedule
from refcompiler.schedule.steering import Choice, Decision, Policy, Steering
from refcompiler.search.trials import (
    Busy,
    Contender,
    Memory,
    Work,
    first_look,
    is_timeable,
    race,
    second_look,
    works_of,
)

log = logging.getLogger("refcompiler")

BUDGET_SECONDS = 30.0  # for one graph. No trial starts after it, and the scheduler's choices get up to half
_FEWEST_ITERATIONS = 1 << 14  # less work than this takes as long as a launch, however it is written
_LEAST_SHARE = 0.02  # of the time of all kernels
_KINDS = ("generate", "stream", "split", "inline", "fuse")  # the scheduler's, by how often another option wins

Question = tuple[str, int | None]  # a kind of choice, and the number of the phase that it is for, if it is for one
Picks = dict[Question, Any]


def _subject(choice: Choice) -> str:
    return choice.loops or repr(choice)


@dataclass(frozen=True)
class _Winners:
    """A policy that looks its answers up: by a kernel's text, or by the whole of a choice of the scheduler's."""

    picks: Mapping[str, Picks]

    def __call__(self, choice: Choice) -> Any:
        pick = self.picks.get(_subject(choice), {}).get((choice.kind, choice.phase))
        return pick if pick in choice.options else choice.options[0]


def search(program: pg.Program, options: Options, boundary: pg.Boundary) -> Policy | None:
    """None if there is nothing to time, or the defaults have won."""
    device = options.target(torch.device(HOST))
    if device is None or options.emulate or options.absent or _iterations(program) < _FEWEST_ITERATIONS:
        return None
    extensions = sorted(options.extensions.as_options())
    about = str(program), program.hints, list(program.strides.values()), options, extensions, boundary
    searching = _Search(program, options, boundary, device)
    try:
        picks = _remembered(device, about, searching.run)
    except Busy:
        log.warning(
            "max-autotune stopped timing, since other processes keep the cores busy. The remaining kernels keep their "
            "defaults until `refcompiler cache clear`."
        )
        picks = searching.picks
    return _Winners(picks) if picks else None


def _iterations(program: pg.Program) -> int:
    """Those of its longest step on the host. A library call may yet become a kernel."""
    sizes = (
        ix.mul(*step.extents) if isinstance(step, pg.Loop) else value.numel
        for step in program.steps
        for value in (*step.reads, *step.writes)
        if value.device.type == HOST
    )
    return max((ix.estimate(size, program.hints) for size in sizes), default=0)


def _remembered(device: Device, about: object, find: Callable[[], dict[Any, Any]]) -> dict[Any, Any]:
    key = repr([RELEASE, device.fingerprint(), torch.get_num_threads(), about])
    name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.tuned"
    if (known := store.read(cache.directory(), name)) is not None:
        return ast.literal_eval(known.decode())
    store.add(cache.directory(), name, repr(found := find()).encode())
    return found


def _worth_trying(choice: Choice, is_alone: bool = False) -> Sequence[Any]:
    """The other options, less those that could only add work, or that a trial would flatter."""
    if choice.kind == "threads":  # among other kernels, the threads are awake already and their caches hold its data
        return [count for count in choice.options[1:] if is_alone or count > choice.options[0]]
    if choice.kind == "split":
        wanted = torch.get_num_threads() * 4 / max(math.prod(choice.shape), 1)
        return [min(choice.options[1:], key=lambda count: abs(count - wanted))] if wanted > 1 else []
    return [] if choice.kind == "inline" and choice.repeats <= 1 else choice.options[1:]


class _Search:
    def __init__(self, program: pg.Program, options: Options, boundary: pg.Boundary, device: Device) -> None:
        self.program, self.options, self.boundary, self.device = program, options, boundary, device
        self.picks: dict[str, Picks] = {}
        self.launchers: dict[Kernel, Launcher] = {}  # with the emitter's defaults
        self.seconds: dict[Kernel, float] = {}  # of all launches of each

    def run(self) -> dict[str, Picks]:
        start = time.perf_counter()
        best, decisions = self._schedule({})
        for choice in self._by_promise(decisions, self._slowest(best)):
            for option in _worth_trying(choice) if time.perf_counter() < start + BUDGET_SECONDS / 2 else ():
                change = {_subject(choice): {(choice.kind, None): option}}
                if self._beats(other := self._schedule(change)[0], best):
                    best = other
                    self.picks |= change  # type: ignore[arg-type]
        for work in self._slowest(best):
            if time.perf_counter() < start + BUDGET_SECONDS and (kernel := work.kernel):
                about = (loops := format_kernel(kernel)), kernel.hints, kernel.columnar, len(work.uses)
                if picks := _remembered(self.device, about, lambda work=work: self._tune(work, best)):  # type: ignore[misc]
                    self.picks[loops] = picks
        log.info("a search of %.1f s changed %d of the defaults", time.perf_counter() - start, len(self.picks))
        return self.picks

    def _schedule(self, change: Mapping[str, Any]) -> tuple[Schedule, list[Decision]]:
        steering = Steering(_Winners({**self.picks, **change}))
        return schedule(self.program, self.options.target, self.options, self.boundary, steering), steering.decisions

    def _build(self, sources: Iterable[KernelSource]) -> list[Launcher]:
        """Most trials lose, so none goes into the cache."""
        sources = list(sources)
        return self.device.build(sources, BuildOptions(None)) if sources else []

    def _build_defaults(self, works: Iterable[Work]) -> None:
        new = list(dict.fromkeys(work.kernel for work in works if work.kernel and work.kernel not in self.launchers))
        sources = (self.device.emit(f"trial{k}", kernel) for k, kernel in enumerate(new))
        self.launchers.update(zip(new, self._build(sources), strict=True))

    def _slowest(self, scheduled: Schedule) -> list[Work]:
        """The kernels that are worth a search, slowest first."""
        works = {work.kernel: work for work in works_of(scheduled.plan).values() if work.kernel and is_timeable(work)}
        works = {kernel: work for kernel, work in works.items() if _size(kernel) >= _FEWEST_ITERATIONS}
        self._build_defaults(works.values())
        for kernel in works.keys() - self.seconds.keys():
            alone = Contender([Memory().launches(works[kernel], scheduled.plan, self.launchers[kernel])])
            race([alone], 2)
            self.seconds[kernel] = min(alone.samples)
        least = _LEAST_SHARE * sum(self.seconds[kernel] for kernel in works)
        return [works[k] for k in sorted(works, key=lambda k: -self.seconds[k]) if self.seconds[k] >= least]

    # The scheduler's choices

    def _by_promise(self, decisions: Sequence[Decision], works: Sequence[Work]) -> list[Choice]:
        """By the time of the kernels that each bears on."""
        holders: defaultdict[pg.Origin, set[Kernel]] = defaultdict(set)
        for work in works:
            for origin in (origin for use in work.uses for origin in use.origins):
                holders[origin].add(work.kernel)  # type: ignore[arg-type]
        touched: defaultdict[Choice, set[Kernel]] = defaultdict(set)
        for decision in decisions:
            if decision.choice.kind in _KINDS and (kernels := holders[decision.origins[-1]]):
                touched[decision.choice] |= kernels
        return sorted(touched, key=lambda x: (_KINDS.index(x.kind), -sum(self.seconds[k] for k in touched[x])))

    def _beats(self, new: Schedule, old: Schedule) -> bool:
        before, after = works_of(old.plan), works_of(new.plan)
        sides = [(old, _not_in(before, after)), (new, _not_in(after, before))]
        if not all(works and all(map(is_timeable, works)) for _, works in sides):
            return False
        self._build_defaults(work for _, works in sides for work in works)
        memory, contenders = Memory(), []
        for scheduled, works in sides:
            runners = memory.runners(works, scheduled, self.launchers)
            if runners is None:
                return False
            contenders.append(Contender(runners))
        usual, other = contenders
        return bool(first_look(usual, [other])) and second_look(usual, other, memory)

    # An emitter's choices

    def _tune(self, work: Work, scheduled: Schedule) -> Picks:
        kernel, memory = work.kernel, Memory()
        assert kernel is not None
        loops = format_kernel(kernel)

        def emit(name: str, picks: Picks) -> tuple[KernelSource, list[Decision]]:
            steering = Steering(_Winners({loops: picks}))
            return steering.emit(self.device, name, kernel, work.uses[0].origins), steering.decisions

        def contenders(variants: Sequence[Picks]) -> list[Contender]:
            launchers = self._build(emit(f"trial{k}", picks)[0] for k, picks in enumerate(variants))
            return [Contender([memory.launches(work, scheduled.plan, launcher)]) for launcher in launchers]

        usual = Contender([memory.launches(work, scheduled.plan, self.launchers[kernel])])
        choices = [decision.choice for decision in emit("trial", {})[1]]
        is_alone = len(scheduled.plan.kernels) == 1
        variants = [{(x.kind, x.phase): option} for x in choices for option in _worth_trying(x, is_alone)]
        tried = contenders(variants)
        promising = first_look(usual, tried)
        # The best alone, and then with the best option of each further choice.
        together, finalists = [variants[k] for k in promising[:1]], [tried[k] for k in promising[:1]]
        for k in promising[1:]:
            together += [variants[k] | together[-1]] if variants[k].keys() - together[-1].keys() else []
        finalists += contenders(together[1:])
        order = first_look(usual, finalists) if len(finalists) > 1 else range(len(finalists))
        return next((together[k] for k in order[:1] if second_look(usual, finalists[k], memory)), {})


def _size(kernel: Kernel) -> int:
    return ix.estimate(ix.mul(*kernel.outer, ix.add(*(ix.mul(*phase.inner) for phase in kernel.phases))), kernel.hints)


def _not_in(works: Mapping[Hashable, Work], others: Mapping[Hashable, Work]) -> list[Work]:
    """What one plan does, and another does not or does less often."""
    surplus = (
        replace(work, uses=work.uses[len(others[key].uses) if key in others else 0 :]) for key, work in works.items()
    )
    return [work for work in surplus if work.uses]
