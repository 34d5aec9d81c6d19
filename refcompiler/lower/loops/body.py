"""The body of a loop: the steps of one iteration, and how their values relate to those outside."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.loops import can_be_left_out
from refcompiler.lower.builder import Builder

LowerGraph = Callable[[fx.GraphModule, Sequence[Any]], list[Any]]  # into the builder, given what its inputs are
_ENDLESS = 1 << 48


class Carry(NamedTuple):
    before: ex.Value
    after: ex.Value
    initial: Array
    result: int | None  # the number of the loop's result that is its last value, if that is used


@dataclass(frozen=True)
class Body:
    steps: Sequence[pg.Step]
    length: Index
    reverse: bool
    carries: Sequence[Carry]
    slices: Mapping[ex.Value, Array]  # each is one position of an array outside, whose first dimension is time
    stacked: Mapping[int, ex.Value]  # by the number of the loop's result
    summed: Mapping[int, ex.Value]
    condition: Carry | None = None  # it goes on for as long as this holds

    def needed_for(self, values: Iterable[ex.Value]) -> tuple[list[pg.Step], list[Carry]]:
        """The steps and the carries behind some values, and behind all that has another effect."""
        live: set[object] = set(values)
        while True:
            steps = []
            for step in reversed(self.steps):
                if not can_be_left_out(step) or not live.isdisjoint((*step.writes, *step.binds)):
                    steps.append(step)
                    live.update(step.reads, step.symbols)
            carries = [x for x in self.carries if x.before in live or x.result is not None or x is self.condition]
            if live.issuperset(carry.after for carry in carries):
                return steps[::-1], carries
            live.update(carry.after for carry in carries)

    def tidied(self, b: Builder, steps: Sequence[pg.Step]) -> Body:
        """With those steps, less the dead ones. Those that are the same every time go before the loop."""
        whole = replace(self, steps=[new for step in steps for new in _without_vector_calls(b, step)])
        steps, carries = whole.needed_for([*self.stacked.values(), *self.summed.values()])
        # What a scatter starts from is overwritten, so each iteration needs its own.
        varying: set[object] = {*(carry.before for carry in carries), *self.slices, *b.storage.values()}
        inside = list[pg.Step]()
        for step in steps:
            is_steady = varying.isdisjoint((*step.reads, *step.symbols, *step.writes)) and can_be_left_out(step)
            is_constant = isinstance(step, pg.Map) and not step.reads  # a kernel computes it faster than it loads it
            if is_steady and not is_constant and (self.condition is None or _is_a_size(step)):
                b.steps.append(step)
            else:
                inside.append(step)
                varying.update(step.writes, step.binds)
        read = {value for step in inside for value in step.reads}.union(self.stacked.values())
        slices = {value: array for value, array in self.slices.items() if value in read}
        return replace(self, steps=inside, carries=carries, slices=slices)


def _is_a_size(step: pg.Step) -> bool:
    return isinstance(step, pg.Bind) and not step.reads


def _without_vector_calls(b: Builder, step: pg.Step) -> list[pg.Step]:
    """A matrix times a vector is a reduction. As a call, it would have every iteration return to Python."""
    if not isinstance(step, pg.Extern) or step.op.path != "aten.mv.default" or step.stays:
        return [step]
    matrix, vector = map(Array.viewing, step.args)
    if not matrix.dtype.is_floating_point or (matrix.dtype, matrix.shape[1:]) != (vector.dtype, vector.shape):
        return [step]
    terms, result = matrix.widen() * vector.widen(), step.results
    sums = new_value(b, result.name, terms.dtype, result.shape, result.device, b.strides[result])
    total = pg.Reduce((sums,), Combiner("sum", (terms.dtype,)), (terms.expr,), vector.shape, origins=step.origins)
    return [total, pg.Map(result, Array.of(sums).to(result.dtype).expr, origins=step.origins)]


def new_value(
    b: Builder, stem: str, dtype: torch.dtype, shape: Shape, device: torch.device, strides: Shape
) -> ex.Value:
    value = ex.Value(b.fresh_name(stem), dtype, shape, device)
    b.strides[value] = strides
    return value


def copied(b: Builder, x: Array, strides: Shape, stem: str, device: torch.device) -> ex.Value:
    value = new_value(b, stem, x.dtype, x.shape, device, strides)
    b.emit(pg.Map(value, x.expr))
    return value


class BodyWriter:
    """Lowers a loop's graphs within a scope of the builder. The bodies that it returns have yet to get their steps."""

    def __init__(self, b: Builder, lower_graph: LowerGraph) -> None:
        self.b, self.lower_graph, self.origin = b, lower_graph, b.origin

    def _inputs(self, graph: fx.GraphModule, stems: Sequence[str]) -> list[ex.Value]:
        b, traced = self.b, internals.example(graph.graph.find_nodes(op="placeholder"))
        return [
            new_value(b, stem, x.dtype, b.sizes.shape(x.shape), x.device, b.sizes.shape(x.stride()))
            for stem, x in zip(stems, traced, strict=False)
        ]

    def _results(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> list[ex.Value]:
        """Each is a value of its own, and dense."""
        b, values = self.b, []
        arrays = self.lower_graph(graph, inputs)
        b.origin = self.origin
        for x, traced in zip(arrays, pg.flat(internals.example(graph.graph.output_node().args[0])), strict=True):
            values.append(copied(b, x, ix.dense_strides(x.shape, b.order_of(traced)), "result", traced.device))
        return values

    def counted(
        self,
        step: fx.GraphModule,
        initial: Sequence[Array],
        sequences: Sequence[Array],
        fixed: Sequence[Any],
        length: Index,
        reverse: bool,
        sums: int,
        used: Collection[object],
    ) -> Body:
        given = self._inputs(step, ["carry"] * len(initial) + ["slice"] * len(sequences))
        results = self._results(step, [*map(Array.of, given), *fixed])
        carries = [Carry(given[k], results[k], x, k if k in used else None) for k, x in enumerate(initial)]
        numbers = range(len(initial), len(results) - sums), range(len(results) - sums, len(results))
        stacked, summed = ({k: results[k] for k in each if k in used} for each in numbers)
        slices = dict(zip(given[len(initial) :], sequences, strict=True))
        return Body((), length, reverse, carries, slices, stacked, summed)

    def conditional(
        self,
        test: fx.GraphModule,
        step: fx.GraphModule,
        initial: Sequence[Array],
        fixed: Sequence[Any],
        holds_at_first: Array,
        used: Collection[object],
    ) -> Body:
        """Each iteration ends with the test for the next."""
        given = self._inputs(step, ["carry"] * len(initial))
        results = self._results(step, [*map(Array.of, given), *fixed])
        like = zip(results, given, strict=True)
        results = [copied(self.b, Array.of(x), self.b.strides[old], "result", old.device) for x, old in like]
        (holds,) = self._results(test, [*map(Array.of, results), *fixed])
        held = new_value(self.b, "holds", holds.dtype, holds.shape, holds.device, self.b.strides[holds])
        carries = [Carry(given[k], results[k], x, k if k in used else None) for k, x in enumerate(initial)]
        condition = Carry(held, holds, holds_at_first, None)
        return Body((), _ENDLESS, False, [*carries, condition], {}, {}, {}, condition)
