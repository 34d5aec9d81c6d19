"""Makes the function that Dynamo calls out of what was compiled, whether just now or by another process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refcompiler import torch_internals as internals
from refcompiler.partition import Cut
from refcompiler.runtime import frozen, gate, training
from refcompiler.runtime.executable import Executable
from refcompiler.torch_internals import Boxed, Convention

Runnable = Executable | Boxed


class Later:
    """A backward that is compiled when it is first needed. It pickles only after that."""

    def __init__(self, compile_now: Callable[[], Runnable]) -> None:
        self._compile: Callable[[], Runnable] | None = compile_now
        self._waiting: list[Callable[[], None]] = []

    def when_ready(self, then: Callable[[], None]) -> None:
        if self._compile:
            self._waiting.append(then)
        else:
            then()

    def get(self) -> Runnable:
        with internals.compiling_alone():
            if self._compile:
                self._runnable, self._compile = self._compile(), None
                while self._waiting:
                    self._waiting.pop()()
        return self._runnable

    def __getstate__(self) -> dict[str, Any]:
        return {"_runnable": self._runnable, "_compile": None, "_waiting": []}


@dataclass(frozen=True)
class Compiled:
    """All that was made of a captured graph. It pickles."""

    convention: Convention
    operands: gate.Operands
    forward: Runnable
    frozen: tuple[int, ...] = ()  # the forward's inputs whose values it may remember
    cut: Cut | None = None
    backward: Later | None = None
    inline_backward: Boxed | None = None

    def when_complete(self, then: Callable[[], None]) -> None:
        if self.backward:
            self.backward.when_ready(then)
        else:
            then()

    def executables(self) -> list[Executable]:
        """This compiles the backward, if that is still to do."""
        runnables = [self.forward, self.backward and self.backward.get()]
        return [each for each in runnables if isinstance(each, Executable)]


def _entry_point(runnable: Runnable) -> Boxed:
    return runnable.entry_point() if isinstance(runnable, Executable) else runnable


def link(compiled: Compiled, eager: Callable[..., Any], derivative: training.Derivative) -> Boxed:
    convention, operands, cut, later = compiled.convention, compiled.operands, compiled.cut, compiled.backward
    run = frozen.watching(_entry_point(compiled.forward), compiled.frozen)
    run = convention.around_forward(run, cut.saved if cut else None)
    if cut and later:
        entry_point = functools.cache(lambda: _entry_point(later.get()))
        backward = convention.around_backward(lambda args: entry_point()(args), cut.saved)
        inline = compiled.inline_backward and convention.around_backward(compiled.inline_backward, cut.saved)
        run = training.differentiable(run, backward, convention, operands, cut, derivative, inline)
    return gate.guarded(convention.around_call(run), eager, operands)
