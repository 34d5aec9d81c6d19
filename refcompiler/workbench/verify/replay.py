"""What it takes to run a computation again from the same start."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.ir.program import flat, map_tree


def floats_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in flat(tree) if internals.is_plain(x) and x.dtype in FLOATS | HALVES]


def copied(tree: Any) -> Any:
    """With fresh leaves for its tensors."""
    copier = internals.Copier()
    return map_tree(lambda x: copier.leaf(x) if isinstance(x, torch.Tensor) else x, tree)


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """ATen graphs have autocast and their derivatives written out already."""
    with torch.no_grad(), internals.autocast_disabled():
        yield


def run_aten(aten: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    with as_traced():
        return fx.Interpreter(aten).run(*inputs, enable_io_processing=False)
