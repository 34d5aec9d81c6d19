"""Groups: the nests that share a kernel, and the one rule that says whether they may.

A group shares its outer axes, and every dependency inside it stays within one outer iteration. The rest of `check`
refuses kernels that would be right but slow, or that the device could not express.
"""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from refcompiler.backends.device import Capabilities
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.expr import Value, loads
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.schedule import rows
from refcompiler.schedule.nest import Nest
from refcompiler.schedule.rows import Pieces

FEWEST_CROSSED_ROWS, _SHORTEST_SHARED_TOTAL = 32, 1 << 14
# Emitters write out a chain between two products as one expression, and walk it by recursion. A chain this long costs
# far more than storing its matrix does.
_DEEPEST_CHAIN = 128
_HELD_ARRAYS = 5  # of the widest that a device can sum across rows


class Refused(Exception):
    """Why two groups stay apart."""


class Dependency(NamedTuple):
    """`later` must follow `earlier` because they touch one tensor. An address is None if it is not known."""

    earlier: Nest
    earlier_address: Index | None
    later: Nest
    later_address: Index | None
    value: Value | None  # what flows from one to the other, or None if `later` overwrites what `earlier` reads


def by_rows(nest: Nest) -> bool:
    """Whether it is a product that takes its columns as an inner axis, and so leaves each row an array."""
    return isinstance(nest.step, pg.Product) and nest.step.by_rows


def across_rows(nest: Nest) -> bool:
    """Whether it is a product by rows that sums over them. Its result's last two axes are then the inner ones."""
    return isinstance(nest.step, pg.Product) and nest.step.across_rows


def crosses_rows(nest: Nest, capabilities: Capabilities, hints: Mapping[Symbol, int]) -> tuple[bool, ...]:
    """Whether a reduction should stream through memory, with its reduced axes as the rows. The default is first."""
    if type(nest.step) is not pg.Reduce or not capabilities.cross_row_reductions:
        return (isinstance(nest.step, pg.SplitReduce),)
    kept = len(nest.extents) - nest.folded
    width, length = (ix.estimate(ix.mul(*part), hints) for part in (nest.extents[:kept], nest.extents[kept:]))
    if not nest.folded or not nest.folds_slowest_axes or width > capabilities.widest_cross_row_result:
        return (False,)
    pays = length >= (FEWEST_CROSSED_ROWS if kept else _SHORTEST_SHARED_TOTAL)
    return pays, not pays


