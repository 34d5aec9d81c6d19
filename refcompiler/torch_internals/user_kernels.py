"""A user's own Triton kernels, which PyTorch traces as higher-order ops that name them by their place in a table."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops import triton_kernel_wrap as wrap
from torch.overrides import handle_torch_function, has_torch_function

from refcompiler.torch_internals.copies import Copier

USER_KERNEL_ON_COPIES = wrap.triton_kernel_wrapper_functional
USER_KERNEL = wrap.triton_kernel_wrapper_mutation

_tuned: weakref.WeakKeyDictionary[Any, set[tuple[Any, ...]]] = weakref.WeakKeyDictionary()


def _function(node: fx.Node) -> Any:
    kernel: Any = wrap.kernel_side_table.get_kernel(node.kwargs["kernel_idx"])  # type: ignore[arg-type]
    while not hasattr(kernel, "cache_key"):  # past its tuner and its heuristics
        kernel = kernel.fn
    return kernel


def user_kernel_name(node: fx.Node) -> str:
    return _function(node).__name__


def user_kernel_source(node: fx.Node) -> object:
    """What a node's numbers stand for: a digest of the kernel and all that it calls, and its other arguments."""
    if node.target not in (USER_KERNEL, USER_KERNEL_ON_COPIES):
        return None
    constants = wrap.kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])  # type: ignore[arg-type]
    return _function(node).cache_key, {name: getattr(x, "cache_key", x) for name, x in constants.items()}


def user_kernel_storages(node: fx.Node) -> dict[str, int]:
    """Which memory each tensor argument had as the user wrote the call. Equal tensors may be one node by now."""
    given = node.meta["eager_input_vals"][1]["kwargs"]
    return {name: x.untyped_storage()._cdata for name, x in given.items() if isinstance(x, torch.Tensor)}


def launch_user_kernel(
    *, kernel_idx: int, constant_args_idx: int, grid: list[Any], kwargs: dict[str, Any], **rest: Any
) -> None:
    """`grid` has an entry for each of the configurations that the kernel is tuned over."""
    call = {"kernel_idx": kernel_idx, "constant_args_idx": constant_args_idx, **rest}
    tensors = {name: x for name, x in kwargs.items() if isinstance(x, torch.Tensor)}
    if has_torch_function(tuple(tensors.values())):
        return handle_torch_function(launch_user_kernel, tensors.values(), grid=grid, kwargs=kwargs, **call)
    launch = wrap.triton_kernel_wrapper_mutation_dense
    if len(grid) > 1:
        tuner: Any = wrap.kernel_side_table.get_kernel(kernel_idx)
        grid = [functools.partial(_grid_of, tuner.configs, grid)]
        arguments = {**wrap.kernel_side_table.get_constant_args(constant_args_idx), **kwargs}
        key = (
            *(arguments.get(name) for name in tuner.keys if name not in tensors),
            *(x.dtype for x in tensors.values()),
        )
        # Trials would repeat an update in place, and tracing can lose the `restore_value` that guards against it.
        if key not in (seen := _tuned.setdefault(tuner, set())):
            copy = Copier()
            launch(grid=grid, kwargs={**kwargs, **{name: copy(x) for name, x in tensors.items()}}, **call)
            seen.add(key)
    return launch(grid=grid, kwargs=kwargs, **call)


def _grid_of(configs: Sequence[Any], grids: Sequence[Any], chosen: Mapping[str, Any]) -> Any:
    matches = (k for k, config in enumerate(configs) if config.kwargs.items() <= chosen.items())
    return grids[max(matches, key=lambda k: len(configs[k].kwargs))]
