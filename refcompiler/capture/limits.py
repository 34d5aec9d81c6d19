"""The largest graph that we take. Time grows in step with size, so past it a compile would only seem to hang."""

from __future__ import annotations

from refcompiler import torch_internals as internals
from refcompiler.ir.errors import CompileError

MOST_NODES = 200_000  # inputs count too; a transformer layer with its backward has a few hundred


def check_size(nodes: int, stage: str) -> None:
    if nodes > MOST_NODES:
        raise CompileError(
            f"stage '{stage}' was refused: the graph would have more than {MOST_NODES:,} nodes. Tracing unrolls "
            "Python loops, so compile the body of a long loop, or one block of the model, and not the whole",
            stage=stage,
        )


internals.size_checks.append(lambda nodes: check_size(nodes, "capture"))
