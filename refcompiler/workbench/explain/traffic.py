"""Counts the bytes that a kernel moves to and from memory."""

from __future__ import annotations

from collections import Counter

from refcompiler.ir import index as ix
from refcompiler.ir.expr import Value, loads
from refcompiler.ir.kernel import Accumulate, Kernel, Store, Update


def kernel_bytes(kernel: Kernel) -> int:
    """An element counts once if it is read and once if it is written: a second look is taken to hit the cache.

    Symbolic sizes count as they were when traced.
    """
    read: Counter[Value] = Counter()
    written: Counter[Value] = Counter()
    for phase in kernel.phases:
        iterations = ix.estimate(ix.mul(*kernel.outer, *phase.inner), kernel.hints)
        for load in loads(expr for statement in phase.statements for expr in statement.exprs):
            read[load.value] += iterations
        for statement in phase.statements:
            if isinstance(statement, Store | Update):
                written[statement.buffer] += iterations
            elif isinstance(statement, Accumulate):
                written.update(dict.fromkeys(statement.buffers, iterations))
    return sum(
        min(accesses[buffer], ix.estimate(buffer.numel, kernel.hints)) * buffer.dtype.itemsize
        for accesses in (read, written)
        for buffer in kernel.buffers
    )
