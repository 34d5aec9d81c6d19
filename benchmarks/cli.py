"""The benchmark's command line: times eager, Inductor and refcompiler side by side, and checks their results."""

import argparse
import copy
import faulthandler
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.contenders import CONTENDERS, default_contenders, warm_up_tracing
from benchmarks.measure import measure
from benchmarks.models import MODELS, Loader, Model
from benchmarks.programs import PROGRAMS
from benchmarks.report import Report, outcome
from benchmarks.workload import Workload


@dataclass(frozen=True)
class Case:
    """A row of the report. Its workload is built when its turn comes, so that only one is in memory."""

    suite: str
    group: str
    name: str
    build: Callable[[], Workload]


def all_cases(device: torch.device, loader: Loader) -> Iterator[Case]:
    for name, program in PROGRAMS.items():
        yield Case("programs", "Memory-bound programs", name, partial(program, device))
    for group, suffix, training in (("Models, inference", "infer", False), ("Models, training", "train", True)):
        for name, model in MODELS.items():
            yield Case("models", group, f"{name}_{suffix}", partial(resident_model, loader, model, device, training))


def resident_model(loader: Loader, model: Model, device: torch.device, training: bool) -> Workload:
    """Loaded weights are a mapping of the checkpoint file. A copy cannot be paged out in the middle of a sample."""
    return copy.deepcopy(loader.workload(model, device, training))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", choices=("programs", "models", "all"), default="all")
    add("-k", dest="words", action="append", metavar="WORD", help="only workloads with this in their name; may repeat")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"any of {', '.join(CONTENDERS)}")
    add("--device", type=machine.available_device, default="cpu", metavar="{cpu,cuda,xpu}")
    add("--random-weights", action="store_true", help="load no checkpoints, so that no network is needed")
    add("--budget", type=float, default=1.0, metavar="SECONDS", help="timing per workload and contender (default: 1)")
    add("--json", type=Path, metavar="PATH", help="also write every sample to this file")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    usable = default_contenders(args.device)
    contenders = [CONTENDERS[name] for name in dict.fromkeys(args.contenders)] if args.contenders else usable
    if unusable := [contender.name for contender in contenders if contender not in usable]:
        parser.error(f"{unusable[0]} needs --device cuda or --device xpu")
    loader = Loader(args.random_weights)
    cases = [
        case
        for case in all_cases(args.device, loader)
        if args.suite in (case.suite, "all") and any(word in case.name for word in args.words or [""])
    ]
    if not cases:
        parser.error(f"nothing matches; there are {', '.join(case.name for case in all_cases(args.device, loader))}")
    if any(case.suite == "models" for case in cases) and importlib.util.find_spec("transformers") is None:
        parser.error("the models need transformers: install it, or pass --suite programs")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a file in a folder that exists, not {args.json}")

    # A fault in generated code ends the process, and then only this says where.
    faulthandler.enable(sys.__stderr__)
    warm_up_tracing()
    report = Report(contenders, machine.describe(args.device))
    for number, case in enumerate(cases, start=1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr)
        row = measure(case.build(), contenders, args.budget)
        print("    " + ", ".join(f"{name} {outcome(each)}" for name, each in row.items()), file=sys.stderr)
        report.add(case.group, case.name, row)
        if loader.weights:
            report.facts["Weights"] = ", ".join(f"{name} ({kind})" for name, kind in loader.weights.items())
        # Written as it grows, so that a run that is cut short leaves its rows behind.
        if args.json:
            args.json.write_text(json.dumps(report.json(), indent=1) + "\n")
    print(report.markdown())
    return 0 if report.ok else 1
