"""Recognizes the nodes that take one part of a tensor in each round of a Python loop, as `x[:, t]` does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.torch_internals import example

ALL = slice(None)


class Parts(NamedTuple):
    """Round k takes `base.narrow(dim, start + k * stride, width)[within]`."""

    base: fx.Node
    dim: int
    start: int
    stride: int
    width: int
    within: tuple[Any, ...]

    def over_time(self, base: torch.Tensor, rounds: int) -> torch.Tensor:
        """A view with all the parts along a new first dimension, in the order in which they lie in the base."""
        first, gap = min(self.start, self.start + (rounds - 1) * self.stride), abs(self.stride)
        covered = base.narrow(self.dim, first, (rounds - 1) * gap + self.width)
        if gap == self.width:
            return covered.unflatten(self.dim, (rounds, gap)).movedim(self.dim, 0)
        if self.width == 1:
            return covered[(*[ALL] * self.dim, slice(None, None, gap), None)].movedim(self.dim, 0)
        return covered.unfold(self.dim, self.width, gap).movedim(-1, self.dim + 1).movedim(self.dim, 0)


def own_copy(x: torch.Tensor) -> torch.Tensor:
    """Marks a result of one round that has been taken from a rolled loop's stack, and has memory of its own."""
    return x.clone()


def _along(base: fx.Node, dim: int, item: Any) -> tuple[fx.Node, tuple[Any, ...]]:
    return base, (*[ALL] * (dim % example(base).dim()), item)


def _as_indexing(node: Any) -> tuple[fx.Node, tuple[Any, ...]] | None:
    """The tensor and the index, for any of the ways to spell one."""
    if node.target is own_copy:
        return _as_indexing(node.args[0])
    name, (base, *rest) = internals.called_name(node), node.args or (None,)
    if not isinstance(base, fx.Node) or node.kwargs:
        return None
    if isinstance(example(base), torch.Tensor):
        if node.target in (operator.getitem, operator.setitem):
            return base, rest[0] if isinstance(rest[0], tuple) else (rest[0],)
        if name in ("select", "narrow") and all(type(x) is int and x >= 0 for x in rest[1:]) and type(rest[0]) is int:
            return _along(base, rest[0], rest[1] if name == "select" else slice(rest[1], rest[1] + rest[2]))
        return None
    cut = internals.called_name(base)
    if node.target is not operator.getitem or cut not in ("unbind", "split", "chunk") or type(rest[0]) is not int:
        return None
    place, whole = 1 if cut == "unbind" else 2, base.args[0] if base.args else None
    dim = base.kwargs.get("dim", base.args[place] if len(base.args) > place else 0)
    if not isinstance(whole, fx.Node) or type(dim) is not int or rest[0] < 0:
        return None
    if cut == "unbind":
        return _along(whole, dim, rest[0])
    width = example(base)[0].shape[dim]
    is_even = type(width) is int and (len(base.args) < 2 or type(base.args[1]) is int)
    return _along(whole, dim, slice(rest[0] * width, (rest[0] + 1) * width)) if is_even else None


def _dims_taken(item: Any) -> int | None:
    """How many dimensions of a tensor one item of an index stands for. An ellipsis has no fixed number."""
    if item is None or type(item) is bool:
        return 0
    is_mask = isinstance(mask := example(item), torch.Tensor) and mask.dtype in (torch.bool, torch.uint8)
    return None if item is ... or is_mask or isinstance(item, list) else 1


def _span(item: Any, size: Any) -> tuple[int, int] | None:
    """The start and the width of an item."""
    if type(item) is int:
        return (item, 1) if item >= 0 else (item + size, 1) if type(size) is int else None
    bounds = (item.start, item.stop) if isinstance(item, slice) and item.step in (None, 1) else ("",)
    if not all(x is None or type(x) is int for x in bounds):
        return None
    if type(size) is not int:
        return None  # Python would cut the slice short at the end, wherever that is
    start, stop, _ = item.indices(size)
    return (start, stop - start) if stop > start else None


def parts_taken_by(column: Sequence[Any]) -> Parts | None:
    """`column` has one node for each round. The base that is returned is that of the first."""
    found = [_as_indexing(node) if isinstance(node, fx.Node) else None for node in column]
    if not (indices := [each[1] for each in found if each]) or len(indices) < len(column):
        return None
    base, index = found[0]  # type: ignore[misc]
    if any(len(each) != len(index) for each in indices):
        return None
    differing = [k for k, item in enumerate(index) if any(each[k] != item for each in indices)]
    if len(differing) != 1 or any(type(each[differing[0]]) is not type(index[differing[0]]) for each in indices):
        return None
    (place,), rank = differing, example(base).dim()
    before, after = (list(map(_dims_taken, items)) for items in (index[:place], index[place:]))
    if None in before and None in after:
        return None
    dim = rank - sum(after) if None in before else sum(before)  # type: ignore[arg-type]
    spans = [span for each in indices if (span := _span(each[place], example(base).shape[dim]))]
    if len(spans) < len(column):
        return None
    (start, width), stride = spans[0], spans[1][0] - spans[0][0]
    if not stride or spans != [(start + k * stride, width) for k in range(len(spans))]:
        return None
    within = 0 if type(index[place]) is int else ALL
    return Parts(base, dim, start, stride, width, (*index[:place], within, *index[place + 1 :]))


def bases_of(column: Sequence[fx.Node]) -> list[fx.Node]:
    return [found[0] for found in map(_as_indexing, column) if found]
