"""The interface between the compiler and a device."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.errors import DeviceError
from refcompiler.ir.expr import Expr
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.ops import DTYPES
from refcompiler.ir.tile import Step
from refcompiler.ir.tile.config import Choose, TileConfig, take_defaults

# Takes a kernel's tensors and then its scalars. Returns the `Fault` bits that are known so far, or 0.
Launcher = Callable[..., int]
# Runs some work several times, and returns the seconds for which it typically keeps the device busy.
Timer = Callable[[Callable[[], object]], float]


@dataclass(frozen=True)
class Capabilities:
    """What the scheduler and the lowerings may ask of a device's kernels."""

    dtypes: frozenset[torch.dtype] = DTYPES  # an op on any other is a library call
    # Whether a row can keep arrays between phases. Without them, values are recomputed.
    scratch: bool = False
    # Whether a kernel can reduce across its own rows. Without that, long reductions are split in two kernels.
    cross_row_reductions: bool = False
    # How many rows it takes to keep the device busy.
    parallel_rows: int = 1
    # Whether a further kernel costs next to nothing, and finds a small result of the one before in cache.
    cheap_kernels: bool = False
    # Whether small inverses and factorizations are generated. They go to the library when a matrix is nearly singular,
    # which the host has to find out.
    small_matrices: bool = False
    # Whether a product's right operand is computed once for many rows, as it is packed into a thread's own memory.
    packs_operands: bool = False
    # Whether products are fastest with both operands in half precision. Otherwise they are widened anyway.
    matrix_units: bool = False
    # Whether `scaled_dot_product_attention` is generated, and not left to the library.
    generates_attention: bool = False
    # Whether it has `Device.batch`.
    batches: bool = False

    # The most loops in one kernel, and the most tensors beyond one for each loop.
    most_loops: int = 48
    most_tensors: int = 40
    # Rows that are neighbours in memory run together, this many bytes of them, and count as one.
    narrowest_tile: int = 1
    # A reduction or scan with too few rows is split, if a row has `shortest_split` elements and there would be
    # `fewest_pieces` pieces or more, of `shortest_piece` elements. A smaller gain does not pay for the lost fusion.
    shortest_split: int = 16384
    shortest_piece: int = 2048
    fewest_pieces: int = 8
    splits_scans: bool = False
    # Whether a `Fold` can take its elements one at a time and in order, as a `Recurrence` needs.
    recurrences: bool = False
    # Whether a kernel can reduce across each part of its rows, which leaves little for a second kernel to do.
    shared_rows: bool = False
    # The most results of a reduction across rows, in either of those ways.
    widest_cross_row_result: int = 1 << 15
    # If a longer row than this is read from memory again by each phase, its softmax and variance take one pass.
    longest_held_row: int | None = None
    # Horizontal fusion: independent pointwise kernels share a launch, up to this many tensors.
    most_horizontal_tensors: int = 0
    # Whether depthwise convolutions are generated.
    depthwise: bool = False
    # Whether a `Dot` can sum over the rows of a batch, which then has to stay with one thread.
    cross_row_products: bool = False
    # Whether kernels take a `Cast` between float8 and float32. Otherwise they get integer arithmetic.
    casts_float8: bool = False
    # The halves that a scatter adds in float32, and rounds once, because the device could add them only one by one.
    widened_scatters: frozenset[torch.dtype] = frozenset()
    # A wide matrix of this many elements is too large to store. Where no kernel can keep it to itself, it is computed
    # in chunks of about `chunk_elements`. Each chunk reads the other operand again, which `chunk_rows` rows pay for.
    smallest_wide_matrix: int = 1 << 23
    chunk_elements: int = 1 << 23
    chunk_rows: int = 1024
    # An operand of up to so many elements is packed once for all the chunks, which then need a quarter of those rows.
    largest_kept_operand: int = 0
    # The library's fast matrix products need each row to start at a multiple of so many bytes.
    product_alignment: int = 1


@dataclass(frozen=True)
class EagerTraits:
    """Where PyTorch's own kernels differ between device types. We follow those of the device that holds the tensors."""

    # Whether float32 scans and variances accumulate in float64.
    wide_accumulation: bool = False
    # Whether a number that is added to an fp16 or bf16 tensor, or multiplies it from the left, is first rounded.
    rounds_scalars: bool = False
    # Whether log-softmax keeps a row's sum in fp16 or bf16, and an fp16 power is never computed as a root.
    narrow_intermediates: bool = False
    # Whether the unique slices along a dimension lie one after another in memory.
    stacked_uniques: bool = False
    # Whether dropout is one op with its own way of drawing, and not a Bernoulli draw and a product.
    fused_dropout: bool = True
    # Whether the group norm of a channels-last image is channels-last.
    channels_last_group_norm: bool = False
    # Which of "embedding" (its gradient), "index_put" and "scatter" combine fp16 and bf16 in float32, and round once.
    wide_scatters: frozenset[str] = frozenset({"embedding", "index_put"})
    # Whether every sort is stable, and asking for the top-k of some rows waits for no device.
    sorts_on_host: bool = False
    # Whether a division by a constant is a product with its reciprocal. CUDA's and XPU's are.
    divides_by_reciprocal: bool = False
    # Whether a reciprocal root is the math library's `rsqrt`, and not a root and a division. CUDA's and XPU's are.
    has_rsqrt: bool = False
    # Whether the gradients of tanh, sigmoid and softmax round their products to fp16 or bf16 on the way. CUDA's do.
    narrow_gradients: bool = False


