"""Runs every case for one device type: worker.py GPU LIBRARY RESULTS."""

import ctypes
import functools
import json
import sys
import traceback
from pathlib import Path


def main(gpu, library, path):
    ctypes.CDLL(library)  # before PyTorch looks for its devices

    import torch

    from refcompiler import torch_internals as internals
    from tests.fake_gpu import cases

    getattr(torch, gpu)._lazy_init = lambda: None
    # The fast allocators cannot be redirected to the CPU.
    internals.fast_allocator = lambda where: functools.partial(internals.allocate, where)
    torch.autograd.set_multithreading_enabled(False)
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
