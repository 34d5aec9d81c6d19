"""Freezing: moves the steps that depend on weights alone into a body that runs once, and again only if one changes.

For example:

    scale[i0] = weight[i0] / sqrt(variance[i0])      ->      scale = call once(body, weight, variance)
    y[i0, i1] = x[i0, i1] * scale[i1]                        y[i0, i1] = x[i0, i1] * scale[i1]
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from refcompiler.ir import program as pg
from refcompiler.ir.expr import Value


def frozen_values(program: pg.Program, weights: Collection[int]) -> frozenset[Value]:
    """The inputs with those numbers, and all that is computed from them alone and never changed or given away."""
    changing = program.versioned
    frozen = {x for k in weights if isinstance(x := program.inputs[k], Value) and x not in changing}
    changing.update(program.returned)
    changing.update(v for step in program.steps if isinstance(step, pg.Extern) and step.aliases for v in step.reads)
    for step in program.steps:
        layouts = [[value.shape, program.strides.get(value, ())] for value in (*step.reads, *step.writes)]
        is_fixed = not step.symbols and not pg.symbols_in(layouts) and frozen.issuperset(step.reads)
        if isinstance(step, pg.Loop) and step.reads and is_fixed and changing.isdisjoint(step.writes):
            frozen.update(step.writes)
    return frozenset(frozen)


def hoist_frozen(program: pg.Program, weights: Collection[int]) -> pg.Program:
    frozen = frozen_values(program, weights) if weights else frozenset()
    early = [step for step in program.steps if step.writes and frozen.issuperset(step.writes)]
    if not early:
        return program
    late = [step for step in program.steps if not (step.writes and frozen.issuperset(step.writes))]
    read_early, read_late = ({value for step in steps for value in step.reads} for steps in (early, late))
    inputs = tuple(x for x in program.inputs if x in read_early)
    results = [value for step in early for value in step.writes if value in read_late]
    arguments, outputs = ([pg.Ref.whole(v, program.strides[v]) for v in values] for values in (inputs, results))
    body = replace(program, name=f"{program.name}_once", inputs=inputs, steps=tuple(early), outputs=tuple(outputs))
    reason = "it depends on frozen weights alone"
    call = pg.Extern(pg.ONCE, (replace(body, constants={}), *arguments), {}, results, reason, origins=early[0].origins)
    return replace(program, steps=(call, *late))
