"""Operators, and what tracing records of their results: fake tensors and symbolic sizes."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard
from unittest import mock

import sympy
import torch
import torch._prims.rng_prims
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._jit_internal import boolean_dispatched
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.experimental.symbolic_shapes import guard_or_false as guard_or_false
from torch.utils._sympy.printers import PythonPrinter

from refcompiler.ir.program import flat
from refcompiler.torch_internals.runtime import storage_id


def is_operator(x: object) -> bool:
    return isinstance(x, torch._ops.OperatorBase)


def namespace_of(op: object) -> str | None:
    """For an operator, with or without a chosen overload: "aten", "higher_order", or the name of a user's library."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return op._qualified_op_name.partition("::")[0]
    return op.namespace if isinstance(op, torch._ops.OpOverload | torch._ops.HigherOrderOperator) else None


def op_path(op: Any) -> str:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return f"higher_order.{op.name()}"
    if isinstance(op, torch._ops.OpOverload):
        return str(op)
    raise TypeError(f"{op!r} is not a PyTorch operator")


def mutates_arguments(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable


def is_fake(x: object) -> bool:
    return isinstance(x, FakeTensor)


def is_func_wrapper(x: object) -> bool:
    """Whether it is a wrapper in which `torch.func` holds a tensor. Its type is Tensor, but it has no memory."""
    return isinstance(x, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(x)


def unwrapped(x: Any) -> Any:
    """The tensor that has the memory, if this is one that `torch.func` has batched or tracks."""
    while is_func_wrapper(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def is_strided(x: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor, real or traced, of no subclass, with one block of memory and strides into it."""
    is_ordinary = isinstance(x, torch.Tensor) and type(x) in (torch.Tensor, torch.nn.Parameter, FakeTensor)
    if not is_ordinary or is_func_wrapper(x):
        return False
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized)  # type: ignore[attr-defined]


def is_plain(x: object) -> TypeGuard[torch.Tensor]:
    """Whether, beyond that, its elements are just what the memory holds."""
    return is_strided(x) and not x.is_conj() and not x.is_neg() and x.device.type != "meta"


def draws(node: torch.fx.Node) -> bool:
    """Whether a node of an ATen graph may move a generator. Attention does only with dropout."""
    op: Any = node.target
    if op is torch.ops.higher_order.run_and_save_rng_state:
        return True
    if getattr(op, "__name__", "") == "refcompiler_loop":
        return draws(node.all_input_nodes[0])
    if node.op == "get_attr":
        body = getattr(node.graph.owning_module, op, None)
        return isinstance(body, torch.fx.GraphModule) and any(map(draws, body.graph.nodes))
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return "attention" not in op.name() or bool(argument(op, "dropout_p", node.args, node.kwargs))


def argument(op: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What a call passes for a parameter, or None if it passes nothing."""
    return {**dict(zip((parameter.name for parameter in op._schema.arguments), args, strict=False)), **kwargs}.get(name)


def modules_in(graph: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """A graph, and the bodies of the higher-order ops in it."""
    return [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]


def is_gradient_of_a_gather(node: Any) -> bool:
    """Whether it is the op by which flex attention's backward sums into a tensor that a `score_mod` indexes."""
    return str(getattr(node, "target", "")) == "flex_lib.zeros_and_scatter.default"


def example(x: Any) -> Any:
    """Nested arguments of a captured or an ATen graph, with what tracing recorded in place of each node."""
    return torch.fx.node.map_arg(x, lambda node: node.meta.get("example_value", node.meta.get("val")))


def storages_in(tree: Any) -> list[int]:
    """Which memory each tensor lies in, for those that have strides. A wrapper counts as the tensor that it holds."""
    return [storage_id(x) for x in map(unwrapped, flat(tree)) if is_strided(x)]


def share_storage(a: Any, b: Any) -> bool:
    """Whether a tensor among the first lies in the memory of one among the second."""
    return not set(storages_in(a)).isdisjoint(storages_in(b))


def copy_of_graph(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Its nodes and those of its bodies are new. Tensors, traced or real, are shared."""
    duplicate = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, body in list(duplicate.named_children()):
        if isinstance(body, torch.fx.GraphModule):
            setattr(duplicate, name, copy_of_graph(body))
    return duplicate


def traced_overloads(op: object) -> list[Any] | None:
    """Those of an operator's overloads that can be in a functional graph. None if it is no operator."""
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None

    def is_traced(each: Any) -> bool:
        if not torch._C._dispatch_has_kernel(each.name()) or each._schema.is_mutable:
            return False
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, each.name())
        return has_kernel("CPU") or not has_kernel("CompositeImplicitAutograd")

    overloads = [op] if isinstance(op, torch._ops.OpOverload) else [getattr(op, name) for name in op.overloads()]
    return list(filter(is_traced, overloads))


@contextlib.contextmanager
def replacing_composites(kernels: Mapping[Any, Any], metas: Mapping[Any, Any]) -> Iterator[None]:
    """Has tracing take each op apart with another function than PyTorch's own. With None, it stays whole.

    The ops in `metas` get those meta functions.
    """
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:
        tables = {op: op.py_kernels | {torch._C.DispatchKey.Meta: meta} for op, meta in metas.items()}
        for op, kernel in kernels.items():
            kept = {key: own for key, own in op.py_kernels.items() if key not in keys}
            tables[op] = kept | dict.fromkeys(keys if kernel else (), kernel)
        for op, table in tables.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.object(op, "py_kernels", table))
            op._dispatch_cache.clear()
        yield


def native_composite(op: Any, *args: Any) -> Any:
    """Takes an op apart as eager does, whatever has replaced that for tracing."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def is_number_parameter(op: Any, position: int | str) -> bool:
    """Whether an op computes with that argument, as opposed to taking it for a size or a position."""
    parameters = op._schema.arguments
    parameter = parameters[position] if isinstance(position, int) else next(p for p in parameters if p.name == position)
    return str(parameter.type) in ("Tensor", "number", "float", "Optional[number]")


def retrace(op: Any, args: Any, kwargs: Any, near: torch.fx.GraphModule | None = None) -> Any:
    """What an op gives on fake tensors, for a node whose result was not recorded. It may be one of the graph `near`."""
    inputs = example(near.graph.find_nodes(op="placeholder")) if near else []
    with detect_fake_mode([args, kwargs, inputs]) or contextlib.nullcontext(), enable_python_dispatcher():
        return op(*args, **kwargs)


def layout_text(x: object) -> str:
    if not isinstance(x, torch.Tensor):
        return type(x).__name__
    strided = x.layout == torch.strided and not x.is_nested
    strides = [step for size, step in zip(x.shape, x.stride(), strict=True) if str(size) != "1"] if strided else None
    return f"{x.dtype} {x.device} {list(x.shape)} {strides}"


def sympy_of(x: torch.SymInt) -> sympy.Expr:
    return x.node.expr


def depends_on_data(x: torch.SymInt) -> bool:
    return bool(free_unbacked_symbols(x.node._expr))


def is_changing_float(x: object) -> bool:
    """Whether it is computed from the Python floats that a graph is given, and from nothing that is read from data."""
    return isinstance(x, torch.SymFloat) and not free_unbacked_symbols(x.node.expr)


def lower_bound(expr: sympy.Expr, source: torch.SymInt) -> int | None:
    """A size read from data is not known to be positive until its checks have run."""
    bounds = source.node.shape_env.bound_sympy(expr)  # None for the ragged size of a nested tensor
    if bounds is None or not (least := bounds.lower).is_Integer:
        return None
    return min(int(least), 0) if free_unbacked_symbols(expr) else int(least)


def size_hints(shape_env: Any) -> Mapping[sympy.Symbol, sympy.Expr]:
    return getattr(shape_env, "backed_var_to_val" if hasattr(shape_env, "backed_var_to_val") else "var_to_val", {})


def traced_value(expr: sympy.Expr, source: torch.SymInt) -> int | None:
    value = expr.xreplace(size_hints(source.node.shape_env))
    return int(value) if value.is_Integer else None


def is_guarded_to_one(x: torch.SymInt) -> bool:
    """Whether a size such as min(s0 - 1, s1) is known to be 1. It then broadcasts, though it is no literal."""
    expr, shape_env = sympy_of(x), x.node.shape_env
    if expr.is_Atom or traced_value(expr, x) != 1:
        return False
    return shape_env._maybe_evaluate_static(sympy.Eq(expr, 1), axioms=shape_env.get_axioms()) is sympy.true


def python_text(expr: sympy.Expr) -> str:
    return PythonPrinter().doprint(expr)


def is_static(x: object) -> bool:
    """Whether a traced value has no symbol in it."""
    if isinstance(x, torch.Tensor):
        return type(x) is FakeTensor and not x._has_symbolic_sizes_strides
    return not isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)


def typical(size: int | torch.SymInt) -> int:
    """A size as it was when traced, read without a guard. 0 if it comes from data."""
    return size if isinstance(size, int) else traced_value(sympy_of(size), size) or 0


def base_of(x: object) -> torch.Tensor | None:
    return getattr(x, "_base", None)


def name_if_pytorchs(function: Any) -> str | None:
    """For a function whose code is PyTorch's or Python's, and which holds none of anyone else's."""
    if isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType | type):
        module = getattr(function, "__module__", None) or getattr(function, "__objclass__", type).__module__
    elif isinstance(function, types.FunctionType):
        module = function.__globals__.get("__name__", "")
        if function in boolean_dispatched and function.__module__ == "torch.nn.functional":  # it picks one of two
            return f"torch.nn.functional.{function.__name__}"
        if function.__closure__ or module.startswith("torch._dynamo."):  # those look the user's objects up in tables
            return None
    else:
        return None
    is_known = module.partition(".")[0] in ("torch", "_operator", "math", "builtins")
    return f"{module}.{function.__qualname__}" if is_known else None


def has_checkpoint_policy(body: torch.fx.GraphModule) -> bool:
    """Whether a user's function says what to recompute in it."""
    return "_checkpoint_context_fn" in body.meta
