"""Functionalize: AOTAutograd turns a captured graph into ATen ops with no mutation, and adds the backward.

For example:

    x.add_(1); return x.sum()      ->      %add = aten.add(%x, 1); %sum = aten.sum(%add); aten.copy_(%x, %add)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture import origins
from refcompiler.capture.regions import inline_regions
from refcompiler.functionalize import composites, decompositions, layers, provenance, repairs, updates
from refcompiler.functionalize.loops import with_loops
from refcompiler.functionalize.loops.looper import Looper
from refcompiler.functionalize.loops.steps import Tracer
from refcompiler.ir.errors import OperandError, RefcompilerError
from refcompiler.options import Options


class Traced(NamedTuple):
    graph: fx.GraphModule  # with the backward in it, if the convention trains
    convention: internals.Convention


def functionalize(
    captured: fx.GraphModule, inputs: Sequence[Any], options: Options, halves: Callable[[Traced], Sequence[Any]]
) -> Traced:
    """`halves` gives the forward and the backward of a loop's step."""
    log, table = internals.TracingLog(), decompositions.table(options.extensions)
    trace = functools.partial(internals.trace_to_aten, decompositions=table)
    try:
        inline_regions(captured)
        with (
            log,
            composites.as_in_eager(captured),
            internals.correcting_fake_results(repairs.true_results, repairs.METAS),
        ):
            looper = Looper(Tracer(trace, lambda *step: halves(Traced(*step))[:2]), options.target)
            rolled = with_loops(captured, looper)
            with internals.tracing_once(layers.repeated_layers(rolled)):
                traced = Traced(*trace(rolled, inputs))
            updates.view_inputs_themselves(*traced)
    except (RefcompilerError, *internals.REQUESTS_TO_DYNAMO):
        raise
    except Exception as error:
        at = log.failed_in(error)
        origin = origins.origin_of(at) if isinstance(at, fx.Node) else at and origins.origin_of_derivative(*at)
        if origin and (call := internals.failed_call(error)) and repairs.eager_refuses(*call):
            mistake = str(error).partition("\n\nWhile executing")[0]
            raise OperandError(f"{mistake}\n  in {origin}", stage="functionalize", origins=[origin]) from error
        raise origins.failure("functionalize", origin, error) from error
    origins.name_inputs(traced.graph, origins.user_names(captured))
    if traced.convention.trains and rolled is captured:
        provenance.name_results(traced.graph, captured)
    return traced
