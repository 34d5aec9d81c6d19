"""The flags by which a kernel reports a fault without stopping the device or making the host wait.

They are a few bytes of pinned host memory, which the GPU writes across the bus and the host reads as any other memory.
Their address never changes, so a captured graph reports through them too. A fault therefore shows once the kernel has
run, which may be some launches later. Byte k stands for bit k of `Fault`.
"""

import ctypes

import torch

FLAG_BYTES = 8


def decode(flags: bytes) -> int:
    return sum(1 << bit for bit, is_set in enumerate(flags) if is_set)


class FaultFlags:
    """The flags of one device."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None
        self._word = ctypes.c_uint64(0)

    def address(self) -> int:
        # Allocated on the first launch that can fault, because a build may run under fake tensors.
        if self._memory is None:
            self._memory = torch.zeros(FLAG_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._word = ctypes.c_uint64.from_address(self._memory.data_ptr())
        return self._memory.data_ptr()

    def take(self) -> int:
        """The faults that have been reported since the last call."""
        if not self._word.value:
            return 0
        flags, self._word.value = bytes(self._word), 0
        return decode(flags)
