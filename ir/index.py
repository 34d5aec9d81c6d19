"""The index algebra: integer expressions over loop axes and sizes, in sympy, kept in one normal form.

An index is a Python int, or a sympy polynomial whose variables are *atoms*: symbols, floor divisions, remainders,
minima, maxima, and integers read from data. sympy's own simplifier is far too slow for a compile path and knows
nothing of loop ranges, so arithmetic goes through the memoized functions here. Equal normal forms mean equal values.

    >>> i0, i1 = axes(2)
    >>> floordiv(add(mul(i0, 8), i1), 8, extents=(4, 8))
    i0

`extents` always means that axis k runs over range(extents[k]). Divisors are positive, and no loop changes them.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy

from refcompiler.ir.memo import memoized

Index: TypeAlias = Any  # int | sympy.Expr; sympy has no type information
Atom: TypeAlias = Any
Symbol: TypeAlias = Any
Shape: TypeAlias = tuple[Index, ...]
_Polynomial: TypeAlias = dict[tuple[Atom, ...], int]

UNKNOWN_SIZE_HINT = 1024


# Atoms


class _Opaque(sympy.Expr):
    is_integer = True
    is_commutative = True
    is_number = False

    def _sympystr(self, printer: object) -> str:
        return render(self)


class FloorDiv(_Opaque):
    """args[0] // args[1], rounding down as Python does."""


class Mod(_Opaque):
    """args[0] % args[1], never negative."""


class Min(_Opaque):
    """The smaller of two indices."""


class Max(_Opaque):
    """The larger of two indices."""


class Indirect(_Opaque):
    """An integer computed from data. `expr` is an int64 expression that lies in range(bound)."""

    __slots__ = ("bound", "expr", "serial")
    _serials = itertools.count()

    def __new__(cls, expr: Any, bound: Index) -> Indirect:
        atom = sympy.Expr.__new__(cls)
        atom.expr, atom.bound, atom.serial = expr, bound, next(cls._serials)
        return atom

    def _hashable_content(self) -> tuple[int, Index]:
        return id(self.expr), sympy.sympify(self.bound)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[Any, Index]]:
        return Indirect, (self.expr, self.bound)


def operands(atom: Atom) -> tuple[Index, ...]:
    return tuple(int(a) if a.is_Integer else a for a in atom.args)


@functools.cache
def axis(number: int) -> Symbol:
    return sympy.Symbol(f"i{number}", integer=True, nonnegative=True)


def axes(count: int, start: int = 0) -> tuple[Symbol, ...]:
    return tuple(axis(k) for k in range(start, start + count))


@memoized
def axis_number(atom: Atom) -> int | None:
    return (
        int(atom.name[1:]) if type(atom) is sympy.Symbol and atom.name[0] == "i" and atom.name[1:].isdigit() else None
    )


def size_symbol(name: str, minimum: int | None = None) -> Symbol:
    """An integer known at run time. The names i0, i1, ... belong to axes."""
    if minimum is None or minimum < 0:
        return sympy.Symbol(name, integer=True)
    return sympy.Symbol(name, integer=True, **{"positive" if minimum else "nonnegative": True})


def host_symbol(name: str) -> Symbol:
    """A Python value known at run time that is no index: a float, or an object that only library calls take."""
    return sympy.Symbol(name)


def is_symbolic(x: object) -> bool:
    return isinstance(x, sympy.Expr)


def is_symbol(x: object) -> bool:
    return type(x) is sympy.Symbol


# The normal form


@memoized
def _order(atom: Atom) -> tuple[int, int, str]:
    number = axis_number(atom)
    if number is not None:
        return 1, number, ""
    if isinstance(atom, Indirect):
        return 3, atom.serial, ""
    return (2 if varies(atom) else 0), 0, render(atom)


