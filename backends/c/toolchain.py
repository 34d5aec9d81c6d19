"""Finds the C compiler, learns what the processor can do, and runs builds."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from refcompiler.ir.errors import BuildError, DeviceError

BUILD_TIMEOUT, PROBE_TIMEOUT = 600.0, 60.0  # seconds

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
    instruction_sets: frozenset[str]  # those that what it builds may use

    def build(self, jobs: Sequence[tuple[Path, Path]]) -> None:
        """Builds each (source, library) pair, side by side. Raises OSError if their disk is at fault."""
        commands = [[*self.command, "-shared", str(source), "-o", str(library), "-lm"] for source, library in jobs]
        program = self.command[0]
        try:
            # A compiler that is killed leaves its temporary files, so they go where ours do.
            results = _run(commands, BUILD_TIMEOUT, TMPDIR=str(jobs[0][0].parent))
        except subprocess.TimeoutExpired:
            raise BuildError(f"{program} did not finish within {BUILD_TIMEOUT:.0f} seconds") from None
        except OSError as error:
            raise BuildError(f"{program} could not be started: {error}") from None
        for (source, library), (status, output) in zip(jobs, results, strict=False):
            for code in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                if status and os.strerror(code) in output:
                    raise OSError(code, os.strerror(code))
            if status or not library.exists():
                outcome = f"status {status}" if status else "it wrote no library"
                raise BuildError(f"{program} failed on {source.name} ({outcome}):\n{output[:4000]}")


def _run(commands: Sequence[Sequence[str]], timeout: float, **environment: str) -> list[tuple[int, str]]:
    """The status and output of each command, up to the first that fails. No process outlives this call."""
    started: list[subprocess.Popen[bytes]] = []
    results: list[tuple[int, str]] = []
    try:
        with _interrupt_put_off():
            for command in commands:
                # In a session of its own, a compiler can be killed together with all that it has started.
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, "LC_ALL": "C", **environment},
                    start_new_session=True,
                )
                started.append(process)
        for process in started:
            output = process.communicate(timeout=timeout)[0]
            results.append((process.returncode, output.decode(errors="replace")))
            if process.returncode:
                break
        return results
    finally:
        with _interrupt_put_off():
            for process in started[len(results) :]:
                with process, contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _interrupt_put_off() -> Iterator[None]:
    """Delays Ctrl-C until the end. Raised inside Popen, it would lose a process that has already started."""
    handler, arrived = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *details: arrived.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


def instruction_sets() -> frozenset[str]:
    """Those of this processor, and its architecture."""
    found = (name for name, has in torch.cpu.get_capabilities().items() if has is True)
    return frozenset([platform.machine(), *(name for name in found if not name.startswith("amx") or _may_use_tiles())])


def _may_use_tiles() -> bool:
    """Linux lets a process use AMX only once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)."""
    return platform.system() == "Linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (158, 0x1023, 18))) == 0


def _targeted(macros: Iterable[str]) -> frozenset[str]:
    """On x86 a macro has the name of each set that is switched on. Elsewhere, any that this processor has may be."""
    if platform.machine() != "x86_64":
        return instruction_sets()
    named = {macro.replace("_", "").lower() for macro in macros}
    return frozenset(name for name in instruction_sets() if name.replace("_", "").replace("fma3", "fma") in named)


def find() -> Toolchain:
    """The compiler that CC names, with any flags given there, or else the first on the path."""
    return _probe(os.environ.get("CC", ""), os.environ.get("PATH", ""))


@functools.cache
def _probe(cc: str, path: str) -> Toolchain:
    try:
        words = shlex.split(cc) or [next(filter(shutil.which, ("gcc", "clang", "cc")), "")]
    except ValueError as error:
        raise DeviceError(f"CC={cc!r} cannot be split into a command and its flags: {error}") from None
    # Our flags go before the user's, so that theirs win, but after the compiler in "ccache gcc".
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    program, chosen_flags = words[0], words[len(programs) :]
    if not program or not shutil.which(program):
        problem = f"CC names {program!r}, which was not found" if cc else "no C compiler was found"
        raise DeviceError(f"The CPU back end needs a C compiler, and {problem}. {_HOW_TO_INSTALL}")
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    output = ""
    for target in [[]] if any(flag.startswith(("-march=", "-mcpu=")) for flag in chosen_flags) else [[native], []]:
        command = (*programs, *_FLAGS, *target, *chosen_flags)
        try:
            ((status, output),) = _run([[*command, "-dM", "-E", "-xc", os.devnull]], PROBE_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired) as error:
            output = str(error)
            break
        macros = dict([*line.split(" ", 2)[1:], ""][:2] for line in output.splitlines() if line.startswith("#define"))
        if status == 0 and "__GNUC__" in macros:
            # GCC 12 carries a vector to a later iteration, past the stores in between that overlap only part of it.
            command += () if "__clang__" in macros else ("-fno-predictive-commoning",)
            has_avx512 = all(f"__AVX512{part}__" in macros for part in ("F", "BW", "DQ", "VL"))
            vector_bytes = (
                64 if has_avx512 else 32 if all(f"__{x}__" in macros for x in ("AVX2", "FMA", "F16C")) else 16
            )
            digest = hashlib.sha256(
                repr([command, sorted(macros.items()), sorted(_targeted(macros))]).encode()
            ).hexdigest()
            version = f"{programs[-1]} {macros['__VERSION__'].strip(chr(34))}"
            return Toolchain(command, version, vector_bytes, digest, _targeted(macros))
    raise DeviceError(
        f"{program!r} does not work as a GCC-compatible C compiler. {_HOW_TO_INSTALL}\n{output.strip()[:1000]}"
    )
