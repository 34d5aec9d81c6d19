"""Lengthens innermost loops that groups of neighbouring elements would cut short, as in a channels-last group norm.

A sum over such a group is finished last, and what is given for each group is first written out for each element:

    s[g] = sum over p, k < 4 of x[p, 4*g + k]      ->      columns[g, k] = sum over p of x[p, 4*g + k]
                                                           s[g]          = sum over k < 4 of columns[g, k]
    y[p, c] = x[p, c] * s[c // 4]                  ->      table[c] = s[c // 4];  y[p, c] = x[p, c] * table[c]

So is a small operand or sum that is laid out across the run, as the weights of a layer norm over such an image are.
"""

from __future__ import annotations

from dataclasses import replace

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.editor import Editor
from refcompiler.ir.index import Index, Shape
from refcompiler.schedule import partials
from refcompiler.schedule.group import Group

_LONGEST_SHORT_RUN, _SMALLEST_STEP, _LANES = 48, 1 << 14, 16
_LEAST_REUSE = 16  # how much smaller than the step a table or a partial result must be
_CACHED = 1 << 15  # the elements that can be read in any order at no cost


def lengthen_short_runs(program: pg.Program, targets: Targets) -> pg.Program:
    rewriter = _Rewriter(program)
    for step in program.steps:
        if (
            isinstance(step, pg.Loop)
            and type(step) in (pg.Map, pg.Reduce)
            and rewriter.typical(*step.extents) >= _SMALLEST_STEP
        ):
            rewriter.add(step, targets)
        else:
            rewriter.finish()
            rewriter.steps.append(step)
    rewriter.finish()
    return rewriter.result()


def cuts_a_run_short(group: Group) -> bool:
    """Whether a group's rows would undo this, by taking a few neighbours from each of many runs."""
    for nest in group.members if group.capabilities.cross_row_reductions else ():
        *others, last = group.inner(nest) or [None]
        if others and last and last.axis == nest.by_speed[-1] and last.extent != nest.extents[last.axis]:
            is_short = ix.estimate(last.extent, group.hints) <= _LONGEST_SHORT_RUN
            if is_short and not nest.folded and ix.estimate(ix.mul(*nest.extents), group.hints) >= _SMALLEST_STEP:
                return True
    return False


