"""Scalar expressions: what one iteration of a loop computes. They are typed and interned, so equality is identity."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy
import torch

from refcompiler.ir import index as ix
from refcompiler.ir.errors import Fault
from refcompiler.ir.index import Index, Indirect, Shape, Symbol
from refcompiler.ir.ops import FLOAT8S, OPS


class _Interning(type):
    _table: ClassVar[weakref.WeakValueDictionary[tuple[object, ...], Any]] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # A float is keyed on its text, because 0.0 == -0.0 and nan != nan.
        key = (cls, repr(fields[0]), *fields[1:]) if type(fields[0]) is float else (cls, *fields)
        if (node := cls._table.get(key)) is None:
            vars(node := super().__call__(*fields))["fields"] = fields
            node = cls._table.setdefault(key, node)
        return node


class Interned(metaclass=_Interning):
    """A frozen record, built from positional arguments, of which only one copy exists."""

    fields: tuple[Any, ...]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self.fields


@dataclass(frozen=True, eq=False, repr=False)
class Value(Interned):
    """A tensor, written once. Where it lives, and whether it lives anywhere, is for the scheduler to say."""

    name: str
    dtype: torch.dtype
    shape: Shape
    device: torch.device

    def __repr__(self) -> str:
        return self.name

    def derived(self, role: str, shape: Shape | None = None, dtype: torch.dtype | None = None) -> Value:
        """A temporary that a pass makes for this value. No name of the user's, or from lowering, equals its."""
        return Value(f"{self.name}__{role}", dtype or self.dtype, self.shape if shape is None else shape, self.device)

    @cached_property
    def numel(self) -> Index:
        return ix.mul(*self.shape)


class Expr(Interned):
    dtype: torch.dtype

    @cached_property
    def operands(self) -> tuple[Expr, ...]:
        return self.args if isinstance(self, Op) else tuple(x for x in self.fields if isinstance(x, Expr))

    @property
    def indices(self) -> Shape:
        return (
            self.at if isinstance(self, Load) else (self.index,) if isinstance(self, IndexValue | NonNegative) else ()
        )

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The operands, and the expressions that indices read from data."""
        return self.operands + indirect_exprs(self.indices)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The axes and run-time scalars that this depends on."""
        return frozenset().union(*(e.symbols for e in self.operands), *map(ix.symbols, self.indices))

    @cached_property
    def depth(self) -> int:
        """The nodes on the longest path from this one down to a leaf."""
        return 1 + max((child.depth for child in self.children), default=0)

    def __repr__(self) -> str:
        from refcompiler.ir.printer import format_expr

        return format_expr(self)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    value: bool | int | float
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Expr):
    """A float64 that the host passes in. Integers from the host are index values."""

    symbol: Symbol
    dtype = torch.float64

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset({self.symbol})


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """A kernel's local variable. Programs have none."""

    name: str
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Expr):
    """An index used as a number: int64, or int32 where it is known to fit."""

    index: Index
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class NonNegative(Expr):
    """index >= 0. Conditions on positions have a node of their own so that loop ranges can settle them."""

    index: Index
    dtype = torch.bool


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """One element of a value: one index for each dimension in a program, and one address in a kernel."""

    value: Value
    at: Shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Op(Expr):
    """One of `ops.OPS`."""

    name: str
    args: tuple[Expr, ...]

    @cached_property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return torch.bool if OPS[self.name].compares else self.args[-1].dtype


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Expr):
    """A conversion, as `Tensor.to` does it. fp16, bf16 and float8 convert to and from float32 only."""

    operand: Expr
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Bitcast(Expr):
    """The same bits as another dtype: between int32 and float32, or int64 and float64."""

    operand: Expr
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Guarded(Expr):
    """A lazy choice. Loads and checks in the branch not taken must not happen: their indices may be out of range."""

    condition: Expr
    value: Expr
    otherwise: Expr

    @cached_property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Checked(Expr):
    """`value` where the condition holds. Elsewhere it reports the fault and gives `fallback`, which is safe to use."""

    condition: Expr
    value: Expr
    fallback: Expr
    fault: Fault

    @cached_property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value.dtype


