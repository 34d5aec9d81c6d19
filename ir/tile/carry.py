"""Makes the state of reductions explicit: one that runs across a loop becomes a carry, and a reduction of each block.

    for r < 5000 by 1024:                             for r < 5000 by 1024, carrying top = -inf:
        top = max over r, across r, of x      ->          top_block = max over r of x
                                                          next top = max(top, top_block)

A device may first do this to some reductions in a way of its own, by giving `carry_with` another rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder


class Accumulation(NamedTuple):
    """What stands for one reduction: statements in its place, the state that they carry, and what follows the loops."""

    inside: Sequence[tl.Statement]
    carries: Sequence[tl.Carry]
    after: Sequence[tl.Statement] = ()


Rule = Callable[[Builder, tl.Reduce | tl.Dot], Accumulation | None]


def carry(function: tl.Function) -> tl.Function:
    return carry_with(by_blocks, function)


def by_blocks(b: Builder, s: tl.Reduce | tl.Dot) -> Accumulation:
    if isinstance(s, tl.Dot):
        new = b.like(s.var, "new")
        return Accumulation([replace(s, var=new, addend=s.var, across=())], [tl.Carry(s.var, zero(s.var), new)])
    combiner, in_block = s.combiner, replace(s, across=())
    totals = s.vars
    inside: list[tl.Statement] = []
    if s.running:
        # A scan of this block starts from the total of all the blocks before it.
        totals = tuple(b.tile(f"{var.name}_before", var.dtype, var.axes - {s.axis.symbol}) for var in s.vars)
        scanned = tuple(b.like(var, "within") for var in s.vars)
        inside += [replace(in_block, vars=scanned), *map(tl.Let, s.vars, combiner.combine(totals, scanned))]
    parts = tuple(b.like(total, "block") for total in totals)
    inside.append(replace(in_block, vars=parts, running=False))
    return Accumulation(inside, list(map(tl.Carry, totals, combiner.identity, combiner.combine(totals, parts))))


def zero(like: ex.Expr) -> ex.Expr:
    return ex.const(0, like.dtype)


def carry_with(rule: Rule, function: tl.Function) -> tl.Function:
    if not any(isinstance(s, tl.Reduce | tl.Dot) and s.across for s in tl.walk(function.body)):
        return function
    b = Builder(function)
    return b.finish(_carried(b, rule, function.body, []))


def _carried(
    b: Builder, rule: Rule, body: tl.Body, pending: list[tuple[tuple[tl.Axis, ...], Accumulation]]
) -> Iterator[tl.Statement]:
    """Adds to `pending` what the loop around this body must carry, with the loops that it has yet to cross."""
    for s in body:
        if isinstance(s, tl.Reduce | tl.Dot) and s.across and (accumulation := rule(b, s)):
            pending.append((s.across, accumulation))
            yield from accumulation.inside
        elif isinstance(s, tl.Loop):
            own: list[tuple[tuple[tl.Axis, ...], Accumulation]] = []
            inner, carries, after = tuple(_carried(b, rule, s.body, own)), list(s.carries), list[tl.Statement]()
            for across, accumulation in own:
                if len(across) == 1:
                    carries += accumulation.carries
                    after += accumulation.after
                    continue
                # This loop gets variables of its own, which start from those of the loop around it.
                outer = accumulation.carries
                renamed = {each.var: b.like(each.var, "inner") for each in outer}
                rewrite = ex.Rewriter(known=renamed)  # type: ignore[arg-type]
                inner = tuple(each.rewritten(rewrite) for each in inner)
                carries += [tl.Carry(renamed[each.var], each.var, rewrite(each.next)) for each in outer]
                passed_on = [each._replace(next=renamed[each.var]) for each in outer]
                pending.append((across[:-1], accumulation._replace(carries=passed_on)))
            yield replace(s, body=inner, carries=tuple(carries))
            yield from after
        else:
            yield s.with_body(_carried(b, rule, s.body, pending)) if isinstance(s, tl.Compound) else s
