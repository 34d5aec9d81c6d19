"""Stores those operands of products that their kernels cannot take as inlining left them.

The right operand is computed once for a block of rows, so it may be any expression. The left one is read again for
each panel of columns, so it must be a load, and a float32 one where the kernel multiplies straight from memory. Only
where rows come in groups may it gather them.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.schedule.nest import column_of

_MOST_UNPACKED_ROWS = 64  # with more, each block of rows would compute the right operand again


def in_panels(editor: Editor, step: pg.Step, x: Array, panel: int, within_a_column: int = 0) -> Array:
    """[..., columns], stored as [columns / panel, ..., panel] with the last panel filled up.

    So many of the dimensions before the columns lie `within_a_column`: in memory they come after the panel's.
    """
    *summed, columns = x.shape
    shape = (ix.ceildiv(columns, panel), *summed, panel)
    first, *middle, lane = pg.own_indices(shape)
    column, order = ix.add(ix.mul(first, panel), lane), list(range(x.rank))
    order.insert(x.rank - within_a_column, x.rank)
    filled = guarded(in_range(shape, column, columns), x.reindex(shape, [*middle, column]), 0)
    stored = editor.store(step, "panels", filled, order)
    *middle, column = pg.own_indices(x.shape)
    return stored.reindex(x.shape, [ix.floordiv(column, panel, x.shape), *middle, ix.mod(column, panel, x.shape)])


def settle_operands(program: pg.Program, targets: Targets, frozen: frozenset[ex.Value]) -> pg.Program:
    """`frozen` values are the same on every call, so it costs nothing to store them in panels."""
    settler = _Settler(program)
    for step in program.steps:
        is_matrix = isinstance(step, pg.Product) and not step.across_rows and not step.has_windows
        if isinstance(step, pg.Product) and is_matrix and (device := targets(step.device)):
            inlined = replace(step, origins=step.origins[:-1] or step.origins)  # a stored operand is those ops' work
            left, right = settler.left(inlined), settler.right(inlined, device.capabilities.packs_operands, frozen)
            is_bare = all(isinstance(ex.unwidened(x), ex.Load) for x in (left, right)) and right is step.right
            origins = step.origins[-1:] if is_bare and left is not step.left else step.origins
            step = replace(step, left=left, right=right, origins=origins)
            step = settler.with_positions_checked(step) if step.terms else step
        elif isinstance(step, pg.Extern) and step.mutates:
            settler.stored.clear()
        settler.steps.append(step)
    return settler.result()


class _Settler(Editor):
    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self.stored: dict[tuple[ex.Expr, Shape], Array] = {}

    def _stored(self, step: pg.Product, role: str, x: ex.Expr, own: int, fastest: int) -> ex.Expr:
        """`own` is the dimension that only the other operand has."""
        shape = tuple(1 if dim == own else size for dim, size in enumerate(step.extents))
        if role == "right" or not step.by_rows:
            shape = tuple(size if ix.axis(dim) in x.symbols else 1 for dim, size in enumerate(shape))
        return ex.cast(self._copy(step, role, Array(shape, x), fastest).expr, step.output.dtype)

    def _copy(self, step: pg.Product, role: str, x: Array, fastest: int) -> Array:
        shape = x.shape
        # Products that read one matrix in different roles share a copy, if they want it laid out alike.
        order = [*(dim for dim in range(len(shape)) if dim != fastest), fastest]
        dims = [dim for dim in order if shape[dim] != 1]
        sizes, axes = tuple(shape[dim] for dim in dims), dict(zip(dims, ix.axes(len(dims)), strict=True))
        matrix = x.reindex(sizes, (axes.get(dim, 0) for dim in range(len(shape))))
        if (matrix.expr, sizes) not in self.stored:
            self.stored[matrix.expr, sizes] = self.store(step, role, matrix)
        return self.stored[matrix.expr, sizes].placed(dims, len(shape))

    def with_positions_checked(self, step: pg.Product) -> pg.Product:
        """Checks the gathered rows of a ragged product beforehand: once each, and those that are in no group too."""
        along = 0 if step.group else len(step.output.shape)
        shape = tuple(size if dim == along else 1 for dim, size in enumerate(step.extents))
        positions = dict.fromkeys(x for load in ex.loads([step.left, step.right]) for x in load.children)
        checked: dict[ex.Expr, ex.Expr] = {}
        for x in positions:
            is_vector = x.symbols.intersection(ix.axes(len(shape))) == {ix.axis(along)}
            if is_vector and any(isinstance(node, ex.Checked) for node in ex.walk([x])):
                checked[x] = self._copy(step, f"positions{len(checked)}", Array(shape, x), along).expr
        return step.rewritten(ex.Rewriter(known=checked))

    def _dims(self, step: pg.Product) -> tuple[int, int, int]:
        """Those of the rows, of the columns and of the sum."""
        depth, column = len(step.output.shape), column_of(step, self.strides)
        return 2 * depth - 3 - column, column, depth

    def _largest_steps(self, step: pg.Product, x: ex.Expr) -> list[Index | None]:
        loads = sorted(ex.loads([x]), key=lambda load: -self.typical(load.value.numel))
        return self.steps_through(loads[0], step.extents) if loads else [1] * len(step.extents)

    def left(self, step: pg.Product) -> ex.Expr:
        (row, column, depth), x = self._dims(step), step.left if step.panel else ex.unwidened(step.left)
        steps = self._largest_steps(step, x)
        if isinstance(x, ex.Load) and not x.children and steps[depth] is not None and 1 in (steps[row], steps[depth]):
            return step.left
        if isinstance(x, ex.Load) and step.group and steps[depth] == 1:  # each row is read where a gather finds it
            return step.left
        return self._stored(step, "left", x, column, row if steps[row] == 1 and not step.by_rows else depth)

    def right(self, step: pg.Product, is_packed: bool, frozen: frozenset[ex.Value]) -> ex.Expr:
        if step.group:  # it would be stored for each row
            return step.right
        (row, column, depth), x = self._dims(step), ex.unwidened(step.right)
        steps, extents = self._largest_steps(step, x), step.extents
        is_frozen = frozen.issuperset(load.value for load in ex.loads([x]))
        is_plain = x.dtype == torch.float32 and all(load.dtype == x.dtype for load in ex.loads([x]))
        if step.panel and not step.by_rows and depth == 2 and is_frozen and is_plain:
            matrix = Array((extents[depth], extents[column]), ex.Rewriter(ex.at_indices([0, *ix.axes(2)[::-1]]))(x))
            return in_panels(self, step, matrix, step.panel).placed([depth, column], 3).expr
        is_repeated = not is_packed and self.typical(extents[row]) > _MOST_UNPACKED_ROWS
        is_repeated |= bool(step.terms)  # its blocks of rows are small, so that threads can even out
        streams = not {1, None}.isdisjoint((steps[column], steps[depth]))
        if streams and (isinstance(x, ex.Load) or not is_repeated):
            return step.right
        return self._stored(step, "right", x, row, depth if steps[depth] == 1 else column)
