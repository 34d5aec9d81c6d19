"""Runs each case in a process of its own, and keeps a journal from which a run goes on."""

import faulthandler
import gc
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from tools.architectures.case import Case, Subject
from tools.architectures.check import BASELINE, STAGES, Finding, Outcome, check


@dataclass(frozen=True)
class Record:
    case: str
    backend: str
    findings: tuple[Finding, ...]
    seconds: float

    @property
    def outcome(self) -> Outcome:
        return max((finding.outcome for finding in self.findings), key=list(Outcome).index)

    @property
    def ok(self) -> bool:
        return self.outcome in (Outcome.RIGHT, Outcome.UNCAPTURED, Outcome.UPSTREAM)

    def has_passed(self, stages: Sequence[str]) -> bool:
        return self.ok and set(stages) <= {finding.stage for finding in self.findings}


@dataclass(frozen=True)
class Settings:
    backend: str
    stages: Sequence[str] = STAGES
    timeout: float = 600  # in seconds, for one stage


def read_journal(path: Path, backend: str) -> dict[str, Record]:
    """The last record of each case under this back end. A line that a kill cut short is ignored."""
    records = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            entry = json.loads(line)
        except json.JSONDecodeError:
            continue
        findings = tuple(Finding(**found | {"outcome": Outcome(found["outcome"])}) for found in entry["findings"])
        if entry["backend"] == backend:
            records[entry["case"]] = Record(**entry | {"findings": findings})
    return records


def run(cases: Sequence[Case], settings: Settings, journal: Path) -> Iterator[Record]:
    """Yields each case's record, once it is in the journal."""
    journal.parent.mkdir(parents=True, exist_ok=True)
    for case in cases:
        start = time.monotonic()
        findings = _in_a_process(case, settings)
        if any(finding.outcome is Outcome.FAILED for finding in findings):
            findings = _blame(findings, _in_a_process(case, replace(settings, backend=BASELINE)))
        record = Record(str(case), settings.backend, tuple(findings), round(time.monotonic() - start, 1))
        with journal.open("a") as file:
            # The line break comes first, so that it also ends a line that was cut short.
            file.write("\n" + json.dumps(asdict(record)))
        yield record


def warm_up(backend: str) -> None:
    """Makes the imports of a first compile, which take longer than most checks, once for all the forks."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork

    def subject() -> Subject:
        return Subject(torch.nn.LayerNorm(4), {"input": torch.randn(2, 4)}, {"input": torch.randn(3, 4)})

    list(check(Case("torch", "LayerNorm", subject), backend))
    torch.compiler.reset()
    gc.freeze()  # collections would otherwise walk all of PyTorch, and copy each page that they touch


def _blame(findings: list[Finding], baseline: list[Finding]) -> list[Finding]:
    """A failure is PyTorch's if its own tracing raises the same error. A wrong value is never excused."""
    return [
        replace(ours, outcome=Outcome.UPSTREAM)
        if ours.outcome is theirs.outcome is Outcome.FAILED and _error_type(ours) == _error_type(theirs)
        else ours
        for ours, theirs in zip(findings, baseline, strict=True)
    ]


def _error_type(finding: Finding) -> str:
    return finding.detail.partition(":")[0]


def _in_a_process(case: Case, settings: Settings) -> list[Finding]:
    """A finding for each stage. If the process dies or hangs, the stages that are left have failed."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    findings: list[Finding] = []
    fate = f"a stage took over {settings.timeout:.0f} s"
    with tempfile.TemporaryFile("w+", errors="replace") as log, receiver:
        process = context.Process(target=_serve, args=(case, settings, sender, log.fileno()))
        process.start()
        sender.close()
        try:
            while len(findings) < len(settings.stages) and receiver.poll(settings.timeout):
                findings.append(receiver.recv())
        except EOFError:
            process.join()
            code = process.exitcode or 0
            fate = f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
        finally:
            process.kill()
            process.join()
        log.seek(0)
        printed = log.read()
    return findings + [Finding(stage, Outcome.FAILED, fate, printed) for stage in settings.stages[len(findings) :]]


def _serve(case: Case, settings: Settings, sender: Connection, log: int) -> None:
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable(2)
    for finding in check(case, settings.backend, settings.stages):
        sender.send(finding)
