"""Reorders a plan so that collectives overlap with compute: each starts early, and is awaited only when it must be.

The backward of a column-parallel layer, for example:

    dw = mm(dy.T, x)                        dx = mm(dy, w)
    dx = mm(dy, w)                          pending = all_reduce(dx)
    pending = all_reduce(dx)        ->      dw = mm(dy.T, x)
    total = wait(pending)                   total = wait(pending)

Collectives never pass one another, so whatever a rank decides here, it sends what the others expect.

It is list scheduling. Of the tasks that could run, the next is the one that the earliest collective needs, and a wait
is taken only when nothing else can run. That needs no model of the network.

*The bound on memory.* Call the first task that has not run, waits aside, the *front*. What is alive at any moment is
what the written order holds at the front, plus the results of tasks that ran ahead of it, plus the operands of
collectives whose waits it has passed. Those two together are kept within an allowance.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from refcompiler.collectives.tasks import Task, Tasks, starts_a_collective
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.options import Options

# The default allowance is this many times the largest collective: room to fetch the next layer's weights, or to carry
# a gradient through one layer while that of its weight is put off.
COLLECTIVES_AHEAD = 4
LEAST_ALLOWANCE = 16 << 20


def overlap_collectives(plan: pl.Plan, hints: Mapping[ix.Symbol, int], options: Options) -> pl.Plan:
    """With an allowance of 0 bytes, everything stays where it was written."""
    if not any(map(starts_a_collective, plan.instructions)):
        return plan
    tasks, allowance = Tasks(plan, hints, stand_in=options.absent), options.overlap_bytes
    if allowance is None:
        starts = (task for task in tasks.in_order if starts_a_collective(task.main))
        largest = max(tasks.sizes.get(name, 0) for task in starts for name in pl.tensors_of(task.main))
        allowance = max(COLLECTIVES_AHEAD * largest, LEAST_ALLOWANCE)
    order = _Scheduler(tasks, allowance).run() if allowance else tasks.in_order
    return replace(plan, instructions=tuple(i for task in order for i in _instructions(task)))


def _instructions(task: Task) -> list[pl.Instruction]:
    """To lay out a collective's result anew would copy it before it is filled. That is left to the wait's result."""
    if starts_a_collective(task.main):
        return [i for i in task.instructions if not isinstance(i, pl.Conform)]
    return task.instructions


def _urgencies(tasks: list[Task]) -> dict[Task, float]:
    """For each task, the place of the first collective that cannot start without it."""
    urgency: dict[Task, float] = {}
    for task in reversed(tasks):
        later = (urgency[each] for each in task.needed_by)
        urgency[task] = task.place if starts_a_collective(task.main) else min(later, default=math.inf)
    return urgency


class _Scheduler:
    def __init__(self, tasks: Tasks, allowance: int) -> None:
        self.tasks, self.allowance = tasks, allowance
        self.urgency = _urgencies(tasks.in_order)
        self.done: set[Task] = set()
        self.missing = {task: len(task.needs) for task in tasks.in_order}
        self.ready: list[tuple[float, int]] = []  # a heap of urgencies and places, which has no waits
        self.waits: list[Task] = []  # of the collectives that are under way
        self.waiters = Counter[str]()  # how many of those use each storage
        self.ahead: dict[str, tuple[int, int]] = {}  # live results of tasks that ran early: their places and bytes
        self.users = Counter(name for task in tasks.in_order for name in task.memory)
        self.users.update(tasks.storages(pl.tensors_in(tasks.plan.outputs)))
        for task in tasks.in_order:
            if not task.needs:
                self._offer(task)

    def run(self) -> Iterator[Task]:
        for front in self.tasks.in_order:
            while not front.start and front not in self.done:
                yield self._take(self._choose(front))
        for wait in self.tasks.in_order:
            if wait not in self.done:
                yield self._take(wait)

    def _choose(self, front: Task) -> Task:
        self.ahead = {name: entry for name, entry in self.ahead.items() if entry[0] > front.place}
        overdue = [wait for wait in self.waits if wait.place < front.place and self._held_by(wait)]
        room = self.allowance - sum(size for _, size in self.ahead.values()) - sum(map(self._held_by, overdue))
        if overdue and room < 0:
            return self._first_wait_for(overdue[0])
        if best := self._most_urgent():
            if best is front or sum(best.allocates.values()) <= room:
                return best
            if len(overdue) > 1:  # the oldest has had the longest to finish, so its room costs the least
                return self._first_wait_for(overdue[0])
        return self._first_wait_for(front)

    def _most_urgent(self) -> Task | None:
        while self.ready and self.tasks.in_order[self.ready[0][1]] in self.done:
            heapq.heappop(self.ready)
        return self.tasks.in_order[self.ready[0][1]] if self.ready else None

    def _first_wait_for(self, task: Task) -> Task:
        """The task itself if it can run. Only waits can stand in the way of one that is not past the front."""
        while self.missing[task]:
            task = min(task.needs - self.done, key=lambda earlier: earlier.place)
        return task

    def _held_by(self, wait: Task) -> int:
        """The bytes of its collective that nothing but waits keep alive."""
        return sum(self.tasks.sizes.get(name, 0) for name in wait.memory if self.users[name] == self.waiters[name])

    def _offer(self, task: Task) -> None:
        if not task.start:
            heapq.heappush(self.ready, (self.urgency[task], task.place))

    def _take(self, task: Task) -> Task:
        self.done.add(task)
        if task.start:
            self.waits.remove(task)
            self.waiters.subtract(task.memory)
        for wait in sorted((later for later in task.needed_by if later.start is task), key=lambda wait: wait.place):
            self.waits.append(wait)
            self.waiters.update(wait.memory)
        self.ahead |= {name: (task.place, size) for name, size in task.allocates.items()}
        for name in task.memory:
            self.users[name] -= 1
            if not self.users[name]:
                self.ahead.pop(name, None)
        for later in task.needed_by:
            self.missing[later] -= 1
            if not self.missing[later]:
                self._offer(later)
        return task
