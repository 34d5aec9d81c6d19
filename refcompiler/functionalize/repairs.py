"""Repairs to PyTorch's meta functions, where they predict another result than eager's kernel gives.

Lowering believes what was traced. So while we trace, eager's kernel is asked about each call whose operands are
unusual, and its strides and dtypes replace the predicted ones:

    copysign(x.t(), y)      predicted: strides (7, 1)      eager, and so traced: strides (1, 4)

The few faults that asking cannot mend are decompositions, at the end of this file.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends import registry
from refcompiler.ir.layout import Layout
from refcompiler.ir.program import flat

aten = torch.ops.aten

# Every op that has a lowering or a decomposition is asked about, and registers here.
COMPILED: set[Any] = set()
# Of the others, whose kernels may trust their arguments too far to be given blank ones, these are.
_LIBRARY_OPS = """
    _weight_norm_interface _weight_norm_interface_backward
"""
# Only the host's kernel can be asked. For these, and for pointwise ops, its layout is taken to be every device's.
_ALIKE_ON_EVERY_DEVICE = """
    _native_batch_norm_legit _native_batch_norm_legit_no_training _native_batch_norm_legit_functional
    _batch_norm_with_update_functional index_fill nll_loss2d_forward zero max_unpool2d max_unpool3d ldexp
"""


@functools.cache
def _is_asked(op: Any, device_type: str) -> bool:
    if not internals.is_aten(op) or internals.mutates_arguments(op) or op.is_view:
        return False
    name = op.overloadpacket.__name__
    if device_type != registry.HOST:
        device = registry.get(device_type)
        keeps_channels_last = name == "native_group_norm" and device and device.eager.channels_last_group_norm
        return bool(torch.Tag.pointwise in op.tags or name in _ALIKE_ON_EVERY_DEVICE.split() or keeps_channels_last)
    # A product's result is dense in any case, and the others choose a kernel, and so a layout, by size.
    is_heavy = re.search("mm$|convolution|attention", name)
    return (not is_heavy and not COMPILED.isdisjoint([op, op.overloadpacket])) or name in _LIBRARY_OPS.split()


def _as_eager_gives(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Any) -> list[Any] | None:
    """For each result, None if it is traced right, and otherwise eager's dtype and order of dimensions."""
    results = list(traced) if isinstance(traced, list | tuple) else [traced]
    first = next((x for x in results if isinstance(x, torch.Tensor)), None)
    if first is None or not _is_asked(op, internals.device_of(first).type):
        return None
    if len(results) == 1 and all(internals.is_row_major(x) for x in flat(args) if isinstance(x, torch.Tensor)):
        return None

    def corrections(answer: Any) -> list[Any] | None:
        if not isinstance(answer, list) or len(answer) != len(results):
            return None
        found = [_correction(x, true) for x, true in zip(results, answer, strict=True)]
        return found if any(found) else None

    # A miniature is quick, and the call itself has the last word.
    return corrections(internals.ask_eager(op, args, kwargs, traced)) and corrections(
        internals.ask_eager(op, args, kwargs, traced, full_size=True)
    )


def _correction(traced: Any, true: Layout | None) -> tuple[torch.dtype, list[int]] | None:
    if true is None or not isinstance(traced, torch.Tensor) or len(true.shape) != traced.dim() or 0 in true.shape:
        return None
    layout, dtype = internals.layout_of(traced), true.dtype if traced.is_cpu else traced.dtype
    predicted, found = ([dim for dim in x.order if layout.shape[dim] > 1] for x in (layout, true))
    return None if (predicted, traced.dtype) == (found, dtype) else (dtype, true.order)


def _blank(like: torch.Tensor, dtype: torch.dtype, order: list[int]) -> torch.Tensor:
    strides, step = [0] * like.dim(), 1
    for dim in reversed(order):
        strides[dim], step = step, step * like.shape[dim]
    return like.new_empty_strided(like.shape, strides, dtype=dtype)


def true_results(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Any) -> Any:
    """What a meta function gave for a call, with eager's layouts and dtypes."""
    if op is torch.ops.higher_order.flex_attention and traced[0].dtype == torch.float64:
        # It cannot be asked. Its statistics of each row are traced as float32, and eager's are as wide as the result.
        return traced[0], *(x.new_empty(x.shape, dtype=torch.float64) for x in traced[1:])
    if not (corrections := _as_eager_gives(op, args, kwargs, traced)):
        return traced
    if isinstance(traced, torch.Tensor):
        return _blank(traced, *corrections[0])
    return (list if isinstance(traced, list) else tuple)(
        _blank(x, *true) if true else x for x, true in zip(traced, corrections, strict=True)
    )


