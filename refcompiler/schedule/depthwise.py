"""Takes depthwise convolutions and their gradients back from the library. With one channel to a filter there is no
matrix product in them, only a few shifted reads, and what follows fuses as it does with any pointwise op.

    y = call convolution(x, w, groups=C)      ->      y[n, c, i] = x[n, c, i - 1] * w[c, 0] + x[n, c, i] * w[c, 1] + ...
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range, where
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Shape
from refcompiler.ir.ops import FLOATS, HALVES

_FORWARD, _BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"
_LONG_ROW = 48


class _Window(NamedTuple):
    sizes: tuple[int, ...]
    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]

    def taps(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.sizes))

    def shifts(self, tap: Sequence[int]) -> list[int]:
        return [k * dilation - pad for k, dilation, pad in zip(tap, self.dilations, self.pads, strict=True)]

    def under(self, x: Array, shape: Shape, tap: Sequence[int]) -> tuple[Array, Array]:
        """For each window, whether a tap falls within `x`, and on which element."""
        own = pg.own_indices(shape)
        at = list(map(ix.add, map(ix.mul, own[2:], self.strides), self.shifts(tap)))
        return _all(in_range(shape, *pair) for pair in zip(at, x.shape[2:], strict=True)), x.reindex(
            shape, [*own[:2], *at]
        )

    def over(self, x: Array, shape: Shape, tap: Sequence[int]) -> tuple[Array, Array]:
        """The reverse: for each element, whether a window's tap falls on it, and that window's element of `x`."""
        own = pg.own_indices(shape)
        pairs = list(zip(map(ix.sub, own[2:], self.shifts(tap)), self.strides, strict=True))
        at = [ix.floordiv(start, stride, shape) for start, stride in pairs]
        tests = [in_range(shape, ix.mod(start, stride, shape), 1) for start, stride in pairs]
        tests += [in_range(shape, *pair) for pair in zip(at, x.shape[2:], strict=True)]
        return _all(tests), x.reindex(shape, [*own[:2], *at])


def _all(tests: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, tests)


def _total(terms: Sequence[Array]) -> Array:
    """As a tree, so that few additions wait for one another."""
    middle = len(terms) // 2
    return _total(terms[:middle]) + _total(terms[middle:]) if middle else terms[0]


def _window(call: pg.Step) -> _Window | None:
    """None unless the call is a valid depthwise convolution, or its gradient."""
    if not isinstance(call, pg.Extern) or call.op.path not in (_FORWARD, _BACKWARD) or not call.writes or call.stays:
        return None
    arguments = call.args if call.op.path == _FORWARD else call.args[1:-1]
    image, filters, bias, strides, pads, dilations, _, _, groups = arguments
    first, rank = call.writes[0], len(filters.shape) - 2
    settings = [(list(each) * rank)[-rank:] for each in (strides, pads, dilations)]
    if not all(type(x) is int for x in itertools.chain(filters.shape, *settings)) or len(image.shape) != rank + 2:
        return None
    if not (filters.shape[:2] == (groups, 1) and image.shape[1] == groups > 1 and first.dtype in FLOATS | HALVES):
        return None
    tensors = [x for x in call.args if isinstance(x, pg.Ref)]
    if any((x.value.dtype, x.value.device) != (first.dtype, first.device) or x.strides is None for x in tensors):
        return None
    is_valid = min(settings[1]) >= 0 and min(*settings[0], *settings[2]) > 0
    is_valid &= not isinstance(bias, pg.Ref) or bias.shape == (groups,)
    is_valid &= all(ix.proves_le(1, size) for shape in (image.shape, filters.shape) for size in shape)
    return _Window(filters.shape[2:], *settings) if is_valid else None


def _limits(call: pg.Step, window: _Window | None, targets: Targets) -> tuple[bool, bool]:
    """Whether the device would rather generate the call's images, and its filters' gradient."""
    if window is None or (device := targets(call.writes[0].device)) is None:
        return False, False
    taps, limits = math.prod(window.sizes), device.capabilities
    return taps <= limits.most_depthwise_taps, taps <= limits.most_depthwise_gradient_taps


def suits_any_layout(call: pg.Step, targets: Targets, hints: Mapping[ix.Symbol, int]) -> bool:
    """Whether a call will be generated, and has rows that fill vectors as well as its channels would."""
    window = _window(call)
    if not isinstance(call, pg.Extern) or window is None or not all(_limits(call, window, targets)):
        return False
    return window.strides[-1] == 1 and ix.estimate(call.args[0].shape[-1], hints) >= _LONG_ROW


def take_depthwise(program: pg.Program, targets: Targets) -> pg.Program:
    strides, steps = dict(program.strides), list[pg.Step]()
    for step in program.steps:
        images, filters = _limits(step, window := _window(step), targets)
        if not isinstance(step, pg.Extern) or window is None or not (images if step.op.path == _FORWARD else filters):
            steps.append(step)
            continue
        if not images and step.results[0]:
            steps.append(
                replace(step, args=(*step.args[:-1], [True, False, False]), results=[step.results[0], None, None])
            )
            step = replace(step, results=[None, *step.results[1:]])
        writer = _Writer(step, window, program, strides)
        (writer.forward if step.op.path == _FORWARD else writer.backward)(*step.args)
        steps += writer.steps
    return replace(program, steps=tuple(steps), strides=strides)


class _Writer:
    """All the images of one call are walked in one order, so those that lie in another are copied."""

    def __init__(self, call: pg.Extern, window: _Window, program: pg.Program, strides: dict[ex.Value, Shape]) -> None:
        self.call, self.window, self.hints, self.strides = call, window, program.hints, strides
        self.steps: list[pg.Step] = []
        leader = call.results if call.op.path == _FORWARD else call.results[0]
        self.order = self._order_of(pg.Ref.whole(leader, strides[leader]) if leader else call.args[0])

    def _order_of(self, x: pg.Ref) -> list[int]:
        """The dimensions from slowest to fastest."""
        address = ix.flatten(x.at, self.strides[x.value], x.shape)
        steps = [ix.estimate(ix.stride_of(address, axis) or 0, self.hints) for axis in ix.axes(len(x.shape))]
        return sorted(range(len(steps)), key=lambda dim: -steps[dim] or -math.inf)

    def _store(self, value: ex.Value, x: Array) -> Array:
        self.steps.append(pg.Map(value, x.expand(value.shape).to(value.dtype).expr, origins=self.call.origins))
        return Array.of(value)

    def _temporary(self, role: str, x: Array, order: Sequence[int] | None = None) -> ex.Value:
        value = self.call.writes[0].derived(f"{role}{len(self.steps)}", x.shape, x.dtype)
        self.strides[value] = ix.dense_strides(x.shape, order)
        return value

    def _read(self, ref: pg.Ref) -> Array:
        x = Array(ref.shape, ex.Load(ref.value, ref.at))
        if self._order_of(ref)[-1] != self.order[-1]:
            x = self._store(self._temporary("turned", x, self.order), x)
        return x.widen()

    def _filtered(self, x: pg.Ref, filters: pg.Ref, shape: Shape, backwards: bool) -> Array:
        image, place = self._read(x), self.window.over if backwards else self.window.under
        weights = Array(filters.shape, ex.Load(filters.value, filters.at)).widen()
        weights = self._store(self._temporary("taps", weights, [*range(1, weights.rank), 0]), weights)
        terms = []
        for tap in self.window.taps():
            inside, element = place(image, shape, tap)
            terms.append(guarded(inside, element * weights.reindex(shape, [ix.axis(1), 0, *tap]), 0))
        return _total(terms)

    def _sum_by_channel(self, x: Array) -> Array:
        x = x.permute([1, 0, *range(2, x.rank)])
        value = self._temporary("sum", Array(x.shape[:1], x.expr))
        step = pg.Reduce((value,), Combiner("sum", (x.dtype,)), (x.expr,), x.shape[1:], origins=self.call.origins)
        self.steps.append(step)
        return Array.of(value)

    def forward(self, image: pg.Ref, filters: pg.Ref, bias: pg.Ref | None, *settings: Any) -> None:
        result, is_transposed = self.call.results, settings[3]
        total = self._filtered(image, filters, result.shape, is_transposed)
        if bias is not None:
            total = total + Array(bias.shape, ex.Load(bias.value, bias.at)).widen().placed([1], total.rank)
        self._store(result, total)

    def backward(self, gradient: pg.Ref, image: pg.Ref, filters: pg.Ref, _: Any, *settings: Any) -> None:
        (of_image, of_filters, of_bias), is_transposed = self.call.results, settings[3]
        if of_image:
            self._store(of_image, self._filtered(gradient, filters, image.shape, not is_transposed))
        if of_filters:
            # One sum for each tap. They read the same tensors, so fusion makes one pass of them.
            small, large = map(self._read, (image, gradient) if is_transposed else (gradient, image))
            places = (self.window.under(large, small.shape, tap) for tap in self.window.taps())
            sums = [self._sum_by_channel(small * guarded(inside, element, 0)) for inside, element in places]
            shape = of_filters.shape
            number = ix.flatten(pg.own_indices(shape)[2:], ix.dense_strides(shape[2:]))
            picks = (
                where(in_range(shape, ix.sub(number, k), 1), x.placed([0], len(shape)), 0) for k, x in enumerate(sums)
            )
            self._store(of_filters, _total(list(picks)))
        if of_bias:
            self._store(of_bias, self._sum_by_channel(self._read(gradient)))
