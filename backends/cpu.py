"""The CPU: vectorized, threaded C."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from refcompiler.backends.c import (
    emit,
    gemm,
    gemv,
    launch,
    library,
    pairs,
    ragged,
    rounding,
    speeds,
    toolchain,
)
from refcompiler.backends.c.config import CpuConfig
from refcompiler.backends.c.configure import Machine, config_of, configure
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.device import (
    BatchEntry,
    BuildOptions,
    Capabilities,
    Device,
    EagerTraits,
    KernelSource,
    Launcher,
    Layer,
    ProductShape,
    Repeat,
    Rounding,
    Speeds,
)
from refcompiler.ir import tile
from refcompiler.ir.errors import DeviceError
from refcompiler.ir.expr import Expr
from refcompiler.ir.index import Shape, Symbol
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import DTYPES, FLOAT8S
from refcompiler.ir.tile.config import Choose, take_defaults


class Cpu(Device):
    name = "cpu"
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

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return Capabilities(
            dtypes=DTYPES | FLOAT8S,
            scratch=True,
            cross_row_reductions=True,
            cross_row_products=True,
            parallel_rows=torch.get_num_threads(),
            cheap_kernels=True,
            small_matrices=True,
            packs_operands=True,
            generates_attention=True,
            batches=True,
            recurrences=True,
            depthwise=True,
            smallest_wide_matrix=TUNING.smallest_wide_matrix,
            chunk_elements=TUNING.chunk_elements,
            chunk_rows=TUNING.chunk_rows,
            largest_kept_operand=TUNING.largest_kept_operand,
        )

    def unavailable(self) -> str | None:
        try:
            toolchain.find()
        except DeviceError as error:
            return str(error)
        return None

    def fingerprint(self) -> str:
        return toolchain.find().fingerprint

    @property
    def _machine(self) -> Machine:
        tools = toolchain.find()
        return Machine(tools.vector_bytes, tools.instruction_sets, torch.get_num_threads())

    def configure(self, kernel: Kernel, choose: Choose = take_defaults) -> CpuConfig:
        return configure(kernel, self._machine, choose)

    def tiles(self, kernel: Kernel) -> list[tile.Step]:
        return list(tile.lower(kernel, config_of(kernel, self._machine))) if kernel.dots else []

    def emit(self, name: str, kernel: Kernel) -> KernelSource:
        return emit.emit(name, kernel, self._machine)

    def prefers_channels_last(self, op: str, dtype: torch.dtype) -> bool:
        # oneDNN converts any other image to a blocked layout and back, on every call.
        return torch.backends.mkldnn.is_available() and dtype in (torch.float32, torch.bfloat16)

    def speeds(self, dtype: torch.dtype, autotune: bool) -> Speeds | None:
        return speeds.of_kernels(self._machine, dtype)

    def library_seconds(self, layer: Layer, dtype: torch.dtype) -> float:
        return speeds.of_library(self._machine, layer, dtype)

    def product_panel(self, shape: ProductShape, dtype: torch.dtype, autotune: bool) -> int | None:
        tools = toolchain.find()
        panel = gemm.panel_width(tools.vector_bytes)
        if shape.ragged:
            return panel if panel and ragged.pays(shape, dtype, tools.instruction_sets) else None
        saves_a_call = dtype == torch.float32 and shape.among_small
        if shape.by_rows and shape.batch == 1 and shape.columns * shape.depth > TUNING.largest_chained_operand:
            return None
        if shape.is_reduced:  # each thread packs the right operand, and needs a block of rows to pay for that
            has_rows = shape.batch * shape.rows >= TUNING.streamed_chain_rows * torch.get_num_threads()
            is_matrix = min(shape.rows, shape.columns) >= TUNING.chain_rows
            if not (has_rows and is_matrix and shape.multiplications >= TUNING.smallest_product):
                return None
        if shape.rows <= TUNING.most_skinny_rows:
            is_one_long_task = shape.batch * shape.columns <= gemv.STRETCH and shape.depth > TUNING.longest_lone_task
            pays = (saves_a_call or shape.multiplications >= TUNING.smallest_skinny_product) and not is_one_long_task
            return 0 if shape.by_rows or pays else None
        if not panel or not dtype.is_floating_point:
            return None
        if dtype == torch.bfloat16 and shape.along_depth and pairs.has_pairs(tools.instruction_sets):
            return 0 if shape.expanded or shape.multiplications >= TUNING.smallest_product else None
        # The library multiplies bf16 without widening it, where the processor can.
        speedups = (speedup for name, speedup in TUNING.bf16_speedups if name in tools.instruction_sets)
        handicap = max(speedups, default=1) if dtype == torch.bfloat16 else 1
        if (shape.by_rows or shape.expanded) and handicap <= 2:
            return panel
        if handicap > 1 or not (saves_a_call or shape.multiplications >= TUNING.smallest_product):
            return None
        lanes = tools.vector_bytes // 4
        filled = shape.columns / (math.ceil(shape.columns / lanes) * lanes)  # a part-filled vector wastes its lanes
        is_brief = saves_a_call and shape.multiplications < filled * TUNING.brief_product
        return panel if is_brief or (shape.depth >= 16 and filled >= 0.75) else None

    def activation_rounding(
        self, right: Expr, extents: Shape, column: Symbol, hints: Mapping[Symbol, int]
    ) -> Rounding | None:
        return rounding.rounding_for(right, extents, column, hints, toolchain.find())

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
        repeat: Repeat | None = None,
    ) -> Launcher:
        return launch.batch(entries, tensors, launch.scalar_codes(scalars), workspace_bytes, fail, repeat)


def device() -> Device:
    return Cpu()
