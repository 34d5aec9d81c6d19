"""What Dynamo has met while it captured a graph, beside the graph: objects, and where it found them."""

from __future__ import annotations

import inspect
import types
from typing import Any

from torch import fx, nn
from torch._dynamo import aot_compile, symbolic_convert
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource

__all__ = ["is_called_by", "objects_asked_for"]

UNBOUND_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)  # such as `torch.Tensor.tanh`


def trace_of(captured: fx.GraphModule) -> Any:
    """Dynamo's OutputGraph, which has the guards and the scopes. None if a back end is called from elsewhere.

    `aot_compile` calls a back end after it has finished tracing, so only its own frame leads there.
    """
    frame = inspect.currentframe()
    while frame:
        is_saving = frame.f_code is aot_compile.aot_compile_fullgraph.__code__
        if is_saving and frame.f_locals["backend_input"].graph_module is captured:
            return frame.f_locals["graph_capture_output"].output_graph
        frame = frame.f_back
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator and translator.output


def objects_asked_for(captured: fx.GraphModule, attribute: str) -> list[Any]:
    """Those whose attribute of this name the traced code has read. The attribute is guarded."""
    if (trace := trace_of(captured)) is None:
        return []
    scope = {**dynamo_guards._get_closure_vars(), "L": trace.local_scope, "G": trace.global_scope}
    sources = (guard.originating_source for guard in trace.guards)
    return [eval(x.base.name, scope) for x in sources if isinstance(x, AttrSource) and x.member == attribute]


def is_called_by(node: fx.Node, module: nn.Module) -> bool:
    """Whether a captured node was made inside a call of this module. A second call is named `address@1`."""
    return any(call.partition("@")[0] == str(id(module)) for call in node.meta.get("nn_module_stack", ()))
