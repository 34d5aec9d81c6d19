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
from refcompiler.ir.program import flat
from refcompiler.schedule import Handover


def forward_and_backward(joint: fx.GraphModule, inputs: Any, **counts: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    return internals.min_cut_partition(joint, inputs, **counts)


class TrainingCut:
    """Cuts one graph, and then lets the two halves agree on the layout of what passes between them."""

    def __init__(self) -> None:
        self._forward = Handover()
        self._output_names: list[str] = []

    def __call__(self, joint: fx.GraphModule, inputs: Any, **counts: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        self._forward.first_saved = counts["num_fwd_outputs"]
        return forward_and_backward(joint, inputs, **counts)

    def handover(self, half: fx.GraphModule, role: str) -> Handover:
        if role != "backward":
            self._output_names = [getattr(x, "name", "") for x in flat(half.graph.output_node().args[0])]
            return self._forward if role == "forward" else Handover()
        moved = {self._output_names[number] for number in self._forward.moved_outputs}
        inputs = enumerate(half.graph.find_nodes(op="placeholder"))
        return Handover(moved_inputs=[number for number, node in inputs if node.name in moved], checks_inputs=True)


def kernels_by_device(plan: Plan) -> dict[torch.device, dict[str, Kernel]]:
    """A kernel never spans devices: data crosses in library calls, and a 0-d CPU operand as a number."""
    found: dict[torch.device, dict[str, Kernel]] = {}
    for part in plan.with_bodies():
        for launch in part.instructions:
            if isinstance(launch, Launch):
                found.setdefault(launch.device, {})[launch.kernel] = part.kernels[launch.kernel]
    return found
