"""Merges the loops along one axis, so that its blocks are computed as few times as can be. Online softmax follows.

    for n: top   = max of x                          for n, carrying top, total, out:
    for n: total = sum of exp(x - top)         ->        new = max(top, max of x);  weight = exp(x - new)
    for n: out   = dot of exp(x - top), v                next total = total * exp(top - new) + sum of weight
                                                         next out   = out * exp(top - new) + dot of weight, v
                                                         next top   = new

Loops that do not depend on each other simply merge. A sum that depends on a maximum merges with it where
exponentials.py can separate its terms: it is then kept relative to the maximum so far, and finished after the loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from refcompiler.ir import expr as ex
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import op
from refcompiler.ir.tile import exponentials
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.carry import zero
from refcompiler.ir.tile.masks import written_out


def stream(function: tl.Function) -> tl.Function:
    """Only chains of products: there a loop costs a product, where otherwise it costs a read from cache."""
    if not function.kernel.dots or function.kernel.is_product:
        return function
    b = Builder(function)
    if not any(_is_plain(b, s) for s in tl.walk(function.body)):
        return function
    return b.finish(tl.each_body(function.body, lambda body: _merged(b, body)))


@dataclass(eq=False)
class _Task:
    """One statement of a body, or one effect of a loop. For an effect, `statement` is a loop that has only that."""

    statement: tl.Statement
    effect: tl.Statement | None = None
    top: _Task | None = None  # the maximum that it is relative to
    terms: exponentials.Separated | None = None

    @property
    def loop(self) -> tl.Loop:
        assert isinstance(self.statement, tl.Loop)
        return self.statement

    def shares_a_loop_with(self, other: _Task) -> bool:
        return bool(self.effect and other.effect) and (self.loop.axis, self.loop.span) == (
            other.loop.axis,
            other.loop.span,
        )


def _is_plain(b: Builder, s: tl.Statement) -> bool:
    """Whether it is a loop along a wide axis, as strip-mining made it."""
    if not isinstance(s, tl.Loop) or s.axis.is_single or s.axis in b.axes[: len(b.config.grid)]:
        return False
    return not s.carries and not any(isinstance(x, tl.Compound | tl.Block) for x in s.body)


def _merged(b: Builder, body: tl.Body) -> Iterator[tl.Statement]:
    tasks = [task for s in body for task in (_effects(s) if isinstance(s, tl.Loop) and _is_plain(b, s) else [_Task(s)])]
    if not any(task.effect for task in tasks):
        yield from body
        return
    pending = _made_relative(b, list(_with_scales_last(b, tasks)) if b.config.merges_scales else tasks)

    def is_ready(task: _Task, beside: _Task | None = None) -> bool:
        earlier = (other for other in pending[: pending.index(task)] if other is not beside)
        return not any(tl.must_follow(task.statement, other.statement) for other in earlier)

    while pending:
        ready = [task for task in pending if task.top not in pending and is_ready(task)]
        if alone := [task for task in ready if not task.effect]:
            together = alone
            yield from (task.statement for task in alone)
        else:
            together = [task for task in ready if task.shares_a_loop_with(ready[0])]
            together += [task for task in pending if task.top in together and is_ready(task, task.top)]
            yield _Merger(b).loop(together)
        pending = [task for task in pending if task not in together]


def _with_only(loop: tl.Loop, effect: tl.Statement, products: Sequence[tl.Statement]) -> tl.Loop:
    needed = tl.needed_for((name for name in effect.reads if isinstance(name, tl.Tile)), tuple(products))
    return loop.with_body([*needed, effect])


def _effects(loop: tl.Loop) -> Iterator[_Task]:
    """Takes a loop apart. Its Lets are written out, so that the algebra sees whole terms."""
    expand, products = written_out(loop.body), list[tl.Statement]()
    for s in (s.rewritten(expand) for s in loop.body if not isinstance(s, tl.Let)):
        if isinstance(s, tl.Dot) and not s.across:
            products.append(s)
        elif isinstance(s, tl.Reduce) and s.combiner.name == "softmax" and s.state[1] is ex.const(1, s.state[1].dtype):
            # With whole blocks at hand, a maximum and then a sum take far fewer exponentials than the combiner does.
            (top, total), x, dtypes = s.vars, s.state[0], s.combiner.dtypes[:1]
            peak = replace(s, vars=(top,), combiner=Combiner("max", dtypes), state=(x,))
            weight = op("exp", op("sub", x, _finite(top)))
            weights = replace(s, vars=(total,), combiner=Combiner("sum", dtypes), state=(weight,))
            yield from (_Task(_with_only(loop, each, products), each) for each in (peak, weights))
        else:
            yield _Task(_with_only(loop, s, products), s)


def _is_infinite(top: ex.Expr) -> ex.Expr:
    return op("eq", op("abs", top), ex.const(math.inf, top.dtype))


def _finite(top: ex.Expr) -> ex.Expr:
    """What to subtract in place of a maximum. While a row has met nothing but -inf, its weights must be 0, not NaN.

    The factor that finishes a sum is the user's own expression, so that decides what an infinite maximum gives.
    """
    return op("where", _is_infinite(top), zero(top), top)


def _combines_by(effect: tl.Statement | None, how: str) -> bool:
    if isinstance(effect, tl.Reduce):
        return effect.combiner.name == how and not effect.running and effect.combiner.dtypes[0].is_floating_point
    return isinstance(effect, tl.Dot) and how == "sum"


def _with_scales_last(b: Builder, tasks: list[_Task]) -> Iterator[_Task]:
    """max(x * c) is max(x) * c. The scale then joins the exponential's own, which saves a multiplication for each x."""
    rewrite = ex.Rewriter()
    for task in tasks:
        effect, products = task.effect and task.effect.rewritten(rewrite), task.loop.body[:-1] if task.effect else ()
        if isinstance(effect, tl.Reduce) and _combines_by(effect, "max") and (found := _unscaled(effect.state[0])):
            (top,), (x, scale) = effect.vars, found
            rewrite = ex.Rewriter(known={effect.state[0]: op("mul", x, scale)})
            effect = replace(effect, vars=(b.like(top, "unscaled"),), state=(x,))
            yield _Task(_with_only(task.loop, effect, products), effect)
            yield _Task(tl.Let(top, op("mul", effect.vars[0], scale)))
        else:
            yield _Task(_with_only(task.loop, effect, products), effect) if effect else task


