"""Lists each kernel that a workload gets for an H100, from us and from Inductor. It needs no GPU, and times nothing.

Workloads are traced on fake `cuda` tensors, so they get CUDA's own ops and autocast rules.
"""

import argparse
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from benchmarks import fake_gpu
from benchmarks.gpu_programs import GPU_PROGRAMS
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.launches import Launch, Traffic, library_launches, sectors_and_instructions
from benchmarks.programs import PROGRAMS
from benchmarks.tables import aligned, megabytes, millions
from benchmarks.workload import Workload

WORKLOADS = GPU_PROGRAMS | PROGRAMS | GPU_WORKLOADS
COMPILERS = ("refcompiler", "inductor")
_DECIDE_INDUCTORS = [
    Path(__file__).with_stem(stem)
    for stem in (
        "gpu_programs",
        "gpu_workloads",
        "programs",
        "inductor_plans",
        "launches",
        "ptx",
        "ptx_arithmetic",
        "sass",
    )
]

Plan = tuple[list[Launch], int]  # with the bytes of the workload's inputs and parameters


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What a CUDA build chooses. A CPU build has no such choice for `cuda` tensors, and would write attention out."""
    query, key, value = (x.to(torch.bfloat16) for x in (query, key, value))
    if attn_mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[
            0
        ]
    bias = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
    bias = bias.to(query.dtype).expand(*query.shape[:3], -1)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


def traced(build: Callable[[str], Workload], step: Callable[[Workload], Any]) -> tuple[Any, int]:
    """What the step returns, and the bytes of the workload's inputs and parameters."""
    fake_gpu.enable("cuda")
    torch.nn.functional.scaled_dot_product_attention = _fused_attention
    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True):
        workload = build("cuda")
        parameters = workload.function.parameters() if isinstance(workload.function, torch.nn.Module) else ()
        with workload.grad_mode():
            return step(workload), sum(x.nbytes for x in (*workload.inputs, *parameters))


def _index_bound(workload: Workload) -> int:
    """Integers below this are valid wherever the workload reads an index."""
    return min((x.below for x in workload.inputs if hasattr(x, "below")), default=2)


def explained(workload: Workload) -> Any:
    import refcompiler

    return refcompiler.explain(workload.function, device="cuda", dynamic=False, fullgraph=True)(*workload.inputs)


@functools.cache
def count_ours(source: str, index_bound: int) -> tuple[float, float]:
    """The sectors and instructions of one of our kernel files, as a first launch at the traced sizes would run it."""
    from refcompiler.backends.triton import compat
    from refcompiler.backends.triton.spec import LaunchSpec, program_count

    spec = LaunchSpec.from_text(source)
    config, variant, target = spec.main.configs[0], spec.variant(spec.hints), compat.GPUTarget("cuda", 90, 32)
    binary = compat.compile_function(compat.execute(source), spec, spec.main, config, variant, target)
    arguments = [kind if kind.startswith("*") else spec.hints.get(name, 0) for name, kind in spec.arguments.items()]
    return sectors_and_instructions(binary, arguments, [program_count(spec.main, config, spec.hints)], index_bound)


def _our_library_launches(report: Any) -> Iterator[Launch]:
    from refcompiler.ir.program import Extern

    for program in (program for graph in report.graphs for program in graph.schedule.programs):
        for call in (step for step in program.steps if isinstance(step, Extern)):
            read, written = (
                sum(program.typical(x.numel) * x.dtype.itemsize for x in values) for values in (call.reads, call.writes)
            )
            yield from library_launches(call.op.path, read, written)


def _ours(name: str) -> Plan:
    (report, bound), input_bytes = traced(
        WORKLOADS[name], lambda workload: (explained(workload), _index_bound(workload))
    )
    launches = []
    for kernel in report.kernels:
        read, counts = kernel.bytes_moved - kernel.bytes_written + kernel.bytes_reread, count_ours(kernel.source, bound)
        launches += [Launch(kernel.name, kernel.programs, read, kernel.bytes_written, *counts)] * kernel.launches
    return [*launches, *_our_library_launches(report)], input_bytes


def _inductors(name: str) -> Plan:
    """It takes Inductor up to minutes, and does not change with our code, so it is kept."""
    path, launches = fake_gpu.cached(f"{name}.json", *_DECIDE_INDUCTORS), []

    def step(workload: Workload) -> None:
        from benchmarks.inductor_plans import compiler

        backend = compiler(launches, _index_bound(workload))
        workload.step(torch.compile(workload.function, backend=backend, dynamic=False, fullgraph=True))()

    if not path.exists():
        path.write_text(json.dumps([launches, traced(WORKLOADS[name], step)[1]]))
    launches, input_bytes = json.loads(path.read_text())
    return [Launch(*each) for each in launches], input_bytes


def _tell_plans(tell: Callable[[str, Plan], None], compiler: str, names: Sequence[str]) -> None:
    for name in names:
        tell(name, _ours(name) if compiler == "refcompiler" else _inductors(name))


def _tell_sources(tell: Callable[[str, Any], None], names: Sequence[str], for_amd: bool) -> None:
    from refcompiler.backends import cuda

    if for_amd:  # before anything has asked what `cuda` stands for in this process
        cuda.CUDA = cuda.ROCM
    for name in names:
        tell(name, [(kernel.name, kernel.source) for kernel in traced(WORKLOADS[name], explained)[0].kernels])


def _on_a_fake_gpu(job: str, *args: Any) -> dict[str, Any]:
    from benchmarks import traffic, worker

    environment = fake_gpu.environment("cuda") | {"CUDA_VISIBLE_DEVICES": ""}
    return worker.launch(getattr(traffic, job), *args, environment=environment)


def plans(compiler: str, names: Sequence[str]) -> dict[str, Plan]:
    """They are made in a process of their own. If that fails, the names that it did not reach are left out."""
    told = _on_a_fake_gpu("_tell_plans", compiler, names)
    return {name: told[name] for name in names if name in told}


def sources(names: Sequence[str], for_amd: bool = False) -> dict[str, list[tuple[str, str]]]:
    """The name and text of each of our kernels."""
    told = _on_a_fake_gpu("_tell_sources", names, for_amd)
    return {name: told[name] for name in names}


def _listing(name: str, compiler: str, plan: Plan) -> Iterator[str]:
    total = Traffic.of(*plan)
    yield (
        f"\n{name}, {compiler}: {total.launches} launches, {total.passes:.2f} passes, {megabytes(total.moved)}, "
        f"{total.starved:.0%} of it in large launches with too few programs"
    )
    rows = [
        [
            each.kernel[:70],
            str(count),
            str(each.programs or "-"),
            *map(megabytes, (each.read, each.written)),
            *map(millions, (each.sectors, each.instructions)),
        ]
        for each, count in Counter(plan[0]).items()
    ]
    yield aligned([["kernel", "launches", "programs", "reads", "writes", "sectors", "instructions"], *rows])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("words", nargs="*", help=f"parts of the names of workloads: {', '.join(WORKLOADS)}")
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=COMPILERS)
    args = parser.parse_args()
    if not (names := [name for name in WORKLOADS if any(word in name for word in args.words or [""])]):
        parser.error(f"nothing matches; there are {', '.join(WORKLOADS)}")
    found = {compiler: plans(compiler, names) for compiler in args.compilers}
    for name in names:
        for compiler in (compiler for compiler in found if name in found[compiler]):
            print(*_listing(name, compiler, found[compiler][name]), sep="\n")
    return int(any(len(each) < len(names) for each in found.values()))


if __name__ == "__main__":
    raise SystemExit(main())
