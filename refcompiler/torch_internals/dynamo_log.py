"""Watching Dynamo for the length of one experiment: where it breaks the graph, and how long it takes."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest import mock

from torch._dynamo import callback_handler, convert_frame, eval_frame, on_compile_end, on_compile_start, pgo
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

# Two threads that patched and unpatched out of order would leave a patch behind.
_one_watcher = threading.RLock()


@dataclass
class DynamoLog:
    seconds: float = 0.0  # the back end's time included
    breaks: list[tuple[str, list[traceback.FrameSummary]]] = field(default_factory=list)  # message and user's stack


@contextlib.contextmanager
def watching_dynamo() -> Iterator[DynamoLog]:
    """Dynamo traces as if it had seen none of this code, and afterwards forgets the frames that it traced."""
    log, traced, thread = DynamoLog(), dict[int, CodeType](), threading.get_ident()

    def note_frame(code: CodeType, new_code: CodeType | None = None) -> None:
        if threading.get_ident() == thread:
            traced[id(code)] = code

    # Dynamo's own list of reasons leaves out the breaks that make it give up a whole frame, which cost the most.
    def log_break(self: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            error = kwargs.get("exc")
            stack = getattr(error, "real_stack", None) or [self.frame_summary()]
            log.breaks.append((str(error or kwargs.get("reason")), list(stack)))
            note_frame(self.output.root_tx.f_code)  # one that is given up never reaches the bytecode hook
        usual_log(self, *args, **kwargs)

    with _one_watcher:
        usual_log = InstructionTranslatorBase.log_graph_break
        _retry_abandoned_frames()
        try:
            with (
                _timing_compiles(log),
                convert_frame.register_bytecode_hook(note_frame),
                mock.patch.object(InstructionTranslatorBase, "log_graph_break", log_break),
                # Sizes that it remembered from one experiment would turn symbolic in the next.
                mock.patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)),
            ):
                yield log
        finally:
            # Left in Dynamo's cache, these compiles would count against the function's recompile limit.
            for code in traced.values():
                eval_frame.reset_code(code)


@contextlib.contextmanager
def _timing_compiles(log: DynamoLog) -> Iterator[None]:
    thread, started = threading.get_ident(), 0.0

    def start(_: object) -> None:
        nonlocal started
        started = time.perf_counter()

    def end(_: object) -> None:
        if threading.get_ident() == thread:
            log.seconds += time.perf_counter() - started

    on_compile_start(start)
    on_compile_end(end)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset()` has removed both already
            callback_handler.remove_start_callback(start)
            callback_handler.remove_end_callback(end)


def _retry_abandoned_frames() -> None:
    """Dynamo never looks again at a frame that it has given up, so it would not say why."""
    for reference in list(convert_frame.input_codes.seen):
        if (code := reference()) and not eval_frame._debug_get_cache_entry_list(code):
            eval_frame.reset_code(code)
