"""Flex attention: its positions, the lists of blocks in its mask, and the gradients of what its functions capture."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from refcompiler.backends import cpu
from refcompiler.backends.device import ProductShape
from tests.harness import CPU, FROM_TORCH_2_16, Counted
from tests.tiles import configs, passes

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
HAS_PANELS = cpu.device().product_panel(ProductShape(1, 512, 512, 512), torch.float32, False) is not None


def heads(target, queries=70, keys=70, batch=1, grad=True):
    return [torch.randn(batch, 2, n, 16, device=target.tensors, requires_grad=grad) for n in (queries, keys, keys)]


def positions(q, k):
    return torch.meshgrid(*(torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2])), indexing="ij")


def attend(scores, v, kept=None):
    """A row that keeps nothing gives zeros."""
    kept = torch.ones_like(scores, dtype=torch.bool) if kept is None else kept
    is_empty = ~kept.any(-1, keepdim=True)
    return scores.masked_fill(~kept & ~is_empty, -math.inf).softmax(-1).masked_fill(is_empty, 0) @ v


def assert_same_with_gradients(got, want, inputs):
    def observe(y):
        return y, torch.autograd.grad(y.square().sum(), inputs, materialize_grads=True)

    assert_close(observe(got), observe(want), **CLOSE)


# Positions


def hashed(score, b, h, i, j):
    return score - 100 * ((i * 1103515245 + j * 12345 + h * 2**33) % 7 < 3)


def narrowed_by_the_user(score, b, h, i, j):
    return score + (i.int() * 1103515245 % 5 == j % 5) + (i * j * j * j * j * 999 > 2**31)


def near_the_ends_of_int32(score, b, h, i, j):
    wrapped = (i + (2**31 - 30) > 0).float() + (-j - (2**31 - 30) < 0) * 2 + ((j << 30) > 0)
    return score + wrapped * (j % 3) + (i - j).abs() // 7 % 3 + ((i - j) % 4 ^ j & 3) / 4


@pytest.mark.parametrize("score_mod", [hashed, narrowed_by_the_user, near_the_ends_of_int32])
def test_positions_are_int64(one_target, score_mod):
    q, k, v = heads(one_target)
    report = one_target.explain(lambda *qkv: flex_attention(*qkv, score_mod))(q, k, v)
    assert_close(report.result, flex_attention(q.detach(), k.detach(), v.detach(), score_mod), **CLOSE)
    assert_same_with_gradients(report.result, attend(score_mod(q @ k.mT / 4, *positions(q, k)), v), (q, k, v))
    assert not report.library_calls


def test_the_positions_of_a_mask_are_int64_inside_a_checkpoint():
    def keeps(b, h, i, j):
        return (i * 2654435761 + j * 40503) % 11 < 5

    (q, k, v), mask = heads(CPU), create_block_mask(keeps, None, None, 70, 70, device="cpu")

    def fn(q, k, v):
        return checkpoint(lambda *qkv: flex_attention(*qkv, block_mask=mask), q, k, v, use_reentrant=False)

    want = attend(q @ k.mT / 4, v, keeps(*positions(q, k)))
    assert_same_with_gradients(CPU.compile(fn, fullgraph=True)(q, k, v), want, (q, k, v))


def test_arithmetic_that_cannot_wrap_stays_in_int32():
    def banded(score, b, h, i, j):
        return torch.where(((i - j).abs() < 20) | (i // 8 == j // 8), score, -math.inf)

    report = CPU.explain(lambda *qkv: flex_attention(*qkv, banded))(*heads(CPU, grad=False))
    assert len({config.lanes for config in (*configs(report), *configs(CPU.explain(torch.exp)(torch.ones(99))))}) == 1


# Lists of blocks


def checkered(b, h, i, j):
    return (i + j) % 3 != 0


def random_mask(q, k, block, batch=(1, 1), has_full=True):
    """A mask whose lists are in no order and end in rubbish, and the scores that it keeps."""
    grid = (*batch, -(-q.shape[2] // block[0]), -(-k.shape[2] // block[1]))
    kinds = torch.randint(3 if has_full else 2, grid, device=q.device)
    kinds[..., 0, :] *= grid[2] == 1  # a row of blocks that lists nothing
    lists = []
    for kind in (1, 2) if has_full else (1,):
        counts = (kinds == kind).sum(-1)
        columns = ((kinds == kind) + torch.rand(grid, device=q.device)).argsort(-1, descending=True)
        is_entry = torch.arange(grid[3], device=q.device) < counts[..., None]
        lists += [counts.int(), torch.where(is_entry, columns, columns * 1000 - 1).int()]
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=block, mask_mod=checkered, seq_lengths=(q.shape[2], k.shape[2]))
    b, h, i, j = positions(q, k)
    kind = kinds[b % batch[0], h % batch[1], i // block[0], j // block[1]]
    return mask, (kind == 2) | ((kind == 1) & checkered(b, h, i, j))


@pytest.mark.parametrize(
    ("lengths", "block", "keywords"),
    [
        ((150, 200), (32, 64), {"batch": (2, 2)}),
        ((150, 200), (64, 32), {"batch": (1, 2), "has_full": False}),
        ((40, 140), (7, 2), {}),
        ((1, 300), (128, 32), {"batch": (2, 1)}),
    ],
    ids=["by batch and head", "no full blocks", "long lists of odd blocks", "one query"],
)
def test_a_mask_counts_by_its_lists_of_blocks(one_target, lengths, block, keywords):
    q, k, v = heads(one_target, *lengths, batch=2)
    mask, kept = random_mask(q, k, block, **keywords)
    report = one_target.explain(lambda *qkv: flex_attention(*qkv, block_mask=mask))(q, k, v)
    assert_same_with_gradients(report.result, attend(q @ k.mT / 4, v, kept), (q, k, v))
    assert lengths[0] == 1 or not report.library_calls


@pytest.mark.parametrize("dynamic", [None, True])
def test_other_lists_and_lengths_in_later_calls(dynamic):
    fast = Counted(CPU, lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask), dynamic=dynamic)
    for lengths in [(100, 150), (100, 150), (130, 200), (170, 270)]:
        q, k, v = heads(CPU, *lengths)
        mask, kept = random_mask(q, k, (32, 64))
        assert_same_with_gradients(fast.compiled(q, k, v, mask), attend(q @ k.mT / 4, v, kept), (q, k, v))
    assert not fast.library_ops


@pytest.mark.skipif(not HAS_PANELS, reason="needs AVX2 or AVX-512")
def test_an_ordinary_mask_still_skips_blocks_and_stores_no_scores():
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 50), None, None, 512, 512, device="cpu")
    report = CPU.explain(lambda *qkv: flex_attention(*qkv, block_mask=mask))(*heads(CPU, 512, 512))
    report.result.sum().backward()
    assert "trim" in passes(report) and "trim" in passes(report, graph=1)
    assert max(kernel.bytes_written for kernel in report.kernels) < 512 * 512


def test_a_library_call_heeds_the_lists_too():
    (q, k, v), points = heads(CPU, 100, 150, batch=2), torch.randn(150, 40) / 4
    mask, kept = random_mask(q, k, (32, 64), batch=(1, 2))

    def score_mod(score, b, h, i, j):
        return score + (points[i] * points[j]).sum()

    report = CPU.explain(lambda *qkv: flex_attention(*qkv, score_mod, mask))(q, k, v)
    assert_same_with_gradients(report.result, attend(q @ k.mT / 4 + points[:100] @ points.T, v, kept), (q, k, v))
    assert len(report.library_calls) == 2


def test_a_mask_with_too_few_rows_of_blocks_is_refused():
    counts, columns = torch.ones(1, 1, 2, dtype=torch.int32), torch.zeros(1, 1, 2, 1, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=16, seq_lengths=(70, 70))
    with pytest.raises(RuntimeError, match="too few rows of blocks"):
        CPU.compile(lambda *qkv: flex_attention(*qkv, block_mask=mask))(*heads(CPU, grad=False))


# Gradients of captured tensors

# Each takes the scores, positions, a number, a vector of 3, points with 3 coordinates and a square table. The last
# dimension is named in every reduction, so that the same function serves for one score and for all of them.
LEARNED = {
    "a number beside a small sum": lambda s, i, j, x, w, p, t: s - x * (p.detach()[i] - p.detach()[j]).square().sum(-1),
    "a number beside a small maximum": lambda s, i, j, x, w, p, t: s * x + (p.detach()[i] * p.detach()[j]).amax(-1),
    "a table alone": lambda s, i, j, x, w, p, t: t[i, j],
    "a number alone": lambda s, i, j, x, w, p, t: x * (i - j).abs() / 8,
    "nothing": lambda s, i, j, x, w, p, t: (i - j).abs() / -8.0,
    "a number that is only compared": lambda s, i, j, x, w, p, t: torch.where(j > x * 20, s, s / 2),
}
LEARNED_IN_THE_LIBRARY = {
    "a number beside a long sum": lambda s, i, j, x, w, p, t: s + x * (t.detach()[i] * t.detach()[j]).mean(-1),
    "a whole vector": lambda s, i, j, x, w, p, t: s + (w * p.detach()[i] * p.detach()[j]).sum(-1),
    "a vector both whole and gathered": lambda s, i, j, x, w, p, t: s * w[j % 3] + w.sum() * (j % 2),
    "rows of a table": lambda s, i, j, x, w, p, t: s + (p[i] * p.detach()[j]).sum(-1),
    "two gathers of one table": lambda s, i, j, x, w, p, t: t[i, j] - t[j, i],
}
IGNORE_THE_SCORE = ("a table alone", "a number alone", "nothing", "two gathers of one table")


@pytest.mark.parametrize("name", [*LEARNED, *LEARNED_IN_THE_LIBRARY])
def test_gradients_of_captured_tensors(one_target, name):
    if FROM_TORCH_2_16 and name in IGNORE_THE_SCORE:
        pytest.skip("PyTorch refuses the backward of a score_mod that ignores the score")
    rule, (q, k, v) = (LEARNED | LEARNED_IN_THE_LIBRARY)[name], heads(one_target)
    shapes = (), (3,), (70, 3), (70, 70)
    learned = [torch.rand(shape, device=one_target.tensors, requires_grad=True) for shape in shapes]

    def fn(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: rule(s, i, j, *learned))

    report = one_target.explain(fn)(q, k, v)
    want = attend(rule(q @ k.mT / 4, *positions(q, k)[2:], *learned), v)
    assert_same_with_gradients(report.result, want, (q, k, v, *learned))
    assert name in LEARNED_IN_THE_LIBRARY or not any("flex" in call.op for call in report.library_calls)


@pytest.mark.parametrize("coordinates", [3, 40], ids=["generated", "in the library"])
def test_float64_with_shared_keys_and_a_gradient_of_the_logsumexp(coordinates):
    q = torch.randn(2, 4, 50, 16, dtype=torch.float64, requires_grad=True)
    k, v = (torch.randn(2, 2, 70, 16, dtype=torch.float64, requires_grad=True) for _ in range(2))
    points, width = torch.randn(70, coordinates).double() / 4, torch.tensor(0.5).double().requires_grad_()

    def score_mod(score, b, h, i, j):
        return score + width * (points[i] * points[j]).sum()

    def fn(q, k, v):
        result, statistics = flex_attention(q, k, v, score_mod, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result, statistics.lse

    def observe(result, logsumexp):
        return result, logsumexp, torch.autograd.grad(result.square().sum() + logsumexp.sum(), (q, k, v, width))

    report = CPU.explain(fn)(q, k, v)
    scores = q @ k.repeat_interleave(2, 1).mT / 4 + width * points[:50] @ points.T
    want = observe(attend(scores, v.repeat_interleave(2, 1)), scores.logsumexp(-1))
    assert_close(observe(*report.result), want, rtol=1e-10, atol=1e-10)
    assert [call.reason for call in report.library_calls if "flex" in call.op and coordinates == 3] == []


# Symbolic numbers


@pytest.mark.parametrize("where", ["mask", "score"])
def test_a_number_that_changes_between_calls_stays_in_the_kernel(one_target, where):
    def scaled(past):
        return lambda score, b, h, i, j: score - (i + past - j).abs() / (2 * past) + score * (past / 64)

    def fn(q, k, v, mask, past):
        return flex_attention(q, k, v, scaled(past) if where == "score" else None, mask)

    def shifted(past):
        return lambda b, h, i, j: j <= i + past

    torch.compiler.reset()
    for past in (20, 45, 31):
        inputs = q, k, v = heads(one_target, 70, 70 + past)
        mask = create_block_mask(shifted(past), None, None, 70, 70 + past, device=one_target.tensors)
        report = one_target.explain(fn, dynamic=past != 20 or None)(q, k, v, mask, past)
        scores, at = q @ k.mT / 4, positions(q, k)
        scores = scaled(past)(scores, *at) if where == "score" else scores
        assert_same_with_gradients(report.result, attend(scores, v, shifted(past)(*at)), inputs)
        assert not [call for call in report.library_calls if "flex" in call.op]
