"""Polynomials fitted to a smooth function while lowering, so that special functions need no tables of coefficients."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy
import torch
from numpy.polynomial import chebyshev

from refcompiler.ir.array import Array, as_array

_NODES = 96
# A term below these changes nothing in a function of about unit size. In float64, the samples are no more exact.
_NEGLIGIBLE = {torch.float32: 1e-8, torch.float64: 2e-15}
_MOST_TERMS = 32


@dataclass(frozen=True)
class Fit:
    """Stands in for `function`, of a float64 tensor, between `low` and `high`. Its error is absolute."""

    function: Callable[[torch.Tensor], torch.Tensor]
    low: float
    high: float

    @functools.cached_property
    def _series(self) -> numpy.ndarray:
        nodes = chebyshev.chebpts1(_NODES)
        samples = self.function(torch.from_numpy(self.low + (nodes + 1) * (self.high - self.low) / 2))
        return chebyshev.chebfit(nodes, samples.numpy(), _MOST_TERMS - 1)

    def __call__(self, x: Array) -> Array:
        t = x * (2 / (self.high - self.low)) - (self.high + self.low) / (self.high - self.low)
        # The series falls quickly, so its form in powers of t is well conditioned too, and takes half the work.
        return polynomial(t, chebyshev.cheb2poly(chebyshev.chebtrim(self._series, _NEGLIGIBLE[x.dtype])))


def polynomial(x: Array, coefficients: numpy.ndarray) -> Array:
    """By Horner's rule. The constant term comes first."""
    total = as_array(float(coefficients[-1]), x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient)
    return total
