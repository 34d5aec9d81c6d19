"""Lowerings for special functions: an identity takes out the poles and the growth, and a fit covers what is left."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from numpy.polynomial import Polynomial
from torch import special

from refcompiler.ir.array import Array, apply, as_array, exp, floor, guarded, log, log1p, sqrt, trunc, where
from refcompiler.lower.builder import Builder
from refcompiler.lower.fitting import Fit, polynomial
from refcompiler.lower.promotion import elementwise, promote
from refcompiler.lower.registry import Unsupported, aten, lowers

# The error function's relatives

_ERFCX = Fit(lambda t: (lambda x: (1 + 2 * x) * special.erfcx(x))(3.75 * (1 + t) / (1 - t)), -1, 1)


def _positive_erfcx(x: Array) -> Array:
    return _ERFCX(1 - 7.5 / (x + 3.75)) * 0.5 / (x + 0.5)


@elementwise(aten.special_erfcx)
def erfcx(x: Array) -> Array:
    return where(x < 0, exp(x * x) * 2 - _positive_erfcx(abs(x)), _positive_erfcx(abs(x)))


@elementwise(aten.special_log_ndtr)
def log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return where(x < -1, log(_positive_erfcx(abs(t)) / 2) - t * t, log1p(apply("erfc", t) * -0.5))


def _erfinv_ratio(w: torch.Tensor) -> torch.Tensor:
    """erfinv(x) / x, where w = -log(1 - x * x)."""
    x = (-torch.expm1(-w)).sqrt()
    return -special.ndtri(torch.exp(-w) / (2 + 2 * x)) / (math.sqrt(2) * x)


_ERFINV_MIDDLE = Fit(_erfinv_ratio, 0, 5)
_ERFINV_TAIL = Fit(lambda v: _erfinv_ratio(v.exp()) / (v / 2).exp(), math.log(5), math.log(710))


def _erfinv(x: Array, one_minus_square: Array) -> Array:
    w = -log(one_minus_square)
    return x * where(w.eq(math.inf), w, where(w < 5, _ERFINV_MIDDLE(w), sqrt(w) * _ERFINV_TAIL(log(w))))


elementwise(aten.erfinv)(lambda x: _erfinv(x, (1 - x) * (1 + x)))
elementwise(aten.special_ndtri)(lambda p: _erfinv(p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2))


# The logarithm of the gamma function, and its derivatives

_DIGAMMA = Fit(lambda u: special.digamma(1 / u) + u.log(), 0, 0.5)
_HIGHEST_POLYGAMMA = 8  # the factorials of higher ones leave float32's range on the way
# The Bernoulli numbers B(2k), each over (2k)!
_EULER_MACLAURIN = (1 / 12, -1 / 720, 1 / 30240, -1 / 1209600, 1 / 47900160, -691 / 1307674368000, 1 / 74724249600)


def _cotangent(x: Array) -> Array:
    """Of pi * x. Each angle is reduced exactly, so that the zeros are exact too."""
    rest = x - apply("round", x)
    return apply("sin", (0.5 - abs(rest)) * math.pi) / apply("sin", rest * math.pi)


@elementwise(aten.digamma)
def digamma(x: Array) -> Array:
    y = where(x < 0, 1 - x, x)
    value = log(y + 2) + _DIGAMMA(1 / (y + 2)) - 1 / (y + 1) - 1 / y
    return where(x < 0, where(x.eq(trunc(x)), math.nan, value - _cotangent(x) * math.pi), value)


def _hurwitz_zeta(s: Any, q: Array) -> Array:
    """For q > 0: the first terms of the series, and then the Euler-Maclaurin formula. `s` is an int or an array."""
    terms = 5 if q.dtype == torch.float32 else 12
    *head, last = (
        functools.reduce(Array.__mul__, [1 / (q + k)] * s) if isinstance(s, int) else apply("pow", q + k, -s)
        for k in range(terms + 1)
    )
    end = q + terms
    tail, rising = end / (s - 1) + 0.5, s / end
    for k, weight in enumerate(_EULER_MACLAURIN):
        tail, rising = tail + rising * weight, rising * ((s + 2 * k + 1) * (s + 2 * k + 2)) / (end * end)
    return sum(reversed(head), where(last.eq(0) & (end < math.inf), 0, last * tail))


@elementwise(aten.special_zeta, operands=2)
def zeta(s: Array, q: Array) -> Array:
    # Below zero it is defined for whole s only. The terms with a negative base are a difference of two series.
    fraction, sign = q - floor(q), where(floor(s / 2).eq(s / 2), 1, as_array(-1, s.dtype))
    below = _hurwitz_zeta(s, fraction) + sign * (_hurwitz_zeta(s, 1 - fraction) - _hurwitz_zeta(s, 1 - q))
    value = guarded(q < 0, where(s.eq(floor(s)), below, math.nan), _hurwitz_zeta(s, q))
    value = where(s.eq(math.inf) & (q > 1), math.nan, value)  # as in eager, whose tail is infinity times 0
    return where(s < 1, math.nan, where(s.eq(1) | ((q <= 0) & q.eq(floor(q))), math.inf, value))


@lowers(aten.polygamma)
def polygamma(b: Builder, n: int, x: Array) -> Array:
    if not isinstance(n, int) or not 0 <= n <= _HIGHEST_POLYGAMMA:
        raise Unsupported(f"its order is not a constant from 0 to {_HIGHEST_POLYGAMMA}")
    x = promote(x, b.dtype)
    if n == 0:
        return digamma(x)
    value = _hurwitz_zeta(n + 1, where(x < 0, 1 - x, x)) * math.factorial(n)
    if n == 1:
        # Eager does not reduce this angle, so its poles are large and finite.
        sine = apply("sin", x * math.pi)
        return where(x < 0, math.pi**2 / (sine * sine) - value, where(x.eq(math.inf), 0, value))
    # Each derivative of the cotangent is a polynomial in the cotangent.
    slope = Polynomial([0, math.pi])
    for _ in range(n):
        slope = slope.deriv() * Polynomial([-math.pi, 0, -math.pi])
    sign = 1 if n % 2 else -1
    reflected = -value - polynomial(_cotangent(x), slope.coef)
    value = where(x < 0, reflected, value * sign)
    return where((x <= 0) & x.eq(floor(x)), sign * math.inf, value)


@elementwise(aten.mvlgamma)
def mvlgamma(x: Array, p: int) -> Array:
    terms = (apply("lgamma", x - k / 2) for k in range(p))
    return sum(terms, as_array(p * (p - 1) / 4 * math.log(math.pi), x.dtype))


# Bessel functions of orders 0 and 1.

_I_SCALED = (special.i0e, special.i1e)
_K_SCALED = (special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1)
_J = (special.bessel_j0, special.bessel_j1)
_Y = (special.bessel_y0, special.bessel_y1)


@functools.cache
def _fits(n: int) -> dict[str, Fit]:
    """Each function near 0, and far from it as a function of u = limit / x."""
    i_scaled, k_scaled, j, y = _I_SCALED[n], _K_SCALED[n], _J[n], _Y[n]

    def regular_k(x: torch.Tensor) -> torch.Tensor:
        return (k_scaled(x) * (-x).exp() + (-1) ** n * (x / 2).log() * i_scaled(x) * x.exp()) * x**n

    def regular_y(x: torch.Tensor) -> torch.Tensor:
        return (y(x) - 2 / math.pi * x.log() * j(x)) * x**n

    def envelope(x: torch.Tensor) -> torch.Tensor:
        """J + iY is this times exp(ix) / sqrt(x)."""
        return torch.complex(j(x), y(x)) * torch.complex(x.cos(), -x.sin()) * x.sqrt()

    return {
        "near i": Fit(lambda x: i_scaled(x) * ((1 + x) / x) ** n, 0, 8),
        "far i": Fit(lambda u: i_scaled(8 / u) * (8 / u).sqrt(), 0, 1),
        "near k": Fit(lambda square: regular_k(square.sqrt()), 0, 4),
        "far k": Fit(lambda u: k_scaled(2 / u) * (2 / u).sqrt(), 0, 1),
        "near j": Fit(lambda square: j(square.sqrt()) / square.sqrt() ** n, 0, 25),
        "near y": Fit(lambda square: regular_y(square.sqrt()), 0, 25),
        "real envelope": Fit(lambda u: envelope(5 / u).real, 0.01, 1),
        "imaginary envelope": Fit(lambda u: envelope(5 / u).imag, 0.01, 1),
    }


def _odd(n: int, value: Array, x: Array) -> Array:
    return where(x < 0, -value, value) if n else value


def _scaled_i(n: int, x: Array) -> Array:
    size, fits = abs(x), _fits(n)
    near = fits["near i"](size) * (size / (1 + size) if n else 1)
    return _odd(n, where(size <= 8, near, fits["far i"](8 / size) / sqrt(size)), x)


def _i(n: int, x: Array) -> Array:
    return _scaled_i(n, x) * exp(abs(x))


def _k(n: int, x: Array, scaled: bool = False) -> Array:
    fits = _fits(n)
    near = fits["near k"](x * x) / (x if n else 1) - log(x / 2) * _i(n, x) * (-1) ** n
    far = fits["far k"](2 / x) / sqrt(x)
    return where(x.eq(0), math.inf, where(x <= 2, near * exp(x), far) if scaled else where(x <= 2, near, far * exp(-x)))


def _j_and_y(n: int, x: Array) -> tuple[Array, Array]:
    size, fits = abs(x), _fits(n)
    real, imaginary = (fits[f"{part} envelope"](5 / size) / sqrt(size) for part in ("real", "imaginary"))
    cosine, sine = apply("cos", size), apply("sin", size)
    near_j = fits["near j"](x * x) * (size if n else 1)
    near_y = fits["near y"](x * x) / (x if n else 1) + log(x) * near_j * (2 / math.pi)
    j = where(size <= 5, near_j, real * cosine - imaginary * sine)
    y = where(x <= 5, near_y, real * sine + imaginary * cosine)
    return _odd(n, j, x), where(x.eq(0), -math.inf, y)


for _n in (0, 1):
    _modified = getattr(aten, "special_i1" if _n else "i0"), getattr(aten, f"special_modified_bessel_i{_n}")
    elementwise(*_modified)(functools.partial(_i, _n))
    elementwise(getattr(aten, f"special_i{_n}e"))(functools.partial(_scaled_i, _n))
    elementwise(getattr(aten, f"special_modified_bessel_k{_n}"))(functools.partial(_k, _n))
    elementwise(getattr(aten, f"special_scaled_modified_bessel_k{_n}"))(functools.partial(_k, _n, scaled=True))
    elementwise(getattr(aten, f"special_bessel_j{_n}"))(lambda x, n=_n: _j_and_y(n, x)[0])
    elementwise(getattr(aten, f"special_bessel_y{_n}"))(lambda x, n=_n: _j_and_y(n, x)[1])


@elementwise(aten.special_spherical_bessel_j0)
def spherical_j0(x: Array) -> Array:
    return where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, apply("sin", x) / x))
