"""How each dtype, constant, cast and op of the IR is written in Triton, with eager's rounding and special values."""

import math

import numpy
import torch

from refcompiler.backends.triton.target import Target
from refcompiler.ir.expr import Const
from refcompiler.ir.ops import FLOAT8S, HALVES, dtype_name

# Bools are bytes in memory. So is float8, which Triton has only for some GPUs.
POINTER_TYPES = {
    torch.bool: "*i8",
    torch.uint8: "*u8",
    **dict.fromkeys(FLOAT8S, "*u8"),
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}

# Triton's `//` and `%` truncate, as idiv and irem do.
INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "idiv": "//",
    "irem": "%",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_CALLS = {"where": "tl.where", "abs": "tl.abs", "fma": "tl.fma", "floor": "tl.floor", "ceil": "tl.ceil"}

# Functions that a kernel file defines if it uses them.
HELPERS = {
    "floor_div": """
@triton.jit
def floor_div(a, b):
    # Triton's division truncates. b is positive.
    return a // b - (a % b < 0).to(tl.int32)
""",
    "floor_mod": """
@triton.jit
def floor_mod(a, b):
    # Triton's remainder has the sign of a. b is positive.
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)
""",
    "widen": """
@triton.jit
def widen(half):
    # The detour through integers keeps the compiler from cancelling this against the rounding that made `half`.
    bits = half.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
    return (bits >> 16).to(tl.uint16).to(half.dtype, bitcast=True).to(tl.float32)
""",
    "dot_in_parts": """
@triton.jit
def nearest_tf32(x):
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(tl.abs(x) < 3e38, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def dot_in_parts(a, b, sums=None):
    a_high, b_high = nearest_tf32(a), nearest_tf32(b)
    low = tl.dot(a - a_high, b_high, input_precision="tf32")
    low = tl.dot(a_high, b - b_high, low, input_precision="tf32")
    # Where an operand is not finite, the high parts alone have the answer.
    low = tl.where(tl.abs(low) < 3e38, low, 0.0)
    return tl.dot(a_high, b_high, low if sums is None else sums + low, input_precision="tf32")
""",
}


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else "tl.uint8" if dtype in FLOAT8S else f"tl.{dtype_name(dtype)}"


def literal(constant: Const) -> str | None:
    """A bare Python number, if Triton reads it as exactly this constant when it stands beside a tensor of its dtype."""
    value = constant.value
    if constant.dtype in (torch.int32, torch.int64):
        return str(value) if abs(value) < 1 << 31 else None
    if constant.dtype != torch.float32 or _is_negative_zero(value) or 0 < abs(value) < 2.0**-126:
        return None
    if not math.isfinite(value):
        return f'float("{value}")'
    short = float(str(numpy.float32(value)))
    is_safe = float(numpy.float32(short)) == value and 1e-37 < abs(short) < 1e38
    return repr(short if is_safe else value)


def typed_constant(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype in HALVES:
        return cast(typed_constant(Const(value, torch.float32)), torch.float32, dtype)
    if _is_negative_zero(value):  # Triton makes every zero constant positive
        bits = 8 * dtype.itemsize
        return f"tl.full([], {-(1 << bits - 1)}, tl.int{bits}).to({type_name(dtype)}, bitcast=True)"
    number = literal(constant) or (repr(value) if math.isfinite(value) else f'float("{value}")')
    return f"tl.full([], {number}, {type_name(dtype)})"


def _is_negative_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) < 0


def cast(x: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{x} != 0"
    if source.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
        # PyTorch converts to a wide integer and wraps, where a direct conversion would saturate.
        x += ".to(tl.int64)" if dtype == torch.uint8 else ".to(tl.int32)"
    return f"{x}.to({type_name(dtype)})"


def takes_literals(name: str, dtype: torch.dtype) -> bool:
    return name in INFIX or name in ("where", "min", "max") or (name == "div" and dtype == torch.float32)


def operation(name: str, dtype: torch.dtype, args: list[str], target: Target) -> str:
    """An op on operands of `dtype`."""
    listed = ", ".join(args)
    if name in INFIX:
        return f"{args[0]} {INFIX[name]} {args[1]}"
    if name in _CALLS:
        return f"{_CALLS[name]}({listed})"
    match name:
        case "not":
            return f"~{args[0]}"
        case "neg":  # Triton's minus is 0 - x, which leaves 0.0 positive
            return f"{args[0]} * -1.0" if dtype.is_floating_point else f"-{args[0]}"
        case "min" | "max":
            return f"tl.{name}imum({listed}{', tl.PropagateNan.ALL' if dtype.is_floating_point else ''})"
        case "div":  # `/` and tl.sqrt are approximate in float32
            return f"tl.div_rn({listed})" if dtype == torch.float32 else f"{args[0]} / {args[1]}"
        case "sqrt" if target.fp64:  # Intel's tl.sqrt_rn goes by way of float64
            return f"tl.sqrt_rn({listed})" if dtype == torch.float32 else f"tl.sqrt({listed})"
        case "round":
            return f"libdevice.nearbyint({listed})"
    # tl.exp and its like are hardware approximations. The math library is what eager's kernels call.
    return f"libdevice.{name}({listed})"
