"""Takes the user's function through eager, Inductor and us, each from the same state, and measures them."""

from __future__ import annotations

import contextlib
import logging
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from refcompiler import cache
from refcompiler import torch_internals as internals
from refcompiler.backends import registry, store
from refcompiler.capture.backend import Backend, capture
from refcompiler.options import Options
from refcompiler.pipeline import compile_captured
from refcompiler.runtime.rng_state import RngState
from refcompiler.torch_internals import peer
from refcompiler.workbench.compare.precision import in_double_precision
from refcompiler.workbench.compare.table import Comparison, Row
from refcompiler.workbench.differences import relative_error
from refcompiler.workbench.explain.call import explain_call
from refcompiler.workbench.explain.memory import as_it_runs
from refcompiler.workbench.measure import Step, interleave, knows_memory, peak_bytes, profiled, seconds_per_call
from refcompiler.workbench.sandbox import Sandbox
from refcompiler.workbench.task import Function, Results, Task
from refcompiler.workbench.units import size

log = logging.getLogger("refcompiler")

TIMING_SECONDS = 2.0
_OTHER_DRAWS = 0.1  # rounding does not take eager this far from fp64, and other random numbers do


def _error(actual: Results, expected: Results) -> float:
    return max(map(relative_error, actual, expected)) if len(actual) == len(expected) else float("inf")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _warmth(hits: object, misses: object) -> str:
    return "cold" if not hits else "partly warm" if misses else "warm"


def _cache_entries() -> set[store.Entry]:
    """Less the libraries that every function shares."""
    return {entry for entry in store.entries(cache.location()) if entry.path.suffix != ".shared"}


