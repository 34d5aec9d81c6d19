"""The flags by which a kernel reports a fault without stopping the device or making the host wait.

They are a few bytes of pinned host memory, which the GPU writes across the bus and the host reads as any other memory.
Their address never changes, so a captured graph reports through them too. A fault therefore shows once the kernel has
run, which may be some launches later, or when the process exits. Byte k stands for bit k of `Fault`.
"""

import atexit
import ctypes
import os
from typing import Any

import torch

from refcompiler.ir.errors import raise_fault

FLAG_BYTES = 8


def decode(flags: bytes) -> int:
    return sum(1 << bit for bit, is_set in enumerate(flags) if is_set)


class FaultFlags:
    """The flags of one device. `runtime` is torch.cuda or torch.xpu."""

    def __init__(self, runtime: Any, index: int) -> None:
        self._runtime, self._index = runtime, index
        self._memory: torch.Tensor | None = None
        self._word = ctypes.c_uint64(0)
        self._kernels: dict[str, None] = {}

    def address(self, kernel: str) -> int:
        # Allocated on the first launch that can fault, because a build may run under fake tensors.
        if self._memory is None:
            self._memory = torch.zeros(FLAG_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._word = ctypes.c_uint64.from_address(self._memory.data_ptr())
            atexit.register(self._raise_at_exit, os.getpid())
        self._kernels[kernel] = None
        return self._memory.data_ptr()

    def _raise_at_exit(self, owner: int) -> None:
        """The last launch has none after it to find its fault."""
        if os.getpid() != owner:  # a forked process may not touch the GPU
            return
        if self._runtime.is_initialized():
            self._runtime.synchronize(self._index)
        if fault := self.take():
            raise_fault(fault, f"the last compiled call on GPU {self._index}, in {' or '.join(self._kernels)}")

    def take(self) -> int:
        """The faults that have been reported since the last call. It waits for the device only if there are any."""
        if not self._word.value or self._runtime.is_current_stream_capturing():
            return 0
        # The kernel may still be running, and would set its flag again, to the cost of some later call.
        self._runtime.synchronize(self._index)
        flags, self._word.value = bytes(self._word), 0
        return decode(flags)
