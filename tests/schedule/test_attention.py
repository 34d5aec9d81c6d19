import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import CPU, leaf


def is_fused(report):
    return any("attention" in call.op for call in report.library_calls)


def heads(dtype=torch.float32, grad=False):
    return [leaf(1, 2, 256, 8, dtype=dtype).requires_grad_(grad) for _ in range(3)]


def plain(q, k, v):
    return F.dropout((q @ k.transpose(-2, -1) / math.sqrt(8)).softmax(-1), 0.1, training=False) @ v


def test_written_out_attention_is_fused_forward_and_backward():
    assert is_fused(CPU.check(plain, *heads(grad=True), tolerance=1e-4))


def test_a_row_that_is_all_masked_stays_nan():
    def masked(q, k, v, mask):
        return torch.matmul(torch.softmax(torch.matmul(q, k.mT) * 0.3 + mask, dim=-1), v)

    mask = torch.full((256, 256), -math.inf).triu(0)
    assert is_fused(CPU.check(masked, *heads(), mask, tolerance=1e-4))


def test_half_precision_needs_fast_numerics():
    assert not is_fused(CPU.explain(plain)(*heads(torch.bfloat16)))
    assert is_fused(CPU.explain(plain, options={"numerics": "fast"})(*heads(torch.bfloat16)))


def over_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def weights_returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def query_changed_meanwhile(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    q.zero_()
    return weights @ v


@pytest.mark.parametrize("fn", [over_queries, weights_returned, query_changed_meanwhile])
def test_lookalikes_are_left_alone(fn):
    assert not is_fused(CPU.check(fn, *heads(), tolerance=1e-4))
