"""The table of lowerings.

A lowering takes the builder and then the op's own arguments, with an Array for each tensor and an index for each
int. It returns an Array for each result, which the caller casts and broadcasts to what was traced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from refcompiler.functionalize import repairs

aten = torch.ops.aten
prims = torch.ops.prims

F = TypeVar("F", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by a lowering that does not cover these arguments. The op becomes a library call, with this reason."""


def expect(valid: bool) -> None:
    """For what eager checks and tracing does not. The library gets the call, and raises eager's own error."""
    if not valid:
        raise Unsupported("its arguments may not be valid")


class Lowering(NamedTuple):
    function: Callable[..., Any]
    is_view: bool  # its results share the first argument's storage, so they need no step
    takes_empty: bool  # otherwise the library gets empty tensors, and raises wherever eager does
    takes_float8: bool = False


LOWERINGS: dict[Any, Lowering] = {}


def lowers(*ops: Any, view: bool = False, empty: bool = False, float8: bool = False) -> Callable[[F], F]:
    """Registers a lowering for some overloads, or for all the overloads of an op that have none of their own."""

    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(ops, Lowering(function, view, view or empty, float8)))
        repairs.COMPILED.update(() if view else ops)
        return function

    return register


def find(op: Any) -> Lowering | None:
    return LOWERINGS.get(op) or LOWERINGS.get(getattr(op, "overloadpacket", None))
