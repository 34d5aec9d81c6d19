"""Under `max-autotune`, times each product or convolution that it adds against the library's, and keeps the faster.

A trial is the product with the pointwise steps that follow it, since those cost a generated kernel next to nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import Timer
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Value
from refcompiler.ir.layout import Layout
from refcompiler.ir.plan import Call, Plan
from refcompiler.lower.geometry import BACKWARD, FORWARD
from refcompiler.lower.grouped import GROUPED_OPS, grouped_products_of
from refcompiler.options import NONE, Options
from refcompiler.runtime.executable import Executable
from refcompiler.schedule import schedule

_PRODUCTS = ("aten.mm.out", "aten.addmm.out", "aten.bmm.out", FORWARD, BACKWARD, *GROUPED_OPS)


def keep_faster_library_calls(program: pg.Program, options: Options, emit: Callable[..., Any]) -> pg.Program:
    if not options.autotune or options.absent:
        return program
    tuned = replace(options, mode="max-autotune-no-cudagraphs", extensions=NONE)
    verdicts: dict[object, str | None] = {}

    def timed(step: pg.Step) -> pg.Step:
        if not isinstance(step, pg.Extern) or step.op.path not in _PRODUCTS or not step.writes:
            return step
        where = step.writes[0].device
        timer = (device := options.target(where)) and device.timer(where.index)
        if not timer:
            return step
        trial = _with_epilogue(step, program)
        ours, theirs = (
            schedule(trial, options.target, each, pg.Boundary()).plan
            for each in (tuned, replace(tuned, mode="default"))
        )
        if _calls(ours) >= _calls(theirs):
            return step
        key = tuple(ours.kernels.values())
        if key not in verdicts:
            built = (Executable(plan, emit(plan, tuned)[0], tuned) for plan in (ours, theirs))
            verdicts[key] = _verdict(trial, timer, *built)
        return replace(step, reason=reason, stays=True) if (reason := verdicts[key]) else step

    return replace(program, steps=tuple(map(timed, program.steps)))


def _calls(plan: Plan) -> int:
    return sum(isinstance(instruction, Call) for instruction in plan.instructions)


def _with_epilogue(product: pg.Extern, program: pg.Program) -> pg.Program:
    steps, made, size = list[pg.Step]([product]), list(product.writes), product.writes[0].numel
    for step in program.steps[program.steps.index(product) + 1 :]:
        is_pointwise = isinstance(step, pg.Map) and step.output.numel == size and step.output not in program.storage
        # Random integers could be bad indices or divisors.
        takes_floats = all(value in made or value.dtype.is_floating_point for value in step.reads)
        if is_pointwise and takes_floats and any(value in made for value in step.reads):
            steps.append(step)
            made += step.writes
    used = {*program.returned, *(value for step in program.steps if step not in steps for value in step.reads)}
    given = dict.fromkeys(value for step in steps for value in step.reads if value not in made)
    strides = {value: program.strides[value] for value in (*given, *made)}
    symbols = pg.symbols_in([[value.shape, strides[value]] for value in strides]).union(*(x.symbols for x in steps))
    outputs = tuple(pg.Ref.whole(value, strides[value]) for value in made if value in used)
    return pg.Program(
        "trial", (*sorted(symbols, key=str), *given), tuple(steps), outputs, strides, {}, {}, program.hints
    )


def _verdict(trial: pg.Program, timer: Timer, ours: Executable, theirs: Executable) -> str | None:
    """Why the library keeps the product, if it does."""
    if any(ix.is_symbol(x) and x.is_integer and x not in trial.hints for x in trial.inputs):
        return "its sizes are not known in time to try a generated kernel against it"
    inputs = [_sample(x, trial) if isinstance(x, Value) else trial.hints.get(x, 1.0) for x in trial.inputs]
    _even_out_groups(trial, dict(zip(trial.inputs, inputs, strict=True)))
    runs = ours.entry_point(), theirs.entry_point()
    generated, library = (timer(lambda run=run: run(list(inputs))) for run in runs)  # type: ignore[misc]
    return (
        f"it took {library * 1e6:.1f} µs, and a generated kernel {generated * 1e6:.1f}"
        if library <= generated
        else None
    )


def _even_out_groups(trial: pg.Program, samples: dict[Any, Any]) -> None:
    """Gives each group of a grouped product as many rows. Random offsets would leave all of them empty."""
    call = trial.steps[0]
    assert isinstance(call, pg.Extern)
    for product in grouped_products_of(call, trial)[:1]:
        offsets, groups = product.offsets.load, trial.typical(product.offsets.numel)
        for group in range(groups):
            at = tuple(ix.estimate(ix.substitute(x, {ix.axis(0): group}), trial.hints) for x in offsets.at)
            samples[offsets.value][at] = trial.typical(product.length) * (group + 1) // groups


def _sample(value: Value, trial: pg.Program) -> torch.Tensor:
    """Not zeros, which a GPU multiplies with less power and so at a higher clock rate."""
    layout = Layout.at(trial.hints, value.shape, trial.strides[value], value.dtype)
    row = torch.rand(layout.extent, device=value.device, generator=torch.Generator(value.device))
    return row.to(value.dtype).as_strided(layout.shape, layout.strides)
