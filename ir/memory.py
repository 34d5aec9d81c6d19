"""Memory planning: frees each tensor after its last use, or hands its memory to the next one of the same size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir.program import Bind, Formula, map_tree

# Memory that waits for its next owner adds to the peak, so it waits only for this many instructions.
_LONGEST_WAIT = 24


def _size_class(allocation: pl.Allocate) -> tuple[object, ...]:
    return allocation.dtype, allocation.device, ix.storage_extent(allocation.shape, allocation.strides)


def plan_memory(plan: pl.Plan) -> pl.Plan:
    returned = set(pl.tensors_in(plan.outputs))
    last_use = {name: -1 for name in plan.inputs if isinstance(name, str)} | pl.last_uses(plan.instructions)
    shared = returned.union(*(pl.tensors_of(i) for i in plan.instructions if isinstance(i, pl.Call) and i.aliases))
    dying: defaultdict[int, list[str]] = defaultdict(list)
    for name, position in last_use.items():
        if name not in returned and name not in plan.constants:
            dying[position].append(name)

    instructions = list(plan.instructions)
    ours: dict[str, pl.Allocate] = {}
    spare: defaultdict[object, list[str]] = defaultdict(list)
    for position, instruction in enumerate(plan.instructions):
        if isinstance(instruction, pl.Allocate):
            ours[instruction.tensor], candidates = instruction, spare[_size_class(instruction)]
            if candidates and position - last_use[candidates[-1]] <= _LONGEST_WAIT:
                donor = candidates.pop()
                dying[last_use[donor]].remove(donor)
                instructions[position] = replace(instruction, reuses=donor)
        for name in dying[position]:
            if plan.reuses_memory and name in ours and name not in shared:
                spare[_size_class(ours[name])].append(name)

    result: list[pl.Instruction] = []
    for position in range(-1, len(instructions)):
        result += instructions[position : position + 1] if position >= 0 else []
        result += [pl.Free(tuple(dying[position]))] if dying[position] else []
    return replace(plan, instructions=tuple(result))


def with_memory_from_outside(body: pl.Plan, largest: Mapping[ix.Symbol, ix.Index]) -> tuple[pl.Plan, list[pl.Allocate]]:
    """A loop's body that takes the memory of its temporaries as further inputs, and the allocations of those.

    So each iteration uses the same memory. `largest` has a bound for each size that differs between iterations.
    """
    late = {i.symbol for i in body.instructions if isinstance(i, Bind)}
    allocations: list[pl.Allocate] = []
    views: dict[str, pl.View] = {}

    def name_of(tensor: str) -> str:
        return views[tensor].tensor if tensor in views else tensor

    def moved(x: Any) -> Any:
        if not isinstance(x, pl.View) or x.tensor not in views:
            return x
        return views[x.tensor] if x.shape is None else replace(x, tensor=name_of(x.tensor))

    kept: list[pl.Instruction] = []
    for i in body.instructions:
        if isinstance(i, pl.Allocate) and late.isdisjoint(pl.reads(i)):
            if i.reuses not in views:
                extent = ix.substitute(ix.storage_extent(i.shape, i.strides), largest)
                allocations.append(pl.Allocate(f"{body.name}__{i.tensor}", (extent,), (1,), i.dtype, i.device))
            views[i.tensor] = pl.View(
                name_of(i.reuses) if i.reuses in views else allocations[-1].tensor, i.shape, i.strides
            )
        elif isinstance(i, pl.Launch):
            kept.append(replace(i, tensors=tuple(map(name_of, i.tensors))))
        elif isinstance(i, pl.Call):
            args, kwargs = map_tree(moved, i.arguments)
            kept.append(replace(i, args=args, kwargs=kwargs, writes=tuple(map(name_of, i.writes))))
        else:
            kept.append(i.with_arguments(moved) if isinstance(i, Formula) else i)
    inputs = (*body.inputs, *(allocation.tensor for allocation in allocations))
    body = replace(body, inputs=inputs, instructions=tuple(kept))
    return plan_memory(replace(body, instructions=tuple(without_memory_plan(body)))), allocations


def without_memory_plan(plan: pl.Plan) -> list[pl.Instruction]:
    kept = (i for i in plan.instructions if not isinstance(i, pl.Free))
    return [replace(i, reuses=None) if isinstance(i, pl.Allocate) else i for i in kept]
