"""Chooses how a kernel's loops map onto the blocks of a Triton program, and how large those are.

A *lane* is one dimension of a block. It runs over several of the kernel's axes, flattened:

    pointwise                       x = all axes
    pointwise, with a transpose     y = the axes up to the one that the transposed access walks, x = the rest
    with inner axes                 x = the outer axes, r = a phase's inner axes
    a bundle                        x = the inner axes of the phase that a program belongs to

A phase is *persistent* if all of its r fits in one block, so that its values stay in registers for later phases.
Otherwise it is a loop over blocks. Sizes that are symbolic are judged by their hints, which affects only speed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from refcompiler.backends.triton.spec import Config, Entry
from refcompiler.backends.triton.target import NARROWEST_TILE, Target
from refcompiler.ir import index as ix
from refcompiler.ir.expr import Load, Op, Value, walk
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.kernel import Accumulate, Dot, Fold, Kernel, Phase, Store, Update
from refcompiler.ir.ops import OPS

_SHORTEST_TRANSPOSE = 8
_LEAST_SYMBOLIC_COUNT = 128  # a tiny first call must not fix tiny blocks for the calls to come


@dataclass(frozen=True)
class Tiling:
    grid: dict[str, tuple[int, ...]]  # for "x", and "y" before it if there is one, the numbers of its axes
    persistent: frozenset[Shape]  # the inner extents of the persistent phases
    configs: list[Config]
    strip: int = 0  # if not 0, each of a kernel's shares is cut into strips of so many columns, with a program each


class _Access(NamedTuple):
    buffer: Value
    address: Index

    def is_contiguous(self, axis: int) -> bool:
        return ix.stride_of(self.address, ix.axis(axis)) in (1, -1)

    def moves(self, axis: int) -> bool:
        return ix.axis(axis) in ix.symbols(self.address)


def power_of_two(n: int) -> int:
    """The least one that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def _accesses(phase: Phase) -> Iterator[_Access]:
    for node in walk(phase.exprs):
        if isinstance(node, Load):
            yield _Access(node.value, node.at[0])
    for statement in phase.statements:
        if isinstance(statement, Store | Update):
            yield _Access(statement.buffer, statement.address)


