"""Gives the padded positions of `nn.TransformerEncoder` the zeros that they have in eager.

In inference, eager packs sequences whose padding all comes at the end, and pads the result with zeros. The module
skips that path when it is compiled, so what leaves its layers is masked instead:

    %y = encoder_layer(%x, ..., %padding)      ->      %y.masked_fill(%padding & is_at_the_end(%padding), 0)

A layer is usually one fused node. With a hook or a `forward` of its own it is many, which Dynamo has marked as its.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from refcompiler import torch_internals as internals
from refcompiler.capture.regions import with_autocast
from refcompiler.torch_internals import example

_FUSED_LAYER = internals.FUSED_ATTENTION_LAYERS[0]
_MASK, _MASK_TYPE, _PADDING_ONLY = 18, 19, 1  # the places of two of its arguments, and a value of the second

Layer = list[fx.Node]  # the nodes of one call of a layer


def zero_padded_positions(captured: fx.GraphModule) -> None:
    modules = internals.modules_in(captured)
    if not any(_padding_of(node) for module in modules for node in module.graph.nodes):
        return
    # Autocast takes the encoder off its fast path, and packing is a part of that.
    under_autocast = {node for node, _, state in with_autocast(captured, internals.autocast_state()) if state}
    # An encoder's own `forward` reads this attribute, unless the fast path is switched off.
    for encoder in dict.fromkeys(internals.objects_asked_for(captured, "use_nested_tensor")):
        if not isinstance(encoder, nn.TransformerEncoder) or not encoder.use_nested_tensor:
            continue
        for module in modules:
            for layers in _calls_of(encoder, module.graph):
                attention = next((node for node in layers[0] if _padding_of(node)), None)
                if attention and attention not in under_autocast and _is_inference(encoder, layers[0]):
                    _mask_results([node for layer in layers for node in layer], attention)
                    module.recompile()


def _padding_of(node: fx.Node) -> Any:
    """The padding mask of a node that attends over a batch, if it has that mask and no other."""
    padding = None
    if node.target is _FUSED_LAYER and node.args[_MASK_TYPE] == _PADDING_ONLY:
        padding = node.args[_MASK]
    elif node.target is F.multi_head_attention_forward and node.kwargs.get("attn_mask") is None:
        padding = node.kwargs.get("key_padding_mask")
    return padding if padding is not None and example(padding).dim() == 2 else None


def _calls_of(encoder: nn.TransformerEncoder, graph: fx.Graph) -> Iterator[list[Layer]]:
    """The layers of each call of the encoder."""
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    # A layer may also be called on its own. But a call of the encoder's `forward` itself leaves no mark to go by.
    nodes = [node for node in nodes if internals.call_that_made(node, [encoder])] or nodes
    by_call: dict[str, Layer] = {}
    for node in nodes:
        if call := internals.call_that_made(node, encoder.layers):
            by_call.setdefault(call, []).append(node)
    layers, count = list(by_call.values()), len(encoder.layers)
    return (layers[start : start + count] for start in range(0, len(layers), count))


def _is_inference(encoder: nn.TransformerEncoder, first: Layer) -> bool:
    """The encoder goes by its first layer."""
    records_gradients = any(getattr(example(node), "grad_fn", None) is not None for node in first)
    return not encoder.layers[0].training and not records_gradients


def _mask_results(nodes: Sequence[fx.Node], attention: fx.Node) -> None:
    """A hook may keep any tensor of a layer. All those that have a row for each position are packed in eager."""
    padding, inside, attended = _padding_of(attention), set(nodes), {attention}
    tracer = fx.proxy.GraphAppendingTracer(attention.graph)
    for node in nodes:
        if not attended.isdisjoint(node.all_input_nodes):
            attended.add(node)
        users = [user for user in node.users if user not in inside]
        if users and node in attended and _has_a_row_for_each(example(node), example(padding)):
            with node.graph.inserting_before(node.next):
                masked = _masked(fx.Proxy(node, tracer), fx.Proxy(padding, tracer)).node
            masked.meta = {key: x for key, x in node.meta.items() if key != "nn_module_stack"}
            for user in users:
                user.replace_input_with(node, masked)


def _has_a_row_for_each(x: Any, padding: torch.Tensor) -> bool:
    """Sizes are compared as text, since comparing symbolic ones would guard on them."""
    return isinstance(x, torch.Tensor) and x.dim() == 3 and str(x.shape[:2]) == str(padding.shape)


def _masked(result: Any, mask: Any) -> Any:
    is_padding = mask.bool()
    is_at_the_end = is_padding[:, 1:].ge(is_padding[:, :-1]).all()
    return result.masked_fill(torch.logical_and(is_padding, is_at_the_end).unsqueeze(-1), 0)
