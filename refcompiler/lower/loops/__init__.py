"""Lowers a loop. As much of it as can be leaves the loop, as ordinary steps with one more axis for time.

body.py          the steps of one iteration, less those that are dead or the same every time
over_time.py     a step for all iterations at once
scans.py         a loop over independent rows: all of it leaves, and its state becomes a Scan
cycles.py        the combiner of that Scan
stepwise.py      any other: products with weights leave, and the rest runs step by step, as an `ir.loops.LOOP`
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.bounds import needs_of
from refcompiler.lower import safety
from refcompiler.lower.builder import Builder
from refcompiler.lower.loops.body import Body, BodyWriter, LowerGraph, copied
from refcompiler.lower.loops.scans import as_scans
from refcompiler.lower.loops.stepwise import step_by_step


def is_a_while_loop(node: fx.Node) -> bool:
    """One whose state is tensors alone, and whose condition is a tensor."""
    if getattr(node.target, "__name__", "") != "while_loop" or node.kwargs:
        return False
    test = getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr, arg-type]
    values = list(pg.flat(internals.example([node.args[2], test.graph.output_node().args[0]])))
    return all(map(internals.is_plain, values)) and not internals.has_size_from_data(values)


def lower_loop(b: Builder, lower_graph: LowerGraph, node: fx.Node, arguments: Sequence[Any], scans: bool) -> list[Any]:
    """`arguments` are what the node's have become. Returns an Array for each result that is used.

    `scans` says whether its device takes a `Recurrence`.
    """
    origin, traced, mark = b.origin, node.meta["val"], len(b.steps)
    used = {user.args[1] for user in node.users if user.users}
    writer = BodyWriter(b, lower_graph)
    write: Callable[..., Body] = writer.counted
    if node.target is not internals.LOOP:
        test, _, initial, fixed = arguments
        write, arguments = writer.conditional, [*arguments, *lower_graph(test, [*initial, *fixed])]
    with b.scope() as steps:
        body = write(*arguments, used)
    body = body.tidied(b, steps)
    b.origin = origin
    arrays = (scans and as_scans(b, body)) or step_by_step(b, body)
    # A step that has left the body belongs to the loop's node, since the graph has none of the body's.
    b.steps[mark:] = [
        x if x.origins[-1:] == (origin,) else replace(x, origins=(*x.origins, origin)) for x in b.steps[mark:]
    ]
    made = {value for step in b.steps[mark:] for value in step.writes}
    results = [_as_traced(b, arrays[k], like, made) if k in arrays else None for k, like in enumerate(traced)]
    safety.require(b, {need for step in b.steps[mark:] for need in needs_of(step)}, [])
    return results


def _as_traced(b: Builder, x: Array, traced: torch.Tensor, unclaimed: set[ex.Value]) -> Array:
    """A copy, unless it is all of a new value that has this layout already."""
    strides, value = b.sizes.shape(traced.stride()), x.expr.value if isinstance(x.expr, ex.Load) else None
    is_whole = value is not None and value in unclaimed and (x.shape, x.expr) == (value.shape, Array.of(value).expr)
    if (
        value
        and is_whole
        and all(size == 1 or a == c for size, a, c in zip(x.shape, strides, b.strides[value], strict=True))
    ):
        unclaimed.remove(value)
        return x
    return Array.of(copied(b, x, strides, b.origin.node, traced.device))
