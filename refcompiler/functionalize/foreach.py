"""Traces an in-place `_foreach` op one member at a time, where a member reads what an earlier one has written.

    _foreach_add_([a, b], [b, a])      ->      _foreach_add_([a], [b]); _foreach_add_([b], [a])

Traced whole, it would read the old `a`, where eager has changed it by then.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.origins import origin_of
from refcompiler.ir.errors import CompileError
from refcompiler.ir.program import flat
from refcompiler.torch_internals import example

Row = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments for one member


def separate_dependent_rows(module: fx.GraphModule) -> None:
    records_gradients = torch.is_grad_enabled()
    for node in list(module.graph.nodes):
        if node.target is internals.SET_GRAD_ENABLED:
            records_gradients = bool(node.args[0])
        elif node.op == "call_function" and _has_dependent_rows(node):
            if records_gradients:
                _refuse_false_gradient(node)
            _row_by_row(node)
            module.recompile()


def _rows(node: Any) -> Iterator[Row]:
    def member(x: Any, row: int) -> Any:
        return [x[row]] if isinstance(x, list | tuple) else x

    for row in range(len(node.args[0])):
        yield tuple(member(x, row) for x in node.args), {name: member(x, row) for name, x in node.kwargs.items()}


def _has_dependent_rows(node: fx.Node) -> bool:
    """Whether it updates a list in place, and one member's update touches a storage that an earlier one wrote."""
    is_foreach_update = re.fullmatch(r"_foreach_\w+_", internals.called_name(node))
    if not (is_foreach_update and node.args and isinstance(node.args[0], list | tuple)):
        return False
    if any(isinstance(x, torch.Tensor) and x.dim() for x in map(example, node.args)):  # it packs a number for each
        return False
    written: set[int] = set()
    for row in _rows(node):
        storages = internals.storages_in(example(row))
        if not written.isdisjoint(storages):
            return True
        written.update(storages[:1])
    return False


def _refuse_false_gradient(node: fx.Node) -> None:
    """Eager's backward takes each member to have read the old values, so it is not the derivative of its forward."""
    rows = [[x for x in flat(example(row)) if isinstance(x, torch.Tensor)] for row in _rows(node)]
    for (written, *_), later in itertools.combinations(rows, 2):
        if written.requires_grad and any(x.requires_grad and _may_overlap(x, written) for x in later):
            origin = origin_of(node)
            raise CompileError(
                f"{origin}\n  updates a tensor that requires a gradient, and uses it again later in the same list."
                " Eager's gradient overlooks that update.\n  Update the tensors one after another, in a loop.",
                stage="functionalize",
                origins=[origin],
            )


def _may_overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Pieces of one flat buffer share a storage, and yet have no element in common."""
    if not internals.share_storage(x, y):
        return False
    starts = [each.storage_offset() * each.itemsize for each in (x, y)]
    if not all(type(start) is int for start in starts):
        return True
    ends = [start + internals.layout_of(each).nbytes for start, each in zip(starts, (x, y), strict=True)]
    return max(starts) < min(ends)


def _row_by_row(node: Any) -> None:
    with node.graph.inserting_before(node):
        for row in _rows(node):
            node.graph.call_function(node.target, *row).meta = dict(node.meta)
    for user in list(node.users):  # it returns the list that it updates
        user.args = fx.node.map_arg(user.args, lambda arg: node.args[0] if arg is node else arg)
    node.graph.erase_node(node)
