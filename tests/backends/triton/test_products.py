"""Matrix products as `tl.dot`: under max-autotune, with narrow weights, and in attention."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import refcompiler
from benchmarks.accuracy import relative_error
from refcompiler.backends.cuda import CUDA
from tests.harness import Target
from tools import build_cuda, cubins
from tools.workloads import AsOnGpu, kernels_of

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
    generated = sum("dot(" in kernel.loops for kernel in report.kernels)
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
    assert sum(kernel.launches for kernel in report.kernels if "dot(" in kernel.loops) == 2


@pytest.mark.parametrize(("ours", "calls"), [(3e-6, 1), (1e-6, 0)])
def test_a_grouped_product_is_timed_beside_the_library(ours, calls):
    refcompiler.register_device(device := Timed(ours, 2e-6))
    x, matrices = (torch.randint(-2, 3, shape).bfloat16() for shape in [(160, 72), (2, 72, 16)])
    offsets = torch.tensor([9, 160], dtype=torch.int32)
    report = Target(device.name, True).check(
        lambda *xs: torch._grouped_mm(*xs), x, matrices, offsets, tolerance=0, mode=MODE
    )
    assert len(device.shapes) == 2 and len(report.library_calls) == calls


def test_other_modes_call_the_library():
    assert len(Target("cuda", True).explain(layer)(*operands(torch.bfloat16)).library_calls) == 2


@pytest.mark.parametrize("architecture", cubins.ARCHITECTURES)
def test_it_builds_without_spills(architecture):
    kernel = Target("cuda", True).explain(layer, mode=MODE)(*operands(torch.bfloat16)).kernels[0]
    assert cubins.build(kernel.source, architecture).problems == []


def unpacked(x, words, scales):
    """Eight codes in a word along the depth, with a scale for each 24 of them."""
    codes = (words[:, None] >> 4 * torch.arange(8, device=x.device, dtype=torch.int32)[:, None]) & 15
    return x @ ((codes.view(len(scales), 24, -1).to(x.dtype) - 8) * scales[:, None]).flatten(0, 1)


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (37, torch.float16), (3, torch.float32)])
def test_packed_weights_are_widened_in_registers(one_target, rows, dtype):
    x, scales = (torch.randint(-2, 3, shape).to(dtype) for shape in [(rows, 168), (7, 70)])
    words = torch.randint(-(2**31), 2**31, (21, 70), dtype=torch.int32)
    report = one_target.check(unpacked, x, words, scales, tolerance=0)
    assert one_target.name == "cpu" or (len(report.kernels) == 1 and not report.library_calls)


def test_a_float32_product_in_tf32_parts_keeps_its_precision_and_its_infinities():
    def fn(x, codes, scales):
        return F.linear(x, codes.float() * scales)

    x, codes, scales = torch.randn(6, 200), torch.randint(1, 99, (70, 200), dtype=torch.int8), torch.rand(70, 200) + 1
    x[3, 7], x[4, 9], x[5, 2] = torch.inf, -torch.inf, torch.nan
    report = Target("xpu", True).explain(fn)(x, codes, scales)
    assert "dot_in_parts(" in report.kernels[0].source
    assert relative_error(report.result[:3], F.linear(x[:3].double(), (codes * scales).double())) < 1e-6
    torch.testing.assert_close(report.result[3:], fn(x, codes, scales)[3:], equal_nan=True)


def test_packed_weights_are_loaded_ahead_and_by_vectors():
    (kernel,) = kernels_of("linear_int4_1_rows", CUDA)
    built, problems = build_cuda.check(kernel.text)
    assert not problems and all(8 not in cubin.load_bits for cubin in built)


def test_flex_attention_modifies_the_scores_of_halves_in_float32(one_target):
    """The length is a multiple of the largest block, so no lane has a mask, and of no larger one."""

    def modify(score, batch, head, i, j):
        return torch.where(i >= j, 1.1 * score + 40, score)

    q, k, v = (one_target.copy((2 * torch.randn(1, 1, 640, 16)).bfloat16()) for _ in range(3))
    positions = torch.arange(640, device=q.device)
    exact = modify(q.double() @ k.double().mT / 4, 0, 0, positions[:, None], positions).softmax(-1) @ v.double()
    assert relative_error(one_target.compile(lambda *qkv: flex_attention(*qkv, modify))(q, k, v), exact) < 3e-3
