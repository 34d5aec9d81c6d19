"""Inlining: decides which Maps are never stored, and moves their bodies into their readers.

It can afford to store too much, because fusion later passes stored values on in registers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.ops import HALVES, OPS
from refcompiler.schedule.in_place import shared_storage
from refcompiler.schedule.pieces import stacked_axes
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import UNSTEERED, Steering

# These bound every expression, so that no chain overflows the stack and no diamond or index grows exponentially.
_MOST_NODES, _DEEPEST, _WIDEST_SPREAD = 200, 60, 16
_CHEAP, _FREE = 8, 2  # the cost that is worth paying again for each reader, and for each element of a broadcast
_LAUNCH = 20_000  # the work that takes as long as a kernel launch and an allocation
_EXPLICIT_CASTS = ("aten._to_copy", "prims.convert_element_type", "aten.copy")


class Pins(NamedTuple):
    """What an earlier pass has decided already."""

    unstored: frozenset[ex.Value] = frozenset()
    stored: frozenset[ex.Value] = frozenset()
    # In a network of convolutions, the images that products would rather have channels-last.
    channels_last: frozenset[ex.Value] | None = None


class _Body(NamedTuple):
    """A Map's body once its own inputs are inlined."""

    nodes: int
    depth: int
    cost: int
    large_reads: int  # loads of tensors about as large as the result
    reads: int
    deadline: float  # the position of the first step that overwrites something it reads
    spread: int = 1  # how many copies of a reader's index end up in one of its own
    can_fault: bool = False


def expr_cost(nodes: list[ex.Expr]) -> int:
    return sum(
        OPS[node.name].cost if isinstance(node, ex.Op) else isinstance(node, ex.Cast | ex.Guarded) for node in nodes
    )


def _overwrite_positions(program: pg.Program) -> dict[ex.Value, int]:
    ends: dict[ex.Value, int] = {}
    current: dict[ex.Value, ex.Value] = {}
    for position, step in enumerate(program.steps):
        for value in step.writes:
            if (root := program.root(value)) is not value:
                ends[current.get(root, root)], current[root] = position, value
        if isinstance(step, pg.Extern) and step.mutates:
            ends.update((value, position) for value in step.reads if value not in ends)
    for view, roots in shared_storage(program).items():
        if positions := [ends[root] for root in roots if root in ends]:
            ends[view] = min(positions)
    return ends


def _measure(step: pg.Map, inlined: dict[ex.Value, _Body], ends: dict[ex.Value, int], program: pg.Program) -> _Body:
    depths: dict[ex.Expr, int] = {}

    def depth(node: ex.Expr) -> int:
        if node not in depths:
            below = inlined[node.value].depth + 1 if isinstance(node, ex.Load) and node.value in inlined else 0
            below += max(map(ix.nesting, node.indices), default=0)
            depths[node] = 1 + below + max(map(depth, node.children), default=0)
        return depths[node]

    size = ix.estimate(step.output.numel, program.hints)
    parts = [_Body(0, 0, 0, 0, 0, math.inf)]
    for load in step.loads:
        large = 2 * ix.estimate(load.value.numel, program.hints) > size
        part = inlined.get(load.value) or _Body(0, 0, 0, 1, 1, ends.get(load.value, math.inf))
        spread = part.spread * max(map(ix.spread, load.at), default=1)
        parts.append(part._replace(large_reads=part.large_reads * large, spread=spread))
    nodes, _, cost, large_reads, reads, deadlines, spreads, faults = zip(*parts, strict=True)
    deepest = depth(step.body)
    return _Body(
        len(depths) + sum(nodes),
        deepest,
        expr_cost(list(depths)) + sum(cost),
        sum(large_reads),
        sum(reads),
        min(deadlines),
        max(spreads),
        any(faults) or any(isinstance(node, ex.Checked) for node in depths),
    )


