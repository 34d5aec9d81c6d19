"""Writes a convolution, and the gradient of its filters, as a `Product` that sums over a window.

K runs over the channels and the taps, in the order in which a filter has them. Groups are a batch of products, and so
are the phases of a transposed convolution. Vectors run along the product's columns, which leaves a choice:

    along channels      sums[n, pixel, o] = dot over k of image[n, window of pixel, k], filters[o, k]
    along rows          sums[n, o, y, x]  = dot over k of filters[o, k], image[n, window of (y, x), k]

The first gives a channels-last result, and the second PyTorch's usual layout. Neither has to transpose anything.

A processor that multiplies bf16 takes two terms at once. So *in pairs*, K runs over pairs of channels, then the taps,
and then the two of a pair. Vectors run along channels, and the image is channels-last.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.lower.geometry import FORWARD, Geometry, Walk, geometry_of
from refcompiler.lower.images import GuardedImage, Image, has_channels_last


class Sizes(NamedTuple):
    batch: Index
    rows: Index
    columns: Index
    depth: Index


def fits(small: Shape, large: Shape, filters: Shape, groups: int, geometry: Sequence[Geometry]) -> bool:
    """Whether `small` has a pixel for no more than the windows of `large`. Tracing takes a gradient of any shape."""
    if len(small) != len(large) or (*small[:2], large[1]) != (large[0], filters[0], filters[1] * groups):
        return False
    ends = (
        (each.walks[0].span(count)[1], size, each)
        for each, count, size in zip(geometry, small[2:], large[2:], strict=True)
    )
    return not any(ix.proves_le(ix.add(size, each.pad), last) for last, size, each in ends)


def is_pointwise(geometry: Sequence[Geometry]) -> bool:
    """Whether it is a matrix product as it stands."""
    return all((each.size, each.stride, each.pad) == (1, 1, 0) for each in geometry)


def _multiply(
    editor: Editor, call: pg.Extern, sums: ex.Value, left: Array, right: Array, in_pairs: bool = False
) -> None:
    """The operands' last dimension is K."""
    if left.shape[-1] == 1:
        editor.fill(call, sums, (left * right)[..., 0] + 0)  # as in any sum, -0 becomes 0
    else:
        operands = left.expr, right.expr, left.shape[-1:]
        editor.steps.append(pg.Product(sums, *operands, has_windows=True, in_pairs=in_pairs, origins=call.origins))


