"""Records the kernel launches of compiled programs, and repeats them in a C program of their own.

Outside Python a kernel can be built with sanitizers or for another processor, and each of its buffers can be an
allocation of exactly its size. The evaluator says what the results must be.
"""

import contextlib
import functools
import io
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import refcompiler
from refcompiler.backends.c import library, toolchain
from refcompiler.backends.c.configure import Machine
from refcompiler.backends.c.emit import emit
from refcompiler.backends.c.launch import scalar_codes
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.cpu import Cpu
from refcompiler.backends.device import BuildOptions, Capabilities, Device, KernelSource, Launcher
from refcompiler.ir import index as ix
from refcompiler.ir.evaluate import evaluate_kernel
from refcompiler.ir.kernel import Kernel

RECORDER = {"device": "recorder", "emulate": True}  # the keywords with which a program's launches are recorded
_RUNS = 4  # of each launch, in standalone.c


@dataclass(frozen=True)
class Launch:
    label: str
    kernel: Kernel
    scalars: tuple[Any, ...]
    before: list[torch.Tensor]
    after: list[torch.Tensor]
    fault: int


@dataclass(frozen=True)
class Build:
    """A way to build and run C."""

    cc: str
    flags: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()

    @functools.cached_property
    def toolchain(self) -> toolchain.Toolchain:
        with mock.patch.dict(os.environ, CC=self.cc):
            return toolchain.find()

    @functools.cached_property
    def missing(self) -> str | None:
        """What this machine lacks for it, if anything."""
        for program in (shlex.split(self.cc)[0], *self.emulator[:1]):
            if not shutil.which(program):
                return program
        try:
            with self.program("int main(void) { return 0; }") as command:
                subprocess.run(command, check=True, capture_output=True)
        except (RuntimeError, subprocess.CalledProcessError):
            return f"the libraries for `{shlex.join([*shlex.split(self.cc), *self.flags[:1]])}`"
        is_native = self.emulator or self.toolchain.vector_bytes <= Build("cc").toolchain.vector_bytes
        return None if is_native else f"a processor with {8 * self.toolchain.vector_bytes}-bit vectors"

    @contextlib.contextmanager
    def program(self, text: str) -> Iterator[list[str]]:
        """The command that runs it."""
        with tempfile.TemporaryDirectory() as folder:
            source, binary = Path(folder, "kernels.c"), Path(folder, "kernels")
            source.write_text(text)
            command = [*self.toolchain.command, *self.flags, source, "-o", binary, "-lm"]
            built = subprocess.run(command, capture_output=True, text=True)
            if built.returncode:
                raise RuntimeError(f"{self.cc} failed:\n{built.stderr[:4000]}")
            yield [*self.emulator, str(binary)]


class _Recorder(Cpu):
    """Gets the kernels that the CPU would, and runs them in the evaluator."""

    name, emulated = RECORDER["device"], True

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return replace(super().capabilities, batches=False)

    def __init__(self, label: str) -> None:
        self.label, self.kernels, self.launches = label, list[Kernel](), list[Launch]()

    def emulator(self) -> Device:
        return self

    def emit(self, name: str, kernel: Kernel) -> KernelSource:
        self.kernels.append(kernel)
        return KernelSource(name, str(kernel), {"number": len(self.kernels) - 1})

    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]:
        return [functools.partial(self._launch, self.kernels[source.settings["number"]]) for source in sources]

    def _launch(self, kernel: Kernel, *args: Any) -> int:
        scalars = args[len(kernel.buffers) :]
        values = dict(zip(kernel.scalars, scalars, strict=True))
        memory = [
            x.detach().as_strided([ix.evaluate(buffer.shape[0], values.__getitem__) if x.numel() else 0], [1])
            for buffer, x in zip(kernel.buffers, args, strict=False)
        ]
        before = [x.clone() for x in memory]
        fault = evaluate_kernel(kernel, *args)
        self.launches.append(Launch(self.label, kernel, scalars, before, [x.clone() for x in memory], fault))
        return fault


