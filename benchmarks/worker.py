"""Does one job in a new process, with the compile caches that its environment names."""

import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import Reference
from benchmarks.cases import CASES
from benchmarks.contenders import CONTENDERS, Task
from benchmarks.floor import floor_of
from benchmarks.measure import first_call, measure
from benchmarks.models import Loader
from benchmarks.turns import Turns

Tell = Callable[[str, Any], None]


def launch(job: Callable[..., None], *args: Any, environment: Mapping[str, object]) -> dict[str, Any]:
    """Runs `job(tell, *args)`. Returns all that it told, even if it then died, and its exit status under "status"."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "messages")
        path.write_bytes(pickle.dumps({}))
        status = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", path],
            input=pickle.dumps((job, args)),
            stdout=sys.__stderr__,
            cwd=Path(__file__).parent.parent,
            env=os.environ | {name: str(value) for name, value in environment.items()},
        ).returncode
        return pickle.loads(path.read_bytes()) | {"status": status}


def run_case(
    tell: Tell, case: str, device: torch.device, random_weights: bool, names: Sequence[str], budget: float | None
) -> None:
    """Tells the time to the first contender's first result. With a `budget`, it goes on to measure them all."""
    loader, turns = Loader(random_weights), Turns()
    workload = CASES[case].build(device, loader)
    tell("weights", loader.weights)
    contenders = [CONTENDERS[name] for name in names]
    if budget is None:
        tell(names[0], first_call(workload, contenders[0])[1])
    else:
        reference = None
        if CASES[case].task == Task.GPU and turns.is_shared:
            # Later, the contenders of all the processes would have left no room on the GPU for a step in float64.
            reference = Reference(workload, turns.alone)
            with contextlib.suppress(torch.OutOfMemoryError):  # a check that needs it tries again, and reports that
                _ = reference.exact
        tell("measurements", measure(workload, contenders, budget, tell, turns.alone, reference))
        if CASES[case].task != Task.GPU:  # counting the arithmetic of their attention would fill a GPU's memory
            tell("floor", floor_of(workload, turns.alone))


def set_up_inductor(tell: Tell, device: torch.device) -> None:
    """Makes Inductor probe the processor and precompile its headers, for a function that no workload has."""
    CONTENDERS["inductor"].compile(lambda x: x.asinh())(torch.ones(100, device=device))


def evaluate(tell: Tell, function: Callable[..., Any], *args: Any) -> None:
    tell("value", function(*args))


def _serve(path: Path) -> None:
    # A fault in generated code ends the process, and then only this says where.
    faulthandler.enable()
    messages = {}

    def tell(key: str, value: Any) -> None:
        messages[key] = value
        path.write_bytes(pickle.dumps(messages))

    job, args = pickle.load(sys.stdin.buffer)
    job(tell, *args)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
