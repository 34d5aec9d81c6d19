"""Writes a kernel whose Dots fill scratch arrays, as those of attention do.

A task is a block of rows. A Dot is done for the whole block, and the phases between two Dots a row at a time, so that
a wide matrix exists only as a few rows in cache. Right operands are packed once for each batch that a thread meets.
"""

from __future__ import annotations

import itertools

from refcompiler.backends.c import spelling, thin
from refcompiler.backends.c.expressions import Block
from refcompiler.backends.c.operands import Operand
from refcompiler.backends.c.product import TILE_ROWS, BlockWriter, uses_panels
from refcompiler.ir import blocks
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

_ROWS = 48  # fewer would read the panels too often, and more would blunt a window
_ALIGNMENT = 64  # of a window: a whole number of panels, and of the vectors that a phase takes at once


def _dot_of(phase: kn.Phase) -> kn.Dot | None:
    return phase.statements[0] if isinstance(phase.statements[0], kn.Dot) else None


def _uses(phases: list[kn.Phase]) -> set[ex.Value | ex.Var]:
    statements = [statement for phase in phases for statement in phase.statements]
    nodes = ex.walk(expr for statement in statements for expr in statement.exprs)
    found = {node.value if isinstance(node, ex.Load) else node for node in nodes if isinstance(node, ex.Load | ex.Var)}
    found.update(s.buffer for s in statements if isinstance(s, kn.Store))
    return found.union(s.result for s in statements if isinstance(s, kn.Dot))


def _row_variables(phases: list[kn.Phase]) -> list[ex.Var]:
    found: list[ex.Var] = []
    for phase in phases:
        for s in phase.statements:
            found += s.vars if isinstance(s, kn.Fold) else [s.var] if isinstance(s, kn.Let) and not phase.inner else []
    return found


