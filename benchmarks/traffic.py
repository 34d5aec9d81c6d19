"""Counts the kernels and bytes of the plan that a program gets for CUDA. It needs no GPU, and runs no kernel."""

from dataclasses import dataclass

import torch

from benchmarks.workload import Workload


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

    torch.compiler.reset()
    explain = refcompiler.explain(workload.function, device="cuda", emulate=True, fullgraph=True)
    with workload.grad_mode(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        report = explain(*map(mode.from_tensor, workload.inputs))
    launches = sum(kernel.launches for kernel in report.kernels)
    return Traffic(launches, len(report.library_calls), report.bytes_moved, len(report.graphs), workload.least_bytes())
