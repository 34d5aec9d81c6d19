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


def forward_and_backward(joint: fx.GraphModule, inputs: Any, **counts: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    return internals.min_cut_partition(joint, inputs, **counts)


def kernels_by_device(plan: Plan) -> dict[torch.device, dict[str, Kernel]]:
    """A kernel never spans devices: data crosses in library calls, and a 0-d CPU operand as a number."""
    found: dict[torch.device, dict[str, Kernel]] = {}
    for part in plan.with_bodies():
        for launch in part.instructions:
            if isinstance(launch, Launch):
                found.setdefault(launch.device, {})[launch.kernel] = part.kernels[launch.kernel]
    return found
