"""Lowering: an ATen graph becomes a Program. It translates op by op and decides nothing.

For example:

    %add = aten.add(%x, %bias)          add[i0, i1] = x[i0, i1] + bias[i1]
    %t = aten.permute(%add, [1, 0])     (no step: a view is an index map)
    %relu = aten.relu(%t)               relu[i0, i1] = max(add[i1, i0], 0)
"""

# Importing these modules fills the table of lowerings.
from refcompiler.lower import (  # noqa: F401
    activations,
    creation,
    distances,
    indexing,
    joining,
    losses,
    norms,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    sampling,
    searching,
    sorting,
    special,
    views,
)
from refcompiler.lower.graph import lower

__all__ = ["lower"]
