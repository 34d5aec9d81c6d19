"""Where the compile cache lives. It holds code that we load, so it must belong to its user alone."""

from __future__ import annotations

import functools
import logging
import os
import stat
from pathlib import Path

log = logging.getLogger("refcompiler")


def location() -> Path:
    if chosen := os.environ.get("REFCOMPILER_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "refcompiler"


def directory() -> Path | None:
    """The cache, ready for use, or None after a warning that says why there is none."""
    path = location()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError as error:
        return _do_without(path, error.strerror or str(error))
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return _do_without(path, "others can write to it")
    return path


@functools.cache
def _do_without(path: Path, reason: str) -> None:
    log.warning(
        "not using %s as the compile cache (%s); set REFCOMPILER_CACHE_DIR to a private directory", path, reason
    )
