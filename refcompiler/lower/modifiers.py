"""Applies a graph that was traced on single numbers, such as flex attention's `score_mod`, to whole arrays."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, as_array
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import HALVES
from refcompiler.lower.builder import Builder, position
from refcompiler.lower.graph import lower
from refcompiler.lower.narrowing import Narrowed
from refcompiler.lower.registry import Unsupported

_SEVERAL_NUMBERS = "a captured tensor's gradient has several numbers for each score"
_DEEPEST = 40  # a longer function is cut into several steps, since later stages walk each one's expression by recursion
_MOST_TERMS = 16  # of a reduction within the function, which is written out term by term


class _Unrounded(ex.Rewriter):
    """The graph was traced on a score of the queries' dtype, but eager runs it on a float32 one."""

    def __init__(self, scores: set[ex.Expr]) -> None:
        super().__init__()
        self._scores = scores  # and their gradient

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        match node:
            case ex.Cast(ex.Cast(x, half), dtype) if half in HALVES and dtype == x.dtype == torch.float32:
                if not self._scores.isdisjoint(ex.walk([x])):
                    return self(x)
            case ex.Cast(ex.Op("where", (condition, *choices)) as x, torch.float32) if x.dtype in HALVES:
                return ex.op("where", self(condition), *(self(ex.cast(each, node.dtype)) for each in choices))
        return super()._rewrite(node)

    def stored(self, b: Builder, x: Array) -> ex.Expr:
        """The same number, read from a value of its own, which is kept in float32 so that nothing more is rounded."""
        load = b.store(Array(x.shape, self(x.widen().expr))).expr
        if not self._scores.isdisjoint(ex.walk([x.expr])):
            self._scores.add(load)
        return ex.cast(load, x.dtype)


def _as_maps(step: pg.Step) -> list[pg.Step]:
    """A small reduction, such as the distance between two points, as a Map for each result. Others stay as they are."""
    if not isinstance(step, pg.Reduce) or type(size := ix.mul(*step.reduced)) is not int or size > _MOST_TERMS:
        return [step]
    shape = step.outputs[0].shape
    axes = ix.axes(len(step.reduced), len(shape))
    terms = []
    for point in itertools.product(*map(range, step.reduced)):
        terms.append(tuple(map(ex.Rewriter(dict(zip(axes, point, strict=True)), shape), step.body)))
    totals = functools.reduce(step.combiner.combine, terms) if terms else step.combiner.identity
    return [pg.Map(output, total, origins=step.origins) for output, total in zip(step.outputs, totals, strict=True)]


class Modifier:
    def __init__(self, b: Builder, graph: pg.Constant) -> None:
        self.b, module = b, b.constants[graph.name]
        graph_copy = copy.deepcopy(module.graph)
        output = graph_copy.output_node()
        # A scatter is no function of one number. Its indices and its update are, so they are returned in its place.
        self.results = list(pg.flat([output.args[0]]))
        self.scatters = set(filter(internals.is_gradient_of_a_gather, self.results))
        parts = [[*x.args[1], x.args[2]] if x in self.scatters else x for x in self.results]
        self.counts = [len(part) if isinstance(part, list) else 0 for part in parts]
        output.args = (tuple(pg.flat(parts)),)
        graph_copy.eliminate_dead_code()
        self.program = lower(fx.GraphModule(module, graph_copy), "modifier", lambda _: b.target, b.options).program

    def outputs(self, shape: Shape, inputs: Sequence[Any]) -> list[Any]:
        """Where the graph takes a number, an array of that shape may stand. The others are captured tensors."""
        given, sizes = dict(zip(self.program.inputs, inputs, strict=True)), dict[ix.Symbol, Index]()
        for own, x in given.items():
            pairs = zip(own.shape, x.shape, strict=False) if isinstance(own, ex.Value) else [(own, x)]
            sizes.update((name, size) for name, size in pairs if ix.is_symbol(name))
        self._bind_numbers(sizes)
        floats: dict[ex.Expr, ex.Expr] = {
            ex.Scalar(own): as_array(x, torch.float64).expr for own, x in sizes.items() if not own.is_integer
        }
        steps = [each for step in self.program.steps for each in _as_maps(step)]
        maps = {step.output: step for step in steps if isinstance(step, pg.Map)}
        for step in steps:
            if isinstance(step, pg.Loop | pg.Extern) and (not isinstance(step, pg.Map) or step.symbols - sizes.keys()):
                raise Unsupported(f"its function has an op that is not pointwise: {step.origins[-1].op}")
        done: dict[tuple[ex.Value, Shape], ex.Expr] = {}
        numbers = (x for own, x in given.items() if isinstance(own, ex.Value) and not own.shape)
        unrounded = _Unrounded(
            {x.expand(shape).expr for x in numbers if x.shape == shape and x.dtype.is_floating_point}
        )

        def element(value: ex.Value, at: Shape) -> ex.Expr:
            if (value, at) not in done:
                if value in maps:
                    done[value, at] = ex.Rewriter(sizes | ex.at_indices(at), shape, element, floats)(maps[value].body)
                elif value not in given:
                    raise Unsupported("its function makes a tensor from a constant")
                else:
                    x = given[value]
                    done[value, at] = ex.cast((x.reindex(shape, at) if at else x.expand(shape)).expr, value.dtype)
            return done[value, at]

        for value in (value for value in maps if not value.shape):  # in order, so that each finds its operands done
            if (expr := element(value, ())).depth > _DEEPEST:
                done[value, ()] = unrounded.stored(self.b, Array(shape, expr))

        narrowed = Narrowed(shape)

        def array(x: Any) -> Array | None:
            if not isinstance(x, pg.Ref):
                return None if x is None else as_array(x, torch.int64)
            if x.shape:
                raise Unsupported(_SEVERAL_NUMBERS)
            return Array(shape, narrowed(unrounded(Array(shape, element(x.value, x.at)).widen().expr)))

        found, results = map(array, self.program.outputs), []
        for node, count in zip(self.results, self.counts, strict=True):
            results.append(self._scatter(node, [next(found) for _ in range(count)], shape) if count else next(found))
        return results

    def _bind_numbers(self, sizes: dict[ix.Symbol, Index]) -> None:
        """Has the host compute what the function needs of it, such as an offset that the function closes over."""
        for step in self.program.steps:
            if isinstance(step, pg.Bind) and all(type(x) is int or ix.is_symbolic(x) for x in step.operands):
                operands = (ix.substitute(x, sizes) for x in step.operands)
                sizes[step.symbol] = self.b.bind("number", bool(step.symbol.is_integer), step.formula, *operands)

    def _scatter(self, node: fx.Node, parts: list[Any], shape: Shape) -> Array:
        (*indices, update), sizes = parts, self.b.sizes.shape(node.meta["val"].shape)
        if not sizes:  # PyTorch 2.16 scatters the gradient of a single number too, which our caller sums
            return update.expand(shape)
        if len(indices) < len(sizes):
            raise Unsupported(_SEVERAL_NUMBERS)
        at = [
            position(self.b, index.expand(shape), size, wraps=True)[0]
            for index, size in zip(indices, sizes, strict=True)
        ]
        zeros = as_array(0, update.widen().dtype).expand(sizes)
        return self.b.scatter(zeros, at, update.expand(shape), "sum")