TRUE, FALSE = Const(True, torch.bool), Const(False, torch.bool)


# Constructors. They fold only what is exact: x + 0.0 is not x when x is -0.0.


def const(value: bool | int | float, dtype: torch.dtype) -> Const:
    """The constant nearest to `value` in `dtype`. Integers wrap."""
    if dtype == torch.bool:
        return Const(bool(value), dtype)
    if dtype.is_floating_point:
        return Const(_round_float(float(value), dtype), dtype)
    info = torch.iinfo(dtype)
    return Const((int(value) - info.min) % (1 << info.bits) + info.min, dtype)


def _round_float(value: float, dtype: torch.dtype) -> float:
    # With numpy, because torch's own conversions would be traced if a fake tensor mode is active.
    if dtype == torch.float64 or value != value:
        return value
    with numpy.errstate(over="ignore"):
        single = numpy.float32(value)
        if dtype == torch.bfloat16:
            bits = int(single.view(numpy.uint32))
            single = numpy.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(numpy.float32)
        return float(numpy.float16(single) if dtype == torch.float16 else single)


def index_value(index: Index, dtype: torch.dtype = torch.int64) -> Expr:
    return const(index, dtype) if type(index) is int else IndexValue(index, dtype)


def as_index(x: Expr) -> Index:
    """Undoes `index_value`."""
    assert isinstance(x, Const | IndexValue)
    return x.value if isinstance(x, Const) else x.index


def non_negative(index: Index, extents: Shape = ()) -> Expr:
    if ix.proves_le(0, index, extents):
        return TRUE
    return FALSE if ix.proves_le(index, -1, extents) else NonNegative(index)


def in_range(index: Index, size: Index, extents: Shape = ()) -> Expr:
    return op("and", non_negative(index, extents), non_negative(ix.sub(ix.add(size, -1), index), extents))


def op(name: str, *args: Expr) -> Expr:
    first, last = args[0], args[-1]
    if name == "where" and (isinstance(first, Const) or args[1] is last):
        return last if first is FALSE else args[1]
    if name in ("and", "or") and first.dtype == torch.bool:
        absorbing, neutral = (FALSE, TRUE) if name == "and" else (TRUE, FALSE)
        if absorbing in args:
            return absorbing
        if neutral in args or first is last:
            return last if first is neutral else first
    if name == "not" and first in (TRUE, FALSE):
        return TRUE if first is FALSE else FALSE
    if name in ("mul", "div") and isinstance(last, Const) and last.value == 1:
        return first
    if OPS[name].compares and isinstance(first, Const) and isinstance(last, Const):
        return Const(getattr(first.value, f"__{name}__")(last.value), torch.bool)
    return Op(name, args)


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    halves = (torch.float16, torch.bfloat16)
    if x.dtype == dtype:
        return x
    if isinstance(x, Const) and dtype not in FLOAT8S and (dtype.is_floating_point or not x.dtype.is_floating_point):
        return const(x.value, dtype)
    if isinstance(x, Cast) and x.operand.dtype == dtype and _widens(dtype, x.dtype):
        return x.operand
    if (
        x.dtype in halves
        and isinstance(x, Cast)
        and isinstance(x.operand, Cast)
        and x.operand.operand.dtype.itemsize == 1
    ):
        return cast(x.operand, dtype)  # a half holds any byte exactly
    if (x.dtype in halves or dtype in halves) and torch.float32 not in (x.dtype, dtype):
        return cast(cast(x, torch.float32), dtype)
    return Cast(x, dtype)


def unwidened(x: Expr) -> Expr:
    """What it is a cast of, if that is a narrower type."""
    return x.operand if isinstance(x, Cast) and x.operand.dtype.itemsize < x.dtype.itemsize else x


def _widens(narrow: torch.dtype, wide: torch.dtype) -> bool:
    same_kind = narrow.is_floating_point == wide.is_floating_point
    return narrow == torch.bool or (same_kind and narrow.itemsize < wide.itemsize)


