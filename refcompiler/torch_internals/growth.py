"""Tells how large a graph is going to be while Dynamo traces it. A back end sees it only when it is finished."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables.lists import RangeIteratorVariable

_STEADY_ROUNDS = 16
_LEAST_EVIDENCE = 1000  # nodes


@dataclass
class _Loop:
    iterator: Any  # held, so that no other gets its id
    left: int  # rounds after the current one
    began_at: int  # the graph's size when that round began
    each: int = 0  # the nodes of the round before
    steady: int = 0  # how many rounds in a row have added just so many


def reporting_growth(check: Callable[[int], None]) -> contextlib.AbstractContextManager[Any]:
    """`check` gets a size whenever a node is added: the graph's, or what it will be at the end of a steady loop."""
    create_node, loops = SubgraphTracer.create_node, dict[int, _Loop]()

    def checked(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        check(size := len(tracer.graph.nodes) + 1)
        for frame, iterator in _ranges(tracer.output_graph.current_tx) if size >= _LEAST_EVIDENCE else ():
            loop = loops.get(id(iterator)) or loops.setdefault(id(iterator), _Loop(iterator, iterator.len, size))
            if iterator.len != loop.left:
                added = size - loop.began_at if iterator.len == loop.left - 1 else 0
                loop.steady = loop.steady + 1 if added == loop.each else 0
                loop.left, loop.began_at, loop.each = iterator.len, size, added
                if loop.steady == _STEADY_ROUNDS and _runs_straight(frame):
                    check(size + loop.left * loop.each)
        return create_node(tracer, *args, **kwargs)

    return mock.patch.object(SubgraphTracer, "create_node", checked)


def _ranges(frame: Any) -> Iterator[tuple[Any, Any]]:
    """The loops over a `range` that are under way, each with the frame that it is in."""
    while frame is not None:
        yield from ((frame, x) for x in frame.stack if type(x) is RangeIteratorVariable)
        frame = getattr(frame, "parent", None)


def _runs_straight(frame: Any) -> bool:
    """Whether the loops that a frame is in have no branch, by which one might end early or change its work."""
    code, now = frame.instructions, frame.instruction_pointer
    bodies = (range(k, frame.indexof[x.target]) for k, x in enumerate(code) if x.opname == "FOR_ITER")
    inside = [code[k].opname for body in bodies if now - 1 in body for k in body]
    return bool(inside) and not any("_IF_" in name or name == "YIELD_VALUE" for name in inside)
