"""The source that a GPU's tensors get, where it differs from what `emulate=True` runs, judged against float64."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.backends.cuda import CUDA
from refcompiler.backends.device import EagerTraits
from refcompiler.backends.triton.spec import LaunchSpec
from refcompiler.backends.xpu import XPU
from tests import fake_gpu
from tests.harness import CPU, Target
from tools.workloads import AsOnGpu

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DEVICES = {family.name: AsOnGpu(family) for family in (CUDA, XPU)}
aten = torch.ops.aten


def as_on(gpu):
    refcompiler.register_device(DEVICES[gpu])
    return Target(DEVICES[gpu].name, emulate=True)


def statistics(x):
    """Far from zero, so that a sum of squares would cancel."""
    x = x + 100
    return *torch.var_mean(x, (0, 2, 3)), x.std(-1), F.batch_norm(x, None, None, training=True), F.instance_norm(x)


def scans(x):
    return x.flatten(1).cumsum(1), (1 + x / 64).cumprod(0), x.logcumsumexp(2)


def scalars(x):
    return x + 0.3, x - 0.3, 0.3 * x, torch.add(x, x, alpha=0.3), x / 0.3


def intermediates(x):
    return x.log_softmax(-1), x.abs() ** 0.5, (x.abs() + 1) ** -0.5


def group_norm(x):
    return (F.group_norm(x.contiguous(memory_format=torch.channels_last), 2),)


def dropout_gradient(x):
    return (aten.native_dropout_backward(x, x > 0, 1 / 0.7),)


def roots(x):
    return x.abs().rsqrt(), F.layer_norm(x, x.shape[-1:]), F.rms_norm(x, x.shape[-1:], eps=1e-6)


def narrow_scatters(x):
    rows = torch.arange(len(x)) // 2
    return x.index_add(0, rows, x), x.scatter_add(0, rows.view(-1, 1, 1, 1).expand_as(x), x)


def gradients(x):
    return aten.tanh_backward(x, x / 8), aten.sigmoid_backward(x, x / 8)


# For each trait, programs whose source depends on it.
PROGRAMS = {
    "wide_accumulation": [(statistics, F32), (scans, F32)],
    "rounds_scalars": [(scalars, BF16)],
    "divides_by_reciprocal": [(scalars, F32)],
    "narrow_intermediates": [(intermediates, BF16), (intermediates, F16)],
    "channels_last_group_norm": [(group_norm, F32)],
    "fused_dropout": [(dropout_gradient, BF16)],
    "wide_scatters": [(narrow_scatters, BF16)],
    "has_rsqrt": [(roots, F32)],
    "narrow_gradients": [(gradients, F32)],  # the roundings of halves have a test of their own
    "sorts_on_host": [],  # it decides only whether there is a kernel
    "stacked_uniques": [],  # it concerns the layout of a library call's result, and no kernel
}


def test_every_trait_has_its_programs():
    assert set(PROGRAMS) == {field.name for field in dataclasses.fields(EagerTraits)}


@pytest.mark.parametrize("gpu", DEVICES)
@pytest.mark.parametrize(("fn", "dtype"), [case for cases in PROGRAMS.values() for case in cases])
def test_a_gpus_own_source_is_accurate(fn, dtype, gpu):
    x = torch.randn(6, 4, 9, 37).to(dtype)
    report = as_on(gpu).explain(fn)(x)
    planned = refcompiler.explain(fn, device=gpu)(x)
    assert [kernel.source for kernel in report.kernels] == [kernel.source for kernel in planned.kernels]
    assert report.kernels and not report.library_calls
    # A float32 mean near 100 is rounded to a step 64 times that of 1, which is the size of what is centred on it.
    steps = {statistics: 256, scans: 16}.get(fn, 2) if dtype == F32 else 1
    for got, want in zip(report.result, fn(x.double()), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=steps * torch.finfo(dtype).eps * want.abs().max())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_gradients_of_halves_round_as_cudas_kernels_do(dtype):
    def fn(g, y):
        of_softmax = aten._softmax_backward_data(g, y, 1, dtype)
        return aten.tanh_backward(g, y), aten.sigmoid_backward(g, y), of_softmax

    g, y = torch.randn(40, 2).to(dtype), torch.rand(40, 2).to(dtype)
    product = (g * y).float()
    want = g * (1 - y * y), g * (1 - y) * y, (product - y.float() * product.sum(1, keepdim=True)).to(dtype)
    torch.testing.assert_close(as_on("cuda").compile(fn)(g, y), want, rtol=0, atol=0)


@pytest.mark.parametrize("gpu", fake_gpu.GPUS)
def test_the_gradient_of_log_sigmoid_needs_no_buffer(gpu):
    assert fake_gpu.outcome(gpu, "log_sigmoid") == {"library_calls": []}


def test_a_gpus_library_places_the_nans_of_a_stable_sort():
    def fn(x):
        return x.sort(stable=True), x.int().sort(stable=True), x.sort().values

    (call,) = as_on("cuda").explain(fn)(torch.randn(19, 7)).library_calls
    assert "NaN" in call.reason


def test_a_gpus_dropout_scales_what_it_keeps_and_its_gradient_agrees():
    x = torch.randn(64, 65).to(BF16).requires_grad_()
    y = as_on("cuda").compile(lambda x: F.dropout(x, 0.3) + 0)(x)
    (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    kept = gradient != 0
    assert 0.65 < kept.double().mean() < 0.75
    torch.testing.assert_close((y, gradient), ((x.double() * kept / 0.7).to(BF16), (kept / 0.7).to(BF16)))


@pytest.mark.parametrize("in_place", [False, True])
def test_xpu_adds_scattered_bf16_in_parallel_and_rounds_once(in_place):
    def fn(base, at, ones):
        if in_place:
            return (base.index_add_(0, at, ones),)
        return base.index_add(0, at, ones), base.scatter_add(0, at[:, None].expand(-1, 4), ones)

    operands = torch.zeros(3, 4, dtype=BF16), torch.ones(1000, dtype=torch.long), torch.ones(1000, 4, dtype=BF16)
    report = as_on("xpu").explain(fn)(*operands)
    assert all(result[1].tolist() == [1000] * 4 and result.dtype == BF16 for result in report.result)
    scatters = [spec for kernel in report.kernels if (spec := LaunchSpec.from_text(kernel.source)).ordered]
    assert scatters and all(spec.arguments[spec.written[0]] == "*fp32" for spec in scatters)


def embedding_gradient(ones, at):
    return aten.embedding_dense_backward(ones, at, 3, -1, False)


def index_gradient(ones, at):
    return ones.new_zeros(3, 4).index_put((at,), ones, accumulate=True)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("fn", [embedding_gradient, index_gradient])
def test_gradients_of_halves_keep_every_increment(target, fn, dtype):
    ones, at = torch.ones(4096, 4, dtype=dtype), torch.ones(4096, dtype=torch.long)
    got = target.compile(fn)(ones.to(target.tensors), at.to(target.tensors))
    want = fn(ones, at) if target == CPU else fn(ones.double(), at).to(dtype)
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0)


@pytest.mark.parametrize("target", [CPU, Target("cuda", emulate=True)], ids=["cpu", "emulated"])
def test_the_cpus_scatters_of_halves_round_where_eager_does(target):
    def fn(base, at, ones):
        spread = at[:, None].repeat(1, 4)
        wide = base.scatter_add(0, spread, ones), base.scatter_reduce(0, spread, ones, "mean", include_self=False)
        return *wide, base.index_add(0, at, ones), base.index_add(0, at.int(), ones), base.put(at, ones[:, 0], True)

    ones, at = torch.ones(1024, 4, dtype=BF16), torch.ones(1024, dtype=torch.long)
    target.check(fn, torch.zeros(3, 4, dtype=BF16), at, ones, tolerance=0)
