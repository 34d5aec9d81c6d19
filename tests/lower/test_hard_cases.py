"""Small programs of the kinds on which compilers have been reported to differ from eager."""

import math

import pytest
import torch
import torch.nn.functional as F

import refcompiler
from tests.harness import CPU, leaf

bf16, inf, nan = torch.bfloat16, math.inf, math.nan


def test_promotion_rounds_numbers_and_keeps_narrow_dtypes(target):
    def fn(half, exponent, small):
        compared = half == 0.7, half < 0.7, half.remainder(0.7)
        return compared, half.ldexp(exponent), half.sum(dtype=torch.bool), small * small + 100, half * exponent[0]

    half = torch.tensor(0.7).to(bf16) * torch.tensor([1, 2, -4, 0.99, 0], dtype=bf16)
    target.check(fn, half, torch.tensor([2.0, -1, 0, 3, 1]), torch.tensor([90, -7, 12], dtype=torch.int8))


def test_low_precision_rounds_after_every_op(target):
    def fn(wide, a, b):
        return wide.half().float() - wide, a * b - b * b + a, F.relu(0.1 - a)

    a = torch.cat([torch.randn(40), torch.tensor([0.1])]).to(bf16)
    target.check(fn, torch.randn(41) * 30, a, torch.randn(41).to(bf16), tolerance=0)


def test_dropout_rounds_its_scale_in_the_backward_too(target):
    target.check(lambda x: F.dropout(x, 0.3), leaf(200, dtype=bf16), tolerance=0 if target.tensors == "cpu" else None)


def test_autocast_and_its_float32_islands_hold_in_the_backward(target):
    def fn(x, first, second):
        with torch.autocast(target.tensors, bf16):
            hidden = F.linear(x, first).tanh()
            with torch.autocast(target.tensors, enabled=False):
                return hidden, hidden.float() @ second

    target.check(fn, leaf(3, 6, dtype=bf16), leaf(5, 6), leaf(5, 2))


def test_division_and_integer_arithmetic_at_the_edges(target):
    def fn(a, b, byte, word, count):
        wide = torch.arange(7, device=a.device) * 900_000_007
        return a // b, a % b, (-byte).sum(), word >> count, word << count, wide + word[0]

    a, b = torch.tensor([6.0, 3e14, 1.5, -1.5, inf]), torch.tensor([0.1, 11, inf, inf, 2])
    word, count = torch.tensor([[-5, 5, -5, 5], [31, 32, 33, 64]], dtype=torch.int32)
    target.check(fn, a, b, torch.tensor([1, 128, 250], dtype=torch.uint8), word.clone(), count.clone())


def test_nan_and_signed_zero(target):
    def fn(x, zero):
        return x.argmax(0), x.min(0), x.clamp(max=0.5), x.log_softmax(0), 1 / (zero + 0.0), 1 / (zero * 1.0)

    x = torch.randn(19, 4)
    x[3, 0] = x[17, 0] = x[18, 1] = nan
    x[:, 2] = -inf
    target.check(fn, x, torch.tensor([-0.0, 0.0]))


def test_reads_come_before_later_writes(target):
    def fn(state, saved, words):
        saved.copy_(state)
        patched = state.slice_scatter(state[:1] * 5, 0, 2, 3)
        low = words.view(torch.uint8) + 1
        state.neg_()
        words[1:] = 3
        return patched, low, state[1]

    target.check(fn, torch.randn(4, 3), torch.zeros(4, 3), torch.tensor([70000, 2, 513], dtype=torch.int32))


def test_identities_give_new_tensors(target):
    target.check(lambda x: (x + 0, x / 1, x.clone(), x.clone(), x.float(), torch.cat([x])), torch.randn(5))


def test_storage_offsets_and_layouts_are_eagers(target):
    def fn(x):
        rest = x.exp().flatten()[4:]
        packed = x.contiguous().view(torch.uint8)
        return rest.as_strided((2, 3), (1, 2)) * 2, rest.as_strided((2,), (3,), 0) * 2, packed ^ 1, x.sin()

    target.check(fn, torch.randn(5, 3).T)


def test_repeated_indices(target):
    def fn(x, values, bins):
        x[[1, 1]] += x[[1, 1]]
        return x * 2, torch.full_like(x[:, 0], inf).scatter_reduce(0, bins, values, "amin")[:2]

    target.check(fn, torch.randn(3, 2), leaf(6), torch.tensor([1, 0, 0, 1, 1, 0]))


@pytest.mark.parametrize(
    "fn",
    [lambda x, i: x.index_select(0, i) + 1, lambda x, i: x.index_add(0, i, x[:2]), lambda x, i: x.gather(0, i)],
    ids=["index_select", "index_add", "gather"],
)
def test_a_negative_index_raises_where_eager_does_not_wrap(target, fn):
    if target.tensors != "cpu":
        pytest.skip("an accelerator reports the fault later")
    x, compiled = torch.randn(4), target.compile(fn)
    with pytest.raises(refcompiler.RefcompilerError, match="out of range"):
        compiled(x, torch.tensor([0, -1]))
    torch.testing.assert_close(compiled(x, torch.tensor([0, 3])), fn(x, torch.tensor([0, 3])))


