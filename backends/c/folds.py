"""Writes the state of reductions: accumulators within a row, and per-thread partial results across rows."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from refcompiler.backends.c import spelling
from refcompiler.backends.c.expressions import Block, Code, ExpressionWriter
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index
from refcompiler.ir.kernel import Accumulate

# A float sum moves into a second accumulator after this many terms, which keeps its error near that of a pairwise sum.
RUN_LENGTH = 128
_ELEMENT = ix.axis(0)
_FIRST_ROW = ix.size_symbol("first_row")


def drifts(combiner: Combiner) -> bool:
    return combiner.name == "sum" and combiner.dtypes[0].is_floating_point


def counts_upwards(state: Sequence[ex.Expr], axes: Sequence[ix.Symbol]) -> bool:
    """Whether the position in an arg-reduction's state grows from each iteration of some loops to the next."""
    position = state[-1]
    return isinstance(position, ex.IndexValue) and len(axes) == 1 and ix.stride_of(position.index, axes[0]) == 1


def combine(
    w: ExpressionWriter, combiner: Combiner, a: Sequence[Code], b: Sequence[Code], block: Block, in_order: bool = False
) -> list[Code]:
    variables = [
        [ex.Var(w.fresh("state"), dtype) for dtype in side] for side in (combiner.dtypes, combiner.element_dtypes)
    ]
    for var, code in zip(variables[0] + variables[1], [*a, *b], strict=True):
        block.known[var] = code._replace(block=block)
    return [w.write(expr, block) for expr in (combiner.extend if in_order else combiner.combine)(*variables)]


class Accumulator:
    """Variables that hold a running state: scalars, or `copies` vectors whose additions do not wait for each other."""

    def __init__(
        self, w: ExpressionWriter, combiner: Combiner, block: Block, is_vector: bool, copies: int = 1, terms: Index = 0
    ) -> None:
        self.w, self.combiner, self.is_vector, self.copies = w, combiner, is_vector, copies
        self.identity = [w.write(value, block) for value in combiner.identity]
        self.names = [w.fresh("acc") for _ in combiner.dtypes]
        self.has_total = drifts(combiner) and not ix.proves_le(terms, 2 * RUN_LENGTH * copies)
        for name, dtype, start in zip(self.names, combiner.dtypes, self.identity, strict=True):
            text = ", ".join([w.as_vector(start, dtype) if is_vector else start.text] * copies)
            block.lines.append(f"{w.spell(is_vector).type(dtype)} {name}[{copies}] = {{{text}}};")
            if self.has_total:
                block.lines.append(f"{w.spell(is_vector).type(dtype)} {name}_total = {{0}}; i32 {name}_terms = 0;")

    def state(self, copy: str | int = 0) -> list[Code]:
        return [Code(f"{name}[{copy}]", self.is_vector, None) for name in self.names]

    def _assign(self, copy: str | int, codes: Sequence[Code], block: Block) -> None:
        w, state, texts = self.w, self.state(copy), []
        for old, new, dtype in zip(state, codes, self.combiner.dtypes, strict=True):
            # A recurrence may hand one part of its state to another, which must get it as it was.
            if new.text != old.text and any(new.text == other.text for other in state):
                new = w.declare(block, dtype, self.is_vector, new.text)
            texts.append(f"{old.text} = {w.as_vector(new, dtype) if self.is_vector else new.text};")
        block.lines += texts

    def add(
        self, codes: Sequence[Code], block: Block, copy: str = "0", idle_lanes: bool = False, in_order: bool = False
    ) -> None:
        w = self.w
        if idle_lanes:
            mask = f"mask_x{w.width}({block.on})"
            texts = [
                w.vector.op("where", dtype, [mask, w.as_vector(code, dtype), w.as_vector(idle, dtype)])
                for dtype, code, idle in zip(self.combiner.dtypes, codes, self.identity, strict=True)
            ]
            codes = [
                w.declare(block, dtype, True, text) for dtype, text in zip(self.combiner.dtypes, texts, strict=True)
            ]
        self._assign(copy, combine(w, self.combiner, self.state(copy), codes, block, in_order), block)

    def after_iteration(self, block: Block) -> None:
        if self.has_total:
            (name,) = self.names
            moves = " ".join(
                f"{name}_total += {name}[{k}]; {name}[{k}] = (__typeof__({name}_total)){{0}};"
                for k in range(self.copies)
            )
            block.lines.append(f"if (++{name}_terms == {RUN_LENGTH}) {{ {moves} {name}_terms = 0; }}")

    def result(self, block: Block, across_lanes: bool) -> list[Code]:
        w, dtypes = self.w, self.combiner.dtypes
        for copy in range(1, self.copies):
            self._assign(0, combine(w, self.combiner, self.state(), self.state(copy), block), block)
        if self.has_total:
            block.lines.append(f"{self.names[0]}[0] += {self.names[0]}_total;")
        if not across_lanes:
            return self.state()
        halving = block.child(conditional=True)
        others = [
            w.declare(halving, dtype, True, f"swap_{w.vector.type(dtype)}({code.text}, distance)")
            for dtype, code in zip(dtypes, self.state(), strict=True)
        ]
        self._assign(0, combine(w, self.combiner, self.state(), others, halving), halving)
        halving.close(f"UNROLL for (int distance = {w.width // 2}; distance; distance /= 2)")
        return [
            Code(w.lane_of(code, dtype).replace("[l]", "[0]"), False, None)
            for dtype, code in zip(dtypes, self.state(), strict=True)
        ]