def _is_worth_inlining(body: _Body, size: int, evaluations: list[int]) -> bool:
    total = sum(evaluations)
    if total <= size or (body.nodes <= _MOST_NODES // 8 and total * (body.cost + body.reads) <= _LAUNCH):
        return True
    if max(evaluations) > size:
        return body.cost <= (_FREE if body.reads else _CHEAP) and body.reads <= 1
    return body.cost <= _CHEAP and body.large_reads <= 1


def _is_a_useful_transpose(step: pg.Map, evaluations: list[int], program: pg.Program) -> bool:
    """Whether it copies a small tensor to another layout, in which it is then read very many times."""
    load, strides = step.body, program.strides[step.output]
    if not isinstance(load, ex.Load) or max(evaluations) < pg.THIN * program.typical(*step.extents):
        return False
    address = ix.flatten(load.at, program.strides[load.value], step.extents)
    fastest = (ix.axis(dim) for dim, size in enumerate(step.extents) if size != 1 and strides[dim] == 1)
    return any(ix.stride_of(address, axis) not in (0, 1, None) for axis in fastest)


def _evaluations(load: ex.Load, step: pg.Loop, stacked: list[int], program: pg.Program) -> int:
    """How often a load runs. One that gives each axis a dimension, as in a cat, meets no element twice."""
    extents = [1 if k in stacked and ix.axis(k) not in load.symbols else n for k, n in enumerate(step.extents)]
    if isinstance(step, pg.Product):  # each element of an operand is computed once, for many multiplications
        used = (step.left if load in ex.loads([step.left]) else step.right).symbols
        extents = [extent if ix.axis(k) in used else 1 for k, extent in enumerate(step.extents)]
        if step.group and load in ex.loads([step.right]):  # and of a group's matrix, once for all its rows
            extents[0] = pg.RowGroup(*step.group).matrices
    iterations = ix.estimate(ix.mul(*extents), program.hints)
    alone = {next(iter(terms)) for index in load.at if len(terms := ix.linear(index)[0]) == 1}
    is_injective = all(extent == 1 or ix.axis(k) in alone for k, extent in enumerate(extents))
    return min(iterations, ix.estimate(load.value.numel, program.hints)) if is_injective else iterations


def _choose(program: pg.Program, pins: Pins, steering: Steering) -> dict[ex.Value, pg.Map]:
    needed = {*program.returned, *program.versioned, *pins.stored}
    evaluations: defaultdict[ex.Value, list[int]] = defaultdict(list)
    last_reader: dict[ex.Value, int] = {}
    for position, step in enumerate(program.steps):
        if isinstance(step, pg.Loop):
            stacked = stacked_axes(step)
            for load in step.loads:
                evaluations[load.value].append(_evaluations(load, step, stacked, program))
                last_reader[load.value] = position
        else:
            needed.update(step.reads)
    ends, inputs = _overwrite_positions(program), set(program.inputs)
    updates = (step for step in program.steps if not inputs.isdisjoint(map(program.root, step.writes)))
    update_sources = {value for step in updates for value in step.reads}
    bodies: dict[ex.Value, _Body] = {}
    chosen = {}
    for step in program.steps:
        if isinstance(step, pg.Map) and step.output not in needed:
            body = _measure(step, bodies, ends, program)
            size = ix.estimate(step.output.numel, program.hints)
            if body.can_fault and step.output in update_sources:
                continue  # what stands in for a bad index's element must never reach the caller's tensor
            is_too_large = body.nodes > _MOST_NODES or body.depth > _DEEPEST or body.spread > _WIDEST_SPREAD
            if is_too_large or last_reader[step.output] >= body.deadline:
                continue
            pays = _is_worth_inlining(body, size, evaluations[step.output])
            pays = pays and not _is_a_useful_transpose(step, evaluations[step.output], program)
            repeats = sum(evaluations[step.output]) / max(size, 1)
            if step.output in pins.unstored or steering.choose("inline", (pays, not pays), [step], program, repeats):
                bodies[step.output], chosen[step.output] = body, step
    return chosen


class _Unrounded(ex.Rewriter):
    """For fast numerics: an inlined fp16 or bf16 result that is widened again is never rounded."""

    droppable: frozenset[ex.Value] = frozenset()

    def __call__(self, node: ex.Expr) -> ex.Expr:
        if isinstance(node, ex.Cast) and isinstance(node.operand, ex.Load) and node.operand.value in self.droppable:
            narrow = super().__call__(node.operand)
            if isinstance(narrow, ex.Cast) and node.dtype == torch.float32:
                return narrow.operand
        return super().__call__(node)


def inline(
    program: pg.Program, keep_wide: bool = False, pins: Pins | None = None, steering: Steering = UNSTEERED
) -> pg.Program:
    if not (chosen := _choose(program, pins or Pins(), steering)):
        return program
    rounded = (v for v, s in chosen.items() if v.dtype in HALVES and not s.origins[-1].op.startswith(_EXPLICIT_CASTS))
    droppable = frozenset(rounded if keep_wide else ())

    def expand(step: pg.Loop) -> pg.Loop:
        """Instantiates bodies from the top down, so that each is built once, already in its reader's axes."""
        instances: dict[tuple[ex.Value, ix.Shape], ex.Expr] = {}
        origins: dict[pg.Origin, None] = {}

        def rewriter(indices: ix.Shape) -> ex.Rewriter:
            rewrite = (_Unrounded if droppable else ex.Rewriter)(ex.at_indices(indices), step.extents, on_load)
            rewrite.droppable = droppable  # type: ignore[attr-defined]
            return rewrite

        def on_load(value: ex.Value, at: ix.Shape) -> ex.Expr:
            if value not in chosen:
                return ex.Load(value, at)
            if (value, at) not in instances:
                instances[value, at] = rewriter(at)(chosen[value].body)
                origins.update(dict.fromkeys(chosen[value].origins))
            return instances[value, at]

        expanded = step.rewritten(rewriter(()))
        return replace(expanded, origins=tuple(origins | dict.fromkeys(step.origins)))

    steps = []
    for step in program.steps:
        if not (isinstance(step, pg.Map) and step.output in chosen):
            inlines = isinstance(step, pg.Loop) and any(value in chosen for value in step.reads)
            steps.append(expand(step) if isinstance(step, pg.Loop) and inlines else step)
    return remove_dead_steps(replace(program, steps=tuple(steps)))
