"""What it takes to run a computation again from the same start: copies of its tensors, and the generators' state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir.ops import FLOATS, HALVES
from refcompiler.ir.program import flat, map_tree
from refcompiler.lower.library import is_plain


def _is_ordinary(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and is_plain(x)


def floats_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in flat(tree) if _is_ordinary(x) and x.dtype in FLOATS | HALVES]


def storage_of(x: torch.Tensor) -> torch.Tensor:
    """All the memory behind a tensor, as one row."""
    return x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


def copied(tree: Any) -> Any:
    """With fresh leaves for its tensors, which keep their strides and offsets, and share memory as those do."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if not _is_ordinary(x):
            return x.detach().clone().requires_grad_(x.requires_grad)
        if (key := internals.storage_id(x)) not in storages:
            storages[key] = x.untyped_storage().clone()
        fresh = x.new_empty(0).set_(storages[key], x.storage_offset(), x.shape, x.stride())
        is_parameter = isinstance(x, torch.nn.Parameter)
        return torch.nn.Parameter(fresh, x.requires_grad) if is_parameter else fresh.requires_grad_(x.requires_grad)

    with torch.no_grad():
        return map_tree(copy, tree)


class Draws:
    """The state of the generators as it is now, for the CPU and for any accelerator in use."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        module = accelerator and torch.get_device_module(accelerator)
        in_use = module is not None and getattr(module, "is_initialized", bool)()
        self._states = [(torch.set_rng_state, torch.get_rng_state())]
        if in_use and hasattr(module, "get_rng_state_all"):
            self._states.append((module.set_rng_state_all, module.get_rng_state_all()))  # type: ignore[union-attr]

    def rewind(self) -> None:
        for restore, state in self._states:
            restore(state)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Draws the same numbers once more, and leaves the generators as it found them."""
        now = Draws()
        self.rewind()
        try:
            yield
        finally:
            now.rewind()


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """ATen graphs have autocast and their derivatives written out already."""
    with torch.no_grad(), internals.autocast_disabled():
        yield


def run_aten(aten: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    with as_traced():
        return fx.Interpreter(aten).run(*inputs, enable_io_processing=False)


def copy_of_graph(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph)
