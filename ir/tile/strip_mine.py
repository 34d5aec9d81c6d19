"""Strip-mining: cuts a kernel's loops into blocks, as a configuration says. It is the way into the tile IR.

    parallel for i0 < 64:                        parallel for x < 64 by 4:
        for i1 < 5000:                   ->          for r < 5000 by 1024:
            top = fold max(in0[..])                      top = max over r, across r, of in0[5000*x + r]
        out0[i0] = top                               out0[x] = top

A row's scratch arrays become variables. Along an axis that is held in one block, later phases simply use them. Along
one that is looped over, only a block exists at a time, so each loop computes again what it needs. An array that is
read at other places than where it was written stays in memory, as a local.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile import ragged
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.config import TileConfig

Positions = dict[Symbol, Index]  # each of a kernel's axes, in terms of the function's
# Some of the inner axes of a phase: its number, and for a Dot in a chain, 0 for the columns and 1 for the other axis.
_Place = tuple[int, int]


def strip_mine(kernel: kn.Kernel, config: TileConfig) -> tl.Function:
    miner = _Miner(kernel, config)
    if kernel.is_horizontal:
        return miner.b.finish(map(miner.member, kernel.phases))
    return miner.b.finish(miner.split_reduction() if kernel.splits else miner.grid())


def arrays_in_memory(kernel: kn.Kernel) -> set[ex.Value]:
    """The scratch arrays that cannot become variables. A configuration must hold all the axes of their kernel."""
    return {array for array, place, is_own in _array_uses(kernel) if not is_own}


def _array_uses(kernel: kn.Kernel) -> Iterator[tuple[ex.Value, _Place, bool]]:
    """Each access to a scratch array, with whether it takes the whole array in order, along one axis."""
    for number, phase in enumerate(kernel.phases):
        axes = ix.axes(len(phase.inner), len(kernel.outer))
        found = [(load.value, load.at[0]) for load in ex.loads(phase.exprs)]
        found += [(s.buffer, s.address) for s in phase.statements if isinstance(s, kn.Store)]
        if phase.dot and isinstance(phase.dot.result, ex.Value):
            found.append((phase.dot.result, axes[0]))
        for array, address in found:
            if array in kernel.scratch:
                part = axes.index(address) if address in axes else 0
                is_own = address in axes and phase.inner[part] == array.numel and len(axes) == 1 + bool(phase.dot)
                yield array, (number, part), is_own


def _linked_places(kernel: kn.Kernel, in_memory: set[ex.Value]) -> dict[_Place, Hashable]:
    """Places that share an array must have one axis. Equal extents alone do not say so: a head may be as long as the
    keys. Returns a name for the group of each place that has an array, or that must stay apart."""
    groups: defaultdict[ex.Value, set[_Place]] = defaultdict(set)
    for array, place, _ in _array_uses(kernel):
        if array not in in_memory:
            groups[array].add(place)
    names: dict[_Place, Hashable] = {}
    for array, places in groups.items():
        joined = {names[place] for place in places if place in names}
        names = {place: array if name in joined else name for place, name in names.items()}
        names |= dict.fromkeys(places, array)
    for number, phase in enumerate(kernel.phases):
        # A sum across rows is a matrix over both its axes. With one axis for the two, it would be only the diagonal.
        if phase.dot and phase.dot.crosses_rows and phase.inner[0] == phase.inner[1]:
            names.setdefault((number, 1), number)
    return names


def _digits(symbol: Symbol, numbers: Iterable[int], sizes: Shape, extents: Shape) -> Positions:
    digits = (0,) * len(sizes) if 0 in sizes else ix.unflatten(symbol, sizes, extents)
    return dict(zip(map(ix.axis, numbers), digits, strict=True))


class _Miner:
    def __init__(self, kernel: kn.Kernel, config: TileConfig) -> None:
        self.kernel, self.config, self.rank = kernel, config, len(kernel.outer)
        self.b = Builder(tl.Function(kernel, config, (), (), ()))
        self.positions: Positions = {}
        self.grid_axes: list[tl.Axis] = []
        self.in_memory = arrays_in_memory(kernel)
        self.links = _linked_places(kernel, self.in_memory)
        self.inner: dict[Hashable, tl.Axis] = {}
        self.spans: dict[tl.Axis, tl.Span] = {}  # of the axes that a ragged product takes only a part of
        self.twins: dict[tl.Axis, tl.Axis] = {}
        self.held: list[tl.Axis] = []
        self.locals: dict[ex.Value, ex.Value] = {}
        self.vars: dict[ex.Expr | ex.Value, ex.Expr] = {}  # what stands for each variable and array of the kernel
        self.lets: dict[kn.Let, tl.Let] = {}
        self.repeatable: defaultdict[tl.Axis, list[tl.Statement]] = defaultdict(list)
        self.carries: list[tl.Carry] = []  # of the loop whose body is being written
        self.before_rows: list[tl.Statement] = []
        self.after_rows: list[tl.Statement] = []

    # The parallel loops

    def grid(self) -> tl.Body:
        kernel, config = self.kernel, self.config
        extents = kernel.outer + kernel.phases[0].inner if self.config.atomic else kernel.outer
        sizes = [tuple(extents[number] for number in part.axes) for part in config.grid]
        numbers = [part.axes for part in config.grid]
        if config.run:
            (last,) = numbers[-1]
            numbers[-2] += (last,)
            sizes[-2:] = (*sizes[-2], ix.floordiv(extents[last], config.run)), (config.run,)
        for part, own, size in zip(config.grid, numbers, sizes, strict=True):
            self.grid_axes.append(axis := self.b.axis(part.name, ix.mul(*size), part.block))
            for symbol, digit in _digits(axis.symbol, own, size, self.b.extents).items():
                self.positions[symbol] = ix.add(ix.mul(self.positions.get(symbol, 0), config.run), digit)
        groups = kernel.row_group and ragged.Groups(self.b, kernel.row_group, self._rewriter(self.positions))
        self.positions |= groups.positions if groups else {}
        body = self._phases(kernel.phases)
        loops = list(self.grid_axes)
        if self.after_rows:
            # A sum over the rows of a batch stays with one thread, which takes them a block at a time.
            rows = loops.pop()
            body = [*self.before_rows, tl.Loop(rows, rows.whole, tuple(body)), *self.after_rows]
        body = [*(tl.Block(axis, self._span(axis)) for axis in self.held), *body]
        if groups:
            *batch, rows, columns = loops
            loops, body = [*batch, groups.group, groups.part, columns], groups.over_rows(rows, body)
        for axis in reversed(loops):
            body = [tl.Loop(axis, axis.whole, tuple(body), parallel=True)]
        return tuple(body)

    def member(self, phase: kn.Phase) -> tl.Loop:
        """One of the kernels that were fused horizontally."""
        (part,) = self.config.grid
        self.grid_axes = [axis := self.b.axis(part.name, ix.mul(*phase.inner), part.block)]
        self.positions = _digits(axis.symbol, range(len(phase.inner)), phase.inner, self.b.extents)
        self.lets.clear()
        return tl.Loop(axis, axis.whole, tuple(self._statements(phase, self.positions)), parallel=True)

    def split_reduction(self) -> tl.Body:
        """Each program goes through its part of the rows, and then stores its partial results."""
        kernel, (part,) = self.kernel, self.config.grid
        self.part = self.b.axis("part", kernel.splits)
        self.grid_axes = [rows := self.b.axis(part.name, ix.mul(*kernel.outer), part.block)]
        self.positions = _digits(rows.symbol, range(self.rank), kernel.outer, self.b.extents)
        length = ix.ceildiv(rows.extent, kernel.splits)
        start = ix.mul(self.part.symbol, length)
        span = tl.Span(start, ix.minimum(ix.add(start, length), rows.extent))
        loop = tl.Loop(rows, span, tuple(self._phases(kernel.phases)))
        strips = [self.inner[shape] for shape in kernel.accumulated if self.config.strip]
        body = [*(tl.Block(axis, axis.whole) for axis in self.held if axis not in strips), loop, *self.after_rows]
        for axis in (*strips, self.part):
            body = [tl.Loop(axis, axis.whole, tuple(body), parallel=True)]
        return tuple(body)

    @property
    def rows(self) -> tl.Axis:
        """In a kernel with Dots."""
        blocks = [axis for axis in self.grid_axes if not axis.is_single]
        return blocks[0]

    # Inner axes

    def _span(self, axis: tl.Axis) -> tl.Span:
        return self.spans.get(axis, axis.whole)

    def _inner_axis(self, place: _Place, shape: Shape) -> tl.Axis:
        blocking, key = self.config.inner[shape], self.links.get(place, shape)
        if key not in self.inner:
            extent = shape[-1] if blocking.nested else ix.mul(*shape)
            self.inner[key] = self.b.axis("r", extent, blocking.block)
            self.held += [self.inner[key]] * blocking.held
        return self.inner[key]

    def _inner_loops(self, place: _Place, shape: Shape, first: int) -> tuple[tl.Axis, list[tl.Axis], Positions]:
        """The axis of the blocks, the loops that it takes to cover the shape, and the positions of its axes."""
        axis, numbers = self._inner_axis(place, shape), range(first, first + len(shape))
        loops = [] if axis in self.held else [axis]
        if not self.config.inner[shape].nested:
            return axis, loops, _digits(axis.symbol, numbers, shape, self.b.extents)
        # The plain loop is inside, so that the iterations in which some positions are masked come last.
        slow = self.b.axis("step", ix.mul(*shape[:-1]))
        positions = _digits(slow.symbol, numbers[:-1], shape[:-1], self.b.extents)
        return axis, [*loops, slow], positions | {ix.axis(numbers[-1]): axis.symbol}

    def _in_loops(self, loops: Sequence[tl.Axis], body: list[tl.Statement]) -> list[tl.Statement]:
        for axis in reversed(loops):
            earlier = [s for s in self.repeatable[axis] if s not in body]
            needed = tl.needed_for({name for s in body for name in s.reads if isinstance(name, tl.Tile)}, (*earlier,))
            self.repeatable[axis] += [s for s in body if s not in self.repeatable[axis] and _is_repeatable(s, axis)]
            # A loop that only computes arrays is not needed: their readers compute them.
            has_effects = not all(_is_repeatable(s, axis) for s in body) or not self.kernel.dots
            body = (
                [tl.Loop(axis, self._span(axis), (*needed, *body), carries=tuple(self.carries))] if has_effects else []
            )
            self.carries.clear()
        return body

    # Phases

    def _phases(self, phases: Sequence[kn.Phase]) -> list[tl.Statement]:
        return [s for number, phase in enumerate(phases) for s in self._phase(number, phase)]

    def _phase(self, number: int, phase: kn.Phase) -> list[tl.Statement]:
        if phase.dot:
            return self._dot(number, phase, phase.dot)
        if 0 in phase.inner:
            for fold in (s for s in phase.statements if isinstance(s, kn.Fold)):
                self.vars.update(zip(fold.vars, fold.combiner.identity, strict=True))
            return []
        if not phase.inner or (isinstance(phase.statements[0], kn.Update) and self.config.atomic):
            return self._statements(phase, self.positions)
        axis, loops, positions = self._inner_loops((number, 0), phase.inner, self.rank)
        return self._in_loops(loops, self._statements(phase, self.positions | positions, axis, tuple(loops)))

    def _rewriter(self, positions: Mapping[Symbol, Index]) -> ex.Rewriter:
        def on_load(buffer: ex.Value, at: Shape) -> ex.Expr:
            if buffer in self.in_memory:
                return ex.Load(*self._local(buffer, at[0]))
            return self.vars[buffer] if buffer in self.kernel.scratch else ex.Load(buffer, at)

        known = {var: value for var, value in self.vars.items() if isinstance(var, ex.Expr)}
        return ex.Rewriter(positions, self.b.extents, on_load, known)

    def _local(self, array: ex.Value, address: Index) -> tuple[ex.Value, Shape]:
        """A scratch array for each row of the block, and the place of an element in that."""
        pitch = self.config.pitch(array.numel)
        if array not in self.locals:
            self.locals[array] = self.b.local(f"{array.name}_rows", ix.mul(self.rows.block, pitch), array.dtype)
        return self.locals[array], (ix.add(ix.mul(self.rows.place, pitch), address),)

    def _store(self, buffer: ex.Value, address: Index, value: ex.Expr, body: list[tl.Statement]) -> None:
        if buffer in self.in_memory:
            local, (place,) = self._local(buffer, address)
            body.append(tl.Store(local, place, value))
        elif buffer in self.kernel.scratch:
            self.vars[buffer] = value if isinstance(value, tl.Tile) else self.b.let(body, buffer.name, value)
        else:
            body.append(tl.Store(buffer, address, value))

    def _statements(
        self, phase: kn.Phase, positions: Positions, axis: tl.Axis | None = None, loops: tuple[tl.Axis, ...] = ()
    ) -> list[tl.Statement]:
        rewrite, body, stores = self._rewriter(positions), list[tl.Statement](), list[tl.Statement]()
        # In a kernel, a load means the value from before the stores of its phase. So here the stores come last.
        overwrites = any(isinstance(s, kn.Store) and s.buffer in self.kernel.read for s in phase.statements)
        # A whole row is reduced after its stores, so that it does not keep their values in registers meanwhile.
        totals: list[tl.Statement] = []
        reduces_last = not (overwrites or loops or self.kernel.dots)
        for s in phase.statements:
            values = tuple(map(rewrite, s.exprs))
            match s:
                case kn.Let(var):
                    rewrite.known[var] = self.vars[var] = self._let(s, values[0], body, is_looped=bool(loops))
                case kn.Store(buffer, address):
                    is_early = overwrites and buffer not in self.kernel.scratch and not isinstance(values[0], tl.Tile)
                    value = self.b.let(body, "new", values[0]) if is_early else values[0]
                    into = body if buffer in self.kernel.scratch else stores
                    self._store(buffer, rewrite.index(address), value, into)
                case kn.Fold(variables):
                    into = totals if reduces_last and not s.running else body
                    results = values if axis is None else self._fold(s, values, axis, loops, into)
                    self.vars.update(zip(variables, results, strict=True))
                    rewrite.known.update(zip(variables, results, strict=True))
                case kn.Accumulate():
                    assert axis is not None and not loops, "the results of a split reduction are held"
                    self._accumulate(s, rewrite.index(s.address), values, axis, body)
                case kn.Update(buffer, address, _, _, combiner):
                    axes = self.b.block_axes(each.symbol for each in self.grid_axes)
                    where = rewrite.index(address)
                    stores.append(tl.Update(buffer, where, values[0], combiner, axes, values[1], self.config.atomic))
        return [*body, *stores, *totals]

    def _let(self, let: kn.Let, value: ex.Expr, body: list[tl.Statement], is_looped: bool) -> tl.Tile:
        """A kernel with no scratch repeats a Let in each phase that needs it. A held one is still in scope."""
        if let in self.lets and self.lets[let].value is value and not is_looped:
            return self.lets[let].var
        self.lets[let] = tl.Let(var := self.b.let(body, let.var.name, value), value)
        return var

    def _fold(
        self,
        fold: kn.Fold,
        state: tuple[ex.Expr, ...],
        axis: tl.Axis,
        loops: tuple[tl.Axis, ...],
        body: list[tl.Statement],
    ) -> tuple[tl.Tile, ...]:
        if axis.is_single:
            return self._one_by_one(fold, state, body)
        shape = [each.symbol for each in (*self.grid_axes, *[axis] * fold.running)]
        results = tuple(self.b.tile(var.name, var.dtype, shape) for var in fold.vars)
        body.append(tl.Reduce(results, fold.combiner, state, axis, loops, fold.running))
        return results

    def _one_by_one(self, fold: kn.Fold, element: tuple[ex.Expr, ...], body: list[tl.Statement]) -> tuple[tl.Tile, ...]:
        """A fold whose loop takes one position at a time is that loop's state."""
        rows = [axis.symbol for axis in self.grid_axes]
        before = [self.b.tile(f"{var.name}_before", var.dtype, rows) for var in fold.vars]
        after = tuple(self.b.tile(var.name, var.dtype, rows) for var in fold.vars)
        update = fold.combiner.combine(before, element)
        body += map(tl.Let, after, update)
        carries = map(tl.Carry, before, fold.combiner.identity, after)
        self.carries += [carry for carry in carries if not fold.running or carry.var in ex.walk(update)]
        return after if fold.running else tuple(before)

    def _accumulate(
        self, s: kn.Accumulate, address: Index, state: tuple[ex.Expr, ...], axis: tl.Axis, body: list[tl.Statement]
    ) -> None:
        (rows,) = self.grid_axes
        results = tuple(self.b.tile(f"{buffer.name}_part", buffer.dtype, [axis.symbol]) for buffer in s.buffers)
        body.append(tl.Reduce(results, s.combiner, state, rows, (rows,)))
        for buffer, result in zip(s.buffers, results, strict=True):
            offset = ix.mul(self.part.symbol, ix.floordiv(buffer.numel, self.kernel.splits))
            self.after_rows.append(tl.Store(buffer, ix.add(address, offset), result))

    # Matrix products

    def _dot(self, number: int, phase: kn.Phase, dot: kn.Dot) -> list[tl.Statement]:
        is_chained = isinstance(dot.result, ex.Value)
        columns, column_loops, positions = self.grid_axes[-1], list[tl.Axis](), dict(self.positions)
        if is_chained:
            columns, column_loops, own = self._inner_loops((number, 0), phase.inner[:1], self.rank)
            positions |= own
        axis, loops, own = self._inner_loops((number, 1), phase.inner[is_chained:], self.rank + is_chained)
        # A product's blocks are read where they lie, so its plain loop can go outside, which follows memory.
        loops.reverse()
        if dot.terms:
            self.spans[axis] = ragged.span_of_terms(axis, *map(self._rewriter(positions), dot.terms))
        source = self.kernel.dots.index(dot)
        left = self._rewriter(positions | own)(dot.left)
        if dot.crosses_rows:
            assert axis != columns, "a sum across rows has two axes"
            right = self._rewriter(positions | own)(dot.right)
            var = self.b.tile("sums", torch.float32, [axis.symbol, columns.symbol])
            product = tl.Dot(var, left, right, axis, columns, self.rows, self.rows, source, tf32=dot.tf32)
            return self._in_loops(loops, [product, self._add_to_totals(dot, product, positions | own)])
        if axis not in self.twins:
            self.twins[axis] = self.b.axis("k", axis.extent, axis.block)
        twin = self.twins[axis]
        on_twin = {symbol: ix.substitute(index, {axis.symbol: twin.symbol}) for symbol, index in own.items()}
        right = self._rewriter(positions | on_twin)(dot.right)
        var = self.b.tile(dot.result.name, dot.result.dtype, [self.rows.symbol, columns.symbol])
        product = tl.Dot(var, left, right, self.rows, columns, axis, twin, source, None, tuple(loops), dot.tf32)
        body = self._in_loops(loops, [product])
        if isinstance(dot.result, ex.Value):
            self._store(dot.result, columns.symbol, var, body)
        else:
            self.vars[dot.result] = var
        return self._in_loops(column_loops, body)

    def _add_to_totals(self, dot: kn.Dot, product: tl.Dot, positions: Positions) -> tl.Update:
        """A sum over rows is too large to carry. It lies in a local array, which is copied out after the last row."""
        assert isinstance(dot.result, ex.Value)
        b, along, columns = self.b, product.rows, product.columns
        pitch = self.config.pitch(columns.extent)
        totals = b.local("totals", ix.mul(along.extent, pitch))
        everywhere = b.axis("r", totals.numel, totals.numel)
        zeros = tl.Store(totals, everywhere.symbol, ex.const(0, totals.dtype))
        self.before_rows += [tl.Block(everywhere, everywhere.whole), zeros]
        address, each = ix.add(ix.mul(along.symbol, pitch), columns.symbol), b.axis("step", along.extent)
        copy = tl.Store(dot.result, self._rewriter(positions).index(dot.address), ex.Load(totals, (address,)))
        one_by_one = copy.rewritten(ex.Rewriter({along.symbol: each.symbol}, b.extents))
        self.after_rows.append(tl.Loop(each, each.whole, (one_by_one,)))
        return tl.Update(totals, address, product.var, Combiner("sum", (totals.dtype,)), product.var.axes)


def _is_repeatable(statement: tl.Statement, axis: tl.Axis) -> bool:
    """Whether, within a loop over the axis, it only computes a variable for the current block."""
    if isinstance(statement, tl.Loop):
        return all(isinstance(name, tl.Tile) and axis.symbol in name.axes for name in statement.writes)
    return isinstance(statement, tl.Let) or (isinstance(statement, tl.Dot) and not statement.across)