@memoized
def _polynomial(x: Index) -> _Polynomial:
    if isinstance(x, int) or x.is_Integer:
        return {(): int(x)} if x else {}
    if x.is_Add:
        return _sum(_polynomial(term) for term in x.args)
    if x.is_Mul:
        return functools.reduce(_product, map(_polynomial, x.args))
    if x.is_Pow:
        return functools.reduce(_product, [_polynomial(x.base)] * int(x.exp))
    if is_symbol(x) or isinstance(x, _Opaque):
        return {(x,): 1}
    raise TypeError(f"indices are integers, and {x} is not one")


def _sum(polynomials: Iterable[_Polynomial]) -> _Polynomial:
    total: _Polynomial = {}
    for polynomial in polynomials:
        for monomial, factor in polynomial.items():
            total[monomial] = total.get(monomial, 0) + factor
    return {monomial: factor for monomial, factor in total.items() if factor}


def _product(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    return _sum({tuple(sorted(m + n, key=_order)): f * g} for m, f in a.items() for n, g in b.items())


def _term_order(term: tuple[tuple[Atom, ...], int]) -> tuple[bool, bool, list[tuple[int, int, str]]]:
    monomial = term[0]
    return not monomial, not any(map(varies, monomial)), [_order(atom) for atom in reversed(monomial)]


def _index(polynomial: _Polynomial) -> Index:
    if not any(polynomial):
        return polynomial.get((), 0)
    return _to_sympy(frozenset(polynomial.items()))


@memoized
def _to_sympy(terms: frozenset[tuple[tuple[Atom, ...], int]]) -> Index:
    # The terms are in normal form already, and letting sympy evaluate them again costs twenty times as much.
    products = [
        sympy.Mul(*([factor] if factor != 1 or not monomial else []), *monomial, evaluate=False)
        for monomial, factor in sorted(terms, key=_term_order)
    ]
    return sympy.Add(*products, evaluate=False)


def normalize(x: Index) -> Index:
    """The normal form of an index that was built with sympy's own operators."""
    return x if type(x) is int else _index(_polynomial(x))


# Arithmetic


def from_operators(x: Index) -> Index:
    """What Python's own + - * // and % made of some sizes, in our form."""
    if type(x) is int or is_symbol(x) or isinstance(x, _Opaque):
        return x
    if isinstance(x, sympy.floor):
        return floordiv(*map(from_operators, x.args[0].as_numer_denom()))
    if isinstance(x, sympy.Add | sympy.Mul | sympy.Mod):
        return {sympy.Add: add, sympy.Mul: mul, sympy.Mod: mod}[x.func](*map(from_operators, x.args))
    return mul(*[from_operators(x.base)] * x.exp) if isinstance(x, sympy.Pow) else operator.index(x)


def add(*xs: Index) -> Index:
    return sum(xs) if all(type(x) is int for x in xs) else _add(xs)


@memoized
def _add(xs: Shape) -> Index:
    return _index(_sum(map(_polynomial, xs)))


def mul(*xs: Index) -> Index:
    return math.prod(xs) if all(type(x) is int for x in xs) else _mul(xs)


@memoized
def _mul(xs: Shape) -> Index:
    return _index(functools.reduce(_product, map(_polynomial, xs)))


def sub(a: Index, b: Index) -> Index:
    return add(a, mul(b, -1))


def exact_div(a: Index, b: Index) -> Index | None:
    """a / b where that is an index for all values of the symbols, and otherwise None."""
    if type(a) is int and type(b) is int:
        return a // b if b and a % b == 0 else None
    return _long_division(a, b)


@memoized
def _long_division(a: Index, b: Index) -> Index | None:
    def leading(polynomial: _Polynomial) -> tuple[Atom, ...]:
        return max(polynomial, key=lambda monomial: (len(monomial), [_order(atom) for atom in reversed(monomial)]))

    rest, divisor, quotient = _polynomial(a), _polynomial(b), {}
    if not divisor:
        return None
    lead = leading(divisor)
    while rest:
        top = leading(rest)
        left = list(top)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        factor, remainder = divmod(rest[top], divisor[lead])
        if remainder:
            return None
        quotient[tuple(left)] = factor
        rest = _sum([rest, _product({tuple(left): -factor}, divisor)])
    return _index(quotient)


def _quotient_and_rest(x: Index, divisor: Index) -> tuple[Index, Index]:
    """Writes x as quotient * divisor + rest, moving whole terms only."""
    terms, constant = linear(x)
    pieces = list(terms.items())
    if exact_div(constant, divisor) is not None:
        pieces.append((1, constant))
    else:
        pieces += [(1, _index({monomial: factor})) for monomial, factor in _polynomial(constant).items()]
    quotient: Index = 0
    for atom, coefficient in pieces:
        if atom == 1 and type(coefficient) is int and type(divisor) is int:
            quotient = add(quotient, coefficient // divisor)
        elif (part := exact_div(coefficient, divisor)) is not None:
            quotient = add(quotient, mul(atom, part))
    return quotient, sub(x, mul(quotient, divisor))


def _low_digit(x: Index, divisor: Index, extents: Shape) -> tuple[Index, Index, Index] | None:
    """Finds x = high * base + low, with low in range(base) and base a proper factor of the divisor."""
    for coefficient in linear(x)[0].values():
        both_static = type(coefficient) is int and type(divisor) is int
        base = math.gcd(coefficient, divisor) if both_static else coefficient
        if base not in (1, divisor) and proves_le(1, base) and exact_div(divisor, base) is not None:
            high, low = _quotient_and_rest(x, base)
            if proves_within(low, base, extents):
                return high, base, low
    return None


def floordiv(x: Index, divisor: Index, extents: Shape = ()) -> Index:
    if type(x) is int and type(divisor) is int:
        return x // divisor
    return x if divisor == 1 else _floordiv(x, divisor, extents)


@memoized
def _floordiv(x: Index, divisor: Index, extents: Shape) -> Index:
    quotient, rest = _quotient_and_rest(x, divisor)
    if rest == 0 or proves_within(rest, divisor, extents):
        return quotient
    if proves_within(add(rest, divisor), divisor, extents):
        return add(quotient, -1)
    if digit := _low_digit(rest, divisor, extents):
        return add(quotient, floordiv(digit[0], exact_div(divisor, digit[1]), extents))
    if isinstance(rest, FloorDiv):
        inner, first = operands(rest)
        return add(quotient, floordiv(inner, mul(first, divisor), extents))
    if isinstance(rest, Mod) and (period := exact_div(operands(rest)[1], divisor)) is not None:
        return add(quotient, mod(floordiv(operands(rest)[0], divisor, extents), period, extents))
    return add(quotient, FloorDiv(sympy.sympify(rest), sympy.sympify(divisor)))


def ceildiv(x: Index, divisor: Index) -> Index:
    return floordiv(add(x, divisor, -1), divisor)


def mod(x: Index, modulus: Index, extents: Shape = ()) -> Index:
    if type(x) is int and type(modulus) is int:
        return x % modulus
    return 0 if modulus == 1 else _mod(x, modulus, extents)


@memoized
def _mod(x: Index, modulus: Index, extents: Shape) -> Index:
    rest = _quotient_and_rest(x, modulus)[1]
    if rest == 0 or proves_within(rest, modulus, extents):
        return rest
    if proves_within(add(rest, modulus), modulus, extents):
        return add(rest, modulus)
    if digit := _low_digit(rest, modulus, extents):
        high, base, low = digit
        return add(mul(mod(high, exact_div(modulus, base), extents), base), low)
    if isinstance(rest, Mod) and exact_div(operands(rest)[1], modulus) is not None:
        return mod(operands(rest)[0], modulus, extents)
    return Mod(sympy.sympify(rest), sympy.sympify(modulus))


def minimum(a: Index, b: Index, extents: Shape = ()) -> Index:
    if proves_le(a, b, extents):
        return a
    return b if proves_le(b, a, extents) else Min(sympy.sympify(a), sympy.sympify(b))


def maximum(a: Index, b: Index, extents: Shape = ()) -> Index:
    if proves_le(b, a, extents):
        return a
    return b if proves_le(a, b, extents) else Max(sympy.sympify(a), sympy.sympify(b))


_REBUILD: dict[type, Callable[[Index, Index, Shape], Index]] = {
    FloorDiv: floordiv,
    Mod: mod,
    Min: minimum,
    Max: maximum,
}


def substitute(x: Index, mapping: Mapping[Atom, Index], extents: Shape = ()) -> Index:
    """Replaces atoms, all at once, and simplifies. `extents` are those of the result's axes."""
    if type(x) is int:
        return x
    return _substitute(x, tuple((atom, mapping[atom]) for atom in leaves(x) if atom in mapping), extents)


@memoized
def _substitute(x: Index, pairs: tuple[tuple[Atom, Index], ...], extents: Shape) -> Index:
    mapping = dict(pairs)

    def replace(atom: Atom) -> Index:
        if type(atom) not in _REBUILD:
            return mapping.get(atom, atom)
        a, b = (substitute(operand, mapping, extents) for operand in operands(atom))
        return _REBUILD[type(atom)](a, b, extents)

    terms = (mul(factor, *map(replace, monomial)) for monomial, factor in _polynomial(x).items())
    return _recombine(add(*terms), extents)


@memoized
def _recombine(x: Index, extents: Shape) -> Index:
    """Joins neighbouring digits of one number: (y // m) * m + y % m is y."""
    terms = linear(x)[0]
    for atom, coefficient in terms.items():
        if not isinstance(atom, Mod):
            continue
        number, base = operands(atom)
        high, weight = floordiv(number, base, extents), mul(coefficient, base)
        candidates = [(high, number)]
        for other in terms:
            if isinstance(other, Mod) and other != atom and terms[other] == weight:
                period = operands(other)[1]
                candidates.append((mod(high, period, extents), mod(number, mul(base, period), extents)))
        for digit, joined in candidates:
            parts = linear(digit)[0]
            if parts and all(terms.get(part) == mul(factor, weight) for part, factor in parts.items()):
                shorter = add(x, mul(coefficient, sub(sub(joined, atom), mul(digit, base))))
                if _complexity(shorter) < _complexity(x):
                    return _recombine(shorter, extents)
    return x


def _complexity(x: Index) -> int:
    return sum(type(atom) in _REBUILD for atom in atoms(x))


def flatten(indices: Sequence[Index], strides: Sequence[Index], extents: Shape = ()) -> Index:
    """The address of an element, given its index in each dimension."""
    return _recombine(add(*map(mul, indices, strides)), extents)


def unflatten(position: Index, shape: Shape, extents: Shape = ()) -> Shape:
    """The index in each dimension of the element at a row-major position."""
    digits = [floordiv(position, stride, extents) for stride in dense_strides(shape)]
    return tuple(
        mod(digit, size, extents) if k else digit for k, (digit, size) in enumerate(zip(digits, shape, strict=True))
    )


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the dimensions from slowest to fastest, and defaults to row-major."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, mul(step, shape[dim])
    return tuple(strides)


def storage_extent(shape: Shape, strides: Shape) -> Index:
    """How many elements lie between a tensor's first and last, both counted. It is 0 for any that is empty."""
    extent = add(1, *(mul(add(size, -1), stride) for size, stride in zip(shape, strides, strict=True)))
    doubtful = (size for size in shape if not proves_le(1, size) and exact_div(extent, size) is None)
    return mul(extent, *(minimum(size, 1) for size in doubtful))


# Analysis


@memoized
def atoms(x: Index) -> tuple[Atom, ...]:
    """Every atom in x, nested ones too. It does not look inside an Indirect."""
    if type(x) is int:
        return ()
    if type(x) in _REBUILD:
        return tuple(dict.fromkeys([x, *(atom for operand in operands(x) for atom in atoms(operand))]))
    if is_symbol(x) or isinstance(x, Indirect):
        return (x,)
    return tuple(dict.fromkeys(atom for argument in x.args if not argument.is_Integer for atom in atoms(argument)))


@memoized
def leaves(x: Index) -> tuple[Atom, ...]:
    return tuple(atom for atom in atoms(x) if type(atom) not in _REBUILD)


@memoized
def symbols(x: Index) -> frozenset[Symbol]:
    """The axes and sizes that x depends on, through data too."""
    found: set[Symbol] = set()
    for leaf in leaves(x):
        found |= leaf.expr.symbols | symbols(leaf.bound) if isinstance(leaf, Indirect) else {leaf}
    return frozenset(found)


@memoized
def varies(x: Index) -> bool:
    """Whether x can change while a kernel runs."""
    return any(isinstance(leaf, Indirect) or axis_number(leaf) is not None for leaf in leaves(x))


@memoized
def linear(x: Index) -> tuple[dict[Atom, Index], Index]:
    """x as ({varying atom: coefficient}, constant), where no loop changes a coefficient or the constant."""
    groups: dict[Atom, _Polynomial] = {}
    for monomial, factor in _polynomial(x).items():
        varying = [atom for atom in monomial if varies(atom)]
        if len(varying) > 1:
            raise TypeError(f"{x} multiplies two varying indices")
        fixed = tuple(atom for atom in monomial if atom not in varying)
        groups.setdefault(varying[0] if varying else None, {})[fixed] = factor
    constant = _index(groups.pop(None, {}))
    return {atom: _index(coefficient) for atom, coefficient in groups.items()}, constant


def spread(x: Index) -> int:
    """By how much x multiplies the size of what is substituted into it. In a chain, such factors compound.

    (10*i0 + i1) // 6 holds two axes, so it gives 2. A plain sum gives 1, since its terms merge.
    """
    return _axis_uses(x) if any(type(atom) in _REBUILD for atom in linear(x)[0]) else 1


@memoized
def _axis_uses(x: Index) -> int:
    return sum(sum(map(_axis_uses, operands(atom))) or 1 for atom in linear(x)[0])


@memoized
def nesting(x: Index) -> int:
    """How deeply divisions, remainders, minima and maxima of axes lie within one another."""
    return max((1 + nesting(operand) for atom in linear(x)[0] for operand in operands(atom)), default=0)


def stride_of(x: Index, along: Symbol) -> Index | None:
    """How much x grows for each step along an axis, or None if that is not constant."""
    terms = linear(x)[0]
    if any(atom != along and along in symbols(atom) for atom in terms):
        return None
    return terms.get(along, 0)


def lies_in_pairs(x: Index, along: Symbol) -> bool:
    """Whether x grows by 1 from each even position along an axis to the next position."""
    even, odd = (substitute(x, {along: add(mul(along, 2), k)}) for k in (0, 1))
    return sub(odd, even) == 1


@memoized
def bounds(x: Index, extents: Shape) -> tuple[Index | None, Index | None]:
    """The least and the greatest value of x over the loops, or None where that is not known."""
    terms, constant = linear(x)
    lows, highs = [constant], [constant]
    for atom, coefficient in terms.items():
        low, high = _atom_bounds(atom, extents)
        if not _never_negative(coefficient):
            low, high = (high, low) if _never_negative(mul(coefficient, -1)) else (None, None)
        lows.append(None if low is None else mul(low, coefficient))
        highs.append(None if high is None else mul(high, coefficient))
    return (None if None in lows else add(*lows)), (None if None in highs else add(*highs))


def _atom_bounds(atom: Atom, extents: Shape) -> tuple[Index | None, Index | None]:
    if (number := axis_number(atom)) is not None:
        return 0, add(extents[number], -1) if number < len(extents) else None
    if isinstance(atom, Indirect):
        return 0, add(atom.bound, -1)
    a, b = operands(atom)
    if isinstance(atom, Mod):
        return 0, add(b, -1)
    if isinstance(atom, FloorDiv):
        low, high = (None if end is None else floordiv(end, b) for end in bounds(a, extents))
        return low, high
    lows, highs = zip(bounds(a, extents), bounds(b, extents), strict=True)
    pick, both_needed, either_holds = (minimum, lows, highs) if isinstance(atom, Min) else (maximum, highs, lows)
    strict = None if None in both_needed else pick(*both_needed)
    loose = functools.reduce(pick, known) if (known := [end for end in either_holds if end is not None]) else None
    return (strict, loose) if isinstance(atom, Min) else (loose, strict)


@memoized
def _least(atom: Atom) -> int | None:
    """0 or 1 if a loop-invariant atom is never below that."""
    if is_symbol(atom):
        return 1 if atom.is_positive else 0 if atom.is_nonnegative else None
    if isinstance(atom, Mod):
        return 0
    a, b = operands(atom)
    if isinstance(atom, FloorDiv):
        return 1 if proves_le(b, a) else 0 if proves_le(0, a) else None
    holds = all if isinstance(atom, Min) else any
    return next((least for least in (1, 0) if holds(proves_le(least, x) for x in (a, b))), None)


@memoized
def _never_negative(x: Index) -> bool:
    # Write each atom as its least value plus something that is not negative, and look at the signs.
    shifted = []
    for monomial, factor in _polynomial(x).items():
        term: _Polynomial = {(): factor}
        for atom in monomial:
            if (least := _least(atom)) is None:
                return False
            term = _product(term, {(atom,): 1, (): least})
        shifted.append(term)
    return all(factor >= 0 for factor in _sum(shifted).values())


def proves_le(a: Index, b: Index, extents: Shape = ()) -> bool:
    """True only if a <= b always holds. False means that we cannot tell."""
    if type(a) is int and type(b) is int:
        return a <= b
    low = bounds(sub(b, a), extents)[0]
    return low is not None and _never_negative(low)


def proves_within(x: Index, size: Index, extents: Shape = ()) -> bool:
    return proves_le(0, x, extents) and proves_le(add(x, 1), size, extents)


# Values and text


def evaluate(x: Index, value_of: Callable[[Atom], Any]) -> Any:
    """The value of x, given that of each symbol and Indirect. Ints and integer tensors both work."""

    def atom_value(atom: Atom) -> Any:
        if type(atom) not in _REBUILD:
            return value_of(atom)
        a, b = (evaluate(operand, value_of) for operand in operands(atom))
        if isinstance(atom, FloorDiv | Mod):
            return a // b if isinstance(atom, FloorDiv) else a % b
        return (a + b + abs(a - b) * (1 if isinstance(atom, Max) else -1)) // 2

    return sum(math.prod(map(atom_value, monomial), start=factor) for monomial, factor in _polynomial(x).items())


def estimate(x: Index, hints: Mapping[Symbol, int]) -> int:
    """A typical value of a size. It may steer a choice between right answers, and proves nothing."""
    return x if type(x) is int else evaluate(x, lambda symbol: hints.get(symbol) or UNKNOWN_SIZE_HINT)


def spell_python(atom: Atom, spell: Callable[[Atom], str] | None = None) -> str:
    if is_symbol(atom):
        return atom.name
    if isinstance(atom, Indirect):
        return f"<{atom.expr}>"
    a, b = (render(operand, spell) for operand in operands(atom))
    if isinstance(atom, Min | Max):
        return f"{type(atom).__name__.lower()}({a}, {b})"
    return f"({parenthesize(a)} {'//' if isinstance(atom, FloorDiv) else '%'} {parenthesize(b)})"


def parenthesize(text: str) -> str:
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def render(x: Index, spell: Callable[[Atom], str] | None = None) -> str:
    """x as source text. `spell` writes one atom, in a form that binds tighter than `*`; the default is Python's."""
    if type(x) is int:
        return str(x)
    spell = spell or spell_python
    if is_symbol(x) or isinstance(x, _Opaque):
        return spell(x)
    text = ""
    for monomial, factor in sorted(_polynomial(x).items(), key=_term_order):
        factors = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        text += (" - " if factor < 0 else " + ") + "*".join(factors + [spell(atom) for atom in monomial])
    return text.removeprefix(" + ") if text.startswith(" + ") else "-" + text.removeprefix(" - ")