def _unscaled(x: ex.Expr) -> tuple[ex.Expr, ex.Expr] | None:
    match x:
        case ex.Op("mul", (y, ex.Const(value) as scale)) if 0 < value < 1:
            return y, scale
        case ex.Op("where", (mask, y, ex.Const(value) as fill)) if value == -math.inf and (found := _unscaled(y)):
            return op("where", mask, found[0], fill), found[1]
    return None


def _made_relative(b: Builder, tasks: list[_Task]) -> list[_Task]:
    """Each sum that can run with a maximum becomes a relative one, and a Let that finishes it."""
    found: list[_Task] = []
    for task in tasks:
        maxima = (x for x in found if _combines_by(x.effect, "max") and x.shares_a_loop_with(task))
        options = (_relative_to(b, task, top, found) for top in maxima if _combines_by(task.effect, "sum"))
        found += next(filter(None, options), [task])
    return found


def _relative_to(b: Builder, task: _Task, top: _Task, earlier: list[_Task]) -> list[_Task] | None:
    effect, peak, products = task.effect, top.effect, task.loop.body[:-1]
    assert isinstance(effect, tl.Reduce | tl.Dot) and isinstance(peak, tl.Reduce)
    late = set(peak.vars)
    for s in (*(each.statement for each in earlier), *products):
        late |= s.writes if not late.isdisjoint(s.reads) else set()
    late.update(name for each in earlier if each.top is top for name in each.statement.writes)

    def is_early(node: ex.Expr) -> bool:
        return late.isdisjoint(tl.names_in([node]))

    terms = exponentials.separate(effect.exprs[0], peak.state[0], peak.vars[0], task.loop.axis.symbol, is_early)
    if terms is None:
        return None
    (result,) = effect.writes
    sums, term = b.like(result, "relative"), terms.relative(op("sub", peak.state[0], _finite(peak.vars[0])))
    if isinstance(effect, tl.Dot):
        effect = replace(effect, var=sums, left=term)
    else:
        effect = replace(effect, vars=(sums,), state=(term,))
    relative = _Task(_with_only(task.loop, effect, products), effect, top, terms)
    return [relative, _Task(tl.Let(result, op("mul", sums, terms.factor)))]


class _Merger:
    def __init__(self, b: Builder) -> None:
        self.b, self.body, self.carries = b, list[tl.Statement](), list[tl.Carry]()
        self.named = ex.Rewriter()  # replaces what has been given a name by that
        self.gaps: dict[_Task, tuple[ex.Expr, ex.Expr]] = {}  # of the terms and of the old maximum, from the new one

    def loop(self, tasks: list[_Task]) -> tl.Loop:
        self.body += dict.fromkeys(product for task in tasks for product in task.loop.body[:-1])
        for top in (task for task in tasks if any(other.top is task for other in tasks)):
            self._running_maximum(top)
        # A store comes last, since another effect may read what it overwrites.
        for task in sorted(tasks, key=lambda task: isinstance(task.effect, tl.Store)):
            assert task.effect is not None
            if task.top in self.gaps:
                self._relative_sum(task)
            elif task not in self.gaps:
                self.body.append(task.effect.rewritten(self.named))
        return replace(tasks[0].loop, body=tuple(self.body), carries=tuple(self.carries))

    def _name(self, stem: str, value: ex.Expr) -> ex.Expr:
        if not isinstance(value := self.named(value), tl.Tile):
            self.named.known[value] = self.b.let(self.body, stem, value)
        return self.named(value)

    def _running_maximum(self, task: _Task) -> None:
        b, peak = self.b, task.effect
        assert isinstance(peak, tl.Reduce)
        (top,), lowest = peak.vars, ex.const(-math.inf, peak.state[0].dtype)
        x = self.named.known[peak.state[0]] = self._name("x", peak.state[0])
        self.body.append(replace(peak, vars=(in_block := b.like(top, "block"),), state=(x,), across=()))
        new = b.let(self.body, f"{top.name}_new", op("max", top, in_block))
        self.carries.append(tl.Carry(top, lowest, new))
        shift = b.let(self.body, "shift", _finite(new))
        self.gaps[task] = op("sub", x, shift), op("where", _is_infinite(top), zero(top), op("sub", top, new))

    def _relative_sum(self, task: _Task) -> None:
        effect, terms = task.effect, task.terms
        assert isinstance(effect, tl.Reduce | tl.Dot) and task.top and terms
        gap, step = self.gaps[task.top]
        rescale, weight = self._name("rescale", terms.growth(step)), self._name("weight", terms.relative(gap))
        (sums,) = effect.writes
        new, rescaled = self.b.like(sums, "new"), op("mul", sums, rescale)
        if isinstance(effect, tl.Dot):
            self.body.append(replace(effect, var=new, left=weight, addend=rescaled, across=()))
            self.carries.append(tl.Carry(sums, zero(sums), new))
        else:
            self.body.append(replace(effect, vars=(new,), state=(weight,), across=()))
            self.carries.append(tl.Carry(sums, zero(sums), op("add", rescaled, new)))
