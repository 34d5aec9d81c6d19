"""Valid programs whose names, inputs or bodies are unusual."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.harness import CPU, IS_TORCH_2_11, Counted, leaf


def test_a_convolution_beside_a_random_op_under_checkpoint():
    def f(x, w):
        return checkpoint(lambda x: F.conv2d(F.dropout(F.conv2d(x, w)), w), x, use_reentrant=False)

    CPU.check(f, torch.randn(2, 8, 7, 7), leaf(8, 8, 3, 3), tolerance=1e-3)


def test_arguments_named_like_temporaries():
    def f(x, x_nhwc0, x__nhwc0, w, w_nhwc1, convolution_nhwc):
        return F.conv2d(x, w, padding=1) + x_nhwc0 * x__nhwc0 + convolution_nhwc, w_nhwc1 * 2

    images, filters = torch.randn(4, 1, 4, 5, 5), torch.randn(2, 4, 4, 3, 3)
    CPU.check(f, *images[:3], *filters, images[3], tolerance=1e-4)


def test_a_zero_tensor_as_an_input_gets_its_gradient():
    x = torch._efficientzerotensor(4).requires_grad_()
    CPU.compile(lambda x: x.exp() * 3)(x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def branch_writes(x, total):
    def raised(part):
        return part.add_(2).sin()

    return torch.cond(total.sum() > 0, raised, lambda part: part.cos(), (x[1:],))


def loop_writes(x, total):
    def body(i, x):
        total.add_(x)
        return i + 1, x * 2

    return torch.while_loop(lambda i, x: i < 3, body, (torch.tensor(0), x))


@pytest.mark.skipif(IS_TORCH_2_11, reason="its control flow may not write to a tensor")
@pytest.mark.parametrize("fn", [branch_writes, loop_writes])
@torch.no_grad()
def test_a_body_that_writes_to_a_tensor_is_compiled(fn):
    counted = Counted(CPU, fn, fullgraph=True)
    for sign in (1, -1):
        counted.check(torch.randn(4), torch.ones(4) * sign)
    assert len(counted.seen[0].plan.with_bodies()) == 3


def test_a_reduction_whose_symbolic_length_is_zero_when_traced():
    def f(x, weight):
        empty = x.diagonal()[-1:4] + 1
        return F.linear(empty, weight), empty.sum(), empty.cumsum(0)

    CPU.check(f, torch.randn(12, 5), torch.randn(1, 0), dynamic=True)
