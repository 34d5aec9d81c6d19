"""Writes expressions as C statements, each once, and in the outermost block where it can go.

An expression is a vector if it differs between lanes, and otherwise stays a scalar.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from refcompiler.backends.c import spelling
from refcompiler.backends.c.spelling import Spelling
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.kernel import Kernel


@dataclass(eq=False)
class Block:
    """A pair of braces. It joins its parent's lines when it is closed, so that the parent can still get invariants."""

    parent: Block | None = None
    axes: tuple[Symbol, ...] = ()  # those that it declares
    lane: Symbol | None = None  # the axis that runs across a vector's lanes here
    on: str = ""  # which lanes are in use
    conditional: bool = False  # whether it may not run at all, so that nothing may move out of it
    lines: list[str] = field(default_factory=list)
    known: dict[ex.Expr, Code] = field(default_factory=dict)

    def child(self, axes: Sequence[Symbol] = (), lane: Symbol = None, on: str = "", conditional: bool = False) -> Block:
        return Block(self, tuple(axes), lane or self.lane, on or self.on, conditional)

    def close(self, opening: str) -> None:
        assert self.parent is not None
        self.parent.lines += [f"{opening} {{".lstrip(), *(f"    {line}" for line in self.lines), "}"]

    def outward(self) -> Iterator[Block]:
        block: Block | None = self
        while block:
            yield block
            block = block.parent


class Code(NamedTuple):
    text: str  # a name or a literal
    is_vector: bool
    block: Block | None  # where it is declared


def _steps(index: Index, axis: Symbol) -> tuple[float, float]:
    """The least and the most by which an index grows with each step along an axis."""
    least = most = 0.0
    for atom, factor in ix.linear(index)[0].items():
        if axis not in ix.leaves(atom):
            continue
        if type(factor) is not int or not (atom == axis or isinstance(atom, ix.Min | ix.Max)):
            return -math.inf, math.inf
        ends = [1.0] if atom == axis else [end for operand in ix.operands(atom) for end in _steps(operand, axis)]
        least, most = least + min(factor * end for end in ends), most + max(factor * end for end in ends)
    return least, most


