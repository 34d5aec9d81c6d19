"""The part of `python -m benchmarks` that chooses programs from files and from seeds, and runs them."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders import CONTENDERS, Task
from benchmarks.report import outcome
from benchmarks.results import Results
from benchmarks.unseen import report, runner
from benchmarks.unseen.architectures import draw_architecture
from benchmarks.unseen.files import find_files
from benchmarks.unseen.programs import Drawn, draw_program
from benchmarks.unseen.runner import Entry

_TASKS = {"inference": Task.INFERENCE, "training": Task.TRAINING}
_DEFAULT_CONTENDERS = ("eager", "inductor", "refcompiler")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "programs that we did not tune on", "With any of the first three, the suites run only if --suite names them."
    ).add_argument
    add("--folder", type=Path, metavar="DIR", help="Python files that define Model, get_init_inputs and get_inputs")
    add("--draw", type=int, default=0, metavar="N", help="draw N programs, each a layer and two to five ops")
    add("--draw-architectures", type=int, default=0, metavar="N", help="draw N models of timm and transformers")
    add("--seed", type=int, default=0, help="that of the first draw; each further one takes the next (default: 0)")
    add("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS), help="default: both")
    add("--write", type=Path, metavar="DIR", help="write the drawn files here, and run nothing")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="for one file and task (default: 900)")


def is_asked_for(args: argparse.Namespace) -> bool:
    return bool(args.folder or args.draw or args.draw_architectures)


def mistakes(args: argparse.Namespace) -> Iterator[str]:
    if min(args.draw, args.draw_architectures, args.seed) < 0 or args.timeout <= 0:
        yield "--draw, --draw-architectures, --seed and --timeout need positive numbers"
    if args.folder and not args.folder.is_dir():
        yield f"--folder needs a folder, and {args.folder} is none"
    elif args.folder and not find_files(args.folder):
        yield f"there is no Python file in {args.folder}"
    if args.write and not (args.draw or args.draw_architectures):
        yield "--write needs --draw or --draw-architectures"
    if args.write and args.write.exists() and not args.write.is_dir():
        yield f"--write needs a folder, and {args.write} is a file"
    if args.draw_architectures and not args.write and importlib.util.find_spec("transformers") is None:
        yield "install transformers for --draw-architectures"
    if is_asked_for(args) and not args.write and not _entries(args, Path()):
        yield "no file or drawn program matches -k, --tasks and --contenders"


def _drawn(args: argparse.Namespace) -> Iterator[tuple[str, Drawn]]:
    for seed in range(args.seed, args.seed + args.draw):
        yield report.PROGRAMS, draw_program(seed)
    for seed in range(args.seed, args.seed + args.draw_architectures):
        yield report.ARCHITECTURES, draw_architecture(seed)


def write_drawn(args: argparse.Namespace, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for _, drawn in _drawn(args):
        (folder / f"{drawn.name}.py").write_text(drawn.text)


def _entries(args: argparse.Namespace, drawn_folder: Path) -> list[Entry]:
    files = [(source, drawn.name, drawn_folder / f"{drawn.name}.py") for source, drawn in _drawn(args)]
    for path in find_files(args.folder) if args.folder else ():
        files.append((report.FILES, path.relative_to(args.folder).as_posix(), path.absolute()))
    entries = []
    for source, file_name, path in files:
        for task in (task for word, task in _TASKS.items() if word in args.tasks):
            training = task == Task.TRAINING
            name = f"{file_name} ({'training' if training else 'inference'})"
            contenders = tuple(
                each for each in args.contenders or _DEFAULT_CONTENDERS if task in CONTENDERS[each].tasks
            )
            libraries = ("timm", "transformers") if source == report.ARCHITECTURES else ()
            if contenders and (args.words is None or any(word in name for word in args.words)):
                entries.append(Entry(report.group_of(source, training), name, path, training, contenders, libraries))
    return entries


def measure(args: argparse.Namespace, results: Results, root: Path) -> Iterator[None]:
    """Adds to `results`, and yields after each addition."""
    entries = [each for each in _entries(args, root / "drawn") if not (args.resume and each.name in results.rows())]
    if not entries:
        return
    write_drawn(args, root / "drawn")
    settings = runner.Settings(args.device, args.budget, args.timeout, root / "files")
    start = time.perf_counter()
    for number, (entry, finding) in enumerate(zip(entries, runner.run(entries, settings), strict=True), start=1):
        results.not_run.pop(entry.name, None)
        results.notes.pop(entry.name, None)
        if finding.row is None:
            results.not_run[entry.name] = told = finding.note
        else:
            results.add(entry.group, entry.name, finding.row)
            results.notes |= {entry.name: finding.note} if finding.note else {}
            told = ", ".join(f"{name} {outcome(each)}" for name, each in finding.row.measurements.items())
        start, taken = time.perf_counter(), time.perf_counter() - start
        print(f"[{number}/{len(entries)}] {entry.name}: {told} ({taken:.0f} s in all)", file=sys.stderr)
        yield
