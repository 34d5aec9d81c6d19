"""The library's matrix products get rows that start at multiples of 16 bytes."""

import pytest
import torch
import torch.nn.functional as F

from refcompiler.ir.program import Extern, Ref
from refcompiler.schedule import padding
from tests.harness import Target

pytest.importorskip("triton")

GPU, BF16 = Target("cuda", emulate=True), torch.bfloat16


@pytest.fixture
def small_products_pay(monkeypatch):
    monkeypatch.setattr(padding, "_FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(padding, "_MULTIPLICATIONS_FOR_A_COPY", 0)


def whole(*shape, dtype=BF16):
    """Numbers whose sums are exact in any order."""
    return torch.randint(-1, 2, shape).to(dtype).requires_grad_()


def calls(report):
    steps = [step for graph in report.graphs for program in graph.schedule.programs for step in program.steps]
    return [step for step in steps if isinstance(step, Extern) and "mm" in step.op.path]


def is_aligned(call):
    matrices = [*call.args[-2:], Ref.whole(call.results, (call.results.shape[-1], 1))]
    return all(max(x.strides[-2:]) % 8 == 0 for x in matrices)


def test_a_head_over_an_odd_vocabulary_writes_its_gradient_once(small_products_pay):
    def head(x, weight, bias):
        return (F.linear(x, weight.to(BF16), bias.to(BF16)) * 2).relu()

    operands = whole(96, 72), whole(101, 72, dtype=torch.float32), whole(101, dtype=torch.float32)
    report = GPU.check(head, *operands, tolerance=0.02)
    forward, *backward = calls(report)
    assert all(map(is_aligned, [forward, *backward]))
    assert len({call.args[0].value for call in backward}) == 1


@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_each_axis_and_layout(small_products_pay, turned, batch):
    def fn(a, b, c):
        a, b = (x.mT if is_turned else x for x, is_turned in zip((a, b), turned, strict=True))
        return (torch.baddbmm if batch else torch.addmm)(c, a, b, alpha=2), a @ b

    a, b = (
        whole(*batch, *(shape[::-1] if is_turned else shape))
        for shape, is_turned in zip([(67, 35), (35, 43)], turned, strict=True)
    )
    a.data[..., 0, 0] = torch.inf
    report = GPU.check(fn, a.detach(), b.detach(), whole(67, 1).detach(), tolerance=0)
    assert len(calls(report)) == 2 and all(map(is_aligned, calls(report)))


def test_rows_may_be_symbolic(small_products_pay):
    weight, x = whole(43, 35).detach(), whole(87, 35).detach()
    torch._dynamo.mark_dynamic(x, 0)
    report = GPU.explain(lambda x, w: x @ w.T)(x, weight)
    assert report.result.equal(x @ weight.T) and all(map(is_aligned, calls(report)))


def test_an_operand_that_changes_between_two_products(small_products_pay):
    def fn(a, b):
        first = a @ b
        a.add_(1)
        return first, a @ b

    GPU.check(fn, whole(70, 35).detach(), whole(35, 43).detach(), tolerance=0)


@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "is_padded"),
    [(512, 512, BF16, True), (8, 512, BF16, False), (512, 64, BF16, False), (512, 512, torch.float32, False)],
)
def test_only_a_product_on_matrix_units_that_pays_for_its_copies(rows, depth, dtype, is_padded):
    x, weight = torch.zeros(rows, depth, dtype=dtype), torch.zeros(4099, depth, dtype=dtype)
    assert is_padded == all(map(is_aligned, calls(GPU.explain(lambda x, w: x @ w.T)(x, weight))))
