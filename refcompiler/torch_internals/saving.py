"""The ways in which PyTorch saves what a back end made: `aot_compile`, `caching_precompile` and cache artifacts."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext
from torch._dynamo.source import TypeSource
from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

__all__ = ["SAVING_METHODS", "SerializableCallable", "artifact_recorder", "record_precompiled", "will_be_saved"]

SAVING_METHODS = ("_aot_compile", "_save_aot_compiled_module", "_load_aot_compiled_module")  # of a compiled module


def will_be_saved(captured: fx.GraphModule) -> bool:
    return getattr(captured, "_backend_id", None) is not None


def savable_guards(entries: Sequence[Any]) -> list[bool]:
    """`aot_compile` leaves out guards on globals and on which code is called, since a file cannot name it.

    It misses two kinds of those, and gives up at them: on a code object, and on a class that is made inside a function.
    """
    unsaved = CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES
    local = {x.orig_guard.originating_source for x in entries if callable(x.value) and _is_local(type(x.value))}

    def is_on_code(x: Any) -> bool:
        source = x.orig_guard.originating_source
        if x.guard_type == "TYPE_MATCH" and source in local:
            return True
        while base := getattr(source, "base", None):
            if isinstance(source, TypeSource) and base in local:
                return True
            source = base
        return "ID_MATCH" in x.derived_guard_types and isinstance(x.value, types.CodeType)

    return [not (x.is_global or x.guard_type in unsaved or is_on_code(x)) for x in entries]


def _is_local(kind: type) -> bool:
    return "<locals>" in kind.__qualname__


class _Precompiled(BackendCacheArtifact[Any]):
    def after_deserialization(self) -> Any:
        load, data = self.content
        return load(data)


def record_precompiled(captured: fx.GraphModule, compiled: SerializableCallable) -> None:
    """Under `caching_precompile`, Dynamo stores this beside its own work on the frame."""
    if torch._dynamo.config.caching_precompile:
        kind = type(compiled)
        content = kind.deserialize_compile_artifacts, kind.serialize_compile_artifacts(compiled)
        PrecompileContext.record_artifact(_Precompiled(captured._backend_id, content))  # type: ignore[arg-type]


def artifact_recorder(read: Callable[[str], bytes | None], add: Callable[[str, bytes], None]) -> Callable[[str], None]:
    """A function that offers a cache entry to `save_cache_artifacts`. The entry is read only if that is called."""

    @CacheArtifactFactory.register
    class Entry(CacheArtifact):
        def __init__(self, key: str, content: bytes) -> None:
            vars(self).update(key=key, loaded=content)

        @property
        def content(self) -> bytes:
            return vars(self)["loaded"] or read(self.key) or b""

        def __hash__(self) -> int:
            return hash(self.key)

        def __eq__(self, other: object) -> bool:
            return isinstance(other, Entry) and self.key == other.key

        def populate_cache(self) -> None:
            if contents := vars(self)["loaded"]:
                add(self.key, contents)

        @staticmethod
        def type() -> str:
            return "refcompiler"

    return lambda name: CacheArtifactManager.record_artifact("refcompiler", name, b"")
