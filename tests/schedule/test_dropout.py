"""Dropout on a GPU gives eager's very bits, and the kernels around it fuse.

The tests with hardware in their names are those that a draw inside a kernel would have to pass too.
"""

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.backends.cuda import CUDA
from tests.harness import Target, leaf
from tools.workloads import AsOnGpu

pytest.importorskip("triton")


def dropout(x, p):
    """What `F.dropout` is on a GPU."""
    return torch.native_dropout(x, p, True)[0]


@pytest.fixture
def as_on_cuda():
    refcompiler.register_device(device := AsOnGpu(CUDA))
    return Target(device.name, emulate=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_kernel_does_all_that_surrounds_it(as_on_cuda, dynamic):
    def block(x, bias, residual):
        return F.layer_norm(dropout(F.gelu(x + bias), 0.3) + residual, bias.shape)

    report = as_on_cuda.check(block, leaf(37, 48), leaf(48), leaf(37, 48), dynamic=dynamic, tolerance=1e-4)
    assert [sum(x.graph == "forward" for x in each) for each in (report.kernels, report.library_calls)] == [1, 1]


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0])
def test_draws_keep_their_order_and_the_layout_of_their_input(as_on_cuda, p):
    def fn(x):
        return dropout(x.mT * 2, p) + torch.rand(5, 7), dropout(x.sin(), 0.2).cos()

    as_on_cuda.check(fn, torch.randn(7, 5))


def test_the_library_multiplies_too_where_either_side_is_stored_anyway(as_on_cuda):
    report = as_on_cuda.check(lambda x, w: dropout(dropout(x, 0.1).relu(), 0.1) @ w, *torch.randn(2, 40, 40))
    assert len(report.kernels) == 1


@pytest.mark.parametrize("gpu", ["cuda", "xpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_hardware_it_gives_eagers_bits_and_leaves_the_generator_as_eager_does(gpu, dtype):
    if not getattr(torch, gpu).is_available():
        pytest.skip(f"needs a {gpu} device")

    def fn(x):
        return -F.dropout(x * 2, 0.1), -F.dropout(x.mT * 2, 0.7), torch.rand(3, device=gpu)

    # Eager's kernel takes 8, 4, 2 or 1 elements at a time as the length allows, and loops once its grid is full.
    for shape in (3, 5), (3, 1366), (12, 1367), (4096, 1024), (4097, 1023):
        x, results = torch.randn(shape, device=gpu).to(dtype), []
        for each in fn, refcompiler.compile(fn, device=gpu, dynamic=False):
            torch.manual_seed(0)
            results.append(each(x))
        torch.testing.assert_close(*results, rtol=0, atol=0)
