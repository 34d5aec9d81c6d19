"""`create_graph=True` through a compiled function gives eager's answer, to any order."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import refcompiler
from tests.harness import FROM_TORCH_2_16, Counted, leaf


def orders(fn, count, *inputs):
    """Each order differentiates the squared norm of the one before."""
    torch.manual_seed(1)
    found, loss = [], fn(*inputs).square().sum()
    for _ in range(count):
        found.append(grad(loss, inputs, create_graph=True, materialize_grads=True))
        loss = sum(g.square().sum() for g in found[-1])
    return found, torch.rand(1)


def test_three_orders_run_as_generated_code(one_target):
    compiled = Counted(one_target, lambda x, w: (x * w).sin().sum(0).tanh())
    inputs = [one_target.copy(leaf(*shape, dtype=torch.float64)) for shape in ((3, 5), (5,))]
    assert_close(orders(compiled.compiled, 3, *inputs), orders(compiled.fn, 3, *inputs))
    assert compiled.graphs.count("forward") >= 4
    assert not compiled.library_ops


def test_symbolic_sizes_compile_once(one_target):
    compiled, counts = Counted(one_target, lambda x: x.softmax(-1).cumsum(0) / x.size(0), dynamic=True), []
    for shape in (4, 7), (6, 9):
        x = one_target.copy(leaf(*shape, dtype=torch.float64))
        assert_close(orders(compiled.compiled, 2, x), orders(compiled.fn, 2, x))
        counts.append(len(compiled.graphs))
    assert counts[0] == counts[1]


def penalty(critic, x):
    (slope,) = grad(critic(x).sum(), x, create_graph=True)
    return critic(x.detach()).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


def force_error(energy, x):
    (force,) = grad(energy(x).sum(), x, create_graph=True)
    return (force + x).square().mean()


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, x):
        distances = ((x[:, None] - x).square().sum(-1) + 0.1).sqrt()
        return self.net((-((distances[..., None] - torch.arange(4, device=x.device)) ** 2)).exp())


def critic():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.LayerNorm(36), nn.Linear(36, 1))


@pytest.mark.parametrize(("make", "loss", "shape"), [(critic, penalty, (3, 2, 5, 5)), (Energy, force_error, (6, 3))])
def test_training_on_a_gradient_cold_and_warm(one_target, make, loss, shape, tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path))
    model, x = make().to(one_target.tensors), one_target.copy(leaf(*shape))

    def gradients(call):
        return grad(loss(call, x), list(model.parameters()), materialize_grads=True)

    want, entries = gradients(model), []
    for _ in range(2):
        torch.compiler.reset()
        assert_close(gradients(one_target.compile(model)), want, rtol=1e-4, atol=1e-5)
        entries.append(set(tmp_path.iterdir()))
    assert entries[0] == entries[1]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * 5 * ctx.saved_tensors[0] ** 2  # not the true slope, so that it shows whose rule ran


def updates_a_copy(x):
    y = x.exp()
    return y.clone().mul_(x)[1:]


def stops_a_gradient(x):
    with torch.no_grad():
        scale = x.sum()
    return (x * scale).sin() * x.detach()


def breaks_the_graph(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y * x


PROGRAMS = {
    "draws": lambda x: F.dropout(x.sin(), 0.5) * torch.rand_like(x) * x,
    "custom backward": lambda x: Cube.apply(x.sin()),
    "checkpoint": lambda x: checkpoint(lambda x: F.dropout(x.sin(), 0.3) * x, x, use_reentrant=False),
    "updates a copy": updates_a_copy,
    "stops a gradient": stops_a_gradient,
    "breaks the graph": breaks_the_graph,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_second_derivative_is_eagers(name):
    x = leaf(4, 3, dtype=torch.float64)
    assert_close(orders(refcompiler.compile(PROGRAMS[name]), 2, x), orders(PROGRAMS[name], 2, x))


def test_statistics_move_once():
    eager, x = nn.BatchNorm1d(3).double(), leaf(6, 3, dtype=torch.float64)
    ours = copy.deepcopy(eager)
    compiled = refcompiler.compile(ours)
    assert_close(orders(lambda x: compiled(x).sin(), 2, x), orders(lambda x: eager(x).sin(), 2, x))
    assert_close(ours.state_dict(), eager.state_dict())


@pytest.mark.parametrize("vectorize", [False, True])
def test_functional_hessian(vectorize):
    def fn(x):
        return (x.sin() * x.sum()).sum()

    x, hessian = torch.randn(4), torch.autograd.functional.hessian
    assert_close(hessian(refcompiler.compile(fn), x, vectorize=vectorize), hessian(fn, x))


def test_an_input_that_has_changed_since_is_refused():
    x, scale = leaf(4), torch.ones(4)
    y = refcompiler.compile(lambda x, scale: (x + scale).exp())(x, scale)
    scale.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(y.sum(), x, create_graph=True)[0].sum().backward()


def test_an_op_with_no_second_derivative_raises_only_when_asked():
    def fn(x):
        return torch.cdist(x, x * 2, p=3.0)

    x = leaf(4, 3)
    (first,) = grad(refcompiler.compile(fn)(x).sum(), x, create_graph=True)
    assert_close(first, grad(fn(x).sum(), x)[0])
    if FROM_TORCH_2_16:  # which has one
        assert_close(grad(first.sum(), x), grad(grad(fn(x).sum(), x, create_graph=True)[0].sum(), x))
        return
    with pytest.raises(RuntimeError, match="_cdist_backward"):
        first.sum().backward()


def test_a_first_order_backward_lets_the_inputs_go():
    x = leaf(64) * 2
    memory = weakref.ref(x.untyped_storage())
    y = refcompiler.compile(lambda x: x.sin().sum())(x)
    y.backward()
    del x
    gc.collect()
    assert memory() is None


UNREAD = {
    "a mean": lambda x, w: (x.mean(0) * w).sin(),
    "a sum that is only added": lambda x, w: x + w.sin(),
    "a reshaped product": lambda x, w: (x.view(4, 16, 8).sum(1, True) @ torch.ones(8, 8).to(x).tril() * w).sin(),
    "a result that autograd saves": lambda x, w: (x.sum(0).div(9).softmax(0)[None] @ w[:, None]).sin(),
    "a value changed later": lambda x, w: x.mean(0).mul_(3).mul(w).sin(),
}


@pytest.mark.parametrize(
    ("name", "has_history", "dynamic"), [("a mean", False, True), *((name, True, False) for name in UNREAD)]
)
def test_an_input_that_the_backward_never_reads_is_freed_and_not_missed(name, has_history, dynamic):
    source, w = leaf(64, 8, dtype=torch.float64), leaf(8, dtype=torch.float64)

    def forgetting(fn):
        def call(source, w):
            x = source * 2 if has_history else source.detach() * 2
            memory, result = weakref.ref(x.untyped_storage()), fn(x, w)
            del x
            assert memory() is None
            return result

        return call

    def derivatives(fn):
        inputs = (source, w) if has_history else (w,)
        return orders(lambda *_: forgetting(fn)(source, w), 2, *inputs)

    compiled = refcompiler.compile(UNREAD[name], dynamic=dynamic)
    compiled(source * 2 if has_history else source.detach() * 2, w)
    assert_close(derivatives(compiled), derivatives(UNREAD[name]))


def test_batched_gradients_do_not_miss_a_freed_input():
    x, w, fn = torch.randn(64, 8), leaf(8), UNREAD["a mean"]
    got, want = (grad(f(x * 2, w), w, torch.eye(8), is_grads_batched=True) for f in (refcompiler.compile(fn), fn))
    assert_close(got, want)


SAMPLE = "cumprod index_select linalg.solve logsumexp nn.functional.conv1d nn.functional.group_norm std take_along_dim"


@pytest.mark.parametrize("name", SAMPLE.split())
def test_gradgradcheck_over_a_sample_of_opinfo(name):
    pytest.importorskip("expecttest")
    from tools import gradgradcheck

    assert gradgradcheck.check(name)
