"""Writes a loop that runs step by step. Its products with weights move out of it, where each is one large product.

                                               xw = x @ w
    for t:                                     for t:
        h = tanh(x[t] @ w + h @ u)      ->         h = tanh(xw[t] + h @ u)
        y[t] = h @ v                               hs[t] = h
                                               y = hs @ v

The gradients of weights are sums of products over time, and move out in the same way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, as_array
from refcompiler.ir.bounds import needs_of
from refcompiler.ir.loops import POSITION, SIZE, Window, loop_over
from refcompiler.lower import safety
from refcompiler.lower.builder import Builder
from refcompiler.lower.loops.body import Body, copied, new_value
from refcompiler.lower.loops.over_time import OverTime, can_leave, is_product, summed_products

REASON = "each step of a loop needs the one before"


def step_by_step(b: Builder, body: Body) -> dict[int, Array]:
    """The loop's results by their numbers."""
    time = OverTime(b, body.length, body.slices)
    early = [] if body.condition else _early_steps(b, body)
    for step in early:
        time.add(step)
    body = replace(body, steps=[step for step in body.steps if step not in early])
    late = [] if body.condition else _late_steps(b, body, time.arrays)
    inside = [step for step in body.steps if step not in late]
    made = {*(carry.before for carry in body.carries), *(value for step in inside for value in step.writes)}
    wanted = dict.fromkeys([*body.stacked.values(), *(value for step in late for value in step.reads)])
    loop = _Loop(b, replace(body, steps=inside), time)
    time.arrays |= {value: loop.stack(value) for value in wanted if value in made}
    results = {k: loop.accumulate(value).to(value.dtype) for k, value in body.summed.items() if value in made}
    results |= loop.finish()
    for step in late:
        time.add(step)
    results |= {k: time.total(value).to(value.dtype) for k, value in body.summed.items() if value not in made}
    return results | {k: time.of(Array.of(value)) for k, value in body.stacked.items()}


def _varying(body: Body, others: Iterable[ex.Value]) -> set[ex.Value]:
    return {*others, *(carry.before for carry in body.carries), *(x for step in body.steps for x in step.writes)}


def _has_weights(step: pg.Step, varying: Collection[ex.Value]) -> bool:
    """Whether it is the product of a matrix that changes and one that does not."""
    if not isinstance(step, pg.Extern) or not is_product(step) or len(step.results.shape) != 2:
        return False
    return sum(x.value in varying for x in step.args[-2:]) == 1


def _early_steps(b: Builder, body: Body) -> list[pg.Step]:
    """The products with weights that do not depend on the state, and what they need."""
    varying, bound = _varying(body, body.slices), {symbol for step in body.steps for symbol in step.binds}
    known, free = set(body.slices), list[pg.Step]()
    for step in body.steps:
        if can_leave(step, b) and known.issuperset(varying.intersection(step.reads)) and bound.isdisjoint(step.symbols):
            known.update(step.writes)
            free.append(step)
    needed, early = set[ex.Value](), list[pg.Step]()
    for step in reversed(free):
        if _has_weights(step, varying) or not needed.isdisjoint(step.writes):
            needed.update(step.reads)
            early.append(step)
    return early[::-1]


def _late_steps(b: Builder, body: Body, sliced: Collection[ex.Value]) -> list[pg.Step]:
    """Those that the state does not depend on, with what follows them. So does a reduction of what is stored."""
    varying, bound = _varying(body, sliced), {symbol for step in body.steps for symbol in step.binds}
    writers = {value: step for step in body.steps for value in step.writes}
    sums = {product for value in body.summed.values() for product in summed_products(value, writers, varying)}
    held, free = {carry.after for carry in body.carries}, list[pg.Step]()
    for step in reversed(body.steps):
        if can_leave(step, b) and held.isdisjoint(step.writes) and bound.isdisjoint(step.symbols):
            free.append(step)
        else:
            held.update(step.reads)
    products = [step for step in free if step in sums or _has_weights(step, varying)]
    stored = {*sliced, *body.stacked.values(), *(value for step in products for value in step.reads)}
    late: list[pg.Step] = []
    for step in reversed(free):
        reads_stacks = isinstance(step, pg.Reduce) and stored.issuperset(varying.intersection(step.reads))
        if step in products or reads_stacks or any(writers.get(value) in late for value in step.reads):
            late.append(step)
    return late


