"""A user's own code in one compile: decompositions, graph passes, lowerings and a fusion policy, checked once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import UsageError

Function = Callable[..., Any]
KEYS = ("decompositions", "passes", "lowerings", "fusion_policy")


@dataclass(frozen=True, eq=False)
class Extensions:
    """Two are never equal, because a function can change what it does and stay the same object."""

    # By overload. None takes our own entry away.
    decompositions: Mapping[Any, Function | None] = field(default_factory=dict)
    passes: Sequence[Function] = ()
    lowerings: Mapping[Any, Function | None] = field(default_factory=dict)
    fusion_policy: Function | None = None

    def as_options(self) -> dict[str, Any]:
        return {key: value for key in KEYS if (value := getattr(self, key))}


NONE = Extensions()


def name_of(function: Function) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def parse_extensions(given: Mapping[str, Any]) -> Extensions:
    passes, policy = given.get("passes", ()), given.get("fusion_policy")
    if not isinstance(passes, list | tuple) or not all(map(callable, passes)):
        raise UsageError(f"passes must be a list of functions, and is {passes!r}.")
    if policy is not None and not callable(policy):
        raise UsageError(f"fusion_policy must be a function, and is {policy!r}.")
    decompositions, lowerings = (_by_overload(key, given.get(key, {})) for key in ("decompositions", "lowerings"))
    if both := [op for op, function in decompositions.items() if function and lowerings.get(op)]:
        raise UsageError(f"{both[0]} is given a decomposition and a lowering, and the lowering would never be used.")
    extensions = Extensions(decompositions, tuple(passes), lowerings, policy)
    return extensions if extensions.as_options() else NONE


def _by_overload(key: str, table: Any) -> dict[Any, Function | None]:
    if not isinstance(table, Mapping):
        raise UsageError(f"{key} must be a dict from operators to functions, and is {table!r}.")
    entries = {}
    # An entry for one overload wins over that for its whole operator.
    for op, function in sorted(table.items(), key=lambda entry: internals.is_operator(entry[0])):
        if (overloads := internals.traced_overloads(op)) is None:
            raise UsageError(f"The keys of {key} must be operators, such as torch.ops.aten.tanh, and one is {op!r}.")
        if not overloads:
            raise UsageError(
                f"{op} never reaches a compiler: PyTorch traces it as other ops. "
                "refcompiler.explain shows the ATen graph, and so which ones."
            )
        if function is not None and not callable(function):
            raise UsageError(f"The entry for {op} in {key} must be a function or None, and is {function!r}.")
        entries.update(dict.fromkeys(overloads, function))
    return entries