@dataclass(frozen=True)
class KernelSource:
    """An emitted kernel. `settings` holds what `build` needs beside the text, as Python literals."""

    name: str
    text: str
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BuildOptions:
    cache: Path | None  # a private directory for what is built, or None if nothing can be kept
    index: int | None = None  # which device of this type
    autotune: bool = False


class ProductShape(NamedTuple):
    """The typical sizes of a matrix product."""

    batch: int
    rows: int
    columns: int
    depth: int
    expanded: bool = False  # whether the library would need the right operand dequantized or gathered into memory
    by_rows: bool = False  # whether it is one of a chain, whose wide matrices a kernel would keep to itself
    is_reduced: bool = False  # whether that chain has no second product, and so is worth less
    is_accumulated: bool = False  # whether its result is only added to a float32 total, as a chunk's share is
    among_small: bool = False  # whether its graph has only small ones, so that its time goes to the calls between them
    along_depth: bool = False  # whether the terms of a column are neighbours in memory, as in a linear layer's weights
    ragged: bool = False  # whether the rows or the depth of each batch are read from data, and given here as a mean

    @property
    def multiplications(self) -> int:
        return self.batch * self.rows * self.columns * self.depth


class Speeds(NamedTuple):
    """What the scheduler's estimates for generated convolutions rest on. Rates are for all the threads together."""

    multiplications: float  # in a second, where tiles are full
    bytes: float  # read or written in a second, by a copy
    launch: float  # the seconds that a kernel takes to start
    lanes: int
    tile_vectors: int  # in each row of a tile
    fewest_sums: int  # the vectors of sums that keep the multipliers busy
    steps_to_start: int  # how many steps of K it costs to begin and to finish a tile
    takes_pairs: bool = False  # whether two terms that are neighbours in memory take the time of one


class Layer(NamedTuple):
    """The typical sizes of a convolution, or of the gradient of its filters."""

    kind: str  # "plain", "transposed" or "filters"
    groups: int
    inputs: int  # the channels that a group takes
    outputs: int  # and those that it gives
    taps: int
    pixels: int  # at which a whole filter is applied, in all images
    inside: float  # the share of the taps that fall on a pixel, and not on the zeros around the image
    elements: int  # of its two images

    @property
    def weights(self) -> int:
        return self.groups * self.inputs * self.outputs * self.taps


class Rounding(NamedTuple):
    """Activations as integers of that dtype, with one unit for each `run` of them along K."""

    dtype: torch.dtype
    run: int


class Occupancy(NamedTuple):
    """How a launch is spread over a device."""

    programs: int | None = None  # the size of its grid, where the device has such a thing
    held: int = 0  # the longest row that stays in registers from one phase to the next
    tile: tuple[int, int] | None = None  # the rows and columns of a product that one program computes


class Offset(NamedTuple):
    """A tensor that lives in a batch's workspace."""

    bytes: int


class BatchEntry(NamedTuple):
    launcher: Launcher
    arguments: Sequence[int | Offset]  # an int is the number of one of the batch's own arguments


class Repeat(NamedTuple):
    """Makes a batch the step of a loop. Each field holds numbers of the batch's arguments."""

    steps: int
    condition: int | None  # a tensor of one bool, which must hold before each step
    moves: Sequence[tuple[int, int]]  # a tensor, and the bytes by which it moves on after each step


class GraphDriver(Protocol):
    """Records device work once and replays it, for `mode="reduce-overhead"`."""

    def ready(self) -> bool:
        """Orders the work that follows after all earlier replays. False while someone else is capturing."""

    def new_pool(self) -> Any:
        """A memory pool for the tensors that are allocated during capture."""

    def capture(self, work: Callable[[], object], pool: Any) -> Any:
        """Records what `work` asks of the device, without running it.

        The tensors that `work` returns are read after a replay, and before the next in the same pool.
        """

    def replay(self, graph: Any) -> None: ...


