"""`explain` leads with what costs the most, and its advice, when it is followed, does what it says."""

import json
import time

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.workbench.explain import advice, stopwatch

X = torch.randn(4, 6)
FAST = {"options": {"numerics": "fast"}}


def explained(fn, *args, **keywords):
    return refcompiler.explain(fn, **keywords)(*args or (X,))


@pytest.mark.parametrize(
    ("before", "words", "after", "keywords"),
    [
        (F.dropout, '"numerics": "fast"', F.dropout, FAST),
        (lambda x: x.half().logit(0.1), "in float32", lambda x: x.half().float().logit(0.1), {}),
        (lambda x: x[x > 0].sum(), "`torch.where`", lambda x: torch.where(x > 0, x, 0).sum(), {}),
    ],
)
def test_following_the_advice_removes_a_library_call(before, words, after, keywords, whole_graphs):
    def advised(report):
        return [call.advice for call in report.library_calls if not call.advice.startswith(advice.NOTHING)]

    (given,) = advised(report := explained(before))
    assert words in given and f"    {given}" in str(report)
    assert not advised(explained(after, **keywords))


@pytest.mark.parametrize(
    ("op", "reason", "start"),
    [
        ("aten.addmm.default", "matmul is a library call", advice.NOTHING),
        ("aten.convolution_backward.default", "any words of a cost model's", advice.NOTHING),
        ("_c10d_functional.all_reduce.default", "an op from outside ATen", advice.NOTHING),
        ("mine.op.default", "an op from outside ATen", "It runs as you wrote it"),
        ("aten.mm.default", "eager refuses its arguments", "Check its arguments"),
        ("aten.digamma.default", "a reason that no rule knows", f"{advice.NOTHING} for the right answer"),
    ],
)
def test_every_call_gets_advice(op, reason, start):
    assert advice.for_library_call(op, reason, "eager").startswith(start)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_each_kind_of_graph_break_has_advice_of_its_own():
    def in_a_loop(x):
        for _ in range(2):
            print(end="")
        return x

    def fn(x):
        if x.sum() > -100:
            x = x.t()
        x = x.nonzero()
        torch._dynamo.graph_break()
        time.sleep(0)
        return in_a_loop(x)

    report = explained(fn)
    expected = ["`torch.cond`", "capture_dynamic_output_shape_ops", "if you meant", "compiled function", "loop's body"]
    assert all(words in at.advice in str(report) for words, at in zip(expected, report.graph_breaks, strict=True))
    assert "print or log it" in report.graph_breaks[-1].advice and "without code outside the graphs" in str(report)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_estimate_ranks_by_work_and_counts_repeated_calls_together(dynamic):
    def fn(x, w, small):
        once = x.repeat(2, 1) @ w
        for _ in range(3):
            x = x @ w
        return once, x, small.sin(), torch.fft.rfft(small)

    x, w, small = torch.ones(200, 300).double(), torch.ones(300, 300).double(), torch.ones(7)
    report = explained(fn, x, w, small, dynamic=dynamic, options={"schedule_policy": use_the_library})
    thrice, once, copy = report.hotspots
    assert [spot.origins[-1].code for spot in (thrice, once)] == ["x = x @ w", "once = x.repeat(2, 1) @ w"]
    assert thrice.share / once.share == pytest.approx(3 / 2, rel=0.02) and "memory" in copy.advice
    assert str(report).splitlines()[2:4] == [
        "most of the time (an estimate: measure=True times it)",
        f"  {thrice.share:.0%}: aten.mm.default (inference)",
    ]
    assert json.loads(report.to_json())["hotspots"][0]["seconds"] is None


def test_the_estimate_knows_that_views_are_free_and_draws_are_dear():
    def fn(x):
        return torch.fft.rfft(x).abs(), F.dropout(x)

    report = explained(fn, torch.ones(64, 1024))
    assert any("view_as" in call.op for call in report.library_calls)
    assert [spot.what for spot in report.hotspots[:2]] == ["aten.bernoulli_.float", "aten._fft_r2c.default"]


def use_the_library(choice):
    return choice.kind != "generate" and choice.options[0]


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_measuring_counts_the_code_outside_the_graphs(monkeypatch):
    def fn(x):
        x = x.sin()
        time.sleep(0.02)
        return x

    monkeypatch.setattr(stopwatch, "BUDGET_SECONDS", 0)
    monkeypatch.setattr(stopwatch, "_gemm_rate", lambda device, dtype: 1e9)
    monkeypatch.setattr(stopwatch, "_bandwidth", lambda size, device: 1e9)
    spots = {spot.what: spot for spot in explained(fn, measure=True).hotspots}
    outside = spots["code outside the graphs"]
    assert outside.seconds >= 0.02 and outside.origins[0].code == "time.sleep(0.02)"
    assert len(spots) == 2 and sum(spot.share for spot in spots.values()) == pytest.approx(1)
