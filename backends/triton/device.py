"""The Device that CUDA and XPU both are, and its emulator."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from refcompiler.backends.cpu import Cpu
from refcompiler.backends.device import (
    BuildOptions,
    Capabilities,
    Device,
    EagerTraits,
    GraphDriver,
    KernelSource,
    Launcher,
    Occupancy,
    ProductShape,
    Speeds,
    Timer,
)
from refcompiler.backends.graph_drivers import EmulatedGraphDriver, StreamGraphDriver, recordable
from refcompiler.backends.triton import passes
from refcompiler.backends.triton.configure import configure
from refcompiler.backends.triton.emit import emit
from refcompiler.backends.triton.faults import FaultFlags
from refcompiler.backends.triton.spec import LaunchSpec, program_count
from refcompiler.backends.triton.target import NARROWEST_TILE, Target
from refcompiler.backends.triton.tiling import GpuConfig
from refcompiler.backends.triton.tuning import TUNING
from refcompiler.ir.errors import DeviceError
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import DTYPES, FLOAT8S, HALVES
from refcompiler.ir.tile import Step
from refcompiler.ir.tile.config import Choose, take_defaults
from refcompiler.ir.tile.prologue import with_prologue
from refcompiler.ir.tile.strip_mine import strip_mine

_SPEEDS = Speeds(1e14, 1e12, 4e-6, lanes=16, tile_vectors=1, fewest_sums=1, steps_to_start=16)


@dataclass(frozen=True)
class GpuFamily:
    """All that tells one maker's GPUs from another's."""

    name: str  # of the device type, and of its module under `torch`
    triton_backend: str
    triton_advice: str  # how to get a Triton that has that back end
    typical: Target  # stands in when there is no hardware to ask
    describe: Callable[[Target, Any], Target]  # fits `typical` to a GPU, given PyTorch's properties of it
    missing: Callable[[], str | None]  # why PyTorch cannot use such a GPU here, if it cannot
    allows_tf32: Callable[[], bool]  # reads PyTorch's setting for it


class _TritonDevice(Device):
    reports_late = True

    def __init__(self, family: GpuFamily) -> None:
        self.name, self.family = family.name, family

    @functools.cached_property
    def target(self) -> Target:
        return self.family.typical

    @functools.cached_property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        dtypes = DTYPES if self.target.fp64 else DTYPES - {torch.float64}
        return Capabilities(
            dtypes | FLOAT8S,
            parallel_rows=self.target.programs,
            narrowest_tile=NARROWEST_TILE,
            shortest_split=8192,
            fewest_pieces=self.target.programs // self.target.processors,
            splits_scans=True,
            recurrences=True,
            matrix_units=True,
            shared_rows=True,
            widest_cross_row_result=self.target.longest_held_row,
            longest_held_row=self.target.longest_held_row,
            most_horizontal_tensors=TUNING.most_arguments,
            casts_float8=self.target.converts_float8,
            widened_scatters=HALVES - self.target.atomic_add,
            product_alignment=self.target.vector_bytes,
        )

    def configure(self, kernel: Kernel, choose: Choose = take_defaults) -> GpuConfig:
        return configure(kernel, self.target, choose)

    def _config_of(self, kernel: Kernel) -> GpuConfig:
        return kernel.config if isinstance(kernel.config, GpuConfig) else self.configure(kernel)

    def prologue(self, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
        is_chain = kernel.dots and not kernel.is_product
        return with_prologue(strip_mine(kernel, self.configure(kernel)), self.target.programs) if is_chain else None

    def tiles(self, kernel: Kernel) -> list[Step]:
        return list(passes.lower(kernel, self._config_of(kernel)))

    def emit(self, name: str, kernel: Kernel) -> KernelSource:
        return emit(name, kernel, self._config_of(kernel), self.target)

    def occupancy(self, source: KernelSource) -> Occupancy:
        spec = LaunchSpec.from_text(source.text)
        config = spec.main.configs[0]
        tile = (config["YBLOCK"], config.get("XBLOCK", 1)) if source.settings.get("has_dots") else None
        return Occupancy(program_count(spec.main, config, spec.hints), spec.main.held, tile)

    def fingerprint(self) -> str:
        target = {name: sorted(map(str, x)) if isinstance(x, frozenset) else x for name, x in vars(self.target).items()}
        return f"{self.name}{' emulated' if self.emulated else ''}, triton {_triton_version()}, {target}"

    def product_panel(self, shape: ProductShape, dtype: torch.dtype, autotune: bool) -> int | None:
        if shape.ragged:
            # The library has one kernel for bf16 at best. Otherwise it waits for the offsets, and loops on the host.
            has_kernel = dtype == torch.bfloat16 and min(shape.rows, shape.depth) > TUNING.most_skinny_rows
            return None if has_kernel and not autotune else 0
        if shape.is_reduced:  # a program goes along whole rows, so those alone must fill the device
            has_rows = shape.batch * shape.rows >= TUNING.smallest_product_side * self.target.processors
            return 0 if has_rows and min(shape.rows, shape.columns) >= 2 * TUNING.smallest_product_side else None
        if shape.by_rows:
            # A few rows leave most of a tile idle. That is no loss if many programs each have a long matrix to read.
            is_long = max(shape.columns, shape.depth) >= TUNING.shortest_lone_row
            waits_for_memory = is_long and 2 * shape.batch >= self.target.processors
            return 0 if shape.rows >= TUNING.smallest_product_side // 2 or waits_for_memory else None
        if shape.is_accumulated and dtype in HALVES and min(shape[1:4]) >= TUNING.smallest_product_side:
            return 0  # the library's result would be written and read again for each chunk
        if shape.expanded and dtype.is_floating_point and shape.rows <= TUNING.most_skinny_rows:
            return 0
        # Matrix units take halves. The larger a product, the less an epilogue saves and the better the library does.
        fits = (
            shape.batch == 1
            and min(shape.columns, shape.depth) >= TUNING.smallest_product_side
            and shape.multiplications <= TUNING.largest_product
        )
        return 0 if autotune and fits and dtype in HALVES else None

    def speeds(self, dtype: torch.dtype, autotune: bool) -> Speeds | None:
        """Only a measurement takes a convolution from the library, so rough rates will do. Matrix units take halves."""
        return _SPEEDS if autotune and dtype in HALVES else None

    def allows_tf32(self) -> bool:
        return self.target.has_tf32 and self.family.allows_tf32()

    def prefers_channels_last(self, op: str, dtype: torch.dtype) -> bool:
        # Matrix units take half-precision images with the channels innermost, and the libraries transpose otherwise.
        return "convolution" in op and dtype in HALVES


class GpuDevice(_TritonDevice):
    eager = EagerTraits(divides_by_reciprocal=True, has_rsqrt=True, narrow_gradients=True)

    def __init__(self, family: GpuFamily) -> None:
        super().__init__(family)
        self._faults: dict[int, FaultFlags] = {}
        self._emulator = EmulatedDevice(family)

    @property
    def runtime(self) -> Any:
        return getattr(torch, self.name)

    @functools.cached_property
    def target(self) -> Target:
        """What every GPU of this type in the machine can run, since a kernel is emitted for the type."""
        if self.family.missing():
            return self.family.typical
        properties = map(self.runtime.get_device_properties, range(self.runtime.device_count()))
        targets = [self.family.describe(self.family.typical, each) for each in properties]
        shared = {name: all(getattr(each, name) for each in targets) for name in ("fp64", "has_tf32")}
        return replace(min(targets, key=lambda each: each.max_warps), **shared)  # type: ignore[arg-type]

    def unavailable(self) -> str | None:
        if reason := self.family.missing():
            return reason
        if importlib.util.find_spec("triton") is None:
            return f"Triton is not installed: {self.family.triton_advice}"
        from refcompiler.backends.triton import compat

        if self.family.triton_backend not in compat.backend_names():
            return f"Triton {compat.VERSION} has no {self.family.triton_backend} back end: {self.family.triton_advice}"
        return _outdated(compat.VERSION)

    def emulator(self) -> Device:
        return self._emulator

    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]:
        if reason := self.unavailable():
            raise DeviceError(f"cannot build kernels for {self.name}: {reason}")
        from refcompiler.backends.triton import compat, launch

        index = self._resolve(options.index)
        with self.runtime.device(index):
            gpu = launch.Gpu(self.runtime, index, compat.current_target(), self.fingerprint(), self._flags(index))
            return list(launch.build(sources, gpu, options))

    def context(self, index: int | None) -> contextlib.AbstractContextManager[object] | None:
        return None if index is None or self.runtime.device_count() == 1 else self.runtime.device(index)

    def synchronize(self, index: int | None) -> None:
        self.runtime.synchronize(index)

    def timer(self, index: int | None) -> Timer:
        from refcompiler.backends.triton import autotune

        return functools.partial(
            autotune.seconds, runtime=self.runtime, device=torch.device(self.name, self._resolve(index))
        )

    def pending_faults(self, index: int | None) -> int:
        return self._flags(self._resolve(index)).take()

    def graph_driver(self, index: int | None) -> GraphDriver:
        return StreamGraphDriver(self.runtime, index)

    def _flags(self, index: int) -> FaultFlags:
        return self._faults.get(index) or self._faults.setdefault(index, FaultFlags(self.runtime, index))

    def _resolve(self, index: int | None) -> int:
        return self.runtime.current_device() if index is None else index


class EmulatedDevice(_TritonDevice):
    """Emits for a typical GPU of the family, whatever the machine has, so that results can be reproduced anywhere."""

    emulated = True
    # The tensors are the CPU's, and so is the answer to match, unless that loses increments which a GPU keeps.
    eager = replace(Cpu.eager, wide_scatters=Cpu.eager.wide_scatters | Device.eager.wide_scatters)

    def __init__(self, family: GpuFamily) -> None:
        super().__init__(family)
        self._driver = EmulatedGraphDriver()

    def unavailable(self) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return (
                "emulation runs in Triton's interpreter, and Triton is not installed: pip install 'refcompiler[triton]'"
            )
        return _outdated(_triton_version())

    def emulator(self) -> Device:
        return self

    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]:
        if reason := self.unavailable():
            raise DeviceError(f"cannot emulate {self.name}: {reason}")
        from refcompiler.backends.triton.emulate import EmulatedLauncher

        return [recordable(EmulatedLauncher(source.text)) for source in sources]

    def graph_driver(self, index: int | None) -> GraphDriver:
        return self._driver

    def pending_faults(self, index: int | None) -> int:
        return self._driver.take_faults()


def _triton_version() -> str:
    if importlib.util.find_spec("triton") is None:
        return "absent"
    from refcompiler.backends.triton import compat

    return compat.VERSION


def _outdated(version: str) -> str | None:
    release = tuple(int(part) for part in version.split(".")[:2])
    return f"Triton {version} is installed, and 3.6 or later is needed" if release < (3, 6) else None
