"""Results as JSON and as Markdown tables."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from refcompiler.conformance.records import Case, Outcome, Result

_HOW_TO_READ_ERRORS = (
    "The two numbers after an outcome are the worst errors of compiled code and of the device's eager mode, against "
    "float64 on the CPU. Each is a share of its bound, so over 1 is out of bounds."
)


def save(results: Sequence[Result], path: Path) -> None:
    rows = [vars(result.case) | asdict(result) | {"case": str(result.case)} for result in results]
    totals = Counter(result.outcome for result in results)
    for row, result in zip(rows, results, strict=True):  # JSON has no infinity
        row["errors"] = {name: share if math.isfinite(share) else "inf" for name, share in result.errors.items()}
    text = json.dumps({"torch": torch.__version__, "totals": totals, "results": rows}, indent=1) + "\n"
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text)
    else:  # so that a run which is killed leaves a whole file
        (unfinished := path.with_name(f"{path.name}.part")).write_text(text)
        unfinished.replace(path)


def load(path: Path) -> list[Result]:
    results = []
    for row in json.loads(path.read_text())["results"]:
        case = Case(row.pop("suite"), row.pop("op"), row.pop("dtype"))
        errors = {name: float(share) for name, share in row.get("errors", {}).items()}
        results.append(Result(**row | {"case": case, "outcome": Outcome(row["outcome"]), "errors": errors}))
    return results


def load_side_by_side(paths: Sequence[Path]) -> list[Result]:
    """Two machines may have devices of one name. Runs of the same cases on such a target go by their files' names."""
    runs = {path: load(path) for path in paths}
    times_run = Counter((result.target, result.case) for results in runs.values() for result in results)
    repeated = {target for (target, _), count in times_run.items() if count > 1}
    return [
        replace(result, target=f"{result.target} ({path})") if result.target in repeated else result
        for path, results in runs.items()
        for result in results
    ]


def summary(results: Sequence[Result]) -> str:
    """A row of counts for each suite and target."""
    counts: dict[tuple[str, str], Counter[Outcome]] = defaultdict(Counter)
    for result in results:
        counts[result.case.suite, result.target][result.outcome] += 1
    outcomes = [outcome for outcome in Outcome if any(count[outcome] for count in counts.values())]
    header = ["suite", "target", "cases", *outcomes, "share generated"]
    rows = [
        [suite, target, str(count.total()), *(str(count[outcome]) for outcome in outcomes), _generated_share(count)]
        for (suite, target), count in counts.items()
    ]
    if judged := Counter((result.case.suite, result.target) for result in results if result.errors):
        header.append("judged by float64")
        rows = [[*row, str(judged[key])] for row, key in zip(rows, counts, strict=True)]
    return _markdown(header, rows)


def _generated_share(count: Counter[Outcome]) -> str:
    """Among the cases where a compiler could give eager's values."""
    left_aside = (Outcome.SKIPPED, Outcome.RAISES, Outcome.UPSTREAM, Outcome.INEXACT, Outcome.EAGER_WRONG)
    eligible = count.total() - sum(count[outcome] for outcome in left_aside)
    return f"{count[Outcome.GENERATED] / eligible:.0%}" if eligible else ""


def table(results: Sequence[Result]) -> str:
    """The summary, an op x dtype x device table for each suite, and the cause of every difference."""
    sections = ["# Conformance", summary(results)]
    if any(result.errors for result in results):
        sections.append(_HOW_TO_READ_ERRORS)
    for suite in dict.fromkeys(result.case.suite for result in results):
        cells = {(r.case.op, r.target, r.case.dtype): _cell(r) for r in results if r.case.suite == suite}
        columns = sorted({(dtype, target) for _, target, dtype in cells})
        header = ["op", *(", ".join(filter(None, column)) for column in columns)]
        ops = sorted({op for op, _, _ in cells})
        rows = [[f"`{op}`", *(cells.get((op, target, dtype), "") for dtype, target in columns)] for op in ops]
        sections += [f"## {suite}", _markdown(header, rows)]
    if differing := [result for result in results if result.outcome.severity >= Outcome.INEXACT.severity]:
        rows = sorted([f"`{r.case}`", r.target, r.outcome, r.cause.replace("|", "\\|")] for r in differing)
        sections += ["## Differences", _markdown(["case", "target", "outcome", "cause"], rows)]
    return "\n\n".join(sections) + "\n"


def _cell(result: Result) -> str:
    errors = " / ".join(f"{result.errors[name]:.2g}" for name in ("compiled", "eager") if result.errors)
    return f"{result.outcome} {errors}".rstrip()


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded, so that it also reads in a terminal. The last column is not, as it may hold long text."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [*(max(len(line[column]) for line in lines) for column in range(len(header) - 1)), 0]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
