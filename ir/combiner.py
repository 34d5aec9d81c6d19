"""Combiners: the functions that reductions and scans fold with. All but a `Recurrence` associate and commute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from refcompiler.ir.expr import Expr, Interned, Rewriter, Var, const, op
from refcompiler.ir.ops import highest, lowest

# name: (the op on numbers, the op on bools)
_SIMPLE = {"sum": ("add", "or"), "prod": ("mul", "and"), "max": ("max", "or"), "min": ("min", "and")}


@dataclass(frozen=True, eq=False)
class Combiner(Interned):
    """`name` folds a state that has one element for each of `dtypes`.

    sum, prod, max, min, logsumexp    (value,)
    argmax, argmin                    (value, position): NaN wins, and then the first position
    lastmax, lastmin                  the same, with the last position
    softmax                           (maximum, sum of exp(value - maximum))
    moments                           (sum, sum of squared deviations from the mean, count)
    """

    name: str
    dtypes: tuple[torch.dtype, ...]

    @property
    def element_dtypes(self) -> tuple[torch.dtype, ...]:
        """Of what each position adds to the state."""
        return self.dtypes

    @property
    def op(self) -> str | None:
        """The one op that combines, if there is one."""
        return _SIMPLE[self.name][self.dtypes[0] == torch.bool] if self.name in _SIMPLE else None

    @property
    def identity(self) -> tuple[Expr, ...]:
        dtype = self.dtypes[0]
        if self.name in ("sum", "prod"):
            return (const(self.name == "prod", dtype),)
        if self.name in ("softmax", "moments"):
            zero = const(0, dtype)
            return (const(lowest(dtype), dtype), zero) if self.name == "softmax" else (zero, zero, zero)
        value = const(highest(dtype) if self.name.endswith("min") else lowest(dtype), dtype)
        if len(self.dtypes) == 1:
            return (value,)
        return value, const(highest(self.dtypes[1]) if self.name.startswith("arg") else -1, self.dtypes[1])

    def combine(self, a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
        if self.op:
            return (op(self.op, a[0], b[0]),)
        if self.name in ("softmax", "moments"):
            return (_softmax if self.name == "softmax" else _moments)(a, b)
        x, y = a[0], b[0]
        if self.name == "logsumexp":
            high, low = op("max", x, y), op("min", x, y)
            total = op("add", high, op("log1p", op("exp", op("sub", low, high))))
            same_infinity = op("and", op("eq", x, y), op("eq", op("abs", x), const(float("inf"), x.dtype)))
            return (op("where", same_infinity, x, total),)
        better = op("lt", y, x) if self.name.endswith("max") else op("lt", x, y)
        tie = op("eq", x, y)
        if x.dtype.is_floating_point:
            better = op("or", better, op("and", op("ne", x, x), op("eq", y, y)))
            tie = op("or", tie, op("and", op("ne", x, x), op("ne", y, y)))
        preferred = op("lt", a[1], b[1]) if self.name.startswith("arg") else op("lt", b[1], a[1])
        keep = op("or", better, op("and", tie, preferred))
        return op("where", keep, x, y), op("where", keep, a[1], b[1])

    def extend(self, a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
        """`combine`, where `b` is one element whose position follows all of `a`'s. A tie then needs no test."""
        if self.name not in ("argmax", "argmin"):
            return self.combine(a, b)
        x, y = a[0], b[0]
        keep = op("le", y, x) if self.name == "argmax" else op("le", x, y)
        keep = op("or", keep, op("ne", x, x)) if x.dtype.is_floating_point else keep
        keep = op("and", keep, op("ne", a[1], self.identity[1]))
        return op("where", keep, x, y), op("where", keep, a[1], b[1])


@dataclass(frozen=True, eq=False)
class Recurrence(Combiner):
    """The step of a loop, as the combiner of a scan. It takes the elements one at a time and in order.

    An element is the initial state, whether it is the first, and then the `inputs`. The new state is `update`, which is
    written in those variables and the `previous` ones. What the state has beyond these is only an output.
    """

    previous: tuple[Var, ...]
    inputs: tuple[Var, ...]
    update: tuple[Expr, ...]

    @property
    def element_dtypes(self) -> tuple[torch.dtype, ...]:
        return *(var.dtype for var in self.previous), torch.bool, *(var.dtype for var in self.inputs)

    @property
    def identity(self) -> tuple[Expr, ...]:
        """Any state will do, since the first element brings its own."""
        return tuple(const(0, dtype) for dtype in self.dtypes)

    def combine(self, a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
        is_first, *inputs = b[len(self.previous) :]
        known: dict[Expr, Expr] = {var: op("where", is_first, b[k], a[k]) for k, var in enumerate(self.previous)}
        return tuple(map(Rewriter(known=known | dict(zip(self.inputs, inputs, strict=True))), self.update))


def _softmax(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
    """The sum with the smaller maximum is scaled down to the other. Equal maxima may be infinite."""
    (x, x_sum), (y, y_sum) = a, b
    scale = op("where", op("eq", x, y), const(1, x.dtype), op("exp", op("neg", op("abs", op("sub", x, y)))))
    rises = op("lt", x, y)
    return op("max", x, y), op("fma", op("where", rises, x_sum, y_sum), scale, op("where", rises, y_sum, x_sum))


def _moments(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
    """The pairwise update of Youngs and Cramer, whose first element is a plain sum."""
    (x, x_squares, m), (y, y_squares, n) = a, b
    count, pairs, zero = op("add", m, n), op("mul", m, n), const(0, x.dtype)
    gap = op("sub", op("mul", y, m), op("mul", x, n))
    between = op("where", op("eq", pairs, zero), zero, op("mul", op("div", gap, op("mul", pairs, count)), gap))
    return op("add", x, y), op("add", op("add", x_squares, y_squares), between), count
