"""The promotion suite: binary ops on every pair of dtypes, and on 0-d tensors and Python numbers."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from refcompiler.conformance.records import Case, Program, Target
from refcompiler.ir.ops import dtype_name

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REALS = (*INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
# No binary format holds 0.3, so the result shows which dtype it was rounded to. 300 fits no 8-bit integer.
NUMBERS = (True, 3, 300, 0.3)

OPS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "bitwise_and": operator.and_,
    "eq": operator.eq,
    "lt": operator.lt,
    "maximum": torch.maximum,
    "where": lambda a, b: torch.where(a != 1, a, b),
    "cat": lambda a, b: torch.cat([a, b]),
    "sub_": lambda a, b: a.sub_(b),
    "copy_": lambda a, b: a.copy_(b),
}


def cases(suite: str, target: Target) -> Iterator[Case]:
    """A case is an op and its left dtype. Complex stays off the right, where it would put a library call in each."""
    return (Case(suite, op, dtype_name(dtype)) for op in OPS for dtype in (*REALS, torch.complex64))


def programs(case: Case, target: Target) -> list[Program]:
    dtype = getattr(torch, case.dtype)
    left = _operand(dtype)
    left[1] = 0
    pairs: list[tuple[Any, Any]] = [(left, _operand(other).roll(3)) for other in REALS]
    pairs += [(left, _operand(other)[0].clone()) for other in REALS]
    pairs += [(left, number) for number in NUMBERS]
    pairs += [(number, _operand(dtype)) for number in NUMBERS]
    # The programs are compiled together and some write to an operand, so each needs tensors of its own.
    return [
        Program(OPS[case.op], copy.deepcopy(pair), label=" with ".join(map(_describe, pair)), judged=False)
        for pair in pairs
    ]


def _operand(dtype: torch.dtype) -> torch.Tensor:
    """Values that a wrong dtype would change: products that wrap in 8 bits, and fractions. None is a zero divisor."""
    if dtype == torch.bool:
        return torch.ones(7, dtype=dtype)
    if dtype in INTEGERS:
        return torch.tensor([3, 1, 2, 100, 7, 5, -9 if dtype.is_signed else 200], dtype=dtype)
    return torch.tensor([0.3, 1.0, 2.7, 100.1, 7.0, 0.6, 3.0], dtype=dtype)


def _describe(operand: Any) -> str:
    is_tensor = isinstance(operand, torch.Tensor)
    return f"{dtype_name(operand.dtype)}{list(operand.shape)}" if is_tensor else repr(operand)
