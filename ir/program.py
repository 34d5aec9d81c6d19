"""Programs: a graph after lowering, as a list of steps in an order that they can run in.

    y = x.softmax(-1)      top[i0]    = max over i1 < 8 of x[i0, i1]
                           e[i0, i1]  = exp(x[i0, i1] - top[i0])
                           total[i0]  = sum over i1 < 8 of e[i0, i1]
                           y[i0, i1]  = e[i0, i1] / total[i0]

Every step names its loop axes i0, i1, ... in the order of its `extents`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.combiner import Combiner, Recurrence
from refcompiler.ir.expr import Expr, Load, Rewriter, Value, as_index, indirect_exprs, loads
from refcompiler.ir.index import Index, Shape, Symbol


class Origin(NamedTuple):
    """The graph node that a step came from, and the user's line behind it."""

    node: str
    op: str
    file: str = ""
    line: int = 0
    code: str = ""

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}: {self.code}" if self.file else self.op


# What library calls and programs take and return. These nest in lists and tuples, beside indices and literals.


@dataclass(frozen=True)
class Ref:
    """A view of a value, as a real tensor: its element [i0, i1, ...] is value[at]. `strides` are the traced ones."""

    value: Value
    shape: Shape
    at: Shape
    strides: Shape | None

    @classmethod
    def whole(cls, value: Value, strides: Shape | None) -> Ref:
        return cls(value, value.shape, own_indices(value.shape), strides)

    @property
    def is_whole(self) -> bool:
        return self.shape == self.value.shape and self.at == own_indices(self.shape)


@dataclass(frozen=True)
class Into:
    """A result of the call itself, which we allocate and the library fills: an `out=` argument."""

    value: Value


@dataclass(frozen=True)
class Constant:
    """An entry of `Program.constants`: a tensor or object that has no literal."""

    name: str


@dataclass(frozen=True)
class Operator:
    """A PyTorch operator, by its path under `torch.ops`."""

    path: str


NARROW = 256  # in a chain of products by rows, the most depth of the first and the most columns of the second
LOPSIDED = 8  # without a batch, the rows and columns of the first must be this many times its depth
WIDE = 4  # a product with more columns than this many times its depth is no layer of a network, but a wide matrix
THIN = 64  # beside a wide matrix, a thin tensor has at most one element for so many
EXPANDED = 4  # the states of a loop are expanded if they are at least so many times as large as all around them
NETWORK = 3  # from so many convolutions on, a graph is a network, which keeps its images channels-last
ROOM_TO_GROW = 64  # a matrix of symbolic size counts as this many times larger, since later calls may make it so
ONCE = Operator("refcompiler.once")  # calls a body only when its operands have changed


def own_indices(shape: Shape) -> Shape:
    """Each element's own position: axis k in dimension k, or 0 where the size is 1."""
    return tuple(0 if size == 1 else ix.axis(k) for k, size in enumerate(shape))


