"""Measures refcompiler's own stages on a synthetic graph of any size, to show how they grow with it."""

import gc
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

SIZES = (2_000, 20_000)

aten = torch.ops.aten


@dataclass(frozen=True)
class Growth:
    nodes: int
    seconds: dict[str, float]
    peak_bytes: int

    @property
    def own_seconds(self) -> float:
        """Without the build: the layers share their kernels, so that is a fixed cost which would flatter the ratio."""
        return sum(seconds for stage, seconds in self.seconds.items() if stage != "build")


def synthetic_graph(nodes: int) -> fx.GraphModule:
    """A stack of residual layers with about this many ATen nodes. Tracing it would take longer than compiling it."""
    from torch._subclasses import FakeTensorMode

    graph = fx.Graph()

    def call(op: Any, *args: Any) -> fx.Node:
        node = graph.call_function(op, args)
        node.meta["val"] = op(*fx.node.map_arg(args, lambda arg: arg.meta["val"]))
        return node

    def placeholder(name: str, *shape: int) -> fx.Node:
        node = graph.placeholder(name)
        node.meta["val"] = torch.empty(shape)
        return node

    def layer(x: fx.Node, gain: fx.Node, weight: fx.Node) -> fx.Node:
        """Twenty nodes, with its two inputs: an RMS norm, a product, a softmax and a gate."""
        power = call(aten.mean.dim, call(aten.mul.Tensor, x, x), [-1], True)
        normed = call(aten.mul.Tensor, x, call(aten.rsqrt.default, call(aten.add.Tensor, power, 1e-6)))
        scores = call(aten.mm.default, call(aten.mul.Tensor, normed, gain), call(aten.permute.default, weight, [1, 0]))
        top = call(aten.amax.default, scores, [-1], True)
        exps = call(aten.exp.default, call(aten.sub.Tensor, scores, top))
        shares = call(aten.div.Tensor, exps, call(aten.sum.dim_IntList, exps, [-1], True))
        gated = call(aten.mul.Tensor, shares, call(aten.sigmoid.default, normed))
        return call(aten.add.Tensor, call(aten.mul.Tensor, gated, 0.5), call(aten.tanh.default, x))

    with FakeTensorMode():
        x = placeholder("x", 32, 64)
        layers = [(placeholder(f"gain{k}", 64), placeholder(f"weight{k}", 64, 64)) for k in range(nodes // 20)]
        for gain, weight in layers:
            x = layer(x, gain, weight)
    graph.output((x,))
    return fx.GraphModule({}, graph)


def stage_seconds(nodes: int) -> dict[str, float]:
    return _prepared(nodes)().seconds


def stage_peak_bytes(nodes: int) -> int:
    """Apart from the timing, which tracing allocations would slow several times over."""
    compile_graph = _prepared(nodes)
    tracemalloc.start()
    try:
        compile_graph()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _prepared(nodes: int) -> Callable[[], Any]:
    from refcompiler.options import Options
    from refcompiler.pipeline import compile_aten

    # Pays for late imports and for finding the C compiler, which do not grow.
    compile_aten(synthetic_graph(40), "inference", Options())
    module = synthetic_graph(nodes)
    gc.collect()
    return lambda: compile_aten(module, "inference", Options())
