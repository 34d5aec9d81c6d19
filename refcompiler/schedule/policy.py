"""Puts each merge that the fusion rule allows before a user's policy. It can only refuse, so it is never wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from refcompiler.ir import index as ix
from refcompiler.ir.errors import blaming, name_of
from refcompiler.ir.expr import Value
from refcompiler.schedule.group import Group, Refused


@dataclass(frozen=True)
class FusionCandidate:
    """One of two groups of loops that could share a kernel. Symbolic sizes count as they were traced."""

    ops: tuple[str, ...]  # such as "aten.tanh.default", those that were inlined too
    reductions: int  # how many of its loops reduce or scan
    reads: Mapping[str, int]  # the bytes of each tensor that it takes from outside, by name
    writes: Mapping[str, int]  # and of each that it computes


def _describe(group: Group) -> FusionCandidate:
    def sizes(values: Iterable[Value]) -> dict[str, int]:
        return {value.name: ix.estimate(value.numel, group.hints) * value.dtype.itemsize for value in values}

    steps = [nest.step for nest in group.members]
    writes = sizes(value for step in steps for value in step.writes)
    reads = sizes(value for step in steps for value in step.reads if value.name not in writes)
    origins = dict.fromkeys(origin for step in steps for origin in step.origins)
    return FusionCandidate(tuple(origin.op for origin in origins), len(group.folds), reads, writes)


def consult(policy: Callable[..., Any], earlier: Group, later: Group) -> None:
    with blaming("fusion policy", policy):
        verdict = policy(_describe(earlier), _describe(later))
        if not isinstance(verdict, bool | str):
            raise TypeError(f"it must return True, False or a reason to refuse, and returned {verdict!r}")
    if verdict is not True:
        raise Refused(verdict or f"the fusion policy {name_of(policy)} said no")
