"""Conversions to and from float8, written on its bits so that they fuse, and round as eager does on every device."""

from __future__ import annotations

import functools
import math

import numpy
import torch

from refcompiler.ir.array import Array, where
from refcompiler.ir.expr import Bitcast
from refcompiler.ir.ops import FLOAT8S

_NAN, _SIGN = 0x7F, 0x80


def by_bits(x: Array, dtype: torch.dtype) -> Array:
    """From float32 to a float8, or back."""
    return _widened(x) if x.dtype in FLOAT8S else _narrowed(x, dtype)


def converted(x: Array, dtype: torch.dtype, has_casts: bool) -> Array:
    """`has_casts` says whether the device takes a `Cast` between float8 and float32."""
    if x.dtype == dtype:
        return x
    convert = Array.to if has_casts else by_bits
    x = convert(x, torch.float32) if x.dtype in FLOAT8S else x
    return convert(x.to(torch.float32), dtype) if dtype in FLOAT8S else x.to(dtype)


def _bits_as(x: Array, dtype: torch.dtype) -> Array:
    return Array(x.shape, Bitcast(x.expr, dtype))


def _format(dtype: torch.dtype) -> tuple[int, int]:
    """The bits of its fraction, and the bias of its exponent."""
    info = torch.finfo(dtype)
    return -round(math.log2(info.eps)), 1 - round(math.log2(info.tiny))


@functools.cache
def codes(dtype: torch.dtype) -> list[int]:
    """Of the largest number, and of what overflows. Some releases of PyTorch saturate where others give NaN."""
    return torch.tensor([torch.finfo(dtype).max, math.inf], device="cpu").to(dtype).view(torch.uint8).tolist()


def largest_that_fits(dtype: torch.dtype) -> float:
    """The largest float32 that rounds to a number of the format: half a step past its last, if a tie goes back."""
    info = torch.finfo(dtype)
    tie = info.max + info.eps * 2.0 ** math.floor(math.log2(info.max)) / 2
    return tie if codes(dtype)[0] % 2 == 0 else float(numpy.nextafter(numpy.float32(tie), numpy.float32(0)))


def _widened(x: Array) -> Array:
    (digits, bias), (largest, _) = _format(x.dtype), codes(x.dtype)
    byte = _bits_as(x, torch.uint8).to(torch.int32)
    code = byte & _NAN
    normal = _bits_as((code << (23 - digits)) + ((127 - bias) << 23), torch.float32)
    size = where(code < (1 << digits), code.to(torch.float32) * 2.0 ** (1 - bias - digits), normal)
    size = where(code > largest, math.nan, size)
    if largest + 1 != _NAN:
        size = where(code.eq(largest + 1), math.inf, size)
    return _bits_as(_bits_as(size, torch.int32) | ((byte & _SIGN) << 24), torch.float32)


def _narrowed(x: Array, dtype: torch.dtype) -> Array:
    (digits, bias), (_, overflow) = _format(dtype), codes(dtype)
    bits, dropped = _bits_as(x, torch.int32), 23 - digits
    size = bits & 0x7FFFFFFF
    # Just under half a step is added, and the rest of the half if that makes a tie end up even.
    normal = (size + ((1 << dropped - 1) - 1 - ((127 - bias) << 23)) + ((size >> dropped) & 1)) >> dropped
    # Beside this number, float32's own step is that of the subnormals.
    subnormal = _bits_as(abs(x) + 2.0 ** (dropped + 1 - bias), torch.int32) & _NAN
    code = where(size < ((128 - bias) << 23), subnormal, where(normal < overflow, normal, overflow))
    code = where(size > 0x7F800000, _NAN, code) | ((bits >> 24) & _SIGN)
    return _bits_as(code.to(torch.uint8), dtype)
