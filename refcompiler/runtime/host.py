"""What the printed host code calls, beside kernels and PyTorch's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import RefcompilerError, raise_fault
from refcompiler.ir.evaluate import find_operator
from refcompiler.ir.loops import LOOP, run_loop
from refcompiler.ir.program import ONCE
from refcompiler.runtime import flex, rechecks, ties  # noqa: F401 (the last two define operators)
from refcompiler.runtime.frozen import Once
from refcompiler.runtime.gate import conform
from refcompiler.torch_internals import Boxed

__all__ = ["conform"]

view, fail = internals.reinterpret, raise_fault


def tracked_view(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """A view that shares its base's version counter, so that autograd sees when a saved input is changed."""
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def reject(message: str) -> None:
    raise RefcompilerError(message)


# Higher-order ops, over compiled bodies


def _cond(predicate: Any, if_true: Boxed, if_false: Boxed, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(list(operands))


def _states(
    test: Boxed, body: Boxed, state: Sequence[Any], extra: Sequence[Any], keep_all: bool
) -> list[Sequence[Any]]:
    """The state after each iteration, or after the last only. With no iteration, it is a copy of the first."""
    states: list[Sequence[Any]] = []
    while test([*state, *extra])[0]:
        state = body([*state, *extra])
        states[len(states) if keep_all else 0 :] = [state]
    return states or [[x.clone() if isinstance(x, torch.Tensor) else x for x in state]]


def _while_loop(test: Boxed, body: Boxed, state: Sequence[Any], extra: Sequence[Any], **_: Any) -> Sequence[Any]:
    return _states(test, body, state, extra, keep_all=False)[0]


def _stacked_loop(test: Boxed, body: Boxed, state: Sequence[Any], extra: Sequence[Any], **_: Any) -> Sequence[Any]:
    return [torch.stack(history) for history in zip(*_states(test, body, state, extra, keep_all=True), strict=True)]


def _on_copies(op: Any, **arguments: Any) -> Any:
    """Runs an op that writes to its operands on copies of them, and returns those too. PyTorch makes the copies."""
    if path := next((path for path, ours in _HIGHER_ORDER.items() if ours is op), None):
        op = find_operator(path)
        arguments |= {name: _unboxed(x, name == "cond_fn") for name, x in arguments.items() if callable(x)}
    return find_operator("higher_order.auto_functionalized_v2")(op, **arguments)


def _unboxed(body: Boxed, is_test: bool) -> Callable[..., Any]:
    return lambda *operands: body(list(operands))[0] if is_test else tuple(body(list(operands)))


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    LOOP.path: run_loop,
    "higher_order.auto_functionalized_v2": _on_copies,
    "higher_order.triton_kernel_wrapper_mutation": internals.launch_user_kernel,
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while_loop,
    "higher_order.while_loop_stack_output": _stacked_loop,
    "higher_order.invoke_subgraph": lambda body, _name, *operands: body(list(operands)),
    "higher_order.flex_attention": flex.forward,
    "higher_order.flex_attention_backward": flex.backward,
}


# Python's own bindings parse their arguments in a third of the time that `torch.ops` takes.
_BINDINGS = {f"aten.{name}.out": getattr(torch, name) for name in ("mm", "addmm", "bmm", "baddbmm")}
# Its kernel refuses a strided tensor that requires a gradient, though nothing is being recorded.
_BINDINGS["aten.as_strided_scatter.default"] = lambda x, *args, **kwargs: x.detach().as_strided_scatter(*args, **kwargs)


def operator(path: str) -> Callable[..., Any]:
    if path == ONCE.path:
        return Once()
    return _HIGHER_ORDER.get(path) or _BINDINGS.get(path) or find_operator(path)
