"""Turns results into a Markdown report."""

from collections.abc import Iterator, Mapping
from functools import partial
from operator import attrgetter, methodcaller

from benchmarks.contenders import CONTENDERS, Task
from benchmarks.launches import LARGE, PROCESSORS, Traffic
from benchmarks.measure import Measurement
from benchmarks.results import COLD, SET_UP, WARM, Results, Row, ratio
from benchmarks.tables import Column, duration, megabytes, table
from benchmarks.targets import scorecard
from benchmarks.unseen import report as unseen

Section = tuple[str, str, str]  # a title, a table, and a note on how to read it

_NOTES = {
    Task.DROPOUT: "Inductor and refcompiler-fast draw other random numbers than eager, so their results are only "
    "checked to be finite. refcompiler is checked against eager from the same seed.",
}


def markdown(results: Results) -> str:
    weights = ", ".join(f"{name} ({kind})" for name, kind in results.weights.items())
    facts = results.facts | ({"Weights": weights} if weights else {})
    parts = [
        "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        'Run times are medians of interleaved samples. "A vs B" is the cost of B over that of A: A wins above 1.',
    ]
    sections = [
        *_run_times(results),
        *_files(results),
        _device_times(results),
        _first_results(results),
        _peak_memory(results),
        *_floors(results),
        _traffic(results),
        _growth(results),
        ("Goals", scorecard(results), "Each comparison is a geometric mean."),
    ]
    for title, body, note in sections:
        if body:
            parts += [f"### {title}", body, note]
    failures = [
        f"- {workload}, {name}, {each.status}: {each.detail}"
        for workload, row in results.rows().items()
        for name, each in row.measurements.items()
        if each.status != "ok"
    ] + [f"- the {suite} suite did not finish" for suite in results.unfinished]
    parts += ["### Failures", "\n".join(failures)] if failures else ["No result failed its check against eager."]
    for title, remarks in (("Not run", results.not_run), ("Notes", results.notes)):
        if remarks:
            parts += [f"### {title}", "\n".join(f"- {name}: {text}" for name, text in remarks.items())]
    unjudged = [
        f"- {workload}, {name}: {each.unjudged} results"
        for workload, row in results.rows().items()
        for name, each in row.measurements.items()
        if each.unjudged
    ]
    if unjudged:
        parts += ["### Not judged", "Eager is so far from float64 in these that zeros would pass.", "\n".join(unjudged)]
    return "\n\n".join(filter(None, parts))


def outcome(measurement: Measurement) -> str:
    return duration(measurement.median) if measurement.status == "ok" else measurement.status.upper()


def _outcomes() -> list[Column]:
    return [Column(name, lambda row, name=name: row.measurements.get(name), outcome) for name in CONTENDERS]


def _run_times(results: Results) -> Iterator[Section]:
    columns = _outcomes()
    for name, contender in CONTENDERS.items():
        columns += [Column(f"{name} vs {rival}", methodcaller("speedup", name, rival)) for rival in contender.rivals]
    for task in Task:
        yield task, table(results.rows([task]), columns), _NOTES.get(task, "")


def _files(results: Results) -> Iterator[Section]:
    columns = [*_outcomes(), Column("refcompiler vs the better peer", unseen.over_the_better)]
    columns.append(Column("times the floor", lambda row: ratio(row.seconds("refcompiler"), _least(results, row))))
    for group, rows in unseen.groups_in(results):
        yield group, table(rows, columns), ""
    note = "Each ratio is against the better of eager and Inductor, or against the one of them that could be timed."
    yield "Programs that we did not tune on", unseen.summary(results), note


def _device_times(results: Results) -> Section:
    def saving(row: Row) -> float | None:
        return ratio(row.device_seconds("inductor"), row.device_seconds("refcompiler"))

    columns = [Column(name, methodcaller("device_seconds", name), duration) for name in CONTENDERS]
    columns.append(Column("refcompiler vs inductor", saving))
    return "Time on the accelerator", table(results.rows(), columns), "The sum of a step's kernels, by the profiler."


