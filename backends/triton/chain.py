"""Writes a kernel whose Dots fill scratch arrays, as those of attention do, with no scratch at all.

A program owns YBLOCK rows. A narrow array, such as a head of the result, is held in registers. A wide one exists a
block of columns at a time: see ir/sweeps.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch

from refcompiler.backends.triton.expressions import Code, Lane, Space, call
from refcompiler.backends.triton.function import with_lane
from refcompiler.backends.triton.product import SMALLEST_BLOCK, DotWriter, matrix_dtype
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import power_of_two
from refcompiler.ir import blocks, sweeps
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index
from refcompiler.ir.program import NARROW

_TILES = [(128, 64, 8), (64, 64, 4), (64, 32, 4), (64, 16, 4), (32, 16, 8), (16, 16, 8)]  # rows, columns, warps


def _tiles(held: float, is_light: bool) -> list[dict[str, int]]:
    """`held` is how many registers a row takes. A step is light with halves and heads of up to 128.

    The default is the largest tile that builds with no spill. An H100's fastest matrix instructions need 64 rows.
    """
    limits = (128, 400, 512, 800) if is_light else (0, 128, 512, 800)
    first = 1 + sum(held > limit for limit in limits)
    sizes = [_TILES[first], _TILES[first - 1], *_TILES[first + 1 : first + 2], (32, 32, 4)]
    configs = [{"YBLOCK": y, "RBLOCK": r, "num_warps": warps, "num_stages": 2} for y, r, warps in sizes]
    smallest = {**configs[0], "YBLOCK": SMALLEST_BLOCK, "RBLOCK": SMALLEST_BLOCK, "num_stages": 1}
    return [configs[0], {**configs[0], "num_stages": 3}, *configs[1:], smallest]


class ChainWriter(DotWriter):
    def __init__(self, kernel: kn.Kernel, target: Target, parameters: Sequence[str], arguments: Mapping[ex.Expr, Code]):
        self.column, self.window = ix.axis(len(kernel.outer)), blocks.find_window(kernel, checks=False)
        self.plan = sweeps.Sweeps(kernel, self.window, lambda extent: ix.proves_le(extent, NARROW))
        self.dots, self.factors = self.plan.dots, self.plan.factors
        self.arrays: dict[tuple[ex.Value, Lane], Code] = {}
        self.narrow: dict[Index, Lane | None] = dict.fromkeys(self.plan.narrow)
        registers = 0.0
        for dot, columns, depth in self.dots.values():
            is_half = matrix_dtype(*dot.exprs) != torch.float32
            registers += power_of_two(columns) * (1 if is_half else 1.5) if columns in self.narrow else 0
            registers += power_of_two(depth) * (0.5 if is_half else 2) if depth in self.narrow else 0
        self.in_halves = all(matrix_dtype(*dot.exprs) != torch.float32 for dot, _, _ in self.dots.values())
        tiles = _tiles(registers, self.in_halves and max(self.narrow) <= 128)
        super().__init__(kernel, target, tiles, parameters, arguments)
        self.span = "0", ""

    def phases(self) -> None:
        for extent in self.narrow:
            block = max(power_of_two(extent), SMALLEST_BLOCK)
            lane = self.narrow[extent] = self.new_lanes(str(block), masked=block != extent)
            self.define_lanes(lane, None, extent)
        if self.window:
            self._find_window(self.window)
        for works in self.plan.passes:
            if (along := works[0].extent) is None:
                self.phase(kn.Phase((), (works[0].statement,)))
            else:
                self._sweep(works, along)

    def _space(self, lane: Lane, extent: Index) -> Space:
        return with_lane(self.rows, lane, [len(self._kernel.outer)], (extent,))

    def _bind_arrays(self, exprs: Sequence[ex.Expr], lane: Lane | None) -> None:
        loads = [load for load in ex.loads(exprs) if load.value in self.dots]
        self._bound.update({load: self._array(load.value, lane) for load in loads if lane})

    def _array(self, array: ex.Value, lane: Lane) -> Code:
        dot, _, depth = self.dots[array]
        if (array, lane) not in self.arrays:
            left, right = self._operands(dot, lane, self.narrow[depth])  # type: ignore[arg-type]
            self.repeats[array] += 1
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

    def _sweep(self, works: list[sweeps.Work], extent: Index) -> None:
        """One pass along an axis."""
        held, body, here = self.narrow.get(extent), self.body, frozenset({self.row_lane})
        span = self.span if all(work.is_windowed for work in works) else ("0", "")
        tops, partials = {work.top: None for work in works if work.top}, dict[kn.Fold, list[Code]]()
        # Its error is a thousandth of the rounding to half precision that follows, and it is a quarter of the work.
        body.rough_exp = self.in_halves and not any(isinstance(work.statement, kn.Store) for work in works)
        with nullcontext(held) if held else self.steps(extent, *span) as lane:
            space, inside, rescaled = self._space(lane, extent), frozenset({lane}), dict[kn.Fold, tuple[Code, Code]]()
            stores: list[tuple[kn.Store, Code]] = []
            for work in works:
                s, writer = work.statement, self.expressions(space)
                if work.top:
                    self._bound[sweeps.WEIGHT], correction = rescaled[work.top]
                if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
                    columns = self.narrow[self.dots[s.result][1]]
                    assert columns is not None
                    sums = self.arrays[s.result, columns] = self.zeros("sums", columns)
                    left, right = self._operands(s, columns, lane)
                    self.repeats[s.result] += 1
                    start = Code(f"{sums.text} * {correction.text}") if work.top else sums
                    body.write(f"{sums.text} = {self.dot_text(left, right, matrix_dtype(*s.exprs), start)}", inside)
                    continue
                self._bind_arrays(s.exprs, lane)
                codes = [writer.value(x) for x in s.exprs]
                if isinstance(s, kn.Store):
                    stores.append((s, codes[0]))
                elif isinstance(s, kn.Fold):
                    state = self.folds.padded(s.combiner, codes, space, lane)
                    if s in tops:
                        rescaled[s] = self._running_maximum(s, state[0], lane)
                    elif work.top:
                        (total,) = self.folds.carried(s.combiner, here, "so_far", frozenset())
                        added = call("tl.sum", state[0], "1", "keep_dims=True")
                        body.write(f"{total.text} = {total.text} * {correction.text} + {added}", inside)
                        self._bound[s.vars[0]] = total
                    else:
                        partials[s] = state if held else self.folds.accumulate(s, state, frozenset(), False).values
            self._store(stores, self.expressions(space), (), frozenset(space.lanes))
        body.rough_exp = False
        for fold, state in partials.items():
            totals = self.folds.reduce(fold.combiner, state, [var.name for var in fold.vars], 1, here)
            self._bound.update(zip(fold.vars, totals, strict=True))

    def _running_maximum(self, fold: kn.Fold, x: Code, lane: Lane) -> tuple[Code, Code]:
        """Returns the weights of this block, and what brings earlier sums up to date."""
        here, inside = frozenset({self.row_lane}), frozenset({self.row_lane, lane})
        (top,) = self.folds.carried(fold.combiner, here, "so_far", frozenset())
        (new,) = self.folds.reduce(fold.combiner, [x], ["top"], 1, inside)
        self.folds.combine(fold.combiner, [new], [top], [new])
        old_top, new_top, term = (ex.Var(name, torch.float32) for name in ("old top", "new top", "term"))
        self._bound.update({old_top: Code(top.text, inside), new_top: new, term: x, fold.vars[0]: top})
        weights, correction = (self.expressions(self.rows).value(sweeps.weight(y, new_top)) for y in (term, old_top))
        self.body.write(f"{top.text} = {new.text}", inside)
        return weights, correction

    def _find_window(self, window: blocks.Window) -> None:
        """It is never empty, so a row that is masked entirely still meets its NaN."""
        body, writer, rows, extent = self.body, self.expressions(self.rows), self.row_lane, self._size(window.extent)

        def extreme(name: str, text: str, dimension: int) -> str:
            combiner = self.folds.function_of(Combiner(name, (torch.int64,)))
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
