"""Chooses how a kernel's loops map onto the blocks of a Triton program, and how large those are.

A *lane* is one dimension of a block. It runs over one or more of the kernel's axes, flattened:

    pointwise, with one axis        x = that axis
    pointwise, with several         x = the last axis, y = the others
    pointwise, with a transpose     x = the last axis, y = the one that the transposed access walks
    with inner axes                 x = the outer axes, r = a phase's inner axes: see row_tiling.py
    fused horizontally              x = the inner axes of the phase that a program belongs to

Triton computes a value only over the lanes that it depends on. So with a lane for rows, a row's index is divided,
loaded and checked once for the row, and not once for each element. Axes that no lane takes go to b, of which a program
has one value. Sizes that are symbolic are judged by their hints, which affects only speed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refcompiler.backends.triton.accesses import Access, Vectors, accesses_of, choose_vectors, power_dividing
from refcompiler.backends.triton.spec import Config
from refcompiler.backends.triton.target import NARROWEST_TILE, Target
from refcompiler.backends.triton.tuning import TUNING
from refcompiler.ir import index as ix
from refcompiler.ir.expr import Op, walk
from refcompiler.ir.index import Shape
from refcompiler.ir.kernel import Accumulate, Fold, Kernel, Phase
from refcompiler.ir.ops import OPS
from refcompiler.ir.tile.config import Blocking, GridAxis, TileConfig, tuned

Axes = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class GpuConfig(TileConfig):
    # Block sizes with their warps and stages. The first has `sizes`, and autotuning times them all.
    candidates: Sequence[Config]
    # For some lanes, by the first letter of their name, the most neighbours that a thread takes.
    widths: Mapping[str, int] = field(default_factory=dict)
    # For a scatter whose atomics meet in no fixed order, the form to run when PyTorch asks for determinism.
    ordered: GpuConfig | None = None

    def largest(self, block: str) -> int:
        return max(candidate[block] for candidate in self.candidates)

    def with_first(self, candidate: Config) -> GpuConfig:
        sizes = {name: size for name, size in candidate.items() if name.endswith("BLOCK")}
        return replace(self, sizes=sizes, candidates=distinct([candidate, *self.candidates]))


def gpu_config(grid: Mapping[str, Axes], candidates: Sequence[Config], **others: Any) -> GpuConfig:
    """`grid` has the numbers of the axes for those of "b", "y" and "x" that there are, in that order."""
    axes = (GridAxis(name, own, None if name == "b" else tuned(f"{name.upper()}BLOCK")) for name, own in grid.items())
    candidates = [({"BBLOCK": 1} if "b" in grid else {}) | candidate for candidate in candidates]
    return GpuConfig(grid=tuple(axes), candidates=candidates, **others).with_first(candidates[0])


def power_of_two(n: int) -> int:
    """The least one that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def fitting_block(extent: int, most: int, least: int) -> int | None:
    """The widest block from `least` to `most` whose last one leaves at most an eighth of all positions idle."""
    blocks = (most >> k for k in range(most.bit_length()) if most >> k >= least)
    return next((block for block in blocks if 8 * (-extent % block) <= extent + -extent % block), None)


def distinct(configs: list[Config]) -> list[Config]:
    return [config for k, config in enumerate(configs) if config not in configs[:k]]


