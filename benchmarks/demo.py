"""Compiles a pretrained model, and prints its agreement with eager, kernel count, compile time and speed-up."""

import argparse
import statistics
import sys
from collections.abc import Sequence

import refcompiler
from benchmarks import machine
from benchmarks.accuracy import Reference
from benchmarks.contenders import CONTENDERS
from benchmarks.measure import first_call
from benchmarks.models import MODELS, Loader
from benchmarks.tables import duration
from benchmarks.timing import interleave

TIMING_SECONDS = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--train", action="store_true", help="a forward and backward pass, in place of inference")
    parser.add_argument("--device", type=machine.available_device, default="cpu", metavar="{cpu,cuda,xpu}")
    parser.add_argument("--random-weights", action="store_true", help="load no checkpoint")
    args = parser.parse_args(argv)

    model, loader = MODELS[args.model], Loader(args.random_weights)
    if args.train and not model.trains:
        parser.error(f"{args.model} is for inference only")
    workload = loader.workload(model, args.device, args.train)
    task = "forward and backward" if args.train else "inference"
    facts = machine.describe(args.device)
    show("Model", f"{model.repository}, {loader.weights[model.repository]} weights")
    show("Task", f"{task}, input of shape {list(workload.inputs[0].shape)}")
    show("Hardware", facts.get("Accelerator", facts["CPU"]))

    compiled, seconds = first_call(workload, CONTENDERS["refcompiler"])
    show("Compile time", f"{duration(seconds)} to the first result")

    verdict = Reference(workload).check(compiled)
    show("Agreement", f"{'matches' if verdict.ok else 'DIFFERS FROM'} eager: {verdict}")

    steps = {"eager": workload.step(workload.function), "refcompiler": workload.step(compiled)}
    with workload.grad_mode():
        samples, errors = interleave(steps, workload.device, TIMING_SECONDS)
        for error in errors.values():
            raise error
        eager, ours = (statistics.median(samples[name]) for name in steps)
        show("Speed-up", f"{eager / ours:.2f}x ({duration(ours)} a step, against eager's {duration(eager)})")

        # Last, so that its compiling neither warms the cache for the first call nor disturbs the timed function.
        report = refcompiler.explain(workload.function)(*workload.inputs)
    show("Kernels", f"{len(report.kernels)} generated, beside {len(report.library_calls)} library calls")
    return 0 if verdict.ok else 1


def show(label: str, text: str) -> None:
    print(f"{label:<14}{text}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
