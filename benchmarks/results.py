"""All that a run measured, as a value that goes to JSON, comes back, and merges with other runs."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.contenders import CONTENDERS, Task
from benchmarks.floor import Floor
from benchmarks.growth import Growth
from benchmarks.launches import Traffic
from benchmarks.measure import Measurement

# What a compiler finds on disk: nothing, only what it builds once for all programs, or this very workload.
COLD, SET_UP, WARM = "cold", "set-up", "warm"


@dataclass
class Row:
    """One workload. `starts` has the seconds to a first result in a new process, under keys like "inductor, cold"."""

    measurements: dict[str, Measurement] = field(default_factory=dict)
    starts: dict[str, float] = field(default_factory=dict)
    floor: Floor | None = None

    def seconds(self, name: str) -> float | None:
        return self.measurements.get(name, Measurement()).median

    def device_seconds(self, name: str) -> float | None:
        return self.measurements.get(name, Measurement()).device_seconds

    def peak_bytes(self, name: str) -> int | None:
        measurement = self.measurements.get(name, Measurement())
        return measurement.peak_bytes if measurement.status == "ok" else None

    def speedup(self, name: str, rival: str) -> float | None:
        return ratio(self.seconds(rival), self.seconds(name))

    def head_start(self, state: str) -> float | None:
        """How many times sooner than Inductor's our first result comes. We have no set-up to be spared."""
        ours = self.starts.get(f"refcompiler, {WARM if state == WARM else COLD}")
        return ratio(self.starts.get(f"inductor, {state}"), ours)

    def memory_saving(self) -> float | None:
        return ratio(self.peak_bytes("inductor"), self.peak_bytes("refcompiler"))


@dataclass
class Results:
    facts: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    groups: dict[str, dict[str, Row]] = field(default_factory=dict)
    traffic: dict[str, dict[str, Traffic]] = field(default_factory=dict)  # by workload, then by compiler
    growth: list[Growth] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)  # the suites whose process failed
    not_run: dict[str, str] = field(default_factory=dict)  # the files that do not load or run in eager mode, with why
    notes: dict[str, str] = field(default_factory=dict)  # on some of the workloads

    def rows(self, groups: Iterable[str] | None = None) -> dict[str, Row]:
        """A group is a Task, or has programs from files. By default they all count."""
        groups = dict.fromkeys([*Task, *self.groups]) if groups is None else groups
        return {name: row for group in groups for name, row in self.groups.get(group, {}).items()}

    def add(self, group: str, name: str, row: Row) -> None:
        """Run times are comparable only side by side, so a workload's replace all its earlier ones."""
        rows = self.groups.setdefault(group, {})
        rows[name] = Row(row.measurements, rows.get(name, row).starts | row.starts, row.floor)

    @property
    def ok(self) -> bool:
        measurements = (item for row in self.rows().values() for item in row.measurements.items())
        if self.unfinished or (self.not_run and not self.rows()):
            return False
        return all(each.status == "ok" for name, each in measurements if CONTENDERS[name].ours)

    def add_facts(self, facts: Mapping[str, str]) -> None:
        """Where runs differ in a fact, every version of it is shown."""
        for name, text in facts.items():
            versions = [*self.facts.get(name, text).split(" | "), *text.split(" | ")]
            self.facts[name] = " | ".join(dict.fromkeys(versions))

    def write(self, path: Path) -> None:
        data = {"ok": self.ok, "time_unit": "seconds", **asdict(self)}
        for group, rows in self.groups.items():
            for workload, row in rows.items():
                for name, each in data["groups"][group][workload]["measurements"].items():
                    each["median"] = row.seconds(name)
        (unfinished := path.with_name(f"{path.name}.part")).write_text(json.dumps(data, indent=1) + "\n")
        unfinished.replace(path)

    def load(self, path: Path) -> None:
        data = json.loads(path.read_text())
        self.add_facts(data["facts"])
        self.weights |= data["weights"]
        self.notes |= data.get("notes", {})
        self.not_run |= data.get("not_run", {})
        for group, rows in data["groups"].items():
            for workload, row in rows.items():
                measurements = {
                    name: Measurement(**{key: value for key, value in each.items() if key != "median"})
                    for name, each in row["measurements"].items()
                }
                self.add(group, workload, Row(measurements, row["starts"], row["floor"] and Floor(**row["floor"])))
        for workload, plans in data["traffic"].items():
            self.traffic.setdefault(workload, {}).update({name: Traffic(**each) for name, each in plans.items()})
        self.growth = [Growth(**each) for each in data["growth"]] or self.growth
        redone = [suite for suite in ("traffic", "growth") if data[suite]]
        self.unfinished = [suite for suite in self.unfinished if suite not in redone] + data["unfinished"]


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None
