"""Makes a softmax's subnormal weights count as zero, since a processor multiplies those many times more slowly.

    flush subnormals, if all that the weights multiply is bounded
    for again < 2:
        ... a block of rows ...
        until no sum is so small that it may miss what was flushed       and otherwise, keep subnormals

Beside a weight near 1 they hardly ever count. Other exponentials, as of a kernel density, may all be tiny, and a kernel
that has any is left alone. So is one that stores its weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from refcompiler.backends.c import gemm
from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.nodes import Routine, Verbatim
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Symbol
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder
from refcompiler.ir.tile.masks import BOUND, is_bounded, written_out


@dataclass(frozen=True)
class MissesNothing(Routine):
    """Sets a variable to whether these products' sums can do without the terms that were flushed."""

    var: tl.Tile
    products: tuple[gemm.MultiplyBlock, ...]

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.var})

    def write(self, w: ExpressionWriter, block: Block) -> None:
        tests = []
        for product in self.products:
            rows, sums = product.dot.rows, product.sums
            sizes = ix.sub(rows.end, rows.first), product.dot.columns.extent, ix.stride_of(sums.at[0], rows.symbol)
            tests.append(f"!misses_flushed_terms({sums.value.name}, {', '.join(map(w.size, sizes))})")
        result = w.write(self.var, block).text
        block.lines += [f"{result} = {' && '.join(tests)};", f"if (!{result}) keep_subnormals();"]


@dataclass(frozen=True)
class AreBounded(Routine):
    """Sets a variable to whether some packed operands are."""

    var: tl.Tile
    operands: tuple[gemm.PackPanels, ...]

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.var})

    def write(self, w: ExpressionWriter, block: Block) -> None:
        result = w.write(self.var, block).text
        block.lines.append(f"{result} = 1;")
        for each in self.operands:
            matrix = each.matrix
            columns, length = (matrix.extents[ix.axis_number(axis) or 0] for axis in (matrix.column, matrix.depth))
            panel = f"{each.panels.name} + start * {w.size(each.depth)}, {w.size(ix.mul(length, each.panel))}"
            loop = f"for (i64 start = 0; start < {w.size(columns)}; start += {each.panel})"
            block.lines.append(f"{loop} {result} &= all_below({panel}, {BOUND}f);")


def flush_subnormals(function: tl.Function) -> tl.Function:
    products = [s for s in tl.walk(function.body) if isinstance(s, gemm.MultiplyBlock)]
    if not products or not _sums_weights(function, wide := products[0].dot.columns):
        return function
    b, summing = Builder(function), tuple(product for product in products if product.dot.axis == wide)

    rows, in_panels = products[0].dot.rows, b.tile("bounded", torch.bool)
    multiplied = [product for product in products if product.dot.source != products[0].dot.source]

    def for_rows(body: tl.Body) -> tl.Body:
        before: list[tl.Statement] = []
        may_flush = ex.op("and", in_panels, _rows_are_bounded(b, function, multiplied, rows, wide, before))
        before += [Verbatim("u32 rounding = flush_subnormals();")]
        before += [tl.If(ex.op("not", may_flush), (Verbatim("keep_subnormals();"),))]
        # A block that adds to sums over all rows cannot be done twice.
        if summing and not any(isinstance(s, gemm.AddAcrossRows) for s in tl.walk(body)):
            again, is_done = b.axis("again", 2), b.tile("misses_nothing", torch.bool)
            body = (tl.Loop(again, again.whole, (*body, MissesNothing(is_done, summing)), until=is_done),)
        return *before, *body, Verbatim("restore_rounding(rounding);")

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            if isinstance(s, tl.Loop) and s.axis == rows:
                yield AreBounded(in_panels, tuple(dict.fromkeys(product.right for product in multiplied)))
                s = s.with_body(for_rows(s.body))
            yield s

    return b.finish(tl.each_body(function.body, in_body))


def _rows_are_bounded(
    b: Builder,
    function: tl.Function,
    products: list[gemm.MultiplyBlock],
    rows: tl.Axis,
    wide: tl.Axis,
    into: list[tl.Statement],
) -> ex.Expr:
    """Of the rows that further products take, as a backward takes the incoming gradient.

    It is the operand that counts, and not what it is made of: the gradient of a logarithm divides by a tiny number.
    """
    statements = list(tl.walk(function.body))
    operands = [(product.dot.left, product.dot.axis) for product in products if product.dot.axis != wide]
    operands += [(s.dot.right, s.dot.columns) for s in statements if isinstance(s, gemm.AddAcrossRows)]
    expand = written_out(statements)
    in_rows: ex.Expr = ex.TRUE
    for operand, axis in dict.fromkeys((expand(x), axis) for x, axis in operands):
        is_in_memory = all(load.value in b.kernel.buffers for load in ex.loads([operand]))
        is_named = any(isinstance(x, ex.Var) for x in ex.walk([operand]))
        if not is_in_memory or is_named or b.shape_of(operand) - {rows.symbol, axis.symbol}:
            return ex.FALSE  # it is not known before the block has run
        # The product's own axis comes into scope only later.
        along = b.axis("checked", axis.extent, axis.extent)
        into.append(tl.Block(along, along.whole))
        operand = ex.Rewriter({axis.symbol: along.symbol}, b.extents)(operand)
        in_rows = ex.op("and", in_rows, b.reduce(into, "bounded", "min", is_bounded(operand), along))
    return b.reduce(into, "bounded", "min", in_rows, rows)


def _sums_weights(function: tl.Function, wide: tl.Axis) -> bool:
    kernel, statements = function.kernel, [s for s in tl.walk(function.body) if not isinstance(s, tl.Compound)]
    expand = written_out(statements)
    nodes = ex.walk(expand(expr) for s in statements for expr in s.exprs)
    exponents = [node.args[0] for node in nodes if isinstance(node, ex.Op) and node.name in ("exp", "exp2")]
    along = [x for x in exponents if wide.symbol in x.symbols]
    stores = (s for s in statements if isinstance(s, tl.Store) and s.buffer in kernel.buffers)
    keeps_them = all(wide.symbol not in s.reads and s.buffer not in kernel.read for s in stores)
    return bool(along) and keeps_them and all(_is_shifted(x, wide.symbol) for x in along)


def _is_shifted(exponent: ex.Expr, along: Symbol) -> bool:
    """Whether a value of the row's own is taken from it, as its maximum or the logarithm of its sum is."""
    match exponent:
        case ex.Op("sub", (_, shift)):
            return along not in shift.symbols and not isinstance(shift, ex.Const)
        case ex.Op("mul" | "div", (x, scale)) if along not in scale.symbols:
            return _is_shifted(x, along)
    return False
