"""Holds the results against the project's goals for speed and memory."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from benchmarks.cases import CASES
from benchmarks.contenders import Task
from benchmarks.results import COLD, WARM, Results, Row, ratio
from benchmarks.tables import aligned, mean_of, times

MOST_GROWTH = 12.0

_PROGRAMS = (Task.PROGRAM, Task.TINY)
_MODELS = (Task.INFERENCE, Task.TRAINING)


def _speed(row: Row) -> float | None:
    return row.speedup("refcompiler", "inductor")


def _over_the_better(row: Row) -> float | None:
    known = [row.speedup("refcompiler", peer) for peer in ("eager", "inductor")]
    return None if None in known else min(known)


def _frozen_speed(row: Row) -> float | None:
    return row.speedup("refcompiler-freeze", "onnxruntime")


# Each has its workloads, a ratio that we win above 1, and the least for the geometric mean and for any one workload.
TARGETS: dict[str, tuple[Sequence[Task], Callable[[Row], float | None], float, float | None]] = {
    "Memory-bound programs vs Inductor": ([Task.PROGRAM], _speed, 1.7, 0.95),
    "Model inference vs Inductor": ([Task.INFERENCE], _speed, 1.15, 1.0),
    "Model training vs Inductor": ([Task.TRAINING], _speed, 1.15, 1.0),
    "Other kinds of model vs the better peer": ([Task.APPLICATION], _over_the_better, 1.5, 1.0),
    "Training on a gradient vs eager": ([Task.SECOND_ORDER], lambda row: row.speedup("refcompiler", "eager"), 1.3, 1.3),
    "A GPU's sizes vs Inductor": ([Task.GPU], _speed, 1.1, None),
    "Frozen inference vs ONNX Runtime": ([Task.INFERENCE], _frozen_speed, 1.0, None),
    "Cold first result vs Inductor, programs": (_PROGRAMS, lambda row: row.head_start(COLD), 4.0, None),
    "Cold first result vs Inductor, models": (_MODELS, lambda row: row.head_start(COLD), 4.0, None),
    "Warm first result vs Inductor, programs": (_PROGRAMS, lambda row: row.head_start(WARM), 1.0, None),
    "Warm first result vs Inductor, models": (_MODELS, lambda row: row.head_start(WARM), 1.0, None),
    "A call on tiny inputs vs Inductor": ([Task.TINY], _speed, 1.0, None),
    "Peak memory in model training vs Inductor": ([Task.TRAINING], Row.memory_saving, 1.0, None),
}


def scorecard(results: Results) -> str:
    lines = [*_comparisons(results), *_growth(results)]
    return aligned([["", "goal", "measured", "worst", "met"], *lines]) if lines else ""


def _comparisons(results: Results) -> Iterator[list[str]]:
    rows = results.rows()
    for title, (tasks, value, least_mean, least_each) in TARGETS.items():
        # Over every workload that there is, so that a partial run shows as one.
        ratios = {name: value(rows.get(name, Row())) for name, case in CASES.items() if case.task in tasks}
        if known := {name: each for name, each in ratios.items() if each is not None}:
            worst = min(known, key=known.__getitem__)
            met = statistics.geometric_mean(known.values()) >= least_mean and known[worst] >= (least_each or 0)
            goal = f"at least {times(least_mean)}" + (f", none under {times(least_each)}" if least_each else "")
            yield [title, goal, mean_of(list(ratios.values())), f"{times(known[worst])} ({worst})", _verdict(met)]


def _growth(results: Results) -> Iterator[list[str]]:
    if len(results.growth) == 2:
        small, large = results.growth
        ratios = {"Time": large.own_seconds / small.own_seconds, "Memory": ratio(large.peak_bytes, small.peak_bytes)}
        for what, value in ratios.items():
            if value is not None:
                title = f"{what} of our stages, for {large.nodes / small.nodes:.0f}x the nodes"
                yield [title, f"at most {times(MOST_GROWTH)}", times(value), "", _verdict(value <= MOST_GROWTH)]


def _verdict(met: bool) -> str:
    return "yes" if met else "NO"
