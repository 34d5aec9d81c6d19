"""Times each launch and library call of a step where it runs, with PyTorch's profiler, and finds what bounds it."""

from __future__ import annotations

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from refcompiler import torch_internals as internals
from refcompiler.backends.registry import HOST
from refcompiler.ir.evaluate import find_operator
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.ir.plan import Call, Plan
from refcompiler.ir.program import Operator, flat
from refcompiler.runtime import host
from refcompiler.runtime.executable import Executable
from refcompiler.runtime.printer import kernel_name
from refcompiler.workbench import measure
from refcompiler.workbench.measure import Step

BUDGET_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 1.0, 3, 50
_PAST_THE_CACHES = 1 << 29  # bytes
_GRAPH, _STEP = "refcompiler graph ", "refcompiler step"


class Cost(NamedTuple):
    """Of one launch or call."""

    flops: int | None
    bytes_moved: int
    dtype: torch.dtype  # of its arithmetic
    device: torch.device


class Timing(NamedTuple):
    seconds: float | None = None
    share: float | None = None  # of the rate that binds
    bound: str | None = None  # "bandwidth" or "arithmetic"


@dataclass(frozen=True)
class Rates:
    """What a device was seen to do in a second."""

    device: str
    bandwidth: float  # bytes, to and from main memory
    flops: float  # in a float32 matrix product


_bandwidth, _gemm_rate = functools.cache(measure.bandwidth), functools.cache(measure.gemm_rate)


def rates_of(device: torch.device) -> Rates:
    return Rates(str(device), _bandwidth(_PAST_THE_CACHES, device), _gemm_rate(device, torch.float32))


def _judged(seconds: float, cost: Cost) -> Timing:
    """Data that fits a cache is held against that cache's bandwidth. Halves can always be computed as float32."""
    rates, size = rates_of(cost.device), min(1 << cost.bytes_moved.bit_length(), _PAST_THE_CACHES)
    least = {"bandwidth": cost.bytes_moved / max(rates.bandwidth, _bandwidth(size, cost.device)), "arithmetic": 0.0}
    if cost.flops:
        rate = max(_gemm_rate(cost.device, cost.dtype), rates.flops * (cost.dtype in HALVES))
        least["arithmetic"] = cost.flops / rate
    bound = max(least, key=least.__getitem__)
    return Timing(seconds, least[bound] / seconds, bound)


def cost_of_op(path: str, args: Any, kwargs: dict[str, Any], results: Any, devices: Sequence[torch.device]) -> Cost:
    given = {name: x for name, x in kwargs.items() if name != "out"}
    tensors = [x for x in flat([args, given, results]) if internals.is_strided(x)]
    # An expanded tensor is read only once.
    counts = (torch.Size(size for size, step in zip(x.shape, x.stride(), strict=True) if step).numel() for x in tensors)
    moved = sum(count * x.itemsize for count, x in zip(counts, tensors, strict=True))
    # PyTorch has formulas for products, convolutions and attention, but for the CPU's attention under the GPU's name.
    name = path.rpartition(".")[0].replace("_for_cpu", "")
    formula = flop_registry.get(find_operator(name)) if name.startswith("aten.") else None
    dtype = next((x.dtype for x in tensors if x.dtype in FLOATS | HALVES), torch.float32)
    where = next((x for x in devices if x.type != HOST), torch.device(HOST))
    return Cost(formula and int(formula(*args, **given, out_val=results)), moved, dtype, where)


def _outside_graphs(events: Sequence[Any]) -> float:
    """The time of a step less that of its graphs, on the host or on an accelerator, whichever is the longer."""
    steps = [event for event in events if event.name == _STEP]
    # Each graph's range counts by itself, since a backward may run on a thread of its own.
    graphs = [event for event in events if event.name.startswith(_GRAPH)]
    on_host = sum(event.cpu_time_total for event in steps) - sum(event.cpu_time_total for event in graphs)
    on_device = sum(event.device_time_total for event in events if event.name.startswith("aten::") and _is_eager(event))
    return max(on_host, on_device, 0.0) / len(steps) / 1e6


