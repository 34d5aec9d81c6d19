"""Lowerings for random ops.

Under eager numerics the draws stay with PyTorch's generator, and only the arithmetic around them is generated. Under
fast numerics a graph draws one seed tensor for each call, and each element hashes its position with it.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir import index as ix
from refcompiler.ir.array import Array, Operand, apply, as_array, index_array, log, position_dtype, sqrt
from refcompiler.ir.index import Shape
from refcompiler.ir.program import own_indices
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten, lowers
from refcompiler.lower.views import select_at

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13


def threefry(key: tuple[Array, Array], x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011) on int32. It needs only additions and shifts, which every device has."""
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    x, y = x + keys[0], y + keys[1]
    for done in range(1, _ROUNDS + 1):
        turn = _ROTATIONS[(done - 1) % 8]
        x = x + y
        y = ((y << turn) | ((y >> (32 - turn)) & ((1 << turn) - 1))) ^ x
        if done % 4 == 0:
            x, y = x + keys[done // 4 % 3], y + keys[(done // 4 + 1) % 3] + done // 4
    return x, y


def _uniform_pair(b: Builder, shape: Shape) -> list[Array]:
    """Two independent float32 numbers in [0, 1) for each element."""
    if b.options.numerics == "eager":
        raise Unsupported("a draw from PyTorch's generator")
    if b.device not in b.seeds:
        b.seeds[b.device] = b.draw("aten.random_.from", torch.int32, (2,), None, -(2**31), 2**31 - 1)
    b.draws += 1
    dtype = position_dtype(ix.mul(*shape))
    place = index_array(shape, ix.flatten(own_indices(shape), ix.dense_strides(shape)), dtype)
    high = (place >> 32).to(torch.int32) if dtype == torch.int64 else as_array(0, torch.int32)
    key = select_at(b.seeds[b.device], 0, 0), select_at(b.seeds[b.device], 0, 1)
    words = threefry(key, place.to(torch.int32), high + (b.draws << 8))
    return [(word & 0xFFFFFF).to(torch.float32) * 2.0**-24 for word in words]


def _require_default_generator(b: Builder, options: dict[str, Any]) -> None:
    if options.get("generator") is not None or b.dtype != torch.float32:
        raise Unsupported("a draw from PyTorch's generator")


@lowers(aten.rand, aten.rand_like)
def rand(b: Builder, *_: Any, **options: Any) -> Array:
    _require_default_generator(b, options)
    return _uniform_pair(b, b.shape)[0]


@lowers(aten.randn, aten.randn_like)
def randn(b: Builder, *_: Any, **options: Any) -> Array:
    _require_default_generator(b, options)
    radius, angle = _uniform_pair(b, b.shape)
    return sqrt(log(1 - radius) * -2) * apply("cos", angle * (2 * math.pi))


@lowers(aten.normal_functional)
def normal(b: Builder, x: Array, mean: Operand = 0, deviation: Operand = 1, *, generator: Any = None) -> Array:
    """Eager fills a tensor with gaps in another way than a dense one, so these draws go into one with gaps too."""
    if generator is not None or internals.is_row_major(b.given[0]):
        raise Unsupported("a draw from PyTorch's generator")
    strides = tuple(ix.mul(stride, 2) for stride in b.result_strides)
    return b.draw("aten.normal_.default", x.dtype, x.shape, strides, mean, deviation)


@lowers(aten.native_dropout)
def dropout(b: Builder, x: Array, p: Operand, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, as_array(True, torch.bool)
    if not isinstance(p, int | float) or not x.dtype.is_floating_point:
        raise Unsupported("a draw from PyTorch's generator")
    if b.options.numerics == "eager" and not b.target.eager.fused_dropout:
        keep = b.draw("aten.bernoulli_.float", torch.bool, x.shape, b.result_strides, 1 - p)
        # Here eager multiplies by a scaled mask of the input's dtype, so the scale is rounded.
        return x.widen() * keep.to(x.widen().dtype) * as_array(1 / (1 - p) if p < 1 else 0, x.dtype).widen(), keep
    keep = b.store(_uniform_pair(b, x.shape)[0] >= p)
    return x.widen() * keep.to(x.widen().dtype) * (1 / (1 - p) if p < 1 else 0), keep
