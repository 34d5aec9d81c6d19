"""Writes the atomic updates of a scatter, in which several iterations may meet at one address.

A scatter also has an ordered form, which gives each row to one thread. That is deterministic, and it serves too where a
GPU has no fitting atomic: for products, for integers narrower than 32 bits, and for minima and maxima of halves.
"""

import torch

from refcompiler.backends.triton.expressions import Body, Code, ExpressionWriter, Guards, Lane, call
from refcompiler.backends.triton.target import WORD_DTYPES, Target
from refcompiler.ir import expr as ex
from refcompiler.ir import kernel as kn
from refcompiler.ir.tile import nodes as tl

_RELAXED = 'sem="relaxed"'


def can_run_in_parallel(update: kn.Update, target: Target) -> bool:
    dtype, combiner = update.buffer.dtype, update.combiner
    if combiner is None or dtype == torch.bool:
        return True
    if combiner.name == "sum":
        return dtype in target.atomic_add
    return combiner.name in ("min", "max") and dtype in WORD_DTYPES


def write_update(body: Body, writer: ExpressionWriter, update: tl.Update, lanes: frozenset[Lane]) -> None:
    """One that combines must be atomic by now."""
    guards: Guards = () if update.condition is ex.TRUE else (writer.value(update.condition),)
    dtype = update.buffer.dtype
    # Eager's atomics also round each addend to the buffer's dtype.
    value = writer.value(ex.cast(update.value, dtype), guards)
    operation = update.combiner and update.combiner.op
    if operation in ("or", "and"):
        # Only one of the two values changes anything, so all who store agree.
        guards = (*guards, value if operation == "or" else Code(f"~{value.text}", value.lanes))
    pointer, mask = writer.access(update.buffer, update.address, guards, lanes)
    if operation in (None, "or", "and"):
        body.write(call("tl.store", pointer, value, mask))
    elif operation == "add" or not dtype.is_floating_point:
        body.write(call(f"tl.atomic_{operation}", pointer, value, mask, _RELAXED))
    else:
        _write_float_extreme(body, operation == "max", 8 * dtype.itemsize, pointer, value.text, guards)


def _write_float_extreme(body: Body, is_max: bool, width: int, pointer: Code, value: str, guards: Guards) -> None:
    """GPUs have atomic minima and maxima of integers only. A float with its sign clear is ordered as its bits are, and
    one with its sign set in reverse. So a NaN wins if it is given the right sign.
    """
    lanes, nan = pointer.lanes, (1 << width - 1) - 1 if is_max else -1
    pointer = body.assign(pointer.text, lanes, "target")
    bits = body.assign(f"tl.where({value} != {value}, {nan}, {value}.to(tl.int{width}, bitcast=True))", lanes, "bits")
    # A NaN that is in the buffer from the start has either sign, and is left alone. What is there only ever moves one
    # way, so a value that loses even to an outdated look at it needs no atomic.
    old = body.assign(call("tl.load", pointer, body.mask(lanes, guards)), lanes, "old")
    guards = (
        *guards,
        body.assign(f"({old.text} == {old.text}) & ~({value} {'<' if is_max else '>'} {old.text})", lanes),
    )
    forward, reverse = ("max", "min") if is_max else ("min", "max")
    for operation, kind, sign in (forward, "int", ">="), (reverse, "uint", "<"):
        mask = body.mask(lanes, (*guards, Code(f"({bits.text} {sign} 0)", lanes)))
        target, operand = f"{pointer.text}.to(tl.pointer_type(tl.{kind}{width}))", f"{bits.text}.to(tl.{kind}{width})"
        body.write(call(f"tl.atomic_{operation}", target, operand, mask, _RELAXED))
