"""Finds the chains from a product to its reductions whose matrices one kernel can keep to itself, as in attention.

A product of small depth makes a *wide* matrix. So does each Map over it. If a second product sums the wide matrix down
again, or if reductions are all that read it, the products are computed by rows. The group rule then puts them in one
kernel with all that lies between.

    s[i, j] = dot over d of q[i, d], k[j, d]      p[i, j] = exp(s[i, j] - top[i])      o[i, d] = dot over j of p, v

A product that sums over the rows instead, as the gradients of k and v do, joins that kernel where the device can give
each batch to one thread. Otherwise it gets a copy of the chain that is laid out the other way round, for computing that
again costs less than storing it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from refcompiler.backends.device import ProductShape, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index
from refcompiler.ir.ops import HALVES
from refcompiler.schedule.inline import Pins
from refcompiler.schedule.simplify import with_loads_renamed
from refcompiler.schedule.wide.accesses import compares_floats
from refcompiler.schedule.wide.regions import is_large

# The share of the threads that whole batches must keep busy. The transposed chain repeats 2 products in 7.
_LEAST_SHARE = 0.72


class _Wide(NamedTuple):
    """Which of a step's axes run over a wide matrix."""

    rows: frozenset[int]
    column: int
    seeds: frozenset[pg.Product]  # the products that it comes from
    # Not if it reads a stored matrix as large as itself, which would have to be transposed too.
    can_transpose: bool = True

    def order(self, rank: int, transposed: bool = False) -> list[int]:
        batch, rows = [dim for dim in range(rank) if dim != self.column and dim not in self.rows], sorted(self.rows)
        return [*batch, self.column, *rows] if transposed else [*batch, *rows, self.column]


def keep_rows_together(program: pg.Program, targets: Targets) -> tuple[pg.Program, Pins]:
    chains = _Chains(program, targets, ())
    # A plain layer counts as wide only if reductions alone read it. Otherwise it would hide the chains that it feeds.
    if layers := chains.plain_layers() - chains.seeds:
        chains = _Chains(program, targets, layers)
    if not chains.seeds:
        return program, Pins()
    for step in program.steps:
        chains.rewrite(step)
    return chains.result(), Pins(frozenset(chains.unstored), frozenset(chains.copies.values()))


def _sources_first(
    last: ex.Value, sources: Callable[[ex.Value], Sequence[ex.Value]], is_done: Callable[[ex.Value], bool]
) -> Iterator[ex.Value]:
    """A value and all that it is made of, each after its sources. The caller must leave each one done.

    It keeps its own stack, since a chain may be longer than Python's.
    """
    pending = [last]
    while pending:
        if is_done(value := pending[-1]):
            pending.pop()
        elif waiting := [source for source in sources(value) if not is_done(source)]:
            pending += reversed(waiting)
        else:
            yield pending.pop()


