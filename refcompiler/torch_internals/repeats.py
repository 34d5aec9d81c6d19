"""Has AOTAutograd trace a layer once, and copy the ATen nodes that it gave for each later layer that is equal.

AOTAutograd runs a captured graph twice: to learn what it updates and aliases, and then to record it. In both, a layer
that is copied does not run. It is copied if it has an earlier one's form, operands and settings, and that one has
changed no operand, returned only dense tensors of their own, and left nothing for autograd.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts, free_unbacked_symbols
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from refcompiler.torch_internals.miniature import layout_of
from refcompiler.torch_internals.runtime import storage_id, transforms_active
from refcompiler.torch_internals.state import ambient_state, settings
from refcompiler.torch_internals.values import is_plain

__all__ = ["Layer", "tracing_once"]

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OF_THE_SOURCE = ("nn_module_stack", "source_fn_stack")  # what an ATen node takes from its captured one


class Layer(NamedTuple):
    """Consecutive nodes of a captured graph. Those of equal `form` make the same calls, on their own `inputs`."""

    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    form: Hashable


def tracing_once(layers: Sequence[Layer]) -> contextlib.AbstractContextManager[Any]:
    starts = {layer.nodes[0]: layer for layer in layers}
    return mock.patch.object(graph_capture_wrappers, "PropagateUnbackedSymInts", lambda graph: _Runner(graph, starts))


class _Unlike(Exception):
    """A layer meets a value that we cannot compare with another, or cannot copy."""


@dataclass
class _Trace:
    """What running a layer gave. Its tensors are the fake ones inside functionalization's."""

    operands: list[FakeTensor]
    sources: list[fx.Node]  # the ATen node of each
    nodes: list[tuple[int, fx.Node]] = field(default_factory=list)  # each with the number of its captured node
    results: Any = None
    result_nodes: dict[int, fx.Node] = field(default_factory=dict)  # by the id of a tensor


class _Runner(PropagateUnbackedSymInts):
    def __init__(self, module: fx.GraphModule, starts: dict[fx.Node, Layer]) -> None:
        super().__init__(module)
        self._starts, self._traces = starts, dict[Any, _Trace | None]()
        mode = proxy_tensor.get_proxy_mode()
        self._tracer: Any = mode and mode.tracer

    def run_node(self, n: fx.Node) -> Any:
        if layer := self._starts.get(n):
            with self._set_current_node(n):
                self._run_layer(layer)
        return self.env[n] if n in self.env else super().run_node(n)  # `run` passes over the rest of a layer

    def _run_layer(self, layer: Layer) -> None:
        given = [self.env[node] for node in layer.inputs]
        try:
            operands, description = _described(given)
        except _Unlike:
            return
        key = layer.form, description, repr([settings(), ambient_state(), torch.is_inference_mode_enabled()])
        if key not in self._traces:
            self._traces[key] = self._record(layer, given, operands, description)
        elif trace := self._traces[key]:
            self.env |= dict.fromkeys(layer.nodes)
            self.env |= zip(layer.outputs, self._repeat(trace, layer, operands), strict=True)

    def _node_of(self, x: FakeTensor) -> fx.Node:
        return proxy_tensor.get_proxy_slot(x, self._tracer).proxy.node

    def _record(self, layer: Layer, given: list[Any], operands: list[FakeTensor], description: object) -> _Trace | None:
        trace = _Trace(operands, list(map(self._node_of, operands)) if self._tracer else [])
        for number, node in enumerate(layer.nodes):
            with self._new_nodes() as made:
                self.env[node] = super().run_node(node)
            trace.nodes += [(number, each) for each in made]
        results = [self.env[node] for node in layer.outputs]
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        try:
            with self._new_nodes() as made:  # a view whose base was updated is traced again when it is read
                (now, description_now), inner = _described(given), _described(results)[0]
        except _Unlike:
            return None
        trace.nodes += [(len(layer.nodes) - 1, each) for each in made]
        outer = [part for x in tree_leaves(given) if isinstance(x, torch.Tensor) for part in _parts(x)]
        if (
            (description_now, *map(id, now)) != (description, *map(id, operands))
            or any(type(x) is not FunctionalTensor or x.requires_grad for x in tensors)
            or len({storage_id(x) for x in tensors}.difference(map(storage_id, outer))) < len(tensors)
            or not all(map(_is_dense, inner))
            or not _is_closed(trace)
        ):
            return None
        trace.results = tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, results)
        trace.result_nodes = {id(x): self._node_of(x) for x in inner} if self._tracer else {}
        return trace

    @contextlib.contextmanager
    def _new_nodes(self) -> Iterator[list[fx.Node]]:
        made: list[fx.Node] = []
        count = len(self._tracer.graph.nodes) if self._tracer else 0
        yield made
        if self._tracer:
            nodes = self._tracer.graph.nodes
            made += reversed([*itertools.islice(reversed(nodes), len(nodes) - count)])

    def _repeat(self, trace: _Trace, layer: Layer, operands: list[FakeTensor]) -> list[Any]:
        storages = {storage_id(old): new.untyped_storage() for old, new in zip(trace.operands, operands, strict=True)}
        copies = dict(zip(trace.sources, map(self._node_of, operands), strict=True)) if self._tracer else {}
        with _disable_current_modes(), no_python_dispatcher(), no_dispatch():
            for number, node in trace.nodes:
                if isinstance(node.meta.get("val"), _SYMBOLIC):
                    continue  # its value is the same, so it serves this layer too
                copy = copies[node] = self._tracer.graph.node_copy(node, lambda x: copies.get(x, x))
                if node.op == "call_function" and "val" in node.meta:
                    copy.meta["val"] = tree_map_only(FakeTensor, lambda x: _like(x, storages), node.meta["val"])
                source = layer.nodes[number].meta
                copy.meta |= {name: source[name] for name in _OF_THE_SOURCE if name in source}
            made = {id(x): _like(x, storages) for x in tree_leaves(trace.results) if isinstance(x, FakeTensor)}
        for old, node in trace.result_nodes.items():
            proxy = fx.Proxy(copies[node], self._tracer)
            proxy_tensor.track_tensor(made[old], proxy, constant=None, tracer=self._tracer)
        return tree_map_only(FakeTensor, lambda x: FunctionalTensor.to_functional(made[id(x)]), trace.results)


