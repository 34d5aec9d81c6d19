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


def is_unsafe_beside_others_on_gloo(path: str) -> bool:
    """As each of gloo's two threads ends a collective, it writes the name to one string, with no lock.

    A long name lives on the heap, so two such writes at once corrupt it. These are the collectives with long names.
    """
    return "all_gather" in path or "coalesced" in path


def path_of(node: Any) -> str:
    """The name of the op that a graph's node calls. Ops go by name here, since a build of PyTorch may lack them."""
    return str(node.target) if node.op == "call_function" else ""
