"""Formats figures and Markdown tables."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def megabytes(size: float | None) -> str:
    return "-" if size is None else f"{size / 1e6:.{1 if size >= 1e5 else 4}f} MB"


def millions(count: float | None) -> str:
    return "-" if count is None else f"{count / 1e6:.2f} M"


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def mean_of(ratios: Sequence[float | None]) -> str:
    """The geometric mean, which says so if it leaves any out."""
    known = [value for value in ratios if value is not None]
    if not known:
        return "-"
    return times(statistics.geometric_mean(known)) + (f" ({len(known)} of {len(ratios)})" if None in ratios else "")


@dataclass(frozen=True)
class Column:
    """A column of ratios, which is what `times` shows, ends in their geometric mean."""

    title: str
    value: Callable[[Any], Any]
    show: Callable[[Any], str] = times


def table(rows: Mapping[str, Any], columns: Sequence[Column]) -> str:
    """Leaves out the rows and the columns that have no value, and is empty if they all are."""
    columns = [column for column in columns if any(column.value(row) is not None for row in rows.values())]
    rows = {name: row for name, row in rows.items() if any(column.value(row) is not None for column in columns)}
    if not rows:
        return ""
    lines = [["", *(column.title for column in columns)]]
    for name, row in rows.items():
        lines.append([name, *("-" if (value := each.value(row)) is None else each.show(value) for each in columns)])
    means = [mean_of(list(map(each.value, rows.values()))) if each.show is times else "" for each in columns]
    if len(rows) > 1 and any(means):
        lines.append(["**geometric mean**", *means])
    return aligned(lines)


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """A Markdown table, padded so that it reads well in a terminal too."""
    first, *rest = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    return "\n".join(
        "| " + " | ".join([label.ljust(first), *map(str.rjust, cells, rest)]) + " |"
        for label, *cells in (lines[0], rule, *lines[1:])
    )
