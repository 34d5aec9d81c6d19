"""Finds the C compiler, learns what the processor can do, and runs builds."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from refcompiler.ir.errors import BuildError, DeviceError

BUILD_TIMEOUT = 600.0  # seconds

# No fast math, and no contraction: an implicit FMA can make a recomputed value differ from itself.
_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-w", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv")
_HOW_TO_INSTALL = (
    "Install gcc or clang (Debian and Ubuntu: `apt install gcc`; Fedora: `dnf install gcc`; "
    "macOS: `xcode-select --install`), or set CC to the compiler's path."
)


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    version: str
    vector_bytes: int
    fingerprint: str

    def build(self, jobs: Sequence[tuple[Path, Path]]) -> None:
        """Builds each (source, library) pair, side by side. No compiler outlives this call."""
        running: list[tuple[subprocess.Popen[str], Path]] = []
        try:
            for source, library in jobs:
                command = [*self.command, "-shared", str(source), "-o", str(library), "-lm"]
                process = subprocess.Popen(
                    command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
                )
                running.append((process, source))
            for process, source in running:
                try:
                    output = process.communicate(timeout=BUILD_TIMEOUT)[0]
                except subprocess.TimeoutExpired:
                    raise BuildError(f"{self.command[0]} did not finish within {BUILD_TIMEOUT:.0f} seconds") from None
                if process.returncode:
                    raise BuildError(
                        f"{self.command[0]} failed on {source.name} (status {process.returncode}):\n{output[:4000]}"
                    )
        finally:
            for process, _ in running:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.communicate()


def find() -> Toolchain:
    """The compiler that CC names, with any flags given there, or else the first on the path."""
    return _probe(os.environ.get("CC", ""), os.environ.get("PATH", ""))


@functools.cache
def _probe(cc: str, path: str) -> Toolchain:
    program, *chosen_flags = shlex.split(cc) or [next(filter(shutil.which, ("gcc", "clang", "cc")), "")]
    if not program or not shutil.which(program):
        problem = f"CC names {program!r}, which was not found" if cc else "no C compiler was found"
        raise DeviceError(f"The CPU back end needs a C compiler, and {problem}. {_HOW_TO_INSTALL}")
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    errors = ""
    for target in [[]] if any(flag.startswith(("-march=", "-mcpu=")) for flag in chosen_flags) else [[native], []]:
        command = (program, *_FLAGS, *target, *chosen_flags)
        try:
            probe = subprocess.run(
                [*command, "-dM", "-E", "-xc", os.devnull], capture_output=True, text=True, timeout=60
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            errors = str(error)
            break
        macros = dict(
            [*line.split(" ", 2)[1:], ""][:2] for line in probe.stdout.splitlines() if line.startswith("#define")
        )
        if probe.returncode == 0 and "__GNUC__" in macros:
            has_avx512 = all(f"__AVX512{part}__" in macros for part in ("F", "BW", "DQ", "VL"))
            vector_bytes = (
                64 if has_avx512 else 32 if all(f"__{x}__" in macros for x in ("AVX2", "FMA", "F16C")) else 16
            )
            digest = hashlib.sha256(repr([command, sorted(macros.items())]).encode()).hexdigest()
            return Toolchain(command, f"{program} {macros['__VERSION__'].strip(chr(34))}", vector_bytes, digest)
        errors = probe.stderr.strip()[:1000]
    raise DeviceError(f"{program!r} does not work as a GCC-compatible C compiler. {_HOW_TO_INSTALL}\n{errors}")
