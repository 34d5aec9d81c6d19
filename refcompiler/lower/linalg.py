"""Lowerings for factorizing and solving with small matrices, where the library pays a call for each one in a batch.

Each step of an elimination is one array, so a whole factorization fuses into a kernel whose rows are the batch.
Results follow LAPACK's conventions: pivots count from 1, and `info` is the first step that failed, or 0.
Where that step may depend on rounding, the matrix goes to the library after all.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, apply, as_array, checked, log, sqrt, where
from refcompiler.ir.expr import Fault
from refcompiler.lower.builder import Builder
from refcompiler.lower.joining import concatenate
from refcompiler.lower.pointwise import sign
from refcompiler.lower.registry import Unsupported, aten, expect, lowers

# The kernels grow in number with the shorter side, and the library's cost for a call does not.
_SHORTER, _LONGER = 5, 8
_RECHECK = pg.Operator("refcompiler.recheck.default")  # runtime/rechecks.py defines it
_ROUNDINGS = 64  # more than the errors of an elimination of this size add up to, in units of its dtype's epsilon


def _small(b: Builder, a: Array, check_errors: bool = False) -> Array:
    """A batch of matrices, ready for arithmetic."""
    if not b.target.capabilities.small_matrices or check_errors:
        raise Unsupported("linear algebra is a library call")
    sides = a.shape[-2:]
    if not all(type(side) is int for side in sides) or min(sides) > _SHORTER or max(sides) > _LONGER:
        raise Unsupported(f"its matrices may be larger than {_LONGER} by {_SHORTER}")
    expect(a.dtype in (torch.float32, torch.float64))
    return a.to(torch.promote_types(a.dtype, b.wide_dtype))


def _stored(b: Builder, a: Array) -> Array:
    """With the batch fastest in memory, so that each lane of a vector is a matrix."""
    rows, columns, *batch = ix.dense_strides((*a.shape[-2:], *a.shape[:-2]))
    return b.store(a, (*batch, rows, columns))


def _row(a: Array, k: int) -> Array:
    return a[..., k : k + 1, :]


def _column(a: Array, k: int) -> Array:
    return a[..., k : k + 1]


def _entry(a: Array, i: int, j: int) -> Array:
    return _column(_row(a, i), j)


def _transposed(a: Array, wanted: bool = True) -> Array:
    return a.permute([*range(a.rank - 2), -1, -2]) if wanted else a


def _grid(b: Builder, rows: int, columns: int) -> tuple[Array, Array]:
    return b.arange(rows).to(torch.int32)[:, None], b.arange(columns).to(torch.int32)[None]


def _identity(b: Builder, like: Array, rows: int, columns: int) -> Array:
    return Array.eq(*_grid(b, rows, columns)).to(like.dtype).expand([*like.shape[:-2], rows, columns])


def _as_vector(entries: Sequence[Array]) -> Array:
    return concatenate(entries, -1)[..., 0, :] if entries else as_array(0, torch.int32)


def _first_step(failed: Sequence[Array]) -> Array:
    info = as_array(0, torch.int32)
    for k in reversed(range(len(failed))):
        info = where(failed[k][..., 0, 0], k + 1, info)
    return info


def _rechecked(
    b: Builder,
    results: Sequence[Any],
    kept: Sequence[Array],
    operands: Sequence[Array],
    switch: tuple[str, bool] = ("", False),
    broadcasts: bool = False,
) -> list[Any]:
    """An op's results, with the library's in their place for each matrix that is singular to within rounding.

    `kept` says for each step how much of its pivot is left after cancellation. Their product bounds the distance to a
    singular matrix. A second operand `broadcasts` if its batch is not the matrices' own.
    """
    batch, which = operands[0].shape[:-2], [k for k in range(len(results)) if k in b.used]
    if not kept or 0 in batch or any(0 in x.shape for x in operands):
        return list(results)
    is_clear = math.prod(kept)[..., 0, 0] > _ROUNDINGS * torch.finfo(operands[0].dtype).eps  # type: ignore[index]
    stored = []
    for k in which:
        shape, strides = b.sizes.shape(b.traced[k].shape), b.sizes.shape(b.traced[k].stride())
        stored.append(b.ref(b.store(results[k].to(b.traced[k].dtype).expand(shape), strides)))
    given = [b.ref(x, b.sizes.shape(traced.stride())) for x, traced in zip(operands, b.given, strict=True)]
    values = [b.new_value(ref.value.dtype, ref.shape, ref.strides) for ref in stored]
    arguments = b.ref(b.store(~is_clear.expand(batch))), stored, which, b.origin.op, given, *switch, broadcasts
    b.emit(pg.Extern(_RECHECK, arguments, {}, values, "nearly singular matrices go to the library"))
    return [Array.of(values[which.index(k)]) if k in which else x for k, x in enumerate(results)]


def _substitute(b: Builder, t: Array, x: Array, upper: bool, unit: bool = False) -> Array:
    """The solution of t @ y = x, reading only one triangle of t."""
    solved: dict[int, Array] = {}
    for k in range(t.shape[-1])[:: -1 if upper else 1]:
        rest = _row(x, k).to(t.dtype)
        for j, known in solved.items():
            rest = rest - _entry(t, k, j) * known
        solved[k] = _stored(b, rest if unit else rest / _entry(t, k, k))
    return concatenate([solved[k] for k in sorted(solved)], -2) if solved else x


@lowers(aten.linalg_solve_triangular, empty=True)
def solve_triangular(b: Builder, t: Array, x: Array, *, upper: bool, left: bool = True, **options: bool) -> Array:
    t, x = _transposed(_small(b, t), not left), _transposed(x, not left)
    return _transposed(_substitute(b, t, x, upper == left, options.get("unitriangular", False)), not left)


@lowers(aten.triangular_solve, empty=True)
def triangular_solve(
    b: Builder, x: Array, t: Array, upper: bool = True, transpose: bool = False, unit: bool = False
) -> list[Array]:
    return [_substitute(b, _transposed(_small(b, t), transpose), x, upper != transpose, unit), t]


# LU


def _eliminate(b: Builder, a: Array, pivot: bool = True) -> tuple[Array, list[Array]]:
    """Both factors in one matrix, and the row that each step swapped its own with."""
    expect(pivot)
    (rows, columns), swaps = a.shape[-2:], []
    i, j = _grid(b, rows, columns)
    for k in range(min(rows, columns)):
        chosen, largest, top = as_array(k, torch.int32).expand([*a.shape[:-2], 1, 1]), abs(_entry(a, k, k)), _row(a, k)
        for r in range(k + 1, rows):
            is_larger = abs(_entry(a, r, k)) > largest
            chosen, largest = where(is_larger, r, chosen), where(is_larger, abs(_entry(a, r, k)), largest)
        swaps.append(chosen := _stored(b, chosen))
        if k + 1 < rows:
            for r in range(k + 1, rows):
                top = where(chosen == r, _row(a, r), top)
            top = _stored(b, top)
            a = where(i == k, top, where(i == chosen, _row(a, k), a))
            factor = _column(a, k) / where(_column(top, k) == 0, 1, _column(top, k))
            a = _stored(b, where((i > k) & (j >= k), where(j == k, factor, a - factor * top), a))
    return a, swaps


def _diagonal(a: Array) -> list[Array]:
    return [_entry(a, k, k) for k in range(min(a.shape[-2:]))]


def _kept_of_pivots(lu: Array) -> list[Array]:
    """What was subtracted from a pivot is no larger than the entries above it, since no multiplier exceeds 1."""
    largest = (functools.reduce(Array.max, (abs(_entry(lu, r, k)) for r in range(k + 1))) for k in itertools.count())
    return [abs(pivot) / most for pivot, most in zip(_diagonal(lu), largest, strict=False)]


def _pivots_and_info(lu: Array, swaps: Sequence[Array]) -> tuple[Array, Array]:
    return _as_vector(swaps) + 1, _first_step([x == 0 for x in _diagonal(lu)])


def _swaps_in(pivots: Array, rows: int) -> list[Array]:
    pivots = checked((pivots >= 1) & (pivots <= rows), pivots - 1, 0, Fault.DOMAIN)
    return [pivots[..., k, None, None] for k in range(pivots.shape[-1])]


def _sources(b: Builder, swaps: Sequence[Array], rows: int, undo: bool = False) -> Array:
    """For each row after the swaps, or after undoing them, the row that it was before."""
    row = _grid(b, rows, 1)[0]
    for k in range(len(swaps))[:: 1 if undo else -1]:
        row = where(row == k, swaps[k], where(row == swaps[k], k, row))
    return _stored(b, row)


def _rows_of(b: Builder, x: Array, sources: Array) -> Array:
    picked = _row(x, 0)
    for r in range(1, x.shape[-2]):
        picked = where(sources == r, _row(x, r), picked)
    return _stored(b, picked)


def _solve(b: Builder, lu: Array, swaps: Sequence[Array], x: Array, left: bool = True, adjoint: bool = False) -> Array:
    x, size = _transposed(x, not left), lu.shape[-1]
    if left != adjoint:
        x = _substitute(b, lu, _rows_of(b, x, _sources(b, swaps, size)), upper=False, unit=True)
        return _transposed(_substitute(b, lu, x, upper=True), not left)
    x = _substitute(b, _transposed(lu), _substitute(b, _transposed(lu), x, upper=False), upper=True, unit=True)
    return _transposed(_rows_of(b, x, _sources(b, swaps, size, undo=True)), not left)


def _unpacked(b: Builder, lu: Array, swaps: Sequence[Array]) -> list[Array]:
    (rows, columns), steps = lu.shape[-2:], min(lu.shape[-2:])
    i, j = _grid(b, rows, columns)
    lower, upper = where(i > j, lu, (i == j).to(lu.dtype)), where(i <= j, lu, 0)
    return [_sources(b, swaps, rows, undo=True) == _grid(b, 1, rows)[1], lower[..., :steps], upper[..., :steps, :]]


@lowers(aten.linalg_lu_factor_ex, empty=True)
def lu_factor(b: Builder, a: Array, *, pivot: bool = True, check_errors: bool = False) -> list[Array]:
    lu, swaps = _eliminate(b, _small(b, a, check_errors), pivot)
    return _rechecked(b, [lu, *_pivots_and_info(lu, swaps)], _kept_of_pivots(lu), [a])


lowers(aten.linalg_lu, empty=True)(lambda b, a, *, pivot=True: _unpacked(b, *_eliminate(b, _small(b, a), pivot)))


@lowers(aten.lu_unpack, empty=True)
def lu_unpack(b: Builder, lu: Array, pivots: Array, *wanted: bool) -> list[Array]:
    lu = _small(b, lu)
    expect(pivots.shape == (*lu.shape[:-2], min(lu.shape[-2:])))
    return _unpacked(b, lu, _swaps_in(pivots, lu.shape[-2]))


@lowers(aten.linalg_lu_solve, empty=True)
def lu_solve(b: Builder, lu: Array, pivots: Array, x: Array, *, left: bool = True, adjoint: bool = False) -> Array:
    lu = _small(b, lu)
    return _solve(b, lu, _swaps_in(pivots, lu.shape[-2]), x, left, adjoint)


@lowers(aten._linalg_solve_ex, empty=True)
def solve(b: Builder, a: Array, x: Array, *, left: bool = True, check_errors: bool = False) -> list[Array]:
    lu, swaps = _eliminate(b, _small(b, a, check_errors))
    are_vectors = x.rank == 1 or (x.rank == a.rank - 1 and len(b.shape) == x.rank)
    solution = _solve(b, lu, swaps, x[..., None])[..., 0] if are_vectors else _solve(b, lu, swaps, x, left)
    results, broadcasts = (
        [solution, lu, *_pivots_and_info(lu, swaps)],
        x.shape[: -1 if are_vectors else -2] != a.shape[:-2],
    )
    return _rechecked(b, results, _kept_of_pivots(lu), [a, x], ("left", left), broadcasts)


@lowers(aten.linalg_inv_ex, empty=True)
def inverse(b: Builder, a: Array, *, check_errors: bool = False) -> list[Array]:
    lu, swaps = _eliminate(b, _small(b, a, check_errors))
    results = [_solve(b, lu, swaps, _identity(b, lu, *lu.shape[-2:])), _pivots_and_info(lu, swaps)[1]]
    return _rechecked(b, results, _kept_of_pivots(lu), [a])


def _factors_of_determinant(b: Builder, a: Array) -> tuple[Array, list[Array]]:
    """Eager factorizes the transpose of a contiguous matrix, and the gradient counts on that."""
    return _eliminate(b, _transposed(_small(b, a), internals.is_row_major(b.given[0])))


def _signed_diagonal(lu: Array, swaps: Sequence[Array]) -> list[Array]:
    """The factors of the determinant, which each swap of two rows negates."""
    return [where(swaps[k] == k, x, -x)[..., 0, 0] for k, x in enumerate(_diagonal(lu))] or [as_array(1, lu.dtype)]


@lowers(aten._linalg_det, empty=True)
def determinant(b: Builder, a: Array) -> list[Any]:
    lu, swaps = _factors_of_determinant(b, a)
    return [math.prod(_signed_diagonal(lu, swaps)), lu, _pivots_and_info(lu, swaps)[0]]


@lowers(aten._linalg_slogdet, empty=True)
def log_determinant(b: Builder, a: Array) -> list[Any]:
    lu, swaps = _factors_of_determinant(b, a)
    factors = _signed_diagonal(lu, swaps)
    results = [math.prod(map(sign, factors)), sum(log(abs(x)) for x in factors), lu, _pivots_and_info(lu, swaps)[0]]
    return _rechecked(b, results, _kept_of_pivots(lu), [a])


# Cholesky


@lowers(aten.linalg_cholesky_ex, empty=True)
def cholesky(b: Builder, given: Array, *, upper: bool = False, check_errors: bool = False) -> list[Array]:
    a, failed = _transposed(_small(b, given, check_errors), upper), []
    columns, i = list[Array](), _grid(b, *a.shape[-2:])[0]
    for k in range(a.shape[-1]):
        rest = _column(a, k) - sum(x * _row(x, k) for x in columns)
        root = sqrt(_row(rest, k))
        columns.append(_stored(b, where(i < k, 0, where(i == k, root, rest / root))))
        failed.append(~(_row(columns[k], k) > 0))
    results = [_transposed(concatenate(columns, -1) if columns else a, upper), _first_step(failed)]
    kept = [_row(column, k) * _row(column, k) / _entry(a, k, k) for k, column in enumerate(columns)]
    return _rechecked(b, results, kept, [given], ("upper", upper))


@lowers(aten.cholesky_solve, empty=True)
def cholesky_solve(b: Builder, x: Array, factor: Array, upper: bool = False) -> Array:
    lower = _transposed(_small(b, factor), upper)
    return _substitute(b, _transposed(lower), _substitute(b, lower, x, upper=False), upper=True)


# QR


def _reflected(b: Builder, x: Array, vector: Array, scale: Array) -> Array:
    return _stored(b, x - vector * _stored(b, scale * b.reduce("sum", vector * x, -2)))


def _reflector(b: Builder, a: Array, k: int) -> Array:
    i = _grid(b, *a.shape[-2:])[0]
    return where(i > k, _column(a, k), (i == k).to(a.dtype))


def _reduce_to_triangle(b: Builder, a: Array) -> tuple[Array, list[Array]]:
    """R, with Householder's vectors below it, and their scales."""
    (i, j), scales = _grid(b, *a.shape[-2:]), []
    for k in range(min(a.shape[-2:])):
        head, below = _entry(a, k, k), [_entry(a, r, k) for r in range(k + 1, a.shape[-2])]
        tail = _stored(
            b, functools.reduce(functools.partial(apply, "hypot"), below, as_array(0, a.dtype)).expand(head.shape)
        )
        peak = _stored(b, where(tail == 0, head, -apply("copysign", apply("hypot", head, tail), head)))
        scales.append(_stored(b, where(tail == 0, 0, (peak - head) / peak)))
        vector = _stored(b, where(i > k, _column(a, k) / where(tail == 0, 1, head - peak), (i == k).to(a.dtype)))
        kept = where((j == k) & (i >= k), where(i == k, peak, vector), a)
        a = _stored(b, where((j > k) & (i >= k), _reflected(b, a, vector, scales[-1]), kept))
    return a, scales


