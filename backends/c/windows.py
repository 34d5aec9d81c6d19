"""The calls around the micro-kernel of windows.h, for a product whose terms do not lie evenly apart.

That is so for a convolution, where K runs over the channels and the taps of a window, and for the gradient of its
filters, where K runs over pixels. A table takes the divisions out of the innermost loop, and nothing is packed.

Where the processor multiplies bf16 numbers in pairs, an entry of the table stands for two terms that are neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.gemm import TILE_ROWS
from refcompiler.backends.c.nodes import Routine, each_row
from refcompiler.backends.c.pairs import has_pairs
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder


def _part_in(address: Index, axis: Symbol) -> Index | None:
    """The terms that depend on an axis. None if one of them depends on another axis too."""
    terms = {atom: factor for atom, factor in ix.linear(address)[0].items() if axis in ix.symbols(atom)}
    if any(leaf != axis and ix.varies(leaf) for atom in terms for leaf in ix.leaves(atom)):
        return None
    return ix.add(*(ix.mul(atom, factor) for atom, factor in terms.items()))


def terms_in_a_word(operand: ex.Expr) -> int:
    return 4 // ex.unwidened(operand).dtype.itemsize


def has_windows(kernel: kn.Kernel, panel: int, instruction_sets: frozenset[str]) -> bool:
    """Whether a single product needs the tables, and its right operand has whole vectors of columns."""
    (dot,), inner = kernel.dots, kernel.phases[0].inner
    (left, right), depth = map(ex.unwidened, (dot.left, dot.right)), ix.axis(len(kernel.outer))
    if not panel or len(inner) != 1 or not isinstance(left, ex.Load) or not isinstance(right, ex.Load):
        return False
    if any(x.dtype != left.dtype or x.children or _part_in(x.at[0], depth) is None for x in (left, right)):
        return False
    if left.dtype == torch.bfloat16 and has_pairs(instruction_sets) and ix.exact_div(inner[0], 2) is not None:
        if not all(ix.lies_in_pairs(x.at[0], depth) for x in (left, right)):
            return False
    elif left.dtype != torch.float32:
        return False
    column, word = ix.axis(len(kernel.outer) - 1), terms_in_a_word(left)
    within, whole = (divide(column, panel, kernel.outer) for divide in (ix.mod, ix.floordiv))
    along = ix.linear(_part_in(right.at[0], column) or 0)[0]
    has_vectors = along == {column: word} or (along.get(within) == word and along.keys() <= {within, whole})
    return has_vectors and None in (ix.stride_of(x.at[0], depth) for x in (left, right))


def _place_in_table(distance: Index, word: int, term: Symbol, depth: Index) -> Index:
    """Where a term goes, so that neighbours in the left operand's memory come one after another.

    K may run over the taps of each channel, where memory has the channels of each tap. Coming back to a cache line
    after all the other taps would miss it, if the pixels lie a power of two apart.
    """
    for atom, factor in ix.linear(distance)[0].items():
        if factor == word and isinstance(atom, ix.FloorDiv):
            numerator, taps = ix.operands(atom)
            if numerator == term and (channels := ix.exact_div(depth, taps)) is not None:
                return ix.add(ix.mul(ix.mod(term, taps), channels), atom)
    return term


def _longest_slice(kernel: kn.Kernel) -> int:
    """Where rows are neighbours, each term is a cache line of its own, which the next tile wants too."""
    left = ex.unwidened(kernel.dots[0].left)
    assert isinstance(left, ex.Load)
    for row in map(ix.axis, kernel.row_axes[-1:]):
        if ix.sub(*(ix.substitute(left.at[0], {row: k}) for k in (1, 0))) == 1:
            return TUNING.window_slice_across
    return TUNING.window_slice


@dataclass(frozen=True)
class MultiplyWindows(Routine):
    """Finds the sums of the current block of rows and of columns, a slice of K at a time."""

    dot: tl.Dot
    panel: int
    sums: ex.Value
    terms: ex.Value
    depth: Index  # in words
    slice: int
    is_whole: bool  # whether the table has all of K, so that a thread fills it only for its first task

    @classmethod
    def of(cls, b: Builder, dot: tl.Dot, panel: int) -> MultiplyWindows:
        depth = ix.floordiv(dot.axis.extent, terms_in_a_word(dot.left))
        is_whole = ix.proves_le(depth, TUNING.longest_table)
        typical = max(ix.estimate(depth, b.kernel.hints), 1)
        longest = _longest_slice(b.kernel)
        length = -(-typical // -(-typical // longest)) if is_whole else longest
        sums = b.local("sums", (dot.rows.block + TILE_ROWS) * dot.columns.block)
        terms = b.local("terms", ix.mul(depth if is_whole else length, 2), torch.int64)
        return cls(dot, panel, sums, terms, depth, length, is_whole)

    @property
    def exprs(self) -> tuple[ex.Expr, ...]:
        return self.dot.left, self.dot.right

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.sums, self.terms})

    def _split(self, operand: ex.Expr, depth: tl.Axis) -> tuple[ex.Value, Index, Index]:
        """The buffer, the address of word 0 or what stands for it, and each word's distance from there."""
        load = ex.unwidened(operand)
        assert isinstance(load, ex.Load)
        distance, first = _part_in(load.at[0], depth.symbol), ix.mul(self.dot.axis.symbol, terms_in_a_word(load))
        return load.value, ix.sub(load.at[0], distance), ix.substitute(distance, {depth.symbol: first})

    def write(self, w: ExpressionWriter, parent: Block) -> None:
        dot, block = self.dot, parent.child(conditional=True)
        rows, columns, depth = dot.rows, dot.columns, w.size(self.depth)
        (left, row, to_left), (right, column, to_right) = (
            self._split(dot.left, dot.axis),
            self._split(dot.right, dot.twin),
        )
        count = f"{rows.end} - {rows.first}"
        block.lines.append(f"const f32 *rows[{rows.block + TILE_ROWS}], *panels[{-(-columns.block // self.panel)}];")
        each_row(w, block, rows, lambda each: each.lines.append(f"rows[r] = (void *){w.address(left, row, each)};"))
        block.lines.append(f"for (i64 r = {count}; r < {count} + {TILE_ROWS}; r++) rows[r] = rows[0];")
        panel = block.child([columns.symbol], conditional=True)
        panel.lines.append(
            f"panels[({columns.symbol} - {columns.first}) / {self.panel}] = (void *){w.address(right, column, panel)};"
        )
        n = columns.symbol
        panel.close(f"for (i64 {n} = {columns.first}; {n} < {columns.end}; {n} += {self.panel})")
        block.lines.append(f"struct term *table = (struct term *){self.terms.name};")
        distances = to_left, to_right
        if self.is_whole:
            self._fill(w, block, distances, "0", f"(task == begin ? {depth} : 0)")
        part = block.child(conditional=True)
        part.lines.append(f"i64 length = min_index({self.slice}, {depth} - from);")
        if not self.is_whole:
            self._fill(w, part, distances, "from", "from + length")
        sums, terms = f"{self.sums.name}, {columns.block}, from > 0", "table + from" if self.is_whole else "table"
        routine = "multiply_paired_windows" if terms_in_a_word(dot.left) == 2 else "multiply_windows"
        part.lines.append(
            f"{routine}({sums}, rows, {count}, panels, {columns.end} - {columns.first}, {terms}, length);"
        )
        part.close(f"for (i64 from = 0; !from || from < {depth}; from += {self.slice})")
        block.close("")

    def _fill(self, w: ExpressionWriter, parent: Block, distances: tuple[Index, Index], first: str, end: str) -> None:
        k, word = self.dot.axis.symbol, terms_in_a_word(self.dot.left)
        loop = parent.child([k], conditional=True)
        left, right = (w.index(distance, loop) for distance in distances)
        place = w.index(_place_in_table(distances[0], word, k, self.depth) if self.is_whole else k, loop)
        loop.lines.append(
            f"table[{place} - {first}] = (struct term){{{4 // word} * ({left}), {4 // word} * ({right})}};"
        )
        loop.close(f"for (i64 {k} = {first}; {k} < {end}; {k}++)")
