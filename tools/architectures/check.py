"""Checks one case against eager, in this process: inference, a second shape, and a training step."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import nn

import refcompiler
from refcompiler.conformance import torch_testing
from refcompiler.torch_internals import peer
from tools.architectures.case import Case, Subject
from tools.architectures.reference import ReferenceInBothLayouts
from tools.architectures.step import ModelStep

OURS = "refcompiler"
BASELINE = "aot_eager"  # PyTorch's tracing with no compiler behind it
STAGES = INFERENCE, SECOND_SHAPE, TRAINING = "inference", "second-shape", "training"


class Outcome(StrEnum):
    """From the best to the worst."""

    RIGHT = "right"
    UNCAPTURED = "uncaptured"  # Dynamo handed over no graph, so the stage shows nothing
    UPSTREAM = "upstream"  # it fails, and so does the baseline
    INVALID = "invalid"  # eager cannot run it, which is a fault of the catalogue
    FAILED = "failed"
    WRONG = "wrong"


@dataclass(frozen=True)
class Finding:
    stage: str
    outcome: Outcome
    detail: str = ""
    trace: str = ""
    graphs: int = 0  # how many Dynamo handed over


def check(case: Case, backend: str, stages: Sequence[str] = STAGES) -> Iterator[Finding]:
    """Yields a finding for each stage. One compiled model serves them all, as it would in a user's program."""
    try:
        # Eager has a model of its own, so that it cannot fill a table that the compiled one should make for itself.
        subject, twin = case.build(), case.build()
    except Exception as error:
        yield from (_raised(stage, Outcome.INVALID, error) for stage in stages)
        return
    with _settings_of(backend):
        compiled = _compile(subject.model, backend)
        for stage in stages:
            if stage == TRAINING:
                # Or Dynamo would remember that the sizes have changed, and no training step would have static ones.
                torch.compiler.reset()
            yield _check_stage(stage, _step(twin, stage), _step(subject, stage), compiled)


def _step(subject: Subject, stage: str) -> ModelStep:
    inputs, training = subject.second if stage == SECOND_SHAPE else subject.first, stage == TRAINING
    return ModelStep.of(subject.model.train(training), inputs, training)


def _compile(model: nn.Module, backend: str) -> Callable[..., Any]:
    return refcompiler.compile(model) if backend == OURS else torch.compile(model, backend=backend)


def _settings_of(backend: str) -> AbstractContextManager[object]:
    if backend != "inductor":
        return nullcontext()
    # Inductor's own random numbers differ from eager's by design, which would leave nothing to compare.
    return peer.inductor_modules(fallback_random=True, compile_threads=1)


def _check_stage(stage: str, eager: ModelStep, step: ModelStep, compiled: Callable[..., Any]) -> Finding:
    try:
        reference = ReferenceInBothLayouts(eager)
    except Exception as error:
        return _raised(stage, Outcome.INVALID, error)
    graphs_before = torch_testing.captured_graphs()
    try:
        results = step.results(compiled)
    except Exception as error:
        return _raised(stage, Outcome.FAILED, error)
    try:
        verdict = reference.judge(results)
    except Exception as error:  # a result is past its tolerance, and there is no float64 run to excuse it
        return _raised(stage, Outcome.WRONG, error)
    if not verdict.ok:
        return Finding(stage, Outcome.WRONG, str(verdict), "\n".join(verdict.faults))
    graphs = torch_testing.captured_graphs() - graphs_before
    return Finding(stage, Outcome.RIGHT if graphs else Outcome.UNCAPTURED, str(verdict), graphs=graphs)


def _raised(stage: str, outcome: Outcome, error: Exception) -> Finding:
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return Finding(stage, outcome, summary, "".join(traceback.format_exception(error)))
