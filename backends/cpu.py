"""The CPU: vectorized, threaded C."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

import torch

from refcompiler.backends.c import emit, launch, library, product, toolchain
from refcompiler.backends.device import (
    BatchEntry,
    BuildOptions,
    Capabilities,
    Device,
    EagerTraits,
    KernelSource,
    Launcher,
    ProductShape,
)
from refcompiler.ir.errors import DeviceError
from refcompiler.ir.index import Symbol
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import DTYPES, FLOAT8S

_SMALLEST_PRODUCT = 1 << 22  # multiplications; below this a kernel of its own is not worth its build time
_SMALLEST_ROW_PRODUCT = 1 << 16  # a single row is no more than a reduction
_FEWEST_ROWS = 16


class Cpu(Device):
    name = "cpu"
    capabilities = Capabilities(
        dtypes=DTYPES | FLOAT8S,
        scratch=True,
        cross_row_reductions=True,
        parallel_rows=os.cpu_count() or 1,
        batches=True,
        most_depthwise_taps=16,
        most_depthwise_gradient_taps=49,
    )
    eager = EagerTraits(
        wide_accumulation=True,
        rounds_scalars=True,
        narrow_intermediates=True,
        stacked_uniques=True,
        fused_dropout=False,
        channels_last_group_norm=True,
        wide_scatters=frozenset({"scatter"}),
        sorts_on_host=True,
    )

    def unavailable(self) -> str | None:
        try:
            toolchain.find()
        except DeviceError as error:
            return str(error)
        return None

    def fingerprint(self) -> str:
        return toolchain.find().fingerprint

    def emit(self, name: str, kernel: Kernel) -> KernelSource:
        return emit.emit(name, kernel, toolchain.find().vector_bytes)

    def prefers_channels_last(self, op: str, dtype: torch.dtype) -> bool:
        # oneDNN converts any other image to a blocked layout and back, on every call.
        return torch.backends.mkldnn.is_available() and dtype in (torch.float32, torch.bfloat16)

    def product_panel(self, shape: ProductShape, dtype: torch.dtype, autotune: bool) -> int | None:
        panel = product.panel_width(toolchain.find().vector_bytes)
        if shape.rows == 1 and dtype == torch.float32 and math.prod(shape) >= _SMALLEST_ROW_PRODUCT:
            return 0
        if not panel or dtype != torch.float32 or math.prod(shape) < _SMALLEST_PRODUCT:
            return None
        # With few rows the time goes to reading the other operand, and a part-filled panel wastes its lanes.
        filled = shape.columns / (math.ceil(shape.columns / panel) * panel)
        return panel if shape.rows >= _FEWEST_ROWS and shape.depth >= 16 and filled >= 0.75 else None

    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]:
        return library.load(sources, toolchain.find(), options.cache)

    def export(self, launchers: Sequence[Launcher]) -> list[library.Binary]:
        return [launcher.library.binary for launcher in launchers]  # type: ignore[attr-defined]

    def restore(
        self, sources: Sequence[KernelSource], exported: list[library.Binary], options: BuildOptions
    ) -> list[Launcher]:
        return library.restore(sources, exported, options.cache)

    def batch(
        self,
        entries: Sequence[BatchEntry],
        tensors: int,
        scalars: Sequence[Symbol],
        workspace_bytes: int,
        fail: Callable[[int, int], None],
    ) -> Launcher:
        return launch.batch(entries, tensors, launch.scalar_codes(scalars), workspace_bytes, fail)


def device() -> Device:
    return Cpu()
