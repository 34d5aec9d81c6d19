"""Chooses what to prefetch, in the two kinds of kernel whose traffic the processor cannot foresee.

A row of several phases reads in one burst and writes in another, and leaves memory idle in between. So its heaviest
phase fetches the next row's inputs, and the lines that this row will write. A tiled kernel fetches its next tile.
"""

from __future__ import annotations

from typing import NamedTuple

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol

_SMALLEST_BUFFER = 1 << 20  # bytes; smaller ones are in cache already
_LONGEST_ROW = 1 << 16  # elements; the next row of a longer one would push this one out of cache


class Prefetch(NamedTuple):
    buffer: ex.Value
    address: Index
    for_writing: bool


def _streams(kernel: kn.Kernel, phase: kn.Phase, along: Symbol) -> list[Prefetch]:
    """The phase's accesses that walk through large buffers, one element for each step along an axis."""
    loads = ex.loads(expr for statement in phase.statements for expr in statement.exprs)
    accesses = [Prefetch(load.value, load.at[0], False) for load in loads if not load.children]
    accesses += [Prefetch(s.buffer, s.address, True) for s in phase.statements if isinstance(s, kn.Store)]
    return [
        access
        for access in accesses
        if access.buffer in kernel.buffers
        and ix.stride_of(access.address, along) == 1
        and ix.estimate(access.buffer.shape[0], kernel.hints) * access.buffer.dtype.itemsize >= _SMALLEST_BUFFER
    ]


def _ahead(access: Prefetch, axis: Symbol, steps: int) -> Prefetch:
    return access._replace(address=ix.substitute(access.address, {axis: ix.add(axis, steps)}))


def between_rows(kernel: kn.Kernel, busiest: kn.Phase) -> list[Prefetch]:
    """What the busiest phase fetches on behalf of the others that have the same loops."""
    if not kernel.outer or ix.estimate(ix.mul(*busiest.inner), kernel.hints) > _LONGEST_ROW:
        return []
    row, along = ix.axis(len(kernel.outer) - 1), ix.axis(len(kernel.outer) + len(busiest.inner) - 1)
    found, seen, is_later = [], set(), False
    for phase in kernel.phases:
        for access in _streams(kernel, phase, along) if phase.inner == busiest.inner else ():
            if access.buffer not in seen and phase is not busiest:
                found.append(access if is_later else _ahead(access, row, 1))
            seen.add(access.buffer)
        is_later = is_later or phase is busiest
    return found


def next_tile(kernel: kn.Kernel, along: Symbol, tile_axis: Symbol, steps: int) -> list[Prefetch]:
    return [_ahead(access, tile_axis, steps) for phase in kernel.phases for access in _streams(kernel, phase, along)]
