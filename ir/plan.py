"""Plans: what the host does for one call, as a flat list of instructions over named tensors and symbols.

A plan is plain data and can be pickled. Its arguments nest as a program's do, with a View for each tensor, and with a
Plan for the body of a higher-order op. A program's `Bind` and `Check` stand in it with such operands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from refcompiler.ir import index as ix
from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.program import Bind, Check, Operator, Origin, flat, map_tree


@dataclass(frozen=True)
class View:
    """A named tensor as it is, or with `shape` a strided view of its memory. The offset is from its first element."""

    tensor: str
    shape: Shape | None = None
    strides: Shape = ()
    offset: Index = 0


@dataclass(frozen=True)
class Allocate:
    """A new tensor with unset contents. With `reuses`, it takes over the memory of a dead one, whose name ends here."""

    tensor: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    reuses: str | None = None


@dataclass(frozen=True)
class Launch:
    kernel: str
    tensors: tuple[str, ...]
    scalars: tuple[Symbol, ...]
    device: torch.device
    origins: tuple[Origin, ...]


@dataclass(frozen=True)
class Call:
    """A library call. `results` has a tensor's name, a symbol or None at each leaf."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    reason: str
    devices: tuple[torch.device, ...]  # of every tensor that goes in or comes out
    origins: tuple[Origin, ...]
    aliases: bool = False
    mutates: bool = False
    writes: tuple[str, ...] = ()  # the arguments that it is known to fill or update

    @property
    def arguments(self) -> Any:
        return self.args, dict(self.kwargs)

    @property
    def bodies(self) -> list[Plan]:
        """The compiled bodies, if this is control flow."""
        return [leaf for leaf in flat(self.arguments) if isinstance(leaf, Plan)]

    def with_each_body(self, change: Callable[[Plan], Plan]) -> Call:
        args, kwargs = map_tree(lambda x: change(x) if isinstance(x, Plan) else x, self.arguments)
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class Conform:
    """Makes sure that a library's result is laid out as traced, by copying it if need be. Kernels rely on that."""

    tensor: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Free:
    tensors: tuple[str, ...]


Instruction = Allocate | Launch | Call | Conform | Bind | Check | Free


@dataclass(frozen=True, eq=False)
class Plan:
    name: str
    inputs: tuple[Any, ...]  # a tensor's name, a symbol, or None
    instructions: tuple[Instruction, ...]
    outputs: tuple[Any, ...]
    kernels: Mapping[str, Kernel]
    constants: Mapping[str, Any]
    mutated: frozenset[str] = frozenset()  # the inputs that it writes to
    reuses_memory: bool = True  # whether a dead tensor's memory may be handed to a new one

    def with_bodies(self) -> list[Plan]:
        """This plan, after those of the higher-order ops in it."""
        bodies = [body for call in self.instructions if isinstance(call, Call) for body in call.bodies]
        return [*(plan for body in bodies for plan in body.with_bodies()), self]

    def every(self, kind: Any) -> list[Any]:
        """Its instructions of a kind, after those of its bodies."""
        return [i for part in self.with_bodies() for i in part.instructions if isinstance(i, kind)]

    @property
    def every_kernel(self) -> dict[str, Kernel]:
        return {name: kernel for part in self.with_bodies() for name, kernel in part.kernels.items()}

    def writes(self, i: Instruction) -> list[str]:
        """The tensors that an instruction is given, and fills or changes."""
        if isinstance(i, Launch):
            kernel = self.kernels[i.kernel]
            return [name for name, buffer in zip(i.tensors, kernel.buffers, strict=True) if buffer in kernel.written]
        return [] if not isinstance(i, Call) else tensors_in(i.arguments) if i.mutates else list(i.writes)


def tensors_in(tree: Any) -> list[str]:
    return [leaf.tensor for leaf in flat(tree) if isinstance(leaf, View)]


def uses(tree: Any) -> Iterator[Any]:
    """The names of the tensors, and the symbols, among arguments."""
    for leaf in flat(tree):
        if isinstance(leaf, View):
            yield leaf.tensor
            yield from uses([leaf.shape, leaf.strides, leaf.offset])
        elif ix.is_symbolic(leaf):
            yield from sorted(ix.symbols(leaf), key=str)


def reads(i: Instruction) -> list[Any]:
    """The tensors and symbols that an instruction is given."""
    if isinstance(i, Launch):
        return [*i.tensors, *i.scalars]
    if isinstance(i, Allocate | Conform):
        return [*[i.tensor] * isinstance(i, Conform), *uses([i.shape, i.strides])]
    return [] if isinstance(i, Free) else list(uses(i.arguments))


def defines(i: Instruction) -> list[Any]:
    if isinstance(i, Call):
        return [leaf for leaf in flat(i.results) if leaf is not None]
    return [i.tensor] if isinstance(i, Allocate) else []


def tensors_of(i: Instruction) -> list[str]:
    """Every tensor that an instruction reads, writes or defines."""
    return [i.tensor] if isinstance(i, Allocate) else [x for x in (*reads(i), *defines(i)) if isinstance(x, str)]


def last_uses(instructions: Iterable[Instruction]) -> dict[str, int]:
    return {name: position for position, i in enumerate(instructions) for name in tensors_of(i)}
