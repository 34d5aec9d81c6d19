"""Lowers the launch of a user's Triton kernel, which is traced as one that works on copies of what it writes.

For example:

    part = cache[:, 3]                            copy   = cache[i0, i1]
    new  = kernel on a copy of (part)      ->     copy_1 = copy, once kernel(copy[:, 3]) has run
    cache_1 = select_scatter(cache, new, 1, 3)    # nothing: it is copy_1

The scheduler drops the copy that is left, as it does a scatter's.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.ir import expr as ex
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.lower import generate, library, registry
from refcompiler.lower.builder import Builder
from refcompiler.lower.registry import Unsupported, aten

# These arguments say what to copy. Here the copies are steps of the program, and are of whole values.
_ABOUT_COPIES = ("tensors_to_clone", "tensor_bases")
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


def _in(value: ex.Value, x: Array) -> Array:
    """The same view, of another value."""
    return Array(x.shape, ex.Load(value, x.load.at))


class UserKernels:
    def __init__(self, b: Builder, env: generate.Env) -> None:
        self.b, self.env = b, env
        self._originals: dict[ex.Value, ex.Value] = {}  # of the values that kernels have left

    def launch(self, node: fx.Node) -> dict[str, Array]:
        b, env = self.b, self.env
        given: Any = node.kwargs["kwargs"]
        written: Any = node.kwargs["tensors_to_clone"]
        aliases = defaultdict(list)
        for name, storage in internals.user_kernel_storages(node).items():
            aliases[storage, env[given[name]].load.value].append(name)
        call = library.for_host(b, env, {key: x for key, x in node.kwargs.items() if key not in _ABOUT_COPIES})
        updates, views = [], {}
        for (_, old), names in aliases.items():
            if any(name in written for name in names):
                new, base = self._updated(old)
                updates.append((new, base))
                for name in names:
                    views[name] = _in(new, env[given[name]])
                    call["kwargs"][name] = library.for_host(b, {given[name]: views[name]}, given[name])
        op = pg.Operator(internals.op_path(internals.USER_KERNEL))
        reason = f"{internals.user_kernel_name(node)} is your own Triton kernel"
        b.emit(pg.Extern(op, (), call, None, reason, updates=tuple(updates)))
        return {name: views[name] for name in written}

    def _updated(self, old: ex.Value) -> tuple[ex.Value, ex.Value | None]:
        """The value that a kernel leaves, and the one that it starts from, unless that holds nothing yet."""
        b = self.b
        b.device = old.device
        new = copy = b.new_value(old.dtype, old.shape, b.strides[old])
        maker = next((step for step in reversed(b.steps) if old in step.writes), None)
        is_unset = isinstance(maker, pg.Map) and isinstance(maker.body, ex.Const) and "empty" in maker.origins[-1].op
        if not is_unset:
            b.emit(pg.Map(copy, Array.of(old).expr))
            new = b.new_version(copy)
        self._originals[new] = old
        return new, None if is_unset else copy

    def put_back(self, node: fx.Node) -> Array | None:
        """The result of a node that only returns a written part to the place where the kernel wrote it."""
        if not self._originals or node.target not in _VIEW_OF:
            return None
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), self.env.__getitem__)
        (whole, part, *where), named = arguments
        new = part.load.value
        if new not in self._originals or whole.load.value not in (new, self._originals[new]):
            return None
        traced_whole, traced_part = internals.example(node.args[:2])
        try:
            generate.enter(self.b, [traced_whole], [traced_part])
            view = registry.find(_VIEW_OF[node.target]).function(self.b, _in(new, whole), *where, **named)  # type: ignore[union-attr]
        except Unsupported:
            return None
        return _in(new, whole) if (view.shape, view.expr) == (part.shape, part.expr) else None