def _times_q(b: Builder, a: Array, scales: Sequence[Array], x: Array, transpose: bool = False) -> Array:
    for k in range(len(scales))[:: 1 if transpose else -1]:
        x = _reflected(b, x.to(a.dtype), _reflector(b, a, k), scales[k].to(a.dtype))
    return x


def _each_scale(scales: Array) -> list[Array]:
    expect(type(scales.shape[-1]) is int)
    return [scales[..., k, None, None] for k in range(scales.shape[-1])]


@lowers(aten.geqrf, empty=True)
def geqrf(b: Builder, a: Array) -> list[Array]:
    a, scales = _reduce_to_triangle(b, _small(b, a))
    return [a, _as_vector(scales)]


@lowers(aten.linalg_qr, empty=True)
def qr(b: Builder, a: Array, mode: str = "reduced") -> list[Array]:
    a, scales = _reduce_to_triangle(b, _small(b, a))
    kept = a.shape[-2] if mode == "complete" else len(scales)
    r = where(Array.__le__(*_grid(b, *a.shape[-2:])), a, 0)
    return [_times_q(b, a, scales, _identity(b, a, a.shape[-2], kept)), r[..., :kept, :]]


@lowers(aten.linalg_householder_product, empty=True)
def householder_product(b: Builder, a: Array, scales: Array) -> Array:
    a = _small(b, a)
    return _times_q(b, a, _each_scale(scales), _identity(b, a, *a.shape[-2:]))


@lowers(aten.ormqr, empty=True)
def ormqr(b: Builder, a: Array, scales: Array, x: Array, left: bool = True, transpose: bool = False) -> Array:
    product = _times_q(b, _small(b, a), _each_scale(scales), _transposed(x, not left), transpose == left)
    return _transposed(product, not left)
