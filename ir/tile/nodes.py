"""The tile IR: loops over blocks that carry state, with reductions and matrix products of whole blocks.

An `Axis` takes a block of consecutive values at once. An expression is the same `Expr` as in a kernel, and it stands
for a whole block of values: its shape is the set of axes among its symbols. Statements run in order, each for its
whole block. This is attention, after all the shared passes:

    parallel for y < 512 by 64:
        block r < 32
        for r1 < 512 by 64, carrying top = -inf, total = 0, sums = 0:
            scores = dot over r = k of q[32*y + r], k[32*r1 + k]
            part = max over r1 of scores
            new = max(top, part)
            weight = exp(scores - new)
            ...

The last block of an axis may reach past the axis's end. Those positions are *masked*: they do not touch memory or
report a fault, and a `Reduce` or a `Dot` leaves them out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.expr import Expr, Rewriter, Value
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.tile.config import TileConfig

S = TypeVar("S", bound="Statement")


@dataclass(frozen=True, eq=False, repr=False)
class Tile(ex.Var):
    """A variable that holds a block. It has a value for each position of its axes, and with no axes it is a scalar."""

    axes: frozenset[Symbol]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.axes


@dataclass(frozen=True)
class Axis:
    """A loop variable that runs over range(extent), `block` values at a time.

    The block is a number, or the name of one that is tuned, or the extent itself. An axis that `is_single` is an
    ordinary loop variable: its block is 1, and it is no part of any shape.
    """

    name: str
    symbol: Symbol
    extent: Index
    block: Index
    is_single: bool = False

    @property
    def inside(self) -> Tile:
        """False at the positions that are masked."""
        return Tile(f"{self.name}_mask", torch.bool, frozenset({self.symbol}))

    @property
    def first(self) -> Symbol:
        """Where the current block starts."""
        return ix.size_symbol(f"{self.name}_first", 0)

    @property
    def end(self) -> Symbol:
        """Where the current block ends, its masked positions left out."""
        return ix.size_symbol(f"{self.name}_end", 0)

    @property
    def place(self) -> Index:
        """The position within the current block."""
        return ix.sub(self.symbol, self.first)

    @property
    def whole(self) -> Span:
        return Span(0, self.extent, self.block)

    @cached_property
    def names(self) -> frozenset[Name]:
        """All that comes into scope with it."""
        return frozenset({self.symbol, self.inside, self.first, self.end})


class Span(NamedTuple):
    """A part of an axis. `start` is a multiple of `alignment`, and so is `stop`, unless that is the axis's end."""

    start: Index
    stop: Index
    alignment: Index = 1


class Carry(NamedTuple):
    """In a loop, `var` is `initial` at first, and then the `next` of the iteration before. After it, the last one."""

    var: Tile
    initial: Expr
    next: Expr


Name = Any  # what a statement can read or write: a Tile, a buffer, or a symbol


def names_in(exprs: Iterable[Expr], indices: Iterable[Index] = ()) -> set[Name]:
    indices = list(indices)
    roots = [*exprs, *ex.indirect_exprs(indices)]
    found: set[Name] = set().union(*(root.symbols for root in roots), *map(ix.symbols, indices))
    for node in ex.walk(roots):
        if isinstance(node, ex.Var | ex.Load):
            found.add(node.value if isinstance(node, ex.Load) else node)
    return found


class Statement:
    """A device may add kinds of its own, in the passes that it runs last."""

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> Shape:
        return ()

    @cached_property
    def reads(self) -> frozenset[Name]:
        return frozenset(names_in(self.exprs, self.indices))

    @cached_property
    def writes(self) -> frozenset[Name]:
        """What it defines for the statements after it, and the buffers that it changes."""
        return frozenset()

    def rewritten(self: S, rewrite: Rewriter) -> S:
        return self


Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Block(Statement):
    """Brings one block of an axis into scope, for the rest of the body. What is computed along it stays available."""

    axis: Axis
    span: Span

    @property
    def indices(self) -> Shape:
        return self.span.start, self.span.stop

    @cached_property
    def writes(self) -> frozenset[Name]:
        return self.axis.names

    def rewritten(self, rewrite: Rewriter) -> Block:
        return replace(self, span=_rewritten_span(self.span, rewrite))


