"""Writes the rounds of an unrolled Python loop as one step, or says that they are not alike enough.

The nodes at the same place in every round are a *column*. Each argument of a column must be one of these:

    the same in every round                      a literal, or a fixed operand
    a node of the same round                     a node of the step
    a node of an earlier round                   a carry
    the next part of a tensor, as x[:, t]        a slice of a sequence
    another number, as t * dt                    a slice of a table
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.layers import computes
from refcompiler.functionalize.loops.parts import Parts, bases_of, parts_taken_by
from refcompiler.torch_internals import example

_ARITHMETIC = ("add", "sub", "mul", "truediv", "div")
_LONGEST_LAG = 8  # in rounds
_SEES_MEMORY = ("as_strided", "storage_offset", "data_ptr")


class Unlike(Exception):
    """The rounds cannot be one step."""


class Later(NamedTuple):
    """A value to compute before the loop: `function(*operands)`, where an operand may be a node outside the loop."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


@dataclass
class Carry:
    given: fx.Node  # the step's input
    initial: fx.Node | Later
    next: fx.Node | int  # a node of the step, or the number of the column that will have one


def memory(node: Any) -> set[int]:
    return set(internals.storages_in(example(node)))


def _leaves(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return found


def _skeleton(node: fx.Node) -> str:
    return repr(fx.node.map_aggregate((node.args, node.kwargs), lambda _: 0))


def _type_of(x: Any) -> Hashable:
    if isinstance(x, list | tuple):
        return tuple(map(_type_of, x))
    if not isinstance(x, torch.Tensor):
        return repr(x)
    if not internals.is_plain(x):
        raise Unlike
    return internals.layout_text(x)


def _with_part_set(part: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    is_basic = all(item is ... or isinstance(item, int | slice) for item in index)
    if is_basic and internals.guard_or_false(part[index].numel() == part.numel()):  # it needs no scatter
        whole = part[index].clone()
        whole[...] = value
        return whole.reshape(part.shape)
    part = part.clone()
    part[index] = value
    return part


def _table(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(numbers, dtype=dtype, device=device)


class Rounds:
    def __init__(self, rounds: Sequence[Sequence[fx.Node]]) -> None:
        self.rounds, self.columns = rounds, list(zip(*rounds, strict=True))
        self.place = {node: (k, j) for k, nodes in enumerate(rounds) for j, node in enumerate(nodes)}
        self.graph = fx.Graph()
        self.made: list[fx.Node] = []  # the step's node for each column
        self.carries: dict[Hashable, Carry] = {}
        self.sequences: dict[fx.Node, tuple[Later, bool]] = {}  # with whether the rounds take each from its end
        self.fixed: dict[fx.Node, fx.Node] = {}  # the step's input for each node outside
        self.slices: dict[Parts, fx.Node] = {}
        self.parts = {j: parts for j, column in enumerate(self.columns) if (parts := self._parts_in(column))}
        # The columns that fill a tensor part by part, as `y[t] = ..` does.
        self.stores = {j: parts for j, parts in self.parts.items() if self.columns[j][0].target is operator.setitem}
        for number in range(len(self.columns)):
            self.made.append(self._column(number))
        for number, column in enumerate(self.columns):
            is_known = number in self.stores or all(map(computes, column))
            if not is_known or any(name in internals.called_name(column[0]) for name in _SEES_MEMORY):
                raise Unlike
            if len({(_type_of(example(node)), repr(node.meta.get("custom"))) for node in column}) > 1:
                raise Unlike

    def next_of(self, carry: Carry) -> fx.Node:
        return self.made[carry.next] if isinstance(carry.next, int) else carry.next

    def _input(self, name: str, like: Any = None) -> fx.Node:
        node = self.graph.placeholder(f"{name}_{len(self.graph.nodes)}")
        node.meta["example_value"] = example(like)
        return node

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...], like: fx.Node) -> fx.Node:
        node = self.graph.call_function(function, arguments)
        node.meta = dict(like.meta)
        return node

    # Columns

    def _column(self, number: int) -> fx.Node:
        column = self.columns[number]
        first = column[0]
        if number in self.stores:
            value = self._argument([node.args[2] for node in column], first)
            parts = self.stores[number]
            return self._call(_with_part_set, (self._slice(parts), self._index(parts), value), first)
        if number in self.parts:
            return self._read(self.parts[number], column, number)
        arguments = iter([self._argument(each, first) for each in zip(*map(_leaves, column), strict=False)])
        if len(set(map(_skeleton, column))) > 1:
            raise Unlike
        args, kwargs = fx.node.map_aggregate((first.args, first.kwargs), lambda _: next(arguments))
        node = self.graph.create_node(first.op, first.target, args, kwargs, first.name)
        node.meta = dict(first.meta)
        return node

    def _argument(self, each: Sequence[Any], user: fx.Node) -> Any:
        """What stands for one argument of a column, given what it is in each round."""
        first, last = each[0], each[-1]
        if not isinstance(last, fx.Node):
            return first if len(set(map(repr, each))) == 1 else self._number(each, user)
        if last in self.place and (lag := len(each) - 1 - self.place[last][0]) <= _LONGEST_LAG:
            number = self.place[last][1]
            if tuple(each[lag:]) == self.columns[number][: len(each) - lag]:
                return self._earlier(number, each[:lag])
        if not all(isinstance(x, fx.Node) and x not in self.place for x in each):
            raise Unlike
        if len(set(each)) == 1:
            return self._fixed(first)
        if not (parts := self._parts_in(each)) or len(set(map(_type_of, example(each)))) > 1:
            raise Unlike
        return self._read(parts, each, None)

    def _fixed(self, node: fx.Node) -> fx.Node:
        if not isinstance(value := example(node), torch.SymInt) and not internals.is_plain(value):
            raise Unlike
        if node not in self.fixed:
            self.fixed[node] = self._input(node.name, node)
        return self.fixed[node]

    def _earlier(self, number: int, initial: Sequence[Any]) -> fx.Node:
        """A column's node from as many rounds ago as there are `initial` values, of which the first is the oldest."""
        if not initial:
            return self.made[number]
        if (key := (number, *initial)) not in self.carries:
            wanted, first = example(self.columns[number][0]), initial[0]
            if not isinstance(first, Later) and (first in self.place or not _fits(example(first), wanted)):
                raise Unlike
            newer = self._earlier(number, initial[1:]) if len(initial) > 1 else number
            self.carries[key] = Carry(self._input("carry", self.columns[number][0]), first, newer)
        return self.carries[key].given

    def _number(self, each: Sequence[Any], user: fx.Node) -> fx.Node:
        """Eager rounds such an operand to the dtype of the tensor beside it."""
        name, tensors = internals.called_name(user).removeprefix("i").removesuffix("_"), example(user.all_input_nodes)
        is_operand = name in _ARITHMETIC and len(user.args) == 2 and not user.kwargs and len(tensors) == 1
        if not is_operand or getattr(tensors[0], "dtype", None) not in (torch.float32, torch.float64):
            raise Unlike
        if not all(type(x) in (int, float) for x in each):
            raise Unlike
        node = self._input("number")
        self.sequences[node] = Later(_table, (list(map(float, each)), tensors[0].dtype, tensors[0].device)), False
        return node

    # Parts of tensors

    def _parts_in(self, column: Sequence[fx.Node]) -> Parts | None:
        if (parts := parts_taken_by(column[:3])) is None or (parts := parts_taken_by(column)) is None:
            return None
        return parts if parts.base not in self.place and len(set(bases_of(column))) == 1 else None

    def _index(self, parts: Parts) -> Any:
        return fx.node.map_arg(parts.within, self._fixed)

    def _slice(self, parts: Parts) -> fx.Node:
        if not internals.is_plain(example(parts.base)):
            raise Unlike
        if (key := parts._replace(within=())) not in self.slices:
            self.slices[key] = node = self._input(parts.base.name)
            self.sequences[node] = (
                Later(functools.partial(key.over_time, rounds=len(self.rounds)), (parts.base,)),
                parts.stride < 0,
            )
        return self.slices[key]

    def _read(self, parts: Parts, column: Sequence[fx.Node], number: int | None) -> fx.Node:
        stores = [j for j, store in self.stores.items() if memory(store.base) & memory(parts.base)]
        whole = self._stored_part(parts, column, number, stores) if stores else self._slice(parts)
        return self._call(operator.getitem, (whole, self._index(parts)), column[0])

    def _stored_part(self, parts: Parts, column: Sequence[fx.Node], number: int | None, stores: list[int]) -> fx.Node:
        """A part of a tensor that the loop is filling. If an earlier round has filled it, it is a carry."""
        (place, *others), store = stores, self.stores[stores[0]]
        lag, rest = divmod(store.start - parts.start, store.stride)
        is_aligned = parts._replace(start=0, within=()) == store._replace(start=0, within=()) and not rest
        if others or number is None or not is_aligned or lag > _LONGEST_LAG:
            raise Unlike
        if lag > 0:
            starts = (parts.start + k * parts.stride for k in range(lag))
            return self._earlier(
                place, [Later(torch.narrow, (parts.base, parts.dim, at, parts.width)) for at in starts]
            )
        if lag == 0 and place < number:
            return self.made[place]
        # It has its old value, until the store. A view of it that lasts longer would see the new one.
        views = [node for node in self.rounds[0][number:] if memory(node) & memory(parts.base)]
        ends = (0, place) if lag == 0 else (0, len(self.columns))
        if any(self.place.get(user, (1, 0)) > ends for view in views for user in view.users):
            raise Unlike
        return self._slice(parts)


def _fits(initial: Any, later: Any) -> bool:
    """Whether one can be a carry's first value, and the other the rest."""
    if not internals.is_plain(initial) or not internals.is_plain(later):
        return False
    return (initial.dtype, initial.device, repr(initial.shape)) == (later.dtype, later.device, repr(later.shape))
