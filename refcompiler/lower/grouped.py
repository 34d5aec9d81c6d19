"""Writes grouped matrix products, as in a mixture of experts, as ragged `Product`s.

    y = call aten._grouped_mm(x, w, offsets)   ->   bounds[i0] = 0, the offsets, and the number of rows
                                                    group[i0]  = how many groups end at or before row i0
                                                    y[i0, i1]  = dot over i2 of x[i0, i2], w[group[i0], i2, i1]

The gradient of the matrices is the other kind: for each group, a sum over the terms between two bounds. As with other
contractions, a graph's op first becomes a call of the library, and schedule/grouped.py chooses between the two forms.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, checked, guarded, index_array, non_negative, position_dtype, where
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index
from refcompiler.ir.ops import HALVES


class Grouped(NamedTuple):
    """result = left @ right, where `offsets` end the groups of one dimension.

    If `right` is a stack of matrices, that is the rows of `left`. Otherwise it is the dimension that is summed.
    """

    result: ex.Value
    left: Array
    right: Array
    offsets: Array
    is_transposed: bool = False  # whether the result is the transpose of that product

    @property
    def sums_groups(self) -> bool:
        return self.right.rank == 2

    @property
    def length(self) -> Index:
        """Of the dimension that is cut into groups."""
        return self.left.shape[self.sums_groups]

    def transposed(self) -> Grouped:
        """The same result, from right^T @ left^T."""
        return Grouped(self.result, _swapped(self.right), _swapped(self.left), self.offsets, not self.is_transposed)


def _swapped(x: Array) -> Array:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


# The calls that are grouped products


def _product(result: ex.Value, left: Array, right: Array, offsets: Array) -> list[Grouped]:
    product = Grouped(result, left, right, offsets)
    return [product.transposed() if left.rank == 3 else product]


def _gradients(results: list[ex.Value], x: Array, matrices: Array, offsets: Array, gradient: Array) -> list[Grouped]:
    of_x, of_matrices = results
    return [Grouped(of_x, gradient, _swapped(matrices), offsets), Grouped(of_matrices, _swapped(x), gradient, offsets)]


# By the op's path: how many tensors it takes, and its products. When it is compiled, transformers calls PyTorch's op
# only in bf16. For other dtypes it has two of its own, which loop over the groups.
_CALLS: dict[str, tuple[int, Callable[..., list[Grouped]]]] = {
    "aten._grouped_mm.default": (3, _product),
    "transformers.grouped_mm_fallback.default": (3, _product),
    "transformers.grouped_mm_fallback_backward.default": (4, _gradients),
}
GROUPED_OPS = tuple(_CALLS)


def grouped_products_of(call: pg.Extern, program: pg.Program) -> list[Grouped]:
    """Those that together do all of a call's work, or none if the library must get it."""
    if call.stays or call.op.path not in _CALLS:
        return []
    count, products_of = _CALLS[call.op.path]
    arguments = [x for x in (*call.args, *call.kwargs.values()) if x is not None]
    if len(arguments) != count or not all(isinstance(x, pg.Ref) and x.shape for x in arguments):
        return []
    tensors = (*call.reads, *call.writes)
    if any(x not in program.strides or x.device != tensors[0].device for x in tensors):
        return []
    products = products_of(call.results, *map(Array.viewing, arguments))
    if not all(map(_is_valid, products)):
        return []
    # The columns of a Product are its result's fastest dimension.
    return [x.transposed() if x.sums_groups and program.strides[x.result][1] == 1 else x for x in products]


def _is_valid(product: Grouped) -> bool:
    """Whether its operands fit together and are not empty, and it has something to sum and more than one column."""
    result, left, right, offsets, is_transposed = product
    if (
        left.rank != 2
        or right.rank not in (2, 3)
        or offsets.rank != 1
        or offsets.dtype not in (torch.int32, torch.int64)
    ):
        return False
    (rows, depth), (groups,), columns = left.shape, offsets.shape, right.shape[-1]
    matrix = (columns, rows) if is_transposed else (rows, columns)
    shapes = ((depth, columns), (groups, *matrix)) if product.sums_groups else ((groups, depth, columns), matrix)
    if (right.shape, result.shape) != shapes or not all(ix.proves_le(1, n) for n in (rows, depth, groups, columns)):
        return False
    is_float = left.dtype == right.dtype == result.dtype and result.dtype in HALVES | {torch.float32}
    return is_float and 1 not in (depth, columns) and not (product.sums_groups and rows == 1)


# Their steps


