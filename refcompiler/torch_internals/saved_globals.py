"""A guard that keeps a saved function from running with globals that have since changed.

A saved function holds the value that each global had, and PyTorch drops the guards on them, since the process that
loads it may never import their modules. But where that process does have such a global, eager would use it:

    SCALE = 2; save(f); SCALE = 3; loaded(x)      ->      raises, and names SCALE
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import GlobalStateSource, get_global_source_name
from torch._guards import Guard

from refcompiler.torch_internals.runtime import version_of
from refcompiler.torch_internals.saved_guards import describe, essence
from refcompiler.torch_internals.trace import trace_of

__all__ = ["guard_saved_globals"]

_IMPORTED = "__import_"  # Dynamo's names for the modules of the functions that it traces into start so
_NOT_THE_USERS = {"torch", "refcompiler", *sys.stdlib_module_names} - {"__main__"}
_UNREADABLE = (AttributeError, LookupError, NameError, TypeError, ValueError)


def guard_saved_globals(captured: fx.GraphModule) -> None:
    if not torch._dynamo.config.caching_precompile:  # its functions run with the process's own globals
        guard = Guard(GlobalStateSource(), functools.partial(same_globals, record={}))
        trace_of(captured).guards.add(guard, collect_debug_stack=False)


def same_globals(builder: Any, guard: Guard, record: dict[str, Any]) -> None:
    """Builds the guard. Saved files name this function and hold its `record`, so neither can change.

    The first build is in the process that saves, and fills the record with the arguments of each `_Global`.
    """
    if not record:
        record["globals"] = list(_globals_read(builder))
    for entry in record["globals"]:
        check = _Global(builder.runtime_global_scope, *entry)
        reason = f"the global {check.name} must be as it was when the function was saved"
        builder.guard_manager.root.add_epilogue_lambda_guard(check, [reason], None)


def _globals_read(builder: Any) -> Iterator[tuple[Any, ...]]:
    scope = builder.scope["G"]
    parts: dict[str, dict[str, tuple[str, str]]] = {}  # for each global, what is read of it
    for guard in builder.check_fn_manager.output_graph.guards:
        source = guard.originating_source
        name = get_global_source_name(source)
        if name is not None and name in scope and _is_the_users(name, scope[name]):
            entry = dynamo_guards.make_guard_filter_entry(guard, builder)
            if entry.has_value:
                expression, part = _what_is_relied_on(guard, entry.value)
                parts.setdefault(name, {})[expression] = describe(essence(part))
    for name, expected in parts.items():
        home = vars(scope[name]) if name.startswith(_IMPORTED) else scope
        yield home.get("__name__"), home.get("__file__"), name, expected


def _what_is_relied_on(guard: Guard, x: Any) -> tuple[str, Any]:
    """As an expression and its value. Each item that is read of a collection may have a guard of its own."""
    expression, kind = guard.originating_source.name, guard.create_fn_name()
    if not isinstance(x, tuple | list | dict | range):
        return expression, x
    if kind in ("EQUALS_MATCH", "CONSTANT_MATCH"):
        return f"repr({expression})", repr(x)
    if kind in ("SEQUENCE_LENGTH", "DICT_KEYS_MATCH"):
        return f"len({expression})", len(x)
    return f"type({expression})", type(x)


def _is_the_users(name: str, x: Any) -> bool:
    if isinstance(x, types.ModuleType):
        return x.__name__.partition(".")[0] not in _NOT_THE_USERS
    return not name.startswith("__builtins")


class _Global:
    """Dynamo calls this before each call. It passes if the process lacks the global, or has it as it was saved.

    `expected` has an expression for each part that the function reads, with its description.
    """

    def __init__(
        self, held: Mapping[str, Any], module: str, file: str | None, name: str, expected: Mapping[str, tuple[str, str]]
    ) -> None:
        self.name, self._module, self._file = name, module, file
        self._expected = [description for _, description in expected.values()]
        helpers = dict(dynamo_guards._get_closure_vars())  # what Dynamo's expressions are written in
        self._read = eval(f"lambda G: [{', '.join(expected)}]", helpers)
        self._passed: list[Any] = []
        self._tensors: dict[int, _HeldTensor] = {}
        if name in held and not name.startswith(_IMPORTED):  # a module is imported again, and is never copied
            self._hold_tensors(held)

    def _hold_tensors(self, held: Mapping[str, Any]) -> None:
        try:
            parts = self._read(held)
        except _UNREADABLE:
            return
        self._tensors = {place: _HeldTensor(x) for place, x in enumerate(parts) if isinstance(x, torch.Tensor)}

    def __call__(self, _arguments: Any) -> bool:
        module = sys.modules.get(self._module)
        # Every script is `__main__`, and another one's globals are nothing to this function.
        if module is None or (self._module == "__main__" and getattr(module, "__file__", None) != self._file):
            return True
        scope = {self.name: module} if self.name.startswith(_IMPORTED) else vars(module)
        if self.name not in scope:
            return True
        try:
            parts = self._read(scope)
        except _UNREADABLE:
            return False
        return self._are_as_described(parts) and all(x.equals(parts[place]) for place, x in self._tensors.items())

    def _are_as_described(self, parts: list[Any]) -> bool:
        """Objects that have passed once are not described again."""
        found = list(map(essence, parts))
        if self._passed and all(map(_is_same, found, self._passed)):
            return True
        if [describe(x)[1] for x in found] != self._expected:
            return False
        self._passed = found
        return True


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is str and x == y)


class _HeldTensor:
    """A global tensor that the function holds. Loading has made it a copy."""

    def __init__(self, held: torch.Tensor) -> None:
        self._held = held
        self._compared: tuple[weakref.ref[torch.Tensor], int, int] | None = None  # with both versions

    def equals(self, x: torch.Tensor) -> bool:
        """Elements are compared again only after a write."""
        if x is self._held:
            return True
        versions = version_of(x), version_of(self._held)
        if self._compared and self._compared[0]() is x and self._compared[1:] == versions:
            return True
        is_alike = (x.shape, x.dtype, x.device) == (self._held.shape, self._held.dtype, self._held.device)
        if not is_alike or not torch.allclose(x, self._held, rtol=0, atol=0, equal_nan=True):
            return False
        self._compared = weakref.ref(x), *versions
        return True
