"""Writes the IR's expressions as Triton assignments, one op to a line.

Each value is a block over just the lanes that it depends on, so a row's mean is a column and a weight is a row. Equal
text is assigned once within a scope.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from refcompiler.backends.triton import float8, spelling
from refcompiler.backends.triton.spec import FAULTS, FLOAT8
from refcompiler.backends.triton.target import Target
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.errors import Fault
from refcompiler.ir.expr import Expr, Var
from refcompiler.ir.index import Atom, Index, Shape, Symbol
from refcompiler.ir.ops import FLOAT8S, HALVES
from refcompiler.ir.tile.hoist import stays_in_bounds


@dataclass(frozen=True, eq=False)
class Lane:
    """The variable that holds the current block of an axis."""

    name: str
    dimension: int | None  # its place in a block's shape; None if it takes one value at a time
    block: str
    mask: str | None  # the variable that is false past its end, unless it fills its blocks exactly


class Code(NamedTuple):
    """A Triton expression, and the lanes along which its value changes."""

    text: str
    lanes: frozenset[Lane] = frozenset()


ALWAYS = Code("True")


class HardwareExp2(ex.Op):
    """An exp2 for which the hardware's approximation will do."""


# The conditions under which an expression is evaluated, from the outermost in.
Guards = tuple[Code, ...]


def lanes_of(codes: Iterable[Code]) -> frozenset[Lane]:
    return frozenset().union(*(code.lanes for code in codes))


