"""The micro-kernel for a GEMV or a skinny GEMM: a few rows, whose time goes to reading the right operand.

That operand is widened in registers and multiplied at once. The left one is copied first, in the order in which the
right one's vectors take the depth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from refcompiler.backends.c import tables
from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.nodes import Routine, each_row
from refcompiler.backends.c.operands import Matrix, Operand, Part, load_halves_together
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder

STRETCH = 64  # a stretch of its columns is a multiple of this, and so of any tile, unless threads need shorter ones


def routines(b: Builder, dot: tl.Dot, sums: ex.Value, pitch: Index) -> tuple[CopyLeft, Multiply]:
    """What is done once for a block of rows, and what for each block of columns. `pitch` is that of `sums`."""
    kernel = Gemv.of(ExpressionWriter(b.kernel, b.config.lanes), dot, b.extents)  # type: ignore[attr-defined]
    size = ix.mul(kernel.block, ix.add(kernel.pitch, kernel.groups))
    left = b.local("left", size, torch.int16 if kernel.pairs else kernel.dtype)
    return CopyLeft(dot, b.extents, left), Multiply(dot, b.extents, left, sums, pitch)


@dataclass(frozen=True)
class CopyLeft(Routine):
    dot: tl.Dot
    extents: Shape
    left: ex.Value

    @cached_property
    def reads(self) -> frozenset[tl.Name]:
        return self.dot.reads

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.left})

    def write(self, w: ExpressionWriter, block: Block) -> None:
        kernel = Gemv.of(w, self.dot, self.extents, self.left)
        each_row(w, block, self.dot.rows, lambda row: kernel.copy_left(row, "r"), kernel.block)


@dataclass(frozen=True)
class Multiply(Routine):
    dot: tl.Dot
    extents: Shape
    left: ex.Value
    sums: ex.Value
    pitch: Index

    @cached_property
    def reads(self) -> frozenset[tl.Name]:
        return self.dot.reads | {self.left}

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.sums})

    def write(self, w: ExpressionWriter, block: Block) -> None:
        rows, columns, kernel = self.dot.rows, self.dot.columns, Gemv.of(w, self.dot, self.extents, self.left)
        count = f"{rows.end} - {rows.first}"
        kernel.multiply(block, self.sums.name, w.size(self.pitch), count, str(columns.first), str(columns.end))


def _is_affine(right: Operand) -> bool:
    """Whether each element is q * scale + zero. A group's scale and zero then apply once, to its sums."""
    if right.along_depth or right.group_length % right.w.width:
        return False
    sums = [part.expr for part in right.parts()]
    are_sums = all(isinstance(x, ex.Op) and x.name == "fma" for x in sums)
    return are_sums and all(right.depth not in term.symbols for x in sums for term in x.operands[1:])


