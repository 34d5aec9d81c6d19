"""Merges small collectives of one kind and group into buckets, so that they pay the network's latency once.

    a = all_reduce(x)               flat = all_reduce(cat([x.flatten(), y.flatten()]))
    b = all_reduce(y)       ->      a, b = flat[:n].view_as(x), flat[n:].view_as(y)

This changes what is sent, so every rank must form the same buckets. They follow from the graph's structure and from
whether each collective is small, which all its ranks agree on. Nothing else about a size is used.

*Landmarks* keep their order: products, ops with effects, and collectives. A bucket may stand anywhere after the
landmarks that its members need and before those that need them, and the cheap ops around it follow. So forming a
bucket never holds a layer's activations for longer.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.collectives import kinds
from refcompiler.lower.library import is_library_by_design

aten = torch.ops.aten

SMALL_BYTES = 256 << 10  # about what a fast link carries in the time that it takes to start a collective
MOST_MEMBERS = 64

_MERGEABLE = (kinds.ALL_REDUCE, kinds.ALL_GATHER, kinds.REDUCE_SCATTER)
_IS_SMALL = "is_small_collective"


def mark_small_collectives(module: fx.GraphModule) -> None:
    """Call this while guards can still be added. A symbolic size gets one, since ranks may have traced other values."""
    for node in module.graph.nodes:
        if kinds.path_of(node) in _MERGEABLE:
            whole = internals.example(node if kinds.path_of(node) == kinds.ALL_GATHER else node.args[0])
            node.meta[_IS_SMALL] = internals.guard_or_false(whole.numel() * whole.itemsize <= SMALL_BYTES)


def merge_small_collectives(module: fx.GraphModule) -> None:
    """Merges those that are marked."""
    graph = module.graph
    if not any(node.meta.get(_IS_SMALL) for node in graph.nodes):
        return
    places: dict[fx.Node, int] = {node: place for place, node in enumerate(graph.nodes)}
    for bucket in _form_buckets(graph):
        if len(bucket.members) > 1:
            places |= dict.fromkeys(_Merger(graph, bucket.members).merge(), bucket.place)
    _reorder(graph, places)
    module.recompile()


# Which collectives share a bucket


@dataclass(eq=False)
class _Bucket:
    place: int  # among the graph's nodes
    members: list[fx.Node] = field(default_factory=list)
    is_needed: bool = False  # by a landmark, so that it can no longer move down


@dataclass(frozen=True)
class _Needs:
    """The nearest landmarks that a node is computed from."""

    buckets: frozenset[_Bucket] = frozenset()
    other: int = -1  # the place of the last one that is no bucket

    @property
    def place(self) -> int:
        return max([self.other, *(bucket.place for bucket in self.buckets)])


def _is_landmark(node: fx.Node) -> bool:
    if node.op != "call_function" or not internals.is_operator(node.target) or kinds.path_of(node) == kinds.WAIT:
        return False
    if internals.namespace_of(node.target) not in ("aten", "prims"):
        return True
    return is_library_by_design(node.target) or internals.draws(node) or internals.mutates_arguments(node.target)


def _kind(node: fx.Node) -> object:
    """What the members of a bucket have in common, or None if it cannot be one."""
    if not node.meta.get(_IS_SMALL) or [kinds.path_of(user) for user in node.users] != [kinds.WAIT]:
        return None
    operand = internals.example(node.args[0])
    return node.target, node.args[1:], operand.dtype, operand.device


def _form_buckets(graph: fx.Graph) -> list[_Bucket]:
    needs: dict[fx.Node, _Needs] = {}
    buckets: dict[object, list[_Bucket]] = {}
    last_check = -1
    for place, node in enumerate(graph.nodes):
        sources = [needs[source] for source in node.all_input_nodes]
        mine = _Needs(
            frozenset().union(*(source.buckets for source in sources)),
            max([last_check, *(source.other for source in sources)]),
        )
        if node.target is aten._assert_scalar.default:  # what follows may rely on it, and so stays below
            last_check = place
        elif not _is_landmark(node):
            needs[node] = mine
            continue
        for bucket in mine.buckets:
            bucket.is_needed = True
        if (kind := _kind(node)) is None:
            needs[node] = _Needs(other=place)
        else:
            bucket = _join(buckets.setdefault(kind, []), mine.place, place)
            bucket.members.append(node)
            needs[node] = _Needs(frozenset([bucket]))
    return [bucket for alike in buckets.values() for bucket in alike]


def _join(alike: list[_Bucket], after: int, place: int) -> _Bucket:
    """The bucket for a collective that stands at `place`, and could start anywhere past `after`."""
    with_room = [bucket for bucket in alike if len(bucket.members) < MOST_MEMBERS]
    for bucket in with_room:
        if bucket.place > after:  # the collective moves up, as the gather of a later layer's bias can
            return bucket
    for bucket in with_room:
        if not bucket.is_needed:  # the bucket moves down, as one of gradients can
            bucket.place = place
            return bucket
    alike.append(_Bucket(place))
    return alike[-1]


# Rewriting the graph


class _Merger:
    """Writes one collective in place of several.

    An operand is packed as a matrix with a row for each rank that it is scattered to, and a result is cut from one
    with a row for each rank that it was gathered from. Otherwise there is one row.
    """

    def __init__(self, graph: fx.Graph, members: list[fx.Node]) -> None:
        self.graph, self.members = graph, members
        self.made: list[fx.Node] = []
        self.member = members[0]  # whose source line new nodes get
        path = kinds.path_of(self.member)
        self.rows_in: Any = self.member.args[2] if path == kinds.REDUCE_SCATTER else 1
        self.rows_out: Any = self.member.args[1] if path == kinds.ALL_GATHER else 1

    def merge(self) -> list[fx.Node]:
        """Returns the new nodes, which are not yet in a valid order."""
        first = self.members[0]
        shapes = [self._shape(member.args[0]) for member in self.members]
        widths = [self._number(operator.floordiv, self._fold(operator.mul, 1, shape), self.rows_in) for shape in shapes]
        total = self._fold(operator.add, 0, widths)

        pieces = []
        for member, width in zip(self.members, widths, strict=True):
            self.member = member
            dense = self._dense(member.args[0])
            pieces.append(self._call(aten.view.default, dense, [self.rows_in, width]))
        packed = self._call(aten.view.default, self._call(aten.cat.default, pieces, 1), [-1])
        pending = self._call(first.target, packed, *first.args[1:])
        arrived = self._call(next(iter(first.users)).target, pending)
        matrix = self._call(aten.view.default, arrived, [self.rows_out, total])

        start: Any = 0
        for member, shape, width in zip(self.members, shapes, widths, strict=True):
            self.member = member
            end = self._number(operator.add, start, width)
            self._replace(self._call(aten.slice.Tensor, matrix, 1, start, end), shape)
            start = end
        return self.made

    def _replace(self, piece: fx.Node, operand_shape: list[Any]) -> None:
        """A result gets memory of its own, as it had. Where only kernels read it, no copy is made in the end."""
        (wait,) = self.member.users
        shape = list(operand_shape)
        if self.rows_in != self.rows_out:
            rows = self._number(operator.mul, shape[0] if shape else 1, self.rows_out)
            shape[:1] = [self._number(operator.floordiv, rows, self.rows_in)]
        result = self._call(aten.view.default, self._dense(piece), shape)
        if not internals.example(wait).is_contiguous():  # an all-reduce may be traced with its operand's layout
            result = self._call(aten.copy.default, self.member.args[0], result)
        wait.replace_all_uses_with(result)
        self.graph.erase_node(wait)
        self.graph.erase_node(self.member)

    def _dense(self, x: Any) -> fx.Node:
        return self._call(aten.clone.default, x, memory_format=torch.contiguous_format)

    def _shape(self, x: Any) -> list[Any]:
        sizes = enumerate(internals.example(x).shape)
        return [size if type(size) is int else self._call(aten.sym_size.int, x, dim) for dim, size in sizes]

    def _fold(self, op: Callable[[Any, Any], Any], total: Any, numbers: list[Any]) -> Any:
        for number in numbers:
            total = self._number(op, total, number)
        return total

    def _number(self, op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        return op(a, b) if type(a) is int and type(b) is int else self._call(op, a, b)

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self.graph.output_node()):
            node = self.graph.call_function(op, args, kwargs)
        node.meta["val"] = internals.retrace(op, internals.example(args), kwargs)
        node.meta["stack_trace"] = self.member.meta.get("stack_trace")
        self.made.append(node)
        return node


def _reorder(graph: fx.Graph, places: dict[fx.Node, int]) -> None:
    """Puts the landmarks at their places. Any other node moves only as far as it must, to stay between them."""
    output = graph.output_node()
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for node in _sources_first(nodes):
        if not _is_landmark(node):
            places[node] = max([places[node], *(places[source] for source in node.all_input_nodes)])
    for node in list(_sources_first(sorted(nodes, key=places.__getitem__))):
        output.prepend(node)
    graph.lint()


def _sources_first(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    """The nodes in their order, except that each comes after those that it reads."""
    remaining = set(nodes)
    pending = nodes[::-1]
    while pending:
        node = pending[-1]
        if sources := [source for source in node.all_input_nodes if source in remaining]:
            pending += reversed(sources)
            continue
        pending.pop()
        if node in remaining:
            remaining.remove(node)
            yield node
