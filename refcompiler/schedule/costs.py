"""Estimates how long the ways to compute a convolution take, from their operations, their bytes and their tiles.

The estimates only have to rank the ways. `python -m benchmarks.costs` checks that against measurements.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from refcompiler.backends.device import Device, Layer, Speeds
from refcompiler.ir import program as pg
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index
from refcompiler.lower.convolutions import Convolution, FilterGradient, Sizes, is_pointwise
from refcompiler.lower.geometry import Geometry
from refcompiler.lower.images import FEW_PLANES, has_channels_last

_TRANSPOSING = 1.5  # times as long as a plain copy


class Way(NamedTuple):
    seconds: float
    along_rows: bool = False
    parts: int = 1  # of the batch, for the gradient of the filters
    in_pairs: bool = False


class Estimator:
    """`in_a_network` says that images stay channels-last from one convolution to the next."""

    def __init__(self, program: pg.Program, device: Device, speeds: Speeds, in_a_network: bool) -> None:
        self.program, self.device, self.speeds, self.in_a_network = program, device, speeds, in_a_network
        self.mapped = {value for step in program.steps if isinstance(step, pg.Map) for value in step.reads}

    def _copy(self, *sizes: Index) -> float:
        return self.speeds.launch + 8 * self.program.typical(*sizes) / self.speeds.bytes

    def _product(self, sizes: Sizes) -> float:
        batch, rows, columns, depth = map(self.program.typical, sizes)
        speeds = self.speeds
        whole, rest = divmod(math.ceil(columns / speeds.lanes), speeds.tile_vectors)
        # A tile with few sums waits for their latency, and so takes as long as one with more.
        height = max(rows + rows % 2, speeds.fewest_sums // speeds.tile_vectors)
        sums = whole * height * speeds.tile_vectors + bool(rest) * max(rest * height, speeds.fewest_sums * height / 6)
        return speeds.launch + batch * sums * speeds.lanes * (depth + speeds.steps_to_start) / speeds.multiplications

    def is_channels_last(self, x: pg.Ref) -> bool:
        return (self.in_a_network and len(x.shape) == 4 and x.shape[1] > FEW_PLANES) or has_channels_last(
            Editor(self.program), x
        )

    def ways(self, part: Convolution | FilterGradient) -> list[Way]:
        """The fastest first."""
        return sorted(self._of_convolution(part) if isinstance(part, Convolution) else self._of_gradient(part))

    def _padding(self, part: Convolution | FilterGradient, along_rows: bool) -> float:
        image = part.padded_image(Editor(self.program), along_rows)
        return image.is_copy * self._copy(*image.array.shape) * max(image.gap / 2, 1)

    def _of_convolution(self, convolution: Convolution) -> Iterator[Way]:
        image, result = convolution.image, pg.Ref.whole(convolution.result, None)
        has_phases = any(each.period > 1 for each in convolution.geometry)
        # What is computed from a result element by element takes it from cache, and saves a pass over memory.
        is_fused = not has_phases and convolution.result in self.mapped
        for along_rows in (False, True) if self.device.capabilities.packs_operands else (False,):
            if any(sizes.columns == 1 for sizes in convolution.sizes(along_rows)):
                continue
            seconds = sum(map(self._product, convolution.sizes(along_rows))) + self._padding(convolution, along_rows)
            is_turned = self.is_channels_last(result) == along_rows
            # Along a row, the lanes of a vector come from different phases.
            interleaving = has_phases * (1 + along_rows * len(convolution.walks))
            seconds += self._copy(*result.shape) * ((not is_fused) / 2 + is_turned * _TRANSPOSING + interleaving)
            if along_rows:
                seconds += self.is_channels_last(image) * 2 * _TRANSPOSING * self._copy(*image.shape)
            elif not is_pointwise(convolution.geometry):
                seconds += _TRANSPOSING * self._copy(*convolution.filters.shape)
            yield Way(seconds, along_rows)
        if self.speeds.takes_pairs and convolution.has_pairs and convolution.channels[1] > 1:
            yield self._in_pairs(convolution, is_fused, has_phases)

    def _in_pairs(self, convolution: Convolution, is_fused: bool, has_phases: bool) -> Way:
        """Its copies have half the bytes. But only those along channels have pairs, so the image may be transposed."""
        result, is_channels_last = pg.Ref.whole(convolution.result, None), self.is_channels_last(convolution.image)
        image = convolution.paired_image(Editor(self.program), is_channels_last)
        copies = image.is_copy * (1 if is_channels_last else _TRANSPOSING) * self._copy(*image.array.shape)
        is_turned = not self.is_channels_last(result)
        copies += self._copy(*result.shape) * ((not is_fused) / 2 + is_turned * _TRANSPOSING + has_phases)
        packing = _TRANSPOSING * self._copy(*convolution.filters.shape)
        products = sum(map(self._product, convolution.sizes(along_rows=False, in_pairs=True)))
        return Way(products + copies / 2 + packing, in_pairs=True)

    def _of_gradient(self, gradient: FilterGradient) -> Iterator[Way]:
        """Threads share out the images if the result is small. Otherwise each takes some rows of it."""
        images, threads = gradient.small.shape[0], self.device.capabilities.parallel_rows
        _, rows, columns, depth = map(self.program.typical, gradient.sizes())
        if 1 in (rows, columns):
            return
        counts = (
            range(threads, 4 * threads + 1) if type(images) is int and rows * columns * 16 <= depth * threads else ()
        )
        parts = next((count for count in counts if images % count == 0), 1)
        seconds = self._product(gradient.sizes(parts)) + self._padding(gradient, False)
        panel = self.speeds.lanes * self.speeds.tile_vectors
        panels = self._copy(gradient.groups, depth, math.ceil(columns / panel) * panel)
        seconds += _TRANSPOSING * (panels + self._copy(*gradient.result.shape))
        yield Way(seconds, parts=parts)

    def library(self, part: Convolution | FilterGradient) -> float:
        if isinstance(part, Convolution):
            image, result, (width, made) = part.image, pg.Ref.whole(part.result, None), part.channels
            kind = "transposed" if part.geometry[0].transposed else "plain"
        else:
            image, result, kind = part.large, part.small, "filters"
            made, width = part.result.shape[0] // part.groups, part.result.shape[1]
        small, large = (image, result) if kind == "transposed" else (result, image)
        typical, inside = self.program.typical, 1.0
        for each, windows, size in zip(part.geometry, small.shape[2:], large.shape[2:], strict=True):
            inside *= _share_inside(each, typical(windows), typical(size))
        taps, pixels = math.prod(x.size for x in part.geometry), typical(small.shape[0], *small.shape[2:])
        layer = Layer(
            kind, part.groups, width, made, taps, pixels, inside, typical(*small.shape) + typical(*large.shape)
        )
        return self.device.library_seconds(layer, part.result.dtype)


def _share_inside(geometry: Geometry, windows: int, size: int) -> float:
    """Of the taps along one dimension, over all windows."""
    starts = (tap * geometry.dilation - geometry.pad for tap in range(geometry.size))
    spans = (
        (max(-(start // geometry.stride), 0), min((size - 1 - start) // geometry.stride + 1, windows))
        for start in starts
    )
    return sum(max(end - first, 0) for first, end in spans) / max(windows * geometry.size, 1)
