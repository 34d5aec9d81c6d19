"""Ranks that compile on their own send the same collectives in the same order, and get eager's answer.

Starting ranks and their first compile is most of the cost, so each test runs several checks. A check returns the log
of its collectives, which must be the same on every rank.
"""

import functools
import os
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import _functional_collectives as functional

import refcompiler
from benchmarks.ranks import Network, results_of_ranks, run_on_ranks

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def gradients(model, call, x):
    model.zero_grad()
    with Network() as network:
        y = call(x)
        y.square().mean().backward()
    return [y, *(whole(weight.grad) for weight in model.parameters())], network.log


def sharded_network():
    from benchmarks.parallel_models import shard_parameters

    torch.manual_seed(0)
    return shard_parameters(nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3)))  # the shards are unequal


def other_sizes_and_caches():
    """Every rank has a batch of its own, and the odd ones symbolic sizes. Then the first finds its plans cached."""
    model, rank, logs = sharded_network(), dist.get_rank(), []
    x = torch.randn(2 + 500 * rank, 6)
    want, eager_log = gradients(model, model, x)
    for is_cold in True, rank > 0:
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as empty:
            cache = {"REFCOMPILER_CACHE_DIR": empty} if is_cold and rank else {}
            with mock.patch.dict(os.environ, cache):
                options = {"merge_collectives": True}
                compiled = refcompiler.compile(model, dynamic=bool(rank % 2), fullgraph=True, options=options)
                got, log = gradients(model, compiled, x)
        torch.testing.assert_close(got, want)
        assert len(log) == 2 < len(eager_log), log
        logs += log
    return logs


def beside_an_eager_rank():
    """Without merging, a compiled rank sends what an eager one does."""
    from benchmarks.parallel_models import tensor_parallel

    model = tensor_parallel(128)
    x = torch.randn(2, 5, 128, requires_grad=True)
    want, eager_log = gradients(model, model, x)
    got, log = gradients(model, refcompiler.compile(model, fullgraph=True) if dist.get_rank() else model, x)
    torch.testing.assert_close(got, want)
    assert log == eager_log
    return log


def one_cache_for_all():
    """A graph on sharded tensors holds this rank's offsets, so the next rank must not be given it."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from benchmarks.parallel_models import world

    values, mesh = torch.arange(8.0), world()
    shard, copy = (distribute_tensor(values, mesh, [placement]) for placement in (Shard(0), Replicate()))
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            got = refcompiler.compile(lambda a, b: a + b)(shard, copy)
        dist.barrier()
    torch.testing.assert_close(got.full_tensor(), 2 * values)
    return []


def sharded_steps(kind, clips=False, **tolerances):
    """Against eager mode on whole tensors."""
    from torch.distributed.tensor import Shard, distribute_tensor

    from benchmarks.parallel_models import world

    torch.manual_seed(0)
    mesh, shapes = world(), [(7, 6), (3, 10), *[(5,)] * (kind is not optim.Muon)]
    plain = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    sharded = [nn.Parameter(distribute_tensor(weight.detach().clone(), mesh, [Shard(0)])) for weight in plain]
    ours, eager, graphs, log = kind(sharded, 0.01), kind(plain, 0.01), [], []
    step = refcompiler.compile(ours.step, options={"passes": [graphs.append]})
    closures = [functools.partial(nn.utils.clip_grad_norm_, each, 1.0) if clips else None for each in (sharded, plain)]
    for _ in range(3):
        for weight, shard in zip(plain, sharded, strict=True):
            weight.grad = torch.randn_like(weight)
            shard.grad = distribute_tensor(weight.grad.clone(), mesh, [Shard(0)])
        with Network() as network:
            norm = step(closures[0])
        torch.testing.assert_close(whole(norm), eager.step(closures[1]))
        log = network.log
    torch.testing.assert_close(list(map(whole, sharded)), plain, **tolerances)
    for weight, shard in zip(plain, sharded, strict=True):
        torch.testing.assert_close({name: whole(x) for name, x in ours.state[shard].items()}, eager.state[weight])
    assert len(graphs) == 1
    return log


def sharded_adamw():
    return sharded_steps(optim.AdamW, clips=True)


def sharded_adafactor():
    log = sharded_steps(optim.Adafactor)
    assert len(log) <= 4, log  # each parameter needs up to four, and they share them
    return log


def sharded_muon():
    # Three updates of about the rate, each from 15 products that round to bfloat16's 2**-8.
    return sharded_steps(optim.Muon, rtol=0, atol=3 * 0.01 * 15 * 2**-8)


def run_checks(checks):
    logs = {}
    for check in checks:
        torch.compiler.reset()
        logs[check.__name__] = check()
    return logs


QUICK = [other_sizes_and_caches, one_cache_for_all, sharded_adamw]
OTHERS = [beside_an_eager_rank, sharded_adafactor, sharded_muon]


@pytest.mark.parametrize(
    ("count", "checks"),
    [
        pytest.param(2, QUICK, id="two"),
        pytest.param(2, OTHERS, id="two-others", marks=pytest.mark.job),
        pytest.param(4, QUICK + OTHERS, id="four", marks=pytest.mark.job),
    ],
)
def test_ranks_agree(count, checks):
    first, *others = results_of_ranks(functools.partial(run_checks, checks), count)
    assert len(first) == len(checks) and others == [first] * (count - 1)


def lose_a_rank(how):
    def fn(x):
        return functional.all_reduce(x.sin(), "sum", dist.group.WORLD) + x.cos()

    compiled = refcompiler.compile(fn)
    compiled(torch.ones(4))
    if dist.get_rank() == 1 and how == "dies":
        os._exit(9)
    compiled(torch.ones(4) if dist.get_rank() == 0 else None)


@pytest.mark.job
@pytest.mark.parametrize("how", ["dies", "raises"])
def test_a_lost_rank_gives_the_other_pytorchs_error(how):
    survivor, lost = run_on_ranks(functools.partial(lose_a_rank, how), 2)
    assert ("died with 9" if how == "dies" else "AttributeError") in str(lost)
    assert "gloo" in str(survivor) and "Timed out" not in str(survivor)
