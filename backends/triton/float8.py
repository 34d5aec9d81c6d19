"""Conversions to and from float8 with the GPU's own instruction, mended where that differs from eager.

Each is a function of the kernel file. On a GPU that lacks the instruction it is built with FLOAT8 false, and is then
the integer arithmetic of ir/float8.py. A kernel holds a float8 as its byte.
"""

from __future__ import annotations

import math

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import float8
from refcompiler.ir.array import Array
from refcompiler.ir.ops import dtype_name

_TYPES = {torch.float8_e4m3fn: "tl.float8e4nv", torch.float8_e5m2: "tl.float8e5"}


def conversion(cast: ex.Cast) -> tuple[str, list[str], ex.Var, ex.Expr]:
    """A name for it, the lines that set `y` from `x` in hardware, and `x` with the same result by integers."""
    source, dtype = cast.operand.dtype, cast.dtype
    x = ex.Var("x", source)
    by_bits = float8.by_bits(Array((), x), dtype).expr
    if source in _TYPES:
        return f"from_{dtype_name(source)}", [f"y = x.to({_TYPES[source]}, bitcast=True).to(tl.float32)"], x, by_bits
    lines = [f"y = x.to({_TYPES[dtype]}).to(tl.uint8, bitcast=True)"]
    (largest, overflow), limit = float8.codes(dtype), float8.largest_that_fits(dtype)
    # The instruction gives the largest number for all that is too large, and a NaN loses its sign. The NaNs that a GPU
    # computes have none.
    low, high = _bounds(cast.operand)
    if isinstance(ex.unwidened(cast.operand), ex.Op) and (overflow == largest or max(-low, high) <= limit):
        return f"to_{dtype_name(dtype)}_in_range", lines, x, by_bits
    lines += [
        "sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80",
        f"y = tl.where(tl.abs(x) <= {limit!r}, y, (tl.where(x != x, 0x7F, {overflow:#x}) | sign).to(tl.uint8))",
    ]
    return f"to_{dtype_name(dtype)}", lines, x, by_bits


def _bounds(x: ex.Expr) -> tuple[float, float]:
    """What a clamp tells of a value that is not NaN."""
    match x:
        case ex.Const(value):
            return value, value
        case ex.Op("min" | "max" as name, (a, b)):
            pick = min if name == "min" else max
            (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
            return pick(a_low, b_low), pick(a_high, b_high)
    return -math.inf, math.inf
