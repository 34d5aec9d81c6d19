"""Compares small models of transformers, timm and diffusers, and uses of torch.func, with eager on the CPU.

    python -m tools.architectures
    python -m tools.architectures --only timm 'Bert*'
    python -m tools.architectures --sample 30 --backend inductor
    python -m tools.architectures --resume

Each case has a process of its own, and three stages: inference, inference at a second shape, and a training step.
It exits with 1 if a case is wrong, fails or is invalid. The journal has each traceback.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tools import environments
from tools.architectures import catalogue, libraries, report, runner
from tools.architectures.check import OURS, STAGES

JOURNAL = environments.ROOT / "build" / "architectures.jsonl"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="libraries or names of cases")
    parser.add_argument("--sample", type=int, metavar="N", help="a seeded draw of that many cases")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all three")
    parser.add_argument("--list", action="store_true", help="print the cases, and run none")
    parser.add_argument("--backend", default=OURS, help="another back end of torch.compile, such as inductor")
    parser.add_argument("--resume", action="store_true", help="leave out the cases that the journal has as passed")
    parser.add_argument("--journal", type=Path, default=JOURNAL, help="default: build/architectures.jsonl")
    parser.add_argument(
        "--timeout", type=float, default=runner.Settings.timeout, metavar="SECONDS", help="for one stage"
    )
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    given = parser.parse_args(argv)
    try:
        cases = catalogue.matching(given.only)
    except LookupError as error:
        parser.error(str(error))
    if given.sample is not None:
        cases = catalogue.sample(cases, given.sample)
    if given.list:
        print(*cases, sep="\n")
        return 0

    journal = given.journal.resolve()
    earlier = runner.read_journal(journal, given.backend) if given.resume else {}
    passed = {name for name, record in earlier.items() if record.has_passed(given.stages)}
    waiting = [case for case in cases if str(case) not in passed]
    needed = {case.library for case in waiting}
    if python := libraries.python_with(needed):
        return environments.run_module(python, "tools.architectures", [*argv, "--journal", str(journal)])
    if waiting:
        libraries.load(needed)
        runner.warm_up(given.backend)
    for record in runner.run(waiting, runner.Settings(given.backend, given.stages, given.timeout), journal):
        print(report.describe(record), flush=True)

    latest = runner.read_journal(journal, given.backend)
    records = [latest[str(case)] for case in cases]
    print(f"\n{report.table(records)}")
    return int(not all(record.ok for record in records))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
