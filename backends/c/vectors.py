"""Writes a loop over vectors, and says what one costs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.folds import Accumulator
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.ops import OPS


def cost_of(exprs: Iterable[ex.Expr], effects: int) -> int:
    """In additions, of one iteration that evaluates some expressions, and stores or folds so many values."""
    nodes = list(ex.walk(exprs))
    accesses = effects + sum(isinstance(node, ex.Load) for node in nodes)
    return sum(OPS[node.name].cost for node in nodes if isinstance(node, ex.Op)) + TUNING.access_cost * accesses


def cost(phase: kn.Phase) -> int:
    return cost_of(phase.exprs, sum(not isinstance(statement, kn.Let) for statement in phase.statements))


def work_of(kernel: kn.Kernel) -> Index:
    return ix.mul(*kernel.outer, ix.add(*(ix.mul(*phase.inner, cost(phase)) for phase in kernel.phases)))


def accumulators_for(cost: int, vectors: int) -> int:
    """How many vectors a loop that folds takes at once. A light one waits on its accumulator, so it gets several."""
    return 1 if vectors < 8 or cost > TUNING.medium_loop else 2 if cost > TUNING.light_loop else 4


def vector_loops(
    w: ExpressionWriter,
    parent: Block,
    axis: Symbol,
    span: tuple[str, str],
    extent: Index,
    copies: int,
    body: Callable[[Block, str], None],
    accumulators: Sequence[Accumulator] = (),
) -> None:
    """Covers a span of an axis with whole vectors, `copies` at a time, and then the rest under a mask.

    The span must hold whole iterations, unless it reaches the axis's end. `body` is also given the number of the copy.
    """
    width, (start, end) = w.width, span
    step, cursor = width * copies, w.fresh("at")
    parent.lines.append(f"i64 {cursor} = {start};")
    conditional = not ix.proves_le(1, extent)
    if not ix.proves_le(extent, step - 1):
        loop = parent.child(conditional=conditional)
        inside = loop.child([axis], axis, w.all_lanes) if copies > 1 else loop
        inside.axes, inside.lane, inside.on = (axis,), axis, w.all_lanes
        inside.lines.append(f"i64 {axis} = {cursor}{f' + {width} * copy' if copies > 1 else ''};")
        body(inside, "copy" if copies > 1 else "0")
        if copies > 1:
            inside.close(f"UNROLL for (int copy = 0; copy < {copies}; copy++)")
        for accumulator in accumulators:
            accumulator.after_iteration(loop)
        loop.close(f"for (; {cursor} + {step} <= {end}; {cursor} += {step})")
    if ix.exact_div(extent, step) is None:
        on = w.all_lanes if ix.exact_div(extent, width) is not None else w.fresh("on")
        rest = parent.child([axis], axis, on, conditional)
        if on != w.all_lanes:
            rest.lines.append(f"lanes {on} = first_x{width}({end} - {axis});")
        body(rest, "0")
        rest.close(f"for (i64 {axis} = {cursor}; {axis} < {end}; {axis} += {width})")
