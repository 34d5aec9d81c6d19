"""The list of suites: which cases there are, and the programs behind each."""

import hashlib
import random
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

import numpy
import torch

from refcompiler.conformance import aliasing, autocast, errors, graph_trees, mixed, opinfo, promotion, variants
from refcompiler.conformance.records import HOST, Case, Program, Target
from refcompiler.ir.ops import dtype_name


class Suite(Protocol):
    def cases(self, suite: str, target: Target) -> Iterable[Case]: ...

    def programs(self, case: Case, target: Target) -> list[Program]: ...


class Named:
    """A suite with one case for each program in a table."""

    def __init__(self, table: Callable[[], dict[str, Program]]) -> None:
        self.table = table

    def cases(self, suite: str, target: Target) -> Iterable[Case]:
        return [Case(suite, name) for name in self.table()]

    def programs(self, case: Case, target: Target) -> list[Program]:
        """A mixed one is skipped where the device's tensors are host tensors too."""
        return [] if case.suite == "mixed" and target.tensor_device.type == HOST.type else [self.table()[case.op]]


FROM_OPINFO = (*opinfo.SUITES, *variants.SUITES)
SUITES: dict[str, Suite] = {
    **dict.fromkeys(opinfo.SUITES, opinfo),
    **dict.fromkeys(variants.SUITES, variants),
    "promotion": promotion,
    "autocast": autocast,
    "aliasing": Named(aliasing.programs),
    "errors": Named(errors.programs),
    "graph_trees": Named(graph_trees.programs),
    "mixed": Named(mixed.programs),
}


def list_cases(
    target: Target,
    suites: Sequence[str] = (),
    ops: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    sample: int | None = None,
) -> list[Case]:
    """The cases that pass the filters; an empty filter passes all, except that OpInfo defaults to float32.

    `ops` holds shell patterns, and `dtypes` names or "all". `sample` keeps that many cases of each suite, drawn by
    `target.seed`. A larger sample holds the smaller one, and every back end gets the same.
    """
    if unknown := [suite for suite in suites if suite not in SUITES]:
        raise ValueError(f"no suite is named {unknown[0]!r}; there are {', '.join(SUITES)}")
    if unknown := [name for name in dtypes if name != "all" and not isinstance(getattr(torch, name, 0), torch.dtype)]:
        raise ValueError(f"no dtype is named {unknown[0]!r}")
    dtypes = [name if name == "all" else dtype_name(getattr(torch, name)) for name in dtypes]
    chosen = []
    for suite in dict.fromkeys(suites or SUITES):
        wanted = dtypes or (["float32"] if suite in FROM_OPINFO else ["all"])
        cases = [
            case
            for case in SUITES[suite].cases(suite, target)
            if not case.dtype or "all" in wanted or case.dtype in wanted
            if not ops or any(fnmatchcase(case.op, pattern) for pattern in ops)
        ]
        drawn = set(sorted(cases, key=lambda case: _seed(case, target))[:sample])
        chosen += [case for case in cases if case in drawn]
    return chosen


def programs_of(case: Case, target: Target) -> list[Program]:
    """The same programs in every process. OpInfo draws from all three generators."""
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(_seed(case, target))
    return SUITES[case.suite].programs(case, target)


def _seed(case: Case, target: Target) -> int:
    return int.from_bytes(hashlib.sha256(f"{target.seed} {case}".encode()).digest()[:4])
