"""Prepares a kernel with wide arrays for chain.py.

Long rows would push each other out of the cache, so they are swept a chunk of columns at a time: see ir/sweeps.py. Each
sweep becomes ordinary phases again, over arrays that are one chunk long. Short rows keep their phases.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from refcompiler.ir import blocks, sweeps
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index
from refcompiler.ir.program import NARROW

CHUNK = 256
_LONGEST_WHOLE_ROW = 384


class Carry(NamedTuple):
    """`old` is what `new` was at the end of the chunk before, or at first `start`."""

    old: ex.Var
    new: ex.Var
    start: ex.Expr


class Stage(NamedTuple):
    """With an `extent`, its phases run once for each chunk of it, and a Dot that sums along it adds to its array."""

    phases: list[kn.Phase]
    extent: Index | None = None
    is_windowed: bool = False
    carried: Sequence[Carry] = ()


class Stages:
    """Dots that sum over rows come in the last stage that has columns, and read scratch arrays alone."""

    def __init__(self, kernel: kn.Kernel, window: blocks.Window | None, may_sweep: bool) -> None:
        self.given, self.rank = kernel, len(kernel.outer)
        self.column, self.depth = ix.axes(2, self.rank)
        self.stages: list[Stage] = []
        self.chunks: set[ex.Value] = set()  # the arrays that hold one chunk
        self.windowed = set(window.phases if window else ())  # the phases outside sweeps that a window shortens
        self.largest: list[ex.Var] = []  # of each row that is summed with others, since no window hides those
        self._arrays, self._lefts = list(kernel.scratch), dict[ex.Value, ex.Expr]()
        if may_sweep and (plan := self._plan(window)):
            self.plan = plan
            for works in plan.passes:
                self._add_pass(works)
        else:
            crossing = [phase for phase in kernel.phases if phase.dot and phase.dot.crosses_rows]
            self.stages.append(Stage([phase for phase in kernel.phases if phase not in crossing]))
            staged = [self._staged(phase) for phase in crossing]
            self.stages += [Stage(staged)] if staged else []
        phases = tuple(phase for stage in self.stages for phase in stage.phases)
        statements = [s for phase in phases for s in phase.statements]
        filled = {s.buffer if isinstance(s, kn.Store) else getattr(s, "result", None) for s in statements}
        scratch = tuple(x for x in self._arrays if x in filled)
        # A policy knows the given phases, so it is asked nothing about others.
        self.kernel = (
            kernel if phases == kernel.phases else replace(kernel, phases=phases, scratch=scratch, offers=None)
        )
        assert self.kernel.written >= kernel.written - {*kernel.scratch}, "staging has lost an output"

    def _plan(self, window: blocks.Window | None) -> sweeps.Sweeps | None:
        kernel = self.given
        for phase in kernel.phases:
            own = (ix.axis(self.rank + len(phase.inner) - 1),)
            if len(phase.inner) > 1 + bool(phase.dot):
                return None
            for load in ex.loads(phase.exprs):
                is_misplaced = load.at != own or not phase.inner
                if is_misplaced if load.value in kernel.scratch else load.value in kernel.written:
                    return None
        plan = sweeps.Sweeps(kernel, window, lambda extent: ix.estimate(extent, kernel.hints) <= NARROW)
        wide = {work.extent for works in plan.passes for work in works} - {None, *plan.narrow}
        if len(wide) != 1 or ix.proves_le(next(iter(wide)), _LONGEST_WHOLE_ROW):
            return None
        if any(dot.crosses_rows and depth not in wide for dot, _, depth in plan.dots.values()):
            return None  # a narrow Dot is done where it is read, and nothing in the kernel reads this one
        return plan if all((x in wide) != (y in wide) for _, x, y in plan.dots.values()) else None

    def _array(self, size: Index) -> ex.Value:
        self._arrays.append(ex.Value(f"tmp{len(self._arrays)}", torch.float32, (size,), self.given.buffers[0].device))
        return self._arrays[-1]

    def store(self, x: ex.Expr, size: Index, into: list[kn.Statement]) -> ex.Value:
        into.append(kn.Store(array := self._array(size), self.column, x))
        return array

    def before(self, extent: Index | None, statements: Sequence[kn.Statement]) -> None:
        phase = kn.Phase(() if extent is None else (extent,), tuple(statements))
        self.stages += [] if self.stages and self.stages[-1].extent is None else [Stage([])]
        self.stages[-1].phases.extend([phase] if statements else [])

    def staged_right(self, right: ex.Expr, columns: Index) -> ex.Expr:
        self.largest.append(largest := ex.Var(f"largest_{len(self.largest)}", torch.float32))
        statements: list[kn.Statement] = [
            kn.Fold((largest,), Combiner("max", (torch.float32,)), (ex.op("abs", right),))
        ]
        array = self.store(right, columns, statements)
        self.before(columns, statements)
        return ex.Load(array, (self.column,))

    def _staged(self, phase: kn.Phase) -> kn.Phase:
        dot, (columns, depth), statements = phase.dot, phase.inner, list[kn.Statement]()
        assert dot
        left = dot.left
        if not isinstance(left, ex.Load) or left.value not in self.given.scratch or left.at != (self.depth,):
            array = self.store(ex.Rewriter({self.depth: self.column})(left), depth, statements)
            left = ex.Load(array, (self.depth,))
        self.before(depth, statements)
        staged = replace(phase, statements=(replace(dot, left=left, right=self.staged_right(dot.right, columns)),))
        if phase in self.windowed:
            self.windowed |= {staged, kn.Phase((depth,), tuple(statements))}
        return staged

    def finishing(self) -> ex.Rewriter:
        sums = {ex.Load(array, (self.column,)): factor for array, factor in self.plan.factors.items()}
        return ex.Rewriter(known={load: ex.op("mul", load, factor) for load, factor in sums.items()})

    def _add_pass(self, works: list[sweeps.Work]) -> None:
        if (extent := works[0].extent) is None or extent in self.plan.narrow:
            return self.before(extent, [kn.rewritten(work.statement, self.finishing()) for work in works])
        scores = list(self._scores([work.statement.exprs[k] for work in works for k in _swept(work.statement)]))
        sweep = _Sweep(self, extent)
        for top in dict.fromkeys(work.top for work in works if work.top):
            sweep.find_maximum(top)
        for work in works:
            sweep.add(work)
        is_windowed = all(work.is_windowed for work in works)
        self.stages.append(Stage([*scores, *sweep.phases()], extent, is_windowed, sweep.carried))

    def _scores(self, exprs: list[ex.Expr]) -> Iterator[kn.Phase]:
        for array in dict.fromkeys(load.value for load in ex.loads(exprs) if load.value in self.plan.dots):
            (dot, columns, depth), statements = self.plan.dots[array], list[kn.Statement]()
            if array not in self._lefts:
                left = self.finishing()(dot.left)
                if not isinstance(left, ex.Load) or ix.stride_of(left.at[0], self.column) is None:
                    left = ex.Load(self.store(left, depth, statements), (self.column,))
                self.before(depth, statements)
                self._lefts[array] = ex.Rewriter({self.column: self.depth})(left)
            self.chunks.add(array)
            yield kn.Phase((columns, depth), (replace(dot, left=self._lefts[array]),))


def _swept(s: kn.Statement) -> range:
    return range(1 if isinstance(s, kn.Dot) else len(s.exprs))


class _Sweep:
    """Collects what is done with each chunk: maxima, then all terms, and then the Dots that sum them."""

    def __init__(self, stages: Stages, extent: Index) -> None:
        self.stages, self.extent = stages, extent
        self.maxima, self.new_maxima, self.terms, self.new_totals = (list[kn.Statement]() for _ in range(4))
        self.rescaled, self.dots = list[kn.Phase](), list[kn.Phase]()
        self.carried: list[Carry] = []
        self.relative: dict[kn.Fold | None, tuple[ex.Expr, ex.Expr]] = {}  # the weight, and what updates old sums
        self.stored: dict[ex.Expr, ex.Value] = {}

    def _chunk(self, x: ex.Expr, into: list[kn.Statement]) -> ex.Value:
        if x not in self.stored:
            self.stored[x] = self.stages.store(x, self.extent, into)
            self.stages.chunks.add(self.stored[x])
        return self.stored[x]

    def _fold(self, fold: kn.Fold, loop: list[kn.Statement], row: list[kn.Statement], update: ex.Expr | None) -> None:
        olds, parts = ([ex.Var(f"{var.name}_{role}", var.dtype) for var in fold.vars] for role in ("so_far", "chunk"))
        loop.append(replace(fold, vars=tuple(parts)))
        earlier = olds if update is None else [ex.op("mul", olds[0], update)]
        row += map(kn.Let, fold.vars, fold.combiner.combine(earlier, parts))
        self.carried += map(Carry, olds, fold.vars, fold.combiner.identity)

    def find_maximum(self, top: kn.Fold) -> None:
        x = ex.Load(self._chunk(top.state[0], self.maxima), (self.stages.column,))
        self._fold(top, self.maxima, self.new_maxima, None)
        update = ex.Var(f"{top.vars[0].name}_update", torch.float32)
        self.new_maxima.append(kn.Let(update, sweeps.weight(self.carried[-1].old, top.vars[0])))
        self.relative[top] = sweeps.weight(x, top.vars[0]), update

    def add(self, work: sweeps.Work) -> None:
        stages, s = self.stages, work.statement
        weight, update = self.relative.get(work.top, (sweeps.WEIGHT, None))
        rewrite = ex.Rewriter(known={sweeps.WEIGHT: weight})
        if isinstance(s, kn.Dot) and isinstance(s.result, ex.Value):
            columns, left = stages.plan.dots[s.result][1], self._chunk(rewrite(s.left), self.terms)
            right = stages.staged_right(stages.finishing()(s.right), columns) if s.crosses_rows else s.right
            dot = replace(s, left=ex.Load(left, (stages.depth,)), right=right)
            self.dots.append(kn.Phase((columns, self.extent), (dot,)))
            if not s.crosses_rows:
                stages.before(columns, [kn.Store(s.result, stages.column, ex.const(0, torch.float32))])
            if update is not None:
                updated = ex.op("mul", ex.Load(s.result, (stages.column,)), update)
                self.rescaled.append(kn.Phase((columns,), (kn.Store(s.result, stages.column, updated),)))
        elif isinstance(s, kn.Store):
            self.terms.append(s)
        elif isinstance(s, kn.Fold) and s not in self.relative:
            self._fold(replace(s, state=tuple(map(rewrite, s.state))), self.terms, self.new_totals, update)

    def phases(self) -> list[kn.Phase]:
        parts = self.maxima, self.new_maxima, self.terms, self.new_totals
        found = [kn.Phase(inner, tuple(x)) for inner, x in zip([(self.extent,), ()] * 2, parts, strict=True) if x]
        return [*found, *self.rescaled, *self.dots]
