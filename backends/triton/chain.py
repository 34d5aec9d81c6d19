"""Writes a kernel whose Dots fill scratch arrays, as those of attention do, with no scratch at all.

A program owns YBLOCK rows. A narrow array, such as a head of the result, is held in registers. A wide one exists a
block of columns at a time, and each loop that needs it computes it again. So that there are few such loops, sums of
exp(x - shift) run in the loop that finds the maximum of x: they are kept relative to the maximum so far.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from refcompiler.backends.triton.expressions import Code, Lane, Space, call
from refcompiler.backends.triton.function import with_lane
from refcompiler.backends.triton.product import DotWriter, matrix_dtype
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import power_of_two
from refcompiler.ir import blocks
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index
from refcompiler.ir.program import NARROW

_SMALLEST_BLOCK = 16  # that tl.dot takes
_WEIGHT = ex.Var("weight", torch.float32)  # exp(x - the maximum so far)


@dataclass(frozen=True, eq=False)
class _Work:
    """A statement with its arrays written out, over one axis or none. A Dot's left operand runs along that axis too."""

    statement: kn.Statement
    extent: Index | None
    is_windowed: bool = False
    top: kn.Fold | None = None  # the maximum that it is relative to

    @property
    def results(self) -> tuple[ex.Var | ex.Value, ...]:
        s = self.statement
        return (
            s.vars
            if isinstance(s, kn.Fold)
            else (s.var,)
            if isinstance(s, kn.Let)
            else (s.result,)
            if isinstance(s, kn.Dot)
            else ()
        )


def _relative(term: ex.Expr, x: ex.Expr, column: ix.Symbol) -> tuple[ex.Expr, ex.Expr, ex.Expr] | None:
    """For a term that is exp(x - shift) times a row's factor: the same in terms of the weight, shift and factor."""
    match term:
        case ex.Op("exp", (ex.Op("sub", (same, shift)),)) if same is x and column not in shift.symbols:
            return _WEIGHT, shift, ex.const(1, term.dtype)
        case ex.Op("mul", (inner, factor)) if column not in factor.symbols and (found := _relative(inner, x, column)):
            return (*found[:2], ex.op("mul", found[2], factor)) if found[0] is _WEIGHT else None
        case ex.Cast(ex.Cast(ex.Op("exp") as inner, half)) if found := _relative(inner, x, column):
            return ex.cast(ex.cast(_WEIGHT, half), term.dtype), *found[1:]
    return None


def _tiles(held: float) -> list[dict[str, int]]:
    """`held` is how many registers a row takes."""
    sizes = [(128, 64, 8), (64, 64, 4), (64, 32, 4), (128, 32, 8), (32, 32, 4), (32, 16, 8), (16, 16, 8)]
    first = 1 if held <= 128 else 2 if held <= 200 else 4 if held <= 400 else 5 if held <= 800 else 6
    ordered = [sizes[first], *(size for k, size in enumerate(sizes) if k != first and first - 2 < k < first + 3)]
    return [{"YBLOCK": y, "RBLOCK": r, "num_warps": warps, "num_stages": 2} for y, r, warps in ordered]


