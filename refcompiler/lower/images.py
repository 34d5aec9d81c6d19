"""The image that a convolution's windows move over, with the zeros around it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, in_range, within
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import compute_dtype
from refcompiler.lower.geometry import Geometry

_SKEW, _CACHE_WAY = 16, 128  # elements: planes a multiple of the one apart would push each other out of the cache
FEW_PLANES = 4  # as of a colour image, which is read as fast with its channels apart


def spread(editor: Editor, length: Index) -> Index:
    """How far apart to lay runs of that length, of which a little each is read in turn."""
    return ix.add(length, _SKEW * (editor.typical(length) % _CACHE_WAY == 0))


def has_channels_last(editor: Editor, x: pg.Ref) -> bool:
    return x.shape[1] != 1 and editor.steps_through(x, x.shape)[1] == 1


class GuardedImage(NamedTuple):
    """Each read tests the edges, and is zero beyond them."""

    array: Array

    def at(self, domain: Shape, n: Index, channel: Index, places: Sequence[Index]) -> Array:
        element = self.array.reindex(domain, [n, channel, *places]).widen()
        return guarded(within(domain, places, self.array.shape[2:]), element, 0)


class Image:
    """It is copied, with zeros around it, unless it can be read as it is.

    If vectors will run `along_rows`, every so many pixels of a row are neighbours in the copy: those a stride apart.
    One that `is_shared` among many filters is read a little of every channel at a time, and so its planes are spread.
    It holds float32 in place of halves if it `widens`. A copy that is read `in_pairs` is channels-last, with an even
    number of channels.
    """

    def __init__(
        self,
        editor: Editor,
        call: pg.Extern,
        owner: ex.Value,
        ref: pg.Ref,
        geometry: Sequence[Geometry],
        windows: Shape,
        along_rows: bool,
        is_shared: bool,
        must_copy: bool = False,
        widens: bool = True,
        in_pairs: bool = False,
    ) -> None:
        spans = [[walk.span(count) for walk in each.walks] for each, count in zip(geometry, windows, strict=True)]
        self.firsts = [functools.reduce(ix.minimum, (first for first, _ in each)) for each in spans]
        lasts = [functools.reduce(ix.maximum, (last for _, last in each)) for each in spans]
        self.gap = geometry[-1].walks[0].stride if along_rows else 1
        self.array, self.along_rows = Array.viewing(ref), along_rows
        self.dtype = compute_dtype(ref.value.dtype) if widens else ref.value.dtype
        ends = zip(self.firsts, lasts, ref.shape[2:], strict=True)
        is_inside = all(ix.proves_le(0, first) and ix.proves_le(ix.add(last, 1), size) for first, last, size in ends)
        is_single = not is_shared or all(each.size == 1 for each in geometry)
        self.is_copy = must_copy or not (is_inside and self._can_be_read(editor, ref, is_single))
        if self.is_copy:
            lengths = [ix.add(ix.sub(last, first), 1) for first, last in zip(self.firsts, lasts, strict=True)]
            channels = ix.mul(ix.ceildiv(ref.shape[1], 2), 2) if in_pairs else ref.shape[1]
            self.array = self._padded(
                editor, call, owner, in_pairs or has_channels_last(editor, ref), channels, lengths
            )

    def _can_be_read(self, editor: Editor, ref: pg.Ref, is_single: bool) -> bool:
        strides = editor.steps_through(ref, ref.shape)
        if ref.value.dtype != self.dtype or None in strides or self.gap > 1:
            return False
        if has_channels_last(editor, ref):
            return not self.along_rows
        is_spread = is_single or ref.shape[1] <= FEW_PLANES or editor.typical(strides[1]) % _CACHE_WAY != 0
        return is_spread and (not self.along_rows or strides[-1] == 1)

    def _padded(
        self,
        editor: Editor,
        call: pg.Extern,
        owner: ex.Value,
        channels_last: bool,
        channels: Index,
        lengths: list[Index],
    ) -> Array:
        image = self.array
        rows = (1, *lengths[:-1], self.gap, ix.ceildiv(lengths[-1], self.gap)) if self.along_rows else lengths
        shape = (image.shape[0], channels, *rows)
        n, channel, *places = pg.own_indices(shape)
        if self.along_rows:  # the further dimensions also keep the layout pass from making it channels-last
            _, *places, remainder, quotient = places
            places.append(ix.add(ix.mul(quotient, self.gap), remainder))
        sources = list(map(ix.add, places, self.firsts))
        copy = owner.derived("padded", shape, self.dtype)
        if channels_last and not self.along_rows:
            editor.strides[copy] = ix.dense_strides(shape, [0, *range(2, len(shape)), 1])
        else:
            plane = spread(editor, ix.mul(*rows))
            editor.strides[copy] = (ix.mul(plane, shape[1]), plane, *ix.dense_strides(tuple(rows)))
        pixel = guarded(in_range(shape, channel, image.shape[1]), GuardedImage(image).at(shape, n, channel, sources), 0)
        return editor.fill(call, copy, pixel.expand(shape).to(self.dtype))

    def at(self, domain: Shape, n: Index, channel: Index, places: Sequence[Index]) -> Array:
        if not self.is_copy:
            return self.array.reindex(domain, [n, channel, *places])
        *slow, last = map(ix.sub, places, self.firsts)
        row = [0, *slow, ix.mod(last, self.gap, domain), ix.floordiv(last, self.gap, domain)]
        return self.array.reindex(domain, [n, channel, *(row if self.along_rows else [*slow, last])])
