"""The verifier of the tile IR: everything is in scope where it is used, and has the right shape and dtype."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir.errors import CompileError
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.config import tuned
from refcompiler.ir.verify import expr_problems


def verify_function(function: tl.Function, after: str) -> None:
    """`after` is the pass that made it."""
    kernel = function.kernel
    known = {*kernel.buffers, *kernel.scalars, *function.locals, *map(tuned, function.config.sizes)}
    for problem in _Verifier(function).problems(function.body, known, ()):
        raise CompileError(f"the tile IR is invalid after the pass '{after}': {problem}")


class _Verifier:
    def __init__(self, function: tl.Function) -> None:
        self.function, self.shape_of = function, Builder(function).shape_of

    def problems(self, body: tl.Body, known: set[tl.Name], loops: tuple[tl.Axis, ...]) -> Iterator[str]:
        """Adds what the body defines to `known`. `loops` are the serial ones around it."""
        for s in body:
            yield from expr_problems(ex.walk(s.exprs), len(self.function.axes))
            yield from (f"{name} is not in scope" for name in s.reads - known)
            if isinstance(s, tl.Compound):
                yield from self._compound(s, known, loops)
            else:
                yield from (f"{name} is defined twice" for name in s.writes & known if isinstance(name, tl.Tile))
                yield from self._simple(s, loops)
            if not tl.completed_by(s):
                known |= s.writes

    def _compound(self, s: tl.Compound, known: set[tl.Name], loops: tuple[tl.Axis, ...]) -> Iterator[str]:
        inside, conditions, last = known | s.declared, list(s.exprs), list[ex.Expr]()
        if isinstance(s, tl.Loop):
            if s.parallel and (loops or s.carries or s.until is not None):
                yield f"the parallel loop over {s.axis.name} depends on an order"
            for var, initial, new in s.carries:
                yield from (f"{name} is not in scope" for name in tl.names_in([initial]) - known)
                yield from self._fits(var, initial)
                yield from self._fits(var, new)
            conditions = [] if s.until is None else [s.until]
            last = [*conditions, *(carry.next for carry in s.carries)]
            loops += () if s.parallel else (s.axis,)
        if any(x.dtype != torch.bool or self.shape_of(x) for x in conditions):
            yield "a condition must be one bool for the whole block"
        yield from self.problems(s.body, inside, loops)
        yield from (f"{name} is not in scope" for name in tl.names_in(last) - inside)

    def _fits(self, var: tl.Tile, value: ex.Expr, summed: tl.Axis | None = None) -> Iterator[str]:
        if value.dtype != var.dtype:
            yield f"{var} is {var.dtype}, and is given a {value.dtype}"
        if extra := self.shape_of(value) - var.axes - {summed and summed.symbol}:
            yield f"{var} is given a value that runs along {min(map(str, extra))}, which is not one of its axes"

    def _simple(self, s: tl.Statement, loops: tuple[tl.Axis, ...]) -> Iterator[str]:
        if isinstance(s, tl.Reduce | tl.Dot) and s.across and s.across != loops[-len(s.across) :]:
            yield "a reduction must run across the innermost loops around it"
        match s:
            case tl.Let(var, value):
                yield from self._fits(var, value)
            case tl.Store(buffer, _, value) if buffer.dtype != value.dtype:
                yield f"a {value.dtype} is stored in {buffer}"
            case tl.Reduce(results, combiner, state, axis):
                if combiner.dtypes != tuple(x.dtype for x in state):
                    yield f"{combiner.name} combines {combiner.dtypes}, which its state does not have"
                for var, value in zip(results, state, strict=True):
                    yield from self._fits(var, value, axis)
            case tl.Dot(var, left, right, rows, columns, axis, twin):
                if not self.shape_of(left) <= {rows.symbol, axis.symbol}:
                    yield f"the left operand of {var} differs between columns"
                if not self.shape_of(right) <= {twin.symbol, columns.symbol}:
                    yield f"the right operand of {var} differs between rows"
                yield from () if s.addend is None else self._fits(var, s.addend)
