"""Lowerings for orthogonal polynomials: a recurrence for a constant degree, and Chebyshev's closed forms for any."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from refcompiler.ir.array import Array, Operand, apply, as_array, floor, guarded, trunc, where
from refcompiler.lower.builder import Builder
from refcompiler.lower.promotion import promote
from refcompiler.lower.registry import Unsupported, aten, lowers

_HIGHEST_UNROLLED = 16


class Family(NamedTuple):
    first: Callable[[Array], Array]  # the polynomial of degree 1
    next: Callable[[Array, int, Array, Array], Array]  # that of degree k + 1, from x, k and those of k - 1 and k
    closed: Callable[[Array, Array], Array] | None = None  # that of degree n, from x and n


def _ratio(function: str, shift: float, x: Array, n: Array) -> Array:
    """f((n + shift) t) / f(shift t), where x = cos t is not negative. Beyond 1, the functions are hyperbolic."""
    inside, outside = (
        apply(function + kind, (n + shift) * angle) / (apply(function + kind, angle * shift) if shift else 1)
        for kind, angle in (("", apply("acos", x)), ("h", apply("acosh", x)))
    )
    return where(x == 1, n / shift + 1 if function == "sin" else as_array(1, x.dtype), guarded(x < 1, inside, outside))


def _chebyshev(first: Callable[[Array], Array], shift: float, function: str, mirrored: str) -> Family:
    def closed(x: Array, n: Array) -> Array:
        right, left = (_ratio(name, shift, abs(x), n) for name in (function, mirrored))
        value = right if function == mirrored else guarded(x < 0, left, right)
        return where((x < 0) & (floor(n / 2) != n / 2), -value, value)

    return Family(first, lambda x, k, p, q: (x + x) * q - p, closed)


_FAMILIES = {
    "chebyshev_polynomial_t": _chebyshev(lambda x: x, 0, "cos", "cos"),
    "chebyshev_polynomial_u": _chebyshev(lambda x: x + x, 1, "sin", "sin"),
    "chebyshev_polynomial_v": _chebyshev(lambda x: x + x - 1, 0.5, "cos", "sin"),
    "chebyshev_polynomial_w": _chebyshev(lambda x: x + x + 1, 0.5, "sin", "cos"),
    "hermite_polynomial_h": Family(lambda x: x + x, lambda x, k, p, q: (x + x) * q - p * (2 * k)),
    "hermite_polynomial_he": Family(lambda x: x, lambda x, k, p, q: x * q - p * k),
    "laguerre_polynomial_l": Family(lambda x: 1 - x, lambda x, k, p, q: ((1 - x + 2 * k) * q - p * k) / (k + 1)),
    "legendre_polynomial_p": Family(lambda x: x, lambda x, k, p, q: (x * (2 * k + 1) * q - p * k) / (k + 1)),
}


def _polynomial(family: Family, is_shifted: bool, b: Builder, x: Operand, n: Operand) -> Array:
    x = promote(x, b.dtype)
    if isinstance(n, int | float) and -1 < n <= _HIGHEST_UNROLLED:
        x = x + x - 1 if is_shifted else x
        values = [as_array(1, x.dtype), family.first(x)]
        for k in range(1, int(n)):
            values.append(family.next(x, k, *values[-2:]))
        return values[int(n)]
    if family.closed is None or b.wide_dtype != torch.float64:
        raise Unsupported(f"its degree is not a constant from 0 to {_HIGHEST_UNROLLED}")
    x, n = x.to(torch.float64), trunc(promote(n, b.dtype).to(torch.float64))
    x = x + x - 1 if is_shifted else x
    closed = family.closed(x, n)
    # Two steps after eager's recurrence has overflowed, it subtracts one infinity from another.
    has_overflowed = abs(closed.rounded(b.dtype)) == math.inf
    is_nan = guarded(has_overflowed, abs(family.closed(x, n - 2).rounded(b.dtype)) == math.inf, False)
    return where(n > 1, where(is_nan, math.nan, closed), where(n == 1, family.first(x), (n == 0).to(x.dtype)))


for _name, _family in _FAMILIES.items():
    lowers(getattr(aten, f"special_{_name}"))(functools.partial(_polynomial, _family, False))
    if _family.closed:
        lowers(getattr(aten, f"special_shifted_{_name}"))(functools.partial(_polynomial, _family, True))
