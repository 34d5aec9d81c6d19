"""The operator that stands for a loop in an ATen graph, and what it takes to trace a loop's step on its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._higher_order_ops.utils import suspend_functionalization
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from refcompiler.ir.program import flat
from refcompiler.torch_internals.miniature import layout_of
from refcompiler.torch_internals.runtime import transforms_active
from refcompiler.torch_internals.values import example, is_plain

__all__ = [
    "LOOP",
    "can_trace_apart",
    "dense_like",
    "example_stack",
    "has_size_from_data",
    "record_loop",
    "snapshot",
    "stand_in",
    "tracing_apart",
]


def dense_like(x: torch.Tensor, leading: Sequence[Any] = ()) -> torch.Tensor:
    """An empty tensor with the dimensions in the same order in memory, behind some further ones."""
    order = [*range(len(leading)), *(len(leading) + dim for dim in layout_of(x).order)]
    return torch.empty_permuted([*leading, *x.shape], order, dtype=x.dtype, device=x.device)


class _Loop(torch._ops.HigherOrderOperator):
    """`step(*carries, *slices, *fixed)` gives the next carries, some results to stack, and `sums` results to add up.

    The slices are those of `sequences` along their first dimension. The loop returns the last carries, the stacks and
    the sums. `step` is an ATen graph already, so calling the operator just runs it again and again.
    """

    def __call__(
        self, step: Any, carries: Any, sequences: Any, fixed: Any, length: int, reverse: bool, sums: int
    ) -> list[Any]:
        layouts = example(step.graph.find_nodes(op="placeholder"))
        history: list[Sequence[Any]] = []
        for position in range(length)[:: -1 if reverse else 1]:
            given = map(_laid_out, [*carries, *(x[position] for x in sequences)], layouts)
            results = step(*given, *fixed)
            carries = results[: len(carries)]
            history.append(results[len(carries) :])
        stacks = [_stacked(column[:: -1 if reverse else 1]) for column in zip(*history, strict=True)]
        totals = [stack.sum(0, dtype=stack.dtype) for stack in stacks[len(stacks) - sums :]]
        return [*map(_laid_out, carries, layouts), *stacks[: len(stacks) - sums], *totals]


def _laid_out(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    order = layout_of(like).order
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(x.dim())])


def _stacked(items: Sequence[torch.Tensor]) -> torch.Tensor:
    order = layout_of(items[0]).order
    stack = torch.stack([x.permute(order) for x in items]).contiguous()
    return stack.permute(0, *(1 + order.index(dim) for dim in range(len(order))))


LOOP = _Loop("refcompiler_loop")


def _inner(x: Any) -> Any:
    return x.from_functional() if isinstance(x, FunctionalTensor) else x


def has_size_from_data(values: Any) -> bool:
    return bool(free_unbacked_symbols([x for x in flat(values) if isinstance(x, torch.Tensor | torch.SymInt)]))


def example_stack(x: Any, length: int) -> torch.Tensor:
    """What a captured graph would record for a stack of so many such tensors."""
    with x.fake_mode:
        return dense_like(x, [length])


def can_trace_apart(values: Sequence[Any]) -> bool:
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    is_traced = all(type(x) is FunctionalTensor and is_plain(_inner(x)) for x in tensors)
    return is_traced and not transforms_active() and not has_size_from_data(list(map(_inner, values)))


@contextlib.contextmanager
def tracing_apart(values: Sequence[Any]) -> Iterator[None]:
    """Within a trace of these values, leaves only their fake mode in force."""
    mode: Any = detect_fake_mode(list(map(_inner, values)))
    with _disable_current_modes(), suspend_functionalization(), mode:
        yield


def stand_in(x: Any, is_steady: bool) -> Any:
    """A fake tensor of its own, for use while tracing apart. One that changes from step to step is dense."""
    if not isinstance(x := _inner(x), torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if is_steady else dense_like(x)


def snapshot(x: Any) -> Any:
    """A traced tensor as it is now, whatever updates it later. That costs no op."""
    return FunctionalTensor.to_functional(_inner(x)) if isinstance(x, FunctionalTensor) else x


def record_loop(
    step: fx.GraphModule, carries: Any, sequences: Any, fixed: Any, length: Any, reverse: bool, sums: int = 0
) -> list[Any]:
    """Adds a call of `LOOP` to the trace that is under way."""
    operands = tree_map(_inner, [list(carries), list(sequences), list(fixed)])
    given, made = example([step.graph.find_nodes(op="placeholder"), step.graph.output_node().args[0]])
    with tracing_apart([*carries, *sequences, *fixed]):
        stacked, summed = made[len(carries) : len(made) - sums], made[len(made) - sums :]
        results = [*map(dense_like, given[: len(carries)]), *(dense_like(x, [length]) for x in stacked)]
        results += map(dense_like, summed)
    if mode := proxy_tensor.get_proxy_mode():
        tracer: Any = mode.tracer
        with _disable_current_modes():
            tracer.root.register_module(tracer.get_fresh_qualname("step"), step)
            arguments = tree_map(tracer.unwrap_proxy, (step, *operands, length, reverse, sums))
            node = tracer.create_proxy("call_function", LOOP, arguments, {})
            proxy_tensor.track_tensor_tree(results, node, constant=None, tracer=tracer)
    return tree_map_only(FakeTensor, FunctionalTensor.to_functional, results)
