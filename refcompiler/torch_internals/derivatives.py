"""Autograd: what a compiled node asks of it, and running a captured graph so that it can be differentiated twice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import eval_frame as native_frames
from torch._dynamo import exc
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.fx import traceback as fx_traceback
from torch.fx.experimental._backward_state import BackwardState as BackwardState

from refcompiler.torch_internals.watch import SET_GRAD_ENABLED

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
saved_tensor_hooks_active = torch._C._autograd._top_saved_tensors_default_hooks


class Underivable(Exception):
    """A captured graph has no second derivative that we can compile."""


TracingError = exc.TorchDynamoException


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, less what it does for functorch. Autograd then calls its backward directly, too."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def never_compile(function: Any) -> None:
    """Dynamo starts no compile at this function or below it. Unlike a wrapper, this costs a call nothing."""
    skip = native_frames._FrameAction.SKIP
    native_frames.set_code_exec_strategy(function.__code__, native_frames._FrameExecStrategy(skip, skip))


def twin(x: torch.Tensor) -> torch.Tensor:
    """A tensor with the same memory and history, which keeps that history if `x` is later changed in place."""
    return _unsafe_view(x, x.shape)


_unsafe_view = torch.ops.aten._unsafe_view.default


def witness(x: torch.Tensor) -> torch.Tensor:
    """A tensor that shares the version counter of `x`, and does not pin memory that hooks mean to free."""
    detached = x.detach()
    if saved_tensor_hooks_active(True) and type(x) is torch.Tensor:
        detached.data = x.new_empty(0)
    return detached


def wanted_gradients(ctx: Any, inputs: Sequence[Any]) -> Iterator[int]:
    """The inputs whose gradients this run of autograd will use. `ctx.needs_input_grad` has all that could have one."""
    tensors = (k for k, x in enumerate(inputs) if isinstance(x, torch.Tensor))
    for k, (node, _) in zip(tensors, ctx.next_functions, strict=True):
        try:
            if node is not None and torch._C._will_engine_execute_node(node):
                yield k
        except RuntimeError:  # its answer for a leaf whose gradient `torch.autograd.grad` was asked for
            yield k


def generator(where: torch.device) -> torch.Generator:
    module = torch.get_device_module(where)
    return (
        module.default_generators[where.index or 0]
        if hasattr(module, "default_generators")
        else torch.default_generator
    )


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """For work on tensors that are not batched. Under vmap, a draw would raise."""
    legacy = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode"))  # type: ignore[arg-type]
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(legacy):
        yield


def run_node_by_node(captured: fx.GraphModule, args: Sequence[Any], known: Mapping[str, torch.Tensor]) -> Any:
    """A trace of this keeps the source of each node. A node that is `known` by name gets those elements."""

    class Interpreter(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            result = super().run_node(node)
            if node.name in known:
                # Behind autograd's back, so that the result keeps its history, and a backward that saved it sees this.
                with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(result):
                    result.detach().copy_(known[node.name].reshape(result.shape))
            return result

    assert known.keys() <= {node.name for node in captured.graph.nodes}
    with fx_traceback.preserve_node_meta():
        return Interpreter(captured).run(*args)


def record_custom_backwards(captured: fx.GraphModule) -> None:
    """Dynamo traces the backward of an `autograd.Function` with grad mode off, which would drop its derivative."""
    for module in captured.modules():
        for call in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if getattr(call.target, "__name__", "") != "autograd_function_apply":
                continue
            forward, backward = (getattr(module, node.target) for node in call.args[:2])
            outputs, saved = forward.graph.output_node().args[0]
            outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
            for node in saved:
                traced = node.meta.get("example_value") if node.op != "placeholder" and node not in outputs else None
                if isinstance(traced, torch.Tensor) and (traced.is_floating_point() or traced.is_complex()):
                    raise Underivable(
                        "an autograd.Function in it saves a value that is neither an input nor an output, and so has "
                        "no history; save those, and compute the rest in its backward"
                    )
            for switch in backward.graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED):
                backward.graph.erase_node(switch)
            backward.recompile()
