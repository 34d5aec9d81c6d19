"""Chooses what to prefetch.

A processor's own prefetcher stops at each page, so every stream through a large buffer is fetched a little ahead. A row
of several phases reads in one burst and writes in another, and leaves memory idle in between. So its heaviest phase
fetches the next row's inputs, and the lines that this row will write. A tiled kernel fetches its next tile, and a
gather the rows that it will pick.
"""

from __future__ import annotations

from dataclasses import replace

from refcompiler.backends.c.nodes import Lanes, Prefetch
from refcompiler.backends.c.transposes import Window
from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.tile import nodes as tl


def _streams(kernel: kn.Kernel, phase: kn.Phase, along: Symbol) -> list[Prefetch]:
    """The phase's accesses that walk through large buffers, one element for each step along an axis."""
    accesses = [Prefetch(load.value, load.at[0], False) for load in ex.loads(phase.exprs) if not load.children]
    accesses += [Prefetch(s.buffer, s.address, True) for s in phase.statements if isinstance(s, kn.Store)]
    return [x for x in accesses if _is_large(x.buffer, kernel) and ix.stride_of(x.address, along) == 1]


def _ahead(access: Prefetch, axis: Symbol, steps: int) -> Prefetch:
    return replace(access, address=ix.substitute(access.address, {axis: ix.add(axis, steps)}))