def define(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"\n@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}"


class Body:
    """The lines of one Triton function."""

    def __init__(self, parameters: Iterable[str], rank: int, target: Target) -> None:
        self.lines: list[str] = []
        self.helpers: dict[str, str] = {}  # the text of each function that it calls
        self.rank, self.target = rank, target
        self.converts_float8 = False
        self._names = {*parameters, "tl", "triton", "libdevice", "range", "float", *spelling.HELPERS}
        self._assigned: dict[str, Code] = {}
        self._temporaries = itertools.count()

    def fresh(self, stem: str | None = None) -> str:
        name, suffixes = stem, itertools.count(1)
        while name is None or name in self._names:
            name = f"{stem}_{next(suffixes)}" if stem else f"t{next(self._temporaries)}"
        self._names.add(name)
        return name

    def helper(self, name: str) -> str:
        self.helpers[name] = spelling.HELPERS[name]
        return name

    def define_function(self, name: str, parameters: Sequence[Var], results: Sequence[Expr]) -> None:
        """A helper that computes some expressions of its parameters."""
        if name not in self.helpers:
            body = Body([var.name for var in parameters], 0, self.target)
            writer = ExpressionWriter(body, {var: Code(var.name) for var in parameters})
            returned = ", ".join(writer.value(result).text for result in results)
            self.helpers[name] = define(name, [var.name for var in parameters], [*body.lines, f"return {returned}"])

    def define_conversion(self, cast: ex.Cast) -> str:
        """A helper for a cast to or from float8."""
        name, in_hardware, x, by_bits = float8.conversion(cast)
        self.define_function(f"{name}_by_bits", [x], [by_bits])
        lines = [f"if {FLOAT8}:", *(f"    {line}" for line in in_hardware), "else:", f"    y = {name}_by_bits(x)"]
        self.helpers[name] = define(name, ["x", f"{FLOAT8}: tl.constexpr"], [*lines, "return y"])
        self.converts_float8 = True
        return name

    def write(self, line: str) -> None:
        self.lines.append(line)

    def assign(self, text: str, lanes: frozenset[Lane] = frozenset(), stem: str | None = None) -> Code:
        if text.isidentifier():
            return Code(text, lanes)
        if text not in self._assigned:
            self._assigned[text] = Code(self.fresh(stem), lanes)
            self.write(f"{self._assigned[text].text} = {text}")
        return Code(self._assigned[text].text, lanes)

    def write_once(self, line: str) -> None:
        if line not in self._assigned:
            self._assigned[line] = Code(line)
            self.write(line)

    def forget_loads(self, buffer: ex.Value) -> None:
        """After a store, so that a later load is made anew."""
        load = re.compile(rf"tl\.load\((tl\.broadcast_to\()?{buffer.name}\b")
        self._assigned = {text: code for text, code in self._assigned.items() if not load.match(text)}

    @contextlib.contextmanager
    def scope(self, header: str) -> Iterator[None]:
        """The body of a loop or a branch."""
        around, assigned, self.lines = self.lines, dict(self._assigned), []
        yield
        self.lines = [*around, header, *(f"    {line}" for line in self.lines or ["pass"])]
        self._assigned = {text: code for text, code in assigned.items() if text in self._assigned}

    def shape(self, lanes: Iterable[Lane]) -> str:
        blocks = {lane.dimension: lane.block for lane in lanes}
        return f"[{', '.join(blocks.get(dimension, '1') for dimension in range(self.rank))}]"

    def broadcast(self, code: Code, lanes: frozenset[Lane]) -> Code:
        if all(lane.dimension is None for lane in lanes - code.lanes):
            return Code(code.text, lanes | code.lanes)
        return Code(f"tl.broadcast_to({code.text}, {self.shape(lanes | code.lanes)})", lanes | code.lanes)

    def mask(self, lanes: frozenset[Lane], guards: Guards) -> Code | None:
        """True where a value over `lanes` is wanted: inside each lane's extent, and where the guards hold."""
        ordered = sorted(lanes | lanes_of(guards), key=lambda lane: lane.dimension or 0)
        terms = [*(Code(lane.mask, frozenset({lane})) for lane in ordered if lane.mask), *guards]
        return self.assign(" & ".join(term.text for term in terms), lanes_of(terms), "mask") if terms else None


class ExpressionWriter:
    """`bound` has the code of each variable, of each float argument, and of each axis, whose extents are given."""

    def __init__(self, body: Body, bound: Mapping[Expr | Symbol, Code], extents: Shape = ()) -> None:
        self._body, self._bound, self._extents = body, bound, extents
        self._written: dict[tuple[Expr, Guards], Code] = {}
        self._reported: set[tuple[Fault, Code, Guards]] = set()

    def value(self, node: Expr, guards: Guards = (), name: str | None = None) -> Code:
        """A variable that holds the value of `node` wherever the guards hold."""
        if node in self._bound:
            return self._bound[node]
        for depth in range(len(guards) + 1):
            if known := self._written.get((node, guards[:depth])):
                return known
        text, lanes = self._spell(node, guards)
        code = self._written[node, guards] = self._body.assign(text, lanes, name)
        return code

    def _operands(self, nodes: Sequence[Expr], guards: Sequence[Guards], literals: bool = True) -> list[Code]:
        """Operands of one dtype. A constant is a bare number if another operand is there to give it its type."""
        literals = literals and not all(isinstance(node, ex.Const) for node in nodes)
        codes = []
        for node, its_guards in zip(nodes, guards, strict=True):
            number = spelling.literal(node) if literals and isinstance(node, ex.Const) else None
            codes.append(Code(number) if number else self.value(node, its_guards))
        return codes

    def _select(self, condition: Code, choices: Sequence[Expr], guards: Sequence[Guards]) -> Code:
        codes = [condition, *self._operands(choices, guards)]
        return Code(f"tl.where({', '.join(code.text for code in codes)})", lanes_of(codes))

    def _negation(self, condition: Code) -> Code:
        return Code(f"~{condition.text}", condition.lanes)

    def _spell(self, node: Expr, guards: Guards) -> Code:
        match node:
            case ex.Const():
                return Code(spelling.typed_constant(node))
            case ex.Op("where", (condition, value, _)) | ex.Guarded(condition, value) if self._is_true(condition):
                return self.value(value, guards)
            case ex.Op("where", (condition, *choices)):
                return self._select(self.value(condition, guards), choices, [guards, guards])
            case HardwareExp2(_, (operand,)):
                code = self.value(operand, guards)
                return Code(call("tl.exp2", code), code.lanes)
            case ex.Op(name, args):
                dtype = args[0].dtype
                codes = self._operands(args, [guards] * len(args), spelling.takes_literals(name, dtype))
                text = spelling.operation(name, dtype, [code.text for code in codes], self._body.target)
                return Code(text, lanes_of(codes))
            case ex.Cast(operand, dtype) if FLOAT8S & {operand.dtype, dtype}:
                code = self.value(operand, guards)
                return Code(call(self._body.define_conversion(node), code, FLOAT8), code.lanes)
            case ex.Cast(operand, dtype):
                code = self.value(operand, guards)
                if operand.dtype in HALVES and self._body.target.drops_roundings and not isinstance(operand, ex.Load):
                    return Code(call(self._body.helper("widen"), code), code.lanes)
                return Code(spelling.cast(code.text, operand.dtype, dtype), code.lanes)
            case ex.Bitcast(operand, dtype):
                code = self.value(operand, guards)
                return Code(f"{code.text}.to({spelling.type_name(dtype)}, bitcast=True)", code.lanes)
            case ex.IndexValue(index, dtype):
                code = self.index(index, guards)
                return Code(f"tl.cast({code.text}, {spelling.type_name(dtype)})", code.lanes)
            case ex.NonNegative(index):
                if type(index) is int:
                    return self.value(ex.TRUE if index >= 0 else ex.FALSE)
                return self._non_negative(index, guards)
            case ex.Load(buffer, (address,)):
                # A load that is safe anywhere needs no guards, which would spread it over their lanes.
                pointer, mask = self.access(buffer, address, () if stays_in_bounds(node, self._extents) else guards)
                return self.load(buffer, pointer, mask)
            case ex.Guarded(Var() as inside, ex.Load(buffer, (address,)), ex.Const(0)) if self._is_mask(inside):
                # The load itself gives zeros past the end, so a product's operand can go straight to shared memory.
                pointer, mask = self.access(buffer, address, guards, self._bound[inside].lanes)
                return Code(call("tl.load", pointer, mask, "0.0"), pointer.lanes)
            case ex.Guarded(condition, value, otherwise):
                taken = self.value(condition, guards)
                return self._select(taken, [value, otherwise], [(*guards, taken), (*guards, self._negation(taken))])
            case ex.Checked(condition, value, fallback, fault):
                holds = self.value(condition, guards)
                self._report(fault, holds, guards)
                return self._select(holds, [value, fallback], [guards, guards])
        raise TypeError(f"a Triton kernel cannot hold {node!r} here")

    def _is_true(self, condition: Expr) -> bool:
        """As the mask of a lane that fills its blocks is."""
        return self._bound.get(condition) == ALWAYS

    def _is_mask(self, var: Var) -> bool:
        return any(lane.mask == self._bound[var].text for lane in self._bound[var].lanes)

    def _non_negative(self, position: Index, guards: Guards) -> Code:
        """Triton sees that a test is the same for a vector's elements only if the lane counts upwards in it."""
        steps = [step for atom, step in ix.linear(position)[0].items() if ix.is_symbol(atom)]
        if -1 in steps and 1 not in steps:
            code = self.index(ix.sub(-1, position), guards)
            return Code(f"{code.text} < 0", code.lanes)
        code = self.index(position, guards)
        return Code(f"{code.text} >= 0", code.lanes)

    def _report(self, fault: Fault, holds: Code, guards: Guards) -> None:
        """Sets the fault's flag if a condition fails. Each fault has a byte of its own, so a plain store will do."""
        if any((fault, holds, guards[:depth]) in self._reported for depth in range(len(guards) + 1)):
            return
        self._reported.add((fault, holds, guards))
        body = self._body
        failed = body.mask(frozenset(), (*guards, self._negation(holds)))
        assert failed is not None
        flags = body.assign(f"{FAULTS}.to(tl.pointer_type(tl.int8))", frozenset(), "flags")
        flag, where = Code(f"{flags.text} + {fault.bit_length() - 1}"), failed.text
        # A store has a layout of its own, for which Triton would load and test the positions once more. That is little
        # for a row's position. Where each element has its own, the failures are counted, and one thread stores.
        if sum(lane.dimension is not None for lane in failed.lanes) == body.rank:
            where = f"tl.sum({failed.text}.to(tl.int32)) > 0"
        else:
            flag = body.broadcast(flag, failed.lanes)
        body.write_once(f"{call('tl.store', flag, '1', where)}  # Fault.{fault.name}")

    # Memory

    def access(
        self, buffer: ex.Value, address: Index, guards: Guards, lanes: frozenset[Lane] = frozenset()
    ) -> tuple[Code, Code | None]:
        """The pointer and the mask for buffer[address]. The pointer spans `lanes` at least."""
        offset = self.index(address, guards)
        text = buffer.name if offset.text == "0" else f"{buffer.name} + {ix.parenthesize(offset.text)}"
        pointer = self._body.broadcast(Code(text, offset.lanes), lanes | lanes_of(guards))
        return pointer, self._body.mask(pointer.lanes, guards)

    def load(self, buffer: ex.Value, pointer: Code, mask: Code | None) -> Code:
        text = call("tl.load", pointer, mask)
        return Code(f"{text} != 0" if buffer.dtype == torch.bool else text, pointer.lanes)

    # Indices

    def index(self, index: Index, guards: Guards = ()) -> Code:
        used: list[Code] = []

        def spell(atom: Atom) -> str:
            used.append(self._atom(atom, guards))
            return used[-1].text

        return Code(ix.render(index, spell), lanes_of(used))

    def _atom(self, atom: Atom, guards: Guards) -> Code:
        if isinstance(atom, ix.Indirect):
            data = self.value(atom.expr, guards)
            return self._body.assign(f"{data.text}.to(INDEX)", data.lanes, "index")
        if ix.is_symbol(atom):
            return self._bound.get(atom, Code(atom.name))
        first, second = ix.operands(atom)
        a, b = self.index(first, guards), self.index(second, guards)
        if isinstance(atom, ix.Min | ix.Max):
            text = f"tl.{'minimum' if isinstance(atom, ix.Min) else 'maximum'}({a.text}, {b.text})"
        elif ix.proves_le(0, first, self._extents):
            text = f"{ix.parenthesize(a.text)} {'%' if isinstance(atom, ix.Mod) else '//'} {ix.parenthesize(b.text)}"
        else:
            helper = self._body.helper("floor_mod" if isinstance(atom, ix.Mod) else "floor_div")
            text = f"{helper}({a.text}, {b.text})"
        return self._body.assign(text, a.lanes | b.lanes, "i")


def call(function: str, *args: Code | str | None) -> str:
    """A call that leaves out the arguments that are None."""
    return f"{function}({', '.join(arg if isinstance(arg, str) else arg.text for arg in args if arg is not None)})"