class ChainWriter(DotWriter):
    def __init__(self, kernel: kn.Kernel, target: Target, parameters: Sequence[str], arguments: Mapping[ex.Expr, Code]):
        self.column, self.window = ix.axis(len(kernel.outer)), blocks.find_window(kernel, checks=False)
        self.dots: dict[ex.Value, tuple[kn.Dot, Index, Index]] = {}  # with their columns and depth
        self.factors: dict[ex.Value, ex.Expr] = {}  # what finishes the sums that were relative to a maximum
        self.arrays: dict[tuple[ex.Value, Lane], Code] = {}
        self.narrow: dict[Index, Lane | None] = {}
        self.pending = self._written_out(kernel)
        registers = 0.0
        for dot, columns, depth in self.dots.values():
            is_half = matrix_dtype(*dot.exprs) != torch.float32
            registers += power_of_two(columns) * (1 if is_half else 1.5) if columns in self.narrow else 0
            registers += power_of_two(depth) * (0.5 if is_half else 2) if depth in self.narrow else 0
        super().__init__(kernel, target, _tiles(registers), parameters, arguments)
        self.span = "0", ""

    def _written_out(self, kernel: kn.Kernel) -> list[_Work]:
        expand, found = blocks.Expander(kernel), list[_Work]()
        for phase in kernel.phases:
            is_windowed, extent = bool(self.window and phase in self.window.phases), (None, *phase.inner)[-1]
            for s in phase.statements:
                if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
                    left = ex.Rewriter({ix.axis(len(kernel.outer) + 1): self.column})(expand(s.left))
                    s, (columns, depth) = replace(s, left=left), phase.inner
                    self.dots[s.result] = s, columns, depth  # type: ignore[index]
                    is_second = any(load.value in self.dots for load in ex.loads([left])) and ix.proves_le(
                        columns, NARROW
                    )
                    self.narrow[columns if is_second or not ix.proves_le(depth, NARROW) else depth] = None
                elif isinstance(s, kn.Fold):
                    s = replace(s, state=tuple(map(expand, s.state)))
                elif isinstance(s, kn.Store) and s.buffer not in kernel.scratch:
                    s = replace(s, value=expand(s.value))
                elif phase.inner:
                    continue
                found.append(_Work(s, extent, is_windowed))
        found = [work for work in found if not (isinstance(work.statement, kn.Dot) and work.extent in self.narrow)]
        return self._made_relative(found)

    def _made_relative(self, works: list[_Work]) -> list[_Work]:
        found: list[_Work] = []
        for work in works:
            s = work.statement
            if isinstance(s, kn.Fold) and s.combiner.name == "softmax" and work.extent not in self.narrow:
                peak, kind = kn.Fold(s.vars[:1], Combiner("max", (torch.float32,)), s.state[:1]), (torch.float32,)
                if s.vars[0].dtype == torch.float32 and s.state[1] is ex.const(1, torch.float32):
                    total = kn.Fold(s.vars[1:], Combiner("sum", kind), (_WEIGHT,))
                    found += [replace(work, statement=peak), replace(work, statement=total, top=peak)]
                    continue
            is_sum = isinstance(s, kn.Dot) or (isinstance(s, kn.Fold) and s.combiner.name == "sum")
            for top in (each.statement for each in found if is_sum and each.extent == work.extent not in self.narrow):
                if not isinstance(top, kn.Fold) or top.combiner.name != "max" or top.vars[0].dtype != torch.float32:
                    continue
                if relative := _relative(s.exprs[0], top.state[0], self.column):
                    term, shift, factor = relative
                    factor = ex.op("mul", ex.op("exp", ex.op("sub", top.vars[0], shift)), factor)
                    if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
                        self.factors[s.result] = factor
                        found.append(replace(work, statement=replace(s, left=term), top=top))
                    elif isinstance(s, kn.Fold):
                        raw = ex.Var(f"{s.vars[0].name}_relative", torch.float32)
                        found.append(replace(work, statement=replace(s, vars=(raw,), state=(term,)), top=top))
                        found.append(_Work(kn.Let(s.vars[0], ex.op("mul", raw, factor)), None))
                    break
            else:
                found.append(work)
        return found

    def _needs(self, exprs: Sequence[ex.Expr]) -> set[ex.Var | ex.Value]:
        found: set[ex.Var | ex.Value] = {node for node in ex.walk(exprs) if isinstance(node, ex.Var)}
        for array in (load.value for load in ex.loads(exprs) if load.value in self.dots):
            dot, _, depth = self.dots[array]
            found |= {array} | self._needs([dot.left] if depth in self.narrow else [])
            found |= self._needs([self.factors[array]] if array in self.factors else [])
        return found

    def phases(self) -> None:
        for extent in self.narrow:
            block = max(power_of_two(extent), _SMALLEST_BLOCK)
            lane = self.narrow[extent] = self.new_lanes(str(block), masked=block != extent)
            self.define_lanes(lane, None, extent)
        if self.window:
            self._find_window(self.window)
        while self.pending:
            first, later = self.pending[0], {result for work in self.pending for result in work.results}
            if first.extent is None:
                self._bind_arrays(first.statement.exprs, None)
                self.phase(kn.Phase((), (self.pending.pop(0).statement,)))
                continue
            ready = [work for work in self.pending if later.isdisjoint(self._needs(work.statement.exprs))]
            together = [work for work in ready if work.extent == first.extent and not work.top]
            together += [work for work in ready if any(work.top is each.statement for each in together)]
            self.pending = [work for work in self.pending if work not in together]
            self._sweep(together, first.extent)

    def _space(self, lane: Lane, extent: Index) -> Space:
        return with_lane(self.rows, lane, [len(self._kernel.outer)], (extent,))

    def _bind_arrays(self, exprs: Sequence[ex.Expr], lane: Lane | None) -> None:
        loads = [load for load in ex.loads(exprs) if load.value in self.dots]
        self._bound.update({load: self._array(load.value, lane) for load in loads if lane})

    def _array(self, array: ex.Value, lane: Lane) -> Code:
        dot, _, depth = self.dots[array]
        if (array, lane) not in self.arrays:
            left, right = self._operands(dot, lane, self.narrow[depth])  # type: ignore[arg-type]
            text = self.dot_text(left, right, matrix_dtype(*dot.exprs))
            self.arrays[array, lane] = self.body.assign(text, frozenset({self.row_lane, lane}), "scores")
        sums = self.arrays[array, lane]
        if array not in self.factors:
            return sums
        return self.body.assign(
            f"{sums.text} * {self.expressions(self.rows).value(self.factors[array]).text}", sums.lanes
        )

    def _operands(self, dot: kn.Dot, columns: Lane, depth: Lane) -> tuple[Code, Code]:
        _, width, length = self.dots[dot.result]  # type: ignore[index]
        dtype, down = matrix_dtype(*dot.exprs), self._upright[depth]
        self._bind_arrays([dot.left], depth)
        left = self.tile(dot.left, dtype, self._space(depth, length), depth, self.row_lane)
        space = with_lane(self._space(columns, width), down, [len(self._kernel.outer) + 1], (length,))
        return left, self.tile(dot.right, dtype, space, down, columns)

    def _sweep(self, works: list[_Work], extent: Index) -> None:
        """One pass along an axis."""
        held, body, here = self.narrow.get(extent), self.body, frozenset({self.row_lane})
        span = self.span if all(work.is_windowed for work in works) else ("0", "")
        tops, partials = {work.top: None for work in works if work.top}, dict[kn.Fold, list[Code]]()
        with nullcontext(held) if held else self.steps(extent, *span) as lane:
            space, inside, rescaled = self._space(lane, extent), frozenset({lane}), dict[kn.Fold, tuple[Code, Code]]()
            stores: list[tuple[kn.Store, Code]] = []
            for work in works:
                s, writer = work.statement, self.expressions(space)
                if work.top:
                    self._bound[_WEIGHT], correction = rescaled[work.top]
                if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
                    columns = self.narrow[self.dots[s.result][1]]
                    assert columns is not None
                    sums = self.arrays[s.result, columns] = self.zeros("sums", columns)
                    left, right = self._operands(s, columns, lane)
                    start = Code(f"{sums.text} * {correction.text}") if work.top else sums
                    body.write(f"{sums.text} = {self.dot_text(left, right, matrix_dtype(*s.exprs), start)}", inside)
                    continue
                self._bind_arrays(s.exprs, lane)
                codes = [writer.value(x) for x in s.exprs]
                if isinstance(s, kn.Store):
                    stores.append((s, codes[0]))
                elif isinstance(s, kn.Fold):
                    state = self._padded(s, codes, space)
                    if s in tops:
                        rescaled[s] = self._running_maximum(s, state[0], lane)
                    elif work.top:
                        (total,) = self._carried(s.combiner, here, "so_far", frozenset())
                        added = call("tl.sum", state[0], "1", "keep_dims=True")
                        body.write(f"{total.text} = {total.text} * {correction.text} + {added}", inside)
                        self._bound[s.vars[0]] = total
                    else:
                        partials[s] = state if held else self._accumulate(s, state, frozenset())
            self._store(stores, self.expressions(space), (), frozenset(space.lanes))
        for fold, state in partials.items():
            totals = self._reduce(fold.combiner, state, [var.name for var in fold.vars], 1, here)
            self._bound.update(zip(fold.vars, totals, strict=True))

    def _running_maximum(self, fold: kn.Fold, x: Code, lane: Lane) -> tuple[Code, Code]:
        """Returns the weights of this block, and what brings earlier sums up to date."""
        here, inside = frozenset({self.row_lane}), frozenset({self.row_lane, lane})
        (top,) = self._carried(fold.combiner, here, "so_far", frozenset())
        (new,) = self._reduce(fold.combiner, [x], ["top"], 1, inside)
        self._combine(fold.combiner, [new], [top], [new])
        old_top, new_top, term = (ex.Var(name, torch.float32) for name in ("old top", "new top", "term"))
        self._bound.update({old_top: Code(top.text, inside), new_top: new, term: x, fold.vars[0]: top})
        is_empty = ex.op("eq", new_top, ex.const(-math.inf, torch.float32))
        shift, writer = ex.op("where", is_empty, ex.const(0, torch.float32), new_top), self.expressions(self.rows)
        weights, correction = (writer.value(ex.op("exp", ex.op("sub", y, shift))) for y in (term, old_top))
        self.body.write(f"{top.text} = {new.text}", inside)
        return weights, correction

    def _find_window(self, window: blocks.Window) -> None:
        """It is never empty, so a row that is masked entirely still meets its NaN."""
        body, writer, rows, extent = self.body, self.expressions(self.rows), self.row_lane, self._size(window.extent)

        def extreme(name: str, text: str, dimension: int) -> str:
            combiner = self._combiner_function(Combiner(name, (torch.int64,)))
            return call("tl.reduce", text, str(dimension), combiner, "keep_dims=True")

        def as_scalar(block: str) -> str:
            return f"tl.sum(tl.sum({block}, 1), 0)"

        def over_rows(name: str, x: Code, idle: str) -> str:
            if rows not in x.lanes:
                return x.text
            return as_scalar(extreme(name, f"tl.where({rows.mask}, {x.text}, {idle})" if rows.mask else x.text, 0))

        bounds = over_rows("min", writer.index(window.first), extent), over_rows("max", writer.index(window.end), "0")
        low, high = (body.assign(f"tl.cast({x}, INDEX)", frozenset(), "bound").text for x in bounds)
        if window.tests:
            first, end = body.fresh("first"), body.fresh("end")
            body.write(f"{first}, {end} = tl.full([1, RBLOCK], {extent}, INDEX), tl.full([1, RBLOCK], 0, INDEX)")
            with self.steps(window.extent, f"{low} // RBLOCK * RBLOCK", high) as lane:
                writer, both = self.expressions(self._space(lane, window.extent)), frozenset({rows, lane})
                counts = body.mask(both, tuple(map(writer.value, window.tests)))
                assert counts is not None
                anywhere = body.assign(f"tl.sum({counts.text}.to(tl.int32), 0, keep_dims=True) > 0", both).text
                body.write(f"{first} = tl.where({anywhere}, tl.minimum({first}, {lane.name}), {first})", both)
                body.write(f"{end} = tl.where({anywhere}, {lane.name} + 1, {end})", both)
            low, high = as_scalar(extreme("min", first, 1)), as_scalar(extreme("max", end, 1))
        low = body.assign(f"tl.minimum({low}, {extent} - 1) // RBLOCK * RBLOCK", frozenset(), "low").text
        self.span = low, body.assign(f"tl.maximum({high}, {low} + 1)", frozenset(), "high").text
