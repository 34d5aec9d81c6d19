"""Rewrites the steps on a wide matrix so that each takes it whole, and reduces it along one axis.

Those are the forms that one kernel can chain, and that a loop can cut in the fewest passes.

    y = call aten.mv(k, b)                      y[i0] = sum over i1 of k[i0, i1] * b[i1]
    y[i0] = logp[i0, label[i0]]                 y[i0] = picked[i0] - lse[i0], with picked[i0] = logits[i0, label[i0]]
    y = zeros with [i0, label[i0]] = g[i0]      y[i0, i1] = where(i1 == label[i0], g[i0], 0)
    y = sum over i0, i1 of x[i0, i1]            y = sum over i0 of (sum over i1 of x[i0, i1])
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array, guarded, index_array, position_dtype, replaced, where
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.editor import Editor
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.schedule import partials
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.wide.copies import copy_for_each_pass
from refcompiler.schedule.wide.pieces import split_into_pieces
from refcompiler.schedule.wide.regions import Region, is_large, wide_regions
from refcompiler.schedule.wide.states import with_channels_fastest

_FEW_COLUMNS = 4  # a product with no more would leave most lanes of a micro-kernel idle
_DEEPEST_PICK = 24  # Maps


def simplify_wide_steps(program: pg.Program, targets: Targets) -> pg.Program:
    if not any(is_large(value, program, targets) for step in program.steps for value in step.writes):
        return program
    summed = _with_narrow_products_as_sums(program, targets)
    if not _matrices(summed, targets):
        return program
    program = summed
    rewrites: tuple[Callable[[pg.Program, Region], pg.Program], ...] = (
        _with_scatters_as_maps,
        _with_plain_maxima,
        _with_picks,
        _reduced_along_one_axis,
        split_into_pieces,
        copy_for_each_pass,
        with_channels_fastest,
    )
    for rewrite in rewrites:
        settled: set[ex.Value] = set()
        while region := next((x for x in _matrices(program, targets) if settled.isdisjoint(x.values)), None):
            before, program = set(program.strides), remove_dead_steps(rewrite(program, region))
            settled.update(region.values, program.strides.keys() - before)
    return program


def _matrices(program: pg.Program, targets: Targets) -> list[Region]:
    return [region for region in wide_regions(program, targets) if not region.has_images]


def _with_narrow_products_as_sums(program: pg.Program, targets: Targets) -> pg.Program:
    editor = Editor(program)
    wide = {x.output for x in program.steps if isinstance(x, pg.Map) and is_large(x.output, program, targets)}
    for step in program.steps:
        terms = _terms_of_narrow_product(step, program, targets, wide) if isinstance(step, pg.Extern) else None
        if terms is None:
            editor.steps.append(step)
            continue
        (result,) = step.writes
        if terms.shape[-1] == 1:
            editor.fill(step, result, (terms[..., 0] + 0).to(result.dtype))  # as in any sum, -0 becomes 0
            continue
        sums = editor.temporary(result, "sums", result.shape, dtype=terms.dtype)
        combiner = Combiner("sum", (terms.dtype,))
        editor.steps.append(pg.Reduce((sums,), combiner, (terms.expr,), terms.shape[-1:], origins=step.origins))
        editor.fill(step, result, Array.of(sums).to(result.dtype))
    return editor.result()


def _terms_of_narrow_product(
    call: pg.Extern, program: pg.Program, targets: Targets, wide: set[ex.Value]
) -> Array | None:
    """For one that sums a wide matrix down to a few columns, or makes one of a few. The summed axis is last."""
    if call.op.path not in ("aten.mv.default", "aten.mm.out", "aten.bmm.out") or call.stays:
        return None
    is_seed = is_large(call.results, program, targets) and ix.proves_le(call.args[0].shape[-1], _FEW_COLUMNS)
    if not is_seed and wide.isdisjoint(call.reads):
        return None
    left, right = map(Array.viewing, call.args)
    if left.dtype != right.dtype or left.dtype not in FLOATS | HALVES or any(x.strides is None for x in call.args):
        return None
    if right.rank == 1:
        return left.widen() * right.widen() if left.shape[-1] == right.shape[0] else None
    narrow = right.shape[-1] if left.load.value in wide else left.shape[-2]
    if not (is_seed or ix.proves_le(narrow, _FEW_COLUMNS)) or 0 in left.shape or left.shape[-1] != right.shape[-2]:
        return None
    *batch, rows, columns, depth = range(rank := left.rank + 1)
    return left.placed([*batch, rows, depth], rank).widen() * right.placed([*batch, depth, columns], rank).widen()


def _with_scatters_as_maps(program: pg.Program, region: Region) -> pg.Program:
    """A scatter of one element to each row is the gradient of a gather, or of a maximum."""
    editor, storage, touching = Editor(program), dict(program.storage), set(region.steps)
    for step in program.steps:
        is_alone = isinstance(step, pg.Scatter) and list(storage.values()).count(step.base) == 1
        dim = _scattered_dim(step) if isinstance(step, pg.Scatter) and is_alone and step in touching else None
        if not isinstance(step, pg.Scatter) or dim is None:
            editor.steps.append(step)
            continue
        old, dtype = Array.of(step.base), position_dtype(step.output.shape[dim])
        counts, place, update = (Array(step.domain, x) for x in (step.condition, step.at[dim].expr, step.update))
        chosen, new = (
            editor.store(step, "chosen", guarded(counts, place, -1).to(dtype)),
            editor.store(step, "update", guarded(counts, update, 0)),
        )
        if step.combiner:
            new = Array(old.shape, step.combiner.combine([old.to(new.dtype).expr], [new.expr])[0])
        own = index_array(old.shape, pg.own_indices(old.shape)[dim], dtype)
        editor.fill(step, step.output, where(own.eq(chosen), new.to(old.dtype), old))
        del storage[step.output]
    return replace(editor.result(), storage=storage)


def _scattered_dim(step: pg.Scatter) -> int | None:
    """The one dimension along which each row has a single update, at a position that is read from data."""
    shape, own = step.output.shape, pg.own_indices(step.output.shape)
    others = [dim for dim in range(len(shape)) if len(step.domain) == len(shape) and step.at[dim] != own[dim]]
    if len(others) != 1 or not isinstance(step.at[dim := others[0]], ix.Indirect):
        return None
    return dim if step.domain == replaced(shape, dim, 1) else None


def _with_plain_maxima(program: pg.Program, region: Region) -> pg.Program:
    """Online softmax needs a row's maximum without its position, and needs it only once.

    Some code subtracts the maximum before it calls a softmax, which looks for another. That one is `top - top`.
    """
    editor, touching = Editor(program), set(region.steps)
    maps = {step.output: step for step in program.steps if isinstance(step, pg.Map)}
    tops: dict[ex.Value, ex.Expr] = {}  # the terms of which each is the maximum
    subtracted = {value for step in region.steps if step.writes[0] in region.values for value in step.reads}
    subtracted.update(value for each in subtracted & maps.keys() for value in maps[each].reads)

    def uncopied(node: ex.Expr) -> ex.Expr:
        """Without the casts and the Maps around it, if those only copy."""
        while isinstance(node, ex.Cast) and node.operand.dtype.is_floating_point:
            node = node.operand
        source = maps.get(node.value) if isinstance(node, ex.Load) else None
        inner = uncopied(ex.Rewriter(ex.at_indices(node.indices))(source.body)) if source else node
        return inner if isinstance(inner, ex.Load) else node

    def of_a_difference(step: pg.Reduce) -> ex.Expr | None:
        term = ex.unwidened(step.body[0])
        if not isinstance(term, ex.Load) or term.value not in maps:
            return None
        difference = body = ex.Rewriter(ex.at_indices(term.at), step.extents)(maps[term.value].body)
        difference = difference.operand if isinstance(difference, ex.Cast) else difference
        if not (isinstance(difference, ex.Op) and difference.name == "sub"):
            return None
        (x, shift), top = difference.args, uncopied(difference.args[1])
        is_its_own = (
            isinstance(top, ex.Load) and top.at == pg.own_indices(step.outputs[0].shape) and tops.get(top.value) is x
        )
        return ex.cast(ex.Rewriter(known={x: shift})(body), step.outputs[0].dtype) if is_its_own else None

    for step in program.steps:
        if step in touching and type(step) is pg.Reduce and step.outputs[0].dtype.is_floating_point:
            if step.combiner.name == "argmax" and step.outputs[0] in subtracted:
                (top, place), plain = step.outputs, Combiner("max", step.combiner.dtypes[:1])
                editor.steps.append(replace(step, outputs=(editor.temporary(top, "again", top.shape), place)))
                step = replace(step, outputs=(top,), combiner=plain, body=step.body[:1])
            if step.combiner.name == "max" and (known := of_a_difference(step)):
                step = pg.Map(step.outputs[0], known, origins=step.origins)
            elif step.combiner.name == "max":
                tops[step.outputs[0]] = step.body[0]
        editor.steps.append(step)
    return editor.result()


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
                    rewrite = ex.Rewriter(ex.at_indices(at), step.extents, functools.partial(element, depth=depth + 1))
                    found[value, at] = rewrite(source.body)
                else:
                    found[value, at] = editor.store(
                        step, f"picked{len(found)}", Array(step.extents, ex.Load(value, at))
                    ).expr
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
