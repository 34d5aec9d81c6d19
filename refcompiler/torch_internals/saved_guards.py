"""The guards of a saved function, where Dynamo's own cannot be written to a file.

Dynamo checks a function, a class or an enum member by its address, which means nothing in another process. PyTorch
drops such guards when it saves, so a module would be run with the activation function of the one that was saved. One
guard of ours stands in for them all, and checks what each object is:

    id(L['self'].activation) == 140230      ->      describe(L['self'].activation) == "torch.nn.functional.relu 5f1c"
"""

from __future__ import annotations

import enum
import functools
import hashlib
import inspect
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import (
    AttrSource,
    GetItemSource,
    GlobalStateSource,
    LocalSource,
    TypeSource,
    get_local_source_name,
)
from torch._guards import Guard

from refcompiler.torch_internals.trace import UNBOUND_METHODS, trace_of

__all__ = ["guard_saved_function"]

_BY_ADDRESS = dynamo_guards.CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES
_NO_HOOKS = "EMPTY_NN_MODULE_HOOKS_DICT"  # Dynamo saves this guard, but by default builds nothing from it
_LITERALS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_SCRIPT = "__main__"


def savable_guards(entries: Sequence[Any]) -> list[bool]:
    """`aot_compile` leaves out guards on globals and on which code is called, since a file cannot name it.

    It misses two kinds of those, and gives up at them: on a code object, and on a class that is made inside a function.
    """
    local_classes = _of_local_classes((entry.orig_guard, entry.value) for entry in entries)
    return [not (x.is_global or _is_unsavable(x.orig_guard, x.value, local_classes)) for x in entries]


def _of_local_classes(guarded: Iterable[tuple[Guard, Any]]) -> set[Any]:
    """The sources of the callables, such as modules, whose class is made inside a function."""
    return {guard.originating_source for guard, x in guarded if callable(x) and "<locals>" in type(x).__qualname__}


def _is_unsavable(guard: Guard, value: Any, local_classes: Collection[Any]) -> bool:
    kind, source = guard.create_fn_name(), guard.originating_source
    if kind in _BY_ADDRESS or isinstance(value, types.CodeType) or (kind == "TYPE_MATCH" and source in local_classes):
        return True
    while base := getattr(source, "base", None):
        if isinstance(source, TypeSource) and base in local_classes:
            return True
        source = base
    return False


def guard_saved_function(captured: fx.GraphModule) -> None:
    """Adds our guard to those of the function that Dynamo has captured and means to save."""
    guard = Guard(GlobalStateSource(), functools.partial(same_objects, record={}))
    trace_of(captured).guards.add(guard, collect_debug_stack=False)


def same_objects(builder: Any, guard: Guard, record: dict[str, Any]) -> None:
    """Builds our guard. Saved files name this function and hold its `record`, so neither can change.

    The first build is in the process that saves, and fills the record. Its "reader" is the source of a function that
    gives the guarded objects, and "expected" has the name and the description of each.
    """
    if not record:
        sources = _unguarded_sources(builder)
        record["reader"] = _reader_source(sources)
        found = _load_reader(record["reader"])(builder.scope["L"])
        record["expected"] = [(source.name, describe(x)) for source, x in zip(sources, found, strict=True)]
    check = _Check(_load_reader(record["reader"]), record["expected"])
    builder.guard_manager.root.add_epilogue_lambda_guard(check, ["the objects that were saved with it"], None)


def _unguarded_sources(builder: Any) -> list[Any]:
    """What the arguments lead to, and a saved guard may not check."""
    guarded = []
    for guard in builder.check_fn_manager.output_graph.guards:
        if get_local_source_name(guard.originating_source) is not None:
            entry = dynamo_guards.make_guard_filter_entry(guard, builder)
            if entry.has_value:
                guarded.append((guard, entry.value))
    local_classes = _of_local_classes(guarded)
    sources = {
        guard.originating_source.name: guard.originating_source
        for guard, value in guarded
        if guard.create_fn_name() == _NO_HOOKS or _is_named(value) or _is_unsavable(guard, value, local_classes)
    }
    holders = [(guard.originating_source, value) for guard, value in guarded]
    sources |= {source.name: source for source in _methods_among(builder.scope["L"], holders)}
    return list(sources.values())


