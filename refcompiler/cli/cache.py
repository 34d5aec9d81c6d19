"""The `refcompiler cache` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from refcompiler.backends import store
from refcompiler.cache import directory, location
from refcompiler.ir.errors import RefcompilerError

_KINDS = {"libraries": (".so", ".shared"), "graphs": (".graph",), "tunings": (".tuned",)}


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
    rows |= {kind: _amount([x for x in found if x.path.suffix in ends]) for kind, ends in _KINDS.items()}
    print("\n".join(f"{label:<10} {text}" for label, text in rows.items()))
    return 0


def _amount(entries: Sequence[store.Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_size(sum(x.size for x in entries))}"


def _size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