def flat(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from flat(item)
    else:
        yield tree


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_tree(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_tree(function, item) for item in tree)
    return function(tree)


def symbols_in(tree: Any) -> frozenset[Symbol]:
    """The run-time scalars among arguments."""
    found: set[Symbol] = set()
    for leaf in flat(tree):
        for index in (*leaf.shape, *leaf.at, *(leaf.strides or ())) if isinstance(leaf, Ref) else (leaf,):
            if ix.is_symbolic(index):
                found |= ix.symbols(index)
    return frozenset(symbol for symbol in found if ix.axis_number(symbol) is None)


# Steps


@dataclass(frozen=True, eq=False)
class Step:
    origins: tuple[Origin, ...] = field(default=(), kw_only=True)

    @property
    def writes(self) -> tuple[Value, ...]:
        return ()

    @property
    def reads(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return ()

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The run-time scalars that must be bound before this runs."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Loop(Step):
    """A step that becomes generated code."""

    computes: ClassVar[tuple[str, ...]] = ("body",)  # the fields that hold its expressions

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.outputs if isinstance(self, Folding) else (self.output,)  # type: ignore[attr-defined]

    @property
    def extents(self) -> Shape:
        raise NotImplementedError

    @cached_property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(flat([getattr(self, name) for name in self.computes]))

    def rewritten(self, rewrite: Rewriter) -> Self:
        return replace(self, **{name: map_tree(rewrite, getattr(self, name)) for name in self.computes})

    @property
    def device(self) -> torch.device:
        return self.writes[0].device

    @cached_property
    def loads(self) -> list[Load]:
        return loads(self.exprs)

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(load.value for load in self.loads))

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in([self.extents, [list(expr.symbols) for expr in self.exprs]])


@dataclass(frozen=True, eq=False)
class Map(Loop):
    """output[i0, i1, ...] = body"""

    output: Value
    body: Expr

    @property
    def extents(self) -> Shape:
        return self.output.shape


@dataclass(frozen=True, eq=False)
class Folding(Loop):
    """A step that combines states: `body` gives one, with an element for each output."""

    outputs: tuple[Value, ...]
    combiner: Combiner
    body: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reduce(Folding):
    """Combines the body over the `reduced` extents, in any order. Their axes follow those of the outputs."""

    reduced: Shape

    @property
    def extents(self) -> Shape:
        return self.outputs[0].shape + self.reduced


@dataclass(frozen=True, eq=False)
class SplitReduce(Reduce):
    """Leaves a reduction unfinished. Its outputs have a first dimension more, over which they combine to the result.

    Which terms go into which partial result is for the kernel to say, so a kernel with other work on the same
    rows can do it.
    """

    @property
    def extents(self) -> Shape:
        return self.outputs[0].shape[1:] + self.reduced


class RowGroup(NamedTuple):
    """The consecutive rows of a product that share a matrix. Each field is an index, as an expression of the row."""

    row: Expr  # the row's own position
    number: Expr  # an Indirect, and the only way in which the other fields, the terms and the matrix depend on the row
    first: Expr
    end: Expr

    @property
    def matrices(self) -> Index:
        """There is one more group, for the rows that have none."""
        return ix.sub(as_index(self.number).bound, 1)


@dataclass(frozen=True, eq=False)
class Product(Loop):
    """A contraction: the sum of left * right over the `reduced` extents, whose axes follow those of the output.

    Its columns are the output's fastest dimension in memory, and `left` does not depend on them. Results are finished
    a tile at a time or, `by_rows`, a block of whole rows at a time, so that they can be reduced and multiplied again.

    A *ragged* product has extents that are read from data. It sums only the `terms` from one position up to another,
    and its rows may come in groups, each with a matrix of its own.
    """

    output: Value
    left: Expr
    right: Expr
    reduced: Shape
    by_rows: bool = False
    panel: int = 0  # what the device's `product_panel` said
    across_rows: bool = False  # whether, by rows, it is the axis that it sums that makes the rows
    tf32: bool = False  # whether float32 operands may be rounded to TF32
    has_windows: bool = False  # whether an operand is a window that moves over an image, as in a convolution
    in_pairs: bool = False  # whether each even term and the next should be neighbours in both operands' memory
    terms: tuple[Expr, ...] = ()  # if it is ragged, the first term and the end, as indices
    group: tuple[Expr, ...] = ()  # if its rows come in groups too, the fields of a RowGroup
    computes = "left", "right", "terms", "group"

    @property
    def extents(self) -> Shape:
        return self.output.shape + self.reduced


@dataclass(frozen=True, eq=False)
class Scan(Folding):
    """Each output element combines the body over all positions up to its own along `dim`, from one end."""

    dim: int
    reverse: bool = False

    @property
    def is_serial(self) -> bool:
        """Whether its elements must be taken one at a time."""
        return isinstance(self.combiner, Recurrence)

    @property
    def extents(self) -> Shape:
        return self.outputs[0].shape


@dataclass(frozen=True, eq=False)
class LastState(Folding):
    """The last element of a serial scan, along an axis that follows those of the outputs."""

    reduced: Shape

    @property
    def extents(self) -> Shape:
        return self.outputs[0].shape + self.reduced


@dataclass(frozen=True, eq=False)
class Scatter(Loop):
    """`output` is `base`, with output[at] = update for each point of `domain` where the condition holds.

    It works in place: the two share a storage. With a combiner, the update is combined with what is there.
    """

    output: Value
    base: Value
    domain: Shape
    at: Shape
    update: Expr
    condition: Expr
    combiner: Combiner | None
    computes = "update", "condition"

    @property
    def extents(self) -> Shape:
        return self.domain

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.update, self.condition, *indirect_exprs(self.at)

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.base, *super().reads

    @property
    def symbols(self) -> frozenset[Symbol]:
        return super().symbols | symbols_in(self.at)

    def rewritten(self, rewrite: Rewriter) -> Self:
        return Loop.rewritten(replace(self, at=tuple(map(rewrite.index, self.at))), rewrite)


@dataclass(frozen=True, eq=False)
class Host(Step):
    """A step that runs in Python. Host steps keep their order among themselves, so random draws do too."""

    @property
    def arguments(self) -> Any:
        raise NotImplementedError

    def with_arguments(self, function: Callable[[Any], Any]) -> Self:
        raise NotImplementedError

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(leaf.value for leaf in flat(self.arguments) if isinstance(leaf, Ref)))

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(self.arguments)


