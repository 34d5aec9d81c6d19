"""Writes a convolution, and the gradient of its filters, as a `Product` that sums over a window.

Groups are a batch of products. So are the *phases* of a transposed convolution: with a stride of 2, its even and its
odd results are each a plain convolution with half of the taps.

    y = call convolution(x, w,          ->      sums[j, r, o] = dot over t, c of x[j + t - 1, c], w[c, o, r + 2 - 2*t]
            stride=2, transposed)               y[i, o]       = sums[i // 2, i % 2, o]

This says only what is computed. schedule/windows.py pads and packs the operands for a device's micro-kernel.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.lower.geometry import Geometry, sum_by_channel


def has_equal_phases(geometry: Sequence[Geometry]) -> bool:
    """Otherwise they would differ in their taps, and could not be one batch."""
    return not any(each.phases > 1 and (each.size % each.phases or each.dilation > 1) for each in geometry)


def fits(small: Shape, large: Shape, filters: Shape, groups: int, geometry: Sequence[Geometry]) -> bool:
    """Whether `small` has a pixel for no more than the windows of `large`. Tracing takes a gradient of any shape."""
    if len(small) != len(large) or (*small[:2], large[1]) != (large[0], filters[0], filters[1] * groups):
        return False
    ends = zip(map(Geometry.reach, geometry, small[2:]), large[2:], geometry, strict=True)
    return not any(ix.proves_le(ix.add(size, each.pad, 1), reach) for reach, size, each in ends)


def _windows(image: Array, domain: Shape, at: Sequence[Index], geometry: Sequence[Geometry]) -> Array:
    """Zero where `at` is outside the image. A plain convolution with no padding stays inside."""
    places = zip(at[2:], image.shape[2:], geometry, strict=True)
    tests = [in_range(domain, i, size) for i, size, each in places if each.pad or each.transposed or each.dilation > 1]
    element = image.reindex(domain, at)
    return guarded(functools.reduce(operator.and_, tests), element, 0) if tests else element


@dataclass(frozen=True)
class Convolution:
    """Pixels are the rows, and the channels of a group are the columns."""

    call: pg.Extern
    result: ex.Value
    image: pg.Ref
    filters: pg.Ref
    groups: int
    geometry: tuple[Geometry, ...]
    bias: pg.Ref | None

    @property
    def _channels(self) -> tuple[int, int]:
        """Those that a group takes, and those that it gives."""
        first, second = self.filters.shape[0] // self.groups, self.filters.shape[1]
        return (first, second) if self.geometry[0].transposed else (second, first)

    @property
    def _windows_of_a_phase(self) -> list[Index]:
        return [ix.ceildiv(size, each.phases) for size, each in zip(self.result.shape[2:], self.geometry, strict=True)]

    @property
    def sizes(self) -> tuple[Index, Index, Index, Index]:
        (width, columns), rows = self._channels, ix.mul(self.result.shape[0], *self._windows_of_a_phase)
        phases, taps = (math.prod(getattr(each, name) for each in self.geometry) for name in ("phases", "taps"))
        return self.groups * phases, rows, columns, width * taps

    def write(self, editor: Editor) -> None:
        geometry, (width, columns), rank = self.geometry, self._channels, len(self.geometry)
        by_phase = zip(self._windows_of_a_phase, (each.phases for each in geometry), strict=True)
        kept = (self.result.shape[0], self.groups, *pg.flat(list(by_phase)), columns)
        domain = (*kept, *(each.taps for each in geometry), width)
        n, group, *rest, channel = pg.own_indices(domain)
        windows, phases, column, taps = rest[: 2 * rank : 2], rest[1 : 2 * rank : 2], rest[2 * rank], rest[-rank:]
        starts = map(Geometry.start, geometry, windows, phases)
        at = [
            ix.add(start, ix.mul(tap, each.dilation)) for start, tap, each in zip(starts, taps, geometry, strict=True)
        ]
        left = _windows(self._whole_image(editor), domain, [n, ix.add(ix.mul(group, width), channel), *at], geometry)
        first, second = (channel, column) if geometry[0].transposed else (column, channel)
        filter_number = ix.add(ix.mul(group, self.filters.shape[0] // self.groups), first)
        weight = map(Geometry.weight, geometry, taps, phases)
        right = Array.viewing(self.filters).reindex(domain, [filter_number, second, *weight])
        # The channels of a pixel are neighbours in memory, whatever their group.
        sums = editor.temporary(self.result, "sums", kept, [0, *range(2, len(kept) - 1), 1, len(kept) - 1])
        editor.steps.append(
            pg.Product(sums, left.expr, right.expr, domain[len(kept) :], has_windows=True, origins=self.call.origins)
        )
        editor.fill(self.call, self.result, self._as_image(Array.of(sums)))

    def _whole_image(self, editor: Editor) -> Array:
        """A view gets a name of its own, so that a later pass can see where each window lies in it."""
        if self.image.is_whole:
            return Array.of(self.image.value)
        return editor.fill(
            self.call, editor.temporary(self.result, "image", self.image.shape), Array.viewing(self.image)
        )

    def _as_image(self, sums: Array) -> Array:
        shape = self.result.shape
        n, *places = pg.own_indices(shape)
        sizes = self._channels[1], *(each.phases for each in self.geometry)
        (group, column), *by_phase = (
            (ix.floordiv(i, size, shape), ix.mod(i, size, shape)) for i, size in zip(places, sizes, strict=True)
        )
        total = sums.reindex(shape, [n, group, *pg.flat(by_phase), column])
        return total if self.bias is None else total + Array.viewing(self.bias).placed([1], total.rank)


@dataclass(frozen=True)
class FilterGradient:
    """A product for each group and each tap, which sums over the pixels. `small` has one for each window of `large`."""

    call: pg.Extern
    small: pg.Ref
    large: pg.Ref
    groups: int
    geometry: tuple[Geometry, ...]

    @property
    def _pixels(self) -> Shape:
        return self.small.shape[0], *self.small.shape[2:]

    @property
    def sizes(self) -> tuple[Index, Index, Index, Index]:
        channels, columns, *taps = self.call.results[1].shape
        return self.groups * math.prod(taps), channels // self.groups, columns, ix.mul(*self._pixels)

    def write(self, editor: Editor) -> None:
        (_, result, of_bias), (_, rows, columns, pixels) = self.call.results, self.sizes
        domain = (self.groups, *result.shape[2:], rows, columns, pixels)
        group, *taps, row, column, pixel = pg.own_indices(domain)
        n, *places = ix.unflatten(pixel, self._pixels, domain)
        left = Array.viewing(self.small).reindex(domain, [n, ix.add(ix.mul(group, rows), row), *places])
        at = (
            ix.add(each.start(place, 0), ix.mul(tap, each.dilation))
            for each, place, tap in zip(self.geometry, places, taps, strict=True)
        )
        right = _windows(
            Array.viewing(self.large), domain, [n, ix.add(ix.mul(group, columns), column), *at], self.geometry
        )
        sums, rank = editor.temporary(result, "sums", domain[:-1]), len(domain) - 1
        editor.steps.append(
            pg.Product(sums, left.expr, right.expr, (pixels,), has_windows=True, origins=self.call.origins)
        )
        by_channel = Array.of(sums).permute([0, rank - 2, rank - 1, *range(1, rank - 2)])
        editor.fill(self.call, result, by_channel.reshape(result.shape))
        if of_bias:
            editor.steps.append(sum_by_channel(self.call, of_bias, Array.viewing(self.call.args[0])))
