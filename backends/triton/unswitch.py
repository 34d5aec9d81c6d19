"""Loop unswitching: gives the blocks that a mask keeps whole a loop with no mask, and skips those that it rules out.

                                            for each run of blocks of one kind, carrying top, total, out:
    for n, carrying top, total, out:            for n in the run, if it is full:      s = dot of ..
        s = where(kept, dot of .., -inf)   ->   for n in the run, if it is partial:   s = where(kept, dot of .., -inf)

A block's kind follows from scalars: from a `BlockMask`'s entry, or from comparisons of positions at its corners. A
branch inside the loop would do as well, but Triton then no longer loads the next block while it multiplies this one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.expr import op
from refcompiler.ir.index import Index
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.masks import written_out

_EMPTY, _PARTIAL, _FULL = (ex.const(kind, torch.int32) for kind in range(3))


def unswitch(function: tl.Function) -> tl.Function:
    if not any(map(_is_masked, tl.walk(function.body))):
        return function
    b = Builder(function)

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            yield _Unswitcher(b, s).loop() if isinstance(s, tl.Loop) and _is_masked(s) else s

    return b.finish(tl.each_body(function.body, in_body))


def _is_masked(s: tl.Statement) -> bool:
    """A partial result for each position of a block could not pass from one of the two loops to the other."""
    if not isinstance(s, tl.Loop) or s.counts is None:
        return False
    return not any(s.axis.symbol in carry.var.axes for carry in s.carries)


def _number(value: Index) -> ex.Expr:
    return ex.index_value(value)


class _Unswitcher:
    def __init__(self, b: Builder, old: tl.Loop) -> None:
        assert old.counts is not None
        self.b, self.old, self.axis = b, old, old.axis
        self.steps = ix.ceildiv(old.axis.extent, old.axis.block)
        self.expand = written_out(old.body)
        self.is_empty = self._everywhere(old.counts, False)
        provable = {mask: self._everywhere(self.expand(mask), keeps) for mask, keeps in self._masks()}
        self.keeping = {mask: keeps for mask, keeps in self._masks() if provable[mask] is not ex.FALSE}
        conditions: list[ex.Expr] = [ex.TRUE, *(provable[mask] for mask in self.keeping)]
        self.is_full = functools.reduce(functools.partial(op, "and"), conditions)

    def _masks(self) -> Iterator[tuple[ex.Expr, bool]]:
        """The conditions that choose between a value and a fill, each with the answer that keeps the value."""
        for node in ex.walk(expr for s in self.old.body for expr in s.exprs):
            match node:
                case ex.Op("where", (mask, a, b)) | ex.Guarded(mask, a, b) if self.axis.symbol in mask.symbols:
                    if isinstance(a, ex.Const) != isinstance(b, ex.Const) and node.dtype.is_floating_point:
                        yield mask, isinstance(b, ex.Const)

    def _everywhere(self, condition: ex.Expr, answer: bool) -> ex.Expr:
        """A scalar that is true only if the condition has that answer at all the positions of the current blocks."""
        match condition:
            case ex.Op("not", (inner,)):
                return self._everywhere(inner, not answer)
            case ex.Op("and" | "or" as name, (a, b)):
                needs_both = (name == "and") == answer
                return op("and" if needs_both else "or", self._everywhere(a, answer), self._everywhere(b, answer))
            case ex.NonNegative(index) if self.b.shape_of(condition):
                least = self._least(index if answer else ix.sub(-1, index))
                return ex.FALSE if least is None else ex.NonNegative(least)
            case _ if condition is self.axis.inside and answer:
                return ex.NonNegative(ix.sub(self.axis.extent, ix.add(self.axis.first, self.axis.block)))
        if self.b.shape_of(condition) or not self._is_known_before(condition):
            return ex.FALSE
        return condition if answer else op("not", condition)

    def _is_known_before(self, condition: ex.Expr) -> bool:
        made = {name for s in self.old.body for name in s.writes}.union(carry.var for carry in self.old.carries)
        return made.isdisjoint(tl.names_in([condition]))

    def _least(self, index: Index) -> Index | None:
        """At the corner of the blocks where it is least."""
        corner = {}
        for axis in (axis for axis in self.b.axes if axis.symbol in self.b.block_axes(ix.symbols(index))):
            if type(slope := ix.stride_of(index, axis.symbol)) is not int:
                return None
            corner[axis.symbol] = axis.first if slope > 0 else ix.add(axis.first, axis.block, -1)
        return ix.substitute(index, corner)

    def _index(self, count: ex.Expr) -> Index:
        return ix.Indirect(count, ix.add(self.steps, 1))

    def _kind(self, into: list[tl.Statement], number: Index) -> ex.Expr:
        kind = op("where", self.is_empty, _EMPTY, op("where", self.is_full, _FULL, _PARTIAL))
        return self.b.let(into, "kind", ex.Rewriter({self.axis.first: ix.mul(number, self.axis.block)})(kind))

    def loop(self) -> tl.Loop:
        b, old = self.b, self.old
        if self.is_empty is ex.FALSE and not self.keeping.keys() - {self.axis.inside}:
            return old
        first, end = ix.floordiv(old.span.start, self.axis.block), ix.ceildiv(old.span.stop, self.axis.block)
        start, body = b.tile("run_start", torch.int64), list[tl.Statement]()
        kind = self._kind(body, self._index(start))
        stop = self._end_of_run(body, start, end, kind)
        state: list[ex.Expr] = [carry.var for carry in old.carries]
        unmasked = {mask: ex.TRUE if keeps else ex.FALSE for mask, keeps in self.keeping.items()}
        for wanted, role, known in ((_FULL, "full", unmasked), (_PARTIAL, "partial", {})):
            limit = b.let(body, f"{role}_end", op("where", op("eq", kind, wanted), stop, start))
            body.append(inner := self._specialized(role, known, start, limit, state))
            state = [carry.var for carry in inner.carries]
        carries = [carry._replace(next=new) for carry, new in zip(old.carries, state, strict=True)]
        carries.append(tl.Carry(start, _number(first), stop))
        runs, is_done = b.axis("run", self.steps), op("le", _number(end), stop)
        return tl.Loop(runs, tl.Span(0, ix.sub(end, first)), tuple(body), carries=tuple(carries), until=is_done)

    def _end_of_run(self, into: list[tl.Statement], start: tl.Tile, end: Index, kind: ex.Expr) -> tl.Tile:
        tried, stop, body = self.b.axis("tried", self.steps), self.b.tile("run_end", torch.int64), list[tl.Statement]()
        second = ix.add(self._index(start), 1)
        differs = op("ne", self._kind(body, ix.add(second, tried.symbol)), kind)
        carry = tl.Carry(stop, _number(second), op("where", differs, stop, op("add", stop, _number(1))))
        into.append(tl.Loop(tried, tl.Span(0, ix.sub(end, second)), tuple(body), carries=(carry,), until=differs))
        return stop

    def _specialized(self, role: str, known: dict, start: ex.Expr, stop: ex.Expr, state: list[ex.Expr]) -> tl.Loop:
        old, block = self.old, self.axis.block
        renamed = {carry.var: self.b.like(carry.var, role) for carry in old.carries}
        new = old.rewritten(ex.Rewriter(known=known | renamed))
        carries = tuple(
            tl.Carry(renamed[x.var], initial, x.next) for x, initial in zip(new.carries, state, strict=True)
        )
        needed = tl.names_in(carry.next for carry in carries).union(
            *(s.writes for s in new.body if isinstance(s, tl.Store))
        )
        ends = ix.mul(self._index(start), block), ix.minimum(ix.mul(self._index(stop), block), self.axis.extent)
        return tl.Loop(self.axis, tl.Span(*ends, block), tuple(tl.needed_for(needed, new.body)), carries=carries)
