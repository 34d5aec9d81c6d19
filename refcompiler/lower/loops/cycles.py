"""Writes one cycle of a loop's body as a `Recurrence`: expressions in a few scalars of state, for each of many rows.

Where each element of the state depends only on itself, every element is a row. Where a few belong together, as the
coordinates of a point or the entries of a small covariance do, the dimensions that number them are unrolled:

    v[i0, i1] = s[i0, 1 - i1] * 0.1      ->      state0, state1 -> state0 + state1 * 0.1, state1 + state0 * 0.1
    s[i0, i1] = s[i0, i1] + v[i0, i1]
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, non_negative
from refcompiler.ir.combiner import Recurrence
from refcompiler.ir.index import Shape
from refcompiler.ir.ops import DTYPES, compute_dtype
from refcompiler.lower.loops.body import Carry, new_value
from refcompiler.lower.loops.over_time import OverTime

# A row's state should fit in registers, and its update should build quickly.
_MOST_SCALARS, _MOST_ELEMENTS, _MOST_NODES, _DEEPEST = 32, 500, 1000, 100


class _Entangled(Exception):
    """Rows depend on each other, or a row is too large."""


class _Split(NamedTuple):
    """A carry's dimensions, as those that are unrolled and those that number the rows."""

    shape: Shape
    unrolled: tuple[int, ...]

    @property
    def rows(self) -> Shape:
        return tuple(size for dim, size in enumerate(self.shape) if dim not in self.unrolled and size != 1)

    def places(self) -> Iterator[Shape]:
        """The index of each of a row's scalars, in the axes of the rows."""
        axes = iter(ix.axes(len(self.rows)))
        sizes = enumerate(self.shape)
        return itertools.product(*(range(n) if dim in self.unrolled or n == 1 else [next(axes)] for dim, n in sizes))

    def joined(self, scalars: Sequence[Array], leading: Shape) -> Array:
        """The other way round: the whole, from an array of rows for each place. All have the `leading` dimensions."""
        shape = (*leading, *self.shape)
        own, first = pg.own_indices(shape), len(leading)
        rows = [own[first + dim] for dim, size in enumerate(self.shape) if dim not in self.unrolled and size != 1]
        sizes = tuple(self.shape[dim] for dim in self.unrolled)
        place = ix.flatten([own[first + dim] for dim in self.unrolled], ix.dense_strides(sizes))
        whole, *others = (x.reindex(shape, [*own[:first], *rows]) for x in scalars)
        for number, other in enumerate(others, 1):
            whole = guarded(non_negative(shape, ix.add(place, -number)), other, whole)
        return whole


def _splits(shape: Shape) -> list[_Split]:
    """Those with the fewest scalars in a row come first."""
    small = [dim for dim, size in enumerate(shape) if type(size) is int and 1 < size <= _MOST_SCALARS]
    choices = (dims for count in range(len(small) + 1) for dims in itertools.combinations(small, count))
    scalars = {dims: math.prod(shape[dim] for dim in dims) for dims in choices}
    return [_Split(shape, dims) for dims in sorted(scalars, key=scalars.__getitem__) if scalars[dims] <= _MOST_SCALARS]


def as_recurrence(carries: Sequence[Carry], steps: Sequence[pg.Step]) -> Cycle | None:
    if any(value.dtype not in DTYPES for step in steps for value in step.writes):
        return None
    for first in _splits(max((carry.before.shape for carry in carries), key=len)):
        splits = [next((x for x in _splits(carry.before.shape) if x.rows == first.rows), None) for carry in carries]
        splits = [first if split and split.shape == first.shape else split for split in splits]
        if all(splits):
            with contextlib.suppress(_Entangled):
                return Cycle(carries, list(filter(None, splits)), steps)
    return None


