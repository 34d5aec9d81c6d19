"""Arrays: the tensor-like handles in which lowerings are written.

An array is a shape and an expression for its element [i0, i1, ...]. Arithmetic broadcasts and builds a larger
expression; it emits no step. It never promotes either, except that a number takes the dtype of the array beside it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import OPS, compute_dtype
from refcompiler.ir.program import Ref, own_indices

Operand = Any  # an Array, a Python number, an index, or a float symbol


class ShapeError(ValueError):
    """An array cannot take the shape that was asked for."""


_assumed: ContextVar[set[Index]] = ContextVar("assumed")


@contextlib.contextmanager
def assumptions() -> Iterator[set[Index]]:
    """Collects the differences between symbolic sizes that `expand` and `reshape` take to be 0, for a later check."""
    token = _assumed.set(set())
    try:
        yield _assumed.get()
    finally:
        _assumed.reset(token)


def may_be_equal(a: Index, b: Index) -> bool:
    if a == b or type(gap := ix.sub(a, b)) is int:
        return a == b or gap == 0
    _assumed.get(set()).add(gap)
    return True


def _binary(name: str, swap: bool = False) -> Callable[[Array, Operand], Array]:
    return lambda a, b: apply(name, b, a) if swap else apply(name, a, b)


@dataclass(frozen=True, eq=False)
class Array:
    shape: Shape
    expr: ex.Expr

    @classmethod
    def of(cls, value: ex.Value) -> Array:
        return cls(value.shape, ex.Load(value, own_indices(value.shape)))

    @classmethod
    def viewing(cls, ref: Ref) -> Array:
        return cls(ref.shape, ex.Load(ref.value, ref.at))

    @property
    def dtype(self) -> torch.dtype:
        return self.expr.dtype

    @property
    def load(self) -> ex.Load:
        assert isinstance(self.expr, ex.Load), "it is neither stored nor a view"
        return self.expr

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Index:
        return ix.mul(*self.shape)

    def dim(self, dim: int) -> int:
        """Counted from the start. As in PyTorch, an array of rank 0 takes 0 and -1."""
        if not -(rank := max(self.rank, 1)) <= dim < rank:
            raise ShapeError(f"shape {list(self.shape)} has no dimension {dim}")
        return dim % rank

    def dims(self, dims: int | Iterable[int]) -> list[int]:
        """Distinct dimensions, counted from the start."""
        found = [self.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
        if len(set(found)) < len(found):
            raise ShapeError(f"a dimension is repeated in {dims}")
        return found if self.rank else []

    def to(self, dtype: torch.dtype) -> Array:
        return Array(self.shape, ex.cast(self.expr, dtype))

    def widen(self) -> Array:
        """fp16 and bf16 as float32, ready for arithmetic."""
        return self.to(compute_dtype(self.dtype))

    def rounded(self, dtype: torch.dtype) -> Array:
        """Rounded to `dtype` and widened again, as happens to an intermediate in some of eager's kernels."""
        return self.to(dtype).widen()

    def reindex(self, shape: Sequence[Index], indices: Iterable[Index]) -> Array:
        """The array of that shape whose element [i0, i1, ...] is self[indices]."""
        shape = tuple(shape)
        mapping = {axis: i for axis, i in ex.at_indices(indices).items() if axis != i}
        element = ex.Rewriter(mapping, shape)(self.expr) if mapping else self.expr
        return Array(shape, ex.keeping_checks(mapping.values(), element))

    def along(self, dim: int, size: Index, index: Index) -> Array:
        """`reindex` in one dimension."""
        shape = replaced(self.shape, dim, size)
        return self.reindex(shape, replaced(own_indices(shape), dim, index))

    def __getitem__(self, key: Any) -> Array:
        """With positions, slices, None and an ellipsis, as for a tensor."""
        items = list(key) if isinstance(key, tuple) else [key]
        if any(isinstance(item, Array | list | bool) for item in items):
            raise TypeError("an array takes positions, slices, None and ...; to index it by data, use b.gather")
        spare = self.rank - sum(item is not None and item is not ... for item in items)
        if spare < 0 or items.count(...) > 1:
            raise ShapeError(f"too many indices for shape {list(self.shape)}")
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [slice(None)] * spare
        shape, at = list[Index](), list[Index]()
        for item in items:
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                start, length, step = _slice_of(item, self.shape[len(at)])
                at.append(start if length == 1 else ix.add(start, ix.mul(ix.axis(len(shape)), step)))
                shape.append(length)
            else:
                size = self.shape[len(at)]
                at.append(from_end(ix.from_operators(item), size))
                if ix.proves_le(size, at[-1]) or ix.proves_le(at[-1], -1):
                    raise ShapeError(f"position {item} is outside a dimension of size {size}")
        return self.reindex(shape, at)

    __iter__ = None  # or Python would index it until that fails

    def expand(self, shape: Sequence[Index]) -> Array:
        if -1 in shape[max(len(shape) - self.rank, 0) :]:
            own_sizes = (-1,) * (len(shape) - self.rank) + self.shape
            shape = [own if size == -1 else size for size, own in zip(shape, own_sizes, strict=False)]
        if tuple(shape) == self.shape:
            return self
        if any(type(size) is int and size < 0 for size in shape):
            raise ShapeError(f"shape {list(shape)} has a negative size")
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        if self.rank > len(shape) or not all(size == 1 or may_be_equal(size, wanted) for size, wanted in pairs):
            raise ShapeError(f"shape {list(self.shape)} does not broadcast to {list(shape)}")
        own = own_indices(tuple(shape))[len(shape) - self.rank :]
        return self.reindex(shape, (0 if size == 1 else i for size, i in zip(self.shape, own, strict=True)))

    def permute(self, order: Sequence[int]) -> Array:
        if len(order := self.dims(order)) != self.rank:
            raise ShapeError(f"{order} is no order of the dimensions of shape {list(self.shape)}")
        shape = tuple(self.shape[dim] for dim in order)
        return self.reindex(shape, (own_indices(shape)[order.index(dim)] for dim in range(self.rank)))

    def placed(self, dims: Sequence[int], rank: int) -> Array:
        """With its dimensions at `dims` of a higher rank, and size 1 in the others."""
        shape = tuple(self.shape[dims.index(dim)] if dim in dims else 1 for dim in range(rank))
        return self.reindex(shape, (own_indices(shape)[dim] for dim in dims))

    def reshape(self, shape: Sequence[Index]) -> Array:
        """Each run of dimensions that holds the same elements on both sides is mapped on its own."""
        shape = tuple(map(ix.from_operators, shape))
        if shape.count(-1) == 1 and (others := ix.mul(-1, *shape)) != 0:
            shape = replaced(shape, shape.index(-1), ix.floordiv(self.numel, others))
        if shape == self.shape:
            return self
        if any(type(size) is int and size < 0 for size in shape) or not may_be_equal(self.numel, ix.mul(*shape)):
            raise ShapeError(f"shape {list(self.shape)} cannot be reshaped to {list(shape)}")
        indices: list[Index] = [0] * self.rank
        old = [dim for dim, size in enumerate(self.shape) if size != 1]
        new = [dim for dim, size in enumerate(shape) if size != 1]
        while old and new and 0 not in shape:
            runs = ((m, n) for m in range(1, len(old) + 1) for n in range(1, len(new) + 1))
            m, n = next(
                (run for run in runs if _size(self.shape, old[: run[0]]) == _size(shape, new[: run[1]])),
                (len(old), len(new)),
            )
            position = ix.flatten(list(map(ix.axis, new[:n])), ix.dense_strides(tuple(shape[d] for d in new[:n])))
            digits = ix.unflatten(position, tuple(self.shape[d] for d in old[:m]), shape)
            for dim, digit in zip(old, digits, strict=False):
                indices[dim] = digit
            old, new = old[m:], new[n:]
        return self.reindex(shape, indices)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul")
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    eq, ne, min, max = _binary("eq"), _binary("ne"), _binary("min"), _binary("max")
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Array:  # type: ignore[override]
        return self.eq(other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Operand) -> Array:  # type: ignore[override]
        return self.ne(other) if _is_operand(other) else NotImplemented

    def __neg__(self) -> Array:
        return apply("neg", self)

    def __abs__(self) -> Array:
        return apply("abs", self)

    def __invert__(self) -> Array:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an array has no truth value while lowering")