def _parts(x: Any) -> list[Any]:
    if not is_traceable_wrapper_subclass(x):
        return [x]
    return [part for name in x.__tensor_flatten__()[0] for part in _parts(getattr(x, name))]


def _described(values: Any) -> tuple[list[FakeTensor], object]:
    """The distinct fake tensors that some values are made of now, and all that tracing can tell of those values."""
    numbers: dict[int, int] = {}
    storages: dict[int, int] = {}
    tensors: list[FakeTensor] = []

    def describe(x: Any) -> object:
        if isinstance(x, list | tuple):
            return type(x), *map(describe, x)
        if isinstance(x, _SYMBOLIC) and not free_unbacked_symbols(x):
            return type(x), x.node.expr
        if isinstance(x, int | float | None):
            return repr(x)
        if is_traceable_wrapper_subclass(x) and isinstance(x, torch.Tensor):
            names, context = x.__tensor_flatten__()
            parts = [getattr(x, name) for name in names]
            return type(x), repr([names, context]), x.dtype, x.requires_grad, describe([x.shape, x.stride(), parts])
        if type(x) is not FunctionalTensor or transforms_active():
            raise _Unlike
        inner: Any = x.from_functional()
        if not is_plain(inner) or inner.constant is not None:  # type: ignore[attr-defined]
            raise _Unlike
        if numbers.setdefault(id(inner), len(tensors)) == len(tensors):
            tensors.append(inner)  # type: ignore[arg-type]
        layouts = [[*each.shape, *each.stride(), each.storage_offset()] for each in (x, inner)]
        sharing = numbers[id(inner)], storages.setdefault(storage_id(inner), len(storages))
        return sharing, x.dtype, inner.fake_device, x.requires_grad, describe(layouts)  # type: ignore[attr-defined]

    description = describe(values)
    return tensors, description


def _is_dense(x: FakeTensor) -> bool:
    layout = layout_of(x)
    return (
        type(x.storage_offset()) is int
        and not x.storage_offset()
        and layout.extent == layout.numel
        and not layout.overlaps
    )


def _is_closed(trace: _Trace) -> bool:
    """Whether its ATen nodes read only its operands and sizes, and no number or size from data."""
    known = set(trace.sources)
    for _, node in trace.nodes:
        values = tree_leaves(node.meta.get("val"))
        from_data = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
        if isinstance(node.meta.get("val"), _SYMBOLIC) and not from_data and not free_unbacked_symbols(values):
            continue
        reads = (x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), _SYMBOLIC))
        if not known.issuperset(reads) or from_data or node.meta.get("unbacked_bindings"):
            return False
        if not all(x is None or (type(x) is FakeTensor and is_plain(x)) for x in values) and node.op != "get_attr":
            return False
        known.add(node)
    return True


def _like(x: FakeTensor, storages: dict[int, torch.UntypedStorage]) -> FakeTensor:
    """Laid out as `x`, in the storage that stands for its own."""
    if (storage := storages.get(storage_id(x))) is None:
        storage = storages[storage_id(x)] = torch.UntypedStorage(0, device="meta")
    with x.fake_mode.shape_env.suppress_guards() if x.fake_mode.shape_env else contextlib.nullcontext():
        twin = torch.empty(0, dtype=x.dtype, device="meta").set_(storage, x.storage_offset(), x.shape, x.stride())
    return FakeTensor(x.fake_mode, twin, x.fake_device)
