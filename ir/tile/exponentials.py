"""The algebra behind online softmax: separates a term into what needs a row's maximum, and what can do without it.

Let `top` be the maximum of `x` along a row. If an exponent is an affine function of x, with slope `k`, then for any `m`

    exp(k*x + c)  =  exp(k*(x - m)) * exp(k*m + c)

With m as the maximum so far, the first factor can be summed before `top` is known, and never overflows where the whole
does not. With m as `top` at the end, the second factor is the user's own exponential with `top` in place of x. Nothing
here depends on how k and c are written, so a temperature, a base of 2 and a division by the row's sum all follow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir.expr import Expr, op
from refcompiler.ir.index import Symbol

Of = Callable[[Expr], Expr]


class Separated(NamedTuple):
    """term = relative(x - m) * factor, where m is the row's maximum, and the factor is the same along the row."""

    relative: Of
    growth: Of  # relative(gap + step) = relative(gap) * growth(step), which brings a sum up to a new maximum
    factor: Expr
    is_weight: bool = False  # whether `relative` is an exponential and nothing else


def separate(term: Expr, x: Expr, top: Expr, along: Symbol, is_early: Callable[[Expr], bool]) -> Separated | None:
    """`is_early` says whether a value is known before the maximum is."""

    def steady(node: Expr) -> bool:
        return along not in node.symbols

    @functools.cache
    def slope(exponent: Expr, x: Expr) -> Of | None:
        """For an exponent that is affine in x: how much it changes, given how much x does."""
        if exponent is x:
            return lambda gap: gap
        match exponent:
            case ex.Op("add" | "sub", (a, b)) if steady(b):
                return slope(a, x)
            case ex.Op("add", (a, b)) if steady(a):
                return slope(b, x)
            case ex.Op("sub", (a, b)) if steady(a):
                return slope(op("neg", b), x)
            case ex.Op("fma", (a, b, c)):
                return slope(ex.Op("add", (ex.Op("mul", (a, b)), c)), x)
            case ex.Op("neg", (a,)) if (found := slope(a, x)) is not None:
                positive = found
                return lambda gap: op("neg", positive(gap))
            case ex.Op("mul", (a, b)) if steady(a) and not steady(b):
                return slope(ex.Op("mul", (b, a)), x)
            case ex.Op("mul" | "div" as name, (a, b)) if steady(b) and is_early(b) and (inner := slope(a, x)):
                return lambda gap: op(name, inner(gap), b)
        return None

    @functools.cache  # a product may use one factor many times over
    def separated(term: Expr, x: Expr) -> Separated | None:
        match term:
            case ex.Op("exp" | "exp2" | "pow" as name, (*base, exponent)) if all(map(_is_above_one, base)):
                if (change := slope(exponent, x)) is None:
                    return None

                def weight(gap: Expr) -> Expr:
                    return op(name, *base, change(gap))

                return Separated(weight, weight, ex.Rewriter(known={x: top})(term), is_weight=True)
            case ex.Op("mul" | "div" as name, (a, b)) if steady(b) and (found := separated(a, x)):
                return found._replace(factor=op(name, found.factor, b))
            case ex.Op("mul", (a, b)) if steady(a) and not steady(b):
                return separated(ex.Op("mul", (b, a)), x)
            case ex.Op("mul", (a, b)) if (first := separated(a, x)) and (second := separated(b, x)):
                return Separated(
                    lambda gap: op("mul", first.relative(gap), second.relative(gap)),
                    lambda step: op("mul", first.growth(step), second.growth(step)),
                    op("mul", first.factor, second.factor),
                )
            case ex.Op("mul" | "div" as name, (a, b)) if is_early(b) and (found := separated(a, x)):
                relative = found.relative
                return found._replace(relative=lambda gap: op(name, relative(gap), b))
            case ex.Op("mul", (a, b)) if is_early(a) and separated(b, x):
                return separated(ex.Op("mul", (b, a)), x)
            case ex.Cast(ex.Cast(inner, narrow), wide) if inner.dtype == wide and narrow.is_floating_point:
                # A weight is rounded by the same fraction at any scale. Anything else might overflow at another.
                if (found := separated(inner, x)) and found.is_weight:
                    return Separated(lambda gap: ex.cast(ex.cast(found.relative(gap), narrow), wide), *found[1:3])
        return None

    return separated(term, x)


def _is_above_one(base: Expr) -> bool:
    return isinstance(base, ex.Const) and 1 < base.value < float("inf")
