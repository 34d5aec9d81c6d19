"""Emits a kernel as C source: from the tile IR if it has a matrix product, and otherwise from its phases."""

from __future__ import annotations

from refcompiler.backends.c import gemm, passes, scatter, windows
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.configure import Machine, config_of, vectorized
from refcompiler.backends.c.launch import scalar_codes
from refcompiler.backends.c.loops import KernelWriter
from refcompiler.backends.c.printer import Printer
from refcompiler.backends.c.tasks import declared_scalars
from refcompiler.backends.device import KernelSource
from refcompiler.ir.kernel import Kernel


def emit(name: str, kernel: Kernel, machine: Machine) -> KernelSource:
    config = config_of(kernel, machine)
    settings = {"lanes": config.lanes, "tensors": len(kernel.buffers), "scalars": scalar_codes(kernel.scalars)}
    if config.microkernel in ("pairs", "amx"):
        settings["has_tiles"] = int(config.microkernel == "amx")
    elif config.microkernel == "integers":
        settings["integer_lanes"] = config.lanes
    elif config.microkernel in ("gemm", "windows"):
        settings["product_lanes"] = config.panel // gemm.TILE_VECTORS[config.panel]
        if config.microkernel == "windows" and windows.terms_in_a_word(kernel.dots[0].left) == 2:
            settings["has_paired_windows"] = 1
    if kernel.dots:
        return KernelSource(name, Printer(name, passes.for_printing(kernel, config), config).text(), settings)
    return KernelSource(name, _loops(name, kernel, config), settings)


def _loops(name: str, kernel: Kernel, config: CpuConfig) -> str:
    plan, slack = vectorized(kernel, config.lanes, config.across_rows)
    if config.for_long_rows is None:
        return (scatter.ScatterWriter if scatter.moves_rows(kernel) else KernelWriter)(name, plan, config).text()
    # Two kernels, and an entry point that chooses between them by a size.
    across = KernelWriter(f"{name}_across", plan, config)
    along = _loops(f"{name}_along", kernel, config.for_long_rows)
    lines = [
        *declared_scalars(kernel),
        f"return {across.w.size(slack)} >= 0 ? {name}_across(args) : {name}_along(args);",
    ]
    return (
        across.text() + along + f"i32 {name}(const i64 *args) {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
    )
