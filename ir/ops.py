"""The scalar operations of the IR, and the dtypes that each takes.

All operands of an op have one dtype: promotion is over by the time an op is built. fp16 and bf16 are storage formats.
They can be loaded, cast, selected and stored, and arithmetic on them is written in float32 with explicit rounding.
"""

from typing import NamedTuple

import torch

BOOL = frozenset({torch.bool})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
FLOATS = frozenset({torch.float32, torch.float64})
HALVES = frozenset({torch.float16, torch.bfloat16})
NUMBERS = INTEGERS | FLOATS
DTYPES = BOOL | NUMBERS | HALVES
# These are only loaded, stored, bit-cast from and to uint8 and, for a device that `casts_float8`, cast.
FLOAT8S = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})


class OpInfo(NamedTuple):
    arity: int
    dtypes: frozenset[torch.dtype]
    cost: int = 1  # in additions, roughly
    compares: bool = False


def _family(names: str, info: OpInfo) -> dict[str, OpInfo]:
    return dict.fromkeys(names.split(), info)


OPS: dict[str, OpInfo] = {
    **_family("add sub mul", OpInfo(2, NUMBERS)),  # integers wrap
    **_family("neg abs", OpInfo(1, NUMBERS)),
    **_family("min max", OpInfo(2, NUMBERS)),  # NaN wins
    **_family("eq ne lt le", OpInfo(2, NUMBERS, compares=True)),
    **_family("and or xor", OpInfo(2, BOOL | INTEGERS)),
    "not": OpInfo(1, BOOL | INTEGERS),
    **_family("shl shr", OpInfo(2, INTEGERS)),  # the count is below the bit width; shr keeps the sign
    **_family("idiv irem", OpInfo(2, INTEGERS, cost=20)),  # as in C; the divisor is neither 0 nor -1
    "where": OpInfo(3, DTYPES),  # the first operand is bool; both of the others are evaluated
    "fma": OpInfo(3, FLOATS),  # rounds once
    "div": OpInfo(2, FLOATS, cost=6),
    "sqrt": OpInfo(1, FLOATS, cost=8),
    "rsqrt": OpInfo(1, FLOATS, cost=4),  # not correctly rounded; lowered to where eager `has_rsqrt`
    "copysign": OpInfo(2, FLOATS),
    **_family("floor ceil trunc round", OpInfo(1, FLOATS)),  # round goes to even
    **_family("exp exp2 expm1 log log2 log10 log1p erf erfc lgamma", OpInfo(1, FLOATS, cost=20)),
    **_family("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", OpInfo(1, FLOATS, cost=20)),
    **_family("pow atan2 hypot fmod nextafter", OpInfo(2, FLOATS, cost=40)),
}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in HALVES else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def lowest(dtype: torch.dtype) -> bool | int | float:
    return False if dtype == torch.bool else -float("inf") if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> bool | int | float:
    return True if dtype == torch.bool else float("inf") if dtype.is_floating_point else torch.iinfo(dtype).max
