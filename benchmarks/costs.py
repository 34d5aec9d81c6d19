"""Checks the cost model's choices between our convolutions and the library's against measurement.

A case is a drawn program, or one of the two gradients of its layer. It is compiled once for each side, and timed.
"""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

import refcompiler
from benchmarks import machine
from benchmarks.tables import aligned
from benchmarks.timing import interleave
from benchmarks.unseen.programs import draw_program
from refcompiler.schedule.costs import Estimator

HOST = torch.device("cpu")
NEAR_ENOUGH = 1.1  # times the faster side


class Sides(NamedTuple):
    ours: float
    library: float


class Outcome(NamedTuple):
    estimated: Sides  # seconds for the convolution alone
    measured: Sides  # and for the whole case

    @property
    def loss(self) -> float:
        """The time of the chosen side over that of the faster one."""
        return self.measured[self.estimated.ours > self.estimated.library] / min(self.measured)


def cases(seed: int) -> Iterator[tuple[str, Callable[..., Any], Sequence[torch.Tensor]]]:
    drawn, names = draw_program(seed), {}
    exec(drawn.text, names)
    model, inputs = names["Model"]().eval(), [x.detach() for x in names["get_inputs"]()]
    layer = getattr(model, "layer", None)
    if not hasattr(layer, "kernel_size"):
        return
    settings = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups

    def gradient(number: int) -> Callable[..., Any]:
        wanted = [k == number for k in range(3)]
        return lambda *tensors: torch.ops.aten.convolution_backward(*tensors, None, *settings, wanted)[number]

    tensors = torch.randn_like(layer(*inputs)), *inputs, layer.weight.detach()
    yield drawn.name, model, inputs
    yield f"{seed:04} gradient of the image", gradient(0), tensors
    yield f"{seed:04} gradient of the filters", gradient(1), tensors


def measure(function: Callable[..., Any], inputs: Sequence[torch.Tensor], budget: float) -> Outcome | None:
    """None if the scheduler has no choice, as for a depthwise convolution."""
    estimates, library, steps = [], Estimator.library, {}
    torch.compiler.reset()
    for side, seconds in zip(Sides._fields, (math.inf, 0.0), strict=True):

        def rigged(estimator: Estimator, part: Any, seconds: float = seconds) -> float:
            estimates.extend(Sides(way.seconds, library(estimator, part)) for way in estimator.ways(part)[:1])
            return seconds

        # No cache knows that the estimates are rigged. So each side has its own, and for Dynamo a graph of its own.
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, REFCOMPILER_CACHE_DIR=cache),
            mock.patch.object(Estimator, "library", rigged),
        ):
            compiled = refcompiler.compile(torch.export.export(_Calling(function), tuple(inputs)).module())
            compiled(*inputs)
        if not estimates:
            return None
        steps[side] = lambda compiled=compiled: compiled(*inputs)
    samples, errors = interleave(steps, HOST, budget)
    for error in errors.values():
        raise error
    return Outcome(estimates[0], Sides(*map(min, samples.values())))


class _Calling(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[1000, 1060], metavar=("FIRST", "END"))
    parser.add_argument("--budget", type=float, default=0.15, metavar="SECONDS", help="timing for each case")
    args = parser.parse_args(argv)

    lines, losses = [["ms", "ours, estimated", "library, estimated", "ours", "library", "chosen over faster"]], []
    with torch.no_grad():
        for name, function, inputs in (case for seed in range(*args.seeds) for case in cases(seed)):
            if outcome := measure(function, inputs, args.budget):
                losses.append(outcome.loss)
                times = (f"{1e3 * seconds:.2f}" for seconds in (*outcome.estimated, *outcome.measured))
                lines.append([name, *times, f"{outcome.loss:.2f}"])
    if not losses:
        parser.error("those seeds draw no convolution")
    print(*(f"{key}: {value}" for key, value in machine.describe(HOST).items()), "", aligned(lines), sep="\n")
    near = sum(loss <= NEAR_ENOUGH for loss in losses)
    print(f"\nThe chosen side is the faster, or within 10% of it, in {near} of {len(losses)} cases.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
