"""What all that deals with convolutions shares: a call's geometry, and the gradient of its bias."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.index import Index

FORWARD, BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"


class Geometry(NamedTuple):
    """How windows move along one dimension of an image.

    A transposed convolution is several plain ones, its *phases*. With a stride of 2, its even and its odd results
    each take every second tap. Phase j begins with tap j, so the first few phases may have one tap more than the rest.
    """

    size: int  # of the filter
    stride: int
    pad: int
    dilation: int
    transposed: bool

    @property
    def period(self) -> int:
        """How far apart the taps of one phase lie in the filter."""
        return self.stride // math.gcd(self.stride, self.dilation) if self.transposed else 1

    @property
    def walks(self) -> list[Walk]:
        taps, longer = divmod(self.size, self.period)
        walks = Walk(self, 0, longer, taps + 1), Walk(self, longer, self.period - longer, taps)
        return [walk for walk in walks if walk.phases and walk.taps]

    def windows(self, results: Index) -> Index:
        """In each phase."""
        return ix.ceildiv(results, self.stride) if self.transposed else results

    def source_of(self, result: Index, extents: ix.Shape) -> tuple[Index, Index, ex.Expr]:
        """The window and the phase that give a result, and whether any does."""
        if not self.transposed:
            return result, 0, ex.TRUE
        common, shifted = math.gcd(self.stride, self.dilation), ix.add(result, self.pad)
        inverse = pow(self.dilation // common, -1, self.period)
        phase = ix.mod(ix.mul(ix.floordiv(shifted, common, extents), inverse), self.period, extents)
        is_hit = ex.non_negative(ix.mul(ix.mod(shifted, common, extents), -1), extents)
        return ix.floordiv(result, self.stride, extents), phase, is_hit


class Walk(NamedTuple):
    """Some phases that have equally many taps, and so can be one product."""

    geometry: Geometry
    first_phase: int
    phases: int
    taps: int

    @property
    def stride(self) -> int:
        """In the image, from one window to the next."""
        return 1 if self.geometry.transposed else self.geometry.stride

    def place(self, window: Index, phase: Index, tap: Index, extents: ix.Shape = ()) -> Index:
        """Where a tap falls in the image. It may be outside."""
        _, stride, pad, dilation, transposed = self.geometry
        if not transposed:
            return ix.add(ix.mul(window, stride), ix.mul(tap, dilation), -pad)
        ahead = ix.add(ix.mul(ix.add(phase, self.first_phase), -dilation), pad + stride - 1)
        back = ix.mul(ix.add(tap, 1 - self.taps), dilation * self.geometry.period // stride)
        return ix.add(window, ix.floordiv(ahead, stride, extents), back)

    def weight(self, phase: Index, tap: Index) -> Index:
        if not self.geometry.transposed:
            return tap
        return ix.add(phase, self.first_phase, ix.mul(ix.sub(self.taps - 1, tap), self.geometry.period))

    def span(self, windows: Index) -> tuple[Index, Index]:
        """The first and the last place that so many windows touch."""
        return self.place(0, self.phases - 1, 0), self.place(ix.add(windows, -1), 0, self.taps - 1)


def geometry_of(call: pg.Extern) -> list[Geometry]:
    """One for each dimension of the image. None unless it is a valid convolution, or its gradient, that we may take."""
    if call.op.path not in (FORWARD, BACKWARD) or not call.writes or call.stays:
        return []
    image, filters, bias, *lists, transposed, _, groups = call.args if call.op.path == FORWARD else call.args[1:-1]
    first, rank = call.writes[0], len(image.shape) - 2
    tensors = [x for x in call.args if isinstance(x, pg.Ref)]
    if any((x.value.dtype, x.value.device) != (first.dtype, first.device) or x.strides is None for x in tensors):
        return []
    if len(filters.shape) != rank + 2 or not all(type(x) is int for x in (*pg.flat(lists), *filters.shape, groups)):
        return []
    strides, pads, dilations = ((list(each) * rank)[-rank:] for each in lists)
    if min(pads) < 0 or min(*strides, *dilations, *filters.shape, groups) < 1 or filters.shape[0] % groups:
        return []
    channels = filters.shape[0] if transposed else filters.shape[1] * groups
    if image.shape[1] != channels or (isinstance(bias, pg.Ref) and bias.shape != first.shape[1:2]):
        return []
    return [Geometry(*sizes, transposed) for sizes in zip(filters.shape[2:], strides, pads, dilations, strict=True)]


def only_for(call: pg.Extern, results: list[Any]) -> pg.Extern:
    """A backward call that gives some of its gradients."""
    return replace(call, args=(*call.args[:-1], [x is not None for x in results]), results=results)