class ChainWriter(BlockWriter):
    def __init__(self, name: str, kernel: kn.Kernel, width: int, panel: int) -> None:
        super().__init__(name, kernel, width)
        self.panel = panel if uses_panels(kernel, panel) else 0
        self.column, rows = ix.axis(len(kernel.outer)), ix.estimate(self.rows, kernel.hints)
        runs = itertools.groupby(kernel.phases, lambda phase: _dot_of(phase))
        self.segments = [list(phases) for _, phases in runs]
        dots = [phase for phase in kernel.phases if _dot_of(phase)]
        self.thin: dict[kn.Phase, thin.ThinProduct] = {}
        self.rights: dict[kn.Phase, Operand] = {}
        if self.panel:
            sizes = [-(-rows // -(-rows // most) // TILE_ROWS) * TILE_ROWS for most in (_ROWS, _ROWS // 2, 2 * _ROWS)]
            self.block = kernel.choose("tile", sizes[0], sizes)
            self.rights = {phase: Operand(self.w, phase, self.column, panel) for phase in dots}
        else:
            rows = min(rows, thin.MOST_ROWS)
            self.thin = {p: thin.ThinProduct(self.w, p, self.column, rows, f"left{k}") for k, p in enumerate(dots)}
            self.block = self.thin[dots[0]].block
        self.window = blocks.find_window(kernel) if self.panel else None
        uses = [_uses(segment) for segment in self.segments]
        # An array that a Dot touches, or that two segments do, is kept for every row of the block.
        self.kept = [x for x in kernel.scratch if sum(x in used for used in uses) > 1 or x in _uses(dots)]

    def _pitch(self, array: ex.Value) -> Index:
        """Rows hold whole panels, and lie an odd number of cache lines apart."""
        return ix.add(ix.mul(ix.ceildiv(array.shape[0], _ALIGNMENT), _ALIGNMENT), 16)

    def _depth(self, right: Operand) -> Index:
        return ix.mul(ix.ceildiv(right.length, right.grain), right.grain)

    def private_arrays(self) -> dict[ex.Value, Index]:
        arrays = [x for x in self.kernel.scratch if x not in self.kept]
        arrays += [self.array(f"{x.name}_rows", ix.mul(self.block, self._pitch(x)), x.dtype) for x in self.kept]
        for k, right in enumerate(self.rights.values()):
            arrays.append(
                self.array(f"panels{k}", ix.mul(ix.ceildiv(right.columns, self.panel), self._depth(right), self.panel))
            )
        arrays += [self.array("doubts", 1)] * bool(self.window)
        return self.bytes_of(*arrays, *(product.left for product in self.thin.values()))

    def task_grid(self) -> list[tuple[str, Index, int]]:
        return [*self.batch_grid(), ("turn", ix.ceildiv(self.rows, self.block), 1)]

    def work(self) -> Index:
        return ix.mul(super().work(), 1 if self.panel else 2)

    def span(self, phase: kn.Phase) -> tuple[str, str]:
        return ("low", "high") if self.window and phase in self.window.phases else super().span(phase)

    def task(self, task: Block) -> None:
        turns = ix.ceildiv(self.rows, self.block)
        # Blocks are taken from both ends in turn, so that threads have equal work under a causal mask.
        task.lines.append(f"i64 top = (turn % 2 ? {self.size(turns)} - 1 - turn / 2 : turn / 2) * {self.block};")
        task.lines.append(f"i64 bottom = min_index(top + {self.block}, {self.size(self.rows)});")
        if self.rights:
            shared, test = self.once_for(task, turns)
            self._pack(shared)
            shared.close(test)
        if self.window:
            self._find_window(task, self.window)
        attempt = task.child(conditional=True)
        for number, segment in enumerate(self.segments):
            if _dot_of(segment[0]):
                (self._multiply if self.panel else self._multiply_few)(segment[0], attempt)
            else:
                self._rows(number, attempt)
        if self.window:
            extent = self.size(self.window.extent)
            attempt.lines += [f"if (sure || (!low && high == {extent})) break;", f"low = 0, high = {extent};"]
        attempt.close("for (i32 sure = 1;;)" if self.window else "")

    def _pack(self, block: Block) -> None:
        if self.window:
            block.lines.append("i32 sure = 1;")
        for k, (phase, right) in enumerate(self.rights.items()):
            self.w.extents, loop = right.extents, block.child(conditional=True)
            columns, length = self.size(right.columns), self.size(right.length)
            loop.lines.append(f"f32 *panel = panels{k} + start * {self.size(self._depth(right))};")
            loop.lines.append(f"i64 stop = min_index(start + {self.panel}, {columns});")
            right.pack(loop, self.panel, "panel", ("start", "stop"), ("0", length))
            if self.window and phase in self.window.phases:
                loop.lines.append(f"sure &= all_below(panel, {length} * {self.panel}, {blocks.MODERATE}f);")
            loop.close(f"for (i64 start = 0; start < {columns}; start += {self.panel})")
        if self.window:
            for x in self.window.by_column:
                self._test_columns(
                    block, ex.op("not", blocks.is_ordinary(x)), ("0", self.size(self.window.extent)), "sure = 0;"
                )
            block.lines.append("doubts[0] = !sure;")

    def _test_columns(self, parent: Block, condition: ex.Expr, span: tuple[str, str], if_any: str) -> None:
        assert self.window is not None
        w, self.w.extents = self.w, (*self.kernel.outer, self.window.extent)

        def body(block: Block, _copy: str) -> None:
            code = w.write(condition, block)
            block.lines.append(
                f"if ({f'{block.on} & lanes_x{w.width}({code.text})' if code.is_vector else code.text}) {if_any}"
            )

        self.vector_loops(parent, self.column, span, self.window.extent, 1, body)

    def _find_window(self, task: Block, window: blocks.Window) -> None:
        """Bounds that the mask states are solved for. Then columns are tried from both ends, until one counts."""
        w, extent, self.w.extents = self.w, self.size(window.extent), self.kernel.outer
        task.lines.append(f"i64 low = {extent}, high = 0;")

        def widen(row: Block) -> None:
            row.lines.append(f"low = min_index(low, {w.index(window.first, row)});")
            row.lines.append(f"high = max_index(high, {w.index(window.end, row)});")

        self.each_row(task, "bottom - top", widen)
        task.lines.append(f"low = low / {_ALIGNMENT} * {_ALIGNMENT};")
        task.lines.append(
            f"high = max_index(min_index((high + {_ALIGNMENT - 1}) / {_ALIGNMENT} * {_ALIGNMENT}, {extent}), low);"
        )
        if window.tests:
            counts, trial = ex.TRUE, task.child(conditional=True)
            for test in window.tests:
                counts = ex.op("and", counts, test)  # type: ignore[assignment]
            trial.lines.append(f"i64 from = side ? (high - 1) / {_ALIGNMENT} * {_ALIGNMENT} : low;")
            trial.lines.append(f"i64 to = min_index(from + {_ALIGNMENT}, {extent}), counts = 0;")
            self.each_row(
                trial,
                "bottom - top && !counts",
                lambda row: self._test_columns(row, counts, ("from", "to"), "counts = 1;"),
            )
            trial.lines += ["if (counts) break;", "if (side) high = from; else low = to;"]
            trial.close("for (int side = 0; side < 2; side++) while (low < high)")
        task.lines += ["if (low == high) low = high = 0;", f"if (doubts[0]) low = 0, high = {extent};"]

    def _enter(self, row: Block, phases: list[kn.Phase]) -> None:
        """Makes a row's arrays and earlier variables known."""
        used = _uses(phases)
        for x in (x for x in self.kept if x in used):
            place = f"{x.name}_rows + (row - top) * {self.size(self._pitch(x))}"
            row.lines.append(f"{spelling.memory_type(x.dtype)} *restrict {x.name} = {place};")
        for var in _row_variables(list(self.kernel.phases[: self.kernel.phases.index(phases[0])])):
            if var in used:
                row.known[var] = self.w.declare(row, var.dtype, False, f"{var.name}_rows[row - top]", var.name)

    def _rows(self, number: int, parent: Block) -> None:
        w, phases = self.w, self.segments[number]
        defined, later = _row_variables(phases), _uses([p for segment in self.segments[number + 1 :] for p in segment])
        parent.lines += [
            f"{w.scalar.type(var.dtype)} {var.name}_rows[{self.block}];" for var in defined if var in later
        ]
        checks = self.window.by_row if self.window else ()
        is_last = not any(_dot_of(segment[0]) is None for segment in self.segments[number + 1 :])

        def body(row: Block) -> None:
            self._enter(row, phases)
            for phase in phases:
                self.phase(phase, row)
            row.lines += [f"{var.name}_rows[r] = {row.known[var].text};" for var in defined if var in later]
            for x in checks:
                if x in defined or (is_last and not isinstance(x, ex.Var)):
                    row.lines.append(f"sure &= !!{w.write(blocks.is_ordinary(x), row).text};")

        self.each_row(parent, "bottom - top", body)

    def _multiply_few(self, phase: kn.Phase, parent: Block) -> None:
        product, result = self.thin[phase], self.thin[phase].dot.result
        assert isinstance(result, ex.Value)

        def copy(row: Block) -> None:
            self._enter(row, [phase])
            product.copy_left(row, "r")

        self.each_row(parent, self.block, copy)
        pitch, columns = self.size(self._pitch(result)), self.size(phase.inner[0])
        product.multiply(parent, f"{result.name}_rows", pitch, "bottom - top", "0", columns)

    def _multiply(self, phase: kn.Phase, parent: Block) -> None:
        dot, right, scope = _dot_of(phase), self.rights[phase], parent.child(conditional=True)
        assert dot and isinstance(dot.left, ex.Load) and isinstance(dot.result, ex.Value)
        left, self.w.extents = dot.left, right.extents

        def point(row: Block) -> None:
            self._enter(row, [phase])
            row.lines.append(
                f"rows[r] = &{left.value.name}[{self.w.index(ix.substitute(left.at[0], {right.depth: 0}), row)}];"
            )

        scope.lines.append(f"const f32 *rows[{self.block}];")
        self.each_row(scope, self.block, point)
        spans = [f"0, {self.size(right.columns)}", f"0, {self.size(right.length)}"]
        if self.window and phase in self.window.phases:
            spans[dot.result not in self.window.scores] = "low, high"
        step, number = self.size(ix.stride_of(left.at[0], right.depth)), list(self.rights).index(phase)
        sums = f"{dot.result.name}_rows, {self.size(self._pitch(dot.result))}"
        panels = f"panels{number}, {self.size(self._depth(right))}"
        scope.lines.append(f"multiply_block({sums}, rows, bottom - top, {step}, {panels}, {', '.join(spans)});")
        scope.close("")
