"""Sort and top-k of short rows give eager's values, and eager's order among equal elements."""

import math

import pytest
import torch

import refcompiler
from tests.harness import CPU, Counted, leaf


def with_ties(*shape, dtype=torch.float32):
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.tensor([info.min, info.max, 0, 1, 2, 3, 5], dtype=dtype)[torch.randint(7, shape)]
    pool = torch.cat([torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]), torch.randn(60)])
    return pool[torch.randint(len(pool), shape)].to(dtype)


def calls(report):
    return [call.op.split(".")[1] for call in report.library_calls]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_sort_is_stable(one_target, dtype):
    def fn(x):
        return x.sort(stable=True), x.sort(dim=0, descending=True, stable=True), x[:, :1].argsort(stable=True)

    is_left_to_library = dtype.is_floating_point and one_target.tensors != "cpu"
    assert bool(calls(one_target.check(fn, with_ties(19, 7, dtype=dtype), tolerance=0))) == is_left_to_library


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_top_k_takes_the_equal_elements_that_eager_takes(dtype):
    def fn(x):
        return x.topk(3), x.topk(2, dim=0, largest=False), x.T.topk(1)

    assert calls(CPU.check(fn, with_ties(140, 130, dtype=dtype), tolerance=0)) == ["break_ties"] * 3


def test_a_router_is_one_kernel_where_the_order_of_ties_is_free(target):
    def fn(logits):
        return logits.softmax(-1).topk(2).values.sum(-1)

    report = target.check(fn, torch.randn(50, 8))
    assert not calls(report) and len(report.kernels) <= 2
    assert not calls(target.check(lambda x: x.topk(2), torch.randn(5, 8), options={"numerics": "fast"}))


def test_gradients_with_symbolic_rows():
    def fn(x):
        return x.sort(descending=True).values * 2, x.topk(3).values

    counted = Counted(CPU, fn)
    for rows in (200, 150, 3):
        counted.check(leaf(rows, 9))
    assert counted.library_ops == {"refcompiler.break_ties.default"}


def test_long_rows_and_few_rows_are_the_librarys():
    report = CPU.check(lambda x: (x.sort(), x.topk(2), x.topk(20).values), torch.randn(3, 100))
    assert calls(report) == ["sort", "topk", "topk"]


def test_verify_finds_nothing():
    assert refcompiler.verify(lambda x: (x.topk(2), x.sort()))(with_ties(130, 5)).ok


def test_medians_take_eagers_element_among_ties_and_nans():
    x = torch.randint(3, (40, 9)).float()
    x[::3, 2], x[::6, 5], x[1] = torch.nan, torch.nan, torch.nan
    assert not calls(CPU.check(lambda x: (x.median(1), x[:, 1:].nanmedian(1, True)[0], x[4].median()), x, tolerance=0))


@pytest.mark.parametrize("length", [16, 17, 32])
def test_a_sort_that_need_not_be_stable_orders_ties_as_eager_does(length):
    def fn(labels, x):
        return labels.argsort(-1), labels.T.sort(0, descending=True), x.sort().values * torch.arange(length)

    labels = torch.randint(3, (5, length))
    CPU.check(fn, labels, labels.float().requires_grad_(), tolerance=0)
