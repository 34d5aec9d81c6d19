"""Puts the choices of the scheduler and of the emitters before a policy. Every option gives the same answer.

The scheduler asks as it goes. A device asks while it works out a kernel's `TileConfig`, before it emits anything.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from refcompiler.backends.device import Device, KernelSource
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir import program as pg
from refcompiler.ir.errors import blaming
from refcompiler.ir.ops import OPS
from refcompiler.ir.printer import format_kernel

T = TypeVar("T")

_MOST_PERMUTED = 3  # axes; of more, the one that is innermost is chosen


@dataclass(frozen=True)
class Choice:
    """One decision, and the work that it is about. Symbolic sizes count as they were traced."""

    kind: str
    options: tuple[Any, ...]  # the default comes first
    device: str
    ops: tuple[str, ...]  # such as "aten.tanh.default", those that were inlined too
    shape: tuple[int, ...]  # the extents of the independent loops, outermost first
    inner: tuple[int, ...]  # and of those within them, which reduce, scan or pass along a row
    dtype: torch.dtype  # of its largest tensor
    reads: int  # bytes
    writes: int
    cost: int  # of the arithmetic for one element, in additions
    repeats: float = 1.0  # for "inline", how often each element would then be computed
    phase: int | None = None  # for a choice about one of a kernel's inner loops, its number
    loops: str = field(default="", repr=False)  # the kernel as text, once there is one


Policy = Callable[[Choice], Any]


class Decision(NamedTuple):
    choice: Choice
    pick: Any
    origins: tuple[pg.Origin, ...]
    kernel: str | None = None  # None if it was made before there were kernels


def take_default(choice: Choice) -> Any:
    return choice.options[0]


class Steering:
    """The policy of one graph, and what it has decided. With none it is false, and takes each default unseen."""

    def __init__(self, policy: Policy | None = None) -> None:
        self.policy = policy
        self.decisions: list[Decision] = []
        self.emitted: dict[str, kn.Kernel] = {}  # each with its loop order and its configuration
        self._answers: dict[Choice, Any] = {}

    def __bool__(self) -> bool:
        return self.policy is not None

    def _ask(self, choice: Choice) -> Any:
        """Equal choices get one answer, so that repeated layers go on sharing their kernels."""
        assert self.policy is not None
        if choice not in self._answers:
            with blaming("schedule policy", self.policy):
                if (answer := self.policy(choice)) not in choice.options:
                    raise ValueError(f"it returned {answer!r} for {choice.kind!r}, whose options are {choice.options}")
            self._answers[choice] = choice.options[choice.options.index(answer)]
        return self._answers[choice]

    def choose(
        self, kind: str, options: Sequence[T], steps: Sequence[pg.Loop], program: pg.Program, repeats: float = 1.0
    ) -> T:
        """For the scheduler: one of the options for some steps."""
        if not self or len(options := tuple(dict.fromkeys(options))) == 1:
            return options[0]
        hints, origins = program.hints, tuple(dict.fromkeys(origin for step in steps for origin in step.origins))
        largest = max(steps, key=lambda step: (ix.estimate(ix.mul(*step.extents), hints), len(_inner_axes(step))))
        inner = _inner_axes(largest)
        shape = [extent for k, extent in enumerate(largest.extents) if k not in inner]
        writes = [value for step in steps for value in step.writes]
        reads = dict.fromkeys(value for step in steps for value in step.reads if value not in writes)
        exprs = [expr for step in steps for expr in step.exprs]
        facts = _facts(origins, shape, [largest.extents[k] for k in inner], list(reads), writes, exprs, hints)
        choice = Choice(kind, tuple(options), largest.device.type, *facts, repeats=repeats)
        self.decisions.append(Decision(choice, pick := self._ask(choice), origins))
        return pick

    def emit(self, device: Device, name: str, kernel: kn.Kernel, origins: Sequence[pg.Origin]) -> KernelSource:
        if not self:
            return device.emit(name, kernel)
        loops, origins = format_kernel(kernel), tuple(origins)

        def describe(kernel: kn.Kernel, kind: str, phase: int | None, options: tuple[Any, ...]) -> Choice:
            phases = kernel.phases if phase is None else [kernel.phases[phase]]
            inner = max((each.inner for each in phases), key=lambda x: ix.estimate(ix.mul(*x), kernel.hints))
            reads, writes = ([x for x in kernel.buffers if x in used] for used in (kernel.read, kernel.written))
            exprs = [expr for each in phases for expr in each.exprs]
            facts = _facts(origins, kernel.outer, inner, reads, writes, exprs, kernel.hints)
            return Choice(kind, options, device.name, *facts, phase=phase, loops=loops)

        taken: dict[Choice, Any] = {}
        for phase, rank in _reorderable(kernel):
            choice = describe(kernel, "loop_order", phase, _orders(rank))
            taken[choice] = self._ask(choice)
            kernel = _reordered(kernel, phase, taken[choice])

        def choose(kind: str, default: T, others: Iterable[T], phase: int | None = None) -> T:
            if len(options := tuple(dict.fromkeys([default, *others]))) == 1:
                return default
            choice = describe(kernel, kind, phase, options)
            taken[choice] = self._ask(choice)
            return taken[choice]

        kernel = replace(kernel, config=device.configure(kernel, choose))
        self.decisions += [Decision(*each, origins, name) for each in taken.items()]
        self.emitted[name] = kernel
        return device.emit(name, kernel)


UNSTEERED = Steering()


def _inner_axes(step: pg.Loop) -> range:
    if isinstance(step, pg.Scan):
        return range(step.dim, step.dim + 1)
    return range(len(step.extents) - len(getattr(step, "reduced", ())), len(step.extents))


def _facts(
    origins: Iterable[pg.Origin],
    shape: Iterable[ix.Index],
    inner: Iterable[ix.Index],
    reads: Sequence[ex.Value],
    writes: Sequence[ex.Value],
    exprs: Iterable[ex.Expr],
    hints: Mapping[ix.Symbol, int],
) -> tuple[tuple[str, ...], tuple[int, ...], tuple[int, ...], torch.dtype, int, int, int]:
    def nbytes(value: ex.Value) -> int:
        return ix.estimate(value.numel, hints) * value.dtype.itemsize

    return (
        tuple(origin.op for origin in origins),
        tuple(ix.estimate(extent, hints) for extent in shape),
        tuple(ix.estimate(extent, hints) for extent in inner),
        max([*reads, *writes], key=nbytes).dtype,
        sum(map(nbytes, reads)),
        sum(map(nbytes, writes)),
        sum(OPS[node.name].cost for node in ex.walk(exprs) if isinstance(node, ex.Op)),
    )


# Loop order


def _reorderable(kernel: kn.Kernel) -> list[tuple[int | None, int]]:
    """The outer loops, and the first phase with each set of inner ones, with how many there are.

    Rows are independent and a fold takes its terms in any order. A scatter's updates keep theirs, and a product's
    columns stay where they are.
    """
    if kernel.dots:
        return []
    firsts = {phase.inner: k for k, phase in reversed(list(enumerate(kernel.phases)))}
    is_scatter = any(isinstance(statement, kn.Update) for statement in kernel.statements)
    nests = [(None, kernel.outer), *([] if is_scatter else sorted((k, inner) for inner, k in firsts.items()))]
    return [(phase, len(extents)) for phase, extents in nests if len(extents) > 1]


def _orders(rank: int) -> tuple[tuple[int, ...], ...]:
    if rank <= _MOST_PERMUTED:
        return tuple(itertools.permutations(range(rank)))
    return tuple((*range(last), *range(last + 1, rank), last) for last in reversed(range(rank)))


def _reordered(kernel: kn.Kernel, phase: int | None, order: tuple[int, ...]) -> kn.Kernel:
    """Phases with the same inner loops move together, and so still read what they share in the same way."""
    if order == tuple(sorted(order)):
        return kernel
    first, old = (0, kernel.outer) if phase is None else (len(kernel.outer), kernel.phases[phase].inner)
    new = tuple(old[k] for k in order)
    renumbered = {ix.axis(first + k): ix.axis(first + place) for place, k in enumerate(order)}
    outer, phases = new if phase is None else kernel.outer, []
    for each in kernel.phases:
        if phase is None or each.inner == old:
            inner = each.inner if phase is None else new
            rewrite = ex.Rewriter(renumbered, outer + inner)
            each = kn.Phase(inner, tuple(kn.rewritten(statement, rewrite) for statement in each.statements))
        phases.append(each)
    return replace(kernel, outer=outer, phases=tuple(phases))
