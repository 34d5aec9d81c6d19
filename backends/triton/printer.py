"""Prints the tile IR as a Triton function, with one case for each kind of statement.

An axis becomes a *lane*: a variable that holds `start + tl.arange(0, BLOCK)`, along one dimension of the program's
blocks. Triton's blocks are powers of two, so an axis that is held in a block of 768 is printed as three *pieces* of
256, and each statement along it once for each.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from refcompiler.backends.triton import scatter, spelling
from refcompiler.backends.triton.expressions import ALWAYS, Body, Code, ExpressionWriter, Lane, call, define, lanes_of
from refcompiler.backends.triton.matrices import Repeat
from refcompiler.backends.triton.passes import Barrier
from refcompiler.backends.triton.spec import FLOAT8, INT32_REACH, Entry, Size
from refcompiler.backends.triton.target import WORD_DTYPES, Target
from refcompiler.backends.triton.tiling import GpuConfig
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Symbol
from refcompiler.ir.ops import dtype_name
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.config import tuned

PROGRAM = "tl.program_id(0).to(INDEX)"


def size_of(index: Index) -> Size:
    return index if type(index) is int else ix.render(index)


def _nest(loop: tl.Loop) -> list[tl.Loop]:
    """A parallel loop and those within it."""
    return [s for s in tl.walk([loop]) if isinstance(s, tl.Loop) and s.parallel]


class _Piece(Mapping[ex.Expr | Symbol, Code]):
    """The code of each name in scope, for one piece of a held axis."""

    def __init__(self, bound: Mapping[ex.Expr | Symbol, Sequence[Code]], number: int) -> None:
        self._bound, self._number = bound, number

    def __getitem__(self, name: ex.Expr | Symbol) -> Code:
        pieces = self._bound[name]
        return pieces[self._number % len(pieces)]

    def __contains__(self, name: object) -> bool:
        return name in self._bound

    def __iter__(self) -> Iterator[ex.Expr | Symbol]:
        return iter(self._bound)

    def __len__(self) -> int:
        return len(self._bound)


class Printer:
    """`arguments` has the code of each float argument."""

    def __init__(
        self, function: tl.Function, target: Target, parameters: Sequence[str], arguments: Mapping[ex.Expr, Code]
    ) -> None:
        assert isinstance(function.config, GpuConfig)
        self.function, self.kernel, self.config, self.parameters = (
            function,
            function.kernel,
            function.config,
            parameters,
        )
        self.dimensions = self._dimensions()
        self.body = Body(parameters, max(self.dimensions.values()) + 1, target)
        self.twins = {s.axis: s.twin for s in tl.walk(function.body) if isinstance(s, tl.Dot)}
        self.bound: dict[ex.Expr | Symbol, Sequence[Code]] = {name: [code] for name, code in arguments.items()}
        self.numbers: dict[tl.Axis, str] = {}  # of the block that this program has, along each parallel axis
        self._writers: dict[int, ExpressionWriter] = {}

    def print(self, name: str) -> tuple[str, Entry]:
        """The function's text, and how to launch it."""
        nests = [_nest(s) for s in self.function.body if isinstance(s, tl.Loop)]
        if self.kernel.is_horizontal:
            self._side_by_side(nests)
        else:
            self._number_blocks(nests[0], PROGRAM)
            self.statements(self.function.body)
        entry = self._entry(name, nests)
        constants = [f"{constant}: tl.constexpr" for constant in [*entry.blocks, "INDEX", *[FLOAT8] * entry.float8]]
        return define(name, [*self.parameters, *constants], self.body.lines), entry

    # The grid

    def _entry(self, name: str, nests: list[list[tl.Loop]]) -> Entry:
        kernel, grid, copies = self.kernel, dict[str, Size](), 1
        for axis in (loop.axis for loop in nests[0]):
            if (block := f"{axis.name.upper()}BLOCK") in self.config.sizes and axis.name != "r":
                grid[block] = size_of(axis.extent)
            else:
                copies = ix.mul(copies, ix.ceildiv(axis.extent, axis.block))
        loops: dict[str, Size] = {}
        serial = [s.axis for s in tl.walk(self.function.body) if isinstance(s, tl.Loop) and not s.parallel]
        for block in (block for block in self.config.sizes if block not in grid):
            extents = (axis.extent for axis in serial if axis.block == tuned(block))
            longest = max(extents, key=lambda extent: ix.estimate(extent, kernel.hints), default=0)
            loops[block] = size_of(ix.ceildiv(longest, kernel.splits) if block == "XBLOCK" else longest)
        held = max((x.block for x in self.config.inner.values() if x.held and x.block and not kernel.dots), default=1)
        entry = Entry(
            name, grid, loops, held, self.config.candidates, size_of(copies), float8=self.body.converts_float8
        )
        # What a chain computes from a block's first position holds for the whole block only up to the largest size.
        named = set().union(*(s.reads for s in tl.walk(self.function.body) if not isinstance(s, tl.Compound)))
        blocks = (str(axis.block) for axis in self.function.axes if axis.first in named and not kernel.is_product)
        entry = replace(entry, largest={block: self.config.largest(block) for block in blocks})
        if not kernel.is_horizontal:
            return entry
        parts = [nest[0].axis.extent for nest in nests]
        return replace(entry, grid={"XBLOCK": size_of(ix.add(*parts))}, parts=tuple(map(size_of, parts)))

    def _count(self, axis: tl.Axis) -> str:
        extent, block = self._size(axis.extent), ix.render(axis.block)
        if type(axis.block) is int:
            return self._size(ix.ceildiv(axis.extent, axis.block))
        return f"({extent} + {block} - 1) // {block}"

    def _number_blocks(self, nest: list[tl.Loop], program: str) -> None:
        """The grid has one dimension. The number of a program counts the blocks of the innermost loop fastest."""
        for loop in nest[:0:-1]:
            count = self.body.assign(self._count(loop.axis), stem="tiles").text
            self.numbers[loop.axis], program = f"{program} % {count}", f"{program} // {count}"
        self.numbers[nest[0].axis] = program

    def _side_by_side(self, nests: list[list[tl.Loop]]) -> None:
        """Under horizontal fusion, each loop has a range of the programs to itself."""
        program, end = self.body.assign(PROGRAM, stem="program").text, "0"
        for nest in nests:
            first, end = end, self.body.assign(f"{end} + {self._count(nest[0].axis)}", stem="end").text
            with self._scope(f"if ({program} >= {first}) & ({program} < {end}):"):
                self._number_blocks(nest, f"({program} - {first})")
                self.statements(nest[:1])

    # Lanes

    def _dimensions(self) -> dict[str, int]:
        """The dimension of a block along which a lane lies, by the first letter of its name."""
        found = {part.name: k for k, part in enumerate(part for part in self.config.grid if part.block)}
        if any(blocking.block is not None for blocking in self.config.inner.values()):
            found |= {"k": 0, "r": 1}
        return found

    def _size(self, extent: Index) -> str:
        if type(extent) is int and extent >= INT32_REACH:
            return f"tl.full([], {extent}, INDEX)"  # a bare number might be read as unsigned
        return self.writer().index(extent).text

    def _stop_of(self, axis: tl.Axis, span: tl.Span) -> Index | None:
        """What a lane's mask compares with. It is None if the lane needs none."""
        if span.alignment != axis.block:
            return span.stop
        if self.kernel.dots:  # with no mask at all, the loads of an operand are simplest to pipeline
            sizes = ({tuned(name): size for name, size in each.items()} for each in self.config.candidates)
            if ix.exact_div(axis.extent, max(ix.substitute(axis.block, each) for each in sizes)) is not None:
                return None
        return None if axis.extent == 1 else axis.extent

    def _new_lanes(self, axis: tl.Axis, span: tl.Span) -> list[Lane]:
        """Brings them into scope, one for each piece. They are yet to be given their values."""
        stop, fresh = self._stop_of(axis, span), self.body.fresh
        if axis.is_single:
            lanes = [Lane(fresh(axis.name), None, "1", None)]
        elif type(axis.block) is int:
            size, lanes = axis.block & -axis.block, []
            for end in range(size, axis.block + 1, size):
                is_whole = stop is None or (end <= stop if stop <= axis.block else stop % axis.block == 0)
                name = fresh(axis.name)
                lanes.append(
                    Lane(name, self.dimensions[name[0]], str(size), None if is_whole else fresh(f"{name}_mask"))
                )
        else:
            name = fresh(axis.name)
            mask = None if stop is None else fresh(f"{name}_mask")
            lanes = [Lane(name, self.dimensions[name[0]], ix.render(axis.block), mask)]
        self._bind_lanes(axis, lanes)
        return lanes

    def _bind_lanes(self, axis: tl.Axis, lanes: Sequence[Lane]) -> None:
        self.bound[axis.symbol] = [Code(lane.name, frozenset({lane})) for lane in lanes]
        self.bound[axis.inside] = [Code(lane.mask, frozenset({lane})) if lane.mask else ALWAYS for lane in lanes]
        self._writers.clear()

    def _define(self, axis: tl.Axis, span: tl.Span, lanes: Sequence[Lane], start: str) -> None:
        body, role, stop = self.body, axis.name[0], self._stop_of(axis, span)
        self.bound[axis.first] = [Code(ix.parenthesize(start))]
        if axis.is_single:
            return body.write(f"{lanes[0].name} = {start}")
        for number, lane in enumerate(lanes):
            steps = f"tl.arange(0, {lane.block})"
            if width := self.config.widths.get(role):
                # Triton makes no vector wider than the alignment that it is told of.
                steps = f"tl.multiple_of({steps}, {width})"
            steps += ("" if body.rank == 1 else ["[:, None]", "[None, :]"][lane.dimension or 0]) + ".to(INDEX)"
            if role == "y" and self.config.sizes["YBLOCK"] == 1:
                # What depends on one row alone is then a scalar, and not a block that each element has a copy of.
                steps = f"({steps} if YBLOCK > 1 else 0)"
            first = str(number * int(lane.block)) if number else start
            body.write(f"{lane.name} = {steps if first == '0' else f'{first} + {steps}'}")
            if lane.mask:
                test = f"{lane.name} < {self._size(stop)}"
                # Where the blocks divide the extent, the mask is a constant and costs nothing.
                if (
                    stop == axis.extent
                    and type(stop) is int
                    and stop % self.config.sizes.get(lane.block, stop + 1) == 0
                ):
                    test = f"({test}) | ({stop} % {lane.block} == 0)"
                body.write(f"{lane.mask} = {test}")
        if twin := self.twins.get(axis):
            self._define(twin, span, self._new_lanes(twin, span), start)

    def _lanes(self, symbols: Iterable[Symbol], piece: int = 0) -> frozenset[Lane]:
        return lanes_of(_Piece(self.bound, piece)[symbol] for symbol in symbols)

    # Scopes

    def writer(self, piece: int = 0) -> ExpressionWriter:
        if piece not in self._writers:
            self._writers[piece] = ExpressionWriter(self.body, _Piece(self.bound, piece), self.function.extents)
        return self._writers[piece]

    def _pieces(self, names: Iterable[tl.Name]) -> range:
        return range(max((len(self.bound.get(name, ())) for name in names if ix.is_symbol(name)), default=1) or 1)

    @contextlib.contextmanager
    def _scope(self, header: str) -> Iterator[None]:
        self._writers.clear()
        with self.body.scope(header):
            yield
        self._writers.clear()

    # Statements

    def statements(self, body: Iterable[tl.Statement]) -> None:
        for s in body:
            self._statement(s)

    def _statement(self, s: tl.Statement) -> None:
        match s:
            case tl.Block(axis, span):
                self._define(axis, span, self._new_lanes(axis, span), self._size(span.start))
            case tl.Let(var, value):
                self.bound[var] = [self.writer(k).value(value, name=var.name) for k in self._pieces(var.axes)]
            case tl.Store(buffer, address, value):
                for piece in self._pieces(ix.symbols(address)):
                    code = self.writer(piece).value(value)
                    pointer, mask = self.writer(piece).access(buffer, address, (), code.lanes)
                    self.body.write(call("tl.store", pointer, code, mask))
                self._forget(buffer)
            case tl.Update():
                scatter.write_update(self.body, self.writer(), s, self._lanes(s.axes))
                self._forget(s.buffer)
            case tl.Reduce():
                self._reduce(s)
            case tl.Dot():
                self._dot(s)
            case tl.If(condition, body):
                with self._scope(f"if {self.writer().value(condition).text}:"):
                    self.statements(body)
            case tl.Loop(axis, span, body, parallel=True):
                start = self.numbers[axis] + ("" if axis.is_single else f" * {ix.render(axis.block)}")
                self._define(axis, span, self._new_lanes(axis, span), start)
                self.statements(body)
            case tl.Loop():
                self._loop(s)
            case Repeat():
                self._repeat(s)
            case Barrier():
                self.body.write("tl.debug_barrier()")
            case _:
                raise TypeError(f"a Triton kernel cannot hold a {type(s).__name__}")

    def _forget(self, buffer: ex.Value) -> None:
        if buffer in self.kernel.read:
            self.body.forget_loads(buffer)
            self._writers.clear()

    def _loop(self, loop: tl.Loop) -> None:
        body, axis = self.body, loop.axis
        start, stop, step = self._size(loop.span.start), self._size(loop.span.stop), ix.render(axis.block)
        lanes = self._new_lanes(axis, loop.span)
        carried = [(carry, piece) for carry in loop.carries for piece in self._pieces(carry.var.axes)]
        variables = [Code(body.fresh(carry.var.name), self._lanes(carry.var.axes, piece)) for carry, piece in carried]

        def values(part: str) -> list[str]:
            codes = (self.writer(piece).value(getattr(carry, part)) for carry, piece in carried)
            return [body.broadcast(code, like.lanes).text for code, like in zip(codes, variables, strict=True)]

        def bind_carries() -> None:
            for each in loop.carries:
                self.bound[each.var] = [x for x, (carry, _) in zip(variables, carried, strict=True) if carry is each]

        for variable, initial in zip(variables, values("initial"), strict=True):
            body.write(f"{variable.text} = {initial}")
        bind_carries()
        counter, going = body.fresh("start"), body.fresh("going")
        if loop.until is not None:
            body.write(f"{counter} = tl.cast({start}, INDEX)")
            body.write(f"{going} = {counter} < {stop}")
        steps = f"range({start}, {stop}{'' if axis.is_single else f', {step}'})"
        with self._scope(f"for {counter} in {steps}:" if loop.until is None else f"while {going}:"):
            self._define(axis, loop.span, lanes, f"{counter}.to(INDEX)" if axis.is_single else counter)
            self.statements(loop.body)
            new = values("next")
            if loop.until is not None:
                body.write(f"{counter} += {step}")
                body.write(f"{going} = ({counter} < {stop}) & ~{self.writer().value(loop.until).text}")
            if variables:
                body.write(f"{', '.join(variable.text for variable in variables)} = {', '.join(new)}")
        # What is carried for each position of a block has no masked ones.
        self._bind_lanes(axis, [whole := replace(lanes[0], mask=None)])
        variables = [x._replace(lanes=x.lanes - {*lanes} | {whole}) if lanes[0] in x.lanes else x for x in variables]
        bind_carries()

    # Reductions

    def _combining(self, combiner: Combiner) -> str:
        """The name of a function that combines two states."""
        name = "_".join(["combine", combiner.name, *map(dtype_name, combiner.dtypes)])
        a, b = ([ex.Var(f"{side}{k}", dtype) for k, dtype in enumerate(combiner.dtypes)] for side in "ab")
        self.body.define_function(name, a + b, combiner.combine(a, b))
        return name

    def _padded(self, s: tl.Reduce, piece: int) -> list[Code]:
        """The state as whole blocks, with the identity at the masked positions."""
        lanes = self._lanes({*s.vars[0].axes, s.axis.symbol}, piece)
        state = (ex.op("where", s.axis.inside, x, idle) for x, idle in zip(s.state, s.combiner.identity, strict=True))
        return [self.body.assign(*self.body.broadcast(self.writer(piece).value(x), lanes)) for x in state]

    def _reduce(self, s: tl.Reduce) -> None:
        """Pieces of the axis that it reduces are combined first. Those of an axis that it keeps stay apart."""
        if len(kept := self._pieces(s.vars[0].axes)) > 1:
            results = [self._reduced(s, self._padded(s, piece), piece) for piece in kept]
        else:
            states = (self._padded(s, piece) for piece in self._pieces(s.reads))
            results = [self._reduced(s, functools.reduce(functools.partial(self._combined, s.combiner), states))]
        self.bound.update(zip(s.vars, zip(*results, strict=True), strict=True))

    def _combined(self, combiner: Combiner, a: list[Code], b: list[Code]) -> list[Code]:
        if combiner.op:
            text = spelling.operation(combiner.op, combiner.dtypes[0], [a[0].text, b[0].text], self.body.target)
        else:
            text = call(self._combining(combiner), *a, *b)
        names = [self.body.fresh() for _ in a]
        self.body.write(f"{', '.join(names)} = {text}")
        return list(map(Code, names))

    def _reduced(self, s: tl.Reduce, state: list[Code], piece: int = 0) -> list[Code]:
        combiner, (lane,), names = s.combiner, self._lanes([s.axis.symbol]), [self.body.fresh(x.name) for x in s.vars]
        packed, dimension = state[0].text if len(state) == 1 else call("", *state), str(lane.dimension)
        if s.running:
            text = call("tl.associative_scan", packed, dimension, self._combining(combiner))
        elif combiner.name == "sum" and combiner.dtypes[0] in WORD_DTYPES:
            text = call("tl.sum", packed, dimension, "keep_dims=True")
        else:  # tl.max would drop NaN, and tl.sum would widen a narrow integer
            text = call("tl.reduce", packed, dimension, self._combining(combiner), "keep_dims=True")
        self.body.write(f"{', '.join(names)} = {text}")
        return [
            Code(name, self._lanes(var.axes, piece)) if var.axes else self._as_scalar(name, var)
            for var, name in zip(s.vars, names, strict=True)
        ]

    def _as_scalar(self, block: str, var: tl.Tile) -> Code:
        """A loop's bounds cannot be blocks, even of one element."""
        if var.dtype == torch.bool:
            return self.body.assign(f"tl.sum(tl.sum({block}.to(tl.int32), 1), 0) != 0", stem=var.name)
        return self.body.assign(f"tl.sum(tl.sum({block}, 1), 0)", stem=var.name)

    # Matrix products

    def _whole(self, x: ex.Expr, *axes: tl.Axis) -> Code:
        lanes = self._lanes(axis.symbol for axis in axes)
        return self.body.assign(*self.body.broadcast(self.writer().value(x), lanes))

    def _dot(self, s: tl.Dot) -> None:
        """Its operands have zeros at the masked positions: see `matrices.narrow_operands`."""
        left, right = self._whole(s.left, s.rows, s.axis), self._whole(s.right, s.twin, s.columns)
        addend = None if s.addend is None else self._whole(s.addend, s.rows, s.columns)
        # Three products of rounded parts are as accurate as one in float32, and matrix units can do them.
        precision = "tf32" if s.tf32 else self.body.target.exact_products
        if s.left.dtype != torch.float32:
            text = call("tl.dot", left, right, addend)
        elif precision == "parts":
            text = call(self.body.helper("dot_in_parts"), left, right, addend)
        else:
            text = call("tl.dot", left, right, addend, f'input_precision="{precision}"')
        self.bound[s.var] = [self.body.assign(text, self._lanes(s.var.axes), s.var.name)]

    def _repeat(self, s: Repeat) -> None:
        code, (coarse,), (fine,) = self.writer().value(s.value), *(self._lanes([x.symbol]) for x in (s.coarse, s.fine))
        width = next((lane.block for lane in code.lanes if lane.dimension == 1), "1")
        spread = f"tl.broadcast_to({code.text}[:, None, :], [{coarse.block}, {s.run}, {width}])"
        text = f"tl.reshape({spread}, [{fine.block}, {width}])"
        self.bound[s.var] = [self.body.assign(text, code.lanes - {coarse} | {fine}, s.var.name)]
