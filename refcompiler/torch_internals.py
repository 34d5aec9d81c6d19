"""Every private PyTorch name that the compiler uses, so that a new PyTorch release is this one file's work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
import torch._functorch.config
from torch import fx
from torch._decomp import get_decompositions as stock_decompositions
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut_partition
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["min_cut_partition", "stock_decompositions"]

Boxed = Callable[[list[Any]], Sequence[Any]]  # takes a list, and empties it so that inputs can be freed early

# Capture


def optimize(backend: Callable[..., Any], fn: Any, *, dynamic: bool | None, fullgraph: bool) -> Any:
    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)(fn)


def not_traced(fn: Callable[..., Any]) -> Any:
    return torch._dynamo.disable(fn)


def code_being_compiled() -> Any:
    try:
        return InstructionTranslator.current_tx().f_code
    except AttributeError:
        return None


def forget_compiles(code: Any) -> None:
    torch._dynamo.eval_frame.reset_code(code)


@contextlib.contextmanager
def compiling_everything_now() -> Iterator[None]:
    """No recompile limit, and backward graphs compile with their forward ones."""
    limits = torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
    with limits, torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        yield


def source_of_input(node: fx.Node) -> str:
    """The Python expression that a captured graph's input came from."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name


def input_number(node: fx.Node) -> int | None:
    """Which input of the captured graph an input of an ATen graph is."""
    description = node.meta.get("desc")
    return description.idx if type(description).__name__ == "PlainAOTInput" else None  # type: ignore[union-attr]


def trace_to_aten(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule, str], Boxed],
    partition: Callable[..., Any],
    decompositions: Mapping[Any, Callable[..., Any]],
) -> Callable[..., Any]:
    """Runs AOTAutograd. `compile_graph` gets each graph that results, and "inference", "forward" or "backward"."""

    def compiler(role: str) -> Any:
        def compile_boxed(graph: fx.GraphModule, _: Sequence[Any]) -> Boxed:
            with unset_fake_temporarily(), _disable_current_modes():
                run = compile_graph(graph, role)
            # A backward runs outside the call that Dynamo has been told to leave alone.
            run = not_traced(run) if role == "backward" else run
            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return not_traced(compile_boxed)

    def trace(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        # PyTorch's CSE pass imports Inductor, and we have our own. Autocast applies to the forward alone, as in eager.
        with torch._functorch.config.patch(cse=False, backward_pass_autocast="off"):
            compiled = aot_module_simplified(
                module,
                inputs,
                fw_compiler=compiler("forward"),
                bw_compiler=compiler("backward"),
                inference_compiler=compiler("inference"),
                partition_fn=partition,
                decompositions=dict(decompositions),
                keep_inference_input_mutations=True,
            )
        return not_traced(compiled)

    if any(isinstance(x, list | tuple | dict) for x in inputs):  # compiled autograd passes lists
        return flatten_graph_inputs(module, inputs, trace)
    return trace(module, inputs)


# Operators and traced values


def is_operator(x: object) -> bool:
    return isinstance(x, torch._ops.OperatorBase)


def op_path(op: Any) -> str:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return f"higher_order.{op.name()}"
    if isinstance(op, torch._ops.OpOverload):
        return str(op)
    raise TypeError(f"{op!r} is not a PyTorch operator")


def mutates_arguments(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def retrace(op: Any, args: Any, kwargs: Any) -> Any:
    """What an op gives on fake tensors, for a node whose result was not recorded."""
    with detect_fake_mode([args, kwargs]) or contextlib.nullcontext():
        return op(*args, **kwargs)


def sympy_of(x: torch.SymInt) -> sympy.Expr:
    return x.node.expr


def depends_on_data(x: torch.SymInt) -> bool:
    return bool(free_unbacked_symbols(x.node._expr))


def lower_bound(expr: sympy.Expr, source: torch.SymInt) -> int | None:
    """A size read from data is not known to be positive until its checks have run."""
    least = source.node.shape_env.bound_sympy(expr).lower
    if not least.is_Integer:
        return None
    return min(int(least), 0) if free_unbacked_symbols(expr) else int(least)


def traced_value(expr: sympy.Expr, source: torch.SymInt) -> int | None:
    shape_env = source.node.shape_env
    value = expr.xreplace(getattr(shape_env, "backed_var_to_val", None) or getattr(shape_env, "var_to_val", {}))
    return int(value) if value.is_number else None


def python_text(expr: sympy.Expr) -> str:
    return PythonPrinter().doprint(expr)


# Run time. These sit on the path of every call, so they are PyTorch's fastest forms.

any_autocast_enabled = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast
dispatch_modes_active = torch._C._len_torch_dispatch_stack
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def fake_mode_active() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fast_allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """(shape, strides, dtype) -> an uninitialized tensor. The caller has made `device` current."""
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)  # type: ignore[attr-defined]
    return direct or functools.partial(allocate, device)


def allocate(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
