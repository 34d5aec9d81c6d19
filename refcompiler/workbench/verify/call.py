"""Checks each stage of one call against the one before it, on real inputs, and names the first that is wrong.

Each captured graph is checked on copies of its inputs, forward and backward. Then it runs once in eager mode on the
inputs themselves, so the program goes on with right values, and its state changes as in one ordinary call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture.backend import capture
from refcompiler.functionalize import decompositions
from refcompiler.functionalize.passes import run_pass
from refcompiler.ir.errors import CompileError, name_of
from refcompiler.ir.plan import Launch
from refcompiler.ir.program import Boundary, Origin
from refcompiler.options import Options
from refcompiler.pipeline import CompiledGraph, compile_aten, compile_captured
from refcompiler.runtime.rng_state import RngState
from refcompiler.torch_internals import Boxed, copy_of_graph
from refcompiler.workbench.verify.findings import STAGES, Finding
from refcompiler.workbench.verify.lowering import check_lowering
from refcompiler.workbench.verify.plan import check_loop_pass, check_plan
from refcompiler.workbench.verify.replay import as_traced, copied, run_aten
from refcompiler.workbench.verify.trace import DecompositionCheck, check_pass, check_trace, observe, precision_of

_MOST_LINES = 8


class Evidence(NamedTuple):
    """A graph in which a fault showed, and what it was called with."""

    graph: fx.GraphModule
    inputs: Sequence[Any]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool


@dataclass(frozen=True)
class Verification:
    """What `verify` found. If all is well, only the counts are set."""

    graphs: int = 0  # how many were checked
    kernels: int = 0
    stage: str | None = None
    graph: str | None = None  # "inference", "forward" or "backward"
    op: str | None = None  # or the pass's name
    kernel: str | None = None
    problem: str | None = None
    error: str | None = None  # the type of the exception, if the stage crashed
    origins: tuple[Origin, ...] = ()
    evidence: tuple[Evidence, ...] = field(default=(), repr=False)  # from the nearest to the fault outwards

    @property
    def ok(self) -> bool:
        return self.stage is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def headline(self) -> str:
        """Two faults with one headline count as the same."""
        what = f"crashed with {self.error}" if self.error else "is wrong"
        return f"Stage '{self.stage}' {what}{f' in {self.op}' if self.op else ''}."

    def __str__(self) -> str:
        if self.ok:
            counts = (f"{n} {noun}{'s' * (n != 1)}" for noun, n in (("graph", self.graphs), ("kernel", self.kernels)))
            return f"Every stage is right: {' and '.join(counts)} checked." if self.graphs else "Nothing was compiled."
        facts = {"graph": self.graph, "kernel": self.kernel, "problem": self.problem}
        lines = [self.headline, *(f"  {label}: {text}" for label, text in facts.items() if text)]
        places = list(dict.fromkeys(f"  in {origin}" for origin in self.origins))
        return "\n".join(lines + places[:_MOST_LINES] + ["  ..."] * (len(places) > _MOST_LINES))


def verify_call(
    fn: Any, args: Any, kwargs: Any, options: Options, dynamic: bool | None, fullgraph: bool
) -> Verification:
    verifier = _Verifier(options)
    with internals.compiling_everything_now(), internals.watching_dynamo():
        capture(fn, verifier, dynamic, fullgraph)(*args, **kwargs)
    return verifier.result


class _Verifier:
    """A Dynamo back end."""

    __name__ = "refcompiler.verify"

    def __init__(self, options: Options) -> None:
        self.options, self.result = options, Verification()

    def __call__(self, captured: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        original = copy_of_graph(captured)
        check = _CapturedCheck(original, self.options, captured, inputs) if self.result.ok else None

        def call(*args: Any) -> Any:
            if check and self.result.ok:
                self.result = _first_wrong([self.result, check.run(args)])
            return original(*args)

        return internals.not_traced(call)


class _CapturedCheck:
    """Compiles one captured graph, holding back any crash until there are real inputs to go with it."""

    def __init__(
        self, original: fx.GraphModule, options: Options, captured: fx.GraphModule, inputs: Sequence[Any]
    ) -> None:
        self.original, self.options = original, options
        self.atens: list[fx.GraphModule] = []
        self.found: list[Verification] = []
        self.traced: Callable[..., Any] | Finding
        try:
            self.traced = compile_captured(captured, inputs, options, build=self._compile)
        except CompileError as error:
            self.traced = Finding.of_crash("functionalize", error)

    def _compile(self, aten: fx.GraphModule, role: str, boundary: Boundary) -> tuple[Boxed, tuple[int, ...]]:
        versions = [copy_of_graph(aten)]  # before each pass, and after the last
        self.atens.append(versions[0])
        compiled: CompiledGraph | Finding
        try:
            for function in self.options.extensions.passes:
                run_pass(function, aten, role)
                versions.append(copy_of_graph(aten))
            compiled = compile_aten(aten, role, self.options, boundary)
        except CompileError as error:
            compiled = Finding.of_crash("pass", error)

        def run(boxed: list[Any]) -> Sequence[Any]:
            args, boxed[:] = list(boxed), []
            found = Verification(1, len(compiled.plan.kernels) if isinstance(compiled, CompiledGraph) else 0)
            try:
                self._check_stages(versions, compiled, args)
            except Finding as finding:
                autocast = {} if role == "backward" else self.autocast
                evidence = [Evidence(versions[0], copied(args), state, False) for state in (autocast, {})]
                found = _described(found, finding, role, evidence[not autocast :], compiled)
            self.found.append(found)
            return run_aten(versions[0], args)

        return run, compiled.schedule.moved_outputs if isinstance(compiled, CompiledGraph) else ()

    def _check_stages(self, versions: list[fx.GraphModule], compiled: CompiledGraph | Finding, args: Any) -> None:
        for function, before, after in zip(self.options.extensions.passes, versions, versions[1:], strict=False):
            check_pass(name_of(function), before, after, args)
        if isinstance(compiled, Finding):
            raise compiled
        rng_state = RngState()
        with as_traced():
            with rng_state.again():
                machine = check_lowering(compiled, copied(args))
            for function, program in zip(self.options.extensions.loop_passes, compiled.passed, strict=True):
                machine = check_loop_pass(name_of(function), compiled, machine.program, program, args, rng_state)
            check_plan(compiled, machine, args, rng_state)

    def run(self, args: Sequence[Any]) -> Verification:
        self.found, self.autocast, rng_state = [], internals.autocast_state(), RngState()
        decomposed = DecompositionCheck(decompositions.table(self.options.extensions))
        want = observe(self.original, args, rng_state)  # if this raises, so does the user's program
        try:
            if isinstance(self.traced, Finding):
                raise self.traced
            try:
                with decomposed.watching():
                    observe(self.original, args, rng_state)
                decomposed.conclude(self.atens)
                got = observe(self.traced, args, rng_state)
            except Finding:
                raise
            except Exception as error:
                raise Finding.of_crash("functionalize", error) from error
            check_trace(self.original, args, rng_state, (got, want), precision_of(self.atens))
        except Finding as finding:
            self.found.append(_described(Verification(), finding, None, []))
        if not (first := _first_wrong(self.found)).ok:
            whole = Evidence(self.original, copied(list(args)), self.autocast, torch.is_grad_enabled())
            first = replace(first, evidence=(*first.evidence, whole))
        return first


def _first_wrong(checks: Sequence[Verification]) -> Verification:
    """The one whose stage comes earliest, with the counts of all."""
    first = min([Verification(), *checks], key=lambda found: STAGES.index(found.stage) if found.stage else len(STAGES))
    return replace(first, graphs=sum(found.graphs for found in checks), kernels=sum(found.kernels for found in checks))


def _described(
    counts: Verification, finding: Finding, role: str | None, evidence: Sequence[Evidence], compiled: object = None
) -> Verification:
    instructions = compiled.plan.instructions if isinstance(compiled, CompiledGraph) and finding.culprit else ()
    holders = (i.kernel for i in instructions if isinstance(i, Launch) and set(i.origins) & set(finding.origins))
    describe = functools.partial(replace, counts, stage=finding.stage, graph=role, problem=finding.problem)
    return describe(
        op=finding.culprit or None,
        kernel=finding.kernel or next(holders, None),
        error=finding.error or None,
        origins=tuple(finding.origins),
        evidence=tuple(evidence),
    )
