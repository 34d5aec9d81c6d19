"""Emits a kernel as C source."""

from __future__ import annotations

from refcompiler.backends.c.across import across_rows
from refcompiler.backends.c.launch import scalar_codes
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.backends.c.product import ProductWriter, panel_width
from refcompiler.backends.c.scatter import ScatterWriter, moves_rows
from refcompiler.backends.device import KernelSource
from refcompiler.ir import index as ix
from refcompiler.ir.kernel import Kernel


def _writers(name: str, kernel: Kernel, lanes: int, vector_bytes: int) -> tuple[list[KernelWriter], str]:
    """One writer, or two and the entry point that chooses between them by a size."""
    if kernel.is_product:
        return [ProductWriter(name, kernel, lanes, panel_width(vector_bytes))], ""
    if moves_rows(kernel):
        return [ScatterWriter(name, kernel, lanes)], ""
    along = KernelWriter(f"{name}_along", kernel, lanes)
    has_full_tiles = along.transposed and ix.estimate(kernel.outer[-1], kernel.hints) >= lanes
    across = None if has_full_tiles else across_rows(kernel, lanes)
    if across is None or ix.proves_le(0, across.slack):
        return [KernelWriter(name, across.kernel if across else kernel, lanes)], ""
    lines = [*along.scalars(), f"return {along.size(across.slack)} >= 0 ? {name}_across(args) : {name}_along(args);"]
    choice = f"i32 {name}(const i64 *args) {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
    return [KernelWriter(f"{name}_across", across.kernel, lanes), along], choice


def emit(name: str, kernel: Kernel, vector_bytes: int) -> KernelSource:
    # A kernel has one lane count, set by its widest type. We find that by writing it.
    for lanes in (vector_bytes // 4, vector_bytes // 8):
        writers, choice = _writers(name, kernel, lanes, vector_bytes)
        text = "".join(writer.text() for writer in writers) + choice
        if all(writer.w.widest == 4 for writer in writers):
            break
    settings = {"lanes": lanes, "tensors": len(kernel.buffers), "scalars": scalar_codes(kernel.scalars)}
    return KernelSource(name, text, settings | ({"product_lanes": vector_bytes // 4} if kernel.is_product else {}))
