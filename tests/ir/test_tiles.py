"""The tile IR: what its shared passes derive, on both kinds of device, and that a fault in each is caught."""

import math
from dataclasses import replace

import pytest
import torch

import refcompiler
from refcompiler.backends import cpu
from refcompiler.backends.device import ProductShape
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.errors import CompileError
from refcompiler.ir.tile import carry, hoist, masks, stream, strip_mine
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.verify import verify_function
from tests.tiles import chains, every, functions, loops_with_products, passes

pytestmark = pytest.mark.skipif(
    cpu.device().product_panel(ProductShape(1, 512, 512, 512), torch.float32, False) is None,
    reason="needs AVX2 or AVX-512",
)

ROWS, KEYS = 100, 530  # more keys than the CPU holds at once


def heads(rows=ROWS, keys=KEYS):
    return torch.randn(2, rows, 16), torch.randn(2, keys, 16), torch.randn(2, keys, 16)


def is_past(scores):
    rows, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None] < keys


def causal(q, k, v):
    scores = q @ k.mT / 4
    return scores.masked_fill(is_past(scores), -math.inf).softmax(-1) @ v


WEIGHTS = {
    "exp": lambda s, top, t: (s - top).exp(),
    "exp2": lambda s, top, t: ((s - top) * math.log2(math.e)).exp2(),
    "power": lambda s, top, t: 3.0 ** (s - top),
    "temperature": lambda s, top, t: ((s - top) / 0.7).exp(),
    "distributed": lambda s, top, t: (s * 0.3 - top * 0.3).exp(),
    "learned temperature": lambda s, top, t: ((s - top) / t).exp(),
    "negated": lambda s, top, t: (-(top - s)).exp(),
    "sink": lambda s, top, t: (s - top.clamp(min=2)).exp(),
}


@pytest.mark.parametrize("normalized", ["before", "after"])
@pytest.mark.parametrize("spelling", WEIGHTS)
def test_attention_takes_one_loop_in_any_spelling(one_target, spelling, normalized):
    def attention(q, k, v, temperature):
        scores = q @ k.mT / 4
        weights = WEIGHTS[spelling](scores, scores.amax(-1, keepdim=True), temperature)
        total = weights.sum(-1, keepdim=True)
        return (weights / total) @ v if normalized == "before" else weights @ v / total

    report = one_target.check(attention, *heads(), torch.tensor(0.8), tolerance=2e-5)
    (function,) = chains(report)
    (loop,) = loops_with_products(function)
    assert len(report.kernels) == 1 and len(loop.carries) == 3 and len(every(tl.Dot, function)) == 2


def test_a_term_that_does_not_separate_keeps_a_loop_of_its_own(one_target):
    def fn(q, k, v):
        scores = q @ k.mT / 4
        return (scores - scores.amax(-1, keepdim=True)).tanh() @ v

    (function,) = chains(one_target.check(fn, *heads(), tolerance=2e-4))
    assert len(loops_with_products(function)) == 2


@pytest.mark.parametrize("top", [-math.inf, math.inf, math.nan])
def test_online_softmax_meets_maxima_that_are_not_finite(one_target, top):
    def fn(q, k, v, bias):
        scores = q @ k.mT + bias
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    bias = torch.zeros(ROWS, KEYS)
    bias[3], bias[5, 300], bias[7, :400] = top, top, top
    one_target.check(fn, *heads(), bias, tolerance=2e-5)


MASKED = {
    "filled": lambda s: s.masked_fill(is_past(s), -math.inf).softmax(-1),
    "finite fill": lambda s: s.masked_fill(is_past(s), -1e9).softmax(-1),
    "multiplied": lambda s: s * ~is_past(s),
    "divided": lambda s: (e := torch.where(is_past(s), 0, s.abs())) / e.sum(-1, keepdim=True),
}


@pytest.mark.parametrize("keys", [200, KEYS])
@pytest.mark.parametrize("mask", MASKED)
def test_skipping_hides_nothing(one_target, mask, keys):
    """Each batch has one thing that eager spreads from under the mask."""
    q, k, v = (x.repeat(3, 1, 1) for x in heads(keys=keys))
    v[0, -1, 3], v[1, -1, 2], k[2, -1, 0], q[3, 0] = math.nan, math.inf, math.inf, 0
    q[4, 1, 0] = math.inf
    report = one_target.check(lambda q, k, v: MASKED[mask](q @ k.mT / 4) @ v, q, k, v, tolerance=1e-4)
    assert "trim" in passes(report)


