"""Adjusts Dynamo's guards on a model: adds those that it leaves out, and replaces the costliest by cheaper ones.

It asks each weight of a tensor subclass to flatten itself, twice and in Python, at every call. A quantized language
model has hundreds. Where the answer is only the weight's attributes, C++ can check those.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import source as sources
from torch._dynamo.guards import GuardBuilder
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
from torch._guards import Guard, TracingContext

from refcompiler.torch_internals.saving import will_be_saved

__all__ = ["drop_guard_on_saved_tensor_hooks", "guard_global_hooks", "lighten_guards"]

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)
_CHECKED_WITH_THE_TENSOR = ("dtype", "device", "shape")
_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


class _Opaque(Exception):
    """A value cannot be checked without running Python."""


def guard_global_hooks() -> None:
    """Dynamo reads these tables when it traces a call to a module, but does not notice that an empty one has filled."""
    if (context := TracingContext.try_get()) is None:
        return
    guards = context.guards_context.dynamo_guards
    for source in {guard.originating_source for guard in guards}:
        if isinstance(source, sources.AttrSource) and source.member in _GLOBAL_HOOKS:
            guards.add(source.make_guard(GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)


def drop_guard_on_saved_tensor_hooks(captured: fx.GraphModule) -> None:
    """It is five calls in Python, for back ends that copy such hooks into their graphs.

    We leave the hooks to autograd, so a graph that was traced with none is right under any.
    """
    if (context := TracingContext.try_get()) and not will_be_saved(captured) and top_saved_tensors_hooks() is None:
        guards = context.guards_context.dynamo_guards
        for guard in [each for each in guards if each.create_fn is GuardBuilder.AUTOGRAD_SAVED_TENSORS_HOOKS]:
            guards.inner.discard(guard)


def lighten_guards(captured: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """For the frame that Dynamo is compiling. Saved guards stay its own, since it has to rebuild what they read."""
    if (context := TracingContext.try_get()) is None or will_be_saved(captured):
        return
    guards, replaced, added = context.guards_context.dynamo_guards, set(), []
    for node, x in zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if (source := getattr(node, "_dynamo_source", None)) and _flattens_to_its_attributes(x, node):
            try:
                added += [*_on_attributes(source, _settings(x))]
                replaced.add(source)
            except _Opaque:
                pass

    def is_redundant(guard: Guard) -> bool:
        source: Any = guard.originating_source
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:  # these change only with the hooks themselves
            return str(guard.name).endswith("_with_kwargs")
        if guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH:
            return source in replaced
        return type(source).__name__ == "SubclassAttrListSource" and source.base in replaced

    for guard in list(filter(is_redundant, guards)):
        guards.inner.discard(guard)
    for guard in added:
        guards.add(guard, collect_debug_stack=False)


def _flattens_to_its_attributes(x: Any, node: fx.Node) -> bool:
    if not (isinstance(x, torch.nn.Parameter) and hasattr(x, "__tensor_flatten__")) or hasattr(x, "__metadata_guard__"):
        return False
    (names, context), held = x.__tensor_flatten__(), vars(x)
    return (
        all(type(size) is int for size in node.meta["example_value"].shape)
        and set(names) == {name for name, value in held.items() if isinstance(value, torch.Tensor)}
        and type(context) is dict
        and all(held[k] is v if k in held else k in _CHECKED_WITH_THE_TENSOR for k, v in context.items())
    )


def _settings(x: torch.Tensor) -> dict[str, Any]:
    """Its attributes that are no tensors, with the optional ones that only its class has so far."""
    classes = (kind for kind in type(x).__mro__ if kind not in torch.Tensor.__mro__)
    absent = {name: None for kind in classes for name in vars(kind) if getattr(kind, name, 0) is None}
    attributes = (absent | vars(x)).items()
    return {k: v for k, v in attributes if not isinstance(v, torch.Tensor) and not k.startswith(("__", "_dynamo"))}


def _on_attributes(owner: Any, attributes: dict[str, Any]) -> Iterator[Guard]:
    for name, value in attributes.items():
        source = sources.AttrSource(owner, name)
        if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
            yield source.make_guard(GuardBuilder.TYPE_MATCH)
            yield from _on_attributes(source, vars(value))
        elif isinstance(value, enum.Enum):
            yield source.make_guard(GuardBuilder.ID_MATCH)
        elif all(type(x) in _CONSTANTS for x in (value if type(value) in (list, tuple) else [value])):
            yield source.make_guard(GuardBuilder.CONSTANT_MATCH)
        else:
            raise _Opaque
