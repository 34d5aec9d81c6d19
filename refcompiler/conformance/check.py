"""Take one case to its outcome: compile its programs, compare them with eager, and say whose fault a difference is."""

import ast
import functools
import hashlib
import logging
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from refcompiler.conformance import torch_testing
from refcompiler.conformance.blame import Blame, assign_blame
from refcompiler.conformance.compare import Differences, differences
from refcompiler.conformance.compilers import Compiled, empty_cache, run_compiled
from refcompiler.conformance.cpu64 import on_the_host
from refcompiler.conformance.observe import Observation, observe, observe_in_float64
from refcompiler.conformance.records import HOST, Case, Outcome, Program, Result, Target
from refcompiler.conformance.suites import FROM_OPINFO, programs_of

# Dynamo and AOTAutograd with eager's own kernels. What differs there was lost before any compiler saw the graph.
BASELINE = "aot_eager"
# Compiling programs together shares the fixed cost of a compile; past this many, a graph only gets harder to read.
GROUP_SIZE = 32


@dataclass(frozen=True)
class Trial:
    """One compiled run, held against eager."""

    differences: Differences = field(default_factory=dict)
    compiled: Compiled = field(default_factory=Compiled)
    traceback: str = ""  # if it raised where eager does not
    blame: Blame = field(default_factory=Blame)  # under the reference "cpu64"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    cause: str = ""
    trial: Trial = field(default_factory=Trial)


def run_case(case: Case, target: Target) -> Result:
    """Run a case in this process."""
    start = time.perf_counter()
    seeding = torch_testing.opinfo_without_reseeding() if case.suite in FROM_OPINFO else nullcontext()
    # By default cuDNN rounds a float32 convolution's operands to TF32, which float32's bounds do not allow for.
    precision = nullcontext() if target.reference == "eager" else torch.backends.cudnn.flags(True, allow_tf32=False)
    with _quiet(), seeding, precision:
        programs = [program for program in programs_of(case, target) if _eager_agrees(program, target)]
        verdicts = [verdict for group in _groups(programs) for verdict in _check_group(group, target)]
    nothing = Verdict(Outcome.SKIPPED, "there is nothing to compare")
    worst = max(verdicts, key=lambda verdict: verdict.outcome.severity, default=nothing)
    compiled = [verdict.trial.compiled for verdict in verdicts]
    sources = [source for each in compiled for source in each.sources]
    errors = [verdict.trial.blame.errors for verdict in verdicts if verdict.trial.blame.errors]
    if target.keep_kernels:
        _keep(sources, target.keep_kernels)
    return Result(
        case,
        str(target),
        worst.outcome,
        worst.cause,
        library_calls={op: reason for each in compiled for op, reason in each.library_calls.items()},
        kernels=len(sources),
        programs=len(programs),
        seconds=round(time.perf_counter() - start, 3),
        traceback=worst.trial.traceback,
        errors={name: max(each[name] for each in errors) for name in (errors[0] if errors else ())},
    )


def _eager(program: Program, target: Target) -> Observation | Exception:
    try:
        return observe(program, program.fn, HOST if program.eager_on_host else target.tensor_device)
    except Exception as error:
        return error


def _eager_agrees(program: Program, target: Target) -> bool:
    """Whether eager raises just if the program is meant to. Which calls it supports varies with device and dtype."""
    return isinstance(_eager(program, target), Exception) == program.invalid


def _groups(programs: list[Program]) -> list[list[Program]]:
    size = 1 if any(program.invalid or program.script for program in programs) else GROUP_SIZE
    return [programs[start : start + size] for start in range(0, len(programs), size)]


def _together(programs: list[Program]) -> Program:
    """One program that runs all of these. Those of one case have the same settings."""
    functions = [program.fn for program in programs]
    if len(programs) == 1:
        # Dynamo does not start tracing in a function of PyTorch's own, and cannot resume a loop after a graph break.
        return replace(programs[0], fn=lambda *args, **kwargs: functions[0](*args, **kwargs))

    def run_all(*calls: Any) -> list[Any]:
        return [fn(*args, **kwargs) for fn, (args, kwargs) in zip(functions, calls, strict=True)]

    calls = tuple((program.args, program.kwargs) for program in programs)
    return replace(programs[0], fn=run_all, args=calls, kwargs={}, label=f"{len(programs)} programs in one graph")


