"""Computes a wide matrix a chunk of rows at a time, where no kernel can keep it to itself.

    logits = call aten.mm(h, w.T)                  total = 0
    d      = softmax(logits) - one_hot             for each 256 rows:
    dh     = call aten.mm(d, w)           ->           logits, d = the same, for these rows
    dw     = call aten.mm(d.T, h)                      dh[these rows] = call aten.mm(d, w)
                                                       total += call aten.mm(d.T, h[these rows])

The body of each loop is scheduled like any program, so its products may have any depth and may be the library's, and
so may a top-k. cuts.py says along which dimension this can be done, and body.py writes the bodies.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from refcompiler.backends.device import Capabilities, Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.editor import Editor
from refcompiler.schedule.inline import Pins, inline
from refcompiler.schedule.one_pass import join_reductions
from refcompiler.schedule.simplify import remove_dead_steps
from refcompiler.schedule.steering import Steering
from refcompiler.schedule.wide.accesses import accesses_of, compares_floats, is_matmul
from refcompiler.schedule.wide.body import write_loop
from refcompiler.schedule.wide.cuts import Cut, cut_along, cuts_of
from refcompiler.schedule.wide.regions import Region, wide_regions

_FEWEST_CHUNKS, _FEWEST_ROWS = 4, 32
# What it costs to store an element of a matrix and to read it again, in the multiplications of a product.
_COST_TO_STORE, _COST_TO_READ = 90, 24
# Saving the memory is worth so many times the work. From so many times the smallest wide matrix, it is worth any.
_MOST_SLOWDOWN, _TOO_LARGE = 2, 64


def stem(name: str) -> str:
    """What the name of a value has in common with those that passes derive from it."""
    return name.partition("__")[0]


def stored_sizes(plan: pl.Plan, program: pg.Program) -> dict[str, int]:
    """The elements of the largest tensor that a plan allocates for each stem."""
    sizes = ((program.typical(*i.shape), stem(i.tensor)) for i in plan.instructions if isinstance(i, pl.Allocate))
    return {name: size for size, name in sorted(sizes)}


def cut_into_chunks(program: pg.Program, targets: Targets, stored: Mapping[str, int], steering: Steering) -> pg.Program:
    """`stored` are the `stored_sizes` of the plan that the program gives as it is."""
    settled: set[ex.Value] = set()
    while region := next((x for x in wide_regions(program, targets) if settled.isdisjoint(x.values)), None):
        settled |= region.values
        largest = max(stored.get(stem(value.name), 0) for value in region.derived())
        if not region.is_thin(largest):
            program = _in_chunks(region, program, targets, largest, steering) or program
    return program


def _in_chunks(
    region: Region, program: pg.Program, targets: Targets, largest: int, steering: Steering
) -> pg.Program | None:
    device = targets(region.seeds[0].writes[0].device)
    assert device is not None
    # One mask may be read both ways round, as the labels of a contrastive loss are. So each reader computes its own.
    masks, seed = region.values - region.derived(), region.seeds[0].writes[0]
    program = inline(program, pins=Pins(masks, frozenset(program.strides.keys() - masks)))
    found = _region_of(seed, program, targets)
    cuts = [_with_fewer_passes(cut, targets) for cut in cuts_of(found, program)] if found else []
    options = [
        (cut, rows)
        for cut in filter(_is_reproducible, cuts)
        if (rows := _rows_in_a_chunk(cut, largest, device.capabilities))
    ]
    for cut, rows in sorted(options, key=lambda option: _cost(*option)):
        if not _pays(cut, device.capabilities) or not (result := _with_loops(cut, rows, None)):
            continue
        loops = [step for step in region.steps if isinstance(step, pg.Loop)]
        if loops and not (rows := steering.choose("chunk", (rows, 0, max(rows // 2, 1), 2 * rows), loops, program)):
            return None
        # Only now is it known which results of each pass are needed outside it.
        needed = {*result.returned, *(value for step in result.steps for value in step.reads)}
        return _with_loops(cut, rows, needed)
    return None


def _region_of(value: ex.Value, program: pg.Program, targets: Targets) -> Region | None:
    return next((region for region in wide_regions(program, targets) if value in region.values), None)


def _with_fewer_passes(cut: Cut, targets: Targets) -> Cut:
    """A maximum across the rows and the sum of exponentials that waits for it can be found together."""
    across = {step for step in cut.sinks if cut.is_across(step)}
    program = remove_dead_steps(join_reductions(cut.program, across.__contains__)[0])
    region = _region_of(cut.matrix, program, targets)
    return (region and cut_along(region, program, cut.matrix, cut.dim)) or cut


def _cost(cut: Cut, rows: int) -> tuple[int, float]:
    """The fewest passes, and then the smallest chunks. States are laid out for a cut along their channels."""
    length = cut.program.typical(cut.length)
    return cut.pass_count, -length if cut.region.has_states else rows / length


def _is_reproducible(cut: Cut) -> bool:
    """The gradient of a maximum looks for equal elements, and two kernels may add coordinates in different orders."""
    has_sums = any(isinstance(step, pg.Reduce) and step.outputs[0] in cut.wide for step in cut.region.steps)
    return cut.pass_count == 1 or not has_sums or not any(map(compares_floats, cut.region.steps))


def _pays(cut: Cut, limits: Capabilities) -> bool:
    if cut.region.has_images:  # they grow no faster than the input does, so only their present size counts
        return cut.pass_count == 1 and cut.region.size >= limits.smallest_wide_matrix
    depth = sum(cut.program.typical(cut.accesses[seed].extents[-1]) for seed in cut.region.seeds if is_matmul(seed))
    if_stored = depth + _COST_TO_STORE + cut.pass_count * _COST_TO_READ
    is_too_large = cut.region.size >= _TOO_LARGE * limits.smallest_wide_matrix
    return is_too_large or cut.pass_count * depth <= _MOST_SLOWDOWN * if_stored


def _is_packed_once(cut: Cut, limits: Capabilities) -> bool:
    """Whether no chunk has to pack a product's right operand, or to add to a product's total."""
    products = [step for step in cut.region.steps if isinstance(step, pg.Extern) and is_matmul(step)]
    are_kept = (ix.proves_le(step.args[-1].value.numel, limits.largest_kept_operand) for step in products)
    return all(are_kept) and all(cut.axes.get(step) == (0,) for step in products)


def _rows_in_a_chunk(cut: Cut, largest: int, limits: Capabilities) -> int | None:
    """None if the rows are too few to be worth cutting."""
    typical, length = cut.program.typical, cut.program.typical(cut.length)
    width, fewest = max(largest // length, 1), 1
    rows = limits.chunk_elements // width
    if type(cut.matrix.numel) is not int:  # rows may grow far longer than they were
        rows = min(rows, limits.chunk_rows)
    if any(is_matmul(step) and axes[0] >= len(step.writes[0].shape) - 2 for step, axes in cut.axes.items()):
        rows, fewest = max(rows, limits.chunk_rows // (4 if _is_packed_once(cut, limits) else 1)), _FEWEST_ROWS
    if type(cut.length) is int:
        rows = min(rows, length // _FEWEST_CHUNKS)
    # Each chunk reads and writes all that is summed across rows. One that is much smaller would save little memory.
    totals = sum(typical(*sink.writes[0].shape) for sink in cut.sinks if cut.is_across(sink))
    rows = max(rows, fewest, totals // (2 * width))
    if type(cut.length) is not int:
        return rows
    chunks = -(-length // rows)
    # With equal chunks, the kernels know their sizes.
    chunks = next((n for n in range(chunks, chunks + chunks // 3 + 1) if length % n == 0), chunks)
    return -(-length // chunks) if chunks > 1 else None


def _with_loops(cut: Cut, rows: int, needed: Container[ex.Value] | None) -> pg.Program | None:
    """Each loop stands where the last of its sinks did, and whatever needs its results waits until then."""
    editor, storage = Editor(cut.program), dict(cut.program.storage)
    waiting, sinks, done = list[pg.Step](), list(cut.sinks), 0

    def is_ready(step: pg.Step) -> bool:
        return all(cut.ready[value] <= done for value in step.reads)

    for step in cut.program.steps:
        if step in sinks:
            sinks.remove(step)
        elif cut.wide.isdisjoint(step.writes):
            if isinstance(step, pg.Extern) and step.mutates and sinks:
                return None
            if is_ready(step):
                editor.steps.append(step)
            elif _can_wait(step, cut.program):
                waiting.append(step)
            else:
                return None
        while done < cut.pass_count and all(cut.passes[sink] > done for sink in sinks):
            own = [sink for sink in cut.sinks if cut.passes[sink] == done]
            if own := [sink for sink in own if needed is None or any(value in needed for value in sink.writes)]:
                write_loop(editor, storage, cut, done, own, rows)
            done += 1
            editor.steps += filter(is_ready, waiting)
            waiting = [each for each in waiting if not is_ready(each)]
    return remove_dead_steps(replace(editor.result(), storage=storage))


def _can_wait(step: pg.Step, program: pg.Program) -> bool:
    """Steps on the host keep their order, and an input is not overwritten before its last reader has run."""
    is_update = any(program.root(value) in program.inputs for value in step.writes)
    return accesses_of(step) is not None and not is_update
