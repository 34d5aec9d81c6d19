"""Turns statements on whole blocks into loops over rows and over vectors, with arrays for what passes between those.

    x = scores[..] / 8                       for each m:
    top = max over n of x            ->          for vectors of n:  x = scores[..] / 8;  x_row[..] = x;  top = max of x
    p[..] = exp(x - top)                         for vectors of n:  x = x_row[..];  p[..] = exp(x - top)

Statements share a loop wherever their order allows, so that a row stays in the first cache, and a value in a register.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from refcompiler.backends.c import prefetch
from refcompiler.backends.c.gemm import TILE_ROWS
from refcompiler.backends.c.nodes import Assign, Lanes, Routine, Rows, Verbatim
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.vectors import accumulators_for, cost_of
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder

Statements = list[tl.Statement]


def vectorize(function: tl.Function) -> tl.Function:
    """A single product has only its epilogue to vectorize, and its micro-kernel has done that."""
    if function.kernel.is_product:
        return function
    b, rows = Builder(function), function.axes[len(function.config.grid) - 1]
    body = tl.each_body(function.body, lambda body: _without_carries(b, body))
    body = tl.each_body(body, _Grouper(b, rows).in_body)
    return b.finish(_Arrays(b, rows, body).rewritten())


def add_prefetches(function: tl.Function) -> tl.Function:
    """In each loop over vectors, fetches the same part of a later row. For an epilogue, that is in the next tile."""
    distance = TILE_ROWS if function.kernel.is_product else TUNING.rows_ahead

    def fetching(s: tl.Statement, rows: tl.Axis) -> tl.Statement:
        if not isinstance(s, Lanes):
            return s
        return s.with_body([*prefetch.for_later_rows(function.kernel, s, rows.symbol, distance), *s.body])

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            yield s.with_body(fetching(each, s.axis) for each in s.body) if isinstance(s, Rows) else s

    return replace(function, body=tl.each_body(function.body, in_body))


def _without_carries(b: Builder, body: tl.Body) -> Iterator[tl.Statement]:
    """A carry becomes a variable that is assigned to. All the next values are computed before any is assigned."""
    for s in body:
        if isinstance(s, tl.Loop) and s.carries:
            inside = list(s.body)
            until = s.until if s.until is None else b.let(inside, "ends", s.until)
            new = [(carry.var, b.let(inside, f"{carry.var.name}_next", carry.next)) for carry in s.carries]
            yield from (Assign(carry.var, carry.initial) for carry in s.carries)
            s = replace(s, body=(*inside, *(Assign(*pair) for pair in new)), carries=(), until=until)
        yield s


def _take(pending: Statements, fits: Callable[[tl.Statement, Statements], bool]) -> Statements:
    """Removes the statements that fit with those taken before them, and can go ahead of those that stay."""
    taken: Statements = []
    staying: Statements = []
    for s in pending:
        is_free = not any(tl.must_follow(s, earlier) for earlier in staying)
        (taken if is_free and fits(s, taken) else staying).append(s)
    pending[:] = staying
    return taken


def _sees_no_partial_result(s: tl.Statement, group: Statements, axis: tl.Axis) -> bool:
    return not any(isinstance(x, tl.Reduce) and x.axis == axis and not x.writes.isdisjoint(s.reads) for x in group)


def _keeps_its_order(s: tl.Statement, group: Statements) -> bool:
    """In one loop over vectors, a load may not follow a store to its buffer, and a store only a load of its address."""
    if any(isinstance(x, tl.Store) and x.buffer in s.reads for x in group):
        return False
    loads = ex.loads(expr for x in group for expr in x.exprs) if isinstance(s, tl.Store) else []
    return all(load.value not in s.writes or load.at == s.indices for load in loads)


class _Grouper:
    def __init__(self, b: Builder, rows: tl.Axis) -> None:
        self.b, self.rows = b, rows

    def in_body(self, body: tl.Body) -> Iterator[tl.Statement]:
        pending: Statements = []
        for s in body:
            # Nothing moves past a statement whose effects are not all in its names.
            if isinstance(s, tl.Compound | tl.Block | Verbatim) or (isinstance(s, Routine) and not s.reads):
                yield from [*self._grouped(pending), s]
            else:
                pending.append(s)
        yield from self._grouped(pending)

    def _axes(self, s: tl.Statement) -> list[tl.Axis]:
        if isinstance(s, Routine):
            return []
        names = s.reads.union(*(name.axes for name in s.writes if isinstance(name, tl.Tile)))
        return [axis for axis in self.b.axes if axis.symbol in names and not axis.is_single]

    def _grouped(self, pending: Statements) -> Iterator[tl.Statement]:
        def is_in_rows(s: tl.Statement, group: Statements) -> bool:
            return self.rows in self._axes(s) and _sees_no_partial_result(s, group, self.rows)

        while pending:
            if loops := self._next_loops(pending, within_a_row=False):
                yield from loops
                continue
            row, body = _take(pending, is_in_rows), list[tl.Statement]()
            while row:
                body += self._next_loops(row, within_a_row=True)
            yield Rows(self.rows, tuple(body))

    def _next_loops(self, pending: Statements, within_a_row: bool) -> Statements:
        """Takes the statements that need no loop and are ready, or else those of one loop over vectors."""
        around = [self.rows] * within_a_row
        if plain := _take(pending, lambda s, _: self._axes(s) == around):
            return plain

        def fits(s: tl.Statement, group: Statements) -> bool:
            axes = self._axes(s)
            if not axes or axes[:-1] != around or axes[-1] == self.rows or (group and axes != self._axes(group[0])):
                return False
            return _sees_no_partial_result(s, group, axes[-1]) and _keeps_its_order(s, group)

        return [self._lanes(group)] if (group := _take(pending, fits)) else []

    def _lanes(self, group: Statements) -> Lanes:
        (axis,) = (axis for axis in self._axes(group[0]) if axis != self.rows)
        if not any(isinstance(s, tl.Reduce) for s in group):
            return Lanes(axis, tuple(group))
        cost = cost_of((expr for s in group for expr in s.exprs), sum(not isinstance(s, tl.Let) for s in group))
        vectors = ix.estimate(axis.block, self.b.kernel.hints) // self.b.config.lanes  # type: ignore[attr-defined]
        return Lanes(axis, tuple(group), accumulators_for(cost, vectors))


def _variables(names: frozenset[tl.Name]) -> list[tl.Tile]:
    """Those that hold a block, in a fixed order."""
    return sorted((name for name in names if isinstance(name, tl.Tile) and name.axes), key=lambda var: var.name)


def _simple(group: Sequence[tl.Statement]) -> Statements:
    return [s for s in tl.walk(group) if not isinstance(s, tl.Compound)]


class _Arrays:
    """A variable that is used outside the loop that computes it is stored there, and loaded again where it is used."""

    def __init__(self, b: Builder, rows: tl.Axis, body: tl.Body) -> None:
        self.b, self.rows, self.body = b, rows, body
        groups = [s for s in tl.walk(body) if isinstance(s, Rows | Lanes)]
        # One that stays within a row needs room for that row alone.
        across_rows = {var for group in groups if isinstance(group, Rows) for var in self._from_outside(group)}
        loaded = dict.fromkeys(var for group in groups for var in self._loaded_by(group))
        self.arrays = {var: self._array(var, var in across_rows) for var in loaded}

    def _from_outside(self, group: tl.Compound) -> list[tl.Tile]:
        statements = _simple(group.body)
        defined = frozenset().union(*(s.writes for s in statements if not isinstance(s, Assign)))
        return _variables(frozenset().union(*(s.reads for s in statements)) - defined)

    def _loaded_by(self, group: tl.Compound) -> list[tl.Tile]:
        """A loop over rows loads what each row has one of, and a loop over vectors loads the rest."""
        return [var for var in self._from_outside(group) if (var.axes == {self.rows.symbol}) == isinstance(group, Rows)]

    def _array(self, var: tl.Tile, has_all_rows: bool) -> ex.Load:
        size: Index = 1
        address: Index = 0
        for axis in (axis for axis in self.b.axes if axis.symbol in var.axes and axis != self.rows):
            size, address = self.b.config.pitch(axis.block), axis.place
        if has_all_rows and self.rows.symbol in var.axes:
            size, address = ix.mul(self.rows.block, size), ix.add(ix.mul(self.rows.place, size), address)
        return ex.Load(self.b.local(f"{var.name}_row{'s' * has_all_rows}", size, var.dtype), (address,))

    def _stores(self, variables: Sequence[tl.Tile]) -> Iterator[tl.Statement]:
        arrays = ((var, self.arrays[var]) for var in variables if var in self.arrays)
        return (tl.Store(array.value, array.at[0], var) for var, array in arrays)

    def rewritten(self) -> tl.Body:
        return tl.each_body(self.body, self._in_body)

    def _in_body(self, body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            if isinstance(s, Assign) and s.var.axes:
                yield from (tl.Store(x.value, x.at[0], s.value) for x in [self.arrays.get(s.var)] if x)
            elif isinstance(s, Rows | Lanes):
                loads = [tl.Let(var, self.arrays[var]) for var in self._loaded_by(s)]
                yield s.with_body([*loads, *s.body])
                totals = frozenset().union(*(x.writes for x in s.body if isinstance(x, tl.Reduce)))
                yield from self._stores(_variables(totals))
            else:
                yield s
                yield from self._stores(_variables(s.writes) if isinstance(s, tl.Let) else [])
