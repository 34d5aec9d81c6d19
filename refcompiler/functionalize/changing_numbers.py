"""Decompositions that let a Python float which changes between calls, such as a learning rate, be a graph's input.

Dynamo makes such a float symbolic. But PyTorch keeps it so only as an operand of plain arithmetic. As an op's factor or
weight it becomes a constant again, and each new value would be compiled. So those ops are traced as arithmetic:

    add(weight, gradient, alpha=-rate)      ->      weight + gradient * -rate

With a constant number the op stays whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.program import flat

aten = torch.ops.aten


def _lerp(start: torch.Tensor, end: torch.Tensor, weight: Any) -> torch.Tensor:
    return torch.lerp(start, end, start.new_ones(()) * weight)


_FORMULAS: dict[Any, Callable[..., torch.Tensor]] = {
    aten.add.Tensor: lambda x, y, *, alpha: x + y * alpha,
    aten.sub.Tensor: lambda x, y, *, alpha: x - y * alpha,
    aten.rsub.Scalar: lambda x, y, alpha=1: x * -alpha + y,
    aten.mul.Scalar: lambda x, y: x * y,
    aten.div.Scalar: lambda x, y: x / y,
    aten.addcmul.default: lambda x, y, z, *, value: x + y * value * z,
    aten.addcdiv.default: lambda x, y, z, *, value: x + y * value / z,
    aten.lerp.Scalar: _lerp,
    torch.ops.prims.fma.default: lambda x, y, z: x * y + z,  # what Dynamo makes of `addcmul_` and `addcdiv_`
}


def _if_a_number_changes(op: Any, formula: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    operands = list(flat([args, kwargs]))
    is_sum = op in (aten.add.Tensor, aten.sub.Tensor)
    if not any(map(internals.is_changing_float, operands)) or (is_sum and "alpha" not in kwargs):
        return NotImplemented
    if is_sum and not isinstance(args[1], torch.Tensor):  # PyTorch would keep this float, and lose `alpha`
        return op(args[0], args[1] * kwargs["alpha"])
    dtypes = {x.dtype for x in operands if isinstance(x, torch.Tensor)}
    # The formulas promote in their own way. And in fp16 and bf16, eager's kernels differ in how they round the number.
    if dtypes not in ({torch.float32}, {torch.float64}):
        return NotImplemented
    return formula(*args, **kwargs)


DECOMPOSITIONS = {op: functools.partial(_if_a_number_changes, op, formula) for op, formula in _FORMULAS.items()}
