"""Times attention on the CPU in each spelling, beside eager and Inductor, and checks the results.

Each flag takes several values, and every combination runs. With no flags, a fixed list does.
"""

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import torch

from benchmarks import machine
from benchmarks.attention_forms import HEADS, SPELLINGS, VARIANTS, spelled
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Measurement, measure
from benchmarks.report import outcome
from benchmarks.results import ratio
from benchmarks.tables import Column, megabytes, table
from benchmarks.workload import Workload

TOKENS = 2048


@dataclass(frozen=True)
class Case:
    spelling: str = "sdpa"
    variant: str = "causal"
    length: int = 2048
    task: str = "infer"
    dtype: str = "float32"
    size: int = 64

    def __str__(self) -> str:
        return f"{self.variant} {self.length} {self.task} {self.dtype} x{self.size}".replace(" float32 x64", "")

    @property
    def has_peers(self) -> bool:
        """Only we have a backward for flex attention on the CPU. SDPA modifies no scores."""
        is_modified = self.variant in ("alibi", "softcap")
        return (self.spelling, self.task) != ("flex", "train") and not (self.spelling == "sdpa" and is_modified)

    def workload(self) -> Workload:
        torch.manual_seed(0)
        shape, trains = (max(TOKENS // self.length, 1), HEADS, self.length, self.size), self.task == "train"
        *inputs, cotangent = (torch.randn(shape).to(getattr(torch, self.dtype)) for _ in range(4))
        function = spelled(self.spelling, self.variant, self.length)
        return Workload(function, tuple(x.requires_grad_(trains) for x in inputs), cotangent if trains else None)


TASKS = ("infer", "train")
STANDARD = (
    *(Case("sdpa", *x) for x in itertools.product(("full", "causal"), (128, 512, 2048, 4096), TASKS)),
    *(Case("flex", variant) for variant in VARIANTS[1:]),
    *(Case("flex", "causal", length) for length in (128, 512, 4096)),
    *(Case(SPELLINGS[2 + k % 2], x, task=task) for k, x in enumerate(VARIANTS[1:]) for task in TASKS),
    *(Case("matmul", length=length, task="train") for length in (128, 512, 4096)),
)


def report(rows: dict[Case, dict[str, Measurement]], contenders: Sequence[str]) -> str:
    def against(*peers: str) -> Callable[[dict[str, Measurement]], float | None]:
        def gain(row: dict[str, Measurement]) -> float | None:
            best = min((seconds for name in peers if name in row and (seconds := row[name].median)), default=None)
            return ratio(best, row["refcompiler"].median) if "refcompiler" in row else None

        return gain

    columns = [Column(name, lambda row, name=name: row[name], outcome) for name in contenders]
    columns += [Column("vs inductor", against("inductor")), Column("vs the better", against("eager", "inductor"))]
    columns += [Column(f"peak of {x}", lambda row, x=x: row[x].peak_bytes, megabytes) for x in contenders[-2:]]
    groups = {name: {str(case): row for case, row in rows.items() if case.spelling == name} for name in SPELLINGS}
    return "\n\n".join(f"### {name}\n\n{table(group, columns)}" for name, group in groups.items() if group)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    add, names = parser.add_argument, ("eager", "inductor", "refcompiler")
    add("--spelling", nargs="+", choices=SPELLINGS, help="default: sdpa")
    add("--variant", nargs="+", choices=VARIANTS, help="default: causal")
    add("--length", nargs="+", type=int, metavar="N", help=f"default: 2048; a batch has {TOKENS} tokens or one row")
    add("--task", nargs="+", choices=TASKS, help="default: infer")
    add("--dtype", nargs="+", choices=("float32", "bfloat16", "float16"), help="default: float32")
    add("--size", nargs="+", type=int, metavar="N", help="of a head (default: 64)")
    add("--contenders", nargs="+", choices=names, default=names)
    add("--budget", type=float, default=0.5, metavar="SECONDS", help="timing per case and contender (default: 0.5)")
    args = parser.parse_args(argv)
    if min([1, *(args.length or ()), *(args.size or ())]) < 1:
        parser.error("--length and --size need positive numbers")

    warnings.filterwarnings("ignore", "flex_attention called without")
    asked = {field.name: values for field in fields(Case) if (values := vars(args)[field.name])}
    cases = [Case(**dict(zip(asked, values, strict=True))) for values in itertools.product(*asked.values())]
    rows = {}
    for case in (case for case in (cases if asked else STANDARD) if case.has_peers):
        torch.compiler.reset()  # or a second length would turn symbolic
        rows[case] = row = measure(case.workload(), [CONTENDERS[name] for name in args.contenders], args.budget)
        print(case.spelling, case, *(f"{name} {outcome(x)}" for name, x in row.items()), sep=", ", file=sys.stderr)
    print(*(f"{key}: {value}" for key, value in machine.describe(torch.device("cpu")).items()), "", sep="\n")
    print(report(rows, args.contenders))
    return int(any(row["refcompiler"].status != "ok" for row in rows.values() if "refcompiler" in row))


if __name__ == "__main__":
    sys.exit(main())