@dataclass(frozen=True, eq=False)
class Extern(Host):
    """A library call. An argument may be a Program: the body of a higher-order op.

    `results` has the structure of what the op returns, with a Value, a symbol or None at each leaf.
    """

    op: Operator
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    reason: str
    # Symbols that only the results can tell, as (symbol, result, how to read it): (u0, nonzero, "size(0)").
    reveals: tuple[tuple[Symbol, Value, str], ...] = ()
    aliases: bool = False  # whether a result may share storage with an argument, or the library may keep one
    mutates: bool = False  # whether it writes to an argument, so that no step may cross it
    stays: bool = False  # whether no kernel may be generated in its place
    # The values that it writes where its arguments view them, each with the version that it overwrites, if any.
    updates: tuple[tuple[Value, Value | None], ...] = ()
    optional: bool = False  # whether it does nothing but return its results, and so can go if they are unused

    @property
    def arguments(self) -> Any:
        return self.args, dict(self.kwargs)

    @property
    def bodies(self) -> list[Program]:
        return [leaf for leaf in flat(self.arguments) if isinstance(leaf, Program)]

    def with_arguments(self, function: Callable[[Any], Any]) -> Self:
        args, kwargs = map_tree(function, self.arguments)
        return replace(self, args=args, kwargs=kwargs)

    @property
    def writes(self) -> tuple[Value, ...]:
        return *(leaf for leaf in flat(self.results) if isinstance(leaf, Value)), *(new for new, _ in self.updates)

    @property
    def reads(self) -> tuple[Value, ...]:
        bases = dict(self.updates)
        return tuple(filter(None, (bases.get(value, value) for value in super().reads)))

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return *(leaf for leaf in flat(self.results) if ix.is_symbol(leaf)), *(entry[0] for entry in self.reveals)


@dataclass(frozen=True, eq=False)
class Formula(Host):
    """Python text with a numbered field for each operand, such as "{0}.item()" or "{0} >= {1}"."""

    formula: str
    operands: tuple[Any, ...]

    @property
    def arguments(self) -> Any:
        return self.operands

    def with_arguments(self, function: Callable[[Any], Any]) -> Self:
        return replace(self, operands=map_tree(function, self.operands))


@dataclass(frozen=True, eq=False)
class Bind(Formula):
    """Gives a symbol its value at run time."""

    symbol: Symbol

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


@dataclass(frozen=True, eq=False)
class Check(Formula):
    """Raises unless the formula holds. No later step runs before it."""

    message: str


@dataclass(frozen=True)
class Boundary:
    """What is known of a program's inputs and outputs, beside their types."""

    weights: tuple[int, ...] = ()  # the inputs to freeze
    first_saved: int | None = None  # a forward's outputs from this one on are saved, so their layout is free
    moved_inputs: tuple[int, ...] = ()  # a backward's inputs that its forward made channels-last
    # Dynamo's guards vouch for the strides of a forward's inputs. Hooks may have changed those of a backward's.
    checks_inputs: bool = False
    is_step: bool = False  # whether it is one step of a recurrence, where a library call costs a return to Python
    is_chunk: bool = False  # whether it is a loop's body whose wide matrices have been cut to a size that may be stored
    # The device types on which float32 products may use TF32. A backward is compiled later, but its forward's guards
    # are all that it has, so it goes by the settings of that time.
    tf32: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    inputs: tuple[Any, ...]  # a Value, a symbol, or None for an input that is not used
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]
    # The traced strides of each value. One with none is opaque (sparse, say) and meets library calls only.
    strides: Mapping[Value, Shape]
    # A new version of a tensor maps to its first version, whose memory it overwrites.
    storage: Mapping[Value, Value]
    constants: Mapping[str, Any]
    hints: Mapping[Symbol, int]  # the sizes seen while tracing

    @property
    def returned(self) -> list[Value]:
        return [leaf.value for leaf in flat(self.outputs) if isinstance(leaf, Ref)]

    @property
    def versioned(self) -> set[Value]:
        """The values that overwrite another, or are overwritten."""
        return {*self.storage, *self.storage.values()}

    def typical(self, *sizes: Index) -> int:
        """Their product, as it was when traced. A symbolic size that was 0 then counts as 1."""
        return math.prod(size if type(size) is int else ix.estimate(size, self.hints) or 1 for size in sizes)

    def root(self, value: Value) -> Value:
        return self.storage.get(value, value)

    def __str__(self) -> str:
        from refcompiler.ir.printer import format_program

        return format_program(self)
