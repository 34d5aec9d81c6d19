"""Eager's results for a step, and how far from them rounding may take a compiler."""

from dataclasses import replace
from functools import cached_property

import torch

from benchmarks.accuracy import ALL_NOISE, Reference


class ReferenceInBothLayouts(Reference):
    """A result that is zero but for rounding, as the gradient of a bias before a batch norm is, holds only noise.

    How much eager makes depends on the layout of its images, and a compiler may choose either. Its channels-last
    batch norm leaves six times as much as its contiguous one in GhostNet, so for these results the larger counts.
    """

    @cached_property
    def noise(self) -> dict[str, float]:
        noise = super().noise
        inputs = tuple(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in self.workload.inputs)
        try:
            other = replace(self.workload, inputs=inputs).results(self.workload.function)
        except RuntimeError:  # the model takes a view that needs contiguous images
            return noise
        zeros = [name for name, error in noise.items() if error > ALL_NOISE]
        return noise | {name: max(noise[name], self._error(other[name], self.exact[name])) for name in zeros}
