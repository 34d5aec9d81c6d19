"""Removes steps that nothing needs, and steps that repeat an earlier one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from refcompiler.ir import program as pg
from refcompiler.ir.expr import Load, Rewriter, Value


def remove_dead_steps(program: pg.Program) -> pg.Program:
    """Library calls and checks stay: they may draw random numbers, print, or raise."""
    inputs = set(program.inputs)
    live: set[object] = {*program.returned, *pg.symbols_in(program.outputs)}
    live.update(value for value, root in program.storage.items() if root in inputs)
    kept, has_bindings = [], any(step.binds for step in program.steps)
    for step in reversed(program.steps):
        stays = isinstance(step, pg.Check) or (isinstance(step, pg.Extern) and not step.optional)
        if stays or not live.isdisjoint((*step.writes, *step.binds)):
            kept.append(step)
            live.update(step.reads)
            if has_bindings:
                layouts = [(value.shape, program.strides.get(value)) for value in (*step.reads, *step.writes)]
                live.update(step.symbols, pg.symbols_in(layouts))
    return replace(program, steps=tuple(reversed(kept)))


def with_loads_renamed(step: pg.Step, renamed: Mapping[Value, Value]) -> pg.Step:
    if not isinstance(step, pg.Loop) or not any(load.value in renamed for load in step.loads):
        return step
    return step.rewritten(Rewriter(on_load=lambda value, at: Load(renamed.get(value, value), at)))


def share_common_steps(program: pg.Program) -> pg.Program:
    """Points loads at the first of several equal steps. Outputs and library calls keep their own tensors."""
    overwritten = program.versioned
    first: dict[object, pg.Step] = {}
    renamed: dict[Value, Value] = {}
    steps = []
    for step in program.steps:
        step = with_loads_renamed(step, renamed)
        steps.append(step)
        if isinstance(step, pg.Extern) and step.mutates:
            first.clear()
        if isinstance(step, pg.Map | pg.Reduce) and overwritten.isdisjoint(step.writes):
            output = step.writes[0]
            key = step.exprs, step.extents, getattr(step, "combiner", None), output.device, program.strides[output]
            if (earlier := first.setdefault(key, step)) is not step:
                renamed.update(zip(step.writes, earlier.writes, strict=True))
    return replace(program, steps=tuple(steps))