class Partials:
    """One thread's share of a reduction across rows: arrays shaped like the results, in the thread's own memory."""

    def __init__(self, w: ExpressionWriter, statement: Accumulate) -> None:
        self.w, self.statement, self.combiner = w, statement, statement.combiner
        # Where each lane is a row, each has results of its own, and those of one element lie side by side.
        self.lanes = w.width if w.kernel.columnar and any(phase.inner for phase in w.kernel.phases) else 1
        self.recent = [self._like(buffer, "recent") for buffer in statement.buffers]
        self.totals = (
            [self._like(buffer, "total") for buffer in statement.buffers] if drifts(self.combiner) else self.recent
        )
        self.arrays = list(dict.fromkeys(self.recent + self.totals))

    def _like(self, buffer: ex.Value, role: str) -> ex.Value:
        return ex.Value(f"{buffer.name}_{role}", buffer.dtype, (ix.mul(buffer.shape[0], self.lanes),), buffer.device)

    def _read(self, arrays: Sequence[ex.Value], address: Index, block: Block) -> list[Code]:
        return [self.w.write(ex.Load(array, (address,)), block) for array in arrays]

    def add(self, arrays: Sequence[ex.Value], address: Index, codes: Sequence[Code], block: Block) -> None:
        inside = block.child(conditional=True)
        if self.lanes > 1 and block.lane is not None:
            address = ix.add(ix.mul(address, self.lanes), ix.sub(block.lane, _FIRST_ROW))
            inside.lines.append(f"i64 {_FIRST_ROW} = {block.lane};")
        sums = combine(self.w, self.combiner, self._read(arrays, address, inside), codes, inside)
        for array, code in zip(arrays, sums, strict=True):
            self.w.store(array, address, code, inside)
        inside.close("")

    @contextlib.contextmanager
    def _each_element(self, array: ex.Value, block: Block) -> Iterator[Block]:
        w, size = self.w, self.w.index(array.shape[0], block)
        loop = block.child([_ELEMENT], _ELEMENT, "on", conditional=True)
        loop.lines.append(f"lanes on = first_x{w.width}({size} - {_ELEMENT});")
        yield loop
        loop.close(f"for (i64 {_ELEMENT} = 0; {_ELEMENT} < {size}; {_ELEMENT} += {w.width})")

    def clear(self, arrays: Sequence[ex.Value], block: Block) -> None:
        with self._each_element(arrays[0], block) as loop:
            for array, identity in zip(arrays, itertools.cycle(self.combiner.identity)):
                self.w.store(array, _ELEMENT, self.w.write(identity, loop), loop)

    def flush(self, block: Block) -> None:
        """Moves the recent sums into the totals. What the addition rounds off stays behind, for the next time."""
        if self.totals is self.recent:
            return
        total, recent = (ex.Load(arrays[0], (_ELEMENT,)) for arrays in (self.totals, self.recent))
        moved = ex.op("add", total, recent)
        lost = ex.op("sub", recent, ex.op("sub", moved, total))
        is_finite = ex.op("lt", ex.op("abs", lost), ex.const(math.inf, lost.dtype))
        with self._each_element(self.recent[0], block) as loop:
            codes = [self.w.write(e, loop) for e in (moved, ex.op("where", is_finite, lost, *self.combiner.identity))]
            for load, code in zip((total, recent), codes, strict=True):
                self.w.store(load.value, _ELEMENT, code, loop)

    def deliver(self, block: Block) -> None:
        """Combines this thread's totals into the results."""
        if self.lanes > 1:
            loop, size = block.child([_ELEMENT], conditional=True), self.w.index(self.recent[0].shape[0], block)
            self.add(
                self.statement.buffers, ix.floordiv(_ELEMENT, self.lanes), self._read(self.totals, _ELEMENT, loop), loop
            )
            return loop.close(f"for (i64 {_ELEMENT} = 0; {_ELEMENT} < {size}; {_ELEMENT}++)")
        with self._each_element(self.recent[0], block) as loop:
            self.add(self.statement.buffers, _ELEMENT, self._read(self.totals, _ELEMENT, loop), loop)


def pointer_to(array: ex.Value, qualifier: str = "") -> str:
    return f"{qualifier}{spelling.memory_type(array.dtype)} *restrict {array.name}"
