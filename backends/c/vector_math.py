"""Imports the functions that math.h has no formula for, from glibc's libmvec or from the SLEEF inside PyTorch.

A kernel calls each through a pointer that is set when its library loads. So a build needs no header and no linker
flag, and what is cached runs with either library, or with neither: then the C library is called for each lane.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import platform
import re
from pathlib import Path

import torch

_UNARY = "exp2 expm1 log log2 log10 log1p erf erfc lgamma sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
_ARITY = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(("pow", "atan2", "hypot", "nextafter"), 2)
# What math.h computes in line, which is faster than any call.
INLINE = {"f32": {"exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos"}, "f64": {"exp"}}
# libmvec misses log10 of some powers of ten, and programs go on to round that.
_SLEEF_ONLY = {("log10", "f64")}
_USE = re.compile(rf"\b({'|'.join(_ARITY)})_(f32|f64)(?:x(\d+))?\(")


def is_imported(name: str, register: str) -> bool:
    return name in _ARITY and name not in INLINE.get(register, _ARITY)


def declarations(kernels: str) -> list[str]:
    """Defines what some kernels call: `tan_f32` for a scalar, and `tan_f32x8` for a vector."""
    uses = sorted({use for use in _USE.findall(kernels) if is_imported(*use[:2])})
    lines = []
    for (name, register), group in itertools.groupby(uses, key=lambda use: use[:2]):
        arity, in_libm = _ARITY[name], name + "f" * (register == "f32")
        lines.append(f"IMPORT{arity}({name}, {register}, {in_libm})")
        lines += [f"IN_LANES{arity}({name}, {register}, {lanes})" for _, _, lanes in group if lanes]
    return lines


@functools.cache
def pytorch_library() -> ctypes.CDLL:
    """Raises OSError or StopIteration if this PyTorch is laid out in another way."""
    return ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"))))


@functools.cache
def address(name: str, register: str, vector_bytes: int) -> int | None:
    """The function that takes whole registers. libmvec's come first, because they are up to four times as fast."""
    is_single = register == "f32"
    lanes = vector_bytes // (4 if is_single else 8)
    processor = {16: "b", 32: "d", 64: "e"}[vector_bytes] if platform.machine() == "x86_64" else "n"
    if (name, register) not in _SLEEF_ONLY:
        with contextlib.suppress(OSError, AttributeError):
            symbol = f"_ZGV{processor}N{lanes}{'v' * _ARITY[name]}_{name}{'f' * is_single}"
            return ctypes.cast(getattr(ctypes.CDLL("libmvec.so.1"), symbol), ctypes.c_void_p).value
    accuracy = {"erfc": "_u15", "hypot": "_u05", "nextafter": ""}.get(name, "_u10")
    with contextlib.suppress(OSError, AttributeError, StopIteration):
        symbol = f"Sleef_{name}{'f' if is_single else 'd'}{lanes}{accuracy}"
        return ctypes.cast(getattr(pytorch_library(), symbol), ctypes.c_void_p).value
    return None


def bind(library: ctypes.CDLL, vector_bytes: int) -> None:
    for name, register in itertools.product(_ARITY, INLINE):
        with contextlib.suppress(ValueError):  # no kernel here calls it
            pointer = ctypes.c_void_p.in_dll(library, f"refcompiler_{name}_{register}")
            pointer.value = address(name, register, vector_bytes) or pointer.value
