"""Workloads off the path of transformers: a graph network, a UNet, a depthwise network and a float64 simulation.

They are written out here, with random weights, so that they need no other package.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workload import Workload


def _scatter(rows: Tensor, to: Tensor, count: int, how: str) -> Tensor:
    """As torch_geometric aggregates messages."""
    index, zeros = to[:, None].expand_as(rows), rows.new_zeros(count, rows.shape[1])
    if how == "sum":
        return zeros.scatter_add(0, index, rows)
    return zeros.scatter_reduce(0, index, rows, how, include_self=False)


class GraphNetwork(nn.Module):
    """A GCN layer, and two of GraphSAGE, with the maximum and with the mean. It classifies nodes."""

    def __init__(self, features: int = 128, width: int = 64, classes: int = 40) -> None:
        super().__init__()
        self.convolution, self.head = nn.Linear(features, width, bias=False), nn.Linear(width, classes)
        self.own, self.neighbours = (nn.ModuleList(nn.Linear(width, width) for _ in range(2)) for _ in range(2))

    def forward(self, x: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
        (source, target), count = edges, x.shape[0]
        scale = x.new_ones(count).index_add(0, target, x.new_ones(target.shape)).rsqrt()
        x = self.convolution(x)
        messages = x.index_select(0, source) * (scale[source] * scale[target])[:, None]
        x = (_scatter(messages, target, count, "sum") + x * (scale * scale)[:, None]).relu()
        for own, neighbours, how in zip(self.own, self.neighbours, ("amax", "mean"), strict=True):
            x = F.elu(own(x) + neighbours(_scatter(x.index_select(0, source), target, count, how)))
        return F.cross_entropy(self.head(x), labels)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, time_width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(16, width), nn.SiLU(), nn.Conv2d(width, after, 3, padding=1))
            for width in (before, after)
        )
        self.time = nn.Linear(time_width, after)
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(F.silu(time))[..., None, None])


class UNet(nn.Module):
    """One denoising step of a diffusion model, with attention at the lowest resolution."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128), time_width: int = 128) -> None:
        super().__init__()
        self.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, time_width // 2))
        self.enter, self.leave = nn.Conv2d(3, widths[0], 3, padding=1), nn.Conv2d(widths[0], 3, 3, padding=1)
        steps = list(pairwise((widths[0], *widths)))
        self.down = nn.ModuleList(_Residual(a, b, time_width) for a, b in steps)
        self.up = nn.ModuleList(_Residual(2 * b, a, time_width) for a, b in reversed(steps))
        self.norm, self.qkv = nn.GroupNorm(16, widths[-1]), nn.Linear(widths[-1], 3 * widths[-1])

    def forward(self, image: Tensor, steps: Tensor) -> Tensor:
        angles = steps[:, None] * self.frequencies
        x, time, skips = self.enter(image), torch.cat([angles.sin(), angles.cos()], 1), []
        for block in self.down:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        q, k, v = self.qkv(self.norm(x).flatten(2).mT).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skips.pop()], 1), time)
        return self.leave(F.silu(x))


def _stage(before: int, after: int, size: int = 1, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, 1, groups, bias=False), nn.BatchNorm2d(after)]


class _InvertedResidual(nn.Sequential):
    def __init__(self, before: int, after: int, stride: int) -> None:
        wide = 6 * before
        depthwise = _stage(wide, wide, 3, stride, wide)
        super().__init__(*_stage(before, wide), nn.Hardswish(), *depthwise, nn.Hardswish(), *_stage(wide, after))
        self.adds = stride == 1 and before == after

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x if self.adds else super().forward(x)


class DepthwiseNetwork(nn.Module):
    """MobileNet's inverted residual blocks, as a classifier."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [(16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 96, 1)]
        self.body = nn.Sequential(*_stage(3, 16, 3, 2), nn.Hardswish(), *(_InvertedResidual(*x) for x in blocks))
        self.head = nn.Linear(96, 100)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


def molecular_dynamics(
    positions: Tensor, velocities: Tensor, charges: Tensor, neighbours: Tensor
) -> tuple[Tensor, ...]:
    """A Verlet step of charged Lennard-Jones particles in a periodic box, with a list of each one's neighbours."""
    step, box, damping = 1e-3, 32.0, 0.3
    positions = positions + step * velocities
    gaps = [axis[:, None] - axis[neighbours] for axis in positions]
    gaps = [gap - box * (gap / box).round() for gap in gaps]
    squared = sum(gap * gap for gap in gaps)
    distance, sixth = squared.sqrt(), squared**-3
    pair = charges[:, None] * charges[neighbours]
    coulomb = pair * torch.erfc(damping * distance) / distance
    screening = pair * 2 * damping / torch.pi**0.5 * torch.exp(-(damping**2) * squared)
    strength = (24 * sixth * (2 * sixth - 1) + coulomb + screening) / squared
    forces = torch.stack([(strength * gap).sum(1) for gap in gaps])
    energy = (4 * sixth * (sixth - 1) + coulomb).sum() / 2
    return positions.remainder(box), velocities + step * forces, energy


def _workload(function: Callable[..., object], device: torch.device, *inputs: Tensor, trains: bool = False) -> Workload:
    function = function.to(device).train(trains) if isinstance(function, nn.Module) else function
    return Workload(function, tuple(x.to(device) for x in inputs), torch.ones((), device=device) if trains else None)


def _graph_network(device: torch.device, nodes: int = 20_000, edges: int = 200_000) -> Workload:
    graph = torch.randn(nodes, 128), torch.randint(nodes, (2, edges)), torch.randint(40, (nodes,))
    workload = _workload(GraphNetwork(), device, *graph, trains=True)
    for tensor, dim in zip(workload.inputs, (0, 1, 0), strict=True):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)  # each batch of a real run has other sizes
    return workload


def _unet(device: torch.device) -> Workload:
    return _workload(UNet(), device, torch.randn(2, 3, 96, 96), torch.tensor([10.0, 700.0]))


def _depthwise_network(device: torch.device) -> Workload:
    return _workload(DepthwiseNetwork(), device, torch.randn(8, 3, 160, 160), torch.randint(100, (8,)), trains=True)


def _simulation(device: torch.device, side: int = 32) -> Workload:
    lattice = torch.cartesian_prod(*[torch.arange(side)] * 3)
    shell = torch.cartesian_prod(*[torch.arange(-2, 3)] * 3)
    shell = shell[(shell.square().sum(1) - 3).abs() <= 2]
    neighbours = ((lattice[:, None] + shell) % side * torch.tensor([side * side, side, 1])).sum(-1)
    noise, velocities = torch.randn(2, 3, side**3, dtype=torch.float64)
    charges = 1.0 - 2 * (lattice.sum(1) % 2).double()
    return _workload(molecular_dynamics, device, lattice.T.contiguous() + 0.03 * noise, velocities, charges, neighbours)


def _seeded(build: Callable[[torch.device], Workload]) -> Callable[[torch.device], Workload]:
    def seeded(device: torch.device) -> Workload:
        torch.manual_seed(0)
        return build(device)

    return seeded


APPLICATIONS: dict[str, Callable[[torch.device], Workload]] = {
    "graph_network_train": _seeded(_graph_network),
    "unet": _seeded(_unet),
    "depthwise_network_train": _seeded(_depthwise_network),
    "simulation_float64": _seeded(_simulation),
}
