"""Lowerings for complex arithmetic, as pairs of reals.

    z = x * y      ->      z_real[i0]      = x_parts[i0, 0] * y_parts[i0, 0] - x_parts[i0, 1] * y_parts[i0, 1]
                           z_imag[i0]      = ...
                           z_parts[i0, i1] = the one or the other
                           z               = call view_as_complex(z_parts)

Further arithmetic reads the two halves. So the last two steps are dead unless the library or the caller needs `z`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, Operand, apply, as_array, exp, where
from refcompiler.lower import library, registry
from refcompiler.lower.builder import Builder, Parts
from refcompiler.lower.joining import concatenate
from refcompiler.lower.reductions import count, dims_of
from refcompiler.lower.registry import Lowering, Unsupported, aten
from refcompiler.lower.views import select_at

_REASON = "a view between complex and real numbers"
_LOWERINGS: dict[Any, Lowering] = {}

# Ops that do to each half what they do to real numbers, by which of their arguments hold the numbers.
_BY_HALVES = {
    (0,): """
        _to_copy clone cat stack flip roll repeat tril triu sum cumsum trace neg index index_select gather embedding
        slice_backward select_backward diagonal_backward diag_embed unfold_backward
    """,
    (0, 1): "slice_scatter select_scatter diagonal_scatter copy",
    (0, 2): "constant_pad_nd masked_fill",
    (1, 2): "where",
    (): "zeros zeros_like new_zeros",
}


@dataclass(frozen=True)
class Pair:
    real: Array
    imag: Array

    def each(self, function: Callable[[Array], Array]) -> Pair:
        return Pair(function(self.real), function(self.imag))

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Pair) -> Pair:
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        return Pair(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Pair) -> Pair:
        """Smith's method, as in eager: no step squares the divisor."""
        (a, b), (c, d) = (self.real, self.imag), (other.real, other.imag)
        is_wide = abs(c) >= abs(d)
        large, small = where(is_wide, c, d), where(is_wide, d, c)
        ratio = small / large
        scale = 1 / (large + small * ratio)
        real = where(is_wide, a + b * ratio, a * ratio + b) * scale
        imag = where(is_wide, b - a * ratio, b * ratio - a) * scale
        by_zero = c.eq(0) & d.eq(0)
        return Pair(where(by_zero, a / abs(c), real), where(by_zero, b / abs(d), imag))

    def __abs__(self) -> Array:
        return apply("hypot", self.real, self.imag)


def find(op: Any, given: Sequence[torch.Tensor], traced: Any) -> Lowering | None:
    """The op's lowering for complex tensors, if it has one and they are that. The library gets empty ones."""
    lowering = _LOWERINGS.get(op) or _LOWERINGS.get(getattr(op, "overloadpacket", None))
    if lowering is None or not isinstance(traced, torch.Tensor):
        return None
    dtypes = {x.dtype for x in (*given, traced) if x.is_complex()}
    is_empty = any(type(size) is int and size == 0 for x in (*given, traced) for size in x.shape)
    return lowering if dtypes and torch.complex32 not in dtypes and not is_empty else None


def is_readable(x: torch.Tensor) -> bool:
    return library.is_plain(x) or (x.is_conj() and x.layout == torch.strided and not x.is_neg() and not x.is_meta)


def with_pairs(b: Builder, arguments: Any) -> Any:
    """An op's arguments, with a Pair for each complex tensor."""

    def pair(x: Any) -> Any:
        if not isinstance(x, Array) or not x.dtype.is_complex:
            return x
        parts = _parts(b, x)
        return Pair(_viewed(b, parts.real, x), _viewed(b, parts.imag, x))

    return pg.map_tree(pair, arguments)


def _viewed(b: Builder, half: Array, x: Array) -> Array:
    """A half of a value, under the view that `x` is of that value."""
    return half.reindex(x.shape, x.load.at) if x.load.value in b.strides else half


def _doubled(strides: ix.Shape) -> ix.Shape:
    return *(ix.mul(stride, 2) for stride in strides), 1


def _note(b: Builder, value: ex.Value, both: Array) -> Parts:
    real, imag = (select_at(both, both.rank - 1, k) for k in range(2))
    b.parts[value] = Parts(real, imag, both, len(b.steps))
    return b.parts[value]


