"""The arithmetic that Triton's interpreter lacks or gets wrong, in NumPy: narrow floats, FMA and the math library.

None of it calls PyTorch, so a dispatch mode or a profiler sees no ops inside an emulated kernel.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

Array = np.ndarray


def to_bfloat16(x: Array) -> Array:
    """The bits of the nearest bfloat16 to each float32, with ties to even."""
    bits = x.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(x), 0x7FC0, rounded).astype(np.uint16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


# By Triton's name: the bits of the fraction, the bias of the exponent, and the byte of the largest number.
FLOAT8_FORMATS = {"fp8e4nv": (3, 7, 0x7E), "fp8e5": (2, 15, 0x7B)}


@functools.cache
def _float8_values(name: str) -> Array:
    """Of each byte that has no sign."""
    digits, bias, largest = FLOAT8_FORMATS[name]
    exponents, fractions = np.divmod(np.arange(0x80), 1 << digits)
    values = np.ldexp(fractions / (1 << digits) + (exponents > 0), np.maximum(exponents, 1) - bias)
    values[largest + 1], values[largest + 2 :], values[0x7F] = np.inf, np.nan, np.nan
    return values


def from_float8(codes: Array, name: str) -> Array:
    return (_float8_values(name)[codes & 0x7F] * np.where(codes & 0x80, -1, 1)).astype(np.float32)


def to_float8(x: Array, name: str) -> Array:
    """As PTX's `cvt.rn.satfinite`: ties go to even, what is too large to the largest number, and NaN to 0x7F."""
    values = _float8_values(name)[: FLOAT8_FORMATS[name][2] + 1]
    ties = (values[1:] + values[:-1]) / 2
    below, above = (np.searchsorted(ties, np.abs(x), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) | np.signbit(x) << 7
    return np.where(np.isnan(x), 0x7F, codes).astype(np.uint8)


@functools.cache
def _c_function(name: str, arity: int) -> np.ufunc:
    function = ctypes.CFUNCTYPE(*[ctypes.c_double] * (arity + 1))((name, ctypes.CDLL(None)))
    return np.frompyfunc(function, arity, 1)


def _from_c(name: str) -> Callable[..., Array]:
    return lambda *args: _c_function(name, len(args))(*args).astype(np.float64)


def fma(x: Array, y: Array, z: Array) -> Array:
    if z.dtype == np.float64:
        return _from_c("fma")(x, y, z)
    # The product is exact in float64. Rounding the sum to odd keeps the second rounding from doing harm.
    product = x.astype(np.float64) * y
    total = product + z
    z_part = total - product
    error = (product - (total - z_part)) + (z - z_part)
    needs_step = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(needs_step, np.nextafter(total, error * np.inf), total).astype(np.float32)


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*(arg.astype(np.float64) for arg in args)).astype(args[0].dtype)


def _power(x: Array, y: Array) -> Array:
    # Given one exponent for all, NumPy takes a square root for 0.5, which differs from pow at -inf and -0.0.
    return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y))


_NUMPY_NAMES = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}

# A float32 result is rounded from float64. A GPU's own library is within a few units in the last place of that.
MATH_LIBRARY: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("trunc", "copysign", "fmod", "nextafter")},
    **{name: _in_float64(getattr(np, numpy_name)) for name, numpy_name in _NUMPY_NAMES.items()},
    **{name: _in_float64(_from_c(name)) for name in ("erf", "erfc", "lgamma")},
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "nearbyint": np.rint,
    "pow": _in_float64(_power),
}
