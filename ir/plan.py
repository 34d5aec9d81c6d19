"""Plans: what the host does for one call, as a flat list of instructions over named tensors and symbols.

A plan is plain data and can be pickled. Its arguments nest as a program's do, with a View for each tensor, and with a
Plan for the body of a higher-order op.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from refcompiler.ir.index import Index, Shape, Symbol
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.program import Operator, Origin, flat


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
    def bodies(self) -> list[Plan]:
        """The compiled bodies, if this is control flow."""
        return [leaf for leaf in flat([self.args, dict(self.kwargs)]) if isinstance(leaf, Plan)]


@dataclass(frozen=True)
class Conform:
    """Makes sure that a library's result is laid out as traced, by copying it if need be. Kernels rely on that."""

    tensor: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Compute:
    """symbol = formula, a Python expression with a numbered field for each operand."""

    symbol: Symbol
    formula: str
    operands: tuple[Any, ...]


@dataclass(frozen=True)
class Require:
    formula: str
    operands: tuple[Any, ...]
    message: str


@dataclass(frozen=True)
class Free:
    tensors: tuple[str, ...]


Instruction = Allocate | Launch | Call | Conform | Compute | Require | Free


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


def tensors_in(tree: Any) -> list[str]:
    return [leaf.tensor for leaf in flat(tree) if isinstance(leaf, View)]


def tensors_of(instruction: Instruction) -> list[str]:
    """Every tensor that an instruction reads, writes or defines."""
    match instruction:
        case Allocate():
            return [instruction.tensor, *([instruction.reuses] if instruction.reuses else [])]
        case Conform():
            return [instruction.tensor]
        case Launch() | Free():
            return list(instruction.tensors)
        case Call():
            results = [leaf for leaf in flat(instruction.results) if isinstance(leaf, str)]
            return tensors_in([instruction.args, dict(instruction.kwargs)]) + results
    return tensors_in(instruction.operands)
