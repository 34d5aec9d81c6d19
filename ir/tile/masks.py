"""Works out where a mask makes every term along an axis vanish, so that `trim` can skip those positions.

    top   = max over n of where(m >= n, s, -inf)          Where m < n, the maximum meets -inf, and the sum and the
    p     = exp(where(m >= n, s, -inf) - top)             second product meet 0. So a row needs only the positions
    total = sum over n of p                               with m >= n: its *window*.
    out   = dot over n of p, v[n, e]

It guesses a value for each mask in turn, and evaluates the terms abstractly: each is 0, or very negative, or unknown.
That reasoning takes `top` and `v` to be finite, since 0 * NaN is not 0. So every step notes what it relies on, and the
kernel checks that when it runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.ops import compute_dtype
from refcompiler.ir.tile import nodes as tl

BOUND = 1e8  # a number counts as bounded if its magnitude is below this
_NEGLIGIBLE = -1100.0  # exp and exp2 of this are 0, even in float64
_LOW = -10 * BOUND  # a fill that stays negligible beside any bounded number
_LOWEST = -1e30  # and one that does so beside a sum of their products
_LONGEST_SUM = 2.0**31  # of a Dot whose length is symbolic


class Needs(NamedTuple):
    """What some reasoning relies on. Both are ordered, so that the same kernel always gets the same text."""

    of_rows: tuple[ex.Expr, ...] = ()  # conditions on what is the same all along the axis
    bounded: tuple[ex.Expr, ...] = ()  # values that run along the axis, and are the same for all rows

    def __or__(self, other: Needs) -> Needs:
        return Needs(*(tuple(dict.fromkeys(mine + theirs)) for mine, theirs in zip(self, other, strict=True)))


class _Fact(NamedTuple):
    """For a value, that it is 0, or at most `limit`, which is negative. For a magnitude, that it is at most `limit`."""

    limit: float
    needs: Needs = Needs()


class Window(NamedTuple):
    """A position counts for a row only if first <= position < end, and all of `tests` hold."""

    axis: tl.Axis
    first: Index
    end: Index
    tests: tuple[ex.Expr, ...]
    needs: Needs


def is_bounded(x: ex.Expr) -> ex.Expr:
    wide = ex.cast(x, compute_dtype(x.dtype))
    return ex.op("lt", ex.op("abs", wide), ex.const(BOUND, wide.dtype))


def written_out(lets: Iterable[tl.Statement]) -> ex.Rewriter:
    """What replaces each variable of a Let by its value."""
    rewrite = ex.Rewriter()
    for s in lets:
        if isinstance(s, tl.Let):
            rewrite.known[s.var] = rewrite(s.value)
    return rewrite


def find_window(body: tl.Body, axis: tl.Axis, rows: tl.Axis) -> Window | None:
    """`body` is what a block of rows does."""
    statements = list(tl.walk(body))
    expand = written_out(statements)
    along = [s.rewritten(expand) for s in statements if axis.symbol in s.reads and not isinstance(s, tl.Compound)]
    is_carried = any(isinstance(s, tl.Loop) and s.carries for s in statements)
    if is_carried or (terms := _terms(along, axis)) is None:
        return None
    dots = {s.var: s for s in along if isinstance(s, tl.Dot) and axis.symbol in s.var.axes}
    changed = {name for s in body for name in s.writes if isinstance(name, ex.Value)}
    nodes = list(ex.walk([*(term for term, _ in terms), *(dot.left for dot in dots.values())]))

    def is_input(node: ex.Expr) -> bool:
        return not any(isinstance(name, ex.Var) or name in changed for name in tl.names_in([node]))

    conditions: dict[ex.Expr, None] = {}
    needs = Needs()
    for mask, value, condition in dict.fromkeys(_guesses(nodes)):
        if axis.symbol not in mask.symbols or not is_input(mask):
            continue
        found = _Reasoning(axis, rows, dots, mask, value).all_vanish(terms)
        if found is None or not all(map(is_input, found.bounded)) or changed & tl.names_in(found.of_rows):
            continue
        conditions |= dict.fromkeys(part for part in _conjuncts(condition) if axis.symbol in part.symbols)
        needs |= found
    return Window(axis, *_solved(conditions, axis), needs) if conditions else None


def _terms(statements: Sequence[tl.Statement], axis: tl.Axis) -> list[tuple[ex.Expr, tl.Statement]] | None:
    """What is combined along the axis, and by which statement. None if something else needs every position."""
    found: list[tuple[ex.Expr, tl.Statement]] = []
    for s in statements:
        match s:
            case tl.Let():
                pass
            case tl.Dot() if axis.symbol in s.var.axes and s.axis != axis:
                pass
            case tl.Dot() if axis.symbol not in s.var.axes:
                found.append((s.left, s))
            case tl.Reduce(running=False) if s.axis == axis and s.combiner.name in ("sum", "max", "softmax"):
                found.append((s.state[0], s))
            case tl.Update() if s.combiner and s.combiner.name == "sum":
                found.append((s.value, s))
            case _:
                return None
    return found if all(term.dtype.is_floating_point for term, _ in found) else None


def _guesses(nodes: Iterable[ex.Expr]) -> Iterator[tuple[ex.Expr, float, ex.Expr]]:
    """A node, a value with which it may rule a position out, and the condition for that not to happen."""
    for node in nodes:
        match node:
            case ex.Op("where", (condition, a, b)) | ex.Guarded(condition, a, b):
                for holds, side in ((True, a), (False, b)):
                    if isinstance(side, ex.Const) and (side.value == 0 or side.value <= _LOW):
                        yield condition, holds, ex.op("not", condition) if holds else condition
            case ex.Op("add", sides):
                for side in sides:
                    if isinstance(ex.unwidened(side), ex.Load) and side.dtype.is_floating_point:
                        yield side, _LOWEST, ex.op("not", ex.op("le", side, ex.const(_LOWEST, side.dtype)))
            case ex.Cast(condition, dtype) if condition.dtype == torch.bool and dtype.is_floating_point:
                yield node, 0, condition


def _conjuncts(whole: ex.Expr) -> Iterator[ex.Expr]:
    for condition, holds in ex.conjuncts(whole):
        if isinstance(condition, ex.NonNegative) and not holds:
            yield ex.NonNegative(ix.sub(-1, condition.index))
        else:
            yield condition if holds else ex.op("not", condition)


def _solved(conditions: Iterable[ex.Expr], axis: tl.Axis) -> tuple[Index, Index, tuple[ex.Expr, ...]]:
    """Comparisons of positions give the ends of the window. Other conditions can only be tried."""
    first, end, tests = 0, axis.extent, []
    for condition in conditions:
        slope = ix.stride_of(condition.index, axis.symbol) if isinstance(condition, ex.NonNegative) else None
        if not isinstance(condition, ex.NonNegative) or type(slope) is not int:
            tests.append(condition)
            continue
        reach = ix.floordiv(ix.substitute(condition.index, {axis.symbol: 0}), abs(slope))
        if slope > 0:
            first = ix.maximum(first, ix.mul(reach, -1))
        else:
            end = ix.minimum(end, ix.add(reach, 1))
    return first, end, tuple(tests)


def _combined(limit: float, *parts: _Fact | None, needs: Needs | None = None) -> _Fact | None:
    needs = needs or Needs()
    for part in parts:
        if part is None:
            return None
        needs |= part.needs
    return _Fact(limit, needs)


class _Reasoning:
    """Evaluates expressions at the positions where `mask` has that value."""

    def __init__(
        self, axis: tl.Axis, rows: tl.Axis, dots: Mapping[tl.Tile, tl.Dot], mask: ex.Expr, value: float
    ) -> None:
        self.axis, self.rows, self.dots, self.mask, self.mask_value = axis, rows, dots, mask, value
        self._values: dict[ex.Expr, _Fact | None] = {mask: _Fact(value)} if mask.dtype != torch.bool else {}
        self._magnitudes: dict[ex.Expr, _Fact | None] = {}

    def all_vanish(self, terms: Iterable[tuple[ex.Expr, tl.Statement]]) -> Needs | None:
        needs = Needs()
        for term, s in terms:
            is_maximum = isinstance(s, tl.Reduce) and s.combiner.name != "sum"
            if (fact := self.value(term)) is None or (fact.limit > _LOW / 2 if is_maximum else fact.limit != 0):
                return None
            needs |= fact.needs
            if isinstance(s, tl.Dot):
                needs |= self._right_operand(s)
            elif isinstance(s, tl.Reduce) and is_maximum and (fact.limit > -math.inf or len(s.vars) > 1):
                needs |= Needs((is_bounded(s.vars[0]),))  # a finite fill counts in a row that has nothing else
        return needs

    def _right_operand(self, dot: tl.Dot) -> Needs:
        if dot.sums_rows:
            return Needs((is_bounded(dot.right),))
        return Needs((), (ex.Rewriter({dot.twin.symbol: dot.axis.symbol})(dot.right),))

    # Values that vanish

    def value(self, node: ex.Expr) -> _Fact | None:
        if node not in self._values:
            fact = self._value(node)
            self._values[node] = fact if fact and (fact.limit == 0 or fact.limit <= _NEGLIGIBLE) else None
        return self._values[node]

    def _value(self, node: ex.Expr) -> _Fact | None:
        match node:
            case ex.Const(value):
                return _Fact(value)
            case tl.Tile() if node in self.dots and self.dots[node].rows == self.axis:
                left = self.value(self.dots[node].left)
                return _combined(0, left, needs=self._right_operand(self.dots[node])) if _is_zero(left) else None
            case ex.Cast(x, dtype) if dtype.is_floating_point and x.dtype.is_floating_point:
                return self.value(x)
            case ex.Op("where", (condition, a, b)) | ex.Guarded(condition, a, b):
                if condition is self.mask:
                    return self.value(a if self.mask_value else b)
                first, second = self.value(a), self.value(b)
                is_alike = first and second and _is_zero(first) == _is_zero(second)
                return (
                    _combined(max(first.limit, second.limit), first, second) if is_alike and first and second else None
                )
            case ex.Op("exp" | "exp2", (x,)):
                return None if _is_zero(self.value(x)) else _combined(0, self.value(x))
            case ex.Op("neg" | "abs", (x,)):
                return self.value(x) if _is_zero(self.value(x)) else None
            case ex.Op("max", (x, ex.Const(0))):
                return _combined(0, self.value(x))
            case ex.Op("fma", (a, b, c)):
                return self.value(ex.Op("add", (ex.Op("mul", (a, b)), c)))
            case ex.Op("mul", (a, b)):
                return self._scaled("mul", a, b) or self._scaled("mul", b, a)
            case ex.Op("div", (a, b)):
                return self._scaled("div", a, b)
            case ex.Op("add", (a, b)):
                return self._shifted(a, b) or self._shifted(b, a)
            case ex.Op("sub", (a, b)):
                return self._shifted(a, b)
        return None

    def _scaled(self, how: str, x: ex.Expr, other: ex.Expr) -> _Fact | None:
        if (fact := self.value(x)) is None:
            return None
        if isinstance(other, ex.Const) and 0 < other.value < math.inf:
            return fact._replace(limit=fact.limit * other.value if how == "mul" else fact.limit / other.value)
        zero, is_steady = ex.const(0, other.dtype), self.axis.symbol not in other.symbols
        if fact.limit == -math.inf and is_steady:  # such as a temperature
            return _combined(-math.inf, fact, needs=Needs((ex.op("lt", zero, other), is_bounded(other))))
        if fact.limit != 0:
            return None
        if how == "div":  # 0 / 0 is NaN
            return _combined(0, fact, needs=Needs((ex.op("lt", zero, ex.op("abs", other)),))) if is_steady else None
        return _combined(0, fact, self.value(other) if _is_zero(self.value(other)) else self.magnitude(other))

    def _shifted(self, x: ex.Expr, other: ex.Expr) -> _Fact | None:
        if (fact := self.value(x)) is None:
            return None
        if _is_zero(self.value(other)):
            return _combined(fact.limit, fact, self.value(other))
        size = self.magnitude(other)
        return _combined(fact.limit + size.limit, fact, size) if size and fact.limit != 0 else None

    # Values that stay finite

    def magnitude(self, node: ex.Expr) -> _Fact | None:
        if node not in self._magnitudes:
            fact = self._magnitude(node)
            is_finite = fact and (not node.dtype.is_floating_point or fact.limit < torch.finfo(node.dtype).max)
            self._magnitudes[node] = fact if is_finite else None
        return self._magnitudes[node]

    def _magnitude(self, node: ex.Expr) -> _Fact | None:
        if isinstance(node, ex.Const):
            return _Fact(abs(node.value))
        if not node.dtype.is_floating_point:
            return _Fact(1 if node.dtype == torch.bool else 2.0 ** (8 * node.dtype.itemsize))
        if self.axis.symbol not in node.symbols:
            return _Fact(BOUND, Needs((is_bounded(node),)))
        if isinstance(ex.unwidened(node), ex.Load) and ex.unwidened(node).dtype.is_floating_point:
            return None if self.rows.symbol in node.symbols else _Fact(BOUND, Needs((), (node,)))
        if isinstance(node, tl.Tile):
            dot = self.dots.get(node)
            if dot is None or dot.columns != self.axis:
                return None
            length = dot.axis.extent if type(dot.axis.extent) is int else _LONGEST_SUM
            return _Fact(length * BOUND * BOUND, Needs((is_bounded(dot.left),)) | self._right_operand(dot))
        parts = [self.magnitude(operand) for operand in node.operands]
        sizes = [part.limit if part else math.inf for part in parts]
        match node:
            case ex.Cast() | ex.Guarded() | ex.Checked() | ex.Op("neg" | "abs" | "min" | "max" | "where"):
                return _combined(max(sizes), *parts)
            case ex.Op("tanh" | "sin" | "cos" | "erf"):
                return _combined(1, *parts)
            case ex.Op("add" | "sub"):
                return _combined(sum(sizes), *parts)
            case ex.Op("mul" | "fma"):
                return _combined(sizes[0] * sizes[1] + sum(sizes[2:]), *parts)
            case ex.Op("div", (_, ex.Const(divisor))) if divisor:
                return _combined(sizes[0] / abs(divisor), parts[0])
            case ex.Op("div", (_, divisor)) if self.axis.symbol not in divisor.symbols:
                is_large = ex.op("lt", ex.const(1 / BOUND, divisor.dtype), ex.op("abs", divisor))
                return _combined(sizes[0] * BOUND, parts[0], needs=Needs((is_large,)))
        return None


def _is_zero(fact: _Fact | None) -> bool:
    return fact is not None and fact.limit == 0
