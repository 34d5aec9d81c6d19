"""Every variant of a function compiles: Dynamo's recompile limits are lifted while it traces for us.

Dynamo counts a function's compiles over all back ends and options, and from the ninth runs it in eager mode. A sweep
would then time eager under our name. But the limits also stop a function that is traced again at every call, say
because it appends to a list or counts its steps. So we have limits of our own, which ask what the compiles gave.

`refcompiler.compile` has a callback of its own, which does this. But `torch.compile` calls a back end only after it has
applied the limits, and a peer's limit counts our variants too. For those two, Dynamo's callback is wrapped for all back
ends, from when that is first needed. It is our only patch that outlasts a compile.
"""

from __future__ import annotations

import collections
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import config, convert_frame, decorators, eval_frame, external_utils
from torch._dynamo.types import ConvertFrameReturn

from refcompiler import progress
from refcompiler.ir.program import flat
from refcompiler.torch_internals import entry
from refcompiler.torch_internals.aot import collecting_seldom
from refcompiler.torch_internals.failures import as_backend_failure
from refcompiler.torch_internals.growth import reporting_growth
from refcompiler.torch_internals.values import example, layout_text

__all__ = ["note_graph", "size_checks", "wrap_every_callback"]

log = logging.getLogger("refcompiler")

PATIENCE = 16  # compiles before a warning, and then compiles in a row with no new graph before the function is given up
MOST_OF_ONE_FORM = 32  # graphs that differ only in their constants
MOST_COMPILES = 256  # whatever they yield
_STEADY_CHANGE = 4  # graphs of one form, after which a module's integer attributes may become inputs too

size_checks: list[Callable[[int], None]] = []  # each hears of a graph's size as it is traced for us, and may raise

_LIMITS = ("recompile_limit", "accumulated_recompile_limit")
_CALL_OF_A_BUILT_IN_MODULE = external_utils.wrap_inline(len).__code__  # Dynamo compiles this frame, whose `fn` it is
_tracing = threading.local()
_usual_callback = convert_frame.CatchErrorsWrapper.__call__


@dataclass
class _History:
    """Of one function, under one call of `compile`."""

    compiles: int = 0
    graphs: set[int] = field(default_factory=set)
    last_new_graph: int = 0  # by the count of compiles
    forms: collections.Counter[int] = field(default_factory=collections.Counter)
    latest_form: int | None = None  # of the graph that the compile under way has given
    given_up: bool = False

    @property
    def most_of_one_form(self) -> int:
        return max(self.forms.values(), default=0)

    def reason_to_stop(self) -> str | None:
        if self.compiles > max(self.last_new_graph, PATIENCE) + PATIENCE:
            return "keeps recompiling to the same graph"
        if self.most_of_one_form >= MOST_OF_ONE_FORM:
            return (
                f"has been compiled to {MOST_OF_ONE_FORM} graphs that differ only in their constants. If a Python "
                "number keeps changing, hold it in a tensor"
            )
        return f"has been compiled {MOST_COMPILES} times" if self.compiles >= MOST_COMPILES else None


def note_graph(captured: fx.GraphModule) -> None:
    """A back end calls this with each graph that it is given."""
    history: _History | None = getattr(_tracing, "history", None)
    if history is None or not history.compiles:  # most functions are compiled once, and pay nothing here
        return
    history.latest_form = _form_of(captured)
    if history.compiles >= PATIENCE:  # printing is slow, and few functions get this far
        graph = hash(captured.print_readable(print_output=False, include_stride=True, include_device=True))
        if graph not in history.graphs:
            history.graphs.add(graph)
            history.last_new_graph = history.compiles


def _form_of(captured: fx.GraphModule) -> int:
    """A hash of what a graph calls and of the tensors that it makes, but not of the constants that it passes."""

    def form(node: fx.Node) -> object:
        called = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else node.op
        tensors = (x for x in flat(example(node)) if isinstance(x, torch.Tensor))
        return called, *map(layout_text, tensors)

    return hash(tuple(map(form, captured.graph.nodes)))


def _is_ours(backend: Any) -> bool:
    backend = eval_frame.innermost_backend(backend)
    return getattr(backend, "compiler_name", getattr(backend, "__name__", None)) == "refcompiler"


