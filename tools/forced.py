"""Runs the GPU workloads at small sizes, with the schedules of large ones forced on, and compares with eager.

By itself it emulates the source that CUDA's tensors get, and also that of attention, the few-row products and the
traffic suite's short programs, with their own schedules. `python -m tools.xpu --stages forced` runs it as SPIR-V.
"""

import argparse
import fnmatch
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from benchmarks.accuracy import Reference
from benchmarks.gpu_products import GPU_PRODUCTS
from benchmarks.gpu_programs import GPU_PROGRAMS
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.workload import Workload
from refcompiler.backends.cuda import CUDA
from refcompiler.backends.device import Device
from tools import workloads

LIMITS = {"shortest_split": 16, "shortest_piece": 4, "longest_held_row": 8, "parallel_rows": 16}
_UNFORCED = GPU_PRODUCTS | GPU_PROGRAMS

# A workload's name, whether it matched, and how closely.
Outcome = tuple[str, bool, str]


def _matches(
    device: Device, makers: Mapping[str, Callable[..., Workload]], patterns: Sequence[str]
) -> Iterator[Outcome]:
    for name, make in makers.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            workload = make(small=True)
            verdict = Reference(workload).check(workloads.compiled_for(device, workload))
            yield name, verdict.ok, str(verdict)


def runs(device: Device, patterns: Sequence[str]) -> Iterator[Outcome]:
    device.capabilities = replace(device.capabilities, **LIMITS)
    yield from _matches(device, GPU_WORKLOADS, patterns)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.forced", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of {', '.join(GPU_WORKLOADS | _UNFORCED)}")
    patterns, outcomes = parser.parse_args().patterns, []
    others = _matches(workloads.AsOnGpu(CUDA), _UNFORCED, patterns)
    for name, passed, remark in itertools.chain(runs(workloads.AsOnGpu(CUDA), patterns), others):
        print(f"{name:28} {'ok    ' if passed else 'FAILED'} {remark}", flush=True)
        outcomes.append(passed)
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
