"""The ways in which PyTorch saves what a back end made: `aot_compile`, `caching_precompile` and cache artifacts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext
from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

__all__ = ["SAVING_METHODS", "SerializableCallable", "artifact_recorder", "record_precompiled", "will_be_saved"]

SAVING_METHODS = ("_aot_compile", "_save_aot_compiled_module", "_load_aot_compiled_module")  # of a compiled module


def will_be_saved(captured: fx.GraphModule) -> bool:
    return getattr(captured, "_backend_id", None) is not None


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
