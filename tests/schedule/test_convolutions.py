"""Grouped, dilated, one-dimensional and transposed convolutions as generated products. Whole numbers sum exactly."""

import pytest
import torch
import torch.nn.functional as F

from refcompiler.schedule.lone import REASON
from tests.harness import CPU, Counted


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


@pytest.mark.parametrize(
    ("op", "image", "filters", "settings"),
    [
        (F.conv2d, (2, 96, 17, 19), (96, 32, 3, 2), {"groups": 3, "padding": (1, 0)}),
        (F.conv2d, (2, 64, 23, 25), (48, 64, 3, 3), {"dilation": (2, 3), "stride": (1, 2), "padding": 2}),
        (F.conv1d, (3, 64, 301), (80, 32, 5), {"groups": 2, "dilation": 2, "padding": 3}),
        (F.conv_transpose2d, (2, 64, 13, 15), (64, 32, 4, 6), {"stride": (2, 3), "padding": 1, "output_padding": 1}),
        (F.conv_transpose2d, (2, 96, 15, 17), (96, 32, 2, 2), {"stride": 2, "groups": 2}),
        (F.conv_transpose1d, (2, 64, 150), (64, 32, 8), {"stride": 4, "padding": 5}),
    ],
)
def test_each_kind_with_its_gradients(op, image, filters, settings):
    def fn(x, weight, bias):
        return op(x, weight, bias, **settings).relu()

    x, weight = whole(*image), whole(*filters)
    report = gradients(fn, x, weight, whole(op(x, weight, **settings).shape[1]))
    assert not [call for call in report.library_calls if call.graph == "forward"]


def test_large_filters_get_a_generated_gradient():
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, padding=1).relu()

    assert not gradients(fn, whole(3, 80, 9, 7), whole(64, 80, 3, 3), whole(64)).library_calls


def test_symbolic_sizes():
    def fn(x, down, up):
        return F.conv_transpose2d(F.conv2d(x, down, None, 2, 1, 2, 2).relu(), up, None, 2, 1).relu()

    counted, down, up = Counted(CPU, fn), whole(64, 32, 3, 3), whole(64, 32, 4, 4)
    for height, width in (40, 41), (37, 44), (5, 6):
        x = whole(2, 64, height, width)
        torch._dynamo.mark_dynamic(x, [2, 3])
        torch.testing.assert_close(counted.compiled(x, down, up), fn(x, down, up), rtol=0, atol=0)
    assert len(counted.seen) == 1 and not counted.library_ops


def test_a_lone_op_goes_to_a_faster_library_and_says_so():
    x, weight = whole(2, 32, 48, 48).contiguous(memory_format=torch.channels_last), whole(32, 32, 3, 3)
    for fn in (lambda x, weight: F.conv2d(x, weight, padding=1)), (lambda x, _: F.adaptive_avg_pool2d(x, 5)):
        report = CPU.check(fn, x, weight)
        assert [call.reason for call in report.library_calls] == [REASON] and not report.kernels
    assert not CPU.check(lambda x: F.adaptive_avg_pool2d(x.relu(), 5), x).library_calls
