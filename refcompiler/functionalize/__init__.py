"""Functionalize: AOTAutograd turns a captured graph into ATen ops with no mutation, and adds the backward.

For example:

    x.add_(1); return x.sum()      ->      %add = aten.add(%x, 1); %sum = aten.sum(%add); aten.copy_(%x, %add)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.capture import origins
from refcompiler.capture.regions import inline_regions
from refcompiler.functionalize import composites, decompositions, repairs
from refcompiler.ir.errors import RefcompilerError
from refcompiler.options import NONE, Extensions
from refcompiler.runtime.overlap import guard_overlap
from refcompiler.torch_internals import Boxed


def functionalize(
    captured: fx.GraphModule,
    inputs: Sequence[Any],
    partition: Callable[..., tuple[fx.GraphModule, fx.GraphModule]],
    compile_graph: Callable[[fx.GraphModule, str], Boxed],
    extensions: Extensions = NONE,
) -> Callable[..., Any]:
    """Gives `compile_graph` one "inference" graph, or a "forward" one now and a "backward" one when first needed."""
    names = origins.user_names(captured)

    def compile_named(graph: fx.GraphModule, role: str) -> Boxed:
        origins.name_inputs(graph, names)
        return compile_graph(graph, role)

    log, table = internals.TracingLog(), decompositions.table(extensions)
    try:
        inline_regions(captured)
        with log, composites.as_in_eager(captured), internals.correcting_fake_results(repairs.true_results):
            compiled = internals.trace_to_aten(captured, inputs, compile_named, partition, table)
    except (RefcompilerError, *internals.REQUESTS_TO_DYNAMO):
        raise
    except Exception as error:
        at = log.failed_in(error)
        origin = origins.origin_of(at) if isinstance(at, fx.Node) else at and origins.origin_of_derivative(*at)
        raise origins.failure("functionalize", origin, error) from error
    return internals.not_traced(guard_overlap(compiled, captured, inputs, internals.mutated_inputs(len(inputs))))
