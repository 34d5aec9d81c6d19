"""The passes that fit a Dot to a GPU's matrix units."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from refcompiler.backends.triton.expressions import HardwareExp2
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import kernel as kn
from refcompiler.ir.ops import FLOAT8S, HALVES
from refcompiler.ir.tile import nodes as tl
from refcompiler.ir.tile.builder import Builder


def operand_dtype(kernel: kn.Kernel, dot: kn.Dot) -> torch.dtype:
    """A half type if it holds both operands exactly, so that matrix units can take them as they are."""
    values: dict[ex.Expr | ex.Value, ex.Expr] = {s.var: s.value for s in kernel.statements if isinstance(s, kn.Let)}
    values |= {s.buffer: s.value for s in kernel.statements if isinstance(s, kn.Store) and s.buffer in kernel.scratch}

    def narrowest(x: ex.Expr) -> torch.dtype:
        x = ex.unwidened(x)
        source = values.get(x.value if isinstance(x, ex.Load) else x)
        return x.dtype if source is None else narrowest(source)

    kinds = set(map(narrowest, dot.operands)) - {torch.int8, torch.uint8, torch.bool, *FLOAT8S}
    return kinds.pop() if len(kinds) == 1 and kinds <= HALVES else torch.float32


def narrow_operands(function: tl.Function) -> tl.Function:
    """Gives each operand the dtype that the matrix units take, and zeros at the masked positions of the summed axis.

    s = dot of float32(q[..]), float32(k[..])     ->     s = dot of guarded(r_mask, q[..], 0), guarded(k_mask, k[..], 0)
    """
    kernel, lets = function.kernel, {s.var: s.value for s in tl.walk(function.body) if isinstance(s, tl.Let)}

    def operand(x: ex.Expr, dtype: torch.dtype, axis: tl.Axis) -> ex.Expr:
        if x in lets and ex.unwidened(lets[x]).dtype == dtype != x.dtype:
            x = lets[x]
        x, zero = ex.cast(x, dtype), ex.const(0, dtype)
        return ex.Guarded(axis.inside, x, zero) if isinstance(x, ex.Load) else ex.op("where", axis.inside, x, zero)

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            if isinstance(s, tl.Dot):
                dtype = operand_dtype(kernel, kernel.dots[s.source])
                s = replace(s, left=operand(s.left, dtype, s.axis), right=operand(s.right, dtype, s.twin))
            yield s

    return replace(function, body=tl.each_body(function.body, in_body)) if kernel.dots else function


class _Approximate(ex.Rewriter):
    def _rewrite(self, node: ex.Expr) -> ex.Expr:
        match node:
            case ex.Op("exp" | "exp2" as name, (x,)) if node.dtype == torch.float32:
                x, scale = self(x), math.log2(math.e) if name == "exp" else 1
                if isinstance(x, ex.Op) and x.name == "mul" and isinstance(x.args[1], ex.Const):
                    scale, x = scale * x.args[1].value, x.args[0]
                return HardwareExp2("exp2", (ex.op("mul", x, ex.const(scale, x.dtype)),))
        return super()._rewrite(node)


def approximate_exponentials(function: tl.Function) -> tl.Function:
    """Uses the hardware's exp2 in a loop whose products all take halves, and which stores nothing.

    Its error is a thousandth of the rounding to half precision that follows, and it is a quarter of the work.
    """
    dots = [s for s in tl.walk(function.body) if isinstance(s, tl.Dot)]
    if function.kernel.is_product or not dots or any(dot.left.dtype not in HALVES for dot in dots):
        return function

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            kinds = set(map(type, s.body)) if isinstance(s, tl.Loop) and not (s.parallel or s.axis.is_single) else set()
            yield s.rewritten(_Approximate()) if tl.Dot in kinds and tl.Store not in kinds else s

    return replace(function, body=tl.each_body(function.body, in_body))


@dataclass(frozen=True)
class Repeat(tl.Statement):
    """Spreads a value from a coarse axis over a fine one: each of its positions stands for `run` in a row."""

    var: tl.Tile
    value: ex.Expr
    coarse: tl.Axis
    fine: tl.Axis
    run: int

    @property
    def exprs(self) -> tuple[ex.Expr, ...]:
        return (self.value,)

    @cached_property
    def writes(self) -> frozenset[tl.Name]:
        return frozenset({self.var})


def load_runs_once(function: tl.Function, shortest_block: int) -> tl.Function:
    """Packed weights and their scales stay the same over runs of K. Each element is then loaded once, so that loads
    are wide enough to be pipelined, and is repeated in registers.

    sums = dot of .., q[..] * scale[k // 32]     ->     each = repeat scale[k32], 32 times
                                                        sums = dot of .., q[..] * each
    """
    kernel = function.kernel
    if not kernel.is_product or kernel.dots[0].starts_anywhere:
        return function
    b = Builder(function)

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        for s in body:
            if isinstance(s, tl.Dot):
                coarse, repeated = dict[int, tl.Axis](), dict[ex.Expr, ex.Expr]()
                for load in ex.loads([s.right]):
                    if not (found := _run_of(load, s.twin, shortest_block, b.extents)):
                        continue
                    run, address = found
                    if run not in coarse:
                        sizes = (ix.floordiv(size, run) for size in (s.twin.extent, s.twin.block))
                        coarse[run] = axis = b.axis(f"k{run}", *sizes)
                        yield tl.Block(axis, tl.Span(ix.floordiv(s.axis.first, run), axis.extent, axis.block))
                    once = ex.Load(load.value, (ix.substitute(address, {s.twin.symbol: coarse[run].symbol}),))
                    repeated[load] = var = b.tile("repeated", load.dtype, load.symbols)
                    yield Repeat(var, once, coarse[run], s.twin, run)
                s = s.rewritten(ex.Rewriter(known=repeated))
            yield s

    return b.finish(tl.each_body(function.body, in_body))


def _run_of(load: ex.Load, axis: tl.Axis, longest: int, extents: ix.Shape) -> tuple[int, ix.Index] | None:
    """The length of the runs over which a load stays the same, and its address if the axis counted those."""
    run, within, number = longest, ix.axis(len(extents)), ix.axis_number(axis.symbol) or 0
    while run > 1 and axis.symbol in load.symbols and not load.children:
        if (count := ix.exact_div(axis.extent, run)) is not None:
            cut = (*extents[:number], count, *extents[number + 1 :], run)
            address = ix.substitute(load.at[0], {axis.symbol: ix.add(ix.mul(axis.symbol, run), within)}, cut)
            if within not in ix.symbols(address) and ix.proves_within(address, load.value.numel, cut):
                return run, address
        run //= 2
    return None
