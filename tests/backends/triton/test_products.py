"""Matrix products as `tl.dot`, under max-autotune."""

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from refcompiler.backends.cuda import CUDA
from tests.harness import Target
from tools import cubins
from tools.workloads import AsOnGpu

MODE = "max-autotune-no-cudagraphs"


def layer(x, weight, bias, other):
    return F.linear(x, weight, bias).relu() @ other


def operands(dtype):
    """Small whole numbers, whose float32 sums are exact in any order."""
    return [torch.randint(-2, 3, shape).to(dtype) for shape in [(2, 37, 50), (70, 50), (70,), (70, 33)]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_products_and_their_epilogues(target, dtype, dynamic):
    if target.name == "cpu":
        pytest.skip("the CPU has its own products")
    report = target.check(layer, *operands(dtype), tolerance=0, mode=MODE, dynamic=dynamic)
    generated = sum("tl.dot" in kernel.source for kernel in report.kernels)
    assert generated + len(report.library_calls) == 2 and (generated == 2 or not target.emulate)


class Timed(AsOnGpu):
    """Its clock says what it is told to, in turn."""

    def __init__(self, *times):
        super().__init__(CUDA)
        self.times, self.shapes = list(times), []

    def timer(self, index):
        return lambda work: self.shapes.append([tuple(x.shape) for x in work()]) or self.times.pop(0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_library_is_timed_with_the_epilogue_and_keeps_what_it_wins(dynamic):
    refcompiler.register_device(device := Timed(3e-6, 2e-6, 1e-6, 2e-6))
    twice = lambda x, *rest: (layer(x, *rest), layer(-x, *rest))  # noqa: E731
    report = Target(device.name, True).check(twice, *operands(torch.bfloat16), tolerance=0, mode=MODE, dynamic=dynamic)
    assert device.shapes == [[(2, 37, 70)]] * 2 + [[(74, 33)]] * 2
    assert {(call.op, call.reason) for call in report.library_calls} == {
        ("aten.addmm.default", "it took 2.0 µs, and a generated kernel 3.0")
    }
    assert sum(kernel.launches for kernel in report.kernels if "tl.dot" in kernel.source) == 2


def test_other_modes_call_the_library():
    assert len(Target("cuda", True).explain(layer)(*operands(torch.bfloat16)).library_calls) == 2


@pytest.mark.parametrize("architecture", cubins.ARCHITECTURES)
def test_it_builds_without_spills(architecture):
    kernel = Target("cuda", True).explain(layer, mode=MODE)(*operands(torch.bfloat16)).kernels[0]
    assert cubins.build(kernel.source, architecture).problems == []
