"""Runs `torch.autograd.gradgradcheck` on compiled OpInfo entries, in float64, wherever it passes in eager mode."""

import argparse
import collections
import random
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import refcompiler
from refcompiler.conformance.torch_testing import opinfo_entries, opinfo_without_reseeding


def names() -> list[str]:
    entries = opinfo_entries().items()
    return [name for name, x in entries if x.supports_gradgrad and torch.float64 in x.supported_backward_dtypes("cpu")]


def check(name: str, dynamic: bool = False) -> bool:
    """Raises if the compiled op fails on the entry's middle sample. Returns False if eager fails too."""
    entry = opinfo_entries()[name]
    torch.manual_seed(0)
    samples = list(entry.sample_inputs(torch.device("cpu"), torch.float64, requires_grad=True))
    sample = samples[len(samples) // 2]
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs), lambda x: type(x) is torch.Size)
    places = [k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.requires_grad]

    def passes(op: Any) -> bool:
        def fn(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = tree_unflatten([given.get(k, x) for k, x in enumerate(leaves)], structure)
            torch.manual_seed(0)
            results = tree_leaves(entry.gradcheck_wrapper(op, *args, **kwargs))
            return tuple(x for x in results if isinstance(x, torch.Tensor))

        with opinfo_without_reseeding():
            return torch.autograd.gradgradcheck(fn, [leaves[k] for k in places], fast_mode=True, nondet_tol=1e-12)

    op = entry.op
    try:
        passes(op)
    except Exception:
        return False
    torch.compiler.reset()
    compiled = refcompiler.compile(lambda *args, **kwargs: op(*args, **kwargs), dynamic=dynamic)
    compiled.__name__ = getattr(op, "__name__", name)  # the wrapper of a masked op goes by that
    return passes(compiled)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gradgradcheck", description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: all that have a second derivative")
    parser.add_argument("--sample", type=int, metavar="N", help="only N of them, at random")
    parser.add_argument("--dynamic", action="store_true", help="with symbolic sizes")
    args = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    chosen, counts = args.ops or names(), collections.Counter[str]()
    for name in random.Random(0).sample(chosen, len(chosen))[: args.sample]:
        try:
            outcome, cause = "passed" if check(name, args.dynamic) else "skipped", ""
        except Exception as error:
            outcome, cause = "FAILED", f": {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        counts[outcome] += 1
        print(f"{name} {outcome}{cause}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
