"""Mends what PyTorch's trace of flex attention leaves out.

It traces a `score_mod` or a `mask_mod` on int32 positions, so a hash of them would wrap where eager's does not. Each
function therefore widens its positions first:

    def mask_mod(b, h, i, j): return i >= j      ->      def mask_mod(b, h, i, j): return i.long() >= j.long()

It also never compares the keys' sizes with the values', so each may have a symbol of its own for the same length.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals

_POSITIONS = 4  # of the batch, the head, the query and the key


def mend_flex_attention(captured: fx.GraphModule) -> None:
    # Flex attention may lie in the body of another op, such as a checkpoint.
    for module in internals.modules_in(captured):
        for call in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
            arguments: Any = call.args
            score_mod, mask_mod = arguments[3], arguments[4][-1]
            _widen(operator.attrgetter(score_mod.target)(module), first=1)  # the score comes before the positions
            _widen(operator.attrgetter(mask_mod.target)(module), first=0)
            _equate_sizes(*internals.example(arguments[:3]))


def _equate_sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Comparing two symbolic sizes that are equal adds a guard, after which they are one symbol."""
    for first, second in (*zip(k.shape[:-1], v.shape[:-1], strict=False), (q.shape[-1], k.shape[-1])):
        internals.guard_or_false(first == second)


def _widen(function: fx.GraphModule, first: int) -> None:
    graph = function.graph
    parameters = list(graph.find_nodes(op="placeholder"))
    for position in parameters[first : first + _POSITIONS]:
        if users := list(position.users):
            with graph.inserting_after(parameters[-1]):
                wide = graph.call_method("long", (position,))
            for user in users:
                user.replace_input_with(position, wide)
    function.recompile()
