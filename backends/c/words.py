"""Works out how to load a matrix of packed integers as *words*: in each lane, four bytes of one column.

It tries the operand's expression at each position of a step along K, and sees which bits of which bytes that reads. So
it finds the packing, whatever that is called. Memory can lie in three ways:

    along K               16 bytes of each column are loaded, and transposed
    words side by side    a vector is loaded as it is
    along the columns     16 bytes at each of four values of K are interleaved

A *run* is a stretch of K over which the scale and the offset stay the same. Its terms are summed as integers.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from refcompiler.backends.c.fields import Field, Folder, Weight, weight_of
from refcompiler.backends.c.operands import Matrix
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.memo import memoized

CHUNK = 16  # the bytes within which a vector's elements are quickest to rearrange
NARROW = 4  # the most bits of a field that is multiplied as a byte. Eight such products fit a 16-bit sum
_LONGEST_STEP, _WIDEST_TILE = 256, 128


class Quad(NamedTuple):
    """The field at the same place in each byte of a word. Its four weights are those at `depths` of the step."""

    word: int
    shift: int
    depths: tuple[int, ...]


class Run(NamedTuple):
    """The weights of one vector of columns, over the run with that `number` in the step."""

    vector: int
    number: int
    quads: tuple[Quad, ...]
    scale: ex.Expr
    offset: ex.Expr


class Packing(NamedTuple):
    """How a step of `span` along K is read, for a tile of columns.

    Each of `sources` is an address in `tensor`, and gives words that are numbered on from those of the one before.
    Expressions have the three axes of `new_axes`. Only `along_columns` do they have a tile and a lane in place of the
    column, and more than one vector in a tile.
    """

    way: Literal["along_depth", "side_by_side", "along_columns"]
    tensor: ex.Value
    bits: int
    is_signed: bool
    run: int
    span: int
    tile: int
    sources: tuple[Index, ...]
    runs: tuple[Run, ...]

    @property
    def activation_dtype(self) -> torch.dtype:
        """Wide fields are multiplied as 16-bit numbers, and so activations of that width cost no more."""
        return torch.int8 if self.bits <= NARROW else torch.int16


def new_axes(matrix: Matrix) -> tuple[ix.Symbol, ...]:
    """The step, the tile and the lane."""
    return ix.axes(3, len(matrix.extents))


def extent_of(matrix: Matrix, axis: ix.Symbol) -> Index:
    return matrix.extents[ix.axis_number(axis) or 0]


@memoized
def packing_of(matrix: Matrix, tensor: ex.Value, width: int) -> Packing | None:
    """`tensor` holds the integers. None if they are packed in some other way, or the sizes leave a step part filled."""
    length, columns = extent_of(matrix, matrix.depth), extent_of(matrix, matrix.column)
    sizes = [(tile, run) for run in (32, 16) for tile in _doublings(CHUNK, _WIDEST_TILE, columns)]
    tries = itertools.chain(
        (_along_columns(matrix, tensor, width, tile, run) for tile, run in sizes if ix.exact_div(length, run)),
        (_along_depth(matrix, tensor, width, span) for span in _doublings(CHUNK, _LONGEST_STEP, length)),
    )
    return next(filter(None, tries), None)


def _doublings(least: int, most: int, total: Index) -> list[int]:
    """Those that divide the total."""
    sizes = (least << k for k in range((most // least).bit_length()))
    return [size for size in sizes if ix.exact_div(total, size)]


def _kind(weights: Sequence[Weight]) -> Field | None:
    """One of their fields, if all are alike and each lies within a byte."""
    fields = [weight.field for weight in weights]
    are_alike = len({(field.bits, field.is_signed) for field in fields}) == 1
    return fields[0] if are_alike and all(field.shift % 8 + field.bits <= 8 for field in fields) else None


def _weights(matrix: Matrix, tensor: ex.Value, places: list[dict[ix.Symbol, Index]], extents: Shape) -> list[Weight]:
    """Empty, unless there is one at each place."""
    found = []
    for place in places:
        if (weight := weight_of(Folder(place, extents)(matrix.expr), tensor)) is None:
            return []
        found.append(weight)
    return found


def _along_depth(matrix: Matrix, tensor: ex.Value, width: int, span: int) -> Packing | None:
    step, itemsize = new_axes(matrix)[0], tensor.dtype.itemsize
    extents = (*matrix.extents, ix.floordiv(extent_of(matrix, matrix.depth), span))
    weights = _weights(matrix, tensor, [{matrix.depth: ix.add(ix.mul(step, span), k)} for k in range(span)], extents)
    if not weights or not (kind := _kind(weights)) or itemsize > 4:
        return None
    origin = weights[0].field.load.at[0]
    distances = [ix.sub(weight.field.load.at[0], origin) for weight in weights]
    if not all(type(distance) is int for distance in distances):
        return None
    nearest = min(distances)
    bytes_at = [(x - nearest) * itemsize + w.field.shift // 8 for x, w in zip(distances, weights, strict=True)]

    is_side_by_side = itemsize == 4 and ix.stride_of(origin, matrix.column) == 1
    if is_side_by_side and ix.exact_div(extent_of(matrix, matrix.column), width) is None:
        return None
    if is_side_by_side and span * kind.bits < 8 * CHUNK:
        return None  # a longer step has longer runs
    loaded = 4 if is_side_by_side else CHUNK
    starts = sorted({byte // loaded * loaded for byte in bytes_at})
    if len(set(bytes_at)) != loaded * len(starts):
        return None  # a load would take bytes that the program never reads, and that may not exist

    # Each quad needs one weight in each of its four bytes.
    depths: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for k in sorted(range(span), key=bytes_at.__getitem__):
        word = (starts.index(bytes_at[k] // loaded * loaded) * loaded + bytes_at[k] % loaded) // 4
        depths[word, weights[k].field.shift % 8].append(k)
    quads = [Quad(word, shift, tuple(ks)) for (word, shift), ks in depths.items()]
    if any([bytes_at[k] % 4 for k in quad.depths] != [0, 1, 2, 3] for quad in quads):
        return None

    for run in _run_lengths(kind):
        is_constant = all(weight[1:] == weights[k // run * run][1:] for k, weight in enumerate(weights))
        if span % run == 0 and is_constant and all(len({k // run for k in quad.depths}) == 1 for quad in quads):
            runs = tuple(
                Run(0, first // run, tuple(x for x in quads if x.depths[0] // run == first // run), *weights[first][1:])
                for first in range(0, span, run)
            )
            sources = tuple(ix.add(origin, nearest + start // itemsize) for start in starts)
            way: Literal["side_by_side", "along_depth"] = "side_by_side" if is_side_by_side else "along_depth"
            return Packing(way, tensor, kind.bits, kind.is_signed, run, span, width, sources, runs)
    return None


def _run_lengths(kind: Field) -> tuple[int, ...]:
    """The longer fills eight registers with weights, which then meet one row after another."""
    return (32, 16) if kind.bits <= NARROW else (16,)


def _along_columns(matrix: Matrix, tensor: ex.Value, width: int, tile: int, run: int) -> Packing | None:
    (step, tile_number, lane), depth = new_axes(matrix), matrix.depth
    steps, tiles = ix.floordiv(extent_of(matrix, depth), run), ix.floordiv(extent_of(matrix, matrix.column), tile)
    extents = (*(run if ix.axis(k) == depth else size for k, size in enumerate(matrix.extents)), steps, tiles, CHUNK)
    columns = (ix.add(ix.mul(tile_number, tile), first, lane) for first in range(0, tile, CHUNK))
    places = [{matrix.column: column, depth: ix.add(ix.mul(step, run), depth)} for column in columns]
    weights = _weights(matrix, tensor, places, extents)
    if not weights or not (kind := _kind(weights)) or run not in _run_lengths(kind) or tensor.dtype.itemsize > 1:
        return None
    addresses = [weight.field.load.at[0] for weight in weights]
    if any(ix.stride_of(address, lane) != 1 for address in addresses):
        return None
    if any(depth in weight.scale.symbols | weight.offset.symbols for weight in weights):
        return None

    # A source gives `vectors` words for each four values of K.
    sources, vectors, runs = list(dict.fromkeys(addresses)), CHUNK // width, []
    for chunk, (weight, address) in enumerate(zip(weights, addresses, strict=True)):
        for vector in range(vectors):
            words = ((sources.index(address) * run + k) // 4 * vectors + vector for k in range(0, run, 4))
            quads = (Quad(word, weight.field.shift, tuple(range(4 * k, 4 * k + 4))) for k, word in enumerate(words))
            further = ex.Rewriter({lane: ix.add(lane, vector * width)}, (*extents[:-1], width))
            runs.append(Run(chunk * vectors + vector, 0, tuple(quads), further(weight.scale), further(weight.offset)))
    at_first_lane = tuple(ix.substitute(address, {lane: 0}) for address in sources)
    return Packing("along_columns", tensor, kind.bits, kind.is_signed, run, run, tile, at_first_lane, tuple(runs))
