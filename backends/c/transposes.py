"""Turns the rows of a vector over in registers, where each lane is a row and so reads or writes with a stride.

    for i1 < 6:                                      transpose: transposed0[i1] = x[6*i0 + i1], for all lanes at once
        total = fold sum(x[6*i0 + i1])      ->       for i1 < 6:
                                                         total = fold sum(transposed0[i1])

The transposed copy is scratch, whose lanes lie side by side. So any position in it is one plain vector, also a position
that is read from data, as long as all the rows share it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from refcompiler.backends.c.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index, Shape


class Window(NamedTuple):
    """A row's `span` elements from `start`, which grows by `stride` from lane to lane."""

    buffer: ex.Value
    copy: ex.Value
    start: Index
    stride: Index
    span: Index
    is_read: bool
    is_written: bool


class Access(NamedTuple):
    buffer: ex.Value
    address: Index
    inner: Shape
    statement: kn.Store | kn.Update | None  # None for a load


def accesses(kernel: kn.Kernel) -> Iterator[Access]:
    for phase in kernel.phases:
        for load in ex.loads(phase.exprs):
            yield Access(load.value, load.at[0], phase.inner, None)
        for s in phase.statements:
            if isinstance(s, kn.Store | kn.Update):
                yield Access(s.buffer, s.address, phase.inner, s)


def _row_start(address: Index, kernel: kn.Kernel) -> Index | None:
    """The terms of the outer axes, if the rest of the address is the same in every lane."""
    outer = ix.axes(len(kernel.outer))
    start = ix.add(*(ix.mul(atom, factor) for atom, factor in ix.linear(address)[0].items() if atom in outer))
    data = ex.walk(ex.indirect_exprs([address]))
    if any(isinstance(x, ex.Var) or (isinstance(x, ex.Load) and x.value in kernel.scratch) for x in data):
        return None
    stride = ix.stride_of(address, outer[-1])
    return None if stride in (None, 0, 1) or not ix.proves_le(0, stride) else start


def _window(kernel: kn.Kernel, start: Index, group: list[Access], name: str, width: int) -> Window | None:
    ends = [ix.bounds(ix.sub(access.address, start), kernel.outer + access.inner) for access in group]
    if any(end is None for pair in ends for end in pair):
        return None
    lows, highs = zip(*ends, strict=True)
    low, high = functools.reduce(ix.minimum, lows), functools.reduce(ix.maximum, highs)
    span, count = ix.add(ix.sub(high, low), 1), ix.add(*(ix.mul(*access.inner) for access in group))
    buffer, statement = group[0].buffer, group[0].statement
    stride, typical = ix.stride_of(start, ix.axis(len(kernel.outer) - 1)), ix.estimate(span, kernel.hints)
    if isinstance(statement, kn.Store):
        pays = count == span  # all of the window is written back
    else:
        pays = span == stride == count == 2 or ix.estimate(count, kernel.hints) >= TUNING.reads_for_a_square * -(
            -typical // width
        )
    if isinstance(statement, kn.Update):
        # No other row may lie within the window, and all of it is written back, so it must exist.
        pays &= ix.proves_le(1, buffer.shape[0]) and all(ix.proves_le(1, n) for x in group for n in x.inner)
        outer = set(ix.axes(len(kernel.outer)))
        pays &= all(ix.proves_le(span, step) for step in ix.linear(start)[0].values())
        pays &= all(
            atom in outer or isinstance(atom, ix.Indirect) or outer.isdisjoint(ix.symbols(atom))
            for atom in ix.linear(statement.address)[0]
        )
    if not pays or not 1 < typical <= TUNING.longest_transposed_row:
        return None
    copy = ex.Value(name, buffer.dtype, (ix.maximum(span, 0),), buffer.device)
    return Window(buffer, copy, ix.add(start, low), stride, span, not isinstance(statement, kn.Store), bool(statement))


def windows(kernel: kn.Kernel, width: int) -> dict[tuple[ex.Value, Index], Window]:
    """The window that serves each access, by its buffer and address."""
    groups: defaultdict[tuple[ex.Value, Index], list[Access]] = defaultdict(list)
    for access in accesses(kernel):
        is_one_way = access.buffer in kernel.buffers and access.buffer not in kernel.read & kernel.written
        if is_one_way and (start := _row_start(access.address, kernel)) is not None:
            groups[access.buffer, start].append(access)
    found: dict[tuple[ex.Value, Index], Window] = {}
    for number, ((buffer, start), group) in enumerate(groups.items()):
        if window := _window(kernel, start, group, f"transposed{number}", width):
            found |= {(buffer, access.address): window for access in group}
    return found


def into_lanes(kernel: kn.Kernel, width: int) -> tuple[kn.Kernel, list[Window]]:
    """The kernel with scratch in place of its strided accesses, and the windows to copy before and after each row."""
    if not (found := windows(kernel, width)):
        return kernel, []

    class Redirect(ex.Rewriter):
        def place(self, buffer: ex.Value, address: Index) -> tuple[ex.Value, Index]:
            window = found.get((buffer, address))
            return (window.copy, self.index(ix.sub(address, window.start))) if window else (buffer, self.index(address))

        def _rewrite(self, node: ex.Expr) -> ex.Expr:
            if not isinstance(node, ex.Load):
                return super()._rewrite(node)
            buffer, address = self.place(node.value, node.at[0])
            return ex.Load(buffer, (address,))

    phases = []
    for phase in kernel.phases:
        redirect, statements = Redirect({}, kernel.outer + phase.inner), []
        for s in phase.statements:
            new = kn.rewritten(s, redirect)
            if isinstance(s, kn.Store | kn.Update) and isinstance(new, kn.Store | kn.Update):
                buffer, address = redirect.place(s.buffer, s.address)
                new = replace(new, buffer=buffer, address=address)
            statements.append(new)
        phases.append(replace(phase, statements=tuple(statements)))
    used = list(dict.fromkeys(found.values()))
    scratch = (*kernel.scratch, *(window.copy for window in used))
    return replace(kernel, phases=tuple(phases), scratch=scratch, columnar=True), used
