"""DDP, functional collectives and FSDP2, with two gloo ranks on loopback.

The ranks run this file as a script, once for all the checks, since starting them is most of the cost.
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import refcompiler
from tests.harness import CPU, IS_TORCH_2_11, Counted, Target

RANKS = 2


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))


class Model(nn.Module):
    """Inside DDP, Dynamo starts at the user's own `forward`, and a bare Sequential has none."""

    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return self.layers(x)


def train(model, call, batches=(4, 4, 4)):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    torch.manual_seed(dist.get_rank())
    for size in batches:
        optimizer.zero_grad()
        losses.append(call(torch.randn(size, 8)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses, [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def data_parallel(target=CPU, batches=(4, 4, 6, 3), **keywords):
    ours, theirs = (nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1e-3) for _ in range(2))
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 256):
        compiled = Counted(target, ours, **keywords)
        torch.testing.assert_close(train(ours, compiled.compiled, batches), train(theirs, theirs, batches))
    assert compiled.graphs[:2] == ["forward", "forward"], "DDP should have split the graph at its buckets"


def data_parallel_with_graph_trees():
    if importlib.util.find_spec("triton"):
        data_parallel(Target("cuda", emulate=True), (4, 4, 4, 4), mode="reduce-overhead")


def collectives():
    from torch.distributed import _functional_collectives as functional

    group = dist.group.WORLD

    def fn(x, total):
        summed = functional.all_reduce(x.sin(), "sum", group)
        meanwhile = x.cos() * 2  # this must not take over memory that the collective still reads
        gathered = functional.all_gather_tensor(meanwhile.T.contiguous() if IS_TORCH_2_11 else meanwhile.T, 0, group)
        dist.all_reduce(total)
        return summed * meanwhile, gathered + 1, functional.reduce_scatter_tensor(x * 3, "sum", 0, group).relu()

    torch.manual_seed(dist.get_rank())
    compiled = Counted(CPU, fn, fullgraph=True)
    for x, total in torch.randn(3, 2, 4, 6):
        (got, ours), (want, theirs) = ((f(x, t), t) for f in (compiled.compiled, fn) for t in [total.clone()])
        torch.testing.assert_close((got, ours), (want, theirs))
    assert "_c10d_functional.wait_tensor.default" in compiled.library_ops


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    ours, theirs = (parallelize_module(network(), mesh, {"3": ColwiseParallel(), "5": RowwiseParallel()}) for _ in "ab")
    compiled = Counted(CPU, ours, fullgraph=True)
    torch.testing.assert_close(train(ours, compiled.compiled), train(theirs, theirs))
    assert compiled.graphs == ["forward", "backward"]


def fully_sharded():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    ours, theirs = (nn.Sequential(network()[:3], network()[3:]) for _ in range(2))
    blocks = [Counted(CPU, block.forward) for block in ours]
    for block, compiled in zip(ours, blocks, strict=True):
        block.forward = compiled.compiled
    for model in ours, theirs:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    torch.testing.assert_close(train(ours, ours), train(theirs, theirs))
    assert all(block.graphs == ["forward", "backward"] for block in blocks)


def compiled_and_then_sharded():
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh, roles = dist.device_mesh.init_device_mesh("cpu", (RANKS,)), []
    ours, theirs = (nn.Sequential(network()[:3], network()[3:]) for _ in range(2))
    options = {"passes": [lambda aten: roles.append(aten.meta["role"])]}
    ours = nn.Sequential(*(refcompiler.compile(block, options=options) for block in ours))
    alone, eager = (fully_shard(wrap(network()), mesh=mesh) for wrap in (refcompiler.compile, lambda x: x))
    torch.testing.assert_close(train(alone, alone), train(eager, eager))
    for model in ours, theirs:
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        model[0].set_reshard_after_backward(True)
    assert all(isinstance(block, FSDPModule) for block in ours)
    torch.testing.assert_close(train(ours, ours), train(theirs, theirs))
    assert sorted(roles) == ["backward", "backward", "forward", "forward"]


CHECKS = [
    data_parallel,
    data_parallel_with_graph_trees,
    collectives,
    tensor_parallel,
    fully_sharded,
    compiled_and_then_sharded,
]


def run_rank(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=90))
    failures = {}
    for check in CHECKS:
        torch.compiler.reset()
        try:
            check()
        except Exception:
            failures[check.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()  # or one rank may close its connections under the other
    dist.destroy_process_group()


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_two_ranks_match_eager(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback}
    commands = ([sys.executable, "-m", "tests.capture.test_distributed", str(rank), tmp_path] for rank in range(RANKS))
    ranks = [subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    failures = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(RANKS)]
    assert failures == [{}] * RANKS, "\n".join(text for rank in failures for text in rank.values())


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
