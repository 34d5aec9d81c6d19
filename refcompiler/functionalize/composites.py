"""Keeps tracing from taking an op apart into steps that give another answer than eager's.

PyTorch replaces some ops before any decomposition of ours sees them. The replacements are right but for a few edges:

    dropout(x, p=1)                     draws a mask, where eager draws nothing
    interpolate(x, scale_factor=1.1)    resamples a size that stays the same, where some of eager's kernels copy it
    x.t().bernoulli_(0.5)               draws in the order of the rows, where eager draws in the order of memory
    linear(x, w, bias)                  broadcasts the product to fit the bias, where eager refuses
    weight_norm of a vector             takes one norm of it all, where eager takes one of each element
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.origins import origin_of
from refcompiler.functionalize.foreach import separate_dependent_rows
from refcompiler.functionalize.strided_writes import route_writes
from refcompiler.functionalize.updates import keep_outputs_in_order, mend, narrow_returned_pieces
from refcompiler.ir.errors import OperandError
from refcompiler.torch_internals import example

aten = torch.ops.aten

_RESIZES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""


def as_in_eager(captured: fx.GraphModule) -> AbstractContextManager[None]:
    """Edits the graph, and gives the context to trace it in."""
    kernels: dict[Any, Any] = {
        aten.dropout.default: _dropout,
        aten._weight_norm.default: _weight_norm,
        aten.bernoulli_.float: _bernoulli_in_place,
    }
    for op in (getattr(aten, name) for name in _RESIZES.split()):
        kernels |= {op.default: None, op.vec: functools.partial(_resize, op.default)}
    metas = {getattr(aten, f"{name}_backward").default: _resize_gradient for name in _RESIZES.split()}
    for module in internals.modules_in(captured):
        route_writes(module)
        mend(module)
        separate_dependent_rows(module)
        _refuse_widening_biases(module)
    narrow_returned_pieces(captured)
    keep_outputs_in_order(captured)
    return internals.replacing_composites(kernels, metas)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> torch.Tensor:
    if not train or p == 0:
        return x
    return x * x.new_zeros(()) if p == 1 else aten.native_dropout(x, p, train)[0]


def _bernoulli_in_place(x: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """Under `vmap`, `x` is the whole batch here, so its layout is that of all the memory that eager fills."""
    order = internals.layout_of(x).order
    drawn = aten.bernoulli.p(x.detach().permute(order), p, generator=generator)
    return x.copy_(drawn.permute([order.index(dim) for dim in range(x.dim())]))


def _refuse_widening_biases(module: fx.GraphModule) -> None:
    """Eager adds the bias of a linear layer to the product in place, so the result has the rows of the input."""
    for node in module.graph.nodes:
        if internals.called_name(node) != "linear":
            continue
        x, result = example(node.args[0] if node.args else node.kwargs["input"]), example(node)
        if not isinstance(x, torch.Tensor) or not isinstance(result, torch.Tensor) or x.is_nested:
            continue
        # Broadcasting adds a dimension or widens one of size 1, which is never symbolic.
        pairs = zip(x.shape[:-1], result.shape, strict=False)
        if result.dim() > x.dim() or any(type(old) is int and old == 1 and str(new) != "1" for old, new in pairs):
            origin = origin_of(node)
            raise OperandError(
                f"the bias would broadcast the product of an input of shape {list(x.shape)} to {list(result.shape)}"
                f"\n  in {origin}",
                stage="functionalize",
                origins=[origin],
            )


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
