"""What emitters need to know of a kernel whose Dots work on blocks of rows: above all, which columns a mask rules out.

    tmp0[:] = dot(q, k)                                  Where i0 < i1, the maximum meets -inf, and the sum and the
    top     = fold max(i0 >= i1 ? tmp0[i1] : -inf)       second product meet 0. So a block of rows needs only the
    tmp1[i1] = exp((i0 >= i1 ? tmp0[i1] : -inf) - top)   columns up to its last row: its *window*.
    tmp2[:] = dot(tmp1, v)

That reasoning takes `top` and `v` to be ordinary numbers, for 0 * NaN is not 0. The kernel checks that they are, and
where they are not it does the block again with every column. So skipping never changes an answer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import compute_dtype

MODERATE = 1e8  # the size below which a number is ordinary
_LOW, _LOWEST = -10 * MODERATE, -1e30  # beside an ordinary number, and beside a sum of their products
_TAME = ("add", "sub", "mul", "neg", "abs", "min", "max", "tanh", "where")  # finite on ordinary numbers


class Expander(ex.Rewriter):
    """Writes out the variables of loops, and the scratch arrays that a Store fills. Those of Dots remain."""

    def __init__(self, kernel: kn.Kernel) -> None:
        super().__init__(on_load=self._on_scratch)
        self._column = ix.axis(len(kernel.outer))
        looped = [s for phase in kernel.phases if len(phase.inner) == 1 for s in phase.statements]
        self._lets = {s.var: s.value for s in looped if isinstance(s, kn.Let)}
        self._arrays = {s.buffer: s.value for s in looped if isinstance(s, kn.Store) and s.buffer in kernel.scratch}

    def _on_scratch(self, value: ex.Value, at: Shape) -> ex.Expr:
        if value not in self._arrays:
            return ex.Load(value, at)
        return ex.Rewriter({self._column: at[0]})(self(self._arrays[value]))

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        return self(self._lets[node]) if node in self._lets else super()._rewrite(node)


class Window(NamedTuple):
    """A column counts for a row only if first <= column < end and all of `tests` hold."""

    extent: Index
    phases: frozenset[kn.Phase]  # those that run over the columns, or sum over them
    scores: frozenset[ex.Value]  # the arrays that Dots fill along the columns
    first: Index
    end: Index
    tests: tuple[ex.Expr, ...]
    by_row: tuple[ex.Expr, ...]  # these must be ordinary, and so must the right operands of the Dots
    by_column: tuple[ex.Expr, ...]


class _Masked:
    """Evaluates expressions where `node` has that value. A result is 0, a very negative bound, or None if unknown."""

    def __init__(self, node: ex.Expr, value: float, scores: set[ex.Value], low: float) -> None:
        self._known: dict[ex.Expr, float | None] = {node: value}
        self._scores, self._low = scores, low
        self.absorbed: list[ex.Expr] = []  # what made no difference, as long as it is ordinary

    def __call__(self, node: ex.Expr) -> float | None:
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def _evaluate(self, node: ex.Expr) -> float | None:
        match node:
            case ex.Const(value):
                return value if value == 0 or value <= self._low else None
            case ex.Cast(x, dtype) if dtype.is_floating_point and x.dtype.is_floating_point:
                return self(x)
            case ex.Op("where", (condition, a, b)) | ex.Guarded(condition, a, b):
                if (holds := self._known.get(condition)) is not None:
                    return self(a if holds else b)
                return self(a) if self(a) == self(b) else None
            case ex.Op("exp" | "exp2", (x,)):
                return 0 if self(x) else None
            case ex.Op("neg", (x,)):
                return 0 if self(x) == 0 else None
            case ex.Op("mul" | "div" as name, (x, ex.Const(factor))) if (low := self(x)) and 0 < factor < math.inf:
                low = low * factor if name == "mul" else low / factor
                return low if low <= _LOW else None
            case ex.Op("mul" | "div" | "add" | "sub" as name, (a, b)):
                for x, other in ((a, b), (b, a))[: 1 + (name in ("mul", "add"))]:
                    if (result := self._beside(name, self(x), other)) is not None:
                        return result
        return None

    def _beside(self, name: str, known: float | None, other: ex.Expr) -> float | None:
        if known is None or (known != 0 and name in ("mul", "div")):
            return None
        if self(other) == 0 and name != "div":
            return known
        if known == 0 and name in ("add", "sub"):
            return None
        if known and known > _LOWEST and not isinstance(ex.unwidened(other), ex.Var | ex.Load):
            return None
        if known and known > _LOWEST and any(load.value in self._scores for load in ex.loads([other])):
            return None
        self.absorbed.append(other)
        return known / 2


def _guesses(nodes: list[ex.Expr], is_mask: set[ex.Expr], lowest: float) -> Iterator[tuple[ex.Expr, float, ex.Expr]]:
    """A node, a value with which it may rule a column out, and the condition for that not to happen."""
    for node in nodes:
        match node:
            case ex.Op("where", (condition, a, b)) | ex.Guarded(condition, a, b) if condition in is_mask:
                for holds, side in ((True, a), (False, b)):
                    if isinstance(side, ex.Const) and (side.value == 0 or side.value <= _LOW):
                        yield condition, holds, ex.op("not", condition) if holds else condition
            case ex.Op("add", sides):
                for side in sides:
                    if side in is_mask and isinstance(ex.unwidened(side), ex.Load) and side.dtype.is_floating_point:
                        yield side, lowest, ex.op("not", ex.op("le", side, ex.const(lowest, side.dtype)))


def _conjuncts(whole: ex.Expr) -> Iterator[ex.Expr]:
    for condition, holds in ex.conjuncts(whole):
        if isinstance(condition, ex.NonNegative) and not holds:
            yield ex.NonNegative(ix.sub(-1, condition.index))
        else:
            yield condition if holds else ex.op("not", condition)


def _leaves(absorbed: list[ex.Expr]) -> list[ex.Expr] | None:
    """The loads and variables that some expressions are tame functions of, or None if they are not tame."""
    pending, found = list(absorbed), dict[ex.Expr, None]()
    seen: set[ex.Expr] = set()
    while pending:
        node = pending.pop()
        if node in seen or not node.dtype.is_floating_point or isinstance(node, ex.Const):
            continue
        seen.add(node)
        if isinstance(node, ex.Load | ex.Var | ex.Scalar):
            found[node] = None
        elif isinstance(node, ex.Op) and node.name not in _TAME:
            divisor = node.args[1] if node.name == "div" else None
            if not isinstance(divisor, ex.Const) or not abs(divisor.value) > 1e-8:
                return None
        pending += node.operands
    return list(found)


def find_window(kernel: kn.Kernel, checks: bool = True) -> Window | None:
    """For an emitter that makes no `checks`, only -inf rules a column out."""
    rank, expand = len(kernel.outer), Expander(kernel)
    column, row_axes = ix.axis(rank), frozenset(map(ix.axis, kernel.row_axes))
    if (kernel.read & kernel.written).difference(kernel.scratch):
        return None  # it could not be done again
    extent, scores = next(phase.inner[0] for phase in kernel.phases if phase.dot), set[ex.Value]()
    wide, phases, terms = set[ex.Value](), set[kn.Phase](), list[tuple[ex.Expr, bool]]()
    for phase in kernel.phases:
        reads = [load for load in ex.loads(phase.exprs) if load.value in wide]
        if (first := phase.dot) and not reads:
            if phase.inner[0] == extent and isinstance(first.result, ex.Value) and not first.crosses_rows:
                wide.add(first.result), scores.add(first.result), phases.add(phase)  # type: ignore[func-returns-value]
        elif reads:
            if phase.inner[-1:] != (extent,) or any(
                load.at != (ix.axis(rank + len(phase.inner) - 1),) for load in reads
            ):
                return None
            phases.add(phase)
            for s in phase.statements:
                if isinstance(s, kn.Dot):
                    terms.append((ex.Rewriter({ix.axis(rank + 1): column})(expand(s.left)), False))
                elif isinstance(s, kn.Fold) and s.combiner.name in ("sum", "max", "softmax") and len(phase.inner) == 1:
                    terms.append((expand(s.state[0]), s.combiner.name != "sum"))
                elif isinstance(s, kn.Store) and s.buffer in kernel.scratch and len(phase.inner) == 1:
                    wide.add(s.buffer)
                elif not isinstance(s, kn.Let):
                    return None
    tops = [
        s.vars[0] for phase in phases for s in phase.statements if isinstance(s, kn.Fold) and s.combiner.name != "sum"
    ]
    nodes = list(ex.walk(term for term, _ in terms))
    local = {x for x in nodes if isinstance(x, ex.Var) or (isinstance(x, ex.Load) and x.value in kernel.scratch)}
    is_mask = {node for node in nodes if column in node.symbols and local.isdisjoint(ex.walk([node]))}
    conditions: dict[ex.Expr, None] = {}
    checked: dict[ex.Expr, None] = dict.fromkeys(sorted(tops, key=lambda var: var.name))
    for node, value, condition in dict.fromkeys(_guesses(nodes, is_mask, _LOWEST if checks else -math.inf)):
        masked = _Masked(node, value, scores, _LOW if checks else -math.inf)
        if not all((result := masked(term)) is not None and (result != 0) == is_low for term, is_low in terms):
            continue
        if (leaves := _leaves(masked.absorbed)) is None:
            continue
        leaves = [x for x in leaves if not (isinstance(x, ex.Load) and x.value in scores)]
        if any(isinstance(x, ex.Load) and x.value in kernel.scratch for x in leaves):
            continue
        if all(column not in x.symbols or (x in is_mask and row_axes.isdisjoint(x.symbols)) for x in leaves):
            conditions |= dict.fromkeys(x for x in _conjuncts(condition) if column in x.symbols)
            checked |= dict.fromkeys(leaves)
    if not conditions:
        return None
    low, high, tests = 0, extent, []
    for condition in conditions:
        slope = ix.stride_of(condition.index, column) if isinstance(condition, ex.NonNegative) else None
        if not isinstance(condition, ex.NonNegative) or type(slope) is not int or condition.children:
            tests.append(condition)
            continue
        reach = ix.floordiv(ix.substitute(condition.index, {column: 0}), abs(slope))
        if slope > 0:
            low = ix.maximum(low, ix.mul(reach, -1))
        else:
            high = ix.minimum(high, ix.add(reach, 1))
    by_row, by_column = (tuple(x for x in checked if (column in x.symbols) == side) for side in (False, True))
    return Window(extent, frozenset(phases), frozenset(scores), low, high, tuple(tests), by_row, by_column)


def is_ordinary(x: ex.Expr) -> ex.Expr:
    wide = ex.cast(x, compute_dtype(x.dtype))
    return ex.op("lt", ex.op("abs", wide), ex.const(MODERATE, wide.dtype))
