"""The ways of running a function that the benchmark compares."""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

import torch

from benchmarks.machine import DEVICES
from benchmarks.onnx_runner import OnnxRunner
from benchmarks.workload import Function


class Task(StrEnum):
    """The kinds of workload, by the title of their table."""

    PROGRAM = "Memory-bound programs"
    TINY = "Tiny inputs"
    INFERENCE = "Models, inference"
    TRAINING = "Models, training"
    DROPOUT = "Models, training with dropout"
    APPLICATION = "Other kinds of model"
    SECOND_ORDER = "Training on a gradient"
    GPU = "Programs and training steps at a GPU's sizes"


@dataclass(frozen=True)
class Contender:
    """`rivals` names the contenders that the table divides this one's speed by. A failure of `ours` fails the run."""

    name: str
    compile: Callable[[Function], Function]
    rivals: tuple[str, ...] = ()
    ours: bool = False
    tasks: tuple[Task, ...] = tuple(Task)
    devices: tuple[str, ...] = DEVICES
    packages: tuple[str, ...] = ()
    draws_like_eager: bool = True

    def unusable(self, device: torch.device) -> str | None:
        if device.type not in self.devices:
            return f"{self.name} needs " + " or ".join(f"--device {name}" for name in self.devices)
        missing = [name for name in self.packages if importlib.util.find_spec(name) is None]
        return f"{self.name} needs {' and '.join(missing)}" if missing else None


# Both compilers get fullgraph=True, so that neither can be timed on a silent fall back to eager.
def _inductor(function: Function, fullgraph: bool = True, **settings: Any) -> Function:
    return torch.compile(function, fullgraph=fullgraph, **settings)


def _inductor_freezing(function: Function) -> Function:
    from torch._inductor import config

    # Dynamo reads the global setting to decide whether weights are constants, before `options` takes effect.
    return config.patch(freezing=True)(_inductor(function, options={"freezing": True}))


def _refcompiler(function: Function, fullgraph: bool = True, **settings: Any) -> Function:
    # Imported late, so that the import counts towards its first result, and a broken one is one failed contender.
    import refcompiler

    return refcompiler.compile(function, fullgraph=fullgraph, **settings)


def _refcompiler_freeze(function: Function) -> Function:
    # The other compilers' kernels ask for writable pointers to the weights, and each would look like an update.
    return _refcompiler(copy.deepcopy(function), options={"freeze": True})


_FIRST_ORDER = tuple(task for task in Task if task != Task.SECOND_ORDER)  # Inductor has no second derivative

CONTENDERS: dict[str, Contender] = {
    contender.name: contender
    for contender in (
        Contender("eager", lambda function: function),
        Contender("inductor", _inductor, rivals=("eager",), tasks=_FIRST_ORDER, draws_like_eager=False),
        Contender("inductor-freezing", _inductor_freezing, tasks=(Task.INFERENCE,)),
        Contender(
            "onnxruntime",
            OnnxRunner,
            tasks=(Task.INFERENCE,),
            devices=("cpu",),
            packages=("onnxruntime", "onnxscript"),
        ),
        Contender("refcompiler", _refcompiler, rivals=("eager", "inductor"), ours=True),
        Contender(
            "refcompiler-freeze",
            _refcompiler_freeze,
            rivals=("inductor-freezing", "onnxruntime"),
            ours=True,
            tasks=(Task.INFERENCE,),
        ),
        Contender(
            "refcompiler-fast",
            partial(_refcompiler, options={"numerics": "fast"}),
            rivals=("inductor",),
            ours=True,
            tasks=(Task.DROPOUT,),
            draws_like_eager=False,
        ),
        Contender(
            "inductor-graphs",
            partial(_inductor, mode="reduce-overhead"),
            rivals=("eager",),
            tasks=_FIRST_ORDER,
            devices=("cuda", "xpu"),
            draws_like_eager=False,
        ),
        Contender(
            "refcompiler-graphs",
            partial(_refcompiler, mode="reduce-overhead"),
            rivals=("eager", "inductor-graphs"),
            ours=True,
            devices=("cuda", "xpu"),
        ),
    )
}
