"""Writes a matrix product as `tl.dot` over tiles, with its epilogue on the accumulator.

A program owns YBLOCK rows and XBLOCK columns of one batch, and steps through the summed axis RBLOCK at a time. The
operands are expressions, so a dequantized weight exists only in registers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from refcompiler.backends.triton import spelling
from refcompiler.backends.triton.expressions import Code, Lane, Space, call
from refcompiler.backends.triton.function import FunctionWriter, with_lane
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import Tiling, power_of_two
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import FLOAT8S, HALVES

# Rows, columns, depth, warps and stages. The first is the default.
_TILES = [(64, 64, 32, 4, 3), (128, 128, 32, 8, 3), (128, 64, 32, 4, 4), (64, 128, 32, 4, 4), (64, 64, 64, 4, 3)]
# With few rows, one tile has them all, and what counts is how much of the right operand is on its way.
_THIN_TILES = [(64, 128, 4, 3), (32, 128, 4, 4), (16, 128, 2, 4), (32, 64, 4, 3), (16, 64, 2, 2)]
SMALLEST_BLOCK, MOST_THIN_ROWS = 16, 64  # the first is the least that tl.dot takes


def matrix_dtype(left: ex.Expr, right: ex.Expr) -> torch.dtype:
    """A half type if it holds both operands exactly, so that matrix units can take them as they are."""
    kinds = {ex.unwidened(x).dtype for x in (left, right)} - {torch.int8, torch.uint8, torch.bool, *FLOAT8S}
    return kinds.pop() if len(kinds) == 1 and kinds <= HALVES else torch.float32


class DotWriter(FunctionWriter):
    """For kernels with Dots. A program's rows all belong to one batch, so they share the right operands."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        tiles: Sequence[Mapping[str, int]],
        parameters: Sequence[str],
        arguments: Mapping[ex.Expr, Code],
    ) -> None:
        grid = {"b": kernel.batch_axes, "y": kernel.row_axes} | (
            {"x": (len(kernel.outer) - 1,)} if kernel.is_product else {}
        )
        configs = [{"BBLOCK": 1, **tile, "num_warps": min(tile["num_warps"], target.max_warps)} for tile in tiles]
        super().__init__(kernel, target, Tiling(grid, configs), kernel.outer, parameters, arguments)
        self.row_lane = self.rows.lanes[1]
        self._upright: dict[Lane, Lane] = {}

    def _overhangs(self, block: str, extent: Index) -> bool:
        return ix.exact_div(extent, max(config[block] for config in self._tiling.configs)) is None

    def new_lanes(self, block: str, masked: bool) -> Lane:
        """A lane along a block's rows, with a twin down its columns for a right operand."""
        lane = self._new_lane("r", 1, block, masked)
        self._upright[lane] = self._new_lane("k", 0, block, masked)
        return lane

    def define_lanes(self, lane: Lane, start: str | None, extent: Index) -> None:
        self._define_lane(lane, start, extent)
        self._define_lane(self._upright[lane], start, extent)

    @contextmanager
    def steps(
        self, extent: Index, first: str = "0", end: str = "", coarse: Collection[tuple[int, Lane]] = ()
    ) -> Iterator[Lane]:
        """Each of `coarse` is a lane that takes one step for so many of the loop's."""
        lane, start = self.new_lanes("RBLOCK", self._overhangs("RBLOCK", extent)), self.body.fresh("start")
        whole, lanes = self.loop_extent(extent), (lane, self._upright[lane], *(each for _, each in coarse))
        with self.body.loop(f"for {start} in range({first}, {end or whole}, RBLOCK):", *lanes):
            self.define_lanes(lane, start, extent)
            for run, each in coarse:
                self._define_lane(each, f"{start} // {run}", ix.floordiv(extent, run))
            yield lane

    def tile(self, x: ex.Expr, dtype: torch.dtype, space: Space, depth: Lane, other: Lane) -> Code:
        """An operand as a whole block, with zeros past the end of the depth."""
        x = ex.unwidened(x) if ex.unwidened(x).dtype == dtype else ex.cast(x, dtype)
        writer, lanes = self.expressions(space), frozenset({depth, other})
        if isinstance(x, ex.Load) and x.value in self._kernel.buffers:
            pointer, mask = writer.access(x.value, x.at[0], (), lanes)
            return self.body.assign(call("tl.load", pointer, mask, mask and "0.0"), pointer.lanes)
        code = writer.value(x)
        if depth.mask:
            zero = spelling.typed_constant(ex.const(0, dtype))
            code = Code(f"tl.where({depth.mask}, {code.text}, {zero})", code.lanes | {depth})
        return self.body.assign(*self.body.broadcast(code, lanes))

    def dot_text(self, left: Code, right: Code, dtype: torch.dtype, sums: Code | None = None) -> str:
        if dtype != torch.float32:
            return call("tl.dot", left, right, sums)
        # Three products of rounded parts are as accurate as one in float32, and matrix units can do them.
        precision = "tf32" if all(dot.tf32 for dot in self._kernel.dots) else self.body.target.exact_products
        if precision == "parts":
            return call(self.body.helper("dot_in_parts"), left, right, sums)
        return call("tl.dot", left, right, sums, f'input_precision="{precision}"')

    def zeros(self, stem: str, columns: Lane) -> Code:
        sums = Code(self.body.fresh(stem), frozenset({self.row_lane, columns}))
        self.body.write(f"{sums.text} = tl.full({self.body.shape(sums.lanes)}, 0.0, tl.float32)")
        return sums


