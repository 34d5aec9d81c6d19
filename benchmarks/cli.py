"""Times refcompiler beside eager, Inductor and ONNX Runtime, and checks the results. A full run takes over an hour."""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks import chart, growth, machine, traffic, worker
from benchmarks.cases import CASES, Case
from benchmarks.contenders import CONTENDERS, Task
from benchmarks.launches import Traffic
from benchmarks.report import markdown, outcome
from benchmarks.results import COLD, SET_UP, WARM, Results, Row
from benchmarks.runner import Runner
from benchmarks.unseen import command as unseen

SUITES = ("programs", "models", "gpu", "traffic", "growth")
EXTRAS = {
    COLD: "each compiler's first result from empty caches",
    SET_UP: "Inductor's first result with only its one-time set-up cached",
    WARM: "each compiler's first result from warm caches",
    "freezing": "Inductor with freezing",
    "dropout": "training with dropout",
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--suite",
        nargs="+",
        choices=(*SUITES, "all"),
        help="traffic counts plans for an H100 (default: all, but gpu only on a GPU)",
    )
    add("-k", dest="words", action="append", metavar="WORD", help="only workloads with this in their name; may repeat")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"any of {', '.join(CONTENDERS)}")
    add("--device", type=machine.available_device, default="cpu", metavar="{cpu,cuda,xpu}")
    add("--random-weights", action="store_true", help="load no checkpoints, so that no network is needed")
    add("--budget", type=float, default=1.0, metavar="SECONDS", help="timing per workload and contender (default: 1)")
    add("--jobs", type=int, default=1, metavar="N", help="prepare N workloads at once, and time no first results")
    add("--caches", type=Path, metavar="DIR", help="keep Inductor's caches here, for later runs with no cold starts")
    add("--json", type=Path, metavar="PATH", help="also write every sample to this file, after each workload")
    add("--resume", action="store_true", help="keep the workloads that the --json file has, and run only the others")
    add("--load", nargs="+", type=Path, default=[], metavar="JSON", help="merge earlier runs; alone, it runs nothing")
    add("--chart", type=Path, metavar="PATH", help="draw the results, as .svg or .png")
    unseen.add_arguments(parser)
    extras = parser.add_argument_group(
        "costly extras", "Each is measured on every workload, or on those that match its words: with no words, on none."
    )
    for name, text in EXTRAS.items():
        extras.add_argument(f"--{name}", dest=name, nargs="*", default=[""], metavar="WORD", help=text)
    return parser


def _matches(name: str, words: Sequence[str] | None) -> bool:
    return words is None or any(word in name for word in words)


def _contenders(case: Case, args: argparse.Namespace) -> list[str]:
    return [
        name
        for name, contender in CONTENDERS.items()
        if name in (args.contenders or CONTENDERS)
        and case.task in contender.tasks
        and not contender.unusable(args.device)
        and (name != "inductor-freezing" or _matches(case.name, args.freezing))
    ]


def _cases(args: argparse.Namespace) -> list[Case]:
    return [
        case
        for case in CASES.values()
        if case.suite in args.suite
        and _matches(case.name, args.words)
        and (case.task != Task.DROPOUT or _matches(case.name, args.dropout))
        and _contenders(case, args)
    ]


def _traffic_programs(args: argparse.Namespace) -> list[str]:
    return [name for name in traffic.WORKLOADS if _matches(name, args.words)] if "traffic" in args.suite else []


def _suites(args: argparse.Namespace) -> Sequence[str]:
    if args.suite and "all" not in args.suite:
        return args.suite
    if unseen.is_asked_for(args) and not args.suite:
        return ()
    if args.words or (args.contenders and not args.suite):
        return ("programs", "models")
    if args.load and not args.suite:
        return ()
    possible = {"traffic": importlib.util.find_spec("triton"), "gpu": args.device.type != "cpu"}
    return [suite for suite in SUITES if possible.get(suite, True)]


