"""Scheduling: a Program becomes a Plan. It decides what is stored, where, and by which kernel.

For example:

    t[i0, i1] = x[i0, i1] * 2                     y = allocate([64])
    y[i0]     = sum over i1 < 8 of t[i0, i1]      launch kernel0(x, y)    # y[i0] = fold sum(x[8*i0 + i1] * 2)
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from refcompiler.backends.device import Targets
from refcompiler.collectives.overlap import overlap_collectives
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.loops import LOOP
from refcompiler.ir.memory import plan_memory
from refcompiler.ir.plan import Plan
from refcompiler.ir.program import Boundary, Extern, Program
from refcompiler.ir.verify import verify_program
from refcompiler.options import Options
from refcompiler.schedule.activations import round_activations
from refcompiler.schedule.depthwise import take_depthwise
from refcompiler.schedule.dropout import draw_masks_first
from refcompiler.schedule.freeze import frozen_values, hoist_frozen
from refcompiler.schedule.fuse import Refusal, fuse
from refcompiler.schedule.grouped import select_grouped_products
from refcompiler.schedule.horizontal import fuse_horizontally
from refcompiler.schedule.host_plan import make_plan
from refcompiler.schedule.in_place import accumulate_in_place, update_in_place
from refcompiler.schedule.inline import inline
from refcompiler.schedule.layout import choose_layouts
from refcompiler.schedule.loop_calls import boundary_of_body
from refcompiler.schedule.one_pass import fold_in_one_pass
from refcompiler.schedule.operands import settle_operands
from refcompiler.schedule.padding import pad_library_products
from refcompiler.schedule.permutations import gather_permuted_rows
from refcompiler.schedule.reductions import collapse_one_hot_sums, unroll_windows
from refcompiler.schedule.select import select_products
from refcompiler.schedule.short_runs import lengthen_short_runs
from refcompiler.schedule.simplify import remove_dead_steps, share_common_steps
from refcompiler.schedule.splitting import split_long_reductions
from refcompiler.schedule.steering import UNSTEERED, Steering
from refcompiler.schedule.wide.chunks import cut_into_chunks, stored_sizes
from refcompiler.schedule.wide.regions import wide_regions
from refcompiler.schedule.wide.simplify import simplify_wide_steps
from refcompiler.schedule.windows import settle_windows


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    programs: tuple[Program, ...]  # the graph's and then its bodies', as they were when fusion began
    refusals: tuple[Refusal, ...]
    moved_outputs: tuple[int, ...]  # the saved values that were made channels-last


def schedule(
    program: Program, targets: Targets, options: Options, boundary: Boundary, steering: Steering = UNSTEERED
) -> Schedule:
    return _schedule(program, targets, options, boundary, steering, {})


def _schedule(
    program: Program,
    targets: Targets,
    options: Options,
    boundary: Boundary,
    steering: Steering,
    names: dict[tuple[str, Kernel], str],
) -> Schedule:
    """`names` are the kernels so far, by device type and structure, which a graph shares with its bodies."""
    program = remove_dead_steps(share_common_steps(unroll_windows(program)))
    if not boundary.is_chunk:
        program = simplify_wide_steps(program, targets)
        if wide_regions(program, targets):
            # Whether kernels keep a wide matrix to themselves shows only once they have been fused.
            tried = dict(names)
            trial = _schedule_steps(program, targets, options, boundary, UNSTEERED, tried)
            whole, program = program, cut_into_chunks(program, targets, stored_sizes(trial.plan, program), steering)
            if program is whole and not steering:
                names |= tried
                return trial
    return _schedule_steps(program, targets, options, boundary, steering, names)


def _schedule_steps(
    program: Program,
    targets: Targets,
    options: Options,
    boundary: Boundary,
    steering: Steering,
    names: dict[tuple[str, Kernel], str],
) -> Schedule:
    program, pins = select_products(program, targets, options.autotune, boundary, steering)
    program = select_grouped_products(program, targets, options.autotune, boundary, steering)
    program = draw_masks_first(pad_library_products(program, targets, boundary.tf32))
    program = update_in_place(accumulate_in_place(gather_permuted_rows(program)))
    for _ in range(2 if options.inlining else 0):  # a value's several readers may turn out to be parts of one
        program = collapse_one_hot_sums(inline(program, options.numerics == "fast", pins, steering))
    program, moved_outputs = choose_layouts(
        program, targets, pins.channels_last, boundary.first_saved, boundary.moved_inputs
    )
    frozen = frozen_values(program, boundary.weights)
    program = settle_windows(settle_operands(program, targets, frozen), frozen)
    program = round_activations(program, targets) if options.numerics == "fast" else program
    program = take_depthwise(program, targets, options.inlining)
    program = lengthen_short_runs(program, targets)
    program = hoist_frozen(program, boundary.weights)
    program = split_long_reductions(fold_in_one_pass(program, targets, options.inlining), targets, steering)
    verify_program(program, "schedule")
    groups, refusals = fuse(
        program, targets, options.extensions.fusion_policy if options.fusion else _no_fusion, steering
    )
    bodies: list[Schedule] = []

    def schedule_body(body: Program, call: Extern) -> Plan:
        usual = Boundary(checks_inputs=True, tf32=boundary.tf32)
        within = boundary_of_body(call, targets, boundary.tf32) if call.op == LOOP else usual
        bodies.append(_schedule(body, targets, options, within, steering, names))
        return bodies[-1].plan

    plan = make_plan(program, targets, groups, names, schedule_body, boundary.checks_inputs)
    plan = overlap_collectives(plan, program.hints, options)
    plan = fuse_horizontally(plan, program, targets, names) if options.fusion else plan
    return Schedule(
        plan_memory(replace(plan, reuses_memory=options.buffer_reuse)),
        (program, *(each for body in bodies for each in body.programs)),
        (*refusals, *(each for body in bodies for each in body.refusals)),
        tuple(moved_outputs),
    )


def _no_fusion(*_: object) -> str:
    return "fusion is switched off"