def _tiles(kernel: Kernel, target: Target) -> list[tuple[int, ...]]:
    rows, batch = (ix.mul(*(kernel.outer[k] for k in axes)) for axes in (kernel.row_axes, kernel.batch_axes))
    rows, columns = (ix.estimate(count, kernel.hints) for count in (rows, ix.mul(batch, kernel.outer[-1])))
    if rows > MOST_THIN_ROWS:
        return list(_TILES)
    height, is_half = max(power_of_two(rows), SMALLEST_BLOCK), matrix_dtype(*kernel.dots[0].exprs) in HALVES
    first = 0 if columns >= 64 * target.programs // 2 else 1 if columns >= 32 * target.programs // 2 else 2
    thin = [_THIN_TILES[first], *_THIN_TILES[:first], *_THIN_TILES[first + 1 :]]
    return [(height, width, depth if is_half else depth // 2, *rest) for width, depth, *rest in thin]


class TileWriter(DotWriter):
    def __init__(self, kernel: Kernel, target: Target, parameters: Sequence[str], arguments: Mapping[ex.Expr, Code]):
        names = "YBLOCK", "XBLOCK", "RBLOCK", "num_warps", "num_stages"
        tiles = [dict(zip(names, tile, strict=True)) for tile in _tiles(kernel, target)]
        super().__init__(kernel, target, tiles, parameters, arguments)

    def _run_of(self, load: ex.Load, extent: Index) -> tuple[int, ex.Load] | None:
        """For a load that stays the same over runs of the depth, as packed weights and their scales do: the length of
        a run, and the load with one step for each.
        """
        outer, run = self._kernel.outer, min(config["RBLOCK"] for config in self._tiling.configs)
        step, within = ix.axes(2, len(outer))
        while run > 1 and step in load.symbols and not load.children:
            if (count := ix.exact_div(extent, run)) is not None:
                extents = (*outer, count, run)
                address = ix.substitute(load.at[0], {step: ix.add(ix.mul(step, run), within)}, extents)
                if within not in ix.symbols(address) and ix.proves_within(address, load.value.numel, extents):
                    return run, ex.Load(load.value, (address,))
            run //= 2
        return None

    def _spread(self, load: ex.Load, run: int, lane: Lane, extent: Index, down: Lane) -> Code:
        """Each element is loaded once, so that loads are wide enough to be pipelined, and repeated in registers."""
        space = with_lane(self.rows, lane, [len(self._kernel.outer)], (ix.floordiv(extent, run),))
        code, columns = self.expressions(space).value(load), self.rows.lanes[-1]
        width = columns.block if columns in code.lanes else "1"
        text = (
            f"tl.reshape(tl.broadcast_to({code.text}[:, None, :], [{lane.block}, {run}, {width}]), [RBLOCK, {width}])"
        )
        return self.body.assign(text, code.lanes - {lane} | {down})

    def phases(self) -> None:
        kernel, columns = self._kernel, self.rows.lanes[-1]
        (dot,), (extent,), summed = kernel.dots, kernel.phases[0].inner, [len(kernel.outer)]
        assert isinstance(dot.result, ex.Var)
        sums, dtype = self.zeros(dot.result.name, columns), matrix_dtype(*dot.exprs)
        runs = {load: found for load in ex.loads([dot.right]) if (found := self._run_of(load, extent))}
        masked = self._overhangs("RBLOCK", extent)
        coarse = {run: self._new_lane(f"k{run}", 0, f"RBLOCK // {run}", masked) for run in dict(runs.values())}
        self.repeats[dot.result] = 1
        with self.steps(extent, coarse=coarse.items()) as depth:
            down = self._upright[depth]
            for load, (run, once) in runs.items():
                self._bound[load] = self._spread(once, run, coarse[run], extent, down)
            left = self.tile(dot.left, dtype, with_lane(self.rows, depth, summed, (extent,)), depth, self.row_lane)
            right = self.tile(dot.right, dtype, with_lane(self.rows, down, summed, (extent,)), down, columns)
            self.body.write(f"{sums.text} = {self.dot_text(left, right, dtype, sums)}", frozenset({depth}))
        for load in runs:
            del self._bound[load]
        self._bound[dot.result] = sums
        for phase in kernel.phases[1:]:
            self.phase(phase)
