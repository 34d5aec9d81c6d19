"""`max-autotune` on the CPU. Trials run for real, and a made-up clock says how long they took."""

import itertools
import logging

import pytest
import torch

from refcompiler import search
from refcompiler.search import trials
from tests.harness import CPU

MODE = "max-autotune"


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Set `.seconds` to a function of a kernel's source, or of None for a library call."""

    class Clock:
        now, built, waited, seconds = 0.0, 0, 0.0, staticmethod(lambda text: 1.0)
        perf_counter = staticmethod(lambda: Clock.now)

    def ticking(run, text):
        def timed(*args, **kwargs):
            run(*args, **kwargs)
            Clock.now += Clock.seconds(text)

        return timed

    def build(self, sources, real=search._Search._build):
        sources = list(sources)
        Clock.built += len(sources)
        return [ticking(launcher, x.text) for launcher, x in zip(real(self, sources), sources, strict=True)]

    class Host:
        operator = staticmethod(lambda path, real=trials.host.operator: ticking(real(path), None))

    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search._Search, "_build", build)
    monkeypatch.setattr(search, "BUDGET_SECONDS", 600)
    monkeypatch.setattr(trials, "time", Clock)
    monkeypatch.setattr(trials, "host", Host)
    monkeypatch.setattr(trials, "_seconds_kept_waiting", lambda: Clock.now * Clock.waited)
    return Clock


def changed(report):
    return {(x.kind, x.pick) for kernel in report.kernels for x in kernel.choices if x.pick != x.options[0]}


def halve(x):
    return x.mul_(0.5) + 1


def test_winners_are_combined_and_kept_and_no_trial_touches_the_callers_state(clock):
    clock.seconds = lambda text: (
        1.0 - 0.2 * ("copy < 4" in text) - 0.1 * ("start + 1024" in text or "start + 512" in text)
    )
    x, state = torch.randn(1 << 14), torch.get_rng_state()
    CPU.explain(halve, mode=MODE)(x.clone())
    assert torch.equal(torch.get_rng_state(), state)
    clock.built, clock.seconds = 0, lambda text: 1.0
    picks = dict(changed(CPU.check(halve, x, mode=MODE)))
    assert picks.keys() == {"unroll", "tile"} and picks["unroll"] == 4 and not clock.built


def test_a_product_goes_to_the_library_if_that_is_faster(clock, monkeypatch):
    monkeypatch.setattr(search._Search, "_tune", lambda *_: {})
    clock.seconds = lambda text: 5.0 if text and "sums" in text else 1.0
    report = CPU.check(
        lambda x, w: (x @ w).relu(), torch.randn(2, 256), torch.randn(256, 256), mode=MODE, tolerance=1e-3
    )
    assert [call.reason for call in report.library_calls] == ["the schedule chose the library's"]


def test_what_is_computed_once_from_frozen_weights_is_not_timed(clock, monkeypatch):
    monkeypatch.setattr(search._Search, "_tune", lambda *_: {})
    clock.seconds = lambda text: 2.0 if text is None else 1.0 if "sums" in text else 50.0
    with torch.no_grad():
        report = CPU.explain(torch.nn.Linear(256, 256, bias=False), mode=MODE, options={"freeze": True})(
            torch.randn(64, 256)
        )
    assert len(report.kernels) == 2 and not report.library_calls


def test_nothing_is_tried_past_the_budget_or_on_work_that_depends_on_data(clock, monkeypatch):
    CPU.check(lambda x, at: x[at], torch.randn(99), torch.randint(99, (1 << 15,)), mode=MODE)
    CPU.check(halve, torch.randn(99), mode=MODE)
    assert not clock.built
    monkeypatch.setattr(search, "BUDGET_SECONDS", 0)
    assert not changed(CPU.check(halve, torch.randn(1 << 14), mode=MODE)) and clock.built == 1


def test_a_busy_machine_keeps_the_defaults_and_says_so(clock, caplog):
    clock.waited = 0.5
    with caplog.at_level(logging.WARNING, "refcompiler"):
        assert not changed(CPU.check(halve, torch.randn(1 << 14), mode=MODE))
    assert "keep the cores busy" in caplog.text


@pytest.mark.parametrize(
    ("times", "wins"),
    [
        (itertools.repeat(0.9), True),
        (itertools.repeat(0.96), False),
        (itertools.chain([0.5] * 12, itertools.repeat(1.0)), False),  # luck at the first look
        (itertools.cycle([0.8, 0.8, 1.3]), False),
        (itertools.chain([0.8] * 36, itertools.repeat(1.1)), False),  # slower on fresh pages
    ],
)
def test_only_a_steady_gain_wins(times, wins, clock):
    def contender(times):
        return trials.Contender([trials.Runner(lambda: setattr(clock, "now", clock.now + next(times)), 1)])

    usual, other = contender(itertools.repeat(1.0)), contender(times)
    assert trials.first_look(usual, [other]) == [0]
    assert trials.second_look(usual, other, trials.Memory()) == wins
