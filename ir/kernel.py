"""Kernels: fused loops over flat addresses, which is all that an emitter sees.

    parallel for i0 < 64:                  the outer axes; one iteration is a *row*
        for i1 < 8:                        phase 0
            top = fold max(in0[8*i0 + i1])
        for i1 < 8:                        phase 1
            e = exp(in0[8*i0 + i1] - top)
            tmp0[i1] = e
            total = fold sum(e)
        for i1 < 8:                        phase 2
            out0[8*i0 + i1] = tmp0[i1] / total

Rows are independent. Within a row the phases run in order, and within one iteration of a phase the statements do.
A phase's inner axes are numbered after the outer ones. Kernels compare by structure, so repeated layers share one.

Any extent may be 0 at run time, and then nothing under it may touch memory. Buffers never overlap, but one buffer may
be read and then overwritten at the same address: a load always means the value from before the kernel's own store,
unless it is in a later phase than that store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from refcompiler.ir.combiner import Combiner, Recurrence
from refcompiler.ir.expr import Checked, Expr, Load, Rewriter, Value, Var, as_index, indirect_exprs, walk
from refcompiler.ir.index import Index, Shape, Symbol, axes, axis, ceildiv, estimate, mul, stride_of, symbols
from refcompiler.ir.program import RowGroup

if TYPE_CHECKING:
    from refcompiler.ir.tile.config import TileConfig


@dataclass(frozen=True)
class Let:
    """Names a value for the rest of this iteration or, in a phase with no inner axes, for the rest of the row."""

    var: Var
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Store:
    """buffer[address] = value. No two iterations store to one address."""

    buffer: Value
    address: Index
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Fold:
    """Combines `state` over the phase's iterations, in any order. Later phases of the row see the result in `vars`.

    If `running`, it is a scan along the phase's one inner axis, and the rest of each iteration sees the result so far.
    """

    vars: tuple[Var, ...]
    combiner: Combiner
    state: tuple[Expr, ...]
    running: bool = False

    @property
    def is_ordered(self) -> bool:
        """Whether the order of the iterations matters after all."""
        return self.running or isinstance(self.combiner, Recurrence)

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.state


@dataclass(frozen=True)
class Accumulate:
    """Combines `state` over all *rows* into buffers[address], where the address has inner axes only.

    The buffers are complete once the kernel ends. Only devices with `cross_row_reductions` get this statement, and
    those with `shared_rows`: see `Kernel.splits`.
    """

    buffers: tuple[Value, ...]
    address: Index
    combiner: Combiner
    state: tuple[Expr, ...]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.state


@dataclass(frozen=True)
class Update:
    """A scatter: where the condition holds, buffer[address] becomes the value, or is combined with it.

    It is the only statement of its kernel. Rows never meet at an address, but iterations of the inner axes may: run
    them in order, or use atomics. A half-precision buffer is combined in float32, which is the value's dtype then.
    """

    buffer: Value
    address: Index
    value: Expr
    condition: Expr
    combiner: Combiner | None

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, self.condition, *indirect_exprs([self.address])


@dataclass(frozen=True)
class Dot:
    """Sums left * right. Rows that share `right` do it together, as a matrix product. It is alone in its phase.

    If `result` is a variable, all inner axes are summed, and the columns are the last outer axis. If it is a scratch
    array, the phase has two axes: the columns, by which the array is filled, and the one that is summed. `left` does
    not depend on the columns. Only devices with a `product_panel` get this statement.

    With an `address`, it is the rows of a batch that are summed, and neither inner axis: result[address] is in a
    buffer, and complete once the kernel ends. Only devices with `cross_row_products` get that.

    `terms` and `group` are those of a ragged `Product`. Only devices that give such a product a panel get them.
    """

    result: Var | Value
    left: Expr
    right: Expr
    address: Index | None = None
    tf32: bool = False  # whether float32 operands may be rounded to TF32
    terms: tuple[Expr, ...] = ()
    group: tuple[Expr, ...] = ()

    @property
    def operands(self) -> tuple[Expr, Expr]:
        return self.left, self.right

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.left, self.right, *self.terms, *self.group

    @property
    def starts_anywhere(self) -> bool:
        """Whether its first term is read from data, so that its blocks of K are not aligned."""
        return bool(self.terms) and as_index(self.terms[0]) != 0

    @property
    def crosses_rows(self) -> bool:
        return self.address is not None


Statement = Let | Store | Fold | Accumulate | Update | Dot


def rewritten(statement: Statement, rewrite: Rewriter, buffers: Mapping[Value, Value] | None = None) -> Statement:
    changes: dict[str, Callable[[Any], Any]] = {
        "buffer": lambda buffer: (buffers or {}).get(buffer, buffer),
        "value": rewrite,
        "condition": rewrite,
        "address": rewrite.index,
        "state": lambda state: tuple(map(rewrite, state)),
    }
    return replace(statement, **{k: f(getattr(statement, k)) for k, f in changes.items() if hasattr(statement, k)})


@dataclass(frozen=True)
class Phase:
    inner: Shape
    statements: tuple[Statement, ...]

    @property
    def exprs(self) -> list[Expr]:
        return [expr for statement in self.statements for expr in statement.exprs]

    @property
    def dot(self) -> Dot | None:
        return next((statement for statement in self.statements[:1] if isinstance(statement, Dot)), None)


@dataclass(frozen=True)
class Kernel:
    """It is launched with a tensor for each of `buffers`, then a number for each of `scalars`.

    Each buffer is a one-dimensional Value whose size is the extent of its storage. A scalar is an int64 if its symbol
    `is_integer`, and otherwise a float64. Axes are ordered from slowest to fastest in memory, and none has extent 1.
    """

    buffers: tuple[Value, ...]
    scalars: tuple[Symbol, ...]
    scratch: tuple[Value, ...]  # private to each row; only devices with `scratch` get any
    outer: Shape
    phases: tuple[Phase, ...]
    hints: Mapping[Symbol, int] = field(compare=False, default_factory=dict)
    columnar: bool = False  # whether it is rows, and not the iterations of a phase, that are neighbours in memory
    # If not 0, it is a split reduction. The rows are cut into this many runs of ceil(rows / splits). An Accumulate
    # combines each run on its own, into that run's equal part of its buffers.
    splits: int = 0
    is_horizontal: bool = False  # whether its phases are independent kernels, which were fused horizontally
    # For a chain of products with a mask: a buffer in which an earlier kernel has left, for each batch, some maxima of
    # the operands that skipping relies on. See ir/tile/prologue.py.
    maxima: Value | None = None
    # How to cut it into blocks, if a schedule policy had a say in that. Otherwise the device takes its default.
    config: TileConfig | None = field(compare=False, default=None)

    @property
    def statements(self) -> Iterator[Statement]:
        return (statement for phase in self.phases for statement in phase.statements)

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(walk(expr for phase in self.phases for expr in phase.exprs))

    @cached_property
    def read(self) -> frozenset[Value]:
        loaded = frozenset(node.value for node in self.nodes if isinstance(node, Load))
        return loaded | {self.maxima} if self.maxima else loaded

    @cached_property
    def written(self) -> frozenset[Value]:
        found: set[Value] = set()
        for statement in self.statements:
            if isinstance(statement, Store | Update):
                found.add(statement.buffer)
            elif isinstance(statement, Accumulate):
                found.update(statement.buffers)
            elif isinstance(statement, Dot) and isinstance(statement.result, Value) and statement.crosses_rows:
                found.add(statement.result)
        return frozenset(found)

    @cached_property
    def accumulated(self) -> frozenset[Shape]:
        """The inner extents of the phases that reduce across rows."""
        return frozenset(p.inner for p in self.phases if any(isinstance(s, Accumulate) for s in p.statements))

    @cached_property
    def can_fault(self) -> bool:
        return any(isinstance(node, Checked) for node in self.nodes)

    @cached_property
    def dots(self) -> list[Dot]:
        return [statement for statement in self.statements if isinstance(statement, Dot)]

    @property
    def is_product(self) -> bool:
        """Whether the first phase is a Dot whose columns are an outer axis. The rest is then its epilogue."""
        return any(isinstance(dot.result, Var) for dot in self.dots)

    @cached_property
    def batch_axes(self) -> tuple[int, ...]:
        """The outer axes, columns aside, on which the right operand, the terms or the address of some Dot depend."""
        if self.row_group:
            return ()
        used = {x for dot in self.dots for x in (symbols(dot.address) if dot.crosses_rows else dot.right.symbols)}
        used.update(x for dot in self.dots for end in dot.terms for x in end.symbols)
        return tuple(k for k, each in enumerate(axes(len(self.outer) - self.is_product)) if each in used)

    @property
    def row_axes(self) -> tuple[int, ...]:
        """From slowest to fastest. Groups of rows count them in the product's own order, whatever fusion made of it."""
        found = [k for k in range(len(self.outer) - self.is_product) if k not in self.batch_axes]
        if group := self.row_group:
            found.sort(key=lambda k: -estimate(stride_of(as_index(group.row), axis(k)), self.hints))
        return tuple(found)

    @property
    def is_ragged(self) -> bool:
        return any(dot.terms for dot in self.dots)

    @cached_property
    def row_group(self) -> RowGroup | None:
        return next((RowGroup(*dot.group) for dot in self.dots if dot.group), None)

    @property
    def mean_rows(self) -> Index:
        """How many rows share a matrix, on average."""
        return ceildiv(self.rows, self.row_group.matrices) if self.row_group else self.rows

    def mean_inner(self, phase: Phase) -> Shape:
        """A phase's inner extents, on average. The batches of a ragged product share out its terms."""
        if not self.is_ragged or self.row_group or not phase.dot:
            return phase.inner
        return (ceildiv(phase.inner[0], mul(*(self.outer[k] for k in self.batch_axes))),)

    @property
    def rows(self) -> Index:
        """In a kernel with Dots, how many rows a batch has."""
        return mul(*(self.outer[k] for k in self.row_axes))

    def __str__(self) -> str:
        from refcompiler.ir.printer import format_kernel

        return format_kernel(self)
