"""Finds what is the same at all the positions of a block, so that it is computed once, as a scalar.

A `BlockMask` of flex attention is a table with an entry for every 128 rows and columns. A tile lies within
one of those.

    kind = table[3*(y // 128) + r // 128]      ->      kind = table[3*(y_first // 128) + r_first // 128]
"""

from __future__ import annotations

from dataclasses import replace

from refcompiler.backends.triton.tiling import GpuConfig
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index
from refcompiler.ir.tile import nodes as tl


def find_scalars(function: tl.Function) -> tl.Function:
    config = function.config
    assert isinstance(config, GpuConfig)
    if not function.kernel.dots or function.kernel.is_product:
        return function
    loops = (s.axis for s in tl.walk(function.body) if isinstance(s, tl.Loop) and ix.is_symbol(s.axis.block))
    rewrite = _ByBlocks({axis: config.largest(str(axis.block)) for axis in loops}, function.extents)
    body = tuple(s.rewritten(rewrite) for s in function.body)
    return replace(function, body=body) if rewrite.has_found else function


class _ByBlocks(ex.Rewriter):
    """Blocks are powers of two, and start at multiples of their size. So each lies within one of the largest size."""

    def __init__(self, largest: dict[tl.Axis, int], extents: ix.Shape) -> None:
        super().__init__(extents=extents)
        self.largest, self.extents, self.has_found = largest, extents, False

    def index(self, index: Index) -> Index:
        index = super().index(index)
        for axis, size in self.largest.items():
            terms = (atom for atom in ix.linear(index)[0] if axis.symbol in ix.symbols(atom))
            if axis.symbol in ix.leaves(index) and all(_is_quotient(atom, axis, size) for atom in terms):
                index = self._at_first(index, axis)
        return index

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        node = super()._rewrite(node)
        for axis, size in self.largest.items():
            if isinstance(node, ex.NonNegative) and (step := ix.stride_of(node.index, axis.symbol)) in (1, -1):
                # The test changes its answer at this position, which must be the start of a block.
                boundary = ix.add(node.index, ix.mul(axis.symbol, -step), int(step < 0))
                if ix.exact_div(boundary, size) is not None:
                    node = ex.NonNegative(self._at_first(node.index, axis))
        return node

    def _at_first(self, index: Index, axis: tl.Axis) -> Index:
        self.has_found = True
        return ix.substitute(index, {axis.symbol: axis.first})


def _is_quotient(atom: ix.Atom, axis: tl.Axis, size: int) -> bool:
    if not isinstance(atom, ix.FloorDiv):
        return False
    number, divisor = ix.operands(atom)
    return number == axis.symbol and ix.exact_div(divisor, size) is not None
