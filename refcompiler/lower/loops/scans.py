"""Takes a whole loop apart, if each element of its state depends on the same element before, and on no other.

    for t:                                         a[i0, i1] = exp(dt[i0] * rate[i1])
        h = exp(dt[t] * rate) * h + x[t]    ->     h[i0, i1] = running (h, first, a, x -> a * h + x) along i0
        y[t] = sum(h * c[t])                       y[i0]     = sum over i1 of h[i0, i1] * c[i0, i1]

The cycles of the body become Scans. Fusion then puts together again what should be, with the state in registers, and
what is too large to store is computed a chunk of rows at a time, like any wide matrix.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import networkx

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, non_negative
from refcompiler.ir.bounds import SizeCheck
from refcompiler.ir.combiner import Recurrence
from refcompiler.ir.ops import DTYPES, compute_dtype
from refcompiler.lower.builder import Builder
from refcompiler.lower.loops.body import Body, Carry
from refcompiler.lower.loops.over_time import OverTime, can_leave

# No value of the body may be more than so many times as large as those that the loop reads and writes for every step.
_MOST_GROWTH = 4
_DEEPEST_UPDATE = 100


class _NotElementwise(Exception):
    pass


def as_scans(b: Builder, body: Body) -> dict[int, Array] | None:
    """The loop's results by their numbers, or None if it must run step by step."""
    steps = [step for step in body.steps if not isinstance(step, SizeCheck)]
    time = OverTime(b, body.length, body.slices)
    if body.condition or not all(can_leave(step, b) for step in steps):
        return None
    streamed = max((time.typical(value.numel) for value in (*body.slices, *body.stacked.values())), default=0)
    made = (value for step in steps for value in step.writes if value not in body.summed.values())
    if any(time.typical(value.numel) > _MOST_GROWTH * streamed for value in made):
        return None
    parts = _components(steps, body.carries)
    try:
        updates = {k: _Update(part) for k, part in enumerate(parts) if len(part) > 1}
    except _NotElementwise:
        return None
    for k, part in enumerate(parts):
        if k in updates:
            elsewhere = (step for step in steps if step not in part)
            wanted = {*body.stacked.values(), *body.summed.values(), *(x for step in elsewhere for x in step.reads)}
            updates[k].write(time, wanted, body.reverse)
        elif isinstance(part[0], Carry):
            time.arrays[part[0].before] = _delayed(time, part[0], body.reverse)
        else:
            time.add(part[0])
    last = 0 if body.reverse else ix.add(body.length, -1)
    results = {x.result: time.of(Array.of(x.after))[last] for x in body.carries if x.result is not None}
    results |= {number: time.of(Array.of(value)) for number, value in body.stacked.items()}
    return results | {number: time.total(value).to(value.dtype) for number, value in body.summed.items()}


def _components(steps: Sequence[pg.Step], carries: Sequence[Carry]) -> list[list[pg.Step | Carry]]:
    """The strongly connected components of the body, each after those that it needs. One of several is a cycle."""
    nodes: list[pg.Step | Carry] = [*carries, *steps]
    source = {x.before: k for k, x in enumerate(carries)}
    source |= {value: k for k, step in enumerate(steps, len(carries)) for value in step.writes}
    graph = networkx.DiGraph()
    graph.add_nodes_from(range(len(nodes)))
    for k, node in enumerate(nodes):
        graph.add_edges_from((source[x], k) for x in ([node.after] if isinstance(node, Carry) else node.reads) if x in source)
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


class _Update(ex.Rewriter):
    """One cycle as expressions in its state and its inputs. A state in half precision is held as float32."""

    def __init__(self, cycle: Sequence[pg.Step | Carry]) -> None:
        super().__init__()
        self.carries = [x for x in cycle if isinstance(x, Carry)]
        self.steps = [x for x in cycle if isinstance(x, pg.Map)]
        self.values = [*(x.before for x in self.carries), *(step.output for step in self.steps)]
        self.shape = self.values[0].shape
        if len(self.values) < len(cycle) or any(x.numel != ix.mul(*self.shape) or x.dtype not in DTYPES for x in self.values):
            raise _NotElementwise
        self.previous = tuple(ex.Var(f"state{k}", compute_dtype(x.before.dtype)) for k, x in enumerate(self.carries))
        self.inputs: dict[ex.Expr, ex.Var] = {}
        for carry, var in zip(self.carries, self.previous, strict=True):
            self.known[self._element(carry.before).expr] = ex.cast(var, carry.before.dtype)
        for step in self.steps:
            element = self(Array(step.extents, step.body).reshape(self.shape).expr)
            self.known[self._element(step.output).expr] = element
            if element.depth > _DEEPEST_UPDATE:
                raise _NotElementwise

    def _element(self, value: ex.Value) -> Array:
        return Array.of(value).reshape(self.shape)

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        if isinstance(node, ex.Const):
            return node
        if not any(load.value in self.values for load in ex.loads([node])):
            wide = ex.cast(node, compute_dtype(node.dtype))
            return ex.cast(self.inputs.setdefault(wide, ex.Var(f"input{len(self.inputs)}", wide.dtype)), node.dtype)
        if not isinstance(node, ex.Op | ex.Cast | ex.Bitcast):
            raise _NotElementwise  # another element of the state, or a choice that must be lazy
        return super()._rewrite(node)

    def write(self, time: OverTime, wanted: Collection[ex.Value], reverse: bool) -> None:
        """Adds the Scan. Beside the state, it gives those of the cycle's values that are `wanted`."""
        values = [*(x.after for x in self.carries), *(x for x in self.values if x in wanted)]
        elements = [self(self._element(value).widen().expr) for value in values]
        update = (*elements[: len(self.carries)], *dict.fromkeys(x for x in elements if x not in elements[: len(self.carries)]))
        inputs = [time.of(Array(self.shape, x)) for x in self.inputs]
        shape, position = (time.length, *self.shape), ix.axis(0)
        is_first = non_negative(shape, ix.sub(position, ix.add(time.length, -1)) if reverse else ix.mul(position, -1))
        body = [*(x.initial.widen().reshape(self.shape).expand(shape) for x in self.carries), is_first, *inputs]
        outputs = tuple(time.new(self.values[0], inputs, x.dtype) for x in update)
        dtypes = tuple(x.dtype for x in update)
        combiner = Recurrence("recurrence", dtypes, self.previous, tuple(self.inputs.values()), update)
        origins = tuple(dict.fromkeys(origin for step in reversed(self.steps) for origin in step.origins))[::-1]
        time.b.steps.append(pg.Scan(outputs, combiner, tuple(x.expr for x in body), 0, reverse, origins=origins))
        for value, element in zip(values, elements, strict=True):
            found = Array.of(outputs[update.index(element)]).reshape((time.length, *value.shape))
            if found.dtype != value.dtype:
                time.b.emit(pg.Map(rounded := time.new(value, [found]), found.to(value.dtype).expr))
                found = Array.of(rounded)
            time.arrays[value] = found
