"""Pickles FX graphs together with what tracing knew of their values. Saved functions hold this, so it cannot change.

The pickle names no class of ours. A graph, a fake tensor, a symbolic number and an operator each become a tuple that
starts with its kind. PyTorch's own `GraphPickler` takes no symbolic float or boolean, and imports Inductor.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._jit_internal import boolean_dispatched
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._mode_utils import no_dispatch
from torch.utils._sympy.value_ranges import ValueRanges

from refcompiler.torch_internals.runtime import storage_id
from refcompiler.torch_internals.user_kernels import USER_KERNEL, USER_KERNEL_ON_COPIES
from refcompiler.torch_internals.values import is_operator, is_strided, op_path, size_hints

__all__ = ["pickle_traced", "unpickle_traced"]

_NUMBERS: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


def pickle_traced(x: object, meta: Collection[str]) -> bytes:
    """`meta` names what to keep of each node's."""
    file = io.BytesIO()
    _Pickler(file, meta).dump(x)
    return file.getvalue()


def unpickle_traced(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, meta: Collection[str]) -> None:
        super().__init__(file, protocol=5)
        self._meta, self._storages = meta, dict[int, int]()
        self._described: dict[int, tuple[Any, ...]] = {}

    def persistent_id(self, x: Any) -> tuple[Any, ...] | None:
        if isinstance(x, fx.Node):
            return "node", x.name
        if isinstance(x, fx.GraphModule):
            return self._graph(x)
        if isinstance(x, FakeTensor):
            return self._tensor(x)
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return "number", x.node.shape_env, x.node.expr, x.node.pytype, x.node.hint
        if isinstance(x, ShapeEnv):  # the same tuple each time, which pickle then writes once
            return self._described.get(id(x)) or self._described.setdefault(id(x), _sizes(x))
        if x is USER_KERNEL or x is USER_KERNEL_ON_COPIES:
            raise pickle.PicklingError("it launches a user's Triton kernel; wrap that in torch.library.custom_op")
        if is_operator(x):
            return "attribute", f"ops.{op_path(x)}"
        if isinstance(x, torch._ops.OpOverloadPacket):
            return "attribute", f"ops.{x}"
        if type(x) is type(pickle_traced) and x in boolean_dispatched:
            return "attribute", f"nn.functional.{x.__name__}"
        return None

    def _graph(self, module: fx.GraphModule) -> tuple[Any, ...]:
        nodes = [
            (x.name, x.op, x.target, x.args, x.kwargs, {key: x.meta[key] for key in self._meta if key in x.meta})
            for x in module.graph.nodes
        ]
        held = {x.target: operator.attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
        return "graph", nodes, held

    def _tensor(self, x: FakeTensor) -> tuple[Any, ...]:
        if x.is_nested or x.is_quantized:
            raise pickle.PicklingError("it has a nested or quantized tensor")
        place = None
        if is_strided(x):
            storage = self._storages.setdefault(storage_id(x), len(self._storages))
            place = storage, x.storage_offset(), x.stride(), x.is_conj(), x.is_neg()
        return "tensor", x.dtype, x.device, x.layout, tuple(x.shape), place


def _sizes(env: ShapeEnv) -> tuple[Any, ...]:
    ranges = {symbol: (bounds.lower, bounds.upper) for symbol, bounds in env.var_to_range.items()}
    return "sizes", ranges, dict(size_hints(env)), [env.replace(guard.expr) for guard in env.guards]


class _Reference(str):
    """The name of a node, until its graph is made."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._env = ShapeEnv()
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._storages: dict[int, torch.UntypedStorage] = {}

    def persistent_load(self, described: tuple[Any, ...]) -> Any:
        return getattr(self, f"_{described[0]}")(*described[1:])

    def _node(self, name: str) -> _Reference:
        return _Reference(name)

    def _attribute(self, path: str) -> Any:
        try:
            return operator.attrgetter(path)(torch)
        except AttributeError:
            raise pickle.UnpicklingError(f"torch.{path} is not defined: import the module that defines it") from None

    def _graph(self, nodes: list[Any], held: dict[str, Any]) -> fx.GraphModule:
        graph, made = fx.Graph(), dict[str, fx.Node]()
        for name, op, target, args, kwargs, meta in nodes:
            operands: Any = fx.node.map_aggregate((args, kwargs), lambda x: made[x] if type(x) is _Reference else x)
            made[name] = graph.create_node(op, target, tuple(operands[0]), dict(operands[1]), name)
            made[name].meta.update(meta)
        return fx.GraphModule(held, graph)

    def _tensor(self, dtype: torch.dtype, device: torch.device, layout: torch.layout, shape: Any, place: Any) -> Any:
        with self._env.suppress_guards():
            if place is None:
                with self._mode:
                    return torch.empty(shape, dtype=dtype, device=device, layout=layout)
            number, offset, strides, is_conj, is_neg = place
            storage = self._storages.setdefault(number, torch.UntypedStorage(0, device="meta"))
            with no_dispatch():
                x = torch.empty(0, dtype=dtype, device="meta").set_(storage, offset, shape, strides)
                torch._C._set_conj(x, is_conj)
                torch._C._set_neg(x, is_neg)
                return FakeTensor(self._mode, x, device)

    def _number(self, env: ShapeEnv, expr: sympy.Expr, kind: type, hint: Any) -> Any:
        return _NUMBERS[kind](SymNode(expr, env, kind, hint))

    def _sizes(self, ranges: dict[Any, Any], hints: dict[Any, Any], guards: list[Any]) -> ShapeEnv:
        env = self._env
        if not env.var_to_range:
            env.var_to_range.update({symbol: ValueRanges(*bounds) for symbol, bounds in ranges.items()})
            env.var_to_sources.update({symbol: [ConstantSource(symbol.name)] for symbol in hints})
            size_hints(env).update(hints)  # type: ignore[attr-defined]
            for guard in guards:
                env.evaluate_expr(guard)
        return env
