"""Takes convolutions and their gradients back from the library, as products that read their windows where they lie.

Groups are a batch of products. So are the *phases* of a transposed convolution: with a stride of 2, its even and its
odd results are each a plain convolution with half of the taps. An image's gradient is a convolution of the other kind.

    y = call convolution(x, w,          ->      sums[j, r, o] = dot over t, c of x[j + t - 1, c], w[c, o, r + 2 - 2*t]
            stride=2, transposed)               y[i, o]       = sums[i // 2, i % 2, o]
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import ProductShape, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range
from refcompiler.ir.index import Index, Shape
from refcompiler.options import Options
from refcompiler.schedule.editor import Editor
from refcompiler.schedule.geometry import FORWARD, Geometry, geometry_of, only_for, sum_by_channel
from refcompiler.schedule.inline import Pins, inline
from refcompiler.schedule.layout import channels_last
from refcompiler.schedule.operands import in_panels
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering

# With larger images, or a single tap, the library's gradient for the filters is the faster.
_MOST_PIXELS_PER_FILTER = 8


class _Declined(Exception):
    """The call stays with the library."""


def take_convolutions(
    program: pg.Program, targets: Targets, options: Options, frozen: frozenset[ex.Value], steering: Steering
) -> pg.Program:
    rewriter = _Rewriter(program, targets, options.autotune, frozen, steering)
    for step in program.steps:
        if not (isinstance(step, pg.Extern) and rewriter.take(step)):
            rewriter.steps.append(step)
    program = remove_dead_steps(rewriter.result())
    # An image that is made only to be copied with padding is made in its copy.
    readers = Counter(value for step in program.steps for value in step.reads)
    free = {value for value in rewriter.copied if readers[value] == 1}
    pins = Pins(stored=frozenset(program.strides.keys() - free))
    return inline(program, pins=pins) if free and options.inlining else program


def _padded(image: Array, shape: Shape, at: Sequence[Index], geometry: Sequence[Geometry]) -> Array:
    """Zero where `at` is outside the image. A plain convolution with no padding stays inside."""
    places = zip(at[2:], image.shape[2:], geometry, strict=True)
    tests = [in_range(shape, i, size) for i, size, each in places if each.pad or each.transposed or each.dilation > 1]
    element = image.reindex(shape, at)
    return guarded(functools.reduce(operator.and_, tests), element, 0) if tests else element


class _Rewriter(Editor):
    call: pg.Extern

    def __init__(
        self, program: pg.Program, targets: Targets, autotune: bool, frozen: frozenset[ex.Value], steering: Steering
    ) -> None:
        super().__init__(program)
        self.targets, self.autotune, self.frozen, self.steering = targets, autotune, frozen, steering
        self.writers = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
        self.copied: set[ex.Value] = set()

    def take(self, call: pg.Extern) -> bool:
        self.call, mark, is_forward = call, len(self.steps), call.op.path == FORWARD
        if not (geometry := geometry_of(call)) or call.writes[0].dtype != torch.float32:
            return False
        image, filters, bias, *_, groups = call.args if is_forward else call.args[1:-1]
        if len(geometry) > 2 or (len(geometry) == 2 and image.strides != channels_last(image.shape)):
            return False
        work = (self._convolve, call.results) if is_forward else (self._backward, call.args[0])
        if self.attempt(*work, image, filters, groups, geometry, bias):
            products = [step for step in self.steps[mark:] if isinstance(step, pg.Product)]
            if self.steering.choose("generate", (True, False), products, self.program):
                return True
        del self.steps[mark:]
        return False

    def attempt(self, method: Any, *args: Any) -> bool:
        mark = len(self.steps)
        try:
            method(*args)
        except _Declined:
            del self.steps[mark:]
            return False
        return True

    def _panel(self, *sizes: Index) -> int:
        """For a product with this batch, rows, columns and depth."""
        result = self.call.writes[0]
        device = self.targets(result.device)
        if device is None or not ix.proves_le(1, sizes[-1]) or not self.typical(*sizes):
            raise _Declined
        panel = device.product_panel(ProductShape(*map(self.typical, sizes)), result.dtype, self.autotune)  # type: ignore[arg-type]
        if not panel or 1 in sizes[2:]:
            raise _Declined
        return panel

    def _original(self, ref: pg.Ref) -> Array:
        """A tensor as it was before the layout pass copied it for the library."""
        copy = self.writers.get(ref.value)
        if copy is None or not isinstance(copy.body, ex.Load) or copy.body.value in self.program.storage.values():
            return Array.viewing(ref)
        return Array(copy.output.shape, copy.body).reindex(ref.shape, ref.at)

    def _sums(self, role: str, domain: Shape, order: Sequence[int], left: Array, right: Array) -> Array:
        """The result has the first dimensions of the domain, in this order in memory, and the others are summed."""
        sums = self.temporary(self.call.writes[0], role, domain[: len(order)], order)
        self.steps.append(pg.Product(sums, left.expr, right.expr, domain[len(order) :], origins=self.call.origins))
        return Array.of(sums)

    def _by_pixels(self, image: Array) -> Array:
        """With its channels as neighbours in memory. The layout pass has seen to that, except for sequences."""
        if image.rank > 3 or not isinstance(image.expr, ex.Load) or self.steps_through(image.expr, image.shape)[1] == 1:
            return image
        return self.store(self.call, "transposed", image, [0, 2, 1])

    def _windows(self, image: Array, groups: int, geometry: Sequence[Geometry], domain: Shape) -> Array:
        """Over the domain of `_correlate`. A row of a window must be one run of memory, or else the image is copied."""
        n, group, *rest = pg.own_indices(domain)
        rank, width, gap = len(geometry), domain[-1], geometry[-1].dilation
        starts = list(map(Geometry.start, geometry, rest[: 2 * rank : 2], rest[1 : 2 * rank : 2]))
        taps, channel = rest[-1 - rank : -1], rest[-1]
        at = [
            ix.add(start, ix.mul(tap, each.dilation)) for start, tap, each in zip(starts, taps, geometry, strict=True)
        ]
        in_place = _padded(image, domain, [n, ix.add(ix.mul(group, width), channel), *at], geometry)
        if isinstance(in_place.expr, ex.Load):
            *_, across, step = self.steps_through(in_place.expr, domain)
            if step == 1 and (across == width or geometry[-1].taps == 1):
                return in_place
        # The copy is padded. Each group lies apart in it, and so does each remainder of the last dimension's dilation.
        firsts = [each.start(0, 0) for each in geometry]
        *outer, last = map(ix.sub, map(Geometry.reach, geometry, domain[2 : 2 + 2 * rank : 2]), firsts)
        shape = (domain[0], groups, *outer, gap, ix.ceildiv(last, gap), width)
        *own, remainder, quotient, own_channel = pg.own_indices(shape)
        places = map(ix.add, [*own[2:], ix.add(ix.mul(quotient, gap), remainder)], firsts)
        source = _padded(image, shape, [own[0], ix.add(ix.mul(own[1], width), own_channel), *places], geometry)
        start = ix.sub(starts[-1], firsts[-1])
        along = ix.mod(start, gap, domain), ix.add(ix.floordiv(start, gap, domain), taps[-1])
        order = [0, *range(2, rank + 1), 1, *range(rank + 1, rank + 4)]
        copy = self.store(self.call, "padded", source.expand(shape), order)
        self.copied.update(load.value for load in ex.loads([image.expr]) if rank > 1)
        return copy.reindex(domain, [n, group, *map(ix.sub, at[:-1], firsts), *along, channel])

    def _correlate(
        self, result: ex.Value, image: Array, filters: Array, geometry: Sequence[Geometry], bias: Any
    ) -> None:
        """Pixels are the rows, and channels the columns. `filters` is [group, out, in, taps...]."""
        (groups, columns, width, *_), (count, _, *sizes), rank = filters.shape, result.shape, len(geometry)
        phases, taps = [each.phases for each in geometry], [each.taps for each in geometry]
        windows = list(map(ix.ceildiv, sizes, phases))
        panel = self._panel(groups * math.prod(phases), ix.mul(count, *windows), columns, width * math.prod(taps))
        if width == 1:
            raise _Declined
        shape = (groups, *phases, *taps, width, columns)
        group, *own, channel, column = pg.own_indices(shape)
        weights = filters.reindex(
            shape, [group, column, channel, *map(Geometry.weight, geometry, own[rank:], own[:rank])]
        )
        (load,) = ex.loads([weights.expr])[:1]
        steps = self.steps_through(load, shape)[-2:]
        is_plain = math.prod(filters.shape[3:]) == 1 and 1 in steps and 0 not in steps and None not in steps
        if not is_plain or load.value in self.frozen:
            weights = in_panels(self, self.call, weights, panel)
        kept = (count, groups, *(size for pair in zip(windows, phases, strict=True) for size in pair), columns)
        domain = (*kept, *taps, width)
        right = weights.placed([1, *range(3, len(kept), 2), *range(len(kept), len(domain)), len(kept) - 1], len(domain))
        order = [0, *range(2, len(kept) - 1), 1, len(kept) - 1]
        sums = self._sums("sums", domain, order, self._windows(image, groups, geometry, domain), right)
        n, channel, *places = pg.own_indices(result.shape)
        (group, column), *pairs = (
            (ix.floordiv(i, size, result.shape), ix.mod(i, size, result.shape))
            for i, size in zip((channel, *places), (columns, *phases), strict=True)
        )
        total = sums.reindex(result.shape, [n, group, *pg.flat(pairs), column])
        self.fill(self.call, result, total if bias is None else total + Array.viewing(bias).placed([1], total.rank))

    def _convolve(
        self,
        result: ex.Value,
        image: pg.Ref,
        filters: pg.Ref,
        groups: int,
        geometry: Sequence[Geometry],
        bias: Any = None,
    ) -> None:
        if any(each.phases > 1 and (each.size % each.phases or each.dilation > 1) for each in geometry):
            raise _Declined  # the phases would differ in their taps
        weights = self._original(filters).reshape((groups, filters.shape[0] // groups, *filters.shape[1:]))
        weights = weights.permute([0, 2, 1, *range(3, weights.rank)]) if geometry[0].transposed else weights
        self._correlate(result, self._by_pixels(Array.viewing(image)), weights, geometry, bias)

    def _filters_gradient(
        self, result: ex.Value, small: Array, large: Array, groups: int, geometry: list[Geometry]
    ) -> None:
        """`small` has a pixel for each window of `large`."""
        pixels, (channels, columns, *taps) = (small.shape[0], *small.shape[2:]), result.shape
        domain = (groups, *taps, channels // groups, columns, ix.mul(*pixels))
        self._panel(groups * math.prod(taps), *domain[-3:])
        if len(taps) == 1 or math.prod(taps) == 1 or self.typical(*pixels) > _MOST_PIXELS_PER_FILTER * domain[-3]:
            raise _Declined
        group, *own_taps, row, column, pixel = pg.own_indices(domain)
        n, *places = ix.unflatten(pixel, pixels, domain)
        left = small.reindex(domain, [n, ix.add(ix.mul(group, domain[-3]), row), *places])
        at = (ix.add(g.start(i, 0), ix.mul(t, g.dilation)) for g, i, t in zip(geometry, places, own_taps, strict=True))
        right = _padded(large, domain, [n, ix.add(ix.mul(group, columns), column), *at], geometry)
        if not isinstance(left.expr, ex.Load) or None in self.steps_through(left.expr, domain):
            raise _Declined
        rank = len(domain) - 1
        sums = self._sums("filter_sums", domain, range(rank), left, right)
        self.fill(self.call, result, sums.permute([0, rank - 2, rank - 1, *range(1, rank - 2)]).reshape(result.shape))

    def _backward(
        self, gradient: pg.Ref, image: pg.Ref, filters: pg.Ref, groups: int, geometry: list[Geometry], _: Any
    ) -> None:
        of_image, of_filters, of_bias = left = list(self.call.results)
        opposite = [each._replace(transposed=not each.transposed) for each in geometry]
        small, large, plain = (image, gradient, opposite) if geometry[0].transposed else (gradient, image, geometry)
        if not self._fit(small.shape, large.shape, filters.shape, groups, plain):
            raise _Declined
        if of_image and self.attempt(self._convolve, of_image, gradient, filters, groups, opposite):
            left[0] = None
        if of_filters and self.attempt(
            self._filters_gradient, of_filters, *map(Array.viewing, (small, large)), groups, plain
        ):
            left[1:] = None, None
            if of_bias:
                self.steps.append(sum_by_channel(self.call, of_bias, Array.viewing(gradient)))
        if left == list(self.call.results):
            raise _Declined
        if any(left):
            filters = filters if left[0] else self._stand_in(filters)
            self.steps.append(only_for(replace(self.call, args=(gradient, image, filters, *self.call.args[3:])), left))

    def _fit(self, small: Shape, large: Shape, filters: Shape, groups: int, geometry: Sequence[Geometry]) -> bool:
        """Tracing takes a gradient of any shape."""
        if len(small) != len(large) or (*small[:2], large[1]) != (large[0], filters[0], filters[1] * groups):
            return False
        ends = zip(map(Geometry.reach, geometry, small[2:]), large[2:], geometry, strict=True)
        return all(self.typical(reach) <= self.typical(size) + each.pad for reach, size, each in ends)

    def _stand_in(self, filters: pg.Ref) -> pg.Ref:
        """The filters' gradient depends on their layout alone, so the original's memory will do in place of a copy."""
        load, shape = self._original(filters).expr, filters.shape
        if not isinstance(load, ex.Load) or load.value is filters.value or load.value.shape != shape:
            return filters
        if len(shape) != 4 or self.strides[load.value] != ix.dense_strides(shape):
            return filters
        position = ix.flatten(pg.own_indices(shape), channels_last(shape))
        return pg.Ref(load.value, shape, ix.unflatten(position, shape), channels_last(shape))
