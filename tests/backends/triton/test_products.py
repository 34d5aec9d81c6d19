"""Matrix products as `tl.dot`, under max-autotune."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import Target
from tools import cubins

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
    assert ["tl.dot" in kernel.source for kernel in report.kernels] == [True, True]
    assert not report.library_calls


def test_other_modes_call_the_library():
    assert len(Target("cuda", True).explain(layer)(*operands(torch.bfloat16)).library_calls) == 2


@pytest.mark.parametrize("architecture", cubins.ARCHITECTURES)
def test_it_builds_without_spills(architecture):
    kernel = Target("cuda", True).explain(layer, mode=MODE)(*operands(torch.bfloat16)).kernels[0]
    assert cubins.build(kernel.source, architecture).problems == []
