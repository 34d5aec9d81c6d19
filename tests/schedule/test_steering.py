"""Schedule policies and loop passes."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler import pipeline
from refcompiler.conformance import Target, list_cases, run_case
from refcompiler.conformance.compilers import RandomPolicy
from refcompiler.ir import expr, program
from refcompiler.schedule.steering import Steering
from tests.harness import CPU, leaf
from tests.tiles import configs


def block(x, y):
    grown = (x * y).exp()
    return (grown - grown.mean((0, 1))).softmax(-1), grown.permute(2, 0, 1).contiguous(), x.amax((0, 2))


def arguments():
    return torch.randn(3, 40, 70), torch.rand(40, 70)


def last_option_of(kind):
    return lambda choice: choice.options[-1 if choice.kind == kind else 0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_first_option_is_the_default_and_each_other_changes_the_kernels(device):

    if device == "cuda":
        pytest.importorskip("triton")
    (graph,) = refcompiler.explain(block, device=device)(*arguments()).graphs
    options = graph.executable.options

    def emitted(policy):
        plan = pipeline.schedule(graph.program, options.target, options, program.Boundary(), Steering(policy)).plan
        return pipeline.emit(plan, options, (), Steering(policy))[0]

    asked = []
    assert emitted(lambda choice: asked.append(choice) or choice.options[0]) == (usual := emitted(None))
    kinds = {choice.kind for choice in asked}
    own = {"cpu": {"stream", "across_rows", "vector", "unroll"}, "cuda": {"hold_rows", "warps"}}[device]
    assert kinds >= {"inline", "split", "fuse", "loop_order", "tile", *own}
    assert all(len(set(choice.options)) == len(choice.options) > 1 for choice in asked)
    assert [kind for kind in kinds if emitted(last_option_of(kind)) == usual] == []


def test_a_choice_describes_its_work_and_explain_shows_what_was_taken():
    asked = []

    def policy(choice):
        asked.append(choice)
        return 2 if choice.kind == "unroll" else choice.options[0]

    report = CPU.check(
        lambda x: x.sum(1), torch.randn(5, 999, dtype=torch.float64), options={"schedule_policy": policy}
    )
    (choice,) = (each for each in asked if each.kind == "unroll")
    assert (choice.device, choice.ops, choice.dtype) == ("cpu", ("aten.sum.dim_IntList",), torch.float64)
    assert (choice.shape, choice.inner, choice.phase, choice.reads, choice.writes) == ((5,), (999,), 0, 39960, 40)
    assert "fold sum" in choice.loops and configs(report)[0].unroll == {0: 2}
    assert "with unroll of phase 0 = 2 (default 4)" in str(report)
    (kernel,) = json.loads(report.to_json())["kernels"]
    assert {"kind": "unroll", "pick": 2, "options": [4, 1, 2, 8], "about": "phase 0"} in kernel["choices"]


def test_repeated_layers_are_asked_about_once_and_share_their_kernels():
    def layers(x):
        for _ in range(3):
            x = x.tanh().softmax(0).sort(1).values
        return x

    asked = []
    options = {"schedule_policy": lambda choice: asked.append(choice) or RandomPolicy(1)(choice)}
    report = refcompiler.explain(layers, options=options)(torch.randn(9, 300))
    assert len(asked) == len(set(asked)) and all(kernel.launches % 3 == 0 for kernel in report.kernels)


def test_a_policy_is_asked_again_with_a_warm_cache():
    for _ in range(2):
        asked = []
        options = {"schedule_policy": lambda choice, asked=asked: asked.append(choice) or choice.options[-1]}
        assert refcompiler.compile(lambda x: x.sum(), options=options)(torch.ones(99)) == 99
        assert asked


@pytest.mark.parametrize(
    ("fn", "picks"),
    [
        (lambda x: x.unfold(1, 16, 4) * 2, {"vector": 8, "unroll": 2}),  # its gradient's vectors partly overlap
        (lambda x: x.sum(), {"stream": True, "tile": 16, "unroll": 4}),  # a task shorter than an iteration
    ],
)
def test_choices_that_go_badly_together(fn, picks):
    def policy(choice):
        return picks[choice.kind] if picks.get(choice.kind) in choice.options else choice.options[0]

    CPU.check(fn, leaf(8, 96), options={"schedule_policy": policy}, tolerance=1e-4)


def test_random_choices_keep_the_answer(one_target):
    def step(x, gain, rows):
        y = F.layer_norm(x.transpose(0, 1) * 2, gain.shape, gain)
        return y[rows].cumsum(0), y.detach().argmax(1)

    options = {"schedule_policy": RandomPolicy(0)}
    args = leaf(19, 6, 70), leaf(70), torch.randint(6, (9,))
    report = one_target.check(step, *args, options=options, tolerance=1e-4)
    assert len({x.kind for kernel in report.kernels for x in kernel.choices if x.pick != x.options[0]}) >= 4


@pytest.mark.parametrize("target", [Target(), Target("cuda", emulate=True)], ids=str)
def test_random_choices_keep_conformance_cases_right(target):
    pytest.importorskip("triton" if target.emulate else "torch")
    target = replace(target, random_schedules=True, samples=2)
    for case in list_cases(target, ["strided"], ["var_mean", "logsumexp", "index_add"]):
        result = run_case(case, target)
        assert result.ok and result.kernels, result


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda choice: None, r"returned None for '\w+', whose options are \("),
        (lambda choice: 3 if choice.kind == "vector" else choice.options[0], "returned 3 for 'vector'"),
        (lambda choice: 1 / 0, r"(?s)schedule policy <lambda> failed.*ZeroDivisionError"),
    ],
)
def test_an_answer_that_is_no_option_is_an_error(policy, message):
    with pytest.raises(refcompiler.RefcompilerError, match=message):
        refcompiler.compile(lambda x: x.softmax(1), options={"schedule_policy": policy})(torch.randn(30, 40))


def test_the_study_changes_a_schedule_and_presents_its_results(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    study = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "study.py"))
    row = {}
    for balance in (1, 32):
        options = {"schedule_policy": study["roofline"](balance)}
        row[str(balance)] = (
            1.0,
            CPU.check(study["normalized_by_total"], torch.randn(200, 200), options=options).bytes_moved,
        )
    assert row["32"][1] < row["1"][1]
    study["present"]({"total": row}, tmp_path / "study.png")
    assert "geometric mean" in capsys.readouterr().out and (tmp_path / "study.png").stat().st_size


# Loop passes


def each_map(change):
    def loop_pass(given):
        steps = (replace(x, body=change(x.body)) if isinstance(x, program.Map) else x for x in given.steps)
        return replace(given, steps=tuple(steps))

    return loop_pass


def sin_to_cos(body):
    return expr.op("cos", *body.operands) if isinstance(body, expr.Op) and body.name == "sin" else body


def test_a_loop_pass_edits_the_program_and_its_bodies_whatever_is_cached():
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,)).sin()

    x = torch.rand(9)
    torch.testing.assert_close(refcompiler.compile(fn)(x), x.sin().sin())
    torch.testing.assert_close(
        refcompiler.compile(fn, options={"loop_passes": [each_map(sin_to_cos)]})(x), x.cos().cos()
    )


def test_verify_names_a_wrong_loop_pass():
    x = torch.rand(9)
    found = refcompiler.verify(lambda x: x.sin() + 1, options={"loop_passes": [each_map(sin_to_cos)]})(x)
    assert (found.stage, found.op) == ("pass", "loop_pass")
    assert refcompiler.verify(lambda x: x.exp() + 1, options={"loop_passes": [each_map(sin_to_cos)]})(x).ok


@pytest.mark.parametrize(
    ("loop_pass", "message"),
    [
        (lambda given: None, "must return a Program"),
        (lambda given: replace(given, steps=given.steps[::-1]), "used before it is defined"),
        (lambda given: replace(given, outputs=()), "changed the program's"),
        (each_map(lambda body: expr.cast(body, torch.float64)), "where .* is needed"),
        (each_map(expr.Rewriter(on_load=lambda value, at: expr.Load(value, (at[0] + 1,)))), "may reach outside"),
    ],
)
def test_what_a_loop_pass_returns_is_verified(loop_pass, message):
    with pytest.raises(refcompiler.RefcompilerError, match=f"(?s)the loop pass .* failed.*{message}"):
        refcompiler.compile(lambda x: x.sin() + 1, options={"loop_passes": [loop_pass]})(torch.rand(9))
