"""The arithmetic of rows: which iterations of a nest belong to one outer iteration of a fused kernel.

A nest's rows are numbered by some *pieces* of its axes, like the digits of a mixed-radix number. Through an address,
those pieces become *digits* of a buffer's addresses, and the same digits of another nest's address give that nest's
pieces. So a nest over [B*T, C] finds its rows in one over [B, T, C], and neither is rewritten before assembly.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.memo import memoized


class Piece(NamedTuple):
    """(axis // step) % extent"""

    axis: int
    step: Index
    extent: Index


class Digit(NamedTuple):
    """(address // stride) % extent"""

    stride: Index
    extent: Index


Pieces = tuple[Piece, ...]
Digits = tuple[Digit, ...]


def whole(extents: Shape, numbers: Sequence[int]) -> Pieces:
    return tuple(Piece(k, 1, extents[k]) for k in numbers)


def extents_of(pieces: Pieces | Digits) -> Shape:
    return tuple(piece.extent for piece in pieces)


def count(pieces: Pieces) -> Index:
    return ix.mul(*extents_of(pieces))


def _number(sources: Sequence[tuple[Index, Index, Index]], extents: Shape) -> Index:
    values = [ix.mod(ix.floordiv(x, step, extents), extent, extents) for x, step, extent in sources]
    return ix.flatten(values, ix.dense_strides(tuple(extent for _, _, extent in sources)), extents)


@memoized
def number_of_pieces(pieces: Pieces, extents: Shape) -> Index:
    return _number([(ix.axis(piece.axis), piece.step, piece.extent) for piece in pieces], extents)


@memoized
def number_of_digits(address: Index, digits: Digits, extents: Shape) -> Index:
    return _number([(address, *digit) for digit in digits], extents)


def _joined(digits: Sequence[Digit]) -> Digits:
    joined: list[Digit] = []
    for digit in digits:
        if joined and joined[-1].stride == ix.mul(*digit):
            digit = Digit(digit.stride, ix.mul(joined.pop().extent, digit.extent))
        joined.append(digit)
    return tuple(joined)


@memoized
def digits_of(address: Index, pieces: Pieces) -> Digits | None:
    """Where each piece lands in an address, or None if one of them does not simply move it forward."""
    strides = [ix.stride_of(address, ix.axis(piece.axis)) for piece in pieces]
    if any(stride is None or stride == 0 or not ix.proves_le(0, stride) for stride in strides):
        return None
    return _joined(
        [Digit(ix.mul(stride, piece.step), piece.extent) for stride, piece in zip(strides, pieces, strict=True)]
    )


def digits_within(old: Pieces, new: Pieces) -> Digits | None:
    """Where each new piece lands in the number that the old pieces make, or None if one is not part of them."""
    digits = []
    for piece in new:
        for around, weight in zip(old, ix.dense_strides(extents_of(old)), strict=True):
            shift = ix.exact_div(piece.step, around.step) if around.axis == piece.axis else None
            if shift is not None and ix.exact_div(around.extent, ix.mul(shift, piece.extent)) is not None:
                digits.append(Digit(ix.mul(weight, shift), piece.extent))
                break
        else:
            return None
    return _joined(digits)


def _as_piece(atom: ix.Atom, extents: Shape) -> Piece | None:
    step, extent = 1, None
    if isinstance(atom, ix.Mod):
        atom, extent = ix.operands(atom)
    if isinstance(atom, ix.FloorDiv):
        atom, step = ix.operands(atom)
    if (number := ix.axis_number(atom)) is None:
        return None
    extent = ix.exact_div(extents[number], step) if extent is None else extent
    return None if extent is None else Piece(number, step, extent)


@memoized
def pieces_at(address: Index, digits: Digits, extents: Shape) -> Pieces | None:
    """The pieces that count through those digits of an address, each value once. None if there are no such pieces."""
    terms, constant = ix.linear(number_of_digits(address, digits, extents))
    by_weight = {weight: _as_piece(atom, extents) for atom, weight in terms.items()}
    pieces: list[Piece] = []
    weight: Index = 1
    while (piece := by_weight.pop(weight, None)) is not None:
        pieces.insert(0, piece)
        weight = ix.mul(weight, piece.extent)
    if constant != 0 or len(pieces) != len(terms) or weight != ix.mul(*extents_of(digits)):
        return None
    return tuple(pieces) if others(tuple(pieces), extents) is not None else None


@memoized
def others(pieces: Pieces, extents: Shape) -> Pieces | None:
    """The rest of a nest's axes, in the nest's order. None if the pieces do not cut the axes cleanly."""
    rest: list[Piece] = []
    for number, extent in enumerate(extents):
        own, gaps, reached = [piece for piece in pieces if piece.axis == number], [], 1
        while True:
            nearest = [p for p in own if all(ix.exact_div(q.step, p.step) is not None for q in own)][:1]
            gap = ix.exact_div(nearest[0].step if nearest else extent, reached)
            if gap is None or (own and not nearest):
                return None
            gaps += [Piece(number, reached, gap)] if gap != 1 else []
            if not nearest:
                break
            own.remove(nearest[0])
            reached = ix.mul(nearest[0].step, nearest[0].extent)
        rest += reversed(gaps)
    return tuple(rest)


@memoized
def meet(a: Index, a_pieces: Pieces, a_extents: Shape, b: Index, b_pieces: Pieces, b_extents: Shape) -> bool:
    """Whether two nests can only touch one address when their pieces make the same number."""
    digits = digits_of(a, a_pieces)
    return (
        digits is not None
        and number_of_digits(a, digits, a_extents) == number_of_pieces(a_pieces, a_extents)
        and number_of_digits(b, digits, b_extents) == number_of_pieces(b_pieces, b_extents)
        and count(a_pieces) == count(b_pieces)
    )


@memoized
def refine(a: Shape, b: Shape) -> Shape | None:
    """The coarsest extents of which both are groupings: (6, 4) and (2, 12) give (2, 3, 4)."""
    if not a or not b:
        return None if a or b else ()
    for small, large in ((a, b), (b, a)):
        if (factor := ix.exact_div(large[-1], small[-1])) is not None:
            rest = refine(small[:-1], large[:-1] + ((factor,) if factor != 1 else ()))
            return None if rest is None else (*rest, small[-1])
    return None


def place(pieces: Pieces, refined: Shape, first_axis: int) -> list[tuple[int, Index]]:
    """What each piece adds to its nest's axis, in terms of a kernel's axes."""
    parts, k = [], 0
    for piece in pieces:
        start = k
        while ix.mul(*refined[start:k]) != piece.extent:
            k += 1
        value = ix.flatten(ix.axes(k - start, first_axis + start), ix.dense_strides(refined[start:k]))
        parts.append((piece.axis, ix.mul(value, piece.step)))
    return parts
