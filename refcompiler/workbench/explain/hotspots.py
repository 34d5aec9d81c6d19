"""Finds what costs a call the most time: by measurement if there is one, and otherwise by a roofline estimate."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends.registry import HOST
from refcompiler.capture.origins import origin_of
from refcompiler.ir.evaluate import find_operator
from refcompiler.ir.plan import Call
from refcompiler.ir.program import Origin, map_tree
from refcompiler.pipeline import CompiledGraph
from refcompiler.workbench.explain.stages import graph_modules
from refcompiler.workbench.explain.stopwatch import cost_of_op

SHOWN = 3


class _Roofline(NamedTuple):
    bandwidth: float  # bytes a second
    flops: float  # a second
    launch: float  # seconds


# Round figures for a few cores and for a large GPU. Only shares of the total are shown, so only their ratios matter.
_ON_THE_HOST, _ON_AN_ACCELERATOR = _Roofline(3e10, 2e11, 2e-6), _Roofline(2e12, 1e14, 5e-6)
# PyTorch counts no arithmetic for these ops, and their bytes alone would make them look many times too cheap.
_FLOPS_FOR_A_BYTE = {r"bernoulli|\.rand|uniform|normal_?\.|multinomial|sort|topk|unique|linalg_": 100, r"_fft_": 25}


@dataclass(frozen=True)
class Hotspot:
    what: str  # a kernel's name, a library call's op, or the code outside the graphs
    graph: str | None
    share: float  # of the whole call's time
    seconds: float | None  # over all its launches; None in an estimate
    advice: str
    origins: tuple[Origin, ...] = field(repr=False)


class Expense(NamedTuple):
    what: str
    graph: str | None
    seconds: float
    advice: str
    origins: tuple[Origin, ...]


def costliest(expenses: Iterable[Expense], are_measured: bool) -> list[Hotspot]:
    """Calls of one op from one line, as in repeated layers, count together."""
    alike: dict[object, list[Expense]] = defaultdict(list)
    for each in expenses:
        alike[each.what, each.graph, frozenset((at.file, at.line) for at in each.origins)].append(each)
    totals = [group[0]._replace(seconds=sum(each.seconds for each in group)) for group in alike.values()]
    whole = sum(each.seconds for each in totals)
    return [
        Hotspot(what, graph, seconds / whole, seconds if are_measured else None, advice, origins)
        for what, graph, seconds, advice, origins in sorted(totals, key=lambda each: -each.seconds)[:SHOWN]
        if seconds
    ]


def estimate(flops: int | None, bytes_moved: int, device: str) -> tuple[float, str | None]:
    """The seconds of one launch or call, and what bounds it: "arithmetic", "bandwidth", or None for the launch."""
    rates = _ON_THE_HOST if device == HOST else _ON_AN_ACCELERATOR
    least = {"arithmetic": (flops or 0) / rates.flops, "bandwidth": bytes_moved / rates.bandwidth}
    bound = max(least, key=least.__getitem__)
    return rates.launch + least[bound], bound if least[bound] > rates.launch else None


def traced_costs(graph: CompiledGraph, calls: Iterable[Call]) -> Iterator[tuple[int | None, int]]:
    """The arithmetic and the bytes of each call, by those of the ATen node that it came from, at its traced sizes."""
    nodes = {origin_of(node): node for part in graph_modules(graph.aten).values() for node in part.graph.nodes}
    for call in calls:
        node, path = nodes.get(call.origins[-1]) if call.origins else None, call.op.path
        if node is None or (path.startswith("aten.") and getattr(find_operator(path), "is_view", False)):
            yield None, 0
            continue
        args, kwargs, results = map_tree(_at_typical_sizes, internals.example((node.args, dict(node.kwargs), node)))
        flops, moved, *_ = cost_of_op(call.origins[-1].op, args, kwargs, results, ())
        slow = (each * moved for pattern, each in _FLOPS_FOR_A_BYTE.items() if re.search(pattern, path))
        yield flops or next(slow, None), moved


def _at_typical_sizes(x: Any) -> Any:
    if isinstance(x, torch.SymInt):
        return internals.typical(x)
    if not internals.is_strided(x):
        return x
    shape, strides = ([internals.typical(size) for size in sizes] for sizes in (x.shape, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")
