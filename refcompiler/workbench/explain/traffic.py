"""Counts the bytes that a kernel moves to and from memory, and its arithmetic."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from refcompiler.ir import index as ix
from refcompiler.ir.expr import Load, Op, Value, loads, walk
from refcompiler.ir.index import Shape
from refcompiler.ir.kernel import Accumulate, Kernel, Let, Store, Update


class Bytes(NamedTuple):
    read: int  # each element once
    reread: int  # what later sweeps over a row read again; the cache may or may not still have it
    written: int


def kernel_flops(kernel: Kernel) -> int:
    """Each operation on floats counts as one, whatever it costs, and a fused multiply-add as two."""
    total = 0
    for phase in kernel.phases:
        nodes = walk(expr for statement in phase.statements for expr in statement.exprs)
        ops = [node.name for node in nodes if isinstance(node, Op) and node.args[-1].dtype.is_floating_point]
        combining = (statement for statement in phase.statements if not isinstance(statement, Let | Store))
        terms = sum(expr.dtype.is_floating_point for statement in combining for expr in statement.exprs)
        count = len(ops) + ops.count("fma") - ops.count("where") + terms
        total += count * ix.estimate(ix.mul(*kernel.outer, *phase.inner), kernel.hints)
    return total


def kernel_bytes(kernel: Kernel, held: int = 0) -> Bytes:
    """A row of up to `held` elements stays in registers, so all its phases are one sweep.

    Symbolic sizes count as they were when traced.
    """

    def total(accesses: Iterable[tuple[Value, Shape]]) -> int:
        counts: Counter[Value] = Counter()
        for buffer, inner in accesses:
            counts[buffer] += ix.estimate(ix.mul(*kernel.outer, *inner), kernel.hints)
        return sum(min(counts[b], ix.estimate(b.numel, kernel.hints)) * b.dtype.itemsize for b in kernel.buffers)

    def total_read(reads: Iterable[tuple[Load, Shape]]) -> int:
        return total((load.value, inner) for load, inner in reads)

    sweeps: defaultdict[int | None, set[tuple[Load, Shape]]] = defaultdict(set)
    writes: list[tuple[Value, Shape]] = []
    for number, phase in enumerate(kernel.phases):
        length, inner_axes = ix.mul(*phase.inner), ix.axes(len(kernel.outer + phase.inner))[len(kernel.outer) :]
        for load in loads(expr for statement in phase.statements for expr in statement.exprs):
            inner = () if load.symbols.isdisjoint(inner_axes) else phase.inner
            is_held = not inner or (type(length) is int and length <= held)
            sweeps[None if is_held else number].add((load, inner))
        for statement in phase.statements:
            if isinstance(statement, Store | Update):
                writes.append((statement.buffer, phase.inner))
            elif isinstance(statement, Accumulate):
                writes += [(buffer, phase.inner) for buffer in statement.buffers]
    read = total_read(set().union(*sweeps.values()))
    return Bytes(read, sum(map(total_read, sweeps.values())) - read, total(writes))
