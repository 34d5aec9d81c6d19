"""Cuts a plan into regions that a device graph can hold, and the host work between them.

kernel0(x, a)                  a, b = region0(x)
kernel1(a, b)                  n = b.item()            # outside: it waits for the device
n = b.item()           ->      y = region1(a, n)
kernel2(a, y, n)
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.evaluate import find_operator
from refcompiler.ir.loops import LOOP
from refcompiler.ir.memory import plan_memory, without_memory_plan

# Parts of the names of ATen ops that may read from the device, to check a status or size a buffer, and have no tag.
# They may do so past the dispatcher. Any other op that reads is found out when it first runs.
_WAITING = ["linalg", "cholesky", "triangular_solve", ".lu_", "geqrf", "ormqr", "ctc_loss", "histc", "_rnn", "sparse"]
_WAITING += ["embedding_bag", "embedding_renorm", "segment_reduce", "nested", "_print", "_assert", "_fft_"]
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}

# Makes a list of a region's arguments. The caller can then let go of them, and the region may be their last holder.
PACK = pg.Operator("graph.pack")


@dataclass(frozen=True, eq=False)
class Region:
    """A run of work on one device. Its plan takes tensors and then numbers, and returns all that is used after it."""

    plan: pl.Plan
    device: torch.device
    tensor_count: int
    written: frozenset[int]  # the positions of the inputs that it writes to
    symbolic: bool  # whether the layout of its inputs can change between calls

    @property
    def op(self) -> pg.Operator:
        return pg.Operator(f"graph.{self.plan.name}")


@dataclass(frozen=True)
class Outside:
    what: str
    reason: str
    origins: tuple[pg.Origin, ...] = ()


@dataclass
class Split:
    plan: pl.Plan  # calls each region by its `op`
    regions: list[Region] = field(default_factory=list)
    outside: list[Outside] = field(default_factory=list)


def split(plan: pl.Plan, has_graphs: Callable[[torch.device], bool], waiting: Collection[str] = ()) -> Split:
    """`waiting` has the ops that have been seen to wait for the device."""
    result = Split(plan)

    def obstacle(i: pl.Instruction, following: pl.Instruction | None) -> Outside | None:
        if isinstance(i, pl.Call) and i.op.path in waiting:
            return Outside(i.op.path, "it waits for the device", i.origins)
        return _obstacle(i, following, has_graphs)

    def cut(plan: pl.Plan) -> pl.Plan:
        runs = list(_runs(without_memory_plan(plan), obstacle, result.outside))
        needed = set(pl.uses(plan.outputs))
        symbolic = any(map(ix.is_symbol, plan.inputs)) or any(isinstance(i, pg.Bind) for i in plan.instructions)
        instructions: list[pl.Instruction] = []
        number = sum(isinstance(run, list) for run in runs)
        for run in reversed(runs):
            if isinstance(run, list):
                number -= 1
                region = _region(plan, f"{plan.name}_region{number}", run, needed, symbolic)
                result.regions.insert(0, region)
                run, call = _calls_of(region)
                instructions.append(call)
            elif isinstance(run, pl.Call) and run.bodies and not _is_counted(run):
                run = run.with_each_body(cut)
            needed.update(pl.reads(run))
            instructions.append(run)
        return plan_memory(replace(plan, instructions=tuple(reversed(instructions))))

    result.plan = cut(plan)
    return result


def with_given(plan: pl.Plan, given: Collection[str]) -> pl.Plan:
    """The plan, taking as further inputs some tensors that it would allocate."""
    kept = tuple(i for i in without_memory_plan(plan) if not (isinstance(i, pl.Allocate) and i.tensor in given))
    return plan_memory(replace(plan, inputs=(*plan.inputs, *given), instructions=kept))


def _runs(
    instructions: Sequence[pl.Instruction], obstacle_to: Callable[..., Outside | None], outside: list[Outside]
) -> Iterator[pl.Instruction | list[pl.Instruction]]:
    """Each region as a list, among the instructions that stay outside."""
    run: list[pl.Instruction] = []
    touched: set[Any] = set()
    allocations: list[pl.Allocate] = []  # they go wherever the instruction that follows them goes
    device = None
    for i, following in itertools.pairwise([*instructions, None]):
        assert i is not None
        if isinstance(i, pl.Allocate):
            allocations.append(i)
            continue
        if isinstance(i, pl.Conform) and any(i.tensor in pl.defines(earlier) for earlier in run):
            run.append(i)
            continue
        obstacle = obstacle_to(i, following)
        where = _device_of(i) if isinstance(i, pl.Launch | pl.Call) and not obstacle else None
        if where is not None:
            closes = where != device
        else:
            # Host work that does not depend on the open region moves ahead of it, and so does not cut it in two.
            needs = {*pl.reads(i), *(name for allocation in allocations for name in pl.reads(allocation))}
            closes = isinstance(i, pl.Call) or not touched.isdisjoint(needs)
        if run and (closes or any(not touched.isdisjoint(pl.reads(a)) for a in allocations if a.device != where)):
            yield run
            run, touched = [], set()
        yield from (allocation for allocation in allocations if allocation.device != where)
        if where is None:
            outside += [obstacle] if obstacle else []
            yield i
        else:
            device = where
            run += [*(allocation for allocation in allocations if allocation.device == where), i]
            # A library call may write to what it is given, and kernels are treated alike.
            touched.update(pl.tensors_of(i), pl.defines(i), (allocation.tensor for allocation in allocations))
        allocations = []
    yield from [run] if run else []
    yield from allocations


def _device_of(i: pl.Launch | pl.Call) -> torch.device:
    return i.device if isinstance(i, pl.Launch) else i.devices[0]


def _obstacle(
    i: pl.Instruction, following: pl.Instruction | None, has_graphs: Callable[[torch.device], bool]
) -> Outside | None:
    """Why work must stay outside. Arithmetic on sizes stays there too, and is not worth a mention."""
    if isinstance(i, pl.Launch) and not has_graphs(i.device):
        return Outside(i.kernel, f"it runs on {i.device.type}", i.origins)
    if isinstance(i, pg.Bind) and ".item()" in i.formula:
        return Outside(i.formula.format(*(getattr(x, "tensor", x) for x in i.operands)), "the host reads a tensor")
    if isinstance(i, pl.Call) and (reason := _why_not_recorded(i, following, has_graphs)):
        return Outside(i.op.path, reason, i.origins)
    return None


def _is_counted(call: pl.Call) -> bool:
    return call.op == LOOP and "condition" not in call.kwargs


def _why_not_recorded(
    call: pl.Call, following: pl.Instruction | None, has_graphs: Callable[[torch.device], bool]
) -> str | None:
    if _is_counted(call):  # how often it runs follows from sizes alone, so all its iterations are recorded
        work = itertools.pairwise([*call.bodies[0].instructions, None])
        obstacles = (_obstacle(i, after, has_graphs) for i, after in work if i)
        return next((f"in its body, {obstacle.reason}" for obstacle in obstacles if obstacle), None)
    if call.bodies:
        return "the host runs control flow; its bodies have regions of their own"
    if len(call.devices) != 1:
        return "it moves data between devices" if call.devices else "it is host work"
    if not has_graphs(call.devices[0]):
        return f"it runs on {call.devices[0].type}"
    if call.op.path == internals.op_path(internals.USER_KERNEL):
        return None
    if not call.op.path.startswith("aten."):
        return "an op from outside ATen may do host work, which a replay would skip"
    if isinstance(following, pg.Bind) and set(pl.reads(following)) & set(pl.tensors_of(call)) & set(pl.defines(call)):
        return "the size of its result depends on data"
    op = find_operator(call.op.path)
    if _WAITING_TAGS.intersection(getattr(op, "tags", ())) or any(part in call.op.path for part in _WAITING):
        return "it may wait for the device"
    if call.aliases:
        return "its result shares memory with an argument, or is not a dense tensor"
    if any(isinstance(leaf, pg.Constant) for leaf in pg.flat(call.arguments)):
        return "it takes a Python object, such as a generator"
    if "efficient_attention" in call.op.path and internals.argument(op, "dropout_p", call.args, call.kwargs):
        return "it keeps its dropout seed on the device only when recorded, so forward and backward could disagree"
    return None


def _region(plan: pl.Plan, name: str, run: list[pl.Instruction], needed: set[Any], symbolic: bool) -> Region:
    defined = dict.fromkeys(x for i in run for x in pl.defines(i))
    taken = dict.fromkeys(x for i in run for x in pl.reads(i) if x not in defined)
    tensors, numbers = [x for x in taken if isinstance(x, str)], [x for x in taken if not isinstance(x, str)]
    outputs = tuple(pl.View(x) if isinstance(x, str) else x for x in defined if x in needed)
    written = frozenset(x for i in run for x in plan.writes(i) if x in taken)
    own = pl.Plan(name, (*tensors, *numbers), tuple(run), outputs, plan.kernels, {}, written, plan.reuses_memory)
    device = next(_device_of(i) for i in run if isinstance(i, pl.Launch | pl.Call))
    positions = frozenset(k for k, x in enumerate(tensors) if x in written)
    return Region(plan_memory(own), device, len(tensors), positions, symbolic)


def _calls_of(region: Region) -> tuple[pl.Call, pl.Call]:
    args = tuple(pl.View(x) if isinstance(x, str) else x for x in region.plan.inputs)
    results = [x.tensor if isinstance(x, pl.View) else x for x in region.plan.outputs]
    # Marked as aliasing, so that the memory planner hands on nothing that a recording has the address of.
    pack = pl.Call(PACK, args, {}, f"_{region.plan.name}", "a device graph", (region.device,), (), aliases=True)
    return pack, replace(pack, op=region.op, args=(pl.View(pack.results),), results=results)
