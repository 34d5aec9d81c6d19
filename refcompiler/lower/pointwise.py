"""Lowerings for arithmetic, comparisons and the math library."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.ir.array import Array, Operand, apply, as_array, checked, floor, log, log1p, sqrt, trunc, where
from refcompiler.ir.expr import Bitcast, Const, Fault
from refcompiler.lower.builder import Builder
from refcompiler.lower.promotion import elementwise, fitted, promote
from refcompiler.lower.registry import Unsupported, aten, lowers, prims

_MULTIPLIED_OUT = range(-4, 9)  # the whole powers whose products stay within 4 epsilons

for _name in "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan neg abs".split():  # noqa: SIM905
    elementwise(getattr(aten, _name))(functools.partial(apply, _name))
for _name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma"):
    elementwise(getattr(aten, _name))(functools.partial(apply, _name))
for _name in ("atan2", "hypot", "copysign"):
    elementwise(getattr(aten, _name), operands=2)(functools.partial(apply, _name))


def _rounding(name: str) -> Callable[[Array], Array]:
    return lambda x: apply(name, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(getattr(aten, _name).default)(_rounding(_name))


@elementwise(aten.round.decimals)
def round_decimals(x: Array, *, decimals: int) -> Array:
    if not x.dtype.is_floating_point:
        raise Unsupported("rounding an integer to decimals")
    scale = 10.0 ** abs(decimals)
    return apply("round", x * scale) / scale if decimals >= 0 else apply("round", x / scale) * scale


# Sums and products


def _addends(b: Builder, *operands: Operand) -> list[Array]:
    return [promote(x, b.dtype, exact_scalar=not b.target.eager.rounds_scalars) for x in operands]


@lowers(aten.add)
def add(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    x, y, alpha = _addends(b, x, y, alpha)
    return x + y * alpha


@lowers(aten.sub)
def sub(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Array:
    x, y, alpha = _addends(b, x, y, alpha)
    return x - y * alpha


lowers(aten.rsub)(lambda b, x, y, alpha=1: sub(b, y, x, alpha))


def _factors(b: Builder, x: Operand, y: Operand) -> tuple[Array, Array]:
    return _addends(b, x)[0], promote(y, b.dtype, exact_scalar=True)


@lowers(aten.mul)
def mul(b: Builder, x: Operand, y: Operand) -> Array:
    x, y = _factors(b, x, y)
    return x * y


elementwise(aten.addcmul, operands=3)(lambda x, y, z, *, value=1: x + y * value * z)
elementwise(aten.addcdiv, operands=3)(lambda x, y, z, *, value=1: x + y * value / z)
elementwise(aten.reciprocal)(lambda x: 1 / x)
lowers(aten.rsqrt)(lambda b, x: b.rsqrt(promote(x, b.dtype)))
elementwise(aten.frac)(lambda x: x - trunc(x))
elementwise(aten.deg2rad)(lambda x: x * (math.pi / 180))
elementwise(aten.rad2deg)(lambda x: x * (180 / math.pi))


@functools.cache
def _minus_zero_has_an_angle() -> bool:
    """Later releases of PyTorch give it pi, and earlier ones 0."""
    return bool(torch.tensor(-0.0, device="cpu").angle())


@elementwise(aten.angle)
def angle(x: Array) -> Array:
    return where(x.ne(x), x, where(signbit(x) if _minus_zero_has_an_angle() else x < 0, math.pi, as_array(0, x.dtype)))


@elementwise(prims.fma, operands=3)
def fma(x: Array, y: Array, z: Array) -> Array:
    return apply("fma", x, y, z) if x.dtype.is_floating_point else x * y + z


@lowers(aten.lerp)
def lerp(b: Builder, start: Array, end: Array, weight: Operand) -> Array:
    start, end, weight = promote(start, b.dtype), promote(end, b.dtype), promote(weight, b.dtype, exact_scalar=True)
    near_start = weight < 0.5 if isinstance(weight.expr, Const) and weight.expr.value >= 0 else abs(weight) < 0.5
    return apply("fma", where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


# Division


def _integer_division(x: Array, y: Array) -> tuple[Array, Array]:
    """The quotient rounded toward zero, and its remainder."""
    y = checked(y.ne(0), y, 1, Fault.ZERO_DIVISION)
    if not x.dtype.is_signed:
        return apply("idiv", x, y), apply("irem", x, y)
    # The least integer divided by -1 overflows, which processors trap.
    safe = where(y.eq(-1), 1, y)
    return where(y.eq(-1), -x, apply("idiv", x, safe)), apply("irem", x, safe)


@elementwise(aten.fmod, operands=2)
def fmod(x: Array, y: Array) -> Array:
    return apply("fmod", x, y) if x.dtype.is_floating_point else _integer_division(x, y)[1]


def _signs_differ(rest: Array, y: Array) -> Array:
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


@elementwise(aten.remainder, operands=2)
def remainder(x: Array, y: Array) -> Array:
    rest = fmod(x, y)
    return where(_signs_differ(rest, y), rest + y, rest)


def _floor_divide(x: Array, y: Array) -> Array:
    if not x.dtype.is_floating_point:
        quotient, rest = _integer_division(x, y)
        return where(_signs_differ(rest, y), quotient - 1, quotient)
    # floor(x / y) is wrong where the quotient rounds up to a whole number, so start from the exact remainder.
    rest = fmod(x, y)
    near = (x - rest) / y
    near = where(_signs_differ(rest, y), near - 1, near)
    whole = where(near - floor(near) > 0.5, floor(near) + 1, floor(near))
    return where(y.eq(0), x / y, where(near.eq(0), apply("copysign", 0, x / y), whole))


@lowers(aten.div, aten.true_divide)
def div(b: Builder, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Array:
    if b.target.eager.divides_by_reciprocal and isinstance(y, int | float) and y and not rounding_mode:
        x, y = _factors(b, x, 1 / y)
        return x * y
    whole_tensors = isinstance(y, Array) and y.numel != 1
    x, y = _factors(b, x, y)
    if rounding_mode == "floor":
        if x.dtype != b.dtype and whole_tensors:
            raise Unsupported("eager rounds each stage of a half-precision floor division in its own way")
        return _floor_divide(x, y)
    if rounding_mode == "trunc" and x.dtype.is_floating_point:
        return trunc((x / y).rounded(b.dtype) if whole_tensors else x / y)
    return _integer_division(x, y)[0] if rounding_mode else x / y


lowers(aten.floor_divide)(functools.partial(div, rounding_mode="floor"))


# Powers and logarithms


def _whole_power(x: Array, exponent: int) -> Array:
    if exponent <= 1:
        return x if exponent else as_array(1, x.dtype)
    return _whole_power(x * x, exponent // 2) * x if exponent % 2 else _whole_power(x * x, exponent // 2)


def constant_power(x: Array, exponent: float) -> Array:
    """Of a floating-point array. Small whole powers are multiplied out."""
    if exponent in (-1, -2):
        return 1 / _whole_power(x, int(-exponent))
    if exponent in _MULTIPLIED_OUT:
        return _whole_power(x if exponent >= 0 else 1 / x, int(abs(exponent)))
    return apply("pow", x, exponent)


@lowers(aten.pow)
def power(b: Builder, base: Operand, exponent: Operand) -> Array:
    x, floating = promote(base, b.dtype), b.dtype.is_floating_point
    if isinstance(exponent, int | float):
        if exponent in (3, -2) and b.dtype == torch.bfloat16:
            square = (x * x).rounded(b.dtype)
            return square * x if exponent == 3 else 1 / square
        if exponent in (0, 1, 2, 3) or (not floating and exponent > 0):
            return _whole_power(x, int(exponent))
        if floating and exponent in _MULTIPLIED_OUT:
            return constant_power(x, exponent)
        # A root and a power differ at -0.0 and -inf.
        if floating and abs(exponent) == 0.5 and not (b.dtype == torch.float16 and b.target.eager.narrow_intermediates):
            return sqrt(x) if exponent > 0 else b.rsqrt(x)
    if not floating:
        raise Unsupported("an integer power whose exponent is not a constant")
    return apply("pow", x, promote(exponent, b.dtype))


def _times_log(x: Array, y: Array, logarithm: Array) -> Array:
    return where(y.ne(y), y, where(x.eq(0), 0, x * logarithm))


elementwise(aten.xlogy, operands=2)(lambda x, y: _times_log(x, y, log(y)))
elementwise(aten.special_xlog1py, operands=2)(lambda x, y: _times_log(x, y, log1p(y)))
elementwise(aten.special_entr)(lambda x: where(x < 0, -math.inf, where(x.eq(0), 0, -x * log(x))))
elementwise(aten.sinc)(lambda x: where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi)))


def _log_add(x: Array, y: Array, exponential: str, scale: float) -> Array:
    total = x.max(y) + log1p(apply(exponential, -abs(x - y))) * scale
    return where(x.eq(y) & abs(x).eq(math.inf), x, total)


elementwise(aten.logaddexp, operands=2)(lambda x, y: _log_add(x, y, "exp", 1))
elementwise(aten.logaddexp2, operands=2)(lambda x, y: _log_add(x, y, "exp2", 1 / math.log(2)))


@lowers(aten.nextafter)
def nextafter(b: Builder, x: Array, y: Array) -> Array:
    if b.dtype.itemsize < 4:
        raise Unsupported("the next number after a half-precision one")
    return apply("nextafter", x.to(b.dtype), y.to(b.dtype))


@lowers(aten.frexp.Tensor)
def frexp(b: Builder, x: Array) -> tuple[Array, Array]:
    x = x.widen()
    info, integer = torch.finfo(x.dtype), _same_width(x.dtype)
    digits, bias = round(-math.log2(info.eps)), round(-math.log2(info.tiny))
    subnormal = abs(x) < info.tiny
    bits = Array(x.shape, Bitcast(where(subnormal, x / info.eps, x).expr, integer))
    exponent = ((bits >> digits) & (2 * bias + 3)) - bias
    fraction = Array(x.shape, Bitcast((bits - (exponent << digits)).expr, x.dtype))
    ordinary = x.ne(0) & (abs(x) < math.inf)
    return where(ordinary, fraction, x), where(ordinary, where(subnormal, exponent - digits, exponent), 0)


def _same_width(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.float32 else torch.int64


@lowers(aten.ldexp.Tensor)
def ldexp(b: Builder, x: Array, exponent: Array) -> Array:
    if not exponent.dtype.is_floating_point or not x.dtype == exponent.dtype == b.dtype:
        raise Unsupported("eager scales by an exponent of another dtype in its own way")
    return x.widen() * apply("exp2", exponent.widen()).rounded(b.dtype)


# Comparisons and choices

for _op, _test in {
    aten.eq: Array.eq,
    aten.ne: Array.ne,
    aten.lt: Array.__lt__,
    aten.le: Array.__le__,
    aten.gt: Array.__gt__,
    aten.ge: Array.__ge__,
}.items():
    elementwise(_op, operands=2, by_inputs=True)(_test)

elementwise(aten.maximum, aten.max.other, operands=2)(Array.max)
elementwise(aten.minimum, aten.min.other, operands=2)(Array.min)
elementwise(aten.fmax, operands=2)(lambda x, y: where(x.ne(x), y, where(y.ne(y), x, x.max(y))))
elementwise(aten.fmin, operands=2)(lambda x, y: where(x.ne(x), y, where(y.ne(y), x, x.min(y))))
elementwise(aten.isnan, by_inputs=True)(lambda x: x.ne(x))
elementwise(aten.heaviside, operands=2)(lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)))


def _is_infinite(x: Array, signed: Array) -> Array:
    return signed.eq(math.inf) if x.dtype.is_floating_point else as_array(False, torch.bool)


elementwise(aten.isinf, by_inputs=True)(lambda x: _is_infinite(x, abs(x)))
elementwise(aten.isposinf, by_inputs=True)(lambda x: _is_infinite(x, x))
elementwise(aten.isneginf, by_inputs=True)(lambda x: _is_infinite(x, -x))


@elementwise(aten.sign, aten.sgn)
def sign(x: Array) -> Array:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@elementwise(aten.signbit, by_inputs=True)
def signbit(x: Array) -> Array:
    if x.dtype.is_floating_point:
        x = Array(x.shape, Bitcast(x.expr, _same_width(x.dtype)))
    return x < 0


@lowers(aten.clamp, aten.clamp_min)
def clamp(b: Builder, x: Array, low: Operand = None, high: Operand = None) -> Array:
    x = promote(x, b.dtype)
    x = x if low is None else x.max(promote(fitted(low, b.dtype), b.dtype))
    return x if high is None else x.min(promote(fitted(high, b.dtype), b.dtype))


lowers(aten.clamp_max)(lambda b, x, high: clamp(b, x, None, high))
lowers(aten.hardtanh)(lambda b, x, low=-1, high=1: clamp(b, x, low, high))


@lowers(aten.where.self)
def where_(b: Builder, condition: Array, x: Array, y: Array) -> Array:
    return where(condition.to(torch.bool), x.to(b.dtype), y.to(b.dtype))


lowers(aten.masked_fill)(lambda b, x, mask, value: where(mask, fitted(value, b.dtype), x))


@lowers(aten.nan_to_num)
def nan_to_num(b: Builder, x: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    if not x.dtype.is_floating_point:
        return x
    limit, x = torch.finfo(x.dtype).max, x.widen()
    x = where(
        x.eq(math.inf),
        limit if posinf is None else posinf,
        where(x.eq(-math.inf), -limit if neginf is None else neginf, x),
    )
    return where(x.ne(x), 0 if nan is None else nan, x)


# Bits


def _bitwise(name: str, logical: bool) -> Callable[..., Array]:
    return lambda b, *xs: apply(name, *(as_array(x, torch.bool if logical else b.dtype) for x in xs))


for _name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"bitwise_{_name}"))(_bitwise(_name, logical=False))
    lowers(getattr(aten, f"logical_{_name}"))(_bitwise(_name, logical=True))


def _shift_is_valid(count: Array) -> Array:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


@elementwise(aten.bitwise_left_shift, aten.__lshift__, operands=2)
def shift_left(x: Array, count: Array) -> Array:
    return where(_shift_is_valid(count), x << where(_shift_is_valid(count), count, 0), 0)


@elementwise(aten.bitwise_right_shift, aten.__rshift__, operands=2)
def shift_right(x: Array, count: Array) -> Array:
    shifted = x >> where(_shift_is_valid(count), count, 8 * x.dtype.itemsize - 1)
    return shifted if x.dtype.is_signed else where(_shift_is_valid(count), shifted, 0)
