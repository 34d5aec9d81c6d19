"""The micro-kernel for a few rows of rounded activations, times weights that are small integers with scales.

    sum over k of (code[k] * unit) * (field[k] * scale + offset)
        = (sum over k of code[k] * field[k]) * unit * scale + (sum over k of code[k]) * unit * offset

That holds for each run along K in which the unit, the scale and the offset stay the same. The first sum is made of
integers. Each lane is a column, so no sum crosses lanes, and weights are unpacked once for all the rows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from refcompiler.backends.c import spelling, words
from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.fields import ONE, ZERO
from refcompiler.backends.c.nodes import Routine, each_row
from refcompiler.backends.c.operands import CACHE_LINE, Matrix, load_halves_together, prefetch_lines
from refcompiler.backends.c.rounding import packing_for
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.words import Packing
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder

_MOST_ROWS_TOGETHER = 4  # beside eight vectors of weights, in 16 registers


def rows_together(rows: int) -> int:
    """How many of them keep their sums in registers at once. A block of rows is a multiple of that."""
    return -(-rows // -(-rows // _MOST_ROWS_TOGETHER))


class Arrays(NamedTuple):
    """A block of rows, as the micro-kernel reads it: [run][row], so that all it needs for one run lies together."""

    codes: ex.Value  # in the order in which the words hold the weights
    units: ex.Value
    totals: ex.Value  # of each run's activations


def routines(b: Builder, dot: tl.Dot, sums: ex.Value, width: int) -> tuple[CopyRows, Multiply]:
    """What is done once for a block of rows, and what for each block of columns."""
    left = ex.Rewriter({dot.axis.symbol: dot.twin.symbol}, b.extents)(dot.left)
    packing = packing_for(left, Matrix.of(dot, b.extents), width, b.kernel.hints)
    assert packing is not None
    count = ix.mul(dot.rows.block, dot.twin.extent)
    runs = ix.floordiv(count, packing.run)
    arrays = Arrays(b.local("codes", count, packing.activation_dtype), b.local("units", runs), b.local("totals", runs))
    return CopyRows(dot, b.extents, packing, arrays), Multiply(dot, b.extents, packing, arrays, sums)


def _order(packing: Packing, run: words.Run) -> list[int]:
    """The positions within a run, as its fields have them. A wide field takes bytes 0 and 2, and then 1 and 3."""
    bytes_in_turn = (0, 1, 2, 3) if packing.bits <= words.NARROW else (0, 2, 1, 3)
    return [quad.depths[byte] % packing.run for quad in run.quads for byte in bytes_in_turn]


@dataclass(frozen=True)
class CopyRows(Routine):
    dot: tl.Dot
    extents: Shape
    packing: Packing
    arrays: Arrays

    @cached_property
    def reads(self) -> frozenset[tl.Name]:
        return self.dot.reads

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset(self.arrays)

    def write(self, w: ExpressionWriter, block: Block) -> None:
        each_row(w, block, self.dot.rows, lambda row: self._copy_row(w, row), self.dot.rows.block)

    def _copy_row(self, w: ExpressionWriter, row: Block) -> None:
        packing, arrays, dtype = self.packing, self.arrays, self.packing.activation_dtype
        step, steps = ix.axis(len(self.extents)), ix.floordiv(self.dot.axis.extent, packing.span)
        w.extents, loop = (*self.extents, steps), row.child([step], conditional=True)
        element, vector = spelling.memory_type(dtype), f"i32x{w.width}"
        loop.lines.append(f"typedef {element} run __attribute__((vector_size({packing.run * dtype.itemsize})));")
        for run in (run for run in packing.runs if run.vector == 0):
            first = ix.add(ix.mul(step, packing.span), run.number * packing.run)
            codes, unit = ex.loads([ex.Rewriter({self.dot.axis.symbol: first}, w.extents)(self.dot.left)])
            scope, place = loop.child(), _place(packing, run, step, self.dot.rows.block, "r")
            picks = ", ".join(f"given[{k}]" for k in _order(packing, run))
            starts = range(0, packing.run, w.width)
            parts = " + ".join(f"load_{w.vector.in_memory(dtype)}(from + {k}, {w.all_lanes})" for k in starts)
            size = w.write(unit, scope).text
            scope.lines += [
                f"const {element} *from = {w.address(codes.value, codes.at[0], scope)};",
                "run given;",
                "__builtin_memcpy(&given, from, sizeof(run));",
                f"run ordered = {{{picks}}};",
                f"__builtin_memcpy({arrays.codes.name} + {packing.run} * {place}, &ordered, sizeof(run));",
                f"{arrays.units.name}[{place}] = {size};",
                f"{arrays.totals.name}[{place}] = sum_each_{vector}(({vector}[]){{{parts}}}, 1)[0] * {size};",
            ]
            scope.close("")
        loop.close(f"for (i64 {step} = 0; {step} < {w.size(steps)}; {step}++)")


def _place(packing: Packing, run: words.Run, step: Symbol, rows: Index, row: str) -> str:
    """Where a row has that run in the `Arrays`."""
    return f"(({packing.span // packing.run} * {step} + {run.number}) * {rows} + {row})"


@dataclass(frozen=True)
class Multiply(Routine):
    """Fills sums[row][column], for the current blocks."""

    dot: tl.Dot
    extents: Shape
    packing: Packing
    arrays: Arrays
    sums: ex.Value

    @cached_property
    def reads(self) -> frozenset[tl.Name]:
        return self.dot.reads | set(self.arrays)

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.sums})

    def write(self, w: ExpressionWriter, block: Block) -> None:
        _Writer(self, w).write(block)


class _Writer:
    """Writes a loop over the tiles of columns and one over the steps along K. The sums stay in memory."""

    def __init__(self, multiply: Multiply, w: ExpressionWriter) -> None:
        dot, packing = multiply.dot, multiply.packing
        self.w, self.packing, self.arrays, self.sums = w, packing, multiply.arrays, multiply.sums.name
        self.rows, self.columns, self.depth = dot.rows, dot.columns, dot.twin.symbol
        self.step, self.tile, self.lane = words.new_axes(Matrix.of(dot, multiply.extents))
        self.steps, tiles = ix.floordiv(dot.twin.extent, packing.span), ix.ceildiv(dot.columns.extent, packing.tile)
        sizes = (packing.span if ix.axis(k) == self.depth else size for k, size in enumerate(multiply.extents))
        w.extents = (*sizes, self.steps, tiles, w.width)

        column = ix.add(ix.mul(self.tile, packing.tile), self.lane)
        if ix.exact_div(dot.columns.extent, packing.tile) is None:  # the lanes past the end repeat the last column
            column = ix.minimum(column, ix.sub(dot.columns.extent, 1))
        in_tile = ex.Rewriter({dot.columns.symbol: column}, w.extents)
        self.runs = [run._replace(scale=in_tile(run.scale), offset=in_tile(run.offset)) for run in packing.runs]
        self.addresses = [x for source in packing.sources for x in self._addresses(in_tile.index(source))]

    def _addresses(self, source: Index) -> list[Index]:
        """Where the loads from one source start."""
        if self.packing.way == "along_depth":
            places = [{self.lane: lane} for lane in range(self.w.width)]
        elif self.packing.way == "along_columns":
            places = [{self.lane: 0, self.depth: k} for k in range(self.packing.span)]
        else:
            places = [{self.lane: 0}]
        return [ix.substitute(source, place) for place in places]

    def write(self, parent: Block) -> None:
        w, columns, packing, scope = self.w, self.columns, self.packing, parent.child(conditional=True)
        first, end = f"{columns.first} / {packing.tile}", f"({columns.end} + {packing.tile - 1}) / {packing.tile}"
        headings = {
            self.step: f"for (i64 {self.step} = 0; {self.step} < {w.size(self.steps)}; {self.step}++)",
            self.tile: f"for (i64 {self.tile} = {first}; {self.tile} < {end}; {self.tile}++)",
        }
        slow, fast = sorted(headings, key=lambda axis: -self._pace(self.addresses[0], axis))
        scope.lines.append(f"__builtin_memset({self.sums}, 0, 4 * {self.rows.block} * {columns.block});")
        scope.lines.append(f"i64 {self.lane} = 0;")
        lanes = scope.child([self.lane], self.lane, w.all_lanes)
        outer = lanes.child([slow])
        inner = outer.child([fast])
        self._load_words(inner)
        self._prefetch(inner, slow)
        for run in self.runs:
            self._add_run(inner, run)
        inner.close(headings[fast])
        outer.close(headings[slow])
        lanes.close("")
        scope.close("")

    def _pace(self, address: Index, axis: Symbol) -> int:
        """About how far an address moves with each step along an axis."""
        terms = (x for atom, x in ix.linear(address)[0].items() if axis in ix.leaves(atom))
        return max((abs(ix.estimate(term, self.w.kernel.hints)) for term in terms), default=0)

    def _load_words(self, block: Block) -> None:
        w, way, vector = self.w, self.packing.way, f"i32x{self.w.width}"
        pointers = [w.address(self.packing.tensor, address, block) for address in self.addresses]
        if way == "side_by_side":
            loads = (f"load_{vector}({pointer}, {w.all_lanes})" for pointer in pointers)
            return block.lines.append(f"{vector} words[] = {{{', '.join(loads)}}};")
        block.lines.append(f"{vector} words[{len(pointers) // w.width * 4}];")
        for first in range(0, len(pointers), w.width):
            chunks = f"(const void *[]){{{', '.join(pointers[first : first + w.width])}}}"
            block.lines.append(f"words_{way}_x{w.width}(words + {first // w.width * 4}, {chunks});")

    def _prefetch(self, block: Block, slow: Symbol) -> None:
        """What the next turn of the outer loop will read."""
        scales = ex.loads(x for run in self.runs for x in (run.scale, run.offset))
        moving = self.lane, self.step, self.tile
        by_tensor = defaultdict(list, {self.packing.tensor: [*self.addresses]})
        for load in scales:  # an address that is read from data would itself take a load, where there may be nothing
            if self.step in load.symbols and all(child.symbols.isdisjoint(moving) for child in load.children):
                by_tensor[load.value].append(load.at[0])
        steps, later = ix.estimate(self.steps, self.w.kernel.hints), {self.lane: 0, slow: ix.add(slow, 1)}
        most = 2 * self.packing.span * self.packing.tile  # with more, the columns have wide gaps between them
        for tensor, addresses in by_tensor.items():
            share = self._pace(addresses[0], self.tile) / max(steps, 1)  # of a tile's elements, for each step
            if slow == self.tile and 0 < self._pace(addresses[0], self.step) <= share <= most:
                self._prefetch_in_order(block, tensor, addresses[0], math.ceil(share * tensor.dtype.itemsize))
            else:
                prefetch_lines(self.w, block, ((tensor, ix.substitute(address, later)) for address in addresses))

    def _prefetch_in_order(self, block: Block, tensor: ex.Value, address: Index, size: int) -> None:
        """For a tile that is one stretch of memory, which is served fastest in order. A step fetches `size` bytes."""
        w, lead = self.w, str(TUNING.integer_ahead)
        if self._pace(address, self.step) * tensor.dtype.itemsize < size:  # its first step reaches to its far end
            lead = f"max_index({size} * {w.size(self.steps)}, {lead})"
        start = w.address(tensor, ix.substitute(address, {self.step: 0, self.lane: 0}), block)
        for offset in range(0, size, CACHE_LINE):
            w.prefetch(block, f"(const char *){start} + {lead} + {size} * {self.step} + {offset}", cache=2)

    def _add_run(self, parent: Block, run: words.Run) -> None:
        w, packing, arrays, offset = self.w, self.packing, self.arrays, run.offset
        block, bits, is_narrow = parent.child(), packing.bits, packing.bits <= words.NARROW
        if is_narrow:
            # The instruction takes unsigned weights. Flipping the sign bit adds its value, which the offset takes back.
            sign = (1 << bits - 1) * packing.is_signed
            flip = f" ^ {sign * 0x01010101:#x}" * packing.is_signed
            fields = [f"narrow_fields_x{w.width}(words[{x.word}], {x.shift}, {bits}){flip}" for x in run.quads]
            offset = ex.op("fma", run.scale, ex.const(-sign, torch.float32), offset) if sign else offset
        else:
            halves = ((x.word, x.shift + byte) for x in run.quads for byte in (0, 8))
            fields = [f"wide_fields_x{w.width}(words[{k}], {at}, {bits}, {packing.is_signed:d})" for k, at in halves]
        load_halves_together(w, parent, [run.scale, offset])
        scale, shift = (w.as_vector(w.write(x, block), torch.float32) for x in (run.scale, offset))
        block.lines.append(f"i32x{w.width} fields[] = {{{', '.join(fields)}}};")

        together, few, floats = rows_together(self.rows.block), block.child(), f"f32x{w.width}"
        codes = f"{arrays.codes.name} + {packing.run} * {_place(packing, run, self.step, self.rows.block, 'few')}"
        multiply = f"multiply_{'narrow' if is_narrow else 'wide'}_x{w.width}"
        few.lines += [
            f"{floats} products[{together}];",
            f"{multiply}(products, {together}, fields, {len(fields)}, {codes});",
        ]

        row, place = few.child(), _place(packing, run, self.step, self.rows.block, "r")
        unit, activations = (w.vector.splat(torch.float32, f"{x.name}[{place}]") for x in (arrays.units, arrays.totals))
        terms = [("products[r - few]", unit) if run.scale is ONE else (f"products[r - few] * {unit}", scale)]
        terms += [(activations, shift)] * (offset is not ZERO)
        column = f"{packing.tile} * {self.tile} + {run.vector * w.width} - {self.columns.first}"
        total = f"IN_MEMORY_x{w.width}({floats}, {self.sums} + r * {self.columns.block} + {column})"
        row.lines.append(f"{floats} total = {total};")
        row.lines += [f"total = {w.vector.op('fma', torch.float32, [*term, 'total'])};" for term in terms]
        row.lines.append(f"{total} = total;")
        row.close(f"UNROLL for (i64 r = few; r < few + {together}; r++)")
        count = 1 if together == self.rows.block else f"{self.rows.end} - {self.rows.first}"
        few.close(f"for (i64 few = 0; few < {count}; few += {together})")
        block.close("")