def record(label: str, program: Callable[[], object], build: Build) -> list[Launch]:
    """Calls `program`, which compiles with `RECORDER`. Of the build, only the width of its vectors matters."""
    refcompiler.register_device(recorder := _Recorder(label))
    with mock.patch.dict(os.environ, CC=build.cc):
        program()
    return recorder.launches


def problems(launches: Sequence[Launch], build: Build) -> Iterator[str]:
    """A message for each launch that is stopped, or that differs from the evaluator's."""
    if not launches:
        return
    numbers = {kernel: k for k, kernel in enumerate(dict.fromkeys(launch.kernel for launch in launches))}
    with build.program(_source(list(numbers), build.toolchain.vector_bytes)) as command:
        while launches:
            request = struct.pack("q", len(launches)) + b"".join(_pack(x, numbers[x.kernel]) for x in launches)
            # Leak checking needs ptrace, which containers often forbid.
            environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
            process = subprocess.run(command, input=request, capture_output=True, env=environment)
            answers = io.BytesIO(process.stdout)
            while launches:
                launch, *launches = launches
                try:
                    differences = [_difference(launch, answers) for _ in range(_RUNS)]
                except EOFError:
                    report = process.stderr.decode(errors="replace")[:3000]
                    yield f"{launch.label}: stopped with status {process.returncode}\n{launch.kernel}\n{report}"
                    break
                if difference := next(filter(None, differences), None):
                    yield f"{launch.label}: differs from the evaluator\n{launch.kernel}\n{difference}"


def _source(kernels: Sequence[Kernel], vector_bytes: int) -> str:
    # Private arrays go on the heap, where their end is watched, and the least work is shared among threads.
    with mock.patch.dict(vars(TUNING), largest_stack=0, grain=1):
        sources = [emit(f"kernel{k}", kernel, Machine(vector_bytes)) for k, kernel in enumerate(kernels)]
    table = f"static i32 (*const kernels[])(const i64 *) = {{{', '.join(source.name for source in sources)}}};"
    main = Path(__file__).with_suffix(".c").read_text()
    return "\n".join([library.translation_unit(sources), library.header("threads.h"), table, main])


def _pack(launch: Launch, number: int) -> bytes:
    kernel = launch.kernel
    parts = [struct.pack("3q", number, len(kernel.buffers), len(kernel.scalars))]
    for buffer, x in zip(kernel.buffers, launch.before, strict=True):
        parts += [struct.pack("2q", x.nbytes, buffer in kernel.written), x.view(torch.uint8).numpy().tobytes()]
    return b"".join([*parts, struct.pack(scalar_codes(kernel.scalars), *launch.scalars)])


def _difference(launch: Launch, answers: io.BytesIO) -> str | None:
    def read(like: torch.Tensor) -> torch.Tensor:
        found = torch.empty_like(like)
        if answers.readinto(found.view(torch.uint8).numpy()) < like.nbytes:
            raise EOFError
        return found

    fault, kernel = int(read(torch.tensor([0]))), launch.kernel
    results = [(b, read(x), x) for b, x in zip(kernel.buffers, launch.after, strict=True) if b in kernel.written]
    if fault or launch.fault:  # after a fault, values mean nothing
        return None if fault == launch.fault else f"it reports the faults {fault}, and not {launch.fault}"
    for buffer, got, want in results:
        if want.dtype == torch.bool:  # bytes that the kernel leaves alone may hold anything
            got, want = got.view(torch.uint8) != 0, want.view(torch.uint8) != 0
        tolerance = {"rtol": 1e-4, "atol": 1e-3} if want.dtype in (torch.float32, torch.float64) else {}
        try:
            torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
        except AssertionError as error:
            return f"{buffer.name}: {error}"
    return None
