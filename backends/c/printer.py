"""Prints the tile IR as C, with one case for each kind of statement.

The parallel loops become the tasks that threads share out. What stands between two of them is done once by each thread
for all the tasks that it takes from the inner one. An axis `n` has the variables `n_first` and `n_end`, which bound its
current block.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.expressions import Block, Code, ExpressionWriter
from refcompiler.backends.c.folds import Accumulator, counts_upwards
from refcompiler.backends.c.nodes import Lanes, Routine, Rows, each_row
from refcompiler.backends.c.tasks import TaskAxis, TaskWriter
from refcompiler.backends.c.vectors import vector_loops
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.tile import nodes as tl


def _is_parallel(s: tl.Statement) -> bool:
    return isinstance(s, tl.Loop) and s.parallel


def _name(var: tl.Tile) -> str:
    """It must differ from every name that the micro-kernels and the headers use."""
    return f"v_{var.name}"


class Printer(TaskWriter):
    def __init__(self, name: str, function: tl.Function, config: CpuConfig) -> None:
        kernel = replace(function.kernel, scratch=function.locals, columnar=False)
        super().__init__(name, kernel, config, ExpressionWriter(kernel, config.lanes, config.prefetch))
        self.function, self.nest = (
            function,
            [s for s in tl.walk(function.body) if isinstance(s, tl.Loop) and s.parallel],
        )
        between = (s for body in (function.body, *(loop.body for loop in self.nest)) for s in self._shared(body))
        self.takes_any_tasks = next(between, None) is None
        self.accumulators: dict[tl.Statement, Accumulator] = {}
        self.scalars: dict[ex.Expr, Code] = {}

    # Tasks

    def private_arrays(self) -> dict[ex.Value, Index]:
        return {array: array.numel for array in self.function.locals}

    def task_grid(self) -> list[TaskAxis]:
        axes = (loop.axis for loop in self.nest)
        return [
            TaskAxis(str(x.symbol if x.is_single else f"{x.name}_turn"), ix.ceildiv(x.extent, x.block)) for x in axes
        ]

    def before_tasks(self, function: Block) -> None:
        """A variable with no axes keeps its value from one task to the next."""
        simple = (s for s in tl.walk(self.function.body) if not isinstance(s, tl.Compound))
        scalars = (name for s in simple for name in s.writes if isinstance(name, tl.Tile) and not name.axes)
        for var in sorted(set(scalars), key=_name) if not self.kernel.is_product else []:
            self.scalars[var] = self.w.declare(function, var.dtype, False, "0", _name(var))._replace(block=None)
        function.known.update(self.scalars)

    @staticmethod
    def _shared(body: tl.Body) -> list[tl.Statement]:
        """What stands before an inner parallel loop."""
        return [s for s in body[:-1] if not isinstance(s, tl.Block)] if body and _is_parallel(body[-1]) else []

    def task(self, task: Block) -> None:
        body, grid = self.function.body, self.task_grid()
        for level, loop in enumerate(self.nest):
            self.statements((s for s in body[:-1] if isinstance(s, tl.Block)), task)
            if shared := self._shared(body):
                once, count = task.child(conditional=True), ix.mul(*(axis.size for axis in grid[level:]))
                self.statements(shared, once)
                once.close(f"if (task == begin || task % {self.w.size(count)} == 0)")
            self._enter_task(loop.axis, grid[level], task)
            body = loop.body
        self.statements(body, task)

    def _enter_task(self, axis: tl.Axis, part: TaskAxis, task: Block) -> None:
        if axis.is_single:
            return
        number, size = part.variable, self.w.size
        if not self.kernel.is_product:
            # Blocks are taken from both ends in turn, so that threads have equal work under a causal mask.
            number = f"({number} % 2 ? {size(part.size)} - 1 - {number} / 2 : {number} / 2)"
        task.lines.append(f"i64 {axis.first} = {number} * {axis.block};")
        task.lines.append(f"i64 {axis.end} = min_index({axis.first} + {axis.block}, {size(axis.extent)});")

    # Statements

    def statements(self, body: Iterable[tl.Statement], block: Block, copy: str = "0") -> None:
        for s in body:
            self.w.extents = self.function.extents
            self._statement(s, block, copy)

    def _statement(self, s: tl.Statement, block: Block, copy: str) -> None:
        w = self.w
        match s:
            case tl.Block(axis, span):
                start, stop = w.index(span.start, block), w.index(span.stop, block)
                block.lines.append(f"i64 {axis.first} = {start}, {axis.end} = {stop};")
            case tl.Let(var, value) if var in self.scalars:
                self._bind([var], [w.write(value, block)], block)
            case tl.Let(var, value):
                block.known[var] = w.write(value, block, _name(var))._replace(block=block)
            case tl.Store(buffer, address, value):
                if not w.round_and_store(buffer, address, value, block):
                    w.store(buffer, address, w.write(value, block), block)
            case tl.Reduce():
                has_idle_lanes = block.lane is not None and block.on != w.all_lanes
                state, in_order = [w.write(x, block) for x in s.state], counts_upwards(s.state, [s.axis.symbol])
                self.accumulators[s].add(state, block, copy, has_idle_lanes, in_order)
            case tl.If(condition, body):
                test, branch = w.write(condition, block).text, block.child(conditional=True)
                self.statements(body, branch)
                branch.close(f"if ({test})")
            case tl.Loop():
                self._loop(s, block)
            case Rows(axis, body):
                folds = self._start(body, block, False, 1, axis.block)
                each_row(w, block, axis, lambda row: self.statements(body, row))
                self._finish(folds, block, False)
            case Lanes(axis, body, copies):
                folds = self._start(body, block, True, copies, ix.ceildiv(axis.block, w.width))
                ends, accumulators = (str(axis.first), str(axis.end)), [self.accumulators[x] for x in folds]
                each = lambda inside, copy: self.statements(body, inside, copy)  # noqa: E731
                vector_loops(w, block, axis.symbol, ends, axis.extent, copies, each, accumulators)
                self._finish(folds, block, True)
            case Routine():
                s.write(w, block)
            case _:
                raise TypeError(f"a C kernel cannot hold a {type(s).__name__}")

    def _bind(self, variables: Sequence[tl.Tile], codes: Sequence[Code], block: Block) -> None:
        for var, code in zip(variables, codes, strict=True):
            if var in self.scalars:
                block.lines.append(f"{_name(var)} = {code.text};")
                block.known[var] = self.scalars[var]._replace(block=block)
            else:
                block.known[var] = self.w.declare(block, var.dtype, code.is_vector, code.text, _name(var))

    def _loop(self, loop: tl.Loop, parent: Block) -> None:
        w, axis, block = self.w, loop.axis, parent.child(conditional=True)
        start, stop = w.index(loop.span.start, parent), w.index(loop.span.stop, parent)
        counter = axis.symbol if axis.is_single else axis.first
        if not axis.is_single:
            block.lines.append(f"i64 {axis.end} = min_index({axis.first} + {axis.block}, {stop});")
        self.statements(loop.body, block)
        if loop.until is not None:
            block.lines.append(f"if ({w.write(loop.until, block).text}) break;")
        block.close(f"for (i64 {counter} = {start}; {counter} < {stop}; {counter} += {axis.block})")

    def _start(self, body: tl.Body, block: Block, is_vector: bool, copies: int, terms: Index) -> list[tl.Reduce]:
        folds = [s for s in body if isinstance(s, tl.Reduce)]
        self.accumulators |= {s: Accumulator(self.w, s.combiner, block, is_vector, copies, terms) for s in folds}
        return folds

    def _finish(self, folds: list[tl.Reduce], block: Block, across_lanes: bool) -> None:
        for s in folds:
            self._bind(s.vars, self.accumulators.pop(s).result(block, across_lanes), block)
