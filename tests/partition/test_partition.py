"""Whatever the cut saves or recomputes, the gradients are eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import refcompiler
from tests.harness import leaf


@pytest.mark.parametrize("draws", [False, True])
def test_an_output_changed_in_place_before_the_backward(one_target, draws):
    def fn(x, w, target):
        logits = F.dropout(x, 0.5, draws) @ w
        return logits, F.cross_entropy(logits.view(-1, 50), target.view(-1))

    def gradient(call):
        torch.manual_seed(0)
        x, w, target = map(one_target.copy, (torch.randn(2, 8, 32), leaf(32, 50), torch.randint(50, (2, 8))))
        logits, loss = call(x, w, target)
        with torch.no_grad():
            logits /= 0.1
        loss.backward()
        return w.grad, logits, torch.rand(1)

    assert_close(gradient(one_target.compile(fn)), gradient(fn), rtol=1e-4, atol=1e-4)


def test_a_changed_output_that_cannot_be_computed_again_raises():
    x, w, shift = torch.randn(8, 32), leaf(32, 50), torch.ones(50)
    y, loss = refcompiler.compile(lambda x, w, shift: (y := (x * shift[:32]) @ w, y.sin().sum()))(x, w, shift)
    with torch.no_grad():
        y.zero_()
        shift.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Count(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tally):
        ctx.tally = tally.add_(1)
        return x * 2

    @staticmethod
    def backward(ctx, g):
        ctx.tally.add_(10)
        return g * 2, None


def test_an_update_in_a_custom_backward_happens_then(one_target):
    def history(call):
        x, tally, seen = one_target.copy(leaf(3)), one_target.copy(torch.zeros(3)), []
        for _ in range(2):
            y = call(x, tally)
            seen.append(tally.clone())
            tally.mul_(2)
            y.sum().backward()
            seen.append(tally.clone())
        (call(x, tally) + call(x, tally)).sum().backward()
        return seen, tally, x.grad

    assert_close(history(one_target.compile(lambda x, tally: Count.apply(x, tally))), history(Count.apply))


@pytest.mark.parametrize("budget", [0.0, 0.05, 0.5])
def test_a_recomputed_draw_is_the_forwards(budget):
    x, w = torch.ones(64, 64, requires_grad=True), torch.eye(64)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = refcompiler.compile(lambda x, w: F.dropout(F.dropout(x @ w, 0.5) @ w, 0.5))(x, w)
        y.sum().backward()
    assert torch.equal(x.grad, y)


def test_an_unused_draw_still_moves_the_generator():
    def fn(x):
        torch.rand(3), F.dropout(x.sin())
        return x * torch.rand(4)

    for x in torch.zeros(4), leaf(4):
        results = [(torch.manual_seed(1), call(x), torch.rand(1))[1:] for call in (refcompiler.compile(fn), fn)]
        assert_close(*results)
