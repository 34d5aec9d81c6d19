"""Takes depthwise convolutions and their gradients back from the library. With one channel to a filter there is no
matrix product in them, only a few shifted reads, and what follows fuses as it does with any pointwise op.

    y = call convolution(x, w, groups=C)      ->      y[n, c, i] = x[n, c, i - 1] * w[c, 0] + x[n, c, i] * w[c, 1] + ...
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range, tree_sum, where, within
from refcompiler.ir.editor import Editor, Order
from refcompiler.ir.index import Shape
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.lower.geometry import FORWARD, Geometry, geometry_of, only_for, sum_by_channel

_LONG_ROW = 48


def _taps(geometry: Sequence[Geometry], x: Array, shape: Shape, reverse: bool) -> Iterator[tuple[Shape, Array, Array]]:
    """Each tap, whether it falls within `x` for each window, and on which element.

    In `reverse` it is for each element whether a window's tap falls on it, and that window's element of `x`.
    """
    own, strides = pg.own_indices(shape), [each.stride for each in geometry]
    for tap in itertools.product(*(range(each.size) for each in geometry)):
        shifts = [k * each.dilation - each.pad for k, each in zip(tap, geometry, strict=True)]
        at, rests = list(map(ix.add, map(ix.mul, own[2:], strides), shifts)), []
        if reverse:
            pairs = list(zip(map(ix.sub, own[2:], shifts), strides, strict=True))
            at, rests = ([divide(*pair, shape) for pair in pairs] for divide in (ix.floordiv, ix.mod))
        yield tap, within(shape, [*rests, *at], [*[1] * len(rests), *x.shape[2:]]), x.reindex(shape, [*own[:2], *at])


def _limits(call: pg.Extern, targets: Targets) -> tuple[bool, bool]:
    """Whether the call is depthwise, and the device would rather generate its images, and its filters' gradient."""
    if (
        not geometry_of(call)
        or call.writes[0].dtype not in FLOATS | HALVES
        or not (device := targets(call.writes[0].device))
    ):
        return False, False
    image, filters, *_, groups = call.args if call.op.path == FORWARD else call.args[1:-1]
    if filters.shape[:2] != (groups, 1) or groups == 1 or not all(ix.proves_le(1, size) for size in image.shape):
        return False, False
    taps, limits = math.prod(filters.shape[2:]), device.capabilities
    return taps <= limits.most_depthwise_taps, taps <= limits.most_depthwise_gradient_taps


def suits_any_layout(call: pg.Step, targets: Targets, hints: Mapping[ix.Symbol, int]) -> bool:
    """Whether a call will be generated, and has rows that fill vectors as well as its channels would."""
    if not isinstance(call, pg.Extern) or not all(_limits(call, targets)):
        return False
    return geometry_of(call)[-1].stride == 1 and ix.estimate(call.args[0].shape[-1], hints) >= _LONG_ROW


def take_depthwise(program: pg.Program, targets: Targets) -> pg.Program:
    writer = _Writer(program)
    for step in program.steps:
        images, filters = _limits(step, targets) if isinstance(step, pg.Extern) else (False, False)
        if not isinstance(step, pg.Extern) or not (images if step.op.path == FORWARD else filters):
            writer.steps.append(step)
        elif not images and step.results[0]:
            writer.steps.append(only_for(step, [step.results[0], None, None]))
            writer.take(replace(step, results=[None, *step.results[1:]]), geometry_of(step))
        else:
            writer.take(step, geometry_of(step))
    return writer.result()


class _Writer(Editor):
    """All the images of one call are walked in one order, so those that lie in another are copied."""

    def take(self, call: pg.Extern, geometry: list[Geometry]) -> None:
        self.call, self.geometry, leader = call, geometry, call.results if call.op.path == FORWARD else call.results[0]
        self.order = self._order_of(pg.Ref.whole(leader, None) if leader else call.args[0])
        (self._forward if call.op.path == FORWARD else self._backward)(*call.args[:3])

    def _order_of(self, x: pg.Ref) -> list[int]:
        """The dimensions from slowest to fastest."""
        steps = [self.typical(step or 0) for step in self.steps_through(x, x.shape)]
        return sorted(range(len(steps)), key=lambda dim: -steps[dim] or -math.inf)

    def _finish(self, value: ex.Value, x: Array) -> None:
        self.fill(self.call, value, x.expand(value.shape).to(value.dtype))

    def _stored(self, role: str, x: Array, order: Order) -> Array:
        return self.store(self.call, f"{role}{len(self.steps)}", x, order)

    def _read(self, ref: pg.Ref) -> Array:
        x = Array.viewing(ref)
        return (x if self._order_of(ref)[-1] == self.order[-1] else self._stored("transposed", x, self.order)).widen()

    def _filtered(self, x: pg.Ref, filters: pg.Ref, shape: Shape, reverse: bool) -> Array:
        taps = _taps(self.geometry, self._read(x), shape, reverse)
        weights = self._stored("taps", Array.viewing(filters).widen(), [*range(1, len(filters.shape)), 0])
        return tree_sum(
            [guarded(inside, x * weights.reindex(shape, [ix.axis(1), 0, *tap]), 0) for tap, inside, x in taps]
        )

    def _sum_by_channel(self, x: Array) -> Array:
        value = self.temporary(self.call.writes[0], f"sum{len(self.steps)}", x.shape[1:2], dtype=x.dtype)
        self.steps.append(sum_by_channel(self.call, value, x))
        return Array.of(value)

    def _forward(self, image: pg.Ref, filters: pg.Ref, bias: pg.Ref | None) -> None:
        result = self.call.results
        total = self._filtered(image, filters, result.shape, self.geometry[0].transposed)
        self._finish(result, total if bias is None else total + Array.viewing(bias).widen().placed([1], total.rank))

    def _backward(self, gradient: pg.Ref, image: pg.Ref, filters: pg.Ref) -> None:
        (of_image, of_filters, of_bias), is_transposed = self.call.results, self.geometry[0].transposed
        if of_image:
            self._finish(of_image, self._filtered(gradient, filters, image.shape, not is_transposed))
        if of_filters:
            # One sum for each tap. They read the same tensors, so fusion makes one pass of them.
            small, large = map(self._read, (image, gradient) if is_transposed else (gradient, image))
            taps, shape = _taps(self.geometry, large, small.shape, reverse=False), of_filters.shape
            sums = [
                self._sum_by_channel(small * guarded(inside, x, 0)).placed([0], len(shape)) for _, inside, x in taps
            ]
            number = ix.flatten(pg.own_indices(shape)[2:], ix.dense_strides(shape[2:]))
            picks = [where(in_range(shape, ix.sub(number, k), 1), x, 0) for k, x in enumerate(sums)]
            self._finish(of_filters, tree_sum(picks))
        if of_bias:
            self._finish(of_bias, self._sum_by_channel(self._read(gradient)))
