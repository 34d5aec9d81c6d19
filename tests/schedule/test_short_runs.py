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