@dataclass(frozen=True, eq=False)
class Group:
    members: Mapping[Nest, Pieces]  # with the pieces that number each nest's rows
    crossing: frozenset[Nest]  # the reductions that run across rows
    dependencies: tuple[Dependency, ...]  # among the members
    capabilities: Capabilities
    hints: Mapping[Symbol, int]

    @classmethod
    def of(cls, nest: Nest, capabilities: Capabilities, hints: Mapping[Symbol, int], crosses: bool) -> Group:
        kept = len(nest.extents) - nest.folded
        pieces = rows.whole(nest.extents, range(kept, len(nest.extents)) if crosses else range(kept - by_rows(nest)))
        if across_rows(nest):
            pieces = rows.whole(nest.extents, [*range(kept - 2), *range(kept, len(nest.extents))])
        return cls({nest: pieces}, frozenset([nest] if crosses else []), (), capabilities, hints)

    def inner(self, nest: Nest) -> Pieces:
        """Of a product by rows: its columns, and then the axis along which it reads a row."""
        return (rows.others(self.members[nest], nest.extents) or ())[:: -1 if across_rows(nest) else 1]

    def written(self, nest: Nest) -> Pieces:
        """The inner pieces along which its results differ."""
        return self.inner(nest)[:1] if by_rows(nest) else self.inner(nest)

    @functools.cached_property
    def outer(self) -> Shape:
        return _refine([rows.extents_of(pieces) for pieces in self.members.values()])

    @functools.cached_property
    def inner_extents(self) -> dict[Nest, Shape]:
        """Members with equally many inner iterations get the same loops, so that they can share a phase."""
        shapes: dict[Index, list[Shape]] = {}
        for nest in self.members:
            shapes.setdefault(rows.count(self.written(nest)), []).append(rows.extents_of(self.written(nest)))
        refined = {size: _refine(alike) for size, alike in shapes.items()}
        own = {nest: rows.extents_of(self.inner(nest)) for nest in self.products}
        return {nest: own.get(nest) or refined[rows.count(self.inner(nest))] for nest in self.members}

    @functools.cached_property
    def folds(self) -> list[Nest]:
        return [nest for nest in self.members if isinstance(nest.step, pg.Folding | pg.Product)]

    @functools.cached_property
    def _ordered(self) -> list[Nest]:
        return [nest for nest in self.members if isinstance(nest.step, pg.Scan | pg.LastState)]

    @functools.cached_property
    def products(self) -> list[Nest]:
        return [nest for nest in self.members if isinstance(nest.step, pg.Product)]

    @functools.cached_property
    def holds_rows(self) -> bool:
        """Whether a row keeps arrays from one phase to the next."""
        return self.capabilities.scratch or any(map(by_rows, self.products))

    @functools.cached_property
    def splits(self) -> set[int]:
        return {nest.step.writes[0].shape[0] for nest in self.crossing if isinstance(nest.step, pg.SplitReduce)}

    @functools.cached_property
    def columnar(self) -> bool:
        return any(self.inner(nest) and not self._streams_inside(nest) for nest in self.members)

    def _streams_inside(self, nest: Nest) -> bool:
        return any(piece.axis == nest.by_speed[-1] and piece.step == 1 for piece in self.inner(nest))

    def same_row(self, dependency: Dependency) -> bool:
        return self._meet(dependency, self.members[dependency.earlier], self.members[dependency.later])

    def same_iteration(self, dependency: Dependency) -> bool:
        """A product counts as writing along its columns, and as reading along the axis that it sums."""
        a, b = dependency.earlier, dependency.later
        return self._meet(dependency, self.members[a] + self.written(a), self.members[b] + self.inner(b)[by_rows(b) :])

    @staticmethod
    def _meet(dependency: Dependency, earlier_pieces: Pieces, later_pieces: Pieces) -> bool:
        earlier = dependency.earlier_address, earlier_pieces, dependency.earlier.extents
        later = dependency.later_address, later_pieces, dependency.later.extents
        writer, reader = (earlier, later) if dependency.value else (later, earlier)
        return writer[0] is not None and reader[0] is not None and rows.meet(*writer, *reader)

    def joined(
        self, other: Group, here: tuple[Nest, Index], there: tuple[Nest, Index], between: list[Dependency]
    ) -> Group:
        """One group with this one's rows. `here` and `there` are an access of each to a tensor that they share."""
        digits = rows.digits_of(here[1], self.members[here[0]])
        pieces = None if digits is None else rows.pieces_at(there[1], digits, there[0].extents)
        regrouping = None if pieces is None else rows.digits_within(other.members[there[0]], pieces)
        if regrouping is None:
            raise Refused("they have no outer axes in common")
        members = dict(self.members)
        for nest, old in other.members.items():
            new = rows.pieces_at(rows.number_of_pieces(old, nest.extents), regrouping, nest.extents)
            if new is None:
                raise Refused("they have no outer axes in common")
            if (
                nest.folded
                and rows.count(new) != rows.count(old)
                and not (nest in other.crossing and not other.inner(nest))
            ):
                raise Refused("they reduce over different axes")
            members[nest] = new
        dependencies = (*self.dependencies, *other.dependencies, *between)
        group = Group(members, self.crossing | other.crossing, dependencies, self.capabilities, self.hints)
        for dependency in between:
            if dependency.value and (dependency.earlier in group.crossing or across_rows(dependency.earlier)):
                raise Refused(f"{dependency.value} is complete only after all rows")
            if not group.same_row(dependency):
                raise Refused(f"a row would touch another row's part of {dependency.value or 'an updated input'}")
        for reason in group._objections():
            raise Refused(reason)
        return group

    def _objections(self) -> Iterator[str]:
        outer, inner = self.outer, self.inner_extents  # these refuse, if there is no common refinement
        looped, limits = [nest for nest in self.members if inner[nest]], self.capabilities
        tensors = {value for nest in self.members for value in (*nest.step.reads, *nest.step.writes)}
        if len(self.members) > limits.most_loops or len(tensors) > limits.most_tensors + len(self.members):
            yield "the kernel would be too large"
        if any(map(by_rows, self.products)) and self._written_out_depth() > _DEEPEST_CHAIN:
            yield "the chain between two matrix products would be too long"
        for product in self.products:
            if by_rows(product):
                if self.crossing or self._ordered:
                    yield "a matrix product works on a block of rows at once"
                shared = {load.value for load in loads(product.exprs[1:])}
                if any(d.later is product and d.value in shared for d in self.dependencies):
                    yield "a matrix product reads all of its right operand before any row"
            elif len(looped) > 1 or len(self.folds) > 1 or any(d.later is product for d in self.dependencies):
                yield "a matrix product finishes its results tile by tile, not row by row"
            elif outer[-1] != self.members[product][-1].extent:
                yield "a matrix product's columns would be split"
        for crossing in filter(across_rows, self.products):
            batch = ix.mul(*crossing.extents[: -2 - crossing.folded])
            if any(self._batches(nest) != batch for nest in self.products if across_rows(nest)) or any(
                ix.exact_div(batch, self._batches(nest)) is None for nest in self.products
            ):
                yield "their matrix products have different batches"
        if len(self.splits) > 1 or (self.splits and self._ordered):
            yield "they split their rows differently"
        if looped and not any(nest in self.folds for nest in looped):
            yield "a broadcast would cost the larger one its parallelism"
        if any(len(inner[nest]) > 1 for nest in self._ordered):
            yield "the scanned axis would be split"
        if self.columnar and (self.crossing or any(map(self._streams_inside, looped))):
            yield "one walks memory along rows and the other across them"
        if self.columnar or not looped:
            for nest, pieces in self.members.items():
                if pieces and (pieces[-1].axis != nest.by_speed[-1] or pieces[-1].step != 1):
                    yield "they walk memory in different orders"
        if limits.narrowest_tile > 1 and any(
            self._transposes_inside(nest) for nest in looped if nest not in self.folds
        ):
            yield "a transpose within each row needs tiles of its own"
        if self.splits and len(self.folds) > len(self.crossing) and not self._fits_registers():
            yield "a row and the sums across rows would not fit in registers"
        tile = max(limits.narrowest_tile // torch.float32.itemsize, 1) if self.columnar else 1
        if looped and ix.estimate(ix.mul(*outer), self.hints) < limits.parallel_rows * tile:
            sizes = {nest: ix.estimate(ix.mul(*nest.extents), self.hints) for nest in self.members}
            if max(sizes.values()) > max(_SHORTEST_SHARED_TOTAL, *(2 * sizes[nest] for nest in self.folds)):
                yield "there would be too few rows to keep the device busy"
        if looped and not limits.scratch and all(map(by_rows, self.products)):
            if self.products and any(len(inner[nest]) > 1 for nest in looped if not by_rows(nest)):
                yield "a matrix product's columns would be split"
            yield from self._needs_scratch(looped)

    def _written_out_depth(self) -> int:
        """Of the deepest expression, once each Map's body stands in place of the loads of its result."""
        maps_read: dict[Nest, set[Nest]] = {nest: set() for nest in self.members}
        for dependency in self.dependencies:
            if dependency.value and isinstance(dependency.earlier.step, pg.Map):
                maps_read[dependency.later].add(dependency.earlier)
        depths: dict[Nest, int] = {}
        for nest in graphlib.TopologicalSorter(maps_read).static_order():
            below = max((depths[earlier] for earlier in maps_read[nest]), default=0)
            depths[nest] = below + max(expr.depth for expr in nest.exprs)
        return max(depths.values())

    def _transposes_inside(self, nest: Nest) -> bool:
        """Whether a large nest reads a tensor that is contiguous along another inner axis than its results are."""
        fastest, inner = ix.axis(nest.by_speed[-1]), [ix.axis(piece.axis) for piece in self.inner(nest)]
        return ix.estimate(ix.mul(*nest.extents), self.hints) > _SHORTEST_SHARED_TOTAL and any(
            ix.stride_of(address, fastest) not in (0, 1, -1, None) and 1 in (ix.stride_of(address, x) for x in inner)
            for _, address in nest.reads
        )

    def _fits_registers(self) -> bool:
        """A kernel that sums across the rows that it also reduces must hold those sums, and all that a row reads."""
        width = max(ix.estimate(rows.count(self.inner(nest)), self.hints) for nest in self.crossing)
        made = {value for nest in self.members for value in nest.step.writes}
        arrays = {
            value
            for nest in self.members
            for value, address in nest.reads
            if value not in made and any(ix.axis(piece.axis) in ix.symbols(address) for piece in self.inner(nest))
        }
        return width * (len(arrays) + len(self.crossing)) <= _HELD_ARRAYS * self.capabilities.widest_cross_row_result

    def _batches(self, product: Nest) -> Index:
        """How many runs of rows it has that each share one matrix."""
        varying = ix.symbols(product.addresses[0]) if across_rows(product) else product.exprs[1].symbols
        pieces = self.members[product]
        ends = [k + 1 for k, piece in enumerate(pieces) if ix.axis(piece.axis) in varying]
        return rows.count(pieces[: max(ends, default=0)])

    def _needs_scratch(self, looped: list[Nest]) -> Iterator[str]:
        """Without scratch, a later phase recomputes what it needs from an earlier one."""
        scans = any(isinstance(nest.step, pg.Scan) for nest in self.members)
        if scans and (len(looped) < len(self.members) or any(isinstance(nest.step, pg.Reduce) for nest in looped)):
            yield "a scan cannot be recomputed in a later phase"
        if len({isinstance(nest.step, pg.Scan) and nest.step.reverse for nest in self._ordered}) > 1:
            yield "they scan in opposite directions"
        for dependency in self.dependencies:
            if dependency.value is None:
                if dependency.earlier in looped:
                    yield "an input would be overwritten before it is read again"
                continue
            is_array = dependency.earlier in looped and not isinstance(
                dependency.earlier.step, pg.Reduce | pg.LastState
            )
            if is_array and not self.same_iteration(dependency):
                yield f"{dependency.value} would need scratch memory, which the device lacks"


def _refine(shapes: list[Shape]) -> Shape:
    refined: Shape | None = shapes[0]
    for shape in shapes[1:]:
        if (refined := rows.refine(refined, shape)) is None:
            raise Refused("their axes have no common refinement")
    assert refined is not None
    return refined