def _first_results(results: Results) -> Section:
    states = (COLD, SET_UP, WARM)
    keys = [f"{name}, {state}" for name in ("inductor", "refcompiler") for state in states]
    columns = [Column(key, lambda row, key=key: row.starts.get(key), duration) for key in keys]
    columns += [Column(f"vs inductor, {state}", methodcaller("head_start", state)) for state in states]
    note = (
        "One sample each, from after torch is imported and the model is loaded. The compiler's imports and any "
        "backward pass are included. Cold is from empty caches, warm from those of an earlier process. With set-up, "
        "Inductor has only its probes of the processor and its precompiled headers, and is held against our cold start."
    )
    return "First result in a new process", table(results.rows(), columns), note


def _peak_memory(results: Results) -> Section:
    columns = [Column(name, methodcaller("peak_bytes", name), megabytes) for name in CONTENDERS]
    columns.append(Column("refcompiler vs inductor", Row.memory_saving))
    note = (
        "Live tensor bytes: activations, temporaries, gradients and what a compiler keeps between calls, "
        "but not weights or inputs."
    )
    return "Peak memory of a training step", table(results.rows(), columns), note


def _rate(results: Results, row: Row) -> float:
    """For arithmetic, the best that any workload's process saw."""
    if row.floor.unit != "FLOP":
        return row.floor.rate
    return max(each.floor.rate for each in results.rows().values() if each.floor and each.floor.unit == "FLOP")


def _least(results: Results, row: Row) -> float | None:
    return row.floor and row.floor.work / _rate(results, row)


def _floors(results: Results) -> Iterator[Section]:
    rate, least = partial(_rate, results), partial(_least, results)

    def distance(name: str, row: Row) -> float | None:
        return ratio(row.seconds(name), least(row))

    columns = [
        Column("work", lambda row: row.floor and f"{row.floor.work / 1e9:.3g} G{row.floor.unit}", str),
        Column("rate", lambda row: row.floor and f"{rate(row) / 1e9:.0f} G{row.floor.unit}/s", str),
        Column("floor", least, duration),
        *(Column(name, partial(distance, name)) for name in CONTENDERS),
    ]
    notes = {
        Task.PROGRAM: "Run time over that of the fastest pass over the least bytes that the program needs.",
        Task.INFERENCE: "Run time over the FLOPs of products, convolutions and attention at the best GEMM rate seen. "
        "For generation, the floor is that of reading the weights once for each token.",
        Task.TRAINING: "",
    }
    for task, note in notes.items():
        yield f"Distance from the floor: {task.lower()}", table(results.rows([task]), columns), note


def _over_inductors(plans: Mapping[str, Traffic], figure: str) -> float | None:
    return ratio(*(getattr(plans.get(compiler), figure, None) for compiler in ("refcompiler", "inductor")))


def _traffic(results: Results) -> Section:
    figures = {
        "launches": ("launches", str),
        "passes": ("passes", "{:.2f}".format),
        "moved": ("moved", megabytes),
        "fewest_programs": ("fewest programs", str),
        "starved": ("starved", "{:.0%}".format),
    }
    columns = [
        Column(heading, lambda plans, name=name, figure=figure: getattr(plans.get(name), figure, None), show)
        for figure, (title, show) in figures.items()
        for name, heading in (("refcompiler", title), ("inductor", "Inductor's"))
    ]
    columns += [
        Column(f"{figure} over Inductor's", lambda plans, figure=figure: _over_inductors(plans, figure))
        for figure in ("sectors", "instructions")
    ]
    note = (
        "Counted from each compiler's plan with no GPU, without matrix products, convolutions and attention in the "
        "library. Each sweep over a buffer counts. Passes are the bytes read over those of the inputs and parameters. "
        f"Programs are those of launches that move over {megabytes(LARGE)}. Starved is the share of all bytes that "
        f"such launches move with under {PROCESSORS}. Sectors of 32 bytes and issued instructions are counted from the "
        "built code, and fewer is better. Instructions are unknown where another library call does part of the work."
    )
    return "Plans for an H100", table(results.traffic, columns), note


def _growth(results: Results) -> Section:
    stages = dict.fromkeys(stage for each in results.growth for stage in each.seconds)
    columns = [Column(stage, lambda each, stage=stage: each.seconds.get(stage), duration) for stage in stages]
    columns.append(Column("all but build", attrgetter("own_seconds"), duration))
    columns.append(Column("peak memory", attrgetter("peak_bytes"), megabytes))
    rows = {f"{each.nodes:,} nodes": each for each in results.growth}
    note = "A stack of like layers, which share their kernels. Memory is what Python allocates while they run."
    return "Growth of our stages", table(rows, columns), note
