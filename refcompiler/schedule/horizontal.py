"""Horizontal fusion: gives independent pointwise kernels one launch, as for an optimizer's many small tensors.

    launch kernel0(a); launch kernel1(a, x); launch kernel0(b); launch kernel2(b, y)
        ->      launch fused0(a, b); launch fused1(a, x, b, y)

Only launches that follow one another are regrouped, so no result waits in memory across other work.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.schedule.in_place import shared_storage

_MOST_NODES = 2500  # in one group, so that it builds in a few seconds
_MOST_FLATTENED = 1 << 20  # elements; more take longer than the launch that would be saved


@dataclass
class _Fused:
    launches: list[pl.Launch] = field(default_factory=list)
    allocations: list[pl.Instruction] = field(default_factory=list)
    touched: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    nodes: int = 0


def fuse_horizontally(
    plan: pl.Plan, program: pg.Program, targets: Targets, names: dict[tuple[str, kn.Kernel], str]
) -> pl.Plan:
    views = {view.name: {root.name for root in roots} for view, roots in shared_storage(program).items()}
    kernels, done = dict(plan.kernels), list[pl.Instruction]()
    groups: list[_Fused] = []
    allocations: list[pl.Instruction] = []

    def finish() -> Iterator[pl.Instruction]:
        for group in groups:
            yield from group.allocations
            yield _joined(group.launches, kernels, names) if len(group.launches) > 1 else group.launches[0]
        yield from allocations
        groups.clear()
        allocations.clear()

    for instruction in plan.instructions:
        if isinstance(instruction, pl.Allocate):
            allocations.append(instruction)
        elif isinstance(instruction, pl.Launch) and (most := _most_tensors(instruction, kernels, targets)):
            _place(instruction, plan, groups, views, most).allocations += allocations
            allocations.clear()
        else:
            done += [*finish(), instruction]
    done += finish()
    used = [instruction.kernel for instruction in done if isinstance(instruction, pl.Launch)]
    return replace(plan, instructions=tuple(done), kernels={name: kernels[name] for name in used})


def _most_tensors(launch: pl.Launch, kernels: Mapping[str, kn.Kernel], targets: Targets) -> int:
    """0 if the launch must stay alone."""
    kernel, device = kernels[launch.kernel], targets(launch.device)
    if device is None or len(kernel.phases) != 1 or kernel.phases[0].inner:
        return 0
    is_plain = all(isinstance(statement, kn.Let | kn.Store) for statement in kernel.statements)
    most = device.capabilities.most_horizontal_tensors
    return most if most and is_plain and not kernel.can_fault and not _needs_tiles(kernel) else 0


def _needs_tiles(kernel: kn.Kernel) -> bool:
    """A fused kernel takes each member's axes flattened. That is slower for one with several, if it is large or if
    an access jumps along the fastest axis."""
    if len(kernel.outer) > 1 and ix.estimate(ix.mul(*kernel.outer), kernel.hints) > _MOST_FLATTENED:
        return True
    addresses = [node.at[0] for node in kernel.nodes if isinstance(node, ex.Load)]
    addresses += [statement.address for statement in kernel.statements if isinstance(statement, kn.Store)]
    rank = len(kernel.outer)
    return rank > 1 and any(ix.stride_of(address, ix.axis(rank - 1)) not in (0, 1, -1) for address in addresses)


def _place(launch: pl.Launch, plan: pl.Plan, groups: list[_Fused], views: Mapping[str, set[str]], most: int) -> _Fused:
    """Puts a launch into the first group that has room, after all those that it depends on."""
    touched = set(launch.tensors).union(*(views.get(name, ()) for name in launch.tensors))
    kernel, written = plan.kernels[launch.kernel], set(plan.writes(launch))
    needed = (k for k, other in enumerate(groups, 1) if other.written & touched or other.touched & written)
    for group in [*groups[max(needed, default=0) :], _Fused()]:
        if not group.launches:
            groups.append(group)
            break
        fits = len(group.touched | touched) <= most and group.nodes + len(kernel.nodes) <= _MOST_NODES
        if fits and group.launches[0].device == launch.device:
            break
    group.launches.append(launch)
    group.touched |= touched
    group.written |= written
    group.nodes += len(kernel.nodes)
    return group


def _joined(
    launches: Sequence[pl.Launch], kernels: dict[str, kn.Kernel], names: dict[tuple[str, kn.Kernel], str]
) -> pl.Launch:
    buffers: dict[str, ex.Value] = {}
    phases, members = [], [kernels[launch.kernel] for launch in launches]
    for launch, kernel in zip(launches, members, strict=True):
        renamed = {}
        for tensor, old in zip(launch.tensors, kernel.buffers, strict=True):
            name = f"{'out' if old in kernel.written else 'in'}{len(buffers)}"
            renamed[old] = buffers.setdefault(tensor, ex.Value(name, old.dtype, old.shape, old.device))
        rewrite = ex.Rewriter({}, kernel.outer, lambda value, at, renamed=renamed: ex.Load(renamed[value], at))  # type: ignore[misc]
        phases.append(kn.Phase(kernel.outer, tuple(kn.rewritten(s, rewrite, renamed) for s in kernel.statements)))
    scalars = tuple(sorted({symbol for kernel in members for symbol in kernel.scalars}, key=str))
    hints = {symbol: hint for kernel in members for symbol, hint in kernel.hints.items()}
    kernel = kn.Kernel(tuple(buffers.values()), scalars, (), (), tuple(phases), hints, is_horizontal=True)
    device, ops = launches[0].device, launches[0].kernel.partition("_")[2]
    name = names.setdefault((device.type, kernel), f"kernel{len(names)}_{ops}_many")
    kernels[name] = kernel
    origins = tuple(dict.fromkeys(origin for launch in launches for origin in launch.origins))
    return pl.Launch(name, tuple(buffers), scalars, device, origins)
