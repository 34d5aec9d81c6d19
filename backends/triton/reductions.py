"""The passes that fit reductions to a GPU, where the threads of a program should meet as seldom as can be."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from refcompiler.backends.triton.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import op
from refcompiler.ir.ops import HALVES
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.carry import Accumulation, carry_with, zero
from refcompiler.ir.tile.config import tuned


def defer_reductions(function: tl.Function) -> tl.Function:
    """Each position of a block keeps a partial result of its own, and they are combined once, after the loop.

    for r < n by 1024:                                 for r < n by 1024, carrying partial = 0:
        total = sum over r, across r, of x      ->         next partial = partial + where(r_mask, x, 0)
                                                       total = sum over r of partial
    """
    return carry_with(_by_positions, function)


def _by_positions(b: Builder, s: tl.Reduce | tl.Dot) -> Accumulation | None:
    if not isinstance(s, tl.Reduce) or s.running:
        return None
    combiner, partials = s.combiner, _Partials(b, s)
    state = [op("where", s.axis.inside, x, idle) for x, idle in zip(s.state, combiner.identity, strict=True)]
    if combiner.name == "sum":
        results = [partials.sum(state[0])[1]]
    elif combiner.name == "moments" and s.state[1:] == tuple(ex.const(k, combiner.dtypes[0]) for k in (0, 1)):
        results = partials.moments(state[0], state[2])
    else:
        results = [partials.new("partial", dtype) for dtype in combiner.dtypes]
        partials.carries += map(tl.Carry, results, combiner.identity, combiner.combine(results, state))  # type: ignore[arg-type]
    return Accumulation([], partials.carries, [replace(s, state=tuple(results), across=())])


class _Partials:
    def __init__(self, b: Builder, s: tl.Reduce) -> None:
        self.b, self.s, self.carries = b, s, list[tl.Carry]()

    def new(self, role: str, dtype: torch.dtype) -> tl.Tile:
        return self.b.tile(f"{self.s.combiner.name}_{role}", dtype, {*self.s.vars[0].axes, self.s.axis.symbol})

    def _is_long(self) -> bool:
        """Whether a position may meet so many terms that their sum must be compensated."""
        kernel, s = self.b.kernel, self.s
        read = [buffer for buffer in kernel.buffers if buffer in kernel.read]
        largest = max(read, key=lambda buffer: ix.estimate(buffer.numel, kernel.hints), default=None)
        most = TUNING.most_plain_terms_of_halves if largest and largest.dtype in HALVES else TUNING.most_plain_terms
        length = ix.mul(*(axis.extent for axis in s.across))
        if s.axis.symbol not in s.vars[0].axes and s.across[0].name == "x":  # each program has a part of the rows
            length = ix.ceildiv(length, kernel.splits)
        block = ix.substitute(s.axis.block, {tuned(name): size for name, size in self.b.config.sizes.items()})
        return not kernel.dots and not ix.proves_le(length, most * block)

    def sum(self, term: ex.Expr, role: str = "partial") -> tuple[ex.Expr, ex.Expr]:
        """The sum with this iteration's term, and the sum after the loop.

        The error of a sum in order grows with its length. So a long one also adds up what each addition rounds away,
        which is exact while the sum so far is the larger operand (Dekker's Fast2Sum).
        """
        total = self.new(role, term.dtype)
        rounded = op("add", total, term)
        self.carries.append(tl.Carry(total, zero(term), rounded))
        if not term.dtype.is_floating_point or not self._is_long():
            return rounded, total
        lost = self.new("lost", term.dtype)
        self.carries.append(tl.Carry(lost, zero(term), op("add", lost, op("add", op("sub", total, rounded), term))))
        is_finite = op("lt", op("abs", lost), ex.const(math.inf, term.dtype))  # beside an infinity, it is NaN
        return rounded, op("add", total, op("where", is_finite, lost, zero(term)))

    def moments(self, x: ex.Expr, count: ex.Expr) -> list[ex.Expr]:
        """Where each term is one value, every position has met as many as the loop has had iterations, since only the
        last ones are masked. So the one division of the combiner is the same for the whole block."""
        before, met, one = self.b.tile("turns", x.dtype), self.new("count", x.dtype), ex.const(1, x.dtype)
        now = op("add", before, one)
        self.carries += [tl.Carry(before, zero(x), now), tl.Carry(met, zero(x), op("add", met, count))]
        with_this, total = self.sum(x)
        gap = op("fma", x, now, op("neg", with_this))
        weight = op("where", op("eq", before, zero(x)), zero(x), op("div", one, op("mul", before, now)))
        spread = op("mul", op("mul", gap, op("mul", weight, count)), gap)  # the count is 0 at a masked position
        return [total, self.sum(spread, "squares")[1], met]


def reduce_in_two_steps(function: tl.Function) -> tl.Function:
    """The combiners of softmax and of variance pay an exponential or a division each time that two states meet. With a
    whole block at hand, it is cheaper to find the maximum or the mean first, and to bring each state to that once.

    top, total = softmax over r of m, s      ->      top = max over r of m;  total = sum over r of s * exp(m - top)
    """

    def is_costly(s: tl.Statement) -> bool:
        return isinstance(s, tl.Reduce) and s.combiner.name in ("softmax", "moments") and not s.running

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            yield from _in_two_steps(s) if isinstance(s, tl.Reduce) and is_costly(s) else [s]

    if not any(map(is_costly, tl.walk(function.body))):
        return function
    return replace(function, body=tl.each_body(function.body, in_body))


def _in_two_steps(s: tl.Reduce) -> list[tl.Statement]:
    def plain(how: str, var: tl.Tile, value: ex.Expr) -> tl.Reduce:
        return tl.Reduce((var,), Combiner(how, (var.dtype,)), (value,), s.axis)

    if s.combiner.name == "softmax":
        (top, total), (own_top, own_total) = s.vars, s.state
        scale = op("where", op("eq", own_top, top), ex.const(1, top.dtype), op("exp", op("sub", own_top, top)))
        return [plain("max", top, own_top), plain("sum", total, op("mul", own_total, scale))]
    (total, squares, count), (own_total, own_squares, own_count) = s.vars, s.state
    gap = op("sub", own_total, op("mul", own_count, op("div", total, count)))
    between = op("where", op("eq", own_count, zero(gap)), zero(gap), op("mul", op("div", gap, own_count), gap))
    sums = (total, own_total), (count, own_count), (squares, op("add", own_squares, between))
    return [plain("sum", var, value) for var, value in sums]
