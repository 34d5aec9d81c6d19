"""Turns integer arithmetic on positions back into indices, whose ranges the loops can settle.

    arange(n)[:, None] >= arange(n)      ->      i0 - i1 >= 0           document[arange(n)]      ->      document[i1]

A mask in that form needs no 64-bit lanes and no gathers, and tells an emitter which blocks of a product it rules out.
"""

from __future__ import annotations

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index

_WORDS = (torch.int32, torch.int64)
# No product by rows has 2**27 rows or columns, so a sum within these limits fits 32 bits.
_MOST_TERMS, _LARGEST_CONSTANT = 8, 1 << 28


def _position(node: ex.Expr) -> Index | None:
    if isinstance(node, ex.IndexValue):
        return node.index
    is_small = isinstance(node, ex.Const) and node.dtype in _WORDS and abs(node.value) < _LARGEST_CONSTANT
    return node.value if is_small else None  # type: ignore[attr-defined]


def _is_small(index: Index) -> bool:
    terms, constant = ix.linear(index)
    if type(constant) is not int or any(type(c) is not int or ix.axis_number(a) is None for a, c in terms.items()):
        return False
    return abs(constant) < _LARGEST_CONSTANT and sum(map(abs, terms.values())) <= _MOST_TERMS


class Positions(ex.Rewriter):
    def index(self, index: Index) -> Index:
        index = super().index(index)
        found = {leaf: self._as_index(leaf.expr) for leaf in ix.leaves(index) if isinstance(leaf, ix.Indirect)}
        return ix.substitute(index, {leaf: x for leaf, x in found.items() if x is not None}, self._extents)

    def _as_index(self, node: ex.Expr) -> Index | None:
        """A position, or the number of the block that it lies in."""
        quotient = ex.unwidened(node)
        if not (isinstance(quotient, ex.Op) and quotient.name == "idiv"):
            return _position(node)
        position, block = map(_position, quotient.args)
        if position is None or type(block) is not int or block < 1 or not ix.proves_le(0, position, self._extents):
            return None
        return ix.floordiv(position, block, self._extents)

    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        node = super()._rewrite(node)
        args = [_position(operand) for operand in node.operands]
        if not args or None in args:
            return node
        match node:
            case ex.Op("lt" | "le" as name):
                return ex.non_negative(ix.add(ix.sub(args[1], args[0]), -(name == "lt")), self._extents)
            case ex.Op("add" | "sub" as name):
                index = (ix.add if name == "add" else ix.sub)(*args)
                return ex.index_value(index, node.dtype) if node.dtype == torch.int64 or _is_small(index) else node
            case ex.Cast(_, dtype) if dtype == torch.int64 or _is_small(args[0]):
                return ex.cast(ex.index_value(args[0], torch.int64 if dtype == torch.int64 else torch.int32), dtype)
        return node
