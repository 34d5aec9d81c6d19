"""Emits a kernel as C source."""

from __future__ import annotations

from refcompiler.backends.c.across import Across, across_rows, candidates
from refcompiler.backends.c.chain import ChainWriter
from refcompiler.backends.c.launch import scalar_codes
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.backends.c.pairs import PairWriter, uses_pairs
from refcompiler.backends.c.product import ThinWriter, TileWriter, panel_width, uses_panels
from refcompiler.backends.c.scatter import ScatterWriter, moves_rows
from refcompiler.backends.device import KernelSource
from refcompiler.ir import index as ix
from refcompiler.ir.kernel import Kernel


def _writers(
    name: str, kernel: Kernel, lanes: int, vector_bytes: int, in_pairs: bool
) -> tuple[list[KernelWriter], str]:
    """One writer, or two and the entry point that chooses between them by a size."""
    panel = panel_width(vector_bytes)
    if in_pairs:
        return [PairWriter(name, kernel, lanes)], ""
    if kernel.is_product and uses_panels(kernel, panel):
        return [TileWriter(name, kernel, lanes, panel)], ""
    if kernel.dots:
        return [ThinWriter(name, kernel, lanes) if kernel.is_product else ChainWriter(name, kernel, lanes, panel)], ""
    if moves_rows(kernel):
        return [ScatterWriter(name, kernel, lanes)], ""
    along = KernelWriter(f"{name}_along", kernel, lanes)
    has_full_tiles = along.transposed and ix.estimate(kernel.outer[-1], kernel.hints) >= lanes
    across = None if has_full_tiles else across_rows(kernel, lanes)
    if not kernel.choose("across_rows", across is not None, [False, *([True] if candidates(kernel) else [])]):
        across = None
    elif across is None:
        across = Across(candidates(kernel)[0])
    if across is None or ix.proves_le(0, across.slack):
        return [KernelWriter(name, across.kernel if across else kernel, lanes)], ""
    lines = [*along.scalars(), f"return {along.size(across.slack)} >= 0 ? {name}_across(args) : {name}_along(args);"]
    choice = f"i32 {name}(const i64 *args) {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
    return [KernelWriter(f"{name}_across", across.kernel, lanes), along], choice


def emit(name: str, kernel: Kernel, vector_bytes: int, instruction_sets: frozenset[str] = frozenset()) -> KernelSource:
    in_pairs = uses_pairs(kernel, instruction_sets)
    # A kernel has one lane count, set by its widest type. We find that by writing it.
    for lanes in (vector_bytes // 4, vector_bytes // 8):
        kernel.withdraw(keeping="vector")
        writers, choice = _writers(name, kernel, lanes, vector_bytes, in_pairs)
        text = "".join(writer.text() for writer in writers) + choice
        fits = all(writer.w.widest == 4 for writer in writers) and lanes == vector_bytes // 4
        if fits and kernel.choose("vector", lanes, [] if kernel.dots else [lanes // 2]) == lanes:
            break
    if "__builtin_prefetch" in text and not kernel.choose("prefetch", True, [False]):
        text = f"#define __builtin_prefetch(...) (void)0\n{text}#undef __builtin_prefetch\n"
    settings = {"lanes": lanes, "tensors": len(kernel.buffers), "scalars": scalar_codes(kernel.scalars)}
    if in_pairs:
        settings["has_tiles"] = int("amx_bf16" in instruction_sets)
    elif kernel.dots and uses_panels(kernel, panel_width(vector_bytes)):
        settings["product_lanes"] = vector_bytes // 4
    return KernelSource(name, text, settings)