def _mistakes(args: argparse.Namespace) -> Iterator[str]:
    yield from filter(None, (CONTENDERS[name].unusable(args.device) for name in args.contenders or ()))
    yield from unseen.mistakes(args)
    cases = _cases(args)
    if args.resume and not args.json:
        yield "--resume needs --json"
    if args.jobs < 1:
        yield "--jobs needs a positive number"
    if args.suite and not (cases or _traffic_programs(args) or "growth" in args.suite):
        yield f"nothing matches; there are {', '.join(CASES)}"
    for extra in EXTRAS:
        for word in vars(args)[extra]:
            if not any(word in name for name in CASES):
                yield f"--{extra} {word} matches nothing; there are {', '.join(CASES)}"
    needs = {
        "transformers": any(case.suite == "models" or "amp_train" in case.name for case in cases)
        and "the models (or pass --suite programs)",
        "triton": "traffic" in args.suite and "the traffic suite",
        "matplotlib": args.chart and "--chart",
    }
    for package, purpose in needs.items():
        if purpose and importlib.util.find_spec(package) is None:
            yield f"install {package} for {purpose}"
    for flag, path in (("--json", args.json), ("--chart", args.chart)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            yield f"{flag} needs a file in a folder that exists, not {path}"
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        yield f"--chart needs a name that ends in .svg or .png, not {args.chart}"


def _growth(environment: Mapping[str, Path]) -> Iterator[growth.Growth]:
    """Each figure has a new process, so that none gains from what another left memoized."""
    for nodes in growth.SIZES:
        seconds, peak = (
            worker.launch(worker.evaluate, figure, nodes, environment=environment).get("value")
            for figure in (growth.stage_seconds, growth.stage_peak_bytes)
        )
        if seconds and peak:
            yield growth.Growth(nodes, seconds, peak)


def _measure(args: argparse.Namespace, results: Results, root: Path) -> Iterator[None]:
    """Adds to `results`, and yields after each addition."""
    runner = Runner(root, args.device, args.random_weights, args.budget, results.weights, args.jobs)
    cases = [case for case in _cases(args) if not (args.resume and case.name in results.rows())]

    def run(number: int, case: Case) -> tuple[Case, Row]:
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr)
        start = time.perf_counter()
        states = [state for state in (COLD, SET_UP, WARM) if _matches(case.name, vars(args)[state])]
        row = runner.run(case, _contenders(case, args), states)
        summary = ", ".join(f"{name} {outcome(each)}" for name, each in row.measurements.items())
        print(f"    {case.name}: {summary} ({time.perf_counter() - start:.0f} s in all)", file=sys.stderr)
        return case, row

    pool = ThreadPoolExecutor(args.jobs)
    try:
        for done in as_completed([pool.submit(run, *each) for each in enumerate(cases, start=1)]):
            case, row = done.result()
            results.add(case.task, case.name, row)
            yield
    finally:
        pool.shutdown(cancel_futures=True)
    yield from unseen.measure(args, results, root)
    with tempfile.TemporaryDirectory() as folder:
        environment = {"REFCOMPILER_CACHE_DIR": Path(folder)}
        results.unfinished = [suite for suite in results.unfinished if suite not in args.suite]
        if programs := _traffic_programs(args):
            for compiler in (name for name in traffic.COMPILERS if name in (args.contenders or CONTENDERS)):
                plans = traffic.plans(compiler, programs)
                results.unfinished += ["traffic"] if len(plans) < len(programs) else []
                for name, plan in plans.items():
                    results.traffic.setdefault(name, {})[compiler] = Traffic.of(*plan)
                yield
        if "growth" in args.suite:
            results.growth = list(_growth(environment))
            results.unfinished += ["growth"] if len(results.growth) < len(growth.SIZES) else []
    yield


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    args.suite = _suites(args)
    for mistake in _mistakes(args):
        parser.error(mistake)
    if args.write:
        unseen.write_drawn(args, args.write)
        return 0
    results = Results()
    for path in [*args.load, *([args.json] if args.resume and args.json.exists() else [])]:
        try:
            results.load(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not the JSON of a run ({type(error).__name__}: {error})")
    if args.suite or unseen.is_asked_for(args):
        results.add_facts(machine.describe(args.device))

    with tempfile.TemporaryDirectory(prefix="refcompiler-benchmark-") as scratch:
        for _ in _measure(args, results, (args.caches or Path(scratch)).absolute()):
            if args.json:
                results.write(args.json)
    print(markdown(results))
    if args.chart:
        try:
            chart.draw(results, args.chart)
        except ValueError as error:
            parser.error(str(error))
    return 0 if results.ok else 1
