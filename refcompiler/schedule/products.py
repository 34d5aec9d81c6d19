"""Takes matrix products and convolutions back from the library, where the device's generated kernel is the faster.

Each becomes a Product step, so that fusion can run what follows it on results that are still in cache.

    y = call aten.addmm(bias, x, w)      ->      y_sums[i0, i1] = sum over i2 < 768 of x[i0, i2] * w[i2, i1]
                                                 y[i0, i1]      = y_sums[i0, i1] + bias[i1]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from refcompiler.backends.device import Device, ProductShape, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import compute_dtype
from refcompiler.schedule.layout import channels_last
from refcompiler.schedule.simplify import remove_dead_steps


class _Declined(Exception):
    """The call stays with the library."""


def generate_products(program: pg.Program, targets: Targets, autotune: bool, frozen: frozenset[ex.Value]) -> pg.Program:
    """`frozen` values are the same on every call, so it costs nothing to store them in panels."""
    strides, steps = dict(program.strides), list[pg.Step]()
    writers = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
    for step in program.steps:
        method = _METHODS.get(step.op.path) if isinstance(step, pg.Extern) and step.writes and not step.stays else None
        if not isinstance(step, pg.Extern) or method is None or not (device := targets(step.writes[0].device)):
            steps.append(step)
            continue
        rewriter = _Rewriter(step, program, strides, writers, device, autotune, frozen)
        try:
            method(rewriter, *step.args)
        except _Declined:
            rewriter.steps = [step]
        steps += rewriter.steps
    return remove_dead_steps(replace(program, steps=tuple(steps), strides=strides))


def _array(ref: pg.Ref) -> Array:
    return Array(ref.shape, ex.Load(ref.value, ref.at))


class _Rewriter:
    def __init__(
        self,
        call: pg.Extern,
        program: pg.Program,
        strides: dict[ex.Value, Shape],
        writers: dict[ex.Value, pg.Map],
        device: Device,
        autotune: bool,
        frozen: frozenset[ex.Value],
    ) -> None:
        self.call, self.program, self.strides, self.writers = call, program, strides, writers
        self.device, self.autotune, self.frozen = device, autotune, frozen
        self.steps: list[pg.Step] = []

    def _panel(self, batch: Index, rows: Index, columns: Index, depth: Index) -> int:
        if not all(ix.proves_le(1, size) for size in (batch, rows, columns, depth)):
            raise _Declined
        shape = ProductShape(*(ix.estimate(size, self.program.hints) for size in (batch, rows, columns, depth)))
        if shape.rows == 1 and rows != 1:
            raise _Declined
        panel = self.device.product_panel(shape, self.call.writes[0].dtype, self.autotune)
        if panel is None:
            raise _Declined
        return panel

    def _value(self, like: ex.Value, role: str, dtype: Any, shape: Shape, strides: Shape | None = None) -> ex.Value:
        value = like.derived(role, shape, dtype)
        self.strides[value] = strides or ix.dense_strides(shape)
        return value

    def _store(self, value: ex.Value, x: Array) -> Array:
        self.steps.append(pg.Map(value, x.expand(value.shape).to(value.dtype).expr, origins=self.call.origins))
        return Array.of(value)

    def _steps_through(self, x: Array) -> list[Index | None]:
        assert isinstance(x.expr, ex.Load)
        address = ix.flatten(x.expr.at, self.strides[x.expr.value], x.shape)
        return [ix.stride_of(address, axis) for axis in ix.axes(x.rank)]

    def _in_panels(self, result: ex.Value, x: Array, panel: int) -> Array:
        """[..., columns], stored as [columns / panel, ..., panel] with the last panel filled up."""
        *summed, columns = x.shape
        shape = (ix.ceildiv(columns, panel), *summed, panel)
        first, *middle, lane = pg.own_indices(shape)
        column = ix.add(ix.mul(first, panel), lane)
        source = guarded(in_range(shape, column, columns), x.reindex(shape, [*middle, column]), 0)
        stored = self._store(self._value(result, "panels", x.dtype, shape), source)
        *middle, column = pg.own_indices(x.shape)
        return stored.reindex(x.shape, [ix.floordiv(column, panel, x.shape), *middle, ix.mod(column, panel, x.shape)])

    def _multiply(self, result: ex.Value, left: Array, right: Array, summed: int, bias: Array | None = None) -> None:
        """Both operands have the result's dimensions, and then `summed` more."""
        dtype = compute_dtype(result.dtype)
        sums = result
        if bias is not None or dtype != result.dtype:
            sums = self._value(result, "sums", dtype, result.shape, self.strides[result])
        product = left.widen() * right.widen()
        # With one row there is nothing to tile, and a plain reduction fuses with more.
        kind = pg.Reduce if ix.mul(*result.shape[-2:]) == result.shape[-1] and len(result.shape) < 4 else pg.Product
        step = kind((sums,), Combiner("sum", (dtype,)), (product.expr,), product.shape[-summed:])
        self.steps.append(replace(step, origins=self.call.origins))
        if sums is not result:
            self._store(result, Array.of(sums) if bias is None else Array.of(sums) + bias.widen())

    def _matmul(self, result: ex.Value, a: Array, b: Array, bias: Array | None = None) -> None:
        """The result has a's leading dimensions and b's last."""
        panel = self._panel(ix.mul(*b.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])
        across, along = self._steps_through(a)[-2:], self._steps_through(b)[-2:]
        across = across[a.shape[-2] == 1 :]
        if 1 in (a.shape[-1], b.shape[-1]):
            raise _Declined
        if 1 not in across or 1 not in along or any(step in (0, None) for step in across + along):
            raise _Declined
        if panel and b.rank == 2 and ex.loads([b.expr])[0].value in self.frozen:
            b = self._in_panels(result, b, panel)
        rank, batch = a.rank + 1, list(range(a.rank - 2))
        left, right = a.placed([*batch, rank - 3, rank - 1], rank), b.placed([*batch, rank - 1, rank - 2], rank)
        self._multiply(result, left, right, 1, bias)

    def matmul(self, a: pg.Ref, b: pg.Ref) -> None:
        self._matmul(self.call.results, _array(a), _array(b))

    def matmul_and_add(self, bias: pg.Ref, a: pg.Ref, b: pg.Ref) -> None:
        if self.call.kwargs.keys() - {"out"}:
            raise _Declined
        self._matmul(self.call.results, _array(a), _array(b), _array(bias))

    def _filters(self, ref: pg.Ref) -> Array:
        """The filters as they were before the layout pass copied them for the library."""
        copy = self.writers.get(ref.value)
        if copy is None or not isinstance(copy.body, ex.Load) or copy.body.value in self.program.storage.values():
            return _array(ref)
        return Array(copy.output.shape, copy.body).reindex(ref.shape, ref.at)

    def _correlate(
        self,
        result: ex.Value,
        image: Array,
        filters: Array,
        strides: Sequence[Index],
        pads: Sequence[Index],
        bias: Any = None,
    ) -> None:
        """In channels-last, a row of a window is one run of memory, so windows are read where they lie."""
        count, channels, height, width = result.shape
        panel = self._panel(1, ix.mul(count, height, width), channels, ix.mul(*filters.shape[1:]))
        if ix.mul(count, height, width) == 1:
            raise _Declined
        if not panel or self.strides[result] != channels_last(result.shape) or 1 in (channels, filters.shape[1]):
            raise _Declined
        if any(pads):
            shape = (
                *image.shape[:2],
                *(ix.add(size, ix.mul(pad, 2)) for size, pad in zip(image.shape[2:], pads, strict=True)),
            )
            at = list(map(ix.sub, pg.own_indices(shape), (0, 0, *pads)))
            inside = in_range(shape, at[2], image.shape[2]) & in_range(shape, at[3], image.shape[3])
            padded = self._value(result, "padded", image.dtype, shape, channels_last(shape))
            image = self._store(padded, guarded(inside, image.reindex(shape, at), 0))
        weights = filters.permute([2, 3, 1, 0])
        steps = self._steps_through(weights)[2:]
        is_plain = weights.shape[:2] == (1, 1) and 1 in steps and 0 not in steps and None not in steps
        if not is_plain or ex.loads([weights.expr])[0].value in self.frozen:
            weights = self._in_panels(result, weights, panel)
        domain = (*result.shape, *weights.shape[:3])
        n, _, y, x, down, right, channel = pg.own_indices(domain)
        windows = image.reindex(
            domain, [n, channel, ix.add(ix.mul(y, strides[0]), down), ix.add(ix.mul(x, strides[1]), right)]
        )
        self._multiply(
            result, windows, weights.placed([4, 5, 6, 1], 7), 3, None if bias is None else _array(bias).placed([1], 4)
        )

    def _settings(self, image: pg.Ref, filters: pg.Ref, *settings: Any) -> tuple[list[int], list[int]]:
        strides, pads, dilations, transposed, _, groups = settings
        if len(image.shape) != 4 or image.strides != channels_last(image.shape) or transposed or groups != 1:
            raise _Declined
        if set(dilations) != {1} or not all(type(x) is int for x in (*strides, *pads, *filters.shape)):
            raise _Declined
        return (list(strides) * 2)[-2:], (list(pads) * 2)[-2:]

    def convolution(self, image: pg.Ref, filters: pg.Ref, bias: pg.Ref | None, *settings: Any) -> None:
        strides, pads = self._settings(image, filters, *settings)
        self._correlate(self.call.results, _array(image), self._filters(filters), strides, pads, bias)

    def convolution_backward(self, gradient: pg.Ref, image: pg.Ref, filters: pg.Ref, _: Any, *settings: Any) -> None:
        """The image's gradient is a convolution with the filters turned round. That of 1x1 filters is a product."""
        strides, pads = self._settings(image, filters, *settings[:-1])
        wanted, results = list(settings[-1]), list(self.call.results)
        reach = [size - 1 - pad for size, pad in zip(filters.shape[2:], pads, strict=True)]
        if strides != [1, 1] or min(reach) < 0 or not wanted[0]:
            raise _Declined
        weights = self._filters(filters)
        out, channel, y, x = pg.own_indices(weights.shape)
        turned = weights.reindex(
            weights.shape, [out, channel, ix.sub(weights.shape[2] - 1, y), ix.sub(weights.shape[3] - 1, x)]
        )
        self._correlate(results[0], _array(gradient), turned.permute([1, 0, 2, 3]), strides, reach)
        wanted[0], results[0] = False, None
        if any(wanted):
            args = (gradient, image, self._stand_in(filters, weights), *self.call.args[3:-1], wanted)
            self.steps.append(replace(self.call, args=args, results=results))

    def _stand_in(self, filters: pg.Ref, original: Array) -> pg.Ref:
        """The filters' gradient depends on their layout alone, so the original's memory will do in place of a copy."""
        load, shape = original.expr, filters.shape
        if not isinstance(load, ex.Load) or load.value is filters.value or load.value.shape != shape:
            return filters
        if self.strides[load.value] != ix.dense_strides(shape):
            return filters
        position = ix.flatten(pg.own_indices(shape), channels_last(shape))
        return pg.Ref(load.value, shape, ix.unflatten(position, shape), channels_last(shape))


_METHODS: dict[str, Any] = {
    "aten.mm.out": _Rewriter.matmul,
    "aten.bmm.out": _Rewriter.matmul,
    "aten.addmm.out": _Rewriter.matmul_and_add,
    "aten.convolution.default": _Rewriter.convolution,
    "aten.convolution_backward.default": _Rewriter.convolution_backward,
}