class Cycle:
    """A state in half precision is held as float32."""

    def __init__(self, carries: Sequence[Carry], splits: Sequence[_Split], steps: Sequence[pg.Step]) -> None:
        self.carries, self.splits, self.steps, self.rows = carries, splits, steps, splits[0].rows
        self.writers = {value: step for step in steps for value in step.writes}
        self.own = {*self.writers, *(carry.before for carry in carries)}
        self.scalars = [(carry, at) for carry, split in zip(carries, splits, strict=True) for at in split.places()]
        if len(self.scalars) > _MOST_SCALARS:
            raise _Entangled
        dtypes = (compute_dtype(carry.before.dtype) for carry, _ in self.scalars)
        self.previous = tuple(ex.Var(f"state{k}", dtype) for k, dtype in enumerate(dtypes))
        self.elements = {
            (carry.before, at): ex.cast(var, carry.before.dtype)
            for (carry, at), var in zip(self.scalars, self.previous, strict=True)
        }
        self.inputs: dict[ex.Expr, ex.Var] = {}
        self.translated: dict[ex.Expr, ex.Expr] = {}
        self.depth = 0
        self.next = [self._element(carry.after, at) for carry, at in self.scalars]

    def _element(self, value: ex.Value, at: Shape) -> ex.Expr:
        if (value, at) not in self.elements:
            step = self.writers.get(value)
            if len(self.elements) > _MOST_ELEMENTS or ex.indirect_exprs(at) or type(step) not in (pg.Map, pg.Reduce):
                raise _Entangled
            self.elements |= zip(((output, at) for output in step.writes), self._results(step, at), strict=True)  # type: ignore[union-attr, arg-type]
        return self.elements[value, at]

    def _results(self, step: pg.Loop, at: Shape) -> Sequence[ex.Expr]:
        summed = step.extents[len(at) :]
        if not all(type(size) is int for size in summed) or not 0 < math.prod(summed) <= _MOST_SCALARS:
            raise _Entangled
        points = (
            ex.Rewriter(ex.at_indices((*at, *point)), self.rows) for point in itertools.product(*map(range, summed))
        )
        states = [tuple(self._in_state(rewrite(x)) for x in step.exprs) for rewrite in points]
        if not isinstance(step, pg.Reduce):
            return states[0]
        start = [step.combiner.identity] * (step.combiner.name == "sum")  # so that -0.0 sums to 0.0
        return functools.reduce(step.combiner.combine, start + states)

    def _in_state(self, node: ex.Expr) -> ex.Expr:
        """What does not depend on the state becomes an input."""
        if node not in self.translated:
            self.depth += 1
            if self.depth > _DEEPEST or len(self.translated) > _MOST_NODES:
                raise _Entangled
            self.translated[node] = result = self._translate(node)
            self.depth -= 1
            if result.depth > _DEEPEST:
                raise _Entangled
        return self.translated[node]

    def _translate(self, node: ex.Expr) -> ex.Expr:
        if isinstance(node, ex.Const):
            return node
        if self.own.isdisjoint(load.value for load in ex.loads([node])):
            wide = ex.cast(node, compute_dtype(node.dtype))
            return ex.cast(self.inputs.setdefault(wide, ex.Var(f"input{len(self.inputs)}", wide.dtype)), node.dtype)
        if isinstance(node, ex.Load):
            return self._element(node.value, node.at)
        if not isinstance(node, ex.Op | ex.Cast | ex.Bitcast):
            raise _Entangled  # a choice that must be lazy, or a position that depends on the state
        return ex.Rewriter(known={operand: self._in_state(operand) for operand in node.operands})(node)

    def _is_the_next(self, value: ex.Value, carry: Carry) -> bool:
        own = ((at, new) for (owner, at), new in zip(self.scalars, self.next, strict=True) if owner is carry)
        return value.shape == carry.after.shape and all(self.elements.get((value, at)) is new for at, new in own)

    def _combined(self, time: OverTime, reverse: bool, extra: Sequence[ex.Expr]) -> tuple[Recurrence, list[Array]]:
        """The combiner, with some more outputs, and its element for each step and row."""
        update = (*(ex.cast(new, var.dtype) for new, var in zip(self.next, self.previous, strict=True)), *extra)
        dtypes, shape = tuple(x.dtype for x in update), (time.length, *self.rows)
        steps_left = ix.sub(ix.add(time.length, -1), ix.axis(0))
        is_first = non_negative(shape, ix.mul(steps_left if reverse else ix.axis(0), -1))
        initial = (carry.initial.widen().reindex(self.rows, at).expand(shape) for carry, at in self.scalars)
        element = [*initial, is_first, *(time.of(Array(self.rows, x)) for x in self.inputs)]
        return Recurrence("recurrence", dtypes, self.previous, tuple(self.inputs.values()), update), element

    @property
    def _origins(self) -> tuple[pg.Origin, ...]:
        return tuple(dict.fromkeys(origin for step in self.steps for origin in step.origins))

    def _wholes(self, scalars: Sequence[ex.Value], leading: Shape) -> Iterator[tuple[Carry, Array]]:
        for carry, split in zip(self.carries, self.splits, strict=True):
            own = [Array.of(x) for x, (owner, _) in zip(scalars, self.scalars, strict=True) if owner is carry]
            yield carry, split.joined(own, leading).to(carry.before.dtype)

    def last_states(self, time: OverTime, reverse: bool) -> dict[ex.Value, Array]:
        """Adds a step that keeps no other. Returns the last value of each carry's `after`."""
        b, like, (combiner, element) = time.b, self.carries[0].before, self._combined(time, reverse, ())
        layout = b.strides[self._one_scalar_of_each_row(time)]
        outputs = tuple(new_value(b, like.name, dtype, self.rows, like.device, layout) for dtype in combiner.dtypes)
        *rows, turn = ix.axes(len(self.rows) + 1)
        position = ix.sub(ix.add(time.length, -1), turn) if reverse else turn
        body = tuple(x.reindex((*self.rows, time.length), (position, *rows)).expr for x in element)
        b.steps.append(pg.LastState(outputs, combiner, body, (time.length,), origins=self._origins))
        return {carry.after: whole for carry, whole in self._wholes(outputs, ())}

    def all_states(self, time: OverTime, reverse: bool, wanted: set[ex.Value]) -> None:
        """Adds a Scan. What is `wanted` of the cycle's values, and is no state, is computed again from the states."""
        states = {x: carry for carry in self.carries for x in self.own if self._is_the_next(x, carry)}
        again = list[pg.Step]()
        for step in reversed(self.steps):
            if not wanted.isdisjoint(value for value in step.writes if value not in states):
                again.append(step)
                wanted = wanted.union(step.reads)
        needs_previous = not wanted.isdisjoint(carry.before for carry in self.carries)
        combiner, element = self._combined(time, reverse, self.previous * needs_previous)
        like = self._one_scalar_of_each_row(time)
        outputs = tuple(time.new(like, element, dtype) for dtype in combiner.dtypes)
        time.b.steps.append(
            pg.Scan(outputs, combiner, tuple(x.expr for x in element), 0, reverse, origins=self._origins)
        )
        count, leading = len(self.scalars), (time.length,)
        for carry, whole in self._wholes(outputs[:count], leading):
            time.fill(self._origins, carry.after, whole)
        for carry, whole in self._wholes(outputs[count:], leading) if needs_previous else ():
            time.fill(self._origins, carry.before, whole)
        time.arrays |= {value: time.arrays[carry.after] for value, carry in states.items()}
        for step in reversed(again):
            time.add(step)

    def _one_scalar_of_each_row(self, time: OverTime) -> ex.Value:
        like, split = self.carries[0].before, self.splits[0]
        strides = [
            time.b.strides[like][dim] for dim, n in enumerate(like.shape) if dim not in split.unrolled and n != 1
        ]
        order = sorted(range(len(strides)), key=lambda dim: -time.typical(strides[dim]))
        return new_value(time.b, "state", like.dtype, self.rows, like.device, ix.dense_strides(self.rows, order))
