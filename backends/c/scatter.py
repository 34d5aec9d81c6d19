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
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.expressions import Block, Code
from refcompiler.backends.c.lanes import Vectorized
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.vectors import vector_loops
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index

_SHARES = 256
_GOLDEN_RATIO = 0x9E3779B1  # of 2^32. Its multiples spread any run of blocks evenly over the shares


def moves_rows(kernel: kn.Kernel) -> bool:
    (update, *_), inner = kernel.statements, kernel.phases[0].inner
    if not (isinstance(update, kn.Update) and kernel.outer and inner):
        return False
    return ix.stride_of(update.address, ix.axis(len(kernel.outer) - 1)) == 1


def _is_ours(row_start: Index, itemsize: int) -> ex.Expr:
    def number(x: Index) -> ex.Expr:
        return ex.index_value(x, torch.int64)

    block = ex.op("shr", number(row_start), number((TUNING.owned_bytes // itemsize).bit_length() - 1))
    share = ex.op("and", ex.op("shr", ex.op("mul", block, number(_GOLDEN_RATIO)), number(24)), number(_SHARES - 1))
    begin, end = (number(ix.size_symbol(name)) for name in ("begin", "end"))
    return ex.op("and", ex.op("le", begin, share), ex.op("lt", share, end))


def by_rows(kernel: kn.Kernel, width: int) -> Vectorized:
    """The scatter with its columns innermost, and with a test of the owner if its batches are too few to share out."""
    (*batch, columns), (phase,) = kernel.outer, kernel.phases
    extents, rank = (*batch, *phase.inner, columns), len(batch)
    column = ix.axis(len(extents) - 1)
    order = ex.at_indices([*ix.axes(rank), column, *ix.axes(len(phase.inner), rank)])
    update = kn.rewritten(phase.statements[0], ex.Rewriter(order, extents))
    assert isinstance(update, kn.Update)
    has_owners = (
        ix.estimate(ix.mul(*batch), kernel.hints) < TUNING.enough_batches
        and ix.estimate(columns, kernel.hints) >= TUNING.narrowest_owned_row
    )
    if has_owners:
        ours = _is_ours(ix.sub(update.address, column), update.buffer.dtype.itemsize)
        update, rank = replace(update, condition=ex.guarded(update.condition, ours, ex.FALSE)), 0
    phases = (kn.Phase(extents[rank:], (update,)),)
    return Vectorized(replace(kernel, outer=extents[:rank], phases=phases, columnar=False), width, _SHARES * has_owners)


class ScatterWriter(KernelWriter):
    def __init__(self, name: str, plan: Vectorized, config: CpuConfig) -> None:
        super().__init__(name, plan, config)
        self.has_owners = bool(plan.shares)
        self.takes_any_tasks = not self.has_owners

    def phase(self, phase: kn.Phase, row: Block) -> None:
        """A thread first lists its own among some updates. So it guesses no branch, and knows which rows come next."""
        (update,), w, (number, column) = phase.statements, self.w, ix.axes(2)
        assert isinstance(update, kn.Update)
        if not self.has_owners or len(phase.inner) != 2 or column in update.condition.symbols:
            return super().phase(phase, row)
        w.extents, (count, columns) = phase.inner, phase.inner
        batch = row.child(conditional=True)
        batch.lines.append(f"i64 own[{TUNING.listed_updates}], listed = 0;")
        listing = batch.child([number], conditional=True)
        is_wanted = w.write(update.condition, listing).text
        listing.lines.append(f"own[listed] = {number}, listed += {is_wanted};")
        end = f"min_index(first + {TUNING.listed_updates}, {w.size(count)})"
        listing.close(f"for (i64 {number} = first; {number} < {end}; {number}++)")

        each = batch.child(conditional=True)
        coming, now = (each.child([number], conditional=True) for _ in range(2))
        coming.lines.append(f"i64 {number} = own[k + {TUNING.updates_ahead}];")
        for picked in prefetch.picked_rows(self.kernel, phase, column):
            line = 64 // picked.buffer.dtype.itemsize
            stop = f"min_index({w.size(columns)}, {TUNING.lines_of_an_update * line})"
            lines = f"for (i64 {column} = 0; {column} < {stop}; {column} += {line})"
            w.prefetch(coming, w.address(picked.buffer, picked.address, coming), picked.for_writing, lines)
        coming.close(f"if (k + {TUNING.updates_ahead} < listed)")
        now.lines.append(f"i64 {number} = own[k];")
        now.known[update.condition] = Code("1", False, None)
        vector_loops(w, now, column, ("0", w.size(columns)), columns, 1, lambda x, _: self.statements(phase, x))
        now.close("if (k >= 0)")
        each.close(f"for (i64 k = -{TUNING.updates_ahead}; k < listed; k++)")
        batch.close(
            f"for (i64 first = 0; first < {w.size(count)} && {w.size(columns)}; first += {TUNING.listed_updates})"
        )

    def task(self, task: Block) -> None:
        """One pass serves all of a thread's shares."""
        first = task.child(conditional=True)
        super().task(first)
        first.close("if (share == begin)" if self.has_owners else "")
