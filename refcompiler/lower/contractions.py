"""Writes matrix products, convolutions and their gradients as one kind of step: a `Product`, with its summed axes.

    y = call aten.addmm(bias, x, w)      ->      y_sums[i0, i1] = dot over i2 < 768 of x[i0, i2], w[i2, i1]
                                                 y[i0, i1]      = y_sums[i0, i1] + bias[i1]

The library has a kernel for each of these too, so a graph's own op first becomes that call. This module offers the
other form of it, and schedule/select.py chooses between the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index
from refcompiler.ir.ops import HALVES, compute_dtype
from refcompiler.lower import convolutions
from refcompiler.lower.geometry import FORWARD, Geometry, geometry_of

OUT_MATMULS = ("aten.mm.out", "aten.bmm.out", "aten.addmm.out", "aten.baddbmm.out")  # they fill a buffer of ours
MATMULS = (*OUT_MATMULS, "aten._int_mm.default")
_DTYPES = HALVES | {torch.float32, torch.int8}


class Contraction(NamedTuple):
    """One product that does some of a library call's work. A convolution's backward has two."""

    results: tuple[ex.Value, ...]  # those of the call's that it gives
    sizes: tuple[Index, Index, Index, Index]  # the batch, the rows, the columns and K
    right: pg.Ref  # the tensor that its right operand reads
    write: Callable[[Editor], None]  # adds the Product, and the steps around it
    geometry: tuple[Geometry, ...] = ()  # for a convolution or a gradient of one
    sums_pixels: bool = False  # whether it is the gradient of the filters


def contractions_of(call: pg.Extern, program: pg.Program) -> list[Contraction]:
    if call.stays:
        return []
    if geometry := tuple(geometry_of(call)):
        return _of_convolution(call, geometry) if call.writes[0].dtype == torch.float32 else []
    if call.op.path not in MATMULS or not _is_plain_matmul(call, program):
        return []
    right = call.args[-2 if _is_gemv(call) else -1]
    return [Contraction(call.writes, matmul_sizes(call), right, functools.partial(_write_matmul, call))]


# Matrix products


def _is_gemv(call: pg.Extern) -> bool:
    """A matrix times a column is taken as one row times the matrix."""
    return call.args[-1].shape[-1:] == (1,)


def matmul_sizes(call: pg.Extern) -> tuple[Index, Index, Index, Index]:
    a, b = (x.shape for x in call.args[-2:])
    if len(a) < 2 or not b:
        return 0, 0, 0, 0
    rows, columns = (1, a[-2]) if _is_gemv(call) else (a[-2], b[-1])
    return ix.mul(*a[:-2]), rows, columns, a[-1]


def _scales(call: pg.Extern) -> tuple[float, float]:
    return call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)


def _is_plain_matmul(call: pg.Extern, program: pg.Program) -> bool:
    """Whether its operands are valid and not empty, and it has something to sum and more than one result."""
    (*start, a, b), result, dtype = call.args, call.results, call.args[-1].value.dtype
    if dtype not in _DTYPES or (dtype == torch.int8) != (result.dtype == torch.int32):
        return False
    if any(x.value.dtype != dtype for x in (a, *start)) or any(value not in program.strides for value in call.reads):
        return False
    if not all(type(scale) in (int, float) for scale in _scales(call)) or _scales(call)[0] == 0:
        return False
    if not all(ix.proves_le(1, n) for n in (*a.shape, *b.shape)) or b.shape[-2] == 1 or result.shape[-2:] == (1, 1):
        return False
    fits = a.shape[-1] == b.shape[-2] and a.shape[:-2] == b.shape[:-2]
    return fits and program.strides[result][-1 - _is_gemv(call)] == 1


def _write_matmul(call: pg.Extern, editor: Editor) -> None:
    (*start, a, b), result, (alpha, beta) = map(Array.viewing, call.args), call.results, _scales(call)
    rank, batch = a.rank + 1, list(range(a.rank - 2))
    left, right = a.placed([*batch, rank - 3, rank - 1], rank), b.placed([*batch, rank - 1, rank - 2], rank)
    exact = result.derived("sums", dtype=compute_dtype(result.dtype))
    editor.strides[exact], sums = editor.strides[result], Array.of(exact)
    left, right = (x.to(exact.dtype) for x in ((right, left) if _is_gemv(call) else (left, right)))
    total = sums * alpha + start[0].widen() * beta if start and beta else sums * alpha
    is_finished = total.expr is sums.expr and total.dtype == result.dtype
    output = result if is_finished else exact
    editor.steps.append(pg.Product(output, left.expr, right.expr, left.shape[-1:], origins=call.origins))
    if not is_finished:
        editor.fill(call, result, total.to(result.dtype))


# Convolutions


def _of_convolution(call: pg.Extern, geometry: tuple[Geometry, ...]) -> list[Contraction]:
    def by_pixels(result: ex.Value, image: pg.Ref, geometry: tuple[Geometry, ...], bias: pg.Ref | None) -> Contraction:
        convolution = convolutions.Convolution(call, result, image, filters, groups, geometry, bias)
        return Contraction((result,), convolution.sizes, filters, convolution.write, geometry)

    if call.op.path == FORWARD:
        image, filters, bias, *_, groups = call.args
        return [by_pixels(call.results, image, geometry, bias)] if convolutions.has_equal_phases(geometry) else []
    (gradient, image, filters, *_, groups, _), (of_image, of_filters, of_bias) = call.args, call.results
    # The gradient of a plain convolution's image is a transposed convolution, and the other way round.
    opposite = tuple(each._replace(transposed=not each.transposed) for each in geometry)
    small, large, plain = (image, gradient, opposite) if geometry[0].transposed else (gradient, image, geometry)
    if not convolutions.fits(small.shape, large.shape, filters.shape, groups, plain):
        return []
    found = (
        [by_pixels(of_image, gradient, opposite, None)] if of_image and convolutions.has_equal_phases(opposite) else []
    )
    if of_filters:
        sums = convolutions.FilterGradient(call, small, large, groups, plain)
        results = (of_filters, of_bias) if of_bias else (of_filters,)
        found.append(Contraction(results, sums.sizes, large, sums.write, plain, sums_pixels=True))
    return found
