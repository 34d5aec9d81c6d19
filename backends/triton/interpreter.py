"""Triton's interpreter, made exact, strict about memory, and free of global state.

Triton runs a kernel by calling its language's builtins with a *semantic*, which checks types and broadcasts, and which
hands each instruction to a *builder*. The interpreter is a builder over NumPy. Its stock entry point patches Triton's
modules for the length of a launch. We bind the same builtins to a builder of our own instead, and give them to the
kernel file in place of its imports, so nothing is patched, and real compiles can go on in other threads.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from refcompiler.backends.triton import compat, numerics
from refcompiler.backends.triton.compat import tl
from refcompiler.backends.triton.numerics import Array
from refcompiler.ir.errors import DeviceError

_PARTS = compat.interpreter_parts()
_Handle = _PARTS.handle
_NUMPY_DTYPES = {
    "int1": np.dtype(bool),
    "bf16": np.dtype(np.uint16),
    **dict.fromkeys(numerics.FLOAT8_FORMATS, np.dtype(np.uint8)),
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_ADDRESS = np.dtype(np.uint64)


def _numpy_dtype(dtype: Any) -> np.dtype:
    return _NUMPY_DTYPES.get(dtype.name, _ADDRESS)


class Memory:
    """The stretches of memory that a launch may touch. Any other access is an error, where a GPU might let it pass."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        self._spans = spans
        self._arrays: dict[tuple[int, int, np.dtype], Array] = {}

    def locate(self, addresses: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """An array over the memory that holds the addresses, and their positions in it."""
        low, high = int(addresses.min()), int(addresses.max()) + dtype.itemsize
        for start, end in self._spans:
            if start <= low and high <= end:
                start += (low - start) % dtype.itemsize
                if (start, end, dtype) not in self._arrays:
                    shape = ((end - start) // dtype.itemsize,)
                    layout = {"data": (start, False), "shape": shape, "typestr": dtype.str, "version": 3}
                    self._arrays[start, end, dtype] = np.asarray(SimpleNamespace(__array_interface__=layout))
                shift = dtype.itemsize.bit_length() - 1
                return self._arrays[start, end, dtype], (addresses.view(np.int64) - start) >> shift
        raise DeviceError("an emulated kernel reached outside its tensors, which is a fault in refcompiler")


class _Running(threading.local):
    program: int
    memory: Memory


running = _Running()


class _Builder(_PARTS.builder):  # type: ignore[name-defined]
    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def create_get_program_id(self, axis: int) -> Any:
        return _Handle(np.array([running.program], np.int32), tl.int32)

    def create_splat(self, block_type: Any, scalar: Any) -> Any:
        data = np.empty(tuple(block_type.shape), scalar.data.dtype)
        data[...] = scalar.data
        return _Handle(data, scalar.dtype.scalar)

    def cast_impl(self, source: Any, target: Any) -> Any:
        data = numerics.from_bfloat16(source.data) if source.dtype.is_bf16() else source.data
        if target.scalar.is_bf16():
            return _Handle(numerics.to_bfloat16(data.astype(np.float32)), target.scalar)
        return _Handle(data.astype(_numpy_dtype(target.scalar)), target.scalar)

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        """Triton asks this for float8 alone."""
        if source.dtype.is_fp8():
            return _Handle(numerics.from_float8(source.data, source.dtype.name), target.scalar)
        return _Handle(numerics.to_float8(source.data, target.scalar.name), target.scalar)

    def create_ashr(self, value: Any, count: Any) -> Any:
        return _Handle(value.data >> count.data, value.dtype)

    def create_int_to_ptr(self, address: Any, pointer_type: Any) -> Any:
        return _Handle(address.data.view(_ADDRESS), pointer_type)

    def create_dot(self, a: Any, b: Any, sums: Any, precision: Any, *hints: Any) -> Any:
        left, right = (self.cast_impl(x, tl.float32).data for x in (a, b))
        if precision.name == "TF32":  # matrix units ignore the last 13 bits
            left, right = ((x.view(np.int32) & -0x2000).view(np.float32) for x in (left, right))
        return type(sums)(left @ right + sums.data, sums.dtype.scalar)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return _Handle(numerics.fma(x.data, y.data, z.data), z.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        element = pointers.get_element_ty()
        dtype = _numpy_dtype(element)
        # Masked lanes are undefined on a GPU. All bits set, which is NaN or -1, shows if one is used.
        data = (
            np.full(pointers.data.shape, -1, f"i{dtype.itemsize}").view(dtype) if other is None else other.data.copy()
        )
        if (addresses := pointers.data[mask.data]).size:
            array, positions = running.memory.locate(addresses, dtype)
            data[mask.data] = array[positions]
        return _Handle(data, element)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
        if (addresses := pointers.data[mask.data]).size:
            array, positions = running.memory.locate(addresses, value.data.dtype)
            array[positions] = value.data[mask.data]

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *ordering: Any) -> Any:
        """Our kernels never use an atomic's result, so the operand stands in for it."""
        if (addresses := pointers.data[mask.data]).size:
            array, positions = running.memory.locate(addresses, value.data.dtype)
            operands = value.data[mask.data]
            if value.dtype.is_bf16():
                _add_bfloat16_at(array, positions, operands)
            else:
                ufunc = {"ADD": np.add, "MIN": np.minimum, "MAX": np.maximum}[operation.name[-3:]]
                ufunc.at(array, positions, operands)
        return _Handle(value.data, value.dtype)


def _add_bfloat16_at(array: Array, positions: Array, operands: Array) -> None:
    while positions.size:
        targets, first = np.unique(positions, return_index=True)
        total = numerics.from_bfloat16(array[targets]) + numerics.from_bfloat16(operands[first])
        array[targets] = numerics.to_bfloat16(total)
        positions, operands = np.delete(positions, first), np.delete(operands, first)


class Block(tl.tensor):
    """A Triton tensor whose operators run on our builder."""

    def __init__(self, handle: Any, type: Any) -> None:
        super().__init__(handle, type)
        if handle is not None:  # a store has no result
            # Triton's IR has no unsigned types, so the builder cannot know a result's signedness.
            data, dtype = handle.data, _numpy_dtype(self.dtype)
            self.handle = _Handle(data if data.dtype == dtype else data.view(dtype), self.dtype)

    def __index__(self) -> int:
        return int(self.handle.data.item())

    def __bool__(self) -> bool:
        # Some releases of Triton ask this of a whole block, to learn whether an argument was given.
        return self.handle.data.size != 1 or bool(self.handle.data.item())


class _Semantic(_PARTS.semantic):  # type: ignore[name-defined]
    tensor = Block


_SEMANTIC = _Semantic(_Builder())


def _bound_builtins(namespace: Any) -> dict[str, Callable[..., Any]]:
    def bind(builtin: Callable[..., Any]) -> Callable[..., Any]:
        def bound(*args: Any, _semantic: object = None, **kwargs: Any) -> Any:
            result = builtin(*args, _semantic=_SEMANTIC, **kwargs)
            return Block(result.handle, result.type) if type(result) is tl.tensor else result

        return bound

    return {name: bind(member) for name, member in vars(namespace).items() if _PARTS.is_builtin(member)}


for _name, _method in _bound_builtins(tl.tensor).items():
    setattr(Block, _name, _method)


def _block(data: Array, dtype: Any) -> Block:
    return Block(_Handle(data, dtype), tl.block_type(dtype, list(data.shape)))


def scalar(value: float, kind: str) -> Block:
    """An argument, given Triton's name of its type. A pointer's value is its address."""
    dtype = _argument_type(kind)
    return Block(_Handle(np.array([value], _numpy_dtype(dtype)), dtype), dtype)


@functools.cache
def _argument_type(kind: str) -> Any:
    if kind.startswith("*"):
        return tl.pointer_type(_argument_type(kind[1:]))
    return tl.dtype({"i": "int", "u": "uint"}.get(kind[0], kind[0]) + kind[1:])


# The stock reductions and scans call a combiner once for each element. These call it on whole blocks, log2(n) times.


def _combine(function: Callable[..., Any], a: list[Array], b: list[Array], like: Sequence[Block]) -> list[Array]:
    result = function(*(_block(data, block.dtype) for side in (a, b) for data, block in zip(side, like, strict=True)))
    return [block.handle.data for block in (result if isinstance(result, tuple) else (result,))]


def _like(arrays: list[Array], original: Any) -> Any:
    if isinstance(original, tuple):
        return tuple(_block(data, block.dtype) for data, block in zip(arrays, original, strict=True))
    return _block(arrays[0], original.dtype)


def _reduce(state: Any, axis: int, function: Callable[..., Any], keep_dims: bool) -> Any:
    assert keep_dims
    blocks = state if isinstance(state, tuple) else (state,)
    parts = [block.handle.data for block in blocks]
    while parts[0].shape[axis] > 1:
        left, right = zip(*(np.split(part, 2, axis) for part in parts), strict=True)
        parts = _combine(function, list(left), list(right), blocks)
    return _like(parts, state)


def _sum(block: Block, axis: int | None = None, keep_dims: bool = False) -> Block:
    """In a tree, as threads add. NumPy would take any axis but the last in order, with a far larger error."""
    data, axis = (block.handle.data.ravel(), 0) if axis is None else (block.handle.data, axis)
    while data.shape[axis] > 1:
        data = np.add(*np.split(data, 2, axis))
    data = data if keep_dims else data.squeeze(axis)
    return _block(data, block.dtype) if data.ndim else Block(_Handle(data.reshape(1), block.dtype), block.dtype)


def _scan(state: Any, axis: int, function: Callable[..., Any]) -> Any:
    assert axis == 1
    blocks = state if isinstance(state, tuple) else (state,)
    parts = [block.handle.data.copy() for block in blocks]
    rows, length = parts[0].shape
    # Each round joins neighbouring runs, by combining the end of the left one into all of the right one.
    for run in (1 << level for level in range(length.bit_length() - 1)):
        pairs = [part.reshape(-1, 2, run) for part in parts]
        ends = [np.broadcast_to(pair[:, 0, -1:], (rows * length // (2 * run), run)) for pair in pairs]
        for pair, joined in zip(pairs, _combine(function, ends, [pair[:, 1] for pair in pairs], blocks), strict=True):
            pair[:, 1] = joined
    return _like(parts, state)


def _library_function(function: Callable[..., Array]) -> Callable[..., Block]:
    def apply(*args: Block) -> Block:
        if len(args) == 2:
            args = _SEMANTIC.broadcast_impl_value(*args)
        return Block(_Handle(function(*(arg.handle.data for arg in args)), args[0].dtype), args[0].type)

    return apply


def _range(*bounds: Any) -> Iterator[Block]:
    is_wide = any(isinstance(bound, Block) and bound.dtype == tl.int64 for bound in bounds)
    return (scalar(value, "i64" if is_wide else "i32") for value in range(*bounds))


_LANGUAGE = SimpleNamespace(
    **vars(tl)
    | _bound_builtins(tl)
    | {"reduce": _reduce, "sum": _sum, "associative_scan": _scan, "multiple_of": lambda block, hint: block}
)
_LIBDEVICE = SimpleNamespace(**{name: _library_function(function) for name, function in numerics.MATH_LIBRARY.items()})
# Serves all three imports of a kernel file.
_TRITON = SimpleNamespace(jit=lambda function: function, language=_LANGUAGE, libdevice=_LIBDEVICE)
_BUILTINS = {**vars(builtins), "range": _range, "__import__": lambda *args: _TRITON}


def load(text: str) -> dict[str, Any]:
    """The functions of a kernel file, ready to be called with `running` set."""
    return compat.execute(text, {"__builtins__": _BUILTINS})
