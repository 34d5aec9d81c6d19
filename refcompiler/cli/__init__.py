"""The `refcompiler` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from refcompiler.cli import cache, doctor
from refcompiler.conformance import command as conformance
from refcompiler.ir.errors import RefcompilerError

_COMMANDS = {
    "doctor": (doctor, "show what is installed, and why each device is or is not usable"),
    "cache": (cache, "show or clear the compile cache"),
    "conformance": (conformance, "compare a device's compiled results with eager's"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="refcompiler", description="A PyTorch compiler that gives eager's answer.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command][0].run(arguments)
    except RefcompilerError as error:
        print(f"refcompiler: {error}", file=sys.stderr)
        return 2
