"""Scheduling: a Program becomes a Plan. It decides what is stored, where, and by which kernel.

For example:

    t[i0, i1] = x[i0, i1] * 2                     y = allocate([64])
    y[i0]     = sum over i1 < 8 of t[i0, i1]      launch kernel0(x, y)    # y[i0] = fold sum(x[8*i0 + i1] * 2)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from refcompiler.backends.device import Targets
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.memory import plan_memory
from refcompiler.ir.plan import Plan
from refcompiler.ir.program import Program
from refcompiler.ir.verify import verify_program
from refcompiler.options import Options
from refcompiler.schedule.freeze import frozen_values, hoist_frozen
from refcompiler.schedule.fuse import Refusal, fuse
from refcompiler.schedule.host_plan import make_plan
from refcompiler.schedule.in_place import accumulate_in_place, update_in_place
from refcompiler.schedule.inline import inline
from refcompiler.schedule.layout import choose_layouts
from refcompiler.schedule.products import generate_products
from refcompiler.schedule.reductions import collapse_one_hot_sums, split_long_reductions, unroll_windows
from refcompiler.schedule.simplify import remove_dead_steps, share_common_steps


@dataclass
class Schedule:
    """What scheduling a graph gave, beside its plan. The bodies of higher-order ops add to it too."""

    programs: list[Program] = field(default_factory=list)  # as they were when fusion began
    refusals: list[Refusal] = field(default_factory=list)
    kernel_names: dict[tuple[str, Kernel], str] = field(default_factory=dict)  # by device type and structure


@dataclass
class Handover:
    """What scheduling is told about a graph's inputs and outputs, and what it tells the graph that follows."""

    weights: Sequence[int] = ()  # the inputs to freeze
    first_saved: int | None = None  # the forward's outputs from this one on are saved, so their layout is free
    moved_outputs: Sequence[int] = ()  # those that scheduling then made channels-last
    moved_inputs: Sequence[int] = ()  # the same values, as the backward's inputs
    # Dynamo's guards vouch for the strides of a forward's inputs. Hooks may have changed those of a backward's.
    checks_inputs: bool = False


def schedule(
    program: Program,
    targets: Targets,
    options: Options,
    record: Schedule | None = None,
    handover: Handover | None = None,
) -> Plan:
    record, handover = record or Schedule(), handover or Handover()
    program = unroll_windows(program)
    program = remove_dead_steps(share_common_steps(program))
    program = update_in_place(accumulate_in_place(program))
    for _ in range(2 if options.inlining else 0):  # a value's several readers may turn out to be parts of one
        program = collapse_one_hot_sums(inline(program, keep_wide=options.numerics == "fast"))
    program, handover.moved_outputs = choose_layouts(program, targets, handover.first_saved, handover.moved_inputs)
    program = generate_products(program, targets, options.autotune, frozen_values(program, handover.weights))
    program = hoist_frozen(program, handover.weights)
    program = split_long_reductions(program, targets)
    verify_program(program, "schedule")
    groups, refusals = fuse(program, targets, options.extensions.fusion_policy if options.fusion else _no_fusion)
    record.programs.append(program)
    record.refusals += refusals

    def schedule_body(body: Program) -> Plan:
        return schedule(body, targets, options, record, Handover(checks_inputs=True))

    plan = make_plan(program, groups, record.kernel_names, schedule_body, handover.checks_inputs)
    return plan_memory(replace(plan, reuses_memory=options.buffer_reuse))


def _no_fusion(*_: object) -> str:
    return "fusion is switched off"