class GroupedWriter(Editor):
    """Products with the same offsets share their bounds."""

    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self._bounds: dict[tuple[ex.Expr, ix.Shape, Index], Array] = {}
        self._groups: dict[ex.Expr, Array] = {}

    def forget(self) -> None:
        """For when the offsets may have been changed in place."""
        self._bounds.clear()

    def bounds(self, call: pg.Extern, product: Grouped) -> Array:
        """Where each group starts, then where the rows that have no group do, and then the end.

        As in eager, an offset may lie past the end. One that decreases is a fault, and the bounds still never do.
        """
        offsets, length = product.offsets.to(torch.int64), product.length
        if (key := (offsets.expr, offsets.shape, length)) in self._bounds:
            return self._bounds[key]
        shape, place = (ix.add(offsets.numel, 2),), ix.axis(0)

        def offset(back: int) -> Array:
            inside = offsets.reindex(shape, [ix.minimum(ix.sub(place, back), ix.sub(offsets.numel, 1))])
            return guarded(non_negative(shape, ix.sub(place, back)), inside, 0)

        start = checked(offset(2) <= offset(1), offset(1), 0, ex.Fault.INDEX).min(length).max(0)
        start = where(non_negative(shape, ix.sub(place, ix.add(offsets.numel, 1))), length, start)
        bounds = self.temporary(product.result, "bounds", shape, dtype=torch.int64)
        self.steps.append(pg.Scan((bounds,), Combiner("max", (torch.int64,)), (start.expr,), 0, origins=call.origins))
        return self._bounds.setdefault(key, Array.of(bounds))

    def group_of_each_row(self, call: pg.Extern, product: Grouped) -> Array:
        bounds, rows, groups = self.bounds(call, product), product.length, product.offsets.numel
        if bounds.expr not in self._groups:
            shape, dtype = (rows, groups), position_dtype(ix.add(rows, groups))
            row, group = pg.own_indices(shape)
            has_ended = bounds.reindex(shape, [ix.add(group, 1)]).to(dtype) <= index_array(shape, row, dtype)
            counts = self.temporary(product.result, "group", (rows,), dtype=dtype)
            terms = (has_ended.to(dtype).expr,)
            self.steps.append(pg.Reduce((counts,), Combiner("sum", (dtype,)), terms, (groups,), origins=call.origins))
            self._groups[bounds.expr] = Array.of(counts)
        return self._groups[bounds.expr]

    def _number(self, call: pg.Extern, product: Grouped) -> Index:
        """The group of row i0. The rows after the last offset have one more."""
        group = self.group_of_each_row(call, product).to(torch.int64)
        return ix.Indirect(group.expr, ix.add(product.offsets.numel, 1))

    def _ends(self, call: pg.Extern, product: Grouped, group: Index) -> tuple[ex.Expr, ...]:
        bounds, count = self.bounds(call, product).load.value, ix.add(product.length, 1)
        return tuple(ex.index_value(ix.Indirect(ex.Load(bounds, (at,)), count)) for at in (group, ix.add(group, 1)))

    def sums_of_groups(self, call: pg.Extern, product: Grouped) -> pg.Product:
        """result[g] = left[:, group g] @ right[group g]"""
        left, right = product.left.placed([1, 3], 4), product.right.placed([3, 2], 4)
        shape = (product.offsets.numel, left.shape[1], right.shape[2])
        terms = self._ends(call, product, pg.own_indices(shape)[0])
        return replace(self._product(call, product, shape, left, right), terms=terms)

    def groups_of_rows(self, call: pg.Extern, product: Grouped) -> pg.Product:
        """result[group g] = left[group g] @ right[g]. The rows that have no group have no terms, and so are 0."""
        (rows, depth), (groups, _, columns) = product.left.shape, product.right.shape
        number, domain = self._number(call, product), (rows, columns, depth)
        right = product.right.reindex(domain, [ix.minimum(number, ix.sub(groups, 1)), ix.axis(2), ix.axis(1)])
        has_group = ix.minimum(ix.sub(groups, number), 1)
        terms = ex.index_value(0), ex.index_value(ix.mul(depth, has_group))
        group = pg.RowGroup(ex.index_value(ix.axis(0)), ex.index_value(number), *self._ends(call, product, number))
        step = self._product(call, product, domain[:2], product.left.placed([0, 2], 3), right)
        return replace(step, terms=terms, group=tuple(group))

    def each_row_alone(self, call: pg.Extern, product: Grouped) -> pg.Product:
        """The same, as a batch in which each row gathers its own matrix."""
        (rows, depth), (groups, _, columns) = product.left.shape, product.right.shape
        matrix, domain = ix.minimum(self._number(call, product), ix.sub(groups, 1)), (rows, 1, columns, depth)
        right = product.right.reindex(domain, [matrix, ix.axis(3), ix.axis(2)])
        return self._product(call, product, domain[:3], product.left.placed([0, 3], 4), right)

    def _product(self, call: pg.Extern, product: Grouped, shape: ix.Shape, left: Array, right: Array) -> pg.Product:
        sums = self.temporary(product.result, "sums", shape, dtype=torch.float32)
        return pg.Product(sums, left.widen().expr, right.widen().expr, product.left.shape[1:], origins=call.origins)

    def finish(self, call: pg.Extern, product: Grouped, step: pg.Product) -> None:
        """Adds the Product, and the step that gives its sums the result's dtype and layout."""
        self.steps.append(step)
        sums = Array.of(step.output)
        if not step.terms:
            has_group = self.group_of_each_row(call, product) < product.offsets.numel
            sums = where(has_group[:, None], sums[:, 0], 0)
        sums = _swapped(sums) if product.is_transposed else sums
        self.fill(call, product.result, sums.to(product.result.dtype))
