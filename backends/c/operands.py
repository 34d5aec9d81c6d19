"""Computes a Dot's right operand a vector at a time, along whichever of its two axes runs along memory.

Those axes are its columns and its *depth*, which is K, the axis that is summed.

The operand is any expression. Its divisions say how to step through it: `k // 32` is the same in all lanes of a
vector, and `k // 2` moves evenly if one vector takes the even k and the next the odd. So nibbles and scales by group
need no code of their own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.tile import nodes as tl

_LONGEST_PERIOD, _MOST_VECTORS, CACHE_LINE = 8, 8, 64


class Part(NamedTuple):
    """One vector of a step. Lane l holds the element at `offset + period * l` of the step."""

    offset: int
    expr: ex.Expr


class Matrix(NamedTuple):
    """A right operand, with the axes of its columns and of K. `extents` are those of all the axes in scope."""

    expr: ex.Expr
    extents: Shape
    column: Symbol
    depth: Symbol
    starts_anywhere: bool = False  # whether its slices do, and so cannot be taken in whole steps along the depth

    @classmethod
    def in_kernel(cls, kernel: kn.Kernel, phase: kn.Phase) -> Matrix:
        assert phase.dot
        extents = kernel.outer + phase.inner
        return cls(phase.dot.right, extents, ix.axis(len(kernel.outer) - kernel.is_product), ix.axis(len(extents) - 1))

    @classmethod
    def of(cls, dot: tl.Dot, extents: Shape) -> Matrix:
        return cls(dot.right, extents, dot.columns.symbol, dot.twin.symbol)


def prefetch_lines(w: ExpressionWriter, block: Block, places: Iterable[tuple[ex.Value, Index]]) -> None:
    """Once for each cache line that some addresses lie in."""
    lines: dict[tuple[ex.Value, Index, int], Index] = {}
    for value, address in places:
        offset = ix.linear(address)[1]
        lines.setdefault((value, ix.sub(address, offset), offset * value.dtype.itemsize // CACHE_LINE), address)
    for (value, *_), address in lines.items():
        w.prefetch(block, w.address(value, address, block), cache=2)


def load_halves_together(w: ExpressionWriter, block: Block, exprs: list[ex.Expr]) -> None:
    """Where two bf16 loads take turns in memory, as a scale and its zero may, one load of 32-bit lanes serves both."""
    loads = [load for load in ex.loads(exprs) if load.dtype == torch.bfloat16 and not load.children]
    for first in (load for load in loads if load not in ex.lazy(exprs) and w.lane_stride(load.at[0], block) == 2):
        second = ex.Load(first.value, (ix.add(first.at[0], 1),))
        if second in loads and second not in ex.lazy(exprs) and first not in block.known:
            address, floats = w.address(first.value, first.at[0], block), w.vector.type(torch.float32)
            both = w.declare(block, torch.int32, True, f"IN_MEMORY_x{w.width}(i32x{w.width}, {address})").text
            block.known[first] = w.declare(block, first.dtype, True, f"({floats})({both} << 16)")
            block.known[second] = w.declare(block, first.dtype, True, f"({floats})({both} & -65536)")


class Operand:
    def __init__(self, w: ExpressionWriter, matrix: Matrix, panel: int, least_span: int = 1) -> None:
        self.w, (self.expr, self.extents, column, self.depth, _), self.column = w, matrix, matrix.column
        self.columns, self.length = self.extent(column), self.extent(self.depth)
        self.step, self.lane, self.group = ix.axes(3, len(self.extents))
        loads = sorted(ex.loads([self.expr]), key=lambda load: -ix.estimate(load.value.numel, w.kernel.hints))
        self.main = loads[0] if loads else None
        self.along_depth = bool(loads) and self._pace(loads[0], self.depth) < self._pace(loads[0], column)
        divisors, width = self._divisors(self.depth), w.width
        if matrix.starts_anywhere:
            self.along_depth, divisors = False, []
        self.period, self.group_length = 1, 1
        if self.along_depth:
            self.period = max((d for d in divisors if d <= _LONGEST_PERIOD and width % d == 0), default=1)
            least, line = max(width * self.period, least_span), CACHE_LINE // loads[0].dtype.itemsize * self.period
            spans = [n for n in (least, line // 2, line, *divisors) if n % least == 0 and n <= width * _MOST_VECTORS]
            self.span = max(spans, key=lambda n: (ix.exact_div(self.length, n) is not None, n))
        else:
            self.span = panel
            self.group_length = max((d for d in divisors if ix.exact_div(self.length, d) and d <= 256), default=1)
        self.grain = math.lcm(16, self.span if self.along_depth else self.group_length)  # where a slice may start

    def extent(self, axis: Symbol) -> Index:
        return self.extents[ix.axis_number(axis) or 0]

    def _divisors(self, axis: Symbol) -> list[int]:
        atoms = (atom for node in ex.walk([self.expr]) for index in node.indices for atom in ix.atoms(index))
        pairs = (ix.operands(atom) for atom in atoms if isinstance(atom, ix.FloorDiv | ix.Mod))
        return [divisor for number, divisor in pairs if type(divisor) is int and axis in ix.symbols(number)]

    def _pace(self, load: ex.Load, axis: Symbol) -> float:
        terms = ix.linear(load.at[0])[0].items()
        paces = (abs(ix.estimate(c, self.w.kernel.hints)) for atom, c in terms if axis in ix.leaves(atom))
        return min(paces, default=math.inf)

    @property
    def plain_strides(self) -> tuple[Index, Index] | None:
        """Along the columns and along the depth, if it is a float32 matrix in memory."""
        if not isinstance(self.expr, ex.Load):
            return None
        along, down = (ix.stride_of(self.expr.at[0], axis) for axis in (self.column, self.depth))
        return (along, down) if 1 in (along, down) and None not in (along, down) else None

    @property
    def axis(self) -> Symbol:
        return self.depth if self.along_depth else self.column

    def parts(self, other: ex.Expr | None = None) -> list[Part]:
        """Or those of an `other` operand, in the same order. Puts the writer in the extents that they need."""
        width, period, extents = self.w.width, self.period, list(self.extents)
        mapping = {}
        if self.group_length > 1:
            mapping[self.depth] = ix.add(ix.mul(self.group, self.group_length), self.depth)
            extents[ix.axis_number(self.depth) or 0] = self.group_length
        extents += [ix.ceildiv(self.extent(self.axis), self.span), width, ix.ceildiv(self.length, self.group_length)]
        self.w.extents, found = tuple(extents), []
        for offset in (start + phase for start in range(0, self.span, width * period) for phase in range(period)):
            mapping[self.axis] = ix.add(ix.mul(self.step, self.span), ix.mul(self.lane, period), offset)
            found.append(Part(offset, ex.Rewriter(mapping, self.w.extents)(other or self.expr)))
        return found

    @property
    def is_ragged(self) -> bool:
        return ix.exact_div(self.extent(self.axis), self.span) is None

    def lanes(self, parent: Block) -> Block:
        """The block in which parts are computed, within one that declares the step."""
        block = parent.child([self.lane], self.lane, f"ALL_x{self.w.width}")
        block.lines.append(f"i64 {self.lane} = 0;")
        return block

    def vector(self, part: Part, block: Block, masked: bool) -> str:
        """Its text. If `masked`, it is zero past the end of the axis."""
        w, dtype = self.w, self.expr.dtype
        if not masked:
            return w.as_vector(w.write(part.expr, block), dtype)
        left = f"{w.index(self.extent(self.axis), block)} - {self.span} * {self.step} - {part.offset}"
        on, zero = w.fresh("on"), w.declare(block, dtype, True, "{0}").text
        block.lines.append(f"lanes {on} = first_x{w.width}(max_index({left} + {self.period - 1}, 0) / {self.period});")
        inside = block.child(on=on, conditional=True)
        value = w.as_vector(w.write(part.expr, inside), dtype)
        inside.lines.append(f"{zero} = {w.vector.op('where', dtype, [f'mask_x{w.width}({on})', value, zero])};")
        inside.close(f"if ({on})")
        return zero

    def depth_loops(
        self,
        parent: Block,
        first: str,
        end: str,
        body: Callable[[Block, str], None],
        after_group: Callable[[Block], None] = lambda block: None,
    ) -> None:
        """For lanes along the columns. What a group shares is computed once. `body` also gets the depth."""
        group, length = parent.child([self.group]), self.group_length
        if length > 1:
            self.prefetch(group, self.parts(), self.step, 1, is_main=False)
        inside = (group if length > 1 else parent).child([self.depth])
        lanes = inside.child(lane=self.lane)
        body(lanes, f"({length} * {self.group} + {self.depth})" if length > 1 else str(self.depth))
        lanes.close("")
        first, end, count = (first, end, None) if length == 1 else ("0", str(length), (first, end))
        unroll = '_Pragma("GCC unroll 4") ' * (length > 1)
        inside.close(f"{unroll}for (i64 {self.depth} = {first}; {self.depth} < {end}; {self.depth}++)")
        if count:
            after_group(group)
            g = self.group
            group.close(f"for (i64 {g} = ({count[0]}) / {length}; {length} * {g} < {count[1]}; {g}++)")

    def depth_steps(self, parent: Block, body: Callable[[Block, bool], None]) -> None:
        """For lanes along the depth. `body` is also told if some lanes of the step may be past the end."""
        s, length = self.step, ix.parenthesize(self.w.index(self.length, Block()))
        for masked in (False, True)[: 1 + self.is_ragged]:
            body(step := parent.child([s], conditional=True), masked)
            first, end = (f"{length} / {self.span}", f"({length} + {self.span - 1})") if masked else ("0", length)
            step.close(f"for (i64 {s} = {first}; {s} < {end} / {self.span}; {s}++)")

    def is_contiguous(self, load: ex.Load, second: ex.Expr) -> bool:
        """Whether two parts are one stretch of memory."""
        follows = isinstance(second, ex.Load) and ix.sub(second.at[0], load.at[0]) == self.w.width
        return follows and ix.stride_of(load.at[0], self.lane) == 1

    def prefetch(self, block: Block, parts: list[Part], axis: Symbol, distance: int, is_main: bool = True) -> None:
        """The cache lines of a step that much further along an axis, in the largest tensor or in the others."""
        places = []
        for load in ex.loads(part.expr for part in parts):
            is_wanted = self.main and (load.value is self.main.value) == is_main
            if is_wanted and not self._is_gathered(load) and (is_main or self.depth not in load.symbols):
                places.append((load.value, ix.substitute(load.at[0], {self.lane: 0, axis: ix.add(axis, distance)})))
        prefetch_lines(self.w, block, places)

    def _is_gathered(self, load: ex.Load) -> bool:
        """Then its address would itself take a load, further on, where there may be nothing."""
        moving = self.lane, self.step, self.column, self.depth
        return not all(child.symbols.isdisjoint(moving) for child in load.children)

    def pack(self, parent: Block, panel: int, into: str, columns: tuple[str, str], depths: tuple[str, str]) -> None:
        """Fills into[depth - first depth][column - first column], with up to `grain` rows more."""
        w, (start, stop), (first, end) = self.w, columns, depths
        if strides := self.plain_strides:
            assert isinstance(self.expr, ex.Load)
            block, (along, down) = parent.child([self.column, self.depth], conditional=True), strides
            block.lines.append(f"i64 from_column = {start}, from_depth = {first}, depths = {end} - from_depth;")
            origin = ix.substitute(self.expr.at[0], {self.column: 0, self.depth: 0})
            corner, across, downward = (w.index(index, block) for index in (origin, along, down))
            source = f"&{self.expr.value.name}[{corner} + from_column * ({across}) + from_depth * ({downward})]"
            way, stride = ("along", downward) if along == 1 else ("across", across)
            block.lines.append(f"pack_{way}({into}, {source}, depths, {stop} - from_column, {stride});")
            return block.close("")
        parts, scope = self.parts(), parent.child(conditional=True)
        scope.lines.append(f"i64 from_depth = {first}, to_depth = {end};")
        step, full = scope.child([self.step]), f"ALL_x{w.width}"
        if not self.along_depth:
            step.lines.append(f"i64 {self.step} = {start} / {panel};")

            def row(block: Block, depth: str) -> None:
                for part in parts:
                    x = self.vector(part, block, self.is_ragged)
                    block.lines.append(
                        f"store_f32x{w.width}({into} + ({depth} - from_depth) * {panel} + {part.offset}, {x}, {full});"
                    )

            lanes = self.lanes(step)
            self.depth_loops(lanes, "from_depth", "to_depth", row)
            lanes.close("")
            step.close("")
            return scope.close("")
        step.lines.append(f"f32x{w.width} squares[{len(parts)}][{w.width}];")
        column = step.child([self.column])
        column.lines.append(f"i64 {self.column} = min_index({start} + across + c, {stop} - 1);")
        lanes = self.lanes(column)
        for k, part in enumerate(parts):
            lanes.lines.append(f"squares[{k}][c] = {self.vector(part, lanes, self.is_ragged)};")
        lanes.close("")
        column.close(f"for (int c = 0; c < {w.width}; c++)")
        within = f"k / {self.period} * {w.width * self.period} + k % {self.period}"
        place = f"({self.span} * {self.step} - from_depth + {within})"
        step.lines.append(
            f"for (int k = 0; k < {len(parts)}; k++) "
            f"store_transposed_x{w.width}({into} + {place} * {panel} + across, squares[k], {self.period * panel});"
        )
        step.close(
            f"for (i64 across = 0; across < {panel}; across += {w.width}) "
            f"for (i64 {self.step} = from_depth / {self.span}; {self.span} * {self.step} < to_depth; {self.step}++)"
        )
        scope.close("")
