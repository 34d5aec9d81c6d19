"""NVIDIA GPUs, through `torch.cuda` and Triton."""

from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import Device
from refcompiler.backends.triton.device import GpuDevice, GpuFamily
from refcompiler.backends.triton.target import WORD_DTYPES, Target
from refcompiler.ir.ops import HALVES


def _missing() -> str | None:
    if torch.version.hip:
        return f"PyTorch {torch.__version__} is a ROCm build, and AMD GPUs are not supported"
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    return "PyTorch finds no NVIDIA GPU: check the driver, and CUDA_VISIBLE_DEVICES"


def _describe(typical: Target, properties: Any) -> Target:
    return replace(typical, processors=properties.multi_processor_count)


CUDA = GpuFamily(
    name="cuda",
    triton_backend="nvidia",
    triton_advice="pip install 'refcompiler[triton]'",
    typical=Target(processors=132, atomic_add=WORD_DTYPES | HALVES),  # an H100
    describe=_describe,
    missing=_missing,
)


def device() -> Device:
    return GpuDevice(CUDA)
