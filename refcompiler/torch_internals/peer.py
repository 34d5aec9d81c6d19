"""Inductor as the peer in `compare` and in the conformance suite, and what the profiler can tell of any compiler.

Only this module imports Inductor, and no compile of ours calls it.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves as leaves_of

__all__ = [
    "InductorLog",
    "compile_with_inductor",
    "count_library_calls",
    "inductor_library_calls",
    "inductor_modules",
    "inductor_options",
    "leaves_of",
    "running_inductor",
]

_NO_WORK = ("aten::empty", "aten::new_empty", "aten::resize_", "aten::_unsafe_view", "inductor::", "profiler::")


@dataclass
class InductorLog:
    kernels: int = 0
    cache_hits: int = 0
    cache_misses: int = 0


@contextlib.contextmanager
def inductor_modules(**settings: Any) -> Iterator[list[str]]:
    """Collects the source of each module that Inductor generates or loads from its cache, under these settings."""
    # Imported here, so that no compile is charged for it.
    from torch._inductor import compile_fx, config  # noqa: F401
    from torch._inductor.graph import GraphLowering

    sources: list[str] = []
    with config.patch(settings), mock.patch.object(GraphLowering, "save_output_code", sources.append):
        yield sources


def inductor_library_calls(source: str) -> list[str]:
    return re.findall(r"^ +(?:\w+ = )?(?:torch\.ops\.|(?=aten\.|extern_kernels\.))([\w.]+)\(", source, re.MULTILINE)


@contextlib.contextmanager
def running_inductor(freeze: bool) -> Iterator[InductorLog]:
    """Its log is filled in at the end."""

    def totals() -> tuple[int, int]:
        hit, miss, bypass = (counters["inductor"][f"fxgraph_cache_{event}"] for event in ("hit", "miss", "bypass"))
        return hit, miss + bypass

    log, before = InductorLog(), totals()
    # Dynamo reads the global setting to decide whether weights are constants, before a compile's options apply.
    with inductor_modules(freezing=True) if freeze else inductor_modules() as modules:
        yield log
    log.kernels = sum(map(_launches, modules))
    log.cache_hits, log.cache_misses = (now - then for now, then in zip(totals(), before, strict=True))


def _launches(module: str) -> int:
    """One of its C++ functions runs several loop nests in turn, and each of those is what we call a kernel.

    Its own metric will not do: that counts the scalar, vector and tail forms of one loop as three.
    """
    functions = re.findall(r"^(cpp_\w+) = .*?'''(.*?)'''", module, re.MULTILINE | re.DOTALL)
    nests = {name: len(re.findall(r"for ?\(int64_t x0 ?=", source)) for name, source in functions}
    called = re.findall(r"^ +(cpp_\w+(?=\()|\w+(?=\.run\())", module, re.MULTILINE)
    return sum(nests.get(name) or 1 for name in called)


class _FreshInductor(torch._TorchCompileInductorWrapper):
    """Equals no other back end, so that Dynamo does not reuse what the user has compiled."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def compile_with_inductor(fn: Any, mode: str, dynamic: bool | None, fullgraph: bool) -> Any:
    return torch._dynamo.optimize(_FreshInductor(mode, None, dynamic), nopython=fullgraph, dynamic=dynamic)(fn)


def inductor_options() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def count_library_calls(profile: Any) -> int:
    """How many operators were called that do more than make a view or allocate. Those within them do not count."""
    return sum(_calls(event) for event in profile.function_events if event.cpu_parent is None)


def _calls(event: Any) -> int:
    return 1 if _does_work(event.name) else sum(map(_calls, event.cpu_children))


@functools.cache
def _does_work(name: str) -> bool:
    """An op that may return a view, such as `reshape`, leaves any copying to another."""
    if name.count("::") != 1 or " " in name or name.startswith(_NO_WORK):
        return False
    schemas = torch._C._jit_get_schemas_for_operator(name)
    aliases = [result.alias_info for schema in schemas for result in schema.returns]
    return bool(schemas) and not any(alias and not alias.is_write for alias in aliases)
