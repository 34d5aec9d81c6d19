"""NVIDIA GPUs, through `torch.cuda` and Triton. On a ROCm build of PyTorch, that name stands for AMD's."""

from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends.device import Device
from refcompiler.backends.triton.device import GpuDevice, GpuFamily
from refcompiler.backends.triton.target import WORD_DTYPES, Target
from refcompiler.ir.ops import HALVES


def _missing() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.hip:
        return "PyTorch finds no AMD GPU: check the driver, and HIP_VISIBLE_DEVICES"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    return "PyTorch finds no NVIDIA GPU: check the driver, and CUDA_VISIBLE_DEVICES"


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _describe_nvidia(typical: Target, properties: Any) -> Target:
    vectors = typical.vector_atomic_add if properties.major >= 9 else HALVES
    return replace(typical, processors=properties.multi_processor_count, vector_atomic_add=vectors)


def _describe_amd(typical: Target, properties: Any) -> Target:
    return replace(
        typical,
        processors=properties.multi_processor_count,
        warp_size=properties.warp_size,  # 64 on Instinct cards, and 32 on Radeons
        max_warps=typical.max_warps * typical.warp_size // properties.warp_size,
        has_tf32=properties.gcnArchName.startswith("gfx942"),
    )


CUDA = GpuFamily(
    name="cuda",
    triton_backend="nvidia",
    triton_advice="pip install 'refcompiler[triton]'",
    # An H100.
    typical=Target(
        processors=132,
        converts_float8=True,
        atomic_add=WORD_DTYPES | HALVES,
        vector_atomic_add=HALVES | {torch.float32},
    ),
    describe=_describe_nvidia,
    missing=_missing,
    allows_tf32=allows_tf32,
)

ROCM = replace(
    CUDA,
    triton_backend="amd",
    triton_advice="use the one that comes with PyTorch's ROCm build",
    # An MI300X, whose matrix units multiply float32 as it is.
    typical=Target(
        processors=304,
        warp_size=64,
        max_warps=8,
        exact_products="ieee",
        atomic_add=WORD_DTYPES | HALVES,
        vector_atomic_add=HALVES,
    ),
    describe=_describe_amd,
)


def device() -> Device:
    return GpuDevice(ROCM if torch.version.hip else CUDA)
