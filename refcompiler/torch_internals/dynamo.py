"""Dynamo: running it with a back end, and changing a few of its habits while it traces for us."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch import fx
from torch._dynamo import compiled_autograd, convert_frame, eval_frame, exc, trace_rules
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, higher_order_ops
from torch.nn.attention import flex_attention

from refcompiler.torch_internals import recurrent
from refcompiler.torch_internals.entry import quick_entry
from refcompiler.torch_internals.optimizers import StepOf, diverting_steps
from refcompiler.torch_internals.runtime import any_autocast_enabled
from refcompiler.torch_internals.saved_guards import savable_guards
from refcompiler.torch_internals.variants import trace_frame

OptimizedModule = eval_frame.OptimizedModule  # what `torch.compile` returns for a module

STEPS_OF_A_MODULES_CALL = ("_wrapped_call_impl", "_call_impl", "_slow_forward")  # from `__call__` to `forward`

# Nodes of a captured graph
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
FUSED_ATTENTION_LAYERS = (torch._transformer_encoder_layer_fwd, torch._native_multi_head_attention)

# What Dynamo answers by tracing again, or by a warning and a graph break. None of them is raised by our own stages.
REQUESTS_TO_DYNAMO = (exc.RestartAnalysis, exc.SkipFrame, *exc.exceptions_allowed_to_be_fallback)

# Makes the error for a graph of compiled autograd that Dynamo cannot trace, given the node at fault if it is known.
ExplainFailure = Callable[[fx.Node | None, Exception], Exception]

# From PyTorch 2.13, code that another back end's limit has sent to eager mode still compiles under an id of its own.
_OUR_COMPILES = 1 << 30

_TRACING = {
    "allow_rnn": True,
    "skip_nnmodule_hook_guards": False,  # or a hook added later would never run
    "invalidate_compile_context_weakrefs": True,  # or `load_state_dict` could not swap weights; from PyTorch 2.13
}

_this_thread = threading.local()


def optimize(
    backend: Callable[..., Any],
    fn: Any,
    *,
    dynamic: bool | None,
    fullgraph: bool,
    explain: ExplainFailure,
    step: StepOf,
) -> Any:
    def context(whole: bool) -> Any:
        made: Any = eval_frame._optimize(for_compiled_autograd, backend, nopython=whole, dynamic=dynamic)
        if type(getattr(made, "callback", None)) is convert_frame.CatchErrorsWrapper:  # unless Dynamo is switched off
            made.callback.__class__ = _Tracer
            made.callback.explain, made.callback.dynamic, made.callback.step = explain, dynamic, step
            made._hooks = dataclasses.replace(made._hooks, guard_filter_fn=savable_guards)  # read only for saving
            made._isolate_recompiles_id = _OUR_COMPILES
        return made

    def for_compiled_autograd() -> Any:
        return context(torch._dynamo.config.compiled_autograd_kwargs_override.get("fullgraph", fullgraph))

    with torch._dynamo.config.patch(enable_aot_compile=True):  # PyTorch 2.11 would leave that method off
        made = context(fullgraph)
        compiled = made(fn)
    if not isinstance(getattr(made, "callback", None), _Tracer):
        return compiled

    def is_ready() -> bool:
        return not getattr(backend, "watches_calls", False)

    if isinstance(compiled, OptimizedModule):
        name = "forward" if inspect.isfunction(compiled.forward) else "_forward"  # a lazy module's has a step before it
        setattr(compiled, name, quick_entry(getattr(compiled, name), made, is_ready))
    return quick_entry(compiled, made, is_ready) if inspect.isfunction(compiled) else compiled


def is_part_of_dynamo(module_name: str) -> bool:
    """Guards run under two of its modules, or under a user's frame, and must see the same under each."""
    runs_guards = module_name in ("torch._dynamo.guards", "torch._dynamo.eval_frame")
    return module_name.startswith("torch._dynamo.") and not runs_guards


def bare_call(compiled: torch.nn.Module) -> Callable[..., Any]:
    """What calls the original of a module that `optimize` returned, with no second round of module hooks."""
    return compiled.forward if isinstance(compiled, eval_frame.OptimizedModule) else compiled


class _Tracer(convert_frame.CatchErrorsWrapper):
    """Dynamo calls this only for a frame that it has no code for, so a call that is already compiled pays nothing.

    What it changes is read by Dynamo's tracing alone, which the lock keeps to one thread. Eager code never sees it.
    """

    explain: ExplainFailure
    dynamic: bool | None
    step: StepOf

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        with (
            convert_frame.compile_lock,
            contextlib.nullcontext() if self.dynamic is None else eval_frame.set_enable_dynamic(self.dynamic),
            _regions_as_plain_calls(),
            _our_rules(),
            diverting_steps(self.step),
            torch._dynamo.config.patch({k: x for k, x in _TRACING.items() if hasattr(torch._dynamo.config, k)}),
        ):
            outer, _this_thread.autocast_aware = tracing_is_autocast_aware(), True
            try:
                return trace_frame(self, frame, *args, **kwargs)
            except (IndexError, AssertionError, exc.InternalTorchDynamoError, exc.TorchRuntimeError) as error:
                graph = frame.f_locals.get("self")
                if not (in_compiled_autograd() and isinstance(graph, fx.GraphModule)):
                    raise
                raise self.explain(_autograd_node_at_fault(graph, frame.f_locals.get("inputs", ())), error) from error
            finally:
                _this_thread.autocast_aware = outer


def in_compiled_autograd() -> bool:
    return compiled_autograd.in_compiled_autograd_region


def _autograd_node_at_fault(graph: fx.GraphModule, saved: Sequence[torch.Tensor]) -> fx.Node | None:
    """The first use of a saved tensor that has no strides, which Dynamo asks it for."""
    uses = graph.graph.find_nodes(op="placeholder")[0].users
    items = (node for node in uses if node.target is operator.getitem)
    sparse = (node for node in items if saved[node.args[1]].layout != torch.strided)
    return next((user for node in sparse for user in node.users), None)


def tracing_is_autocast_aware() -> bool:
    """False under `torch.compile`, which reaches a back end only after tracing."""
    return getattr(_this_thread, "autocast_aware", False)


def _regions_as_plain_calls() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would reuse the trace of a `nested_compile_region`, dtypes and all, whatever autocast has become since."""
    region = higher_order_ops._hop_name_to_variable_class["invoke_subgraph"]
    return mock.patch.object(region, "call_function", lambda _, tx, args, kw: args[0].call_function(tx, args[1:], kw))


class _FastPathQuery(UserFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return ConstantVariable.create(False) if any_autocast_enabled() else super().call_function(tx, args, kwargs)


class _Passed(UserFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return ConstantVariable.create(None)


@contextlib.contextmanager
def _our_rules() -> Iterator[None]:
    """PyTorch's attention layers mean to leave their fused path under autocast, but ask about CUDA's alone.

    And flex attention refuses gradients on the CPU, for want of a backward there.
    """
    rules = trace_rules.get_torch_obj_rule_map()
    ours = {torch.backends.mha.get_fastpath_enabled: _FastPathQuery, flex_attention._validate_device: _Passed}
    ours |= recurrent.RULES
    usual = {function: rules[function] for function in ours if function in rules}
    rules.update(ours)
    try:
        yield
    finally:
        for function in ours:
            del rules[function]
        rules.update(usual)


def not_traced(fn: Callable[..., Any]) -> Any:
    return torch._dynamo.disable(fn)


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
