"""Gives each pass over a matrix of pairs a copy of the Maps that compute it, so that no pass waits for a stored one.

    k[i, j] = exp(x[i] - y[j])                     k[i, j] = exp(x[i] - y[j]), laid out by rows
    a[i]    = sum over j of k[i, j]        ->      t[i, j] = exp(x[i] - y[j]), laid out by columns
    b[j]    = sum over i of k[i, j]                b[j]    = sum over i of t[i, j]

A *pass* is the reductions that go in one direction, and wait for none that goes in the other. With no product in it, a
matrix costs about as much to compute again as to read.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.editor import Editor
from refcompiler.schedule.simplify import with_loads_renamed
from refcompiler.schedule.wide.regions import Region


class _Pass(NamedTuple):
    number: int
    is_along_memory: bool


def copy_for_each_pass(program: pg.Program, region: Region) -> pg.Program:
    made = [step for step in region.steps if not region.values.isdisjoint(step.writes)]
    maps = {step.output: step for step in made if isinstance(step, pg.Map)}
    if region.has_products or len(maps) < len(made):
        return program
    editor, touching = Editor(program), set(region.steps)
    waits_for = defaultdict[ex.Value, set[_Pass]](set)
    copies: dict[tuple[ex.Value, int, int], ex.Value] = {}

    def wide_loads(step: pg.Loop, axis: int) -> list[tuple[ex.Value, int]]:
        """Each with its dimension that runs along an axis."""
        loads = (load for load in step.loads if load.value in maps and ix.axis(axis) in load.at)
        return [(load.value, load.at.index(ix.axis(axis))) for load in loads]

    def reading_copies(step: pg.Loop, axis: int, number: int) -> pg.Step:
        return with_loads_renamed(step, {value: copy(value, dim, number) for value, dim in wide_loads(step, axis)})

    def copy(value: ex.Value, fastest: int, number: int) -> ex.Value:
        if (value, fastest, number) not in copies:
            step = reading_copies(maps[value], fastest, number)
            order = [*(dim for dim in range(len(value.shape)) if dim != fastest), fastest]
            copies[value, fastest, number] = editor.temporary(value, f"copy{len(copies)}", value.shape, order)
            editor.steps.append(replace(step, output=copies[value, fastest, number]))  # type: ignore[call-arg]
        return copies[value, fastest, number]

    for step in program.steps:
        earlier = set().union(*(waits_for[value] for value in step.reads))
        if step in touching and isinstance(step, pg.Reduce):
            axis = max(k for k, extent in enumerate(step.extents) if extent != 1)
            direction = all(editor.strides[value][dim] == 1 for value, dim in wide_loads(step, axis))
            number = max((each.number + (each.is_along_memory != direction) for each in earlier), default=0)
            step, earlier = reading_copies(step, axis, number), {_Pass(number, direction)}
        waits_for.update(dict.fromkeys(step.writes, earlier))
        editor.steps.append(step)
    return editor.result()
