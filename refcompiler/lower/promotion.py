"""Type promotion, for every device. It happens here and nowhere later."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, as_array
from refcompiler.ir.ops import compute_dtype
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import F, Unsupported, lowers


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _number_dtype(x: Operand) -> torch.dtype:
    if isinstance(x, float) or (ix.is_symbol(x) and not x.is_integer):
        return torch.get_default_dtype()
    return torch.bool if isinstance(x, bool) else torch.int64


def common_dtype(*operands: Operand) -> torch.dtype:
    """`torch.result_type`: 0-d tensors, and after them numbers, count only if they are of a higher kind."""
    tiers = [
        [x.dtype for x in operands if isinstance(x, Array) and x.rank],
        [x.dtype for x in operands if isinstance(x, Array) and not x.rank],
        [_number_dtype(x) for x in operands if not isinstance(x, Array)],
    ]
    dtypes = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return functools.reduce(lambda a, b: torch.promote_types(a, b) if _kind(b) > _kind(a) else a, dtypes)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.bool else compute_dtype(dtype)


def promote(x: Operand, dtype: torch.dtype, exact_scalar: bool = False) -> Array:
    """An operand converted to `dtype` as eager converts it, and then widened for arithmetic.

    With `exact_scalar`, a number or 0-d tensor is not rounded to fp16 or bf16 on the way.
    """
    if exact_scalar and dtype.is_floating_point and not (isinstance(x, Array) and x.rank):
        dtype = compute_dtype(dtype)
    return as_array(x, dtype).to(arithmetic_dtype(dtype))


def fitted(x: Operand, dtype: torch.dtype) -> Array:
    """A value to be stored as `dtype`. A number that does not fit goes to the library, which raises or wraps it."""
    if isinstance(x, int | float) and dtype != torch.bool:
        info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        if not info.min <= x <= info.max and (math.isfinite(x) or not dtype.is_floating_point):
            raise Unsupported(f"{x} does not fit {dtype}")
    return as_array(x, dtype)


def pointwise(formula: Callable[..., Array], *, operands: int = 1, by_inputs: bool = False) -> Callable[..., Array]:
    """A formula as a lowering. Its first arguments are promoted to the result's dtype, or `by_inputs` to their own."""

    @functools.wraps(formula)
    def lowering(b: Builder, *args: Any, **kwargs: Any) -> Array:
        dtype = common_dtype(*args[:operands]) if by_inputs else b.dtype
        promoted = [None if x is None else promote(x, dtype) for x in args[:operands]]
        return formula(*promoted, *args[operands:], **kwargs)

    return lowering


def elementwise(*ops: Any, operands: int = 1, by_inputs: bool = False) -> Callable[[F], F]:
    """Registers a `pointwise` formula."""

    def register(formula: F) -> F:
        lowers(*ops)(pointwise(formula, operands=operands, by_inputs=by_inputs))
        return formula

    return register
