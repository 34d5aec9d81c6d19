"""Describes a step as a nest of loops with what it reads and writes, also where it is a call of the library.

    y = call aten.mm(x, w.T)      ->      for i0, i1, i2:  reads x[i0, i2], w[i1, i2]; writes y[i0, i1]

That is all that it takes to see whether the step can run on some of its rows alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.index import Shape
from refcompiler.lower.contractions import OUT_MATMULS
from refcompiler.lower.geometry import FORWARD, geometry_of

# The calls that work along one dimension and treat all rows alike, with the argument that names it and its default.
_ALONG_A_DIMENSION = {
    "aten.topk.default": 2,
    "aten.sort.default": 1,
    "aten.kthvalue.default": 2,
    "aten.median.dim": 1,
    "refcompiler.break_ties.default": 3,
}


class Accesses(NamedTuple):
    extents: Shape
    reads: list[ex.Load]
    writes: list[ex.Load]
    whole: Collection[int] = ()  # the axes that it must take all at once


def is_matmul(step: pg.Step) -> bool:
    return isinstance(step, pg.Extern) and step.op.path in OUT_MATMULS


def is_convolution(step: pg.Step) -> bool:
    return isinstance(step, pg.Extern) and step.op.path == FORWARD and bool(geometry_of(step))


def compares_floats(step: pg.Step) -> bool:
    """Whether it tests two computed numbers for equality, so that their last bits matter."""
    nodes = ex.walk(step.exprs) if isinstance(step, pg.Loop) else ()
    tests = (node.args for node in nodes if isinstance(node, ex.Op) and node.name == "eq")
    return any(a.dtype.is_floating_point and ex.loads([a]) and ex.loads([b]) for a, b in tests)


def operand_axes(call: pg.Extern) -> list[tuple[pg.Ref, list[int]]]:
    """Each tensor that a call takes, with the axis of the call's nest that runs along each of its dimensions."""
    if is_convolution(call):  # the batch is all that its tensors share
        image, *others = (x for x in call.args if isinstance(x, pg.Ref))
        fresh = itertools.count(len(image.shape))
        of_image = [0, *(next(fresh) for _ in image.shape[1:])]
        return [(image, of_image), *((x, [next(fresh) for _ in x.shape]) for x in others)]
    if not is_matmul(call):
        return [(x, list(range(len(x.shape)))) for x in call.args if isinstance(x, pg.Ref)]
    *addends, left, right = call.args
    *batch, rows, columns, depth = range(len(left.shape) + 1)
    broadcast = [(x, list(range(depth - len(x.shape), depth))) for x in addends]
    return [*broadcast, (left, [*batch, rows, depth]), (right, [*batch, depth, columns])]


def accesses_of(step: pg.Step) -> Accesses | None:
    """None for a step that can only run as a whole."""
    if isinstance(step, pg.Scatter):
        reads = [*step.loads, ex.Load(step.base, step.at)]
        return Accesses(step.domain, reads, [ex.Load(step.output, step.at)])
    if isinstance(step, pg.Loop):
        dim = len(step.extents) - 1 if isinstance(step, pg.LastState) else getattr(step, "dim", None)
        return Accesses(step.extents, step.loads, _whole_results(step), () if dim is None else (dim,))
    if not isinstance(step, pg.Extern) or step.reveals or step.aliases or step.updates:
        return None
    if not all(x.strides is not None for x in step.args if isinstance(x, pg.Ref)):
        return None
    if is_matmul(step) and step.args[-2].shape[-1] == step.args[-1].shape[-2]:
        extents, whole = (*step.results.shape, step.args[-2].shape[-1]), range(0)
    elif is_convolution(step):
        extents = (
            *step.results.shape,
            *(size for x, axes in operand_axes(step) for size, k in zip(x.shape, axes, strict=True) if k),
        )
        whole = range(1, len(extents))
    elif step.op.path in _ALONG_A_DIMENSION and step.args[0].shape:
        extents, place = step.args[0].shape, _ALONG_A_DIMENSION[step.op.path]
        if any(len(value.shape) != len(extents) for value in step.writes):
            return None  # it drops that dimension
        dim = (step.args[place] if place < len(step.args) else -1) % len(extents)
        whole = range(dim, dim + 1)
    else:
        return None
    reads = [Array.viewing(ref).placed(axes, len(extents)).load for ref, axes in operand_axes(step)]
    return Accesses(extents, reads, _whole_results(step), whole)


def _whole_results(step: pg.Step) -> list[ex.Load]:
    return [Array.of(value).load for value in step.writes]
