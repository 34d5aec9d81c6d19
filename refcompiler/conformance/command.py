"""The `refcompiler conformance` command."""

import argparse
import importlib
import sys
import time
from pathlib import Path

import torch

import refcompiler
from refcompiler.conformance import report
from refcompiler.conformance.check import run_case
from refcompiler.conformance.records import REFERENCES, Case, Result, Target
from refcompiler.conformance.suites import SUITES, list_cases
from refcompiler.conformance.workers import run_cases

QUICK_SAMPLE = 5
_SECONDS_BETWEEN_SAVES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to test").add_argument
    add("--device", default="cpu", help="a built-in or registered device (default: cpu)")
    add("--emulate", action="store_true", help="run the device's kernels on CPU tensors")
    add("--backend", default="refcompiler", help="score a peer instead: inductor, aot_eager, or another by its name")
    add("--reference", choices=REFERENCES, default="eager", help="cpu64 also judges eager, by float64 on the CPU")
    add("--mode", help="the compile mode, for cases that do not set their own")
    add("--warm", action="store_true", help="run each program from a cold cache and then from a warm one")
    add("--random-schedules", action="store_true", help="take random legal schedule choices, drawn by --seed")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="one that registers a device")

    add = parser.add_argument_group("which cases").add_argument
    add("--suite", nargs="+", default=[], choices=SUITES, metavar="NAME", help=f"of {', '.join(SUITES)} (default: all)")
    add("--op", nargs="+", default=[], metavar="PATTERN", help="names or shell patterns, as in 'linalg.*'")
    add("--dtype", nargs="+", default=[], help="names, or 'all' (default: float32 in OpInfo's suites, else all)")
    add("--sample", type=_count, metavar="N", help="a seeded sample of N cases from each suite")
    add("--quick", dest="sample", action="store_const", const=QUICK_SAMPLE, help=f"same as --sample {QUICK_SAMPLE}")
    add("--samples", type=_count, default=Target.samples, metavar="N", help="inputs per OpInfo entry; 0 for all")
    add("--seed", type=int, default=0, help="draws the cases and their inputs")
    add("--list", action="store_true", help="name the cases and run none")

    add = parser.add_argument_group("how to run").add_argument
    add("-j", "--jobs", type=_count, default=1, metavar="N", help="worker processes; 0 runs here, for a debugger")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="when a case counts as hung (default: 300)")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="write every result")
    add("--resume", action="store_true", help="keep the results that the --json file has, and run only the others")
    add("--table", type=Path, metavar="FILE", help="write the op x dtype x device table, in Markdown")
    add("--load", type=Path, nargs="+", metavar="FILE", help="run nothing; report on these JSON files side by side")
    add("--keep-kernels", type=Path, metavar="DIR", help="write the source of each kernel")
    add("-v", "--verbose", action="store_true", help="print every result, and the traceback of a crash")


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if no case is wrong or crashes, 1 if one does, and 2 if the request cannot be run."""
    try:
        for path in filter(None, (arguments.json, arguments.table)):
            path.parent.mkdir(parents=True, exist_ok=True)
        if arguments.resume and not arguments.json:
            raise ValueError("--resume needs --json")
        earlier = [arguments.json] if arguments.resume and arguments.json.exists() else []
        results = report.load_side_by_side(arguments.load or earlier)
        target, cases = (Target(), []) if arguments.load else _plan(arguments)
    except (ValueError, ImportError, OSError, refcompiler.RefcompilerError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if arguments.list:
        print(*cases, sep="\n")
        return 0
    try:
        done = {result.case for result in results if result.target == str(target)}
        if cases := [case for case in cases if case not in done]:
            _sweep(cases, target, arguments, results)
    finally:  # an interrupted sweep still reports what it has
        if arguments.json:
            report.save(results, arguments.json)
        if arguments.table:
            arguments.table.write_text(report.table(results))
        print(report.summary(results))
    return 0 if all(result.ok for result in results) else 1


def _plan(arguments: argparse.Namespace) -> tuple[Target, list[Case]]:
    for module in arguments.imports:
        importlib.import_module(module)
    names = ("device", "emulate", "backend", "mode", "samples", "seed", "keep_kernels", "warm", "random_schedules")
    settings = {name: getattr(arguments, name) for name in (*names, "reference")}
    target = Target(**settings, imports=tuple(arguments.imports))
    # Ask once, so that a missing device is one error and not one for each case.
    if target.backend == "refcompiler":
        refcompiler.compile(lambda: None, device=target.device, emulate=target.emulate, mode=target.mode)
    elif target.random_schedules:
        raise ValueError(f"only refcompiler has schedule choices, not {target.backend}")
    elif target.emulate:
        raise ValueError(f"only refcompiler can emulate a device, not {target.backend}")
    elif target.backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"torch.compile has no back end named {target.backend!r}")
    else:
        try:
            torch.empty(1, device=target.device)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"PyTorch cannot use the device {target.device!r}: {error}") from error
    cases = list_cases(target, arguments.suite, arguments.op, arguments.dtype, arguments.sample)
    if not cases:
        raise ValueError("no case passes these filters; --list with fewer of them shows what there is")
    return target, cases


def _sweep(cases: list[Case], target: Target, arguments: argparse.Namespace, results: list[Result]) -> None:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread of tqdm's may hold a lock when a worker is forked
    if arguments.jobs:
        arriving = run_cases(cases, target, arguments.jobs, arguments.timeout)
    else:
        arriving = (run_case(case, target) for case in cases)
    last_save = time.monotonic()
    with tqdm(arriving, str(target), total=len(cases), unit="case", disable=None) as progress:
        for result in progress:
            results.append(result)
            if arguments.resume and time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES:  # it may be killed
                report.save(results, arguments.json)
                last_save = time.monotonic()
            if arguments.verbose or not result.ok:
                progress.write(f"{result}\n{result.traceback if arguments.verbose else ''}".rstrip())
                progress.set_postfix(failed=sum(not each.ok for each in results))
                sys.stdout.flush()


def _count(text: str) -> int:
    if not text.isdigit():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
