"""Writes the functions around a kernel's loops: its entry point, and the worker that runs a range of its tasks."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.folds import pointer_to
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

_LONGEST_ARRAY = 1 << 40


class TaskAxis(NamedTuple):
    """A variable that a task's number sets, how many values it takes, and their step."""

    variable: str
    size: Index
    step: Index = 1


def declared_scalars(kernel: kn.Kernel) -> list[str]:
    slots = enumerate(kernel.scalars, len(kernel.buffers))
    return [f"i64 {s} = args[{k}];" if s.is_integer else f"f64 {s} = bits_i64(args[{k}]);" for k, s in slots]


class TaskWriter(abc.ABC):
    takes_any_tasks = True  # whether a thread may run any few of them, with nothing to set up first

    def __init__(self, name: str, kernel: kn.Kernel, config: CpuConfig, w: ExpressionWriter) -> None:
        self.name, self.kernel, self.config, self.w = name, kernel, config, w

    @abc.abstractmethod
    def task_grid(self) -> list[TaskAxis]:
        """From slowest to fastest."""

    @abc.abstractmethod
    def task(self, task: Block) -> None: ...

    @abc.abstractmethod
    def private_arrays(self) -> dict[ex.Value, Index]:
        """The arrays in a thread's own memory, with their numbers of elements."""

    def written(self) -> frozenset[ex.Value]:
        return self.kernel.written

    def filled(self) -> set[ex.Value]:
        """The buffers that are written densely."""
        return {s.buffer for s in self.kernel.statements if isinstance(s, kn.Store)}

    def before_tasks(self, function: Block) -> None:  # noqa: B027
        """What a thread does first."""

    def after_task(self, task: Block) -> None:  # noqa: B027
        """What it does after each task."""

    def after_threads(self, entry: Block) -> None:  # noqa: B027
        """What is done with the threads' own arrays once all have finished."""

    def text(self) -> str:
        top = Block(conditional=True)
        self._worker(top)
        self._entry(top)
        return "\n".join(top.lines) + "\n"

    def _bytes(self) -> dict[ex.Value, Index]:
        """Each array starts a cache line."""
        counts = self.private_arrays().items()
        return {array: ix.mul(ix.ceildiv(ix.mul(count, array.dtype.itemsize), 64), 64) for array, count in counts}

    def carve(self, arrays: Sequence[ex.Value], memory: str) -> list[str]:
        """Where some of a thread's arrays lie in its memory."""
        sizes = self._bytes()
        offsets = {array: ix.add(*list(sizes.values())[:k]) for k, array in enumerate(sizes)}
        return [f"(void *)({memory} + {self.w.size(offsets[array])})" for array in arrays]

    def _locate(self, task: Block) -> None:
        """Turns a task's number into the variables of the grid."""
        grid, size = self.task_grid(), self.w.size
        for k, (axis, stride) in enumerate(zip(grid, ix.dense_strides(tuple(axis.size for axis in grid)), strict=True)):
            number = "task" + f" / {size(stride)}" * (stride != 1) + f" % {size(axis.size)}" * (k > 0)
            value = 0 if axis.size == 1 else number + f" * {size(axis.step)}" * (axis.step != 1)
            task.lines.append(f"i64 {axis.variable} = {value};")

    def _worker(self, top: Block) -> None:
        kernel, private, written = self.kernel, list(self.private_arrays()), self.written()
        function = top.child(conditional=True)
        function.lines.append("i32 fault = 0;")
        self.before_tasks(function)
        task = function.child(conditional=True)
        self._locate(task)
        self.task(task)
        self.after_task(task)
        task.close("for (i64 task = begin; task < end; task++)")
        function.lines.append("return fault;")
        parameters = [pointer_to(buffer, "" if buffer in written else "const ") for buffer in kernel.buffers]
        parameters += [*map(pointer_to, private), *(f"{'i64' if s.is_integer else 'f64'} {s}" for s in kernel.scalars)]
        function.close(f"INLINE i32 {self.name}_loops({', '.join([*parameters, 'i64 begin', 'i64 end'])})")

        unpack = top.child()
        arguments = [f"(void *)args[{k}]" for k in range(len(kernel.buffers))] + self.carve(private, "memory")
        arguments += [*map(str, kernel.scalars), "begin", "end"]
        unpack.lines += [*declared_scalars(kernel), f"return {self.name}_loops({', '.join(arguments)});"]
        unpack.close(f"static i32 {self.name}_tasks(const i64 *args, i64 begin, i64 end, char *memory)")

    def _entry(self, top: Block) -> None:
        kernel, w, entry = self.kernel, self.w, top.child(conditional=True)
        tasks, size = ix.mul(*(axis.size for axis in self.task_grid())), ix.add(*self._bytes().values())
        entry.lines += declared_scalars(kernel)
        entry.lines.append(f"i64 tasks = {w.index(tasks, entry)}, bytes = {w.index(size, entry)};")
        threads, work = f"args[{len(kernel.buffers) + len(kernel.scalars)}]", w.size(self.config.work)
        entry.lines.append(f"i64 parts = count_parts({threads}, tasks, {work}, {self.config.grain});")
        pieces, fresh = f"{work} / {TUNING.piece}" if self.takes_any_tasks else 0, self.filled() - kernel.read
        for k, buffer in enumerate(kernel.buffers):
            extent = ix.mul(buffer.shape[0], buffer.dtype.itemsize)
            if buffer in fresh and not ix.proves_le(extent, TUNING.large_output):
                entry.lines.append(f"expect_writes(args[{k}], {w.size(extent)});")
        run = f"refcompiler_run_tasks({self.name}_tasks, args, tasks, parts"
        if size == 0:
            entry.lines.append(f"return {run}, (char *)args, 0, {pieces});")
        else:
            # An expanded tensor can be so long that the count of bytes wraps round, and looks small.
            lengths = dict.fromkeys(array.shape[0] for array in self.private_arrays())
            entry.lines += [
                f"if ({w.size(length)} > {_LONGEST_ARRAY}) return {int(ex.Fault.OUT_OF_MEMORY)};"
                for length in lengths
                if not ix.proves_le(length, _LONGEST_ARRAY)
            ]
            entry.lines += [
                f"char stack[{TUNING.largest_stack} + 64], *heap = 0;",
                f"if (parts * bytes > {TUNING.largest_stack} && !(heap = __builtin_malloc(parts * bytes + 64)))",
                f"    return {int(ex.Fault.OUT_OF_MEMORY)};",
                "char *memory = line_start(heap ? heap : stack);",
                f"i32 fault = {run}, memory, bytes, {pieces});",
            ]
            self.after_threads(entry)
            entry.lines += ["__builtin_free(heap);", "return fault;"]
        entry.close(f"i32 {self.name}(const i64 *args)")
