"""Gives the padded positions of `nn.TransformerEncoder` the zeros that they have in eager.

In inference, eager packs sequences whose padding all comes at the end, and pads the result with zeros. The module
skips that path when it is compiled, so its last layer's result is masked instead:

    %y = encoder_layer(%x, ..., %padding)      ->      %y.masked_fill(%padding & is_at_the_end(%padding), 0)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn

from refcompiler import torch_internals as internals

_FUSED_LAYER = internals.FUSED_ATTENTION_LAYERS[0]
_MASK, _MASK_TYPE, _PADDING_ONLY = 18, 19, 1  # the places of two of its arguments, and a value of the second


def zero_padded_positions(captured: fx.GraphModule) -> None:
    fused = captured.graph.find_nodes(op="call_function", target=_FUSED_LAYER)
    if not (layers := [node for node in fused if node.args[_MASK_TYPE] == _PADDING_ONLY]):
        return
    # An encoder's own `forward` reads this attribute. That its layers are fused shows that the other conditions hold.
    encoders = internals.objects_asked_for(captured, "use_nested_tensor")
    last = [x.layers[-1] for x in encoders if isinstance(x, nn.TransformerEncoder) and x.use_nested_tensor]
    tracer = fx.proxy.GraphAppendingTracer(captured.graph)
    for node in layers:
        if any(internals.is_called_by(node, layer) for layer in last):
            users, mask = list(node.users), node.args[_MASK]
            with captured.graph.inserting_before(node.next):
                masked = _masked(fx.Proxy(node, tracer), fx.Proxy(mask, tracer)).node
            masked.meta = dict(node.meta)
            for user in users:
                user.replace_input_with(node, masked)
    captured.recompile()


def _masked(result: Any, mask: Any) -> Any:
    is_padding = mask.bool()
    is_at_the_end = is_padding[:, 1:].ge(is_padding[:, :-1]).all()
    return result.masked_fill(torch.logical_and(is_padding, is_at_the_end).unsqueeze(-1), 0)
