"""Takes channels-last convolutions back from the library, as products that read their windows where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import ProductShape, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range
from refcompiler.ir.index import Index
from refcompiler.schedule.layout import channels_last
from refcompiler.schedule.operands import Temporaries
from refcompiler.schedule.products import array_of, finish, multiply
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering


class _Declined(Exception):
    """The call stays with the library."""


def take_convolutions(
    program: pg.Program, targets: Targets, autotune: bool, frozen: frozenset[ex.Value], steering: Steering
) -> pg.Program:
    rewriter = _Rewriter(program, targets, autotune, frozen)
    methods: dict[str, Any] = {
        "aten.convolution.default": rewriter.convolution,
        "aten.convolution_backward.default": rewriter.convolution_backward,
    }
    for step in program.steps:
        mark = len(rewriter.steps)
        try:
            if not isinstance(step, pg.Extern) or step.op.path not in methods or not step.writes or step.stays:
                raise _Declined
            rewriter.call = step
            methods[step.op.path](*step.args)
            products = [each for each in rewriter.steps[mark:] if isinstance(each, pg.Product)]
            if products and not steering.choose("generate", (True, False), products, program):
                raise _Declined
        except _Declined:
            rewriter.steps[mark:] = [step]
    return remove_dead_steps(rewriter.result())


class _Rewriter(Temporaries):
    call: pg.Extern

    def __init__(self, program: pg.Program, targets: Targets, autotune: bool, frozen: frozenset[ex.Value]) -> None:
        super().__init__(program)
        self.targets, self.autotune, self.frozen = targets, autotune, frozen
        self.writers = {step.output: step for step in program.steps if isinstance(step, pg.Map)}

    def _panel(self, result: ex.Value, *sizes: Index) -> int:
        device = self.targets(result.device)
        if device is None or result.dtype != torch.float32 or not all(ix.proves_le(1, size) for size in sizes):
            raise _Declined
        rows, columns, depth = (ix.estimate(size, self.program.hints) for size in sizes)
        return device.product_panel(ProductShape(1, rows, columns, depth), result.dtype, self.autotune) or 0

    def _filters(self, ref: pg.Ref) -> Array:
        """The filters as they were before the layout pass copied them for the library."""
        copy = self.writers.get(ref.value)
        if copy is None or not isinstance(copy.body, ex.Load) or copy.body.value in self.program.storage.values():
            return array_of(ref)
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
        panel = self._panel(result, ix.mul(count, height, width), channels, ix.mul(*filters.shape[1:]))
        if not panel or self.strides[result] != channels_last(result.shape) or 1 in (channels, filters.shape[1]):
            raise _Declined
        if any(pads):
            shape = (
                *image.shape[:2],
                *(ix.add(size, ix.mul(pad, 2)) for size, pad in zip(image.shape[2:], pads, strict=True)),
            )
            at = list(map(ix.sub, pg.own_indices(shape), (0, 0, *pads)))
            inside = in_range(shape, at[2], image.shape[2]) & in_range(shape, at[3], image.shape[3])
            image = self.store(self.call, "padded", guarded(inside, image.reindex(shape, at), 0), channels_last(shape))
        weights = filters.permute([2, 3, 1, 0])
        steps = self.steps_through(ex.loads([weights.expr])[0], weights.shape)[2:]
        is_plain = weights.shape[:2] == (1, 1) and 1 in steps and 0 not in steps and None not in steps
        if not is_plain or ex.loads([weights.expr])[0].value in self.frozen:
            weights = self.in_panels(self.call, weights, panel)
        domain = (*result.shape, *weights.shape[:3])
        n, _, y, x, down, right, channel = pg.own_indices(domain)
        windows = image.reindex(
            domain, [n, channel, ix.add(ix.mul(y, strides[0]), down), ix.add(ix.mul(x, strides[1]), right)]
        )
        step, sums = multiply(self.call, result, windows, weights.placed([4, 5, 6, 1], 7), 3, self.strides)
        self.steps += finish(self.call, result, step, sums if bias is None else sums + array_of(bias).placed([1], 4))

    def _settings(self, image: pg.Ref, filters: pg.Ref, *settings: Any) -> tuple[list[int], list[int]]:
        strides, pads, dilations, transposed, _, groups = settings
        if len(image.shape) != 4 or image.strides != channels_last(image.shape) or transposed or groups != 1:
            raise _Declined
        if set(dilations) != {1} or not all(type(x) is int for x in (*strides, *pads, *filters.shape)):
            raise _Declined
        return (list(strides) * 2)[-2:], (list(pads) * 2)[-2:]

    def convolution(self, image: pg.Ref, filters: pg.Ref, bias: pg.Ref | None, *settings: Any) -> None:
        strides, pads = self._settings(image, filters, *settings)
        self._correlate(self.call.results, array_of(image), self._filters(filters), strides, pads, bias)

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
        self._correlate(results[0], array_of(gradient), turned.permute([1, 0, 2, 3]), strides, reach)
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
