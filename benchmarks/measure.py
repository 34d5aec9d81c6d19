"""Takes every contender through one workload: compile, check, time, and check again."""

import contextlib
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.accuracy import Reference, Verdict
from benchmarks.contenders import Contender
from benchmarks.memory import held_bytes, peak_bytes
from benchmarks.timing import interleave, kernel_seconds, seconds_per_call
from benchmarks.workload import Function, Workload


@dataclass
class Measurement:
    """One contender on one workload. Times are in seconds, and only a correct contender keeps its samples."""

    status: Literal["ok", "wrong", "crashed"] = "ok"
    detail: str = ""
    unjudged: int = 0  # how many results passed only because eager's own are too far from float64
    first_call: float | None = None
    peak_bytes: int | None = None
    device_seconds: float | None = None  # for how much of a step an accelerator is busy
    kernel_seconds: dict[str, float] = field(default_factory=dict)  # that time, by kernel
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    def record_verdict(self, verdict: Verdict) -> None:
        self.detail, self.unjudged = str(verdict), len(verdict.unjudged)
        if not verdict.ok:
            self.status, self.samples = "wrong", []

    def record_crash(self, error: Exception) -> None:
        traceback.print_exception(error)
        first_line = str(error).strip().partition("\n")[0]
        self.status, self.detail, self.samples = "crashed", f"{type(error).__name__}: {first_line}", []


def measure(
    workload: Workload,
    contenders: Sequence[Contender],
    budget: float,
    on_first_call: Callable[[str, float], None] = lambda name, seconds: None,
    alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    reference: Reference | None = None,
) -> dict[str, Measurement]:
    """`budget` is the seconds of timing that each contender adds.

    Unless a `reference` has been made already, the first compiles before anything else has run.
    """
    initial = workload.save()
    measurements = {contender.name: Measurement() for contender in contenders}
    functions: dict[str, Function] = {}
    training = workload.cotangent is not None

    # What a contender keeps between calls, such as a workspace, counts towards its peak.
    held, kept = held_bytes() if training else 0, {}
    for contender in contenders:
        name = contender.name
        try:
            functions[name], seconds = first_call(workload, contender)
        except Exception as error:
            measurements[name].record_crash(error)
        else:
            measurements[name].first_call = seconds
            on_first_call(name, seconds)
        workload.restore(initial)
        before, held = held, held_bytes() if training else 0
        kept[name] = max(held - before, 0)

    reference = reference or Reference(workload, alone)
    checks = {
        each.name: reference.check_form if workload.random and not each.draws_like_eager else reference.check
        for each in contenders
    }

    def check(name: str) -> None:
        workload.restore(initial)
        try:
            measurements[name].record_verdict(checks[name](functions[name]))
        except Exception as error:
            measurements[name].record_crash(error)

    for name in functions:
        check(name)

    workload.restore(initial)
    steps = {name: workload.step(function) for name, function in functions.items() if measurements[name].status == "ok"}
    with workload.grad_mode(), alone():
        samples, errors = interleave(steps, workload.device, budget * len(steps))
        for name in samples if workload.device.type != "cpu" else ():
            kernels = measurements[name].kernel_seconds = kernel_seconds(steps[name], workload.device)
            measurements[name].device_seconds = sum(kernels.values())
    for name, error in errors.items():
        measurements[name].record_crash(error)
    for name, taken in samples.items():
        measurements[name].samples = taken
        if training:
            with workload.grad_mode():
                measurements[name].peak_bytes = kept[name] + peak_bytes(steps[name], workload.device)
        # A stale buffer or a bad graph replay shows only in the steady state, which is what was timed.
        check(name)
    workload.restore(initial)
    return measurements


def first_call(workload: Workload, contender: Contender) -> tuple[Function, float]:
    """The compiled function, and the seconds until its first step is done, the backward pass included."""
    start = time.perf_counter()
    function = contender.compile(workload.function)
    wrapping = time.perf_counter() - start
    with workload.grad_mode():
        return function, wrapping + seconds_per_call(workload.step(function), workload.device)
