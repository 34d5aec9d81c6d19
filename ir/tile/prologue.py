"""A small kernel that finds out, for each batch of a chain, whether the operands that block skipping needs are finite.

A CPU's thread checks that when it packs a batch. A GPU's program sees one block of rows, and would have to read all the
keys and values that it is trying to skip. So they are read once, by a kernel that runs first:

    parallel for i0 < batches, i1 < 8:
        for i2 < keys / 8, i3 < head:
            largest = fold max(abs(v[i0, keys / 8 * i1 + i2, i3]))
        maxima[8*i0 + i1] = largest
"""

from __future__ import annotations

import functools
from dataclasses import replace

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.trim import window_of

_PART_COUNTS = (2, 4, 8, 16, 32, 64)  # a program of the chain reads them all in one block
_SHORTEST_PART = 32


def with_prologue(function: tl.Function, programs: int) -> tuple[kn.Kernel, kn.Kernel] | None:
    """The kernel to run first, in about so many programs, and the chain's kernel with its result as a last buffer.

    `function` is the chain as strip-mining left it. The answer is None if it needs no such thing.
    """
    if (found := window_of(function)) is None or not found[1].needs.bounded:
        return None
    kernel, (rows, window), shape_of = function.kernel, found, Builder(function).shape_of
    batch = function.axes[: ix.axis_number(rows.axis.symbol)]
    batches, length = ix.mul(*(axis.extent for axis in batch)), window.axis.extent
    wanted = min(
        programs // max(ix.estimate(batches, kernel.hints), 1), ix.estimate(length, kernel.hints) // _SHORTEST_PART
    )
    count = max(each for each in _PART_COUNTS if each <= max(wanted, _PART_COUNTS[0]))
    outer, piece = (*(axis.extent for axis in batch), count), ix.ceildiv(length, count)
    phases, results = list[kn.Phase](), list[ex.Expr]()
    for operand in window.needs.bounded:
        others = [axis for axis in function.axes if axis.symbol in shape_of(operand) and axis != window.axis]
        inner = (piece, *(axis.extent for axis in others))
        *_, part, step = ix.axes(len(outer) + 1)
        # The last part may be shorter, and then takes its last position again.
        position = ix.minimum(ix.add(ix.mul(part, piece), step), ix.sub(length, 1), outer + inner)
        renamed = dict(zip((axis.symbol for axis in others), ix.axes(len(others), len(outer) + 1), strict=True))
        value = ex.Rewriter(renamed | {window.axis.symbol: position}, outer + inner)(operand)
        results.append(largest := ex.Var(f"largest{len(results)}", torch.float32))
        size = ex.op("abs", ex.cast(value, torch.float32))
        phases.append(kn.Phase(inner, (kn.Fold((largest,), Combiner("max", (torch.float32,)), (size,)),)))
    maxima = ex.Value("maxima", torch.float32, (ix.mul(*outer),), kernel.buffers[0].device)
    address = ix.flatten(ix.axes(len(outer)), ix.dense_strides(outer))
    overall = functools.reduce(functools.partial(ex.op, "max"), results)
    phases.append(kn.Phase((), (kn.Store(maxima, address, overall),)))
    loaded = {load.value for load in ex.loads(window.needs.bounded)}
    buffers = (*(buffer for buffer in kernel.buffers if buffer in loaded), maxima)
    first = kn.Kernel(buffers, kernel.scalars, (), outer, tuple(phases), kernel.hints)
    return first, replace(kernel, buffers=(*kernel.buffers, maxima), maxima=maxima)