def _methods_among(arguments: dict[str, Any], holders: Sequence[tuple[Any, Any]]) -> Iterator[Any]:
    """Where an argument, or a part of one, is a method such as `torch.Tensor.tanh`. Dynamo has no guard on those."""
    yield from (LocalSource(name) for name, x in arguments.items() if isinstance(x, UNBOUND_METHODS))
    for source, holder in holders:
        make: Any
        parts: dict[Any, Any]
        if isinstance(holder, list | tuple):
            make, parts = GetItemSource, dict(enumerate(holder))
        elif isinstance(holder, dict):
            make, parts = GetItemSource, {key: x for key, x in holder.items() if type(key) in (int, str)}
        else:
            make, parts = AttrSource, {} if _is_named(holder) else getattr(holder, "__dict__", {})
        yield from (make(source, key) for key, x in parts.items() if isinstance(x, UNBOUND_METHODS))


def _reader_source(sources: Sequence[Any]) -> str:
    """A model has thousands of sources, which start alike. So each step along them is taken once."""
    variables: dict[str, str] = {}
    lines = ["def read(L):"]

    def variable(source: Any) -> str:
        if source.name not in variables:
            expression = source.name
            if base := getattr(source, "base", None):
                expression = expression.replace(base.name, variable(base), 1)
            variables[source.name] = f"v{len(lines)}"
            lines.append(f"    {variables[source.name]} = {expression}")
        return variables[source.name]

    results = ", ".join([variable(source) for source in sources])
    return "\n".join([*lines, f"    return [{results}]"])


def _load_reader(text: str) -> Callable[[Any], list[Any]]:
    scope: dict[str, Any] = dict(dynamo_guards._get_closure_vars())  # the helpers that Dynamo's sources are written in
    exec(text, scope)
    return lambda arguments: list(map(essence, scope["read"](arguments)))


def essence(x: Any) -> Any:
    """What decides the description of an object. It never changes, and keeps no model alive."""
    if isinstance(x, dict | list):
        return len(x)
    if isinstance(x, types.MethodType):
        return x.__func__
    return x if _is_named(x) or type(x) in _LITERALS else type(x)


def _is_named(x: Any) -> bool:
    is_operator = isinstance(x, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return is_operator or inspect.isroutine(x) or isinstance(x, type | types.ModuleType | types.CodeType | enum.Enum)


def describe(x: Any) -> tuple[str, str]:
    """The module that an object is from, and what tells it from the others there."""
    if isinstance(x, types.CodeType):
        return "", _digest(x)
    if isinstance(x, types.FunctionType):  # every lambda has the same name
        return x.__module__ or "", f"{x.__qualname__} {_digest(x.__code__)}"
    if isinstance(x, types.ModuleType):
        return "", x.__name__
    if isinstance(x, enum.Enum):
        return type(x).__module__, f"{type(x).__qualname__}.{x.name}"
    if isinstance(x, type) or inspect.isroutine(x):
        named: Any = x if hasattr(x, "__qualname__") else type(x)
        return getattr(x, "__module__", None) or "", named.__qualname__
    return "", repr(x)


def _digest(code: types.CodeType) -> str:
    """Of what the code does, and not of where it stands."""

    def text(constant: Any) -> str:
        if isinstance(constant, frozenset):  # its order differs from process to process
            return repr(sorted(map(text, constant)))
        return _digest(constant) if isinstance(constant, types.CodeType) else repr(constant)

    parts = code.co_code, code.co_names, [text(constant) for constant in code.co_consts]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class _Check:
    """Dynamo calls this with a function's arguments. Objects that have passed once are not described again."""

    def __init__(self, read: Callable[[Any], list[Any]], expected: Sequence[tuple[str, tuple[str, str]]]) -> None:
        self._read, self._expected = read, expected
        self._passed: list[Any] | None = None

    def __call__(self, arguments: Any) -> bool:
        try:
            found = self._read(arguments)
        except (AttributeError, LookupError, TypeError, ValueError):  # the arguments are not even built alike
            return False
        if self._passed is not None and all(map(operator.is_, found, self._passed)):
            return True
        for x, (_, (saved_module, saved)) in zip(found, self._expected, strict=True):
            module, description = describe(x)
            # What one process runs as a script, another may import.
            if description != saved or (module != saved_module and _SCRIPT not in (module, saved_module)):
                return False
        self._passed = found
        return True
