"""Lowerings for the products that cost less than a library call: dot and cross products, and tiny matrices."""

from __future__ import annotations

from typing import Any

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, guarded, non_negative
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import select_at

# Multiplications in one matrix, and in a batch. From there on, the library's kernels make up for the call.
_TINY_MATRIX, _TINY_BATCH = 256, 4096


def _require_one_dtype(b: Builder, *operands: Array) -> None:
    if any(x.dtype != b.dtype for x in operands) or not (b.dtype.is_floating_point or b.dtype.itemsize > 1):
        raise Unsupported("matmul is a library call")


@lowers(aten.dot, aten.vdot, empty=True)
def dot(b: Builder, x: Array, y: Array) -> Array:
    _require_one_dtype(b, x, y)
    return b.reduce("sum", x.widen() * y.widen(), [0])


@lowers(aten.mm.default, aten.bmm.default, aten.mv, empty=True)
def matmul(b: Builder, x: Array, y: Array) -> Array:
    """Leaves the result in the dtype that it was summed in. It sums over the batch too if the op's result has none."""
    _require_one_dtype(b, x, y)
    if y.rank == 1:
        return matmul(b, x, y.placed([0], 2)).reshape(b.shape)
    work = ix.mul(*x.shape[-2:], y.shape[-1])
    if not ix.proves_le(work, _TINY_MATRIX - 1) or not ix.proves_le(ix.mul(work, *x.shape[:-2]), _TINY_BATCH - 1):
        raise Unsupported("matmul is a library call")
    rank = x.rank
    terms = x.placed([*range(rank - 1), rank], rank + 1).widen()
    terms = terms * y.placed([*range(rank - 2), rank, rank - 1], rank + 1).widen()
    dims = [0, rank] if rank == 3 and len(b.shape) == 2 else [rank]
    return b.reduce("sum", terms, dims).reshape(b.shape)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addbmm, aten.addmv, empty=True)
def add_matmul(b: Builder, start: Array, x: Array, y: Array, *, beta: Operand = 1, alpha: Operand = 1) -> Array:
    _require_one_dtype(b, start)
    # With a scale of 0, whether a NaN gets through is up to the library.
    if ix.is_symbolic(beta) or ix.is_symbolic(alpha) or alpha == 0:
        raise Unsupported("matmul is a library call")
    product = matmul(b, x, y) * alpha
    return product + start.widen() * beta if beta else product  # with beta = 0, not even a NaN gets through


@lowers(aten._trilinear)
def trilinear(b: Builder, x: Array, y: Array, z: Array, *dims: Any) -> Array:
    """The product of three tensors, each with some new dimensions, summed over others: `F.bilinear`."""
    _require_one_dtype(b, x, y, z)
    rank = x.rank + len(dims[0])
    x, y, z = (
        t.placed([d for d in range(rank) if d not in {new % rank for new in added}], rank).widen()
        for t, added in zip((x, y, z), dims, strict=False)
    )
    if not ix.proves_le((terms := x * y * z).numel, _TINY_BATCH - 1):
        raise Unsupported("matmul is a library call")
    return b.reduce("sum", terms, sorted(dim % rank for dim in dims[3])).reshape(b.shape)


@lowers(aten.linalg_cross)
def cross(b: Builder, x: Array, y: Array, *, dim: int = -1) -> Array:
    dim, rank = x.dim(dim), x.rank
    others = [d for d in range(rank) if d != dim]
    xs, ys = ([select_at(t.widen(), dim, k).placed(others, rank) for k in range(3)] for t in (x, y))
    first, second, third = (xs[k - 2] * ys[k - 1] - xs[k - 1] * ys[k - 2] for k in range(3))
    position = own_indices(b.shape)[dim]
    later = guarded(non_negative(b.shape, ix.add(position, -2)), third, second)
    return guarded(non_negative(b.shape, ix.add(position, -1)), later, first)
