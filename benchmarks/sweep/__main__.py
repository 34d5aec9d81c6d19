"""Times ops one at a time beside eager and Inductor, checks each result, and lists the worst.

The whole sweep takes hours from empty caches, nearly all of it in Inductor's compiles, which its cache keeps. So run
slices: with --json, each adds to the results of the others.
"""

import argparse
import fnmatch
import hashlib
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import Reference
from benchmarks.contenders import CONTENDERS
from benchmarks.sweep import forms
from benchmarks.sweep.ops import FAMILIES, OPS
from benchmarks.tables import aligned, duration, mean_of, times
from benchmarks.timing import orders, seconds_per_call

OURS, PEERS = "refcompiler", ("eager", "inductor")
CLIFF = 0.9
ROUNDS, SAMPLE_SECONDS = 12, 0.002
CPU = torch.device("cpu")

# Seconds by contender, from one run, and under "fault" what was wrong with our result.
Row = dict[str, Any]


def measure(op: str, form: str, peers: Sequence[str], timed: bool = True) -> Row | None:
    """None if eager cannot run the case. A peer that fails to compile is left out."""
    torch.compiler.reset()
    if (workload := forms.workload(OPS[op], forms.parse(form))) is None:
        return None
    steps, row = {}, {}
    with workload.grad_mode():
        for name in (OURS, *peers):
            function = CONTENDERS[name].compile(workload.function)
            try:
                steps[name] = workload.step(function)
                steps[name]()
            except Exception as error:
                if name == OURS:
                    return {"fault": f"{type(error).__name__}: {error}".partition("\n")[0]}
                del steps[name]
            if name == OURS and not (verdict := Reference(workload).check(function)).ok:
                row["fault"] = str(verdict)
        if not timed:
            return row
        calls = {name: math.ceil(SAMPLE_SECONDS / seconds_per_call(step, CPU)) for name, step in steps.items()}
        samples: dict[str, list[float]] = {name: [] for name in steps}
        for name in itertools.chain(*itertools.islice(orders(list(steps)), ROUNDS)):
            samples[name].append(seconds_per_call(steps[name], CPU, calls[name]))
    # The lower quartile, because whatever else the machine does only ever adds time.
    return row | {name: statistics.quantiles(taken)[0] for name, taken in samples.items()}


def speedup(row: Row) -> float | None:
    """Over the better of the peers that ran."""
    peers = [row[name] for name in PEERS if name in row]
    return min(peers) / row[OURS] if peers and OURS in row else None


def report(rows: dict[str, Row], under: float) -> str:
    ratios = {case: ratio for case, row in rows.items() if (ratio := speedup(row)) is not None}
    slices = {name: [case for case in ratios if case.split()[0] in ops] for name, ops in FAMILIES.items()}
    for case in ratios:
        slices.setdefault(case.split()[1], []).append(case)
    summary = [["", "cases", "with Inductor", "mean", f"under {times(CLIFF)}"]]
    for title, cases in (slices | {"**all**": list(ratios)}).items():
        if cases:
            both, slow = sum("inductor" in rows[case] for case in cases), sum(ratios[case] < CLIFF for case in cases)
            summary.append([title, str(len(cases)), str(both), mean_of([ratios[case] for case in cases]), str(slow)])
    worst = [["", OURS, *PEERS, "over the better"]]
    for case in sorted(ratios, key=ratios.__getitem__):
        if ratios[case] < under:
            worst.append([case, *(duration(rows[case].get(name)) for name in (OURS, *PEERS)), times(ratios[case])])
    faults = "\n".join(f"WRONG {case}: {row['fault']}" for case, row in rows.items() if "fault" in row)
    return "\n\n".join(filter(None, [*(aligned(lines) for lines in (worst, summary) if lines[1:]), faults]))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", default=["*"], metavar="OP", help=f"names, patterns, or any of {', '.join(FAMILIES)}")
    add("--forms", nargs="+", default=list(forms.FORMS), help=f"any of {', '.join(forms.FORMS)}, or several with +")
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--sample", type=int, metavar="N", help="only so many of the cases, always the same, and more with a larger N")
    add("--json", type=Path, metavar="PATH", help="add the results to this file, and report on the slice of it")
    add("--new", action="store_true", help="skip the cases that the file has, with these peers")
    add("--again", type=float, metavar="RATIO", help="run only the cases that the file has under this ratio")
    add("--seconds", type=float, default=math.inf, help="start no case after this long; 0 only reports")
    add("--prepare", action="store_true", help="compile and check, to fill the caches, and time nothing")
    add("--under", type=float, default=CLIFF, metavar="RATIO", help=f"list the cases under this (default: {CLIFF})")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, start = parser.parse_args(argv), time.monotonic()
    chosen = [list(FAMILIES.get(word, ())) or fnmatch.filter(OPS, word) for word in args.ops]
    if not all(chosen):
        parser.error(f"{args.ops[chosen.index([])]} matches nothing; there are {', '.join(OPS)}")
    if unknown := {part for form in args.forms for part in form.split("+")} - forms.FORMS.keys():
        parser.error(f"there is no form {min(unknown)}")
    cases = [f"{op} {form}" for op in dict.fromkeys(itertools.chain(*chosen)) for form in args.forms]
    if args.sample is not None:
        cases = sorted(cases, key=lambda case: hashlib.sha256(case.encode()).digest())[: args.sample]
    rows: dict[str, Row] = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for case in cases:
        if time.monotonic() - start >= args.seconds:
            break
        if args.new and case in rows and (not rows[case] or rows[case].keys() >= set(args.peers)):
            continue
        if args.again and (speedup(rows.get(case, {})) or math.inf) >= args.again:
            continue
        row = measure(*case.split(), args.peers, timed=not args.prepare)
        if not args.prepare or row:
            rows[case] = row or {}
        if args.json and not args.prepare:
            args.json.write_text(json.dumps(rows, indent=1))
    shown = {case: rows[case] for case in cases if case in rows}
    print(report(shown, args.under))
    return any("fault" in row for row in shown.values())


if __name__ == "__main__":
    sys.exit(int(main()))
