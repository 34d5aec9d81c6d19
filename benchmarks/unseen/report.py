"""The report's sections for programs from files: each against the better of eager and Inductor, and their means."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from benchmarks.contenders import Task
from benchmarks.results import Results, Row, ratio
from benchmarks.tables import aligned, mean_of, times

FILES, PROGRAMS, ARCHITECTURES = "Files", "Drawn programs", "Drawn architectures"
_PEERS = ("eager", "inductor")
_CLIFFS = (0.9, 1.0)


def group_of(source: str, training: bool) -> str:
    return f"{source}, {'training' if training else 'inference'}"


def groups_in(results: Results) -> Iterator[tuple[str, dict[str, Row]]]:
    yield from ((group, rows) for group, rows in results.groups.items() if group not in set(Task))


def over_the_better(row: Row) -> float | None:
    """Of the peers that were timed. The summary says for how many programs one was not."""
    return ratio(min(filter(None, map(row.seconds, _PEERS)), default=None), row.seconds("refcompiler"))


def summary(results: Results) -> str:
    lines = []
    for group, rows in groups_in(results):
        lines += _summary_line(f"**{group}**", rows)
        if not group.startswith(FILES):
            kinds: dict[str, dict[str, Row]] = defaultdict(dict)
            for name, row in rows.items():
                kinds[name.split("_")[1]][name] = row
            lines += [line for kind in sorted(kinds) for line in _summary_line(kind, kinds[kind])]
    header = ["", "programs", "with both peers", "mean", "worst", *(f"under {times(cliff)}" for cliff in _CLIFFS)]
    return aligned([header, *lines]) if lines else ""


def _summary_line(title: str, rows: Mapping[str, Row]) -> Iterator[list[str]]:
    ratios = list(map(over_the_better, rows.values()))
    if known := [each for each in ratios if each is not None]:
        with_both = sum(all(map(row.seconds, _PEERS)) for row in rows.values())
        slow = (str(sum(each < cliff for each in known)) for cliff in _CLIFFS)
        yield [title, str(len(rows)), str(with_both), mean_of(ratios), times(min(known)), *slow]
