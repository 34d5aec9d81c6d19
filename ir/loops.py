"""Loops on the host: a call that runs a body again and again, each time on other parts of some tensors.

    losses = loop over 4096 by 256:                 for first in range(0, 4096, 256):
        body(h, w, losses by dimension 0)    ->         body(first, 256, h, w, losses[first : first + 256])

A body is a program like any other, and returns nothing. Its first two inputs are the position and the size of the
current part. It leaves its results by updating the other inputs, so a tensor that stays in place is state that the loop
carries. The call stands in programs and in plans alike, and so all that knows of bodies can see inside it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Value
from refcompiler.ir.index import Index

LOOP = pg.Operator("refcompiler.loop")
POSITION, SIZE = ix.size_symbol("loop__position", 0), ix.size_symbol("loop__size", 1)


class Window(NamedTuple):
    """The part of an operand that the body sees. Along `dim`, it starts at first + direction * position."""

    dim: int
    first: Index = 0
    direction: int = 1


def loop_over(
    body: pg.Program,
    length: Index,
    chunk: int | None,
    operands: Sequence[tuple[Any, Window | None]],
    updates: Sequence[tuple[Value, Value | None]],
    reason: str,
    origins: tuple[pg.Origin, ...],
    condition: int | None = None,
) -> pg.Extern:
    """With no `chunk`, it takes one position at a time, and the body does not see a window's dimension.

    `condition` is the number of an operand that holds one bool. The loop ends as soon as that is false.
    """
    windows = [window and tuple(window) for _, window in operands]
    args = body, [operand for operand, _ in operands], windows
    kwargs = {"length": length, "chunk": chunk} | ({} if condition is None else {"condition": condition})
    is_pure = all(map(can_be_left_out, body.steps))
    return pg.Extern(
        LOOP, args, kwargs, None, reason, stays=True, updates=tuple(updates), optional=is_pure, origins=origins
    )


def can_be_left_out(step: pg.Step) -> bool:
    """Whether it does nothing but compute its results. A library call may draw random numbers, or raise."""
    if isinstance(step, pg.Extern):
        return step.optional or step.op.path.endswith("mm.out")
    return not isinstance(step, pg.Check)


def run_loop(
    body: Callable[[list[Any]], Any],
    operands: Sequence[Any],
    windows: Sequence[Any],
    length: int,
    chunk: int | None,
    condition: int | None = None,
) -> None:
    moving: list[Any] = [(number, operands[number], *window) for number, window in enumerate(windows) if window]
    for position in range(0, length, chunk or 1):
        if condition is not None and not operands[condition]:
            return
        parts, size = list(operands), min(chunk or 1, length - position)
        for number, whole, dim, first, direction in moving:
            start = first + direction * position
            parts[number] = torch.narrow(whole, dim, start, size) if chunk else torch.select(whole, dim, start)
        body([position, size, *parts])
