"""Chooses a kernel's configuration for the CPU, and puts the alternatives before the schedule policy."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from refcompiler.backends.c import across, matrix_tiling, prefetch, scatter
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.lanes import Vectorized, has_wide_lanes
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.vectors import accumulators_for, cost, work_of
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Index
from refcompiler.ir.tile.config import Choose, take_defaults


class Machine(NamedTuple):
    vector_bytes: int
    instruction_sets: frozenset[str] = frozenset()
    threads: int = 1


def configure(kernel: kn.Kernel, machine: Machine, choose: Choose = take_defaults) -> CpuConfig:
    if kernel.dots:
        config, tasks = matrix_tiling.tile(kernel, *machine, choose)
    else:
        config, tasks = _for_loops(kernel, machine, choose)
    # Processors with 64-byte vectors follow plain streams by themselves. There, a prefetch for each vector cost 15%.
    pays = machine.vector_bytes < 64 or not prefetch.only_streams(kernel)
    is_ahead = not prefetch.has_large_buffers(kernel) or choose("prefetch", pays, [not pays])
    config = replace(config, prefetch=is_ahead, grain=_grain(kernel, config.work, tasks, machine.threads, choose))
    long_rows = config.for_long_rows and replace(config.for_long_rows, prefetch=is_ahead, grain=config.grain)
    return replace(config, for_long_rows=long_rows)


def config_of(kernel: kn.Kernel, machine: Machine) -> CpuConfig:
    """The one that a policy chose, or else the default."""
    return kernel.config if isinstance(kernel.config, CpuConfig) else configure(kernel, machine)


def _grain(kernel: kn.Kernel, work: Index, tasks: Index, threads: int, choose: Choose) -> int:
    """The work for which a thread is woken. It is chosen as the count of threads at the sizes that were traced."""
    work, most = (ix.estimate(x, kernel.hints) for x in (work, tasks))
    most = min(most, work, threads)
    usual = max(min(work // TUNING.grain, most), 1)
    chosen = choose("threads", usual, [*(2**k for k in range(most.bit_length())), max(most, 1)])
    return TUNING.grain if chosen == usual else work // chosen


# Kernels with no matrix product


def vectorized(kernel: kn.Kernel, lanes: int, across_rows: bool) -> tuple[Vectorized, Index]:
    """The kernel as its writer takes it, and a size that is negative for the calls whose rows are too long for that."""
    if scatter.moves_rows(kernel):
        return scatter.by_rows(kernel, lanes), 0
    if not across_rows:
        return Vectorized(kernel, lanes), 0
    found = across.across_rows(kernel, lanes) or across.Across(across.candidates(kernel)[0])
    return Vectorized(found.kernel, lanes), found.slack


def _prefers_across_rows(kernel: kn.Kernel, lanes: int) -> bool:
    if scatter.moves_rows(kernel) or across.across_rows(kernel, lanes) is None:
        return False
    return not (Vectorized(kernel, lanes).transposed and ix.estimate(kernel.outer[-1], kernel.hints) >= lanes)


def _for_loops(kernel: kn.Kernel, machine: Machine, choose: Choose) -> tuple[CpuConfig, Index]:
    def plans(lanes: int, across_rows: bool) -> list[Vectorized]:
        plan, slack = vectorized(kernel, lanes, across_rows)
        return [plan] if ix.proves_le(0, slack) else [plan, Vectorized(kernel, lanes)]

    def most_lanes(across_rows: bool) -> int:
        is_wide = any(has_wide_lanes(plan.kernel, plan.lane_of) for plan in plans(full, across_rows))
        return full // 2 if is_wide else full

    full = machine.vector_bytes // 4
    # Whether rows count as short depends on the lanes, and the lanes depend on what runs along them.
    usual = _prefers_across_rows(kernel, full)
    if (lanes := most_lanes(usual)) < full:
        usual = _prefers_across_rows(kernel, lanes)
    can_cross = not scatter.moves_rows(kernel) and bool(across.candidates(kernel))
    if (across_rows := choose("across_rows", usual, [False, can_cross])) != usual:
        lanes = most_lanes(across_rows)
    lanes = choose("vector", lanes, [full // 2])
    plan, *for_long_rows = plans(lanes, across_rows)
    config = replace(_loop_config(plan, choose), across_rows=across_rows)
    config = replace(config, for_long_rows=next((_loop_config(each, take_defaults) for each in for_long_rows), None))
    return config, ix.mul(*(axis.size for axis in plan.task_grid(config.stretch)))


def _loop_config(plan: Vectorized, choose: Choose) -> CpuConfig:
    kernel, stretch, unroll = plan.kernel, _stretch(plan, choose) if plan.lanes_are_rows else 0, {}
    for number, phase in enumerate(kernel.phases):
        if plan.runs_along(phase):
            unroll[number] = _copies(plan, number, phase.inner[-1], 8, choose)
        elif plan.lanes_are_rows and plan.is_pointwise and not number:
            unroll[number] = _copies(plan, number, kernel.outer[-1], stretch // plan.width, choose)
    return CpuConfig(lanes=plan.width, work=work_of(kernel), stretch=stretch, unroll=unroll)


def _stretch(plan: Vectorized, choose: Choose) -> int:
    kernel, width = plan.kernel, plan.width
    usual = TUNING.stretch // 4 if plan.transposed else TUNING.stretch
    if not plan.is_pointwise:
        longest = max(ix.estimate(ix.mul(*phase.inner), kernel.hints) for phase in kernel.phases)
        usual = width * max(min(TUNING.lane_elements // max(longest, 1), 4 if kernel.accumulated else 32), 1)
    limit = ix.estimate(kernel.outer[-1], kernel.hints)
    if kernel.accumulated:  # a longer task would add more terms to a partial sum before that is moved to safety
        limit = min(limit, usual)
    sizes = [width * 4**k for k in range(6)]
    return choose("tile", usual, (n for n in sizes if n < limit or (usual < limit and n < 4 * limit)))


def _copies(plan: Vectorized, number: int, extent: Index, most: int, choose: Choose) -> int:
    phase, vectors = plan.kernel.phases[number], ix.estimate(extent, plan.kernel.hints) // plan.width
    folds = any(isinstance(s, kn.Fold) or (isinstance(s, kn.Accumulate) and s.address == 0) for s in phase.statements)
    usual = accumulators_for(cost(phase), vectors) if folds else 1
    others = (n for n in (1, 2, 4, 8) if n <= min(vectors, most) and not plan.transposed)
    return choose("unroll", min(usual, most), others, number)
