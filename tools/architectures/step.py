"""A call of a model as a workload that `benchmarks.accuracy` can judge, whatever the model takes and returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import Function, Results, Step, Workload
from tools.architectures.case import Inputs


@dataclass(frozen=True)
class ModelStep(Workload):
    """The model takes keywords. In training, each output that requires a gradient is given a random one."""

    keywords: tuple[str, ...] = ()  # the names of `inputs`
    constants: Inputs = field(default_factory=dict)  # the arguments that are not tensors

    @classmethod
    def of(cls, model: nn.Module, inputs: Inputs, training: bool) -> "ModelStep":
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        constants = {name: value for name, value in inputs.items() if name not in tensors}
        cotangent = torch.ones(()) if training else None
        return cls(model, tuple(tensors.values()), cotangent, True, tuple(tensors), constants)

    def step(self, function: Function) -> Step:
        def run() -> Any:
            arguments = dict(zip(self.keywords, self.inputs, strict=True)) | self.constants
            outputs = tuple(_tensors_in(function(**arguments)))
            if self.cotangent is None:
                return outputs, ()
            leaves = list(self._leaves().values())
            return outputs, torch.autograd.grad(_random_sum(outputs), leaves, materialize_grads=True)

        return run

    @torch.no_grad()
    def restore(self, saved: Results) -> None:
        """A model may make a buffer, or replace it with one of another size, when it first sees an input."""
        for name, tensor in self._state().items():
            if name in saved and tensor.shape == saved[name].shape:
                tensor.copy_(saved[name])


def _random_sum(outputs: tuple[Tensor, ...]) -> Tensor:
    """A plain sum would not do: that of a softmax or a norm is constant, so its gradients would be zero."""
    generator = torch.Generator().manual_seed(0)
    terms = []
    for output in outputs:
        # Drawn as integers, which are the same in the float64 run, and for every output, so that none shifts the rest.
        weights = torch.randint(1, 9, output.shape, generator=generator) - 4.5
        if output.requires_grad:
            terms.append((output * weights).sum())
    return torch.stack(terms).sum()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):  # a key-value cache, or a distribution
        yield from _tensors_in([item for _, item in sorted(vars(value).items())])
