"""Keeps tracing from taking an op apart into steps that give another answer than eager's.

PyTorch replaces some ops before any decomposition of ours sees them. The replacements are right but for a few edges:

    dropout(x, p=1)                     draws a mask, where eager draws nothing
    interpolate(x, scale_factor=1.1)    resamples a size that stays the same, where some of eager's kernels copy it
    _foreach_add_([a, b], [b, a])       reads the old `a`, where eager has changed it by then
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
from refcompiler.functionalize.updates import example, mend
from refcompiler.ir.program import flat

aten = torch.ops.aten

_RESIZES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d _upsample_nearest_exact1d
"""


def as_in_eager(captured: fx.GraphModule) -> AbstractContextManager[None]:
    """Edits the graph, and gives the context to trace it in."""
    kernels: dict[Any, Any] = {aten.dropout.default: _dropout}
    for module in (module for module in captured.modules() if isinstance(module, fx.GraphModule)):
        mend(module)
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        if any(map(_is_an_odd_resize, calls)):
            for op in (getattr(aten, name) for name in _RESIZES.split()):
                kernels |= {op.default: None, op.vec: functools.partial(_resize, op.default)}
        if dependent := list(filter(_has_dependent_rows, calls)):
            for node in dependent:
                _row_by_row(node)
            module.recompile()
    return internals.replacing_composites(kernels)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> torch.Tensor:
    if not train or p == 0:
        return x
    return x * x.new_zeros(()) if p == 1 else aten.native_dropout(x, p, train)[0]


def _resize(op: Any, image: torch.Tensor, size: list[int] | None, *settings: Any) -> torch.Tensor:
    """The library's own way from scales to sizes would fix each symbolic size."""
    *flags, scales = settings
    size = size or [torch.sym_int(old * scale) for old, scale in zip(image.shape[2:], scales, strict=True)]
    return op(image, size, *flags, *(scales or ()))


def _is_an_odd_resize(node: fx.Node) -> bool:
    """Whether eager's kernel takes a way of its own: for bytes, or for a size that stays or doubles by rounding."""
    name = getattr(node.target, "__name__", "")
    if name != "interpolate" and not name.startswith("upsample"):
        return False
    image, *settings = map(example, flat([list(node.args), dict(node.kwargs)]))
    result, words = example(node), [x for x in settings if isinstance(x, str)]
    if not isinstance(image, torch.Tensor) or not isinstance(result, torch.Tensor):
        return False
    if image.dtype == torch.uint8 and any(word in f"{name} {words}" for word in ("linear", "cubic")):
        return True
    if not image.is_floating_point() and image.dtype != torch.uint8:  # eager has no kernel, and says so
        return True
    if image.dim() == 3 and not internals.is_row_major(image):  # eager's result is contiguous, and the trace's is not
        return True
    if not any(isinstance(x, torch.SymFloat) or (isinstance(x, float) and x > 1 and x % 1) for x in settings):
        return False
    sizes = zip(image.shape[2:], result.shape[2:], strict=True)
    return any(internals.guard_or_false(new == old * k) for old, new in sizes for k in (1, 2))


def _rows(node: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The call's arguments for each member of its lists."""

    def member(x: Any, row: int) -> Any:
        return [x[row]] if isinstance(x, list | tuple) else x

    for row in range(len(node.args[0])):
        yield tuple(member(x, row) for x in node.args), {name: member(x, row) for name, x in node.kwargs.items()}


def _has_dependent_rows(node: fx.Node) -> bool:
    """Whether it updates a list in place, and one member's update touches memory that an earlier one wrote."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if not (re.fullmatch(r"_foreach_\w+_", name) and node.args and isinstance(node.args[0], list | tuple)):
        return False
    if any(isinstance(x, torch.Tensor) and x.dim() for x in map(example, node.args)):  # it packs a number for each
        return False
    written: set[int] = set()
    for row in _rows(node):
        tensors = [x for x in map(example, flat(row)) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        storages = list(map(internals.storage_id, tensors))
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
