"""Times calls whose kernels have next to nothing to do, so that all the time is the cost of the call itself."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks.accuracy import Reference
from benchmarks.contenders import CONTENDERS
from benchmarks.tables import Column, duration, table
from benchmarks.timing import interleave
from benchmarks.workload import Workload

CPU = torch.device("cpu")
_NAMES = ("eager", "inductor", "refcompiler")
_PAST_THE_CACHES = 64 << 20  # bytes


class _Norm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).relu()


def _input(symbolic: bool = False) -> torch.Tensor:
    x = torch.randn(16)
    if symbolic:
        torch._dynamo.mark_dynamic(x, 0)
    return x


CALLS: dict[str, Callable[[], Workload]] = {
    "a function": lambda: Workload(lambda x: x.sin() + 1, (_input(),)),
    "with a symbolic size": lambda: Workload(lambda x: x.sin() + 1, (_input(symbolic=True),)),
    "a module with two weights": lambda: Workload(_Norm(16), (_input(),)),
    "a forward and a backward": lambda: Workload(lambda x: x.sin() + 1, (_input().requires_grad_(),), _input()),
}


def time_call(workload: Workload, names: Sequence[str], budget: float) -> dict[str, float]:
    """Median seconds, by contender. Before each cold call, other work has filled the processor's caches."""
    functions = {name: CONTENDERS[name].compile(workload.function) for name in names}
    for name, function in functions.items():
        if not (verdict := Reference(workload).check(function)).ok:
            raise SystemExit(f"{name} is wrong: {verdict}")
    steps = {name: workload.step(function) for name, function in functions.items()}
    ballast, seconds = torch.zeros(_PAST_THE_CACHES // 4), {}
    with workload.grad_mode():
        for state, before_each in (("warm", None), ("cold", ballast.neg_)):
            samples, errors = interleave(steps, CPU, budget * len(steps), before_each)
            for error in errors.values():
                raise error
            seconds |= {f"{name}, {state}": statistics.median(taken) for name, taken in samples.items()}
    return seconds


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--budget", type=float, default=0.5, metavar="SECONDS", help="for each figure (default: 0.5)")
    args = parser.parse_args(argv)
    rows = {title: time_call(make(), args.contenders, args.budget) for title, make in CALLS.items()}
    keys = dict.fromkeys(key for row in rows.values() for key in row)
    print(table(rows, [Column(key, lambda row, key=key: row[key], duration) for key in keys]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
