"""Pads the library's matrix products whose rows do not start at multiples of 16 bytes, which its fast kernels need.

    w = cast(weight)                               w_padded = guarded(i0 < 30522, cast(weight), 0)
    y = call aten.mm(x, w.T)   [n, 30522]    ->    y_padded = call aten.mm(x, w_padded.T)            [n, 30528]
                                                   y        = y_padded[i0, i1]

An operand that a kernel computes anyway is written padded in the first place, and its other readers take it from there.
A result that kernels read is read where it lies. Anything else costs a copy, which the product must be large enough to
pay for. Where the summed axis is padded, both operands have zeros there, so every sum keeps its terms.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import torch

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import ALWAYS, Array, guarded, in_range
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Shape
from refcompiler.ir.ops import HALVES
from refcompiler.lower.contractions import OUT_MATMULS
from refcompiler.schedule.simplify import remove_dead_steps

# An H100 does 2^30 multiplications in the time of a launch, and about 500 in the time that it copies a half. A product
# that is not aligned is taken to last twice as long or more.
_FEWEST_MULTIPLICATIONS, _MULTIPLICATIONS_FOR_A_COPY = 1 << 30, 256


def pad_library_products(program: pg.Program, targets: Targets, tf32: Container[str]) -> pg.Program:
    """`tf32` has the device types on which float32 goes to the matrix units too."""
    calls = [step for step in program.steps if isinstance(step, pg.Extern) and step.op.path in OUT_MATMULS]
    wanted = {}
    for call in calls:
        where, dtype = call.results.device, call.results.dtype
        has_matrix_units = dtype in HALVES or (dtype == torch.float32 and where.type in tf32)
        if (device := targets(where)) and has_matrix_units and not call.stays:
            wanted[call] = max(device.capabilities.product_alignment // dtype.itemsize, 1)
    if max(wanted.values(), default=1) == 1:
        return program
    padder = _Padder(program)
    for step in program.steps:
        if not (isinstance(step, pg.Extern) and step in wanted and padder.pad(step, wanted[step])):
            padder.add(step)
    return remove_dead_steps(padder.result()) if padder.has_padded else program


def _is_transposed(ref: pg.Ref) -> bool:
    return ref.strides is not None and ref.strides[-1] != 1 and ref.strides[-2] == 1


def _swapped(x: Array) -> Array:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _corner(x: Array, shape: Shape) -> Array:
    return x.reindex(shape, pg.own_indices(shape))


def _filled_up(x: Array, shape: Shape) -> Array:
    inside = ALWAYS
    for position, old, new in zip(pg.own_indices(shape), x.shape, shape, strict=True):
        inside = inside if old == new else inside & in_range(shape, position, old)
    return guarded(inside, _corner(x, shape), 0)


class _Padder(Editor):
    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self.has_padded, self.versioned = False, program.versioned
        self.maps: dict[ex.Value, pg.Map] = {}
        self.padded: dict[tuple[ex.Expr, Shape, Shape], pg.Ref] = {}  # a gradient is an operand of two products
        others = (step for step in program.steps if isinstance(step, pg.Host))
        self.needed_whole = {*program.returned}.union(
            *(step.reads for step in others if not (isinstance(step, pg.Extern) and step.op.path in OUT_MATMULS))
        )

    def add(self, step: pg.Step) -> None:
        if isinstance(step, pg.Map) and step.output not in self.versioned:
            self.maps[step.output] = step
        elif isinstance(step, pg.Extern) and step.mutates:
            self.padded.clear()
            self.maps.clear()
        self.steps.append(step)

    def pad(self, call: pg.Extern, multiple: int) -> bool:
        (*start, a, b), result = call.args, call.results
        if any(x.value not in self.strides or x.value.dtype != result.dtype for x in call.args):
            return False
        *batch, rows, depth = a.shape
        columns = b.shape[-1]
        if b.shape != (*batch, depth, columns) or self.strides[result] != ix.dense_strides(result.shape):
            return False
        # Only an axis that is contiguous in some matrix decides where that one's rows start.
        matters = _is_transposed(a), not _is_transposed(a) or _is_transposed(b), True
        new_rows, new_depth, new_columns = (
            size + -size % multiple if counts and type(size) is int and size > 1 else size
            for size, counts in zip((rows, depth, columns), matters, strict=True)
        )
        shapes = [
            (*batch, *each) for each in ((new_rows, new_depth), (new_depth, new_columns), (new_rows, new_columns))
        ]
        if [a.shape, b.shape, result.shape] == shapes or not self._pays(call, shapes):
            return False
        self.has_padded = True
        operands = [self._operand(call, "left", a, shapes[0]), self._operand(call, "right", b, shapes[1])]
        for addend in start:  # it may be broadcast
            sizes = zip(addend.shape, shapes[2][len(shapes[2]) - len(addend.shape) :], strict=True)
            operands.insert(0, self._operand(call, "addend", addend, tuple(1 if n == 1 else new for n, new in sizes)))
        padded = result if result.shape == shapes[2] else self.temporary(result, "padded", shapes[2])
        kwargs = {**call.kwargs, "out": pg.Into(padded)}
        self.steps.append(replace(call, args=tuple(operands), kwargs=kwargs, results=padded))
        if padded is not result:
            self.add(pg.Map(result, _corner(Array.of(padded), result.shape).expr, origins=call.origins))
        return True

    def _pays(self, call: pg.Extern, shapes: list[Shape]) -> bool:
        (*_, a, b), result = call.args, call.results
        copied = sum(
            self.typical(*ref.shape)
            for ref, shape in zip((a, b), shapes, strict=False)
            if ref.shape != shape and (ref.value not in self.maps or ref.value in self.needed_whole)
        )
        if result.shape != shapes[2] and result in self.needed_whole:
            copied += self.typical(result.numel)
        multiplications = self.typical(*a.shape, b.shape[-1])
        return multiplications >= max(_FEWEST_MULTIPLICATIONS, _MULTIPLICATIONS_FOR_A_COPY * copied)

    def _operand(self, call: pg.Extern, role: str, ref: pg.Ref, shape: Shape) -> pg.Ref:
        if ref.shape == shape:
            return ref
        if len(shape) > 1 and _is_transposed(ref):  # it keeps its order in memory
            x = _swapped(Array.viewing(ref))
            upright = self._stored(call, role, x, (*shape[:-2], shape[-1], shape[-2]))
            assert upright.strides is not None
            strides = (*upright.strides[:-2], upright.strides[-1], upright.strides[-2])
            return pg.Ref(upright.value, shape, _swapped(Array.of(upright.value)).load.at, strides)
        return self._stored(call, role, Array.viewing(ref), shape)

    def _stored(self, call: pg.Extern, role: str, x: Array, shape: Shape) -> pg.Ref:
        if (key := (x.expr, x.shape, shape)) not in self.padded:
            value, source = self.temporary(call.results, f"padded_{role}", shape), self.maps.get(x.load.value)
            if (
                source
                and source.output not in self.needed_whole
                and x.expr is Array.of(source.output).expr
                and (x.shape == source.output.shape)
            ):
                place = self.steps.index(source)
                self.steps[place : place + 1] = [
                    replace(source, output=value, body=_filled_up(Array(x.shape, source.body), shape).expr),
                    replace(source, body=_corner(Array.of(value), x.shape).expr),
                ]
                self.maps[source.output] = self.steps[place + 1]  # type: ignore[assignment]
            else:
                self.fill(call, value, _filled_up(x, shape))
            self.padded[key] = pg.Ref.whole(value, self.strides[value])
        return self.padded[key]
