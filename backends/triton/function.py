"""Writes one Triton function: its lanes, its phases, and the reductions and scans in them."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from refcompiler.backends.triton import spelling
from refcompiler.backends.triton.expressions import Body, Code, ExpressionWriter, Guards, Lane, Space, call, lanes_of
from refcompiler.backends.triton.spec import INT32_REACH, Entry, Size
from refcompiler.backends.triton.target import WORD_DTYPES, Target
from refcompiler.backends.triton.tiling import Tiling, power_of_two
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import Expr, Var
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.kernel import Accumulate, Fold, Kernel, Let, Phase, Store
from refcompiler.ir.ops import dtype_name

PROGRAM = "tl.program_id(0).to(INDEX)"


def size_of(index: Index) -> Size:
    return index if type(index) is int else ix.render(index)


def define(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"\n@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}"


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
        self.body = Body(parameters, 2 if kernel.dots else len(tiling.grid) + has_inner_lane, target)
        self.helpers: dict[str, str] = {}
        self.repeats: Counter[Var | ex.Value] = Counter()  # how often each Dot's result has been computed
        self._bound = dict(arguments)
        self._sizes = ExpressionWriter(self.body, Space(), {})
        self._grid = {name: ix.mul(*(extents[axis] for axis in axes)) for name, axes in tiling.grid.items()}
        self._looped: list[Index] = []
        self._persistent_lanes: dict[Shape, Lane] = {}
        self._accumulated: dict[Accumulate, tuple[list[Code], Shape]] = {}
        self.rows = Space() if kernel.shares or kernel.is_bundle or kernel.dots else self._grid_space(extents)

    def finish(self, name: str) -> tuple[str, Entry]:
        """The function's text, and how to launch it."""
        grid = {f"{lane.upper()}BLOCK": size_of(extent) for lane, extent in self._grid.items()}
        longest = max(self._looped, key=lambda extent: ix.estimate(extent, self._kernel.hints), default=0)
        loops = {"RBLOCK": size_of(longest)} if "RBLOCK" in self._tiling.configs[0] else {}
        held = max((int(lane.block) for lane in self._persistent_lanes.values()), default=1)
        entry = Entry(name, grid, loops, held, self._tiling.configs)
        if self._kernel.shares:
            shares = self._kernel.shares * self._strips
            entry = replace(entry, grid={}, loops={"XBLOCK": size_of(self._run), **loops}, shares=shares)
        if self._kernel.is_bundle:
            parts = [ix.mul(*phase.inner) for phase in self._kernel.phases]
            entry = replace(entry, grid={"XBLOCK": size_of(ix.add(*parts))}, parts=tuple(map(size_of, parts)))
        self.helpers.update({helper: spelling.HELPERS[helper] for helper in sorted(self.body.helpers)})
        constants = [f"{constant}: tl.constexpr" for constant in [*entry.blocks, "INDEX"]]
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

    def _define_lane(self, lane: Lane, start: str | None, extent: Index | str) -> None:
        steps = f"tl.arange(0, {lane.block})" + (
            "" if self.body.rank == 1 else ["[:, None]", "[None, :]"][lane.dimension or 0]
        )
        here = frozenset({lane})
        self.body.write(f"{lane.name} = {f'{start} + ' if start else ''}{steps}.to(INDEX)", here)
        if lane.mask:
            self.body.write(
                f"{lane.mask} = {lane.name} < {extent if isinstance(extent, str) else self._size(extent)}", here
            )

    def _grid_space(self, extents: Shape) -> Space:
        numbers = {"x": PROGRAM}
        if "y" in self._grid:
            across = self.body.fresh("tiles_across")
            self.body.write(f"{across} = ({self._size(self._grid['x'])} + XBLOCK - 1) // XBLOCK")
            numbers = {"y": f"{PROGRAM} // {across}", "x": f"{PROGRAM} % {across}"}
        space = Space()
        for dimension, (name, axes) in enumerate(self._tiling.grid.items()):
            lane = self._new_lane(name, dimension, f"{name.upper()}BLOCK", masked=self._grid[name] != 1)
            self._define_lane(lane, f"{numbers[name]} * {lane.block}", self._grid[name])
            space = with_lane(space, lane, axes, tuple(extents[axis] for axis in axes))
        return space

    def _inner_space(self, lane: Lane, inner: Shape) -> Space:
        first = len(self._kernel.outer)
        return with_lane(self.rows, lane, range(first, first + len(inner)), inner)

    @contextlib.contextmanager
    def _phase_space(self, inner: Shape) -> Iterator[Space]:
        extent = ix.mul(*inner)
        if not inner:
            yield self.rows
        elif inner in self._tiling.persistent:
            if inner not in self._persistent_lanes:
                strip = self._tiling.strip if inner in self._kernel.accumulated else 0
                block, first = strip or power_of_two(extent), f"{PROGRAM} % {self._strips} * {strip}" if strip else None
                self._persistent_lanes[inner] = self._new_lane("r", 1, str(block), masked=extent % block != 0)
                self._define_lane(self._persistent_lanes[inner], first, extent)
            yield self._inner_space(self._persistent_lanes[inner], inner)
        else:
            lane, start = self._new_lane("r", 1, "RBLOCK", masked=True), self.body.fresh("start")
            with self.body.loop(f"for {start} in range(0, {self.loop_extent(extent)}, RBLOCK):", lane):
                self._define_lane(lane, start, extent)
                yield self._inner_space(lane, inner)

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
        for statement, (state, inner) in self._accumulated.items():
            columns = frozenset({self._persistent_lanes[inner]})
            totals = self._reduce(statement.combiner, state, [buffer.name for buffer in statement.buffers], 0, columns)
            writer = self.expressions(self._inner_space(self._persistent_lanes[inner], inner))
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
                self._define_lane(lane, f"({program} - {first}) * XBLOCK", extent)
                self.rows = with_lane(Space(), lane, range(len(phase.inner)), phase.inner)
                self.phase(Phase((), phase.statements))

    def phase(self, phase: Phase) -> None:
        folds = [statement for statement in phase.statements if isinstance(statement, Fold)]
        if 0 in phase.inner:
            for fold in folds:
                self._bound.update(zip(fold.vars, map(self._sizes.value, fold.combiner.identity), strict=True))
            return
        guards = self.unless_empty(phase.inner)
        looped = bool(phase.inner) and phase.inner not in self._tiling.persistent
        partials: dict[Fold, list[Code]] = {}
        stores: list[tuple[Store, Code]] = []
        with self._phase_space(phase.inner) as space:
            writer = self.expressions(space)
            for statement in phase.statements:
                if isinstance(statement, Let):
                    writer.bind(statement.var, statement.value, guards)
                elif isinstance(statement, Store):
                    stores.append((statement, writer.value(statement.value, guards)))
                elif isinstance(statement, Fold):
                    state = [writer.value(part, guards) for part in statement.state]
                    if not phase.inner:
                        self._bound.update(zip(statement.vars, state, strict=True))
                    elif statement.running:
                        self._scan(statement, self._padded(statement, state, space), looped)
                    else:
                        state = self._padded(statement, state, space)
                        partials[statement] = self._accumulate(statement, state, self._row_lanes) if looped else state
                elif isinstance(statement, Accumulate):
                    state = self._padded(statement, [writer.value(part, guards) for part in statement.state], space)
                    self._accumulated[statement] = self._accumulate(statement, state, frozenset()), phase.inner
                else:
                    raise TypeError(f"a Triton kernel cannot hold {type(statement).__name__} beside other statements")
            self._store(stores, writer, guards, frozenset(space.lanes))
        for fold, state in partials.items():
            totals = self._reduce(fold.combiner, state, [var.name for var in fold.vars], 1, self._row_lanes)
            self._bound.update(zip(fold.vars, totals, strict=True))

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

    # Reductions and scans

    @property
    def _row_lanes(self) -> frozenset[Lane]:
        return frozenset(self.rows.lanes)

    def _padded(self, fold: Fold | Accumulate, state: list[Code], space: Space) -> list[Code]:
        """The state as whole blocks, with the identity past the end of the lane that is folded."""
        folded, blocks = space.lanes[-1 if isinstance(fold, Fold) else 0], []
        for part, identity in zip(state, fold.combiner.identity, strict=True):
            if folded.mask:
                assert isinstance(identity, ex.Const)
                filler = None if not part.lanes else spelling.literal(identity)
                text = f"tl.where({folded.mask}, {part.text}, {filler or self._sizes.value(identity).text})"
                part = Code(text, part.lanes | {folded})
            blocks.append(self.body.assign(*self.body.broadcast(part, frozenset(space.lanes))))
        return blocks

    def _carried(self, combiner: Combiner, lanes: frozenset[Lane], stem: str, place: frozenset[Lane]) -> list[Code]:
        """Variables that start as the identity, in the loops over the lanes of `place` and before all others."""
        variables = [Code(self.body.fresh(f"{combiner.name}_{stem}"), lanes) for _ in combiner.dtypes]
        for variable, identity in zip(variables, combiner.identity, strict=True):
            self.body.write(f"{variable.text} = {self.body.broadcast(self._sizes.value(identity), lanes).text}", place)
        return variables

    def _combine(self, combiner: Combiner, into: Sequence[Code], a: Sequence[Code], b: Sequence[Code]) -> None:
        if combiner.op:
            combined = spelling.operation(combiner.op, combiner.dtypes[0], [a[0].text, b[0].text], self.body.target)
        else:
            combined = call(self._combiner_function(combiner), *a, *b)
        self.body.write(f"{', '.join(code.text for code in into)} = {combined}", lanes_of([*into, *a, *b]))

    def _accumulate(self, fold: Fold | Accumulate, state: list[Code], place: frozenset[Lane]) -> list[Code]:
        """Each lane keeps a partial result of its own, so that threads meet only once, after the loop."""
        partial = self._carried(fold.combiner, state[0].lanes, "partial", place)
        self._combine(fold.combiner, partial, partial, state)
        return partial

    def _across(self, text: str, names: Sequence[str], lanes: frozenset[Lane], place: frozenset[Lane]) -> list[Code]:
        results = [Code(self.body.fresh(name), lanes) for name in names]
        self.body.write(f"{', '.join(code.text for code in results)} = {text}", place)
        return results

    def _reduce(
        self, combiner: Combiner, state: list[Code], names: Sequence[str], dimension: int, left: frozenset[Lane]
    ) -> list[Code]:
        if combiner.name == "sum" and combiner.dtypes[0] in WORD_DTYPES:
            text = call("tl.sum", state[0], str(dimension), "keep_dims=True")
        else:  # tl.max would drop NaN, and tl.sum would widen a narrow integer
            text = call(
                "tl.reduce", _packed(state), str(dimension), self._combiner_function(combiner), "keep_dims=True"
            )
        return self._across(text, names, left, state[0].lanes)

    def _scan(self, fold: Fold, state: list[Code], looped: bool) -> None:
        combiner, lanes, names = fold.combiner, state[0].lanes, [var.name for var in fold.vars]
        text = call("tl.associative_scan", _packed(state), "1", self._combiner_function(combiner))
        so_far = self._across(text, names, lanes, lanes)
        if looped:
            carry = self._carried(combiner, self._row_lanes, "carry", self._row_lanes)
            self._combine(combiner, so_far, carry, so_far)
            totals = self._reduce(combiner, state, [f"{name}_block" for name in names], 1, self._row_lanes)
            self._combine(combiner, carry, carry, [Code(total.text, lanes) for total in totals])
        self._bound.update(zip(fold.vars, so_far, strict=True))

    def _combiner_function(self, combiner: Combiner) -> str:
        name = "_".join(["combine", combiner.name, *map(dtype_name, combiner.dtypes)])
        if name not in self.helpers:
            a, b = ([Var(f"{side}{k}", dtype) for k, dtype in enumerate(combiner.dtypes)] for side in "ab")
            parameters = [var.name for var in a + b]
            body = Body(parameters, 0, self.body.target)
            writer = ExpressionWriter(body, Space(), {var: Code(var.name) for var in a + b})
            results = [writer.value(part).text for part in combiner.combine(a, b)]
            self.helpers[name] = define(name, parameters, [*body.lines, f"return {', '.join(results)}"])
        return name


def _packed(state: Sequence[Code]) -> str:
    return state[0].text if len(state) == 1 else call("", *state)


def with_lane(space: Space, lane: Lane, axes: Sequence[int], sizes: Shape) -> Space:
    """Adds a lane that runs over the given axes, flattened."""
    extents = (*space.extents, ix.mul(*sizes))
    digits = (0,) * len(sizes) if 0 in sizes else ix.unflatten(ix.axis(len(space.lanes)), sizes, extents)
    positions = dict(zip(map(ix.axis, axes), digits, strict=True))
    return Space((*space.lanes, lane), extents, {**space.positions, **positions})
