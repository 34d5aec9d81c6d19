"""Joins a reduction to the one that it waits for, where each would read its row from memory.

    top   = max of x                          top, scaled = softmax of (x, 1)
    total = sum of exp(x - shift)      ->     total       = scaled * exp(top - shift)

    total   = sum of x                        total, spread, n = moments of (x, 0, 1)
    squares = sum of (x - centre)**2   ->     squares          = spread + n * (total / n - centre)**2

Both hold for any `shift` and `centre` that are the same along the row, so it does not matter how they are spelled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, exp
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.editor import Editor
from refcompiler.schedule.inline import Pins, inline
from refcompiler.schedule.nest import make_nest
from refcompiler.schedule.simplify import remove_dead_steps


def fold_in_one_pass(program: pg.Program, targets: Targets, inlining: bool) -> pg.Program:
    program, terms = join_reductions(program, functools.partial(_is_read_again, program, targets))
    if not terms:
        return program
    program = remove_dead_steps(program)
    # The exponentials of a softmax were stored for two readers, and may have one now. Products have their operands.
    operands = {value for step in program.steps if isinstance(step, pg.Product) for value in step.reads}
    stored = frozenset(program.strides.keys() - (terms - operands))
    return inline(program, pins=Pins(stored=stored)) if inlining else program


def _is_read_again(program: pg.Program, targets: Targets, step: pg.Reduce) -> bool:
    device = targets(step.device)
    if device is None or (held := device.capabilities.longest_held_row) is None:
        return False
    tile = max(device.capabilities.narrowest_tile // 4, 1) if make_nest(step, program).is_columnar else 1
    return not ix.proves_le(ix.mul(*step.reduced, tile), held)


def join_reductions(program: pg.Program, pays: Callable[[pg.Reduce], bool]) -> tuple[pg.Program, set[ex.Value]]:
    """Joins those for which it pays. Also returns what the sums among them had read."""
    joiner = _Joiner(program, pays)
    for step in program.steps:
        joiner.add(step)
    return joiner.result() if joiner.terms else program, joiner.terms


class _Joiner(Editor):
    def __init__(self, program: pg.Program, pays: Callable[[pg.Reduce], bool]) -> None:
        super().__init__(program)
        self.pays, self.maps = pays, dict[ex.Value, pg.Map]()
        self.firsts: dict[tuple[str, ex.Expr, ix.Shape, ix.Shape], int] = {}  # the position of each plain reduction
        self.terms: set[ex.Value] = set()  # what the sums that were joined had read

    def add(self, step: pg.Step) -> None:
        if any(value in self.program.storage for value in step.writes) or getattr(step, "mutates", False):
            self.maps.clear()
            self.firsts.clear()
        elif isinstance(step, pg.Map):
            self.maps[step.output] = step
        elif type(step) is pg.Reduce and step.combiner.name in ("max", "sum") and self._may_join(step):
            # The two may meet their common term after passing through different numbers of Maps.
            forms = list(dict.fromkeys(self._written_out(step.body[0], step.extents, depth) for depth in range(4)))
            if step.combiner.name == "sum" and any(self._join(step, term) for term in forms):
                self.terms.update(step.reads)
                return
            self.firsts |= {(step.combiner.name, term, step.extents, step.reduced): len(self.steps) for term in forms}
        self.steps.append(step)

    def _may_join(self, step: pg.Reduce) -> bool:
        has_terms = 0 not in step.extents and ix.proves_le(1, ix.mul(*step.reduced))
        return has_terms and step.outputs[0].dtype.is_floating_point and self.pays(step)

    def _written_out(self, term: ex.Expr, extents: ix.Shape, depth: int) -> ex.Expr:
        """With the bodies of the Maps that have as many elements as the loop in place of their loads."""

        def on_load(value: ex.Value, at: ix.Shape) -> ex.Expr:
            if value not in self.maps or value.numel != ix.mul(*extents) or not depth:
                return ex.Load(value, at)
            return self._written_out(ex.Rewriter(ex.at_indices(at), extents)(self.maps[value].body), extents, depth - 1)

        return ex.Rewriter({}, extents, on_load)(term)

    def _follows_from(self, expr: ex.Expr, source: ex.Value, depth: int = 3) -> bool:
        values = [load.value for load in ex.loads([expr])]
        below = (self.maps[value].body for value in values if value in self.maps and depth)
        return source in values or any(self._follows_from(body, source, depth - 1) for body in below)

    def _join(self, step: pg.Reduce, term: ex.Expr) -> bool:
        match term:
            case ex.Op("exp", (ex.Op("sub", (x, offset)),)):
                name, kind, extra = "max", "softmax", (1,)
            case ex.Op("mul", (ex.Op("sub", (x, offset)) as deviation, same)) if same is deviation:
                name, kind, extra = "sum", "moments", (0, 1)  # type: ignore[assignment]
            case _:
                return False
        key, like = (name, x, step.extents, step.reduced), step.outputs[0]
        if key not in self.firsts or not offset.symbols.isdisjoint(ix.axes(len(step.reduced), len(like.shape))):
            return False
        first = self.steps[self.firsts[key]]
        assert isinstance(first, pg.Reduce)
        if not self._follows_from(offset, first.outputs[0]):
            return False
        if len(first.outputs) == 1:
            more = tuple(like.derived(f"{kind}{k}") for k in extra)
            self.strides.update(dict.fromkeys(more, self.strides[first.outputs[0]]))
            body = (*first.body, *(ex.const(k, like.dtype) for k in extra))
            combiner, origins = Combiner(kind, (like.dtype,) * len(body)), (*first.origins, *step.origins)
            first = pg.Reduce(first.outputs + more, combiner, body, step.reduced, origins=origins)
            self.steps[self.firsts[key]] = first
        (lead, rest, *_), shift = map(Array.of, first.outputs), Array(like.shape, offset)
        if kind == "softmax":
            result = rest * exp(lead - shift)
        else:
            gap = lead / ix.mul(*step.reduced) - shift
            result = rest + gap * gap * ix.mul(*step.reduced)
        self.fill(step, like, result)
        return True
