"""Lays the expanded states of a loop out with their channels fastest, and so all that the steps on them read and write.

    h[t, b, d, n], dt[b, d, t]      ->      h[b, n, t, d], dt[b, t, d]

The channels are the longest dimension along which the steps can be cut. Vectors then run along those in every kernel,
and a sum over the few elements of one state is a plain addition.
"""

from __future__ import annotations

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.schedule.wide.cuts import cuts_of
from refcompiler.schedule.wide.regions import Region


def with_channels_fastest(program: pg.Program, region: Region) -> pg.Program:
    cuts = cuts_of(region, program) if region.has_states else ()
    if (cut := max(cuts, key=lambda each: program.typical(each.length), default=None)) is None:
        return program
    editor = Editor(program)
    on_host = {value for step in program.steps if isinstance(step, pg.Host) for value in (*step.reads, *step.writes)}
    fixed = {*program.returned, *program.versioned, *on_host}
    copies: dict[ex.Value, ex.Value] = {}

    def with_fastest(value: ex.Value, dims: list[int]) -> list[int]:
        slow = (dim for dim in range(len(value.shape)) if dim not in dims)
        return [*sorted(slow, key=lambda dim: -program.typical(editor.strides[value][dim])), *dims]

    def along_channels(step: pg.Loop) -> pg.Loop:
        axis = ix.axis(cut.axes[step][-1])

        def on_load(value: ex.Value, at: ix.Shape) -> ex.Expr:
            if value in region.values or axis not in at or editor.strides[value][dim := at.index(axis)] in (0, 1):
                return ex.Load(value, at)
            if value not in copies:
                copies[value] = editor.temporary(value, f"by_{cut.matrix}", value.shape, with_fastest(value, [dim]))
                editor.fill(step, copies[value], Array.of(value))
            return ex.Load(copies[value], at)

        return step.rewritten(ex.Rewriter({}, step.extents, on_load))

    for step in program.steps:
        if isinstance(step, pg.Loop) and step in region.steps and step in cut.axes:
            for value in (value for value in step.writes if value in cut.dims and value not in fixed):
                dims = [*([step.dim] if isinstance(step, pg.Scan) else []), *cut.dims[value]]
                editor.strides[value] = ix.dense_strides(value.shape, with_fastest(value, dims))
            step = along_channels(step)
        editor.steps.append(step)
    return editor.result()
