"""The mixed-device suite: programs with tensors both on the host and on the device under test."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from refcompiler.conformance.records import HOST, Program


def _new_numbers(fn: Callable[..., Tensor], x: Tensor, number: Tensor) -> list[Tensor]:
    """A value that is baked into a kernel or a recorded graph shows at a later call."""
    return [fn(x, number + step % 3) for step in range(7)]


def _count_steps(x: Tensor, step: Tensor) -> Tensor:
    step += 1
    return x.tanh() / step.sqrt()


def programs() -> dict[str, Program]:
    x, y, row, number = torch.randn(6, 8), torch.randn(6, 8), torch.randn(8), torch.tensor(1.5)
    leaves = x.clone().requires_grad_(), y.clone().requires_grad_()

    def mixed(fn: Callable[..., Any], on_device: Tensor, *on_host: Tensor, **settings: Any) -> Program:
        return Program(fn, (on_device, *on_host), host_args=tuple(range(1, 1 + len(on_host))), **settings)

    def round_trip(x: Tensor, y: Tensor) -> Tensor:
        return (x.sin().to(HOST) * y).softmax(-1).to(x.device).cos()

    numbers = number.double(), torch.tensor(3), torch.tensor(True)
    return {
        "numbers_of_each_kind": mixed(lambda x, a, n, flag: (x * a.exp() + n) * flag, x, *numbers),
        "numbers_in_half_precision": mixed(lambda x, a, b: x * a + b, x, number.half(), number.bfloat16()),
        "number_on_the_left": mixed(lambda x, a: (a * x, a - x, a < x), x, number),
        "number_computed_on_the_host": mixed(lambda x, y: x / y.abs().sum(), x, y),
        "number_changes": mixed(lambda x, a: x.sin() * a, x, number, script=_new_numbers),
        "number_changes_under_graph_trees": mixed(
            lambda x, a: x.sin() * a, x, number, script=_new_numbers, mode="reduce-overhead"
        ),
        "counter_on_the_host": mixed(_count_steps, x, number),
        "independent_work": mixed(lambda x, y: (x.softmax(-1), y.softmax(-1)), x, y),
        "round_trip": mixed(round_trip, x, y),
        "round_trip_with_gradients": mixed(round_trip, *leaves, grad=True),
        "round_trip_with_symbolic_sizes": mixed(round_trip, x, y, dynamic=True),
        "copy_that_converts": mixed(lambda x, y: (x + y.T.to(x.device, torch.float16).T).to(HOST, torch.int32), x, y),
        "into_a_host_buffer": mixed(lambda x, buffer: (buffer.copy_(x.sum(0)), x * 2), x, row),
        "into_a_device_buffer": mixed(lambda x, row: x[1:4].copy_(row.exp()).sum(1), x, row),
        "indices_on_the_host": mixed(lambda x, at: x[at + 1] * 2, x, torch.tensor([4, 0, 2])),
        "made_on_the_host": mixed(lambda x: x + torch.arange(8.0, device=HOST).square().to(x.device), x),
        "sum_across_devices_is_refused": mixed(lambda x, y: x + y, x, y, invalid=True),
    }
