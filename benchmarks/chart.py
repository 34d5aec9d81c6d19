"""Draws the README's chart: each workload's speed as a multiple of Inductor's."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.contenders import Task
from benchmarks.results import COLD, Results

# A colour and a marker each, so that the chart reads without colour too.
STYLES = {
    "eager": ("#8c8c8c", "x"),
    "inductor-freezing": ("#cc79a7", "v"),
    "onnxruntime": ("#e69f00", "s"),
    "refcompiler-freeze": ("#009e73", "D"),
    "refcompiler": ("#0072b2", "o"),
}

Panel = Mapping[str, Mapping[str, float | None]]  # ratios, by workload and then by contender


def draw(results: Results, path: Path) -> None:
    """The format follows the path's suffix."""
    import matplotlib
    from matplotlib.figure import Figure

    def speeds(*tasks: Task) -> Panel:
        rows = results.rows(tasks).items()
        return {name: {each: row.speedup(each, "inductor") for each in STYLES} for name, row in rows}

    starts = results.rows([Task.INFERENCE, Task.TRAINING]).items()
    layout = [
        {Task.PROGRAM: speeds(Task.PROGRAM), Task.TINY: speeds(Task.TINY)},
        {Task.INFERENCE: speeds(Task.INFERENCE), Task.TRAINING: speeds(Task.TRAINING)},
        {"Cold first result": {name: {"refcompiler": row.head_start(COLD)} for name, row in starts}},
    ]
    columns = [{title: known for title, panel in column.items() if (known := _known(panel))} for column in layout]
    columns = [column for column in columns if column]
    if not columns:
        raise ValueError("the chart needs a workload that was timed with both inductor and refcompiler")

    # Text stays text and ids are fixed, which keeps an SVG small and the same from one drawing to the next.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "refcompiler"}):
        figure = Figure(figsize=(max(3.7 * len(columns), 7), 5.2), layout="constrained")
        legend = {}
        for place, column in zip(figure.add_gridspec(1, len(columns)), columns, strict=True):
            grid = place.subgridspec(len(column), 1, height_ratios=[len(panel) for panel in column.values()])
            for cell, (title, panel) in zip(grid, column.items(), strict=True):
                legend |= _plot(figure.add_subplot(cell), title, panel)
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
        hardware = results.facts.get("Accelerator") or results.facts.get("CPU", "")
        figure.suptitle(f"Speed as a multiple of Inductor's (right of the line is faster). {hardware}")
        figure.savefig(path, dpi=100, metadata={"Date": None} if path.suffix == ".svg" else None)


def _known(panel: Panel) -> Panel:
    return {name: ratios for name, ratios in panel.items() if ratios["refcompiler"]}


def _plot(axes: Any, title: str, panel: Panel) -> dict[str, Any]:
    marks, values = {}, [1.0]
    for name, (colour, marker) in STYLES.items():
        points = [(ratios[name], place) for place, ratios in enumerate(panel.values()) if ratios.get(name)]
        if points:
            (marks[name],) = axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=5, zorder=3)
            values += [value for value, _ in points]
    low, high = min(values) / 1.15, max(values) * 1.15
    if high / low > 4:
        ticks = [(4.0 if high / low > 16 else 2.0) ** power for power in range(-4, 7)]
    else:
        ticks = [0.3, 0.5, 0.7, 1, 1.4, 2, 3]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(panel)), list(panel))
    axes.set(xlim=(low, high), ylim=(len(panel) - 0.5, -0.5))
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(color="#e8e8e8")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    mean = statistics.geometric_mean(ratios["refcompiler"] for ratios in panel.values())
    axes.set_title(f"{title}: {mean:.2f}x", fontsize=9, fontweight="bold")
    return marks
