"""Turns a scatter that puts whole rows in another order into a gather, which its readers can inline.

    y = zeros with [order[i0], i1] = x[i0, i1]     ->     source    = -1 with [order[i0]] = i0
                                                          y[i0, i1] = x[source[i0], i1] if source[i0] >= 0 else 0

Only positions are scattered then. That is how the results of a mixture's experts reach each token's weighted sum.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, as_array, position_dtype, where
from refcompiler.ir.editor import Editor
from refcompiler.schedule.simplify import remove_dead_steps

_SHORTEST_ROW = 16  # a shorter one costs as little to move as its position does


def gather_permuted_rows(program: pg.Program) -> pg.Program:
    editor, storage = Editor(program), dict(program.storage)
    maps = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
    is_mutated = any(isinstance(step, pg.Extern) and step.mutates for step in program.steps)
    for step in program.steps:
        is_candidate = isinstance(step, pg.Scatter) and not is_mutated and _permutes_rows(step, program)
        if isinstance(step, pg.Scatter) and is_candidate and (fill := _constant(step.base, maps)):
            editor.fill(step, step.output, _gathered(editor, storage, step, fill))
            del storage[step.output]
        else:
            editor.steps.append(step)
    return program if storage == program.storage else remove_dead_steps(replace(editor.result(), storage=storage))


def _permutes_rows(step: pg.Scatter, program: pg.Program) -> bool:
    """Whether it overwrites as many whole rows as its base has, and is the only update of that."""
    shape = step.output.shape
    if step.combiner or step.domain != shape or len(shape) < 2 or step.at[1:] != pg.own_indices(shape)[1:]:
        return False
    choice = ix.symbols(step.at[0]) | step.condition.symbols
    is_by_row = isinstance(step.at[0], ix.Indirect) and choice.isdisjoint(ix.axes(len(shape))[1:])
    is_large = ix.proves_le(2, shape[0]) or (ix.is_symbolic(shape[0]) and ix.proves_le(1, shape[0]))
    if not is_by_row or not is_large or program.typical(*shape[1:]) < _SHORTEST_ROW:
        return False
    return [value for value, root in program.storage.items() if root is program.root(step.base)] == [step.output]


def _constant(value: ex.Value, maps: dict[ex.Value, pg.Map]) -> ex.Const | None:
    """What all its elements are, if they are copies of one number."""
    body = maps[value].body if value in maps else None
    if isinstance(body, ex.Load) and not body.children:
        return _constant(body.value, maps)
    return body if isinstance(body, ex.Const) else None


def _gathered(editor: Editor, storage: dict[ex.Value, ex.Value], step: pg.Scatter, fill: ex.Const) -> Array:
    shape, rows = step.domain, step.domain[0]
    dtype = position_dtype(rows)
    unset = editor.store(step, "unset", as_array(-1, dtype).expand([rows])).load.value
    sources = editor.temporary(step.output, "sources", (rows,), dtype=dtype)
    storage[sources], positions = unset, ex.index_value(ix.axis(0), dtype)
    editor.steps.append(replace(step, output=sources, base=unset, domain=(rows,), at=step.at[:1], update=positions))
    source = Array.of(sources).placed([0], len(shape))
    row = ix.Indirect(ex.cast(source.max(0).expr, torch.int64), rows)
    return where(source >= 0, Array(shape, step.update).along(0, rows, row), Array((), fill))
