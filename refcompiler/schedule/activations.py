"""For fast numerics: rounds the activations that meet quantized weights to integers, which multiply faster.

For example, with runs of 32:

    y[i0, i1] = dot over i2 of x[i0, i2], w      ->      top[i0, i1]   = max over i2 < 32 of abs(x[i0, 32*i1 + i2])
                                                         unit[i0, i1]  = top[i0, i1] / 127
                                                         codes[i0, i1] = int8(round(x[i0, i1] / unit[i0, i1 // 32]))
                                                         y[i0, i1]     = dot over i2 of codes[..] * unit[..], w

The rounding is written out in steps, so the program says all that changes the answer. The device decides which products
are worth it. docs/rewrites.md has the bound on the error.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from refcompiler.backends.device import Rounding, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, apply, where
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Shape
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import HALVES
from refcompiler.schedule.nest import column_of


def round_activations(program: pg.Program, targets: Targets) -> pg.Program:
    rounder = _Rounder(program)
    for step in program.steps:
        if isinstance(step, pg.Product) and not step.by_rows and len(step.reduced) == 1:
            step = rounder.product(step, targets)
        elif isinstance(step, pg.Extern) and step.mutates:
            rounder.rounded.clear()
        rounder.steps.append(step)
    return rounder.result()


def has_rounded_activations(kernel: Kernel) -> bool:
    """No other product's left operand is more than a load, once its operands are settled."""
    return kernel.is_product and any(isinstance(dot.left, ex.Op) and dot.left.name == "mul" for dot in kernel.dots)


class _Unrounded(ex.Rewriter):
    """Leaves out the roundings to half precision of all that is computed from one tensor."""

    def __init__(self, tensor: ex.Value) -> None:
        super().__init__()
        self._tensor = tensor

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        match node:
            case ex.Cast(ex.Cast(wide, half), torch.float32) if half in HALVES:
                if any(load.value is self._tensor for load in ex.loads([wide])):
                    return self(wide)
        return super()._rewrite(node)


class _Rounder(Editor):
    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self.rounded: dict[tuple[ex.Expr, Shape, Rounding], ex.Expr] = {}

    def product(self, step: pg.Product, targets: Targets) -> pg.Product:
        device, extents = targets(step.device), step.extents
        tensors = (load.value for load in ex.loads([step.right]))
        weights = max(tensors, key=lambda value: self.typical(value.numel) * value.dtype.itemsize, default=None)
        if not device or not weights or weights.dtype.is_floating_point or step.output.dtype != torch.float32:
            return step
        right, column = _Unrounded(weights)(step.right), column_of(step, self.strides)
        flat = ex.Rewriter({}, extents, lambda value, at: ex.Load(value, (self.address(ex.Load(value, at), extents),)))
        rounding = device.activation_rounding(flat(right), extents, ix.axis(column), self.program.hints)
        if rounding is None:
            return step
        shape = tuple(size if ix.axis(k) in step.left.symbols else 1 for k, size in enumerate(step.output.shape))
        key = step.left, shape + step.reduced, rounding
        if key not in self.rounded:
            self.rounded[key] = self._round(step, Array(key[1], step.left), rounding)
        return replace(step, left=self.rounded[key], right=right)

    def _round(self, step: pg.Product, x: Array, rounding: Rounding) -> ex.Expr:
        """Each run of the last dimension becomes whole multiples of its own unit."""
        *rows, length = x.shape
        count = ix.floordiv(length, rounding.run)
        runs, units_shape = x.reshape((*rows, count, rounding.run)), (*rows, count)
        top, largest = self.temporary(step.output, "top", units_shape), Combiner("max", (torch.float32,))
        self.steps.append(pg.Reduce((top,), largest, (abs(runs).expr,), (rounding.run,), origins=step.origins))

        # A unit is never subnormal, since the quotients by one could be out of range.
        unit = (Array.of(top) / torch.iinfo(rounding.dtype).max).max(torch.finfo(torch.float32).tiny)
        unit = self.store(step, "unit", unit)
        unit = unit.along(len(rows), length, ix.floordiv(ix.axis(len(rows)), rounding.run, x.shape))

        # An infinity or a NaN makes the unit the same, and the codes of its run 0. Their product is NaN.
        quotient = apply("round", x / unit)
        codes = self.store(step, "codes", where(quotient.eq(quotient), quotient, 0).to(rounding.dtype))
        return (codes.to(torch.float32) * unit).expr
