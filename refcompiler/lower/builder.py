"""The builder: collects a program's steps, and tells a lowering what was traced for the op at hand."""

from __future__ import annotations

import contextlib
import keyword
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from refcompiler.backends.device import Device
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.ir.array import (
    ALWAYS,
    Array,
    ShapeError,
    apply,
    broadcast_shapes,
    checked,
    index_array,
    may_be_equal,
    sqrt,
    where,
)
from refcompiler.ir.combiner import Combiner
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.lower.registry import Unsupported
from refcompiler.lower.sizes import Sizes
from refcompiler.options import Options

# Names end up in a Python module, beside those that its printer uses.
_RESERVED = re.compile(
    r"i\d+|(kernel\d+|op_|run_|empty_).*|torch|math|operator|host|args|constants|fault|view|int|float|complex|min|max|abs|round"
)
_FOLDS = ("sum", "prod", "max", "min", "logsumexp")


def _one_of(names: Sequence[str], name: str) -> str:
    if name not in names:
        raise ValueError(f"{name!r} is not one of {', '.join(names)}")
    return name


class Parts(NamedTuple):
    """A complex value as real arrays."""

    real: Array
    imag: Array
    both: Array | None  # its own memory, with a last dimension of 2
    steps: int  # how many steps it took to get there


class Builder:
    # About the op being lowered:
    origin: pg.Origin
    given: list[torch.Tensor]  # its operands as fake tensors
    traced: list[Any]  # its results, likewise
    used: Collection[object]  # which of several results the graph uses
    device: torch.device
    target: Device  # what runs its kernels
    updates_input: bool  # whether its result goes back into the input that it is a changed copy of

    def __init__(self, options: Options, name: str = "") -> None:
        self.options, self.name = options, name
        self.steps: list[pg.Step] = []
        self.strides: dict[ex.Value, Shape] = {}
        self.storage: dict[ex.Value, ex.Value] = {}
        self.constants: dict[str, Any] = {}
        self.sizes = Sizes(self.emit, self.fresh_name)
        self.origin = pg.Origin("input", "input")
        self.seeds: dict[torch.device, Array] = {}
        self.draws = 0
        self.numbers: dict[tuple[Index, bool], Symbol] = {}  # those that the host computes, as an int or a float
        self.first_bases: dict[Any, Any] = {}  # for a node that writes a part, the node that its run started from
        self.parts: dict[ex.Value, Parts] = {}
        self._names: dict[str, int] = {}

    @property
    def shape(self) -> Shape:
        """The shape of the op's first result."""
        return self.sizes.shape(self.traced[0].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.traced[0].dtype

    @property
    def result_strides(self) -> Shape:
        return self.sizes.shape(self.traced[0].stride())

    @property
    def wide_dtype(self) -> torch.dtype:
        """What eager accumulates long float32 sums in, where it matters."""
        wide = self.target.eager.wide_accumulation and torch.float64 in self.target.capabilities.dtypes
        return torch.float64 if wide else torch.float32

    def rsqrt(self, x: Array) -> Array:
        return apply("rsqrt", x) if self.target.eager.has_rsqrt else 1 / sqrt(x)

    def fresh_name(self, stem: str) -> str:
        """No name has two underscores in a row, which leaves those to `Value.derived`."""
        stem = re.sub("__+", "_", stem).rstrip("_") or "value"
        name = stem = f"my_{stem}" if keyword.iskeyword(stem) or _RESERVED.fullmatch(stem) else stem
        while name in self._names:
            self._names[stem] = self._names.get(stem, 0) + 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 0
        return name

    def emit(self, step: pg.Step) -> None:
        self.steps.append(replace(step, origins=(self.origin,)))

    def take_back(self, mark: int) -> None:
        """Drops the steps from that position on. Sizes named on the way stay known, so their definitions stay."""
        self.steps[mark:] = [step for step in self.steps[mark:] if isinstance(step, pg.Bind)]
        self.seeds = {device: seed for device, seed in self.seeds.items() if self._defines(seed)}
        self.parts = {value: parts for value, parts in self.parts.items() if parts.steps <= mark}

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[pg.Step]]:
        """Collects the steps of a loop's body apart. Nothing that they compute is at hand after the loop."""
        outer = self.steps, self.seeds, self.numbers, self.parts
        # A seed from outside would give every iteration the same draws.
        self.steps, self.seeds, self.numbers, self.parts = [], {}, dict(self.numbers), {}
        try:
            with self.sizes.forgetting():
                yield self.steps
        finally:
            self.steps, self.seeds, self.numbers, self.parts = outer

    def _defines(self, x: Array) -> bool:
        return any(load.value in step.writes for load in ex.loads([x.expr]) for step in self.steps)

    def new_value(self, dtype: torch.dtype, shape: Shape, strides: Shape | None = None) -> ex.Value:
        value = ex.Value(self.fresh_name(self.origin.node), dtype, shape, self.device)
        self.strides[value] = ix.dense_strides(shape) if strides is None else strides
        return value

    def store(self, x: Array, strides: Shape | None = None) -> Array:
        """Gives an array a step of its own, so that the scheduler may compute it once for several readers."""
        value = self.new_value(x.dtype, x.shape, strides or self._layout_for(x.shape))
        self.emit(pg.Map(value, x.expr))
        return Array.of(value)

    def order_of(self, traced: torch.Tensor) -> list[int]:
        """A traced tensor's dimensions, from slowest to fastest in memory."""
        speeds = [ix.estimate(stride, self.sizes.hints) or math.inf for stride in self.sizes.shape(traced.stride())]
        return sorted(range(traced.dim()), key=lambda dim: -speeds[dim])

    def ref(self, x: Array, strides: Shape | None = None) -> pg.Ref:
        """A stored array, or a view with these traced strides, as a library call takes it."""
        return pg.Ref(x.load.value, x.shape, x.load.at, self.strides[x.load.value] if strides is None else strides)

    def _layout_for(self, shape: Shape) -> Shape | None:
        """An intermediate that is shaped like the result is laid out like it."""
        first = self.traced[0]
        return self.result_strides if isinstance(first, torch.Tensor) and shape == self.shape else None

    def reduce_state(self, combiner: str, state: Sequence[Array], dims: Sequence[int]) -> list[Array]:
        """Folds arrays of one shape over some dimensions, which stay with size 1."""
        shape, dims = state[0].shape, state[0].dims(dims)
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        outputs = tuple(self.new_value(x.dtype, tuple(shape[dim] for dim in kept)) for x in state)
        body = tuple(x.permute([*kept, *dims]).expr for x in state)
        how = Combiner(combiner, tuple(x.dtype for x in state))
        self.emit(pg.Reduce(outputs, how, body, tuple(shape[dim] for dim in dims)))
        return [Array.of(output).placed(kept, len(shape)) for output in outputs]

    def reduce(self, combiner: str, x: Array, dims: int | Sequence[int]) -> Array:
        return self.reduce_state(_one_of(_FOLDS, combiner), [x.widen()], x.dims(dims))[0]

    def scan(self, combiner: str, x: Array, dim: int) -> Array:
        """The running fold along one dimension, each element's own included."""
        combiner, dim = _one_of(_FOLDS, combiner), x.dim(dim)
        return self.scan_state(combiner, [x.widen()], dim)[0] if x.rank else x

    def scan_state(self, combiner: str, state: Sequence[Array], dim: int) -> list[Array]:
        outputs = tuple(self.new_value(x.dtype, x.shape, self._layout_for(x.shape)) for x in state)
        self.emit(
            pg.Scan(outputs, Combiner(combiner, tuple(x.dtype for x in state)), tuple(x.expr for x in state), dim)
        )
        return list(map(Array.of, outputs))

    def arange(self, size: Index) -> Array:
        shape = (ix.from_operators(size),)
        return index_array(shape, *pg.own_indices(shape))

    def gather(self, x: Array, at: Sequence[Array | None]) -> Array:
        """x[at], with an array of positions for each dimension. None stands for the result's own position."""
        shape, indices, _ = self._positions(x, at, ())
        return x.reindex(shape, indices)

    def _positions(self, x: Array, at: Sequence[Array | None], shape: Shape) -> tuple[Shape, list[Index], Array]:
        """The shape that they and `shape` broadcast to, their checked indices, and where all of those are valid."""
        if len(at) != x.rank or not all(i is None or isinstance(i, Array) for i in at):
            raise ShapeError(f"shape {list(x.shape)} takes {x.rank} positions, each an array or None")
        whole = tuple(size if i is None else 1 for i, size in zip(at, x.shape, strict=True))
        arrays = [i for i in at if i is not None]
        shape = broadcast_shapes([*([whole] if len(arrays) < x.rank else []), shape, *(i.shape for i in arrays)])
        indices, valid = [], ALWAYS
        for dim, (i, size) in enumerate(zip(at, x.shape, strict=True), -x.rank):
            if i is None:
                indices.append(0 if size == 1 else pg.own_indices(shape)[dim])
            else:
                index, inside = position(self, i.expand(shape), size, wraps=True)
                indices.append(index)
                valid &= inside
        return shape, indices, valid

    def scatter(
        self,
        base: Array,
        at: Sequence[Index],
        update: Array,
        combiner: str | None = None,
        condition: Array = ALWAYS,
        *,
        strides: Shape | None = None,
    ) -> Array:
        """A copy of `base`, with result[at] = update. `at` is as for `gather`, or indices over the axes of `update`."""
        if any(i is None or isinstance(i, Array) for i in at):
            shape, at, valid = self._positions(base, at, update.shape)
            base = base.widen() if combiner and _one_of(_FOLDS[:-1], combiner) else base
            update, condition = update.to(base.dtype).expand(shape), condition & valid
        if combiner == "sum" and base.dtype in self.target.capabilities.widened_scatters:
            base = base.widen()
        old = self.store(base, strides).load
        new = self.new_version(old.value)
        update = update.widen() if combiner else update
        how = Combiner(combiner, (update.dtype,)) if combiner else None
        self.emit(
            pg.Scatter(new, old.value, update.shape, tuple(at), update.expr, condition.expand(update.shape).expr, how)
        )
        return Array.of(new)

    def product(self, x: Array, y: Array) -> Array:
        """x @ y, with leading dimensions broadcast. The scheduler generates it, or leaves it to the library."""
        if min(x.rank, y.rank) < 2 or x.dtype != y.dtype or not x.dtype.is_floating_point:
            raise ShapeError("a product takes two matrices, or batches of them, of one floating-point dtype")
        if not may_be_equal(x.shape[-1], y.shape[-2]):
            raise ShapeError(f"shapes {list(x.shape)} and {list(y.shape)} cannot be multiplied")
        batch = broadcast_shapes([x.shape[:-2], y.shape[:-2]])
        if x.shape[-1] == y.shape[-2] == 1:  # nothing is summed
            return (x.widen() * y.widen()).to(x.dtype)
        flat = (ix.mul(*batch),) if batch else ()
        operands = []
        for matrix in (x.expand((*batch, *x.shape[-2:])), y.expand((*batch, x.shape[-1], y.shape[-1]))):
            matrix = matrix.reshape((*flat, *matrix.shape[-2:]))
            operands.append(self.ref(self.store(matrix, ix.dense_strides(matrix.shape))))
        result = self.new_value(x.dtype, (*flat, x.shape[-2], y.shape[-1]))
        op = pg.Operator("aten.bmm.out" if batch else "aten.mm.out")
        self.emit(pg.Extern(op, tuple(operands), {"out": pg.Into(result)}, result, "matmul is a library call"))
        return Array.of(result).reshape((*batch, *result.shape[-2:]))

    def new_version(self, old: ex.Value) -> ex.Value:
        new = ex.Value(self.fresh_name(old.name), old.dtype, old.shape, old.device)
        self.strides[new], self.storage[new] = self.strides[old], self.storage.get(old, old)
        return new

    def draw(self, op: str, dtype: torch.dtype, shape: Shape, strides: Shape | None, *args: Any) -> Array:
        """A new tensor, filled by one of PyTorch's in-place random ops."""
        value = self.new_value(dtype, shape, strides)
        self.emit(pg.Extern(pg.Operator(op), (pg.Into(value), *args), {}, value, "a draw from PyTorch's generator"))
        return Array.of(value)

    def constant(self, x: object) -> pg.Constant:
        name = self.fresh_name("constant")
        self.constants[name] = x
        return pg.Constant(name)

    def new_symbol(self, stem: str, integer: bool) -> Symbol:
        return (ix.size_symbol if integer else ix.host_symbol)(self.fresh_name(stem))

    def bind(self, stem: str, integer: bool, formula: str, *operands: Any) -> Symbol:
        symbol = self.new_symbol(stem, integer)
        self.emit(pg.Bind(formula, operands, symbol))
        return symbol

    def check(self, formula: str, *operands: Any, message: str) -> None:
        self.emit(pg.Check(formula, operands, message))


def position(
    b: Builder, data: Array, size: Index, wraps: bool = False, ignored: Array = ~ALWAYS
) -> tuple[Index, Array]:
    """An index read from `data`, and where it is valid. An invalid one is a fault unless `ignored`, and becomes 0."""
    if data.dtype.is_floating_point or data.dtype == torch.bool:
        raise Unsupported(f"its indices are {data.dtype}")
    if not ix.proves_le(1, size):
        b.check("{0} > 0 or {1} == 0", size, data.numel, message="index out of range: the dimension is empty")
    data = data.to(torch.int64)
    if wraps:
        data = where(data < 0, data + size, data)
    valid = (data >= 0) & (data < size)
    # A scatter evaluates its index only where its condition holds, so the condition carries the check too.
    counts = checked(valid | ignored, valid & ~ignored, False, ex.Fault.INDEX)
    return trusted(where(ignored, 0, checked(valid | ignored, data, 0, ex.Fault.INDEX)), size), counts


def trusted(data: Array, size: Index) -> Index:
    """An index read from data that is known to lie in range(size)."""
    expr = data.to(torch.int64).expr
    return expr.value if isinstance(expr, ex.Const) else ix.Indirect(expr, size)