def _host_view(b: Builder, op: str, source: pg.Ref, result: ex.Value) -> Array:
    b.emit(pg.Extern(pg.Operator(f"aten.{op}.default"), (source,), {}, result, _REASON, aliases=True, optional=True))
    return Array.of(result)


def _parts(b: Builder, x: Array) -> Parts:
    if (value := x.load.value) in b.parts:
        return b.parts[value]
    if value not in b.strides:
        raise Unsupported(library.NOT_PLAIN)
    both = b.new_value(value.dtype.to_real(), (*value.shape, 2), _doubled(b.strides[value]))
    return _note(b, value, _host_view(b, "view_as_real", b.ref(Array.of(value)), both))


def _stored(b: Builder, z: Pair) -> Array:
    if not library.is_plain(b.traced[0]):
        raise Unsupported(library.NOT_PLAIN)
    shape, strides, dtype = b.shape, b.result_strides, b.dtype.to_real()
    z = z.each(lambda x: (x.reshape(shape) if x.rank > len(shape) else x.expand(shape)).to(dtype))
    columns = [half.placed(range(len(shape)), len(shape) + 1) for half in (z.real, z.imag)]
    both = b.store(concatenate(columns, len(shape)), _doubled(strides))
    z, value = z.each(lambda x: b.store(x, strides)), b.new_value(b.dtype, shape, strides)
    result = _host_view(b, "view_as_complex", b.ref(both), value)
    b.parts[value] = Parts(z.real, z.imag, both, len(b.steps))
    return result


def _pair(b: Builder, x: Pair | Operand) -> Pair:
    """An operand, promoted. A real one gets zeros for its other half, which take part in the arithmetic as in eager."""
    dtype = next(t.dtype for t in (*b.traced, *b.given) if t.is_complex()).to_real()
    if isinstance(x, Pair | complex):
        return Pair(as_array(x.real, dtype), as_array(x.imag, dtype))
    real = as_array(x, dtype)
    return Pair(real, as_array(0, dtype).expand(real.shape))


def _lowers(*ops: Any, operands: int = 1) -> Callable[[registry.F], registry.F]:
    """Registers a function whose first arguments after the builder are promoted, and which may return a Pair."""

    def register(function: registry.F) -> registry.F:
        def lowering(b: Builder, *args: Any, **kwargs: Any) -> Array:
            result = function(b, *(_pair(b, x) for x in args[:operands]), *args[operands:], **kwargs)
            return _stored(b, result) if isinstance(result, Pair) else result

        _LOWERINGS.update(dict.fromkeys(ops, Lowering(lowering, is_view=False, takes_empty=False)))
        return function

    return register


# Views


def _first_argument(b: Builder, x: Array) -> pg.Ref:
    if x.load.value not in b.strides:
        raise Unsupported(library.NOT_PLAIN)
    return b.ref(x, b.sizes.shape(b.given[0].stride()))


def _view_as_complex(b: Builder, x: Array) -> Array:
    result = _host_view(b, "view_as_complex", _first_argument(b, x), b.new_value(b.dtype, b.shape, b.result_strides))
    _note(b, result.load.value, x)
    return result


def _view_as_real(b: Builder, z: Array) -> Array:
    if z.load.value not in b.parts or (both := b.parts[z.load.value].both) is None:
        raise Unsupported(_REASON)
    return both.reindex(b.shape, [*z.load.at, ix.axis(z.rank)])


def _conjugate(b: Builder, z: Array) -> Array:
    """The result has a flag set in place of a changed sign, so only its halves can be read."""
    if not isinstance(z, Array):  # the derivative of an in-place product takes the conjugate of a Python number
        raise Unsupported("its argument is a number")
    pair = with_pairs(b, z)
    result = _host_view(b, "_conj", _first_argument(b, z), library.describe(b, b.traced[0], b.origin.node)[0])
    b.parts[result.load.value] = Parts(pair.real, -pair.imag, None, len(b.steps))
    return result


_VIEWS = {aten.view_as_complex: _view_as_complex, aten.view_as_real: _view_as_real, aten._conj: _conjugate}
_LOWERINGS.update({op: Lowering(view, is_view=True, takes_empty=False) for op, view in _VIEWS.items()})
VIEWS = tuple(_VIEWS)


