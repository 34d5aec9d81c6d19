"""Turns an op that has no lowering into a library call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.expr import Value
from refcompiler.lower.builder import Builder
from refcompiler.lower.safety import REFUSED
from refcompiler.lower.scalars import is_integer
from refcompiler.torch_internals import is_plain as is_plain

# These write into a buffer of ours, which the memory planner can then reuse.
_OUT_VARIANTS = {f"aten.{name}.default": f"aten.{name}.out" for name in ("mm", "addmm", "bmm", "baddbmm")}

NOT_PLAIN = "a tensor is sparse, nested, conjugated or has no data"

_LITERALS = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)

_BY_DESIGN = {
    "matmul is a library call": ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"),
    "its weights are packed or grouped": ("_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu", "_grouped_mm"),
    "convolution is a library call": ("convolution", "convolution_backward"),
}


def is_library_by_design(op: Any) -> bool:
    """Such an op may have a lowering too, for tiny operands."""
    return "attention" in op.__name__ or any(op.__name__ in names for names in _BY_DESIGN.values())


def has_out_variant(op: Any) -> bool:
    return str(op) in _OUT_VARIANTS


def reason_without_lowering(op: Any) -> str:
    path = internals.op_path(op)
    namespace, name = path.split(".")[:2]
    if namespace == "higher_order":
        return "a higher-order op"
    if namespace not in ("aten", "prims"):
        return "an op from outside ATen"
    if "attention" in name:
        return "attention is a library call"
    if torch.Tag.nondeterministic_seeded in op.tags:
        return "a draw from PyTorch's generator"
    if torch.Tag.dynamic_output_shape in op.tags:
        return "the size of its result depends on data"
    return next((reason for reason, names in _BY_DESIGN.items() if name in names), "it has no lowering")


def for_host(b: Builder, env: Mapping[fx.Node, Any], tree: Any) -> Any:
    """A node's arguments as Python code takes them: real tensors, laid out as traced."""

    def convert(x: Any, traced: Any) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(convert(item, t) for item, t in zip(x, traced, strict=True))
        if not isinstance(x, Array):
            return x
        return (
            b.ref(x, b.sizes.shape(traced.stride())) if x.load.value in b.strides else pg.Ref.whole(x.load.value, None)
        )

    def leaf(x: Any) -> Any:
        if isinstance(x, fx.Node):
            return convert(env[x], x.meta.get("val"))
        if isinstance(x, torch.SymInt):
            return b.sizes(x)
        if internals.is_operator(x):
            return pg.Operator(internals.op_path(x))
        return x if isinstance(x, _LITERALS) else b.constant(x)

    return pg.map_tree(leaf, tree)


def describe(b: Builder, tensor: torch.Tensor, name: str) -> tuple[Value, list[tuple[ix.Symbol, Value, str]]]:
    """The value for a tensor that we did not make, and the new symbols in its layout, with how to read each."""
    plain = is_plain(tensor)
    found = []
    for method in ("size", "stride") if plain else () if tensor.is_nested else ("size",):
        for dim, size in enumerate(getattr(tensor, method)()):
            if learned := b.sizes.learn(size):
                found.append((learned[0], f"{method}({dim}){learned[1]}"))
    value = Value(b.fresh_name(name), tensor.dtype, b.sizes.shape(tensor.shape) if plain else (), tensor.device)
    if plain:
        b.strides[value] = b.sizes.shape(tensor.stride())
    return value, [(symbol, value, how) for symbol, how in found]


def call(
    b: Builder,
    op: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    given: list[Any],
    traced: Any,
    reason: str,
    stays: bool = False,
) -> Any:
    """Emits the call, whose tensor arguments were `given` when traced. Returns its results, with Arrays for tensors."""
    reveals: list[tuple[ix.Symbol, Value, str]] = []
    position = len(b.steps)

    def result(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            value, symbols = describe(b, x, b.origin.node)
            reveals.extend(symbols)
            return value
        if x is None:
            return None
        symbol = b.new_symbol(b.origin.node, is_integer(x))
        if isinstance(x, torch.SymInt) and (learned := b.sizes.learn(x)):
            b.emit(pg.Bind(f"{{0}}{learned[1]}", (symbol,), learned[0]))
        return symbol

    results = pg.map_tree(result, traced)
    path = internals.op_path(op)
    if path in _OUT_VARIANTS and reason != REFUSED and all(map(is_plain, [traced, *given])):
        path, kwargs = _OUT_VARIANTS[path], {**kwargs, "out": pg.Into(results)}
    mutates = internals.mutates_arguments(op)
    made = [x for x in pg.flat(traced) if isinstance(x, torch.Tensor)]
    aliases = mutates or not path.startswith("aten.") or not all(map(is_plain, made))
    aliases = aliases or internals.share_storage(made, given)
    step = pg.Extern(
        pg.Operator(path), args, kwargs, results, reason, tuple(reveals), aliases, mutates, stays, origins=(b.origin,)
    )
    # Describing the results may have named sizes. They come first, up to one that needs what the call reveals.
    while position < len(b.steps) and b.steps[position].symbols.isdisjoint(step.binds):
        position += 1
    b.steps.insert(position, step)
    return pg.map_tree(lambda x: Array.of(x) if isinstance(x, Value) else x, results)
