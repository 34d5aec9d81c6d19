"""Writes a scatter of whole rows: each moves in vectors, and each thread owns a share of the destination.

    parallel for i0 < 64:                         for i0 < edges:
        for i1 < edges:                   ->          if this thread owns row to[i0]:
            y[64*to[i1] + i0] += ...                      for i1 < 64: y[64*to[i0] + i1] += ...

Every thread reads all the indices. So updates of one element keep their order, and any number of threads gives the
result of one.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from refcompiler.backends.c import prefetch
from refcompiler.backends.c.expressions import Block, Code
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

_SHARES = 256
_BLOCK_BYTES = 1024  # rows that start in one block have one owner, so that threads seldom write to one cache line
_GOLDEN_RATIO = 0x9E3779B1  # of 2^32. Its multiples spread any run of blocks evenly over the shares
_LISTED, _AHEAD, _MOST_LINES = 512, 6, 8
_ENOUGH_BATCHES, _NARROWEST_SHARED_ROW = 16, 16


def moves_rows(kernel: kn.Kernel) -> bool:
    (update, *_), inner = kernel.statements, kernel.phases[0].inner
    if not (isinstance(update, kn.Update) and kernel.outer and inner):
        return False
    return ix.stride_of(update.address, ix.axis(len(kernel.outer) - 1)) == 1


def _is_ours(row_start: Index, itemsize: int) -> ex.Expr:
    def number(x: Index) -> ex.Expr:
        return ex.index_value(x, torch.int64)

    block = ex.op("shr", number(row_start), number((_BLOCK_BYTES // itemsize).bit_length() - 1))
    share = ex.op("and", ex.op("shr", ex.op("mul", block, number(_GOLDEN_RATIO)), number(24)), number(_SHARES - 1))
    begin, end = (number(ix.size_symbol(name)) for name in ("begin", "end"))
    return ex.op("and", ex.op("le", begin, share), ex.op("lt", share, end))


class ScatterWriter(KernelWriter):
    def __init__(self, name: str, kernel: kn.Kernel, width: int) -> None:
        (*batch, columns), (phase,) = kernel.outer, kernel.phases
        extents, rank = (*batch, *phase.inner, columns), len(batch)
        column = ix.axis(len(extents) - 1)
        order = ex.at_indices([*ix.axes(rank), column, *ix.axes(len(phase.inner), rank)])
        update = kn.rewritten(phase.statements[0], ex.Rewriter(order, extents))
        assert isinstance(update, kn.Update)
        self.has_owners = (
            ix.estimate(ix.mul(*batch), kernel.hints) < _ENOUGH_BATCHES
            and ix.estimate(columns, kernel.hints) >= _NARROWEST_SHARED_ROW
        )
        self.takes_any_tasks = not self.has_owners
        if self.has_owners:
            ours = _is_ours(ix.sub(update.address, column), update.buffer.dtype.itemsize)
            update, rank = replace(update, condition=ex.guarded(update.condition, ours, ex.FALSE)), 0
        phases = (kn.Phase(extents[rank:], (update,)),)
        super().__init__(name, replace(kernel, outer=extents[:rank], phases=phases, columnar=False), width)

    def task_grid(self) -> list[tuple[str, Index, int]]:
        return [("share", _SHARES, 1)] if self.has_owners else super().task_grid()

    def phase(self, phase: kn.Phase, row: Block) -> None:
        """A thread first lists its own among some updates. So it guesses no branch, and knows which rows come next."""
        (update,), w, (number, column) = phase.statements, self.w, ix.axes(2)
        assert isinstance(update, kn.Update)
        if not self.has_owners or len(phase.inner) != 2 or column in update.condition.symbols:
            return super().phase(phase, row)
        w.extents, (count, columns) = phase.inner, phase.inner
        batch = row.child(conditional=True)
        batch.lines.append(f"i64 own[{_LISTED}], listed = 0;")
        listing = batch.child([number], conditional=True)
        is_wanted = w.write(update.condition, listing).text
        listing.lines.append(f"own[listed] = {number}, listed += {is_wanted};")
        end = f"min_index(first + {_LISTED}, {self.size(count)})"
        listing.close(f"for (i64 {number} = first; {number} < {end}; {number}++)")

        each = batch.child(conditional=True)
        coming, now = (each.child([number], conditional=True) for _ in range(2))
        coming.lines.append(f"i64 {number} = own[k + {_AHEAD}];")
        for buffer, address, for_writing in prefetch.picked_rows(self.kernel, phase, column):
            line = 64 // buffer.dtype.itemsize
            stop = f"min_index({self.size(columns)}, {_MOST_LINES * line})"
            coming.lines.append(
                f"for (i64 {column} = 0; {column} < {stop}; {column} += {line}) "
                f"__builtin_prefetch(&{buffer.name}[{w.index(address, coming)}], {int(for_writing)});"
            )
        coming.close(f"if (k + {_AHEAD} < listed)")
        now.lines.append(f"i64 {number} = own[k];")
        now.known[update.condition] = Code("1", False, None)
        self.vector_loops(now, column, ("0", self.size(columns)), columns, 1, lambda x, _: self.statements(phase, x))
        now.close("if (k >= 0)")
        each.close(f"for (i64 k = -{_AHEAD}; k < listed; k++)")
        batch.close(f"for (i64 first = 0; first < {self.size(count)} && {self.size(columns)}; first += {_LISTED})")

    def task(self, task: Block) -> None:
        """One pass serves all of a thread's shares."""
        first = task.child(conditional=True)
        super().task(first)
        first.close("if (share == begin)" if self.has_owners else "")
