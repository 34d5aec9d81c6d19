"""Names every workload that the benchmark can time."""

import copy
from dataclasses import dataclass

import torch

from benchmarks.applications import APPLICATIONS
from benchmarks.contenders import Task
from benchmarks.gpu_products import GPU_PRODUCTS
from benchmarks.gpu_workloads import GPU_WORKLOADS
from benchmarks.models import MODELS, Loader
from benchmarks.programs import PROGRAMS
from benchmarks.second_order import SECOND_ORDER
from benchmarks.workload import Workload

_GPU = GPU_WORKLOADS | GPU_PRODUCTS


@dataclass(frozen=True)
class Case:
    """A row of the report. `source` is a key of PROGRAMS, _GPU, APPLICATIONS, SECOND_ORDER or MODELS."""

    name: str
    task: Task
    source: str

    @property
    def suite(self) -> str:
        return {Task.PROGRAM: "programs", Task.TINY: "programs", Task.GPU: "gpu"}.get(self.task, "models")

    def build(self, device: torch.device, loader: Loader) -> Workload:
        if self.suite != "models" or self.task in (Task.APPLICATION, Task.SECOND_ORDER):
            builders = {"programs": PROGRAMS, "gpu": _GPU, "models": APPLICATIONS | SECOND_ORDER}
            return builders[self.suite][self.source](device)
        loaded = loader.workload(MODELS[self.source], device, self.task != Task.INFERENCE, self.task == Task.DROPOUT)
        # Loaded weights are a mapping of the checkpoint file. A copy cannot be paged out in the middle of a sample.
        return copy.deepcopy(loaded)


CASES: dict[str, Case] = {
    case.name: case
    for case in (
        *(Case(name, Task.TINY if name.startswith("tiny") else Task.PROGRAM, name) for name in PROGRAMS),
        *(Case(f"{name}_infer", Task.INFERENCE, name) for name in MODELS),
        *(Case(f"{name}_train", Task.TRAINING, name) for name, model in MODELS.items() if model.trains),
        *(Case(f"{name}_dropout", Task.DROPOUT, name) for name, model in MODELS.items() if model.dropouts),
        *(Case(name, Task.APPLICATION, name) for name in APPLICATIONS),
        *(Case(name, Task.SECOND_ORDER, name) for name in SECOND_ORDER),
        *(Case(name, Task.GPU, name) for name in _GPU),
    )
}
