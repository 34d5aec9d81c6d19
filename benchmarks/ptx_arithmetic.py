"""The arithmetic instructions of PTX, on NumPy arrays of 64-bit registers.

Integers are exact. Floats are close enough to choose a branch of the math library, or a pixel to read.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Bits = Any  # an array of uint64, with a register of each thread

_TYPE = re.compile(r"pred|[bus]\d+(x2)?|b?f\d+(x2)?|e\dm\dx2|tf32")
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    "nan": lambda x, y: np.isnan(x + y),
    "num": lambda x, y: ~np.isnan(x + y),
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ON_ANY_NUMBER: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "mad": lambda x, y, z: x * y + z,
    "fma": lambda x, y, z: x * y + z,
}
_ON_FLOATS = _ON_ANY_NUMBER | {
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "copysign": lambda x, y: np.copysign(y, x),
}
_ON_INTEGERS = _ON_ANY_NUMBER | {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cvta": lambda x: x,
    "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,  # both truncate
}


@functools.cache
def width_of(kind: str) -> int:
    """The bits of one element of a type, in PTX's or Triton's spelling."""
    return int(found[0]) if (found := re.search(r"\d+", kind)) else 1


def low_bits(x: Bits, bits: int) -> Bits:
    return x.view(np.uint64) & np.uint64((1 << bits) - 1)


def _is_float(kind: str) -> bool:
    return "f" in kind


def _to_numbers(x: Bits, kind: str) -> Any:
    """Of a pair of halves, the first."""
    bits = width_of(kind)
    if kind.startswith("bf16"):
        return _to_numbers(x << np.uint64(16), "f32")
    if _is_float(kind):
        return x.astype(f"u{bits // 8}").view(f"f{bits // 8}").astype(np.float64)
    return (x << np.uint64(64 - bits)).view(np.int64) >> 64 - bits if kind[0] == "s" else low_bits(x, bits)


def from_floats(x: Any, kind: str) -> Bits:
    """A pair of halves gets the same number twice."""
    if kind.endswith("x2"):
        return from_floats(x, kind[:-2]) * np.uint64(0x10001)
    if kind == "bf16":
        return from_floats(x, "f32") >> np.uint64(16)
    size = width_of(kind) // 8
    return x.astype(f"f{size}").view(f"u{size}").astype(np.uint64)


def compute(opcode: Sequence[str], operands: Sequence[Bits]) -> Bits:
    """An instruction that it does not know gives zero: a matrix product, say, or a conversion to float8."""
    name, kinds = opcode[0], [part for part in opcode[1:] if _TYPE.fullmatch(part)]
    if not operands or not kinds or any(kind[0] == "e" for kind in kinds):
        return np.uint64(0)
    kind = kinds[-1]
    if name == "selp":
        return np.where(operands[2] != 0, operands[0], operands[1])
    if name == "setp":
        holds = _COMPARISONS[opcode[1].removesuffix("u")](*(_to_numbers(x, kind) for x in operands[:2]))
        return holds.astype(np.uint64)
    if name == "cvt":
        return _convert(opcode, operands[-1], kind, kinds[0])
    if _is_float(kind):
        numbers = [_to_numbers(x, kind) for x in operands]
        result = _ON_FLOATS[name](*numbers) if name in _ON_FLOATS else np.zeros_like(numbers[0])
        return from_floats(np.clip(result, 0, 1) if "sat" in opcode else result, kind)
    return low_bits(_on_integers(opcode, operands, kind), width_of(kind) * (2 if "wide" in opcode else 1))


def _convert(opcode: Sequence[str], x: Bits, source: str, target: str) -> Bits:
    number = _to_numbers(x, source)
    if rounding := _ROUNDINGS.get(opcode[1]):
        number = rounding(number)
    if _is_float(target):
        return from_floats(np.clip(number, 0, 1) if "sat" in opcode else number, target)
    return number.astype(np.int64).view(np.uint64)


def _on_integers(opcode: Sequence[str], operands: Sequence[Bits], kind: str) -> Any:
    name, bits = opcode[0], width_of(kind)
    x, *others = (_to_numbers(operand, kind) for operand in operands)
    if name in ("mul", "mad"):
        if "hi" in opcode:  # in Python's own integers, which have room for 128 bits
            product = ((x.astype(object) * others[0].astype(object) >> bits) % (1 << 64)).astype(np.uint64)
        else:
            product = (x * others[0]).view(np.uint64)
        return product + operands[2] if name == "mad" else product
    if name in ("shl", "shr"):
        count = low_bits(operands[1], 32).astype(x.dtype)
        return x << count if name == "shl" else x >> count
    if name == "shf":  # shifts a pair of registers
        pair, count = others[0] << np.uint64(32) | x, others[1] % np.uint64(32)
        return pair << count >> np.uint64(32) if opcode[1] == "l" else pair >> count
    if name == "bfe":
        return _to_numbers(operands[0] >> operands[1], f"{kind[0]}{int(operands[2][0])}")
    if name == "bfi":
        field = ((np.uint64(1) << operands[3]) - np.uint64(1)) << operands[2]
        return others[0] & ~field | x << operands[2] & field
    if name == "prmt":
        return _permute_bytes(others[0] << np.uint64(32) | x, others[1])
    return _ON_INTEGERS[name](x, *others) if name in _ON_INTEGERS else np.zeros_like(x)


def _permute_bytes(pair: Bits, selectors: Bits) -> Bits:
    """Each nibble picks one of the eight bytes or, if its top bit is set, fills a byte with that one's sign."""
    result = np.zeros_like(pair)
    for place in range(4):
        nibble = selectors >> np.uint64(4 * place)
        byte = low_bits(pair >> low_bits(nibble, 3) * np.uint64(8), 8)
        byte = np.where(nibble & np.uint64(8), (byte >> np.uint64(7)) * np.uint64(255), byte)
        result |= byte << np.uint64(8 * place)
    return result
