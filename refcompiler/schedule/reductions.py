"""Reshapes the reductions that would make poor loops: tiny windows, and one-hot sums."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg

_LARGEST_UNROLLED_WINDOW = 27


def _is_window(step: pg.Reduce) -> bool:
    """Whether the result's axes and the reduced ones meet in one index, as they do in pooling."""
    rank = len(step.outputs[0].shape)
    for index in (index for load in step.loads for index in load.at):
        numbers = [n for symbol in ix.symbols(index) if (n := ix.axis_number(symbol)) is not None]
        if numbers and min(numbers) < rank <= max(numbers):
            return True
    return False


def unroll_windows(program: pg.Program) -> pg.Program:
    steps: list[pg.Step] = []
    for step in program.steps:
        size = ix.mul(*step.reduced) if isinstance(step, pg.Reduce) else None
        if (
            not isinstance(step, pg.Reduce)
            or type(size) is not int
            or size > _LARGEST_UNROLLED_WINDOW
            or (size > 1 and not _is_window(step))
        ):
            steps.append(step)
        else:
            shape = step.outputs[0].shape
            points = itertools.product(*map(range, step.reduced)) if size else ()
            rewriters = (ex.Rewriter(dict(zip(ix.axes(len(p), len(shape)), p, strict=True)), shape) for p in points)
            states = [tuple(map(rewrite, step.body)) for rewrite in rewriters]
            start = [step.combiner.identity] if step.combiner.name == "sum" or not size else []  # -0.0 sums to 0.0
            total = functools.reduce(step.combiner.combine, start + states)
            steps += [
                pg.Map(output, body, origins=step.origins) for output, body in zip(step.outputs, total, strict=True)
            ]
    return replace(program, steps=tuple(steps))


def _without_a_loop(step: pg.Reduce, body: ex.Expr) -> ex.Expr | None:
    """A sum of one-hot terms and of terms that are the same in every iteration, as label smoothing gives."""
    if step.combiner.name != "sum" or len(step.reduced) != 1 or not ix.proves_le(1, step.reduced[0]):
        return None
    if isinstance(body, ex.Op) and body.name == "add" and body.dtype in (torch.float32, torch.float64):
        axis, count = ix.axis(len(step.outputs[0].shape)), ex.cast(ex.index_value(*step.reduced), body.dtype)
        same, other = sorted(body.operands, key=lambda side: axis in side.symbols)
        if axis not in same.symbols and (rest := _without_a_loop(step, other)) is not None:
            return ex.op("add", ex.op("mul", same, count), rest)
    return _only_term(step, body)


def _only_term(step: pg.Reduce, body: ex.Expr) -> ex.Expr | None:
    """The sum of where(i == chosen, term, 0) over i, if neither `chosen` nor `term` depends on i."""
    axis = ix.axis(len(step.outputs[0].shape))
    casts: list[torch.dtype] = []
    while isinstance(body, ex.Cast):  # 0 stays 0 in any dtype
        body, casts = body.operand, [body.dtype, *casts]
    if not (isinstance(body, ex.Op) and body.name == "where"):
        return None
    test, term, other = body.operands
    if not (isinstance(test, ex.Op) and test.name == "eq" and other is ex.const(0, other.dtype)):
        return None
    position, chosen = sorted(test.operands, key=lambda side: axis not in side.symbols)
    is_position = chosen.dtype in (torch.int32, torch.int64) and position is ex.index_value(axis, chosen.dtype)
    if not is_position or axis in chosen.symbols | term.symbols:
        return None
    if chosen.dtype == torch.int32 and not ix.proves_le(step.reduced[0], 2**31):
        return None
    term, other = functools.reduce(ex.cast, casts, term), ex.const(0, step.body[0].dtype)
    wide = ex.cast(chosen, torch.int64)
    inside = ex.op("and", ex.op("le", ex.const(0, torch.int64), wide), ex.op("lt", wide, ex.index_value(*step.reduced)))
    return ex.op("add", ex.op("where", inside, term, other), other)  # adding 0 turns -0 into 0, as the sum did


def collapse_one_hot_sums(program: pg.Program) -> pg.Program:
    """The gradient of a classification loss has one of these, over every class of every row."""
    steps = list(program.steps)
    for position, step in enumerate(steps):
        if type(step) is pg.Reduce and (term := _without_a_loop(step, step.body[0])) is not None:
            steps[position] = pg.Map(step.outputs[0], term, origins=step.origins)
    return replace(program, steps=tuple(steps))
