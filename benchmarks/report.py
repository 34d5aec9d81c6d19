"""Turns measurements into Markdown tables and JSON."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.measure import Measurement

Row = Mapping[str, Measurement]


@dataclass
class Report:
    """`groups` maps a group's title to its rows by workload. Each group has its own table and geometric means."""

    contenders: Sequence[Contender]
    facts: dict[str, str]
    groups: dict[str, dict[str, Row]] = field(default_factory=dict)

    def add(self, group: str, workload: str, row: Row) -> None:
        self.groups.setdefault(group, {})[workload] = row

    @property
    def ok(self) -> bool:
        ours = [contender.name for contender in self.contenders if contender.ours]
        return all(row[name].status == "ok" for rows in self.groups.values() for row in rows.values() for name in ours)

    def markdown(self) -> str:
        sections = ["\n".join(f"- {name}: {value}" for name, value in self.facts.items())]
        for title, rows in self.groups.items():
            sections += [f"### {title}", self._table(rows)]
        sections.append(
            'Times are medians of interleaved samples. "A vs B" is the time of B over that of A: A wins above 1.\n'
            "A first call includes compiling, with each compiler's on-disk cache as this run found it."
        )
        failures = [
            f"- {workload}, {name}, {each.status}: {each.detail}"
            for rows in self.groups.values()
            for workload, row in rows.items()
            for name, each in row.items()
            if each.status != "ok"
        ]
        if failures:
            return "\n\n".join([*sections, "### Failures", "\n".join(failures)])
        return "\n\n".join([*sections, "Every result agrees with eager."])

    def json(self) -> dict[str, Any]:
        groups = {
            title: {
                "workloads": {
                    workload: {name: {"median": each.median, **asdict(each)} for name, each in row.items()}
                    for workload, row in rows.items()
                },
                "geometric_means": {f"{a} vs {b}": mean_speedup(rows, a, b)[0] for a, b in self._pairs()},
            }
            for title, rows in self.groups.items()
        }
        return {"ok": self.ok, "time_unit": "seconds", "facts": self.facts, "groups": groups}

    def _pairs(self) -> list[tuple[str, str]]:
        present = {contender.name for contender in self.contenders}
        return [(each.name, rival) for each in self.contenders for rival in each.rivals if rival in present]

    def _table(self, rows: Mapping[str, Row]) -> str:
        names = [contender.name for contender in self.contenders]
        compilers = [name for name in names if name != "eager"]
        pairs = self._pairs()
        lines = [["", *names, *(f"{a} vs {b}" for a, b in pairs), *(f"first call, {name}" for name in compilers)]]
        for workload, row in rows.items():
            times = [outcome(row[name]) for name in names]
            ratios = [_ratio(speedup(row, *pair)) for pair in pairs]
            lines.append([workload, *times, *ratios, *(duration(row[name].first_call) for name in compilers)])
        means = [
            _ratio(mean) + (f" ({count} of {len(rows)})" if 0 < count < len(rows) else "")
            for mean, count in (mean_speedup(rows, *pair) for pair in pairs)
        ]
        if means:
            lines.append(["**geometric mean**", *[""] * len(names), *means, *[""] * len(compilers)])
        return _aligned(lines)


def speedup(row: Row, name: str, rival: str) -> float | None:
    own, other = row[name].median, row[rival].median
    return None if own is None or other is None else other / own


def mean_speedup(rows: Mapping[str, Row], name: str, rival: str) -> tuple[float | None, int]:
    """The geometric mean over the workloads that both got right, and how many those are."""
    ratios = [ratio for row in rows.values() if (ratio := speedup(row, name, rival)) is not None]
    return statistics.geometric_mean(ratios) if ratios else None, len(ratios)


def outcome(measurement: Measurement) -> str:
    return duration(measurement.median) if measurement.status == "ok" else measurement.status.upper()


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    """A Markdown table, padded so that it reads well in a terminal too."""
    first, *rest = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    return "\n".join(
        "| " + " | ".join([label.ljust(first), *map(str.rjust, cells, rest)]) + " |"
        for label, *cells in (lines[0], rule, *lines[1:])
    )
