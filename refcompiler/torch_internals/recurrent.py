"""Has Dynamo leave recurrent networks and associative scans whole. It would refuse the one, and unroll the other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._dynamo import exc
from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable
from torch._higher_order_ops import utils as higher_order_utils
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op, generic_associative_scan
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree as pytree

from refcompiler.torch_internals.runtime import any_autocast_enabled
from refcompiler.torch_internals.values import example, is_fake, replacing_composites

__all__ = ["associative_scan_of_slices"]

_NETWORKS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_NO_OPS = SimpleNamespace(graph=SimpleNamespace(nodes=()))


class _Network(TorchInGraphFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if reason := _why_eager(example(args[0].as_proxy().node), is_packed=not args[3].is_python_constant()):
            exc.unimplemented(gb_type=reason, context="", explanation=reason, hints=[])
        op = getattr(torch.ops.aten, self.value.__name__).input
        usual = op.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
        with replacing_composites({op: functools.partial(_shaped_like_its_results, usual)}, {}):
            return super().call_function(tx, args, kwargs)


def _why_eager(x: torch.Tensor, is_packed: bool) -> str | None:
    if is_packed:
        return "a recurrent network on packed sequences runs in eager mode"
    if torch.backends.cudnn.is_acceptable(x):
        return "a recurrent network is left to cuDNN, which runs all its steps in one call"
    if any_autocast_enabled():
        return "a recurrent network under autocast runs in eager mode, where the library chooses its dtypes"
    return None


def _shaped_like_its_results(network: Callable[..., Any], x: torch.Tensor, *arguments: Any) -> Any:
    """Dynamo needs only their types. One step tells those, and leaves the length symbolic."""
    time = 1 if arguments[-1] else 0
    output, *states = network(x.narrow(time, 0, 1), *arguments)
    first = output.transpose(0, time)
    return first.expand(x.shape[time], *first.shape[1:]).contiguous().transpose(0, time), *states


def associative_scan_of_slices(combine: Callable[..., Any], xs: Sequence[torch.Tensor], fixed: Sequence[Any]) -> Any:
    """The node for a scan in "generic" mode, whose combiner takes one slice of each side."""
    if all(map(is_fake, xs)) and get_proxy_mode() is None:  # Dynamo needs only the types of its results
        firsts = [x[0] for x in xs]
        return tuple(y.expand(x.shape).contiguous() for x, y in zip(xs, combine(*firsts, *firsts, *fixed), strict=True))
    batched = torch.vmap(lambda *slices: list(combine(*slices, *fixed)))
    return tuple(generic_associative_scan(batched, list(xs)))


associative_scan_of_slices.refcompiler_key = "associative_scan_of_slices"  # type: ignore[attr-defined]


def _as_one_operator(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "") -> Any:
    """Dynamo traces this in place of `associative_scan`."""
    leaves, structure = pytree.tree_flatten(xs)
    count = len(leaves)

    def combine(*slices: torch.Tensor) -> list[torch.Tensor]:
        earlier, later = (pytree.tree_unflatten(list(side), structure) for side in (slices[:count], slices[count:]))
        return [x.clone() for x in pytree.tree_leaves(combine_fn(earlier, later))]

    dim %= leaves[0].dim()
    leaves = [x.movedim(dim, 0).flip([0]) if reverse else x.movedim(dim, 0) for x in leaves]
    results = associative_scan_op(combine, leaves, ())
    return pytree.tree_unflatten([(x.flip([0]) if reverse else x).movedim(0, dim) for x in results], structure)


class _AssociativeScan(UserFunctionVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("combine_fn", "xs", "dim", "reverse", "combine_mode"), args, strict=False)) | kwargs
        if "combine_mode" not in given or given["combine_mode"].as_python_constant() != "generic":
            return super().call_function(tx, args, kwargs)
        with (
            # Dynamo would trace the combiner a second time, to refuse one that is not pointwise.
            mock.patch.object(higher_order_utils, "_maybe_fake_tracing", lambda *_, **__: _NO_OPS),
            mock.patch.object(torch.ops.higher_order, "associative_scan", associative_scan_of_slices),
        ):
            return UserFunctionVariable(_as_one_operator).call_function(tx, args, kwargs)  # type: ignore[arg-type]


RULES = {associative_scan: _AssociativeScan, **{getattr(torch, name): _Network for name in _NETWORKS}}
