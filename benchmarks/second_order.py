"""Workloads that train on their own gradient: a critic with a gradient penalty, and a force field.

Only the network is compiled. The step differentiates through it twice, which Inductor refuses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workload import Function, Step, Workload


@dataclass(frozen=True)
class GradientPenalty(Workload):
    """The critic's step of WGAN-GP, on real images, generated ones and their mixtures."""

    def step(self, function: Function) -> Step:
        (real, generated, mixed), leaves = self.inputs, list(self._leaves().values())

        def train() -> Any:
            x = mixed.detach().requires_grad_()
            (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
            penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
            loss = function(generated).mean() - function(real).mean() + 10 * penalty
            return loss, torch.autograd.grad(loss, leaves)

        return train


@dataclass(frozen=True)
class ForceMatching(Workload):
    """Forces are the gradient of a learned energy, and both are fitted to given ones."""

    def step(self, function: Function) -> Step:
        (positions, elements, neighbours, energies, forces), leaves = self.inputs, list(self._leaves().values())

        def train() -> Any:
            x = positions.detach().requires_grad_()
            energy = function(x, elements, neighbours)
            (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
            loss = F.mse_loss(-slope, forces) + 0.01 * F.mse_loss(energy, energies)
            return loss, torch.autograd.grad(loss, leaves)

        return train


def critic(widths: tuple[int, ...] = (3, 32, 64, 128), side: int = 32) -> nn.Module:
    """Strided convolutions with layer norms, since a batch norm would tie the samples' gradients together."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        side //= 2
        layers += nn.Conv2d(before, after, 4, 2, 1), nn.LayerNorm([after, side, side]), nn.LeakyReLU(0.2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * side * side, 1, bias=False))


class ForceField(nn.Module):
    """SchNet with a Bessel basis: each atom gathers its neighbours' features, filtered by their distance."""

    def __init__(self, width: int = 64, waves: int = 32, layers: int = 3, cutoff: float = 5.0) -> None:
        super().__init__()

        def network(before: int, after: int) -> nn.Module:
            return nn.Sequential(nn.Linear(before, width), nn.SiLU(), nn.Linear(width, after))

        self.cutoff, self.embedding, self.head = cutoff, nn.Embedding(10, width), network(width, 1)
        self.register_buffer("frequencies", torch.arange(1, waves + 1) * torch.pi / cutoff)
        self.filters = nn.ModuleList(network(waves, width) for _ in range(layers))
        self.updates = nn.ModuleList(network(width, width) for _ in range(layers))

    def forward(self, positions: Tensor, elements: Tensor, neighbours: Tensor) -> Tensor:
        molecule = torch.arange(len(positions), device=positions.device)[:, None, None]
        distance = (positions[:, :, None] - positions[molecule, neighbours]).norm(dim=-1, keepdim=True)
        basis = torch.sin(distance * self.frequencies) / distance
        envelope = 0.5 * (torch.cos(distance * torch.pi / self.cutoff) + 1) * (distance < self.cutoff)
        x = self.embedding(elements)
        for shape, update in zip(self.filters, self.updates, strict=True):
            x = x + update((x[molecule, neighbours] * shape(basis) * envelope).sum(2))
        return self.head(x).sum((1, 2))


def _gradient_penalty(device: torch.device) -> Workload:
    torch.manual_seed(0)
    (real, generated), share = torch.randn(2, 64, 3, 32, 32, device=device), torch.rand(64, 1, 1, 1, device=device)
    images = real, generated, real.lerp(generated, share)
    return GradientPenalty(critic().to(device), images, torch.ones((), device=device))


def _force_field(device: torch.device, molecules: int = 16, atoms: int = 48, near: int = 24) -> Workload:
    torch.manual_seed(0)
    positions, forces = 2 * torch.randn(2, molecules, atoms, 3)
    neighbours = torch.cdist(positions, positions).argsort()[..., 1 : near + 1].contiguous()
    given = positions, torch.randint(10, (molecules, atoms)), neighbours, torch.randn(molecules), forces
    return ForceMatching(ForceField().to(device), tuple(x.to(device) for x in given), torch.ones((), device=device))


SECOND_ORDER: dict[str, Callable[[torch.device], Workload]] = {
    "gradient_penalty_train": _gradient_penalty,
    "force_field_train": _force_field,
}
