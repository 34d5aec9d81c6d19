"""Runs every case for one device type: worker.py GPU RESULTS."""

import functools
import json
import sys
import traceback
from pathlib import Path

import torch

from benchmarks import fake_gpu
from refcompiler import torch_internals as internals
from tests.fake_gpu import cases


def main(gpu, path):
    fake_gpu.enable(gpu)
    # The fast allocators cannot be redirected to the CPU.
    internals.fast_allocator = lambda where: functools.partial(internals.allocate, where)
    results = {}
    for name, case in cases.CASES.items():
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            results[name] = case(gpu)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
