"""Takes a whole loop apart, if its state falls into rows that are independent and small.

    for t:                                         a[i0, i1] = exp(dt[i0] * rate[i1])
        h = exp(dt[t] * rate) * h + x[t]    ->     h[i0, i1] = running (h, first, a, x -> a * h + x) along i0
        y[t] = sum(h * c[t])                       y[i0]     = sum over i1 of h[i0, i1] * c[i0, i1]

The cycles of the body become Scans: see cycles.py. Fusion then puts together again what should be, with the state in
registers. What is too large to store is computed a chunk of rows at a time, like any wide matrix.
"""

from __future__ import annotations

from collections.abc import Sequence

import networkx

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, non_negative
from refcompiler.ir.bounds import SizeCheck
from refcompiler.lower.builder import Builder
from refcompiler.lower.loops.body import Body, Carry
from refcompiler.lower.loops.cycles import as_recurrence
from refcompiler.lower.loops.over_time import OverTime, can_leave

# What is computed for all steps at once may be so many times as large as what the loop reads and writes for each.
_MOST_GROWTH = 4


def as_scans(b: Builder, body: Body) -> dict[int, Array] | None:
    """The loop's results by their numbers, or None if it must run step by step."""
    steps = [step for step in body.steps if not isinstance(step, SizeCheck)]
    if body.condition or not all(can_leave(step, b) for step in steps):
        return None
    parts, time = _components(steps, body.carries), OverTime(b, body.length, body.slices)
    cycles = {
        k: as_recurrence([x for x in part if isinstance(x, Carry)], [x for x in part if isinstance(x, pg.Step)])
        for k, part in enumerate(parts)
        if len(part) > 1
    }
    wanted = {*body.stacked.values(), *body.summed.values()}
    wanted.update(value for part in parts for value in _taken_from_others(part))
    if not all(cycles.values()) or _grows_too_much(body, parts, wanted, time):
        return None
    last: dict[ex.Value, Array] = {}
    for k, part in enumerate(parts):
        if (cycle := cycles.get(k)) and wanted.isdisjoint(cycle.own):
            last |= cycle.last_states(time, body.reverse)
        elif cycle:
            cycle.all_states(time, body.reverse, wanted)
        elif isinstance(part[0], Carry):
            time.arrays[part[0].before] = _delayed(time, part[0], body.reverse)
        else:
            time.add(part[0])
    end = 0 if body.reverse else ix.add(body.length, -1)
    last |= {x.after: time.of(Array.of(x.after))[end] for x in body.carries if x.after not in last}
    results = {x.result: last[x.after] for x in body.carries if x.result is not None}
    results |= {number: time.of(Array.of(value)) for number, value in body.stacked.items()}
    return results | {number: time.total(value).to(value.dtype) for number, value in body.summed.items()}


Part = Sequence[pg.Step | Carry]


def _sources(node: pg.Step | Carry) -> Sequence[ex.Value]:
    return [node.after] if isinstance(node, Carry) else node.reads


def _made_by(part: Part) -> set[ex.Value]:
    return {value for node in part for value in ([node.before] if isinstance(node, Carry) else node.writes)}


def _taken_from_others(part: Part) -> set[ex.Value]:
    return {value for node in part for value in _sources(node)} - _made_by(part)


def _grows_too_much(body: Body, parts: Sequence[Part], wanted: set[ex.Value], time: OverTime) -> bool:
    """Of the values that pass between parts, those of a Map can be computed by their readers. Others are stored."""
    streamed = max((time.typical(value.numel) for value in (*body.slices, *body.stacked.values())), default=0)
    multiplied = {x for part in parts for step in part if isinstance(step, pg.Extern) for x in step.reads}
    for part in parts:
        stored = _made_by(part) & (multiplied if len(part) == 1 and isinstance(part[0], pg.Map) else wanted)
        if any(time.typical(value.numel) > _MOST_GROWTH * streamed for value in stored):
            return True
    return False


def _components(steps: Sequence[pg.Step], carries: Sequence[Carry]) -> list[list[pg.Step | Carry]]:
    """The strongly connected components of the body, each after those that it needs. One of several is a cycle."""
    nodes: list[pg.Step | Carry] = [*carries, *steps]
    source = {x.before: k for k, x in enumerate(carries)}
    source |= {value: k for k, step in enumerate(steps, len(carries)) for value in step.writes}
    graph = networkx.DiGraph()
    graph.add_nodes_from(range(len(nodes)))
    for k, node in enumerate(nodes):
        graph.add_edges_from((source[x], k) for x in _sources(node) if x in source)
    condensed = networkx.condensation(graph)
    members = {k: sorted(found) for k, found in condensed.nodes(data="members")}
    return [[nodes[k] for k in members[n]] for n in networkx.lexicographical_topological_sort(condensed, members.get)]


def _delayed(time: OverTime, carry: Carry, reverse: bool) -> Array:
    """A carry that does not depend on itself is just its next value, one step later."""
    after = time.of(Array.of(carry.after))
    earlier = ix.add(ix.axis(0), 1 if reverse else -1)
    exists = non_negative(after.shape, ix.sub(ix.add(time.length, -1), earlier) if reverse else earlier)
    value = time.new(carry.before, [after])
    time.b.emit(pg.Map(value, guarded(exists, after.along(0, time.length, earlier), carry.initial).expr))
    return Array.of(value)
