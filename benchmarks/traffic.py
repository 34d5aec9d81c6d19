"""Counts the kernels and bytes of the plan that a program gets for CUDA. It needs no GPU, and runs no kernel."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from benchmarks.workload import Workload

if TYPE_CHECKING:
    from refcompiler.ir.kernel import Kernel


@dataclass(frozen=True)
class Traffic:
    """The bytes of `library_calls` are not in `bytes`. No plan can have fewer kernels than one for each pass."""

    kernels: int
    library_calls: int
    bytes: int
    least_kernels: int
    least_bytes: int


def traffic_of(workload: Workload) -> Traffic:
    from torch._subclasses import FakeTensorMode

    import refcompiler
    from refcompiler.ir.plan import Launch

    torch.compiler.reset()
    explain = refcompiler.explain(workload.function, device="cuda", emulate=True, fullgraph=True)
    with workload.grad_mode(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        report = explain(*map(mode.from_tensor, workload.inputs))
    plans = [graph.plan for graph in report.graphs]
    kernels = [plan.kernels[each.kernel] for plan in plans for each in plan.instructions if isinstance(each, Launch)]
    moved = sum(map(kernel_bytes, kernels))
    return Traffic(len(kernels), len(report.library_calls), moved, len(plans), workload.least_bytes())


def kernel_bytes(kernel: "Kernel") -> int:
    """An element counts once if it is read and once if it is written: a second look is taken to hit the cache."""
    from refcompiler.ir.expr import Value, loads
    from refcompiler.ir.kernel import Accumulate, Store, Update

    read: Counter[Value] = Counter()
    written: Counter[Value] = Counter()
    for phase in kernel.phases:
        iterations = int(math.prod((*kernel.outer, *phase.inner)))
        for load in loads(expr for statement in phase.statements for expr in statement.exprs):
            read[load.value] += iterations
        for statement in phase.statements:
            if isinstance(statement, Store | Update):
                written[statement.buffer] += iterations
            elif isinstance(statement, Accumulate):
                written.update(dict.fromkeys(statement.buffers, iterations))
    return sum(
        min(accesses[buffer], int(buffer.numel)) * buffer.dtype.itemsize
        for accesses in (read, written)
        for buffer in kernel.buffers
    )
