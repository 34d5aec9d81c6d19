"""Decides where the tensors of one recording lie, so that a replayed step takes no more memory than an ordinary one.

An ordinary backward frees each saved activation as it goes, and its gradients take that memory. A recording does the
same when it is the last holder of another recording's slot: once it has read the slot, it puts its own tensors there.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from refcompiler.ir import plan as pl
from refcompiler.ir.layout import Layout
from refcompiler.ir.memory import without_memory_plan
from refcompiler.runtime.graphs.slots import Slot

SMALLEST_SAVING = 1 << 20  # bytes; less is not worth a check at each replay
_MOST_SLACK = 8  # a tensor takes no slot of more than so many times its size


class Tensors:
    """Those of a region's plan, for one call's numbers: their layouts, and when each is made and last used."""

    def __init__(self, plan: pl.Plan, args: Sequence[Any]) -> None:
        numbers = {name: x for name, x in zip(plan.inputs, args, strict=True) if isinstance(x, int)}
        self.inputs, self.outputs = plan.inputs, [getattr(x, "tensor", None) for x in plan.outputs]
        self.layouts: dict[str, Layout] = {}
        self.allocated: list[str] = []  # by us, in order; the library allocates the others
        self._first: dict[str, int] = {}
        self._last = pl.last_uses(instructions := without_memory_plan(plan))
        for position, i in enumerate(instructions):
            for name in pl.tensors_of(i):
                self._first.setdefault(name, position)
            if isinstance(i, pl.Allocate | pl.Conform) and i.tensor not in plan.inputs:
                self.layouts[i.tensor] = Layout.at(numbers, i.shape, i.strides, i.dtype)
                self.allocated += [i.tensor] * isinstance(i, pl.Allocate)

    def in_given_slots(self, given: Mapping[int, Slot], outputs_too: bool) -> dict[str, Slot]:
        """Each tensor takes the smallest that fits and is done with. `given` is by the position of an input."""
        busy_until: defaultdict[Slot, float] = defaultdict(int)
        for k, slot in given.items():
            busy_until[slot] = max(busy_until[slot], self._last[self.inputs[k]])
        by_size, placed = sorted(busy_until, key=lambda slot: slot.memory.nbytes), {}
        for name in self.allocated:
            size, is_output = self.layouts[name].nbytes, name in self.outputs
            for slot in by_size:
                # An output in an adopted slot would keep the whole of that pool busy.
                allowed = not is_output or (outputs_too and not slot.is_adopted)
                fits = size <= slot.memory.nbytes <= _MOST_SLACK * size
                if allowed and fits and busy_until[slot] < self._first[name]:
                    placed[name], busy_until[slot] = slot, math.inf if is_output else self._last[name]
                    break
        return placed

    def worth_adopting(self, placed: Collection[str], excluded: Collection[int]) -> list[int]:
        """The outputs to leave where the library puts them. That saves a copy, but the pool can no longer be shared."""
        ours = set(self.allocated)
        theirs = {k: self.layouts[x].nbytes for k, x in enumerate(self.outputs) if x in self.layouts and x not in ours}
        theirs = {k: size for k, size in theirs.items() if size and k not in excluded}
        changes = []
        for name in self.layouts.keys() - {*self.outputs, *placed}:
            size = self.layouts[name].nbytes
            changes += [(self._first[name], size), (self._last[name] + 1, -size)]
        temporaries = max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
        return list(theirs) if sum(theirs.values()) >= max(temporaries, SMALLEST_SAVING) else []