def test_rows_that_keep_nothing_still_divide_by_zero(one_target):
    def linear_attention(x, keep):
        weights = torch.where(keep, (x @ x.mT).abs(), 0)
        return weights / weights.sum(-1, keepdim=True) @ x

    keep = (torch.arange(300) < 100)[:, None].repeat(2, 1, 300)
    report = one_target.check(linear_attention, torch.randn(2, 300, 16), keep, tolerance=2e-5)
    assert "trim" in passes(report) and report.result[:, 100:].isnan().all()


def test_a_mask_does_not_narrow_a_head_that_is_as_long_as_the_keys(one_target):
    one_target.check(causal, *torch.randn(3, 2, 128, 128), tolerance=1e-4)


def test_the_stage_has_each_pass_and_its_text(one_target):
    stage = one_target.explain(causal)(*map(one_target.copy, heads())).stage("tiles")
    assert {"strip_mine", "trim", "stream"} <= set([*stage.value.values()][-1])
    assert "carrying" in stage.text and "dot over" in stage.text


# Planted faults


def reads_the_wrong_place(monkeypatch):
    rewriter = strip_mine._Miner._rewriter

    def faulty(self, positions):
        return rewriter(self, {**positions, ix.axis(0): 0})

    monkeypatch.setattr(strip_mine._Miner, "_rewriter", faulty)


def skips_the_diagonal(monkeypatch):
    solved = masks._solved
    monkeypatch.setattr(masks, "_solved", lambda *given: (0, ix.sub(solved(*given)[1], 70), ()))


def forgets_to_rescale(monkeypatch):
    separate = stream.exponentials.separate

    def faulty(*given):
        found = separate(*given)
        return found and found._replace(growth=lambda step: ex.const(1, step.dtype))

    monkeypatch.setattr(stream.exponentials, "separate", faulty)


def keeps_the_last_block_alone(monkeypatch):
    by_blocks = carry.by_blocks

    def faulty(b, s):
        found = by_blocks(b, s)
        return found._replace(inside=[replace(x, addend=carry.zero(x.var)) for x in found.inside])

    monkeypatch.setattr(carry, "by_blocks", faulty)


def moves_a_wrong_value(monkeypatch):
    moved = hoist._Hoister._moved

    def faulty(self, value, *rest):
        return moved(self, ex.op("add", value, value) if value.dtype == torch.float32 else value, *rest)

    monkeypatch.setattr(hoist._Hoister, "_moved", faulty)


def gated(q, k, v):
    return ((q @ k.mT) * q[..., :1]).sigmoid() @ v


@pytest.mark.parametrize(
    ("name", "plant", "fn"),
    [
        ("strip_mine", reads_the_wrong_place, causal),
        ("trim", skips_the_diagonal, causal),
        ("stream", forgets_to_rescale, causal),
        ("carry", keeps_the_last_block_alone, gated),
        ("hoist", moves_a_wrong_value, gated),
    ],
)
def test_verify_names_the_pass_that_is_wrong(one_target, monkeypatch, name, plant, fn):
    def verify():
        torch.compiler.reset()
        return refcompiler.verify(fn, device=one_target.name, emulate=one_target.emulate)(*arguments)

    arguments = list(map(one_target.copy, heads(rows=400)))
    assert verify().ok
    plant(monkeypatch)
    found = verify()
    assert (found.stage, found.op) == ("tiles", name), str(found)


def test_the_verifier_rejects_a_variable_that_has_left_its_loop(one_target):
    function = functions(one_target.explain(causal)(*map(one_target.copy, heads())))[-1]
    verify_function(function, "hoist")
    *_, loop = loops_with_products(function)
    scores = next(s.var for s in loop.body if isinstance(s, tl.Dot))

    def leak(body):
        for s in body:
            yield from (
                [s, tl.Let(tl.Tile("leaked", scores.dtype, scores.axes), scores)] if s.writes == loop.writes else [s]
            )

    with pytest.raises(CompileError, match=r"after the pass 'mine': \w+ is not in scope"):
        verify_function(replace(function, body=tl.each_body(function.body, leak)), "mine")
