"""Shows on a terminal what a long compile is doing, on one line that is erased when it ends."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

QUIET_SECONDS = 3.0
TICK_SECONDS = 0.2
PAUSE_SECONDS = 1.0  # graph breaks split a compile into many, which count as one if they follow within this


class _Thread(threading.local):
    def __init__(self) -> None:
        self.doing: list[str] = []
        self.began = self.ended = -PAUSE_SECONDS


_thread = _Thread()


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """Activities nest, and the line has them all."""
    with contextlib.nullcontext() if _thread.doing or not _is_wanted() else _line(_thread.doing):
        _thread.doing.append(activity)
        try:
            yield
        finally:
            _thread.doing.pop()


def _is_wanted() -> bool:
    return os.environ.get("REFCOMPILER_PROGRESS") != "0" and getattr(sys.stderr, "isatty", bool)()


@contextlib.contextmanager
def _line(doing: list[str]) -> Iterator[None]:
    if time.monotonic() - _thread.ended > PAUSE_SECONDS:
        _thread.began = time.monotonic()
    done = threading.Event()
    # A thread of its own keeps the clock going through Dynamo and the C compiler, which report nothing.
    painter = threading.Thread(target=_paint, args=(doing, _thread.began, done), daemon=True)
    painter.start()
    try:
        yield
    finally:
        done.set()
        painter.join()
        _thread.ended = time.monotonic()


def _paint(doing: list[str], began: float, done: threading.Event) -> None:
    if done.wait(max(began + QUIET_SECONDS - time.monotonic(), TICK_SECONDS)):
        return
    columns, rows = shutil.get_terminal_size()  # tqdm's own reading hides the line where a terminal reports no size
    with tqdm(bar_format="{desc}", leave=False, ncols=columns - 1, nrows=rows) as line:
        while not done.is_set():
            line.set_description_str(f"refcompiler [{time.monotonic() - began:.0f} s] {': '.join(doing)}")
            done.wait(TICK_SECONDS)
