"""The conformance suite catches what it should, and a seeded sample of it passes on every device that we can run."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from refcompiler.conformance import Case, Outcome, Result, Target, command, list_cases, report, run_case, run_cases
from refcompiler.conformance.compare import differences
from refcompiler.conformance.observe import copy_arguments
from refcompiler.conformance.records import HOST, Program
from tests.harness import IS_TORCH_2_11

SIN = Case("opinfo", "sin", "float32")
COS = Case("opinfo", "cos", "float32")


def spoiling(spoil):
    """A back end that passes each output through `spoil`."""
    return lambda graph, inputs: lambda *args: [spoil(output) for output in graph(*args)]


def run_command(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([str(word) for word in words]))


@pytest.mark.parametrize(
    ("case", "spoil", "cause"),
    [
        (SIN, lambda t: t * 1.0001, "output 0 values"),
        (SIN, lambda t: t.double(), "output 0 dtype"),
        (SIN, lambda t: t[None], "output 0 shape"),
        (Case("strided", "sin", "float32"), lambda t: t.contiguous(), "output 0 strides"),
        (Case("gradients", "sin", "float32"), lambda t: t + (t - t.detach()), "gradient 0 values"),
        (Case("aliasing", "views_of_an_intermediate"), lambda t: t.clone(), "storage"),
        (Case("opinfo", "rand_like", "float32"), torch.randn_like, "output 0 values"),
        (Case("autocast", "softmax", "bfloat16"), lambda t: t * 1.1, "output 0 values"),
    ],
)
def test_a_wrong_back_end_is_caught(case, spoil, cause):
    result = run_case(case, Target(backend=spoiling(spoil)))
    assert result.outcome == Outcome.WRONG and cause in result.cause, result


def test_an_overwritten_output_is_caught():
    buffer = torch.empty(6, 8)
    assert not run_case(Case("graph_trees", "outputs_held"), Target(backend=spoiling(buffer.copy_))).ok


def test_a_swallowed_index_error_is_caught():
    def clamping(graph, inputs):
        return lambda *args: graph(*(arg if arg.is_floating_point() else arg.clamp(0, 4) for arg in args))

    result = run_case(Case("errors", "index_past_the_end"), Target(backend=clamping))
    assert result.outcome == Outcome.WRONG and "no error" in result.cause


@pytest.mark.parametrize("case", [SIN, Case("errors", "index_past_the_end")], ids=str)
def test_a_compiler_that_raises_has_crashed(case):
    def broken(graph, inputs):
        raise RuntimeError("no lowering")

    result = run_case(case, Target(backend=broken))
    assert result.outcome == Outcome.CRASHED and "no lowering" in result.cause


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        (SIN, Outcome.LIBRARY),
        (Case("opinfo", "empty_like", "float32"), Outcome.LIBRARY),
        (Case("opinfo", "nn.functional.dropout2d", "float32"), Outcome.LIBRARY),
        (Case("opinfo", "equal", "float32"), Outcome.UNCAPTURED),
        (Case("opinfo", "jiterator_unary", "float32"), Outcome.SKIPPED),
        (Case("invalid", "dot"), Outcome.RAISES),
    ],
    ids=str,
)
def test_outcomes_of_a_faithful_back_end(case, outcome):
    assert run_case(case, Target(backend="eager")).outcome == outcome


def test_a_difference_shared_with_aot_eager_excuses_only_itself(monkeypatch):
    # A stand-in, since what AOTAutograd really loses changes from release to release.
    monkeypatch.setattr("refcompiler.conformance.check.BASELINE", spoiling(torch.clone))
    case = Case("aliasing", "views_of_an_intermediate")
    assert run_case(case, Target(backend=spoiling(torch.clone))).outcome == Outcome.UPSTREAM
    assert run_case(case, Target(backend=spoiling(lambda t: t + 1))).outcome == Outcome.WRONG


def test_float64_judges_rounding_and_nothing_else():
    def passes(got, eager, exact):
        def seen(values):
            return {"output 0": torch.tensor(values)}

        return not differences(Program(abs, ()), seen(got), seen(eager), lambda: seen(exact))

    assert passes([100.0, 50.0], [100.01, 50.0], [100.0, 50.0])  # closer than eager
    assert passes([100.0, 49.995], [100.01, 50.0], [100.0, 50.0])  # as far off as eager, elsewhere
    assert not passes([100.0, 49.9], [100.01, 50.0], [100.0, 50.0])
    assert not passes([3.0, 50.0], [1.0, 50.0], [2.0, 50.0])  # eager's distance is no rounding error
    assert not passes([torch.nan, 50.0], [100.01, 50.0], [100.0, 50.0])


def test_copies_of_arguments_keep_layout_and_sharing():
    whole = torch.randn(4, 6)
    part, copy = copy_arguments((whole[1:, ::2], whole), HOST)
    part.zero_()
    assert part.stride() == (6, 2) and not copy[1:, ::2].any() and whole.all()


def dies_on_sin(graph, inputs):
    if "sin" in graph.code:
        os.kill(os.getpid(), signal.SIGKILL)
    return graph


def hangs_on_sin(graph, inputs):
    if "sin" in graph.code:
        time.sleep(600)
    return graph


@pytest.mark.parametrize(("backend", "timeout", "cause"), [(dies_on_sin, 300, "died"), (hangs_on_sin, 5, "hung")])
def test_a_lost_worker_costs_one_case(backend, timeout, cause):
    sin, cos = run_cases([SIN, COS], Target(backend=backend, samples=1), timeout=timeout)
    assert sin.outcome == Outcome.CRASHED and cause in sin.cause
    assert cos.ok


def test_samples_are_seeded_and_nested():
    few, more = (list_cases(Target(), ["opinfo"], sample=size) for size in (5, 20))
    assert len(few) == 5 and set(few) < set(more)
    assert few != list_cases(Target(seed=1), ["opinfo"], sample=5)


def test_a_device_unknown_to_pytorch_can_only_be_emulated():
    assert list_cases(Target("abacus", emulate=True), ["opinfo"], ["sin"]) == [SIN]
    with pytest.raises(ValueError, match="PyTorch has no device 'abacus'"):
        list_cases(Target("abacus"), ["opinfo"], ["sin"])


@pytest.mark.parametrize("target", [Target("cpu"), Target("cuda", emulate=True)], ids=str)
def test_mixed_devices_are_skipped_where_all_tensors_are_on_the_host(target):
    results = [run_case(case, target) for case in list_cases(target, ["mixed"])]
    assert {result.outcome for result in results} == {Outcome.SKIPPED}


@pytest.mark.parametrize("gpu", ["cuda", "xpu"])
def test_mixed_devices_on_hardware(gpu):
    if not getattr(torch, gpu).is_available():
        pytest.skip(f"needs a {gpu} device")
    results = [run_case(case, Target(gpu)) for case in list_cases(Target(gpu), ["mixed"])]
    assert not [str(result) for result in results if not result.ok or result.outcome == Outcome.SKIPPED]


def test_loading_opinfo_leaves_backend_flags_settable():
    list_cases(Target(), ["opinfo"])
    assert not torch.backends.flags_frozen()


def test_the_table_has_a_column_for_each_dtype_and_device():
    results = [
        Result(SIN, "on cpu", Outcome.GENERATED),
        Result(SIN, "on xpu", Outcome.LIBRARY),
        Result(Case("opinfo", "sin", "int8"), "on cpu", Outcome.WRONG, "a | b"),
    ]
    lines = [" ".join(line.split()) for line in report.table(results).splitlines()]
    assert "| op | float32, on cpu | float32, on xpu | int8, on cpu |" in lines
    assert "| `sin` | generated | library | wrong |" in lines
    assert "| `opinfo/sin/int8` | on cpu | wrong | a \\| b |" in lines


def test_the_command_writes_json_that_it_can_load(tmp_path):
    saved, table = tmp_path / "results.json", tmp_path / "table.md"
    assert run_command("--backend", "eager", "--suite", "opinfo", "--op", "sin", "cos", "-j", 2, "--json", saved) == 0
    assert json.loads(saved.read_text())["totals"] == {"library": 2}
    assert run_command("--load", saved, "--table", table) == 0
    assert "`cos`" in table.read_text()


@pytest.mark.parametrize("words", [["--op", "no_such_op"], ["--dtype", "float33"], ["--emulate"]], ids=" ".join)
def test_the_command_refuses_a_bad_request(words, capsys):
    assert run_command("--backend", "eager", *words) == 2
    assert "error:" in capsys.readouterr().err


# Each device draws its own sample. Cases are listed inside the test, so that collection does not load OpInfo.
TARGETS = [Target("cpu", samples=2), Target("cuda", True, samples=2, seed=1), Target("xpu", True, samples=2, seed=2)]
SAMPLE_SIZES = {"opinfo": 8, "gradients": 3, "strided": 2, "dynamic": 2, "inplace": 2, "invalid": 2}
SAMPLE_SIZES |= {"promotion": 1, "autocast": 1, "aliasing": 3, "errors": 2, "graph_trees": 2}


@pytest.mark.parametrize("suite", SAMPLE_SIZES)
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.device)
def test_a_seeded_sample_conforms(target, suite):
    if target.emulate:
        pytest.importorskip("triton")
    results = [run_case(case, target) for case in list_cases(target, [suite], sample=SAMPLE_SIZES[suite])]
    assert not [str(result) for result in results if not result.ok]


@pytest.mark.parametrize(
    "case",
    [
        Case("misfits", "index_put", "float32"),
        Case("misfits", "nn.functional.linear", "float32"),
        Case("misfits", "slice_scatter", "float32"),
        Case("traces", "copysign", "float16"),
        pytest.param(
            Case("traces", "module.InstanceNorm2d", "bfloat16"),
            marks=pytest.mark.skipif(IS_TORCH_2_11, reason="none of its samples is traced untruly there"),
        ),
    ],
    ids=str,
)
def test_variants_on_which_tracing_errs_conform(case):
    result = run_case(case, Target(samples=3))
    assert result.ok and result.programs, result


@pytest.mark.parametrize("suite", ["gradients", "aliasing"])
def test_a_sample_conforms_cold_and_warm(suite):
    target = Target(samples=1, seed=3, warm=True)
    results = [run_case(case, target) for case in list_cases(target, [suite], sample=2)]
    assert all(result.ok for result in results), results


def test_a_warm_cache_that_changes_the_answer_is_caught(monkeypatch):
    def compile(fn, **_):
        cache = Path(os.environ["REFCOMPILER_CACHE_DIR"])
        scale = 2 if (cache / "seen").exists() else 1
        (cache / "seen").touch()
        return lambda *args: fn(*args) * scale

    monkeypatch.setattr("refcompiler.compile", compile)
    result = run_case(SIN, Target(samples=1, warm=True))
    assert result.outcome == Outcome.WRONG and "cold: as eager" in result.cause, result


def test_kernels_are_counted_and_kept(tmp_path):
    result = run_case(SIN, Target(keep_kernels=tmp_path))
    assert result.outcome == Outcome.GENERATED and result.kernels
    assert list(tmp_path.glob("*.c"))


def test_a_backward_with_an_effect_token():
    # The gradient solves a system, whose check for errors is an effect that only the backward has.
    result = run_case(Case("gradients", "linalg.eigvals", "float32"), Target(samples=1))
    assert result.outcome == Outcome.LIBRARY, result
