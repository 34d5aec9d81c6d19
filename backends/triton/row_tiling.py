"""Chooses the blocks of a kernel that has inner axes: x runs over its rows, and r over the inner axes of a phase.

A phase is *persistent* if a program holds all of a row at once, so that its values stay in registers for later phases.
Otherwise it is a loop over blocks. Triton's blocks are powers of two, so a row that would leave much of one idle is
held in a few smaller ones: 768 elements in three of 256.
"""

from __future__ import annotations

from refcompiler.backends.triton.accesses import Access, Vectors
from refcompiler.backends.triton.spec import Config
from refcompiler.backends.triton.target import NARROWEST_TILE, SECTOR
from refcompiler.backends.triton.tiling import GpuConfig, Tiler, fitting_block, gpu_config, power_of_two
from refcompiler.backends.triton.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Shape
from refcompiler.ir.kernel import Accumulate, Fold, Let, Phase, Store
from refcompiler.ir.tile.config import Blocking, Choose, tuned


class RowTiler(Tiler):
    def tile_rows(self, choose: Choose) -> GpuConfig:
        kernel = self._kernel
        self._looping = [phase for phase in kernel.phases if phase.inner]
        self._scans = any(isinstance(statement, Fold) and statement.running for statement in kernel.statements)
        self._columnar = kernel.columnar or (not kernel.splits and self._largest_run_across())
        self._held_per_thread = self._elements_to_hold()
        strip, grid = self._strip(), self._grid()
        persistent = self._persistent(choose) | dict.fromkeys(kernel.accumulated if strip else (), strip)
        looped = [phase for phase in self._looping if phase.inner not in persistent]
        nested = {phase.inner: block for phase in looped if (block := self._block_of_last_axis(phase))}
        lengths = [nested.get(phase.inner) or power_of_two(self._count(phase.inner)) for phase in looped]
        held = max((strip or self._padded(inner, block) for inner, block in persistent.items()), default=1)
        if self._columnar:
            widths = self._widths(x=self._vectors(grid["x"]))
            configs = self._column_configs(grid, held, max(lengths, default=0))
        else:
            widths = self._widths(r=self._row_vectors(nested))
            configs = self._row_configs(held, min(nested.values(), default=max(lengths, default=0)))
        inner = {phase.inner: Blocking(tuned("RBLOCK"), nested=phase.inner in nested) for phase in looped}
        for shape, block in persistent.items():
            is_strip = strip and shape in kernel.accumulated
            inner[shape] = Blocking(strip if is_strip else self._padded(shape, block), held=True)
        return gpu_config(grid, configs, widths=widths, inner=inner, strip=strip)

    def _grid(self) -> dict[str, tuple[int, ...]]:
        """Columns that fill a block have x to themselves, so that what depends on the slower axes is computed once."""
        outer, axes = self._kernel.outer, tuple(range(len(self._kernel.outer)))
        has_columns = self._columnar and len(outer) > 1 and type(outer[-1]) is int
        if has_columns and fitting_block(outer[-1], power_of_two(outer[-1]), 2 * self._narrowest):
            return {"b": axes[:-1], "x": axes[-1:]}
        return {"x": axes}

    def _inner_axes(self, phase: Phase) -> range:
        return range(len(self._kernel.outer), len(self._kernel.outer + phase.inner))

    def _inner_accesses(self, phase: Phase) -> list[Access]:
        return [access for access in self._accesses_of(phase) if any(map(access.moves, self._inner_axes(phase)))]

    def _row_vectors(self, nested: dict[Shape, int]) -> Vectors:
        """Phases pass values on in registers, so they share one width: that of the longest rows."""
        inner = max((phase.inner for phase in self._looping), key=self._count)
        phases = [phase for phase in self._looping if phase.inner == inner]
        accesses = list(dict.fromkeys(access for phase in phases for access in self._inner_accesses(phase)))
        return self._vectors(self._inner_axes(phases[0])[-1 if inner in nested else 0 :], accesses)

    # Rows that are held

    def _kept_values(self) -> set[ex.Expr]:
        """Those of a row's arrays that a phase takes over from an earlier one."""
        inner_axes = {ix.axis(axis) for phase in self._looping for axis in self._inner_axes(phase)}
        earlier: set[ex.Expr] = set()
        kept: set[ex.Expr] = set()
        for phase in self._looping:
            own = [s for s in phase.statements if not (isinstance(s, Let) and s.var in earlier)]
            pending, seen = [expr for statement in own for expr in statement.exprs], set[ex.Expr]()
            while pending:
                if (node := pending.pop()) in earlier:
                    kept.add(node)
                elif node not in seen:
                    seen.add(node)
                    pending += node.children
            earlier |= {node for node in seen if not inner_axes.isdisjoint(node.symbols)}
            earlier |= {statement.var for statement in own if isinstance(statement, Let)}
        return kept

    def _elements_to_hold(self) -> int:
        """The more of a row that a thread has, the less it spends on meeting the others, and on the row's results."""
        dtypes = [node.dtype for node in self._kept_values()]
        dtypes += [dtype for s in self._kernel.statements if isinstance(s, Accumulate) for dtype in s.combiner.dtypes]
        # Two more values are on their way. In a loop over rows, so are the weights.
        words = sum(max(dtype.itemsize // 4, 1) for dtype in dtypes) + 2 + bool(self._kernel.splits)
        # A scan keeps partial results for each element, and a gather an address.
        is_gathered = any(a.is_gathered_along(len(a.extents) - 1) for p in self._looping for a in self._accesses_of(p))
        words = max(words, 12) if self._scans or is_gathered else words
        return max(min(TUNING.row_registers // words, TUNING.most_held, 4 * self._per_thread), 1)

    def _persistent(self, choose: Choose) -> dict[Shape, int]:
        kernel, target = self._kernel, self._target
        room = target.max_warps * target.warp_size * self._held_per_thread
        if self._columnar:
            room = self._elements(target.max_warps) // self._narrowest
        elif (rows := self._fewest_rows()) > 1:
            room = min(room, self._room_for_tiles() // rows)
        static = {phase.inner for phase in self._looping if type(ix.mul(*phase.inner)) is int}
        blocks = {inner: self._holding_block(self._count(inner), room) for inner in static}
        held = {inner: block for inner, block in blocks.items() if self._padded(inner, block) <= room}
        if self._columnar and self._has_many_columns() and len(self._looping) == 1:
            held = {
                inner: block for inner, block in held.items() if block <= TUNING.short_column
            }  # nothing is used twice
        if held and not kernel.splits and not choose("hold_rows", True, [False]):
            return {}
        return held | {inner: blocks[inner] for inner in kernel.accumulated}

    def _holding_block(self, length: int, room: int) -> int:
        whole = power_of_two(length)
        if self._scans or self._columnar:
            return whole
        blocks = [block for block in (whole // 4, whole // 8) if 2 * block >= self._narrowest]
        counts = {block: -(-length // block) for block in blocks if -(-length // block) <= TUNING.most_blocks}
        best = min(counts, key=lambda block: block * counts[block], default=whole)
        return best if best < whole and (4 * best * counts[best] <= 3 * whole or whole > room) else whole

    def _padded(self, inner: Shape, block: int) -> int:
        return -(-self._count(inner) // block) * block

    def _strip(self) -> int:
        """Each strip repeats what is not done for the accumulated columns, so that must not update anything."""
        kernel = self._kernel
        if not kernel.splits or len(kernel.accumulated) > 1:
            return 0
        for phase in kernel.phases:
            folds = any(isinstance(s, Fold) for s in phase.statements)
            updates = any(isinstance(s, Store) and s.buffer in kernel.read for s in phase.statements)
            if folds if phase.inner in kernel.accumulated else updates:
                return 0
        width, wanted = self._count(*kernel.accumulated), max(self._target.programs // kernel.splits, 1)
        strip = max(power_of_two(-(-width // wanted)), self._narrowest)
        return strip if strip < width else 0

    # Rows that are looped over

    def _block_of_last_axis(self, phase: Phase) -> int | None:
        """Where r can take the last inner axis alone, with a plain loop for the others. No element then needs a
        division, and what is the same along that axis, as a channel's weight is, is loaded once for a block."""
        if len(phase.inner) < 2 or self._columnar:
            return None
        length = ix.estimate(phase.inner[-1], self._kernel.hints)
        return fitting_block(length, min(power_of_two(length), self._elements(8)), self._elements(1))

    # Block sizes

    def _row_configs(self, held: int, looped: int) -> list[Config]:
        kernel, target, rows = self._kernel, self._target, self._count(self._kernel.outer)
        # With little work in all, it is soonest done by many threads.
        per_thread = max(rows * held // (target.programs * 4 * target.warp_size), min(self._per_thread, 8))
        per_thread = self._per_thread if looped else min(per_thread, self._held_per_thread)
        if not looped and held < target.warp_size * 16:  # a thread's further elements would be of other rows
            per_thread = min(per_thread, max(self._per_thread, 16 if self._per_thread >= 8 else 0))

        def config(warps: int, x: int | None = None) -> Config:
            elements = warps * target.warp_size * per_thread
            length = max(held, min(looped, elements))
            if x is None:
                x = _power_below(elements // length)
                if kernel.splits:
                    x = min(x, power_of_two(-(-rows // kernel.splits)))
                else:
                    x = self._spread(x, rows, least=_power_below(target.warp_size * per_thread // length))
                x = max(x, min(self._fewest_rows(), _power_below(self._room_for_tiles() // held)))
            room = target.max_warps * target.warp_size * max(per_thread, self._held_per_thread)
            x = min(x, power_of_two(rows), _power_below(room // held))
            r = min(looped, max(elements // x, 2))
            needed = power_of_two(-(-x * max(r, held) // (target.warp_size * per_thread)))
            return {"XBLOCK": x, **({"RBLOCK": max(r, 2)} if r else {}), "num_warps": min(needed, target.max_warps)}

        usual = 8 if looped or kernel.splits else 4
        return [config(usual), config(usual // 2), config(usual * 2), *(config(8, x) for x in (1, 2, 8))]

    def _runs_across(self, access: Access) -> bool:
        last_outer, last_inner = len(self._kernel.outer) - 1, len(access.extents) - 1
        return last_outer >= 0 and access.is_contiguous(last_outer) and not access.is_contiguous(last_inner)

    def _fewest_rows(self) -> int:
        """An access whose neighbours are in the next rows needs a sector's worth of those in a block."""
        sideways = [x for phase in self._looping for x in self._inner_accesses(phase) if self._runs_across(x)]
        return max((SECTOR // access.size for access in sideways), default=1)

    def _room_for_tiles(self) -> int:
        """The elements that a program can hold where some are transposed, and so live in two layouts at once."""
        return self._target.max_warps * self._target.warp_size * 8

    def _largest_run_across(self) -> bool:
        """As in a sum of gathered rows, whose small table of positions does run along the inner axis."""
        accesses = [access for phase in self._looping for access in self._inner_accesses(phase)]
        most = max((access.points(self._kernel.hints) for access in accesses), default=0)
        return bool(most) and all(self._runs_across(x) for x in accesses if x.points(self._kernel.hints) == most)

    def _has_many_columns(self) -> bool:
        """Whether the device is full with a thread for each few columns, so that no two threads need meet."""
        is_wide = self._count(self._kernel.outer) >= self._target.programs * 4 * NARROWEST_TILE
        return is_wide and not self._scans and self._largest_run_across()

    def _column_configs(self, grid: dict[str, tuple[int, ...]], held: int, looped: int) -> list[Config]:
        outer, narrowest = self._kernel.outer, self._narrowest
        rows, width = self._count(outer), self._count([outer[axis] for axis in grid["x"]])
        widest = ("b" in grid and fitting_block(width, power_of_two(width), narrowest)) or power_of_two(width)
        depth = min(looped, TUNING.short_column if self._has_many_columns() else 32)

        def config(warps: int, x: int | None = None) -> Config:
            elements = self._elements(warps)
            if x is None:
                x = max(self._spread(max(elements // max(held, depth), 1), rows, least=narrowest), narrowest)
            x = min(x, widest, max(self._elements(self._target.max_warps) // held, 1))
            r = min(depth if depth == TUNING.short_column else looped, max(elements // x, 2))
            warps = self._warps(x * max(r, held))
            if self._has_many_columns() and max(r, held) <= TUNING.short_column:  # all threads lie along x
                warps = self._warps(x, self._target.vector_bytes * narrowest // NARROWEST_TILE)
            return {"XBLOCK": x, **({"RBLOCK": max(r, 2)} if r else {}), "num_warps": warps}

        return [config(8), config(4), config(16), *(config(8, x) for x in (16, 64, 128))]


def _power_below(n: int) -> int:
    """The greatest power of two that is at most n, or 1."""
    return 1 << max(n.bit_length() - 1, 0)
