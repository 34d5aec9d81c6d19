"""Reads the expression of one weight as a field of bits in memory, times a scale, plus an offset.

For example:

    (float32(b[8*n + 3] >> 4) - 8) * s[n]      ->      bits 4 to 7 of b[8*n + 3], scale s[n], offset -8 * s[n]
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir.ops import INTEGERS

ONE, ZERO = ex.const(1, torch.float32), ex.const(0, torch.float32)
_FOLDS: dict[str, Callable[..., int]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_FOLDS |= {"and": operator.and_, "min": min, "max": max}


class Field(NamedTuple):
    """The number in `bits` bits of a loaded integer, from bit `shift` up."""

    load: ex.Load
    shift: int
    bits: int
    is_signed: bool

    @property
    def values(self) -> range:
        least = -(1 << self.bits - 1) if self.is_signed else 0
        return range(least, least + (1 << self.bits))


class Weight(NamedTuple):
    """field * scale + offset, where the last two are float32."""

    field: Field
    scale: ex.Expr = ONE
    offset: ex.Expr = ZERO

    def times(self, factor: ex.Expr) -> Weight:
        scale = factor if self.scale is ONE else ex.op("mul", self.scale, factor)
        return Weight(self.field, scale, ZERO if self.offset is ZERO else ex.op("mul", self.offset, factor))

    def plus(self, term: ex.Expr) -> Weight:
        return self._replace(offset=term if self.offset is ZERO else ex.op("add", self.offset, term))


class Folder(ex.Rewriter):
    """Also does the arithmetic on integer constants, so that a shift by `4 * (k % 8)` is known once k is."""

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        match new := super()._rewrite(node):
            case ex.Op(name, (ex.Const(first), ex.Const(second))) if name in _FOLDS and new.dtype in INTEGERS:
                return ex.const(_FOLDS[name](first, second), new.dtype)
        return new


def _values_of_dtype(dtype: torch.dtype) -> range:
    return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)


def _fit(values: range, dtype: torch.dtype) -> bool:
    return values[0] in _values_of_dtype(dtype) and values[-1] in _values_of_dtype(dtype)


def _unwrapped_values(x: ex.Expr) -> range | None:
    """What a cast, a sum or a difference of integers could be if its dtype had no limits."""
    match x:
        case ex.Cast(operand) if operand.dtype in INTEGERS:
            return _values(operand)
        case ex.Op("add" | "sub" as name, (first, second)):
            a, b = _values(first), _values(second)
            return range(a[0] + b[0], a[-1] + b[-1] + 1) if name == "add" else range(a[0] - b[-1], a[-1] - b[0] + 1)
    return None


def _values(x: ex.Expr) -> range:
    """All that an integer expression can be, and perhaps more."""
    match x:
        case ex.Const(int(value)):
            return range(value, value + 1)
        case ex.Op("and", (_, ex.Const(int(mask)))) if mask >= 0:
            return range(mask + 1)
        case ex.Op("xor", (operand, ex.Const(int(mask)))) if mask >= 0 and (given := _values(operand))[0] >= 0:
            return range(1 << max(mask, given[-1]).bit_length())
    if field := field_of(x):
        return field.values
    values = _unwrapped_values(x)
    return values if values is not None and _fit(values, x.dtype) else _values_of_dtype(x.dtype)


def field_of(x: ex.Expr) -> Field | None:
    if x.dtype not in INTEGERS:
        return None
    width, is_signed = 8 * x.dtype.itemsize, x.dtype.is_signed
    match x:
        case ex.Load():
            return Field(x, 0, width, is_signed)
        case ex.Cast(operand) if field := field_of(operand):
            if _fit(field.values, x.dtype):
                return field
            return field._replace(bits=width, is_signed=is_signed) if field.bits >= width else None
        case ex.Op("shr", (ex.Op("shl", (operand, ex.Const(int(up)))), ex.Const(int(down)))):
            if (field := field_of(operand)) and field.bits >= width - up and down >= up:
                return Field(field.load, field.shift + down - up, width - down, is_signed)
        case ex.Op("shr", (operand, ex.Const(int(down)))) if (field := field_of(operand)) and down < field.bits:
            return field._replace(shift=field.shift + down, bits=field.bits - down)
        case ex.Op("and", (operand, ex.Const(int(mask)))) if mask > 0 and mask & (mask + 1) == 0:
            if (field := field_of(operand)) and (mask.bit_length() <= field.bits or not field.is_signed):
                return field._replace(bits=min(mask.bit_length(), field.bits), is_signed=False)
    return None


def weight_of(x: ex.Expr, tensor: ex.Value) -> Weight | None:
    """The field is one of `tensor`, which the scale and the offset must not read."""
    if field := field_of(x):
        return Weight(field) if field.load.value is tensor else None
    reading = [k for k, operand in enumerate(x.operands) if any(load.value is tensor for load in ex.loads([operand]))]
    if len(reading) != 1 or (weight := weight_of(x.operands[reading[0]], tensor)) is None:
        return None
    if x.dtype in INTEGERS:
        match x:
            case ex.Op("xor", (operand, ex.Const(top))) if field_of(operand) and not weight.field.is_signed:
                # With its top bit flipped, an unsigned number is the signed one plus the value of that bit.
                is_top = top == 1 << weight.field.bits - 1
                return Weight(weight.field._replace(is_signed=True), ONE, ex.const(top, ONE.dtype)) if is_top else None
        if (values := _unwrapped_values(x)) is None or not _fit(values, x.dtype):
            return None
    elif x.dtype != torch.float32:
        return None
    if isinstance(x, ex.Cast):
        return weight
    if not isinstance(x, ex.Op) or x.name == "where":
        return None
    others = [ex.cast(operand, torch.float32) for k, operand in enumerate(x.args) if k != reading[0]]
    match x.name, reading[0]:
        case "add", _:
            return weight.plus(others[0])
        case "sub", 0:
            return weight.plus(ex.op("neg", others[0]))
        case "sub", 1:
            return weight.times(ex.const(-1, torch.float32)).plus(others[0])
        case "mul", _:
            return weight.times(others[0])
        case "div", 0:
            return weight.times(ex.op("div", ONE, others[0]))
        case "fma", 0 | 1:
            return weight.times(others[0]).plus(others[1])
    return None
