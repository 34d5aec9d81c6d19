"""Where the compile cache lives, and the `refcompiler cache` command.

It holds code that we load, so it must belong to its user alone.
"""

from __future__ import annotations

import argparse
import functools
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from refcompiler.backends import store
from refcompiler.ir.errors import RefcompilerError

log = logging.getLogger("refcompiler")

_KINDS = {".so": "libraries", ".graph": "graphs", ".tuned": "tunings"}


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"])
    parser.epilog = "Files in the directory that refcompiler did not write are never counted or removed."


def run(arguments: argparse.Namespace) -> int:
    path = location()
    found = store.entries(path)
    if arguments.action == "clear":
        store.clear(path)
        if stuck := set(found).intersection(store.entries(path)):
            raise RefcompilerError(f"could not remove {_amount(list(stuck))} from {path}: is it read-only?")
        print(f"removed {_amount(found)} from {path}")
        return 0
    rows = {"directory": f"{path}{' (not usable)' if path.exists() and not directory() else ''}"}
    rows |= {"limit": _size(store.limit()), "total": _amount(found)}
    rows |= {kind: _amount([x for x in found if x.path.suffix == suffix]) for suffix, kind in _KINDS.items()}
    print("\n".join(f"{label:<10} {text}" for label, text in rows.items()))
    return 0


def _amount(entries: Sequence[store.Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_size(sum(x.size for x in entries))}"


def _size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
