"""Arranges the processes and compile caches for one workload, so that each compile serves every figure that it can.

    refcompiler, cold -> refcompiler, warm -> Inductor, set-up -> Inductor, cold -> Inductor, warm

Each start is a new process, and leaves its cache to the next. The last one stays on to time all the contenders.
"""

import os
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import turns, worker
from benchmarks.cases import Case
from benchmarks.measure import Measurement
from benchmarks.results import COLD, SET_UP, WARM, Row
from benchmarks.tables import duration


@dataclass
class Runner:
    """`root` has a folder of caches for each workload, and one with Inductor's one-time set-up."""

    root: Path
    device: torch.device
    random_weights: bool
    budget: float
    weights: dict[str, str] = field(default_factory=dict)
    jobs: int = 1  # how many workloads are being prepared at once

    def run(self, case: Case, names: Sequence[str], states: Collection[str]) -> Row:
        """`states` are those of the caches from which a first result is wanted."""
        folder, row = self.root / case.name, Row()
        for stale in ("refcompiler", "temporary"):
            shutil.rmtree(folder / stale, ignore_errors=True)
        environment = _environment(folder)
        starts = self._starts(folder, names, states)
        for number, (name, state) in enumerate(starts, start=1):
            if name == "inductor" and state in (COLD, SET_UP):
                shutil.rmtree(folder / "inductor", ignore_errors=True)
                environment = _environment(folder)
                if state == SET_UP:
                    shutil.copytree(self._set_up() / "inductor", folder / "inductor")
            if self.jobs > 1:
                threads = max((os.cpu_count() or 1) // self.jobs, 1)
                environment |= {turns.VARIABLE: self.root / "turns", "TORCHINDUCTOR_COMPILE_THREADS": threads}
            elif name == "inductor" and state in (SET_UP, None):
                environment["TMPDIR"] = self._set_up() / "temporary"
            # Triton has a cache of its own, which one compiler must not warm for the other where starts are timed.
            is_kept = name == "inductor" or self.jobs > 1
            environment["TRITON_CACHE_DIR"] = folder / ("inductor/triton" if is_kept else "temporary/triton")
            order = [name, *(other for other in names if other != name)]
            budget = self.budget if number == len(starts) else None
            told = worker.launch(
                worker.run_case, case.name, self.device, self.random_weights, order, budget, environment=environment
            )
            if self.jobs > 1 and told["status"]:
                turns.resume_all(self.root / "turns")
            if state and name in told:
                row.starts[f"{name}, {state}"] = told[name]
                print(f"    {name}, {state}: {duration(told[name])}", file=sys.stderr)
        # Precompiled headers take hundreds of megabytes.
        shutil.rmtree(folder / "temporary")
        self.weights |= told.get("weights", {})
        lost = Measurement("crashed", f"the process ended with status {told['status']}")
        row.measurements = {name: told.get("measurements", {}).get(name, lost) for name in names}
        row.floor = told.get("floor")
        return row

    def _starts(self, folder: Path, names: Sequence[str], states: Collection[str]) -> list[tuple[str, str | None]]:
        """Who compiles first in each process, and from what. None is a cache in no known state."""
        if self.jobs > 1:
            return [(names[0], None)]
        starts: list[tuple[str, str | None]] = []
        warm = [WARM] if WARM in states else []
        if "refcompiler" in names and states:
            starts += [("refcompiler", state) for state in (COLD, *warm)]
        if "inductor" in names:
            filling = [state for state in (SET_UP, COLD) if state in states]
            cheapest = None if (folder / "inductor").exists() else SET_UP
            starts += [("inductor", state) for state in (*(filling or [cheapest]), *warm)]
        return starts or [(names[0], None)]

    def _set_up(self) -> Path:
        folder = self.root / "set-up"
        if not (folder / "done").exists():
            (folder / "inductor").mkdir(parents=True, exist_ok=True)
            if not worker.launch(worker.set_up_inductor, self.device, environment=_environment(folder))["status"]:
                (folder / "done").touch()
        return folder


def _environment(folder: Path) -> dict[str, object]:
    (folder / "temporary").mkdir(parents=True, exist_ok=True)
    return {
        "REFCOMPILER_CACHE_DIR": folder / "refcompiler",
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "TRITON_CACHE_DIR": folder / "inductor/triton",
        # Inductor keeps its precompiled headers under here, wherever its cache is.
        "TMPDIR": folder / "temporary",
    }
