"""The ops whose kernel in PyTorch beats ours when nothing fuses with them, as `python -m benchmarks.sweep` found."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refcompiler.ir.layout import Layout
from refcompiler.ir.ops import HALVES

Test = Callable[[Sequence[Layout], Layout], bool]  # given the tensors that an op reads, and its largest result


def _is_channels_last(operands: Sequence[Layout], _: Layout) -> bool:
    return any(len(x.shape) == 4 and x.shape[1] > 1 and x.strides[1] == 1 for x in operands)


TESTS: dict[str, Test] = {
    # It finds the mean and the variance in one pass.
    "aten.native_group_norm.default": _is_channels_last,
    # It knows where each window ends, where we test every element.
    "aten._adaptive_avg_pool2d.default": _is_channels_last,
    # It walks the indices in their own order, and we in the result's.
    "aten.gather.default": lambda operands, _: all(x.shape and x.shape[-1] > 1 < x.strides[-1] for x in operands),
    # It widens only the rows that change.
    "aten.index_add.default": lambda operands, _: operands[0].dtype in HALVES,
}