def _check_group(programs: list[Program], target: Target) -> list[Verdict]:
    whole = _together(programs)
    trial = _try(whole, target)
    if len(programs) == 1 or not (trial.differences or trial.blame.finds_a_fault or trial.compiled.graph_breaks):
        return [_verdict(whole, trial, target)]
    # One at a time, to name the program at fault, and so that a graph break hides none of the others.
    verdicts = []
    for program in programs:
        verdicts += _check_group([program], target)
        if verdicts[-1].outcome in (Outcome.WRONG, Outcome.CRASHED):
            return verdicts
    # Fusion can bring a fault that no single program has. If they differ upstream too, the verdict says so.
    return [*verdicts, _verdict(whole, trial, target)] if trial.differences else verdicts


def _try(program: Program, target: Target) -> Trial:
    if not target.warm or target.backend != "refcompiler":
        return _try_once(program, target)
    with empty_cache():
        cold, warm = _try_once(program, target), _try_once(program, target)
    if cold.differences.keys() == warm.differences.keys():
        return cold
    problems = [next(iter(trial.differences.items()), "as eager") for trial in (cold, warm)]
    return replace(warm, differences={"the cache": "cold: {}; warm: {}".format(*problems)})


def _try_once(program: Program, target: Target) -> Trial:
    want = _eager(program, target)
    try:
        got, compiled = run_compiled(program, target)
    except Exception as error:
        refused = isinstance(error, type(want) | RuntimeError | IndexError)
        if program.invalid and refused and not torch_testing.is_compiler_failure(error):
            return Trial()
        return Trial({"raised": _summary(error)}, traceback=traceback.format_exc())
    if isinstance(want, Exception):
        return Trial({"no error": f"eager raises {_summary(want)}"}, compiled)
    judge = functools.cache(lambda: observe_in_float64(program))
    found = differences(program, got, want, judge)
    if target.reference == "eager":
        return Trial(found, compiled)
    found, blame = assign_blame(on_the_host(program, target.tensor_device), got, want, found)
    return Trial(found, compiled, blame=blame)


def _verdict(program: Program, trial: Trial, target: Target) -> Verdict:
    label = f" [{program.label}]" if program.label else ""
    on_eager = [Verdict(outcome, cause + label, trial) for outcome, cause in trial.blame.findings.items()]
    return max([_on_the_compiler(program, trial, target, label), *on_eager], key=lambda each: each.outcome.severity)


def _on_the_compiler(program: Program, trial: Trial, target: Target, label: str) -> Verdict:
    if trial.differences:
        with torch_testing.tracing_as_we_do():  # a fault that one setting cures excuses nobody
            baseline = trial if target.backend == BASELINE else _try(program, replace(target, backend=BASELINE))
        # Place by place, so that strides lost upstream do not excuse wrong values.
        own = {place: text for place, text in trial.differences.items() if place not in baseline.differences}
        outcome = Outcome.UPSTREAM if not own else Outcome.CRASHED if trial.traceback else Outcome.WRONG
        place, text = next(iter((own or baseline.differences).items()))
        return Verdict(outcome, f"{place}: {text}{label}", trial)
    if program.invalid:
        return Verdict(Outcome.RAISES)
    if trial.compiled.graph_breaks or not trial.compiled.graphs:
        return Verdict(Outcome.UNCAPTURED, next(iter(trial.compiled.graph_breaks), "no graph"), trial)
    return Verdict(Outcome.LIBRARY if trial.compiled.library_calls else Outcome.GENERATED, "", trial)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _keep(sources: list[str], folder: Path) -> None:
    """Write each distinct kernel once, under a name taken from its text."""
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        try:
            ast.parse(source)
            suffix = ".py"
        except SyntaxError:
            suffix = ".c"
        (folder / f"kernel_{hashlib.sha256(source.encode()).hexdigest()[:16]}{suffix}").write_text(source)


@contextmanager
def _quiet() -> Iterator[None]:
    """Samples are odd on purpose, and PyTorch's warnings and logs about them would bury the results."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
