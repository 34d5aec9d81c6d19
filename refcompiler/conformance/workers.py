"""Run cases in worker processes, so that one that dies or hangs costs only itself."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from refcompiler.conformance.check import BASELINE, run_case
from refcompiler.conformance.records import Case, Outcome, Result, Target


@dataclass(frozen=True)
class Job:
    case: Case
    death: Result | None = None  # set on the second run, under the baseline, of a case that took its worker down


def run_cases(cases: Iterable[Case], target: Target, jobs: int = 1, timeout: float = 300) -> Iterator[Result]:
    """Yield each case's result as it arrives. `timeout` is in seconds, for one case."""
    # A forked worker starts with everything imported, but an accelerator's runtime does not survive a fork.
    fork = "fork" in multiprocessing.get_all_start_methods() and not torch.accelerator.is_available()
    context = multiprocessing.get_context("fork" if fork else "spawn")
    if fork:
        run_case(Case("autocast", "linear", "bfloat16"), Target(backend=BASELINE))  # tracing's own lazy imports
    waiting = deque(Job(case) for case in cases)
    idle: list[Worker] = []
    busy: dict[Worker, Job] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                worker = idle.pop() if idle else Worker(context, target)
                job = busy[worker] = waiting.popleft()
                worker.start(job, timeout)
            wait([worker.pipe for worker in busy], min(worker.deadline for worker in busy) - time.monotonic())
            for worker in [worker for worker in busy if worker.pipe.poll() or worker.deadline <= time.monotonic()]:
                job, answer, log = busy.pop(worker), worker.answer(), worker.log.read_text(errors="replace")
                if isinstance(answer, Result) and answer.ok:
                    idle.append(worker)
                else:
                    worker.stop()  # a faulty kernel may have damaged its memory or its device context
                if job.death:
                    yield job.death if isinstance(answer, Result) else replace(job.death, outcome=Outcome.UPSTREAM)
                elif isinstance(answer, Result):
                    yield answer
                else:
                    death = Result(job.case, str(target), Outcome.CRASHED, answer, traceback=log)
                    waiting.appendleft(Job(job.case, death))
    finally:
        for worker in (*idle, *busy):
            worker.stop()


class Worker:
    """A process that runs one case after another."""

    def __init__(self, context: Any, target: Target) -> None:
        self.pipe, far_end = context.Pipe()
        self.folder = tempfile.TemporaryDirectory(prefix="refcompiler-conformance-")
        self.log = Path(self.folder.name, "stderr")  # the worker's, during its current case
        self.process = context.Process(target=_serve, args=(far_end, self.pipe, self.log, target), daemon=True)
        self.process.start()
        far_end.close()
        self.deadline = 0.0

    def start(self, job: Job, timeout: float) -> None:
        self.log.write_text("")
        self.pipe.send(job)
        self.deadline = time.monotonic() + timeout

    def answer(self) -> Result | str:
        """The result, or what became of the process."""
        if not self.pipe.poll():
            return "the process hung"
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode
            return f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        self.folder.cleanup()


def _serve(pipe: Connection, parents_end: Connection, log: Path, target: Target) -> None:
    parents_end.close()  # or this process would never see its parent go
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    faulthandler.enable(2)
    torch.set_num_threads(1)
    for module in target.imports:
        importlib.import_module(module)
    gc.freeze()  # collections would otherwise walk all of PyTorch, and copy each page that they touch
    while True:
        try:
            job = pipe.recv()
        except (EOFError, ConnectionError):
            return
        try:
            pipe.send(run_case(job.case, replace(target, backend=BASELINE) if job.death else target))
        except Exception as error:
            cause = f"the suite could not run the case: {error!r}"
            pipe.send(Result(job.case, str(target), Outcome.CRASHED, cause, traceback=traceback.format_exc()))