class _Rewriter(Editor):
    def __init__(self, program: pg.Program) -> None:
        super().__init__(program)
        self.tables: dict[tuple[ex.Expr, Shape], ex.Value] = {}
        self.unfinished: list[pg.Step] = []  # held back, so that sums over the same elements come together

    def _memory_order(self, step: pg.Loop) -> tuple[list[int], list[int]]:
        """The axes from slowest to fastest in the step's main access, and the last of them that form one run."""
        own = [ex.Load(step.output, pg.own_indices(step.extents))] if isinstance(step, pg.Map) else step.loads
        numbers = [k for k, extent in enumerate(step.extents) if extent != 1]
        for load in sorted(own, key=lambda load: -self.typical(*load.value.shape)):
            strides = {k: ix.stride_of(self.address(load, step.extents), ix.axis(k)) for k in numbers}
            if all(stride not in (None, 0) for stride in strides.values()):
                order = sorted(numbers, key=lambda k: -self.typical(strides[k]))
                last = step.extents[order[-1]]
                is_cut = len(order) > 1 and strides[order[-2]] == last and self.typical(last) <= _LONGEST_SHORT_RUN
                return order, order[-1 - is_cut :] if strides[order[-1]] == 1 else []
        return [], []

    def finish(self) -> None:
        self.steps += self.unfinished
        self.unfinished.clear()

    def add(self, step: pg.Loop, targets: Targets) -> None:
        device = targets(step.device)
        order, run = self._memory_order(step) if device and device.capabilities.cross_row_reductions else ([], [])
        first = self._columns(step, order, run) if run and isinstance(step, pg.Reduce) else None
        if not first or any(value in step.reads for each in self.unfinished for value in each.writes):
            self.finish()
        if first:
            partial, finish = first
            order, run = self._memory_order(partial)
            partial = self._with_tables(partial, order, run)
            self.steps.append(partial)
            self.unfinished.append(finish)
        elif run:
            self._add_along_run(self._with_tables(step, order, run), order)
        else:
            self.steps.append(step)

    def _add_along_run(self, step: pg.Loop, order: list[int]) -> None:
        """Sums are made in the order of their terms in memory, and then copied to their own layout."""
        shape = step.writes[0].shape
        is_long_sum = isinstance(step, pg.Reduce) and self.typical(*step.reduced) >= _LEAST_REUSE
        own = self.address(pg.Ref.whole(step.writes[0], None), shape)
        if not (is_long_sum and order[-1] < len(shape) and self._crosses(own, order[-1], shape)):
            return self.steps.append(step)
        layout = sorted(range(len(shape)), key=lambda dim: order.index(dim) if dim in order else -1)
        sums = tuple(self.temporary(output, "transposed", shape, layout) for output in step.writes)
        self.steps.append(replace(step, outputs=sums))  # type: ignore[call-arg]
        self.unfinished += [
            pg.Map(x, Array.of(y).expr, origins=step.origins) for x, y in zip(step.writes, sums, strict=True)
        ]

    def _crosses(self, address: Index, fast: int, extents: Shape) -> bool:
        """Whether neighbours along the fastest axis lie apart."""
        stride = ix.stride_of(address, ix.axis(fast))
        return stride is not None and self.typical(stride) >= _LANES and self.typical(extents[fast]) >= _LANES

    def _columns(self, step: pg.Reduce, order: list[int], run: list[int]) -> tuple[pg.Loop, pg.Loop] | None:
        """Leaves a run's reduced end for a second step. So too the slowest of several axes that outgrow the cache."""
        rank, extents = len(step.outputs[0].shape), step.extents
        slow = [k for k in order if k >= rank and k not in run]
        if run[0] >= rank or not slow or (run[-1] < rank and order[0] >= rank):
            return None
        later = [k for k in run if k >= rank]
        if len(slow) > 1 and self.typical(*(extents[k] for k in slow + run)) > _CACHED:
            later += slow[:1] if self.typical(*(extents[k] for k in slow[1:])) >= _LEAST_REUSE else []
        now = [k for k in range(rank, len(extents)) if k not in later]
        if not later or self.typical(*(extents[k] for k in now)) < _LEAST_REUSE:
            return None
        kept = [*range(rank), *later]
        layout = sorted(range(len(kept)), key=lambda dim: order.index(kept[dim]) if kept[dim] in order else -1)
        terms = [Array(extents, part).permute(kept + now) for part in step.body]
        first, finishing = partials.split(self, step, terms, len(later), layout)
        return first, finishing

    def _cuts(self, address: Index, run: list[int], extents: Shape) -> bool:
        """Whether an address stays the same over groups of neighbours within the run."""
        fast, terms = ix.axis(run[-1]), ix.linear(address)[0]
        divisors = [ix.operands(x)[1] for x in terms if isinstance(x, ix.FloorDiv) and ix.operands(x)[0] == fast]
        if divisors:
            return self.typical(*divisors) <= _LONGEST_SHORT_RUN
        slow = ix.axis(run[0])
        is_column = slow in terms and fast not in ix.symbols(address) and extents[run[0]] != 1
        fills_vectors = ix.exact_div(extents[run[-1]], _LANES) is not None
        return is_column and not fills_vectors and self.typical(*(extents[k] for k in run)) >= _LANES

    def _with_tables(self, step: pg.Loop, order: list[int], run: list[int]) -> pg.Loop:
        if any(load.children for load in step.loads):
            return step  # a position that lanes share must not become one for each, which is a gather
        extents, tables, lazy = step.extents, dict[ex.Load, ex.Load](), ex.lazy(step.exprs)
        for load in step.loads:
            used = [k for k in order if ix.axis(k) in load.symbols or k == run[-1]]
            shape = tuple(extents[k] for k in used)
            is_small = _LEAST_REUSE * self.typical(*shape) <= self.typical(*extents)
            is_safe = load not in lazy or all(
                ix.proves_within(*pair, extents) for pair in zip(load.at, load.value.shape, strict=True)
            )
            address, keeps_run = self.address(load, extents), run[-1] < len(step.writes[0].shape)
            pays = (keeps_run and self._cuts(address, run, extents)) or self._crosses(address, run[-1], extents)
            if is_small and is_safe and pays:
                body = ex.Rewriter({ix.axis(k): ix.axis(dim) for dim, k in enumerate(used)}, shape)(load)
                if (body, shape) not in self.tables:
                    self.tables[body, shape] = self.store(step, f"table{len(tables)}", Array(shape, body)).load.value
                tables[load] = ex.Load(self.tables[body, shape], tuple(map(ix.axis, used)))
        if not tables:
            return step
        return step.rewritten(ex.Rewriter({}, extents, lambda value, at: tables.get(load := ex.Load(value, at), load)))
