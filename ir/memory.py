"""Memory planning: frees each tensor after its last use, or hands its memory to the next one of the same size."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl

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


def without_memory_plan(plan: pl.Plan) -> list[pl.Instruction]:
    kept = (i for i in plan.instructions if not isinstance(i, pl.Free))
    return [replace(i, reuses=None) if isinstance(i, pl.Allocate) else i for i in kept]