def guarded(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const) or value is otherwise:
        return otherwise if condition is FALSE else value
    return Guarded(condition, value, otherwise)


# Traversal


def indirect_exprs(indices: Iterable[Index]) -> tuple[Expr, ...]:
    return tuple(leaf.expr for index in indices for leaf in ix.leaves(index) if isinstance(leaf, Indirect))


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each node under the roots, once, parents first."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack.extend(reversed(node.children))


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


def conjuncts(condition: Expr, holds: bool = True) -> Iterator[tuple[Expr, bool]]:
    """What follows if a condition holds, or fails: each of its parts once, with whether that part holds."""
    seen: set[tuple[Expr, bool]] = set()
    stack = [(condition, holds)]
    while stack:
        if (claim := stack.pop()) in seen:
            continue
        seen.add(claim)
        part, is_true = claim
        if isinstance(part, Op) and part.name == "not":
            stack.append((part.args[0], not is_true))
        elif isinstance(part, Op) and part.name == ("and" if is_true else "or"):
            stack.extend((operand, is_true) for operand in reversed(part.args))
        else:
            yield claim


def lazy(roots: Iterable[Expr]) -> set[Expr]:
    """The nodes that some choice may leave unevaluated."""
    return set(walk(side for node in walk(roots) if isinstance(node, Guarded) for side in node.operands[1:]))


def keeping_checks(indices: Iterable[Index], element: Expr) -> Expr:
    """What was read at those indices. A bad one is still a fault if the element is the same wherever it points."""
    if read := indirect_exprs(indices):
        kept = set(walk([element]))
        for position in read:
            if position not in kept and any(isinstance(node, Checked) for node in walk([position])):
                element = Checked(op("le", const(0, position.dtype), position), element, element, Fault.INDEX)
    return element


class Rewriter:
    """Rebuilds expressions with atoms replaced, visiting each node once.

    `extents` are those of the axes after replacement. `on_load` gets each load with its new indices, and returns
    what stands in its place. A node that is `known` is replaced as it says there.
    """

    def __init__(
        self,
        mapping: Mapping[Symbol, Index] | None = None,
        extents: Shape = (),
        on_load: Callable[[Value, Shape], Expr] = Load,
        known: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._mapping, self._extents, self._on_load = dict(mapping or {}), extents, on_load
        self.known = dict(known or {})

    def index(self, index: Index) -> Index:
        for leaf in ix.leaves(index):
            if isinstance(leaf, Indirect) and leaf not in self._mapping:
                data = self(leaf.expr)
                self._mapping[leaf] = data.value if isinstance(data, Const) else Indirect(data, leaf.bound)
        return ix.substitute(index, self._mapping, self._extents)

    def __call__(self, node: Expr) -> Expr:
        if (result := self.known.get(node)) is None:
            result = self.known[node] = self._rewrite(node)
        return result

    def _rewrite(self, node: Expr) -> Expr:
        match node:
            case Op():
                return op(node.name, *map(self, node.args))
            case Load():
                at = tuple(map(self.index, node.at))
                return keeping_checks(at, self._on_load(node.value, at))
            case Cast(x, dtype) | Bitcast(x, dtype):
                return (cast if isinstance(node, Cast) else Bitcast)(self(x), dtype)
            case IndexValue(index, dtype):
                return index_value(self.index(index), dtype)
            case NonNegative(index):
                return non_negative(self.index(index), self._extents)
            case Guarded(condition, value, otherwise) if isinstance(self(condition), Const):
                return self(value if self(condition) is TRUE else otherwise)
            case Guarded():
                return guarded(*map(self, node.operands))
            case Checked():
                condition, value, fallback = map(self, node.operands)
                return value if condition is TRUE else Checked(condition, value, fallback, node.fault)
        return node


def at_indices(indices: Iterable[Index]) -> dict[Symbol, Index]:
    """The mapping that replaces axis k with the k-th index."""
    return {ix.axis(k): index for k, index in enumerate(indices)}
