"""Float64 on the CPU finds the faults that a device's eager mode shares, says whose they are, and invents none."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from refcompiler.conformance import Case, Outcome, Result, Target, command, cpu64, report, run_case
from refcompiler.conformance.observe import observe
from refcompiler.conformance.records import HOST, Program
from tests.conformance.test_conformance import SIN, run_command, spoiling

EXAMPLES = Path(__file__).parents[2] / "examples"


def share(fn, *args, spoil=lambda y: y):
    """Of its bound, that eager's result takes after `spoil`."""
    program = Program(fn, args)
    seen = observe(program, fn, HOST)
    return cpu64.reference_for(program, seen).judge("output 0", spoil(seen["output 0"])).share


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 3e-5), (torch.float16, 0.02), (torch.bfloat16, 0.15)]
)
def test_the_bound_follows_from_the_dtype(dtype, error):
    x = torch.linspace(0.1, 1.9, 50).to(dtype)
    assert share(torch.exp, x) < 0.3 and share(torch.exp, x, spoil=lambda y: y * (1 + error)) > 1


def test_a_result_that_cancels_may_lose_what_its_terms_explain_and_no_more():
    terms = torch.tensor([1000.1, 0.001, -1000.1])
    assert share(torch.sum, terms) < 1 < share(torch.sum, terms, spoil=lambda y: y + 0.1)


def test_terms_that_a_program_makes_itself_may_cancel_too():
    def cancelling():
        return torch.tensor([0.3635819, -0.4891775, 0.1365995, -0.0106411]).sum()

    assert share(cancelling, spoil=lambda y: y + 3e-8) < 1 < share(cancelling, spoil=lambda y: y + 1e-5)


def test_an_index_is_exact_unless_there_is_a_tie():
    rows = torch.tensor([[0.5, 0.5, 0.1], [0.5, 0.4, 0.1]])

    def share_of(indices):
        return share(lambda x: x.argmax(1), rows, spoil=lambda _: torch.tensor(indices))

    assert share_of([0, 0]) == share_of([1, 0]) == 0 and share_of([0, 1]) > 1


def test_an_infinity_is_right_only_where_the_dtype_overflows_and_a_nan_only_for_a_nan():
    x = torch.tensor([0.5, 12.5], dtype=torch.float16)
    assert share(torch.exp, x) < 1 < share(torch.exp, x, spoil=lambda y: y.flip(0))
    assert share(torch.log, -x) == 0 and share(torch.exp, x, spoil=lambda y: y * torch.nan) > 1


@pytest.mark.parametrize(
    ("case", "outcome", "is_judged"),
    [
        (SIN, Outcome.LIBRARY, True),
        (Case("opinfo", "ones", "float32"), Outcome.LIBRARY, True),
        (Case("gradients", "tanh", "float32"), Outcome.INEXACT, True),  # 1 - y * y cancels, on every device
        (Case("opinfo", "rand_like", "float32"), Outcome.LIBRARY, False),
        (Case("opinfo", "linalg.qr", "float32"), Outcome.LIBRARY, False),
    ],
    ids=str,
)
def test_a_faithful_back_end_has_no_fault(case, outcome, is_judged):
    result = run_case(case, Target(backend="eager", reference="cpu64", samples=1))
    assert (result.outcome, bool(result.errors), result.ok) == (outcome, is_judged, True), result


def test_a_compiler_that_alone_is_off_is_blamed_even_within_the_tolerance_against_eager():
    target = Target(backend=spoiling(lambda y: y + 8e-6))
    case = Case("opinfo", "sigmoid", "float32")
    result = run_case(case, replace(target, reference="cpu64"))
    assert result.outcome == Outcome.WRONG and result.errors["eager"] < 1 < result.errors["compiled"], result
    assert run_case(case, target).ok


# The example gives PyTorch a device type for good, so this runs in a process of its own.
FAULTY_DEVICE = """
import json, sys
sys.modules["expecttest"] = None  # as on a machine that does not have it
import torch, simulated_accelerator, simulated_device
from refcompiler.conformance import Case, Target, run_case

def keep_11_bits_of_the_operand(op):
    def kernel(x, *args):
        return simulated_accelerator._run(op, x.half().to(x.dtype), *args)

    library.impl(op, torch.compiler.disable(kernel), "PrivateUse1", allow_override=True)

library = torch.library.Library("aten", "IMPL")
keep_11_bits_of_the_operand(torch.ops.aten.cholesky_inverse.default)
keep_11_bits_of_the_operand(torch.ops.aten.mm.default)
found = {}
for op in ("cholesky_inverse", "mm", "zeros"):
    for reference in ("eager", "cpu64"):
        target = Target("sim", samples=2, reference=reference)
        found[f"{op}, {reference}"] = run_case(Case("opinfo", op, "float32"), target).outcome
print(json.dumps(found))
"""


def test_faults_in_a_devices_eager_kernels_are_found_and_put_down_to_them():
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES)}
    process = subprocess.run([sys.executable, "-c", FAULTY_DEVICE], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {
        "cholesky_inverse, eager": "library",  # compiled code calls the faulty kernel too, and so passes
        "cholesky_inverse, cpu64": "both wrong",
        "mm, eager": "generated",  # it passes for being nearer to float64 than eager is
        "mm, cpu64": "eager wrong",
        "zeros, eager": "generated",
        "zeros, cpu64": "generated",
    }


def test_devices_stand_side_by_side_even_if_they_have_one_name(tmp_path):
    runs = {
        "a": Result(SIN, "gpu", Outcome.GENERATED, errors={"compiled": 0.031, "eager": 0.02}),
        "b": Result(SIN, "gpu", Outcome.EAGER_WRONG, "its sine", errors={"compiled": 0.031, "eager": float("inf")}),
    }
    for name, result in runs.items():
        report.save([result], tmp_path / name)
    assert run_command("--load", tmp_path / "a", tmp_path / "b", "--table", tmp_path / "table") == 1
    lines = [" ".join(line.split()) for line in (tmp_path / "table").read_text().splitlines()]
    assert f"| op | float32, gpu ({tmp_path / 'a'}) | float32, gpu ({tmp_path / 'b'}) |" in lines
    assert "| `sin` | generated 0.031 / 0.02 | eager wrong 0.031 / inf |" in lines


def test_a_resumed_run_takes_only_the_cases_that_are_missing(tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr(command, "run_case", lambda c, t: ran.append(c.op) or Result(c, str(t), Outcome.LIBRARY))
    words = ["--reference", "cpu64", "--suite", "opinfo", "-j", 0, "--json", tmp_path / "results", "--resume", "--op"]
    assert run_command(*words, "sin") == run_command(*words, "sin", "cos") == 0
    assert ran == ["sin", "cos"] and len(report.load(tmp_path / "results")) == 2
