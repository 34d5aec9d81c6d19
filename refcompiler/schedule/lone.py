"""Finds the ops that have nothing to fuse with, and whose kernel in the library is known to be faster than ours."""

from __future__ import annotations

from collections import defaultdict

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.layout import Layout

REASON = "it has nothing to fuse with, and the library's kernel is faster"
_SMALLEST = 1 << 17  # elements; below this, the cost of a call decides
_TAKEN_BACK = ("aten.convolution", "aten.mm", "aten.addmm", "aten.bmm")  # library calls that may yet become kernels


def lone_ops(program: pg.Program, targets: Targets) -> dict[pg.Origin, str]:
    """Each with the reason for its library call."""
    steps = defaultdict[pg.Origin, list[pg.Step]](list)
    writers: dict[ex.Value, pg.Origin] = {}
    linked: set[pg.Origin] = set()
    for step in program.steps:
        is_open = isinstance(step, pg.Extern) and step.op.path.startswith(_TAKEN_BACK) and not step.stays
        if step.origins and (is_open or isinstance(step, pg.Loop)):
            steps[origin := step.origins[-1]].append(step)
            if others := {writers.get(value, origin) for value in step.reads} - {origin}:
                linked |= {origin, *others}
            writers |= dict.fromkeys(step.writes, origin)

    def typical(value: ex.Value) -> Layout:
        return Layout.at(program.hints, value.shape, program.strides[value], value.dtype)

    found = {}
    for origin in (origin for origin in steps if origin not in linked):
        made = [value for step in steps[origin] for value in step.writes if value in program.strides]
        given = dict.fromkeys(x for step in steps[origin] for x in step.reads if x in program.strides and x not in made)
        if given and made and (device := targets(made[0].device)):
            operands, result = list(map(typical, given)), max(map(typical, made), key=lambda x: x.numel)
            if max(x.numel for x in operands) >= _SMALLEST and device.library_wins(origin.op, operands, result):
                found[origin] = REASON
    return found
