"""The values that the suite passes around: a `Case` expands to `Program`s, which run on a `Target` to a `Result`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch

from refcompiler.backends import registry

REFERENCES = ("eager", "cpu64")


@dataclass(frozen=True)
class Target:
    """The compiler and device under test, and how to draw their inputs."""

    device: str = "cpu"
    emulate: bool = False
    backend: str | Callable[..., Any] = "refcompiler"  # or any back end of torch.compile, as a peer
    mode: str | None = None
    samples: int = 4  # of each OpInfo entry; 0 for all
    seed: int = 0
    keep_kernels: Path | None = None
    imports: tuple[str, ...] = ()  # modules that register the device or the back end
    warm: bool = False  # also load each program from the cache that its first run left, as a later process would
    random_schedules: bool = False  # answer the scheduler's and the emitters' choices at random, from `seed`
    reference: str = "eager"  # or "cpu64", which also holds both compiled code and eager against float64 on the CPU

    def __post_init__(self) -> None:
        if self.reference not in REFERENCES:
            raise ValueError(f"no reference is named {self.reference!r}; there are {' and '.join(REFERENCES)}")

    @property
    def tensor_device(self) -> torch.device:
        """Where inputs live. An emulated device works on host tensors."""
        if self.emulate:
            return HOST
        registry.get(self.device.partition(":")[0])  # PyTorch may learn the name only as a plug-in loads
        try:
            return torch.device(self.device)
        except RuntimeError:
            # Host tensors would get the CPU's kernels, and the device would pass with none of its own run.
            raise ValueError(f"PyTorch has no device {self.device!r}, so only its emulator can be tested") from None

    def __str__(self) -> str:
        backend = getattr(self.backend, "__name__", self.backend)
        against = "" if self.reference == "eager" else f" against {self.reference}"
        return f"{backend} on {'emulated ' if self.emulate else ''}{self.device}{against}"


HOST = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    """One cell of the conformance table."""

    suite: str
    op: str
    dtype: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.suite, self.op, self.dtype)))


@dataclass(frozen=True)
class Program:
    """A function with its arguments. Every run gets its own copy of the arguments, on the device under test."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    # For a sequence of calls: `script(fn, *args)` makes them, and returns what is to be compared.
    script: Callable[..., Any] | None = None
    grad: bool = False
    dynamic: bool = False
    autocast: torch.dtype | None = None  # entered by the caller, around the forward call
    mode: str | None = None
    invalid: bool = False  # eager raises, so the compiled program must
    uninitialized: bool = False  # the outputs have metadata, but no defined values
    judged: bool = True  # False where eager's rounding is itself the thing tested, so float64 has no say
    has_one_answer: bool = True  # False where two devices may both be right and differ, as in an eigenvector's sign
    breaks_ties_freely: bool = False  # the same, for the indices among its outputs
    host_args: tuple[int, ...] = ()  # the positions of arguments that stay on the host
    eager_on_host: bool = False  # for faults that would kill an accelerator's context in eager mode


class Outcome(StrEnum):
    """How a case ended, from best to worst. A case takes the worst outcome among its programs."""

    SKIPPED = "skipped"  # eager itself can run none of the programs
    RAISES = "raises"  # an invalid call is refused, as in eager
    GENERATED = "generated"  # right, with no library call
    LIBRARY = "library"  # right, with library calls
    UNCAPTURED = "uncaptured"  # right, but Dynamo left some or all of it to eager
    INEXACT = "inexact"  # out of float64's bounds, but about as far as PyTorch's CPU kernel for that dtype is
    UPSTREAM = "upstream"  # differs from eager, and so does aot_eager, in the same places
    EAGER_WRONG = "eager wrong"  # the device's eager mode is out of float64's bounds, and compiled code is within them
    BOTH_WRONG = "both wrong"  # both are out of them, as when compiled code calls a faulty library
    WRONG = "wrong"
    CRASHED = "crashed"  # raised, died or hung

    @property
    def severity(self) -> int:
        return list(Outcome).index(self)

    @property
    def is_a_fault(self) -> bool:
        return self.severity > Outcome.UPSTREAM.severity


@dataclass(frozen=True)
class Result:
    case: Case
    target: str
    outcome: Outcome
    cause: str = ""
    library_calls: dict[str, str] = field(default_factory=dict)  # op: reason
    kernels: int = 0
    programs: int = 0
    seconds: float = 0.0
    traceback: str = field(default="", repr=False)
    # Where float64 has judged: the worst error of "compiled" and of "eager", each as a share of its bound.
    errors: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.outcome.is_a_fault

    def __str__(self) -> str:
        return f"{self.outcome} {self.case}" + (f": {self.cause}" if self.cause else "")
