"""Counts the bytes that a kernel moves to and from memory, and its arithmetic."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from refcompiler.backends.device import Occupancy
from refcompiler.ir import index as ix
from refcompiler.ir.expr import Load, Op, Value, at_indices, loads, walk
from refcompiler.ir.index import Shape, Symbol
from refcompiler.ir.kernel import Accumulate, Dot, Kernel, Let, Phase, Store, Update
from refcompiler.ir.tile import Step
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.trim import window_of

_SAMPLES = 64  # rows, at which the width of a window is measured


class Bytes(NamedTuple):
    read: int  # each element once
    reread: int  # what later passes over a row read again; the cache may or may not still have it
    written: int


def _kept(kernel: Kernel, tiles: Sequence[Step]) -> list[tuple[Phase, float]]:
    """Each phase, with the share of its iterations that no mask of positions rules out. Data may rule out more."""
    if all(step.name != "trim" for step in tiles) or not (found := window_of(tiles[0].function)):
        return [(phase, 1.0) for phase in kernel.phases]
    window, extents = found[1], [ix.estimate(extent, kernel.hints) for extent in tiles[0].function.extents]
    length, kept = ix.estimate(window.axis.extent, kernel.hints), 0
    for sample in range(_SAMPLES):
        row = at_indices(extent * (2 * sample + 1) // (2 * _SAMPLES) for extent in extents)
        first, end = (ix.estimate(ix.substitute(x, row), kernel.hints) for x in (window.first, window.end))
        kept += max(end - first, 1)
    return [
        (phase, kept / (_SAMPLES * length) if window.axis.extent in phase.inner else 1.0) for phase in kernel.phases
    ]


def _repeats(kernel: Kernel, tiles: Sequence[Step]) -> dict[Dot, int]:
    """How often each Dot is computed. Each loop along a wide axis computes the scores again."""
    whole = [step for step in tiles if step.name != "unswitch"]  # its two loops share out the blocks of one
    sources = [s.source for step in whole[-1:] for s in tl.walk(step.function.body) if isinstance(s, tl.Dot)]
    return {dot: max(sources.count(number), 1) for number, dot in enumerate(kernel.dots)}


def _evaluations(kernel: Kernel, extents: Shape, symbols: Container[Symbol]) -> int:
    """How many iterations differ in those axes."""
    axes = zip(ix.axes(len(extents)), extents, strict=True)
    return ix.estimate(ix.mul(*(extent for axis, extent in axes if axis in symbols)), kernel.hints)


def kernel_flops(kernel: Kernel, tiles: Sequence[Step]) -> int:
    """Each operation on floats counts as one, whatever it costs, and a fused multiply-add as two."""
    total, repeats = 0.0, _repeats(kernel, tiles)
    for phase, kept in _kept(kernel, tiles):
        extents = kernel.outer + kernel.mean_inner(phase)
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


def _tiles_read(kernel: Kernel, occupancy: Occupancy, phase: Phase, kept: float, repeats: int) -> Counter[Value]:
    """The elements that all programs load for a Dot: each block of rows its right operand, and of columns its left."""
    (dot,), extents, counts = phase.statements, kernel.outer + kernel.mean_inner(phase), Counter[Value]()
    assert isinstance(dot, Dot) and occupancy.tile
    rows = ix.mul(*(kernel.outer[k] for k in kernel.row_axes))
    sides = zip((rows, kernel.outer[-1] if kernel.is_product else 1), occupancy.tile, strict=True)
    down, across = (-(-ix.estimate(size, kernel.hints) // block) for size, block in sides)
    for x, times in (dot.left, across), (dot.right, down * kept * repeats):
        for load in loads([x]):
            once = _evaluations(kernel, extents, load.symbols)
            if kernel.row_group and x is dot.right:  # it names the rows, but only to find their group
                once //= ix.estimate(rows, kernel.hints)
            elif ix.stride_of(load.at[0], ix.axis(len(extents) - 1)) is None:
                once = min(once, ix.estimate(load.value.numel, kernel.hints))  # packed, and so loaded once for a run
            counts[load.value] += round(once * times)
    return counts


def kernel_bytes(kernel: Kernel, occupancy: Occupancy, tiles: Sequence[Step]) -> Bytes:
    """A row that is held stays in registers, so all its phases are one pass.

    Symbolic sizes count as they were when traced.
    """

    def total(accesses: Iterable[tuple[Value, Shape]]) -> int:
        counts: Counter[Value] = Counter()
        for buffer, inner in accesses:
            counts[buffer] += ix.estimate(ix.mul(*kernel.outer, *inner), kernel.hints)
        return sum(min(counts[b], ix.estimate(b.numel, kernel.hints)) * b.dtype.itemsize for b in kernel.buffers)

    def total_read(reads: Iterable[tuple[Load, Shape]]) -> int:
        return total((load.value, inner) for load, inner in reads)

    passes: defaultdict[int | None, set[tuple[Load, Shape]]] = defaultdict(set)
    writes: list[tuple[Value, Shape]] = []
    operands: set[tuple[Load, Shape]] = set()
    for_dots: Counter[Value] = Counter()
    for number, (phase, kept) in enumerate(_kept(kernel, tiles)):
        if occupancy.tile and phase.dot:
            for_dots += _tiles_read(kernel, occupancy, phase, kept, _repeats(kernel, tiles)[phase.dot])
            operands.update((load, phase.inner) for load in loads(phase.exprs))
            continue
        length, inner_axes = ix.mul(*phase.inner), ix.axes(len(kernel.outer + phase.inner))[len(kernel.outer) :]
        for load in loads(phase.exprs):
            inner = () if load.symbols.isdisjoint(inner_axes) else phase.inner
            is_held = not inner or (type(length) is int and length <= occupancy.held)
            passes[None if is_held else number].add((load, inner))
        for statement in phase.statements:
            if isinstance(statement, Store | Update):
                writes.append((statement.buffer, phase.inner))
            elif isinstance(statement, Dot) and statement.crosses_rows and isinstance(statement.result, Value):
                writes.append((statement.result, phase.inner))
            elif isinstance(statement, Accumulate):
                writes += [(buffer, phase.inner) for buffer in statement.buffers]
    read = total_read(operands.union(*passes.values()))
    loaded = sum(map(total_read, passes.values())) + sum(for_dots[b] * b.dtype.itemsize for b in kernel.buffers)
    return Bytes(read, max(loaded - read, 0), total(writes))
