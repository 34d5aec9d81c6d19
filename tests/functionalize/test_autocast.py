"""Autocast gives eager's dtypes and values, wherever it is entered and wherever backward is called."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests import fake_gpu
from tests.fake_gpu.cases import AUTOCAST
from tests.harness import leaf


def assert_same(got, want, dtype):
    """Dtypes exactly, and values to a step of the low precision, since the order of a sum is free."""
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(got, want, rtol=2 * step, atol=step)


def block(x, w, bias):
    hidden = F.gelu(F.linear(x, w, bias))
    with torch.autocast(x.device.type, enabled=False):
        exact = hidden.float() @ w
    return hidden, exact


def step(fn, args, around_forward, around_backward):
    with around_forward():
        outputs = fn(*args)
    with around_backward():
        return outputs, torch.autograd.grad(outputs, args, [torch.ones_like(x) for x in outputs])


@pytest.mark.parametrize(("entered", "dtype"), [("outside", torch.bfloat16), ("inside", torch.float16)])
def test_forward_and_backward(target, entered, dtype):
    def autocast():
        return torch.autocast(target.tensors, dtype)

    def inside(*args):
        with autocast():
            return block(*args)

    fn, around = (inside, contextlib.nullcontext) if entered == "inside" else (block, autocast)
    args = [target.copy(x) for x in (leaf(4, 8), leaf(8, 8), leaf(8))]
    want = step(fn, args, around, contextlib.nullcontext)
    compiled = target.compile(fn, fullgraph=True)
    # Under autocast, eager's backward would round the float32 product, which PyTorch advises against. Ours does not.
    for around_backward in (autocast, contextlib.nullcontext):
        got = step(compiled, args, around, around_backward)
        assert_same(got, want, dtype)
        assert [x.dtype for x in got[0]] == [dtype, torch.float32]


def test_a_float32_backward_stays_float32_when_called_under_autocast(target):
    args = [target.copy(leaf(4, 8)), target.copy(leaf(8, 8))]

    def fn(x, w):
        return ((x @ w).sin(),)

    plain = contextlib.nullcontext
    got = step(target.compile(fn), args, plain, lambda: torch.autocast(target.tensors, torch.bfloat16))
    torch.testing.assert_close(got, step(fn, args, plain, plain))


def test_one_function_with_and_without_autocast(target):
    x, w = target.copy(torch.randn(4, 8)), target.copy(torch.randn(8, 8))
    compiled = target.compile(lambda x, w: (x @ w).relu())
    for dtype in (torch.bfloat16, None, torch.float16, torch.bfloat16):
        with torch.autocast(target.tensors, dtype, enabled=dtype is not None):
            torch.testing.assert_close(compiled(x, w), (x @ w).relu())


def test_training_with_a_grad_scaler(target):
    """The first scale overflows float16, so the scaler must see infinities, skip those steps, and back off."""

    def train(model, run):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.05), torch.amp.GradScaler(target.tensors, 2.0**20)
        scales = []
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(target.tensors, torch.float16):
                loss = F.mse_loss(run(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.state_dict()

    reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(target.tensors)
    model, x, y = copy.deepcopy(reference), target.copy(torch.randn(4, 8)), target.copy(torch.randn(4, 2))
    scales, weights = train(model, target.compile(model, mode="reduce-overhead"))
    eager_scales, eager_weights = train(reference, reference)
    assert scales == eager_scales
    assert scales[0] < 2.0**20
    assert scales[-1] == scales[-2]
    assert_same(weights, eager_weights, torch.float16)


@pytest.mark.parametrize("case", AUTOCAST)
def test_on_fake_gpus_a_step_has_one_ir_and_eagers_dtypes(case):
    """The worker has also run each plan in the interpreter, against the IR evaluator."""
    cuda, xpu = (fake_gpu.outcome(gpu, case) for gpu in fake_gpu.GPUS)
    assert cuda["dtypes"] == cuda["eager_dtypes"]
    assert xpu["dtypes"] == xpu["eager_dtypes"]
    assert cuda["ir"] == xpu["ir"]


@pytest.mark.parametrize("gpu", fake_gpu.GPUS)
def test_fake_gpus_follow_their_own_autocast_list(gpu):
    """The CPU's list leaves these three in low precision."""
    assert fake_gpu.outcome(gpu, "sum_exp_pow")["dtypes"][:3] == ["torch.float32"] * 3
