"""Times a plan's launches and products on made-up data of the real sizes, beside others that could stand in."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import mmap
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from refcompiler.backends.device import Launcher
from refcompiler.backends.registry import HOST
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.ir import program as pg
from refcompiler.ir.kernel import Kernel, Update
from refcompiler.runtime import host
from refcompiler.schedule import Schedule

_PURE_CALLS = ("aten.mm", "aten.bmm", "aten.addmm", "aten.baddbmm", "aten.convolution", "aten.convolution_backward")
_MOST_BYTES = 64 << 20  # of the tensors that one piece of work takes turns with
_LEAST_MAPPED = 1 << 20  # bytes; the allocator keeps smaller blocks, and may hand larger ones back to the system
_PATTERN = 4099
_SAMPLE_SECONDS, _LONG_SECONDS = 5e-4, 5e-3
_ATTEMPTS, _MOST_WAITING = 5, 0.1
_MARGIN = 0.95  # a smaller gain is within what a kernel's neighbours do to its time


@dataclass
class Work:
    """The launches of one kernel, or equal library calls."""

    kernel: Kernel | None
    uses: list[Any] = field(default_factory=list)


def works_of(plan: pl.Plan) -> dict[Hashable, Work]:
    """What is computed once from frozen weights costs a call nothing, and is left out."""
    found: dict[Hashable, Work] = {}
    once = [i for i in plan.instructions if isinstance(i, pl.Call) and i.op == pg.ONCE]
    frozen = [part for call in once for body in call.bodies for part in body.with_bodies()]
    for part in (part for part in plan.with_bodies() if part not in frozen):
        for i in part.instructions:
            if isinstance(i, pl.Launch):
                found.setdefault(kernel := part.kernels[i.kernel], Work(kernel)).uses.append(i)
            elif isinstance(i, pl.Call) and not i.bodies:
                found.setdefault((i.op, *(origin.node for origin in i.origins[-1:])), Work(None)).uses.append(i)
    return found


def is_timeable(work: Work) -> bool:
    """Not if it runs elsewhere or has effects, nor if its sizes or the memory that it touches depend on the data."""
    use, kernel = work.uses[0], work.kernel
    if kernel is None:
        return use.op.path.rpartition(".")[0] in _PURE_CALLS and all(where.type == HOST for where in use.devices)
    if use.device.type != HOST or any(x.is_integer and not kernel.hints.get(x) for x in kernel.scalars):
        return False
    if kernel.dots and not kernel.is_product:  # it skips what a mask leaves out
        return all(buffer.dtype.is_floating_point for buffer in kernel.buffers)
    looping = [phase for phase in kernel.phases if phase.inner] or kernel.phases
    statements = [statement for phase in looping for statement in phase.statements]
    nodes = ex.walk(expr for statement in statements for expr in statement.exprs)
    addresses = [index for node in nodes for index in node.indices]
    return not ex.indirect_exprs([*addresses, *(s.address for s in statements if isinstance(s, Update))])


@dataclass(frozen=True)
class _Tensor:
    """A view of a row of memory, whose name is left out when calls are compared."""

    name: str = field(repr=False)
    dtype: torch.dtype
    length: int
    view: tuple[Any, ...]


class Runner(NamedTuple):
    run: Callable[[], object]
    uses: int  # how often the plan does it


class Memory:
    """Tensors by name. Each repeat of a layer has cold weights of its own, and the first one's temporaries."""

    def __init__(self) -> None:
        self.is_fresh = False  # whether a kernel's large results go to pages that were never touched
        self.serves_library = False  # whose results we could not place there
        self._rows: dict[tuple[str, torch.dtype, int], torch.Tensor] = {}
        self._pattern = torch.rand(_PATTERN, generator=torch.Generator(), dtype=torch.float32, device=HOST) + 0.25

    def _row(self, name: str, dtype: torch.dtype, length: int) -> torch.Tensor:
        """Floats are in every function's domain. Integers are 0, which is in range as an index."""
        if (name, dtype, length) not in self._rows:
            pattern = self._pattern * (dtype.is_floating_point or dtype == torch.bool)
            self._rows[name, dtype, length] = pattern.to(dtype).repeat(length // _PATTERN + 1)
        return self._rows[name, dtype, length]

    def launches(self, work: Work, plan: pl.Plan, launcher: Launcher) -> Runner:
        kernel = work.kernel
        assert kernel is not None
        lengths = [max(ix.estimate(buffer.numel, kernel.hints), 0) for buffer in kernel.buffers]
        scalars = [kernel.hints[x] if x.is_integer else 1.0 for x in kernel.scalars]
        size = sum(length * buffer.dtype.itemsize for length, buffer in zip(lengths, kernel.buffers, strict=True))
        allocated, temporaries, calls = _allocated(plan), _temporaries(plan), []
        first = work.uses[0].tensors
        results = [k for k, x in enumerate(kernel.buffers) if x not in kernel.read and first[k] in allocated]

        def launch(*tensors: torch.Tensor) -> None:
            if self.is_fresh:
                tensors = tuple(_untouched(x) if k in results else x for k, x in enumerate(tensors))
            launcher(*tensors, *scalars)

        for use in work.uses[: _MOST_BYTES // max(size, 1) + 1]:
            names = (first[k] if own in temporaries else own for k, own in enumerate(use.tensors))
            tensors = map(self._row, names, (buffer.dtype for buffer in kernel.buffers), lengths)
            calls.append(functools.partial(launch, *tensors))
        return _in_turn(calls, len(work.uses))

    def runners(
        self, works: Sequence[Work], scheduled: Schedule, launchers: Mapping[Kernel, Launcher]
    ) -> list[Runner] | None:
        """Library calls on tensors of the same layouts share one. None if a call is in the body of control flow."""
        program, runners = scheduled.programs[0], list[Runner]()
        values = {value.name: value for value in program.strides}

        def resolved(x: Any) -> Any:
            if not isinstance(x, pl.View):
                return ix.estimate(x, program.hints) if ix.is_symbolic(x) else x
            whole = values[x.tensor].shape, program.strides[values[x.tensor]]
            view = (*whole, 0) if x.shape is None else (x.shape, x.strides, x.offset)
            return _Tensor(x.tensor, values[x.tensor].dtype, *pg.map_tree(resolved, (ix.storage_extent(*whole), view)))

        alike: defaultdict[str, list[Any]] = defaultdict(list)
        for work in works:
            if work.kernel:
                runners.append(self.launches(work, scheduled.plan, launchers[work.kernel]))
            elif any(use not in scheduled.plan.instructions for use in work.uses):
                return None
            for use in () if work.kernel else work.uses:
                call = use.op.path, *pg.map_tree(resolved, use.arguments)
                alike[repr(call)].append(call)
        return [*(self._calls(calls, scheduled.plan) for calls in alike.values()), *runners]

    def _calls(self, uses: Sequence[Any], plan: pl.Plan) -> Runner:
        temporaries, calls, self.serves_library = _temporaries(plan), [], True
        firsts = [x for x in pg.flat(uses[0]) if isinstance(x, _Tensor)]
        size = sum(x.length * x.dtype.itemsize for x in firsts)
        for path, *arguments in uses[: _MOST_BYTES // max(size, 1) + 1]:
            own = (x for x in pg.flat(arguments) if isinstance(x, _Tensor))
            names = {
                x.name: first.name if x.name in temporaries else x.name for x, first in zip(own, firsts, strict=True)
            }

            def real(x: Any, names: Mapping[str, str] = names) -> Any:
                return self._row(names[x.name], x.dtype, x.length).as_strided(*x.view) if isinstance(x, _Tensor) else x

            args, kwargs = pg.map_tree(real, arguments)
            calls.append(functools.partial(host.operator(path), *args, **kwargs))
        return _in_turn(calls, len(uses))


def _untouched(like: torch.Tensor) -> torch.Tensor:
    if like.nbytes < _LEAST_MAPPED:
        return like
    return torch.frombuffer(mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE), dtype=like.dtype)


def _allocated(plan: pl.Plan) -> set[str]:
    return {i.tensor for i in plan.instructions if isinstance(i, pl.Allocate)}


def _temporaries(plan: pl.Plan) -> set[str]:
    return _allocated(plan).difference(pl.tensors_in(plan.outputs))


def _in_turn(calls: Sequence[Callable[[], object]], count: int) -> Runner:
    turns = itertools.cycle(calls)
    return Runner(lambda: next(turns)(), count)


class Contender:
    """Some work in the order that the plan does it, and the seconds that each sample of it would take there."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self._runners = runners
        self.samples: list[float] = []

    def _pass(self) -> tuple[float, float]:
        elapsed = weighted = 0.0
        for run, count in self._runners:
            start = time.perf_counter()
            run()
            taken = time.perf_counter() - start
            elapsed, weighted = elapsed + taken, weighted + taken * count
        return elapsed, weighted

    def sample(self) -> None:
        """The first pass only undoes what the last contender did to the caches, unless it is too long to feel that."""
        elapsed, weighted = self._pass()
        if elapsed < _LONG_SECONDS or not self.samples:
            repeats = math.ceil(_SAMPLE_SECONDS / max(elapsed, 1e-6))
            weighted = statistics.median(self._pass()[1] for _ in range(repeats))
        self.samples.append(weighted)


class Busy(Exception):
    """Other processes keep taking the cores. Timings would then favour one thread, and the cache would keep that."""


def _seconds_kept_waiting() -> float:
    """How long our threads have been ready and had no core. Only Linux tells."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            total += int(path.read_text().split()[1])
    return total / 1e9


def race(contenders: Sequence[Contender], rounds: int) -> None:
    """They take turns, forwards and backwards, so that drift falls on all alike."""
    for _ in range(_ATTEMPTS):
        start, waited = time.perf_counter(), _seconds_kept_waiting()
        for number in range(rounds):
            for contender in contenders[:: -1 if number % 2 else 1]:
                contender.sample()
        if _seconds_kept_waiting() - waited <= _MOST_WAITING * (time.perf_counter() - start):
            return
        for contender in contenders:
            del contender.samples[-rounds:]
    raise Busy


def _ratios(usual: Contender, other: Contender, rounds: int) -> list[float]:
    """Over the last rounds. A machine's speed drifts by more than most gains, so only neighbours are compared."""
    return [b / a for a, b in zip(usual.samples[-rounds:], other.samples[-rounds:], strict=True)]


def first_look(usual: Contender, others: Sequence[Contender]) -> list[int]:
    """The numbers of those that seem faster, best first. The slow ones drop out early."""
    ratio, done = dict.fromkeys(range(len(others)), 0.0), 0
    for rounds, bar in (2, 1.3), (3, 1.02), (6, (1 + _MARGIN) / 2):
        if ratio:
            race([usual, *(others[k] for k in ratio)], rounds)
        done += rounds
        ratio = {k: x for k in ratio if (x := statistics.median(_ratios(usual, others[k], done))) < bar}
    return sorted(ratio, key=ratio.__getitem__)


def second_look(usual: Contender, other: Contender, memory: Memory) -> bool:
    """Whether it wins by the margin on new samples, and in more rounds than chance would give once in 300 times.

    A real call may have to fault its results' pages in, which some orders of writing do badly. It must not lose then.
    """
    race([usual, other], 24)
    ratios = _ratios(usual, other, 24)
    if statistics.median(ratios) >= _MARGIN or sum(ratio < 1 for ratio in ratios) < 19:
        return False
    memory.is_fresh = not memory.serves_library
    race([usual, other], 12)
    memory.is_fresh = False
    return statistics.median(_ratios(usual, other, 12)) < 1
