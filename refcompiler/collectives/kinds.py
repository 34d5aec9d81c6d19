"""Tells the ops that start a collective, and the one that waits for it, from all others."""

from __future__ import annotations

from typing import Any

_NAMESPACE = "_c10d_functional"

WAIT = f"{_NAMESPACE}.wait_tensor.default"
ALL_REDUCE = f"{_NAMESPACE}.all_reduce.default"
ALL_GATHER = f"{_NAMESPACE}.all_gather_into_tensor.default"
REDUCE_SCATTER = f"{_NAMESPACE}.reduce_scatter_tensor.default"

# Each of these only reads its operands, and returns new tensors. Sends and receives are left where they were written.
STARTS = frozenset(
    f"{_NAMESPACE}.{name}.default"
    for name in (
        "all_gather_into_tensor",
        "all_gather_into_tensor_coalesced",
        "all_reduce",
        "all_reduce_coalesced",
        "all_to_all_single",
        "broadcast",
        "reduce_scatter_tensor",
        "reduce_scatter_tensor_coalesced",
    )
)


def path_of(node: Any) -> str:
    """The name of the op that a graph's node calls. Ops go by name here, since a build of PyTorch may lack them."""
    return str(node.target) if node.op == "call_function" else ""
