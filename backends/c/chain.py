"""Writes a kernel whose Dots fill scratch arrays, as those of attention do.

A task is a block of rows. A Dot is done for the whole block, and the phases between two Dots a row at a time, so that
a wide matrix exists only as a few rows in cache. Right operands are packed once for each batch that a thread meets.
If a Dot sums over the rows, a task is all the blocks of a batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from refcompiler.backends.c import spelling, stages, thin
from refcompiler.backends.c.expressions import Block
from refcompiler.backends.c.operands import Operand
from refcompiler.backends.c.product import TILE_ROWS, BlockWriter, uses_panels
from refcompiler.ir import blocks
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

_ROWS, _ROWS_OF_A_SWEEP = 48, 96  # fewer would read the panels too often, and more would blunt a window
_ALIGNMENT = 64  # of a window: a whole number of panels, and of the vectors that a phase takes at once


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


def _crosses_rows(phase: kn.Phase) -> bool:
    return bool(phase.dot and phase.dot.crosses_rows)


class ChainWriter(BlockWriter):
    def __init__(self, name: str, kernel: kn.Kernel, width: int, panel: int) -> None:
        self.panel = panel if uses_panels(kernel, panel) else 0
        self.window = blocks.find_window(kernel) if self.panel else None
        self.staged = stages.Stages(kernel, self.window, may_sweep=bool(self.panel))
        super().__init__(name, self.staged.kernel, width)
        self.column, rows = ix.axis(len(kernel.outer)), ix.estimate(self.rows, kernel.hints)
        self.stage = self.staged.stages[0]  # the one being written
        self.segments = [
            [list(phases) for _, phases in itertools.groupby(stage.phases, lambda phase: phase.dot)]
            for stage in self.staged.stages
        ]
        dots = list(dict.fromkeys(phase for phase in self.kernel.phases if phase.dot))
        self.totals = {phase: f"totals{k}" for k, phase in enumerate(filter(_crosses_rows, dots))}
        self.thin: dict[kn.Phase, thin.ThinProduct] = {}
        self.rights: dict[kn.Phase, Operand] = {}
        if self.panel:
            is_band = self.window and self.window.first != 0 and self.window.end != self.window.extent
            usual = _ROWS_OF_A_SWEEP if self.staged.chunks and not is_band else _ROWS
            sizes = [-(-rows // -(-rows // most) // TILE_ROWS) * TILE_ROWS for most in (usual, usual // 2, 2 * usual)]
            self.block = kernel.choose("tile", sizes[0], sizes)
            self.rights = {p: Operand(self.w, p, self.column, panel) for p in dots if p not in self.totals}
        else:
            rows = min(rows, thin.MOST_ROWS)
            self.thin = {p: thin.ThinProduct(self.w, p, self.column, rows, f"left{k}") for k, p in enumerate(dots)}
            self.block = self.thin[dots[0]].block
        uses = [_uses(segment) for segments in self.segments for segment in segments]
        # An array that a Dot touches, or that two segments do, is kept for every row of the block.
        self.kept = [x for x in self.kernel.scratch if sum(x in used for used in uses) > 1 or x in _uses(dots)]
        # A block is done again if its window proves unsafe, so that must be known before it adds to the totals.
        self.checked_before = next(
            (k for k, stage in enumerate(self.staged.stages) if any(map(_crosses_rows, stage.phases))), None
        )
        earlier = _row_variables([p for stage in self.staged.stages[: self.checked_before] for p in stage.phases])
        self.checks = [*self.window.by_row, *self.staged.largest] if self.window else []
        if any(isinstance(x, ex.Var) and x not in earlier for x in ex.walk(self.checks)):
            self.window, self.checks = None, []
        self.wide = next(phase.inner[0] for phase in self.kernel.phases if phase.dot)
        self.flushes = bool(self.panel) and self._may_flush()

    def _pitch(self, length: Index) -> Index:
        """Rows hold whole panels, and lie an odd number of cache lines apart."""
        return ix.add(ix.mul(ix.ceildiv(length, _ALIGNMENT), _ALIGNMENT), 16)

    def _pitch_of(self, array: ex.Value) -> Index:
        return self._pitch(stages.CHUNK if array in self.staged.chunks else array.shape[0])

    def _depth(self, right: Operand) -> Index:
        return ix.mul(ix.ceildiv(right.length, right.grain), right.grain)

    def private_arrays(self) -> dict[ex.Value, Index]:
        arrays = [
            self.array(f"{x.name}_rows", ix.mul(self.block if x in self.kept else 1, self._pitch_of(x)), x.dtype)
            for x in self.kernel.scratch
        ]
        arrays += [self.array(name, ix.mul(p.inner[1], self._pitch(p.inner[0]))) for p, name in self.totals.items()]
        for k, right in enumerate(self.rights.values()):
            arrays.append(
                self.array(f"panels{k}", ix.mul(ix.ceildiv(right.columns, self.panel), self._depth(right), self.panel))
            )
        arrays += [self.array("doubts", 1)] * bool(self.window)
        return self.bytes_of(*arrays, *(product.left for product in self.thin.values()))

    def task_grid(self) -> list[tuple[str, Index, int]]:
        return [*self.batch_grid(), ("turn", 1 if self.totals else ix.ceildiv(self.rows, self.block), 1)]

    def work(self) -> Index:
        return ix.mul(super().work(), 1 if self.panel else 2)

    def span(self, phase: kn.Phase) -> tuple[str, str]:
        if self.stage.extent is not None and self.stage.extent in phase.inner:
            return "from", "to"
        return ("low", "high") if self.window and phase in self.staged.windowed else super().span(phase)

    def task(self, task: Block) -> None:
        turns = ix.ceildiv(self.rows, self.block)
        if self.rights:
            shared, test = self.once_for(task, 1 if self.totals else turns)
            self._pack(shared)
            shared.close(test)
        task.lines += ["u32 rounding = flush_subnormals();"] * self.flushes
        for phase, name in self.totals.items():
            size = self.size(ix.mul(phase.inner[1], self._pitch(phase.inner[0])))
            task.lines.append(f"__builtin_memset({name}, 0, 4 * {size});")
        block = task.child(conditional=True)
        self._block(block, self.size(turns))
        block.close(f"for (; turn < {self.size(turns)}; turn++)" if self.totals else "")
        for phase, name in self.totals.items():
            self._deliver(phase, name, task)
        task.lines += ["restore_rounding(rounding);"] * self.flushes

    def _may_flush(self) -> bool:
        """Whether it sums the weights of a softmax, and keeps them to itself. Subnormal ones are many times slower.

        Beside a weight near 1 they hardly ever count. Other exponentials, as of a kernel density, may all be tiny.
        """
        given, phases = self.staged.given, self.kernel.phases
        stores = (s for p in phases if p.inner == (self.wide,) for s in p.statements if isinstance(s, kn.Store))
        exponents = [node.args[0] for node in given.nodes if isinstance(node, ex.Op) and node.name in ("exp", "exp2")]
        of_scores = [x for x in exponents if self.column in x.symbols]
        are_shifted = all(
            isinstance(x, ex.Op) and x.name == "sub" and self.column not in x.args[1].symbols for x in of_scores
        )
        is_repeatable = given.read & given.written <= {*given.scratch}
        return (
            bool(of_scores) and are_shifted and is_repeatable and all(s.buffer in self.kernel.scratch for s in stores)
        )

    def _check_flushing(self, attempt: Block) -> None:
        """Does the block again, with subnormal numbers, if a sum over the weights is small enough to need them."""
        for phase, right in self.rights.items():
            if phase.dot and isinstance(sums := phase.dot.result, ex.Value) and right.length == self.wide:
                block = f"{sums.name}_rows, bottom - top, {self.size(right.columns)}, {self.size(self._pitch_of(sums))}"
                attempt.lines.append(f"if (misses_flushed_terms({block})) {{ keep_subnormals(); continue; }}")

    def _block(self, block: Block, turns: str) -> None:
        # Blocks are taken from both ends in turn, so that threads have equal work under a causal mask.
        block.lines.append(f"i64 top = (turn % 2 ? {turns} - 1 - turn / 2 : turn / 2) * {self.block};")
        block.lines.append(f"i64 bottom = min_index(top + {self.block}, {self.size(self.rows)});")
        variables = _row_variables(list(self.kernel.phases))
        block.lines += [f"{self.w.scalar.type(var.dtype)} {var.name}_rows[{self.block}];" for var in variables]
        if self.window:
            self._find_window(block, self.window)
        attempt = block.child(conditional=True)
        for number, stage in enumerate(self.staged.stages):
            self.stage = stage
            if number == self.checked_before:
                self._check(attempt)
            self._stage(self.segments[number], attempt)
        if self.checked_before is None:
            self._check(attempt)
        rechecks = self.flushes and not self.totals and not self.kernel.accumulated  # or it would add its rows twice
        if rechecks:
            self._check_flushing(attempt)
        attempt.lines += ["break;"] * bool(self.window or rechecks)
        attempt.close("for (;;)" if self.window or rechecks else "")

    def _check(self, attempt: Block) -> None:
        if not self.window:
            return
        self.w.extents, extent = self.kernel.outer, self.size(self.window.extent)

        def row(block: Block) -> None:
            self._recall(block, {node for node in ex.walk(self.checks) if isinstance(node, ex.Var)})
            block.lines += [f"sure &= !!{self.w.write(blocks.is_ordinary(x), block).text};" for x in self.checks]

        attempt.lines.append("i32 sure = 1;")
        self.each_row(attempt, "bottom - top", row)
        attempt.lines.append(f"if (!sure && (low || high < {extent})) {{ low = 0, high = {extent}; continue; }}")

    def _stage(self, segments: list[list[kn.Phase]], parent: Block) -> None:
        stage, block = self.stage, parent.child(conditional=True)
        for _, new, start in stage.carried:
            first = self.w.write(start, parent).text
            parent.lines.append(f"for (i64 r = 0; r < {self.block}; r++) {new.name}_rows[r] = {first};")
        for segment in segments:
            if not segment[0].dot:
                self._rows(segment, block)
            elif _crosses_rows(segment[0]):
                self._add_across(segment[0], block)
            else:
                (self._multiply if self.panel else self._multiply_few)(segment[0], block)
        if stage.extent is None:
            return block.close("")
        low, high = ("low", "high") if self.window and stage.is_windowed else ("0", self.size(stage.extent))
        block.lines.insert(0, f"i64 to = min_index(from + {stages.CHUNK}, {high});")
        block.close(f"for (i64 from = {low}; from < {high}; from += {stages.CHUNK})")

    def _pack(self, block: Block) -> None:
        if self.window:
            block.lines.append("i32 sure = 1;")
        for k, right in enumerate(self.rights.values()):
            self.w.extents, loop = right.extents, block.child(conditional=True)
            columns, length = self.size(right.columns), self.size(right.length)
            loop.lines.append(f"f32 *panel = panels{k} + start * {self.size(self._depth(right))};")
            loop.lines.append(f"i64 stop = min_index(start + {self.panel}, {columns});")
            right.pack(loop, self.panel, "panel", ("start", "stop"), ("0", length))
            if self.window:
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

    def _first_row(self, array: ex.Value) -> str:
        return f"{array.name}_rows{' - from' * (array in self.staged.chunks)}"

    def _recall(self, row: Block, variables: Iterable[ex.Var]) -> None:
        carried = {old: new for old, new, _ in self.stage.carried}
        for var in sorted(variables, key=lambda var: var.name):
            kept = f"{carried.get(var, var).name}_rows[row - top]"
            row.known[var] = self.w.declare(row, var.dtype, False, kept, var.name)

    def _enter(self, row: Block, phases: list[kn.Phase]) -> None:
        """Makes a row's arrays and earlier variables known."""
        used = _uses(phases)
        for x in (x for x in self.kernel.scratch if x in used):
            place = self._first_row(x) + f" + (row - top) * {self.size(self._pitch_of(x))}" * (x in self.kept)
            row.lines.append(f"{spelling.memory_type(x.dtype)} *restrict {x.name} = {place};")
        lets = {s.var for phase in phases for s in phase.statements if isinstance(s, kn.Let)}
        self._recall(row, {x for x in used if isinstance(x, ex.Var)} - {*_row_variables(phases), *lets})

    def _rows(self, phases: list[kn.Phase], parent: Block) -> None:
        def body(row: Block) -> None:
            self._enter(row, phases)
            for phase in phases:
                self.phase(phase, row)
            row.lines += [f"{var.name}_rows[r] = {row.known[var].text};" for var in _row_variables(phases)]

        self.each_row(parent, "bottom - top", body)

    def _multiply_few(self, phase: kn.Phase, parent: Block) -> None:
        product, result = self.thin[phase], self.thin[phase].dot.result
        assert isinstance(result, ex.Value)

        def copy(row: Block) -> None:
            self._enter(row, [phase])
            product.copy_left(row, "r")

        self.each_row(parent, self.block, copy)
        pitch, columns = self.size(self._pitch_of(result)), self.size(phase.inner[0])
        product.multiply(parent, f"{result.name}_rows", pitch, "bottom - top", "0", columns)

    def _multiply(self, phase: kn.Phase, parent: Block) -> None:
        dot, right, scope = phase.dot, self.rights[phase], parent.child(conditional=True)
        assert dot and isinstance(dot.left, ex.Load) and isinstance(dot.result, ex.Value)
        left, self.w.extents = dot.left, right.extents

        def point(row: Block) -> None:
            self._enter(row, [phase])
            row.lines.append(
                f"rows[r] = &{left.value.name}[{self.w.index(ix.substitute(left.at[0], {right.depth: 0}), row)}];"
            )

        scope.lines.append(f"const f32 *rows[{self.block}];")
        self.each_row(scope, self.block, point)
        columns, depths = f"0, {self.size(right.columns)}", f"0, {self.size(right.length)}"
        fills_columns = self.stage.extent == right.columns or (self.window and dot.result in self.window.scores)
        if fills_columns and self.span(phase)[0] != "0":
            columns = ", ".join(self.span(phase))
        else:
            depths = ", ".join(self.span(phase))
        step, number = self.size(ix.stride_of(left.at[0], right.depth)), list(self.rights).index(phase)
        resumes = int(self.stage.extent == right.length)
        sums = f"{self._first_row(dot.result)}, {self.size(self._pitch_of(dot.result))}, {resumes}"
        panels = f"panels{number}, {self.size(self._depth(right))}"
        scope.lines.append(f"multiply_block({sums}, rows, bottom - top, {step}, {panels}, {columns}, {depths});")
        scope.close("")

    def _add_across(self, phase: kn.Phase, block: Block) -> None:
        left, right = (load.value for x in phase.statements[0].exprs for load in ex.loads([x]))
        operands = ", ".join(f"{self._first_row(x)}, {self.size(self._pitch_of(x))}" for x in (left, right))
        totals = f"{self.totals[phase]}, {self.size(self._pitch(phase.inner[0]))}, {self.size(phase.inner[0])}"
        block.lines.append(f"add_across({totals}, {operands}, bottom - top, {', '.join(self.span(phase))});")

    def _deliver(self, phase: kn.Phase, totals: str, task: Block) -> None:
        w, dot, place = self.w, phase.dot, ix.axis(len(self.kernel.outer) + 1)
        w.extents, loop = self.kernel.outer + phase.inner, task.child([place], conditional=True)

        def body(block: Block, _copy: str) -> None:
            assert dot and isinstance(dot.result, ex.Value)
            total = f"&{totals}[{place} * {self.size(self._pitch(phase.inner[0]))} + {self.column}]"
            read = w.declare(block, dot.result.dtype, True, f"load_f32x{w.width}({total}, {self.all_lanes})")
            w.store(dot.result, dot.address, read, block)

        self.vector_loops(loop, self.column, ("0", self.size(phase.inner[0])), phase.inner[0], 1, body)
        loop.close(f"for (i64 {place} = 0; {place} < {self.size(phase.inner[1])}; {place}++)")
