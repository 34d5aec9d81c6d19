"""Depthwise convolutions and their gradients are generated on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import CPU, Counted, leaf

LAYERS = {
    "padded": lambda: nn.Conv2d(19, 19, 3, padding=1, groups=19),
    "strided": lambda: nn.Conv2d(19, 19, (2, 3), (3, 2), (2, 0), groups=19, bias=False),
    "dilated": lambda: nn.Conv2d(19, 19, 3, 1, 3, (2, 1), groups=19),
    "large": lambda: nn.Conv2d(19, 19, (7, 5), padding=2, groups=19),
    "multiplied": lambda: nn.Conv2d(19, 57, 3, 2, groups=19),
    "transposed": lambda: nn.ConvTranspose2d(19, 19, 3, 2, 1, 1, groups=19),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images(name, layout):
    image = torch.randn(2, 19, 9, 50).contiguous(memory_format=layout).requires_grad_()
    assert not CPU.check(LAYERS[name](), image, tolerance=2e-4).library_calls


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
def test_a_causal_filter_over_tokens_fuses_with_its_activation(dtype, tolerance):
    def fn(x, filters):
        return F.silu(F.conv1d(x, filters, padding=3, groups=24))

    report = CPU.check(fn, torch.randn(2, 24, 70).to(dtype), torch.randn(24, 1, 4).to(dtype), tolerance=tolerance)
    assert not report.library_calls and "silu" in report.kernels[-1].name and len(report.kernels) == 2
    CPU.check(lambda x, w: fn(x.mT, w), leaf(2, 33, 24, dtype=torch.float64), leaf(24, 1, 4, dtype=torch.float64))


def test_the_taps_of_a_large_filters_gradient_take_one_pass():
    image = torch.randn(2, 19, 30, 30).contiguous(memory_format=torch.channels_last)
    report = CPU.check(nn.Conv2d(19, 19, 7, groups=19, bias=False), image, tolerance=2e-4)
    assert len(report.graphs[-1].plan.kernels) == 2


def test_symbolic_sizes():
    def fn(x, filters):
        return F.conv2d(x, filters, None, 2, 1, 1, 16)

    counted = Counted(CPU, fn)
    for size in (9, 12, 7):
        counted.check(leaf(2, 16, size, size + 3), leaf(16, 1, 3, 3), tolerance=1e-4)
    assert len(counted.graphs) == 4 and not counted.library_ops
