"""Compiles and runs a function once, and keeps what each stage made of it."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refcompiler import torch_internals as internals
from refcompiler.capture.backend import capture
from refcompiler.capture.origins import is_pytorchs
from refcompiler.options import Options
from refcompiler.pipeline import CompiledGraph, backend
from refcompiler.workbench.explain import advice
from refcompiler.workbench.explain.report import GraphBreak, Report
from refcompiler.workbench.explain.stopwatch import Stopwatch
from refcompiler.workbench.sandbox import Sandbox
from refcompiler.workbench.task import Function, Task


def explain_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    dynamic: bool | None,
    fullgraph: bool,
    measure: bool = False,
) -> Report:
    graphs: list[CompiledGraph] = []
    stopwatch = Stopwatch() if measure else None

    def observe(graph: CompiledGraph) -> None:
        graphs.append(graph)
        if stopwatch:
            stopwatch.attach(graph.executable)

    with internals.compiling_everything_now(), internals.watching_dynamo() as dynamo:
        compiled = capture(fn, backend(options, observe), dynamic, fullgraph)
        if stopwatch:
            _time_on_copies(stopwatch, fn, compiled, list(args), dict(kwargs))
        timed, capturing = len(graphs), dynamo.seconds
        result = compiled(*args, **kwargs)
    if stopwatch:  # what guards on the identity of a tensor has been compiled a second time
        del graphs[timed:]
        dynamo.seconds = capturing
    # Dynamo calls the later stages, and what they leave of its time is its own.
    seconds = {"capture": max(dynamo.seconds - sum(sum(graph.seconds.values()) for graph in graphs), 0.0)}
    for graph in graphs:
        for stage, taken in graph.seconds.items():
            seconds[stage] = seconds.get(stage, 0.0) + taken
    breaks = _distinct([_graph_break(*entry) for entry in dynamo.breaks])
    name = getattr(fn, "__name__", type(fn).__name__)
    return Report(graphs, result, str(name), breaks, seconds, _absence(options), stopwatch)


def _time_on_copies(stopwatch: Stopwatch, fn: Function, compiled: Function, args: list[Any], kwargs: Any) -> None:
    with Sandbox(fn, args, kwargs).entered() as trial:
        task = Task(trial, args)
        task.prepare(lambda *args: fn(*args, **kwargs))
        stopwatch.time(task.step(lambda *args: compiled(*args, **kwargs)), trial.reset)


def _graph_break(message: str, stack: list[traceback.FrameSummary]) -> GraphBreak:
    """Dynamo's message is a title, an explanation, hints and links. One break may lead to another, which follows."""
    parts = re.findall(r"^(\S.*)\n +Explanation: (.*)", message, re.MULTILINE)
    reasons = [f"{title[0].upper()}{title[1:].rstrip('.')}: {why.strip().rstrip('.')}." for title, why in parts]
    frame = next((frame for frame in reversed(stack) if not is_pytorchs(frame.filename)), stack[-1])
    reason = " ".join(reasons) or message.strip().partition("\n")[0]
    return GraphBreak(reason, frame.filename, frame.lineno or 0, frame.line or "", advice.for_graph_break(reason))


def _distinct(breaks: list[GraphBreak]) -> list[GraphBreak]:
    """A break in a nested call is met again in each frame on the way down, and the last may add what came of it."""
    found: dict[tuple[str, int, str], GraphBreak] = {}
    for at in breaks:
        key = at.file, at.line, at.reason.partition(":")[0]
        found[key] = max(found.get(key, at), at, key=lambda each: len(each.reason))
    return list(found.values())


def _absence(options: Options) -> str | None:
    if not options.absent:
        return None
    return (
        f"The device {options.device!r} cannot be used here. CPU tensors stood in for its own: its kernels were "
        "emitted, but neither built nor run, and the result comes from running the ATen graphs in eager mode."
    )