class _FreshBackend(Backend):
    """Equals no other, so that Dynamo does not reuse what the user has compiled."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


@dataclass
class _Contest:
    fn: Function
    args: list[Any]
    options: Options
    dynamic: bool | None
    fullgraph: bool

    def __post_init__(self) -> None:
        self.sandbox = Sandbox(self.fn, self.args)
        self.device = self._device()
        torch.empty(0, device=self.device)  # so that it is in use, and its generator is kept with the others
        self.rows = {name: Row(name) for name in ("eager", "inductor", "refcompiler")}
        self.functions = {"eager": self.fn}
        self.results: dict[str, Results] = {}
        self.notes: list[str] = []
        self.used_library = False  # whether our compile read or wrote a library of CPU kernels

    def _device(self) -> torch.device:
        if self.options.device is not None and not self.options.emulate:
            index = "" if self.options.device_index is None else f":{self.options.device_index}"
            devices = [x.device for x in self.sandbox.tensors if x.device.type == self.options.device]
            return next(iter(devices), torch.device(self.options.device + index))
        elsewhere = (x.device for x in self.sandbox.tensors if x.device.type != registry.HOST and not x.is_meta)
        return next(elsewhere, torch.device(registry.HOST))

    @contextlib.contextmanager
    def _failing_alone(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(name, error)

    def _fail(self, name: str, error: Exception) -> None:
        if name == "eager":
            raise error
        log.info("%s failed in a comparison", name, exc_info=error)
        self.rows[name] = Row(name, failure=_first_line(error))
        self.functions.pop(name, None)
        self.results.pop(name, None)

    def run(self) -> Comparison:
        with self.sandbox.entered() as trial:
            task, unused = Task(trial, self.args), self.sandbox.draws()
            task.prepare(self.fn)
            drawn = None if self.sandbox.draws().is_at(unused) else self.sandbox.draws()
            changing = [k for k, twin in enumerate(trial.twins) if twin in trial.changing]
            reset = trial.reset if trial.reset() else None
            with internals.compiling_everything_now(), internals.watching_dynamo():
                self._compile(task)
                self._measure(task, reset, changing)
            if "refcompiler" in self.functions:
                with self._failing_alone("refcompiler"):
                    trial.reset()
                    self._count_our_kernels()
        what = "a forward and a backward pass" if task.cotangents else "one call"
        self.notes.insert(0, f"A run is {what} on {self.device}{', each from the same state' if reset else ''}.")
        if self.options.emulate:
            self.notes.append(f"refcompiler emulates {self.options.device}, so its times say nothing of that device.")
        reference = self._judge(task, changing, drawn)
        return Comparison(self.rows, reference, self.notes)

    def _first_call(self, name: str, compiled: Function, task: Task) -> None:
        task.trial.reset()
        self.rows[name].compile_seconds = seconds_per_call(task.step(compiled), self.device)
        self.functions[name] = compiled

    def _compile(self, task: Task) -> None:
        # Dynamo and AOTAutograd load much at their first use, which would be charged to whichever compiler came first.
        torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(2, device=registry.HOST))
        with self._failing_alone("inductor"):
            row = self.rows["inductor"]
            with peer.running_inductor(self.options.freeze) as seen:
                compiled = peer.compile_with_inductor(self.fn, self.options.mode, self.dynamic, self.fullgraph)
                self._first_call("inductor", compiled, task)
            row.kernels, row.cache = seen.kernels, _warmth(seen.cache_hits, seen.cache_misses)
        with self._failing_alone("refcompiler"):
            compiled, before = (
                capture(self.fn, _FreshBackend(self.options, compile_captured), self.dynamic, self.fullgraph),
                _cache_entries(),
            )
            self._first_call("refcompiler", compiled, task)
            # Reading an entry renews its time of use.
            used, known = {entry.path for entry in _cache_entries() - before}, {entry.path for entry in before}
            self.rows["refcompiler"].cache = _warmth(used & known, used - known)
            self.used_library = any(path.suffix == ".so" for path in used)

    def _measure(self, task: Task, reset: Step | None, changing: list[int]) -> None:
        task.trial.reset()
        steps = {name: task.step(fn) for name, fn in self.functions.items()}
        samples, errors = interleave(steps, self.device, TIMING_SECONDS, reset)
        for name, error in errors.items():
            self._fail(name, error)
        for name, taken in samples.items():
            with self._failing_alone(name):
                row = self.rows[name]
                row.run_seconds = statistics.median(taken)
                # Results are taken from the steady state, which is what was timed.
                task.trial.reset()
                self.results[name] = task.results(self.functions[name], changing)
                task.trial.reset()
                row.peak_bytes = peak_bytes(steps[name], self.device) if knows_memory(self.device) else None
                task.trial.reset()
                row.library_calls = peer.count_library_calls(profiled(steps[name]))
        self.rows["eager"].kernels = 0

    def _count_our_kernels(self) -> None:
        row = self.rows["refcompiler"]
        report = explain_call(self.fn, self.args, {}, self.options, self.dynamic, self.fullgraph)
        row.kernels = sum(kernel.launches for kernel in report.kernels)
        if row.peak_bytes is not None:
            # Our CPU kernels keep temporaries in memory that outlives a call, which the allocator's peak does not show.
            row.peak_bytes += max((as_it_runs(graph)[1] for graph in report.graphs), default=0)
        saved = f", and save {size(report.saved_bytes)} for the backward" if report.saved_bytes else ""
        self.notes.append(f"refcompiler's plans hold {size(report.peak_bytes)} at their peak{saved}.")
        has_library = any(kernel.device == registry.HOST for kernel in report.kernels)
        if row.cache == "cold" and has_library and not self.used_library and cache.directory():
            row.cache = "partly warm"  # this process had the library loaded already
        if report.graph_breaks:
            self.notes.append("The function has graph breaks, so some of it runs in eager mode. `explain` lists them.")

    def _exact(self, task: Task, changing: list[int], drawn: RngState | None) -> Results | str:
        """The results in double precision, or why there are none."""
        try:
            with self.sandbox.entered(wide=True) as trial, in_double_precision():
                wide = Task(trial, self.args)
                wide.cotangents = {k: x.to(internals.widened(x.dtype)) for k, x in task.cotangents.items()}
                exact, state = wide.results(self.fn, changing), self.sandbox.draws()
        except Exception as error:
            return f"does not run in fp64 ({_first_line(error)})"
        if drawn and (not state.is_at(drawn) or _error(self.results["eager"], exact) > _OTHER_DRAWS):
            return "draws other random numbers in fp64"
        return exact

    def _judge(self, task: Task, changing: list[int], drawn: RngState | None) -> str:
        """Fills in the errors, and returns what they are measured against."""
        exact = self._exact(task, changing, drawn)
        if isinstance(exact, str):
            self.notes.append(f"Errors are against eager, because the function {exact}.")
        own_draws = ["inductor", *["refcompiler"] * (self.options.numerics == "fast")] if drawn else []
        for name, results in self.results.items():
            if name in own_draws:
                self.notes.append(f"No error is given for {name}, which draws other random numbers than eager.")
            else:
                self.rows[name].error = _error(results, self.results["eager"] if isinstance(exact, str) else exact)
        return "eager" if isinstance(exact, str) else "fp64"


def compare_call(
    fn: Function, args: Sequence[Any], options: Options, dynamic: bool | None, fullgraph: bool
) -> Comparison:
    return _Contest(fn, list(args), options, dynamic, fullgraph).run()
