"""Groups of neighbours in memory do not cut a kernel's innermost loop short."""

import pytest
import torch
from torch import nn

from tests.harness import CPU, Counted


def image(*shape):
    return (torch.randn(shape) + 3).contiguous(memory_format=torch.channels_last).requires_grad_()


@pytest.mark.parametrize(("groups", "channels"), [(16, 32), (5, 35)])
def test_a_channels_last_group_norm_walks_whole_pixels(groups, channels):
    x = image(2, channels, 37, 41)
    report = CPU.check(nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU()), x, tolerance=1e-3)
    kernels = [kernel for graph in report.graphs for kernel in graph.plan.kernels.values()]
    large = [kernel for kernel in kernels if any(buffer.shape[0] == x.numel() for buffer in kernel.buffers)]
    assert large and all(channels in (*kernel.outer[-1:], *kernel.phases[0].inner) for kernel in large)


def test_symbolic_sizes_and_other_reductions():
    def fn(x):
        groups = x.unflatten(1, (8, -1))
        return groups.amax((2, 3, 4)), groups.flatten(2).argmax(2), x.mean((2, 3))

    counted = Counted(CPU, fn)
    for size in (40, 45, 3):
        counted.check(image(2, 24, size, size + 1))


def test_a_group_norm_that_fills_a_convolutions_padded_copy_walks_whole_pixels():
    model = nn.Sequential(nn.GroupNorm(16, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1)).requires_grad_(False)
    report = CPU.check(model, image(2, 32, 37, 41).detach(), tolerance=1e-3)
    kernels = report.graphs[0].plan.kernels.values()
    (padding,) = (k for k in kernels if not k.dots and any(x.shape[0] == 2 * 32 * 39 * 43 for x in k.buffers))
    assert padding.outer[-1] == 32 and len(padding.buffers) > 2