class Gemv:
    """`together` rows and `across` vectors of sums stay in registers. The rows are copied to the array `left`."""

    @classmethod
    def of(cls, w: ExpressionWriter, dot: tl.Dot, extents: Shape, left: ex.Value | None = None) -> Gemv:
        on_twin = ex.Rewriter({dot.axis.symbol: dot.twin.symbol}, extents)(dot.left)
        return cls(w, on_twin, Matrix.of(dot, extents), dot.rows.block, left)

    def __init__(
        self, w: ExpressionWriter, rows_of: ex.Expr, matrix: Matrix, rows: int, left: ex.Value | None = None
    ) -> None:
        self.rows_of, self.left, column, most = rows_of, left, matrix.column, 6 if w.width == 16 else 4
        self.w, self.together = w, -(-rows // -(-rows // most))
        self.block = -(-rows // self.together) * self.together
        self.across = 4 if w.width == 16 or self.together <= 2 else 2  # columns, or vectors of them, at once
        self.across = min(self.across, w.width)
        self.right = right = Operand(w, matrix, self.across * w.width)
        self.is_affine = _is_affine(right) and (self.together <= 2 or w.width == 8)
        if self.is_affine and w.width == 8:  # a tile keeps both halves of its bytes, however many rows there are
            self.across = 4
            self.right = right = Operand(w, matrix, self.across * w.width)
        self.groups = ix.floordiv(right.length, right.group_length) if self.is_affine else 0
        if right.along_depth and w.width >= 8 and self.together <= w.width // 8:
            self.across = 8
        # Where each step of the depth has its own long run of memory, a few steps at a time cross the whole stretch.
        steps, columns = (self._ahead(axis, TUNING.gemv_ahead_in_a_stream) for axis in (right.depth, column))
        has_long_runs = steps == 1 and 0 < columns <= ix.estimate(right.columns, w.kernel.hints)
        self.slab = math.lcm(TUNING.gemv_streams, right.group_length) if has_long_runs and not right.along_depth else 0
        self.dtype = rows_of.dtype
        # Bytes are multiplied as pairs of 16-bit numbers, which doubles the lanes.
        narrow = [ex.unwidened(x) for x in (rows_of, matrix.expr)]
        are_bytes = self.dtype == torch.int32 and all(isinstance(x, ex.Load) and x.dtype == torch.int8 for x in narrow)
        self.pairs = are_bytes and right.along_depth and ix.stride_of(narrow[1].indices[0], right.depth) == 1
        self.pairs = self.pairs and not right.is_ragged and right.span % (2 * w.width) == 0
        self.pitch: Index = ix.mul(ix.ceildiv(right.length, right.grain), right.grain)

    def copy_left(self, row: Block, number: str) -> None:
        """Within a block that is in one row, which is that `number` of the block."""
        assert self.left is not None
        w, right = self.w, self.right
        w.extents, period, length = right.extents, right.period, self.w.size(right.length)
        into, scope = f"{self.left.name} + {number} * {self.w.size(self.pitch)}", row.child(conditional=True)
        if period > 1:
            loop, run = scope.child([right.depth], conditional=True), w.width * period
            k = right.depth
            place = f"{k} / {run} * {run} + {k} % {period} * {w.width} + {k} % {run} / {period}"
            scope.lines.append(f"__builtin_memset({into}, 0, 4 * {self.w.size(self.pitch)});")
            loop.lines.append(f"({into})[{place}] = {w.write(self.rows_of, loop).text};")
            loop.close(f"for (i64 {right.depth} = 0; {right.depth} < {length}; {right.depth}++)")
            return scope.close("")
        is_even = self.pitch == right.length
        on = f"ALL_x{w.width}" if is_even else "on"
        loop = scope.child([right.depth], right.depth, on, conditional=True)
        if not is_even:
            scope.lines.append(f"__builtin_memset({into}, 0, 4 * {self.w.size(self.pitch)});")
            loop.lines.append(f"lanes on = first_x{w.width}({length} - {right.depth});")
        x = w.as_vector(w.write(self.rows_of, loop), self.dtype)
        loop.lines.append(f"store_{w.vector.in_memory(self.left.dtype)}({into} + {right.depth}, {x}, {on});")
        loop.close(f"for (i64 {right.depth} = 0; {right.depth} < {length}; {right.depth} += {w.width})")
        if self.is_affine:
            self._sum_groups(scope, number, into)
        scope.close("")

    def multiply(self, parent: Block, sums: str, pitch: str, rows: str, start: str, stop: str) -> None:
        """sums[row * pitch + column - start], for whole groups of rows and of columns."""
        w, right, group = self.w, self.right, parent.child(conditional=True)
        parts, vector = right.parts(), w.vector.type(self.dtype)
        length, slabs = self.w.size(right.length), ""
        tile = group.child([] if right.along_depth else [right.step])
        tile.lines.append(f"{vector} acc[{self.together}][{self.across}] = {{0}};")
        into, each = f"{sums} + (few + r) * {pitch} + at - {start}", f"UNROLL for (int c = 0; c < {self.across}; c++)"
        if right.along_depth:
            # Memory is read fastest in several distant streams at once, so the columns of a tile lie `gap` apart.
            group.lines.append(f"i64 gap = ({stop} - {start} + {self.across - 1}) / {self.across};")
            self._along_depth(tile, parts, stop)
            total = f"{vector} total = sum_each_{vector}(acc[r], {self.across});"
            finish, end, step = f"{{ {total} {each} ({into})[c * gap] = total[c]; }}", f"{start} + gap", 1
        else:
            depths = "0", length
            if self.slab:
                depths = "slab", f"min_index(slab + {self.slab}, {length})"
                slabs = f"for (i64 slab = 0; !slab || slab < {length}; slab += {self.slab}) "
                so_far = f"load_{vector}({into} + c * {w.width}, ALL_x{w.width})"
                tile.lines.append(f"if (slab) {self._each_row} {each} acc[r][c] = {so_far};")
            self._along_columns(tile, parts, *depths)
            store = f"store_{vector}({into} + c * {w.width}, acc[r][c], ALL_x{w.width});"
            finish, end, step = f"{each} {store}", stop, right.span
        tile.lines.append(f"{self._each_row} {finish}")
        few = f"for (i64 few = 0; few < {rows}; few += {self.together})"
        tile.close(f"{slabs}for (i64 at = {start}; at < {end}; at += {step}) {few}")
        group.close("")

    @property
    def _each_row(self) -> str:
        return f"UNROLL for (int r = 0; r < {self.together}; r++)"

    def _add(self, block: Block, column: str, left: str, right: str, sums: str = "acc") -> None:
        total, spell = f"{sums}[r][{column}]", self.w.vector
        if self.dtype.is_floating_point:
            new = spell.op("fma", self.dtype, [left, right, total])
        else:
            new = spell.op("add", self.dtype, [total, ix.parenthesize(spell.op("mul", self.dtype, [left, right]))])
        block.lines.append(f"{self._each_row} {total} = {new};")

    def _left_at(self, depth: str) -> str:
        assert self.left is not None
        return f"{self.left.name}[(few + r) * {self.w.size(self.pitch)} + {depth}]"

    def _ahead(self, axis: Symbol, size: int) -> int:
        """How far along an axis the largest tensor moves by that many bytes."""
        if not (main := self.right.main) or not (pace := ix.stride_of(main.at[0], axis)):
            return 0
        return -(-size // max(abs(ix.estimate(pace, self.w.kernel.hints)) * main.dtype.itemsize, 1))

    def _along_depth(self, tile: Block, parts: list[Part], stop: str) -> None:
        w, right = self.w, self.right

        def steps(step: Block, masked: bool) -> None:
            column = step.child([right.column])
            column.lines.append(f"i64 {right.column} = min_index(at + c * gap, {stop} - 1);")
            if not masked and (ahead := self._ahead(right.column, TUNING.gemv_ahead_in_a_stream)):
                right.prefetch(column, parts, right.column, ahead)
            lanes = right.lanes(column)
            if not masked:
                tables.look_up(w, lanes, [part.expr for part in parts])
            for k, part in list(enumerate(parts))[:: 1 + self.pairs]:
                left = f"&{self._left_at(f'{right.span} * {right.step} + {k * w.width}')}"
                if self.pairs:
                    (load,) = ex.loads([part.expr])[:1]
                    bytes_at = f"&{load.value.name}[{w.index(load.at[0], lanes)}]"
                    lanes.lines.append(f"i32x{w.width} pairs{k} = load_pairs_x{w.width}({bytes_at});")
                    lanes.lines.append(
                        f"{self._each_row} acc[r][c] = add_pairs_x{w.width}(acc[r][c], {left}, pairs{k});"
                    )
                else:
                    x = w.declare(lanes, self.dtype, True, right.vector(part, lanes, masked)).text
                    self._add(lanes, "c", f"load_{w.vector.type(self.dtype)}({left}, ALL_x{w.width})", x)
            lanes.close("")
            column.close(f"UNROLL for (int c = 0; c < {self.across}; c++)")

        right.depth_steps(tile, steps)

    def _along_columns(self, tile: Block, parts: list[Part], first: str, end: str) -> None:
        right = self.right
        tile.lines.append(f"i64 {right.step} = at / {right.span};")

        def through_depth(masked: bool, test: str) -> None:
            branch = tile.child(conditional=True)
            for numbers in self._passes(parts):
                lanes = right.lanes(branch)
                some = {k: parts[k] for k in numbers}
                row, scale = (partial(write, parts=some, masked=masked) for write in (self._add_row, self._scale_group))
                right.depth_loops(lanes, first, end, row, scale)
                lanes.close("")
            branch.close(test)

        through_depth(False, f"if (at + {right.span} <= {self.w.size(right.columns)})" * right.is_ragged)
        if right.is_ragged:
            through_depth(True, "else")

    def _passes(self, parts: list[Part]) -> list[Sequence[int]]:
        """The parts of each pass through the depth. If their sums would not fit the registers, it takes two.

        Parts that read the same bytes stay together.
        """
        if self.w.width == 16 or self.together * self.across <= 8:
            return [range(len(parts))]
        return [range(0, len(parts), 2), range(1, len(parts), 2)]

    def _term(self, block: Block, part: Part, number: int, masked: bool) -> str:
        """One operand of an affine part, or else the whole of it."""
        part = part._replace(expr=part.expr.operands[number]) if self.is_affine else part
        return self.w.declare(block, self.dtype, True, self.right.vector(part, block, masked)).text

    def _add_row(self, block: Block, depth: str, parts: dict[int, Part], masked: bool) -> None:
        right = self.right
        if 0 in parts and (ahead := self._ahead(right.depth, TUNING.gemv_ahead)):
            right.prefetch(block, right.parts(), right.depth, max(ahead, TUNING.gemv_streams))
        left = self.w.vector.splat(self.dtype, self._left_at(depth))
        for k, part in parts.items():
            self._add(block, str(k), left, self._term(block, part, 0, masked), "in_group" if self.is_affine else "acc")

    def _scale_group(self, group: Block, parts: dict[int, Part], masked: bool) -> None:
        if not self.is_affine:
            return
        group.lines.insert(0, f"{self.w.vector.type(self.dtype)} in_group[{self.together}][{self.across}] = {{0}};")
        total = self.w.vector.splat(self.dtype, self._group_total("(few + r)", str(self.right.group)))
        if not masked:
            load_halves_together(self.w, group, [x for part in parts.values() for x in part.expr.operands[1:]])
        for k, part in parts.items():
            self._add(group, str(k), f"in_group[r][{k}]", self._term(group, part, 1, masked))
            self._add(group, str(k), total, self._term(group, part, 2, masked))

    def _group_total(self, row: str, group: str) -> str:
        """The sum of a row's activations over a group. These lie after all the rows."""
        assert self.left is not None
        return f"{self.left.name}[{self.block} * {self.w.size(self.pitch)} + {self.block} * {group} + {row}]"

    def _sum_groups(self, scope: Block, row: str, copy: str) -> None:
        w, length, vector = self.w, self.right.group_length, self.w.vector.type(self.dtype)
        loads = (f"load_{vector}({copy} + {length} * g + {k}, {w.all_lanes})" for k in range(0, length, w.width))
        total = f"sum_each_{vector}(({vector}[]){{{' + '.join(loads)}}}, 1)[0]"
        scope.lines.append(f"for (i64 g = 0; g < {w.size(self.groups)}; g++) {self._group_total(row, 'g')} = {total};")
