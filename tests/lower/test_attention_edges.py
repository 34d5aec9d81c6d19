"""Attention at its edges, fused and written out. Each spelling does what it does in eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import refcompiler
from tests.harness import CPU, Counted, leaf

LENGTH = 130


def heads(grad=False):
    return [leaf(1, 2, LENGTH, 8).requires_grad_(grad) for _ in range(3)]


def written_out(q, k, v, mask=None, dropout_p=0.0):
    scores = q @ k.mT * 8**-0.5
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


def fused(q, k, v, mask=None, dropout_p=0.0):
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p)


each_spelling = pytest.mark.parametrize("attend", [written_out, fused])


@each_spelling
def test_rows_that_are_masked_entirely(attend):
    """They are NaN when written out, and 0 when fused."""
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(-50)
    report = CPU.check(attend, *heads(grad=True), mask, tolerance=1e-4)
    assert report.result[0, 0, 0].isnan().all() == (attend is written_out)


@each_spelling
def test_scores_that_are_very_large_or_not_numbers(attend):
    fast, mask = Counted(CPU, attend), torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
    for value in (1e4, 1e15, -1e30, -math.inf, math.inf, math.nan):
        q, k, v = heads()
        q[0, 0, 3] = q[0, 1, 100, 2] = value
        fast.check(q, k.abs(), v, mask, tolerance=1e-4)
    assert not fast.library_ops


@each_spelling
def test_gradients_of_very_large_scores_are_as_close_to_float64_as_eagers(attend):
    def gradients(fn, dtype):
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in (q * 30, k * 30, v)]
        return torch.autograd.grad(fn(*inputs).square().sum(), inputs)

    q, k, v = heads()
    ours, eager = (gradients(fn, torch.float32) for fn in (refcompiler.compile(attend), attend))
    for got, want, exact in zip(ours, eager, gradients(attend, torch.float64), strict=True):
        assert (got - exact).norm() <= 2 * (want - exact).norm()


@each_spelling
def test_dropout_draws_as_eager(attend):
    CPU.check(attend, *heads(grad=True), None, 0.3, tolerance=1e-4)


def tangent_of(fn, q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(q, v), k, v)).tangent


def jvp_of(attend):
    return lambda q, k, v: torch.func.jvp(lambda q: attend(q, k, v), (q,), (v,))[1]


@each_spelling
def test_forward_mode_derivatives(attend):
    fast, args = refcompiler.compile(attend), heads()
    fast(*args)
    with sdpa_kernel(SDPBackend.MATH):
        want = tangent_of(attend, *args)
        assert_close(tangent_of(fast, *args), want)
        assert_close(refcompiler.compile(jvp_of(attend))(*args), want)


def test_the_fused_kernel_has_no_forward_mode_derivative():
    fast, args = refcompiler.compile(fused), heads()
    fast(*args)
    for call in (lambda: tangent_of(fused, *args), lambda: tangent_of(fast, *args)):
        with pytest.raises(NotImplementedError, match="forward AD"):
            call()


def test_an_ambient_choice_of_kernel_leaves_written_out_attention_alone():
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert not CPU.check(written_out, *heads(), tolerance=1e-4).library_calls


def test_an_ambient_choice_of_kernel_holds_at_every_call():
    """Only the math kernel has a second derivative, and cuDNN's is not for these tensors."""

    def curvature(fn):
        (slope,) = torch.autograd.grad(fn(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), k)

    fast, (q, k, v) = refcompiler.compile(fused), heads(grad=True)
    fast(q, k, v)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(curvature(fast), curvature(fused), rtol=1e-4, atol=1e-4)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for fn in (fused, fast):
            with pytest.raises(RuntimeError, match=r"No (available kernel|viable backend)"):
                fn(q, k, v)


def test_a_function_with_fused_attention_can_be_saved(tmp_path):
    args, path = heads(), tmp_path / "attention.pt"
    refcompiler.compile(fused, fullgraph=True).aot_compile((args, {})).save_compiled_function(str(path))
    with path.open("rb") as file:
        assert_close(torch.compiler.load_compiled_function(file)(*args), fused(*args))


def test_verify_follows_each_row_through_both_products():
    assert refcompiler.verify(written_out)(*torch.randn(3, 1, 2, 40, 8)).ok


def test_a_sum_over_rows_whose_kernel_makes_no_scores():
    def fn(q, k, v):
        weights = (q @ k.mT / 6).softmax(-1)
        return weights @ v, weights.mT @ q

    inputs = [torch.randn(1, 4, 128, size, requires_grad=True) for size in (32, 32, 16)]
    incoming = torch.randn(1, 4, 128, 16), torch.randn(1, 4, 128, 32)
    got, want = (torch.autograd.grad(f(*inputs), inputs, incoming) for f in (refcompiler.compile(fn, dynamic=True), fn))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keys", [256, 2048])
def test_subnormal_weights_count_where_they_are_all_there_is(keys):
    def density(a, b, w):
        distances = a.square().sum(-1)[:, None] + b.square().sum(-1) - 2 * a @ b.T
        return ((-distances).exp() @ w).log()

    def class_probabilities(q, k, labels):
        return ((q @ k.T).softmax(-1) @ labels).log()

    far, near = F.normalize(torch.randn(1024, 8)) * 9.7, torch.randn(keys, 8) * 0.02
    assert CPU.check(density, far, near, torch.rand(keys, 8), tolerance=1e-3).result.isfinite().all()
    # Only the first key scores high, and it is the only one of its class.
    q, k, labels = torch.ones(1024, 8), torch.zeros(keys, 8), F.one_hot(torch.arange(keys) % 15 + 1).float()
    k[0], labels[0] = 92 / 8, torch.eye(16)[0]
    report = CPU.check(class_probabilities, q, k, labels, tolerance=1e-3)
    assert report.result.isfinite().all() and not report.library_calls


def test_subnormal_weights_count_in_the_gradients():
    def fn(q, k, labels):
        return ((q @ k.mT).softmax(-1) @ labels).log()[..., 1].mean()

    q, k = torch.ones(2, 256, 8), torch.zeros(2, 256, 8)
    labels = F.one_hot(torch.arange(256) % 15 + 1).float().repeat(2, 1, 1)
    k[:, 0], labels[:, 0] = 88 / 8, torch.eye(16)[0]  # the first key takes all but exp(-88) of each row
    inputs = [x.requires_grad_() for x in (q, k, labels)]
    got, want = (torch.autograd.grad(f(*inputs), inputs) for f in (CPU.compile(fn), fn))
    for ours, eagers in zip(got, want, strict=True):
        torch.testing.assert_close(ours, eagers, rtol=1e-3, atol=1e-4 * float(eagers.abs().max()))
