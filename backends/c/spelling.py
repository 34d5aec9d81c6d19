"""How dtypes, constants, casts and ops are written in C, for scalars and for vectors of one width."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from refcompiler.backends.c import vector_math
from refcompiler.ir.ops import FLOAT8S, HALVES

# dtype: (its name in helpers, its type in memory, its type in a register)
_TYPES = {
    torch.bool: ("bool", "u8", "i32"),
    torch.uint8: ("u8", "u8", "i32"),
    **dict.fromkeys(FLOAT8S, ("u8", "u8", "i32")),
    torch.int8: ("i8", "i8", "i32"),
    torch.int16: ("i16", "i16", "i32"),
    torch.int32: ("i32", "i32", "i32"),
    torch.int64: ("i64", "i64", "i64"),
    torch.float16: ("f16", "u16", "f32"),
    torch.bfloat16: ("bf16", "u16", "f32"),
    torch.float32: ("f32", "f32", "f32"),
    torch.float64: ("f64", "f64", "f64"),
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "idiv": "/", "irem": "%", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_MAY_OVERFLOW = {"add", "sub", "mul", "neg", "abs", "shl", "not"}
_C_NAMES = {"abs": "fabs", "round": "rint"}


def memory_type(dtype: torch.dtype) -> str:
    return _TYPES[dtype][1]


def register_type(dtype: torch.dtype) -> str:
    return _TYPES[dtype][2]


def from_memory(dtype: torch.dtype, element: str) -> str:
    if dtype == torch.bool:
        return f"({element} != 0)"
    return f"get_{_TYPES[dtype][0]}({element})" if dtype in HALVES else element


def to_memory(dtype: torch.dtype, scalar: str) -> str:
    return f"put_{_TYPES[dtype][0]}({scalar})" if dtype in HALVES else scalar


def constant(value: float, dtype: torch.dtype) -> str:
    register = register_type(dtype)
    if not dtype.is_floating_point:
        least = value == -(2 ** (int(register[1:]) - 1))
        text = f"{int(value) + least}{'ll' if register == 'i64' else ''}{' - 1' if least else ''}"
    elif not math.isfinite(value):
        text = ("(f64)" if register == "f64" else "") + (
            "NAN" if value != value else "INFINITY" if value > 0 else "-INFINITY"
        )
    else:
        text = repr(value) if register == "f64" else repr(float(f"{value:.9g}")) + "f"
    return f"({text})" if text[0] in "-(" else text


def is_approximated(name: str, dtype: torch.dtype) -> bool:
    """Whether an op is one of our own polynomials, which take a vector even where the operand is a scalar."""
    return name in vector_math.INLINE.get(register_type(dtype), ())


class Spelling:
    """With `width` 0, it writes scalars. A scalar bool is 0 or 1, and a lane of a vector bool is 0 or -1."""

    def __init__(self, width: int, kernel_width: int) -> None:
        self.width, self._kernel_width = width, kernel_width

    def type(self, dtype: torch.dtype) -> str:
        return register_type(dtype) + (f"x{self.width}" if self.width else "")

    def in_memory(self, dtype: torch.dtype) -> str:
        """The suffix of the helpers that load and store."""
        return f"{_TYPES[dtype][0]}x{self.width}"

    def splat(self, dtype: torch.dtype, scalar: str) -> str:
        return f"splat_{self.type(dtype)}({'-' if dtype == torch.bool else ''}{scalar})"

    def _convert(self, x: str, source: torch.dtype, target: torch.dtype) -> str:
        if register_type(source) == register_type(target):
            return x
        return f"__builtin_convertvector({x}, {self.type(target)})" if self.width else f"({self.type(target)}){x}"

    def _wrap(self, x: str, dtype: torch.dtype) -> str:
        """Narrow integers live in 32 bits, and are cut back to size after whatever may overflow."""
        if dtype == torch.uint8:
            return f"({x}) & 255"
        half = 1 << 8 * dtype.itemsize - 1
        return f"((({x}) + {half}) & {2 * half - 1}) - {half}" if dtype in (torch.int8, torch.int16) else x

    def _compare(self, text: str, dtype: torch.dtype) -> str:
        return f"__builtin_convertvector({text}, i32x{self.width})" if self.width and dtype.itemsize == 8 else text

    def cast(self, x: str, source: torch.dtype, target: torch.dtype) -> str:
        if target == torch.bool:
            return self._compare(f"{x} != 0", source)
        if target in HALVES:
            return f"round_{self.in_memory(target) if self.width else _TYPES[target][0]}({x})"
        if source == torch.bool:
            return self._convert(f"({x} & 1)" if self.width else x, source, target)
        return self._wrap(self._convert(x, source, target), target)

    def bitcast(self, x: str, source: torch.dtype, target: torch.dtype) -> str:
        if source.itemsize == 1:
            return x
        return f"({self.type(target)}){x}" if self.width else f"bits_{register_type(source)}({x})"

    def op(self, name: str, dtype: torch.dtype, args: Sequence[str]) -> str:
        """`dtype` is that of the last operand."""
        text = self._op(name, dtype, args)
        return self._wrap(text, dtype) if name in _MAY_OVERFLOW else text

    def _op(self, name: str, dtype: torch.dtype, args: Sequence[str]) -> str:
        a, b, register = args[0], args[-1], register_type(dtype)
        if name in _INFIX:
            return f"{a} {_INFIX[name]} {b}"
        if name in _COMPARISONS:
            return self._compare(f"{a} {_COMPARISONS[name]} {b}", dtype)
        if name in ("neg", "not"):
            return ("-" if name == "neg" else "!" if dtype == torch.bool and not self.width else "~") + a
        if name == "rsqrt":
            return f"1 / {self._op('sqrt', dtype, args)}"
        if name == "where":
            return f"select_{self.type(dtype)}({', '.join(args)})" if self.width else f"{a} ? {args[1]} : {b}"
        if self.width or vector_math.is_imported(name, register):
            return f"{name}_{self.type(dtype)}({', '.join(args)})"
        if is_approximated(name, dtype):
            # A scalar takes the vector's path, so that a value is the same wherever it is computed.
            vector = f"{register}x{self._kernel_width}"
            return f"{name}_{vector}(splat_{vector}({a}))[0]"
        if name in ("min", "max"):
            return f"{a} {'<=' if name == 'min' else '>='} {b} || {a} != {a} ? {a} : {b}"
        if name == "abs" and not dtype.is_floating_point:
            return f"{a} < 0 ? -{a} : {a}"
        return f"__builtin_{_C_NAMES.get(name, name)}{'f' if register == 'f32' else ''}({', '.join(args)})"
