"""Uses of `torch.func` inside the compiled code. Their training step differentiates through the transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn

from tools.architectures.case import Case, Subject

WIDTH = 8

Weights = dict[str, Tensor]
Network = Callable[[Weights, Tensor], Tensor]  # a module as a function of its weights and its input
Use = Callable[[Network, Weights, Tensor], Any]


def _loss(network: Network) -> Network:
    return lambda weights, x: network(weights, x).logsumexp(-1).square().mean()


def _of_one_sample(network: Network) -> Network:
    return lambda weights, x: network(weights, x.unsqueeze(0)).squeeze(0)


def _direction(weights: Weights) -> Weights:
    return {name: weight.cos() for name, weight in weights.items()}


def gradient(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.grad_and_value(_loss(network))(weights, x)


def per_sample_gradients(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.vmap(func.grad(_loss(_of_one_sample(network))), in_dims=(None, 0))(weights, x)


def ensemble(network: Network, weights: Weights, x: Tensor) -> Any:
    members = {name: torch.stack([weight, -weight, weight.sin()]) for name, weight in weights.items()}
    return func.vmap(network, in_dims=(0, None))(members, x)


def meta_learning(network: Network, weights: Weights, x: Tensor) -> Any:
    """The loss after a step of descent, as in MAML."""
    gradients = func.grad(_loss(network))(weights, x)
    adapted = {name: weight - 0.1 * gradients[name] for name, weight in weights.items()}
    return _loss(network)(adapted, x.flip(-1))


def gradient_penalty(network: Network, weights: Weights, x: Tensor) -> Any:
    slopes = func.grad(_loss(network), argnums=1)(weights, x)
    return (slopes.flatten(1).norm(dim=1) - 1).square().mean()


def pullback(network: Network, weights: Weights, x: Tensor) -> Any:
    output, pull = func.vjp(network, weights, x)[:2]
    return pull(output.tanh())


def pushforward(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.jvp(lambda weights: network(weights, x), (weights,), (_direction(weights),))


def reverse_jacobian(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.vmap(func.jacrev(_of_one_sample(network), argnums=1), in_dims=(None, 0))(weights, x)


def forward_jacobian(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.vmap(func.jacfwd(_of_one_sample(network), argnums=1), in_dims=(None, 0))(weights, x)


def hessian(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.hessian(lambda x: network(weights, x).square().sum())(x)


def laplacian(network: Network, weights: Weights, x: Tensor) -> Any:
    """The trace of each sample's Hessian, as in a physics-informed network."""
    hessians = func.vmap(func.hessian(_loss(_of_one_sample(network)), argnums=1), in_dims=(None, 0))(weights, x)
    return hessians.diagonal(dim1=-2, dim2=-1).sum(-1)


def hessian_times_vector(network: Network, weights: Weights, x: Tensor) -> Any:
    return func.jvp(lambda weights: func.grad(_loss(network))(weights, x), (weights,), (_direction(weights),))[1]


def tangent_kernel(network: Network, weights: Weights, x: Tensor) -> Any:
    jacobians = func.vmap(func.jacrev(_of_one_sample(network)), in_dims=(None, 0))(weights, x)
    flat = [jacobian.flatten(2) for jacobian in jacobians.values()]
    return sum(torch.einsum("aif,bjf->abij", jacobian, jacobian) for jacobian in flat)


def _perceptron() -> nn.Module:
    """Its two like layers are what the search for equal layers looks for."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)), nn.Linear(WIDTH, 3))


def _convolutional() -> nn.Module:
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(4, 3))


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        return x + F.gelu(F.scaled_dot_product_attention(query, key, value, is_causal=True))


def _transformer() -> nn.Module:
    return nn.Sequential(_Attention(), _Attention())


_SHAPE_OF_A_SAMPLE = {_perceptron: (WIDTH,), _convolutional: (2, 6, 6), _transformer: (5, WIDTH)}

USES: list[tuple[Use, Callable[[], nn.Module]]] = [
    (gradient, _transformer),
    (per_sample_gradients, _convolutional),
    (per_sample_gradients, _transformer),
    (ensemble, _convolutional),
    (meta_learning, _perceptron),
    (gradient_penalty, _convolutional),
    (pullback, _perceptron),
    (pushforward, _transformer),
    (reverse_jacobian, _convolutional),
    (forward_jacobian, _perceptron),
    (hessian, _perceptron),
    (laplacian, _perceptron),
    (hessian_times_vector, _perceptron),
    (tangent_kernel, _perceptron),
]


class _Transformed(nn.Module):
    def __init__(self, use: Use, network: nn.Module) -> None:
        super().__init__()
        self.use, self.network = use, network

    def forward(self, x: Tensor) -> Any:
        def network(weights: Weights, x: Tensor) -> Tensor:
            return func.functional_call(self.network, weights, (x,))

        return self.use(network, dict(self.network.named_parameters()), x)


def cases() -> list[Case]:
    return [Case("torch.func", use.__name__ + make.__name__, partial(_subject, use, make)) for use, make in USES]


def _subject(use: Use, make: Callable[[], nn.Module]) -> Subject:
    shape = _SHAPE_OF_A_SAMPLE[make]
    return Subject(_Transformed(use, make()), {"x": torch.randn(4, *shape)}, {"x": torch.randn(7, *shape)})
