"""Measures how much of a slow network's delay a training step hides: python -m benchmarks.overlap

Two processes train over gloo, with a delay added to each collective. A collective's delay *could be hidden* if its
graph has a matrix product that neither feeds it nor needs its result. The share that *is* hidden is found in two ways:
from how long the waits sleep, and from how much longer a step takes with the delay than without.

It then plans the same steps for eight H100s, on a fake process group, and compares the order of their collectives.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import networkx
import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

import refcompiler
from benchmarks import parallel_models
from benchmarks.ranks import Network, fake_group, results_of_ranks
from benchmarks.timing import orders
from refcompiler.collectives.kinds import STARTS, path_of

RANKS, PLANNED_RANKS = 2, 8
WIDTH, BATCH, LENGTH = 256, 4, 256
MODELS: dict[str, Callable[[int], nn.Module]] = {
    "tensor_parallel": parallel_models.tensor_parallel,
    "sharded": parallel_models.sharded,
}
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda function: function,
    "refcompiler, as written": functools.partial(refcompiler.compile, options={"overlap_bytes": 0}),
    "refcompiler": refcompiler.compile,
}
_PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm")


class Outcome(NamedTuple):
    collectives: int  # in one step
    seconds: float  # of a step with no delay
    slept: float  # in a step with the delay
    added: float  # to a step by the delay


def hideable_collectives(aten: fx.GraphModule) -> int:
    """This is read from the dataflow alone, and knows nothing of the scheduler."""
    nodes = list(aten.graph.nodes)
    flow = networkx.DiGraph((source, node) for node in nodes for source in node.all_input_nodes)
    products = {node for node in nodes if str(node.target).startswith(_PRODUCTS)}
    starts = [node for node in nodes if path_of(node) in STARTS]
    return sum(bool(products - networkx.ancestors(flow, each) - networkx.descendants(flow, each)) for each in starts)


def order_of(report: Any) -> list[tuple[str, str, bool]]:
    """Each collective in turn, with its graph and whether a matrix product runs while it is under way."""
    return [
        (each.graph, each.op, any(origin.op.startswith(_PRODUCTS) for origin in each.overlapped_origins))
        for each in report.collectives
    ]


def _input(name: str) -> Tensor:
    torch.manual_seed(dist.get_rank() if name == "sharded" else 0)
    return torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)


def _training_step(name: str, compile_it: Callable[[Any], Any]) -> Callable[[], list[Tensor]]:
    """The step returns the loss and this rank's part of each gradient."""
    model, x = MODELS[name](WIDTH), _input(name)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    forward, update = compile_it(model), compile_it(optimizer.step)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        x.grad = None
        loss = forward(x).square().mean()
        loss.backward()
        update()
        gradients = [weight.grad for weight in model.parameters()]
        return [loss.detach(), x.grad, *(each.to_local() if hasattr(each, "to_local") else each for each in gradients)]

    return step


def _measure(name: str, delay: float, rounds: int) -> tuple[dict[str, Outcome], int, list[Any]]:
    steps = {contender: _training_step(name, compile_it) for contender, compile_it in CONTENDERS.items()}
    results = [[step() for _ in range(2)] for step in steps.values()]
    for got in results[1:]:
        torch.testing.assert_close(got, results[0])

    samples: dict[str, list[Outcome]] = {contender: [] for contender in steps}
    with Network() as network:

        def timed(step: Callable[[], Any], delay: float) -> float:
            network.delay, network.slept, network.log = delay, 0.0, []
            dist.barrier()
            start = time.perf_counter()
            step()
            return time.perf_counter() - start

        for _, order in zip(range(rounds), orders(list(steps)), strict=False):
            for contender in order:
                usual, delayed = timed(steps[contender], 0.0), timed(steps[contender], delay)
                samples[contender].append(Outcome(len(network.log), usual, network.slept, delayed - usual))

    report = refcompiler.explain(MODELS[name](WIDTH))(_input(name))
    outcomes = {key: Outcome(*map(statistics.median, zip(*taken, strict=True))) for key, taken in samples.items()}
    return outcomes, sum(hideable_collectives(graph.aten) for graph in report.graphs), order_of(report)


def _planned_order(name: str) -> list[Any]:
    with fake_group(PLANNED_RANKS):
        return order_of(refcompiler.explain(MODELS[name](WIDTH), device="cuda")(_input(name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--delay", type=float, default=1.0, help="in milliseconds, for each collective")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    delay = arguments.delay / 1e3
    for name in arguments.models:
        measure = functools.partial(_measure, name, delay, arguments.rounds)
        outcomes, hideable, order = results_of_ranks(measure, RANKS)[0]
        print(f"{name}: it matches eager, and {hideable} of its {len(order)} collectives could be hidden")
        for contender, (count, seconds, slept, added) in outcomes.items():
            by_sleep, by_step = ((count * delay - exposed) / (hideable * delay) for exposed in (slept, added))
            hidden = f"hides {by_sleep:4.0%} by its waits and {by_step:4.0%} by its time"
            print(f"  {contender:25}{seconds * 1e3:6.0f} ms, and {added * 1e3:4.0f} ms more with the delay: {hidden}")
        planned = _planned_order(name)
        is_the_same = [each[:2] for each in planned] == [each[:2] for each in order]
        here, there = (sum(is_covered for *_, is_covered in each) for each in (order, planned))
        print(f"  the plans for {PLANNED_RANKS} H100s start them in {'the same' if is_the_same else 'ANOTHER'} order")
        print(f"  a matrix product runs beside {here} of them here, and beside {there} there", flush=True)


if __name__ == "__main__":
    main()
