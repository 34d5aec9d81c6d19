"""Stores those operands of a convolution's product that its micro-kernel cannot read where they lie.

Both must be float32 in memory, and the right one must have its columns side by side. So filters are packed in panels:

    sums = dot over k of image[.., k], w[o, k]    ->    panels[o // 16, k, o % 16] = w[o, k]
                                                        sums = dot over k of image[.., k], panels[o // 16, k, o % 16]

In pairs they stay bf16, and two terms take the place of one: panels[o // 16, k // 2, o % 16, k % 2].
"""

from __future__ import annotations

from dataclasses import replace

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.lower.images import spread
from refcompiler.schedule.layout import channels_last
from refcompiler.schedule.nest import column_of
from refcompiler.schedule.operands import in_panels

_LONGEST_GAP = 64  # between the terms of a column. Further apart, each would take a cache line and push out others


def settle_windows(program: pg.Program, frozen: frozenset[ex.Value]) -> pg.Program:
    """`frozen` values are the same on every call, so it costs nothing to store them in panels."""
    settler = _Settler(program)
    settler.spread_pixels()
    for step in program.steps:
        if isinstance(step, pg.Product) and step.in_pairs:
            step = replace(step, left=settler.left_in_pairs(step), right=settler.right_in_pairs(step))
        elif isinstance(step, pg.Product) and step.has_windows:
            step = replace(step, left=settler.left(step), right=settler.right(step, frozen))
        settler.steps.append(step)
    return settler.result()


class _Settler(Editor):
    def spread_pixels(self) -> None:
        """Leaves a gap after each pixel's channels, in an image that only products read, if they would collide."""
        steps = self.program.steps
        products = {step for step in steps if isinstance(step, pg.Product) and step.has_windows and step.panel}
        others = {*self.program.returned, *(x for step in steps if step not in products for x in step.reads)}
        images = {x.value for step in products if isinstance(x := ex.unwidened(step.left), ex.Load)} - others
        for image in (step.output for step in steps if isinstance(step, pg.Map) and step.output in images):
            shape, is_plain = image.shape, image not in self.program.versioned
            if is_plain and len(shape) > 2 and self.strides[image] == channels_last(shape):
                self.strides[image] = channels_last((shape[0], spread(self, shape[1]), *shape[2:]))

    def _matrix(self, step: pg.Product, x: ex.Expr, *last: int) -> tuple[Array, list[int]]:
        """An operand over just the dimensions that it depends on, and which those are."""
        dims = [*(dim for dim in range(len(step.extents)) if dim not in last and ix.axis(dim) in x.symbols), *last]
        shape = tuple(step.extents[dim] for dim in dims)
        return Array(shape, ex.Rewriter({ix.axis(dim): ix.axis(k) for k, dim in enumerate(dims)}, shape)(x)), dims

    def left(self, step: pg.Product) -> ex.Expr:
        if isinstance(step.left if step.panel else ex.unwidened(step.left), ex.Load):
            return step.left
        matrix, dims = self._matrix(step, step.left, len(step.output.shape))
        return self.store(step, "left", matrix).placed(dims, len(step.extents)).expr

    def right(self, step: pg.Product, frozen: frozenset[ex.Value]) -> ex.Expr:
        x, column, depth = step.right, column_of(step, self.strides), len(step.output.shape)
        if not step.panel:
            return x
        if isinstance(x, ex.Load) and x.value not in frozen:
            own = self.steps_through(x, step.extents)
            other = self.steps_through(step.left, step.extents)[depth] if isinstance(step.left, ex.Load) else 1
            is_matrix_product = None not in (own[depth], own[column], other)  # which packs as it multiplies
            if is_matrix_product and 1 in (own[column], own[depth]):
                return x
            if own[column] == 1 and self.typical(own[depth] or 0) <= _LONGEST_GAP:
                return x
        matrix, dims = self._matrix(step, x, depth, column)
        return in_panels(self, step, matrix, step.panel).placed(dims, len(step.extents)).expr

    def left_in_pairs(self, step: pg.Product) -> ex.Expr:
        """An image that could not be made channels-last has its windows stored."""
        x, depth = ex.unwidened(step.left), len(step.output.shape)
        if isinstance(x, ex.Load) and ix.lies_in_pairs(self.address(x, step.extents), ix.axis(depth)):
            return step.left
        matrix, dims = self._matrix(step, step.left, depth)
        return self.store(step, "left", matrix.to(torch.bfloat16)).widen().placed(dims, len(step.extents)).expr

    def right_in_pairs(self, step: pg.Product) -> ex.Expr:
        matrix, dims = self._matrix(step, step.right, len(step.output.shape), column_of(step, self.strides))
        *batch, depth, columns = matrix.shape
        pairs = matrix.to(torch.bfloat16).reshape((*batch, ix.floordiv(depth, 2), 2, columns))
        stored = in_panels(self, step, pairs, step.panel, within_a_column=1)
        return stored.reshape(matrix.shape).widen().placed(dims, len(step.extents)).expr
