"""Convolutions of every kind as generated products. Whole numbers sum exactly."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.backends.c import toolchain
from refcompiler.backends.c.pairs import has_pairs
from refcompiler.schedule.costs import Estimator
from tests.harness import CPU, Counted
from tests.small_matrices import counted_as_wide


@pytest.fixture
def always_generated():
    with mock.patch.object(Estimator, "library", return_value=math.inf):
        yield


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


def gradients(fn, *inputs):
    """The ops that stay library calls, once the result and its gradients are found equal to eager's."""
    inputs = [x.requires_grad_() for x in inputs]
    report, want = CPU.explain(fn)(*inputs), fn(*inputs)
    cotangent = whole(*want.shape)
    got, want = ((y, *torch.autograd.grad(y, inputs, cotangent)) for y in (report.result, want))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    return report


each_kind = pytest.mark.parametrize(
    ("op", "image", "filters", "settings"),
    [
        (F.conv2d, (2, 24, 17, 19), (27, 8, 3, 2), {"groups": 3, "padding": (1, 0)}),
        (F.conv2d, (2, 1, 23, 25), (7, 1, 3, 3), {"dilation": (2, 3), "stride": (1, 2), "padding": 2}),
        (F.conv1d, (3, 6, 101), (20, 3, 5), {"groups": 2, "stride": 3, "padding": 3}),
        (F.conv3d, (2, 3, 5, 6, 11), (17, 3, 3, 1, 2), {"stride": (2, 1, 1), "padding": 1}),
        (F.conv_transpose2d, (2, 9, 7, 10), (9, 5, 3, 5), {"stride": (2, 3), "padding": 1, "output_padding": 1}),
        (F.conv_transpose1d, (2, 4, 30), (4, 9, 2), {"stride": 4, "dilation": 2}),
    ],
)


@pytest.mark.parametrize("along_rows", [False, True])
@each_kind
def test_each_kind_with_its_gradients(always_generated, op, image, filters, settings, along_rows):
    def fn(x, weight, bias):
        return op(x, weight, bias, **settings).relu()

    def that_way_first(estimator, part, ways=Estimator.ways):
        return sorted(ways(estimator, part), key=lambda way: way.along_rows != along_rows)

    x, weight = whole(*image), whole(*filters)
    with mock.patch.object(Estimator, "ways", that_way_first):
        assert not gradients(fn, x, weight, whole(op(x, weight, **settings).shape[1])).library_calls


def windows_in_pairs(report):
    return sum("multiply_paired_windows" in kernel.source for kernel in report.kernels)


@pytest.fixture
def in_pairs(always_generated):
    if not has_pairs(toolchain.find().instruction_sets) or "amx_bf16" in toolchain.find().instruction_sets:
        pytest.skip("needs AVX-512's bf16 instructions, and no AMX")

    def pairs_first(estimator, part, ways=Estimator.ways):
        return sorted(ways(estimator, part), key=lambda way: not way.in_pairs)

    with mock.patch.object(Estimator, "ways", pairs_first):
        yield


@each_kind
def test_each_kind_in_pairs_of_bf16(in_pairs, op, image, filters, settings):
    """Grouped ones with an odd number of channels are widened."""
    report = CPU.explain(lambda x, w: op(x, w, **settings))(
        x := whole(*image).bfloat16(), w := whole(*filters).bfloat16()
    )
    assert torch.equal(report.result, op(x.float(), w.float(), **settings).bfloat16())
    assert bool(windows_in_pairs(report)) == (op is not F.conv1d)


def test_a_network_in_pairs_of_bf16(in_pairs):
    """Its first image is an input, and so cannot be made channels-last."""

    def fn(x, *filters):
        for each, padding in zip(filters, (0, 1, 0), strict=True):
            x = F.conv2d(x, each, padding=padding).clamp(-1, 1)
        return x

    shapes = (2, 6, 9, 11), (18, 6, 2, 2), (7, 18, 3, 3), (20, 7, 1, 1)
    inputs = [whole(*shape).bfloat16() for shape in shapes]
    report = CPU.explain(fn)(*inputs)
    assert torch.equal(report.result, fn(*inputs)) and windows_in_pairs(report) >= 2


def test_a_channels_last_image_that_is_read_where_it_lies(always_generated):
    image = whole(2, 40, 13, 15).contiguous(memory_format=torch.channels_last)
    assert not gradients(lambda x, w: F.conv2d(x, w, stride=2, groups=2), image, whole(32, 20, 3, 2)).library_calls


def test_what_follows_is_part_of_the_products_kernel():
    report = CPU.check(lambda x, w: F.conv2d(x, w).relu() * 2, whole(2, 3, 30, 34), whole(12, 3, 3, 3))
    assert len(report.kernels) == 1 and not report.library_calls


def test_a_result_that_is_pooled_is_never_stored_whole(always_generated):
    def fn(x, weight):
        return F.max_pool2d(F.conv2d(x, weight, padding=1).relu(), 4)

    x, weight = whole(16, 3, 16, 16), whole(16, 3, 3, 3)
    with counted_as_wide():
        assert CPU.check(fn, x, weight).peak_bytes < F.conv2d(x, weight, padding=1).nbytes / 3


def test_the_library_keeps_what_it_is_estimated_to_do_faster():
    """Most taps fall on the zeros around so small an image, and its kernel skips those."""
    (call,) = CPU.check(lambda x, w: F.conv2d(x, w, padding=3), whole(64, 32, 3, 3), whole(32, 32, 7, 7)).library_calls
    assert "estimated at" in call.reason


def test_a_gpu_generates_one_only_to_time_it():
    pytest.importorskip("triton")
    x, weight = whole(1, 16, 5, 6).half(), whole(16, 16, 3, 3).half()
    for mode, calls in ("default", 1), ("max-autotune-no-cudagraphs", 0):
        report = refcompiler.explain(F.conv2d, device="cuda", emulate=True, mode=mode)(x, weight)
        assert len(report.library_calls) == calls and torch.equal(report.result, F.conv2d(x, weight))


def test_symbolic_sizes(always_generated):
    def fn(x, down, up):
        return F.conv_transpose2d(F.conv2d(x, down, None, 2, 1, 2, 2).relu(), up, None, 2, 1).relu()

    counted, down, up = Counted(CPU, fn), whole(64, 32, 3, 3), whole(64, 32, 4, 4)
    for height, width in (40, 41), (37, 44), (5, 6):
        x = whole(2, 64, height, width)
        torch._dynamo.mark_dynamic(x, [2, 3])
        torch.testing.assert_close(counted.compiled(x, down, up), fn(x, down, up), rtol=0, atol=0)
    assert len(counted.seen) == 1 and not counted.library_ops
