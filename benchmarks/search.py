"""Times `max-autotune` beside the default on the CPU, checks its results, and shows the choices that it changed."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence

import torch

import refcompiler
from benchmarks.accuracy import Reference
from benchmarks.cases import CASES
from benchmarks.models import Loader
from benchmarks.programs import PROGRAMS
from benchmarks.sweep import forms
from benchmarks.sweep.ops import OPS
from benchmarks.tables import aligned, duration, mean_of, times
from benchmarks.timing import interleave
from benchmarks.workload import Workload

CPU, MODE = torch.device("cpu"), "max-autotune"
SINGLE_OPS = [f"{op}:{form}" for op in OPS for form in forms.FORMS]


def build(name: str) -> Workload | None:
    op, _, form = name.partition(":")
    return forms.workload(OPS[op], forms.parse(form)) if form else CASES[name].build(CPU, Loader(random_weights=True))


def measure(workload: Workload, budget: float) -> tuple[float, float, float, str]:
    """The default's seconds, how many times as fast the searched code is, the search's seconds, and what it changed."""
    torch.compiler.reset()
    with workload.grad_mode():
        report = refcompiler.explain(workload.function, mode=MODE)(*workload.inputs)
        compiled = {mode: refcompiler.compile(workload.function, mode=mode) for mode in ("default", MODE)}
        assert (verdict := Reference(workload).check(compiled[MODE])).ok, verdict
        steps = {mode: workload.step(function) for mode, function in compiled.items()}
        usual, searched = interleave(steps, CPU, budget)[0].values()
    changes = [f"{x.kind} {x.pick}" for kernel in report.kernels for x in kernel.choices if x.pick != x.options[0]]
    changes += ["generate False" for call in report.library_calls if call.reason.startswith("the schedule chose")]
    gain = statistics.median(a / b for a, b in zip(usual, searched, strict=True))
    return statistics.median(usual), gain, report.seconds["search"], "; ".join(dict.fromkeys(changes))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="of the benchmark, or OP:FORM of the sweep (default: the programs)")
    add("--ops", type=int, default=0, metavar="N", help="take a seeded sample of N ops and forms of the sweep")
    add("--budget", type=float, default=1.0, metavar="SECONDS", help="timing for each workload (default: 1)")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in (*CASES, *SINGLE_OPS)]:
        parser.error(f"there is no workload {unknown[0]}")
    names = [*args.names, *random.Random(0).sample(SINGLE_OPS, len(SINGLE_OPS))[: args.ops]] or list(PROGRAMS)
    lines, gains, start = [["", "Default", "Gain", "Search", "Changed"]], [], time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["REFCOMPILER_CACHE_DIR"] = cache
        for name in names:
            if (workload := build(name)) is not None:
                seconds, gain, searching, changes = measure(workload, args.budget)
                lines.append([name, duration(seconds), times(gain), duration(searching), changes])
                gains.append(gain)
                print(f"[{time.perf_counter() - start:.0f} s]", *lines[-1], file=sys.stderr)
    print(aligned([*lines, ["**Mean**", "", mean_of(gains), "", ""]]))


if __name__ == "__main__":
    main()
