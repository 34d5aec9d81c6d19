"""Lets the kernels on both sides of a dropout fuse, where the library has to draw its mask.

    t         = x + bias                          _, keep = call aten.native_dropout(unset, 0.1)
    d, keep   = call aten.native_dropout(t, 0.1)  t       = x + bias
    y         = d + residual              ->      d       = t * keep * 1.1111
                                                  y       = d + residual

On a GPU, eager's dropout is one kernel, and which random number an element gets follows from how that is launched. No
other op draws the same mask. But the mask depends only on the shape, dtype and layout of the input, so it can be drawn
first, from a tensor whose contents were never set.

The library then moves as many bytes as before, and the kernel reads the mask too. So this pays only where neither the
input nor the result has to be stored for another reason.
"""

from __future__ import annotations

from dataclasses import replace

import numpy

from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.ir.ops import compute_dtype


def draw_masks_first(program: pg.Program) -> pg.Program:
    calls = [x for x in program.steps if isinstance(x, pg.Extern) and x.op.path == "aten.native_dropout.default"]
    if not calls:
        return program
    maps = {step.output for step in program.steps if isinstance(step, pg.Map)}
    stored = {*program.returned, *program.versioned}
    stored.update(
        value for step in program.steps if isinstance(step, pg.Host) and step not in calls for value in step.reads
    )
    editor = Editor(program)
    for step in program.steps:
        if isinstance(step, pg.Extern) and step in calls and not step.stays and not step.kwargs:
            (x, probability, is_training), (result, _) = step.args, step.results
            # At 0 and 1 eager draws nothing. A view may be dense in another way than the tensor that stands in for it.
            is_drawn = is_training is not False and type(probability) is float and 0 < probability < 1
            is_dense = x.value in maps and x.is_whole
            if is_drawn and is_dense and x.value.dtype.is_floating_point and stored.isdisjoint((x.value, result)):
                _apply_outside(editor, step)
                continue
        editor.steps.append(step)
    return editor.result()


def _apply_outside(editor: Editor, call: pg.Extern) -> None:
    (x, probability, is_training), (result, keep) = call.args, call.results
    unset, ignored = result.derived("unset"), result.derived("ignored")
    editor.strides |= {unset: editor.strides[x.value], ignored: editor.strides[result]}
    editor.steps.append(replace(call, args=(pg.Into(unset), probability, is_training), results=(ignored, keep)))
    # Eager rounds the chance of keeping to the dtype that it computes in, and then takes its reciprocal.
    dtype = compute_dtype(result.dtype)
    scale = 1 / float(numpy.dtype(f"f{dtype.itemsize}").type(1 - probability))
    editor.fill(call, result, (Array.viewing(x).widen() * Array.of(keep).to(dtype) * scale).to(result.dtype))
