"""The private PyTorch names that only the conformance suite uses. The heavy modules load on first use."""

import functools
import importlib.util
import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refcompiler.ir.errors import OperandError

__all__ = ["tree_leaves"]


@contextmanager
def _with_or_without_expecttest() -> Iterator[None]:
    """OpInfo's modules import it for a base class of tests, and we run none. A GPU machine may have no network."""
    if importlib.util.find_spec("expecttest"):
        yield
        return
    stand_in = sys.modules["expecttest"] = ModuleType("expecttest")
    vars(stand_in)["TestCase"] = unittest.TestCase
    try:
        yield
    finally:
        del sys.modules["expecttest"]


@functools.cache
def _opinfo_module() -> ModuleType:
    # The import freezes the flags of `torch.backends` for the whole process; this context thaws them again.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")(), _with_or_without_expecttest():
        from torch.testing._internal import common_methods_invocations

    return common_methods_invocations


@functools.cache
def opinfo_entries() -> dict[str, Any]:
    return {entry.full_name: entry for entry in _opinfo_module().op_db}


@functools.cache
def module_entries() -> dict[str, Any]:
    _opinfo_module()
    from torch.testing._internal.common_modules import module_db

    return {entry.name.removeprefix("nn."): entry for entry in module_db}


def map_leaves(kind: Any, fn: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map_only(kind, fn, tree, is_leaf=lambda node: isinstance(node, torch.Size))


def on_fake_tensors(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What PyTorch's own tracing predicts for a call."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(x: Any) -> Any:
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)

    args, kwargs = map_leaves(torch.Tensor, fake, (args, kwargs))
    with mode, enable_python_dispatcher():
        return fn(*args, **kwargs)


@contextmanager
def opinfo_without_reseeding() -> Iterator[None]:
    """OpInfo wraps random ops in a reseeding that Dynamo cannot trace. We seed around the whole call instead."""
    with mock.patch.object(_opinfo_module(), "wrapper_set_seed", _call):
        yield


def _call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


@contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Forget earlier compiles, and keep `.item()` and `nonzero` inside the graph so that they reach the back end."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


@contextmanager
def tracing_as_we_do() -> Iterator[None]:
    """A backward is traced with autocast off, as it is run, and a function with no op in it is not left to eager."""
    with (
        torch._functorch.config.patch(backward_pass_autocast="off"),
        torch._dynamo.config.patch(allow_empty_graphs=True),
    ):
        yield


def captured_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def graph_breaks() -> list[str]:
    counters = torch._dynamo.utils.counters
    return [reason.strip().partition("\n")[0] for reason in (*counters["graph_break"], *counters["unimplemented"])]


def is_compiler_failure(error: BaseException) -> bool:
    """Whether the compiler broke, as opposed to the program being refused."""
    errors = torch._dynamo.exc
    if isinstance(getattr(error, "inner_exception", None), OperandError):
        return False
    return isinstance(error, errors.BackendCompilerFailed | errors.InternalTorchDynamoError)