class Tiler:
    """Tiles the kernels that have no inner axes to fold, and has what others need too."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._accesses = [access for phase in kernel.phases for access in self._accesses_of(phase)]
        largest = max(self._accesses, key=lambda access: access.points(kernel.hints), default=None)
        self._narrowest = NARROWEST_TILE // (largest.size if largest else 4)
        self._per_thread = self._elements_per_thread()

    def tile(self) -> GpuConfig:
        return (
            self._side_by_side()
            if self._kernel.is_horizontal
            else self._pointwise(tuple(range(len(self._kernel.outer))))
        )

    def tile_parallel_scatter(self) -> GpuConfig:
        """As a pointwise kernel over outer and inner axes alike. The last is the one along which most memory is
        contiguous. The destination counts twice, as no cache gathers up atomics."""
        hints, destination = self._kernel.hints, self._accesses[-1]

        def contiguous_points(axis: int) -> int:
            return sum(access.points(hints) for access in (*self._accesses, destination) if access.is_contiguous(axis))

        order = tuple(sorted(range(len(destination.extents)), key=contiguous_points))
        return replace(self._pointwise(order), atomic=True)

    def tile_in_order(self) -> GpuConfig:
        """Each thread takes the iterations of one row, one by one. A program is one warp, so barriers cost little."""
        block = min(power_of_two(self._count(self._kernel.outer)), self._target.warp_size)
        one_by_one = {phase.inner: Blocking(None) for phase in self._kernel.phases}
        rows = {"x": tuple(range(len(self._kernel.outer)))}
        return gpu_config(rows, [{"XBLOCK": block, "num_warps": 1}], inner=one_by_one)

    def _accesses_of(self, phase: Phase) -> list[Access]:
        return list(dict.fromkeys(accesses_of(phase, self._kernel.outer, self._target)))

    def _count(self, extents: Sequence[ix.Index]) -> int:
        count = ix.mul(*extents)
        return max(ix.estimate(count, self._kernel.hints), 1 if type(count) is int else TUNING.least_symbolic_count)

    def _words(self, phases: Sequence[Phase]) -> int:
        """About how many registers one element takes."""
        statements = [statement for phase in phases for statement in phase.statements]
        places = {(access.buffer, access.address) for phase in phases for access in self._accesses_of(phase)}
        dtypes = [buffer.dtype for buffer, _ in places]
        for statement in statements:
            if isinstance(statement, Fold | Accumulate):
                dtypes += statement.combiner.dtypes * (1 if statement.combiner.op else 2)
        nodes = walk(expr for statement in statements for expr in statement.exprs)
        dtypes += [node.dtype for node in nodes if isinstance(node, Op) and OPS[node.name].cost >= 20]
        return sum(max(dtype.itemsize // 4, 1) for dtype in dtypes)

    def _elements_per_thread(self) -> int:
        """Two full-width loads of float32, or fewer elements where registers would run out."""
        kernel = self._kernel
        words = max(
            map(self._words, [(phase,) for phase in kernel.phases] if kernel.is_horizontal else [kernel.phases])
        )
        full = 2 * self._target.vector_bytes // 4
        # Narrower types need all of those elements to fill one load, which is worth more registers.
        is_narrow = any(access.size <= 2 for access in self._accesses)
        if words <= (24 if is_narrow else 12):
            return 2 * full if is_narrow and words <= 6 else full
        return full // 2 if words <= 32 else full // 4 if words <= 64 else 1

    def _warps(self, elements: int, per_thread: int | None = None) -> int:
        warps = elements // (self._target.warp_size * (per_thread or self._per_thread))
        return min(max(warps, 1), self._target.max_warps)

    def _elements(self, warps: int) -> int:
        return warps * self._target.warp_size * self._per_thread

    def _spread(self, block: int, extent: int, least: int) -> int:
        """Shrinks a block, down to `least`, until every processor has a program."""
        while block > least and extent < block * self._target.processors:
            block //= 2
        return min(block, power_of_two(extent))

    def _vectors(self, axes: Sequence[int], accesses: Sequence[Access] | None = None) -> Vectors:
        accesses = self._accesses if accesses is None else accesses
        return choose_vectors(accesses, axes, self._per_thread, self._target, self._kernel.hints)

    @staticmethod
    def _widths(**lanes: Vectors) -> dict[str, int]:
        return {name: vectors.width for name, vectors in lanes.items() if vectors.is_limit}

    def _sizes(self, count: int, longest: int = 0) -> list[tuple[int, int]]:
        """The elements and the warps of a program. The first is the default."""
        block = min(self._spread(self._elements(4), count, least=self._elements(1)), power_of_two(longest or count))
        choices = [(block, self._per_thread)]
        for warps, per_thread in (4, 4), (4, 8), (8, 4), (8, 8), (4, 16), (4, 2):
            choices.append((min(warps * self._target.warp_size * per_thread, power_of_two(count)), per_thread))
        return [(size, self._warps(size, each)) for size, each in choices]

    # Pointwise kernels

    def _side_by_side(self) -> GpuConfig:
        phases = self._kernel.phases
        counts = [self._count(phase.inner) for phase in phases]
        configs = [{"XBLOCK": size, "num_warps": warps} for size, warps in self._sizes(sum(counts), max(counts))]
        largest = phases[counts.index(max(counts))]
        vectors = self._vectors(range(len(largest.inner)), self._accesses_of(largest))
        return gpu_config({"x": ()}, configs, widths=self._widths(x=vectors))

    def _pointwise(self, axes: Axes) -> GpuConfig:
        """The axes are in order from slowest to fastest."""
        extents = self._kernel.outer + self._kernel.phases[0].inner
        sizes, flat = self._sizes(self._count(extents)), self._vectors(axes)
        if len(axes) > 1 and (tiling := self._transposed(axes, extents) or self._by_rows(axes, extents, sizes, flat)):
            return tiling
        configs = [{"XBLOCK": size, "num_warps": warps} for size, warps in sizes]
        return gpu_config({"x": axes}, configs, widths=self._widths(x=flat))

    def _by_rows(self, axes: Axes, extents: Shape, sizes: list[tuple[int, int]], flat: Vectors) -> GpuConfig | None:
        """A row takes whole blocks if they fit it well. Otherwise it is cut into the longest runs that divide it, and a
        block takes as many runs as it has room for, of one row or of several."""
        length, along_rows = extents[axes[-1]], self._vectors(axes[-1:])
        # A flat lane can make vectors across the ends of rows.
        if flat.cost + TUNING.division_cost < along_rows.cost:
            return None
        typical, rows = ix.estimate(length, self._kernel.hints), self._count([extents[axis] for axis in axes[:-1]])
        most = max(size for size, _ in sizes) if type(length) is int else 2 * TUNING.least_symbolic_count
        # A block that starts in the middle of a sector shares it with its neighbour, so it had better be wide.
        least = self._narrowest * (1 if power_dividing(length, 16) == 16 else 4)
        # Where neighbouring rows read much the same, such as weights, a warp that spans several asks for it once.
        if least == self._narrowest and (shared := self._shared_among_rows(axes)) >= 1 / 3:
            most = min(most, self._narrowest * (1 if shared >= 2 / 3 else 2))
        widest, run = fitting_block(typical, min(most, power_of_two(typical)), min(least, power_of_two(typical))), 0
        if type(length) is not int and typical < self._narrowest:
            return None
        if type(length) is not int:
            widest = widest or self._narrowest
        elif widest is None:
            if (run := power_dividing(length, sizes[0][0])) == 1:
                return None
            widest, rows = run, rows * length // run
        configs = []
        for size, warps in sizes:
            x = min(widest, size)
            y = min(size // x, power_of_two(rows))
            configs.append({"YBLOCK": y, "XBLOCK": x, "num_warps": max(warps * x * y // size, 1)})
        return gpu_config({"y": axes[:-1], "x": axes[-1:]}, configs, widths=self._widths(x=along_rows), run=run)

    def _shared_among_rows(self, axes: Axes) -> float:
        """Of the bytes that a row touches, the part that the next row may touch too."""
        along = [access for access in self._accesses if access.moves(axes[-1])]
        shared = sum(access.size for access in along if access.repeats_along(axes[-2]))
        return shared / max(sum(access.size for access in along), 1)

    def _transposed(self, axes: Axes, extents: Shape) -> GpuConfig | None:
        """Where an access is contiguous along an axis other than the last, a tile gives it neighbours along that."""
        *slow, last = axes
        across = [access for access in self._accesses if access.moves(last) and not access.is_contiguous(last)]
        across.sort(key=lambda access: -access.points(self._kernel.hints))
        axis = next((axis for access in across for axis in slow if access.is_contiguous(axis)), None)
        if axis is None:
            return None
        split = axes.index(axis) + 1
        grid = {"y": axes[:split], "x": axes[split:]}
        # Triton sees neighbours in a lane of several axes only if a block cannot straddle two rows of the last one.
        if any(
            len(own) > 1 and power_dividing(extents[own[-1]], TUNING.shortest_transpose) < 8 for own in grid.values()
        ):
            grid = {"b": tuple(other for other in slow if other != axis), "y": (axis,), "x": (last,)}
        height, width = (self._count([extents[axis] for axis in grid[name]]) for name in "yx")
        if power_of_two(height) * power_of_two(width) < TUNING.smallest_tile:
            return None
        down = [access for access in across if access.is_contiguous(axis)]
        along = [access for access in self._accesses if access not in down]
        widths = self._widths(y=self._vectors(grid["y"], down), x=self._vectors(grid["x"], along))
        return gpu_config(grid, self._tile_configs(height, width), widths=widths)

    def _tile_configs(self, height: int, width: int) -> list[Config]:
        configs: list[Config] = []
        for elements, widest in [(self._elements(warps), w) for warps, w in [(4, 32), (8, 64), (4, 128), (4, 16)]]:
            if not configs:  # by default, both sides are a full line wide
                elements = min(max(elements, self._narrowest**2), self._elements(self._target.max_warps))
                widest = self._narrowest
            x = min(widest, power_of_two(width), max(elements // TUNING.shortest_transpose, 1))
            y = min(elements // x, power_of_two(height))
            x = min(elements // y, power_of_two(width))
            configs.append({"YBLOCK": y, "XBLOCK": x, "num_warps": self._warps(x * y)})
        return distinct(configs)
