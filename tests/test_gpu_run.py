"""What lets `make gpu` deliver in a short time: saved outcomes, resumed runs, and timing that waits for no compile."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import cli, turns
from benchmarks.cases import CASES
from benchmarks.results import Row
from benchmarks.runner import Runner
from refcompiler.conformance import command
from tools import gpu, journal

ROOT = Path(__file__).parents[1]
TESTS = """
import os, pathlib
def test_passes(): pathlib.Path("runs").open("a").write("x")
def test_fails(): assert 1 + 1 == 3
def test_is_killed_once():
    if not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os._exit(9)
"""


def test_a_killed_run_keeps_its_tracebacks_and_the_next_goes_on(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tools.journal", "--journal=journal"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for outcomes, extra in ((["passed", "failed"], []), (["passed", "failed", "passed"], ["-p", "xdist", "-n", "1"])):
        subprocess.run([*command, *extra], cwd=tmp_path, env=environment, capture_output=True)
        entries = list(journal.read(tmp_path / "journal").values())
        assert [entry["outcome"] for entry in entries] == outcomes and "assert 1 + 1 == 3" in entries[1]["text"]
    assert (tmp_path / "runs").read_text() == "x"


def test_a_resumed_benchmark_runs_only_what_is_missing(tmp_path, monkeypatch):
    ran, path = [], tmp_path / "results.json"
    monkeypatch.setattr(Runner, "run", lambda self, case, *rest: ran.append(case.name) or Row())
    for words in (["-kbert"], ["-kamp_train"]):
        assert cli.main(["--suite", "gpu", *words, "--json", str(path), "--resume"]) == 0
    (group,) = json.loads(path.read_text())["groups"].values()
    assert ran == list(group) == ["bert_amp_train", "resnet50_amp_train", "llama_amp_train", "whisper_amp_train"]


def test_the_conformance_stage_is_a_command_that_judges_by_float64_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "run", lambda folder, seconds, module, name, *words: list(map(str, words)))
    command.add_arguments(parser := argparse.ArgumentParser())
    given = parser.parse_args(gpu.run_stage(gpu.STAGES["conformance"], tmp_path, 1, "xpu", tmp_path))
    assert (given.device, given.reference, given.resume, given.json.parent) == ("xpu", "cpu64", True, tmp_path)


def test_a_turn_pauses_the_others_and_waits_for_none(tmp_path, monkeypatch):
    monkeypatch.setenv(turns.VARIABLE, str(tmp_path))
    code = f"import runpy; own = runpy.run_path({turns.__file__!r})['Turns'](); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with turns.Turns().alone():
            assert os.WSTOPSIG(os.waitpid(other.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
        other.communicate(b"\n", timeout=60)
    assert other.returncode == 0


def test_the_smoke_test_comes_first_and_then_the_three_steps():
    smoke, steps, *_ = gpu.STAGES.values()
    assert smoke.tests == ("tests/test_smoke.py",)
    timed = [name for name, case in CASES.items() if case.suite == steps.suite and any(w in name for w in steps.words)]
    assert timed == ["resnet50_amp_train", "bert_amp_train", "llama_amp_train"]


@pytest.mark.parametrize(
    ("outcomes", "is_well"), [(["passed", "skipped"], True), (["passed", "failed"], False), (["skipped"], False)]
)
def test_the_smoke_test_passes_only_if_something_ran_and_nothing_failed(outcomes, is_well, tmp_path):
    entries = [{"test": f"tests/test_smoke.py::{k}", "outcome": each, "text": ""} for k, each in enumerate(outcomes)]
    (tmp_path / "tests.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    assert gpu.smoke_verdict(tmp_path, status=0)[0] == is_well
