"""Intel GPUs, through `torch.xpu` and Intel's Triton."""

from dataclasses import replace
from typing import Any

import torch

from refcompiler.backends import cuda
from refcompiler.backends.device import Device
from refcompiler.backends.triton.device import GpuDevice, GpuFamily
from refcompiler.backends.triton.target import WORD_DTYPES, Target


def _missing() -> str | None:
    if torch.xpu.is_available():
        return None
    if torch.version.xpu is None:
        return f"PyTorch {torch.__version__} was built without XPU support"
    return "PyTorch finds no Intel GPU: check the driver, and ZE_AFFINITY_MASK"


def _allows_tf32() -> bool:
    """`torch.set_float32_matmul_precision` sets oneDNN's flag and CUDA's. Only a change of the second recompiles."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16") and cuda.allows_tf32()  # type: ignore[attr-defined]


def _describe(typical: Target, properties: Any) -> Target:
    has_tf32 = bool(properties.has_subgroup_matrix_multiply_accumulate_tensor_float32)
    return replace(
        typical,
        processors=properties.gpu_subslice_count,
        max_warps=min(typical.max_warps, properties.max_work_group_size // typical.warp_size),
        fp64=bool(properties.has_fp64),
        exact_products="parts" if has_tf32 else "ieee",
        has_tf32=has_tf32,
    )


XPU = GpuFamily(
    name="xpu",
    triton_backend="intel",
    triton_advice="use the one that comes with PyTorch's XPU build, and do not install `triton` over it",
    # One stack of a Data Center GPU Max 1550.
    typical=Target(
        processors=64, drops_roundings=True, exact_products="parts", atomic_add=WORD_DTYPES | {torch.float16}
    ),
    describe=_describe,
    missing=_missing,
    allows_tf32=_allows_tf32,
)


def device() -> Device:
    return GpuDevice(XPU)
