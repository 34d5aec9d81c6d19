"""Lowering: an ATen graph becomes a Program. It translates op by op and decides nothing.

For example:

    %add = aten.add(%x, %bias)          add[i0, i1] = x[i0, i1] + bias[i1]
    %t = aten.permute(%add, [1, 0])     (no step: a view is an index map)
    %relu = aten.relu(%t)               relu[i0, i1] = max(add[i1, i0], 0)
"""

from typing import Any

# Importing these modules fills the table of lowerings.
from refcompiler.lower import (  # noqa: F401
    activations,
    attention,
    complexes,
    creation,
    distances,
    indexing,
    joining,
    linalg,
    losses,
    norms,
    pointwise,
    polynomials,
    pooling,
    products,
    quantized,
    random,
    reductions,
    resizing,
    sampling,
    searching,
    sorting,
    special,
    topk,
    views,
)
from refcompiler.lower.graph import lower
from refcompiler.lower.library import is_library_by_design
from refcompiler.lower.registry import LOWERINGS

__all__ = ["cheap_ops", "lower"]


def cheap_ops() -> tuple[list[Any], list[Any]]:
    """The operators that fuse, and those that are views."""
    lowered = {getattr(op, "overloadpacket", op): lowering for op, lowering in LOWERINGS.items()}
    viewing = [op for op, lowering in lowered.items() if lowering.is_view] + list(complexes.VIEWS)
    return [op for op in lowered if not is_library_by_design(op)], viewing
