"""An XPU device whose kernels are built by Intel's Triton and run on Intel's OpenCL runtime for CPUs.

The emitter, Triton's compiler and our launcher are the real ones. What stands in is Triton's driver, the layer that
loads a binary and queues it. Import this only in the environment that tools/xpu.py makes.
"""

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
import triton

from refcompiler.backends.device import BuildOptions, KernelSource, Launcher
from refcompiler.backends.triton import compat, launch
from refcompiler.backends.triton.device import GpuFamily
from refcompiler.backends.triton.faults import FLAG_BYTES, FaultFlags, decode
from refcompiler.backends.triton.spec import LaunchSpec
from tools import spirv
from tools.workloads import AsOnGpu

TARGET = compat.GPUTarget("xpu", {"sub_group_sizes": [16, 32], "has_bfloat16_conversions": False}, 32)
# What a Data Center GPU Max has beyond that. The CPU runtime can run none of it.
_MATRIX_UNITS = "has_subgroup_matrix_multiply_accumulate", "has_subgroup_matrix_multiply_accumulate_tensor_float32"
_GPU_TARGET = compat.GPUTarget("xpu", {"sub_group_sizes": [16, 32], **dict.fromkeys(_MATRIX_UNITS, True)}, 32)
_SCALAR_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}


def allow_builds_without_sycl() -> None:
    """Intel's back end compiles a SYCL program to name a GPU's architecture. With no GPU there is nothing to name."""
    module = triton.backends.backends["intel"].compiler.__init__.__globals__
    module["compile_module_from_src"] = lambda *source: SimpleNamespace(parse_device_arch=lambda number: "")


def binaries(text: str) -> list[bytes]:
    """The SPIR-V of each function in a kernel file."""
    spec, namespace = LaunchSpec.from_text(text), compat.execute(text)
    variant, target = spec.variant(spec.hints), _GPU_TARGET if "tl.dot(" in text else TARGET
    built = [
        compat.compile_function(namespace, spec, entry, entry.configs[0], variant, target) for entry in spec.entries
    ]
    return [binary.asm["spv"] for binary in built]


def _cpu_context() -> cl.Context:
    # The wheel's own entry for the loader holds a path on the machine that built it.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "intel.icd").write_text(f"{sys.prefix}/lib/libintelocl.so\n")
        os.environ["OCL_ICD_VENDORS"] = folder
        os.environ["CL_CONFIG_CPU_O0_VECTORIZATION"] = "1"  # without vectors it gets sub-groups wrong
        return cl.Context(cl.get_platforms()[0].get_devices(cl.device_type.CPU))


def _pointer(address: int) -> cl.SVM | None:
    """The runtime shares the whole address space of the process, so any address will do."""
    if not address:
        return None
    layout = {"data": (address, False), "shape": (1,), "typestr": "|u1", "version": 3}
    return cl.SVM(np.asarray(SimpleNamespace(__array_interface__=layout)))


class Driver:
    """The part of a Triton driver that loading and launching use. A launch returns when the kernel has run."""

    def __init__(self) -> None:
        self.context = _cpu_context()
        self.queue = cl.CommandQueue(self.context)
        self.utils = self
        self.loaded = 0

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, index: int) -> cl.CommandQueue:
        return self.queue

    def get_device_properties(self, index: int) -> dict[str, int]:
        return {"max_shared_mem": self.context.devices[0].local_mem_size}

    def load_binary(self, name: str, binary: bytes, *details: object) -> tuple[cl.Program, cl.Kernel, int, int]:
        self.loaded += 1
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # its log of a good build
            # Triton has optimized the binary. The runtime would take minutes to do so again for one reduction.
            program = cl.Program(self.context, spirv.without_kernel_attributes(binary)).build(["-cl-opt-disable"])
        return program, cl.Kernel(program, name), 0, 0

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        kinds = [kind for kind in source.signature.values() if kind != "constexpr"]
        threads = metadata.num_warps * metadata.threads_per_warp

        def run(programs: int, y: int, z: int, queue: cl.CommandQueue, kernel: cl.Kernel, *rest: Any) -> None:
            values = rest[4:]  # after the metadata and the hooks
            args = [_SCALAR_TYPES.get(kind, _pointer)(value) for kind, value in zip(kinds, values, strict=False)]
            shared = [cl.LocalMemory(metadata.shared)] if metadata.shared else []
            kernel(queue, (programs * threads,), (threads,), *args, *shared).wait()

        return run


class _UnpinnedFlags(FaultFlags):
    def __init__(self) -> None:
        self._flags = np.zeros(FLAG_BYTES, np.uint8)

    def address(self, kernel: str) -> int:
        return self._flags.ctypes.data

    def take(self) -> int:
        faults, self._flags[:] = decode(self._flags.tobytes()), 0
        return faults


class OpenCLDevice(AsOnGpu):
    def __init__(self, family: GpuFamily) -> None:
        super().__init__(family)
        self.driver = Driver()
        triton.runtime.driver.set_active(self.driver)
        runtime = SimpleNamespace(device=contextlib.nullcontext)
        self._gpu = launch.Gpu(runtime, 0, TARGET, self.fingerprint(), _UnpinnedFlags())

    def unavailable(self) -> None:
        return None

    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]:
        return list(launch.build(sources, self._gpu, options))
