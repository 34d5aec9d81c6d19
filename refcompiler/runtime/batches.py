"""Turns a run of launches into one native call, with the temporaries inside it in a shared workspace.

For example:

    t = allocate(...); kernel0(x, t)
    y = allocate(...); kernel1(t, y)      ->      y = allocate(...); batch0(x, y)      # t is 0 bytes into the workspace
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends.device import BatchEntry, Device, Launcher, Offset
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir.errors import raise_fault
from refcompiler.ir.memory import plan_memory, without_memory_plan
from refcompiler.runtime.printer import kernel_name, place_of

# A batch allocates its results early and frees its inputs late, and a workspace stays. This much of each may add up.
_MOST_HELD, _LARGEST_WORKSPACE = 4 << 20, 32 << 20
_ALIGNMENT = 64


class _Sizes(NamedTuple):
    nbytes: Mapping[str, int]  # of the tensors whose sizes are fixed
    last_use: Mapping[str, int]
    temporaries: Container[str]  # those that may live in a workspace


def _measure(plan: pl.Plan, instructions: Sequence[pl.Instruction]) -> _Sizes:
    nbytes, last_use = {}, pl.last_uses(instructions) | dict.fromkeys(pl.tensors_in(plan.outputs), len(instructions))
    for i in instructions:
        if isinstance(i, pl.Allocate | pl.Conform) and type(extent := ix.storage_extent(i.shape, i.strides)) is int:
            nbytes[i.tensor] = -(-extent * i.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return _Sizes(nbytes, last_use, nbytes if plan.reuses_memory else ())


def _runs(
    instructions: Sequence[pl.Instruction], sizes: _Sizes, can_batch: Callable[[torch.device], bool]
) -> Iterator[range]:
    """Stretches of allocations and launches on one device, each ending in a launch."""
    start, held, born = 0, 0, dict[str, int]()
    device = None
    for position, i in enumerate(instructions):
        joins = isinstance(i, pl.Allocate | pl.Launch) and can_batch(i.device) and device in (None, i.device)
        if isinstance(i, pl.Allocate) and joins:
            born[i.tensor] = sizes.nbytes.get(i.tensor, _MOST_HELD // 4)
            held += born[i.tensor]
        elif isinstance(i, pl.Launch) and joins:
            for name in (name for name in i.tensors if sizes.last_use[name] == position):
                is_temporary = name in born and name in sizes.temporaries
                held += -born[name] if is_temporary else sizes.nbytes.get(name, 0)
        full = isinstance(i, pl.Launch) and held > _MOST_HELD
        device = i.device if joins and not full else None  # type: ignore[union-attr]
        if not joins or full:
            yield range(start, position + joins)
            start, held, born = position + 1, 0, {}
    yield range(start, len(instructions))


def _place(run: range, instructions: Sequence[pl.Instruction], sizes: _Sizes) -> tuple[dict[str, int], int]:
    """An offset for each temporary, the lowest at which it meets no live one, and the size of the workspace."""
    offsets: dict[str, int] = {}
    live: list[str] = []
    total = 0
    for position in run:
        i = instructions[position]
        if isinstance(i, pl.Allocate) and i.tensor in sizes.temporaries and sizes.last_use[i.tensor] in run:
            live = sorted((name for name in live if sizes.last_use[name] > position), key=offsets.__getitem__)
            size, offset = sizes.nbytes[i.tensor], 0
            for name in live:
                if offsets[name] - offset < size:
                    offset = max(offset, offsets[name] + sizes.nbytes[name])
            if offset + size <= _LARGEST_WORKSPACE:
                offsets[i.tensor], total = offset, max(total, offset + size)
                live.append(i.tensor)
    return offsets, total


def fail_at(places: Sequence[str], number: int, fault: int) -> None:
    raise_fault(fault, places[number])


def named(*launchers: tuple[str, Launcher]) -> Launcher:
    """Calls each launcher in turn, under its name in PyTorch's profiler."""

    def launch(*args: Any) -> int:
        for name, launcher in launchers:
            with internals.profiler_range(name):
                if fault := launcher(*args):
                    return fault
        return 0

    return launch


def batch_launches(
    plan: pl.Plan, devices: Mapping[torch.device, Device], launchers: Mapping[str, Launcher], profiled: bool = False
) -> tuple[pl.Plan, dict[str, Launcher]]:
    """The plan with its runs batched, and the launchers of the batches.

    A `profiled` batch uses the same memory, but returns after each kernel, so that each has its own name and time.
    """
    old = without_memory_plan(plan)
    sizes, batches = _measure(plan, old), dict[str, Launcher]()
    new: list[pl.Instruction] = []
    done = 0
    for run in _runs(old, sizes, lambda where: where in devices and devices[where].capabilities.batches):
        launches = [i for position in run if isinstance(i := old[position], pl.Launch)]
        if len(launches) < 2:
            continue
        offsets, workspace = _place(run, old, sizes)
        tensors = {name: None for launch in launches for name in launch.tensors if name not in offsets}
        scalars = {symbol: None for launch in launches for symbol in launch.scalars}
        numbers = {argument: k for k, argument in enumerate([*tensors, *scalars])}
        entries = [
            BatchEntry(
                launchers[kernel_name(launch.kernel, launch.device)],
                [Offset(offsets[x]) if x in offsets else numbers[x] for x in (*launch.tensors, *launch.scalars)],
            )
            for launch in launches
        ]
        places = [place_of(launch, plan) for launch in launches]
        batch = pl.Launch(f"kernel{len(batches)}_batch", tuple(tensors), tuple(scalars), launches[0].device, ())
        parts = [slice(k, k + 1) for k in range(len(entries))] if profiled else [slice(None)]
        calls = [
            devices[batch.device].batch(
                entries[part], len(tensors), batch.scalars, workspace, partial(fail_at, places[part])
            )
            for part in parts
        ]
        batches[kernel_name(batch.kernel, batch.device)] = (
            named(*zip((launch.kernel for launch in launches), calls, strict=True)) if profiled else calls[0]
        )
        allocations = [i for position in run if isinstance(i := old[position], pl.Allocate) and i.tensor not in offsets]
        new += [*old[done : run.start], *allocations, batch]
        done = run.stop
    return (plan_memory(replace(plan, instructions=(*new, *old[done:]))) if batches else plan), batches