def _further(access: Prefetch, kernel: kn.Kernel, extents: ix.Shape, lanes: int) -> Index | None:
    """Where a stream will be soon: further along its run if that is long, or else in a later run."""
    itemsize, strides = (
        access.buffer.dtype.itemsize,
        [ix.stride_of(access.address, axis) for axis in ix.axes(len(extents))],
    )
    if lanes < len(extents) - 1:
        return ix.add(access.address, ix.mul(strides[-1], TUNING.prefetch_steps)) if strides[-1] else None
    run = max(ix.estimate(extents[lanes], kernel.hints), 1) * itemsize
    if run >= TUNING.long_run or not lanes:
        return ix.add(access.address, TUNING.prefetch_distance // itemsize)
    step = strides[lanes - 1]
    if step is not None and ix.sub(step, extents[lanes]) == 0:
        return ix.add(access.address, TUNING.prefetch_distance // itemsize)
    return ix.add(access.address, ix.mul(step, -(-TUNING.prefetch_distance // run))) if step else None


def picked_rows(kernel: kn.Kernel, phase: kn.Phase, along: Symbol) -> list[Prefetch]:
    """The phase's accesses that run along rows of large buffers which an input picks, whatever its conditions say."""
    lazy = ex.lazy(phase.exprs)
    accesses = [Prefetch(x.value, x.at[0], False) for x in ex.loads(phase.exprs) if x not in lazy]
    accesses += [Prefetch(s.buffer, s.address, True) for s in phase.statements if isinstance(s, kn.Update)]

    def is_picked(address: Index) -> bool:
        data = list(ex.walk(ex.indirect_exprs([address])))
        changing = (*kernel.written, *kernel.scratch)
        is_steady = not any(isinstance(x, ex.Var) or (isinstance(x, ex.Load) and x.value in changing) for x in data)
        return bool(data) and is_steady and all(along not in x.symbols for x in data)

    return [
        x
        for x in accesses
        if _is_large(x.buffer, kernel) and is_picked(x.address) and ix.stride_of(x.address, along) == 1
    ]


def _is_large(buffer: ex.Value, kernel: kn.Kernel) -> bool:
    size = ix.estimate(buffer.shape[0], kernel.hints) * buffer.dtype.itemsize
    return buffer in kernel.buffers and size >= TUNING.smallest_prefetched


def ahead(kernel: kn.Kernel, lanes_are_rows: bool) -> dict[tuple[ex.Value, Index], Index]:
    """For accesses that are the first to touch their lines, by buffer and address, what to fetch along with each."""
    found: dict[tuple[ex.Value, Index], Index] = {}
    seen: set[ex.Value] = set()
    for phase in kernel.phases:
        extents, foremost = kernel.outer + phase.inner, dict[tuple[ex.Value, Index], tuple[int, Prefetch]]()
        lanes = len(kernel.outer if lanes_are_rows else extents) - 1
        for access in _streams(kernel, phase, ix.axis(lanes)) if lanes_are_rows or phase.inner else ():
            # Of a stencil's loads, only the one in front meets new lines.
            offset = ix.linear(access.address)[1]
            key = access.buffer, ix.sub(access.address, offset)
            place = ix.estimate(offset, kernel.hints)
            is_apart = key in foremost and 4 * abs(place - foremost[key][0]) > ix.estimate(
                access.buffer.shape[0], kernel.hints
            )
            key = (access.buffer, access.address) if is_apart else key
            if access.buffer not in seen and place >= foremost.get(key, (place,))[0]:
                foremost[key] = place, access
        for _, access in foremost.values():
            seen.add(access.buffer)
            if (further := _further(access, kernel, extents, lanes)) is not None:
                found[access.buffer, access.address] = further
        if lanes > 0 and lanes == len(extents) - 1 and not isinstance(phase.statements[0], kn.Update):
            row, run = ix.axis(lanes - 1), max(ix.estimate(extents[lanes], kernel.hints), 1)
            for picked in picked_rows(kernel, phase, ix.axis(lanes)):
                buffer, address = picked.buffer, picked.address
                later = ix.add(row, -(-TUNING.prefetch_distance // (run * buffer.dtype.itemsize)))
                if run <= TUNING.long_run // buffer.dtype.itemsize and row in ex.index_value(address).symbols:
                    within = ix.minimum(later, ix.sub(extents[lanes - 1], 1))
                    found[buffer, address] = ex.Rewriter({row: within}).index(address)
    return found


def for_later_rows(kernel: kn.Kernel, lanes: Lanes, rows: Symbol, distance: int) -> list[Prefetch]:
    """For a loop within a block of rows: the same part of a later row, in each large buffer that it walks through."""
    loads = ex.loads(expr for s in lanes.body for expr in s.exprs)
    accesses = [Prefetch(load.value, load.at[0], False) for load in loads if not load.children]
    accesses += [Prefetch(s.buffer, s.address, True) for s in lanes.body if isinstance(s, tl.Store)]
    streams = (x for x in accesses if _is_large(x.buffer, kernel) and ix.stride_of(x.address, lanes.axis.symbol) == 1)
    return [_ahead(x, rows, distance) for x in streams if rows in ix.symbols(x.address)]


def has_large_buffers(kernel: kn.Kernel) -> bool:
    return any(_is_large(buffer, kernel) for buffer in kernel.buffers)


def only_streams(kernel: kn.Kernel) -> bool:
    """Whether it has no inner loop, and walks through each large buffer in order, with no gaps."""
    position = ix.flatten(ix.axes(len(kernel.outer)), ix.dense_strides(kernel.outer))
    for phase in kernel.phases:
        stores = [s for s in phase.statements if isinstance(s, kn.Store | kn.Update)]
        accesses = [*((x.value, x.at[0]) for x in ex.loads(phase.exprs)), *((s.buffer, s.address) for s in stores)]
        if phase.inner or any(_is_large(buffer, kernel) and address != position for buffer, address in accesses):
            return False
    return True


def for_window(window: Window, kernel: kn.Kernel, width: int) -> Index | None:
    """How far ahead to fetch, if a window's rows are short and follow one another."""
    itemsize, span = window.buffer.dtype.itemsize, ix.estimate(window.span, kernel.hints)
    if (
        not _is_large(window.buffer, kernel)
        or window.stride != window.span
        or width * span * itemsize > TUNING.long_run
    ):
        return None
    return max(TUNING.prefetch_distance // itemsize, width * span)


def between_rows(kernel: kn.Kernel, busiest: kn.Phase) -> list[Prefetch]:
    """What the busiest phase fetches on behalf of the others that have the same loops."""
    if not kernel.outer or ix.estimate(ix.mul(*busiest.inner), kernel.hints) > TUNING.longest_prefetched_row:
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
