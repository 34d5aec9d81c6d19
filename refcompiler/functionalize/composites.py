"""Keeps tracing from taking an op apart into steps that give another answer than eager's.

PyTorch replaces some ops before any decomposition of ours sees them. The replacements are right but for a few edges:

    dropout(x, p=1)                     draws a mask, where eager draws nothing
    interpolate(x, scale_factor=1.1)    resamples a size that stays the same, where some of eager's kernels copy it
    _foreach_add_([a, b], [b, a])       reads the old `a`, where eager has changed it by then
    weight_norm of a vector             takes one norm of it all, where eager takes one of each element
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.functionalize.strided_writes import route_writes
from refcompiler.functionalize.updates import keep_outputs_in_order, mend, narrow_returned_pieces
from refcompiler.torch_internals import example

aten = torch.ops.aten

_RESIZES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""


def as_in_eager(captured: fx.GraphModule) -> AbstractContextManager[None]:
    """Edits the graph, and gives the context to trace it in."""
    kernels: dict[Any, Any] = {aten.dropout.default: _dropout, aten._weight_norm.default: _weight_norm}
    for op in (getattr(aten, name) for name in _RESIZES.split()):
        kernels |= {op.default: None, op.vec: functools.partial(_resize, op.default)}
    metas = {getattr(aten, f"{name}_backward").default: _resize_gradient for name in _RESIZES.split()}
    for module in (module for module in captured.modules() if isinstance(module, fx.GraphModule)):
        route_writes(module)
        mend(module)
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        if dependent := list(filter(_has_dependent_rows, calls)):
            for node in dependent:
                _row_by_row(node)
            module.recompile()
    narrow_returned_pieces(captured)
    keep_outputs_in_order(captured)
    return internals.replacing_composites(kernels, metas)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> torch.Tensor:
    if not train or p == 0:
        return x
    return x * x.new_zeros(()) if p == 1 else aten.native_dropout(x, p, train)[0]


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """It reduces every dimension but `dim`. A vector has no other, and tracing takes "none" to mean "all"."""
    usual = functools.partial(internals.native_composite, aten._weight_norm.default)
    if direction.dim() == 1 and dim == 0:
        return usual(direction.unsqueeze(1), length.unsqueeze(-1), 0).squeeze(1)
    return usual(direction, length, dim)


def _resize(op: Any, image: torch.Tensor, size: list[int] | None, *settings: Any) -> torch.Tensor:
    """The library's own way from scales to sizes would fix each symbolic size."""
    *flags, scales = settings
    factors = (int(scale) if int(scale) == scale else scale for scale in scales or ())
    size = size or [torch.sym_int(old * factor) for old, factor in zip(image.shape[2:], factors, strict=True)]
    for old, new, scale in zip(image.shape[2:], size, scales or (), strict=False):
        if scale > 1 and int(scale) != scale:  # the lowering depends on these
            internals.guard_or_false(new == old), internals.guard_or_false(new == 2 * old)
    return op(image, size, *flags, *(scales or ()))


def _resize_gradient(g: torch.Tensor, size: list[int], input_size: list[int], *_: Any, **__: Any) -> torch.Tensor:
    """Its meta function, likewise."""
    return torch.empty(input_size, dtype=g.dtype, device=g.device, memory_format=internals.suggest_memory_format(g))


def _rows(node: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The call's arguments for each member of its lists."""

    def member(x: Any, row: int) -> Any:
        return [x[row]] if isinstance(x, list | tuple) else x

    for row in range(len(node.args[0])):
        yield tuple(member(x, row) for x in node.args), {name: member(x, row) for name, x in node.kwargs.items()}


def _has_dependent_rows(node: fx.Node) -> bool:
    """Whether it updates a list in place, and one member's update touches memory that an earlier one wrote."""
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


def _row_by_row(node: Any) -> None:
    with node.graph.inserting_before(node):
        for row in _rows(node):
            node.graph.call_function(node.target, *row).meta = dict(node.meta)
    for user in list(node.users):  # it returns the list that it updates
        user.args = fx.node.map_arg(user.args, lambda arg: node.args[0] if arg is node else arg)
    node.graph.erase_node(node)