@dataclass(frozen=True)
class Let(Statement):
    var: Tile
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)

    @cached_property
    def writes(self) -> frozenset[Name]:
        return frozenset({self.var})

    def rewritten(self, rewrite: Rewriter) -> Let:
        return replace(self, value=rewrite(self.value))


@dataclass(frozen=True)
class Store(Statement):
    """buffer[address] = value. No two positions meet at an address."""

    buffer: Value
    address: Index
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def indices(self) -> Shape:
        return (self.address,)

    @cached_property
    def writes(self) -> frozenset[Name]:
        return frozenset({self.buffer})

    def rewritten(self, rewrite: Rewriter) -> Store:
        return replace(self, address=rewrite.index(self.address), value=rewrite(self.value))


@dataclass(frozen=True)
class Update(Statement):
    """At each position of `axes` where the condition holds, the value replaces buffer[address] or is combined with it.

    If it is `atomic`, positions may meet at an address, in any order.
    """

    buffer: Value
    address: Index
    value: Expr
    combiner: Combiner | None
    axes: frozenset[Symbol]
    condition: Expr = ex.TRUE
    atomic: bool = False

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, self.condition

    @property
    def indices(self) -> Shape:
        return self.address, *self.axes

    @cached_property
    def writes(self) -> frozenset[Name]:
        return frozenset({self.buffer})

    def rewritten(self, rewrite: Rewriter) -> Update:
        address = rewrite.index(self.address)
        return replace(self, address=address, value=rewrite(self.value), condition=rewrite(self.condition))


@dataclass(frozen=True)
class Reduce(Statement):
    """Combines `state` along one axis of a block. If `running`, it is a scan, and the results keep that axis.

    It also combines over the iterations of the loops in `across`, which are the innermost ones around it. A reduction
    is then complete, and in scope, only after those loops. The pass `carry` makes that state explicit.
    """

    vars: tuple[Tile, ...]
    combiner: Combiner
    state: tuple[Expr, ...]
    axis: Axis
    across: tuple[Axis, ...] = ()
    running: bool = False

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.state

    @property
    def indices(self) -> Shape:
        return self.axis.symbol, *(symbol for var in self.vars for symbol in var.axes)

    @cached_property
    def writes(self) -> frozenset[Name]:
        return frozenset(self.vars)

    def rewritten(self, rewrite: Rewriter) -> Reduce:
        return replace(self, state=tuple(map(rewrite, self.state)))


@dataclass(frozen=True)
class Dot(Statement):
    """var = addend + the sum along `axis` of left * right, as a matrix of `rows` by `columns`.

    In `right`, the summed axis goes by the name `twin`. So a square matrix can have one axis for both its columns and
    its sum. The operands may be narrower than the result. `across` is as for a `Reduce`.
    """

    var: Tile
    left: Expr
    right: Expr
    rows: Axis
    columns: Axis
    axis: Axis
    twin: Axis
    source: int  # its number among the kernel's Dots, since one of those may be computed in several loops
    addend: Expr | None = None
    across: tuple[Axis, ...] = ()
    tf32: bool = False

    @property
    def sums_rows(self) -> bool:
        """Whether it sums over the kernel's rows, as the gradient of attention's keys does. It then needs no twin."""
        return self.twin == self.axis

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.left, self.right) if self.addend is None else (self.left, self.right, self.addend)

    @cached_property
    def reads(self) -> frozenset[Name]:
        own = self.rows.symbol, self.columns.symbol, self.axis.symbol
        return frozenset((names_in(self.exprs) - self.twin.names).union(own))

    @cached_property
    def writes(self) -> frozenset[Name]:
        return frozenset({self.var})

    def rewritten(self, rewrite: Rewriter) -> Dot:
        addend = None if self.addend is None else rewrite(self.addend)
        return replace(self, left=rewrite(self.left), right=rewrite(self.right), addend=addend)


