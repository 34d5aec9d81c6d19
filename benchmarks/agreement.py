"""The long check on pretrained models: eager's outputs, gradients and loss curve, with no compute left to ATen."""

import argparse
import copy
import faulthandler
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from benchmarks import machine
from benchmarks.accuracy import Reference
from benchmarks.aten_census import COMPUTE, census
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.models import MODELS, Loader, Model
from benchmarks.workload import Function, Workload

DEFAULT_MODELS = ("distilbert", "gpt2", "resnet50")
CURVE_MODEL = "distilbert"
CURVE_STEPS = 20
# Looser than for one step, since each update feeds the rounding differences of the last into the next.
CURVE_TOLERANCE = 1e-3


def announce(ok: bool, text: str) -> bool:
    print(f"  {'ok  ' if ok else 'FAIL'}  {text}", flush=True)
    return ok


def check_step(workload: Workload, contender: Contender) -> bool:
    """One step gives eager's results, and leaves nothing to ATen but the library calls."""
    reference = Reference(workload)
    compiled = contender.compile(workload.function)
    verdict = reference.check(compiled)
    announce(verdict.ok, str(verdict))
    with workload.grad_mode():
        counts = census(workload.step(compiled))
    leftovers = sum(count for (kind, _), count in counts.items() if kind == COMPUTE)
    announce(
        not leftovers, f"{leftovers} calls of ATen compute besides matmul, convolution, attention and random draws"
    )
    for kind, entries in itertools.groupby(sorted(counts.items()), key=lambda entry: entry[0][0]):
        print(f"        {kind}: " + ", ".join(f"{op} x{count}" for (_, op), count in entries))
    return verdict.ok and not leftovers


def loss_curve(module: nn.Module, forward: Function, batches: Sequence[tuple[Tensor, ...]]) -> list[float]:
    optimizer = torch.optim.AdamW(module.parameters(), lr=2e-5)
    losses = []
    for batch in itertools.islice(itertools.cycle(batches), CURVE_STEPS):
        loss, _ = forward(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_curve(workload: Workload, contender: Contender, model: Model) -> bool:
    module = workload.function
    assert isinstance(module, nn.Module)
    # A few batches that come round again, so that the loss falls even though the data is random.
    generator = torch.Generator().manual_seed(0)
    batches = [tuple(tensor.to(workload.device) for tensor in model.batch(generator).values()) for _ in range(4)]
    twin = copy.deepcopy(module)
    expected = loss_curve(twin, twin, batches)
    actual = loss_curve(module, contender.compile(module), batches)
    gaps = [abs(a - e) / abs(e) for a, e in zip(actual, expected, strict=True)]
    ok = announce(all(gap < CURVE_TOLERANCE for gap in gaps), f"losses differ from eager's by at most {max(gaps):.1e}")
    print(f"        step {'eager':>12} {contender.name:>12}")
    for step, (eager, own) in enumerate(zip(expected, actual, strict=True), start=1):
        print(f"        {step:4} {eager:12.6f} {own:12.6f}")
    return ok


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=DEFAULT_MODELS)
    parser.add_argument("--contender", choices=CONTENDERS, default="refcompiler")
    parser.add_argument("--device", type=machine.available_device, default="cpu", metavar="{cpu,cuda,xpu}")
    parser.add_argument("--random-weights", action="store_true", help="load no checkpoints")
    args = parser.parse_args(argv)
    faulthandler.enable(sys.__stderr__)
    loader, contender = Loader(args.random_weights), CONTENDERS[args.contender]

    def run(model: Model, title: str, training: bool, check: Callable[..., bool], *extra: Model) -> bool:
        torch.compiler.reset()
        workload = loader.workload(model, args.device, training)
        print(f"{model.repository} ({loader.weights[model.repository]} weights), {title}", flush=True)
        try:
            return check(workload, contender, *extra)
        except Exception as error:
            traceback.print_exception(error)
            return announce(False, f"crashed with {type(error).__name__}")

    passed = []
    for name in args.models:
        model = MODELS[name]
        passed.append(run(model, "inference", False, check_step))
        if model.trains:
            passed.append(run(model, "forward and backward", True, check_step))
        if name == CURVE_MODEL:
            passed.append(run(model, f"{CURVE_STEPS} steps of AdamW", True, check_curve, model))
    print(f"{sum(passed)} of {len(passed)} checks passed.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
