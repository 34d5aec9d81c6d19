"""Turns a loop whose body only launches kernels into one native call, with no Python between its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import BatchEntry, Device, Launcher, Repeat
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir.loops import LOOP
from refcompiler.ir.program import Operator
from refcompiler.runtime.batches import fail_at
from refcompiler.runtime.printer import kernel_name, place_of


def with_native_loops(
    plan: pl.Plan, devices: Mapping[torch.device, Device], launchers: Mapping[str, Launcher]
) -> tuple[pl.Plan, dict[Operator, Callable[..., None]]]:
    """The plan with an operator of its own for each such loop, and the functions for those."""
    callees: dict[Operator, Callable[..., None]] = {}

    def visit(i: pl.Instruction) -> pl.Instruction:
        if not isinstance(i, pl.Call) or not i.bodies:
            return i
        if i.op != LOOP or i.kwargs["chunk"] or not (launches := _launches_of(i.bodies[0], devices)):
            return i.with_each_body(in_plan)
        op = Operator(f"{LOOP.path}{len(callees)}")
        callees[op] = _native(i, launches, devices[launches[0].device], launchers)
        return replace(i, op=op, args=i.args[1:], kwargs={"length": i.kwargs["length"]})

    def in_plan(part: pl.Plan) -> pl.Plan:
        return replace(part, instructions=tuple(map(visit, part.instructions)))

    return in_plan(plan), callees


def _launches_of(body: pl.Plan, devices: Mapping[torch.device, Device]) -> list[pl.Launch]:
    """Empty unless it does nothing else, and on one device that can batch them."""
    work = [i for i in body.instructions if not isinstance(i, pl.Free)]
    launches = [i for i in work if isinstance(i, pl.Launch) and devices[i.device].capabilities.batches]
    return launches if len(launches) == len(work) and len({i.device for i in launches}) == 1 else []


def _native(
    loop: pl.Call, launches: Sequence[pl.Launch], device: Device, launchers: Mapping[str, Launcher]
) -> Callable[..., None]:
    body, _, windows = loop.args
    inputs, condition = body.inputs[2:], loop.kwargs.get("condition")
    tensors = [k for k, x in enumerate(inputs) if isinstance(x, str)]
    sizes = [k for k, x in enumerate(inputs) if ix.is_symbol(x)]
    moving = [k for k in tensors if windows[k]]
    # The batch takes the tensors, the sizes, the bytes by which each tensor moves, and the count of steps.
    number = {inputs[k]: place for place, k in enumerate([*tensors, *sizes])}
    counts = [ix.size_symbol(f"count{k}") for k in range(len(moving) + 1)]
    moves = [(number[inputs[k]], place) for place, k in enumerate(moving, len(number))]
    repeat = Repeat(len(number) + len(moving), None if condition is None else number[inputs[condition]], moves)
    entries = [
        BatchEntry(launchers[kernel_name(i.kernel, i.device)], [number[x] for x in (*i.tensors, *i.scalars)])
        for i in launches
    ]
    fail = functools.partial(fail_at, [place_of(launch, body) for launch in launches])
    batch = device.batch(entries, len(tensors), [*(inputs[k] for k in sizes), *counts], 0, fail, repeat)

    def run(operands: list[Any], windows: Sequence[Any], length: int) -> None:
        distances = []
        for k in moving:
            whole, (dim, first, direction) = operands[k], windows[k]
            distances.append(direction * whole.stride(dim) * whole.element_size())
            operands[k] = whole.select(dim, first) if first else whole
        batch(*(operands[k] for k in (*tensors, *sizes)), *distances, length)

    return run