class Compound(Statement):
    """A statement with a body. What the body defines goes out of scope at its end."""

    body: Body

    @property
    def declared(self) -> frozenset[Name]:
        """What it brings into scope for its body."""
        return frozenset()

    @cached_property
    def reads(self) -> frozenset[Name]:
        found = names_in(self.exprs, self.indices).union(*(s.reads for s in self.body))
        inside = self.declared.union(*(s.writes for s in self.body))
        return frozenset(name for name in found if name not in inside or isinstance(name, Value))

    @cached_property
    def writes(self) -> frozenset[Name]:
        return frozenset(name for s in self.body for name in s.writes if isinstance(name, Value))

    def with_body(self: S, body: Iterable[Statement]) -> S:
        return replace(self, body=tuple(body))  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Loop(Compound):
    """Runs its body for each block of a span: all at once if it is `parallel`, and otherwise in order.

    Carries are the only state that crosses iterations. The loop also ends after an iteration in which `until` holds.
    A carry may have the loop's own axis, and so a partial result for each position of a block. After the loop, none
    of those positions is masked. It may leave out a block in which `counts` is false everywhere.
    """

    axis: Axis
    span: Span
    body: Body
    parallel: bool = False
    carries: tuple[Carry, ...] = ()
    until: Expr | None = None
    counts: Expr | None = None

    @property
    def exprs(self) -> tuple[Expr, ...]:
        carried = (x for carry in self.carries for x in (carry.initial, carry.next))
        return *carried, *(x for x in (self.until, self.counts) if x is not None)

    @property
    def indices(self) -> Shape:
        return self.span.start, self.span.stop

    @property
    def declared(self) -> frozenset[Name]:
        return self.axis.names.union(carry.var for carry in self.carries)

    @cached_property
    def writes(self) -> frozenset[Name]:
        buffers = (name for s in self.body for name in s.writes if isinstance(name, Value))
        totals = (var for s in walk(self.body) if self.axis in completed_by(s) for var in s.writes)
        positions = {self.axis.symbol}.intersection(symbol for carry in self.carries for symbol in carry.var.axes)
        return frozenset({*buffers, *totals, *positions, *(carry.var for carry in self.carries)})

    def rewritten(self, rewrite: Rewriter) -> Loop:
        return replace(
            self,
            span=_rewritten_span(self.span, rewrite),
            body=tuple(s.rewritten(rewrite) for s in self.body),
            carries=tuple(Carry(var, rewrite(initial), rewrite(new)) for var, initial, new in self.carries),
            until=None if self.until is None else rewrite(self.until),
            counts=None if self.counts is None else rewrite(self.counts),
        )


@dataclass(frozen=True, eq=False)
class If(Compound):
    """The condition is a scalar."""

    condition: Expr
    body: Body

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.condition,)

    def rewritten(self, rewrite: Rewriter) -> If:
        return If(rewrite(self.condition), tuple(s.rewritten(rewrite) for s in self.body))


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel in the tile IR. Its body is one nest of parallel loops, or several that are independent.

    `locals` are arrays in the memory of one thread, or program. Axis number k has the symbol `ix.axis(k)`.
    """

    kernel: Kernel  # for its buffers, scalars and hints
    config: TileConfig
    axes: tuple[Axis, ...]
    locals: tuple[Value, ...]
    body: Body

    @cached_property
    def extents(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    def __str__(self) -> str:
        from refcompiler.ir.tile.text import format_function

        return format_function(self)


def _rewritten_span(span: Span, rewrite: Rewriter) -> Span:
    return Span(rewrite.index(span.start), rewrite.index(span.stop), span.alignment)


def completed_by(statement: Statement) -> tuple[Axis, ...]:
    """The loops that must end before its result is in scope."""
    is_total = isinstance(statement, Dot) or (isinstance(statement, Reduce) and not statement.running)
    return statement.across if is_total else ()  # type: ignore[attr-defined]


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, in the order of the text."""
    for statement in body:
        yield statement
        if isinstance(statement, Compound):
            yield from walk(statement.body)


def each_body(body: Body, change: Callable[[Body], Iterable[Statement]]) -> Body:
    """Changes a body and all those within it, the innermost first."""
    inner = (s.with_body(each_body(s.body, change)) if isinstance(s, Compound) else s for s in body)
    return tuple(change(tuple(inner)))


def must_follow(later: Statement, earlier: Statement) -> bool:
    return not (
        earlier.writes.isdisjoint(later.reads)
        and earlier.reads.isdisjoint(later.writes)
        and earlier.writes.isdisjoint(later.writes)
    )


def needed_for(wanted: Iterable[Name], body: Body) -> list[Statement]:
    """The statements that the wanted variables are computed from, in their order."""
    names, found = set(wanted), list[Statement]()
    for statement in reversed(body):
        if not names.isdisjoint(statement.writes):
            found.append(statement)
            names |= statement.reads
    return found[::-1]
