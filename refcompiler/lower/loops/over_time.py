"""Writes a step of a loop's body for all iterations at once, outside the loop. This is loop distribution.

for t:  y[i0] = tanh(x[i0] + bias[i0])      ->      y[i0, i1] = tanh(x[i0, i1] + bias[i1])
for t:  y = x @ w                           ->      y = x.flatten(0, 1) @ w
for t:  total += x.T @ g                    ->      total = x.flatten(0, 1).T @ g.flatten(0, 1)
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import Array
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Shape
from refcompiler.ir.ops import compute_dtype
from refcompiler.lower.builder import Builder
from refcompiler.lower.contractions import OUT_MATMULS
from refcompiler.lower.loops.body import new_value


def is_product(step: pg.Step | None) -> bool:
    if not isinstance(step, pg.Extern) or step.op.path not in OUT_MATMULS or step.stays:
        return False
    *_, left, right = step.args
    is_valid = left.shape[-1] == right.shape[-2] and len({x.value.dtype for x in step.args}) == 1
    has_plain_scales = all(type(x := step.kwargs.get(name, 1)) in (int, float) and x for name in ("alpha", "beta"))
    return is_valid and has_plain_scales and left.value.dtype.is_floating_point and 0 not in (*left.shape, *right.shape)


def can_leave(step: pg.Step, b: Builder) -> bool:
    """A scatter cannot, and nor can the value that it overwrites."""
    return is_product(step) or (isinstance(step, pg.Map | pg.Folding) and step.writes[0] not in b.storage.values())


def _is_linear(node: ex.Expr, varying: Container[ex.Value]) -> bool:
    if isinstance(node, ex.Load):
        return node.value in varying and not node.children and node.dtype.is_floating_point
    is_sum = isinstance(node, ex.Op) and node.name in ("add", "sub", "neg")
    return (is_sum or isinstance(node, ex.Cast)) and all(_is_linear(x, varying) for x in node.operands)


def summed_products(
    value: ex.Value, writers: Mapping[ex.Value, pg.Step], varying: Container[ex.Value]
) -> list[pg.Step]:
    """The products of two changing matrices that a value adds up, so that its sum over time can be theirs."""
    step = writers.get(value)
    if isinstance(step, pg.Map) and _is_linear(step.body, varying):
        return [product for read in step.reads for product in summed_products(read, writers, varying)]
    if isinstance(step, pg.Extern) and is_product(step) and len(step.args) == 2:
        return [step] * all(x.value in varying for x in step.args)
    return []


class OverTime:
    def __init__(self, b: Builder, length: Index, arrays: Mapping[ex.Value, Array]) -> None:
        self.b, self.length = b, length
        self.arrays = dict(arrays)  # values of the body, with time as a first dimension
        self.writers: dict[ex.Value, pg.Step] = {}  # the steps that have left

    def typical(self, *sizes: Index) -> int:
        return ix.estimate(ix.mul(*sizes), self.b.sizes.hints)

    def of(self, x: Array) -> Array:
        """An array of the body, with that dimension."""
        shape = (self.length, *x.shape)

        def on_load(value: ex.Value, at: Shape) -> ex.Expr:
            if value not in self.arrays:
                return ex.Load(value, at)
            return self.arrays[value].reindex(shape, (ix.axis(0), *at)).expr

        return Array(shape, ex.Rewriter(ex.at_indices(ix.axes(x.rank, 1)), shape, on_load)(x.expr))

    def steps_through(self, load: ex.Load, shape: Shape) -> list[Index | None]:
        address = ix.flatten(load.at, self.b.strides[load.value], shape)
        return [ix.stride_of(address, axis) for axis in ix.axes(len(shape))]

    def new(self, like: ex.Value, sources: Sequence[Array] = (), dtype: object = None) -> ex.Value:
        """For a value of the body. Time lies among its dimensions where it does in the largest tensor that is read."""
        order = sorted(range(1, len(like.shape) + 1), key=lambda dim: -self.typical(self.b.strides[like][dim - 1]))
        moving = [(load, x.shape) for x in sources for load in ex.loads([x.expr]) if ix.axis(0) in load.symbols]
        place = 0
        if moving:
            strides = self.steps_through(*max(moving, key=lambda pair: self.typical(pair[0].value.numel)))
            speeds = [abs(self.typical(stride or 0)) for stride in strides]
            place = max((k + 1 for k, dim in enumerate(order) if speeds[dim] > speeds[0] > 0), default=0)
        shape = (self.length, *like.shape)
        layout = ix.dense_strides(shape, [*order[:place], 0, *order[place:]])
        return new_value(self.b, like.name, dtype or like.dtype, shape, like.device, layout)  # type: ignore[arg-type]

    def fill(self, origins: tuple[pg.Origin, ...], like: ex.Value, x: Array) -> None:
        self.b.steps.append(pg.Map(value := self.new(like, [x]), x.expr, origins=origins))
        self.arrays[like] = Array.of(value)

    def add(self, step: pg.Step) -> None:
        """All that it reads of the body must be here already."""
        self.writers |= dict.fromkeys(step.writes, step)
        if isinstance(step, pg.Map):
            self.fill(step.origins, step.output, self.of(Array(step.extents, step.body)))
        elif isinstance(step, pg.Folding):
            states = [self.of(Array(step.extents, x)) for x in step.body]
            outputs = tuple(self.new(value, states) for value in step.outputs)
            wider = replace(step, outputs=outputs, body=tuple(x.expr for x in states))
            self.b.steps.append(replace(wider, dim=wider.dim + 1) if isinstance(wider, pg.Scan) else wider)
            self.arrays |= zip(step.outputs, map(Array.of, outputs), strict=True)
        else:
            assert isinstance(step, pg.Extern)
            self._add_product(step)

    # Products

    def _add_product(self, call: pg.Extern) -> None:
        *start, left, right = map(Array.viewing, call.args)
        if left.rank == 2 and right.load.value not in self.arrays:
            product = self._rows_times(call, self.of(left), right)
        elif left.rank == 2 and left.load.value not in self.arrays:
            product = self._rows_times(call, self.of(right).permute([0, 2, 1]), left.permute([1, 0])).permute([0, 2, 1])
        else:
            left, right = (
                self.of(x).reshape((ix.mul(self.length, *x.shape[:-2]), *x.shape[-2:])) for x in (left, right)
            )
            product = self._product(call, left, right).reshape((self.length, *call.results.shape))
        total = product.widen() * call.kwargs.get("alpha", 1)
        for addend in start:
            total += self.of(addend.expand(call.results.shape)).widen() * call.kwargs.get("beta", 1)
        self.fill(call.origins, call.results, total.to(product.dtype))

    def _rows_times(self, call: pg.Extern, rows: Array, matrix: Array) -> Array:
        product = self._product(call, rows.reshape((ix.mul(*rows.shape[:2]), rows.shape[2])), matrix)
        return product.reshape((*rows.shape[:2], matrix.shape[1]))

    def _product(self, call: pg.Extern, left: Array, right: Array) -> Array:
        shape = (*left.shape[:-1], right.shape[-1])
        result = new_value(self.b, call.results.name, left.dtype, shape, call.results.device, ix.dense_strides(shape))
        op, operands = (
            pg.Operator(f"aten.{'b' * (left.rank > 2)}mm.out"),
            (self._matrix(call, x) for x in (left, right)),
        )
        self.b.steps.append(
            replace(call, op=op, args=tuple(operands), kwargs={"out": pg.Into(result)}, results=result, optional=True)
        )
        return Array.of(result)

    def _matrix(self, call: pg.Extern, x: Array) -> pg.Ref:
        """A view if the library can take it so, and otherwise a copy with the same dimension fastest."""
        strides = self.steps_through(x.load, x.shape)
        known = tuple(1 if size == 1 else stride for size, stride in zip(x.shape, strides, strict=True))
        if all(stride is not None and ix.proves_le(1, stride) for stride in known) and 1 in known[-2:]:
            return pg.Ref(x.load.value, x.shape, x.load.at, known)
        *batch, rows, columns = range(x.rank)
        layout = ix.dense_strides(x.shape, [*batch, columns, rows] if strides[-2] == 1 else None)
        copy = new_value(self.b, x.load.value.name, x.dtype, x.shape, x.load.value.device, layout)
        self.b.steps.append(pg.Map(copy, x.expr, origins=call.origins))
        return pg.Ref.whole(copy, layout)

    # Sums over time

    def total(self, value: ex.Value) -> Array:
        """In float32, if the value has half precision."""
        step = self.writers.get(value)
        if not summed_products(value, self.writers, self.arrays):
            terms = self.of(Array.of(value)).permute([*range(1, len(value.shape) + 1), 0]).widen()
            sums = new_value(self.b, value.name, terms.dtype, value.shape, value.device, self.b.strides[value])
            self.b.emit(pg.Reduce((sums,), Combiner("sum", (terms.dtype,)), (terms.expr,), (self.length,)))
            return Array.of(sums)
        if isinstance(step, pg.Map):
            return Array(value.shape, self._total_of(step.body, value.shape))
        assert isinstance(step, pg.Extern)
        left, right = (self.of(Array.viewing(x)) for x in step.args)
        *batch, rows, columns = range(1, left.rank)
        left, right = left.permute([*batch, rows, 0, columns]), right.permute([*batch, 0, rows, columns])
        depth = ix.mul(*left.shape[-2:])
        left, right = (
            left.reshape((*left.shape[:-2], depth)),
            right.reshape((*right.shape[:-3], depth, right.shape[-1])),
        )
        return self._product(step, left, right).widen()

    def _total_of(self, node: ex.Expr, shape: Shape) -> ex.Expr:
        if isinstance(node, ex.Load):
            return self.total(node.value).reindex(shape, node.at).expr
        terms = [self._total_of(x, shape) for x in node.operands]
        return ex.op(node.name, *terms) if isinstance(node, ex.Op) else ex.cast(terms[0], compute_dtype(node.dtype))
