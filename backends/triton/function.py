"""Writes one Triton function: its lanes, and its phases."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from refcompiler.backends.triton.expressions import Body, Code, ExpressionWriter, Guards, Lane, Space, call, define
from refcompiler.backends.triton.folds import Folds, Partial
from refcompiler.backends.triton.spec import FLOAT8, INT32_REACH, Entry, Size
from refcompiler.backends.triton.target import Target
from refcompiler.backends.triton.tiling import Tiling
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.expr import Expr, Var
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.kernel import Accumulate, Fold, Kernel, Let, Phase, Store
from refcompiler.ir.ops import HALVES

PROGRAM = "tl.program_id(0).to(INDEX)"
# The most terms that are added in order with no care for the roundings, which then stay near those of eager's sums.
# Terms that come from halves have a much larger error of their own.
_MOST_PLAIN_TURNS, _MOST_PLAIN_TURNS_OF_HALVES = 32, 1024


def size_of(index: Index) -> Size:
    return index if type(index) is int else ix.render(index)


class FunctionWriter:
    """`extents` are those of the axes that the tiling's grid names. `arguments` has the code of each float argument."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        tiling: Tiling,
        extents: Shape,
        parameters: Sequence[str],
        arguments: Mapping[Expr, Code],
    ) -> None:
        self._kernel, self._tiling, self._parameters = kernel, tiling, parameters
        has_inner_lane = bool(tiling.persistent) or "RBLOCK" in tiling.configs[0]
        self.body = Body(parameters, 2 if kernel.dots else len(tiling.grid.keys() - {"b"}) + has_inner_lane, target)
        self.folds = Folds(self.body)
        self.repeats: Counter[Var | ex.Value] = Counter()  # how often each Dot's result has been computed
        self._bound = dict(arguments)
        self._sizes = ExpressionWriter(self.body, Space(), {})
        self._grid = {name: ix.mul(*(extents[axis] for axis in axes)) for name, axes in tiling.grid.items()}
        if tiling.run:
            self._grid = {"y": ix.floordiv(ix.mul(*extents), tiling.run), "x": tiling.run}
        self._looped: list[Index] = []
        self._held_lanes: dict[Shape, list[Lane]] = {}
        self._accumulated: list[tuple[Accumulate, Partial, Lane, Shape]] = []
        self.rows = Space() if kernel.shares or kernel.is_bundle else self._grid_space(extents)

    def finish(self, name: str) -> tuple[str, Entry]:
        """The function's text, and how to launch it."""
        grid = {f"{lane.upper()}BLOCK": size_of(extent) for lane, extent in self._grid.items()}
        longest = max(self._looped, key=lambda extent: ix.estimate(extent, self._kernel.hints), default=0)
        loops = {"RBLOCK": size_of(longest)} if "RBLOCK" in self._tiling.configs[0] else {}
        held = max((len(lanes) * int(lanes[0].block) for lanes in self._held_lanes.values()), default=1)
        entry = Entry(name, grid, loops, held, self._tiling.configs, float8=self.body.converts_float8)
        if self._kernel.shares:
            shares = self._kernel.shares * self._strips
            entry = replace(entry, grid={}, loops={"XBLOCK": size_of(self._run), **loops}, shares=shares)
        if self._kernel.is_bundle:
            parts = [ix.mul(*phase.inner) for phase in self._kernel.phases]
            entry = replace(entry, grid={"XBLOCK": size_of(ix.add(*parts))}, parts=tuple(map(size_of, parts)))
        constants = [f"{constant}: tl.constexpr" for constant in [*entry.blocks, "INDEX", *[FLOAT8] * entry.float8]]
        return define(name, [*self._parameters, *constants], self.body.lines), entry

    def expressions(self, space: Space) -> ExpressionWriter:
        return ExpressionWriter(self.body, space, self._bound)

    # Lanes

    def _size(self, extent: Index) -> str:
        if type(extent) is int and extent >= INT32_REACH:
            return f"tl.full([], {extent}, INDEX)"  # a bare number might be read as unsigned
        return self._sizes.index(extent).text

    def loop_extent(self, extent: Index) -> str:
        """The text for the extent of a loop that steps by RBLOCK."""
        self._looped.append(extent)
        return self._size(extent)

    def _new_lane(self, stem: str, dimension: int, block: str, masked: bool) -> Lane:
        name = self.body.fresh(stem)
        return Lane(name, dimension, block, self.body.fresh(f"{name}_mask") if masked else None)

    def _overhangs(self, block: str, extent: Index) -> bool:
        """Whether a lane of the grid needs a mask."""
        return extent != 1

    def _define_lane(self, lane: Lane, start: str | None, extent: Index | str, role: str = "") -> None:
        """`role` is the lane's name in the tiling."""
        steps, here = f"tl.arange(0, {lane.block})", frozenset({lane})
        if width := self._tiling.widths.get(role):
            # Triton makes no vector wider than the alignment that it is told of.
            steps = f"tl.multiple_of({steps}, {width})"
        steps += "" if self.body.rank == 1 else ["[:, None]", "[None, :]"][lane.dimension or 0]
        self.body.write(f"{lane.name} = {f'{start} + ' if start else ''}{steps}.to(INDEX)", here)
        if lane.mask:
            test = f"{lane.name} < {extent if isinstance(extent, str) else self._size(extent)}"
            # Where the blocks divide the extent, the mask is a constant and costs nothing.
            if role and type(extent) is int and extent % self._tiling.configs[0].get(lane.block, extent + 1) == 0:
                test = f"({test}) | ({extent} % {lane.block} == 0)"
            self.body.write(f"{lane.mask} = {test}", here)

    def _grid_space(self, extents: Shape) -> Space:
        """The number of a program counts the blocks of x fastest."""
        grid, run, numbers, rest = self._tiling.grid, self._tiling.run, {}, PROGRAM
        for name in list(grid)[:0:-1]:
            block = f"{name.upper()}BLOCK"
            count = self.body.assign(f"({self._size(self._grid[name])} + {block} - 1) // {block}", frozenset(), "tiles")
            numbers[name], rest = f"{rest} % {count.text}", f"{rest} // {count.text}"
        numbers[next(iter(grid))] = rest
        space = Space()
        for name, axes in grid.items():
            block, sizes = f"{name.upper()}BLOCK", tuple(extents[axis] for axis in axes)
            if name == "b":
                lane = Lane(self.body.assign(rest, frozenset(), "batch").text, None, "1", None)
            else:
                dimension = sum(lane.dimension is not None for lane in space.lanes)
                lane = self._new_lane(name, dimension, block, self._overhangs(block, self._grid[name]))
                self._define_lane(lane, f"{numbers[name]} * {block}", self._grid[name], name)
            if run and name == "y":
                (last,) = grid["x"]
                space = with_lane(space, lane, (*axes, last), (*sizes, ix.floordiv(extents[last], run)))
            elif run:
                first, space = space.positions[ix.axis(last)], with_lane(space, lane, axes, (run,))
                position = ix.add(ix.mul(first, run), space.positions[ix.axis(last)])
                space.positions = {**space.positions, ix.axis(last): position}
            else:
                space = with_lane(space, lane, axes, sizes)
        return space

    def _inner_space(self, lane: Lane, inner: Shape) -> Space:
        first = len(self._kernel.outer)
        return with_lane(self.rows, lane, range(first, first + len(inner)), inner)

    def _lanes_holding(self, inner: Shape) -> list[Lane]:
        """A persistent phase has one for each of its blocks. Phases of one shape share them, and so their values."""
        if inner not in self._held_lanes:
            extent, block = ix.mul(*inner), self._tiling.persistent[inner]
            is_strip = self._tiling.strip and inner in self._kernel.accumulated
            self._held_lanes[inner] = []
            for start in [0] if is_strip else range(0, extent, block):
                is_whole = extent % block == 0 if is_strip else start + block <= extent
                self._held_lanes[inner].append(lane := self._new_lane("r", 1, str(block), masked=not is_whole))
                first = f"{PROGRAM} % {self._strips} * {block}" if is_strip else str(start or "")
                self._define_lane(lane, first, extent, "r")
        return self._held_lanes[inner]

    def _phase_spaces(self, inner: Shape) -> Iterator[tuple[Space, Lane | None]]:
        """Where a phase's statements are written, with the lane of its inner axes: once, or once for each block of a
        row that is held."""
        if not inner:
            yield self.rows, None
        elif inner in self._tiling.persistent:
            yield from ((self._inner_space(lane, inner), lane) for lane in self._lanes_holding(inner))
        else:
            slow = inner[:-1] if inner in self._tiling.nested else ()
            fast, first = inner[len(slow) :], len(self._kernel.outer) + len(slow)
            lane, start = self._new_lane("r", 1, "RBLOCK", masked=True), self.body.fresh("start")
            with self.body.loop(f"for {start} in range(0, {self.loop_extent(ix.mul(*fast))}, RBLOCK):", lane):
                self._define_lane(lane, start, ix.mul(*fast), "r")
                # The slow axes loop inside, so that the turns in which some of r is masked come last.
                with self.one_by_one(slow) if slow else contextlib.nullcontext(self.rows) as space:
                    yield with_lane(space, lane, range(first, first + len(fast)), fast), lane

    @contextlib.contextmanager
    def one_by_one(self, inner: Shape) -> Iterator[Space]:
        """A loop that takes the inner iterations singly, in order."""
        lane, step = Lane(self.body.fresh("r"), None, "1", None), self.body.fresh("step")
        with self.body.loop(f"for {step} in range(0, {self._size(ix.mul(*inner))}):", lane):
            self.body.write(f"{lane.name} = {step}.to(INDEX)", frozenset({lane}))
            yield self._inner_space(lane, inner)

    def unless_empty(self, inner: Shape) -> Guards:
        """Guards for the work of a phase. What is moved out of its loop must not touch memory if the loop is empty."""
        condition = ex.non_negative(ix.add(ix.mul(*inner), -1))
        return () if condition is ex.TRUE else (self._sizes.value(condition, name="not_empty"),)

    # Phases

    def phases(self) -> None:
        if self._kernel.shares:
            self._walk_a_share()
        elif self._kernel.is_bundle:
            self._take_a_part()
        else:
            for phase in self._kernel.phases:
                self.phase(phase)

    @property
    def _run(self) -> Index:
        return ix.ceildiv(self._grid["x"], self._kernel.shares)

    @property
    def _strips(self) -> int:
        strip = self._tiling.strip
        return ix.ceildiv(ix.mul(*min(self._kernel.accumulated)), strip) if strip else 1

    def _walk_a_share(self) -> None:
        """The program goes through its share a block of rows at a time, and then stores what it has accumulated."""
        kernel, body, lane = self._kernel, self.body, self._new_lane("x", 0, "XBLOCK", masked=True)
        share = body.assign(PROGRAM + f" // {self._strips}" * (self._strips > 1), frozenset(), "share").text
        run = ix.parenthesize(self._size(self._run))
        end = body.assign(f"tl.minimum({share} * {run} + {run}, {self._size(self._grid['x'])})", frozenset(), "end")
        self.rows, start = with_lane(Space(), lane, range(len(kernel.outer)), kernel.outer), body.fresh("first")
        with body.loop(f"for {start} in range({share} * {run}, {end.text}, XBLOCK):", lane):
            self._define_lane(lane, start, end.text)
            for phase in kernel.phases:
                self.phase(phase)
        for statement, partial, lane, inner in self._accumulated:
            columns, names = frozenset({lane}), [buffer.name for buffer in statement.buffers]
            totals = self.folds.reduce(statement.combiner, self.folds.finished(partial, columns), names, 0, columns)
            writer = self.expressions(self._inner_space(lane, inner))
            for buffer, total in zip(statement.buffers, totals, strict=True):
                pointer, mask = writer.access(buffer, statement.address, (), columns)
                offset = f"{share} * {self._size(ix.floordiv(buffer.numel, kernel.shares))}"
                body.write(call("tl.store", f"{pointer.text} + {offset}", total, mask))

    def _take_a_part(self) -> None:
        """In a bundle, each phase has a range of the programs to itself."""
        body, last = self.body, "0"
        program = body.assign(PROGRAM, frozenset(), "program").text
        for phase in self._kernel.phases:
            first, extent = last, ix.mul(*phase.inner)
            last = body.assign(f"{first} + ({self._size(extent)} + XBLOCK - 1) // XBLOCK", frozenset(), "end").text
            with body.branch(f"if ({program} >= {first}) & ({program} < {last}):"):
                lane = self._new_lane("x", 0, "XBLOCK", masked=True)
                self._sizes = ExpressionWriter(body, Space(), {})
                self._define_lane(lane, f"({program} - {first}) * XBLOCK", extent, "x")
                self.rows = with_lane(Space(), lane, range(len(phase.inner)), phase.inner)
                self.phase(Phase((), phase.statements))

    def phase(self, phase: Phase) -> None:
        folds = [statement for statement in phase.statements if isinstance(statement, Fold)]
        if 0 in phase.inner:
            for fold in folds:
                self._bound.update(zip(fold.vars, map(self._sizes.value, fold.combiner.identity), strict=True))
            return
        guards, rows = self.unless_empty(phase.inner), frozenset(self.rows.lanes)
        looped = bool(phase.inner) and phase.inner not in self._tiling.persistent
        held: dict[Fold, list[Code]] = {}
        partials: dict[Fold, Partial] = {}
        for space, lane in self._phase_spaces(phase.inner):
            writer, stores = self.expressions(space), []
            for statement in phase.statements:
                if isinstance(statement, Let):
                    writer.bind(statement.var, statement.value, guards)
                    continue
                if not isinstance(statement, Store | Fold | Accumulate):
                    raise TypeError(f"a Triton kernel cannot hold {type(statement).__name__} beside other statements")
                state = [writer.value(part, guards) for part in statement.exprs]
                if isinstance(statement, Store):
                    stores.append((statement, state[0]))
                elif isinstance(statement, Accumulate):
                    assert lane is not None
                    state = self.folds.padded(statement.combiner, state, space, space.lanes[0])
                    partial = self.folds.accumulate(statement, state, frozenset(), self._is_long(self._run, "XBLOCK"))
                    self._accumulated.append((statement, partial, lane, phase.inner))
                elif lane is None:
                    self._bound.update(zip(statement.vars, state, strict=True))
                else:
                    state = self.folds.padded(statement.combiner, state, space, lane)
                    if statement.running:
                        self._bound.update(
                            zip(statement.vars, self.folds.scan(statement, state, rows, looped), strict=True)
                        )
                    elif looped:
                        is_long = self._is_long(ix.mul(*phase.inner), "RBLOCK")
                        partials[statement] = self.folds.accumulate(statement, state, rows, is_long)
                    elif statement in held:
                        held[statement] = self.folds.combined(statement.combiner, held[statement], state)
                    else:
                        held[statement] = state
            self._store(stores, writer, guards, frozenset(space.lanes))
        held |= {fold: self.folds.finished(partial, rows) for fold, partial in partials.items()}
        for fold, state in held.items():
            totals = self.folds.reduce(fold.combiner, state, [var.name for var in fold.vars], 1, rows)
            self._bound.update(zip(fold.vars, totals, strict=True))

    def _is_long(self, extent: Index, block: str) -> bool:
        """Whether a loop may have so many turns that a sum over them must be compensated."""
        read = [buffer for buffer in self._kernel.buffers if buffer in self._kernel.read]
        largest = max(read, key=lambda buffer: ix.estimate(buffer.numel, self._kernel.hints), default=None)
        most = _MOST_PLAIN_TURNS_OF_HALVES if largest and largest.dtype in HALVES else _MOST_PLAIN_TURNS
        return not ix.proves_le(extent, most * self._tiling.configs[0][block])

    def _store(
        self, stores: list[tuple[Store, Code]], writer: ExpressionWriter, guards: Guards, lanes: frozenset[Lane]
    ) -> None:
        """Stores come last, because a load means the value from before them."""
        targets = [writer.access(store.buffer, store.address, guards, value.lanes) for store, value in stores]
        if any(store.buffer in self._kernel.read for store, _ in stores):
            # The thread that overwrites an element need not be the only one that reads it.
            self.body.write("tl.debug_barrier()", lanes)
        for (pointer, mask), (_, value) in zip(targets, stores, strict=True):
            self.body.write(call("tl.store", pointer, value, mask), lanes)


def with_lane(space: Space, lane: Lane, axes: Sequence[int], sizes: Shape) -> Space:
    """Adds a lane that runs over the given axes, flattened."""
    extents = (*space.extents, ix.mul(*sizes))
    digits = (0,) * len(sizes) if 0 in sizes else ix.unflatten(ix.axis(len(space.lanes)), sizes, extents)
    positions = dict(zip(map(ix.axis, axes), digits, strict=True))
    return Space((*space.lanes, lane), extents, {**space.positions, **positions})
