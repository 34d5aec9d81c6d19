"""What steers tracing and lowering beside the graph itself: global settings, and what is known of symbolic sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch._functorch.config
from torch import fx
from torch._dynamo import compiled_autograd, symbolic_convert
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._guards import TracingContext
from torch.nn import attention

from refcompiler.torch_internals.trace import UNBOUND_METHODS
from refcompiler.torch_internals.values import modules_in, size_hints
from refcompiler.torch_internals.watch import autocast_state
from refcompiler.torch_internals.writes import called_name

_MOST_DRIFT = 8  # kernels are tuned to the sizes that they were traced with, and serve those within this factor
_ATTENTION_SETTINGS = [name for name in dir(torch._C) if name.startswith("_get_") and "sdp" in name]


def settings() -> list[object]:
    """The global settings that can change what is made of a graph."""
    c = torch._C
    return [
        torch.get_default_dtype(),
        [torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory],  # type: ignore[attr-defined]
        torch.backends.cpu.get_cpu_capability(),  # it decides how PyTorch packs weights
        [getattr(c, name)() for name in _ATTENTION_SETTINGS],
        [torch.backends.mkldnn.matmul.fp32_precision, torch.backends.mkldnn.conv.fp32_precision],  # type: ignore[attr-defined]
        [torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.get_num_threads() > 1],
    ]


def guard_choice_of_attention(captured: fx.GraphModule) -> None:
    """Tracing picks a kernel for attention, and Dynamo would keep the graph under another `sdpa_kernel`."""
    nodes = (node for module in modules_in(captured) for node in module.graph.nodes)
    if TracingContext.try_get() and any(map(_may_attend, nodes)):
        for name in _ATTENTION_SETTINGS:
            setting = CallFunctionNoArgsSource(AttrSource(AttrSource(ImportSource("torch"), "_C"), name))
            install_guard(setting.make_guard(GuardBuilder.EQUALS_MATCH))


def _may_attend(node: fx.Node) -> bool:
    """A function that is not PyTorch's may call anything while it is traced."""
    return node.op == "call_function" and ("attention" in (name := called_name(node)) or not name)


def guard_methods_used_as_functions() -> None:
    """Dynamo would keep the graph that it made for `f(torch.Tensor.tanh, x)` for `f(torch.Tensor.sigmoid, x)`."""
    if (translator := getattr(symbolic_convert.tls, "current_tx", None)) is None or not TracingContext.try_get():
        return
    for source, variable in translator.output.variable_tracker_cache.items():
        if type(variable) is TorchInGraphFunctionVariable and isinstance(variable.value, UNBOUND_METHODS):
            install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def guard_offsets(inputs: Sequence[fx.Node]) -> None:
    """Dynamo guards the sizes and strides of an input, but not where in its storage it starts."""
    for node in inputs if TracingContext.try_get() else ():
        source = getattr(node, "_dynamo_source", None)
        if source and type(node.meta["example_value"].storage_offset()) is int:
            offset = CallFunctionNoArgsSource(AttrSource(source, "storage_offset"))
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def tracing_state() -> list[object] | None:
    """Those, and what else changes a trace. None while something is active that we cannot describe."""
    c = torch._C
    wrapped = c._len_torch_function_stack() or c._functorch.peek_interpreter_stack() is not None
    split_by_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    if wrapped or split_by_ddp or compiled_autograd_is_on() or TracingContext.try_get() is None:
        return None
    return [
        *settings(),
        [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.autograd.forward_ad._current_level],
        [torch.is_autocast_cache_enabled(), autocast_state()],
        sorted(torch._functorch.config.get_config_copy().items()),
    ]


def compiled_autograd_is_on() -> bool:
    flags = compiled_autograd.compiled_autograd_enabled, compiled_autograd.in_compiled_autograd_region
    return torch._dynamo.config.compiled_autograd or any(flags)


def ambient_state() -> dict[str, Any]:
    """The contexts around a call that decide which ops its captured graph runs."""
    backends = [int(backend) for backend in attention._cur_sdpa_kernel_backends()]
    return {"grad_enabled": torch.is_grad_enabled(), "autocast": autocast_state(), "attention": backends}


@contextlib.contextmanager
def in_ambient_state(state: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(state["grad_enabled"]))
        stack.enter_context(attention.sdpa_kernel([attention.SDPBackend(k) for k in state["attention"]]))
        for device_type, dtype in state["autocast"].items():
            stack.enter_context(torch.autocast(device_type, dtype))
        yield


def known_of_sizes() -> list[list[str]]:
    """All that tracing may take for granted about the symbols of the graph that Dynamo is compiling."""
    if (env := TracingContext.get().fake_mode.shape_env) is None:  # type: ignore[union-attr]
        return []
    asserts = [each for group in env.deferred_runtime_asserts.values() for each in group]
    facts = [x.expr for x in (*env.guards, *asserts)], env.var_to_range.items(), env.replacements.items()
    # Dynamo may start again for a float and give the same graph, as it does for a float64 input with no dimensions.
    return [sorted(map(str, each)) for each in (*facts, TensorifyState.force_specializations)]


class Assumptions(NamedTuple):
    """What tracing a captured graph told Dynamo. To use its result without tracing, they must be told again."""

    hints: Mapping[Any, Any]
    guards: Sequence[Any]
    aliasing: Sequence[Any]
    fixed_floats: Sequence[str]  # those that could not stay symbolic, so that Dynamo must start again

    def hold(self) -> bool:
        hints = size_hints(TracingContext.get().fake_mode.shape_env)  # type: ignore[union-attr]
        sizes = ((abs(hints.get(symbol, hint)), abs(hint)) for symbol, hint in self.hints.items() if hint.is_Integer)
        is_near = all(max(pair) <= _MOST_DRIFT * max(min(pair), 1) for pair in sizes)
        return is_near and all(guard.xreplace(hints) == True for guard in self.guards)  # noqa: E712

    def repeat(self) -> None:
        context = TracingContext.get()
        for name in self.fixed_floats:
            TensorifyState.specialize(name)
        if self.fixed_floats:
            raise TensorifyScalarRestartAnalysis
        for guard in self.guards:
            context.fake_mode.shape_env.evaluate_expr(guard)  # type: ignore[union-attr]
        context.guards_context.aotautograd_guards.extend(self.aliasing)


def noting_assumptions() -> Callable[[], Assumptions]:
    """A function that gives those made from now on."""
    context = TracingContext.get()
    env, aliasing = context.fake_mode.shape_env, context.guards_context.aotautograd_guards  # type: ignore[union-attr]
    guards = env.guards if env else []
    old_guards, old_aliasing, floats = len(guards), len(aliasing), set(TensorifyState.force_specializations)
    return lambda: Assumptions(
        dict(size_hints(env)),
        [guard.expr for guard in guards[old_guards:]],
        aliasing[old_aliasing:],
        sorted(TensorifyState.force_specializations - floats),
    )


FloatsMustBeFixed = TensorifyScalarRestartAnalysis
