"""Tells the partitioner not to save the rows that are moved to a mixture's experts and back.

    y = grouped_mm(x[tokens], w, offsets)      forward: saves x and tokens      backward: gathers x[tokens] again

Kernels read such rows where they lie, so a copy of each token for each of its experts need never be stored.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import fx

aten = torch.ops.aten
_GATHERS = (aten.index.Tensor, aten.index_select.default, aten.gather.default)
_BLANKS = (aten.empty_like.default, aten.zeros_like.default, aten.new_zeros.default, aten.new_empty.default)


def moved_rows(joint: fx.Graph) -> Iterator[fx.Node]:
    for node in joint.nodes:
        if node.op == "call_function" and "grouped_mm" in str(node.target):  # PyTorch's, or one that stands in
            yield from (rows for rows in node.all_input_nodes[:1] if rows.target in _GATHERS)
            for user in node.users:
                if user.target is aten.index_copy.default and (base := user.all_input_nodes[0]).target in _BLANKS:
                    yield from (base, user)