# Moves and sums


def _by_halves(op: Any, places: Sequence[int], b: Builder, *args: Any, **kwargs: Any) -> Pair:
    if not b.dtype.is_complex:
        raise Unsupported("it drops an imaginary part")
    lowering = next(filter(None, map(registry.find, (op, *(getattr(op, name) for name in op.overloads())))))
    pairs = [pg.map_tree(functools.partial(_pair, b), x) if k in places else x for k, x in enumerate(args)]
    traced, dtype = b.traced, b.dtype.to_real()
    b.traced = [internals.retrace(torch.empty_like, (traced[0],), {"dtype": dtype})]

    def half(name: str) -> Array:
        halves = pg.map_tree(lambda x: getattr(x, name) if isinstance(x, Pair) else x, pairs)
        return lowering.function(b, *halves, **kwargs)

    try:
        return Pair(half("real"), half("imag"))
    finally:
        b.traced = traced


for _places, _names in _BY_HALVES.items():
    for _op in (getattr(aten, name) for name in _names.split()):
        _lowers(_op, operands=0)(functools.partial(_by_halves, _op, _places))


@_lowers(aten.mean)
def mean(b: Builder, z: Pair, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Pair:
    if not b.dtype.is_complex:
        raise Unsupported("it drops an imaginary part")
    dims = dims_of(z.real, dims)
    return z.each(lambda x: b.reduce("sum", x, dims)) / _pair(b, count(z.real, dims))


# Arithmetic


@_lowers(aten.add, operands=2)
def add(b: Builder, x: Pair, y: Pair, alpha: Operand = 1) -> Pair:
    return x + _pair(b, alpha) * y


@_lowers(aten.sub, operands=2)
def sub(b: Builder, x: Pair, y: Pair, alpha: Operand = 1) -> Pair:
    return x + _pair(b, -alpha) * y


_lowers(aten.rsub, operands=2)(lambda b, x, y, alpha=1: sub(b, y, x, alpha))
_lowers(aten.mul, operands=2)(lambda b, x, y: x * y)
_lowers(aten.div.Tensor, aten.div.Scalar, operands=2)(lambda b, x, y: x / y)
_lowers(aten.reciprocal)(lambda b, z: _pair(b, 1) / z)
_lowers(aten.abs)(lambda b, z: abs(z))
_lowers(aten.angle)(lambda b, z: apply("atan2", z.imag, z.real))
_lowers(aten.conj_physical, aten._conj_physical)(lambda b, z: Pair(z.real, -z.imag))
_lowers(aten.sgn)(lambda b, z: z.each(lambda x: where(abs(z).eq(0), 0, x / abs(z))))
_lowers(aten.complex, operands=0)(lambda b, real, imag: Pair(real, imag))
_lowers(aten.polar, operands=0)(lambda b, r, angle: Pair(r * apply("cos", angle), r * apply("sin", angle)))


@_lowers(aten.pow.Tensor_Scalar)
def power(b: Builder, z: Pair, exponent: Operand) -> Pair:
    if exponent not in (1, 2, 3):
        raise Unsupported("a complex power other than a square or a cube")
    return functools.reduce(Pair.__mul__, [z] * int(exponent.real))


@_lowers(aten.exp)
def exponential(b: Builder, z: Pair) -> Pair:
    """In two factors where one would overflow, and with C's special values."""
    x, y = z.real, z.imag
    is_large = x > math.floor(math.log(torch.finfo(x.dtype).max))
    first = exp(where(is_large, x * 0.5, x))
    real, imag = (apply(name, y) * first * where(is_large, first, 1) for name in ("cos", "sin"))
    is_lost = abs(x).eq(math.inf) & ~(abs(y) < math.inf)
    return Pair(where(is_lost, first, real), where(y.eq(0), y, where(is_lost & (x < 0), 0, imag)))


def _equal(b: Builder, x: Pair, y: Pair) -> Array:
    if len({t.dtype.to_real() for t in b.given}) > 1:
        raise Unsupported("it compares numbers of two precisions")
    return x.real.eq(y.real) & x.imag.eq(y.imag)


_lowers(aten.eq, operands=2)(_equal)
_lowers(aten.ne, operands=2)(lambda b, x, y: ~_equal(b, x, y))
