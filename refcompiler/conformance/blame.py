"""Says which of compiled code and a device's eager mode is off, by holding both against float64 on the CPU."""

import functools
from dataclasses import dataclass, field

from refcompiler.conformance import cpu64
from refcompiler.conformance.compare import Differences
from refcompiler.conformance.observe import Observation, observe
from refcompiler.conformance.records import HOST, Outcome, Program

# An error is put down to the op itself if it is at most so many times that of PyTorch's CPU kernel for the same dtype.
_AS_FAR_AS_THE_CPU = 3


@dataclass(frozen=True)
class Blame:
    """What float64 finds, beyond the faults of compiled code alone."""

    findings: dict[Outcome, str] = field(default_factory=dict)  # the first cause of each
    errors: dict[str, float] = field(default_factory=dict)  # for "compiled" and "eager", as shares of the bound

    @property
    def finds_a_fault(self) -> bool:
        return any(outcome.is_a_fault for outcome in self.findings)


def assign_blame(
    program: Program, got: Observation, eager: Observation, from_eager: Differences
) -> tuple[Differences, Blame]:
    """Takes how a compiled run differs from eager's. Gives the differences that are the compiler's, and the rest.

    The program is `cpu64.on_the_host`.
    """
    if got.keys() != eager.keys() or (reference := cpu64.reference_for(program, eager)) is None:
        return from_eager, Blame()
    own, blame = dict(from_eager), Blame()

    @functools.cache
    def in_the_same_dtype_on_the_cpu() -> Observation:
        try:
            return observe(program, program.fn, HOST)
        except RuntimeError:  # the CPU has no kernel for this dtype
            return {}

    for place in reference.bounds:
        if f"{place} type" in own or f"{place} shape" in own:
            continue
        ours, theirs = reference.judge(place, got[place]), reference.judge(place, eager[place])
        for name, judgement in (("compiled", ours), ("eager", theirs)):
            blame.errors[name] = max(blame.errors.get(name, 0.0), judgement.share)
        if not (ours.fault or theirs.fault):
            continue
        # Some ops depend on the dtype by definition, and some of PyTorch's formulas lose digits on every device, as the
        # gradient of `tanh` does. Neither is this device's fault or the compiler's.
        on_cpu = in_the_same_dtype_on_the_cpu().get(place)
        inherent = 0.0 if on_cpu is None else _AS_FAR_AS_THE_CPU * reference.judge(place, on_cpu).share
        ours_is_off, eager_is_off = (each.share > max(inherent, 1) for each in (ours, theirs))
        values = f"{place} values"
        if eager_is_off:
            outcome = Outcome.BOTH_WRONG if ours_is_off else Outcome.EAGER_WRONG
            blame.findings.setdefault(outcome, f"{values}: in eager mode, against float64, {theirs.fault}")
        elif ours_is_off:
            own[values] = f"against float64, {ours.fault}"
        else:
            blame.findings.setdefault(Outcome.INEXACT, f"{values}: against float64, {theirs.fault or ours.fault}")
        if eager_is_off or not ours.fault:  # to differ from such an eager mode is no fault
            own.pop(values, None)
    return own, blame
