"""Rewrites the steps on a wide matrix so that each takes it whole, and reduces it along one axis.

Those are the forms that one kernel can chain, and that a loop can cut in the fewest passes.

    y = call aten.mv(k, b)                      y[i0] = sum over i1 of k[i0, i1] * b[i1]
    y[i0] = logp[i0, label[i0]]                 y[i0] = picked[i0] - lse[i0], with picked[i0] = logits[i0, label[i0]]
    y = zeros with [i0, label[i0]] = g[i0]      y[i0, i1] = where(i1 == label[i0], g[i0], 0)
    y = sum over i0, i1 of x[i0, i1]            y = sum over i0 of (sum over i1 of x[i0, i1])
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, position_dtype
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.editor import Editor
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.schedule import partials
from refcompiler.schedule.simplify import remove_dead_steps, with_loads_renamed
from refcompiler.schedule.wide.pieces import split_into_pieces
from refcompiler.schedule.wide.regions import Region, is_large, wide_regions

_FEW_COLUMNS = 4  # a product with no more would leave most lanes of a micro-kernel idle
_DEEPEST_PICK = 24  # Maps


def simplify_wide_steps(program: pg.Program, targets: Targets) -> pg.Program:
    if not any(is_large(value, program, targets) for step in program.steps for value in step.writes):
        return program
    summed = _with_narrow_products_as_sums(program, targets)
    if not wide_regions(summed, targets):
        return program
    program = summed
    rewrites: tuple[Callable[[pg.Program, Region], pg.Program], ...] = (
        _with_scatters_as_maps,
        _with_picks,
        _reduced_along_one_axis,
        split_into_pieces,
        _with_a_copy_for_each_direction,
    )
    for rewrite in rewrites:
        settled: set[ex.Value] = set()
        while region := next((x for x in wide_regions(program, targets) if settled.isdisjoint(x.values)), None):
            before, program = set(program.strides), remove_dead_steps(rewrite(program, region))
            settled.update(region.values, program.strides.keys() - before)
    return program


def _with_narrow_products_as_sums(program: pg.Program, targets: Targets) -> pg.Program:
    editor = Editor(program)
    wide = {x.output for x in program.steps if isinstance(x, pg.Map) and is_large(x.output, program, targets)}
    for step in program.steps:
        terms = _terms_of_narrow_product(step, wide) if isinstance(step, pg.Extern) and not step.stays else None
        if terms is None:
            editor.steps.append(step)
            continue
        (result,) = step.writes
        sums = editor.temporary(result, "sums", result.shape, dtype=terms.dtype)
        combiner = Combiner("sum", (terms.dtype,))
        editor.steps.append(pg.Reduce((sums,), combiner, (terms.expr,), terms.shape[-1:], origins=step.origins))
        editor.fill(step, result, Array.of(sums).to(result.dtype))
    return editor.result()


def _terms_of_narrow_product(call: pg.Extern, wide: set[ex.Value]) -> Array | None:
    """With the summed axis last."""
    if call.op.path not in ("aten.mv.default", "aten.mm.out", "aten.bmm.out") or wide.isdisjoint(call.reads):
        return None
    left, right = map(Array.viewing, call.args)
    if left.dtype != right.dtype or left.dtype not in FLOATS | HALVES or any(x.strides is None for x in call.args):
        return None
    if right.rank == 1:
        return left.widen() * right.widen() if left.shape[-1] == right.shape[0] else None
    narrow = right.shape[-1] if left.load.value in wide else left.shape[-2]
    if not ix.proves_le(narrow, _FEW_COLUMNS) or left.shape[-1] != right.shape[-2]:
        return None
    *batch, rows, columns, depth = range(rank := left.rank + 1)
    return left.placed([*batch, rows, depth], rank).widen() * right.placed([*batch, depth, columns], rank).widen()


def _with_scatters_as_maps(program: pg.Program, region: Region) -> pg.Program:
    """A scatter of one element to each row is the gradient of a gather, or of a maximum."""
    steps, storage = list(program.steps), dict(program.storage)
    for step in region.steps:
        is_alone = isinstance(step, pg.Scatter) and list(storage.values()).count(step.base) == 1
        if isinstance(step, pg.Scatter) and is_alone and step.output in region.values and (body := _one_hot(step)):
            steps[steps.index(step)] = pg.Map(step.output, body, origins=step.origins)
            del storage[step.output]
    return replace(program, steps=tuple(steps), storage=storage)


def _one_hot(step: pg.Scatter) -> ex.Expr | None:
    shape, own = step.output.shape, pg.own_indices(step.output.shape)
    chosen = [dim for dim, index in enumerate(step.at) if isinstance(index, ix.Indirect)]
    if len(chosen) != 1 or len(step.domain) != len(shape) or step.domain[dim := chosen[0]] != 1:
        return None
    if any((step.at[k], step.domain[k]) != (own[k], shape[k]) for k in range(len(shape)) if k != dim):
        return None
    dtype, old = position_dtype(shape[dim]), Array.of(step.base).expr
    new = step.update
    if step.combiner:
        new = ex.cast(step.combiner.combine([ex.cast(old, new.dtype)], [new])[0], old.dtype)
    is_chosen = ex.op("eq", ex.index_value(own[dim], dtype), ex.cast(step.at[dim].expr, dtype))
    return ex.op("where", ex.op("and", step.condition, is_chosen), new, old)


def _with_picks(program: pg.Program, region: Region) -> pg.Program:
    """A step that reads only a few elements of a wide value computes just those, from as many of the seed's.

    So it need not wait for a pass in which the whole value can be computed.
    """
    editor = Editor(program)
    maps = {step.output: step for step in region.steps if isinstance(step, pg.Map) and step.output in region.values}

    def thinned(step: pg.Loop) -> pg.Loop:
        found: dict[tuple[ex.Value, ix.Shape], ex.Expr] = {}

        def element(value: ex.Value, at: ix.Shape, depth: int = 0) -> ex.Expr:
            if value in region.values and (value, at) not in found:
                source = maps.get(value)
                if source and depth < _DEEPEST_PICK and not ex.lazy([source.body]):
                    rewrite = ex.Rewriter(ex.at_indices(at), step.extents, lambda *load: element(*load, depth + 1))
                    found[value, at] = rewrite(source.body)
                else:
                    found[value, at] = editor.store(step, f"picked{len(found)}", Array(step.extents, ex.Load(value, at))).expr
            return found.get((value, at)) or ex.Load(value, at)

        return step.rewritten(ex.Rewriter({}, step.extents, element))

    touching = set(region.steps)
    for step in program.steps:
        if step in touching and isinstance(step, pg.Map | pg.Reduce) and region.is_thin(editor.typical(*step.extents)):
            is_lazy = any(isinstance(node, ex.Load) and node.value in region.values for node in ex.lazy(step.exprs))
            step = step if is_lazy or not region.values.isdisjoint(step.writes) else thinned(step)
        editor.steps.append(step)
    return editor.result()


def _reduced_along_one_axis(program: pg.Program, region: Region) -> pg.Program:
    editor, touching = Editor(program), set(region.steps)
    for step in program.steps:
        if not (step in touching and isinstance(step, pg.Reduce) and sum(n != 1 for n in step.reduced) > 1):
            editor.steps.append(step)
            continue
        load = next(load for load in step.loads if load.value in region.values)
        strides, rank = editor.steps_through(load, step.extents), len(step.outputs[0].shape)
        if strides[-1] != 1 or region.is_thin(editor.typical(*step.extents)):
            editor.steps.append(step)
        else:
            terms = [Array(step.extents, state) for state in step.body]
            editor.steps += partials.split(editor, step, terms, len(step.extents) - rank - 1)
    return editor.result()


def _with_a_copy_for_each_direction(program: pg.Program, region: Region) -> pg.Program:
    """A matrix with no product in it costs little to compute again. So sums down its columns get a transposed copy."""
    made = [step for step in region.steps if not region.values.isdisjoint(step.writes)]
    if region.has_products or not all(isinstance(step, pg.Map) for step in made):
        return program
    editor, touching = Editor(program), set(region.steps)
    maps = {step.writes[0]: step for step in made}
    copies: dict[tuple[ex.Value, int], ex.Value] = {}

    def copies_for(step: pg.Step, axis: int) -> dict[ex.Value, ex.Value]:
        """Of the wide values that a step reads, laid out along one of its axes."""
        assert isinstance(step, pg.Loop)
        loads = (load for load in step.loads if load.value in maps and ix.axis(axis) in load.at)
        return {load.value: copy(load.value, load.at.index(ix.axis(axis))) for load in loads}

    def copy(value: ex.Value, fastest: int) -> ex.Value:
        if editor.strides[value][fastest] == 1:
            return value
        if (value, fastest) not in copies:
            step = with_loads_renamed(maps[value], copies_for(maps[value], fastest))
            order = [*(dim for dim in range(len(value.shape)) if dim != fastest), fastest]
            copies[value, fastest] = editor.temporary(value, f"along{fastest}", value.shape, order)
            editor.steps.append(replace(step, output=copies[value, fastest]))  # type: ignore[call-arg]
        return copies[value, fastest]

    for step in program.steps:
        if step in touching and isinstance(step, pg.Reduce):
            step = with_loads_renamed(step, copies_for(step, max(k for k, n in enumerate(step.extents) if n != 1)))
        editor.steps.append(step)
    return editor.result()
