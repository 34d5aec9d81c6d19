"""Counts the bytes that a kernel moves to and from memory, and its arithmetic."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from refcompiler.backends.device import Occupancy
from refcompiler.ir import index as ix
from refcompiler.ir.blocks import find_window
from refcompiler.ir.expr import Load, Op, Value, at_indices, loads, walk
from refcompiler.ir.index import Shape, Symbol
from refcompiler.ir.kernel import Accumulate, Dot, Kernel, Let, Phase, Store, Update

_SAMPLES = 64  # rows, at which the width of a window is measured


class Bytes(NamedTuple):
    read: int  # each element once
    reread: int  # what later sweeps over a row read again; the cache may or may not still have it
    written: int


def _kept(kernel: Kernel, occupancy: Occupancy) -> list[tuple[Phase, float]]:
    """Each phase, with the share of its iterations that no mask of positions rules out. Data may rule out more."""
    if not kernel.dots or kernel.is_product or not (window := find_window(kernel, checks=not occupancy.tile)):
        return [(phase, 1.0) for phase in kernel.phases]
    length, kept = ix.estimate(window.extent, kernel.hints), 0
    for sample in range(_SAMPLES):
        row = [ix.estimate(extent, kernel.hints) * (2 * sample + 1) // (2 * _SAMPLES) for extent in kernel.outer]
        first, end = (ix.estimate(ix.substitute(x, at_indices(row)), kernel.hints) for x in (window.first, window.end))
        kept += max(end - first, 1)
    return [(phase, kept / (_SAMPLES * length) if phase in window.phases else 1.0) for phase in kernel.phases]


def _repeats(kernel: Kernel, occupancy: Occupancy) -> dict[Dot, int]:
    return dict(zip(kernel.dots, occupancy.repeats or [1] * len(kernel.dots), strict=True))


def _evaluations(kernel: Kernel, extents: Shape, symbols: Container[Symbol]) -> int:
    """How many iterations differ in those axes."""
    axes = zip(ix.axes(len(extents)), extents, strict=True)
    return ix.estimate(ix.mul(*(extent for axis, extent in axes if axis in symbols)), kernel.hints)


def kernel_flops(kernel: Kernel, occupancy: Occupancy) -> int:
    """Each operation on floats counts as one, whatever it costs, and a fused multiply-add as two."""
    total, repeats = 0.0, _repeats(kernel, occupancy)
    for phase, kept in _kept(kernel, occupancy):
        extents = kernel.outer + phase.inner
        iterations = kept * ix.estimate(ix.mul(*extents), kernel.hints)
        for node in walk(phase.exprs):
            if isinstance(node, Op) and node.args[-1].dtype.is_floating_point and node.name != "where":
                # An operand of a product is computed once, and not for each of the products that it is in.
                count = _evaluations(kernel, extents, node.symbols) if phase.dot else iterations
                total += count * (1 + (node.name == "fma"))
        if phase.dot:
            total += 2 * iterations * repeats[phase.dot]
        else:
            combining = (statement for statement in phase.statements if not isinstance(statement, Let | Store))
            total += iterations * sum(x.dtype.is_floating_point for statement in combining for x in statement.exprs)
    return round(total)


def _tiles_read(kernel: Kernel, occupancy: Occupancy, phase: Phase, kept: float) -> Counter[Value]:
    """The elements that all programs load for a Dot: each block of rows its right operand, and of columns its left."""
    (dot,), extents, counts = phase.statements, kernel.outer + phase.inner, Counter[Value]()
    assert isinstance(dot, Dot) and occupancy.tile
    rows = ix.mul(*(kernel.outer[k] for k in kernel.row_axes))
    sides = zip((rows, kernel.outer[-1] if kernel.is_product else 1), occupancy.tile, strict=True)
    down, across = (-(-ix.estimate(size, kernel.hints) // block) for size, block in sides)
    for x, times in (dot.left, across), (dot.right, down * kept * _repeats(kernel, occupancy)[dot]):
        for load in loads([x]):
            once = _evaluations(kernel, extents, load.symbols)
            if ix.stride_of(load.at[0], ix.axis(len(extents) - 1)) is None:
                once = min(once, ix.estimate(load.value.numel, kernel.hints))  # packed, and so loaded once for a run
            counts[load.value] += round(once * times)
    return counts


def kernel_bytes(kernel: Kernel, occupancy: Occupancy) -> Bytes:
    """A row that is held stays in registers, so all its phases are one sweep.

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
    operands: set[tuple[Load, Shape]] = set()
    tiles: Counter[Value] = Counter()
    for number, (phase, kept) in enumerate(_kept(kernel, occupancy)):
        if occupancy.tile and phase.dot:
            tiles += _tiles_read(kernel, occupancy, phase, kept)
            operands.update((load, phase.inner) for load in loads(phase.exprs))
            continue
        length, inner_axes = ix.mul(*phase.inner), ix.axes(len(kernel.outer + phase.inner))[len(kernel.outer) :]
        for load in loads(phase.exprs):
            inner = () if load.symbols.isdisjoint(inner_axes) else phase.inner
            is_held = not inner or (type(length) is int and length <= occupancy.held)
            sweeps[None if is_held else number].add((load, inner))
        for statement in phase.statements:
            if isinstance(statement, Store | Update):
                writes.append((statement.buffer, phase.inner))
            elif isinstance(statement, Dot) and statement.crosses_rows and isinstance(statement.result, Value):
                writes.append((statement.result, phase.inner))
            elif isinstance(statement, Accumulate):
                writes += [(buffer, phase.inner) for buffer in statement.buffers]
    read = total_read(operands.union(*sweeps.values()))
    loaded = sum(map(total_read, sweeps.values())) + sum(tiles[b] * b.dtype.itemsize for b in kernel.buffers)
    return Bytes(read, max(loaded - read, 0), total(writes))
