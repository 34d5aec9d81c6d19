"""Writes a Dot for a few rows, where the time goes to reading the right operand.

That operand is widened in registers and multiplied at once. The left one is copied first, in the order in which the
right one's vectors take the depth.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.operands import Operand, Part
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol

MOST_ROWS = 16
STRETCH = 64  # its columns come in multiples of this
_AHEAD_BYTES = 4096


class ThinProduct:
    def __init__(self, w: ExpressionWriter, phase: kn.Phase, column: Symbol, rows: int, name: str) -> None:
        (self.dot,) = (s for s in phase.statements if isinstance(s, kn.Dot))
        most = 6 if w.width == 16 else 4
        self.w, self.together = w, -(-rows // -(-rows // most))
        self.block = -(-rows // self.together) * self.together
        self.across = 4 if w.width == 16 or self.together <= 2 else 2  # columns, or vectors of them, at once
        self.across = min(self.across, w.width)
        self.right = right = Operand(w, phase, column, self.across * w.width)
        self.dtype = self.dot.left.dtype
        # Bytes are multiplied as pairs of 16-bit numbers, which doubles the lanes.
        narrow = [ex.unwidened(x) for x in self.dot.exprs]
        are_bytes = self.dtype == torch.int32 and all(isinstance(x, ex.Load) and x.dtype == torch.int8 for x in narrow)
        self.pairs = are_bytes and right.along_depth and ix.stride_of(narrow[1].indices[0], right.depth) == 1
        self.pairs = self.pairs and not right.is_ragged and right.span % (2 * w.width) == 0
        self.pitch: Index = ix.mul(ix.ceildiv(right.length, right.grain), right.grain)
        kind = torch.int16 if self.pairs else self.dtype
        self.left = ex.Value(name, kind, (ix.mul(self.block, self.pitch),), torch.device("cpu"))

    def _size(self, index: Index) -> str:
        return ix.parenthesize(self.w.index(index, Block()))

    def copy_left(self, row: Block, number: str) -> None:
        """Within a block that is in one row, which is that `number` of the block."""
        w, right = self.w, self.right
        w.extents, period, length = right.extents, right.period, self._size(right.length)
        into, scope = f"{self.left.name} + {number} * {self._size(self.pitch)}", row.child(conditional=True)
        if period > 1:
            loop, run = scope.child([right.depth], conditional=True), w.width * period
            k = right.depth
            place = f"{k} / {run} * {run} + {k} % {period} * {w.width} + {k} % {run} / {period}"
            scope.lines.append(f"__builtin_memset({into}, 0, 4 * {self._size(self.pitch)});")
            loop.lines.append(f"({into})[{place}] = {w.write(self.dot.left, loop).text};")
            loop.close(f"for (i64 {right.depth} = 0; {right.depth} < {length}; {right.depth}++)")
            return scope.close("")
        is_even = self.pitch == right.length
        on = f"ALL_x{w.width}" if is_even else "on"
        loop = scope.child([right.depth], right.depth, on, conditional=True)
        if not is_even:
            scope.lines.append(f"__builtin_memset({into}, 0, 4 * {self._size(self.pitch)});")
            loop.lines.append(f"lanes on = first_x{w.width}({length} - {right.depth});")
        x = w.as_vector(w.write(self.dot.left, loop), self.dtype)
        loop.lines.append(f"store_{w.vector.in_memory(self.left.dtype)}({into} + {right.depth}, {x}, {on});")
        loop.close(f"for (i64 {right.depth} = 0; {right.depth} < {length}; {right.depth} += {w.width})")
        scope.close("")

    def multiply(self, parent: Block, sums: str, pitch: str, rows: str, start: str, stop: str) -> None:
        """sums[row * pitch + column - start], for whole groups of rows and of columns."""
        w, right, group = self.w, self.right, parent.child(conditional=True)
        parts, vector = right.parts(), w.vector.type(self.dtype)
        tile = group.child([] if right.along_depth else [right.step])
        tile.lines.append(f"{vector} acc[{self.together}][{self.across}] = {{0}};")
        into = f"{sums} + (few + r) * {pitch} + at - {start}"
        if right.along_depth:
            self._along_depth(tile, parts, stop)
            total = f"{vector} total = sum_each_{vector}(acc[r], {self.across});"
            finish, step = f"{{ {total} __builtin_memcpy({into}, &total, {4 * self.across}); }}", self.across
        else:
            self._along_columns(tile, parts)
            store = f"store_{vector}({into} + c * {w.width}, acc[r][c], ALL_x{w.width});"
            finish, step = f"UNROLL for (int c = 0; c < {self.across}; c++) {store}", right.span
        tile.lines.append(f"{self._each_row} {finish}")
        tile.close(
            f"for (i64 at = {start}; at < {stop}; at += {step}) for (i64 few = 0; few < {rows}; few += {self.together})"
        )
        group.close("")

    @property
    def _each_row(self) -> str:
        return f"UNROLL for (int r = 0; r < {self.together}; r++)"

    def _add(self, block: Block, column: str, left: str, right: str) -> None:
        total, spell = f"acc[r][{column}]", self.w.vector
        if self.dtype.is_floating_point:
            new = spell.op("fma", self.dtype, [left, right, total])
        else:
            new = spell.op("add", self.dtype, [total, ix.parenthesize(spell.op("mul", self.dtype, [left, right]))])
        block.lines.append(f"{self._each_row} {total} = {new};")

    def _left_at(self, depth: str) -> str:
        return f"{self.left.name}[(few + r) * {self._size(self.pitch)} + {depth}]"

    def _prefetch(self, block: Block, parts: list[Part], axis: Symbol, multiple: int) -> None:
        """Short runs of memory end before the processor has noticed them."""
        for load in self.right.streams(parts):
            pace = ix.stride_of(load.at[0], axis)
            if pace and (size := abs(ix.estimate(pace, self.w.kernel.hints)) * load.dtype.itemsize):
                ahead = ix.mul(pace, max(_AHEAD_BYTES // (size * multiple), 1) * multiple)
                block.lines.append(
                    f"__builtin_prefetch(&{load.value.name}[{self.w.index(ix.add(load.at[0], ahead), block)}]);"
                )

    def _along_depth(self, tile: Block, parts: list[Part], stop: str) -> None:
        w, right = self.w, self.right
        whole = self._size(ix.floordiv(right.length, right.span))

        def steps(masked: bool, close: Callable[[Block], None]) -> None:
            step = tile.child([right.step], conditional=True)
            column = step.child([right.column])
            is_even = ix.exact_div(right.columns, self.across) is not None
            column.lines.append(f"i64 {right.column} = {'at + c' if is_even else f'min_index(at + c, {stop} - 1)'};")
            lanes = right.lanes(column)
            if not masked:
                self._prefetch(lanes, parts, right.column, self.across)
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
            close(step)

        steps(False, lambda step: step.close(f"for (i64 {right.step} = 0; {right.step} < {whole}; {right.step}++)"))
        if right.is_ragged:
            s = right.step
            last = f"for (i64 {s} = {whole}; {right.span} * {s} < {self._size(right.length)}; {s}++)"
            steps(True, lambda step: step.close(last))

    def _along_columns(self, tile: Block, parts: list[Part]) -> None:
        w, right = self.w, self.right
        tile.lines.append(f"i64 {right.step} = at / {right.span};")

        def sweep(masked: bool, test: str) -> None:
            def row(block: Block, depth: str) -> None:
                self._prefetch(block, parts, right.depth, 8)
                for k, part in enumerate(parts):
                    x = w.declare(block, self.dtype, True, right.vector(part, block, masked)).text
                    self._add(block, str(k), w.vector.splat(self.dtype, self._left_at(depth)), x)

            branch = tile.child(conditional=True)
            lanes = right.lanes(branch)
            right.depth_loops(lanes, "0", self._size(right.length), row)
            lanes.close("")
            branch.close(test)

        sweep(False, f"if (at + {right.span} <= {self._size(right.columns)})" * right.is_ragged)
        if right.is_ragged:
            sweep(True, "else")