class _Loop:
    """Collects the inputs of the body, each with the operand that the loop gives it."""

    def __init__(self, b: Builder, body: Body, time: OverTime) -> None:
        self.b, self.body, self.time, self.origin = b, body, time, b.origin
        self.window = Window(0, ix.add(body.length, -1), -1) if body.reverse else Window(0)
        self.operands: dict[Any, tuple[Any, Window | None]] = {}
        self.updates: list[tuple[ex.Value, ex.Value | None]] = []
        self.stacks: dict[object, Array] = {}
        self.first_steps: list[pg.Step] = []
        self.last_steps: list[pg.Step] = []
        self.storage = {new: b.storage.pop(new) for step in body.steps for new in step.writes if new in b.storage}
        read = {value for step in body.steps for value in step.reads}.union(carry.after for carry in body.carries)
        for value in (value for value in time.arrays if value in read):
            self._slice(value, time.arrays[value])

    def _like(self, value: ex.Value, strides: ix.Shape, dtype: Any = None) -> ex.Value:
        return new_value(self.b, value.name, dtype or value.dtype, value.shape, value.device, strides)

    def _slice(self, value: ex.Value, sequence: Array) -> None:
        """One whose steps are neighbours in memory is transposed first, so that each step reads whole vectors."""
        strides = self.time.steps_through(sequence.load, sequence.shape)
        is_scattered = strides[0] in (1, -1) and any(stride not in (0, None) for stride in strides[1:])
        if is_scattered or not all(stride is not None and ix.proves_le(0, stride) for stride in strides):
            self.b.emit(pg.Map(copy := self.time.new(value), sequence.expr))
            sequence, strides = Array.of(copy), list(self.b.strides[copy])
        given = self._like(value, tuple(strides[1:]))
        self.operands[given] = self.b.ref(sequence, tuple(strides)), self.window
        # Inlining removes this copy, unless a library call needs the layout that it was traced with.
        self.first_steps.append(pg.Map(value, Array.of(given).expr, origins=(self.origin,)))

    def _write(self, given: ex.Value, new: Array) -> None:
        version = self._like(given, self.b.strides[given])
        self.storage[version] = given
        self.last_steps.append(pg.Map(version, new.expr, origins=(self.origin,)))

    def stack(self, value: ex.Value) -> Array:
        """Copies of one value share a stack, as a slice's gradient does with the operand of the weights' gradient."""
        key = self._computed_as(value), value.shape, self.b.strides[value]
        if key not in self.stacks:
            self.stacks[key] = self._new_stack(value)
        return self.stacks[key]

    def _computed_as(self, value: ex.Value) -> ex.Expr:
        step = next((step for step in self.body.steps if value in step.writes), None)
        if not isinstance(step, pg.Map) or value in self.storage:
            return Array.of(value).expr
        source = step.body.value if isinstance(step.body, ex.Load) else None
        is_copy = source is not None and source.shape == value.shape and step.body is Array.of(source).expr
        return self._computed_as(source) if source is not None and is_copy else step.body

    def _new_stack(self, value: ex.Value) -> Array:
        whole = self.time.new(value)
        given = self._like(value, self.b.strides[whole][1:])
        self.operands[given] = pg.Ref.whole(whole, self.b.strides[whole]), self.window
        self.updates.append((whole, None))
        self._write(given, Array.of(value))
        return Array.of(whole)

    def _carry(self, given: ex.Value, initial: Array, new: Array) -> Array:
        first = copied(self.b, initial.expand(given.shape), self.b.strides[given], given.name, given.device)
        last = self.b.new_version(first)
        self.operands[given] = pg.Ref.whole(last, self.b.strides[last]), None
        self.updates.append((last, first))
        self._write(given, new)
        return Array.of(last)

    def accumulate(self, value: ex.Value) -> Array:
        term = Array.of(value).widen()
        total, updated = (self._like(value, self.b.strides[value], term.dtype) for _ in range(2))
        self.last_steps.append(pg.Map(updated, (Array.of(total) + term).expr, origins=(self.origin,)))
        return self._carry(total, as_array(0, term.dtype), Array.of(updated))

    def finish(self) -> dict[int, Array]:
        """Adds the loop, and returns the last carries."""
        b, body = self.b, self.body
        last = {carry.result: self._carry(carry.before, carry.initial, Array.of(carry.after)) for carry in body.carries}
        steps = (*self.first_steps, *body.steps, *self.last_steps)
        # Sizes that are the same in every step are checked once, before the loop.
        bound = {symbol for step in steps for symbol in step.binds}
        needs = {need for step in steps for need in needs_of(step)}
        safety.require(b, {need for need in needs if bound.isdisjoint(pg.symbols_in(tuple(need)))}, [])
        made = {*self.operands, *(x for step in steps for x in (*step.writes, *step.binds))}
        taken = dict.fromkeys(value for step in steps for value in step.reads if value not in made)
        values = [value for value in (*taken, *made) if value in b.strides]
        sizes = pg.symbols_in([[value.shape, b.strides[value]] for value in values]).union(*(x.symbols for x in steps))
        operands = {
            **{size: (size, None) for size in sorted(sizes - made, key=str)},
            **{value: (pg.Ref.whole(value, b.strides.get(value)), None) for value in taken},
            **self.operands,
        }
        program = pg.Program(
            b.fresh_name(f"{b.name}_step"),
            (POSITION, SIZE, *operands),
            steps,
            (),
            {value: b.strides[value] for value in values},
            self.storage,
            {x.name: b.constants[x.name] for x in _arguments(steps) if isinstance(x, pg.Constant)},
            dict(b.sizes.hints),
        )
        condition = body.condition and list(operands).index(body.condition.before)
        given = list(operands.values())
        b.steps.append(loop_over(program, body.length, None, given, self.updates, REASON, (self.origin,), condition))
        return {number: array for number, array in last.items() if number is not None}


def _arguments(steps: Sequence[pg.Step]) -> Iterable[Any]:
    return pg.flat([step.arguments for step in steps if isinstance(step, pg.Host)])
