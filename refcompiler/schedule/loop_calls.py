"""Moves out of a loop's body what is the same in every iteration: its allocations, and the work on fixed operands.

    loop:                                      panels = pack(w);  t = allocate(..)
        t = allocate(..)               ->      loop:
        t = x[part] @ pack(w)                      t = x[part] @ panels

The second is freezing, as for the weights of a model. So it covers whatever the scheduler derives from such operands.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from refcompiler.backends.device import Targets
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Checked, Value, walk
from refcompiler.ir.loops import SIZE
from refcompiler.ir.memory import with_memory_from_outside

_CALL = pg.Operator("higher_order.invoke_subgraph")


def boundary_of_body(loop: pg.Extern, targets: Targets, tf32: tuple[str, ...]) -> pg.Boundary:
    """It writes to its inputs where they lie, and they are laid out as it expects, so it checks none."""
    (body, _, windows), is_chunk = loop.args, bool(loop.kwargs["chunk"])

    def may_be_copied(x: Any) -> bool:
        """A loop over chunks is there to save memory."""
        device = targets(x.device) if isinstance(x, Value) else None
        return device is not None and (
            not is_chunk or body.typical(x.numel) <= device.capabilities.largest_kept_operand
        )

    inputs = enumerate(zip(body.inputs, [None, None, *windows], strict=True))
    fixed = tuple(number for number, (x, window) in inputs if window is None and may_be_copied(x))
    # A loop with a condition may never run, and must not report a bad index then.
    nodes = walk(x for step in body.steps if isinstance(step, pg.Loop) for x in step.exprs)
    fixed = () if "condition" in loop.kwargs and any(isinstance(x, Checked) for x in nodes) else fixed
    return pg.Boundary(weights=fixed, is_step=not is_chunk, is_chunk=is_chunk, tf32=tf32)


def hoist_from_loop(args: tuple[Any, ...], chunk: int | None) -> tuple[list[pl.Instruction], tuple[Any, ...]]:
    """Given the arguments of a loop in a plan, returns what to do first, and its new arguments."""
    body, operands, windows = args
    before, body, results = _without_frozen_work(body, dict(zip(body.inputs[2:], operands, strict=True)))
    body, allocations = with_memory_from_outside(body, {SIZE: chunk or 1})
    added = [pl.View(name) for name in (*results, *(allocation.tensor for allocation in allocations))]
    return [*before, *allocations], (body, [*operands, *added], [*windows, *[None] * len(added)])


def _without_frozen_work(body: pl.Plan, operands: dict[Any, Any]) -> tuple[list[pl.Instruction], pl.Plan, list[str]]:
    """Also returns the names that its results have outside."""
    once = next((i for i in body.instructions if isinstance(i, pl.Call) and i.op == pg.ONCE), None)
    if once is None:
        return [], body, []
    (work, *given), outside = once.args, {name: f"{body.name}__{name}" for name in once.results}
    arguments = work, work.name, *(operands[view.tensor] for view in given)
    call = replace(once, op=_CALL, args=arguments, results=list(outside.values()), reason="it is the same at each step")
    layouts = [i for i in body.instructions if isinstance(i, pl.Conform) and i.tensor in outside]
    rest = tuple(i for i in body.instructions if i is not once and i not in layouts)
    before: list[pl.Instruction] = [call, *(replace(i, tensor=outside[i.tensor]) for i in layouts)]
    return before, replace(body, inputs=(*body.inputs, *outside), instructions=rest), list(outside.values())
