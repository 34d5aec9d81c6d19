"""Writes a matrix product as `tl.dot` over tiles, with its epilogue on the accumulator.

A program owns YBLOCK rows and XBLOCK columns of the result, and steps through the summed axis RBLOCK at a time.
"""

from __future__ import annotations

from refcompiler.backends.triton.expressions import Code
from refcompiler.backends.triton.function import FunctionWriter
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import Tiling
from refcompiler.ir import index as ix
from refcompiler.ir.kernel import Kernel

_TILES = [(64, 64, 32, 4), (128, 128, 32, 8), (128, 64, 32, 4), (64, 128, 32, 4), (64, 64, 64, 4), (32, 32, 64, 2)]


def tiling(kernel: Kernel, target: Target) -> Tiling:
    configs = [
        {"YBLOCK": y, "XBLOCK": x, "RBLOCK": r, "num_warps": min(warps, target.max_warps)} for y, x, r, warps in _TILES
    ]
    return Tiling({"y": kernel.product_operands().row_axes, "x": (len(kernel.outer) - 1,)}, frozenset(), configs)


def write(function: FunctionWriter, kernel: Kernel) -> None:
    operands, body, writer = kernel.product_operands(), function.body, function.expressions(function.rows)
    summed, (depth,) = ix.axis(len(kernel.outer)), kernel.phases[0].inner
    (var,), extent = operands.fold.vars, function.loop_extent(depth)
    sums, start, steps = body.fresh(var.name), body.fresh("start"), body.fresh("steps")
    body.write(f"{steps} = tl.arange(0, RBLOCK).to(INDEX)")
    tiles = []
    for load, lane, spread in zip(
        (operands.left, operands.right), function.rows.lanes, ("[None, :]", "[:, None]"), strict=True
    ):
        first = writer.index(ix.substitute(load.at[0], {summed: 0})).text
        stride = ix.parenthesize(writer.index(ix.stride_of(load.at[0], summed)).text)
        k = f"({start} + {steps}{spread})"
        tiles.append(f"tl.load({load.value.name} + ({first}) + {k} * {stride}, {lane.mask} & ({k} < {extent}), 0.0)")
    body.write(f"{sums} = tl.full([YBLOCK, XBLOCK], 0.0, tl.float32)")
    body.write(f"for {start} in range(0, {extent}, RBLOCK):")
    left, right = body.fresh("left"), body.fresh("right")
    for line in (f"{left} = {tiles[0]}", f"{right} = {tiles[1]}", f"{sums} = tl.dot({left}, {right}, {sums})"):
        body.write(f"    {line}")
    writer.define(var, Code(sums, frozenset(function.rows.lanes)))
    for phase in kernel.phases[1:]:
        function.phase(phase)
