"""How one kernel is cut into blocks: a plain value, which a device chooses before anything is lowered or printed.

Every configuration of a kernel gives the same answer, but for the order of its sums. A device adds its own fields, such
as the lanes of a vector or the warps of a program.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.kernel import Kernel

T = TypeVar("T")


class Choose(Protocol):
    """How a device puts a choice before the schedule policy. `phase` is the number of the phase that it is about."""

    def __call__(self, kind: str, default: T, others: Iterable[T], phase: int | None = None) -> T: ...


def take_defaults(kind: str, default: T, others: Iterable[T], phase: int | None = None) -> T:
    return default


class GridAxis(NamedTuple):
    """One parallel loop. It runs over some of the kernel's axes, flattened."""

    name: str
    axes: tuple[int, ...]
    block: Index | None = None  # with none, it takes one value at a time


class Blocking(NamedTuple):
    """How the inner axes of a phase are cut. They are flattened into one, unless they are `nested`."""

    block: Index | None  # with none, they are taken one at a time, in order
    held: bool = False  # whether one block has them all, so that later phases can use this one's values
    nested: bool = False  # whether the blocks take the last axis alone, with a plain loop over the others
    skip: Index = 0  # if not 0, what a mask rules out is skipped, in runs of this many


@dataclass(frozen=True, kw_only=True)
class TileConfig:
    grid: tuple[GridAxis, ...] = ()  # from slowest to fastest
    # Whether the grid takes a scatter's inner axes too, so that its updates need atomics.
    atomic: bool = False
    # By the inner extents of a phase. A Dot has an entry for its columns, if they are inner, and one for its sum.
    inner: Mapping[Shape, Blocking] = field(default_factory=dict)
    # The value of each block size that has a name.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # If not 0, the last outer axis is cut into runs of so many. The last grid axis is the place in a run, and the one
    # before it counts the runs too.
    run: int = 0
    # If not 0, each part of a split reduction is cut into strips of so many columns, which run in parallel.
    strip: int = 0
    # Where a product's rows come in groups, so many parallel parts share out the blocks of each group.
    group_parts: Index = 1
    # Whether a Dot reads its operands from memory by itself, and a thread can prepare them once for a whole batch.
    packs_operands: bool = False
    # Whether the device can also skip blocks in the middle of a window, so that `trim` should say which count.
    unswitches: bool = False
    # Whether its exponentials multiply by a constant anyway, so that `stream` should leave a softmax's scale to them.
    merges_scales: bool = False

    def pitch(self, length: Index) -> Index:
        """How far apart the rows of a local array lie."""
        return length


def tuned(name: str) -> Index:
    """A block size whose value is in `TileConfig.sizes`."""
    return ix.size_symbol(name, 1)


def held_extents(kernel: Kernel, is_narrow: Callable[[Index], bool]) -> list[Index]:
    """For a chain of products, the extents to hold whole, so that each Dot has one: the heads, in attention.

    A Dot that reads another's result sums a wide matrix down, so its columns are held. Any other makes a wide matrix,
    so its sum is.
    """
    found: dict[Index, None] = {}
    derived: set[ex.Expr | ex.Value] = set()  # the arrays and variables that come from Dots
    for phase in kernel.phases:
        for statement in phase.statements:
            nodes = list(ex.walk(statement.exprs[:1] if phase.dot else statement.exprs))
            is_derived = any((node.value if isinstance(node, ex.Load) else node) in derived for node in nodes)
            if phase.dot:
                columns, depth = phase.inner
                found[columns if (is_derived and is_narrow(columns)) or not is_narrow(depth) else depth] = None
                derived.add(phase.dot.result)
            elif is_derived and phase.inner:
                derived.update(getattr(statement, field) for field in ("var", "buffer") if hasattr(statement, field))
    return list(found)
