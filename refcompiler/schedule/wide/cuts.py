"""Works out whether a region can be computed some rows at a time, and in how many passes over them.

A *cut* is one dimension of the seed, followed through every step. Call its positions rows. A step then keeps the rows
apart, as a softmax along each does, or combines across them, as the gradient of the weights does. What is combined
across rows is complete only after a pass over all of them. So a step that needs it belongs to a later pass, which
computes the matrix again.

Rows may be reshaped on the way, as from [B*T, V] to [B, T, V]. They may also lose the end of each *run*, as in
`logits[:, :-1]`. The loop then takes whole runs, and the steps on shorter ones ignore the rows that they lack.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.index import Index, Shape
from refcompiler.schedule.wide.accesses import Accesses, accesses_of, is_matmul
from refcompiler.schedule.wide.regions import Region

Dims = tuple[int, ...]  # dimensions of a value, or axes of a step, which number the rows like the digits of a number


class _Uncuttable(Exception):
    pass


def cuts_of(region: Region, program: pg.Program) -> Iterator[Cut]:
    matrix = max((seed.writes[0] for seed in region.seeds), key=lambda value: program.typical(*value.shape))
    for dim in (dim for dim, size in enumerate(matrix.shape) if size != 1):
        if cut := cut_along(region, program, matrix, dim):
            yield cut


def cut_along(region: Region, program: pg.Program, matrix: ex.Value, dim: int) -> Cut | None:
    try:
        return Cut(region, program, matrix, dim)
    except _Uncuttable:
        return None


def count(shape: Shape, dims: Dims) -> Index:
    return ix.mul(*(shape[dim] for dim in dims))


def row_number(load: ex.Load, dims: Dims, extents: Shape) -> Index:
    sizes = tuple(load.value.shape[dim] for dim in dims)
    return ix.flatten([load.at[dim] for dim in dims], ix.dense_strides(sizes), extents)


class Cut:
    def __init__(self, region: Region, program: pg.Program, matrix: ex.Value, dim: int) -> None:
        self.region, self.program, self.matrix, self.dim = region, program, matrix, dim
        self.dims: dict[ex.Value, Dims] = {matrix: (dim,)}  # of the wide values, and then of thin ones with such rows
        self.axes: dict[pg.Step, Dims] = {}
        self.accesses = {step: found for step in region.steps if (found := accesses_of(step))}
        self.picks: set[pg.Step] = set()  # the Maps that take single elements from any rows
        self.runs: Index | None = None
        self._follow_wide_values()
        self.wide = frozenset(self.dims)
        self.length = self._longest_count()
        self.passes: dict[pg.Step, int] = {}  # the first in which each step can run
        self.ready = defaultdict[ex.Value, int](int)  # after how many passes a thin value can be in memory
        self.sinks: list[pg.Step] = []
        self._assign_passes()

    # Which dimensions are the rows

    def _follow_wide_values(self) -> None:
        touching = defaultdict[ex.Value, list[pg.Step]](list)
        for step in self.region.steps:
            for value in (*step.reads, *step.writes):
                touching[value].append(step)
        pending = [self.matrix]
        for value in pending:
            for step in touching[value]:
                pending += self._enter(step, value)
        for step, axes in self.axes.items():
            extents, reads, writes, _ = self.accesses[step]
            if any(self._row_axes(x, extents) != axes for x in (*reads, *writes) if x.value in self.dims):
                raise _Uncuttable

    def _enter(self, step: pg.Step, known: ex.Value) -> list[ex.Value]:
        """Finds a step's rows from those of one of its values. Returns the wide values whose rows are news."""
        if step in self.axes:
            return []
        extents, reads, writes, whole = self.accesses[step]
        axes = self._row_axes(next(x for x in (*reads, *writes) if x.value is known), extents)
        if axes is None and isinstance(step, pg.Map) and step.body in reads and step.output not in self.region.values:
            self.picks.add(step)
            return []
        if axes is None or any(k in whole for k in axes):
            raise _Uncuttable
        self.axes[step], found = axes, []
        for access in (x for x in (*reads, *writes) if x.value in self.region.values and x.value not in self.dims):
            if dims := self._dims_of(access, axes, extents):
                self.dims[access.value] = dims
                found.append(access.value)
            elif access in writes:
                raise _Uncuttable
        return found

    def _row_axes(self, access: ex.Load, extents: Shape, dims: Dims | None = None) -> Dims | None:
        """The axes that go through the rows of a value in order, each row once."""
        dims = dims or self.dims[access.value]
        number, rows = row_number(access, dims, extents), count(access.value.shape, dims)
        terms = ix.linear(number)[0]
        found = [ix.axis_number(atom) for atom in sorted(terms, key=lambda atom: -self.program.typical(terms[atom]))]
        axes = tuple(k for k in found if k is not None)
        if not axes or len(axes) < len(found):
            return None
        runs, sizes = count(extents, axes[:-1]), tuple(extents[k] for k in axes[:-1])
        if (run := ix.exact_div(rows, runs)) is None:
            return None
        which_run = ix.flatten([ix.axis(k) for k in axes[:-1]], ix.dense_strides(sizes))
        if number != ix.add(ix.mul(which_run, run), ix.axis(axes[-1])):
            return None
        if run != extents[axes[-1]]:
            if self.runs not in (None, runs) or access.value not in self.region.values:
                return None
            self.runs = runs
        return axes

    def _dims_of(self, access: ex.Load, axes: Dims, extents: Shape) -> Dims | None:
        """The other way round: the dimensions of a value that a step's rows go through."""
        places = {
            dim: min(found)
            for dim, index in enumerate(access.at)
            if (found := [axes.index(k) for k in map(ix.axis_number, ix.leaves(index)) if k in axes])
        }
        dims = tuple(sorted(places, key=places.__getitem__))
        return dims if dims and self._row_axes(access, extents, dims) == axes else None

    def _longest_count(self) -> Index:
        counts = {count(self.accesses[step].extents, axes) for step, axes in self.axes.items()}
        longest = max(counts, key=self.program.typical)
        if not all(ix.proves_le(each, longest) for each in counts) or not ix.proves_le(1, longest):
            raise _Uncuttable
        if len(counts) > 1 and any(ix.exact_div(each, self.runs) is None for each in counts):
            raise _Uncuttable
        return longest

    # Which pass computes what

    def _assign_passes(self) -> None:
        for step in self.program.steps:
            if step in self.axes or step in self.picks:
                self._place(step)
                continue
            earliest = max((self.ready[value] for value in step.reads), default=0)
            if earliest and self._keeps_rows(step):
                self.passes[step] = self._earliest_pass(step)
            self.ready.update(dict.fromkeys(step.writes, earliest))

    def _place(self, step: pg.Step) -> None:
        self.passes[step] = self._earliest_pass(step)
        if self.wide.issuperset(step.writes):
            self.ready.update(dict.fromkeys(step.writes, self.passes[step] + 1))
            return
        if not self.wide.isdisjoint(step.writes) or isinstance(step, pg.Scatter):
            raise _Uncuttable
        if not (step in self.picks or self._name_rows_of_results(step) or self._can_accumulate(step)):
            raise _Uncuttable
        self.sinks.append(step)
        self.ready.update(dict.fromkeys(step.writes, self.passes[step] + 1))

    def _name_rows_of_results(self, step: pg.Step) -> bool:
        extents, _, writes, _ = self.accesses[step]
        found = [self._dims_of(access, self.axes[step], extents) for access in writes]
        if not all(found):
            return False
        self.dims.update(zip(step.writes, filter(None, found), strict=True))
        return True

    def _can_accumulate(self, step: pg.Step) -> bool:
        if min(self.axes[step]) < len(step.writes[0].shape):
            return False
        is_plain_product = is_matmul(step) and len(step.args) == 2  # type: ignore[attr-defined]
        return isinstance(step, pg.Reduce) or (is_plain_product and not self.lacks_rows(step))

    def _keeps_rows(self, step: pg.Step) -> bool:
        """Whether a step on thin values, such as the logarithm of each row's sum, can run within a pass too."""
        accesses: Accesses | None = accesses_of(step)
        if accesses is None or not self.program.versioned.isdisjoint(step.writes):
            return False
        found = (self._row_axes(load, accesses.extents) for load in accesses.reads if load.value in self.dims)
        if (axes := next(filter(None, found), None)) is None or any(k in accesses.whole for k in axes):
            return False
        self.accesses[step], self.axes[step] = accesses, axes
        if not self._name_rows_of_results(step):
            del self.axes[step]
        return step in self.axes

    def _earliest_pass(self, step: pg.Step) -> int:
        passes = (
            self.passes[self.writer(load.value)] if self.is_aligned(step, load) else self.ready[load.value]
            for load in self.accesses[step].reads
        )
        return max(passes, default=0)

    # What the chunks need to know

    def writer(self, value: ex.Value) -> pg.Step:
        return next(step for step in self.passes if value in step.writes)

    def is_aligned(self, step: pg.Step, load: ex.Load) -> bool:
        """Whether a step's chunk finds what it reads in the same chunk of a value."""
        if load.value in self.wide:
            return True
        if load.value not in self.dims or step not in self.axes:
            return False
        return self._row_axes(load, self.accesses[step].extents) == self.axes[step]

    def is_computed_in(self, number: int, step: pg.Step, load: ex.Load) -> bool:
        """Whether that pass takes a load from its own chunk, and not from memory."""
        return self.is_aligned(step, load) and (load.value in self.wide or self.ready[load.value] > number)

    def lacks_rows(self, step: pg.Step) -> bool:
        return count(self.accesses[step].extents, self.axes[step]) != self.length

    def is_across(self, step: pg.Step) -> bool:
        return step.writes[0] not in self.dims

    @property
    def pass_count(self) -> int:
        return 1 + max((self.passes[sink] for sink in self.sinks), default=-1)

    def steps_of(self, number: int, sinks: list[pg.Step]) -> list[pg.Step]:
        """All that a pass computes for the sake of some sinks, in order."""
        wanted, found = {value for sink in sinks for value in sink.writes}, list[pg.Step]()
        for step in reversed(self.passes):
            if not wanted.isdisjoint(step.writes):
                found.append(step)
                wanted.update(x.value for x in self.accesses[step].reads if self.is_computed_in(number, step, x))
        return found[::-1]