def eager_refuses(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return _is_asked(op, registry.HOST) and internals.ask_eager(op, args, kwargs, None) is internals.REFUSED


def laid_out_as(op: Any, decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A decomposition's one result, laid out as the op's own is. A call that eager refuses stays whole."""
    on_host = all(x.is_cpu for x in flat(args) if isinstance(x, torch.Tensor))
    if on_host and internals.ask_eager(op, args, kwargs, None) is internals.REFUSED:
        return NotImplemented
    result = decomposition(*args, **kwargs)
    if isinstance(result, torch.Tensor) and (corrections := _as_eager_gives(op, args, kwargs, result)):
        return aten.copy(_blank(result, *corrections[0]), result)
    return result


# Meta functions that fail on a check of their own


def _resized_empty_image(image: torch.Tensor, size: list[int], *_: Any, **__: Any) -> Any:
    """PyTorch's gives an int to a check that takes a bool, even for an empty batch, which eager accepts.

    The library gets every empty tensor, so eager's kernel will say whether the sizes are valid.
    """
    is_empty = any(internals.guard_or_false(length == 0) for length in image.shape)
    return image.new_empty((*image.shape[:2], *size)) if is_empty else NotImplemented


def _scattered_by_strides(base: torch.Tensor, *_: Any, **__: Any) -> Any:
    """Eager clones the whole storage of the base. PyTorch's check takes that to be no longer than its elements."""
    if not internals.is_row_major(base) and internals.layout_of(base).overlaps:
        return NotImplemented
    memory = base.new_empty(base.untyped_storage().nbytes() // base.itemsize)
    return memory.as_strided(base.shape, base.stride(), base.storage_offset())


_NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]

METAS: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name).default: _resized_empty_image for name in _NEAREST},
    aten.as_strided_scatter.default: _scattered_by_strides,
}


# Ops that cannot be asked, because they draw random numbers or their result's size depends on data


def _contiguous(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager's result is contiguous, where the meta function follows the layout of an argument."""
    if all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor)):
        return NotImplemented
    return op(*(arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)


def _normal(mean: torch.Tensor, std: torch.Tensor, *, generator: Any = None) -> Any:
    """Eager gives the dtype of the mean, and the op's own meta function promotes."""
    if mean.dtype == std.dtype or not mean.is_floating_point():
        return _contiguous(aten.normal.Tensor_Tensor, mean, std, generator=generator)
    aten._assert_async.msg((std >= 0).all(), "normal expects all elements of std >= 0.0")
    noise = aten.normal_functional(mean.new_empty(torch.broadcast_shapes(mean.shape, std.shape)), generator=generator)
    return (noise * std).to(mean.dtype) + mean


def _unique_slices(x: torch.Tensor, dim: int | None, along: Callable[[torch.Tensor, int], Any]) -> Any:
    """The meta functions give a contiguous result on every device, and one gives the wrong rank for dim=-1."""
    device = registry.get(x.device.type)
    if not dim or not x.dim():
        return NotImplemented
    if device is None or not device.eager.stacked_uniques:
        return along(x, x.dim() + dim) if dim < 0 else NotImplemented
    slices, *others = along(x.movedim(dim, 0), 0)
    return slices.movedim(0, dim), *others


def _unique_dim(x: torch.Tensor, dim: int, *flags: bool) -> Any:
    return _unique_slices(x, dim, lambda x, dim: aten.unique_dim(x, dim, *flags))


def _unique_consecutive(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    return _unique_slices(x, dim, lambda x, dim: aten.unique_consecutive(x, inverse, counts, dim))


# Gradients that eager computes in another way than the traced op does


def _dropout_backward(g: torch.Tensor, mask: torch.Tensor, scale: float) -> Any:
    """Where dropout is a product, so is its gradient: it keeps the layout of `g`, and rounds the scale."""
    device = registry.get(g.device.type)
    return NotImplemented if device is None or device.eager.fused_dropout else g * (mask.to(g.dtype) * scale)


def _in_one_dtype(op: Any, g: torch.Tensor, x: torch.Tensor, target: torch.Tensor, *args: Any) -> Any:
    """The library's gradient of a loss has the dtype of `x`, where the meta function promotes."""
    dtype = torch.promote_types(x.dtype, target.dtype)
    return NotImplemented if x.dtype == dtype else op(g, x.to(dtype), target, *args)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{op: functools.partial(_contiguous, op) for op in (aten.normal.Tensor_float, aten.normal.float_Tensor)},
    **{
        op: functools.partial(_in_one_dtype, op)
        for op in (aten.mse_loss_backward.default, aten.smooth_l1_loss_backward.default)
    },
    aten.normal.Tensor_Tensor: _normal,
    aten.unique_dim.default: _unique_dim,
    aten.unique_consecutive.default: _unique_consecutive,
    aten.native_dropout_backward.default: _dropout_backward,
}
