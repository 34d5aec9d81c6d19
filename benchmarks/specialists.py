"""Times programs for which people install a special library, beside eager, Inductor and that library."""

import argparse
import random
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from benchmarks import machine
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.floor import count_flops
from benchmarks.measure import Measurement, measure
from benchmarks.memory import peak_bytes
from benchmarks.programs import Maker, Program
from benchmarks.report import outcome
from benchmarks.results import ratio
from benchmarks.tables import Column, megabytes, table
from benchmarks.timing import interleave
from benchmarks.timing import measure as measuring
from benchmarks.wide_peers import Peer
from benchmarks.workload import Function, Workload

OURS, CPU = "refcompiler", torch.device("cpu")
LEAST_AGREEMENT = 0.98  # of a library's results with ours; it breaks ties in its own way


class OtherSizes(Maker):
    """Makes each size of a program up to half as large again, or a third smaller."""

    def __init__(self, program: Program, seed: str) -> None:
        super().__init__(CPU, False, program.dtype, program.backward)
        self.random = random.Random(seed)

    def sizes(self, *full: int, small: tuple[int, ...], large: tuple[int, ...] = ()) -> tuple[int, ...]:
        return tuple(round(size * 1.5 ** self.random.uniform(-1, 1)) for size in full)


@dataclass
class Row:
    measurements: dict[str, Measurement]
    floor: float | None  # the seconds that its products take at the best rate of a GEMM
    peak_bytes: int | None = None
    over_library: float | None = None

    def seconds(self, *names: str) -> float | None:
        return min(
            (x for name in names if name in self.measurements and (x := self.measurements[name].median)), default=None
        )

    def gain(self, *peers: str) -> float | None:
        return ratio(self.seconds(*peers), self.seconds(OURS))


def over_library(workload: Workload, ours: Function, theirs: Function, budget: float) -> float:
    """How many times as fast as the library we are, once the two have been seen to agree."""
    expected, found = workload.results(ours), workload.results(theirs)
    for name, result in found.items():
        close = torch.isclose(result, expected[name], rtol=1e-3, atol=1e-3 * float(expected[name].abs().max()))
        if (close if result.is_floating_point() else result == expected[name]).double().mean() < LEAST_AGREEMENT:
            raise AssertionError(f"the library disagrees in {name}")
    with workload.grad_mode():
        samples, _ = interleave({"ours": workload.step(ours), "theirs": workload.step(theirs)}, CPU, 2 * budget)
    return statistics.median(samples["theirs"]) / statistics.median(samples["ours"])


def run(workload: Workload, contenders: Sequence[Contender], peer: Peer | None, budget: float, rate: float) -> Row:
    torch.compiler.reset()
    ours = CONTENDERS[OURS].compile(workload.function)
    contenders = [replace(each, compile=lambda _: ours) if each.name == OURS else each for each in contenders]
    modules = workload.function.modules() if isinstance(workload.function, torch.nn.Module) else ()
    if any(isinstance(module, torch.nn.RNNBase) for module in modules):  # Inductor leaves those to eager mode
        contenders = [each for each in contenders if each.name != "inductor"]
    row = Row(measure(workload, contenders, budget), count_flops(workload) / rate or None)
    if row.seconds(OURS):
        with workload.grad_mode():
            row.peak_bytes = peak_bytes(workload.step(ours), CPU)
        if peer and peer.is_installed:
            row.over_library = over_library(workload, ours, peer.function, budget)
    return row


def main(name: str, description: str, programs: Mapping[str, Program], peers: Mapping[str, Peer]) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=description)
    add, names = parser.add_argument, ("eager", "inductor", OURS)
    add("-k", dest="words", action="append", metavar="WORD", help="only the programs whose names have this")
    add("--seed", type=int, help="draw other sizes than the usual ones")
    add("--contenders", nargs="+", choices=names[:-1], default=names[:-1], help="beside refcompiler")
    add("--budget", type=float, default=0.5, metavar="SECONDS", help="timing per case and contender (default: 0.5)")
    args = parser.parse_args()
    contenders, rate, rows = [CONTENDERS[each] for each in (*args.contenders, OURS)], measuring.gemm_rate(CPU), {}
    for key, program in programs.items():
        if not args.words or any(word in key for word in args.words):
            workload = program(CPU) if args.seed is None else program.build(OtherSizes(program, f"{key} {args.seed}"))
            rows[key] = row = run(workload, contenders, peers.get(key), args.budget, rate)
            print(key, *(f"{each} {outcome(x)}" for each, x in row.measurements.items()), sep=", ", file=sys.stderr)
    columns = [Column(x.name, lambda row, x=x: row.measurements.get(x.name), outcome) for x in contenders]
    columns += [
        Column("vs the better", lambda row: row.gain("eager", "inductor")),
        Column("vs the library", lambda row: row.over_library),
        Column("time over floor", lambda row: ratio(row.seconds(OURS), row.floor)),
        Column("peak", lambda row: row.peak_bytes, megabytes),
    ]
    print(*(f"{key}: {value}" for key, value in machine.describe(CPU).items()), "", table(rows, columns), sep="\n")
    return int(any(row.measurements[OURS].status != "ok" for row in rows.values()))
