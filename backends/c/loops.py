"""Writes a kernel with no matrix product as C: its phases, as loops over vectors.

Lanes run along whichever axis is fastest in memory. If that is an inner axis, a task is one row, and each phase is a
vector loop. If it is an outer axis (pointwise and columnar kernels), a task is a stretch of that axis, and each lane
is a row of its own. lanes.py says which.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from refcompiler.backends.c import prefetch, spelling, transposes
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.expressions import Block, Code, ExpressionWriter
from refcompiler.backends.c.folds import RUN_LENGTH, Accumulator, Partials, combine, counts_upwards, pointer_to
from refcompiler.backends.c.lanes import Vectorized
from refcompiler.backends.c.nodes import Prefetch
from refcompiler.backends.c.tasks import TaskAxis, TaskWriter
from refcompiler.backends.c.vectors import cost, vector_loops
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol


class KernelWriter(TaskWriter):
    def __init__(self, name: str, plan: Vectorized, config: CpuConfig) -> None:
        super().__init__(name, plan.kernel, config, ExpressionWriter(plan.kernel, config.lanes, config.prefetch))
        self.plan, self.lanes_are_rows, self.pointwise = plan, plan.lanes_are_rows, plan.is_pointwise
        self.windows, self.transposed = plan.windows, plan.transposed
        if not self.transposed:
            self.w.ahead = prefetch.ahead(self.kernel, self.lanes_are_rows)
        self.partials = {s: Partials(self.w, s) for s in self.kernel.statements if isinstance(s, kn.Accumulate)}
        self.accumulators: dict[kn.Statement, Accumulator] = {}
        self.takes_any_tasks = not self.partials

    def _copies(self, phase: kn.Phase) -> int:
        return self.config.unroll.get(self.kernel.phases.index(phase), 1)

    # Phases

    def _scalar_loops(self, parent: Block, numbers: Sequence[int], body: Callable[[Block], None]) -> None:
        if not numbers:
            return body(parent)
        axis, extent = ix.axis(numbers[0]), self.w.extents[numbers[0]]
        loop = parent.child([axis], conditional=not ix.proves_le(1, extent))
        self._scalar_loops(loop, numbers[1:], body)
        unroll = "UNROLL " * (len(numbers) == 1 and extent == 2)
        loop.close(f"{unroll}for (i64 {axis} = 0; {axis} < {self.w.size(extent)}; {axis}++)")

    def phase(self, phase: kn.Phase, row: Block) -> None:
        w, rank = self.w, len(self.kernel.outer)
        w.extents = self.kernel.outer + phase.inner
        if not phase.inner:
            return self.statements(phase, row)
        numbers = range(rank, len(w.extents))
        vectorized, copies = self.plan.runs_along(phase), self._copies(phase)
        terms = ix.mul(*phase.inner[:-1], ix.ceildiv(phase.inner[-1], w.width if vectorized else 1))
        accumulators = self._start(phase, row, vectorized or self.lanes_are_rows, copies, terms)

        def body(block: Block, copy: str) -> None:
            if phase is max(self.kernel.phases, key=lambda each: bool(each.inner) * cost(each)):
                self._prefetch(prefetch.between_rows(self.kernel, phase), block)
            self.statements(phase, block, copy, True)

        def innermost(block: Block) -> None:
            if vectorized:
                span, axis = ("0", w.size(phase.inner[-1])), ix.axis(numbers[-1])
                with self._if_row_is_updated(phase, axis, block) as inside:
                    vector_loops(self.w, inside, axis, span, phase.inner[-1], copies, body, accumulators)
            else:
                self.statements(phase, block)
            if not vectorized or len(numbers) > 1:
                for accumulator in accumulators:
                    accumulator.after_iteration(block)

        self._scalar_loops(row, numbers[:-1] if vectorized else numbers, innermost)
        self._finish(phase, row, vectorized)

    @contextlib.contextmanager
    def _if_row_is_updated(self, phase: kn.Phase, axis: Symbol, block: Block) -> Iterator[Block]:
        """Tests a scatter's condition outside the innermost loop, if that cannot change it."""
        update = phase.statements[0]
        if not isinstance(update, kn.Update) or axis in update.condition.symbols or update.condition is ex.TRUE:
            yield block
            return
        wanted = ex.guarded(ex.non_negative(ix.add(phase.inner[-1], -1)), update.condition, ex.FALSE)
        inside, test = self.w.when(self.w.write(wanted, block), block)
        inside.known[update.condition] = Code("1", False, None)
        yield inside
        inside.close(test)

    def _prefetch(self, wanted: Sequence[Prefetch], block: Block) -> None:
        for each in wanted:
            each.write(self.w, block)

    def _start(self, phase: kn.Phase, block: Block, is_vector: bool, copies: int, terms: Index) -> list[Accumulator]:
        for s in phase.statements:
            if isinstance(s, kn.Fold) or (isinstance(s, kn.Accumulate) and s.address == 0):
                running = isinstance(s, kn.Fold) and s.running
                self.accumulators[s] = Accumulator(
                    self.w, s.combiner, block, is_vector, copies, 0 if running else terms
                )
        return [self.accumulators[s] for s in phase.statements if s in self.accumulators]

    def _finish(self, phase: kn.Phase, block: Block, across_lanes: bool) -> None:
        for s in phase.statements:
            if isinstance(s, kn.Fold) and not s.running:
                self._bind(s.vars, self.accumulators.pop(s).result(block, across_lanes), block)
            elif isinstance(s, kn.Accumulate) and s in self.accumulators:
                self.partials[s].add(
                    self.partials[s].recent, 0, self.accumulators.pop(s).result(block, across_lanes), block
                )

    def _bind(self, variables: Sequence[ex.Var], codes: Sequence[Code], block: Block) -> None:
        for var, code in zip(variables, codes, strict=True):
            block.known[var] = self.w.declare(block, var.dtype, code.is_vector, code.text, var.name)

    def statements(self, phase: kn.Phase, block: Block, copy: str = "0", folds_lanes: bool = False) -> None:
        w = self.w
        for s in phase.statements:
            if isinstance(s, kn.Update):
                self._update(s, block)
                continue
            if isinstance(s, kn.Store) and w.round_and_store(s.buffer, s.address, s.value, block):
                continue
            codes = [w.write(expr, block) for expr in s.exprs]
            if isinstance(s, kn.Let):
                self._bind([s.var], codes, block)
            elif isinstance(s, kn.Store):
                w.store(s.buffer, s.address, codes[0], block)
            elif s in self.accumulators:
                inner = ix.axes(len(phase.inner), len(self.kernel.outer))
                in_order = isinstance(s, kn.Fold) and counts_upwards(s.state, inner)
                self.accumulators[s].add(codes, block, copy, folds_lanes and block.on != w.all_lanes, in_order)
                if isinstance(s, kn.Fold) and s.running:
                    self._bind(s.vars, self.accumulators[s].state(), block)
            elif isinstance(s, kn.Accumulate):
                self.partials[s].add(self.partials[s].recent, s.address, codes, block)

    def _update(self, update: kn.Update, block: Block) -> None:
        w, dtype = self.w, update.buffer.dtype
        stride = block.lane and w.locate(update.buffer, update.address, block)[0]
        condition = w.write(update.condition, block)
        target, test = (block, "") if condition.text == "1" else w.when(condition, block)
        value = w.write(update.value, target)
        if block.lane is None or stride == 1:
            inside, old = target, None
            if update.combiner:
                old = w.write(ex.Load(update.buffer, (update.address,)), target)
        else:
            # Lanes may meet at an address, so they take turns.
            inside, element = (
                target.child(conditional=True),
                f"{update.buffer.name}[{w.index(update.address, target, 'l')}]",
            )
            value = Code(w.lane_of(value, update.value.dtype), False, inside)
            old = Code(spelling.from_memory(dtype, element), False, inside)
        if update.combiner and old:
            (value,) = combine(w, update.combiner, [old], [value], inside)
            if update.value.dtype != dtype:
                value = w.declare(
                    inside, dtype, value.is_vector, w.spell(value.is_vector).cast(value.text, update.value.dtype, dtype)
                )
        if inside is target:
            w.store(update.buffer, update.address, value, target)
        else:
            inside.lines.append(f"{element} = {spelling.to_memory(dtype, value.text)};")
            inside.close(f"EACH_LANE(l, {target.on})")
        if test:
            target.close(test)

    # Tasks

    def task_grid(self) -> list[TaskAxis]:
        return self.plan.task_grid(self.config.stretch)

    def task(self, task: Block) -> None:
        if not self.lanes_are_rows:
            for phase in self.kernel.phases:
                self.phase(phase, task)
            return
        extent, phase = self.kernel.outer[-1], self.kernel.phases[0]
        task.lines.append(f"i64 stop = min_index(start + {self.config.stretch}, {self.w.size(extent)});")
        copies = self._copies(phase) if self.pointwise else 1
        if self.pointwise:
            self._start(phase, task, True, copies, 0)

        def row(block: Block, copy: str) -> None:
            self._transpose("IN", [window for window in self.windows if window.is_read], block)
            if self.transposed:
                self._tile(block)
            elif self.pointwise:
                for each in self.kernel.phases:
                    self.statements(each, block, copy, True)
            else:
                for each in self.kernel.phases:
                    self.phase(each, block)
            self._transpose("OUT", [window for window in self.windows if window.is_written], block)

        vector_loops(self.w, task, ix.axis(len(self.kernel.outer) - 1), ("start", "stop"), extent, copies, row)
        if self.pointwise:
            self._finish(phase, task, True)

    def _transpose(self, way: str, windows: Sequence[transposes.Window], block: Block) -> None:
        w = self.w
        for window in windows:
            buffer, copy, start, stride, span, is_read, _ = window
            if distance := prefetch.for_window(window, self.kernel, w.width):
                ahead = f"&{buffer.name}[{w.index(ix.add(start, distance), block)} + {w.width} * j]"
                w.prefetch(block, ahead, way == "OUT", f"for (i64 j = 0; j < {w.size(span)}; j++)")
            room = self.w.size(buffer.shape[0]) if way == "IN" else 0 if is_read else f"stop - {block.lane}"
            names = f"{w.vector.type(buffer.dtype)}, {w.vector.in_memory(buffer.dtype)}, {copy.name}, {buffer.name}"
            place = ", ".join(w.index(index, block) for index in (start, stride, span))
            block.lines.append(f"TRANSPOSE_{way}_x{w.width}({names}, {room}, {place}, {block.on})")

    def _tile(self, block: Block) -> None:
        """Reads a square of each transposed input along its own fast axis, and transposes it in registers."""
        w, axis, extent = self.w, ix.axis(self.plan.tile_axis), self.kernel.outer[self.plan.tile_axis]
        even = ix.exact_div(extent, w.width) is not None
        height = str(w.width) if even else f"min_index({w.width}, {self.w.size(extent)} - tile_start)"
        rows = block.child([axis], conditional=True)
        for load in self.transposed:
            tile, vector = w.fresh("tile"), w.vector.type(load.dtype)
            on = self.w.all_lanes if even else f"first_x{w.width}({height})"
            read = f"load_{w.vector.in_memory(load.dtype)}(&{load.value.name}[{w.index(load.at[0], block, 'l')}], {on})"
            if block.on != self.w.all_lanes:
                read = f"{block.on} >> l & 1 ? {read} : ({vector}){{0}}"
            block.lines.append(f"{vector} {tile}[{w.width}];")
            block.lines.append(f"UNROLL for (i64 l = 0, {axis} = tile_start; l < {w.width}; l++) {tile}[l] = {read};")
            block.lines.append(f"transpose_{vector}({tile});")
            ahead = f"&{load.value.name}[{w.index(load.at[0], block, 'l')} + {128 // load.dtype.itemsize}]"
            w.prefetch(block, ahead, loop=f"for (i64 l = 0, {axis} = tile_start; l < {w.width}; l++)")
            rows.known[load] = Code(f"{tile}[{axis} - tile_start]", True, rows)
        self._prefetch(prefetch.next_tile(self.kernel, block.lane, axis, w.width), rows)
        for phase in self.kernel.phases:
            self.statements(phase, rows)
        rows.close(f"for (i64 {axis} = tile_start; {axis} < tile_start + {height}; {axis}++)")

    # Memory

    def private_arrays(self) -> dict[ex.Value, Index]:
        lanes = self.w.width if self.kernel.columnar else 1
        sizes = {array: ix.mul(array.shape[0], lanes) for array in self.kernel.scratch}
        return sizes | {array: array.shape[0] for partials in self.partials.values() for array in partials.arrays}

    def written(self) -> frozenset[ex.Value]:
        return self.kernel.written.union(window.buffer for window in self.windows if window.is_written)

    def filled(self) -> set[ex.Value]:
        return super().filled().union(window.buffer for window in self.windows if not window.is_read)

    def before_tasks(self, function: Block) -> None:
        for partials in self.partials.values():
            partials.clear(partials.arrays, function)

    def after_task(self, task: Block) -> None:
        flush = task.child(conditional=True)
        for partials in self.partials.values():
            partials.flush(flush)
        if flush.lines:
            flush.close(f"if ((task - begin) % {RUN_LENGTH} == {RUN_LENGTH - 1} || task == end - 1)")

    def after_threads(self, entry: Block) -> None:
        """Combines the threads' partial results, always in the same order."""
        for statement, partials in self.partials.items():
            for buffer in statement.buffers:
                entry.lines.append(f"{pointer_to(buffer)} = (void *)args[{self.kernel.buffers.index(buffer)}];")
            partials.clear(statement.buffers, entry)
            part = entry.child(conditional=True)
            for array, place in zip(partials.totals, self.carve(partials.totals, "memory + part * bytes"), strict=True):
                part.lines.append(f"{pointer_to(array)} = {place};")
            partials.deliver(part)
            part.close("for (i64 part = 0; part < parts; part++)")
