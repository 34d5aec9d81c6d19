"""Builds a group's kernel: puts its members in phases, and passes values between them in variables or scratch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import program as pg
from refcompiler.ir.index import Index, Shape
from refcompiler.schedule import rows
from refcompiler.schedule.group import Dependency, Group, across_rows, by_rows
from refcompiler.schedule.nest import Nest
from refcompiler.schedule.positions import Positions


def assemble(
    group: Group, program: pg.Program, order: Mapping[pg.Step, int], escapes: Callable[[ex.Value], bool]
) -> tuple[kn.Kernel, list[ex.Value]]:
    """The kernel, and the storage behind each of its buffers. `escapes` says if a value is needed outside the group."""
    return _Assembler(group, program, sorted(group.members, key=lambda nest: order[nest.step]), escapes).kernel()


def short_name(origin: pg.Origin) -> str:
    return origin.op.split(".")[1 if "." in origin.op else 0].strip("_").removeprefix("native_")


class _Assembler:
    def __init__(
        self, group: Group, program: pg.Program, nests: list[Nest], escapes: Callable[[ex.Value], bool]
    ) -> None:
        self.group, self.program, self.nests = group, program, nests
        self.inner: list[Shape] = []
        self.statements: defaultdict[int, list[kn.Statement]] = defaultdict(list)
        self.phase: dict[Nest, int] = {}
        self.buffers: dict[ex.Value, ex.Value] = {}
        self.scratch: dict[ex.Value, ex.Value] = {}
        self.vars: dict[ex.Value, ex.Var] = {}
        self.lets: dict[ex.Var, kn.Let] = {}  # those inside loops, which a later phase may have to repeat
        self.flows = {(d.later, d.value, d.later_address): d for d in group.dependencies if d.value}
        self.dot_phases: set[int] = set()
        self.runs_back: dict[int, bool] = {}  # of each phase that has a scan
        for nest in sorted(nests, key=lambda nest: nest not in group.products or by_rows(nest)):
            self._assign_phase(nest)
        self.stored = {value for nest in nests for value in nest.step.writes if escapes(value)}
        for nest in filter(by_rows, nests):
            if across_rows(nest):
                self.stored.update(nest.step.writes)
            else:
                self._reserve(nest, nest.step.writes[0])
        for flow in self.flows.values():
            if flow.value and self._goes_through_memory(flow) and (group.products or flow.value not in self.stored):
                self._reserve(flow.earlier, flow.value)

    def _assign_phase(self, nest: Nest) -> None:
        if nest in self.group.products:
            self.phase[nest] = len(self.inner)
            self.dot_phases.add(len(self.inner))
            return self.inner.append(self.group.inner_extents[nest])
        earliest = 0
        for dependency in (d for d in self.group.dependencies if d.later is nest):
            finishes_late = dependency.value and isinstance(
                dependency.earlier.step, pg.Reduce | pg.LastState | pg.Product
            )
            waits = finishes_late or not self.group.same_iteration(dependency)
            earliest = max(earliest, self.phase[dependency.earlier] + bool(waits))
        is_ordered = isinstance(nest.step, pg.Scan | pg.LastState)
        runs_back = isinstance(nest.step, pg.Scan) and nest.step.reverse
        if is_ordered:
            opposite = (phase for phase, back in self.runs_back.items() if back != runs_back)
            earliest = max(earliest, max(opposite, default=-1) + 1)
        self.phase[nest] = self._phase_with(self.group.inner_extents[nest], earliest)
        if is_ordered and nest.folded:
            self.runs_back[self.phase[nest]] = runs_back

    def _phase_with(self, inner: Shape, earliest: int) -> int:
        for phase in range(earliest, len(self.inner)):
            if self.inner[phase] == inner and phase not in self.dot_phases:
                return phase
        self.inner.append(inner)
        return len(self.inner) - 1

    def _in_direction(self, phase: int, index: Index) -> Index:
        """A kernel's loops all count upwards. So in the phase of a reversed scan, positions count from the end."""
        if not self.runs_back.get(phase):
            return index
        axis, (length,) = ix.axis(len(self.group.outer)), self.inner[phase]
        return ix.substitute(index, {axis: ix.sub(ix.add(length, -1), axis)})

    def _goes_through_memory(self, flow: Dependency) -> bool:
        folds = isinstance(flow.earlier.step, pg.Reduce | pg.LastState | pg.Product) and not by_rows(flow.earlier)
        per_row = folds or not self.group.inner(flow.earlier)
        return not per_row and self.phase[flow.earlier] != self.phase[flow.later] and self.group.holds_rows

    def _scratch_digits(self, writer: Nest, value: ex.Value) -> rows.Digits | None:
        pieces, address = self.group.written(writer), writer.address_of(value)
        is_dense = rows.meet(address, pieces, writer.extents, address, pieces, writer.extents)
        return rows.digits_of(address, pieces) if is_dense else None

    def _reserve(self, writer: Nest, value: ex.Value) -> None:
        if self._scratch_digits(writer, value) is None:
            self.stored.add(value)
        elif value not in self.scratch:
            size = rows.count(self.group.written(writer))
            self.scratch[value] = ex.Value(f"tmp{len(self.scratch)}", value.dtype, (size,), value.device)

    def _buffer(self, value: ex.Value) -> ex.Value:
        root = self.program.root(value)
        if root not in self.buffers:
            prefix = "out" if any(self.program.root(stored) is root for stored in self.stored) else "in"
            number = sum(buffer.name.startswith(prefix) for buffer in self.buffers.values())
            extent = ix.storage_extent(root.shape, self.program.strides[root])
            self.buffers[root] = ex.Value(f"{prefix}{number}", root.dtype, (extent,), root.device)
        return self.buffers[root]

    def _var(self, value: ex.Value, stem: str) -> ex.Var:
        self.vars[value] = ex.Var(f"{stem}_{len(self.vars)}", value.dtype)
        return self.vars[value]

    def _repeat(self, var: ex.Var, phase: int) -> None:
        let = self.lets.get(var)
        if let is not None and let not in self.statements[phase]:
            for node in ex.walk([let.value]):
                if isinstance(node, ex.Var):
                    self._repeat(node, phase)
            self.statements[phase].append(let)

    def _rewriter(self, nest: Nest) -> ex.Rewriter:
        """Takes a nest's expressions to the kernel's axes, buffers and variables."""
        group, phase = self.group, self.phase[nest]
        extents, mapping = group.outer + self.inner[phase], dict.fromkeys(ix.axes(len(nest.extents)), 0)
        parts = rows.place(group.members[nest], group.outer, 0)
        for number, part in parts + rows.place(group.inner(nest), self.inner[phase], len(group.outer)):
            mapping[ix.axis(number)] = ix.add(mapping[ix.axis(number)], self._in_direction(phase, part))
        flows = {value: flow for (later, value, _), flow in self.flows.items() if later is nest}

        def on_load(value: ex.Value, at: Shape) -> ex.Expr:
            if value not in flows or (self._goes_through_memory(flows[value]) and value not in self.scratch):
                return ex.Load(self._buffer(value), at)
            if self._goes_through_memory(flows[value]):
                digits = self._scratch_digits(flows[value].earlier, value)
                return ex.Load(self.scratch[value], (rows.number_of_digits(at[0], digits, extents),))
            self._repeat(self.vars[value], phase)
            return self.vars[value]

        return (Positions if any(map(by_rows, group.products)) else ex.Rewriter)(mapping, extents, on_load)

    def _add(self, nest: Nest) -> None:
        step, phase, rewrite = nest.step, self.phase[nest], self._rewriter(nest)
        exprs, addresses = tuple(map(rewrite, nest.exprs)), tuple(map(rewrite.index, nest.addresses))
        statements, results = self.statements[phase], exprs
        if isinstance(step, pg.Scatter):
            return statements.append(
                kn.Update(self._buffer(step.output), addresses[0], exprs[0], exprs[1], step.combiner)
            )
        if isinstance(step, pg.Reduce) and nest in self.group.crossing:
            self.stored.update(step.outputs)
            return statements.append(
                kn.Accumulate(tuple(map(self._buffer, step.outputs)), addresses[0], step.combiner, exprs)
            )
        if isinstance(step, pg.Product) and step.across_rows:
            return statements.append(kn.Dot(self._buffer(step.output), exprs[0], exprs[1], addresses[0], step.tf32))
        if isinstance(step, pg.Product):
            sums = self.scratch[step.output] if step.by_rows else self._var(step.output, "sum")
            statements.append(kn.Dot(sums, exprs[0], exprs[1], tf32=step.tf32, terms=exprs[2:4], group=exprs[4:]))
            if step.output in self.stored:
                later = self._phase_with(self.inner[phase][: step.by_rows], phase + 1)
                total = sums if isinstance(sums, ex.Var) else ex.Load(sums, (self._inner_position(later),))
                self.statements[later].append(kn.Store(self._buffer(step.output), addresses[0], total))
            return None
        if isinstance(step, pg.Folding) and nest.folded:
            results = variables = tuple(self._var(output, step.combiner.name) for output in step.outputs)
            statements.append(kn.Fold(variables, step.combiner, exprs, isinstance(step, pg.Scan)))
            if not isinstance(step, pg.Scan) and not self.stored.isdisjoint(step.outputs):
                statements = self.statements[self._phase_with((), phase + 1)]
        elif any(value in step.writes for _, value, _ in self.flows):
            results = tuple(self._var(output, short_name(step.origins[-1])) for output in step.writes)
            lets = [kn.Let(var, expr) for var, expr in zip(results, exprs, strict=True)]  # type: ignore[arg-type]
            statements += lets
            self.lets.update((let.var, let) for let in lets if self.inner[phase])
        for output, address, result in zip(step.writes, addresses, results, strict=True):
            if output in self.scratch:
                statements.append(kn.Store(self.scratch[output], self._inner_position(phase), result))
            if output in self.stored:
                statements.append(kn.Store(self._buffer(output), address, result))

    def _inner_position(self, phase: int) -> Index:
        inner = self.inner[phase]
        return self._in_direction(
            phase, ix.flatten(ix.axes(len(inner), len(self.group.outer)), ix.dense_strides(inner))
        )

    def kernel(self) -> tuple[kn.Kernel, list[ex.Value]]:
        for nest in self.nests:
            self._add(nest)
        phases = tuple(
            kn.Phase(inner, tuple(self.statements[k]))
            for k, inner in enumerate(self.inner)
            if any(statement not in self.lets.values() for statement in self.statements[k])
        )
        statements = [statement for phase in phases for statement in phase.statements]
        indices = [
            [self.group.outer, self.inner, [value.shape for value in (*self.buffers.values(), *self.scratch.values())]],
            [getattr(statement, "address", 0) for statement in statements],
            [list(expr.symbols) for statement in statements for expr in statement.exprs],
        ]
        scalars = tuple(sorted(pg.symbols_in(indices), key=str))
        hints = {symbol: self.program.hints[symbol] for symbol in scalars if symbol in self.program.hints}
        roots = sorted(self.buffers, key=lambda root: self.buffers[root].name.startswith("out"))
        buffers, scratch = tuple(self.buffers[root] for root in roots), tuple(self.scratch.values())
        traits = self.group.columnar, max(self.group.splits, default=0)
        return kn.Kernel(buffers, scalars, scratch, self.group.outer, phases, hints, *traits), roots
