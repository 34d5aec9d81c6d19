"""Results as JSON and as Markdown tables."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from refcompiler.conformance.records import Case, Outcome, Result


def save(results: Sequence[Result], path: Path) -> None:
    rows = [vars(result.case) | asdict(result) | {"case": str(result.case)} for result in results]
    totals = Counter(result.outcome for result in results)
    path.write_text(json.dumps({"torch": torch.__version__, "totals": totals, "results": rows}, indent=1) + "\n")


def load(path: Path) -> list[Result]:
    results = []
    for row in json.loads(path.read_text())["results"]:
        case = Case(row.pop("suite"), row.pop("op"), row.pop("dtype"))
        results.append(Result(**row | {"case": case, "outcome": Outcome(row["outcome"])}))
    return results


def summary(results: Sequence[Result]) -> str:
    """A row of counts for each suite and target."""
    counts: dict[tuple[str, str], Counter[Outcome]] = defaultdict(Counter)
    for result in results:
        counts[result.case.suite, result.target][result.outcome] += 1
    outcomes = [outcome for outcome in Outcome if any(count[outcome] for count in counts.values())]
    rows = [
        [suite, target, str(count.total()), *(str(count[outcome]) for outcome in outcomes), _generated_share(count)]
        for (suite, target), count in counts.items()
    ]
    return _markdown(["suite", "target", "cases", *outcomes, "share generated"], rows)


def _generated_share(count: Counter[Outcome]) -> str:
    """Among the cases where a compiler could give eager's values."""
    eligible = count.total() - count[Outcome.SKIPPED] - count[Outcome.RAISES] - count[Outcome.UPSTREAM]
    return f"{count[Outcome.GENERATED] / eligible:.0%}" if eligible else ""


def table(results: Sequence[Result]) -> str:
    """The summary, an op x dtype x device table for each suite, and the cause of every difference."""
    sections = ["# Conformance", summary(results)]
    for suite in dict.fromkeys(result.case.suite for result in results):
        cells = {(r.case.op, r.target, r.case.dtype): r.outcome for r in results if r.case.suite == suite}
        columns = sorted({(dtype, target) for _, target, dtype in cells})
        header = ["op", *(", ".join(filter(None, column)) for column in columns)]
        ops = sorted({op for op, _, _ in cells})
        rows = [[f"`{op}`", *(cells.get((op, target, dtype), "") for dtype, target in columns)] for op in ops]
        sections += [f"## {suite}", _markdown(header, rows)]
    if differing := [result for result in results if not result.ok or result.outcome == Outcome.UPSTREAM]:
        rows = sorted([f"`{r.case}`", r.target, r.outcome, r.cause.replace("|", "\\|")] for r in differing)
        sections += ["## Differences from eager", _markdown(["case", "target", "outcome", "cause"], rows)]
    return "\n\n".join(sections) + "\n"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded, so that it also reads in a terminal. The last column is not, as it may hold long text."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [*(max(len(line[column]) for line in lines) for column in range(len(header) - 1)), 0]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
