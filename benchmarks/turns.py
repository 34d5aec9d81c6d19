"""Lets several benchmark processes compile at once, while each is timed with the machine to itself.

The one whose turn it is pauses the others, so a result never waits for another workload's compile to end.
"""

import contextlib
import fcntl
import os
import signal
from collections.abc import Iterator
from pathlib import Path

VARIABLE = "BENCHMARK_TURNS"  # names the folder in which the processes meet


@contextlib.contextmanager
def _turn(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "turn").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _signal_others(folder: Path, number: signal.Signals) -> None:
    """A process keeps its own file locked while it lives, so an id that has been given to another is never used."""
    for path in folder.glob("*.pid"):
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with contextlib.suppress(ProcessLookupError):
                    if int(path.stem) != os.getpid():
                        os.kill(int(path.stem), number)


def resume_all(folder: Path) -> None:
    """For when a process may have died during its turn."""
    with _turn(folder):
        _signal_others(folder, signal.SIGCONT)


class Turns:
    """Takes part from when it is made."""

    def __init__(self) -> None:
        self._folder = Path(os.environ[VARIABLE]) if VARIABLE in os.environ else None
        if self._folder:
            with _turn(self._folder):
                self._own = (self._folder / f"{os.getpid()}.pid").open("w")
                fcntl.flock(self._own, fcntl.LOCK_EX)
            os.register_at_fork(after_in_child=self._own.close)

    @property
    def is_shared(self) -> bool:
        return self._folder is not None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        with _turn(self._folder):
            _signal_others(self._folder, signal.SIGSTOP)
            try:
                yield
            finally:
                _signal_others(self._folder, signal.SIGCONT)