def _words(phases: tuple[Phase, ...]) -> int:
    """About how many registers one element takes."""
    statements = [statement for phase in phases for statement in phase.statements]
    dtypes = [access.buffer.dtype for access in {access for phase in phases for access in _accesses(phase)}]
    for statement in statements:
        if isinstance(statement, Fold | Accumulate):
            dtypes += statement.combiner.dtypes * (1 if statement.combiner.op else 2)
    nodes = walk(expr for statement in statements for expr in statement.exprs)
    dtypes += [node.dtype for node in nodes if isinstance(node, Op) and OPS[node.name].cost >= 20]
    return sum(max(dtype.itemsize // 4, 1) for dtype in dtypes)


class Tiler:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._accesses = [access for phase in kernel.phases for access in _accesses(phase)]
        self._per_thread = self._elements_per_thread()
        largest = max(self._accesses, key=lambda access: ix.estimate(access.buffer.numel, kernel.hints), default=None)
        self._narrowest = NARROWEST_TILE // (largest.buffer.dtype.itemsize if largest else 4)

    def tile(self) -> Tiling:
        if self._kernel.is_bundle:
            extents = [self._count(phase.inner) for phase in self._kernel.phases]
            return Tiling({"x": ()}, frozenset(), self._flat_configs(sum(extents), max(extents)))
        if any(phase.inner for phase in self._kernel.phases):
            return self._reduction()
        outer = self._kernel.outer
        axes = tuple(range(len(outer)))
        if split := self._transposed_split():
            configs = self._tile_configs(self._count(outer[:split]), self._count(outer[split:]))
            return Tiling({"y": axes[:split], "x": axes[split:]}, frozenset(), configs)
        return Tiling({"x": axes}, frozenset(), self._flat_configs(self._count(outer)))

    def tile_parallel_scatter(self) -> Tiling:
        """One lane over outer and inner axes alike, with the axis that most accesses walk innermost."""
        extents = self._kernel.outer + self._kernel.phases[0].inner
        axes = sorted(range(len(extents)), key=lambda axis: sum(a.is_contiguous(axis) for a in self._accesses))
        return Tiling({"x": tuple(axes)}, frozenset(), self._flat_configs(self._count(extents)))

    def tile_ordered_scatter(self) -> Tiling:
        """One warp for each program, since every step ends in a barrier."""
        block = min(power_of_two(self._count(self._kernel.outer)), self._target.warp_size)
        return Tiling({"x": tuple(range(len(self._kernel.outer)))}, frozenset(), [{"XBLOCK": block, "num_warps": 1}])

    def _count(self, extents: Shape) -> int:
        count = ix.mul(*extents)
        return max(ix.estimate(count, self._kernel.hints), 1 if type(count) is int else _LEAST_SYMBOLIC_COUNT)

    def _elements_per_thread(self) -> int:
        """Two full-width loads of float32, or fewer elements where registers would run out."""
        kernel = self._kernel
        groups = [(phase,) for phase in kernel.phases] if kernel.is_bundle else [kernel.phases]
        words = max(map(_words, groups))
        words += 10 * kernel.can_fault  # the store to its flag has a layout of its own, which holds indices twice
        full = 2 * self._target.vector_bytes // 4
        # Halves need all of those elements to fill one load, which is worth more registers.
        has_halves = any(access.buffer.dtype.itemsize == 2 for access in self._accesses)
        if words <= (24 if has_halves else 12):
            return full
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

    # Pointwise kernels

    def _transposed_split(self) -> int | None:
        """How many axes go to y, if some access is contiguous along an axis other than the last."""
        outer = self._kernel.outer
        last = len(outer) - 1
        for access in self._accesses:
            if last < 1 or not access.moves(last) or access.is_contiguous(last):
                continue
            for axis in filter(access.is_contiguous, range(last)):
                if min(self._count(outer[axis : axis + 1]), self._count(outer[axis + 1 :])) >= _SHORTEST_TRANSPOSE:
                    return axis + 1
        return None

    def _flat_configs(self, count: int, longest: int = 0) -> list[Config]:
        block = min(self._spread(self._elements(4), count, least=self._elements(1)), power_of_two(longest or count))
        choices = [(block, self._per_thread)]
        for warps, per_thread in (4, 4), (4, 8), (8, 4), (8, 8), (4, 16), (4, 2):
            choices.append((min(warps * self._target.warp_size * per_thread, power_of_two(count)), per_thread))
        return _distinct([{"XBLOCK": size, "num_warps": self._warps(size, each)} for size, each in choices])

    def _tile_configs(self, height: int, width: int) -> list[Config]:
        configs: list[Config] = []
        for elements, widest in [(self._elements(warps), w) for warps, w in [(4, 32), (8, 64), (4, 128), (4, 16)]]:
            if not configs:  # by default, both sides are a full line wide
                elements = min(max(elements, self._narrowest**2), self._elements(self._target.max_warps))
                widest = self._narrowest
            x = min(widest, power_of_two(width), elements // _SHORTEST_TRANSPOSE)
            y = min(elements // x, power_of_two(height))
            x = min(elements // y, power_of_two(width))
            configs.append({"YBLOCK": y, "XBLOCK": x, "num_warps": self._warps(x * y)})
        return _distinct(configs)

    # Kernels with inner axes

    def _reduction(self) -> Tiling:
        phases = [phase for phase in self._kernel.phases if phase.inner]
        rows, columns = self._count(self._kernel.outer), self._kernel.columnar
        limit = self._elements(self._target.max_warps) // (self._narrowest if columns else 1)
        lengths = {phase.inner: power_of_two(self._count(phase.inner)) for phase in phases}
        persistent = {inner for inner, n in lengths.items() if n <= limit and type(ix.mul(*inner)) is int}
        if persistent and not self._kernel.shares and not self._kernel.choose("hold_rows", True, [False]):
            persistent = set()
        persistent |= self._kernel.accumulated
        strip = self._strip()
        lengths |= dict.fromkeys(self._kernel.accumulated if strip else (), strip)
        held = max((lengths[inner] for inner in persistent), default=1)
        looped = max((n for inner, n in lengths.items() if inner not in persistent), default=0)

        def config(warps: int, x: int | None = None) -> Config:
            elements = self._elements(warps)
            if x is None and columns:
                x = self._spread(max(elements // max(held, min(looped, 32)), 1), rows, least=self._narrowest)
                x = max(x, self._narrowest)
            elif x is None and self._kernel.shares:
                x = min(max(elements // max(held, looped), 1), power_of_two(-(-rows // self._kernel.shares)))
            elif x is None:
                length = max(held, min(looped, elements))
                x = self._spread(max(elements // length, 1), rows, least=max(self._elements(1) // length, 1))
            x = min(x, power_of_two(rows), max(self._elements(self._target.max_warps) // held, 1))
            r = min(looped, max(elements // x, 2))
            return {"XBLOCK": x, **({"RBLOCK": max(r, 2)} if r else {}), "num_warps": self._warps(x * max(r, held))}

        usual = 8 if looped or columns or self._kernel.shares else 4
        others = [config(8, x) for x in ((16, 64, 128) if columns else (1, 2, 8))]
        configs = _distinct([config(usual), config(usual // 2), config(usual * 2), *others])
        return Tiling({"x": tuple(range(len(self._kernel.outer)))}, frozenset(persistent), configs, strip)

    def _strip(self) -> int:
        """Each strip repeats what is not done for the accumulated columns, so that must not update anything."""
        kernel = self._kernel
        if not kernel.shares or len(kernel.accumulated) > 1:
            return 0
        loaded = {node.value for node in kernel.nodes if isinstance(node, Load)}
        for phase in kernel.phases:
            folds = any(isinstance(s, Fold) for s in phase.statements)
            updates = any(isinstance(s, Store) and s.buffer in loaded for s in phase.statements)
            if folds if phase.inner in kernel.accumulated else updates:
                return 0
        width, wanted = self._count(*kernel.accumulated), max(self._target.programs // kernel.shares, 1)
        strip = max(power_of_two(-(-width // wanted)), self._narrowest)
        return strip if strip < width else 0


def chosen_first(kernel: Kernel, entry: Entry, target: Target) -> list[Config]:
    """An entry's configurations, with the one that a schedule policy asks for in front."""
    by_tile = {tuple(config[block] for block in entry.blocks): config for config in reversed(entry.configs)}
    usual, *others = (tuple(config[block] for block in entry.blocks) for config in entry.configs)
    config = by_tile[tile := kernel.choose("tile", usual, others)]
    # Threads with no element of their own would repeat another's work. Products and scatters count on their warps.
    is_free = not any(isinstance(statement, Dot | Update) for statement in kernel.statements)
    most = min(math.prod(tile) // target.warp_size, target.max_warps) * is_free
    warps = kernel.choose("warps", config["num_warps"], (2**k for k in range(most.bit_length())))
    return _distinct([{**config, "num_warps": warps}, *entry.configs])


def _distinct(configs: list[Config]) -> list[Config]:
    return [config for k, config in enumerate(configs) if config not in configs[:k]]
