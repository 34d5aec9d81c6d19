"""The tile IR as text, for people to read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from refcompiler.ir import index as ix
from refcompiler.ir.expr import TRUE
from refcompiler.ir.printer import ExprWriter, declaration
from refcompiler.ir.tile import nodes as tl


def format_function(function: tl.Function, name: str = "") -> str:
    kernel, sizes = function.kernel, function.config.sizes
    parameters = [*map(declaration, kernel.buffers), *map(str, kernel.scalars)]
    parameters += [f"{block}={size}" for block, size in sizes.items()]
    lines = [f"tiles {name}({', '.join(parameters)}):"]
    lines += [f"    local {declaration(array)}" for array in function.locals]
    lines += _indented(function.body)
    # The index algebra knows an axis by its number alone.
    return re.sub(r"\bi(\d+)\b", lambda found: function.axes[int(found[1])].name, "\n".join(lines))


def _indented(body: Iterable[tl.Statement]) -> list[str]:
    return [f"    {line}" for statement in body for line in _lines(statement)]


def _range(axis: tl.Axis, span: tl.Span, w: ExprWriter) -> str:
    start = "" if span.start == 0 else f"{w.index(span.start)} <= "
    return f"{start}{axis.name} < {w.index(span.stop)}"


def _over(statement: tl.Reduce | tl.Dot) -> str:
    across = f", across {' and '.join(axis.name for axis in statement.across)}," if statement.across else ""
    twin = f" = {statement.twin.name}" if isinstance(statement, tl.Dot) and not statement.sums_rows else ""
    return f"over {statement.axis.name}{twin}{across} of"


def _lines(s: tl.Statement) -> Iterator[str]:
    w = ExprWriter(s.exprs)
    match s:
        case tl.Block(axis, span):
            yield f"block {_range(axis, span, w)}" + f", in a block of {ix.render(axis.block)}" * (
                axis.block != span.stop
            )
        case tl.Let(var, value):
            yield f"{var.name} = {w.expr(value)}"
        case tl.Store(buffer, address, value):
            yield f"{w.element(buffer, (address,))} = {w.expr(value)}"
        case tl.Update(buffer, address, value, combiner, _, condition, atomic):
            text = f"{w.element(buffer, (address,))} {combiner.name if combiner else ''}= {w.expr(value)}"
            yield "atomic " * atomic + text + ("" if condition is TRUE else f" if {w.expr(condition)}")
        case tl.Reduce(results, combiner, state):
            yield f"{w.exprs(results)} = {'running ' * s.running}{combiner.name} {_over(s)} {w.exprs(state)}"
        case tl.Dot(var, left, right):
            addend = "" if s.addend is None else f"{w.expr(s.addend, True)} + "
            yield f"{var.name} = {addend}dot {_over(s)} {w.exprs([left, right])}"
        case tl.If(condition, body):
            yield f"if {w.expr(condition)}:"
            yield from _indented(body)
        case tl.Loop(axis, span, body, parallel, carries, until):
            step = "" if axis.is_single else f" by {ix.render(axis.block)}"
            initial = ", ".join(f"{carry.var.name} = {w.expr(carry.initial)}" for carry in carries)
            yield f"{'parallel ' * parallel}for {_range(axis, span, w)}{step}{initial and f', carrying {initial}'}:"
            yield from _indented(body)
            yield from (f"    next {carry.var.name} = {w.expr(carry.next)}" for carry in carries)
            if until is not None:
                yield f"    until {w.expr(until)}"
        case _:  # a device's own statement
            yield f"{s}{':' * isinstance(s, tl.Compound)}"
            yield from _indented(s.body if isinstance(s, tl.Compound) else ())
