"""Works out which axis the lanes of a vector run along, in each part of a kernel, and how many lanes there can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from refcompiler.backends.c import spelling, transposes
from refcompiler.backends.c.tasks import TaskAxis
from refcompiler.backends.c.tuning import TUNING
from refcompiler.backends.c.vectors import cost
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.index import Symbol


class Vectorized:
    """A kernel with no matrix product, made ready for vectors of `width` lanes.

    If it is a scatter whose threads own parts of the destination, `shares` says how many parts there are.
    """

    def __init__(self, kernel: kn.Kernel, width: int, shares: int = 0) -> None:
        self.kernel, self.width, self.shares = kernel, width, shares
        self.is_pointwise = not any(phase.inner for phase in kernel.phases)
        self.lanes_are_rows = bool(kernel.outer) and (kernel.columnar or self.is_pointwise)
        self.tile_axis, self.transposed = self._find_transposed()
        self.windows: list[transposes.Window] = []
        if self.lanes_are_rows and not self.transposed:
            self.kernel, self.windows = transposes.into_lanes(kernel, width)

    def _find_transposed(self) -> tuple[int, list[ex.Load]]:
        """The loads that are contiguous along another axis than the lanes', and that axis."""
        kernel = self.kernel
        if not self.is_pointwise or kernel.accumulated or len(kernel.outer) < 2:
            return -1, []
        lane, lazy = ix.axis(len(kernel.outer) - 1), ex.lazy(kernel.nodes)
        direct = [load for load in ex.loads(kernel.nodes) if load not in lazy and not load.children]
        strided = [load for load in direct if ix.stride_of(load.at[0], lane) not in (0, 1, 2, None)]
        for number, extent in enumerate(kernel.outer[:-1]):
            found = [load for load in strided if ix.stride_of(load.at[0], ix.axis(number)) == 1]
            if found and 4 * ix.estimate(extent, kernel.hints) >= self.width:
                return number, found
        return -1, []

    def runs_along(self, phase: kn.Phase) -> bool:
        """Whether the lanes run along a phase's last inner axis."""
        scans = any(isinstance(s, kn.Fold) and s.is_ordered for s in phase.statements)
        return bool(phase.inner) and not self.lanes_are_rows and not scans and not self._scatters_elements(phase)

    def _scatters_elements(self, phase: kn.Phase) -> bool:
        """Whether lanes would have to take turns, with too little arithmetic to share."""
        update, axis = phase.statements[0], ix.axis(len(self.kernel.outer + phase.inner) - 1)
        if not isinstance(update, kn.Update) or cost(phase) > TUNING.heavy_update:
            return False
        is_short = ix.proves_le(phase.inner[-1], TUNING.shortest_masked_update - 1)
        return is_short or ix.stride_of(update.address, axis) != 1

    def lane_of(self, phase: kn.Phase) -> Symbol | None:
        rank = len(self.kernel.outer)
        if self.lanes_are_rows:
            return ix.axis(rank - 1)
        return ix.axis(rank + len(phase.inner) - 1) if self.runs_along(phase) else None

    def task_grid(self, stretch: int) -> list[TaskAxis]:
        if self.shares:
            return [TaskAxis("share", self.shares)]
        grid = [TaskAxis(f"i{k}", extent) for k, extent in enumerate(self.kernel.outer)]
        if self.lanes_are_rows:
            grid[-1] = TaskAxis("start", ix.ceildiv(self.kernel.outer[-1], stretch), stretch)
        if self.transposed:
            # The next task reads on along the same cache lines' neighbours.
            grid.append(TaskAxis("tile_start", ix.ceildiv(grid.pop(self.tile_axis).size, self.width), self.width))
        return grid


def has_wide_lanes(kernel: kn.Kernel, lane_of: Callable[[kn.Phase], Symbol | None]) -> bool:
    """Whether some vector has lanes of eight bytes. A kernel has one count of lanes, so it then gets half as many."""
    return any(dtype.itemsize > 4 for dtype in _vector_dtypes(kernel, lane_of))


def _vector_dtypes(kernel: kn.Kernel, lane_of: Callable[[kn.Phase], Symbol | None]) -> Iterator[torch.dtype]:
    vectors: set[ex.Expr] = set()  # the variables that are vectors
    for phase in kernel.phases:
        lane, known = lane_of(phase), dict[ex.Expr, bool]()
        are_rows = lane is not None and lane in ix.axes(len(kernel.outer))

        def is_vector(node: ex.Expr, lane: Symbol = lane, are_rows: bool = are_rows, known: dict = known) -> bool:
            if node not in known:
                is_per_lane = are_rows and isinstance(node, ex.Load) and node.value in kernel.scratch
                known[node] = (
                    is_per_lane or node in vectors or lane in node.symbols or any(map(is_vector, node.children))
                )
            return known[node]

        for s in phase.statements:
            nodes = list(ex.walk(s.exprs))
            if isinstance(s, kn.Fold | kn.Accumulate):
                yield from s.combiner.dtypes * (lane is not None or isinstance(s, kn.Accumulate))
                nodes += ex.walk(s.combiner.combine(s.state, s.state))
                vectors.update(s.vars if isinstance(s, kn.Fold) and are_rows else ())
            elif isinstance(s, kn.Let) and is_vector(s.value):
                vectors.add(s.var)
            elif isinstance(s, kn.Store | kn.Update) and lane is not None:
                yield s.buffer.dtype
            elif isinstance(s, kn.Dot) and isinstance(s.result, ex.Var):
                vectors.add(s.result)
            # A scalar goes through the vector function too, so that its answer does not depend on where it is computed.
            approximated = (x for x in nodes if isinstance(x, ex.Op) and spelling.is_approximated(x.name, x.dtype))
            yield from (node.dtype for node in (*filter(is_vector, nodes), *approximated))
