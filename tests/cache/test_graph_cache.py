"""A warm compile must skip work, and behave as a cold one does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from refcompiler import pipeline
from tests.harness import leaf


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMPILER_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def stages(monkeypatch):
    """The names of the stages that run, as they do."""
    ran = []
    for name in ("functionalize", "lower"):
        real = getattr(pipeline, name)
        monkeypatch.setattr(pipeline, name, lambda *a, name=name, real=real: ran.append(name) or real(*a))
    return ran


def restart(stages):
    torch.compiler.reset()
    stages.clear()


def test_warm_inference_skips_tracing(stages):
    def fn(x, total):
        total.add_(x.sum())
        return F.gelu(x).softmax(-1)

    for expected in (["functionalize", "lower"], []):
        restart(stages)
        x, total = torch.randn(4, 20), torch.zeros(())
        torch.testing.assert_close(refcompiler.compile(fn)(x, total), F.gelu(x).softmax(-1))
        torch.testing.assert_close(total, x.sum())
        assert total._version > 0
        assert stages == expected


def train_twice(model, call, x):
    first, second = call(x), call(x * 2)
    first.square().sum().backward(retain_graph=True)
    (first.sum() + second.square().sum()).backward()
    return first, [p.grad for p in model.parameters()], list(model.buffers())


def test_warm_training_skips_tracing(stages):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4))
    x = torch.randn(5, 3, 8, 8)
    eager = copy.deepcopy(model)
    want = train_twice(eager, eager, x)
    for expected in (["functionalize", "lower", "lower"], []):
        restart(stages)
        ours = copy.deepcopy(model)
        torch.testing.assert_close(train_twice(ours, refcompiler.compile(ours), x), want, rtol=1e-4, atol=1e-4)
        assert stages == expected


def test_warm_training_keeps_autograds_checks(stages):
    def fn(x, w):
        return (x @ w.T).tanh(), x.sin(), x.argmax()

    x, w = leaf(3, 4), leaf(5, 4)
    refcompiler.compile(fn)(x, w)[0].sum().backward()
    restart(stages)
    compiled = refcompiler.compile(fn)
    y, _, position = compiled(x, w)
    assert stages == []
    assert not position.requires_grad
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (want,) = torch.autograd.grad(fn(x, w)[0].sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, want)
    torch.testing.assert_close(*(torch.autograd.grad(g.square().sum(), w) for g in (gradient, want)))
    y = compiled(x, w)[0]
    with torch.no_grad():
        w.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_symbolic_sizes_skip_tracing(stages):
    def fn(x):
        return x[:, 1:].reshape(-1).cumsum(0)

    for expected in (["functionalize", "lower"], []):
        restart(stages)
        compiled = refcompiler.compile(fn, dynamic=True)
        for x in (torch.randn(4, 9), torch.randn(6, 5)):
            torch.testing.assert_close(compiled(x), fn(x))
        assert stages == expected


def test_whatever_changes_the_answer_changes_the_key(stages):
    def run(x, scale=2.0, autocast=False, **keywords):
        def fn(x):
            return (x @ x.T) * scale + torch.ones(1)

        restart(stages)
        with torch.autocast("cpu", enabled=autocast):
            torch.testing.assert_close(refcompiler.compile(fn, dynamic=False, **keywords)(x), fn(x))
        assert "functionalize" in stages

    x = torch.randn(6, 6)
    run(x)
    run(x.T)
    run(x.double())
    run(x, scale=3.0)
    run(x, autocast=True)
    run(x.clone().requires_grad_())
    run(x, options={"numerics": "fast"})


def test_a_function_that_may_change_under_its_name_is_always_traced(stages):
    for offset in (1, 2):
        restart(stages)
        shift = torch.compiler.allow_in_graph(lambda x, offset=offset: x + offset)
        assert refcompiler.compile(lambda x, shift=shift: shift(x))(torch.zeros(3)).tolist() == [offset] * 3


def test_damaged_entries_are_rebuilt(stages, tmp_path, caplog):
    x = torch.randn(7)
    refcompiler.compile(torch.sin)(x)
    entries = list((tmp_path / "cache").glob("*.graph"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-40])
    restart(stages)
    torch.testing.assert_close(refcompiler.compile(torch.sin)(x), x.sin())
    assert entries
    assert stages == ["functionalize", "lower"]
    assert "damaged" in caplog.text


def test_the_default_dtype_is_in_the_key(stages):
    x = torch.tensor([16777216, 16777217, 16777218])
    for dtype in torch.float32, torch.float64:
        restart(stages)
        torch.set_default_dtype(dtype)
        try:
            assert torch.equal(refcompiler.compile(lambda x: x > 16777216.5)(x), x > 16777216.5)
        finally:
            torch.set_default_dtype(torch.float32)


def test_a_warm_graph_keeps_the_guards_that_tracing_added(stages):
    def fn(x, y):
        return torch.ops.aten.broadcast_tensors([x[:, :4], y])[0].contiguous().view(-1) + F.pad(x, (0, -3)).sum()

    for expected in (["functionalize", "lower"], []):
        restart(stages)
        compiled = refcompiler.compile(fn, dynamic=True)
        compiled(torch.randn(5, 9), torch.randn(5, 1))
        assert stages == expected
        for columns in 7, 4, 3:
            args = torch.randn(6, columns), torch.randn(6, 1)
            torch.testing.assert_close(compiled(*args), fn(*args))


def test_aliased_inputs_and_views_of_them_skip_tracing(stages):
    def fn(a, b):
        a.mul_(2)
        return a[1:], b + 1

    def run(call, second):
        x = torch.arange(8.0)
        view, total = call(x[:4], x[second : second + 4])
        return x, view, total, view._base is x

    for cold in True, False:
        for second in 2, 3:
            restart(stages)
            torch.testing.assert_close(run(refcompiler.compile(fn, dynamic=False), second), run(fn, second))
            assert bool(stages) == cold


def test_a_tensor_subclass_skips_tracing(stages):
    from torch.testing._internal.two_tensor import TwoTensor

    for expected in (["functionalize", "lower", "lower"], []):
        restart(stages)
        x = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
        refcompiler.compile(lambda x: x.sin())(x).sum().backward()
        torch.testing.assert_close((x.grad.a, x.grad.b), (x.a.cos(), x.b.cos()))
        assert stages == expected


def test_a_float64_input_with_no_dimensions_is_no_constant():
    for _ in range(2):
        torch.compiler.reset()
        compiled = refcompiler.compile(lambda x, scale: (x * scale).sin().sum())
        for value in 2.0, 3.0:
            x, scale = torch.randn(4).double().requires_grad_(), torch.tensor(value).double()
            (slope,) = torch.autograd.grad(compiled(x, scale), x, scale + 1, create_graph=True)
            (curvature,) = torch.autograd.grad(slope.sum(), x)
            torch.testing.assert_close(curvature, -(x * value).sin() * value**2 * (value + 1))


@pytest.mark.parametrize("make", [lambda x: x @ x[0].T, lambda x: x.transpose(0, 2).reshape(2, 3, 4)])
def test_views_of_an_unsafe_view_skip_tracing(stages, tmp_path, make):
    def halves(x):
        y = make(x.sin())
        return y[:1], y[1:]

    def gradient(fn):
        x = torch.arange(24.0).view(2, 3, 4).requires_grad_()
        first, second = fn(x)
        assert first._base is second._base
        first.mul_(3)
        return first, second, torch.autograd.grad(second._base.sum(), x)

    for _ in range(2):
        restart(stages)
        torch.testing.assert_close(gradient(refcompiler.compile(halves)), gradient(halves))
    assert not stages
    # PyTorch reads freed memory to pickle this record, which seldom shows.
    assert not any(b"_unsafe_view_ViewMeta" in path.read_bytes() for path in tmp_path.rglob("*.graph"))
