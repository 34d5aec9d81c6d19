"""`python -m tools.architectures` tells a right model from each kind of fault, and goes on from its journal."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import refcompiler
from tools.architectures import catalogue, runner
from tools.architectures.__main__ import main
from tools.architectures.case import Case, Subject
from tools.architectures.check import STAGES, Outcome, check

ROOT = Path(__file__).parents[1]

# The runner forks, so it gets a process with no threads. Each of these back ends has a fault planted in it.
FAULTY_RUN = """
import os, sys
from pathlib import Path
import torch
from torch._dynamo import register_backend
from tools.architectures import runner
from tools.architectures.case import Case, Subject

def refuses(graph, inputs):
    raise ValueError("planted")

register_backend(refuses)
register_backend(lambda graph, inputs: os.abort(), "dies")

def subject():
    return Subject(torch.nn.Softmax(1), *({"input": torch.randn(rows, 4).requires_grad_()} for rows in (2, 3)))

runner.warm_up("aot_eager")
for backend in "refuses", "dies":
    list(runner.run([Case("torch", "Softmax", subject)], runner.Settings(backend), Path(sys.argv[1])))
"""


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return {"scores": (x + self.gate * x.sin()).softmax(-1)}


GATED = Case("torch", "Gated", lambda: Subject(Gated(), {"x": torch.randn(2, 4)}, {"x": torch.randn(3, 4)}))


def outcomes():
    return [finding.outcome for finding in check(GATED, "refcompiler")]


def plant(monkeypatch, op, decomposition):
    compile_fn = refcompiler.compile(options={"decompositions": {op: decomposition}})
    monkeypatch.setattr(refcompiler, "compile", compile_fn)


def test_a_right_model_is_right_in_each_stage():
    assert outcomes() == [Outcome.RIGHT] * 3


def test_a_fault_is_found_behind_a_gate_that_starts_at_zero(monkeypatch):
    plant(monkeypatch, torch.ops.aten.sin.default, torch.cos)
    assert outcomes() == [Outcome.WRONG] * 3


def test_a_fault_is_found_in_the_gradient_of_outputs_whose_sum_is_constant(monkeypatch):
    plant(monkeypatch, torch.ops.aten._softmax_backward_data.default, lambda g, y, dim, dtype: 0 * g)
    assert outcomes() == [Outcome.RIGHT, Outcome.RIGHT, Outcome.WRONG]


def test_a_table_that_a_model_makes_at_its_first_call_is_compiled_too(monkeypatch):
    def forward(self, x):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.arange(4.0).sin())
        return x * self.table + self.gate

    monkeypatch.setattr(Gated, "forward", forward)
    assert outcomes() == [Outcome.RIGHT] * 3
    torch.compiler.reset()
    plant(monkeypatch, torch.ops.aten.sin.default, torch.cos)
    assert outcomes() == [Outcome.WRONG] * 3


def test_a_model_that_is_left_to_eager_does_not_count_as_right(monkeypatch):
    monkeypatch.setattr(Gated, "forward", torch.compiler.disable(Gated.forward))
    assert outcomes() == [Outcome.UNCAPTURED] * 3


def test_an_error_and_a_death_are_failures_in_the_journal(tmp_path):
    journal = tmp_path / "journal"
    journal.write_text('{"case": "cut short by a ki')
    subprocess.run([sys.executable, "-c", FAULTY_RUN, journal], cwd=ROOT, check=True)
    for backend, detail in ("refuses", "planted"), ("dies", "the process died"):
        record = runner.read_journal(journal, backend)["torch/Softmax"]
        assert record.outcome is Outcome.FAILED and not record.ok
        assert detail in record.findings[0].detail


def test_a_resumed_run_repeats_only_what_has_not_passed(tmp_path, monkeypatch, capsys):
    passed, wrong, missing = cases = catalogue.matching(["torch.func"])[:3]
    journal, repeated = tmp_path / "journal", []

    def note(case, outcome):
        findings = [{"stage": stage, "outcome": outcome} for stage in STAGES]
        with journal.open("a") as file:
            print(
                json.dumps({"case": str(case), "backend": "refcompiler", "findings": findings, "seconds": 1}), file=file
            )

    def run(waiting, *settings):
        repeated.extend(waiting)
        note(missing, "right")
        return []

    note(passed, "right")
    note(wrong, "wrong")
    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr(runner, "warm_up", lambda backend: None)
    assert main(["--resume", "--journal", str(journal), "--only", *map(str, cases)]) == 1
    assert repeated == [wrong, missing]
    assert "| All | 3 | 2 | 0 | 0 | 0 | 0 | 1 |" in capsys.readouterr().out


def test_the_catalogue_has_150_architectures_and_a_dozen_transforms():
    assert len(catalogue.matching(["transformers", "timm", "diffusers"])) >= 150
    assert len(catalogue.matching(["torch.func"])) >= 12
    assert len(set(map(str, catalogue.CASES))) == len(catalogue.CASES)
    with pytest.raises(LookupError, match="no case matches 'Lama'"):
        catalogue.matching(["Lama"])
