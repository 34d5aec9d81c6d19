"""Block skipping: narrows the loops along an axis to the blocks in which a mask lets something count.

                                               end = (max over m of m) // 64 + 1
    for n < 4096 by 64:                        for attempt < 2:
        top = max of where(m >= n, ..)   ->        for n < 64*(end if attempt == 0 else 64) by 64: ...
    for n < 4096 by 64:                            for n < 64*(end if attempt == 0 else 64) by 64: ...
        out = dot of exp(..), v                    until all of top is bounded

masks.py finds the window, and what must be finite for the terms outside it to vanish. Where that turns out not to be
so, the block of rows takes every position, in a second attempt if need be. So skipping never changes an answer.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import op
from refcompiler.ir.index import Index
from refcompiler.ir.tile import masks
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder


def trim(function: tl.Function) -> tl.Function:
    if (found := window_of(function)) is None:
        return function
    rows, window = found
    if window.needs.bounded and not (function.config.packs_operands or function.kernel.maxima):
        return function  # each block of rows would have to read all that it skips
    b = Builder(function)
    trimmer = _Trimmer(b, rows.axis, window)
    is_held = any(isinstance(s, tl.Block) and s.axis == window.axis for s in tl.walk(function.body))

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            if isinstance(s, tl.Loop) and s.axis == rows.axis:
                for_batch: list[tl.Statement] = []
                are_bounded = trimmer.check_operands(for_batch)
                yield from [*for_batch, s.with_body(trimmer.narrowed(s.body, are_bounded, is_held))]
            elif not (isinstance(s, tl.Block) and s.axis == window.axis):
                yield s

    return b.finish(tl.each_body(function.body, in_body))


def window_of(function: tl.Function) -> tuple[tl.Loop, masks.Window] | None:
    """The loop over the blocks of rows, and their window."""
    dots = [s for s in tl.walk(function.body) if isinstance(s, tl.Dot) and not s.sums_rows]
    for rows, axis in dict.fromkeys((dot.rows, dot.columns) for dot in dots):
        blocking = function.config.inner.get((axis.extent,))
        if blocking and blocking.skip and not function.kernel.is_product:
            loop = next(s for s in tl.walk(function.body) if isinstance(s, tl.Loop) and s.axis == rows)
            if window := masks.find_window(loop.body, axis, rows):
                return loop, window
    return None


def _all(conditions: Sequence[ex.Expr]) -> ex.Expr:
    return functools.reduce(functools.partial(op, "and"), [ex.TRUE, *conditions])


def _adds_across_rows(s: tl.Statement) -> bool:
    return isinstance(s, tl.Update) or (isinstance(s, tl.Dot) and s.sums_rows)


def _number(value: Index) -> ex.Expr:
    return ex.index_value(value)


class _Chosen(NamedTuple):
    """The steps that a block of rows takes."""

    first: ex.Expr
    end: ex.Expr
    may_skip: ex.Expr


class _Trimmer:
    """The ends of a window are counted in steps. A compiler then sees that its positions are aligned."""

    def __init__(self, b: Builder, rows: tl.Axis, window: masks.Window) -> None:
        self.b, self.rows, self.window, self.axis = b, rows, window, window.axis
        self.step = b.config.inner[(window.axis.extent,)].skip
        self.steps = ix.ceildiv(window.axis.extent, self.step)

    def _index(self, count: ex.Expr) -> Index:
        if isinstance(count, ex.Const | ex.IndexValue):
            return ex.as_index(count)
        return ix.Indirect(count, ix.add(self.steps, 1))

    def _span(self, first: Index, end: Index) -> tl.Span:
        stop = self.axis.extent if end == self.steps else ix.minimum(ix.mul(end, self.step), self.axis.extent)
        return tl.Span(ix.mul(first, self.step), stop, self.step)

    # Finding the window

    def _ends(self, into: list[tl.Statement]) -> tuple[ex.Expr, ex.Expr]:
        b, window = self.b, self.window
        first, end = _number(0), _number(self.steps)
        if window.end != self.axis.extent:
            last = b.reduce(into, "last", "max", _number(ix.maximum(window.end, 0)), self.rows)
            end = b.let(into, "end", op("idiv", op("add", last, _number(ix.sub(self.step, 1))), _number(self.step)))
        if window.first != 0:
            start = b.reduce(into, "start", "min", _number(window.first), self.rows)
            first = b.let(into, "first", op("min", op("idiv", start, _number(self.step)), end))
        if window.tests:
            first = self._search(into, first, end, is_upwards=True)
            end = self._search(into, first, end, is_upwards=False)
        return first, end

    def _search(self, into: list[tl.Statement], first: ex.Expr, end: ex.Expr, is_upwards: bool) -> ex.Expr:
        """Moves one end of the window inwards, a step at a time, until a position counts for some row."""
        b, low, high = self.b, self._index(first), self._index(end)
        tried, edge = b.axis("tried", self.steps), b.tile("first" if is_upwards else "end", torch.int64)
        number = ix.add(low, tried.symbol) if is_upwards else ix.sub(high, ix.add(tried.symbol, 1))
        body: list[tl.Statement] = [tl.Block(self.axis, self._span(number, ix.add(number, 1)))]
        in_row = b.reduce(body, "counts", "max", _all(self.window.tests), self.axis)
        counts = b.reduce(body, "counts", "max", in_row, self.rows)
        moved = op("where", counts, edge, op("add" if is_upwards else "sub", edge, _number(1)))
        carries = (tl.Carry(edge, first if is_upwards else end, moved),)
        into.append(tl.Loop(tried, tl.Span(0, ix.sub(high, low)), tuple(body), carries=carries, until=counts))
        return edge

    # Checking what it relies on

    def check_operands(self, into: list[tl.Statement]) -> ex.Expr:
        """Whether the values that all rows share are bounded. That is found out once for a batch."""
        b, maxima = self.b, self.b.kernel.maxima
        if not self.window.needs.bounded:
            return ex.TRUE
        if maxima is None:
            return _all([self._check_operand(into, x) for x in self.window.needs.bounded])
        batch = b.axes[: ix.axis_number(self.rows.symbol)]
        count = ix.exact_div(maxima.numel, ix.mul(*(axis.extent for axis in batch)))
        part = b.axis("r", count, count)
        into.append(tl.Block(part, part.whole))
        symbols, extents = zip(*((axis.symbol, axis.extent) for axis in (*batch, part)), strict=True)
        largest = ex.Load(maxima, (ix.flatten(symbols, ix.dense_strides(extents)),))
        return b.reduce(into, "bounded", "min", masks.is_bounded(largest), part)

    def _check_operand(self, into: list[tl.Statement], operand: ex.Expr) -> ex.Expr:
        """It is read a whole line at a time, along whichever of its axes runs along memory."""
        b, addresses = self.b, [load.at[0] for load in ex.loads([operand])]
        own = [axis for axis in b.axes if axis.symbol in b.shape_of(operand)]
        own.sort(key=lambda axis: any(ix.stride_of(address, axis.symbol) == 1 for address in addresses))
        if not own:
            return b.let(into, "bounded", masks.is_bounded(operand))
        loops = [b.axis("step", axis.extent) for axis in own[:-1]]
        line, result = b.axis("r", own[-1].extent, own[-1].extent), b.tile("bounded", torch.bool)
        renamed = {old.symbol: new.symbol for old, new in zip(own, (*loops, line), strict=True)}
        state = masks.is_bounded(ex.Rewriter(renamed, b.extents)(operand))
        check: tl.Statement = tl.Reduce((result,), Combiner("min", (torch.bool,)), (state,), line, tuple(loops))
        for axis in reversed(loops):
            check = tl.Loop(axis, axis.whole, (check,))
        into += [tl.Block(line, line.whole), check]
        return result

    def _check_rows(self, into: list[tl.Statement]) -> ex.Expr:
        b, in_rows = self.b, []
        for condition in self.window.needs.of_rows:
            for axis in (axis for axis in b.axes if axis != self.rows):
                condition = b.reduce(into, "finite", "min", condition, axis)
            in_rows.append(condition)
        return b.reduce(into, "sure", "min", _all(in_rows), self.rows)

    # Narrowing the loops

    def narrowed(self, body: tl.Body, are_bounded: ex.Expr, is_held: bool) -> list[tl.Statement]:
        b, early, rest = self.b, list[tl.Statement](), list[tl.Statement]()
        for s in body:
            is_along = self.axis.symbol in s.reads or (isinstance(s, tl.Loop) and s.axis == self.axis)
            (rest if is_along or any(tl.must_follow(s, other) for other in rest) else early).append(s)
        checked = {name for name in tl.names_in(self.window.needs.of_rows) if isinstance(name, tl.Tile)}
        ends, head = self._ends(early), tl.needed_for(checked, tuple(rest))
        if not head:
            chosen = self._chosen(early, op("and", are_bounded, self._check_rows(early)), ends)
            return [*early, *self._within(rest, chosen, is_held)]
        if last := [s for s in rest if not self._is_repeatable(s)]:
            # What cannot be done twice waits until an attempt has succeeded, and so does whatever it does not need.
            needed = (name for s in last for name in s.reads if isinstance(name, tl.Tile))
            head = tl.needed_for(checked.union(needed), tuple(rest))
        else:
            head = rest
        if not all(map(self._is_repeatable, head)):
            return [*[tl.Block(self.axis, self.axis.whole)] * is_held, *body]
        attempt, inside = b.axis("attempt", 2), list[tl.Statement]()
        first, end, _ = chosen = self._chosen(
            inside, op("and", are_bounded, ex.NonNegative(ix.mul(attempt.symbol, -1))), ends
        )
        inside += self._within(head, chosen, is_held)
        is_whole = op("and", op("eq", first, _number(0)), op("eq", end, _number(self.steps)))
        if b.config.unswitches and self.window.tests:  # it may have skipped blocks between the ends too
            is_whole = op("not", chosen.may_skip)
        done = b.let(inside, "done", op("or", self._check_rows(inside), is_whole))
        if tail := [s for s in rest if s not in head]:
            inside.append(tl.If(done, tuple(self._within(tail, chosen, False))))
        return [*early, tl.Loop(attempt, attempt.whole, tuple(inside), until=done)]

    def _is_repeatable(self, statement: tl.Statement) -> bool:
        is_read = not self.b.kernel.read.isdisjoint(statement.writes)
        return not is_read and not any(map(_adds_across_rows, tl.walk([statement])))

    def _chosen(self, into: list[tl.Statement], may_skip: ex.Expr, ends: Sequence[ex.Expr]) -> _Chosen:
        whole = _number(0), _number(self.steps)
        first, end = (
            end if end is widest else self.b.let(into, stem, op("where", may_skip, end, widest))
            for stem, end, widest in zip(("low", "high"), ends, whole, strict=True)
        )
        return _Chosen(first, end, may_skip)

    def _within(self, body: Sequence[tl.Statement], chosen: _Chosen, is_held: bool) -> list[tl.Statement]:
        span = self._span(self._index(chosen.first), self._index(chosen.end))
        counts = op("or", op("not", chosen.may_skip), _all(self.window.tests)) if self.b.config.unswitches else None

        def narrow(statements: tl.Body) -> Iterator[tl.Statement]:
            for s in statements:
                yield replace(s, span=span, counts=counts) if isinstance(s, tl.Loop) and s.axis == self.axis else s

        return [*[tl.Block(self.axis, span)] * is_held, *tl.each_body(tuple(body), narrow)]
