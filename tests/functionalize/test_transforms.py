"""Passes over a captured graph leave alone what they do not understand, such as the tensors of `torch.func`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import refcompiler
from tests.harness import CPU, Counted


def two_like_layers():
    return nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(4, 4), nn.Tanh(), nn.Softplus(), nn.ELU())))


def weights_of(network):
    return {name: weight.detach() for name, weight in network.named_parameters()}


TRANSFORMS = {
    "gradient": func.grad,
    "per-sample gradients": lambda loss: func.vmap(func.grad(loss), in_dims=(None, 0)),
    "hessian": lambda loss: func.hessian(loss, argnums=1),
    "directional derivative": lambda loss: lambda weights, x: func.jvp(loss, (weights, x), (weights, x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_over_like_layers(name):
    network = two_like_layers()
    transformed = TRANSFORMS[name](lambda weights, x: func.functional_call(network, weights, x).square().sum())
    args = weights_of(network), torch.randn(3, 4)
    assert_close(refcompiler.compile(transformed, fullgraph=True)(*args), transformed(*args))


def test_an_ensemble():
    members = [two_like_layers() for _ in range(3)]
    skeleton = copy.deepcopy(members[0]).to("meta")
    ensemble = func.vmap(lambda weights, x: func.functional_call(skeleton, weights, x), in_dims=(0, None))
    CPU.check(ensemble, func.stack_module_state(members)[0], torch.randn(2, 4), fullgraph=True)


def test_per_sample_gradients_of_layers_that_work_in_place():
    blocks = (layer for _ in range(2) for layer in (nn.Conv1d(2, 2, 3), nn.GroupNorm(1, 2), nn.ReLU(inplace=True)))
    network = nn.Sequential(*blocks, nn.Flatten())

    def loss(weights, x, label):
        return F.cross_entropy(func.functional_call(network, weights, x[None]), label[None])

    per_sample = func.vmap(func.grad(loss), in_dims=(None, 0, 0))
    args = weights_of(network), torch.randn(3, 2, 6), torch.tensor([0, 3, 1])
    assert_close(refcompiler.compile(per_sample, fullgraph=True)(*args), per_sample(*args))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_updates_and_pieces_under_vmap():
    def updated(x):
        y = x * 2
        y.t().tril_()
        y.add_(1)
        return y.chunk(2)

    x = torch.randn(3, 4, 4)
    assert_close(refcompiler.compile(func.vmap(updated), fullgraph=True)(x), func.vmap(updated)(x))


def test_a_users_function_is_not_taken_for_the_op_of_its_name():
    @torch.compiler.allow_in_graph
    def masked_fill_(x):
        return x * 2

    @torch.compiler.allow_in_graph
    def _foreach_add_(first, second):
        return [first[0] + second[1]]

    CPU.check(lambda x: (masked_fill_(x[0].expand(3, 4)), _foreach_add_([x, x], [x, x * 3])), torch.randn(3, 4))


def test_attention_in_a_users_function_follows_the_choice_of_kernel():
    @torch.compiler.allow_in_graph
    def mix(x):
        return F.scaled_dot_product_attention(x, x, x)

    compiled, x = Counted(CPU, lambda x: mix(x)), torch.randn(1, 1, 4, 8)
    compiled.check(x)
    with sdpa_kernel(SDPBackend.MATH):
        compiled.check(x)
    assert len(compiled.graphs) == 2
