"""Writes reductions and scans: within one block, and over the turns of a loop.

In a loop, each position of a block keeps a partial result of its own, so that threads meet only once, after the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from refcompiler.backends.triton import spelling
from refcompiler.backends.triton.expressions import Body, Code, ExpressionWriter, Lane, Space, call, lanes_of
from refcompiler.backends.triton.target import WORD_DTYPES
from refcompiler.ir import expr as ex
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import Expr, Var, op
from refcompiler.ir.kernel import Accumulate, Fold
from refcompiler.ir.ops import dtype_name

Lanes = frozenset[Lane]


class Partial(NamedTuple):
    """What each position of a block has folded over the turns of a loop."""

    values: list[Code]
    lost: list[Code | None]  # for each that is a long sum, what its roundings have lost


class Folds:
    def __init__(self, body: Body) -> None:
        self.body = body

    def evaluate(self, expr: Expr, variables: dict[Expr, Code] | None = None) -> Code:
        return ExpressionWriter(self.body, Space(), variables or {}).value(expr)

    def padded(self, combiner: Combiner, state: Sequence[Code], space: Space, folded: Lane) -> list[Code]:
        """The state as whole blocks, with the identity past the end of the lane that is folded."""
        blocks = []
        for part, identity in zip(state, combiner.identity, strict=True):
            if folded.mask:
                assert isinstance(identity, ex.Const)
                filler = None if not part.lanes else spelling.literal(identity)
                text = f"tl.where({folded.mask}, {part.text}, {filler or self.evaluate(identity).text})"
                part = Code(text, part.lanes | {folded})
            blocks.append(self.body.assign(*self.body.broadcast(part, frozenset(space.lanes))))
        return blocks

    def carried(self, combiner: Combiner, lanes: Lanes, stem: str, place: Lanes) -> list[Code]:
        """Variables that start as the identity, in the loops over the lanes of `place` and before all others."""
        variables = [Code(self.body.fresh(f"{combiner.name}_{stem}"), lanes) for _ in combiner.dtypes]
        for variable, identity in zip(variables, combiner.identity, strict=True):
            self.body.write(f"{variable.text} = {self.body.broadcast(self.evaluate(identity), lanes).text}", place)
        return variables

    def combine(self, combiner: Combiner, into: Sequence[Code], a: Sequence[Code], b: Sequence[Code]) -> None:
        if combiner.op:
            combined = spelling.operation(combiner.op, combiner.dtypes[0], [a[0].text, b[0].text], self.body.target)
        else:
            combined = call(self.function_of(combiner), *a, *b)
        self.body.write(f"{', '.join(code.text for code in into)} = {combined}", lanes_of([*into, *a, *b]))

    def combined(self, combiner: Combiner, a: Sequence[Code], b: Sequence[Code]) -> list[Code]:
        results = [Code(self.body.fresh(), lanes_of([*a, *b])) for _ in a]
        self.combine(combiner, results, a, b)
        return results

    def function_of(self, combiner: Combiner) -> str:
        name = "_".join(["combine", combiner.name, *map(dtype_name, combiner.dtypes)])
        a, b = ([Var(f"{side}{k}", dtype) for k, dtype in enumerate(combiner.dtypes)] for side in "ab")
        self.body.define_function(name, a + b, combiner.combine(a, b))
        return name

    # Over the turns of a loop

    def accumulate(self, fold: Fold | Accumulate, state: Sequence[Code], place: Lanes, is_long: bool) -> Partial:
        """Adds this turn's padded state to the partial results, which start before the loops outside `place`."""
        combiner = fold.combiner
        if combiner.name == "sum":
            return self._running_sum(combiner, state[0], place, is_long)
        if combiner.name == "moments" and fold.state[1:] == tuple(ex.const(k, combiner.dtypes[0]) for k in (0, 1)):
            return self._running_moments(combiner, state, place, is_long)
        partial = self.carried(combiner, state[0].lanes, "partial", place)
        self.combine(combiner, partial, partial, state)
        return Partial(partial, [None] * len(partial))

    def _running_sum(self, combiner: Combiner, term: Code, place: Lanes, is_long: bool) -> Partial:
        """The error of a sum in order grows with its length. So a long one also adds up what each addition rounds
        away, which is exact while the sum so far is the larger operand (Dekker's Fast2Sum)."""
        (total,) = self.carried(combiner, term.lanes, "partial", place)
        if not is_long or not combiner.dtypes[0].is_floating_point:
            self.combine(combiner, [total], [total], [term])
            return Partial([total], [None])
        (lost,), rounded = self.carried(combiner, term.lanes, "lost", place), self.body.fresh("rounded")
        self.body.write(f"{rounded} = {total.text} + {term.text}", term.lanes)
        self.body.write(f"{lost.text} += ({total.text} - {rounded}) + {term.text}", term.lanes)
        self.body.write(f"{total.text} = {rounded}", term.lanes)
        return Partial([total], [lost])

    def _running_moments(self, combiner: Combiner, state: Sequence[Code], place: Lanes, is_long: bool) -> Partial:
        """Where each term is one value, every position has met as many as the loop has had turns: only the last turns
        are masked. So the one division of the combiner is the same for the whole block."""
        (value, _, counts), body, dtype = state, self.body, combiner.dtypes[0]
        lanes, plain = value.lanes, Combiner("sum", (dtype,))
        turns, (met,) = Code(body.fresh("turns"), lanes), self.carried(plain, lanes, "count", place)
        body.write(f"{turns.text} = {self.evaluate(ex.const(0, dtype)).text}", place)
        # The sum is updated first, so it has this turn's value: gap = value * (turns + 1) - sum.
        sums = self._running_sum(plain, value, place, is_long)
        x, total, before, count = (Var(name, dtype) for name in ("value", "sum", "turns", "count"))
        zero, one = ex.const(0, dtype), ex.const(1, dtype)
        now = op("add", before, one)
        gap = op("fma", x, now, op("neg", total))
        weight = op("where", op("eq", before, zero), zero, op("div", one, op("mul", before, now)))
        spread = op("mul", op("mul", gap, op("mul", weight, count)), gap)  # the count is 0 where the turn is masked
        term = self.evaluate(spread, {x: value, total: sums.values[0], before: turns, count: counts})
        squares = self._running_sum(plain, term, place, is_long)
        self.combine(plain, [met], [met], [counts])
        body.write(f"{turns.text} += 1", lanes)
        return Partial([*sums.values, *squares.values, met], [*sums.lost, *squares.lost, None])

    def finished(self, partial: Partial, place: Lanes) -> list[Code]:
        """After the loop. What was lost beside an infinity is NaN, and is left out."""
        results = []
        for value, lost in zip(*partial, strict=True):
            if lost is not None:
                kept = f'tl.where(tl.abs({lost.text}) < float("inf"), {lost.text}, 0.0)'
                self.body.write(f"{value.text} += {kept}", place)
            results.append(value)
        return results

    # Within a block

    def _across(self, text: str, names: Sequence[str], lanes: Lanes, place: Lanes) -> list[Code]:
        results = [Code(self.body.fresh(name), lanes) for name in names]
        self.body.write(f"{', '.join(code.text for code in results)} = {text}", place)
        return results

    def reduce(
        self, combiner: Combiner, state: Sequence[Code], names: Sequence[str], dimension: int, left: Lanes
    ) -> list[Code]:
        if combiner.name in ("softmax", "moments"):
            return self._reduce_in_two_steps(combiner, state, names, dimension, left)
        if combiner.name == "sum" and combiner.dtypes[0] in WORD_DTYPES:
            text = call("tl.sum", state[0], str(dimension), "keep_dims=True")
        else:  # tl.max would drop NaN, and tl.sum would widen a narrow integer
            text = call("tl.reduce", _packed(state), str(dimension), self.function_of(combiner), "keep_dims=True")
        return self._across(text, names, left, state[0].lanes)

    def _reduce_in_two_steps(
        self, combiner: Combiner, state: Sequence[Code], names: Sequence[str], dimension: int, left: Lanes
    ) -> list[Code]:
        """These combiners pay an exponential or a division each time that two states meet. With a whole block at hand,
        it is cheaper to find the maximum or the mean first, and to bring each state to that once."""
        dtype = combiner.dtypes[0]
        parts = [Var(f"part{k}", dtype) for k in range(len(state))]
        known: dict[Expr, Code] = dict(zip(parts, state, strict=True))

        def over_block(how: str, expr: Expr, number: int) -> Var:
            block, result = self.evaluate(expr, known), Var(f"result{number}", dtype)
            (known[result],) = self.reduce(Combiner(how, (dtype,)), [block], [names[number]], dimension, left)
            return result

        zero, one = ex.const(0, dtype), ex.const(1, dtype)
        if combiner.name == "softmax":
            top = over_block("max", parts[0], 0)
            scale = op("where", op("eq", parts[0], top), one, op("exp", op("sub", parts[0], top)))
            return [known[top], known[over_block("sum", op("mul", parts[1], scale), 1)]]
        total, count = over_block("sum", parts[0], 0), over_block("sum", parts[2], 2)
        gap = op("sub", parts[0], op("mul", parts[2], op("div", total, count)))
        between = op("where", op("eq", parts[2], zero), zero, op("mul", op("div", gap, parts[2]), gap))
        return [known[total], known[over_block("sum", op("add", parts[1], between), 1)], known[count]]

    def scan(self, fold: Fold, state: Sequence[Code], rows: Lanes, looped: bool) -> list[Code]:
        combiner, lanes, names = fold.combiner, state[0].lanes, [var.name for var in fold.vars]
        text = call("tl.associative_scan", _packed(state), "1", self.function_of(combiner))
        so_far = self._across(text, names, lanes, lanes)
        if looped:
            carry = self.carried(combiner, rows, "carry", rows)
            self.combine(combiner, so_far, carry, so_far)
            totals = self.reduce(combiner, state, [f"{name}_block" for name in names], 1, rows)
            self.combine(combiner, carry, carry, [Code(total.text, lanes) for total in totals])
        return so_far


def _packed(state: Sequence[Code]) -> str:
    return state[0].text if len(state) == 1 else call("", *state)
