"""Orders the work of a kernel with wide arrays, so that they need exist only a block of columns at a time.

A *sweep* is one pass along the columns. It computes again whatever wide arrays it needs. So that there are few sweeps,
sums of exp(x - shift) run in the one that finds the maximum of x: they are kept relative to the maximum so far.

    top = fold max(x)                            sweep:  top = fold max(x)
    tmp1[i1] = exp(x - top)             ->               tmp2[:] = dot(weight, v), relative to top
    tmp2[:] = dot(tmp1, v)                       then tmp2 is read as tmp2 * exp(top - top)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from refcompiler.ir import blocks
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index

WEIGHT = ex.Var("weight", torch.float32)  # exp(x - the maximum so far)


@dataclass(frozen=True, eq=False)
class Work:
    """A statement with its arrays written out, over one axis or none. A Dot's left operand runs along that axis too."""

    statement: kn.Statement
    extent: Index | None
    is_windowed: bool = False
    top: kn.Fold | None = None  # the maximum that it is relative to

    @property
    def results(self) -> tuple[ex.Var | ex.Value, ...]:
        match self.statement:
            case kn.Fold(variables):
                return variables
            case kn.Let(result) | kn.Dot(result):
                return (result,)
        return ()

    @property
    def crosses_rows(self) -> bool:
        return isinstance(self.statement, kn.Dot) and self.statement.crosses_rows


def weight(x: ex.Expr, top: ex.Expr) -> ex.Expr:
    """Of a term, or of an earlier maximum. While there has been nothing but -inf, it is 0."""
    is_empty = ex.op("eq", top, ex.const(-math.inf, top.dtype))
    return ex.op("exp", ex.op("sub", x, ex.op("where", is_empty, ex.const(0, top.dtype), top)))


def _relative(term: ex.Expr, x: ex.Expr, column: ix.Symbol) -> tuple[ex.Expr, ex.Expr, ex.Expr] | None:
    """For a term that is a multiple of exp(x - shift): the same in terms of the weight, the shift and a factor."""

    @functools.cache  # a product may use one factor many times over
    def relative(term: ex.Expr) -> tuple[ex.Expr, ex.Expr, ex.Expr] | None:
        match term:
            case ex.Op("exp", (ex.Op("sub", (same, shift)),)) if same is x and column not in shift.symbols:
                return WEIGHT, shift, ex.const(1, term.dtype)
            case ex.Op("mul", sides):
                for inner, other in (sides, sides[::-1]):
                    if not (found := relative(inner)) or isinstance(found[0], ex.Cast):
                        continue
                    if column not in other.symbols:
                        return *found[:2], ex.op("mul", found[2], other)
                    return ex.op("mul", found[0], other), *found[1:]
            case ex.Cast(ex.Cast(ex.Op("exp") as inner, half)) if found := relative(inner):
                return ex.cast(ex.cast(WEIGHT, half), term.dtype), *found[1:]
        return None

    return relative(term)


