"""Grouped products, whose rows or terms are read from data, and the mixtures of experts that are made of them.

Most operands are small whole numbers, so that sums are exact in any order.
"""

import pytest
import torch

import refcompiler
from benchmarks.accuracy import Reference
from benchmarks.expert_programs import EXPERT_PROGRAMS
from refcompiler.backends.c import pairs, toolchain
from tests.harness import CPU, Counted

pytest.importorskip("transformers.integrations.moe")
fallback = torch.ops.transformers.grouped_mm_fallback
fallback_backward = torch.ops.transformers.grouped_mm_fallback_backward
BF16 = torch.bfloat16


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def ends(*offsets):
    return torch.tensor(offsets, dtype=torch.int32)


def is_generated(report):
    return not any("grouped" in call.op for call in report.library_calls)


def with_gradients(x, matrices, offsets, gradient):
    assert len(x) == len(gradient)  # so that they have one symbol
    return fallback(x, matrices, offsets), *fallback_backward(x, matrices, offsets, gradient)


def test_one_graph_serves_any_groups_and_any_number_of_rows(one_target):
    counted, matrices = Counted(one_target, with_gradients, dynamic=None), whole(4, 50, 40).mT
    cases = {
        150: [(0, 0, 0, 0), (0, 150, 150, 150), (1, 1, 70, 140), (20, 60, 400, 500)],
        601: [(3, 590, 590, 601)],
        2: [(0, 1, 1, 2)],
    }
    for rows, offsets in cases.items():
        x, gradient = whole(rows, 40), whole(rows, 50)
        for each in offsets:
            torch._dynamo.mark_dynamic(x, 0)
            torch._dynamo.mark_dynamic(gradient, 0)
            arguments = [y.to(one_target.tensors) for y in (x, matrices, ends(*each), gradient)]
            torch.testing.assert_close(counted.compiled(*arguments), with_gradients(*arguments), rtol=0, atol=0)
    assert len(counted.graphs) == 1 and not counted.library_ops


def test_long_groups_and_deep_sums_are_taken_in_slices():
    arguments = whole(2300, 20), whole(2, 20, 1100), ends(90, 2290), whole(2300, 1100)
    assert not CPU.check(with_gradients, *arguments, tolerance=0).library_calls


def test_what_is_not_finite_stays_in_its_own_group(one_target):
    x, matrices, gradient = whole(100, 32), whole(4, 32, 48), whole(100, 48)
    matrices[1, 3, 5] = matrices[2] = matrices[3, 0, 0] = x[40, 2] = x[95] = gradient[99] = torch.nan
    x[6, 1] = torch.inf
    report = one_target.check(with_gradients, x, matrices, ends(7, 41, 41, 90), gradient, tolerance=0)
    assert is_generated(report) and report.result[0][:6].isfinite().all()


def test_pytorchs_op_is_generated_in_each_of_its_forms(one_target):
    def fn(x, matrices, y, offsets):
        by_rows, by_columns = torch._grouped_mm(x, matrices.mT, offsets), torch._grouped_mm(matrices, x.T, offsets)
        return by_rows.relu(), by_columns, torch._grouped_mm(x.T, y, offsets)

    x, matrices, y = (whole(*shape, dtype=BF16) for shape in ((56, 64), (4, 48, 64), (56, 40)))
    report = one_target.check(fn, x, matrices, y, ends(5, 5, 33, 56), tolerance=0)
    assert not report.library_calls
    assert any("grouped_mm_relu" in kernel.name for kernel in report.kernels)


def test_fusion_may_count_the_rows_in_another_order():
    def fn(x, matrices, offsets, z):
        return z * fallback(x, matrices, offsets).view(30, 3, -1).transpose(0, 1)

    report = CPU.check(fn, whole(90, 32), whole(3, 32, 32), ends(10, 47, 88), whole(3, 30, 32), tolerance=0)
    assert is_generated(report)


def test_quantized_experts_are_not_expanded():
    def fn(x, codes, scales, offsets):
        return fallback(x, (codes.unflatten(-1, (-1, 32)).float() * scales).flatten(-2).mT, offsets)

    arguments = whole(60, 128), whole(4, 96, 128, dtype=torch.int8), whole(4, 96, 4, 1), ends(9, 30, 31, 60)
    assert max(kernel.bytes_written for kernel in CPU.check(fn, *arguments, tolerance=0).kernels) == 4 * 60 * 96


@pytest.mark.parametrize("offsets", [(9, 3, 60), (-1, 3, 60)])
def test_offsets_that_decrease_are_an_error(offsets):
    with pytest.raises(IndexError):
        CPU.compile(with_gradients)(whole(60, 32), whole(3, 32, 40), ends(*offsets), whole(60, 40))


def test_the_library_keeps_what_is_not_generated():
    arguments = whole(60, 32, dtype=torch.float64), whole(3, 32, 40, dtype=torch.float64), ends(9, 30, 60)
    assert not is_generated(CPU.check(lambda *xs: fallback(*xs), *arguments))


def test_reordered_rows_are_gathered_by_their_reader(one_target):
    def fn(x, order):
        return torch.full_like(x, 7).index_copy(0, order, x).view(6, 2, -1).sum(1)

    x, order = whole(12, 32), torch.randperm(12)
    x[[3, 4]], order[3] = torch.nan, order[4]  # a row that is written twice, and one that is not at all
    report = one_target.check(fn, x, order, tolerance=0)
    assert max(kernel.bytes_written for kernel in report.kernels) == 4 * 6 * 32
    with pytest.raises(IndexError):
        CPU.compile(fn)(x, order + 1 + order.max())


@pytest.mark.parametrize("name", ["mixtral_train", "gpt_oss_train", "olmoe_bf16_train"])
def test_transformers_mixtures_are_right(name):
    workload = EXPERT_PROGRAMS[name]("cpu", small=True)
    counted = Counted(CPU, workload.function, fullgraph=True)
    verdict = Reference(workload).check(counted.compiled)
    assert verdict.ok, verdict
    library_is_faster = "bf16" in name and pairs.has_pairs(toolchain.find().instruction_sets)
    assert any("grouped" in op for op in counted.library_ops) == library_is_faster


def test_a_mixture_under_autocast_stores_no_copy_of_its_tokens(one_target):
    workload = EXPERT_PROGRAMS["olmoe_train"]("cpu", small=True)
    with torch.autocast(one_target.tensors, BF16):
        report = one_target.check(workload.function, *workload.inputs, tolerance=2e-2)
    assert is_generated(report)
    assert any("index_grouped_mm" in kernel.name for kernel in report.kernels)
    assert any("index_copy_mul_sum" in kernel.name for kernel in report.kernels)


def test_the_evaluators_agree_with_the_kernels():
    arguments = whole(70, 32), whole(3, 32, 40), ends(9, 9, 61), whole(70, 40)
    assert refcompiler.verify(with_gradients)(*arguments).ok
