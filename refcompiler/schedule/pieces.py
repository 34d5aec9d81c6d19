"""Computes the equal pieces of a concatenation side by side, so that no iteration tests which piece it is in.

    for i0 < 16:                                      for i0 < 8:
        y[i0] = guarded(i0 - 8 >= 0,          ->          y[i0] = a[i0]
                        b[i0 - 8], a[i0])                 y[i0 + 8] = b[i0]

What the pieces have in common is then loaded and computed once, as in the gradient of a gated unit. Pieces of one
element, as in a stack or the halves of complex numbers, leave no loop at all.
"""

from __future__ import annotations

from dataclasses import replace

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import program as pg

_MOST_PIECES, _MOST_NODES = 4, 200
_SHORTEST_PIECE = 16  # along the fastest axis; a shorter one would leave a vector's lanes idle


def stacked_axes(step: pg.Loop) -> list[int]:
    """The axes along which a step chooses among a few pieces of one element."""
    short = [k for k, extent in enumerate(step.extents) if type(extent) is int and 1 < extent <= _MOST_PIECES]
    if not short or not isinstance(step, pg.Map):
        return []
    tests = {node.condition for node in ex.walk(step.exprs) if isinstance(node, ex.Guarded)}
    return [k for k in short if any(test.symbols == {ix.axis(k)} for test in tests)]


def _cut(kernel: kn.Kernel) -> tuple[int, int] | None:
    """An axis, and into how many equal pieces the kernel's tests cut it."""
    tests = {node.condition for node in kernel.nodes if isinstance(node, ex.Guarded)}
    for number, extent in enumerate(kernel.outer):
        axis = ix.axis(number)
        own = [test for test in tests if isinstance(test, ex.NonNegative) and axis in test.symbols]
        for count in range(2, _MOST_PIECES + 1) if own else ():
            if (piece := ix.exact_div(extent, count)) is None:
                continue
            is_long = number < len(kernel.outer) - 1 or ix.estimate(piece, kernel.hints) >= _SHORTEST_PIECE
            extents = (*kernel.outer[:number], piece, *kernel.outer[number + 1 :])
            shifts = [ex.Rewriter({axis: ix.add(axis, ix.mul(piece, k))}, extents) for k in range(count)]
            if (is_long if piece != 1 else len(kernel.outer) > 1) and all(
                isinstance(shift(test), ex.Const) for shift in shifts for test in own
            ):
                return number, count
    return None


def side_by_side(kernel: kn.Kernel) -> kn.Kernel:
    statements = list(kernel.statements)
    is_pointwise = len(kernel.phases) == 1 and not kernel.phases[0].inner
    if not is_pointwise or not all(isinstance(statement, kn.Let | kn.Store) for statement in statements):
        return kernel
    if kernel.read & kernel.written or len(kernel.nodes) > _MOST_NODES or (cut := _cut(kernel)) is None:
        return kernel
    number, count = cut
    axis, piece = ix.axis(number), ix.exact_div(kernel.outer[number], count)
    extents, stores = (*kernel.outer[:number], *([] if piece == 1 else [piece]), *kernel.outer[number + 1 :]), []
    later = {ix.axis(k): ix.axis(k - 1) for k in range(number + 1, len(kernel.outer))}
    for k in range(count):
        copy = ex.Rewriter(later | {axis: k} if piece == 1 else {axis: ix.add(axis, ix.mul(piece, k))}, extents)
        for statement in statements:
            if isinstance(statement, kn.Let):
                copy.known[statement.var] = copy(statement.value)  # written out, so that the copies share what is equal
            else:
                stores.append(kn.rewritten(statement, copy))
    return replace(kernel, outer=extents, phases=(kn.Phase((), tuple(stores)),))
