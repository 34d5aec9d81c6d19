"""What a pass needs to write a program anew with temporaries of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.index import Index, Shape

Order = Sequence[int] | None  # of dimensions in memory, slowest first; None is row-major


class Editor:
    """Collects the new steps, and the values that they add."""

    def __init__(self, program: pg.Program) -> None:
        self.program, self.strides, self.typical = program, dict(program.strides), program.typical
        self.steps: list[pg.Step] = []

    def result(self) -> pg.Program:
        return replace(self.program, steps=tuple(self.steps), strides=self.strides)

    def temporary(self, owner: ex.Value, role: str, shape: Shape, order: Order = None, dtype: Any = None) -> ex.Value:
        value = owner.derived(role, shape, dtype)
        self.strides[value] = ix.dense_strides(shape, order)
        return value

    def fill(self, step: pg.Step, value: ex.Value, x: Array) -> Array:
        """Adds a Map on behalf of a step."""
        self.steps.append(pg.Map(value, x.expr, origins=step.origins))
        return Array.of(value)

    def store(self, step: pg.Step, role: str, x: Array, order: Order = None) -> Array:
        return self.fill(step, self.temporary(step.writes[0], role, x.shape, order, x.dtype), x)

    def address(self, load: ex.Load | pg.Ref, extents: Shape) -> Index:
        return ix.flatten(load.at, self.strides[load.value], extents)

    def steps_through(self, load: ex.Load | pg.Ref, extents: Shape) -> list[Index | None]:
        address = self.address(load, extents)
        return [ix.stride_of(address, axis) for axis in ix.axes(len(extents))]
