"""Partition: cuts a training graph into a forward and a backward one, and a plan's kernels by device.

The first cut is a minimum cut over the bytes that must be saved, so cheap ops are recomputed in the backward:

    y = relu(x + 1)      forward: saves x      backward: g * (relu(x + 1) > 0)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.plan import Launch, Plan
from refcompiler.ir.program import Boundary, flat
from refcompiler.lower import complexes
from refcompiler.lower.library import is_library_by_design, is_plain
from refcompiler.lower.registry import LOWERINGS


def forward_and_backward(joint: fx.GraphModule, inputs: Any, **counts: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    lowered = {getattr(op, "overloadpacket", op): lowering for op, lowering in LOWERINGS.items()}
    views = [op for op, lowering in lowered.items() if lowering.is_view] + list(complexes.VIEWS)
    fusible = [op for op in lowered if not is_library_by_design(op)]
    forward, backward = internals.min_cut_partition(joint, inputs, fusible, views, **counts)
    _copy_overwritten_saves(forward, counts["num_fwd_outputs"])
    return forward, backward


def _copy_overwritten_saves(forward: fx.GraphModule, first_saved: int) -> None:
    """The cut may save an input to recompute from, though the forward goes on to overwrite it."""
    graph, aten = forward.graph, torch.ops.aten
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not (changed := [write.args[0] for write in writes] + internals.inputs_updated_afterwards(graph)):
        return
    overwritten = {internals.storage_id(node.meta["val"]) for node in changed if is_plain(node.meta["val"])}
    end = min([*writes, graph.output_node()])
    results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for number, saved in enumerate(results[first_saved:], first_saved):
        traced = saved.meta.get("val")
        if isinstance(traced, torch.Tensor) and is_plain(traced) and internals.storage_id(traced) in overwritten:
            with graph.inserting_before(end if saved.op == "placeholder" else saved.next):
                results[number] = graph.call_function(aten.clone.default, (saved,))
            results[number].meta["val"] = internals.retrace(aten.clone.default, (traced,), {})
    graph.output_node().args = (tuple(results),)
    forward.recompile()


class TrainingCut:
    """Cuts one graph, and then lets the two halves agree on the layout of what passes between them."""

    def __init__(self) -> None:
        self.first_saved: int | None = None
        self.moved_outputs: tuple[int, ...] = ()
        self._output_names: list[str] = []

    def __call__(self, joint: fx.GraphModule, inputs: Any, **counts: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        self.first_saved = counts["num_fwd_outputs"]
        return forward_and_backward(joint, inputs, **counts)

    def boundary(self, half: fx.GraphModule, role: str) -> Boundary:
        if role != "backward":
            self._output_names = [getattr(x, "name", "") for x in flat(half.graph.output_node().args[0])]
            return Boundary(first_saved=self.first_saved)
        moved = {self._output_names[number] for number in self.moved_outputs}
        inputs = enumerate(half.graph.find_nodes(op="placeholder"))
        return Boundary(moved_inputs=tuple(k for k, node in inputs if node.name in moved), checks_inputs=True)


def kernels_by_device(plan: Plan) -> dict[torch.device, dict[str, Kernel]]:
    """A kernel never spans devices: data crosses in library calls, and a 0-d CPU operand as a number."""
    found: dict[torch.device, dict[str, Kernel]] = {}
    for part in plan.with_bodies():
        for launch in part.instructions:
            if isinstance(launch, Launch):
                found.setdefault(launch.device, {})[launch.kernel] = part.kernels[launch.kernel]
    return found
