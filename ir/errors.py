"""The errors that refcompiler raises."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn


class RefcompilerError(RuntimeError):
    """The base of all our errors."""


class UsageError(RefcompilerError, ValueError):
    """An argument or option that we do not know."""


class DeviceError(RefcompilerError):
    """A device, or the toolchain that it needs, cannot be used."""


class CompileError(RefcompilerError):
    """A stage failed. The message names the stage and, where one is known, the user's line."""

    stage: str = ""
    origins: Sequence[Any] = ()  # the nodes at fault

    def __init__(self, *args: object, stage: str = "", origins: Sequence[Any] = ()) -> None:
        super().__init__(*args)
        self.stage, self.origins = stage, origins


class OperandError(CompileError):
    """A call that eager refuses too, and that tracing let through. The mistake is the user's."""


class BuildError(CompileError):
    """A device's own compiler rejected generated code, or did not finish."""


@contextlib.contextmanager
def blaming(kind: str, function: object, where: str = "") -> Iterator[None]:
    """Around a call of a user's pass or policy, and the checks of what it gave."""
    try:
        yield
    except Exception as error:
        raise CompileError(
            f"the {kind} {name_of(function)} failed{where}\n  {type(error).__name__}: {error}"
        ) from error


def name_of(function: object) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


class IndexFault(RefcompilerError, IndexError):
    """An index read from a tensor was out of range. Eager raises IndexError or RuntimeError, and this is both."""


class DivisionFault(RefcompilerError, ZeroDivisionError):
    """An integer was divided by zero."""


class Fault(enum.IntFlag):
    """What can go wrong inside a kernel. A launch reports the union of these."""

    INDEX = 1
    ZERO_DIVISION = 2
    OUT_OF_MEMORY = 4
    DOMAIN = 8  # a value that the op is not defined for, such as a probability above 1


EARLIER_KERNEL = "an earlier kernel, since an accelerator reports late (emulate=True names the very line)"


def raise_fault(fault: int, place: str) -> NoReturn:
    place = f"\n  in {place}" if place else "" if fault == Fault.OUT_OF_MEMORY else f"\n  in {EARLIER_KERNEL}"
    if fault & Fault.INDEX:
        raise IndexFault(f"index out of range{place}")
    if fault & Fault.ZERO_DIVISION:
        raise DivisionFault(f"ZeroDivisionError: integer division by zero{place}")
    if fault & Fault.DOMAIN:
        raise RefcompilerError(f"a value is outside the range that the op is defined for{place}")
    raise RefcompilerError(f"out of memory for a kernel's scratch arrays{place}")
