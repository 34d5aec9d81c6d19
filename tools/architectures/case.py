"""What the catalogue holds: a way to build a small model, and its inputs at two shapes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """`model(**first)` and `model(**second)` both work, and the two differ in their shapes."""

    model: nn.Module
    first: Inputs
    second: Inputs


@dataclass(frozen=True)
class Case:
    library: str
    name: str
    make: Callable[[], Subject]

    def __str__(self) -> str:
        return f"{self.library}/{self.name}"

    def build(self) -> Subject:
        """The same subject at every call."""
        torch.manual_seed(0)
        subject = self.make()
        _disturb(subject.model)
        return subject


@torch.no_grad()
def _disturb(model: nn.Module) -> None:
    """A new model has gates of 0, scales of 1 and tiny weights, which would hide a fault in whatever they multiply."""
    for parameter in model.parameters():
        is_constant = parameter.unique().numel() == 1
        parameter.add_(torch.randn_like(parameter), alpha=0.2 if is_constant else 0.05)
    for name, buffer in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(torch.rand_like(buffer), alpha=0.2)
