"""Chooses to run lanes across rows, where running them along each row would waste them.

That is so for short rows, for scans, and for positions within a row that no vector load reaches but all rows share,
as in `x[:, columns]`. transposes.py then brings the rows into the lanes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from refcompiler.backends.c import transposes
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index


class Across(NamedTuple):
    kernel: kn.Kernel
    slack: Index = 0  # where this is negative at run time, the rows are not short after all


def candidates(kernel: kn.Kernel) -> list[kn.Kernel]:
    if any(phase.inner for phase in kernel.phases):
        return [replace(kernel, columnar=True)] if kernel.outer and not kernel.columnar else []
    if len(kernel.phases) > 1:
        return []
    phase, outer = kernel.phases[0], kernel.outer
    return [
        replace(kernel, outer=outer[:cut], phases=(replace(phase, inner=outer[cut:]),), columnar=True)
        for cut in range(len(outer) - 1, 0, -1)
    ]


def across_rows(kernel: kn.Kernel, width: int) -> Across | None:
    def typical(size: Index) -> int:
        return ix.estimate(size, kernel.hints)

    for candidate in candidates(kernel):
        rank, rows = len(candidate.outer), typical(candidate.outer[-1])
        if rows < width or (rows < 4 * width and rows % width):
            continue
        if any(isinstance(s, kn.Fold) and s.is_ordered for s in kernel.statements):
            return Across(candidate)
        found = [
            access for access in transposes.accesses(candidate) if access.inner and access.buffer in kernel.buffers
        ]
        served = transposes.windows(candidate, width)
        if any(isinstance(a.statement, kn.Update) and (a.buffer, a.address) not in served for a in found):
            continue
        ragged = [a for a in found if ix.stride_of(a.address, ix.axis(rank + len(a.inner) - 1)) is None]
        # What is a run of memory along the row must not become a gather.
        stranded = [
            a
            for a in found
            if (a.buffer, a.address) not in served
            and ix.stride_of(a.address, ix.axis(rank - 1)) not in (0, 1)
            and ix.stride_of(a.address, ix.axis(rank + len(a.inner) - 1)) == 1
        ]
        if ragged and not stranded and all((a.buffer, a.address) in served for a in ragged):
            return Across(candidate)
        inner = max((phase.inner for phase in candidate.phases), key=lambda inner: typical(ix.mul(*inner)))
        length, folds = typical(inner[-1]), any(isinstance(s, kn.Fold) for s in kernel.statements)
        is_short = (
            length < 2 * width and (folds or length != width) and typical(ix.mul(*inner)) <= TUNING.most_short_elements
        )
        if is_short and not any(ex.indirect_exprs([a.address]) for a in stranded) and 2 * len(stranded) <= len(found):
            return Across(candidate, ix.sub(2 * width - 1, inner[-1]))
    return None
