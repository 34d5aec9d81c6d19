"""The graph trees suite: sequences of calls under `mode="reduce-overhead"`.

A script makes enough calls to pass warm-up and recording and reach replay. What it returns is compared only after the
last call, so an output that a later replay overwrites is caught.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from refcompiler.conformance.records import HOST, Program

Fn = Callable[..., Any]
CALLS = 5


def _hold_all(fn: Fn, x: Tensor, *rest: Any) -> Any:
    return [fn(x + step, *rest) for step in range(CALLS)]


def _hold_none(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return [fn(x + step, w).clone() for step in range(CALLS)]


def _hold_some(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return list(itertools.islice((fn(x + step, w) for step in range(3 * CALLS)), 2, None, 3))


def _hold_only_views(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return [fn(x + step, w)[1:, 2] for step in range(CALLS)]


def _hold_many(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return [fn(x + step / 8, w) for step in range(80)]


def _feed_back(fn: Fn, x: Tensor, w: Tensor) -> Any:
    for _ in range(2 * CALLS):
        x = fn(x, w)
    return x


def _write_to_outputs(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return [fn(x, w).add_(step) for step in range(CALLS)]


def _same_arguments(fn: Fn, *args: Any) -> Any:
    return [fn(*args) for _ in range(CALLS)]


def _changing_shapes(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return [fn(x[:rows] * 2, w) for rows in (6, 3, 6, 6, 3, 3, 5, 6, 3)]


def _changing_integers(fn: Fn, x: Tensor) -> Any:
    return [fn(x, n) for n in (2, 3, 2, 2, 3, 3, 4, 2)]


def _changing_weights(fn: Fn, x: Tensor, w: Tensor) -> Any:
    """A parameter is first updated where it is, and then replaced by one at another address."""
    outputs = []
    with torch.no_grad():
        for step in range(2 * CALLS):
            outputs.append(fn(x, w))
            w = w.mul_(0.9) if step < CALLS else torch.nn.Parameter(w + 0.1)
    return outputs


def _train(fn: Fn, x: Tensor, w: Tensor) -> Any:
    losses = []
    for step in range(CALLS):
        loss = fn(x + step, w).square().mean()
        loss.backward()
        losses.append(loss.detach())
        assert w.grad is not None
        with torch.no_grad():
            w -= 0.1 * w.grad
        w.grad = None
    return losses


def _accumulate_gradients(fn: Fn, x: Tensor, w: Tensor) -> Any:
    for step in range(CALLS):
        fn(x + step, w).sum().backward()
    return w.grad


def _two_forwards_then_backward(fn: Fn, x: Tensor, w: Tensor) -> Any:
    return [torch.autograd.grad((fn(x + step, w) * fn(x - step, w)).sum(), w) for step in range(CALLS)]


def _backward_in_any_order(fn: Fn, x: Tensor, w: Tensor) -> Any:
    outputs = [fn(x + step, w) for step in range(CALLS)]
    return [torch.autograd.grad(outputs[step].sum(), w) for step in (1, 4, 0, 2)]


def _backward_twice(fn: Fn, x: Tensor, w: Tensor) -> Any:
    losses = (fn(x + step, w).sum() for step in range(CALLS))
    return [torch.autograd.grad(loss * scale, w, retain_graph=True) for loss in losses for scale in (1, 2)]


def _decode(fn: Fn, cache: Tensor, x: Tensor) -> Any:
    return [fn(cache, torch.tensor([step], device=x.device), x[step : step + 1] * 2) for step in range(CALLS)]


def _layer(x: Tensor, w: Tensor) -> Tensor:
    return (x @ w).tanh() + x.softmax(-1)


def _branch_on_data(x: Tensor, w: Tensor) -> Tensor:
    hidden = _layer(x, w)
    return hidden.sin() if x[0, 0].floor() % 2 == 0 else hidden.cos()


def programs() -> dict[str, Program]:
    x, w = torch.randn(6, 8), torch.randn(8, 8) / 4
    parameter = torch.nn.Parameter(w.clone())

    def calls(script: Fn, fn: Fn, *args: Any, dynamic: bool = False) -> Program:
        return Program(fn, args, script=script, mode="reduce-overhead", dynamic=dynamic)

    return {
        "outputs_held": calls(_hold_all, _layer, x, w),
        "outputs_dropped": calls(_hold_none, _layer, x, w),
        "some_outputs_held": calls(_hold_some, _layer, x, w),
        "only_views_held": calls(_hold_only_views, _layer, x, w),
        "many_outputs_held": calls(_hold_many, _layer, x, w),
        "output_fed_back": calls(_feed_back, _layer, x, w),
        "output_written_by_the_caller": calls(_write_to_outputs, _layer, x, w),
        "outputs_that_alias": calls(_hold_all, lambda x: (x[1:], h := x.sin(), h.T), x),
        "input_mutated": calls(_same_arguments, lambda x, w: x.mul_(0.5) @ w, x, w),
        "fresh_input_mutated": calls(_hold_all, lambda x: x.mul_(2), x),
        "cache_updated": calls(_decode, lambda cache, at, new: cache.index_copy_(0, at, new).sum(0), x * 0, x),
        "shapes_change": calls(_changing_shapes, _layer, x, w),
        "symbolic_shapes_change": calls(_changing_shapes, _layer, x, w, dynamic=True),
        "integers_change": calls(_changing_integers, lambda x, n: x[:n] * n, x, dynamic=True),
        "weights_change": calls(_changing_weights, _layer, x, parameter),
        "fresh_random_numbers": calls(_same_arguments, lambda x: x + torch.rand_like(x), x),
        "training": calls(_train, _layer, x, parameter),
        "training_with_dropout": calls(_train, lambda x, w: F.dropout(x @ w, 0.5), x, parameter),
        "gradients_accumulate": calls(_accumulate_gradients, _layer, x, parameter),
        "two_forwards_then_backward": calls(_two_forwards_then_backward, _layer, x, parameter),
        "backward_in_any_order": calls(_backward_in_any_order, _layer, x, parameter),
        "backward_twice": calls(_backward_twice, _layer, x, parameter),
        "branch_on_data": calls(_hold_all, _branch_on_data, x, w),
        "number_read_from_a_tensor": calls(_hold_all, lambda x: x * (x > 1).sum().item(), x),
        "size_read_from_a_tensor": calls(_hold_all, lambda x: x[x > 1] * 2, x),
        "host_work_in_the_middle": calls(_hold_all, lambda x: x.sin().to(HOST).cumsum(0).to(x.device) + x, x),
    }
