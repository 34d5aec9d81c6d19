"""`compare`: what it measures, and that it leaves the user's state alone."""

import copy
import dataclasses
import functools
import json
import random

import pytest
import torch
from torch import nn

import refcompiler
from benchmarks.memory import held_bytes
from refcompiler.torch_internals import peer
from refcompiler.workbench import measure
from refcompiler.workbench.compare import contest
from refcompiler.workbench.sandbox import Sandbox

REAL_INDUCTOR = peer.compile_with_inductor
STEPS = torch.zeros(())


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Eager mode stands in for Inductor, which takes many seconds to start."""
    monkeypatch.setattr(contest, "TIMING_SECONDS", 0.0)
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(peer, "compile_with_inductor", lambda fn, *settings: fn)


def errors(comparison):
    assert [row.failure for row in comparison.rows.values()] == [None] * 3
    return [row.error for row in comparison.rows.values()]


def test_the_table_with_inductor_itself(monkeypatch, tmp_path, capfd):
    def fn(x):
        return (x * 2).softmax(-1).sort().values.t()

    monkeypatch.setattr(peer, "compile_with_inductor", REAL_INDUCTOR)
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path))
    x = torch.randn(64, 100)
    first = refcompiler.compare(fn, x)
    eager, inductor, ours = first.rows.values()
    assert first.reference == "fp64" and all(1e-9 < error < 1e-6 for error in errors(first))
    assert [(row.kernels, row.library_calls) for row in (eager, inductor, ours)] == [(0, 3), (1, 1), (1, 1)]
    assert all(row.run_seconds > 0 and row.peak_bytes >= 4 * x.nbytes for row in first.rows.values())
    assert (eager.compile_seconds, ours.cache) == (None, "cold") and inductor.compile_seconds > 0
    heading, *lines = str(first).splitlines()
    assert "error vs fp64" in heading and [line.split()[0] for line in lines[:3]] == list(first.rows)
    assert "profiler" not in capfd.readouterr().err

    # What Dynamo holds for the user's own compiled copies must not pass for a compile.
    torch.compile(fn)(x), refcompiler.compile(fn)(x)
    second = refcompiler.compare(fn, x)
    assert [(row.cache, row.kernels) for row in second.rows.values()] == [(None, 0), ("warm", 1), ("warm", 1)]


def test_training_leaves_the_model_and_the_users_graph_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.history = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), []
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen = self.seen + 1
            self.history.append(x.detach())
            return self.layers(x.mul_(2))

    model, leaf = Model(), torch.randn(32, 8, requires_grad=True)
    x, weight, seen = leaf * leaf, model.layers[0].weight, model.seen
    weight.grad = gradient = torch.ones(8, 8)
    state, drawn = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    comparison = refcompiler.compare(lambda x: model(x), x)
    eager, inductor, ours = errors(comparison)
    assert comparison.reference == "fp64" and 0 < eager < 1e-5 and 0 < ours < 1e-5 and inductor is None
    assert "backward pass" in str(comparison) and "other random numbers" in str(comparison)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.layers[0].weight is weight and model.seen is seen and model.history == []
    assert weight.grad is gradient and gradient.eq(1).all() and model.layers[0].bias.grad is leaf.grad is None
    assert torch.get_rng_state().equal(drawn) and x.equal(leaf * leaf)
    x.sum().backward()
    assert leaf.grad.equal(2 * leaf)


def test_a_wrong_gradient_shows_where_a_sum_would_hide_it(monkeypatch):
    monkeypatch.setattr(peer, "compile_with_inductor", lambda fn, *_: lambda x: fn(2 * x - x.detach()))
    eager, wrong, ours = errors(refcompiler.compare(lambda x: x.softmax(-1), torch.randn(4, 9, requires_grad=True)))
    assert max(eager, ours) < 1e-6 and wrong == pytest.approx(1.0, rel=1e-4)


def test_each_run_of_an_in_place_function_starts_afresh(monkeypatch, one_target):
    def append(cache, position, row):
        cache[position] = row.exp()
        position += 1

    monkeypatch.setattr(peer, "compile_with_inductor", lambda fn, *_: lambda *args: None)
    cache, position = torch.zeros(2, 8, device=one_target.tensors), torch.tensor([1], device=one_target.tensors)
    settings = {"device": one_target.name, "emulate": one_target.emulate}
    comparison = refcompiler.compare(append, cache, position, torch.randn_like(cache[:1]), **settings)
    eager, idle, ours = errors(comparison)
    assert max(eager, ours) < 1e-6 and idle > 0.1
    assert position.item() == 1 and not cache.any()
    assert ("emulates" in str(comparison)) == one_target.emulate


def test_a_step_that_trains_by_itself():
    model = nn.Linear(4, 4)
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), model.weight.detach().clone()

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    comparison = refcompiler.compare(step, torch.randn(3, 4))
    assert all(0 < error < 1e-6 for error in errors(comparison)) and "graph breaks" in str(comparison)
    assert model.weight.equal(weight) and model.weight.grad is None and not optimizer.state
    assert optimizer.param_groups[0]["params"][0] is model.weight


def test_fp64_reaches_casts_constants_and_autocast():
    w = torch.randn(16, 16)

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            return {"y": (x.float() @ w).to(torch.float32) @ torch.eye(16)}

    comparison = refcompiler.compare(fn, torch.randn(8, 16))
    assert comparison.reference == "fp64" and all(1e-4 < error < 2e-2 for error in errors(comparison))
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("fn", "why"),
    [(lambda x: x + 1e-3 * torch.rand_like(x), "other random numbers"), (lambda x: x.view(torch.int32) + x, "not run")],
)
def test_with_no_fp64_result_errors_are_against_eager(fn, why):
    comparison = refcompiler.compare(fn, torch.randn(8, 8))
    assert (comparison.reference, comparison.rows["refcompiler"].error < 1e-6) == ("eager", True)
    assert any(why in note and "in fp64" in note for note in comparison.notes)


@pytest.mark.parametrize("good_calls", [0, 3])
def test_a_peer_that_fails_gets_a_row_that_says_so(monkeypatch, good_calls):
    calls = iter(range(good_calls))

    def failing(x):
        if next(calls, None) is None:
            raise RuntimeError("no C++ compiler\nand a long story")
        return x.sin()

    monkeypatch.setattr(peer, "compile_with_inductor", lambda *_: failing)
    comparison = refcompiler.compare(lambda x: x.sin(), torch.randn(8))
    assert "inductor     failed: RuntimeError: no C++ compiler\nrefcompiler" in str(comparison)
    assert comparison.rows["inductor"].run_seconds is None and comparison.rows["refcompiler"].error < 1e-6


def test_the_functions_own_error_is_raised_with_all_put_back():
    def fn(x):
        x.zero_()
        raise KeyError("mine")

    x = torch.ones(3)
    with pytest.raises(KeyError, match="mine"):
        refcompiler.compare(fn, x)
    assert x.eq(1).all()
    with pytest.raises(refcompiler.RefcompilerError, match="lazy module"):
        refcompiler.compare(nn.LazyLinear(2), x)


def test_memory_counts_the_workspace_that_outlives_a_call():
    def fn(x):
        y = x.exp().cumsum(0)
        return y.cumsum(1).amax(0)

    x = torch.randn(256, 256)
    assert refcompiler.compare(fn, x).rows["refcompiler"].peak_bytes >= x.nbytes


def test_the_benchmark_counts_a_workspace_that_no_tensor_holds():
    before = held_bytes()
    workspace = torch.UntypedStorage(1000)
    assert held_bytes() - before == workspace.nbytes()


def test_the_sandbox_reaches_state_wherever_it_hides_and_keeps_aliasing():
    @dataclasses.dataclass(slots=True)
    class State:
        pair: tuple
        calls: int = 0

        def advance(self):
            self.calls += 1
            STEPS.add_(1)

    def fn(state, whole, *, generator):
        state.advance()
        state.pair[0].add_(1).t_()
        return (
            whole.sum().item(),
            state.calls,
            STEPS.item(),
            random.random(),
            torch.rand((), generator=generator).item(),
        )

    whole = torch.zeros(4, 4)
    state = State((whole[1:3, ::2], None))
    call = functools.partial(fn, state, whole, generator=torch.Generator())
    with Sandbox(call).entered() as trial:
        first = call()
        trial.notice_changes()
        assert trial.reset() and first[:3] == (4, 1, 1) and call() == first
    assert (whole.any(), state.calls, STEPS, state.pair[0].stride()) == (False, 0, 0, (4, 2))
    assert call() == first
    STEPS.zero_()


def test_a_comparison_is_saved_as_strict_json():
    comparison = refcompiler.compare(torch.sin, torch.ones(3))
    comparison.rows["inductor"].error = float("inf")
    saved = json.loads(comparison.to_json(), parse_constant=pytest.fail)
    assert (saved["schema"], saved["version"], saved["reference"]) == ("refcompiler.comparison", 1, "fp64")
    assert saved["rows"]["refcompiler"] == vars(comparison.rows["refcompiler"])
    assert saved["rows"]["inductor"]["error"] == "inf"
