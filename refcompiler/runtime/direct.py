"""Calls compiled graphs without AOTAutograd's wrappers, where their signature is plain.

For inference that saves time on every call. For training it lets a warm process skip tracing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import RefcompilerError
from refcompiler.ir.plan import Plan, View
from refcompiler.torch_internals import Boxed, Signature


def fits(signature: Signature, plans: Sequence[Plan], inputs: int) -> bool:
    """Whether the plans take and return just what the functions here will pass and expect."""
    saved = len(plans[0].outputs) - len(signature.differentiable)
    if len(plans) == 1 or len(plans[0].inputs) != inputs:
        return saved == 0 and len(plans[0].inputs) == inputs
    all_tensors = all(isinstance(x, View) for x in plans[0].outputs)
    takes = len(plans[1].inputs) == saved + sum(signature.differentiable)
    return all_tensors and takes and len(plans[1].outputs) == inputs and not plans[1].mutated


def inference(run: Boxed, signature: Signature, inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    mutated, bump = signature.mutated, internals.bump_versions
    must_stop_recording = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)

    def call(*args: Any) -> Sequence[Any]:
        if mutated:
            bump([args[number] for number in mutated])
        if not must_stop_recording:
            return run(list(args))
        with torch.no_grad():
            return run(list(args))

    return call


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: torch.Tensor, run: Boxed, args: list[Any]) -> tuple[Any, ...]:
        return tuple(run(args))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RefcompilerError("a compiled graph does not support double backward: run that part in eager mode")


def training(forward: Boxed, backward: Boxed, signature: Signature, has_gradient: Sequence[bool]) -> Callable[..., Any]:
    """The forward returns the outputs and then what it saves. The backward takes that, and then their gradients."""
    count, backward = len(signature.differentiable), internals.not_traced(backward)

    class CompiledFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
            results = forward(list(args))
            ctx.save_for_backward(*(x.detach() if internals.is_view(x) else x for x in results[count:]))
            ctx.mark_non_differentiable(
                *(x for x, has in zip(results, signature.differentiable, strict=False) if not has)
            )
            ctx.set_materialize_grads(False)
            ctx.outputs = [(x.shape, x.dtype, x.device) for x in results[:count]]
            return tuple(results[:count])

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
            args = list(ctx.saved_tensors)
            ctx.maybe_clear_saved_tensors()
            for gradient, (shape, dtype, device), has in zip(
                gradients, ctx.outputs, signature.differentiable, strict=True
            ):
                if has:
                    args.append(torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient)
            if torch.is_grad_enabled():
                return _NoSecondDerivative.apply(torch.empty(0, requires_grad=True), backward, args)
            return tuple(backward(args))

    def call(*args: torch.Tensor) -> Sequence[Any]:
        internals.bump_versions([args[number] for number in signature.mutated])
        # Autograd must not walk on into the history of an input that gets no gradient from us.
        return CompiledFunction.apply(
            *(x if has or not x.requires_grad else x.detach() for x, has in zip(args, has_gradient, strict=True))
        )

    return call
