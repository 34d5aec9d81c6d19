"""Says which products are multiplied as integers: first to the scheduler, which rounds for them, then to the tiler."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from refcompiler.backends.c import words
from refcompiler.backends.c.operands import Matrix
from refcompiler.backends.c.pairs import has_pairs
from refcompiler.backends.c.toolchain import Toolchain
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.words import Packing
from refcompiler.backends.device import Rounding
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Shape, Symbol


def _packing(matrix: Matrix, width: int, hints: Mapping[Symbol, int]) -> Packing | None:
    """The integers are taken to be in the largest tensor that the operand reads."""
    tensors = (load.value for load in ex.loads([matrix.expr]))
    largest = max(tensors, key=lambda value: ix.estimate(value.numel, hints) * value.dtype.itemsize, default=None)
    if largest is None or largest.dtype.is_floating_point or matrix.expr.dtype != torch.float32:
        return None
    return words.packing_of(matrix, largest, width)


def rounding_for(
    right: ex.Expr, extents: Shape, column: Symbol, hints: Mapping[Symbol, int], tools: Toolchain
) -> Rounding | None:
    """See `Device.activation_rounding`."""
    *others, depth = ix.axes(len(extents))
    row_sizes = (size for axis, size in zip(others, extents, strict=False) if axis not in right.symbols | {column})
    rows = ix.estimate(ix.mul(*row_sizes), hints)
    if tools.vector_bytes < 32 or rows > TUNING.most_skinny_rows:
        return None
    matrix = Matrix(right, extents, column, depth)
    if (packing := _packing(matrix, tools.vector_bytes // 4, hints)) is None:
        return None
    if packing.bits > words.NARROW:  # bytes gain less than nibbles do
        step = words.new_axes(matrix)[0]
        has_groups = any(step in run.scale.symbols | run.offset.symbols for run in packing.runs)
        has_better = rows >= TUNING.fewest_paired_rows and has_pairs(tools.instruction_sets)
        if has_better or (rows < TUNING.fewest_rounded_rows and not has_groups):
            return None
    return Rounding(packing.activation_dtype, packing.run)


def _codes_and_unit(left: ex.Expr) -> tuple[ex.Load, ex.Load] | None:
    match left:
        case ex.Op("mul", (ex.Cast(ex.Load() as codes), ex.Load() as unit)):
            return codes, unit
    return None


def packing_for(left: ex.Expr, matrix: Matrix, width: int, hints: Mapping[Symbol, int]) -> Packing | None:
    """None, unless the left operand is integers of the size and in the runs that the right one calls for."""
    if not (parts := _codes_and_unit(left)) or not (packing := _packing(matrix, width, hints)):
        return None
    (codes, unit), step = parts, words.new_axes(matrix)[0]
    extents = tuple(packing.run if ix.axis(k) == matrix.depth else size for k, size in enumerate(matrix.extents))
    within_run = {matrix.depth: ix.add(ix.mul(step, packing.run), matrix.depth)}
    steps = ix.floordiv(words.extent_of(matrix, matrix.depth), packing.run)
    is_constant = matrix.depth not in ex.Rewriter(within_run, (*extents, steps))(unit).symbols
    is_dense = codes.dtype == packing.activation_dtype and ix.stride_of(codes.at[0], matrix.depth) == 1
    return packing if is_constant and is_dense else None
