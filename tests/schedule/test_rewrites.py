"""Each rewrite, at the edge of where it is valid. docs/rewrites.md has the table."""

import math

import pytest
import torch

from tests.harness import CPU, Counted


@pytest.mark.parametrize("size", [4, 4000])
def test_small_increments_survive_a_large_total(one_target, size):
    def f(total, i):
        return total + torch.zeros_like(total).index_add(0, i, torch.ones_like(i, dtype=total.dtype))

    one_target.check(f, torch.full((size,), 2e7), torch.randint(4, (600,)), tolerance=0)


def test_an_ignored_row_of_a_sparse_term_leaves_the_total_alone():
    def f(total, g, i):
        return total * 2 + torch.ops.aten.embedding_dense_backward(g, i, 40, 3, False)

    CPU.check(f, torch.randn(40, 5), torch.randn(6, 5), torch.tensor([3, 0, 3, 7, 7, 39]))


def test_a_scatter_that_reads_its_own_base_is_not_made_in_place():
    def f(x, i):
        y = x.exp()
        x.index_copy_(0, i, x.flip(0))
        return y.index_add(0, i, y)

    CPU.check(f, torch.randn(6, 3), torch.tensor([1, 2, 3, 4, 5, 0]))


def test_a_value_is_not_recomputed_from_an_input_that_has_changed():
    def f(x, i):
        old = x * 2
        x.index_fill_(0, i, 7)
        return old.flip(0) + x

    CPU.check(f, torch.randn(6), torch.tensor([1, 4]))


def test_equal_steps_that_are_returned_or_updated_stay_apart():
    CPU.check(lambda x, i: (x + 1, x + 1, (x + 1).index_fill_(0, i, 0)), torch.randn(6), torch.tensor([2]))


def test_zeros_keep_eagers_sign():
    def f(x):
        return [y.signbit() for y in (x + 0.0, x * 1, x[:, None].sum(1), x * 0.0, x * -0.0, x - 0.0)]

    CPU.check(f, torch.tensor([-0.0, 0.0, -1.0]))


def test_a_one_hot_sum_with_no_match_or_with_nan():
    def f(chosen, term):
        return torch.where(torch.arange(50) == chosen[:, None], term[:, None], 0).sum(1)

    CPU.check(f, torch.tensor([-1, 3, 50, 49]), torch.tensor([math.nan, math.nan, math.inf, 2]))


def test_casts_that_lose_something_are_not_cancelled():
    def f(x, n):
        return x.half().float(), x.int().float(), n.float().long(), n.to(torch.uint8).long(), n.bool().long()

    CPU.check(f, torch.tensor([0.1, 70000.5]), torch.tensor([2**40 + 1, -3]), tolerance=0)


def test_log_softmax_in_parts_on_rows_that_are_not_finite():
    rows = torch.tensor([[-math.inf, -math.inf], [math.inf, 0], [-math.inf, 1], [math.nan, 1], [3e38, -3e38]])
    CPU.check(lambda x: x.log_softmax(1), rows)


@pytest.mark.parametrize(("alpha", "beta"), [(0, 1), (1, 0), (0, 0)])
def test_a_term_scaled_by_zero_hides_nan_where_eager_does(alpha, beta):
    def f(start, x):
        scales = {"alpha": alpha, "beta": beta}
        return (
            start.addmm(x, x, **scales),
            start[None].baddbmm(x[None], x[None], **scales),
            start.addr(x[0], x[1], **scales),
        )

    CPU.check(f, torch.tensor([[1, math.nan], [1, 1]]), torch.tensor([[math.nan, 1], [1, 1]]))


def test_a_symbolic_integer_does_not_wrap():
    def f(x, i, n):
        return x / (n * n * n), i + (n * n * n) % 7, x * 1e19 < n * n * n

    fast = Counted(CPU, f, dynamic=True)
    for n in (5, 2_500_000):
        fast.check(torch.ones(3, dtype=torch.float64), torch.arange(3), n, tolerance=0)
    assert fast.graphs == ["inference"]
