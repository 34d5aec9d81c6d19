"""Says which scores a `BlockMask` of flex attention keeps.

The scores are cut into blocks, and for each row of blocks the mask has two lists of columns. A *partial* block keeps
the scores that `mask_mod` allows, a *full* block keeps them all, and a block in neither list keeps none. The lists are
turned into a small table, which each score then reads:

    partial [[0], [1]], full [[], [0]]      ->      [[PARTIAL, UNLISTED], [FULL, PARTIAL]]

Eager mode looks at `mask_mod` alone. That comes to the same for a mask from `create_block_mask`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import ALWAYS, Array, apply, as_array, index_array, non_negative, where
from refcompiler.ir.index import Index, Shape
from refcompiler.lower.builder import Builder, trusted
from refcompiler.lower.registry import expect

_UNLISTED, _PARTIAL, _FULL = 0, 1, 2
_WHOLE = 1 << 30  # the size of the one block in the mask that PyTorch makes when it is given none
_SHORT_LIST = 64  # searching such a list for every block takes one launch, where a scatter takes several
_ROWS, _COLUMNS = 2, 3  # dimensions of the scores, and of the table


def kept_scores(b: Builder, block_mask: Sequence[Any], allowed: Array, is_backward: bool) -> Array:
    """`block_mask` is a `BlockMask.as_tuple()`, and `allowed` is what its `mask_mod` says of each score."""
    (partial_counts, partial_columns, full_counts, full_columns), block = block_mask[2:6], tuple(block_mask[-3:-1])
    if block == (_WHOLE, _WHOLE):
        return allowed
    lists = {_PARTIAL: (partial_counts, partial_columns)}
    if full_counts is not None:
        lists[_FULL] = full_counts, full_columns
    table = _table(b, lists, ix.ceildiv(allowed.shape[_COLUMNS], block[1]))
    blocks = _Blocks(b, table, block, allowed.shape)
    kind = blocks.for_each_score(table)
    kept = kind.ne(_UNLISTED) & ((kind.eq(_FULL) | allowed) if _FULL in lists else allowed)
    # These conditions change no result. They state bounds, which lets a kernel skip columns without trying them.
    # A backward may also run the other way round, with a key in each row.
    return blocks.is_among_listed(_COLUMNS) & (blocks.is_among_listed(_ROWS) if is_backward else ALWAYS) & kept


def _table(b: Builder, lists: dict[int, tuple[Array, Array]], width: Index) -> Array:
    """The kind of each block, by batch, head, row and column. Entries past a list's count are never looked at."""
    table = as_array(_UNLISTED, torch.int32)
    for kind, (counts, columns) in lists.items():
        expect(2 <= columns.rank == counts.rank + 1 <= 4)
        columns = columns.reshape((1,) * (4 - columns.rank) + columns.shape).to(torch.int32)
        places = index_array(columns.shape, pg.own_indices(columns.shape)[-1], torch.int32)
        is_entry = places < counts.to(torch.int32)[..., None]
        table = where(_is_listed(b, columns, is_entry, width), as_array(kind, torch.int32), table)
    return b.store(table)


def _is_listed(b: Builder, columns: Array, is_entry: Array, width: Index) -> Array:
    shape = (*columns.shape[:-1], width)
    if ix.estimate(columns.shape[-1], b.sizes.hints) <= _SHORT_LIST:
        wanted = index_array(shape, pg.own_indices(shape)[-1], torch.int32)[..., None]
        matches = is_entry[..., None, :] & columns[..., None, :].eq(wanted)
        return b.reduce("max", matches.to(torch.int32), [4]).reshape(shape).ne(0)
    counts = is_entry & (columns >= 0) & (columns < width)
    at = [*pg.own_indices(columns.shape)[:-1], trusted(where(counts, columns, 0), width)]
    zero, one = (as_array(x, torch.int32) for x in (0, 1))
    return b.scatter(zero.expand(shape), at, one.expand(columns.shape), condition=counts).ne(0)


class _Blocks:
    """Relates the table to the scores, which have that shape."""

    def __init__(self, b: Builder, table: Array, block: Shape, shape: Shape) -> None:
        self.b, self.table, self.shape = b, table, shape
        self.block = {_ROWS: block[0], _COLUMNS: block[1]}
        rows = ix.ceildiv(shape[_ROWS], block[0])
        if not ix.proves_le(rows, table.shape[_ROWS]):
            b.check("{0} <= {1}", rows, table.shape[_ROWS], message="the BlockMask has too few rows of blocks")

    def for_each_score(self, x: Array) -> Array:
        """Reads an array that is shaped like the table, or has size 1 in some of its dimensions."""
        at = []
        for dim, (position, size) in enumerate(zip(pg.own_indices(self.shape), x.shape, strict=True)):
            if size == 1:
                at.append(0)
            elif dim in self.block:
                # This divides numbers and not indices, or the scheduler would cut each row into a loop for each block.
                number = apply("idiv", index_array(self.shape, position, torch.int32), self.block[dim])
                at.append(trusted(number, size))
            else:  # as in PyTorch's kernels, a mask with fewer batches or heads is repeated
                at.append(ix.mod(position, size, self.shape))
        return x.reindex(self.shape, at)

    def is_among_listed(self, dim: int) -> Array:
        """Whether a score lies between the first and the last block that is listed along that dimension."""
        table, count = self.table, self.table.shape[dim]
        if count == 1:
            return ALWAYS
        number, is_listed = index_array(table.shape, ix.axis(dim), torch.int32), table.ne(_UNLISTED)
        first = self.b.reduce("min", where(is_listed, number, count), [dim])
        end = self.b.reduce("max", where(is_listed, number + 1, 0), [dim])
        start, stop = (ix.mul(trusted(self.for_each_score(x), ix.add(count, 1)), self.block[dim]) for x in (first, end))
        position = pg.own_indices(self.shape)[dim]
        has_started = non_negative(self.shape, ix.sub(position, start))
        return has_started & non_negative(self.shape, ix.sub(ix.sub(stop, 1), position))
