"""Turns records into lines of progress, and into a table in Markdown."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tools.architectures.check import Outcome
from tools.architectures.runner import Record


def describe(record: Record) -> str:
    """A line for the case, and one for each stage that is not right."""
    lines = [f"{record.case}: {record.outcome} ({record.seconds:.0f} s)"]
    for finding in record.findings:
        if finding.outcome is not Outcome.RIGHT:
            lines.append(f"    {finding.stage}: {finding.outcome}: {finding.detail}")
    return "\n".join(lines)


def table(records: Sequence[Record]) -> str:
    """How many cases of each library had each outcome, and how many were a single graph in each stage."""
    by_library: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        by_library[record.case.partition("/")[0]].append(record)
    headings = ["Library", "Cases", *(outcome.capitalize() for outcome in Outcome), "One graph"]
    lines = [_row(headings), "|---|" + "--:|" * (len(headings) - 1)]
    for library, members in (by_library | {"All": list(records)}).items():
        counts = Counter(record.outcome for record in members)
        whole = sum(all(finding.graphs == 1 for finding in record.findings) for record in members)
        lines.append(_row([library, len(members), *(counts[outcome] for outcome in Outcome), whole]))
    return "\n".join(lines)


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
