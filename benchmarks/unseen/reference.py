"""Eager's results for a program that may have kinks, and how far from them rounding may take a compiler."""

import copy
from dataclasses import replace
from functools import cached_property

import torch

from benchmarks.accuracy import Reference
from benchmarks.workload import GRADIENT, Workload

_TRIES = 8
_JITTER = 4  # in units of the dtype's epsilon: about what a sum of some hundred products loses in any one order


class ReferenceWithJitter(Reference):
    """Among a million values before a ReLU or in a maximum, one is often within a rounding of the kink.

    Which side it falls on depends on the order of a sum, and that one element moves a gradient by a thousandth. Eager
    may happen to fall where float64 does, and then its own error says nothing of this. So a gradient's noise is the
    largest error that eager shows when the inputs and weights are off by a few roundings. Where no value is near a
    kink, that is still a hundredth of the tolerance, and so excuses nothing.
    """

    @cached_property
    def noise(self) -> dict[str, float]:
        noise = super().noise
        if self.workload.cotangent is None or self.workload.random:
            return noise
        generator = torch.Generator().manual_seed(0)
        gradients = [name for name in noise if name.startswith(GRADIENT)]
        for _ in range(_TRIES):
            workload = _jittered(self.workload, generator)
            results = workload.results(workload.function)
            noise |= {name: max(noise[name], self._error(results[name], self.exact[name])) for name in gradients}
        return noise


def _jittered(workload: Workload, generator: torch.Generator) -> Workload:
    model, inputs = copy.deepcopy((workload.function, workload.inputs))
    with torch.no_grad():
        for x in (*inputs, *model.parameters()):
            # Halves are summed in float32, so their own epsilon would be far too much.
            if x.dtype in (torch.float32, torch.float64):
                change = 2 * torch.rand(x.shape, generator=generator, dtype=x.dtype, device="cpu") - 1
                x.add_(x * change.to(x.device) * (_JITTER * torch.finfo(x.dtype).eps))
    return replace(workload, function=model, inputs=inputs)
