"""The ways of running a function that the benchmark compares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.workload import Function


@dataclass(frozen=True)
class Contender:
    """`rivals` names the contenders that the table divides this one's speed by. A failure of `ours` fails the run."""

    name: str
    compile: Callable[[Function], Function]
    rivals: tuple[str, ...] = ()
    ours: bool = False
    needs_accelerator: bool = False


# Both compilers get fullgraph=True, so that neither can be timed on a silent fall back to eager.
def _inductor(function: Function, mode: str | None = None) -> Function:
    return torch.compile(function, fullgraph=True, mode=mode)


def _refcompiler(function: Function, mode: str | None = None) -> Function:
    # Imported late, so that a refcompiler too broken to import is one failed contender.
    import refcompiler

    return refcompiler.compile(function, fullgraph=True, mode=mode)


CONTENDERS: dict[str, Contender] = {
    contender.name: contender
    for contender in (
        Contender("eager", lambda function: function),
        Contender("inductor", _inductor, rivals=("eager",)),
        Contender("refcompiler", _refcompiler, rivals=("eager", "inductor"), ours=True),
        Contender("inductor-graphs", partial(_inductor, mode="reduce-overhead"), ("eager",), needs_accelerator=True),
        Contender(
            "refcompiler-graphs",
            partial(_refcompiler, mode="reduce-overhead"),
            rivals=("eager", "inductor-graphs"),
            ours=True,
            needs_accelerator=True,
        ),
    )
}


def default_contenders(device: torch.device) -> list[Contender]:
    return [each for each in CONTENDERS.values() if device.type != "cpu" or not each.needs_accelerator]


def warm_up_tracing() -> None:
    """Load Dynamo and AOTAutograd, which the compilers share, so that the first of them to run does not pay for it."""
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2, requires_grad=True)).sum().backward()
