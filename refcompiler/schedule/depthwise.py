"""Takes depthwise convolutions and their gradients back from the library. With one channel to a filter there is no
matrix product in them, only a few shifted reads, and what follows fuses as it does with any pointwise op.

    y = call convolution(x, w, groups=C)      ->      y[n, c, i] = x[n, c, i - 1] * w[c, 0] + x[n, c, i] * w[c, 1] + ...

A large filter is a reduction over its rows, each of which is written out like that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, apply, in_range, tree_sum, where
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Shape
from refcompiler.lower import convolutions
from refcompiler.lower.convolutions import Convolution, FilterGradient, summed
from refcompiler.lower.geometry import FORWARD, Walk, geometry_of
from refcompiler.lower.images import GuardedImage, Image, has_channels_last
from refcompiler.schedule.inline import Pins, inline

_MOST_UNROLLED, _LONGEST_CHAIN = 16, 3  # terms


def is_depthwise(call: pg.Step, targets: Targets) -> bool:
    """And whether its device generates those."""
    if not isinstance(call, pg.Extern) or not geometry_of(call) or not call.writes[0].dtype.is_floating_point:
        return False
    image, filters, *_, groups = call.args if call.op.path == FORWARD else call.args[1:-1]
    device = targets(call.writes[0].device)
    is_taken = bool(device and device.capabilities.depthwise and call.writes[0].dtype in device.capabilities.dtypes)
    has_one = 1 in (filters.shape[0] // groups, filters.shape[1]) and groups > 1
    return is_taken and has_one and 0 not in image.shape


def take_depthwise(program: pg.Program, targets: Targets, inlines: bool) -> pg.Program:
    writer = _Writer(program)
    for step in program.steps:
        parts = convolutions.parts_of(step) if isinstance(step, pg.Extern) and is_depthwise(step, targets) else []
        for part in parts:
            writer.filtered(part) if isinstance(part, Convolution) else writer.gradient(part)
        if not parts:
            writer.steps.append(step)
        elif isinstance(step, pg.Extern) and step.op.path != FORWARD and step.results[2]:
            convolutions.write_gradient_of_bias(writer, step)
    # What is made only to be copied with padding is made in its copy, and sums that were written out in their result.
    readers = Counter(value for step in writer.steps for value in step.reads)
    free = {value for value in writer.passing if readers[value] == 1}
    program = writer.result()
    return inline(program, pins=Pins(stored=frozenset(program.strides.keys() - free))) if free and inlines else program


def _looped_and_unrolled(sizes: Shape) -> tuple[Shape, list[Shape]]:
    """The first few extents, and all the points of the rest."""
    cut = next(k for k in range(len(sizes) + 1) if math.prod(sizes[k:]) <= _MOST_UNROLLED)
    return sizes[:cut], list(itertools.product(*map(range, sizes[cut:])))


def _sum_of_products(pairs: Sequence[tuple[Array, Array]]) -> Array:
    """Short chains of fused multiply-adds, so that few of them wait for one another."""

    def chain(first: tuple[Array, Array], *others: tuple[Array, Array]) -> Array:
        return functools.reduce(lambda total, pair: apply("fma", *pair, total), others, first[0] * first[1])

    return tree_sum([chain(*pairs[k : k + _LONGEST_CHAIN]) for k in range(0, len(pairs), _LONGEST_CHAIN)])


class _Writer(Editor):
    """Vectors run along the channels where the result has those last, and otherwise along its rows."""

    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self.passing: set[ex.Value] = set()

    def _laid_out(self, call: pg.Extern, x: pg.Ref, by_channels: bool, always: bool = False) -> pg.Ref:
        if has_channels_last(self, x) == by_channels and not always:
            return x
        order = [0, *range(2, len(x.shape)), 1] if by_channels else None
        copy = self.store(call, f"transposed{len(self.steps)}", Array.viewing(x), order).load.value
        return pg.Ref.whole(copy, self.strides[copy])

    def _image(self, part: Convolution | FilterGradient, x: pg.Ref, by_channels: bool) -> Image | GuardedImage:
        """A test of the edges costs nothing where all the lanes of a vector share a pixel."""
        if by_channels:
            return GuardedImage(Array.viewing(x))
        image = part.padded_image(self, along_rows=True, is_shared=False)
        self.passing.update([x.value] * image.is_copy)
        return image

    def filtered(self, convolution: Convolution) -> None:
        call, result = convolution.call, convolution.result
        by_channels = has_channels_last(self, pg.Ref.whole(result, None))
        convolution = replace(convolution, image=self._laid_out(call, convolution.image, by_channels))
        if by_channels:
            filters = Array.viewing(convolution.filters)
            taps = self.store(call, f"taps{len(self.steps)}", filters, [*range(1, filters.rank), 0]).load.value
            convolution = replace(convolution, filters=pg.Ref.whole(taps, self.strides[taps]))
        image = self._image(convolution, convolution.image, by_channels)
        convolution.finish(self, [self._sums(convolution, image, walks, by_channels) for walks in convolution.walks])

    def _sums(
        self, convolution: Convolution, image: Image | GuardedImage, walks: Sequence[Walk], by_channels: bool
    ) -> Array:
        shape = convolution.sums_of(walks)
        looped, points = _looped_and_unrolled((convolution.channels[0], *(walk.taps for walk in walks)))
        domain, rank = (*shape, *looped), len(shape)
        own = pg.own_indices(domain)
        pairs = (convolution.operands(image, walks, domain, own[:rank], (*own[rank:], *point)) for point in points)
        terms = _sum_of_products([(pixel.widen(), weight.widen()) for pixel, weight in pairs]).expand(domain)
        order = [0, *range(3, rank), 2, 1] if by_channels else [*range(rank - 2), rank - 1, rank - 2]
        if ix.mul(*looped) != 1:
            return summed(self, convolution.call, convolution.result, terms, range(rank, len(domain)), order)
        sums = self.store(convolution.call, f"sums{len(self.steps)}", terms.reshape(shape), order)
        self.passing.update([sums.load.value] * (len(convolution.walks) == 1))
        return sums

    def gradient(self, gradient: FilterGradient) -> None:
        """One sum for each tap that is written out. They read the same tensors, so fusion makes one pass of them."""
        call, result = gradient.call, gradient.result
        by_channels = has_channels_last(self, gradient.large)
        gradient = replace(gradient, small=self._laid_out(call, gradient.small, by_channels))
        image, (count, width, *sides) = self._image(gradient, gradient.large, by_channels), result.shape
        looped, points = _looped_and_unrolled(tuple(sides))
        kept = (gradient.groups, count // gradient.groups, width, *looped)
        domain, rank = (*kept, gradient.small.shape[0], *gradient.small.shape[2:]), len(kept)
        own, total = pg.own_indices(domain), []
        unrolled = result.shape[2 + len(looped) :]
        number = ix.flatten(pg.own_indices(result.shape)[2 + len(looped) :], ix.dense_strides(unrolled))
        for k, point in enumerate(points):
            large, small = gradient.operands(image, domain, (*own[:rank], *point), own[rank:])
            order = [*range(1, rank), 0] if by_channels else None
            sums = summed(self, call, result, (large.widen() * small).expand(domain), range(rank, len(domain)), order)
            sums = sums.reshape((count, width, *looped, *[1] * len(unrolled)))
            total.append(where(in_range(result.shape, ix.sub(number, k), 1), sums, 0))
        self.fill(call, result, tree_sum(total).expand(result.shape).to(result.dtype))
