"""The passes that take a kernel to what the Triton printer prints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from refcompiler.backends.triton import matrices, reductions, uniform, unswitch
from refcompiler.backends.triton.tiling import GpuConfig
from refcompiler.ir import expr as ex
from refcompiler.ir import tile
from refcompiler.ir.kernel import Kernel
from refcompiler.ir.tile import nodes as tl


def lower(kernel: Kernel, config: GpuConfig) -> Iterator[tile.Step]:
    """The passes whose results the evaluator can run."""
    for step in tile.lower(
        kernel, config, [uniform.find_scalars, reductions.defer_reductions, matrices.narrow_operands]
    ):
        yield step
    for run in (reductions.reduce_in_two_steps, unswitch.unswitch):
        if (function := run(step.function)) is not step.function:
            yield (step := tile.Step(run.__name__, function))


def for_printing(kernel: Kernel, config: GpuConfig) -> tl.Function:
    *_, (_, function) = lower(kernel, config)
    function = matrices.load_runs_once(function, min(each.get("RBLOCK", 1) for each in config.candidates))
    return synchronize(matrices.approximate_exponentials(function))


@dataclass(frozen=True)
class Barrier(tl.Statement):
    """All the threads of a program wait for each other."""


def synchronize(function: tl.Function) -> tl.Function:
    """The threads of a program do not run in lockstep, so they must wait wherever one may touch another's element."""

    def in_body(body: tl.Body) -> Iterator[tl.Statement]:
        has_waited = False
        for s in body:
            if isinstance(s, tl.Update) and not s.atomic:
                yield from [_as_plain_store(s), Barrier()]  # the next iteration may meet this one
                continue
            if isinstance(s, tl.Store) and s.buffer in function.kernel.read and not has_waited:
                yield Barrier()  # the thread that overwrites an element need not be the only one that reads it
                has_waited = True
            has_waited &= isinstance(s, tl.Store)
            yield s

    return replace(function, body=tl.each_body(function.body, in_body))


def _as_plain_store(update: tl.Update) -> tl.Update:
    if update.combiner is None:
        return update
    old = ex.cast(ex.Load(update.buffer, (update.address,)), update.value.dtype)
    return replace(update, value=update.combiner.combine([old], [update.value])[0], combiner=None)
