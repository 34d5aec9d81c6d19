"""Lets PyTorch trace training steps on fake `cuda` or `xpu` tensors with no GPU, under that device's own rules.

It changes the process for good, and the library that it builds must be loaded before PyTorch is.
"""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refcompiler-benchmarks"
_SOURCE = Path(__file__).with_name("accelerator.cpp")


def cached(name: str, *inputs: Path) -> Path:
    """Where to keep a file that follows from these others and from this PyTorch."""
    texts = [torch.__version__, os.path.realpath(torch.__file__), *(path.read_text() for path in inputs)]
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / f"{hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}-{name}"


def library(gpu: str) -> Path:
    path, root = cached(f"{gpu}.so", _SOURCE), Path(torch.__file__).parent
    if not path.exists():
        flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-DGPU={gpu.upper()}", f"-I{root}/include"]
        libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
        unfinished = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["c++", *flags, _SOURCE, *libraries, "-o", unfinished], check=True)
        unfinished.replace(path)
    return path


def environment(gpu: str) -> dict[str, str]:
    """For a process that will call `enable`. It is shown no real GPU, so that it traces the same on every machine."""
    return {"LD_PRELOAD": str(library(gpu)), "CUDA_VISIBLE_DEVICES": ""}


def enable(gpu: str) -> None:
    os.environ.pop("LD_PRELOAD", None)
    ctypes.CDLL(None).use_fake_streams()
    getattr(torch, gpu)._lazy_init = lambda: None
    getattr(torch, gpu).default_generators = (torch.Generator(),)
    torch.autograd.set_multithreading_enabled(False)
    # Or `torch.autocast` would turn itself off.
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    getattr(torch, gpu).is_bf16_supported = lambda *args, **kwargs: True
