"""The statements that the CPU's own passes add to the tile IR."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.ir import expr as ex
from refcompiler.ir.index import Index
from refcompiler.ir.tile import nodes as tl


@dataclass(frozen=True, eq=False)
class Rows(tl.Compound):
    """Runs its body for each row of the current block, one after another."""

    axis: tl.Axis
    body: tl.Body

    def __str__(self) -> str:
        return f"for each {self.axis.name}"


@dataclass(frozen=True, eq=False)
class Lanes(tl.Compound):
    """Runs its body along the current block of an axis, `copies` vectors at a time."""

    axis: tl.Axis
    body: tl.Body
    copies: int = 1

    def __str__(self) -> str:
        return f"for vectors of {self.axis.name}" + f", {self.copies} at a time" * (self.copies > 1)


@dataclass(frozen=True)
class Assign(tl.Let):
    """Gives a carry its first value, or its next."""


class Routine(tl.Statement):
    """A statement that writes its own C, such as the call of a micro-kernel."""

    def write(self, w: ExpressionWriter, block: Block) -> None:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}"


@dataclass(frozen=True)
class Verbatim(Routine):
    line: str

    def write(self, w: ExpressionWriter, block: Block) -> None:
        block.lines.append(self.line)

    def __str__(self) -> str:
        return self.line


@dataclass(frozen=True)
class Prefetch(Routine):
    buffer: ex.Value
    address: Index
    for_writing: bool

    def write(self, w: ExpressionWriter, block: Block) -> None:
        w.prefetch(block, w.address(self.buffer, self.address, block), self.for_writing)


def each_row(w: ExpressionWriter, parent: Block, rows: tl.Axis, body: Callable[[Block], None], count: int = 0) -> None:
    """A loop in which `r` counts the rows of the current block. To make up a count, it takes the last row again."""
    block, row = parent.child(conditional=True), f"{rows.first} + r"
    block.lines.append(f"i64 {rows.symbol} = {f'min_index({row}, {rows.end} - 1)' if count else row};")
    body(block)
    block.close(f"for (i64 r = 0; r < {count or f'{rows.end} - {rows.first}'}; r++)")