class Sweeps:
    """For a kernel whose loops each have one axis, and read its arrays at their own place.

    A Dot whose depth is narrow is no work of its own: it is done wherever its array is read.
    """

    def __init__(self, kernel: kn.Kernel, window: blocks.Window | None, is_narrow: Callable[[Index], bool]) -> None:
        self.column = ix.axis(len(kernel.outer))
        self.dots: dict[ex.Value, tuple[kn.Dot, Index, Index]] = {}  # with their columns and depth
        self.factors: dict[ex.Value, ex.Expr] = {}  # what finishes the sums that were relative to a maximum
        self.narrow: dict[Index, None] = {}  # the extents that are held whole
        works = self._written_out(kernel, window, is_narrow)
        self.passes = list(self._in_order(self._made_relative(works)))

    def _written_out(
        self, kernel: kn.Kernel, window: blocks.Window | None, is_narrow: Callable[[Index], bool]
    ) -> list[Work]:
        expand, found = blocks.Expander(kernel), list[Work]()
        for phase in kernel.phases:
            is_windowed, extent = bool(window and phase in window.phases), (None, *phase.inner)[-1]
            for s in phase.statements:
                if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
                    left = ex.Rewriter({ix.axis(len(kernel.outer) + 1): self.column})(expand(s.left))
                    array, s, (columns, depth) = s.result, replace(s, left=left, right=expand(s.right)), phase.inner
                    self.dots[array] = s, columns, depth
                    is_second = any(load.value in self.dots for load in ex.loads([left])) and is_narrow(columns)
                    self.narrow[columns if is_second or not is_narrow(depth) else depth] = None
                elif isinstance(s, kn.Fold):
                    s = replace(s, state=tuple(map(expand, s.state)))
                elif isinstance(s, kn.Store) and s.buffer not in kernel.scratch:
                    s = replace(s, value=expand(s.value))
                elif phase.inner:
                    continue
                found.append(Work(s, extent, is_windowed))
        return [work for work in found if not (isinstance(work.statement, kn.Dot) and work.extent in self.narrow)]

    def _made_relative(self, works: list[Work]) -> list[Work]:
        found, results = list[Work](), {result for work in works for result in work.results}
        for work in works:
            s, kind = work.statement, (torch.float32,)
            is_softmax = isinstance(s, kn.Fold) and s.combiner.name == "softmax" and s.state[1] is ex.const(1, *kind)
            if isinstance(s, kn.Fold) and is_softmax and work.extent not in self.narrow:
                peak = kn.Fold(s.vars[:1], Combiner("max", kind), s.state[:1])
                total = kn.Fold(s.vars[1:], Combiner("sum", kind), (WEIGHT,))
                found += [replace(work, statement=peak), replace(work, statement=total, top=peak)]
                continue
            is_sum = not s.crosses_rows if isinstance(s, kn.Dot) else isinstance(s, kn.Fold) and s.combiner.op == "add"
            for top in (each.statement for each in found if is_sum and each.extent == work.extent not in self.narrow):
                if not isinstance(top, kn.Fold) or top.combiner != Combiner("max", kind):
                    continue
                relative = _relative(s.exprs[0], top.state[0], self.column)
                if relative and results.isdisjoint(self._needs(relative[:1])):  # or it could not run with the maximum
                    term, shift, factor = relative
                    factor = ex.op("mul", ex.op("exp", ex.op("sub", top.vars[0], shift)), factor)
                    if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
                        self.factors[s.result] = factor
                        found.append(replace(work, statement=replace(s, left=term), top=top))
                    elif isinstance(s, kn.Fold):
                        raw = ex.Var(f"{s.vars[0].name}_relative", torch.float32)
                        found.append(replace(work, statement=replace(s, vars=(raw,), state=(term,)), top=top))
                        found.append(Work(kn.Let(s.vars[0], ex.op("mul", raw, factor)), None))
                    break
            else:
                found.append(work)
        return found

    def _needs(self, exprs: Sequence[ex.Expr]) -> set[ex.Var | ex.Value]:
        found: set[ex.Var | ex.Value] = {node for node in ex.walk(exprs) if isinstance(node, ex.Var)}
        for array in (load.value for load in ex.loads(exprs) if load.value in self.dots):
            dot, _, depth = self.dots[array]
            found |= {array} | self._needs([dot.left] if depth in self.narrow else [])
            found |= self._needs([self.factors[array]] if array in self.factors else [])
        return found

    def _in_order(self, pending: list[Work]) -> Iterator[list[Work]]:
        """Each pass is one statement of the row, or all that can share a loop. Sums over rows wait for the last."""
        while pending:
            first = next((work for work in pending if not work.crosses_rows), pending[0])
            later = {result for work in pending for result in work.results}
            alike = [work for work in pending if work.extent == first.extent is not None]
            ready = [work for work in alike if later.isdisjoint(self._needs(work.statement.exprs))]
            together = [work for work in ready if not work.top]
            together += [work for work in ready if any(work.top is each.statement for each in together)]
            if len(together) < len(alike):
                together = [work for work in together if not work.crosses_rows]
            together = together or [first]
            pending = [work for work in pending if work not in together]
            yield together
