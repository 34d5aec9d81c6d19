"""Builds kernels to SPIR-V with Intel's Triton, runs them on Intel's CPU OpenCL runtime, and compares with eager.

It needs no GPU, only Linux on x86-64. The first run installs Intel's packages in `.venv-xpu`. There are four stages:

    cases    runs the hand-built kernels of tests/backends/triton
    build    builds the kernels of small models and of the benchmark programs, as tools.build_cuda does
    run      runs those workloads on small inputs, forward and backward; not products, which need matrix units
    forced   runs the GPU workloads of tools.forced, with the schedules of large sizes forced on
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.accuracy import Reference
from benchmarks.gpu_products import GPU_PRODUCTS
from refcompiler.backends.device import BuildOptions
from refcompiler.backends.xpu import XPU
from tools import environments, forced, spirv, workloads

# The newest Intel Triton on PyPI. Later ones come only with PyTorch's XPU build.
REQUIREMENTS = [
    "triton-xpu==3.3.0b1",
    "intel-opencl-rt==2026.2.0",
    "intel-cmplr-lib-rt==2026.2.0",
    "pyopencl==2026.1.4",
]
STAGES = ("cases", "build", "run", "forced")

# The workloads are compiled for a GPU with no float64, so that any that Intel's library brings in will show. That also
# leaves out its square root by way of float64, on which the CPU runtime's vectorizer crashes in cosine_similarity.
_WITHOUT_FP64 = replace(XPU, typical=replace(XPU.typical, fp64=False))

# What was checked, whether it passed, and a remark.
Outcome = tuple[str, bool, str]


def _cases() -> Iterator[Outcome]:
    from tests.backends.triton.kernels import CASES
    from tools.opencl import OpenCLDevice

    device = OpenCLDevice(XPU)
    for name, make in CASES.items():
        case = make()
        (launch,) = device.build([device.emit(name, case.kernel)], BuildOptions(None))
        try:
            assert launch(*case.args) == 0, "it reported a fault"
            case.check(case.args)
        except AssertionError as error:
            yield name, False, str(error)
        else:
            yield name, True, "PyTorch's answer"


def _builds(names: Sequence[str]) -> Iterator[Outcome]:
    from tools import opencl

    for name in names:
        sources, faults = workloads.kernels_of(name, _WITHOUT_FP64), []
        for source in sources:
            binaries = opencl.binaries(source.text)
            if any(map(spirv.needs_float64, binaries)):
                faults.append(f"float64 in {source.name}")
            if "tl.dot(" in source.text and not all(map(spirv.uses_matrix_units, binaries)):
                faults.append(f"no matrix instruction in {source.name}")
        yield name, bool(sources) and not faults, ", ".join([f"{len(sources)} kernels", *faults])


def _runs(names: Sequence[str]) -> Iterator[Outcome]:
    from tools.opencl import OpenCLDevice

    device = OpenCLDevice(_WITHOUT_FP64)
    for name in (name for name in names if name not in GPU_PRODUCTS):
        workload, before = workloads.WORKLOADS[name](small=True), device.driver.loaded
        verdict = Reference(workload).check(workloads.compiled_for(device, workload))
        kernels = device.driver.loaded - before
        yield name, verdict.ok and kernels > 0, f"{kernels} kernels; {verdict}"


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("tools.xpu", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    workloads.add_filter(parser)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    options = parser.parse_args(argv)
    names = workloads.matching(parser, options.only)
    if Path(sys.prefix) != environments.home("xpu"):
        return environments.run_module(environments.overlay("xpu", REQUIREMENTS), "tools.xpu", argv)

    from tools import opencl

    opencl.allow_builds_without_sycl()
    stages, failures = {"cases": _cases(), "build": _builds(names), "run": _runs(names)}, 0
    stages["forced"] = forced.runs(opencl.OpenCLDevice(_WITHOUT_FP64), options.only)
    for stage in options.stages:
        for name, passed, remark in stages[stage]:
            failures += not passed
            print(f"{stage:6} {name:36} {'ok    ' if passed else 'FAILED'} {remark}", flush=True)
    print(f"{failures} failed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
