"""The way into a function that is compiled already, and from Dynamo's code into a graph of ours.

Dynamo's own wrappers prepare for a compile, an export and a change of stance at every call, which takes longer than a
small kernel does. Ours only switch Dynamo on and off, and leave any unusual call to those:

    user -> quick_entry -> Dynamo's guards and bytecode, as ever -> unboxed -> the plan

So the guards still choose the code, and a call that they reject still compiles: what a compile needs is set up by
Dynamo's callback, in dynamo.py.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as native
from torch._dynamo import config, eval_frame, exc
from torch._dynamo.mutation_guard import GenerationTracker
from torch._guards import TracingContext
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from refcompiler.ir.errors import RefcompilerError
from refcompiler.torch_internals import release
from refcompiler.torch_internals.runtime import Boxed, dispatch_modes_active

__all__ = ["unboxed"]

_set_callback = native.set_eval_frame
_tracing_context, _is_jit_tracing = TracingContext.try_get, torch._C._is_tracing
_transforms_active = torch._C._are_functorch_transforms_active

# PyTorch 2.11 lacks all three, and 2.13 the last.
_set_isolation_id = getattr(native, "set_eval_frame_isolate_recompiles_id", None)
_set_frame_count = getattr(native, "set_fullgraph_compiled_frame_count", None)
_must_run_eagerly = getattr(eval_frame, "_is_eager_on_nested_compile", bool)


def quick_entry(full: Any, context: Any, is_ready: Callable[[], bool]) -> Any:
    """Stands in for `full`, the wrapper that Dynamo's `context` has made. That one is called until `is_ready()`."""
    # What the wrapper of another release does for each call, we cannot know.
    if not release.is_tested(torch.__version__) or config.compiled_autograd:
        return full
    fn, callback, is_whole = full._torchdynamo_orig_callable, context.callback, context.fullgraph
    isolation_id = getattr(context, "_isolate_recompiles_id", -1)
    is_warm = False

    def enter(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_warm
        stance = eval_frame._stance
        if (
            not is_warm
            or stance.stance != "default"
            or stance.backend
            or stance.skip_guard_eval_unsafe
            or dispatch_modes_active()
            or _transforms_active()
            or _is_jit_tracing()
            or _tracing_context()
            or is_fx_symbolic_tracing()
            or _must_run_eagerly()
        ):
            result = full(*args, **kwargs)
            is_warm = is_ready() and not config.error_on_dynamo_callback_in_fullgraph_compiled_code
            return result

        GenerationTracker.generation += 1  # so that Dynamo can tell the modules that are made during this call
        outer_id = _set_isolation_id and _set_isolation_id(isolation_id)
        outer_whole = is_whole and _begin_whole_graph()
        outer_callback = _set_callback(callback)
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            _set_callback(None)
            torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)  # a graph may have been inside a `vmap`
            if isinstance(error, exc.ShortenTraceback):
                raise error.remove_dynamo_frames() from None
            raise
        finally:
            _set_callback(None)
            has_run_nothing = is_whole and _end_whole_graph(outer_whole)
            if _set_isolation_id:
                _set_isolation_id(outer_id)
            _set_callback(outer_callback)
        if has_run_nothing:
            raise RefcompilerError("this call was compiled with fullgraph=True, but Dynamo ran it in eager mode")
        return result

    # Its attributes tell Dynamo which function to trace in its place, if it is this very object that has them.
    functools.update_wrapper(enter, full)
    vars(enter).update(__wrapped__=full.__wrapped__, _torchdynamo_wrapper_id=id(enter))
    _run_uncompiled(enter.__code__, and_below=True)
    return enter


def _begin_whole_graph() -> Any:
    """Under `fullgraph`, Dynamo compiles nothing that the compiled code calls. Gives what `_end_whole_graph` takes."""
    if _set_frame_count:
        return _set_frame_count(0)
    return eval_frame.set_eval_frame_override(eval_frame._EvalFrameOverride.SKIP)  # type: ignore[attr-defined]


def _end_whole_graph(outer: Any) -> bool:
    """Whether no compiled code has run, where PyTorch counts that. Only the outermost call keeps the count."""
    if _set_frame_count:
        return outer < 0 and _set_frame_count(-1) == 0
    eval_frame.set_eval_frame_override(outer)  # type: ignore[attr-defined]
    return False


def _run_uncompiled(code: CodeType, and_below: bool) -> None:
    action = native._FrameAction
    native.set_code_exec_strategy(
        code, native._FrameExecStrategy(action.SKIP, action.SKIP if and_below else action.DEFAULT)
    )


def unboxed(run: Boxed) -> Callable[..., Any]:
    """What Dynamo's bytecode calls for a graph. It turns Dynamo off, which also spares each frame below it a detour."""

    def call(*args: Any) -> Any:
        callback = _set_callback(None)
        try:
            return run([*args])
        finally:
            _set_callback(callback)

    return call


_UNBOXED = unboxed(tuple).__code__
_run_uncompiled(_UNBOXED, and_below=False)


def call_graphs_directly(code: CodeType, scope: dict[str, Any]) -> None:
    """Dynamo puts each graph among the globals of the `code` that it writes, in a wrapper that `unboxed` makes idle."""
    for name in code.co_names:
        with contextlib.suppress(KeyError, AttributeError):
            if name.startswith("__compiled_fn") and scope[name]._torchdynamo_orig_callable.__code__ is _UNBOXED:
                scope[name] = scope[name]._torchdynamo_orig_callable
