"""What a pass on the tile IR uses to add axes, variables and arrays to a function."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

import torch

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.tile.nodes import Axis, Function, Let, Loop, Reduce, Statement, Tile, walk


class Builder:
    """No two variables of a function have one name, unless they are the same."""

    def __init__(self, function: Function) -> None:
        self.function, self.kernel, self.config = function, function.kernel, function.config
        self.axes, self.locals = list(function.axes), list(function.locals)
        statements = list(walk(function.body))
        variables = [name for s in statements for name in s.writes if isinstance(name, Tile)]
        variables += [carry.var for s in statements if isinstance(s, Loop) for carry in s.carries]
        self._names = {x.name for named in (variables, self.axes, self.locals, self.kernel.buffers) for x in named}

    def finish(self, body: Iterable[Statement]) -> Function:
        body = tuple(body)  # a generator may still add axes
        return replace(self.function, axes=tuple(self.axes), locals=tuple(self.locals), body=body)

    @property
    def extents(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    def name(self, stem: str) -> str:
        numbered = (f"{stem}{'_' * stem[-1].isdigit()}{k}" for k in itertools.count(1))
        name = next(each for each in itertools.chain([stem], numbered) if each not in self._names)
        self._names.add(name)
        return name

    def axis(self, stem: str, extent: Index, block: Index | None = None) -> Axis:
        """With no block, it takes one value at a time."""
        is_single = block is None
        self.axes.append(Axis(self.name(stem), ix.axis(len(self.axes)), extent, 1 if is_single else block, is_single))
        return self.axes[-1]

    def local(self, stem: str, size: Index, dtype: torch.dtype = torch.float32) -> ex.Value:
        self.locals.append(ex.Value(self.name(stem), dtype, (size,), self.kernel.buffers[0].device))
        return self.locals[-1]

    def shape_of(self, *exprs: ex.Expr) -> frozenset[Symbol]:
        return self.block_axes(symbol for expr in exprs for symbol in expr.symbols)

    def block_axes(self, symbols: Iterable[Symbol]) -> frozenset[Symbol]:
        numbers = (number for symbol in symbols if (number := ix.axis_number(symbol)) is not None)
        return frozenset(ix.axis(number) for number in numbers if not self.axes[number].is_single)

    def tile(self, stem: str, dtype: torch.dtype, axes: Iterable[Symbol] = ()) -> Tile:
        return Tile(self.name(stem), dtype, self.block_axes(axes))

    def like(self, var: Tile, role: str) -> Tile:
        return Tile(self.name(f"{var.name}_{role}"), var.dtype, var.axes)

    def let(self, into: list[Statement], stem: str, value: ex.Expr) -> Tile:
        """Adds a statement that names a value."""
        into.append(Let(var := self.tile(stem, value.dtype, value.symbols), value))
        return var

    def reduce(self, into: list[Statement], stem: str, how: str, value: ex.Expr, axis: Axis) -> ex.Expr:
        """Adds a minimum or a maximum within a block. For bools, those are `all` and `any`."""
        if axis.symbol not in self.shape_of(value):
            return value
        var = self.tile(stem, value.dtype, value.symbols - {axis.symbol})
        into.append(Reduce((var,), Combiner(how, (value.dtype,)), (value,), axis))
        return var
