"""Has a `stack` or a `cat` of the results of a rolled loop take whole stretches of that loop's stack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.loops.looper import in_order

_JOINS = ("stack", "cat", "concat", "concatenate")
Stretch = tuple[Any, int, int]  # a stack, and the first and the last position that are taken from it


def is_a_join(node: fx.Node) -> bool:
    if node.target is _joined:
        return True
    is_plain = bool(node.args) and isinstance(node.args[0], list | tuple) and node.kwargs.keys() <= {"dim", "axis"}
    return internals.called_name(node) in _JOINS and is_plain and type(_dim_of(node)) is int


def _dim_of(node: fx.Node) -> Any:
    return next(iter([*node.args[1:], *node.kwargs.values()]), 0)


def join_stacks(items: Mapping[fx.Node, tuple[fx.Node, int]]) -> None:
    """`items` has the stack that holds each node now, and its position there."""
    for join in dict.fromkeys(user for node in items for user in node.users if is_a_join(user)):
        if join.target is not _joined:
            result = internals.example(join)
            how = (
                _dim_of(join) % result.dim(),
                internals.called_name(join) == "stack",
                internals.layout_of(result).order,
            )
            join.op, join.target, join.args, join.kwargs = "call_function", _joined, (join.args[0], *how), {}
        pieces: list[Any] = []
        given: Any = join.args[0]
        for node in given:
            if node not in items:
                pieces.append(node)
            elif pieces and _goes_on(pieces[-1], *items[node]):
                pieces[-1] = (*pieces[-1][:2], items[node][1])
            else:
                pieces.append((*items[node], items[node][1]))
        join.update_arg(0, pieces)


def _goes_on(piece: Any, stack: fx.Node, position: int) -> bool:
    if not isinstance(piece, tuple) or piece[0] is not stack:
        return False
    _, first, last = piece
    return abs(position - last) == 1 and abs(position - first) > abs(last - first)


def _joined(pieces: Sequence[torch.Tensor | Stretch], dim: int, adds_a_dim: bool, order: list[int]) -> torch.Tensor:
    def as_part(piece: torch.Tensor | Stretch) -> torch.Tensor:
        if isinstance(piece, torch.Tensor):
            return piece.unsqueeze(dim) if adds_a_dim else piece
        stack, first, last = piece
        stretch = (stack[first : last + 1] if first <= last else stack[last : first + 1].flip(0)).movedim(0, dim)
        return stretch if adds_a_dim else stretch.flatten(dim, dim + 1)

    return in_order(torch.cat(list(map(as_part, pieces)), dim), order)
