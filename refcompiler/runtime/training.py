"""Joins a compiled forward and backward into one node of autograd, which can be differentiated to any order.

The values that the forward saves have no history. So a backward that must be recorded, under `create_graph=True`, is
another function: the gradients as computed from the inputs. That one is compiled like any other, on first need.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import RefcompilerError
from refcompiler.partition import Cut
from refcompiler.runtime.gate import TRANSFORMED, Operands
from refcompiler.runtime.replay import Replay, recorder
from refcompiler.torch_internals import Boxed, Convention

log = logging.getLogger("refcompiler")


class Derivative(Protocol):
    def __call__(self, wanted: tuple[int, ...], known: tuple[str, ...], *args: Any, compiled: bool) -> Sequence[Any]:
        """The gradients of the wanted inputs.

        It takes all inputs, the results of the captured nodes that are `known`, and the gradients of the results.
        """


class _Refused(torch.autograd.Function):
    """Gives first derivatives, and raises if autograd needs theirs. It takes all that they depend on."""

    @staticmethod
    def forward(ctx: Any, why: str | Exception, gradients: Sequence[Any], *_: Any) -> tuple[Any, ...]:
        ctx.why = why
        return tuple(x if x is None else x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        cause = ctx.why if isinstance(ctx.why, Exception) else None
        raise RefcompilerError(f"this compiled graph has no second derivative: {ctx.why}") from cause


def differentiable(
    forward: Boxed,
    backward: Boxed,
    convention: Convention,
    operands: Operands,
    cut: Cut,
    derivative: Derivative,
    inline_backward: Boxed | None,
) -> Boxed:
    """`inline_backward` does what `backward` does, in a way that compiled autograd can trace into its own graph."""
    count, with_tangents, mark = convention.result_count, convention.with_tangents, convention.marker()
    unchecked, has_unchecked = count + cut.checked, cut.checked < cut.saved
    all_have_tangents = len(with_tangents) == count
    merged, plain_tangents, warned = convention.merges_inputs, not convention.subclasses, False
    is_view, keeps_graph, transforms_active = internals.is_view, internals.keeps_graph, internals.transforms_active
    if merged:  # the inputs here are no longer the caller's
        operands = operands._replace(tensors=(), resident=(), strided=tuple(range(convention.input_count)))
        cut = cut._replace(state=())
    record = recorder(operands, cut)

    def obstacle(replay: Replay) -> str | None:
        return "it writes to an input that another one aliases" if merged else replay.obstacle()

    class CompiledFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, replay: Replay, *args: Any) -> tuple[Any, ...]:
            values: Any = forward(list(args))
            results, ctx.replay = values[:count], replay
            if mark:
                mark(ctx, results := list(results))
            if cut.exposed:
                values = list(values)
                for k in cut.exposed:  # with a version counter of its own, since we can answer for a change
                    values[count + k] = values[count + k].data
                ctx.exposing = [internals.witness(x) for k in cut.exposing if torch.is_tensor(x := results[k])]
                ctx.versions = internals.versions_of(ctx.exposing)
            saved = values[count:unchecked]
            if any(map(is_view, saved)):
                saved = [x.detach() if is_view(x) else x for x in saved]
            ctx.save_for_backward(*saved)
            if has_unchecked:
                ctx.unchecked = [x.detach() if isinstance(x, torch.Tensor) else x for x in values[unchecked:]]
            if inline_backward:
                ctx.shared_state = [x for x in args if isinstance(x, internals.BackwardState)]
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            tangents = list(gradients) if all_have_tangents else [gradients[k] for k in with_tangents]
            if not torch.compiler.is_dynamo_compiling():
                return None, *run_backward(ctx, tangents)
            if inline_backward is None:
                return None, *opaque_backward(ctx, tangents)
            others = ctx.unchecked if has_unchecked else ()
            return None, *inline_backward([*ctx.saved_tensors, *others, *tangents, *ctx.shared_state])

    def run_backward(ctx: Any, tangents: list[Any]) -> Sequence[Any]:
        if ctx.replay is None:
            return first_order(ctx, tangents)
        if transforms_active() or not internals.are_ordinary(tangents):
            if plain_tangents:
                tangents = list(map(internals.resolved, tangents))
            if any(internals.is_transformed(x) for x in tangents if plain_tangents or type(x) is torch.Tensor):
                return uncompiled(ctx, tangents)
        return recorded(ctx, tangents) if torch.is_grad_enabled() else first_order(ctx, tangents)

    def first_order(ctx: Any, tangents: list[Any]) -> Sequence[Any]:
        args = list(ctx.saved_tensors)
        if has_unchecked:
            if ctx.unchecked is None:
                raise RefcompilerError("Trying to backward through the graph a second time: pass retain_graph=True")
            args += ctx.unchecked
        if cut.exposed and ctx.replay and internals.versions_of(ctx.exposing) != ctx.versions:
            args = saved_again(ctx.replay, args)
        if cut.rewritten:
            internals.bump_versions([args[k] for k in cut.rewritten])
        if not keeps_graph():  # so that each is freed after its last use
            ctx.maybe_clear_saved_tensors()
            ctx.replay = ctx.exposing = None
            if has_unchecked and any(map(torch.is_tensor, ctx.unchecked)):
                ctx.unchecked = None
        args += tangents
        tangents.clear()
        return backward(args)

    def saved_again(replay: Replay, saved: list[Any]) -> list[Any]:
        """The caller has changed a result that the cut chose to save, where eager may have saved something else."""
        if why := obstacle(replay):
            raise RefcompilerError(
                "an output of a compiled graph that its backward needs has been modified by an inplace operation, and "
                f"cannot be computed again, since {why}. Change a clone of it"
            )
        with replay.draws.again(), torch.no_grad():
            again = forward([x.clone() if k in operands.written else x for k, x in enumerate(replay.inputs())])
        return [again[count + k] if k in cut.exposed else x for k, x in enumerate(saved)]

    def derived(ctx: Any, tangents: list[Any], compiled: bool) -> list[Any]:
        inputs = ctx.replay.inputs()
        wanted = tuple(internals.wanted_gradients(ctx, inputs))
        shortcuts = cut.unread.shortcuts if ctx.replay.released else ()
        saved = ctx.saved_tensors if shortcuts else ()
        known, values = tuple(name for name, _ in shortcuts), [saved[place] for _, place in shortcuts]
        with ctx.replay.draws.again(), internals.autocast_disabled():
            gradients = derivative(wanted, known, *inputs, *values, *tangents, compiled=compiled)
        found = dict(zip(wanted, gradients, strict=True))
        return [found.get(k) for k in range(len(inputs))]

    def recorded(ctx: Any, tangents: list[Any]) -> Sequence[Any]:
        why: str | Exception | None = "its backward updates an input" if cut.rewritten else obstacle(ctx.replay)
        if why is None:
            try:
                return derived(ctx, tangents, compiled=True)
            except internals.Underivable as error:
                why = error.__cause__ if isinstance(error.__cause__, Exception) else error
        # As in eager, what has no second derivative raises only when that is asked for.
        sources = [*ctx.replay.inputs(), *tangents]
        with torch.no_grad():
            gradients = first_order(ctx, tangents)
        return _Refused.apply(why, gradients, *sources)

    def uncompiled(ctx: Any, tangents: list[Any]) -> Sequence[Any]:
        nonlocal warned
        if why := obstacle(ctx.replay):
            raise RefcompilerError(f"a gradient {TRANSFORMED}, and the forward cannot run again for it, since {why}")
        if not warned:
            warned = True
            log.warning("the backward of a compiled graph runs in eager mode, since a gradient %s", TRANSFORMED)
        return derived(ctx, tangents, compiled=False)

    opaque_backward = internals.not_traced(run_backward)
    # A backward runs outside the call that Dynamo has been told to leave alone.
    internals.never_compile(CompiledFunction.backward)
    apply = internals.bare_apply(CompiledFunction)

    def call(args: list[Any]) -> Sequence[Any]:
        for k in cut.ignored:  # or autograd would walk on into its history
            args[k] = args[k].detach()
        return apply(record(args), *args)

    return call
