"""Lets several benchmark processes compile at once, while each is timed with the machine to itself."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

VARIABLE = "BENCHMARK_TURNS"  # names the file that the processes lock


class Turns:
    """Shares the machine from when it is made."""

    def __init__(self) -> None:
        self._file = os.open(os.environ[VARIABLE], os.O_CREAT | os.O_RDWR, 0o600) if VARIABLE in os.environ else None
        self._lock(fcntl.LOCK_SH)

    def _lock(self, kind: int) -> None:
        if self._file is not None:
            fcntl.flock(self._file, kind)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        self._lock(fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_SH)
