"""What `compile` returns for a callable that has state, as a method has its object.

A deep copy shares plain functions, so a method that was compiled to one would go on running on the old object:

    net.forward = compile(net.forward)
    best = copy.deepcopy(net)               best.forward must be best's own method, compiled
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class Compiler(NamedTuple):
    """One call of `compile`, with its keywords."""

    capture: Callable[[Any], Any]  # gives Dynamo's own wrapper around a function or a module
    again: Callable[[Any], Any]  # the public function, so that a pickle names nothing that may move


def has_state(fn: Callable[..., Any]) -> bool:
    """Whether a deep copy of it is another object: a bound method, a partial, or an instance with `__call__`."""
    return inspect.ismethod(fn) or not (inspect.isroutine(fn) or inspect.isclass(fn))


class CompiledCallable(functools.partial[Any]):
    """It is a `partial` with no arguments because that passes a call on with no Python frame."""

    __slots__ = ("compiler", "original")

    compiler: Compiler
    original: Callable[..., Any]

    def __new__(cls, original: Callable[..., Any], compiler: Compiler) -> CompiledCallable:
        self = super().__new__(cls, compiler.capture(original))
        self.original, self.compiler = original, compiler
        functools.update_wrapper(self, original, updated=())
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)  # `aot_compile`, and the rest that PyTorch puts on a compiled function

    def __reduce__(self) -> tuple[Any, ...]:
        return self.compiler.again, (self.original,)

    def __repr__(self) -> str:
        return f"refcompiler.compile({self.original!r})"


def original_of(fn: Any) -> Any:
    """The module or the callable with state behind one that is compiled. Dynamo unwraps a plain function itself."""
    while isinstance(fn, nn.Module) and hasattr(fn, "_orig_mod"):
        fn = fn._orig_mod
    return fn.original if isinstance(fn, CompiledCallable) else fn
