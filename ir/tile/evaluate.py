"""The evaluator of the tile IR, which says whether a pass has changed a kernel's answer.

It runs all the programs of a grid at once, in lockstep. Each value is a tensor with a dimension for every axis, which
holds the positions of a block, and one for every parallel loop, which holds its blocks. A serial loop goes on until its
last program is done, with the others switched off. A masked position loads NaN, so that any use of one shows.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from refcompiler.ir import evaluate as scalar
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.errors import RefcompilerError
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.config import tuned


def evaluate_function(function: tl.Function, *args: Any) -> int:
    """Runs a function as its launcher would, and returns its faults."""
    kernel = function.kernel
    known: dict[Any, Any] = dict(zip(kernel.scalars, args[len(kernel.buffers) :], strict=True))
    known |= {tuned(name): size for name, size in function.config.sizes.items()}
    memory = scalar.flat_buffers(kernel, args, known)
    machine = _Machine(function, known | {buffer: tensor.cpu().clone() for buffer, tensor in memory.items()})
    machine.run(function.body)
    for buffer in kernel.written & memory.keys():
        memory[buffer].copy_(machine.known[buffer])
    return machine.faults


def _unset(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype)


class _Machine:
    def __init__(self, function: tl.Function, known: dict[Any, Any]) -> None:
        self.function, self.known, self.faults = function, known, 0
        self.rank = len(function.axes) + _parallel_depth(function.body)
        self.active = self.full(True)  # which programs run
        self.programs: list[int] = []  # how many blocks each parallel loop has
        self.masks: dict[Symbol, Tensor] = {}

    def full(self, value: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.as_tensor(value, dtype=dtype)
        return tensor if tensor.dim() else tensor.view([1] * self.rank)

    def along(self, dimension: int, count: int) -> Tensor:
        return torch.arange(count).view([count if k == dimension else 1 for k in range(self.rank)])

    def size(self, index: Index) -> int:
        return ix.evaluate(index, self.known.__getitem__)

    def mask(self, symbols: Iterable[Symbol]) -> Tensor:
        return functools.reduce(operator.and_, (self.masks[x] for x in symbols if x in self.masks), self.active)

    def place(self, buffer: ex.Value, address: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The addresses and the mask, in one shape. Each program has its own part of a local array."""
        size = self.size(buffer.numel)
        if (wanted & ((address < 0) | (address >= size))).any():
            raise RefcompilerError(f"the tile IR reaches outside {buffer.name}")
        if buffer in self.function.locals:
            if buffer not in self.known:
                self.known[buffer] = _unset([size * math.prod(self.programs)], buffer.dtype)
            for level, count in enumerate(self.programs):
                address = address + self.along(len(self.function.axes) + level, count) * size
                size *= count
        return tuple(torch.broadcast_tensors(address, wanted))

    # Statements

    def run(self, body: tl.Body) -> None:
        for s in body:
            if self.active.any():
                self._execute(s, _Values(self))

    def _execute(self, s: tl.Statement, values: _Values) -> None:
        match s:
            case tl.Block(axis, span):
                self._enter(axis, values.index(span.start), values.index(span.stop))
            case tl.Let(var, value):
                self.known[var] = values(value)
            case tl.Store(buffer, address, value):
                self._store(buffer, values.index(address), values(value), self.mask(s.reads))
            case tl.Update(buffer, address, value, combiner, _, condition):
                chosen = values.where(values(condition) & self.mask(s.reads))
                self._store(buffer, chosen.index(address), chosen(value), chosen.guard, combiner)
            case tl.Reduce():
                self._reduce(s, values)
            case tl.Dot():
                self._dot(s, values)
            case tl.If(condition, body):
                with self._only(values(condition)):
                    self.run(body)
            case tl.Loop(parallel=True):
                self._parallel(s, values)
            case tl.Loop():
                self._serial(s, values)
            case _:
                raise TypeError(f"the evaluator cannot run a {type(s).__name__}")

    @contextlib.contextmanager
    def _only(self, programs: Tensor) -> Iterator[None]:
        around, self.active = self.active, self.active & programs
        yield
        self.active = around

    def _enter(self, axis: tl.Axis, first: Tensor, stop: Tensor) -> None:
        block = self.size(axis.block)
        self.known[axis.symbol] = first + self.along(ix.axis_number(axis.symbol) or 0, block)
        self.known[axis.first], self.known[axis.end] = first, torch.minimum(first + block, stop)
        self.known[axis.inside] = self.masks[axis.symbol] = self.known[axis.symbol] < stop

    def _store(self, buffer: ex.Value, address: Tensor, value: Tensor, wanted: Tensor, combiner: Any = None) -> None:
        address, wanted, value = torch.broadcast_tensors(*self.place(buffer, address, wanted), value)
        # In the order of the programs, and then of the positions within a block.
        axes = len(self.function.axes)
        address, wanted, value = (x.permute(*range(axes, self.rank), *range(axes)) for x in (address, wanted, value))
        scalar.scatter(self.known[buffer], address[wanted], value[wanted], combiner)

    def _parallel(self, loop: tl.Loop, values: _Values) -> None:
        start, stop, block = self.size(loop.span.start), self.size(loop.span.stop), self.size(loop.axis.block)
        if (count := -(-(stop - start) // max(block, 1))) > 0:
            first = start + block * self.along(len(self.function.axes) + len(self.programs), count)
            self._enter(loop.axis, first, self.full(stop))
            self.programs.append(count)
            self.run(loop.body)
            self.programs.pop()

    def _serial(self, loop: tl.Loop, values: _Values) -> None:
        axis, block = loop.axis, self.size(loop.axis.block)
        first, stop = values.index(loop.span.start), values.index(loop.span.stop)
        self.known.update([(carry.var, values(carry.initial)) for carry in loop.carries])
        for s in tl.walk(loop.body):
            if isinstance(s, tl.Reduce | tl.Dot) and s.across[:1] == (axis,):
                starts = s.combiner.identity if isinstance(s, tl.Reduce) else [ex.const(0, s.var.dtype)]
                self._set_totals(s, list(map(values, starts)))
        going = first < stop
        while (self.active & going).any():
            self._enter(axis, first, stop)
            with self._only(going):
                self.run(loop.body)
                last = _Values(self)
                new = [torch.where(going, last(carry.next), self.known[carry.var]) for carry in loop.carries]
                ends = self.full(False) if loop.until is None else last(loop.until)
            self.known.update(zip((carry.var for carry in loop.carries), new, strict=True))
            first = first + block
            going = going & (first < stop) & ~ends
        self._enter(axis, self.full(0), self.full(block))

    def _set_totals(self, s: tl.Reduce | tl.Dot, totals: list[Tensor]) -> None:
        """What a reduction that runs across loops has combined so far."""
        self.known[s] = totals
        if tl.completed_by(s):
            self.known.update(zip(s.vars if isinstance(s, tl.Reduce) else [s.var], totals, strict=True))

    def _reduce(self, s: tl.Reduce, values: _Values) -> None:
        combiner, dimension, inside = s.combiner, ix.axis_number(s.axis.symbol) or 0, self.mask([s.axis.symbol])
        padded = (
            torch.where(inside, values(x), values(idle)) for x, idle in zip(s.state, combiner.identity, strict=True)
        )
        state = list(torch.broadcast_tensors(*padded))
        totals = scalar.reduce(combiner, [x.movedim(dimension, -1) for x in state], self.rank - 1)
        totals = [total.unsqueeze(dimension) for total in totals]
        results = scalar.scan(combiner, state, dimension) if s.running else totals

        def after_earlier(parts: list[Tensor]) -> list[Tensor]:
            both = torch.broadcast_tensors(*self.known[s], *parts)
            return scalar.combine(combiner, both[: len(parts)], both[len(parts) :])

        self.known.update(zip(s.vars, after_earlier(results) if s.across else results, strict=True))
        if s.across:
            self._set_totals(s, after_earlier(totals))

    def _dot(self, s: tl.Dot, values: _Values) -> None:
        summed, twin = (ix.axis_number(axis.symbol) or 0 for axis in (s.axis, s.twin))
        inside = self.mask([s.axis.symbol])
        self.known[s.twin.symbol] = self.known[s.axis.symbol].transpose(summed, twin)
        self.known[s.twin.inside] = self.masks[s.twin.symbol] = self.masks[s.axis.symbol].transpose(summed, twin)
        left = torch.where(inside, values(s.left), 0).transpose(summed, twin)
        right = torch.where(inside.transpose(summed, twin), values(s.right), 0)
        # einsum has few labels, so only the dimensions that are in use get one.
        used = [k for k in range(self.rank) if k == twin or left.shape[k] != 1 or right.shape[k] != 1]
        labels, kept = list(range(len(used))), [label for label, k in enumerate(used) if k != twin]
        left, right = (x.reshape([x.shape[k] for k in used]).to(s.var.dtype) for x in (left, right))
        sums = torch.einsum(left, labels, right, labels, kept)
        sizes = dict(zip((used[label] for label in kept), sums.shape, strict=True))
        sums = sums.reshape([sizes.get(k, 1) for k in range(self.rank)])
        if s.across:
            self._set_totals(s, [self.known[s][0] + sums])
        else:
            self.known[s.var] = sums if s.addend is None else values(s.addend) + sums


def _parallel_depth(body: tl.Body) -> int:
    return max((1 + _parallel_depth(s.body) for s in body if isinstance(s, tl.Loop) and s.parallel), default=0)


class _Values:
    """Evaluates the expressions of one statement, at the positions where `guard` holds."""

    def __init__(self, machine: _Machine, guard: Tensor | None = None) -> None:
        self.machine, self.guard = machine, machine.full(True) if guard is None else guard
        self._done: dict[ex.Expr, Tensor] = {}

    def where(self, condition: Tensor) -> _Values:
        return _Values(self.machine, self.guard & condition)

    def index(self, index: Index) -> Tensor:
        def value_of(atom: ix.Atom) -> Any:
            return self(atom.expr) if isinstance(atom, ix.Indirect) else self.machine.known[atom]

        return self.machine.full(ix.evaluate(index, value_of), torch.int64)

    def __call__(self, node: ex.Expr) -> Tensor:
        if node not in self._done:
            self._done[node] = self.machine.full(self._evaluate(node))
        return self._done[node]

    def _evaluate(self, node: ex.Expr) -> Tensor:
        machine = self.machine
        match node:
            case ex.Var():
                return machine.known[node]
            case ex.Scalar(symbol):
                return torch.tensor(machine.known[symbol], dtype=torch.float64)
            case ex.IndexValue(index, dtype):
                return self.index(index).to(dtype)
            case ex.NonNegative(index):
                return self.index(index) >= 0
            case ex.Load(buffer, (address,)):
                where, wanted = machine.place(buffer, self.index(address), machine.mask(node.symbols) & self.guard)
                result = _unset(wanted.shape, buffer.dtype)
                result[wanted] = machine.known[buffer][where[wanted]]
                return result
            case ex.Guarded(condition, value, otherwise):
                holds, inside = self(condition), machine.mask(condition.symbols)
                sides = ((value, holds & inside), (otherwise, ~holds & inside))
                # A side that no position takes may divide by an extent of 0.
                taken = (self.where(where)(x) if where.any() else self(ex.const(0, x.dtype)) for x, where in sides)
                when_true, when_false = taken
                return torch.where(holds, when_true, when_false)
            case ex.Checked(condition, value, fallback, fault):
                if (machine.mask(condition.symbols) & self.guard & ~self(condition)).any():
                    machine.faults |= fault
                return torch.where(self(condition), self(value), self(fallback))
            case ex.Op("idiv" | "irem" as name, (a, b)):  # a masked position may hold a divisor of 0
                return scalar.FUNCTIONS[name](self(a), torch.where(self(b) == 0, 1, self(b)))
        return scalar.arithmetic(node, self)
