"""Optimizers: how PyTorch wraps their `step`, how Dynamo is steered round it, and tracing that does without Dynamo."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, eval_frame, utils
from torch._dynamo.source import GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import FunctoolsPartialVariable, VariableTracker
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import Optimizer, _muon

from refcompiler.torch_internals.aot import compiling_alone

__all__ = [
    "as_method",
    "compiling_is_off",
    "is_stock_step",
    "layout_guard",
    "muon_rate_factor",
    "note_step",
    "stand_in_for_step",
    "step_without_hooks",
    "trace_function",
    "tracing_alone",
]

StepOf = Callable[[Optimizer], Callable[..., Any] | None]

_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_SCHEDULED = "_wrapped_by_lr_sched"


def as_method(step: Any) -> tuple[Any, Any]:
    """A method's function and object, or two Nones. A scheduler replaces `step` by a function that holds the two."""
    if inspect.ismethod(step):
        return step.__func__, step.__self__
    if inspect.isfunction(step) and hasattr(step, _SCHEDULED) and step.__code__.co_filename.startswith(_PYTORCH):
        held = {name: cell.cell_contents for name, cell in zip(step.__code__.co_freevars, step.__closure__ or ())}  # noqa: B905
        if held.keys() == {"func", "opt_ref"}:
            return held["func"], held["opt_ref"]()
    return None, None


@functools.lru_cache(maxsize=64)
def is_stock_step(function: Any) -> bool:
    """Whether it is PyTorch's own in every layer, of which the outermost runs the hooks."""
    if not getattr(function, "hooked", False):
        return False
    while function is not None:
        if not (inspect.isfunction(function) and function.__code__.co_filename.startswith(_PYTORCH)):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def step_without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    return type(optimizer).step.__wrapped__  # type: ignore[attr-defined]


def stand_in_for_step(function: Any, optimizer: Optimizer) -> None:
    """A scheduler warns if the `step` that it has wrapped is gone. With `note_step`, ours does the wrapper's job."""
    if hasattr(optimizer.step, _SCHEDULED):
        setattr(function, _SCHEDULED, True)


def note_step(optimizer: Optimizer) -> None:
    """A scheduler warns if it is stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def muon_rate_factor(adjustment: str | None, shape: torch.Size) -> float:
    return _muon._adjust_lr(1.0, adjustment, shape)


def compiling_is_off() -> bool:
    is_disabled = config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return is_disabled or eval_frame._stance.stance == "force_eager"


def layout_guard(tensors: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Dynamo's test, in C++, that as many tensors have the types, dtypes, devices, sizes and strides of these."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    count = len(tensors)
    return lambda others: len(others) == count and guards.check(*others)


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """New tensors are fake."""
    with compiling_alone(), torch.inference_mode(False), torch.no_grad(), FakeTensorMode(), enable_python_dispatcher():
        yield


def trace_function(
    function: Callable[..., Any], examples: Sequence[torch.Tensor], decompositions: Mapping[Any, Callable[..., Any]]
) -> fx.GraphModule:
    """The ATen graph of a function that changes nothing in place. Call it within `tracing_alone`."""
    traced = make_fx(function, dict(decompositions), tracing_mode="fake")(*examples)
    traced.graph.eliminate_dead_code()
    return traced


def diverting_steps(step_of: StepOf) -> contextlib.AbstractContextManager[Any]:
    """While Dynamo traces, `optimizer.step` is `partial(step_of(optimizer), optimizer)`, which breaks the graph.

    Nearly every optimizer breaks it anyway. Where a break is an error, those that do not are traced as before.
    """
    usual = InstructionTranslatorBase._load_attr

    def load_attribute(tx: Any, name: str) -> None:
        is_optimizers = name == "step" and isinstance(tx.stack[-1].realize(), OptimizerVariable)
        may_break = is_optimizers and not (tx.output.root_tx.one_graph or utils._get_error_on_graph_break())
        if not may_break or (step := step_of(tx.stack[-1].value)) is None:
            return usual(tx, name)
        source = GlobalSource(tx.output.install_global_by_id("__optimizer_step", step))
        tx.push(FunctoolsPartialVariable(VariableTracker.build(tx, step, source), [tx.pop().realize()], {}))

    return mock.patch.object(InstructionTranslatorBase, "_load_attr", load_attribute)
