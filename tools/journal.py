"""A pytest plug-in that writes each outcome to a file as it arrives, and leaves out the tests that the file has.

So a run that is killed loses no traceback, and the next goes on from there:  pytest -p tools.journal --journal FILE
"""

import json
from pathlib import Path
from typing import Any

import pytest


def read(path: Path) -> dict[str, dict[str, str]]:
    """Each test's last outcome and traceback, by its id. A line that a kill cut short is ignored."""
    lines = path.read_text().splitlines() if path.exists() else []
    entries = (json.loads(line) for line in lines if line.endswith('"}'))
    return {entry["test"]: entry for entry in entries}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True, help="the file of outcomes")


def pytest_configure(config: pytest.Config) -> None:
    path, worker = config.getoption("journal"), getattr(config, "workerinput", None)
    config.pluginmanager.register(_Journal(path, None if worker is None else worker["finished"]))


class _Journal:
    def __init__(self, path: Path, told: list[str] | None) -> None:
        """xdist's workers must all collect the same tests, so they are told which are finished, and write nothing."""
        self.path, self.writes = path, told is None
        self.finished = set(read(path) if told is None else told)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["finished"] = sorted(self.finished)

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self.finished])
        items[:] = [item for item in items if item.nodeid not in self.finished]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.writes and (report.when == "call" or not report.passed):
            entry = {"test": report.nodeid, "outcome": report.outcome, "text": report.longreprtext * report.failed}
            with self.path.open("a") as file:
                file.write(json.dumps(entry) + "\n")