@dataclass(frozen=True)
class Convolution:
    call: pg.Extern
    result: ex.Value
    image: pg.Ref
    filters: pg.Ref
    groups: int
    geometry: tuple[Geometry, ...]
    bias: pg.Ref | None

    @property
    def channels(self) -> tuple[int, int]:
        """Those that a group takes, and those that it gives."""
        first, second = self.filters.shape[0] // self.groups, self.filters.shape[1]
        return (first, second) if self.geometry[0].transposed else (second, first)

    @property
    def windows(self) -> Shape:
        return tuple(each.windows(size) for size, each in zip(self.result.shape[2:], self.geometry, strict=True))

    @property
    def walks(self) -> list[tuple[Walk, ...]]:
        """One for each product."""
        return list(itertools.product(*(each.walks for each in self.geometry)))

    @property
    def has_pairs(self) -> bool:
        """Whether no pair of channels would belong to two groups."""
        return self.groups == 1 or self.channels[0] % 2 == 0

    def sizes(self, along_rows: bool, in_pairs: bool = False) -> list[Sizes]:
        """A pair counts as one term."""
        (width, made), found = self.channels, []
        width = math.ceil(width / 2) if in_pairs else width
        *slow, row = (ix.mul(*self.windows),) if is_pointwise(self.geometry) else self.windows
        for walks in self.walks:
            batch, depth = self.groups * math.prod(x.phases for x in walks), width * math.prod(x.taps for x in walks)
            lines = ix.mul(self.result.shape[0], *slow)
            found.append(
                Sizes(ix.mul(batch, lines), made, row, depth)
                if along_rows
                else Sizes(batch, ix.mul(lines, row), made, depth)
            )
        return found

    def padded_image(self, editor: Editor, along_rows: bool, is_shared: bool = True) -> Image:
        return Image(editor, self.call, self.result, self.image, self.geometry, self.windows, along_rows, is_shared)

    def write(self, editor: Editor, along_rows: bool, image_may_move: bool, widens: bool) -> None:
        """An image that may yet be made channels-last cannot be read along its rows where it lies."""
        must_copy = along_rows and image_may_move and len(self.geometry) == 2
        image = Image(
            editor, self.call, self.result, self.image, self.geometry, self.windows, along_rows, True, must_copy, widens
        )
        self.finish(editor, [self._product(editor, image, x, k, along_rows) for k, x in enumerate(self.walks)])

    def paired_image(self, editor: Editor, is_channels_last: bool) -> Image:
        """`is_channels_last` says that the image is so, or will be once layouts are chosen."""
        must_copy = not is_channels_last or self.channels[0] % 2 == 1
        where = editor, self.call, self.result, self.image, self.geometry, self.windows
        return Image(*where, along_rows=False, is_shared=True, must_copy=must_copy, widens=False, in_pairs=True)

    def write_in_pairs(self, editor: Editor, is_channels_last: bool) -> None:
        image = self.paired_image(editor, is_channels_last)
        sums = [self._product(editor, image, x, k, along_rows=False, in_pairs=True) for k, x in enumerate(self.walks)]
        self.finish(editor, sums)

    def operands(
        self,
        image: Image | GuardedImage,
        walks: Sequence[Walk],
        domain: Shape,
        at: Sequence[Index],
        term: Sequence[Index],
    ) -> tuple[Array, Array]:
        """The pixel and the weight. `at` is the image, the group and the channel of a result, and then its window and
        its phase along each dimension. `term` is the channel that is read, and the tap along each."""
        (n, group, made, *rest), (channel, *taps), (width, _) = at, term, self.channels
        windows, phases = rest[::2], rest[1::2]
        places = list(map(Walk.place, walks, windows, phases, taps, itertools.repeat(domain)))
        pixel = image.at(domain, n, ix.add(ix.mul(group, width), channel), places)
        first, second = (channel, made) if self.geometry[0].transposed else (made, channel)
        number = ix.add(ix.mul(group, self.filters.shape[0] // self.groups), first)
        return pixel, Array.viewing(self.filters).reindex(
            domain, [number, second, *map(Walk.weight, walks, phases, taps)]
        )

    def sums_of(self, walks: Sequence[Walk]) -> Shape:
        by_phase = zip(self.windows, (walk.phases for walk in walks), strict=True)
        return self.result.shape[0], self.groups, self.channels[1], *pg.flat(list(by_phase))

    def _product(
        self, editor: Editor, image: Image, walks: Sequence[Walk], number: int, along_rows: bool, in_pairs: bool = False
    ) -> Array:
        shape, width, taps = self.sums_of(walks), self.channels[0], [walk.taps for walk in walks]
        terms = (math.ceil(width / 2), *taps, 2) if in_pairs else (width, *taps)
        # With one tap, all the pixels of an image are one row.
        is_flat = along_rows and is_pointwise(self.geometry) and not image.is_copy and self._is_dense(editor)
        kept = (*shape[:3], ix.mul(*shape[3:])) if is_flat else shape
        domain, rank = (*kept, math.prod(terms)), len(kept)
        *at, k = pg.own_indices(domain)
        at = [*at[:3], *ix.unflatten(at[3], shape[3:], domain)] if is_flat else at
        channel, *tap = ix.unflatten(k, terms, domain)
        channel = ix.add(ix.mul(channel, 2), tap.pop()) if in_pairs else channel
        pixel, weight = self.operands(image, walks, domain, at, [channel, *tap])
        if in_pairs:  # an odd channel's partner is 0
            weight = guarded(in_range(domain, channel, width), weight, 0)
        if along_rows:
            order = None if is_flat else [*range(rank - 2), rank - 1, rank - 2]
            left, right = weight.widen(), pixel.widen()
        else:  # the channels of a pixel are neighbours in memory, whatever their group
            order, left, right = [0, *range(3, rank), 1, 2], pixel.widen(), weight.widen()
        sums = editor.temporary(self.result, f"sums{number or ''}", kept, order, torch.float32)
        _multiply(editor, self.call, sums, left, right, in_pairs)
        return Array.of(sums).reshape(shape)

    def _is_dense(self, editor: Editor) -> bool:
        return tuple(editor.steps_through(self.image, self.image.shape)[2:]) == ix.dense_strides(self.image.shape[2:])

    def finish(self, editor: Editor, sums: Sequence[Array]) -> None:
        """Puts the phases of those sums, one for each of `walks`, in their places, and adds the bias."""
        # With whole windows, a loop over places is one over windows and one over phases, and divides nothing.
        sizes = (
            ix.mul(x, each.stride if each.transposed else 1)
            for x, each in zip(self.windows, self.geometry, strict=True)
        )
        shape, made = (*self.result.shape[:2], *sizes), self.channels[1]
        n, channel, *places = pg.own_indices(shape)
        sources = [each.source_of(place, shape) for each, place in zip(self.geometry, places, strict=True)]
        total = Array(shape, ex.const(0, sums[0].dtype))
        is_covered = all(each.size >= each.period == (each.stride if each.transposed else 1) for each in self.geometry)
        for number, (walks, part) in enumerate(zip(self.walks, sums, strict=True)):
            at, is_here = [n, ix.floordiv(channel, made, shape), ix.mod(channel, made, shape)], Array(shape, ex.TRUE)
            for walk, (window, phase, is_hit) in zip(walks, sources, strict=True):
                own = ix.add(phase, -walk.first_phase)
                is_here &= Array(shape, is_hit) & in_range(shape, own, walk.phases)
                at += [window, 0 if walk.phases == 1 else own]
            element = part.reindex(shape, at)
            total = element if is_covered and not number else guarded(is_here, element, total)
        if shape != self.result.shape:
            whole = editor.fill(self.call, editor.temporary(self.result, "whole", shape, dtype=total.dtype), total)
            total = whole.reindex(self.result.shape, pg.own_indices(self.result.shape))
        if self.bias is not None:
            total += Array.viewing(self.bias).widen().placed([1], total.rank)
        editor.fill(self.call, self.result, total.to(self.result.dtype))


@dataclass(frozen=True)
class FilterGradient:
    """A product for each group, which sums over the pixels. `small` has one for each window of `large`."""

    call: pg.Extern
    small: pg.Ref
    large: pg.Ref
    groups: int
    geometry: tuple[Geometry, ...]

    @property
    def result(self) -> ex.Value:
        return self.call.results[1]

    def sizes(self, parts: int = 1) -> Sizes:
        made, *terms = self.result.shape
        pixels = ix.mul(ix.exact_div(self.small.shape[0], parts), *self.small.shape[2:])
        return Sizes(parts * self.groups, math.prod(terms), made // self.groups, pixels)

    def padded_image(self, editor: Editor, along_rows: bool, is_shared: bool = True) -> Image:
        return Image(
            editor, self.call, self.result, self.large, self.geometry, self.small.shape[2:], along_rows, is_shared
        )

    def operands(
        self, image: Image | GuardedImage, domain: Shape, at: Sequence[Index], pixel: Sequence[Index]
    ) -> tuple[Array, Array]:
        """The elements of the large image and of the small one. `at` is a weight's group, and its index in that."""
        (group, made, channel, *taps), (n, *windows), (count, width) = at, pixel, self.result.shape[:2]
        places = [
            each.walks[0].place(window, 0, tap) for each, window, tap in zip(self.geometry, windows, taps, strict=True)
        ]
        small = Array.viewing(self.small).reindex(
            domain, [n, ix.add(ix.mul(group, count // self.groups), made), *windows]
        )
        return image.at(domain, n, ix.add(ix.mul(group, width), channel), places).widen(), small.widen()

    def write(self, editor: Editor, parts: int, by_channels: bool, widens: bool) -> None:
        """Each of so many `parts` of the batch has its own sums, so that threads can share a small result.

        `by_channels` says that the large image will be channels-last. The rows of a tile should then be channels.
        """
        (_, rows, columns, depth), (width, *sides) = self.sizes(parts), self.result.shape[1:]
        by_channels = by_channels or has_channels_last(editor, self.large)
        images, terms = ix.exact_div(self.small.shape[0], parts), (*sides, width) if by_channels else (width, *sides)
        is_direct = rows == width and by_channels and is_pointwise(self.geometry)  # its result needs no transposing
        domain = (parts, self.groups, *((columns, rows) if is_direct else (rows, columns)), depth)
        part, group, *matrix, k = pg.own_indices(domain)
        row, made = matrix[::-1] if is_direct else matrix
        term = ix.unflatten(row, terms, domain)
        n, *windows = ix.unflatten(k, (images, *self.small.shape[2:]), domain)
        image = Image(
            editor, self.call, self.result, self.large, self.geometry, self.small.shape[2:], False, True, widens=widens
        )
        at = [group, made, *((term[-1], *term[:-1]) if by_channels else term)]
        operands = self.operands(image, domain, at, [ix.add(ix.mul(part, images), n), *windows])
        left, right = operands[::-1] if is_direct else operands
        sums = editor.temporary(self.result, "sums", domain[:-1], dtype=torch.float32)
        _multiply(editor, self.call, sums, left, right)
        total = Array.of(sums)[0] if parts == 1 else summed(editor, self.call, self.result, Array.of(sums), [0])
        by_filter = (total if is_direct else total.permute([0, 2, 1])).reshape((self.result.shape[0], *terms))
        by_filter = by_filter.permute([0, len(terms), *range(1, len(terms))]) if by_channels else by_filter
        editor.fill(self.call, self.result, by_filter.to(self.result.dtype))


def parts_of(call: pg.Extern) -> list[Convolution | FilterGradient]:
    """The products in a call of the library, if it is a valid convolution or the backward of one."""
    if not (geometry := tuple(geometry_of(call))):
        return []
    if call.op.path == FORWARD:
        image, filters, bias, *_, groups = call.args
        return [Convolution(call, call.results, image, filters, groups, geometry, bias)]
    (gradient, image, filters, *_, groups, _), (of_image, of_filters, _) = call.args, call.results
    # The gradient of a plain convolution's image is a transposed convolution, and the other way round.
    opposite = tuple(each._replace(transposed=not each.transposed) for each in geometry)
    small, large, plain = (image, gradient, opposite) if geometry[0].transposed else (gradient, image, geometry)
    if not fits(small.shape, large.shape, filters.shape, groups, plain):
        return []
    parts: list[Convolution | FilterGradient] = []
    parts += [Convolution(call, of_image, gradient, filters, groups, opposite, None)] if of_image else []
    return parts + ([FilterGradient(call, small, large, groups, plain)] if of_filters else [])


def summed(
    editor: Editor, call: pg.Extern, owner: ex.Value, x: Array, dims: Sequence[int], order: Sequence[int] | None = None
) -> Array:
    """Over some dimensions, which the result lacks."""
    kept = [dim for dim in range(x.rank) if dim not in dims]
    terms = x.permute([*kept, *dims]).widen()
    total = editor.temporary(owner, f"total{len(editor.steps)}", terms.shape[: len(kept)], order, terms.dtype)
    combiner = Combiner("sum", (terms.dtype,))
    editor.steps.append(pg.Reduce((total,), combiner, (terms.expr,), terms.shape[len(kept) :], origins=call.origins))
    return Array.of(total)


def write_gradient_of_bias(editor: Editor, call: pg.Extern) -> None:
    gradient, result = Array.viewing(call.args[0]), call.results[2]
    editor.fill(call, result, summed(editor, call, result, gradient, [0, *range(2, gradient.rank)]).to(result.dtype))
