"""Tells which arguments a call in a captured graph writes to, from the schemas of the operator that it stands for.

For example:

    x.add_(y)                   aten::add_(Tensor(a!) self, Tensor other, ...)        writes x
    torch.add(x, y, out=z)      aten::add.out(..., *, Tensor(a!) out)                 writes z
    x.__and__(y)                aten::__and__(Tensor self, Tensor other)              writes nothing
"""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import torch
from torch import fx

from refcompiler.ir.program import flat
from refcompiler.torch_internals.values import name_if_pytorchs, namespace_of

__all__ = ["called_name", "changes_only_metadata", "written_by"]

# Python's assignments have no schema. A graph holds them as functions of `operator`, or as methods where a mode such
# as the default device's has passed them on.
_AUGMENTED = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
_ASSIGNING_FUNCTIONS = {"setitem", *(f"i{name}" for name in _AUGMENTED)}
_ASSIGNMENTS = _ASSIGNING_FUNCTIONS | {f"__{name}__" for name in _ASSIGNING_FUNCTIONS}
# Their schemas declare a write, to keep them in order, and they have no tag that says that the elements stay.
_BOOKKEEPING = {"requires_grad_", "retain_grad", "record_stream"}


def called_name(node: fx.Node) -> str:
    """The name of the function, method or ATen operator that a node calls, with no overload.

    It is "" unless the code is PyTorch's or Python's own. Anyone may name a custom op or an allowed function `add_`.
    """
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return ""
    name = getattr(target, "__name__", "")
    if namespace := namespace_of(target):
        return name.partition(".")[0] if namespace == "aten" else ""
    is_tensor_method = getattr(torch.Tensor, name, None) is target
    return name if is_tensor_method or name_if_pytorchs(target) else ""


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments whose elements or metadata a call changes."""
    if node.op not in ("call_function", "call_method"):
        return []
    written = [node.kwargs.get("out")] if called_name(node) else []
    if called_name(node) in _ASSIGNMENTS or _is_asked_to_work_in_place(node):
        written.append(node.args[0] if node.args else node.kwargs.get("input"))
    for overload in _overloads(node):
        for position, name in _written_parameters(overload):
            is_positional = position is not None and position < len(node.args)
            # PyTorch's functions call `input` what its schemas call `self`.
            keyword = "input" if name == "self" and name not in node.kwargs else name
            written.append(node.args[position] if is_positional else node.kwargs.get(keyword))  # type: ignore[index]
    return list(dict.fromkeys(x for x in flat(written) if isinstance(x, fx.Node)))


def changes_only_metadata(node: fx.Node) -> bool:
    """Whether a call that writes leaves the elements alone, as `t_` and `requires_grad_` do."""
    return called_name(node) in _BOOKKEEPING or any(torch.Tag.inplace_view in op.tags for op in _overloads(node))


def _overloads(node: fx.Node) -> list[Any]:
    """The operators that a call may run. PyTorch's methods and functions have the names of their ATen operators."""
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload):
        return [target]
    if not isinstance(target, torch._ops.OpOverloadPacket):
        target = getattr(torch.ops.aten, called_name(node), None)
    if not isinstance(target, torch._ops.OpOverloadPacket):  # a name such as `__eq__` finds the namespace's own method
        return []
    return _overloads_on_tensors(target)


@functools.cache
def _overloads_on_tensors(packet: Any) -> list[Any]:
    """TorchScript adds overloads for Python's lists, such as a `sort` that works in place. The dispatcher has none."""
    overloads = [getattr(packet, name) for name in packet.overloads()]
    return [op for op in overloads if torch._C._dispatch_has_kernel(op.name())]


@functools.cache
def _written_parameters(op: Any) -> list[tuple[int | None, str]]:
    """Each one's position, or None if it can only be passed by name, and its name."""
    return [
        (None if parameter.kwarg_only else position, parameter.name)
        for position, parameter in enumerate(op._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def _is_asked_to_work_in_place(node: fx.Node) -> bool:
    """Functions of `torch.nn.functional` choose their operator by an `inplace` argument, which may be positional."""
    if not isinstance(node.target, types.FunctionType) or not called_name(node):
        return False
    positional = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    return (positional | dict(node.kwargs)).get("inplace") is True
