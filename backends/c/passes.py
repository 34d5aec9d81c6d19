"""The passes that take a kernel with matrix products to what the C printer prints."""

from __future__ import annotations

from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.microkernels import microkernels
from refcompiler.backends.c.subnormals import flush_subnormals
from refcompiler.backends.c.vectorize import add_prefetches, vectorize
from refcompiler.ir import tile
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.tile import nodes as tl


def for_printing(kernel: Kernel, config: CpuConfig) -> tl.Function:
    *_, (_, function) = tile.lower(kernel, config)
    function = vectorize(flush_subnormals(microkernels(function)))
    # The other micro-kernels wait for their right operand, and fetch nothing else.
    return add_prefetches(function) if config.microkernel == "gemm" else function