def from_end(position: Index, size: Index) -> Index:
    """A position that may count from the end, as in Python."""
    if ix.proves_le(0, position):
        return position
    if ix.proves_le(position, -1):
        return ix.add(position, size)
    return ix.add(position, ix.mul(size, ix.minimum(ix.maximum(ix.mul(position, -1), 0), 1)))


def _slice_of(part: slice, size: Index) -> tuple[Index, Index, Index]:
    """Its start, length and step in a dimension of that size."""
    if type(step := 1 if part.step is None else part.step) is not int or step < 1:
        raise ShapeError(f"the step of a slice must be a positive constant, not {step}")
    start, stop = (
        default if bound is None else ix.minimum(ix.maximum(from_end(ix.from_operators(bound), size), 0), size)
        for bound, default in ((part.start, 0), (part.stop, size))
    )
    return start, ix.maximum(ix.ceildiv(ix.sub(stop, start), step), 0), step


def _is_operand(x: object) -> bool:
    return isinstance(x, Array | int | float) or ix.is_symbolic(x)


def _size(shape: Shape, dims: Iterable[int]) -> Index:
    return ix.mul(*(shape[dim] for dim in dims))


def replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return *items[:position], item, *items[position + 1 :]


def as_array(x: Operand, dtype: torch.dtype) -> Array:
    if isinstance(x, Array):
        return x.to(dtype)
    if ix.is_symbolic(x):
        return Array((), ex.index_value(x) if x.is_integer or not ix.is_symbol(x) else ex.Scalar(x)).to(dtype)
    return Array((), ex.const(x, dtype))


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True)
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def zipped(build: Callable[..., ex.Expr], *arrays: Array) -> Array:
    """Builds one expression from those of several arrays, broadcast together."""
    shape = broadcast_shapes(array.shape for array in arrays)
    return Array(shape, build(*(array.expand(shape).expr for array in arrays)))


