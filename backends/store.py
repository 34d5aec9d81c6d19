"""Files in the compile cache. They hold code that we load, so each is written whole and checked before it is used.

There are no locks: a name always means the same contents, and any entry may vanish at any time. The directory may hold
other people's files too, so nothing is ever deleted unless it has a name that only we give.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("refcompiler")

_PREFIX, _PARTIAL = "refcompiler-", ".partial"
_OURS = re.compile(rf"{_PREFIX}[0-9a-f]{{32,64}}\.[a-z]+")
_DIGEST_SIZE = 32
_DEFAULT_LIMIT = "1G"
_ABANDONED_AFTER = 3600  # seconds; no build or write that is still going has been silent for so long

# How many more bytes this process may write to each cache before it lists the directory again.
_allowance: dict[Path, int] = {}
# Each is told the name of every entry that this process reads or writes.
listeners: list[Callable[[str], None]] = []


class Entry(NamedTuple):
    last_use: float
    size: int
    path: Path


def is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_name(name: str) -> bool:
    return bool(_OURS.fullmatch(_PREFIX + name))


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def read(cache: Path | None, name: str) -> bytes | None:
    """An entry's contents, or None if it is missing or damaged. A name is 32 to 64 hex digits and a suffix."""
    if cache is None:
        return None
    path = cache / (_PREFIX + name)
    try:
        with open(path, "rb") as file:
            # The directory may have been open to others once, or swapped since it was checked.
            if not is_private(os.fstat(file.fileno())):
                log.warning("others can write to the cache entry %s, so it will be rebuilt", path)
                return None
            data = file.read()
    except OSError:
        return None
    contents = data[:-_DIGEST_SIZE]
    if _digest(name, contents) != data[-_DIGEST_SIZE:]:
        log.warning("the cache entry %s is damaged, and will be rebuilt", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by last use
    for listener in listeners:
        listener(name)
    return contents


def add(cache: Path | None, name: str, contents: bytes) -> None:
    """Writes an entry. If that fails it only warns: a compile needs no cache."""
    if cache is None:
        return
    data = contents + _digest(name, contents)
    if not _make_room(cache, len(data)):
        return
    try:
        with partial(cache) as path:
            write_private(path, data)
            os.replace(path, cache / (_PREFIX + name))
        for listener in listeners:
            listener(name)
    except FileNotFoundError:
        log.debug("the compile cache was cleared while %s was being written", name)
    except OSError as error:
        _warn_once(cache, error.strerror or str(error))


@functools.cache
def _warn_once(cache: Path, reason: str) -> None:
    log.warning("cannot write to the compile cache in %s (%s), so kernels will be built again next time", cache, reason)


def write_private(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
        file.write(data)


@contextlib.contextmanager
def partial(parent: Path) -> Iterator[Path]:
    """A new name for a file or directory of work in progress, which is removed afterwards.

    The name exists before the file does, so that no interrupt can fall between making it and owning it.
    """
    path = parent / f"{_PREFIX}{secrets.token_hex(16)}{_PARTIAL}"
    try:
        yield path
    finally:
        _remove(path)


# Housekeeping


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.suffix == _PARTIAL and path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _list(directory: Path) -> list[Entry]:
    found = []
    with contextlib.suppress(OSError), os.scandir(directory) as listing:
        for item in filter(lambda item: _OURS.fullmatch(item.name), listing):
            with contextlib.suppress(OSError):  # another process has just removed it
                status = item.stat(follow_symlinks=False)
                is_build = stat.S_ISDIR(status.st_mode) and item.name.endswith(_PARTIAL)
                if status.st_uid == os.geteuid() and (stat.S_ISREG(status.st_mode) or is_build):
                    found.append(Entry(status.st_mtime, status.st_size, Path(item.path)))
    return found


def entries(cache: Path) -> list[Entry]:
    """The finished entries, least recently used first."""
    return sorted(entry for entry in _list(cache) if entry.path.suffix != _PARTIAL)


def remove_abandoned(directory: Path) -> None:
    """Removes the work in progress of processes that were killed."""
    for entry in _list(directory):
        if entry.path.suffix == _PARTIAL and entry.last_use < time.time() - _ABANDONED_AFTER:
            _remove(entry.path)


def clear(cache: Path) -> None:
    """Removes our files. A build that is under way keeps its directory."""
    remove_abandoned(cache)
    for entry in _list(cache):
        with contextlib.suppress(OSError):
            entry.path.unlink()


def limit() -> int:
    """The most bytes that a cache's entries may take."""
    return _parse_size(os.environ.get("REFCOMPILER_CACHE_SIZE") or _DEFAULT_LIMIT)


@functools.cache
def _parse_size(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper()):
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
    log.warning("REFCOMPILER_CACHE_SIZE=%r is not a size such as 500M or 2G, so the limit is %s", text, _DEFAULT_LIMIT)
    return _parse_size(_DEFAULT_LIMIT)


def _make_room(cache: Path, size: int) -> bool:
    """Whether `size` more bytes fit. Evicting an eighth of the limit at a time keeps most writes from listing files."""
    most = limit()
    if size > most:
        return False
    allowance = min(_allowance.get(cache, 0), most // 8)
    if size > allowance:
        remove_abandoned(cache)
        allowance, found = max(most // 8, size), entries(cache)
        excess = sum(entry.size for entry in found) + allowance - most
        for entry in found:
            if excess > 0:
                _remove(entry.path)
                excess -= entry.size
    _allowance[cache] = allowance - size
    return True
