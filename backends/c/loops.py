"""Writes a kernel as C: its loops, its division into tasks for threads, and its entry point.

Lanes run along whichever axis is fastest in memory. If that is an inner axis, a task is one row, and each phase is a
vector loop. If it is an outer axis (pointwise and columnar kernels), a task is a stretch of that axis, and each lane
is a row of its own.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

from refcompiler.backends.c import prefetch, spelling, turning
from refcompiler.backends.c.expressions import Block, Code, ExpressionWriter
from refcompiler.backends.c.folds import RUN_LENGTH, Accumulator, Partials, combine, pointer_to
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.ops import OPS

_STRETCH, _TILED_STRETCH = 4096, 256  # elements in one task of a pointwise kernel
_GRAIN = 200_000  # the work, in vector additions times lanes, that pays for waking a thread
_PIECE = 4 * _GRAIN  # and for taking tasks from a counter
_ACCESS_COST = 4
_HEAVY_UPDATE, _SHORTEST_MASKED_UPDATE = 60, 5
_LARGE_OUTPUT = 4 << 20
_LARGEST_STACK = 32 * 1024
_LONGEST_ARRAY = 1 << 40


def _cost(phase: kn.Phase) -> int:
    costs = (
        OPS[x.name].cost if isinstance(x, ex.Op) else _ACCESS_COST * isinstance(x, ex.Load)
        for x in ex.walk(phase.exprs)
    )
    return sum(costs) + _ACCESS_COST * sum(not isinstance(statement, kn.Let) for statement in phase.statements)


class KernelWriter:
    takes_any_tasks = True  # whether a thread may run any few of them, with nothing to set up first

    def __init__(self, name: str, kernel: kn.Kernel, width: int) -> None:
        self.name, self.kernel, self.w = name, kernel, ExpressionWriter(kernel, width)
        self.all_lanes = f"ALL_x{width}"
        self.pointwise = not any(phase.inner for phase in kernel.phases)
        self.lanes_are_rows = bool(kernel.outer) and (kernel.columnar or self.pointwise)
        self.tile_axis, self.transposed = self._find_transposed()
        self.windows: list[turning.Window] = []
        if self.lanes_are_rows and not self.transposed and not kernel.dots:
            self.kernel, self.windows = turning.turned(kernel, width)
            self.w.kernel = self.kernel
        if not self.transposed and not kernel.is_product:
            self.w.ahead = prefetch.ahead(self.kernel, self.lanes_are_rows)
        self.partials = {s: Partials(self.w, s) for s in self.kernel.statements if isinstance(s, kn.Accumulate)}
        self.accumulators: dict[kn.Statement, Accumulator] = {}

    @functools.cached_property
    def stretch(self) -> int:
        """How many rows make a task, where each lane is a row."""
        kernel, width = self.kernel, self.w.width
        usual = 4 * _TILED_STRETCH if self.transposed else _STRETCH
        if not self.pointwise:
            longest = max(ix.estimate(ix.mul(*phase.inner), kernel.hints) for phase in kernel.phases)
            usual = width * max(min(_TILED_STRETCH // max(longest, 1), 4 if self.partials else 32), 1)
        # A longer task would add more terms to a partial sum before that is moved to safety.
        limit = min(ix.estimate(kernel.outer[-1], kernel.hints), usual if self.partials else _LONGEST_ARRAY)
        sizes = [width * 4**k for k in range(6)]
        return kernel.choose("tile", usual, (n for n in sizes if n < limit or (usual < limit and n < 4 * limit)))

    def _find_transposed(self) -> tuple[int, list[ex.Load]]:
        """The loads that are contiguous along another axis than the lanes', and that axis."""
        crosses_rows = any(isinstance(s, kn.Accumulate) for s in self.kernel.statements)
        if not self.pointwise or crosses_rows or len(self.kernel.outer) < 2:
            return -1, []
        lane, lazy = ix.axis(len(self.kernel.outer) - 1), ex.lazy(self.kernel.nodes)
        direct = [load for load in ex.loads(self.kernel.nodes) if load not in lazy and not load.children]
        strided = [load for load in direct if ix.stride_of(load.at[0], lane) not in (0, 1, 2, None)]
        for number, extent in enumerate(self.kernel.outer[:-1]):
            found = [load for load in strided if ix.stride_of(load.at[0], ix.axis(number)) == 1]
            if found and 4 * ix.estimate(extent, self.kernel.hints) >= self.w.width:
                return number, found
        return -1, []

    def size(self, index: Index) -> str:
        return ix.parenthesize(self.w.index(index, Block()))

    # Loops

    def vector_loops(
        self,
        parent: Block,
        axis: Symbol,
        span: tuple[str, str],
        extent: Index,
        copies: int,
        body: Callable[[Block, str], None],
        accumulators: Sequence[Accumulator] = (),
    ) -> None:
        """Covers a span of an axis with whole vectors, `copies` at a time, and then the rest under a mask."""
        width, (start, end) = self.w.width, span
        step, cursor = width * copies, self.w.fresh("at")
        parent.lines.append(f"i64 {cursor} = {start};")
        conditional = not ix.proves_le(1, extent)
        if not ix.proves_le(extent, step - 1):
            loop = parent.child(conditional=conditional)
            inside = loop.child([axis], axis, self.all_lanes) if copies > 1 else loop
            inside.axes, inside.lane, inside.on = (axis,), axis, self.all_lanes
            inside.lines.append(f"i64 {axis} = {cursor}{f' + {width} * copy' if copies > 1 else ''};")
            body(inside, "copy" if copies > 1 else "0")
            if copies > 1:
                inside.close(f"UNROLL for (int copy = 0; copy < {copies}; copy++)")
            for accumulator in accumulators:
                accumulator.after_iteration(loop)
            loop.close(f"for (; {cursor} + {step} <= {end}; {cursor} += {step})")
        if ix.exact_div(extent, step) is None:
            on = self.all_lanes if ix.exact_div(extent, width) is not None else self.w.fresh("on")
            rest = parent.child([axis], axis, on, conditional)
            if on != self.all_lanes:
                rest.lines.append(f"lanes {on} = first_x{width}({end} - {axis});")
            body(rest, "0")
            rest.close(f"for (i64 {axis} = {cursor}; {axis} < {end}; {axis} += {width})")

    def _scalar_loops(self, parent: Block, numbers: Sequence[int], body: Callable[[Block], None]) -> None:
        if not numbers:
            return body(parent)
        axis, extent = ix.axis(numbers[0]), self.w.extents[numbers[0]]
        loop = parent.child([axis], conditional=not ix.proves_le(1, extent))
        self._scalar_loops(loop, numbers[1:], body)
        unroll = "UNROLL " * (len(numbers) == 1 and extent == 2)
        loop.close(f"{unroll}for (i64 {axis} = 0; {axis} < {self.size(extent)}; {axis}++)")

    def _copies(self, phase: kn.Phase, extent: Index) -> int:
        """A light loop waits on its accumulator, so it gets several."""
        folds = any(
            isinstance(s, kn.Fold) or (isinstance(s, kn.Accumulate) and s.address == 0) for s in phase.statements
        )
        is_long = ix.estimate(extent, self.kernel.hints) >= 8 * self.w.width
        usual = 1 if not (folds and is_long) or _cost(phase) > 48 else 2 if _cost(phase) > 24 else 4
        vectors = 0 if self.transposed else ix.estimate(extent, self.kernel.hints) // self.w.width
        # A span that is only part of the axis must hold whole iterations.
        most = self.stretch // self.w.width if self.lanes_are_rows else 8 if self.span(phase)[0] == "0" else 4
        others = (n for n in (1, 2, 4, 8) if n <= min(vectors, most))
        return self.kernel.choose("unroll", min(usual, most), others, self.kernel.phases.index(phase))

    # Phases

    def span(self, phase: kn.Phase) -> tuple[str, str]:
        """The part of a phase's last axis that it has to cover."""
        return "0", self.size(phase.inner[-1])

    def phase(self, phase: kn.Phase, row: Block) -> None:
        w, rank = self.w, len(self.kernel.outer)
        w.extents = self.kernel.outer + phase.inner
        if not phase.inner:
            return self.statements(phase, row)
        numbers = range(rank, len(w.extents))
        scans = any(isinstance(s, kn.Fold) and s.running for s in phase.statements)
        vectorized = not self.lanes_are_rows and not scans and not self._scatters_elements(phase)
        copies = self._copies(phase, phase.inner[-1]) if vectorized else 1
        terms = ix.mul(*phase.inner[:-1], ix.ceildiv(phase.inner[-1], w.width if vectorized else 1))
        accumulators = self._start(phase, row, vectorized or self.lanes_are_rows, copies, terms)

        def body(block: Block, copy: str) -> None:
            if phase is max(self.kernel.phases, key=lambda each: bool(each.inner) * _cost(each)):
                self._prefetch(prefetch.between_rows(self.kernel, phase), block)
            self.statements(phase, block, copy, True)

        def innermost(block: Block) -> None:
            if vectorized:
                span, axis = self.span(phase), ix.axis(numbers[-1])
                with self._if_row_is_updated(phase, axis, block) as inside:
                    self.vector_loops(inside, axis, span, phase.inner[-1], copies, body, accumulators)
            else:
                self.statements(phase, block)
            if not vectorized or len(numbers) > 1:
                for accumulator in accumulators:
                    accumulator.after_iteration(block)

        self._scalar_loops(row, numbers[:-1] if vectorized else numbers, innermost)
        self._finish(phase, row, vectorized)

    def _scatters_elements(self, phase: kn.Phase) -> bool:
        """Whether lanes would have to take turns, with too little arithmetic to share."""
        update, axis = phase.statements[0], ix.axis(len(self.w.extents) - 1)
        if not isinstance(update, kn.Update) or _cost(phase) > _HEAVY_UPDATE:
            return False
        return ix.stride_of(update.address, axis) != 1 or ix.proves_le(phase.inner[-1], _SHORTEST_MASKED_UPDATE - 1)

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

    def _prefetch(self, wanted: Sequence[prefetch.Prefetch], block: Block) -> None:
        for buffer, address, for_writing in wanted:
            block.lines.append(
                f"__builtin_prefetch(&{buffer.name}[{self.w.index(address, block)}], {int(for_writing)});"
            )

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
                self.accumulators[s].add(codes, block, copy, idle_lanes=folds_lanes and block.on != self.all_lanes)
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

    def task_grid(self) -> list[tuple[str, Index, int]]:
        """From slowest to fastest: the variable that a task's number sets, how many values it takes, and their step."""
        grid = [(f"i{k}", extent, 1) for k, extent in enumerate(self.kernel.outer)]
        if self.lanes_are_rows:
            grid[-1] = "start", ix.ceildiv(self.kernel.outer[-1], self.stretch), self.stretch
        if self.transposed:
            # The next task reads on along the same cache lines' neighbours.
            grid.append(("tile_start", ix.ceildiv(grid.pop(self.tile_axis)[1], self.w.width), self.w.width))
        return grid

    def _locate(self, task: Block) -> None:
        """Turns a task's number into the variables of the grid."""
        grid = self.task_grid()
        for k, ((variable, count, step), stride) in enumerate(
            zip(grid, ix.dense_strides(tuple(g[1] for g in grid)), strict=True)
        ):
            number = (
                "task" + (f" / {self.size(stride)}" if stride != 1 else "") + (f" % {self.size(count)}" if k else "")
            )
            task.lines.append(f"i64 {variable} = {0 if count == 1 else number + (f' * {step}' if step != 1 else '')};")

    def task(self, task: Block) -> None:
        if not self.lanes_are_rows:
            for phase in self.kernel.phases:
                self.phase(phase, task)
            return
        extent, phase = self.kernel.outer[-1], self.kernel.phases[0]
        task.lines.append(f"i64 stop = min_index(start + {self.stretch}, {self.size(extent)});")
        copies = self._copies(phase, extent) if self.pointwise else 1
        if self.pointwise:
            self._start(phase, task, True, copies, 0)

        def row(block: Block, copy: str) -> None:
            self._turn("IN", [window for window in self.windows if window.is_read], block)
            if self.transposed:
                self._tile(block)
            elif self.pointwise:
                for each in self.kernel.phases:
                    self.statements(each, block, copy, True)
            else:
                for each in self.kernel.phases:
                    self.phase(each, block)
            self._turn("OUT", [window for window in self.windows if window.is_written], block)

        self.vector_loops(task, ix.axis(len(self.kernel.outer) - 1), ("start", "stop"), extent, copies, row)
        if self.pointwise:
            self._finish(phase, task, True)

    def _turn(self, way: str, windows: Sequence[turning.Window], block: Block) -> None:
        w = self.w
        for window in windows:
            buffer, copy, start, stride, span, is_read, _ = window
            if distance := prefetch.for_window(window, self.kernel, w.width):
                ahead = f"&{buffer.name}[{w.index(ix.add(start, distance), block)} + {w.width} * j]"
                block.lines.append(
                    f"for (i64 j = 0; j < {self.size(span)}; j++) __builtin_prefetch({ahead}, {int(way == 'OUT')});"
                )
            w.widest = max(w.widest, buffer.dtype.itemsize)
            room = self.size(buffer.shape[0]) if way == "IN" else 0 if is_read else f"stop - {block.lane}"
            names = f"{w.vector.type(buffer.dtype)}, {w.vector.in_memory(buffer.dtype)}, {copy.name}, {buffer.name}"
            place = ", ".join(w.index(index, block) for index in (start, stride, span))
            block.lines.append(f"TURN_{way}_x{w.width}({names}, {room}, {place}, {block.on})")

    def _tile(self, block: Block) -> None:
        """Reads a square of each transposed input along its own fast axis, and turns it over in registers."""
        w, axis, extent = self.w, ix.axis(self.tile_axis), self.kernel.outer[self.tile_axis]
        even = ix.exact_div(extent, w.width) is not None
        height = str(w.width) if even else f"min_index({w.width}, {self.size(extent)} - tile_start)"
        rows = block.child([axis], conditional=True)
        for load in self.transposed:
            tile, vector = w.fresh("tile"), w.vector.type(load.dtype)
            w.widest = max(w.widest, load.dtype.itemsize)
            on = self.all_lanes if even else f"first_x{w.width}({height})"
            read = f"load_{w.vector.in_memory(load.dtype)}(&{load.value.name}[{w.index(load.at[0], block, 'l')}], {on})"
            if block.on != self.all_lanes:
                read = f"{block.on} >> l & 1 ? {read} : ({vector}){{0}}"
            block.lines.append(f"{vector} {tile}[{w.width}];")
            block.lines.append(f"UNROLL for (i64 l = 0, {axis} = tile_start; l < {w.width}; l++) {tile}[l] = {read};")
            block.lines.append(f"transpose_{vector}({tile});")
            ahead = f"&{load.value.name}[{w.index(load.at[0], block, 'l')} + {128 // load.dtype.itemsize}]"
            block.lines.append(f"for (i64 l = 0, {axis} = tile_start; l < {w.width}; l++) __builtin_prefetch({ahead});")
            rows.known[load] = Code(f"{tile}[{axis} - tile_start]", True, rows)
        self._prefetch(prefetch.next_tile(self.kernel, block.lane, axis, w.width), rows)
        for phase in self.kernel.phases:
            self.statements(phase, rows)
        rows.close(f"for (i64 {axis} = tile_start; {axis} < tile_start + {height}; {axis}++)")

    # Functions

    def private_arrays(self) -> dict[ex.Value, Index]:
        """The arrays in a thread's own memory, with their sizes in bytes."""
        lanes = self.w.width if self.kernel.columnar else 1
        sizes = {array: ix.mul(array.shape[0], array.dtype.itemsize, lanes) for array in self.kernel.scratch}
        for partials in self.partials.values():
            sizes |= {array: ix.mul(array.shape[0], array.dtype.itemsize) for array in partials.arrays}
        return {array: ix.mul(ix.ceildiv(size, 64), 64) for array, size in sizes.items()}

    def scalars(self) -> list[str]:
        slots = enumerate(self.kernel.scalars, len(self.kernel.buffers))
        return [f"i64 {s} = args[{k}];" if s.is_integer else f"f64 {s} = bits_i64(args[{k}]);" for k, s in slots]

    def _carve(self, arrays: Sequence[ex.Value], memory: str) -> list[str]:
        sizes = self.private_arrays()
        offsets = {array: ix.add(*list(sizes.values())[:k]) for k, array in enumerate(sizes)}
        return [f"(void *)({memory} + {self.size(offsets[array])})" for array in arrays]

    def _worker(self, top: Block) -> None:
        kernel, private = self.kernel, list(self.private_arrays())
        function = top.child(conditional=True)
        function.lines.append("i32 fault = 0;")
        for partials in self.partials.values():
            partials.clear(partials.arrays, function)
        task = function.child(ix.axes(len(kernel.outer)), conditional=True)
        self._locate(task)
        self.task(task)
        flush = task.child(conditional=True)
        for partials in self.partials.values():
            partials.flush(flush)
        if flush.lines:
            flush.close(f"if ((task - begin) % {RUN_LENGTH} == {RUN_LENGTH - 1} || task == end - 1)")
        task.close("for (i64 task = begin; task < end; task++)")
        function.lines.append("return fault;")
        written = kernel.written.union(window.buffer for window in self.windows if window.is_written)
        parameters = [pointer_to(buffer, "" if buffer in written else "const ") for buffer in kernel.buffers]
        parameters += [*map(pointer_to, private), *(f"{'i64' if s.is_integer else 'f64'} {s}" for s in kernel.scalars)]
        function.close(f"INLINE i32 {self.name}_loops({', '.join([*parameters, 'i64 begin', 'i64 end'])})")

        unpack = top.child()
        arguments = [f"(void *)args[{k}]" for k in range(len(kernel.buffers))] + self._carve(private, "memory")
        arguments += [*map(str, kernel.scalars), "begin", "end"]
        unpack.lines += [*self.scalars(), f"return {self.name}_loops({', '.join(arguments)});"]
        unpack.close(f"static i32 {self.name}_tasks(const i64 *args, i64 begin, i64 end, char *memory)")

    def work(self) -> Index:
        kernel = self.kernel
        return ix.mul(*kernel.outer, ix.add(*(ix.mul(*phase.inner, _cost(phase)) for phase in kernel.phases)))

    def _grain(self, tasks: Index) -> int:
        """The work for which a thread is woken. It is chosen as the count of threads at the sizes that were traced."""
        work, most = (ix.estimate(x, self.kernel.hints) for x in (self.work(), tasks))
        most = min(most, work, os.cpu_count() or 1)
        usual = max(min(work // _GRAIN, most), 1)
        threads = self.kernel.choose("threads", usual, [*(2**k for k in range(most.bit_length())), max(most, 1)])
        return _GRAIN if threads == usual else work // threads

    def _entry(self, top: Block) -> None:
        kernel, entry = self.kernel, top.child(conditional=True)
        tasks = ix.mul(*(count for _, count, _ in self.task_grid()))
        size = ix.add(*self.private_arrays().values())
        entry.lines += self.scalars()
        entry.lines.append(f"i64 tasks = {self.w.index(tasks, entry)}, bytes = {self.w.index(size, entry)};")
        threads = f"args[{len(kernel.buffers) + len(kernel.scalars)}]"
        entry.lines.append(
            f"i64 parts = count_parts({threads}, tasks, {self.size(self.work())}, {self._grain(tasks)});"
        )
        pieces = f"{self.size(self.work())} / {_PIECE}" if self.takes_any_tasks and not self.partials else 0
        for k, buffer in enumerate(kernel.buffers):
            extent = ix.mul(buffer.shape[0], buffer.dtype.itemsize)
            is_filled = any(isinstance(s, kn.Store) and s.buffer is buffer for s in kernel.statements)
            is_filled |= any(window.buffer is buffer and not window.is_read for window in self.windows)
            if is_filled and buffer not in kernel.read and not ix.proves_le(extent, _LARGE_OUTPUT):
                entry.lines.append(f"expect_writes(args[{k}], {self.size(extent)});")
        run = f"refcompiler_run_tasks({self.name}_tasks, args, tasks, parts"
        if size == 0:
            entry.lines.append(f"return {run}, (char *)args, 0, {pieces});")
        else:
            # An expanded tensor can be so long that the count of bytes wraps round, and looks small.
            lengths = dict.fromkeys(array.shape[0] for array in self.private_arrays())
            entry.lines += [
                f"if ({self.size(length)} > {_LONGEST_ARRAY}) return {int(ex.Fault.OUT_OF_MEMORY)};"
                for length in lengths
                if not ix.proves_le(length, _LONGEST_ARRAY)
            ]
            entry.lines += [
                f"char stack[{_LARGEST_STACK} + 64], *heap = 0;",
                f"if (parts * bytes > {_LARGEST_STACK} && !(heap = __builtin_malloc(parts * bytes + 64)))",
                f"    return {int(ex.Fault.OUT_OF_MEMORY)};",
                "char *memory = line_start(heap ? heap : stack);",
                f"i32 fault = {run}, memory, bytes, {pieces});",
            ]
            for statement, partials in self.partials.items():
                self._gather(statement, partials, entry)
            entry.lines += ["__builtin_free(heap);", "return fault;"]
        entry.close(f"i32 {self.name}(const i64 *args)")

    def _gather(self, statement: kn.Accumulate, partials: Partials, entry: Block) -> None:
        """Combines the threads' partial results, always in the same order."""
        entry.lines += [f"{pointer_to(b)} = (void *)args[{self.kernel.buffers.index(b)}];" for b in statement.buffers]
        partials.clear(statement.buffers, entry)
        part = entry.child(conditional=True)
        places = self._carve(partials.totals, "memory + part * bytes")
        part.lines += [f"{pointer_to(array)} = {place};" for array, place in zip(partials.totals, places, strict=True)]
        partials.deliver(part)
        part.close("for (i64 part = 0; part < parts; part++)")

    def text(self) -> str:
        top = Block(conditional=True)
        self._worker(top)
        self._entry(top)
        return "\n".join(top.lines) + "\n"
