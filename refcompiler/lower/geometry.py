"""What all that deals with convolutions shares: a call's geometry, and the gradient of its bias."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index

FORWARD, BACKWARD = "aten.convolution.default", "aten.convolution_backward.default"


class Geometry(NamedTuple):
    """How windows move along one dimension of an image."""

    size: int  # of the filter
    stride: int
    pad: int
    dilation: int
    transposed: bool

    @property
    def phases(self) -> int:
        return self.stride if self.transposed else 1

    @property
    def taps(self) -> int:
        """In each phase."""
        return self.size // self.phases

    def start(self, window: Index, phase: Index) -> Index:
        """Where a window's first tap falls in the image."""
        if not self.transposed:
            return ix.sub(ix.mul(window, self.stride), self.pad)
        return ix.add(window, ix.floordiv(ix.add(phase, self.pad), self.stride), (1 - self.taps) * self.dilation)

    def weight(self, tap: Index, phase: Index) -> Index:
        if not self.transposed:
            return tap
        return ix.add(ix.mod(ix.add(phase, self.pad), self.stride), ix.mul(ix.sub(self.taps - 1, tap), self.stride))

    def reach(self, windows: Index) -> Index:
        """The end of what so many windows cover."""
        return ix.add(self.start(ix.sub(windows, 1), self.phases - 1), (self.taps - 1) * self.dilation + 1)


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


def sum_by_channel(call: pg.Extern, result: ex.Value, x: Array) -> pg.Reduce:
    terms = x.permute([1, 0, *range(2, x.rank)])
    return pg.Reduce((result,), Combiner("sum", (x.dtype,)), (terms.expr,), terms.shape[1:], origins=call.origins)
