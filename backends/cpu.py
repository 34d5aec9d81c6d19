"""The CPU: vectorized, threaded C."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

import torch

from refcompiler.backends.c import emit, launch, library, library_wins, pairs, product, thin, toolchain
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
from refcompiler.ir.layout import Layout
from refcompiler.ir.ops import DTYPES, FLOAT8S

_SMALLEST_PRODUCT = 1 << 22  # multiplications; below this a kernel of its own is not worth its build time
_SMALLEST_THIN_PRODUCT = 1 << 16  # with few rows it is no more than a reduction
_BRIEF_PRODUCT = 1 << 20  # multiplications, wasted lanes included, that take no longer than a call of the library
_LONGEST_TASK = 1 << 13
_BF16_SPEEDUPS = {"avx512_bf16": 2, "amx_bf16": 8}  # over float32, roughly


class Cpu(Device):
    name = "cpu"
    capabilities = Capabilities(
        dtypes=DTYPES | FLOAT8S,
        scratch=True,
        cross_row_reductions=True,
        cross_row_products=True,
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
        tools = toolchain.find()
        return emit.emit(name, kernel, tools.vector_bytes, tools.instruction_sets)

    def prefers_channels_last(self, op: str, dtype: torch.dtype) -> bool:
        # oneDNN converts any other image to a blocked layout and back, on every call.
        return torch.backends.mkldnn.is_available() and dtype in (torch.float32, torch.bfloat16)

    def library_wins(self, op: str, operands: Sequence[Layout], result: Layout) -> bool:
        return op in library_wins.TESTS and library_wins.TESTS[op](operands, result)

    def product_panel(self, shape: ProductShape, dtype: torch.dtype, autotune: bool) -> int | None:
        tools = toolchain.find()
        panel = product.panel_width(tools.vector_bytes)
        saves_a_call = dtype == torch.float32 and shape.among_small
        if shape.rows <= thin.MOST_ROWS:
            is_one_long_task = shape.batch * shape.columns <= thin.STRETCH and shape.depth > _LONGEST_TASK
            pays = (saves_a_call or shape.multiplications >= _SMALLEST_THIN_PRODUCT) and not is_one_long_task
            return 0 if shape.by_rows or pays else None
        if not panel or not dtype.is_floating_point:
            return None
        if dtype == torch.bfloat16 and shape.along_depth and pairs.has_pairs(tools.instruction_sets):
            return 0 if shape.expanded or shape.multiplications >= _SMALLEST_PRODUCT else None
        # The library multiplies bf16 without widening it, where the processor can.
        speedups = (speedup for name, speedup in _BF16_SPEEDUPS.items() if name in tools.instruction_sets)
        handicap = max(speedups, default=1) if dtype == torch.bfloat16 else 1
        if (shape.by_rows or shape.expanded) and handicap <= 2:
            return panel
        if handicap > 1 or not (saves_a_call or shape.multiplications >= _SMALLEST_PRODUCT):
            return None
        lanes = tools.vector_bytes // 4
        filled = shape.columns / (math.ceil(shape.columns / lanes) * lanes)  # a part-filled vector wastes its lanes
        is_brief = saves_a_call and shape.multiplications < filled * _BRIEF_PRODUCT
        return panel if is_brief or (shape.depth >= 16 and filled >= 0.75) else None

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
