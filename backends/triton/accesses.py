"""Estimates what a kernel's loads and stores cost on a GPU, to choose how many neighbours each thread takes.

Triton gives each thread as many neighbouring elements as its best access can move in one instruction, and lays out all
other accesses alike. One that cannot be a vector is then taken element by element, and a warp's request touches memory
that many times further apart:

    four to a thread    thread 0 reads x[0], thread 1 reads x[4], ...      16 sectors for 32 floats
    one to a thread     thread 0 reads x[0], thread 1 reads x[1], ...       4 sectors

So one odd or strided access can make narrower vectors the better choice for a whole kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from refcompiler.backends.triton.spec import ALIGNMENT
from refcompiler.backends.triton.target import SECTOR, Target
from refcompiler.backends.triton.tuning import TUNING
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.kernel import Phase, Store, Update


class Access(NamedTuple):
    buffer: ex.Value
    address: Index
    extents: Shape  # of all the axes around it
    tests: tuple[Index, ...] = ()  # the conditions on positions, each "index >= 0", that may mask it
    is_scalar: bool = False  # whether the hardware has no vector form of it

    @property
    def size(self) -> int:
        return self.buffer.dtype.itemsize

    def is_contiguous(self, axis: int) -> bool:
        return ix.stride_of(self.address, ix.axis(axis)) in (1, -1)

    def moves(self, axis: int) -> bool:
        return ix.axis(axis) in ix.symbols(self.address)

    def repeats_along(self, axis: int) -> bool:
        """Whether it may stay where it is: it ignores the axis, divides it, or computes a position from it."""
        return ix.stride_of(self.address, ix.axis(axis)) in (0, None) and not self.is_gathered_along(axis)

    def is_gathered_along(self, axis: int) -> bool:
        return any(ix.axis(axis) in load.symbols for load in ex.loads(ex.indirect_exprs([self.address])))

    def points(self, hints: Mapping[Symbol, int]) -> int:
        """How many iterations differ in its address."""
        return ix.estimate(ix.mul(*(n for axis, n in enumerate(self.extents) if self.moves(axis))), hints)


def accesses_of(phase: Phase, outer: Shape, target: Target) -> Iterator[Access]:
    extents, nodes, masked = outer + phase.inner, list(ex.walk(phase.exprs)), ex.lazy(phase.exprs)
    tests = tuple(node.index for node in nodes if isinstance(node, ex.NonNegative))
    for node in nodes:
        if isinstance(node, ex.Load):
            yield Access(node.value, node.at[0], extents, tests if node in masked else ())
    for statement in phase.statements:
        if isinstance(statement, Store):
            yield Access(statement.buffer, statement.address, extents)
        elif isinstance(statement, Update):
            combiner, dtype = statement.combiner, statement.buffer.dtype
            is_vector = combiner is None or (combiner.name == "sum" and dtype in target.vector_atomic_add)
            yield Access(statement.buffer, statement.address, extents, is_scalar=not is_vector)


def power_dividing(x: Index, most: int) -> int:
    """The greatest power of two up to `most` that divides it.

    A symbolic size is taken for a multiple of 16. Each launch looks whether it is, and else Triton makes no vectors.
    """
    value = x if type(x) is int else ix.estimate(x, dict.fromkeys(ix.symbols(x), ALIGNMENT))
    return math.gcd(value, most)


def _alignment(access: Access, axes: Sequence[int]) -> int:
    """The most neighbours along a lane that are always one aligned run of memory under one mask, or 0 if none are."""
    terms, constant = ix.linear(access.address)
    run: Index = 1
    contiguous = []
    for axis in map(ix.axis, reversed(axes)):
        if ix.stride_of(access.address, axis) != run:
            break
        run = ix.mul(run, access.extents[ix.axis_number(axis) or 0])
        contiguous.append(axis)
    if not contiguous:
        return 0
    offsets = [run, constant, *(step for atom, step in terms.items() if atom not in contiguous)]
    for test in access.tests:
        if (slope := ix.stride_of(test, contiguous[0])) not in (0, 1, -1):
            return 1
        terms, constant = ix.linear(test)
        # "63 - i >= 0" changes at 64, as "i - 64 >= 0" does.
        edges = [ix.add(constant, int(slope == -1)), *(step for atom, step in terms.items() if atom != contiguous[0])]
        offsets += edges if slope else []
    return min(power_dividing(offset, SECTOR) for offset in offsets)


def _distance(access: Access, axes: Sequence[int], hints: Mapping[Symbol, int]) -> int:
    """About how many bytes lie between the elements that neighbours along a lane touch."""
    if access.is_gathered_along(axes[-1]):
        return SECTOR  # a position that is data could be anywhere
    steps = {atom: step for atom, step in ix.linear(access.address)[0].items() if ix.axis(axes[-1]) in ix.symbols(atom)}
    distance = min((abs(ix.estimate(step, hints)) for step in steps.values()), default=0) * access.size
    is_short = len(axes) > 1 and ix.estimate(access.extents[axes[-1]], hints) < TUNING.short_axis
    return min(distance or SECTOR, _distance(access, axes[:-1], hints)) if is_short else distance


class Vectors(NamedTuple):
    width: int  # how many neighbours along the lane a thread should take
    cost: float  # of all accesses, in instructions that a warp issues for each element of a thread
    is_limit: bool  # whether Triton might take more by itself


def choose_vectors(
    accesses: Sequence[Access], axes: Sequence[int], most: int, target: Target, hints: Mapping[Symbol, int]
) -> Vectors:
    """For a lane that runs over these axes, flattened, where a thread has `most` elements."""
    moving = [access for access in accesses if any(map(access.moves, axes))]
    facts = [(access, _alignment(access, axes), _distance(access, axes, hints)) for access in moving]

    def widest(access: Access, alignment: int) -> int:
        return max(min(alignment, target.vector_bytes // access.size), 1)

    def cost(width: int) -> float:
        # What does not move along the lane is loaded once for all of a thread's elements.
        total = (len(accesses) - len(moving)) * (TUNING.request_cost + TUNING.sector_cost) / most
        for access, alignment, distance in facts:
            sectors = target.warp_size * min(width * distance, SECTOR) / SECTOR + (alignment * access.size < SECTOR)
            each = 1 if access.is_scalar else min(width, widest(access, alignment))
            total += (TUNING.request_cost + TUNING.sector_cost * sectors) / each
        return total

    useful = min(max((widest(access, alignment) for access, alignment, _ in facts), default=1), most)
    width = min((1 << k for k in reversed(range(useful.bit_length()))), key=cost)
    # Triton lays out a block by the addresses alone, even where a mask then forbids the vectors.
    is_limit = any(alignment and width * access.size < target.vector_bytes for access, alignment, _ in facts)
    return Vectors(width, cost(width), is_limit and width < most)