class ExpressionWriter:
    def __init__(self, kernel: Kernel, width: int, prefetches: bool = True) -> None:
        self.kernel, self.width, self.prefetches = kernel, width, prefetches
        self.all_lanes = f"ALL_x{width}"
        self.scalar, self.vector = Spelling(0, width), Spelling(width, width)
        self.extents: Shape = kernel.outer  # of the phase being written
        self.ahead: dict[tuple[ex.Value, Index], Index] = {}  # what to prefetch along with an access
        self._numbers = itertools.count()

    def with_width(self, width: int) -> ExpressionWriter:
        """Another writer for the same function."""
        other = ExpressionWriter(self.kernel, width, self.prefetches)
        other._numbers = self._numbers
        return other

    def fresh(self, stem: str = "t") -> str:
        return f"{stem}{next(self._numbers)}"

    def spell(self, is_vector: bool) -> Spelling:
        return self.vector if is_vector else self.scalar

    def declare(self, block: Block, dtype: torch.dtype, is_vector: bool, text: str, name: str = "") -> Code:
        name = name or self.fresh()
        block.lines.append(f"{self.spell(is_vector).type(dtype)} {name} = {text};")
        return Code(name, is_vector, block)

    def as_vector(self, code: Code, dtype: torch.dtype) -> str:
        return code.text if code.is_vector else self.vector.splat(dtype, code.text)

    def write(self, node: ex.Expr, block: Block, name: str = "") -> Code:
        """If the node is yet to be computed, and here, its variable gets that name."""
        for outer in block.outward():
            if node in outer.known:
                return outer.known[node]
        if isinstance(node, ex.Const):
            return Code(spelling.constant(node.value, node.dtype), False, None)
        if isinstance(node, ex.Scalar):
            return Code(node.symbol.name, False, None)
        if isinstance(node, ex.Guarded):
            code = self._guarded(node, block)
        else:
            children = [self.write(child, block) for child in node.children]
            home = self._home(node, children, block)
            is_vector, text = self._compute(node, children, home)
            if text.isidentifier():
                code = Code(text, is_vector, home)
            else:
                code = self.declare(home, node.dtype, is_vector, text, name if home is block else "")
        (code.block or block).known[node] = code
        return code

    def _home(self, node: ex.Expr, children: list[Code], block: Block) -> Block:
        if isinstance(node, ex.Load) and (node.value in self.kernel.written or node.value in self.kernel.scratch):
            return block
        axes = {leaf for index in node.indices for leaf in ix.leaves(index)}
        needed = [child.block for child in children]
        return next(b for b in block.outward() if b.conditional or b in needed or not axes.isdisjoint(b.axes))

    def _compute(self, node: ex.Expr, children: list[Code], block: Block) -> tuple[bool, str]:
        if isinstance(node, ex.Load):
            return self._load(node, block)
        if isinstance(node, ex.IndexValue | ex.NonNegative):
            return self._position(node, block)
        is_vector = any(child.is_vector for child in children)
        spell, operands = self.spell(is_vector), node.operands
        args = [self.as_vector(c, e.dtype) if is_vector else c.text for c, e in zip(children, operands, strict=True)]
        if isinstance(node, ex.Checked):
            failed = f"{block.on} & ~lanes_x{self.width}({args[0]})" if is_vector else f"!{args[0]}"
            block.lines.append(f"if ({failed}) fault |= {int(node.fault)};")
            return is_vector, spell.op("where", node.dtype, args)
        if isinstance(node, ex.Op):
            return is_vector, spell.op(node.name, operands[-1].dtype, args)
        match node:  # a table of 16 looks at a lane's low bits alone
            case ex.Cast(ex.Op("and", (bits, ex.Const(15))), torch.float32) if is_vector and self.width == 16:
                return True, f"nibbles_x16({self.as_vector(self.write(bits, block), bits.dtype)})"
        convert = spell.cast if isinstance(node, ex.Cast) else spell.bitcast
        return is_vector, convert(args[0], operands[0].dtype, node.dtype)

    # Indices

    def index(self, index: Index, block: Block, lane: str = "") -> str:
        """An index at the first lane, or at lane number `lane`."""

        def atom(x: ix.Atom) -> str:
            if isinstance(x, ix.Indirect):
                data = self.write(x.expr, block)
                return f"{data.text}[{lane}]" if data.is_vector else data.text
            if ix.is_symbol(x):
                return f"({x.name} + {lane})" if lane and x == block.lane else x.name
            a, b = (ix.render(operand, atom) for operand in ix.operands(x))
            if isinstance(x, ix.Min | ix.Max):
                return f"{type(x).__name__.lower()}_index({a}, {b})"
            divides = isinstance(x, ix.FloorDiv)
            if ix.proves_le(0, ix.operands(x)[0], self.extents):
                return f"({ix.parenthesize(a)} {'/' if divides else '%'} {ix.parenthesize(b)})"
            return f"floor_{'div' if divides else 'mod'}({a}, {b})"

        return ix.render(index, atom)

    def size(self, index: Index) -> str:
        """An index that reads no data, in a form that binds tightly."""
        return ix.parenthesize(self.index(index, Block()))

    def address(self, buffer: ex.Value, index: Index, block: Block) -> str:
        return f"&{buffer.name}[{self.index(index, block)}]"

    def lane_stride(self, index: Index, block: Block) -> Index | None:
        """How an index changes from lane to lane: 0 if it does not, and None if not by a constant."""
        if any(self.write(data, block).is_vector for data in ex.indirect_exprs([index])):
            return None
        terms = ix.linear(index)[0]
        if any(self._varies_by_lane(atom, block) for atom in terms if atom != block.lane):
            return None
        return terms.get(block.lane, 0)

    def _varies_by_lane(self, atom: ix.Atom, block: Block) -> bool:
        if isinstance(atom, ix.FloorDiv) and ix.operands(atom)[0] == block.lane:
            # Vectors start at multiples of their width, so each lies within one block of such a size.
            return ix.exact_div(ix.operands(atom)[1], self.width) is None
        return block.lane in ix.leaves(atom)

    def by_lanes(self, dtype: torch.dtype, block: Block, scalar: str) -> str:
        """A vector that is filled one lane at a time."""
        sign = "-" if dtype == torch.bool else ""
        is_full = block.on == f"ALL_x{self.width}"
        loop = f"UNROLL for (i64 l = 0; l < {self.width}; l++)" if is_full else f"EACH_LANE(l, {block.on})"
        return f"({{ {self.vector.type(dtype)} r = {{0}}; {loop} r[l] = {sign}{scalar}; r; }})"

    def _position(self, node: ex.IndexValue | ex.NonNegative, block: Block) -> tuple[bool, str]:
        stride, is_test = self.lane_stride(node.index, block), isinstance(node, ex.NonNegative)
        if stride is None or (is_test and not (type(stride) is int and abs(stride) < 1 << 24)):
            return True, self.by_lanes(node.dtype, block, f"({self.index(node.index, block, 'l')}{' >= 0' * is_test})")
        start = self.index(node.index, block)
        if is_test:
            # Vectors start at multiples of their width, so a boundary at such a multiple never falls inside one.
            boundary = ix.add(node.index, ix.mul(block.lane, -stride), int(stride < 0)) if stride else 0
            if stride == 0 or (abs(stride) == 1 and ix.exact_div(boundary, self.width) is not None):
                return False, f"{start} >= 0"
            return True, f"non_negative_x{self.width}({start}, {stride})"
        scalar = self.scalar.type(node.dtype)
        if stride == 0:
            return False, f"({scalar})({start})"
        lanes = self.vector.cast(f"lane_x{self.width}()", torch.int32, node.dtype)
        return True, f"{lanes} * ({scalar})({self.index(stride, block)}) + ({scalar})({start})"

    # Memory

    def locate(self, buffer: ex.Value, address: Index, block: Block) -> tuple[Index | None, str, str]:
        """An access's stride between lanes, its offset at the first lane, and its offset at lane `l`."""
        stride = self.lane_stride(address, block)
        first, each = "" if stride is None else self.index(address, block), self.index(address, block, "l")
        if buffer in self.kernel.scratch and self.kernel.columnar:
            # Each lane is a row here, and the rows' scratch arrays are interleaved.
            return (1 if stride == 0 else None), f"{self.width}*({first})", f"{self.width}*({each}) + l"
        return stride, first, each

    def prefetch(self, block: Block, pointer: str, for_writing: bool = False, loop: str = "", cache: int = 1) -> None:
        """`loop` is a heading under which to repeat it. `cache` is the level to fetch into."""
        hints = f"{int(for_writing)}" + f", {4 - cache}" * (cache > 1)
        block.lines += [f"{loop} __builtin_prefetch({pointer}, {hints});".lstrip()] * self.prefetches

    def _prefetch(self, buffer: ex.Value, address: Index, block: Block, for_writing: bool) -> None:
        if (further := self.ahead.get((buffer, address))) is not None:
            self.prefetch(block, self.address(buffer, further, block), for_writing)

    def _load(self, node: ex.Load, block: Block) -> tuple[bool, str]:
        name, dtype = node.value.name, node.dtype
        stride, first, each = self.locate(node.value, node.at[0], block)
        if stride == 0:
            return False, spelling.from_memory(dtype, f"{name}[{first}]")
        if stride == 1:
            self._prefetch(node.value, node.at[0], block, False)
            return True, f"load_{self.vector.in_memory(dtype)}(&{name}[{first}], {block.on})"
        by_lanes = self.by_lanes(dtype, block, spelling.from_memory(dtype, f"{name}[{each}]"))
        if stride in (2, 3, 4) and dtype == torch.float32:
            return True, f"load_every_f32x{self.width}(&{name}[{first}], {stride}, {block.on})"
        if stride == 2 and dtype == torch.bfloat16:
            evens, every = f"load_even_{self.vector.in_memory(dtype)}(&{name}[{first}])", f"ALL_x{self.width}"
            return True, evens if block.on == every else f"({block.on}) == {every} ? {evens} : {by_lanes}"
        if dtype.itemsize >= 4 and node.value in self.kernel.buffers and (offsets := self._offsets(node.at[0], block)):
            return True, f"gather_{self.vector.in_memory(dtype)}({name}, {offsets}, {block.on})"
        if node.value in self.kernel.buffers and not node.children and _steps(node.at[0], block.lane)[1] == 1:
            # No lane is more than one past its neighbour, so the ends tell whether all are, as within a padded row.
            first, last = self.index(node.at[0], block), self.index(node.at[0], block, str(self.width - 1))
            whole = f"load_{self.vector.in_memory(dtype)}(&{name}[{first}], {block.on})"
            return True, f"({last}) - ({first}) == {self.width - 1} ? {whole} : {by_lanes}"
        return True, by_lanes

    def _offsets(self, address: Index, block: Block) -> str | None:
        """An address as a vector, if it is read from data and what is left of it moves evenly across the lanes."""
        terms, rest = [], address
        for atom, factor in ix.linear(address)[0].items():
            if isinstance(atom, ix.Indirect) and (data := self.write(atom.expr, block)).is_vector:
                terms.append(data.text if factor == 1 else f"{data.text} * ({self.index(factor, block)})")
                rest = ix.sub(rest, ix.mul(atom, factor))
        if not terms or self.lane_stride(rest, block) is None:
            return None
        return " + ".join(terms if rest == 0 else [*terms, self.write(ex.index_value(rest), block).text])

    def lane_of(self, code: Code, dtype: torch.dtype) -> str:
        if not code.is_vector:
            return code.text
        return f"({code.text}[l] & 1)" if dtype == torch.bool else f"{code.text}[l]"

    def store(self, buffer: ex.Value, address: Index, code: Code, block: Block) -> None:
        name, dtype = buffer.name, buffer.dtype
        stride, first, each = self.locate(buffer, address, block)
        if stride == 1:
            self._prefetch(buffer, address, block, True)
            line = f"store_{self.vector.in_memory(dtype)}(&{name}[{first}], {self.as_vector(code, dtype)}, {block.on});"
        elif block.lane is None:
            line = f"{name}[{first}] = {spelling.to_memory(dtype, code.text)};"
        else:
            line = f"EACH_LANE(l, {block.on}) {name}[{each}] = {spelling.to_memory(dtype, self.lane_of(code, dtype))};"
        block.lines.append(line)

    def round_and_store(self, buffer: ex.Value, address: Index, value: ex.Expr, block: Block) -> bool:
        """Stores a vector that is rounded to bfloat16 in one step, if that is what the value is."""
        if not isinstance(value, ex.Cast) or value.dtype != torch.bfloat16 or value in block.known:
            return False
        stride, first, _ = self.locate(buffer, address, block)
        if stride == 1:
            self._prefetch(buffer, address, block, True)
            wide = self.as_vector(self.write(value.operand, block), torch.float32)
            block.lines.append(f"round_and_store_bf16x{self.width}(&{buffer.name}[{first}], {wide}, {block.on});")
        return stride == 1

    # Choices

    def when(self, condition: Code, block: Block, holds: bool = True) -> tuple[Block, str]:
        """The block for where a condition holds (or does not), and the test to close it with."""
        if not condition.is_vector:
            return block.child(conditional=True), f"if ({'' if holds else '!'}{condition.text})"
        on = self.fresh("on")
        block.lines.append(f"lanes {on} = {block.on} & {'' if holds else '~'}lanes_x{self.width}({condition.text});")
        return block.child(on=on, conditional=True), f"if ({on})"

    def _guarded(self, node: ex.Guarded, block: Block) -> Code:
        condition = self.write(node.condition, block)
        sides = []
        for side, holds in ((node.value, True), (node.otherwise, False)):
            if not any(isinstance(x, ex.Load | ex.Checked) for x in ex.walk([side])):
                sides.append(self.write(side, block))
                continue
            branch, test = self.when(condition, block, holds)
            inside = self.write(side, branch)
            sides.append(self.declare(block, node.dtype, inside.is_vector, "{0}"))
            branch.lines.append(f"{sides[-1].text} = {inside.text};")
            branch.close(test)
        parts = [(condition, torch.bool), *((side, node.dtype) for side in sides)]
        is_vector = any(code.is_vector for code, _ in parts)
        args = [self.as_vector(code, dtype) if is_vector else code.text for code, dtype in parts]
        if is_vector and not condition.is_vector:
            return self.declare(block, node.dtype, True, f"{condition.text} ? {args[1]} : {args[2]}")
        return self.declare(block, node.dtype, is_vector, self.spell(is_vector).op("where", node.dtype, args))
