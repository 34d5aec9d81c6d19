"""Run a program through the compiler under test, and learn what it was compiled to."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

import refcompiler
from refcompiler.conformance import torch_testing
from refcompiler.conformance.observe import Observation, copy_arguments, observe
from refcompiler.conformance.records import Program, Target
from refcompiler.extend import Choice
from refcompiler.torch_internals import peer


@dataclass(frozen=True)
class Compiled:
    graphs: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    library_calls: dict[str, str] = field(default_factory=dict)  # op: reason


@dataclass(frozen=True)
class RandomPolicy:
    """A schedule policy whose answer depends only on the seed and the choice, so that any fault can be met again."""

    seed: int

    def __call__(self, choice: Choice) -> Any:
        draw = random.Random(f"{self.seed} {choice} {choice.loops}")
        # Taking every kernel apart would leave the emitters only simple ones.
        return choice.options[0] if not choice.loops and draw.random() < 0.5 else draw.choice(choice.options)


def run_compiled(program: Program, target: Target) -> tuple[Observation, Compiled]:
    with torch_testing.fresh_dynamo():
        ours = _run_through_cache if target.warm else _run_ours
        return (ours if target.backend == "refcompiler" else _run_peer)(program, target)


@contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, REFCOMPILER_CACHE_DIR=folder):
        yield


def _settings(program: Program, target: Target) -> dict[str, Any]:
    mode = program.mode or target.mode
    settings = {"device": target.device, "emulate": target.emulate, "dynamic": program.dynamic, "mode": mode}
    return settings | {"options": {"schedule_policy": RandomPolicy(target.seed)} if target.random_schedules else None}


def _run_through_cache(program: Program, target: Target) -> tuple[Observation, Compiled]:
    """`explain` runs every stage whatever is cached, so this run has no report."""
    seen = observe(program, refcompiler.compile(program.fn, **_settings(program, target)), target.tensor_device)
    calls = {"*": "a run through the cache does not say what it generates"}
    return seen, Compiled(torch_testing.captured_graphs(), torch_testing.graph_breaks(), [], calls)


def _run_ours(program: Program, target: Target) -> tuple[Observation, Compiled]:
    settings, reports = _settings(program, target), []

    def explained(*args: Any, **kwargs: Any) -> Any:
        reports.append(refcompiler.explain(program.fn, **settings)(*args, **kwargs))
        return reports[0].result

    if program.script is None:
        seen = observe(program, explained, target.tensor_device)
    else:
        # A report describes a single call, so the script's first call is made again to get one.
        calls: list[Any] = []
        compiled = refcompiler.compile(program.fn, **settings)
        seen = observe(program, _recording(compiled, calls, target), target.tensor_device)
        with torch_testing.fresh_dynamo():
            explained(*calls[0])
    (report,) = reports
    sources = [kernel.source for kernel in report.kernels]
    library_calls = {str(call.op): str(call.reason) for call in report.library_calls}
    return seen, Compiled(len(report.graphs), torch_testing.graph_breaks(), sources, library_calls)


def _recording(fn: Callable[..., Any], calls: list[Any], target: Target) -> Callable[..., Any]:
    """Wrap `fn` to keep a copy of its first call's arguments."""

    def call(*args: Any) -> Any:
        if not calls:
            calls.append(copy_arguments(args, target.tensor_device))
        return fn(*args)

    return call


def _run_peer(program: Program, target: Target) -> tuple[Observation, Compiled]:
    inductor = target.backend == "inductor"
    mode = (program.mode or target.mode) if inductor else None
    with ExitStack() as stack:
        # Inductor's own random numbers differ from eager's by design, which would leave nothing to compare.
        settings = {"fallback_random": True, "compile_threads": 1}
        sources = stack.enter_context(peer.inductor_modules(**settings)) if inductor else []
        compiled = torch.compile(program.fn, backend=target.backend, dynamic=program.dynamic, mode=mode)
        seen = observe(program, compiled, target.tensor_device)
    if inductor:
        calls = {op: "extern kernel" for source in sources for op in peer.inductor_library_calls(source)}
    else:
        calls = {"*": "this back end does not say what it generates"}
    return seen, Compiled(torch_testing.captured_graphs(), torch_testing.graph_breaks(), sources, calls)
