"""Writes scatters, in which several iterations may meet at one address.

The parallel form runs all iterations at once, with atomics. The ordered form gives each row to one thread, which takes
its iterations in turn. That is deterministic, and it serves too where a GPU has no fitting atomic: for products, for
integers narrower than 32 bits, and for minima and maxima of halves.
"""

import torch

from refcompiler.backends.triton.expressions import Body, Code, ExpressionWriter, Guards, call
from refcompiler.backends.triton.function import FunctionWriter
from refcompiler.backends.triton.target import WORD_DTYPES, Target
from refcompiler.ir import expr as ex
from refcompiler.ir.index import Shape
from refcompiler.ir.kernel import Update

_RELAXED = 'sem="relaxed"'


def can_run_in_parallel(update: Update, target: Target) -> bool:
    dtype, combiner = update.buffer.dtype, update.combiner
    if combiner is None or dtype == torch.bool:
        return True
    if combiner.name == "sum":
        return dtype in target.atomic_add
    return combiner.name in ("min", "max") and dtype in WORD_DTYPES


def _where_wanted(writer: ExpressionWriter, update: Update, guards: Guards) -> Guards:
    return guards if update.condition is ex.TRUE else (*guards, writer.value(update.condition, guards))


def write_parallel(function: FunctionWriter, update: Update) -> None:
    body, writer, dtype = function.body, function.expressions(function.rows), update.buffer.dtype
    guards, lanes = _where_wanted(writer, update, ()), frozenset(function.rows.lanes)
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


def write_ordered(function: FunctionWriter, update: Update, inner: Shape) -> None:
    if 0 in inner:
        return
    body, not_empty = function.body, function.unless_empty(inner)
    with function.one_by_one(inner) as space:
        writer, lanes = function.expressions(space), frozenset(space.lanes)
        guards = _where_wanted(writer, update, not_empty)
        value = update.value
        pointer, mask = writer.access(update.buffer, update.address, guards, lanes)
        if update.combiner:
            old = ex.Var("old", update.buffer.dtype)
            loaded = Code(body.fresh(old.name), lanes)
            body.write(f"{loaded.text} = {writer.load(update.buffer, pointer, mask).text}", lanes)
            writer.define(old, loaded)
            (value,) = update.combiner.combine([ex.cast(old, value.dtype)], [value])
        body.write(call("tl.store", pointer, writer.value(ex.cast(value, update.buffer.dtype), guards), mask), lanes)
        body.write("tl.debug_barrier()  # the next step may meet this one", lanes)
