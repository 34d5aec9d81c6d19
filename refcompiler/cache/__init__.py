"""Where the compile cache lives.

It holds code that we load, so it must belong to its user alone.
"""

from __future__ import annotations

import functools
import logging
import os
import tempfile
from pathlib import Path

from refcompiler import torch_internals as internals
from refcompiler.backends import store

log = logging.getLogger("refcompiler")


def location() -> Path:
    if chosen := os.environ.get("REFCOMPILER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    for base in map(os.path.expanduser, (os.environ.get("XDG_CACHE_HOME", ""), "~/.cache")):
        if os.path.isabs(base):
            return Path(base, "refcompiler")
    return Path(tempfile.gettempdir(), f"refcompiler-{os.geteuid()}")  # a container's user may have no home


def directory() -> Path | None:
    """The cache, ready for use, or None after a warning that says why there is none."""
    path = location()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError as error:
        return _do_without(path, error.strerror or str(error))
    return path if store.is_private(status) else _do_without(path, "others can write to it")


@functools.cache
def _do_without(path: Path, reason: str) -> None:
    log.warning(
        "not using %s as the compile cache (%s); set REFCOMPILER_CACHE_DIR to a private directory", path, reason
    )


def _add_artifact(name: str, contents: bytes) -> None:
    if store.is_name(name):
        store.add(directory(), name, contents)


# `torch.compiler.save_cache_artifacts` carries each entry that this process has used.
store.listeners.append(internals.artifact_recorder(lambda name: store.read(directory(), name), _add_artifact))