def _is_eager(op: Any) -> bool:
    """Whether an op is called from within a step, and by neither a graph nor another op."""
    while (op := op.cpu_parent) is not None:
        if op.name.startswith((_GRAPH, "aten::")):
            return False
        if op.name == _STEP or op.name.startswith("autograd::engine"):
            return True
    return False


class Stopwatch:
    def __init__(self) -> None:
        self._graphs: list[Executable] = []
        self._names: dict[int, tuple[int, str]] = {}  # of each call in the profile, by its id
        self._costs: dict[int, Cost] = {}
        self._seconds: dict[tuple[int, str], tuple[float, float]] = {}  # on the host, and on an accelerator
        self.seconds_outside_graphs = 0.0  # of one step

    def attach(self, executable: Executable) -> None:
        """From now on it runs with a name in the profiler for itself and for each of its calls."""
        number, callees = len(self._graphs), dict[Operator, Any]()
        self._graphs.append(executable)

        def renamed(x: Any) -> Any:
            if isinstance(x, Plan):
                return replace(x, instructions=tuple(map(renamed, x.instructions)))
            if not isinstance(x, Call) or x.bodies:
                return x.with_each_body(renamed) if isinstance(x, Call) else x
            op = Operator(f"timed.call{len(callees)}")
            self._names[id(x)] = number, op.path
            callees[op] = functools.partial(self._call, x, op.path, host.operator(x.op.path))
            return replace(x, op=op)

        run = executable.batched(renamed(executable.plan), profiled=True, callees=callees)

        def named(args: list[Any]) -> Sequence[Any]:
            with internals.profiler_range(f"{_GRAPH}{number}"):
                return run(args)

        executable.stand_in = named

    def _call(self, call: Call, name: str, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with internals.profiler_range(name):
            results = op(*args, **kwargs)
        if id(call) not in self._costs:
            self._costs[id(call)] = cost_of_op(call.op.path, args, kwargs, results, call.devices)
        return results

    def time(self, step: Step, reset: Step) -> None:
        def steps() -> None:
            deadline = time.perf_counter() + (0 if measure.has_other_ranks() else BUDGET_SECONDS)
            for done in range(_MOST_STEPS):
                if done < _FEWEST_STEPS or time.perf_counter() < deadline:
                    reset()
                    with internals.profiler_range(_STEP):
                        step()

        for _ in range(2):
            reset()
            step()
        accelerator = next((where.type for x in self._graphs for where in x.devices if where.type != HOST), None)
        samples = defaultdict(list)
        events = measure.profiled(steps, accelerator=accelerator).function_events
        self.seconds_outside_graphs = _outside_graphs(events)
        for event in events:
            graph = event.cpu_parent
            if graph is not None and graph.name.startswith(_GRAPH):
                key = int(graph.name.removeprefix(_GRAPH)), event.name
                samples[key].append((event.cpu_time_total / 1e6, event.device_time_total / 1e6))
        for key, taken in samples.items():
            on_host, on_device = map(statistics.median, zip(*taken, strict=True))
            self._seconds[key] = on_host, on_device

    def _timing(self, key: tuple[int, str], cost: Cost) -> Timing:
        on_host, on_device = self._seconds.get(key, (0.0, 0.0))
        seconds = on_host if cost.device.type == HOST else on_device or on_host
        return _judged(seconds, cost) if seconds else Timing()

    def of_kernel(self, executable: Executable, name: str, cost: Cost) -> Timing:
        return self._timing((self._graphs.index(executable), kernel_name(name, cost.device)), cost)

    def of_call(self, call: Call) -> tuple[Cost | None, Timing]:
        """Neither is known of a call that did not run."""
        cost = self._costs.get(id(call))
        return cost, self._timing(self._names[id(call)], cost) if cost else Timing()
