"""Tensors that are more than an address and strides, wherever they can reach a kernel."""

import pytest
import torch
import torch.autograd.forward_ad as fw
from torch import nn
from torch.autograd import grad
from torch.testing import assert_close

import refcompiler
from tests.harness import leaf

UNUSUAL = {
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "negated": torch._neg_view,
    "imaginary part of a conjugate": lambda x: torch.complex(x, x).conj().imag,
    "expanded": lambda x: x[:1].expand(x.shape),
    "transposed": lambda x: x.T.contiguous().T,
}


def sine(x):
    return x.sin() * 2


@pytest.mark.parametrize("kind", UNUSUAL)
def test_as_an_input_a_gradient_and_a_saved_value(one_target, kind):
    x, unusual = one_target.copy(leaf(4, 6)), UNUSUAL[kind]

    def observe(call):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unusual):
            hooked = call(x)
        given = unusual(x.detach())
        return call(x.detach()), call(given), grad(call(x), x, given), grad(hooked.sum(), x)

    for _ in "cold", "warm":
        torch.compiler.reset()
        assert_close(observe(one_target.compile(sine)), observe(sine))


@pytest.mark.parametrize("kind", ["zero", "negated", "expanded"])
def test_as_a_library_result(kind):
    with torch.library._scoped_library("gate", "DEF") as library:
        library.define("unusual(Tensor x) -> Tensor")
        library.impl("unusual", lambda x: UNUSUAL[kind](x.clone()), "CPU")
        library.impl("unusual", torch.empty_like, "Meta")

        def fn(x):
            return torch.ops.gate.unusual(x).exp()

        assert_close(refcompiler.compile(fn)(x := torch.randn(4, 6)), fn(x))


def test_a_sparse_gradient():
    x, rows = leaf(5, 3), torch.tensor([1, 1, 4])
    got = grad(nn.functional.embedding(rows, refcompiler.compile(sine)(x), sparse=True).sum(), x)
    assert_close(got, grad(nn.functional.embedding(rows, sine(x)).sum(), x))


def test_the_gradient_of_a_sign_has_no_memory():
    x = leaf(64)
    assert_close(grad(refcompiler.compile(sine)(x).sgn().sum(), x)[0], torch.zeros(64))


def test_training_on_a_hessian_taken_inside():
    net, x = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(32, 2)
    curvature = torch.func.vmap(torch.func.hessian(lambda point: net(point).squeeze()))

    def loss(x):
        return curvature(x).square().mean()

    assert_close(*(grad(call(x), [net[0].weight, net[2].weight]) for call in (refcompiler.compile(loss), loss)))


@pytest.mark.parametrize("trains", [False, True])
def test_a_forward_mode_tangent_is_kept(trains, caplog):
    compiled, x = refcompiler.compile(sine), torch.randn(4, requires_grad=trains)
    compiled(x)
    with fw.dual_level():
        dual = fw.make_dual(x, torch.ones(4))
        assert_close(fw.unpack_dual(compiled(dual) + dual).tangent, x.cos() * 2 + 1)
    assert "runs in eager mode" in caplog.text


def test_a_tangent_on_a_gradient_is_kept():
    x = leaf(4)
    y = refcompiler.compile(sine)(x)
    with fw.dual_level():
        (slope,) = grad(y, x, fw.make_dual(torch.ones(4), torch.full((4,), 3.0)))
        assert_close(fw.unpack_dual(slope).tangent, x.cos() * 6)


def test_batched_gradients():
    def fn(x):
        return x.sin() * x.sum()

    x, jacobian = torch.randn(4), torch.autograd.functional.jacobian
    assert_close(jacobian(refcompiler.compile(fn), x, vectorize=True), jacobian(fn, x))
    y = refcompiler.compile(fn)(x.requires_grad_())
    assert_close(torch.vmap(lambda g: grad(y, x, g, retain_graph=True)[0])(torch.eye(4)), jacobian(fn, x))


def test_a_saved_value_whose_memory_was_freed_is_an_error():
    y = refcompiler.compile(sine)(x := leaf(4096))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        y.sum().backward()


@pytest.mark.parametrize("lazily", [torch._neg_view, lambda x: torch.complex(x, x + 1).conj()], ids=["neg", "conj"])
def test_the_gradient_of_a_result_that_is_negated_or_conjugated_lazily(lazily):
    def f(x):
        piece = x.chunk(2, 2)[-1]
        return piece.reshape(4, -1), piece.expand(-1, -1, 3)

    def gradient(f):
        results = f(lazily(x := torch.arange(24.0).view(3, 4, 2).requires_grad_()))
        incoming = [torch.arange(float(y.numel())).view(y.shape) * (1 + 2j if y.is_complex() else 1) for y in results]
        return results, grad(results, x, [g.mT.contiguous().mT for g in incoming])

    assert_close(gradient(refcompiler.compile(f)), gradient(f))
