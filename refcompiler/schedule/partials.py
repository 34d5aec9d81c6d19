"""Splits a reduction in two, as split-K does: one leaves partial results, and the other combines them.

    y[i0] = sum over i1 < 32, i2 < 64 of x[i0, i1, i2]    ->    partial[i0, i1] = sum over i2 < 64 of x[i0, i1, i2]
                                                                y[i0]           = sum over i1 < 32 of partial[i0, i1]

The passes that split differ only in which terms go into which partial result, and in where those lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor, Order
from refcompiler.ir.index import Shape


def partial_results(
    editor: Editor, step: pg.Folding, terms: Sequence[Array], shape: Shape, order: Order = None
) -> pg.Reduce:
    """Combines a step's terms over their last dimensions. The others have that shape, and that order in memory."""
    results = tuple(editor.temporary(output, "partial", shape, order) for output in step.outputs)
    body, reduced = tuple(term.expr for term in terms), terms[0].shape[len(shape) :]
    return pg.Reduce(results, step.combiner, body, reduced, origins=step.origins)


def split(editor: Editor, step: pg.Reduce, terms: Sequence[Array], apart: int, order: Order = None) -> list[pg.Reduce]:
    """`terms` have the result's dimensions, then `apart` more that number the partial results, and then the rest."""
    rank = len(step.outputs[0].shape)
    first = partial_results(editor, step, terms, terms[0].shape[: rank + apart], order)
    return [first, _finishing(step, list(map(Array.of, first.outputs)))]


def split_by_rows(editor: Editor, step: pg.Reduce, count: int) -> list[pg.Reduce]:
    """Leaves it to the kernel which terms go where, so that one with other work on the same rows can do this too."""
    shape = step.outputs[0].shape
    results = tuple(editor.temporary(output, "partial", (count, *shape)) for output in step.outputs)
    first = pg.SplitReduce(results, step.combiner, step.body, step.reduced, origins=step.origins)
    return [first, _finishing(step, [Array.of(value).permute([*range(1, len(shape) + 1), 0]) for value in results])]


def _finishing(step: pg.Reduce, partials: Sequence[Array]) -> pg.Reduce:
    reduced = partials[0].shape[len(step.outputs[0].shape) :]
    return replace(step, body=tuple(each.expr for each in partials), reduced=reduced)
