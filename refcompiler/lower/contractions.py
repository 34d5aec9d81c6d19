"""Writes a matrix product as a `Product`, as convolutions.py does a convolution.

    y = call aten.addmm(bias, x, w)      ->      y_sums[i0, i1] = dot over i2 < 768 of x[i0, i2], w[i2, i1]
                                                 y[i0, i1]      = y_sums[i0, i1] + bias[i1]

The library has a kernel for it too, so a graph's own op first becomes that call. This module offers the
other form of it, and schedule/select.py chooses between the two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index
from refcompiler.ir.ops import HALVES, compute_dtype

OUT_MATMULS = ("aten.mm.out", "aten.bmm.out", "aten.addmm.out", "aten.baddbmm.out")  # they fill a buffer of ours
MATMULS = (*OUT_MATMULS, "aten._int_mm.default")
_DTYPES = HALVES | {torch.float32, torch.int8}


class Contraction(NamedTuple):
    sizes: tuple[Index, Index, Index, Index]  # the batch, the rows, the columns and K
    right: pg.Ref  # the tensor that its right operand reads
    write: Callable[[Editor], None]  # adds the Product, and the steps around it


def contraction_of(call: pg.Extern, program: pg.Program) -> Contraction | None:
    if call.stays or call.op.path not in MATMULS or not _is_plain_matmul(call, program):
        return None
    right = call.args[-2 if _is_gemv(call) else -1]
    return Contraction(matmul_sizes(call), right, functools.partial(_write_matmul, call))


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