def _alike(operands: Sequence[Operand]) -> list[Array]:
    dtype = next(x.dtype for x in operands if isinstance(x, Array))
    return [x if isinstance(x, Array) else as_array(x, dtype) for x in operands]


def apply(name: str, *operands: Operand) -> Array:
    """One of the IR's ops, element by element."""
    if name not in OPS:
        raise ValueError(f"the IR has no op named {name!r}; it has {', '.join(sorted(OPS))}")
    return zipped(lambda *exprs: ex.op(name, *exprs), *_alike(operands))


def where(condition: Array, a: Operand, b: Operand) -> Array:
    return zipped(lambda *exprs: ex.op("where", *exprs), condition, *_alike([a, b]))


def guarded(condition: Array, a: Operand, b: Operand) -> Array:
    """Like `where`, but only the chosen side is evaluated."""
    return zipped(ex.guarded, condition, *_alike([a, b]))


def checked(condition: Array, value: Array, fallback: Operand, fault: ex.Fault) -> Array:
    if condition.expr is ex.TRUE:
        return value
    return zipped(lambda *exprs: ex.Checked(*exprs, fault), condition, *_alike([value, fallback]))  # type: ignore[call-arg]


def tree_sum(terms: Sequence[Array]) -> Array:
    """The expression stays shallow, and few additions wait for one another."""
    middle = len(terms) // 2
    return tree_sum(terms[:middle]) + tree_sum(terms[middle:]) if middle else terms[0]


def index_array(shape: Shape, index: Index, dtype: torch.dtype = torch.int64) -> Array:
    return Array(shape, ex.index_value(index, dtype))


def non_negative(shape: Shape, index: Index) -> Array:
    return Array(shape, ex.non_negative(index, shape))


def in_range(shape: Shape, index: Index, size: Index) -> Array:
    return Array(shape, ex.in_range(index, size, shape))


def within(shape: Shape, at: Iterable[Index], sizes: Iterable[Index]) -> Array:
    """Whether each index is in range of its size."""
    return functools.reduce(Array.__and__, map(functools.partial(in_range, shape), at, sizes), ALWAYS)


def position_dtype(size: Index) -> torch.dtype:
    """The narrowest dtype for positions in range(size). Narrow lanes make wide vectors."""
    return torch.int32 if type(size) is int and size < 2**31 - 1 else torch.int64


ALWAYS = Array((), ex.TRUE)


def _unary(name: str) -> Callable[[Array], Array]:
    return lambda x: apply(name, x)


exp, expm1, log, log1p, sqrt = map(_unary, ("exp", "expm1", "log", "log1p", "sqrt"))
tanh, erf, floor, trunc = map(_unary, ("tanh", "erf", "floor", "trunc"))
