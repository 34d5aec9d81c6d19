"""Emits a kernel as C source."""

from __future__ import annotations

from refcompiler.backends.c.launch import scalar_codes
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.backends.c.product import ProductWriter, panel_width
from refcompiler.backends.device import KernelSource
from refcompiler.ir.kernel import Kernel


def emit(name: str, kernel: Kernel, vector_bytes: int) -> KernelSource:
    # A kernel has one lane count, set by its widest type. We find that by writing it.
    for lanes in (vector_bytes // 4, vector_bytes // 8):
        panel = panel_width(vector_bytes)
        writer = ProductWriter(name, kernel, lanes, panel) if kernel.is_product else KernelWriter(name, kernel, lanes)
        text = writer.text()
        if writer.w.widest == 4:
            break
    settings = {"lanes": lanes, "tensors": len(kernel.buffers), "scalars": scalar_codes(kernel.scalars)}
    return KernelSource(name, text, settings | ({"product_lanes": vector_bytes // 4} if kernel.is_product else {}))