class Device(abc.ABC):
    """A device type. Only `build` and what follows it need the hardware.

    Public, and described in docs/adding-a-device.md: `name`, `capabilities`, `eager`, the three abstract methods,
    `unavailable`, `emulator` and `context`. The rest serves the built-in devices, and may change.
    """

    name: str
    capabilities: Capabilities = Capabilities()
    eager: EagerTraits = EagerTraits()
    emulated: bool = False  # whether it runs on CPU tensors, standing in for the real one
    reports_late: bool = False  # whether a launch may return before its faults are known: see `pending_faults`

    def unavailable(self) -> str | None:
        """Why kernels cannot run here, or None if they can."""
        return None

    def emulator(self) -> Device | None:
        """The same device with its kernels run on CPU tensors, if there is such a thing."""
        return None

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Everything beside a kernel's source that decides what is built from it."""

    @abc.abstractmethod
    def emit(self, name: str, kernel: Kernel) -> KernelSource: ...

    @abc.abstractmethod
    def build(self, sources: Sequence[KernelSource], options: BuildOptions) -> list[Launcher]: ...

    def activation_rounding(
        self, right: Expr, extents: Shape, column: Symbol, hints: Mapping[Symbol, int]
    ) -> Rounding | None:
        """How to round a product's left operand, if that lets integer instructions multiply it sooner.

        `right` has flat addresses. K is the last of the `extents`. It is asked only under fast numerics.
        """
        return None

    def configure(self, kernel: Kernel, choose: Choose = take_defaults) -> TileConfig | None:
        """How to cut a kernel into blocks. `emit` finds the answer in `kernel.config`, if a policy had a say in it."""
        return None

    def tiles(self, kernel: Kernel) -> list[Step]:
        """What each pass on the tile IR makes of a kernel, as far as the evaluator can run that."""
        return []

    def prologue(self, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
        """A kernel to run first, and the given one with that one's last buffer added to its own, if it needs such."""
        return None

    def export(self, launchers: Sequence[Launcher]) -> Any:
        """What a saved function holds of these kernels beside their source. It must pickle."""
        return self.fingerprint()

    def restore(self, sources: Sequence[KernelSource], exported: Any, options: BuildOptions) -> list[Launcher]:
        """`build`, in a process that has loaded a function. Raises DeviceError if the kernels do not suit it."""
        if reason := self.unavailable():
            raise DeviceError(reason)
        if exported != self.fingerprint():
            raise DeviceError(f"its kernels were made for another kind of {self.name} device, or another toolchain")
        return self.build(sources, options)

    def batch(
        self,
        entries: Sequence[BatchEntry],
        tensors: int,
        scalars: Sequence[Symbol],
        workspace_bytes: int,
        fail: Callable[[int, int], None],
        repeat: Repeat | None = None,
    ) -> Launcher:
        """One launcher for several kernels. It stops at a fault, and gives `fail` the entry's number and the fault.

        Under the profiler each entry is a batch of its own, and finds the workspace as the one before left it.
        """
        raise NotImplementedError

    def occupancy(self, source: KernelSource) -> Occupancy:
        """For the sizes that were traced, before any tuning."""
        return Occupancy()

    def prefers_channels_last(self, op: str, dtype: torch.dtype) -> bool:
        """Whether a library op, named by its path under `torch.ops`, is faster on channels-last images."""
        return False

    def product_panel(self, shape: ProductShape, dtype: torch.dtype, autotune: bool) -> int | None:
        """None leaves a matrix product to the library. Otherwise `emit` gets it, as a `Dot`.

        A positive number says that the kernel reads the left operand as float32 straight from memory, and is fastest
        with the right one stored in panels of so many columns.
        """
        return None

    def speeds(self, dtype: torch.dtype, autotune: bool) -> Speeds | None:
        """None leaves the convolutions of a dtype to the library. With `autotune`, the two will be timed."""
        return None

    def library_seconds(self, layer: Layer, dtype: torch.dtype) -> float:
        """An estimate, for a device that has `speeds` without `autotune`."""
        raise NotImplementedError

    def allows_tf32(self) -> bool:
        """Whether PyTorch's settings now let a float32 product round its operands to TF32."""
        return False

    def context(self, index: int | None) -> contextlib.AbstractContextManager[object] | None:
        """What to enter around a plan's work on device number `index`, if anything."""
        return None

    def synchronize(self, index: int | None) -> None:  # noqa: B027
        """Waits for all queued work."""

    def timer(self, index: int | None) -> Timer | None:
        """For a device whose work is queued, and so is not timed by the host's clock."""
        return None

    def pending_faults(self, index: int | None) -> int:
        """The `Fault` bits that kernels have reported and no launch has returned yet."""
        return 0

    def graph_driver(self, index: int | None) -> GraphDriver | None:
        return None


# The device that runs kernels for the tensors on a torch device, or None if they are left to the library.
Targets = Callable[[torch.device], Device | None]

_INDEX_FUNCTIONS = {ix.FloorDiv: "floor_div", ix.Mod: "floor_mod", ix.Min: "min_index", ix.Max: "max_index"}


def format_index(index: Index, spell: Callable[[Expr], str]) -> str:
    """An address or an extent as text that suits most languages, so that an emitter need not know the index algebra.

    It holds integers, the axes i0, i1, ..., the kernel's scalars, + - *, and calls of `floor_div`, `floor_mod`,
    `min_index` and `max_index`, which the device defines. `spell` writes an integer that is computed from data.
    """

    def atom(x: ix.Atom) -> str:
        if isinstance(x, ix.Indirect):
            return ix.parenthesize(spell(x.expr))
        if ix.is_symbol(x):
            return x.name
        return f"{_INDEX_FUNCTIONS[type(x)]}({', '.join(ix.render(operand, atom) for operand in ix.operands(x))})"

    return ix.render(index, atom)
