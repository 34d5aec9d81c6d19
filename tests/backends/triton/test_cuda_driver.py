"""Our launcher through Triton's real CUDA driver and C launcher, down to the bytes that cuLaunchKernelEx is given."""

import ctypes
import ctypes.util
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

from refcompiler.backends import cuda
from refcompiler.backends.device import BuildOptions
from tests.backends.triton import recording
from tests.backends.triton.kernels import CASES

HERE = Path(__file__).parent


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="PyTorch may load the real driver")
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_bytes_that_reach_the_driver(tmp_path):
    headers, library = Path(triton.__file__).parent / "backends/nvidia/include", tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run(["cc", *flags, HERE / "libcuda.c", "-o", library], check=True)
    (tmp_path / "libcuda.so").symlink_to(library)
    # A process of its own, because a library cannot be unloaded.
    environment = {**os.environ, "TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "tests.backends.triton.test_cuda_driver", library]
    subprocess.run(command, cwd=HERE.parents[2], env=environment, check=True)


def check_launches(library):
    from triton.backends.nvidia.driver import CudaDriver

    def launch(name, layout, *scalars):
        case, device = CASES[name](), cuda.device()
        (launcher,) = device.build([device.emit("kernel", case.kernel)], BuildOptions(None, index=1))
        (ctypes.c_int * 16).in_dll(library, "parameter_sizes")[:5] = [*map(struct.calcsize, layout), 0]
        with device.context(1), mock.patch("subprocess.check_call", wraps=subprocess.check_call) as c_compiler:
            launcher(*case.args[:2], *scalars)
        assert not c_compiler.called or scalars[0] >= 1 << 31  # only the unlikely variant is left to the first launch
        pointers = struct.unpack_from("=" + layout, (ctypes.c_char * 128).in_dll(library, "parameters"))
        assert pointers[:2] == tuple(tensor.data_ptr() for tensor in case.args[:2])
        return list((ctypes.c_ulonglong * 4).in_dll(library, "launched")), pointers[2:]

    with (
        recording.machine("cuda"),
        mock.patch("torch.cuda.get_device_capability", autospec=True, return_value=(9, 0)),
        mock.patch("torch._C._cuda_getCurrentRawStream", lambda index: 500 + index, create=True),
    ):
        triton.runtime.driver.set_active(CudaDriver())
        assert launch("scalar_argument-float64", "QQid", 1001, 0.1) == ([4, 32, 501, 77], (1001, 0.1))
        rounded = torch.tensor(0.1).item()
        assert launch("scalar_argument-float32", "QQqf", 1 << 32, 0.1) == ([1 << 24, 32, 501, 77], (1 << 32, rounded))


if __name__ == "__main__":
    check_launches(ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL))
