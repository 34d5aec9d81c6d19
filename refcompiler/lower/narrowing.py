"""Does int64 arithmetic on positions in int32, wherever the ranges of its operands prove that nothing can wrap.

    abs(int64(i) - int64(j)) < 256      ->      abs(i - j) < 256           int64(i) * 1103515245 stays as it is

A vector holds twice as many int32 lanes, and few processors can multiply or divide int64 ones.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Shape
from refcompiler.ir.ops import OPS

_INT32 = torch.iinfo(torch.int32)


class _Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(abs(self.low), abs(self.high))

    @property
    def fits(self) -> bool:
        return _INT32.min <= self.low and self.high <= _INT32.max


def _range_of_result(name: str, operands: list[_Range]) -> _Range | None:
    """What an op can give when nothing wraps, or None if that is not known."""
    x, y = operands[0], operands[-1]
    match name:
        case "add":
            return _Range(x.low + y.low, x.high + y.high)
        case "sub":
            return _Range(x.low - y.high, x.high - y.low)
        case "mul":
            corners = [left * right for left in x for right in y]
            return _Range(min(corners), max(corners))
        case "neg":
            return _Range(-x.high, -x.low)
        case "abs":
            return _Range(0, x.magnitude)
        case "min" | "max" | "where":
            return _Range(min(x.low, y.low), max(x.high, y.high))
        case "idiv" if y.low == y.high > 0:
            return _Range(x.low // y.low, -(-x.high // y.low))
        case "irem" if y.low > 0:
            return _Range(0 if x.low >= 0 else 1 - y.high, y.high - 1)
        case "and" | "or" | "xor" if x.low >= 0 and y.low >= 0:
            return _Range(0, (1 << max(x.high, y.high).bit_length()) - 1)
    return None


class Narrowed(ex.Rewriter):
    """For expressions over that shape. Each keeps its dtype and its value."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._shape = shape
        self._ranges: dict[ex.Expr, _Range] = {}  # of the int32 ops made here

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        node = super()._rewrite(node)
        if isinstance(node, ex.Cast) and node.dtype.is_floating_point and (narrow := self._as_int32(node.operand)):
            return ex.cast(narrow, node.dtype)
        if not isinstance(node, ex.Op):
            return node
        condition, numbers = (node.args[:1], node.args[1:]) if node.name == "where" else ((), node.args)
        operands = [narrow for x in numbers if (narrow := self._as_int32(x))]
        if len(operands) < len(numbers):
            return node
        if OPS[node.name].compares:
            return ex.op(node.name, *operands)
        result = _range_of_result(node.name, [self._range_of(x) for x in operands])
        if result is None or not result.fits:
            return node
        narrow = ex.op(node.name, *condition, *operands)
        self._ranges[narrow] = result
        return ex.cast(narrow, torch.int64)

    def _as_int32(self, x: ex.Expr) -> ex.Expr | None:
        """The int32 expression that equals an int64 one, if it plainly has one."""
        match x:
            case ex.Const(value, torch.int64) if _INT32.min <= value <= _INT32.max:
                return ex.const(value, torch.int32)
            case ex.Cast(operand, torch.int64) if operand.dtype == torch.int32:
                return operand
        return None

    def _range_of(self, x: ex.Expr) -> _Range:
        if isinstance(x, ex.Const):
            return _Range(int(x.value), int(x.value))
        if isinstance(x, ex.IndexValue):
            low, high = ix.bounds(x.index, self._shape)
            return _Range(low if type(low) is int else _INT32.min, high if type(high) is int else _INT32.max)
        return self._ranges.get(x, _Range(_INT32.min, _INT32.max))
