"""What Dynamo has met while it captured a graph, beside the graph: objects, and where it found them."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable
from typing import Any

from torch import fx, nn
from torch._dynamo import aot_compile, symbolic_convert
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource

__all__ = ["call_that_made", "objects_asked_for"]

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


def call_that_made(node: fx.Node, modules: Iterable[nn.Module]) -> str | None:
    """The name of the call of one of these modules, inside which a captured node was made.

    A call is named by the module's address, and a second one `address@1`.
    """
    addresses = {str(id(module)) for module in modules}
    return next((call for call in node.meta.get("nn_module_stack", ()) if call.partition("@")[0] in addresses), None)
