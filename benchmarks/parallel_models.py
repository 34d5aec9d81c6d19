"""Transformer layers that are spread over the ranks of the default process group, in two ways."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

HEAD_SIZE = 32


class Layer(nn.Module):
    """A decoder layer in Llama's style."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        heads = (part(normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for part in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def world() -> DeviceMesh:
    return init_device_mesh("cpu", (dist.get_world_size(),))


def tensor_parallel(width: int) -> nn.Module:
    """One layer, whose heads and hidden units are divided among the ranks."""
    torch.manual_seed(0)
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("out", "down")}
    return parallelize_module(Layer(width), world(), plan, src_data_rank=None)


class Gathered(nn.Module):
    """A parametrization: the rank keeps a shard, and gathers the whole where it is used."""

    def forward(self, shard: DTensor) -> Tensor:
        return shard.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])


def shard_parameters(model: nn.Module) -> nn.Module:
    """Fully sharded data parallelism whose collectives are in the graph. The ranks' gradients are summed."""
    mesh = world()
    for module in list(model.modules()):
        for name, whole in list(module.named_parameters(recurse=False)):
            shard = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(shard))
            nn.utils.parametrize.register_parametrization(module, name, Gathered(), unsafe=True)
    return model


def sharded(width: int, layers: int = 2) -> nn.Module:
    torch.manual_seed(0)
    return shard_parameters(nn.Sequential(*(Layer(width) for _ in range(layers))))
