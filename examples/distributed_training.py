"""Trains a small network on several ranks, with a compiled model and a compiled optimizer.

    torchrun --nproc-per-node 2 examples/distributed_training.py fsdp --checkpoint run

The three ways of spreading the work print the same losses. With `--checkpoint`, a second run goes on from the first.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import refcompiler

WIDTH, BATCH, RATE = 64, 32, 1e-2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x: Tensor) -> Tensor:
        return F.mse_loss(self.blocks(x), x.flip(-1).sin())


def batch_of(step: int) -> Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))


def ddp(model: Network, mesh: DeviceMesh) -> nn.Module:
    """Compile outside the wrapper. The graph is then cut at DDP's buckets, whose all-reduces overlap the backward."""
    return refcompiler.compile(nn.parallel.DistributedDataParallel(model))


def fsdp(model: Network, mesh: DeviceMesh) -> nn.Module:
    """Compile each block, and then shard it. The hooks that gather its parameters run around the compiled code."""
    model.blocks = nn.Sequential(*(fully_shard(refcompiler.compile(block), mesh=mesh) for block in model.blocks))
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model: Network, mesh: DeviceMesh) -> nn.Module:
    """Parallelize first. The collectives are then in the graph, where they are overlapped with compute."""
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return refcompiler.compile(model)


WAYS = {way.__name__: way for way in (ddp, fsdp, tensor_parallel)}


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it exists, and to save to")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    dist.init_process_group(dist.get_default_backend_for_device(arguments.device))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(arguments.device, (ranks,))
    model = WAYS[arguments.way](Network().to(arguments.device), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)

    first = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        dcp.load(state := state_of(model, optimizer, first), checkpoint_id=arguments.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = state["step"]
    optimizer.step = refcompiler.compile(optimizer.step)

    for step in range(first, first + arguments.steps):
        batch = batch_of(step).to(arguments.device)
        loss = model(batch if arguments.way == "tensor_parallel" else batch.chunk(ranks)[rank])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / ranks)
        if rank == 0:
            print(f"step {step}: loss {mean.item():.7f}", flush=True)

    if arguments.checkpoint:
        dcp.save(state_of(model, optimizer, first + arguments.steps), checkpoint_id=arguments.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
