"""Generated matrix products and convolutions on the CPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from refcompiler.backends import cpu
from refcompiler.backends.device import ProductShape
from refcompiler.ir.program import Extern
from refcompiler.lower.convolutions import FilterGradient
from refcompiler.schedule.costs import Estimator
from tests.harness import CPU, leaf

pytestmark = pytest.mark.skipif(
    cpu.device().product_panel(ProductShape(1, 512, 512, 512), torch.float32, False) is None,
    reason="needs AVX2 or AVX-512",
)


def whole(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).float()


@pytest.mark.parametrize(("rows", "columns", "depth"), [(131, 250, 137), (17, 128, 2100), (1100, 61, 70)])
def test_each_layout_of_the_operands(rows, columns, depth):
    def fn(a, a_t, b, b_t):
        return a @ b, a @ b_t.T, a_t.T @ b, a_t.T @ b_t.T

    operands = whole(rows, depth), whole(depth, rows), whole(depth, columns), whole(columns, depth)
    assert not CPU.check(fn, *operands, tolerance=0).library_calls


def test_an_epilogue_shares_the_kernel():
    def fn(x, weight, bias, residual):
        return F.linear(x, weight, bias).relu() * 2 + residual

    report = CPU.check(fn, whole(3, 50, 200), whole(190, 200), whole(190), whole(3, 50, 190), tolerance=0)
    assert len(report.kernels) == 1
    assert not report.library_calls


def test_an_epilogue_with_64_bit_lanes():
    CPU.check(lambda a, b, c: (a @ b).long() + c, whole(130, 200), whole(200, 190), whole(190).long())


def test_batches_and_symbolic_sizes():
    compiled = CPU.compile(lambda a, b, c: (a @ b.mT + 1, a @ c), dynamic=True)
    for batch, rows, columns, depth in [(3, 130, 120, 110), (2, 5, 3, 1300), (4, 700, 70, 2)]:
        a, b, c = whole(batch, rows, depth), whole(batch, columns, depth), whole(depth, columns)
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(a, b, c), (a @ b.mT + 1, a @ c), rtol=0, atol=0)


def test_a_small_network_is_generated_whole():
    def network(x, a, b, c):
        return ((x @ a.t()).tanh() @ b).relu() @ c

    assert not CPU.check(
        network, torch.randn(20, 12), leaf(24, 12), leaf(24, 40), leaf(40, 10), tolerance=1e-4
    ).library_calls


def test_small_products_stay_with_the_library():
    report = CPU.check(lambda a, b: a @ b, leaf(8, 16), leaf(16, 4))
    assert {call.op for call in report.library_calls} == {"aten.mm.default"}


@pytest.mark.parametrize(
    ("channels", "size", "stride", "pad"), [(3, 7, 2, 3), (70, 3, 1, 1), (128, 1, 1, 0), (130, 1, 2, 0), (400, 3, 1, 0)]
)
def test_convolutions(channels, size, stride, pad):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, stride, pad).relu()

    side = 8 if channels == 400 else 25
    report = CPU.check(
        fn, whole(2, channels, side, side + 2), whole(120, channels, size, size), whole(120), tolerance=0
    )
    assert not report.library_calls


def test_filters_that_fill_less_than_a_panel_or_are_expanded():
    def fn(x, few, one):
        return F.conv2d(x, few, padding=1), F.conv2d(x, one.expand(128, -1, -1, -1))

    assert not CPU.check(fn, whole(2, 40, 25, 27), whole(61, 40, 3, 3), whole(1, 40, 1, 1), tolerance=0).library_calls


def test_a_convolutional_network_trains_channels_last():
    layers = [nn.Conv2d(3, 64, 3, padding=1), nn.BatchNorm2d(64), nn.Tanh(), nn.AvgPool2d(2)]
    layers += [nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.Tanh(), nn.Conv2d(64, 8, 3, groups=2)]
    report = CPU.check(nn.Sequential(*layers), leaf(2, 3, 20, 20), tolerance=1e-4)
    saved = [x for x in report.graphs[1].schedule.programs[-1].inputs if len(getattr(x, "shape", ())) == 4]
    assert any(report.graphs[1].schedule.programs[-1].strides[x][1] == 1 for x in saved)


@pytest.mark.parametrize("stored", ["dense", "transposed", "sliced"])
def test_filters_are_not_copied_for_the_librarys_gradient_of_them(stored, monkeypatch):
    def leaves_gradients(estimator, part):
        return 0 if isinstance(part, FilterGradient) else math.inf

    monkeypatch.setattr(Estimator, "library", leaves_gradients)

    def fn(x, weight):
        weight = {"dense": weight[:64], "transposed": weight.mT, "sliced": weight[:, :, 1:]}[stored]
        return F.conv2d(x, weight, padding=1)

    inputs = whole(2, 64, 20, 22).requires_grad_(), whole(64, 64, 3, 4).requires_grad_()
    report, want = CPU.explain(fn)(*inputs), fn(*inputs)
    cotangent = whole(*want.shape)
    gradients = (torch.autograd.grad(y, inputs, cotangent) for y in (report.result, want))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    program = report.graphs[1].schedule.programs[-1]
    (call,) = (step for step in program.steps if isinstance(step, Extern))
    assert call.args[2].strides[1] == 1
    assert call.args[2].value in program.inputs or stored != "dense"


def test_a_right_operand_that_is_also_returned_is_finished_first():
    def fn(x, experts, chosen, w):
        gathered = experts[chosen]
        return (w @ torch.einsum("rd,rwd->rw", x, gathered).T).T.softmax(-1), gathered

    CPU.check(fn, torch.randn(2, 64), torch.randn(3, 190, 64) / 8, torch.tensor([2, 0]), torch.randn(64, 190) / 14)