class _Chains(Editor):
    def __init__(self, program: pg.Program, targets: Targets, not_wide: Container[pg.Product]) -> None:
        super().__init__(program)
        self.not_wide = not_wide
        self.targets, self.wide = targets, dict[ex.Value, _Wide]()
        self.readers: dict[pg.Step, _Wide] = {}  # the reductions and products that sum a wide matrix down
        self.along_rows: set[pg.Step] = set()  # the reductions of each row of one
        self.seeds: set[pg.Product] = set()  # those whose chains are kept together
        self.writer = {step.output: step for step in program.steps if isinstance(step, pg.Map | pg.Product)}
        self.laid_out = {*program.returned, *program.versioned}
        self.laid_out.update(value for step in program.steps if isinstance(step, pg.Host) for value in step.reads)
        self.transposed: dict[ex.Value, ex.Value] = {}
        self.copies: dict[ex.Value, ex.Value] = {}
        self.unstored: set[ex.Value] = set()
        self.not_positional: set[tuple[ex.Value, int]] = set()  # each with the area that it was measured against
        self.open: set[ex.Value] = set()  # the wide values whose sources are still as they were
        for step in program.steps:
            self.trace(step)
        self.seeds |= self.seeds_of_reductions()

    def _panel(self, step: pg.Product, row: int, narrow: Index, is_reduced: bool = False) -> int | None:
        """What the device says to a product by rows, which run along that dimension of its output."""
        device, (*batch, first, second) = self.targets(step.device), step.output.shape
        assert device is not None
        if not (self.typical(narrow) <= pg.NARROW if device.capabilities.scratch else ix.proves_le(narrow, pg.NARROW)):
            return None
        rows, columns = (first, second) if row == len(batch) else (second, first)
        sizes = self.typical(*batch), self.typical(rows), self.typical(columns), self.typical(*step.reduced)
        return device.product_panel(ProductShape(*sizes, by_rows=True, is_reduced=is_reduced), step.output.dtype, False)

    def _seen_by(self, step: pg.Loop) -> _Wide | None:
        """How a step runs over the wide matrices that it reads, if it meets each element of them once."""
        seen = []
        for load in step.loads:
            if load.value in self.open:
                wide = self.wide[load.value]
                rows = {ix.axis_number(symbol) for dim in wide.rows for symbol in ix.symbols(load.at[dim])}
                column = ix.axis_number(load.at[wide.column])
                spans = [n for k, n in enumerate(step.extents) if ix.axis(k) in load.symbols]
                whole = spans if isinstance(step, pg.Product) else step.extents
                if column is None or column in rows or load.children or ix.mul(*whole) != load.value.numel:
                    return None
                seen.append(_Wide(frozenset(k for k in rows if k is not None), column, *wide[2:]))
        if not seen or any(wide[:2] != seen[0][:2] for wide in seen):
            return None
        return _Wide(
            *seen[0][:2], frozenset().union(*(wide.seeds for wide in seen)), all(wide.can_transpose for wide in seen)
        )

    def _wide_on_left(self, step: pg.Product) -> tuple[pg.Product, int] | None:
        """The product with its wide operand first, and the dimension of its output that comes from that operand."""
        is_wide = [any(load.value in self.wide for load in ex.loads([x])) for x in step.exprs]
        if all(is_wide):
            return None
        rank = len(step.output.shape)
        return (step, rank - 2) if is_wide[0] else (replace(step, left=step.right, right=step.left), rank - 1)

    def trace(self, step: pg.Step) -> None:
        if isinstance(step, pg.Extern) and step.mutates:
            self.open.clear()
        if not isinstance(step, pg.Map | pg.Reduce | pg.Product) or step.writes[0] in self.program.storage:
            return
        # A GEMV's operands have traded places, and a convolution's rows overlap.
        if isinstance(step, pg.Product) and (step.output.shape[-1] == 1 or step.has_windows):
            return
        wide, rank = self._seen_by(step), len(step.writes[0].shape)
        if isinstance(step, pg.Map) and wide:
            area, size = (
                self.typical(*(step.extents[k] for k in (*wide.rows, wide.column))),
                self.typical(*step.extents),
            )
            stored = [load.value for load in self._sides(step, wide) if not self._is_positional(load.value, area)]
            is_heavy = any(self.typical(value.numel) >= size and value.dtype.itemsize > 1 for value in stored)
            is_fragile = compares_floats(step) and not all(map(self._is_symmetric, wide.seeds))
            self.wide[step.output] = wide._replace(can_transpose=wide.can_transpose and not (is_heavy or is_fragile))
        elif (
            isinstance(step, pg.Reduce)
            and wide
            and wide.column >= rank
            and ix.mul(*step.reduced) == step.extents[wide.column]
        ):
            self.along_rows.add(step)
        elif (
            isinstance(step, pg.Reduce)
            and wide
            and wide.can_transpose
            and wide.rows == set(range(rank, len(step.extents)))
        ):
            self.readers[step] = wide
        elif isinstance(step, pg.Product) and wide and (found := self._wide_on_left(step)):
            row = found[1]
            fits = (wide.column == rank and wide.rows <= {*range(rank - 2), row}) or (
                wide[:2] == ({rank}, row) and (self._pays_to_transpose(wide) or self._can_cross(step, wide))
            )
            narrow = step.output.shape[2 * rank - 3 - row]
            if (
                fits
                and narrow != 1
                and self._panel(step, row, narrow) is not None
                and all(map(self._is_lopsided, wide.seeds))
            ):
                self.readers[step] = wide
                self.seeds |= wide.seeds
        elif (
            isinstance(step, pg.Product)
            and step not in self.not_wide
            and step.output.dtype.is_floating_point
            and self._panel(step, rank - 2, *step.reduced) is not None
        ):
            self.wide[step.output] = _Wide(frozenset({rank - 2}), rank - 1, frozenset({step}))
        if step.writes[0] in self.wide:
            self.open.add(step.writes[0])

    def plain_layers(self) -> set[pg.Product]:
        return {seed for wide in self.wide.values() for seed in wide.seeds if not self._is_lopsided(seed)}

    def _is_lopsided(self, seed: pg.Product) -> bool:
        """Without a batch, two products in a row are otherwise just two layers of a network."""
        shortest = min(map(self.typical, seed.output.shape[-2:]))
        return len(seed.output.shape) > 2 or shortest >= pg.LOPSIDED * self.typical(*seed.reduced)

    def _is_symmetric(self, seed: pg.Product) -> bool:
        """Whether a transposed copy has the same bits: not if operands are split in parts, or summed along lanes."""
        rank, device = len(seed.output.shape), self.targets(seed.device)
        assert device is not None
        if device.capabilities.matrix_units:
            return all(ex.unwidened(operand).dtype in HALVES for operand in seed.exprs)
        return all(self._panel(seed, row, 1) for row in (rank - 2, rank - 1))

    def _pays_to_transpose(self, wide: _Wide) -> bool:
        """One large matrix is better cut into chunks, from which products in both directions read."""
        is_single = any(len(x.output.shape) == 2 and is_large(x.output, self.program, self.targets) for x in wide.seeds)
        return wide.can_transpose and not is_single

    def seeds_of_reductions(self) -> set[pg.Product]:
        """Those whose matrices nothing but reductions read in the end, as in a search for nearest neighbours."""
        seeds = {seed for wide in self.wide.values() for seed in wide.seeds}
        directions: dict[pg.Product, set[bool]] = {seed: set() for seed in seeds}
        refused = {seed for value in self.laid_out & self.wide.keys() for seed in self.wide[value].seeds}
        for step in self.program.steps:
            for seed in (seed for value in step.reads if value in self.wide for seed in self.wide[value].seeds):
                if isinstance(step, pg.Reduce) and (step in self.along_rows or step in self.readers):
                    directions[seed].add(step in self.along_rows)
                elif not (isinstance(step, pg.Map) and step.output in self.wide):
                    refused.add(seed)
        refused.update(seed for seed in seeds - refused if not self._pays_to_reduce(seed, directions[seed]))
        return seeds.difference(*(wide.seeds for wide in self.wide.values() if wide.seeds & refused))

    def _pays_to_reduce(self, seed: pg.Product, along_rows: set[bool]) -> bool:
        """Reductions in both directions compute the product twice, where a chunk in cache would serve them both."""
        rank, device = len(seed.output.shape), self.targets(seed.device)
        assert device is not None
        if not along_rows or (len(along_rows) > 1 and device.capabilities.cheap_kernels):
            return False
        return all(self._panel(seed, rank - 1 - each, 1, is_reduced=True) is not None for each in along_rows)

    def _can_cross(self, step: pg.Product, wide: _Wide) -> bool:
        device, batch = self.targets(step.device), step.output.shape[:-2]
        assert device is not None
        limits, count = device.capabilities, self.typical(*batch)
        is_busy = count >= _LEAST_SHARE * limits.parallel_rows * -(-count // limits.parallel_rows)
        same_rows = all(seed.output.shape[:-1] == (*batch, *step.reduced) for seed in wide.seeds)
        is_block = same_rows and all(self._panel(seed, len(batch), 1) for seed in wide.seeds)
        return limits.cross_row_products and is_busy and is_block

    def _is_chained(self, wide: _Wide | None) -> bool:
        return wide is not None and not self.seeds.isdisjoint(wide.seeds)

    def _by_rows(self, step: pg.Product, row: int) -> pg.Product:
        return replace(step, by_rows=True, panel=self._panel(step, row, 1) or 0)

    def rewrite(self, step: pg.Step) -> None:
        rank = len(step.writes[0].shape) if step.writes else 0
        if isinstance(step, pg.Map) and self._is_chained(wide := self.wide.get(step.output)) and wide:
            if step.output not in self.laid_out:
                self.strides[step.output] = ix.dense_strides(step.output.shape, wide.order(rank))
        elif isinstance(step, pg.Product) and step in self.seeds:
            step = self._by_rows(step, rank - 2)
        elif isinstance(step, pg.Loop) and self._is_chained(wide := self.readers.get(step)) and wide:
            found = self._wide_on_left(step) if isinstance(step, pg.Product) else None
            step = self._by_rows(*found) if found else step
            if wide.column < rank and isinstance(step, pg.Product) and self._can_cross(step, wide):
                step = replace(step, across_rows=True)
            elif wide.column < rank:
                step = with_loads_renamed(step, {v: self._transpose(v) for v in step.reads if v in self.wide})
            if isinstance(step, pg.Product) and found and found[1] == rank - 1:
                sums = self.temporary(
                    step.output, "transposed", step.output.shape, [*range(rank - 2), rank - 1, rank - 2]
                )
                self.steps.append(replace(step, output=sums))
                step = pg.Map(step.output, Array.of(sums).expr, origins=step.origins)
        self.steps.append(step)

    def _sides(self, step: pg.Map, wide: _Wide) -> list[ex.Load]:
        """The loads of other matrices, such as a mask or a bias."""
        rows = set(map(ix.axis, wide.rows))
        both = (load for load in step.loads if ix.axis(wide.column) in load.symbols and rows & load.symbols)
        return [load for load in both if load.value not in self.wide]

    def _is_positional(self, value: ex.Value, area: int) -> bool:
        """Whether Maps make it out of much smaller tensors. It is then computed where it is used."""

        def sources(value: ex.Value) -> Sequence[ex.Value]:
            step = self.writer.get(value)
            return step.reads if isinstance(step, pg.Map) else ()

        def is_settled(value: ex.Value) -> bool:
            return value in self.unstored or (value, area) in self.not_positional or is_small(value)

        def is_small(value: ex.Value) -> bool:
            return 4 * self.typical(value.numel) <= area

        for each in _sources_first(value, sources, is_settled):
            is_map = isinstance(self.writer.get(each), pg.Map)
            if is_map and all(source in self.unstored or is_small(source) for source in sources(each)):
                self.unstored.add(each)
            else:
                self.not_positional.add((each, area))
        return value in self.unstored or is_small(value)

    def _transpose(self, value: ex.Value) -> ex.Value:
        def sources(value: ex.Value) -> Sequence[ex.Value]:
            step = self.writer[value]
            return [] if isinstance(step, pg.Product) else [source for source in step.reads if source in self.wide]

        for each in _sources_first(value, sources, self.transposed.__contains__):
            step, wide = self.writer[each], self.wide[each]
            if isinstance(step, pg.Product):
                step = self._by_rows(replace(step, left=step.right, right=step.left), wide.column)
            else:
                renamed = {source: self.transposed[source] for source in sources(each)}
                renamed |= {load.value: self._transposed_side(load, wide, step) for load in self._sides(step, wide)}
                step = with_loads_renamed(step, renamed)  # type: ignore[assignment]
            self.transposed[each] = self.temporary(each, "transposed", each.shape, wide.order(len(each.shape), True))
            self.steps.append(replace(step, output=self.transposed[each]))
        return self.transposed[value]

    def _transposed_side(self, load: ex.Load, wide: _Wide, step: pg.Map) -> ex.Value:
        """A stored matrix is copied, so that the transposed chain too reads it along memory."""
        value, device = load.value, self.targets(step.device)
        dims = [dim for dim, index in enumerate(load.at) if ix.axis(wide.column) in ix.symbols(index)]
        rows = {dim for dim, index in enumerate(load.at) if not ix.symbols(index).isdisjoint(map(ix.axis, wide.rows))}
        if (
            value in self.unstored
            or len(dims) != 1
            or dims[0] in rows
            or not (device and device.capabilities.cheap_kernels)
        ):
            return value
        if value not in self.copies:
            order = _Wide(frozenset(rows), dims[0], wide.seeds).order(len(value.shape), True)
            self.copies[value] = self.temporary(value, "transposed", value.shape, order)
            self.fill(step, self.copies[value], Array.of(value))
        return self.copies[value]