def _caller() -> FrameType:
    """The frame that called the function which Dynamo is about to trace."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__ and frame.f_globals is not vars(entry):
        frame = frame.f_back
    return frame


def _name_of(frame: Any) -> str:
    """Modules are often entered through a decorator, whose name says nothing."""
    owner = type(frame.f_locals.get("self", frame.f_locals.get("fn")))
    return owner.__name__ if issubclass(owner, nn.Module) else frame.f_code.co_name


def wrap_every_callback() -> None:
    convert_frame.CatchErrorsWrapper.__call__ = trace_frame  # type: ignore[method-assign]


def _our_variants(code: CodeType) -> int:
    return sum(_is_ours(getattr(each, "backend", None)) for each in eval_frame._debug_get_cache_entry_list(code))


def _may_crowd_out_a_peer(code: CodeType) -> bool:
    """From PyTorch 2.13 our variants are kept apart, and count only towards the much larger limit on all together."""
    are_kept_apart = hasattr(eval_frame, "set_eval_frame_isolate_recompiles_id")
    return not are_kept_apart or 2 * (_our_variants(code) + 1) >= config.accumulated_recompile_limit


def trace_frame(self: Any, frame: Any, cache_entry: Any, frame_state: dict[str, Any]) -> ConvertFrameReturn:
    """Takes the place of the call of Dynamo's callback `self`."""

    def trace(**settings: Any) -> ConvertFrameReturn:
        with config.patch(settings):
            return _usual_callback(self, frame, cache_entry, frame_state)

    def check_growth(nodes: int) -> None:
        try:
            for check in size_checks:
                check(nodes)
        except Exception as error:
            raise as_backend_failure(error, eval_frame.innermost_backend(self)) from None

    if _caller().f_code is decorators._nonrecursive_disable_wrapper_code:
        return ConvertFrameReturn(apply_to_code=False)  # Dynamo's own check cannot see past our frames
    if not _is_ours(self):
        # Our variants must not push a peer in the same sweep into eager mode.
        ours = _our_variants(frame.f_code)
        return trace(**{limit: getattr(config, limit) + ours for limit in _LIMITS if ours})
    if _may_crowd_out_a_peer(frame.f_code):
        wrap_every_callback()
    with progress.showing(f"compiling {_name_of(frame)}"), reporting_growth(check_growth), collecting_seldom():
        if config.fail_on_recompile_limit_hit:  # the user wants the limits, and they are not quiet
            return trace()
        # Dynamo keeps this state for the code, until `torch.compiler.reset()`.
        history = frame_state.setdefault("refcompiler", weakref.WeakKeyDictionary()).setdefault(self, _History())
        return _trace_variant(trace, frame, history)


def _trace_variant(trace: Callable[..., ConvertFrameReturn], frame: Any, history: _History) -> ConvertFrameReturn:
    name = f"{_name_of(frame)} ({frame.f_code.co_filename}:{frame.f_code.co_firstlineno})"
    if reason := history.reason_to_stop():
        if not history.given_up:
            # Dynamo names the guard that fails, and raises under `fullgraph`.
            trace(recompile_limit=sys.maxsize, accumulated_recompile_limit=history.compiles)
            log.warning("%s %s. Calls that would recompile now run eagerly", name, reason)
            history.given_up = True
        return ConvertFrameReturn(apply_to_code=False)  # other variants of the code still compile

    # Dynamo would skip for good a function that once had no ops. That suits helpers, but not the user's own function.
    is_the_users = _caller().f_globals.get("__name__") in (eval_frame.__name__, entry.__name__)
    allow_empty = config.allow_empty_graphs or is_the_users
    outer, _tracing.history = getattr(_tracing, "history", None), history
    try:
        # Marking the fetch of a graph's inputs for the profiler would cost each call a tenth of its overhead.
        settings = {"allow_empty_graphs": allow_empty, "record_runtime_overhead": False}
        if history.most_of_one_form >= _STEADY_CHANGE:
            # Dynamo takes these for constants, which suits a width or a number of heads, but not a count of steps.
            settings["allow_unspec_int_on_nn_module"] = True
        history.latest_form = None
        result = trace(**dict.fromkeys(_LIMITS, sys.maxsize), **settings)
    finally:
        _tracing.history = outer
    if result.guarded_code:
        entry.call_graphs_directly(result.guarded_code.code, frame.f_globals)
        _keep_a_break_to_its_module(frame, result.guarded_code)
        history.compiles += 1
        if history.latest_form is not None:  # counted here, since one compile may restart and give several
            history.forms[history.latest_form] += 1
        if history.compiles == PATIENCE:
            log.warning("%s has been compiled %d times. To see why, set TORCH_LOGS=recompiles", name, PATIENCE)
    return result


def _keep_a_break_to_its_module(frame: Any, variant: Any) -> None:
    """A built-in module with a graph break inside runs in eager mode, and Dynamo guards only on its class.

    So after one `nn.Sequential` with a break, that variant would serve every other.
    """
    if frame.f_code is not _CALL_OF_A_BUILT_IN_MODULE or not isinstance(frame.f_locals["fn"], nn.Module):
        return
    if not any(name.startswith("__compiled_fn") for name in variant.code.co_names):  # it calls no graph
        module = weakref.ref(frame.f_locals["fn"])
        reason = "the module that had a graph break"
        variant.guard_manager.root.add_lambda_guard(lambda scope: scope["fn"] is module(), [reason], None)
