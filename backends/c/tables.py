"""Looks weights of four bits up in a table, where each would otherwise be scaled and rounded to bf16 on its own.

While the scale stays the same, such a weight has only 16 values. They are computed by the operand's own expression,
so the answer is the same to the bit. It is written for AVX2, which takes seven instructions to round a vector.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from refcompiler.backends.c.expressions import Block, ExpressionWriter
from refcompiler.backends.c.fields import Field, field_of
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index

_WIDTH, _BITS = 8, 4


def _nibbles(x: ex.Expr, lane: ix.Symbol) -> Iterator[tuple[ex.Expr, Field]]:
    """The outermost parts of an expression that are half of a byte, where the lanes read consecutive bytes."""
    field = field_of(x)
    if field and field.bits == _BITS and field.shift % _BITS == 0 and field.load.dtype.itemsize == 1:
        if ix.stride_of(field.load.at[0], lane) == 1:
            yield x, field
    elif not isinstance(x, ex.Guarded):
        for operand in x.operands:
            yield from _nibbles(operand, lane)


def _entries(weight: ex.Expr, nibble: ex.Expr, field: Field, lane: ix.Symbol) -> tuple[ex.Expr, ...] | None:
    """The weights of the even nibbles and of the odd, one in each lane. None if lanes differ in anything else."""
    if lane in ex.Rewriter(known={nibble: ex.Var("nibble", nibble.dtype)})(weight).symbols:
        return None
    numbers = [ex.index_value(ix.add(ix.mul(lane, 2), parity), torch.int32) for parity in (0, 1)]
    if field.is_signed:
        sign = ex.const(1 << _BITS - 1, torch.int32)
        numbers = [ex.op("sub", ex.op("xor", number, sign), sign) for number in numbers]
    return tuple(ex.Rewriter(known={nibble: ex.cast(number, nibble.dtype)})(weight) for number in numbers)


def look_up(w: ExpressionWriter, block: Block, weights: Sequence[ex.Expr]) -> None:
    """Makes known in the block each four of the vectors that take both halves of 16 bytes, and share a table."""
    if w.width != _WIDTH:
        return
    found: dict[tuple[tuple[ex.Expr, ...], ex.Value, Index, int], ex.Expr] = {}
    for weight in (x for x in weights if ex.unwidened(x).dtype == torch.bfloat16):
        if len(nibbles := set(_nibbles(weight, block.lane))) == 1:
            ((nibble, field),) = nibbles
            if entries := _entries(weight, nibble, field, block.lane):
                found[entries, field.load.value, field.load.at[0], field.shift] = weight
    for entries, tensor, address, _ in list(found):
        keys = [(entries, tensor, ix.add(address, start), shift) for start in (0, _WIDTH) for shift in (0, _BITS)]
        if all(key in found for key in keys):
            even, odd = (w.as_vector(w.write(x, block), torch.float32) for x in entries)
            results = w.fresh("looked_up")
            block.lines.append(f"f32x{_WIDTH} {results}[4];")
            block.lines.append(
                f"look_up_nibbles_x{_WIDTH}({results}, {w.address(tensor, address, block)}, {even}, {odd});"
            )
            for number, key in enumerate(keys):
                block.known[found.pop(key)] = w.declare(block, torch.float32, True, f"{results}[{number}]")