def test_empty_and_zero_dimensional_tensors(target):
    def fn(empty, one):
        return empty.T @ empty - one, empty.mean(0), empty.prod(), (empty > 0).all(0), one.cumsum(0), one.softmax(-1)

    target.check(fn, torch.randn(0, 3), torch.tensor(2.5))
    with pytest.raises((RuntimeError, IndexError)):
        target.compile(lambda x: F.interpolate(x, size=4))(torch.randn(1, 1, 0, device=target.tensors))
    if target.tensors == "cpu":  # CUDA's eager mode returns a lone integer as it is
        with pytest.raises(RuntimeError, match=r"not implemented|floating point or complex"):
            target.compile(lambda n: n.logcumsumexp(0))(torch.tensor(3))


def test_symbolic_sizes_floor_and_respect_strides(target):
    def fn(x):
        turned = x.permute(2, 0, 1).sin()
        return turned.flatten().flip(0)[::3] + 1, turned[1:].reshape(-1, x.size(1)), x.flatten().roll(-5)

    target.check(fn, torch.randn(2, 5, 3), dynamic=True)


def test_a_slice_bound_read_from_data_is_clamped(target, whole_graphs):
    def fn(x, lengths):
        n = lengths.sum().item()
        return x[n:] + 1, x[: n * 5].sum(0), x[-n:].abs(), x[: n - 20] * 2

    target.check(fn, torch.randn(7, 2), torch.tensor([1, 2]), fullgraph=True)


def test_reductions_keep_their_accuracy_and_order(target):
    def fn(offset, byte, x):
        return (x * 1e22).std(0), byte.amin(), byte.argmin(), (x.T + 1).argmin(), offset.cumsum(0)

    offset = torch.randn(3000) + 1e5
    target.check(fn, offset, torch.randint(30, 99, (37,), dtype=torch.uint8), torch.randn(9, 5))
    # A GPU's eager mode loses the fourth digit of this variance, so float64 is the reference.
    variance = target.compile(lambda x: x.var())(target.copy(offset))
    torch.testing.assert_close(variance.cpu(), offset.double().var().float())


def test_windows_and_padding_at_the_edges(target):
    def fn(x, w):
        pooled = F.avg_pool2d(x, 3, 2, ceil_mode=True, count_include_pad=False)
        return pooled, F.pad(x, (-1, 2, 3, -2), "reflect"), F.pad(x.exp(), (-2, 0)) @ w

    target.check(fn, leaf(1, 6, 6), leaf(4, 2), tolerance=1e-5)


def test_fusion_waits_for_whole_results(target):
    def fn(x, rows, q, temperature):
        totals = x.new_zeros(2).index_add(0, rows, x)
        weights = (q @ q.mT / temperature).softmax(-2)
        return x / totals[rows], weights @ q, weights / weights.amax((0, 2), keepdim=True)

    target.check(fn, torch.rand(33) + 1, torch.arange(33) % 2, torch.randn(2, 5, 3), torch.tensor(1.3))


def test_draws_follow_eagers_generator(target):
    def fn(x, mean, std):
        return x + torch.rand_like(x), torch.normal(mean, std), F.dropout(x, 0.3), torch.randn(3, device=x.device)

    target.check(fn, torch.ones(7, 4).T, torch.randn(5).to(bf16), torch.rand(5))


def test_orthogonal_polynomials_at_their_ends_and_beyond():
    chebyshev = [f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"]
    others = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]

    def f(x, n):
        of_any_degree = [getattr(torch.special, name)(x[:, None], n) for name in chebyshev]
        return of_any_degree, [getattr(torch.special, name)(x, k) for name in chebyshev + others for k in (0, 1, 9)]

    x = torch.tensor([-3, -1, -0.99, -0.3, 0, 0.5, 1, 1.01, 2], dtype=torch.float64)
    assert not CPU.check(f, x, torch.tensor([-2, -0.5, 0, 1, 2, 3.7, 8, 21])).library_calls


@pytest.mark.parametrize("kind", "tuvw")
def test_chebyshev_polynomials_that_overflow_become_nan_where_eagers_do(kind):
    function = getattr(torch.special, f"chebyshev_polynomial_{kind}")
    report = CPU.check(lambda x, n: function(x, n), torch.tensor([[1e7], [-1e7], [1e30]]), torch.arange(12.0))
    assert report.result.isinf().any() and report.result.isnan().any() and not report.library_calls


def test_a_result_that_overlaps_itself_is_written_in_eagers_order():
    def fn(x, column):
        return x.unfold(1, 3, 1).select_scatter(column, 2, -1)

    assert CPU.check(fn, torch.arange(96.0).view(6, 16), -torch.ones(6, 14)).library_calls


def test_a_negated_index_gives_the_layout_that_it_gives_in_eager():
    def fn(x, index):
        return x[:, index][:, :, 1]

    x, index = torch.randn(4, 33), torch._neg_view(-torch.arange(8).view(4, 2).T)
    got, want = refcompiler.compile(fn)(x, index), fn(x, index)
    assert torch.equal(got, want) and got.stride() == want.stride()


def test_a_norm_whose_squares_overflow_gives_nan(one_target):
    def fn(x):
        return F.layer_norm(x, (64,)), F.group_norm(x[:, None], 1)

    x = torch.randn(3, 64) * torch.tensor([[1e30], [1e15], [1]])
    # Eager gives NaN or zeros for the first row, depending on the kernel.
    assert all(y[0].isnan().all() and y[1:].isfinite().all() for y in one_target.compile(fn)(one_target.copy(x)))
    one_target.check(fn, x[1:], tolerance=1e-4)
