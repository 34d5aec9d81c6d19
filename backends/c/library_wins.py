"""The ops whose kernel in PyTorch beats ours when nothing fuses with them, as `python -m benchmarks.sweep` found."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcompiler.ir.layout import Layout
from refcompiler.ir.ops import HALVES

Test = Callable[[Sequence[Layout], Layout], bool]  # given the tensors that an op reads, and its largest result


def _is_channels_last(operands: Sequence[Layout], _: Layout) -> bool:
    return any(len(x.shape) == 4 and x.shape[1] > 1 and x.strides[1] == 1 for x in operands)


def _convolution(operands: Sequence[Layout], result: Layout) -> bool:
    """Ours copies an image to pad it, and changes its layout. It wins with one tap, depthwise, or transposed."""
    if len(operands) < 2 or any(len(x.shape) != 4 for x in operands[:2]):
        return False
    image, (_, channels, height, width) = operands[0], operands[1].shape
    if channels == 1:
        return height * width > 16 or result.numel < image.numel
    return height * width > 1 and result.shape[-1] <= image.shape[-1]


def _convolution_backward(operands: Sequence[Layout], _: Layout) -> bool:
    """Ours wins on depthwise filters, and on those that are as large as the images."""
    gradient, filters = operands[0], operands[-1]
    return len(filters.shape) > 2 and filters.shape[1] > 1 and filters.numel < gradient.numel


TESTS: dict[str, Test] = {
    "aten.convolution.default": _convolution,
    "aten.convolution_backward.default": _convolution_backward,
    # It finds the mean and the variance in one pass.
    "aten.native_group_norm.default": _is_channels_last,
    # It knows where each window ends, where we test every element.
    "aten._adaptive_avg_pool2d.default": _is_channels_last,
    # It walks the indices in their own order, and we in the result's.
    "aten.gather.default": lambda operands, _: all(x.shape and x.shape[-1] > 1 < x.strides[-1] for x in operands),
    # It widens only the rows that change.
    "aten.index_add.default": lambda operands, _: operands[0].dtype in HALVES,
}
