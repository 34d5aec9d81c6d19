"""Attention in every spelling: the answer is eager's, and no matrix of scores is stored."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from refcompiler.backends import cpu
from refcompiler.backends.device import ProductShape
from refcompiler.ir.tile import nodes as tl
from tests.harness import CPU, Target, leaf
from tests.tiles import chains, every, loops_with_products, passes
from tools import cubins

pytestmark = [
    pytest.mark.skipif(
        cpu.device().product_panel(ProductShape(1, 512, 512, 512), torch.float32, False) is None,
        reason="needs AVX2 or AVX-512",
    ),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]

LENGTH = 150
CLOSE = 2e-5


def heads(length=LENGTH, size=16, keys=None, groups=1, dtype=torch.float32, gradients=True):
    shapes = (1, 2 * groups, length, size), *[(1, 2, keys or length, size)] * 2
    return [torch.randn(shape).to(dtype).requires_grad_(gradients) for shape in shapes]


def assert_stores_no_scores(report, area=LENGTH * LENGTH):
    assert not report.library_calls
    assert max(kernel.bytes_written for kernel in report.kernels) < 4 * area


def distance(scores):
    return torch.arange(scores.shape[-2], device=scores.device)[:, None] - torch.arange(
        scores.shape[-1], device=scores.device
    )


def causal(q, k, v):
    scores = q @ k.mT / 4
    return scores.masked_fill(distance(scores) < 0, -math.inf).softmax(-1) @ v


def window_by_einsum(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
    keep = (distance(scores) >= 0) & (distance(scores) < 20)
    return torch.einsum("bhqk,bhkd->bqhd", torch.where(keep, scores, -math.inf).softmax(-1), v)


def alibi_and_cap(q, k, v):
    scores = 5 * torch.tanh(q @ k.mT / 20)
    slopes = 2.0 ** -torch.arange(1, 3, device=q.device)[:, None, None]
    mask = torch.full(scores.shape[-2:], torch.finfo(q.dtype).min, device=q.device).triu(1)
    return (scores - slopes * distance(scores) + mask).softmax(-1) @ v


def keys_first(q, k, v):
    return (v.mT @ (k @ q.mT / 4).softmax(-2)).mT


def by_hand(q, k, v):
    scores = q @ k.mT / 4
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def sigmoid(q, k, v):
    return (q @ k.mT / 4 - 5).sigmoid() @ v


@pytest.mark.parametrize("fn", [causal, window_by_einsum, alibi_and_cap, keys_first, by_hand, sigmoid])
def test_written_out(one_target, fn):
    assert_stores_no_scores(one_target.check(fn, *heads(), tolerance=5 * CLOSE))


@pytest.mark.parametrize(
    ("shape", "keywords"),
    [
        ({"size": 40}, {"is_causal": True}),
        ({"size": 80, "keys": 77, "groups": 3}, {"enable_gqa": True, "scale": 0.2}),
        ({"length": 1, "keys": 300, "size": 64, "groups": 3}, {"enable_gqa": True}),
        ({"length": 5, "keys": 70, "size": 7}, {"is_causal": True}),
    ],
)
def test_scaled_dot_product(shape, keywords):
    report = CPU.check(lambda *qkv: F.scaled_dot_product_attention(*qkv, **keywords), *heads(**shape), tolerance=CLOSE)
    assert not report.library_calls


@pytest.mark.parametrize(("fn", "count"), [(causal, 1), (causal, 32), (by_hand, 32)])
def test_long_rows_are_taken_a_block_at_a_time(fn, count):
    report = CPU.check(fn, *(leaf(count, 1, length, 8) for length in (100, 530, 530)), tolerance=5 * CLOSE)
    assert_stores_no_scores(report, count * 100 * 530)
    assert [len(loops_with_products(function)) for function in chains(report)] == [1]
    assert count == 1 or sum(dot.sums_rows for dot in every(tl.Dot, *chains(report, graph=1))) == 2


def test_online_softmax_meets_blocks_that_keep_nothing_and_nan():
    q, k, v = heads(500, 24, keys=700)
    keep = (torch.arange(700) // 300 == torch.arange(500)[:, None] % 4) & (torch.arange(700) < 690)
    with torch.no_grad():
        v[0, 0, -1, 3] = math.nan

    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep), F.scaled_dot_product_attention(q, k, v, is_causal=True)[
            :, 1
        ]

    CPU.check(fn, q, k, v, keep, tolerance=CLOSE)


def test_masks_with_rows_that_keep_nothing():
    keep = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(-70)
    padding = torch.zeros(1, 1, 1, LENGTH).masked_fill(torch.arange(LENGTH) > 60, -math.inf)

    def fn(q, k, v, keep, padding):
        return F.scaled_dot_product_attention(q, k, v, keep), F.scaled_dot_product_attention(q, k, v, padding)

    assert not CPU.check(fn, *heads(), keep, padding, tolerance=CLOSE).library_calls


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_written_out_rows_that_keep_nothing(one_target, fill):
    def fn(q, k, v):
        scores = q @ k.mT
        return scores.masked_fill(distance(scores) < 100, fill).softmax(-1) @ v

    one_target.check(fn, *heads(gradients=False), tolerance=CLOSE)


def test_skipping_hides_no_nan(one_target):
    q, k, v = heads()
    with torch.no_grad():
        v[0, 0, -1, 3], q[0, 1, 2] = math.nan, math.inf
    assert "trim" in passes(one_target.check(causal, q, k, v, tolerance=CLOSE))


def test_a_bias_of_wide_integers_in_the_backward(one_target):
    def fn(q, k, v):
        scores = q @ k.mT / 4
        return (scores - distance(scores).abs() / 16).relu() @ v

    one_target.check(fn, *heads(300), tolerance=5 * CLOSE, dynamic=True)


def test_very_large_scores():
    q, k, v = heads(gradients=False)
    whole = (100 * q).round(), (100 * k).round(), v
    CPU.check(lambda *qkv: (causal(*qkv), F.scaled_dot_product_attention(*qkv, is_causal=True)), *whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_as_close_to_float64_as_eager(one_target, dtype):
    def fn(q, k, v):
        return causal(q, k, v), F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def observe(fn, inputs):
        outputs = fn(*inputs)
        return [*outputs, *torch.autograd.grad(sum(x.square().sum() for x in outputs), inputs)]

    inputs = [one_target.copy(x) for x in heads(dtype=dtype)]
    exact = observe(fn, [x.detach().double().requires_grad_() for x in inputs])
    for ours, eager, want in zip(observe(one_target.compile(fn), inputs), observe(fn, inputs), exact, strict=True):
        assert (ours - want).norm() <= 1.5 * (eager - want).norm()


def test_symbolic_lengths(one_target):
    def fn(q, k, v):
        return causal(q, k, v) + F.scaled_dot_product_attention(q, k, v, is_causal=True)

    compiled = one_target.compile(fn)
    for length, keys in [(100, 90), (3, 131), (70, 2)]:
        inputs = [one_target.copy(x) for x in heads(length, keys=keys)]
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 2)
        with torch.compiler.set_stance("default" if length == 100 else "fail_on_recompile"):
            got, want = ((y := f(*inputs), torch.autograd.grad(y.sum(), inputs)) for f in (compiled, fn))
            torch.testing.assert_close(got, want, rtol=CLOSE, atol=2 * CLOSE)


def test_dropout_and_a_learned_bias():
    def fn(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p=0.3)

    CPU.check(fn, *heads(), leaf(2, LENGTH, LENGTH), tolerance=CLOSE)


def test_an_ambient_choice_of_kernel():
    with sdpa_kernel(SDPBackend.MATH):
        report = CPU.check(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *heads(), tolerance=CLOSE)
    assert_stores_no_scores(report)


def test_the_weights_may_be_returned_too(one_target):
    def fn(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights

    one_target.check(fn, *heads(), tolerance=CLOSE)


def test_a_narrow_layer_before_it_does_not_break_the_chain():
    def fn(x, weight):
        q, k, v = (x.flatten(0, 1) @ weight / 8).view(2, 300, 3, 32).unbind(2)
        return (q @ k.mT).softmax(-1) @ v

    report = CPU.check(fn, leaf(2, 300, 32), leaf(32, 96), tolerance=1e-4)
    assert max(kernel.bytes_written for kernel in report.kernels) < 4 * 2 * 300 * 300


def test_what_only_looks_like_attention():
    def fn(q, k, v):
        scores = q @ k.mT / 8
        out = (scores + scores).softmax(-1) @ v
        out += q
        return out, F.dropout(input=q, p=0.5, training=False) @ k.mT

    CPU.check(fn, *heads(), tolerance=CLOSE)


def flex_written_out(q, k, v, score_mod, mask_mod):
    positions = torch.meshgrid(*(torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2])), indexing="ij")
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = score_mod(q @ k.mT / q.shape[-1] ** 0.5, *positions).masked_fill(~mask_mod(*positions), -math.inf)
    return scores.softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize("variant", ["window and cap", "documents and slopes", "learned bias"])
def test_flex(one_target, variant):
    place = one_target.tensors
    document, slopes = (torch.arange(LENGTH, device=place) // 67), torch.rand(4, device=place) / 8
    table = torch.randn(2 * LENGTH, device=place, requires_grad=True)
    score_mod, mask_mod = {
        "window and cap": (lambda s, b, h, i, j: 3 * (s / 3).tanh(), lambda b, h, i, j: (i >= j) & (i - j < 30)),
        "documents and slopes": (
            lambda s, b, h, i, j: s + slopes[h] * (j - i),
            lambda b, h, i, j: document[i] == document[j],
        ),
        "learned bias": (lambda s, b, h, i, j: s + table[i - j], lambda b, h, i, j: i >= j),
    }[variant]
    mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device=place)
    inputs, learned = [one_target.copy(x) for x in heads(groups=2)], [table] * (variant == "learned bias")
    report = one_target.explain(lambda *qkv: flex_attention(*qkv, score_mod, mask, enable_gqa=True))(*inputs)
    results = report.result, flex_written_out(*inputs, score_mod, mask_mod)
    got, want = ((y, torch.autograd.grad(y.square().sum(), inputs + learned)) for y in results)
    torch.testing.assert_close(got, want, rtol=CLOSE, atol=5 * CLOSE)
    assert_stores_no_scores(report, 8 * LENGTH * LENGTH if learned else 2 * LENGTH * LENGTH)


def test_flex_statistics_and_rows_that_keep_nothing(one_target):
    mask = create_block_mask(lambda b, h, i, j: i >= j + 9, None, None, 40, 90, device=one_target.tensors)

    def fn(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))

    inputs = [one_target.copy(x) for x in heads(40, keys=90, gradients=False)]
    torch.testing.assert_close(one_target.compile(fn)(*inputs), fn(*inputs))


@pytest.mark.parametrize("architecture", [80, 90])
def test_triton_kernels_use_matrix_units_and_pipeline_their_loads(architecture):
    inputs = heads(256 + 64, 64, dtype=torch.bfloat16)
    report = Target("cuda", emulate=True).explain(lambda *qkv: flex_attention(*qkv, lambda s, *_: s.tanh()))(*inputs)
    report.result.sum().backward()
    assert [len(loops_with_products(each)) for graph in (0, 1) for each in chains(report, graph)] == [1, 1, 1]
    assert {dot.left.dtype for graph in (0, 1) for dot in every(tl.Dot, *chains(report, graph))} == {torch.bfloat16}
    for source in (kernel.source for kernel in report.kernels if "dot(" in kernel.loops):
        cubin = cubins.build(source, architecture)
        assert not cubin.problems
        assert "mma" in cubin.ptx
        assert "cp.async" in cubin.ptx


def test_a_head_that_is_as_long_as_the_keys():
    """The keys' gradient is then a kernel of its own here, whose two inner axes are equally long."""

    def fn(x, mask):
        q, k, v = (part.view(2, 64, 3, 64).transpose(1, 2) for part in x.chunk(3, -1))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    CPU.check(fn, leaf(2, 64, 3 * 3 * 64), torch.ones(2, 1, 64, 64).tril().bool(), tolerance=CLOSE)
