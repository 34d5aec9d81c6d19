"""Checks and times each file in a process of its own, so that a file which crashes, hangs or changes a global setting
costs only itself.

Importing both compilers and their first compiles take far longer than a small program does. So one server does that,
and forks for each file:

    python -m benchmarks  ->  server  ->  one process for each file and task
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.floor import Floor, floor_of_either_kind
from benchmarks.measure import Measurement, measure
from benchmarks.results import Row
from benchmarks.unseen.files import NotAProgram, load
from benchmarks.unseen.reference import ReferenceWithJitter
from tools.architectures import libraries

# Other people's programs may have graph breaks. These are allowed them, and the report says where there were any.
COMPILERS = ("inductor", "refcompiler", "inductor-graphs", "refcompiler-graphs")


@dataclass(frozen=True)
class Entry:
    """A row of the report."""

    group: str
    name: str
    path: Path
    training: bool
    contenders: tuple[str, ...]
    libraries: tuple[str, ...] = ()  # those of tools.architectures that the file imports


@dataclass(frozen=True)
class Settings:
    device: torch.device
    budget: float
    timeout: float
    caches: Path


@dataclass(frozen=True)
class Finding:
    """With no row, `note` says why the file could not be run."""

    row: Row | None
    note: str = ""


def run(entries: Sequence[Entry], settings: Settings) -> Iterator[Finding]:
    """One finding for each entry, in their order."""
    python = libraries.python_with({name for entry in entries for name in entry.libraries}) or sys.executable
    caches = {"REFCOMPILER_CACHE_DIR": "refcompiler", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    ours, theirs = multiprocessing.Pipe()
    server = subprocess.Popen(
        [python, "-c", f"import {__name__} as runner; runner.serve({theirs.fileno()})"],
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=sys.__stderr__,  # what a file prints must not mix with the report
        cwd=Path(__file__).parents[2],
        env=os.environ | {variable: str(settings.caches / name) for variable, name in caches.items()},
    )
    theirs.close()
    try:
        ours.send_bytes(pickle.dumps((entries, settings)))
        for _ in entries:
            yield ours.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError(f"the process that runs the files {_fate(server.wait())}") from None
    finally:
        ours.close()
        server.terminate()  # it ends the file that it is running
        server.wait()


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    entries, settings = pickle.loads(pipe.recv_bytes())
    threads = torch.get_num_threads()
    can_fork = settings.device.type == "cpu"  # an accelerator's runtime does not survive a fork
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        if can_fork:
            _warm_up(entries)
        context = multiprocessing.get_context("fork" if can_fork else "spawn")
        for entry in entries:
            pipe.send(_in_a_process(context, entry, settings, threads))
        os._exit(0)  # tearing PyTorch down takes a second


def _warm_up(entries: Sequence[Entry]) -> None:
    """It starts no pool of threads, neither PyTorch's nor Inductor's, since a fork would wait for those for ever."""
    torch.set_num_threads(1)
    libraries.load({name for entry in entries for name in entry.libraries})
    for name in {name for entry in entries for name in entry.contenders if name in COMPILERS}:
        from torch._inductor import config

        with config.patch(compile_threads=1):
            CONTENDERS[name].compile(lambda x: x.asinh())(torch.ones(100, requires_grad=True)).sum().backward()
    torch.compiler.reset()
    gc.freeze()  # collections would otherwise walk all of PyTorch, and copy each page that they touch


def _in_a_process(
    context: multiprocessing.context.BaseContext, entry: Entry, settings: Settings, threads: int
) -> Finding:
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_check_and_time, args=(sender, entry, settings, threads))
    process.start()
    sender.close()
    has_loaded = False
    try:
        while receiver.poll(settings.timeout):
            if finding := receiver.recv():
                return finding
            has_loaded = True
        fate = f"took over {settings.timeout:.0f} s"
    except EOFError:
        process.join()
        fate = _fate(process.exitcode)
    finally:
        process.kill()
        process.join()
        receiver.close()
    if not has_loaded:
        return Finding(None, f"its process {fate}")
    return Finding(Row({name: Measurement("crashed", f"the process {fate}") for name in entry.contenders}))


def _fate(status: int) -> str:
    return f"died: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"


def _check_and_time(sender: Connection, entry: Entry, settings: Settings, threads: int) -> None:
    """Sends None once the file has loaded and run in eager mode, and then the finding."""
    faulthandler.enable()
    torch.set_num_threads(threads)
    libraries.load(entry.libraries)
    try:
        workload = load(entry.path, settings.device, entry.training)
        reference = ReferenceWithJitter(workload)
    except (Exception, SystemExit) as error:
        return sender.send(Finding(None, _summary(error, entry.path)))
    sender.send(None)

    contenders = [CONTENDERS[name] for name in entry.contenders]
    contenders = [
        replace(each, compile=partial(each.compile, fullgraph=False)) if each.name in COMPILERS else each
        for each in contenders
    ]
    counters = torch._dynamo.utils.counters
    counters.clear()
    measurements = measure(workload, contenders, settings.budget, reference=reference)
    breaks = [reason.strip().partition("\n")[0] for reason in (*counters["graph_break"], *counters["unimplemented"])]
    floor: Floor | None = None
    with contextlib.suppress(RuntimeError, AssertionError):  # PyTorch cannot count the arithmetic of every model
        floor = floor_of_either_kind(workload)
    note = f"some of it runs in eager mode under every compiler: {'; '.join(dict.fromkeys(breaks))}" if breaks else ""
    sender.send(Finding(Row(measurements, floor=floor), note))


def _summary(error: BaseException, path: Path) -> str:
    if isinstance(error, NotAProgram):
        return str(error)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}{f' at line {lines[-1]}' if lines else ''}: {message}"
