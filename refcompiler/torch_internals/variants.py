"""Every variant of a function compiles: Dynamo's recompile limits are lifted while it traces for us.

Dynamo counts a function's compiles over all back ends and options, and from the ninth runs it in eager mode. A sweep
would then time eager under our name. The limits also stop a function that is traced again at every call, say because it
appends to a list. Ours is given up only when tracing it no longer yields a new graph.

`torch.compile` calls a back end only after it has applied the limits, so this wraps Dynamo's callback for all of them.
"""

from __future__ import annotations

import logging
import sys
import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx
from torch._dynamo import config, convert_frame, eval_frame
from torch._dynamo.types import ConvertFrameReturn

__all__ = ["note_graph"]

log = logging.getLogger("refcompiler")

PATIENCE = 16  # compiles before a warning, and then compiles in a row with no new graph before the function is given up

_tracing = threading.local()
_usual_callback = convert_frame.CatchErrorsWrapper.__call__


@dataclass
class _History:
    """Of one function, under one call of `compile`."""

    compiles: int = 0
    graphs: set[int] = field(default_factory=set)
    last_new_graph: int = 0  # by the count of compiles
    given_up: bool = False


def note_graph(captured: fx.GraphModule) -> None:
    """A back end calls this with each graph that it is given."""
    history: _History | None = getattr(_tracing, "history", None)
    if history and history.compiles >= PATIENCE:  # printing is slow, and few functions get this far
        graph = hash(captured.print_readable(print_output=False, include_stride=True, include_device=True))
        if graph not in history.graphs:
            history.graphs.add(graph)
            history.last_new_graph = history.compiles


def _is_ours(backend: Any) -> bool:
    backend = eval_frame.innermost_backend(backend)
    return getattr(backend, "compiler_name", getattr(backend, "__name__", None)) == "refcompiler"


def _callback(self: Any, frame: Any, cache_entry: Any, frame_state: dict[str, Any]) -> ConvertFrameReturn:
    def usual() -> ConvertFrameReturn:
        return _usual_callback(self, frame, cache_entry, frame_state)

    def within(limit: int, accumulated: int) -> ConvertFrameReturn:
        with config.patch(recompile_limit=limit, accumulated_recompile_limit=accumulated):
            return usual()

    code = frame.f_code
    if config.fail_on_recompile_limit_hit:  # the user wants the limits, and they are not quiet
        return usual()
    if not _is_ours(self):
        # Our variants must not push a peer in the same sweep into eager mode.
        ours = sum(_is_ours(getattr(x, "backend", None)) for x in eval_frame._debug_get_cache_entry_list(code))
        return within(config.recompile_limit + ours, config.accumulated_recompile_limit + ours) if ours else usual()

    # Dynamo keeps this state for the code, until `torch.compiler.reset()`.
    history = frame_state.setdefault("refcompiler", WeakKeyDictionary()).setdefault(self, _History())
    name = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    if history.compiles > max(history.last_new_graph, PATIENCE) + PATIENCE:
        if not history.given_up:
            within(sys.maxsize, history.compiles)  # Dynamo names the guard that fails, and raises under `fullgraph`
            log.warning("%s keeps recompiling to the same graph. Calls that would recompile now run eagerly", name)
            history.given_up = True
        return ConvertFrameReturn(apply_to_code=False)  # other variants of the code still compile

    outer, _tracing.history = getattr(_tracing, "history", None), history
    try:
        result = within(sys.maxsize, sys.maxsize)
    finally:
        _tracing.history = outer
    if result.guarded_code:
        history.compiles += 1
        if history.compiles == PATIENCE:
            log.warning("%s has been compiled %d times. To see why, set TORCH_LOGS=recompiles", name, PATIENCE)
    return result


convert_frame.CatchErrorsWrapper.__call__ = _callback  # type: ignore[method-assign,assignment]
