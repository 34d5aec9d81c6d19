"""The forms that an op is timed in, and the inputs for each. Several forms combine, as in `short+backward`."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import Workload

CHANNELS = 64


@dataclass(frozen=True)
class Form:
    """Matrices and images both hold about three million elements, as the inputs of the memory-bound programs do."""

    dtype: torch.dtype = torch.float32
    matrix: tuple[int, int] = (2000, 1540)
    image: tuple[int, ...] = (8, CHANNELS, 76, 84)
    permuted: bool = False  # matrices are transposed, and images channels-last
    symbolic: bool = False
    backward: bool = False


FORMS: dict[str, dict[str, Any]] = {
    "plain": {},
    "permuted": {"permuted": True},
    "short": {"matrix": (500_000, 6), "image": (1000, CHANNELS, 7, 7)},
    "float64": {"dtype": torch.float64},
    "bf16": {"dtype": torch.bfloat16},
    "symbolic": {"symbolic": True},
    "backward": {"backward": True},
    "small": {"matrix": (250, 260), "image": (1, CHANNELS, 30, 34)},  # here the cost of a call shows
}

INPUTS: dict[str, Callable[[Form], Tensor]] = {
    "x": lambda form: torch.randn(form.matrix),
    "y": lambda form: torch.randn(form.matrix),
    "plus": lambda form: torch.rand(form.matrix) * 4 + 0.1,
    "unit": lambda form: torch.rand(form.matrix) * 0.98 + 0.01,
    "mask": lambda form: torch.rand(form.matrix) < 0.5,
    "across": lambda form: torch.randn(form.matrix[::-1]),
    "points": lambda form: torch.randn(math.prod(form.matrix) // 3, 3),
    "arrows": lambda form: torch.randn(math.prod(form.matrix) // 3, 3),
    "row": lambda form: torch.randn(form.matrix[1]),
    "column": lambda form: torch.randn(form.matrix[0], 1),
    "places": lambda form: torch.randint(form.matrix[1], form.matrix),
    "labels": lambda form: torch.randint(form.matrix[1], form.matrix[:1]),
    "ids": lambda form: torch.randint(form.matrix[0], form.matrix[:1]),
    "order": lambda form: torch.randperm(form.matrix[0]),
    "image": lambda form: torch.randn(form.image),
    "channel": lambda form: torch.randn(CHANNELS),
    "pixel_labels": lambda form: torch.randint(CHANNELS, (form.image[0], *form.image[2:])),
    "grid": lambda form: torch.rand(form.image[0], *form.image[2:], 2) * 2 - 1,
    "depthwise": lambda form: torch.randn(CHANNELS, 1, 7, 7),
    "filters": lambda form: torch.randn(CHANNELS, CHANNELS, 3, 3),
}
_PARAMETERS = ("channel", "depthwise", "filters")  # as in a module, their sizes are fixed and their layout is plain


def parse(name: str) -> Form:
    """Raises KeyError for an unknown form."""
    return Form(**{field: value for part in name.split("+") for field, value in FORMS[part].items()})


def _input(name: str, form: Form) -> Tensor:
    tensor = INPUTS[name](form)
    if form.permuted and name == "image":
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    elif form.permuted and tensor.dim() == 2:
        tensor = tensor.T.contiguous().T
    if tensor.is_floating_point():
        tensor = tensor.to(form.dtype).requires_grad_(form.backward)
    if form.symbolic and name not in _PARAMETERS:
        torch._dynamo.maybe_mark_dynamic(tensor, [0, 2, 3] if name == "image" else list(range(tensor.dim())))
    return tensor


def workload(op: Callable[..., Any], form: Form) -> Workload | None:
    """None if eager cannot run the op in this form."""
    torch.manual_seed(0)
    result = Workload(op, tuple(_input(name, form) for name in inspect.signature(op).parameters), random=True)
    try:
        outputs = op(*result.inputs)
        if form.backward:
            result = replace(result, cotangent=torch.randn_like(outputs if isinstance(outputs, Tensor) else outputs[0]))
            result.step(op)()
    except RuntimeError:
        return None
    return result
