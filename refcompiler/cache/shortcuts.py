"""The ways round the pipeline for a captured graph: loading what an earlier process built, and calling it directly."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from refcompiler import torch_internals as internals
from refcompiler.backends.device import KernelSource
from refcompiler.cache import graph_cache
from refcompiler.ir.plan import Plan
from refcompiler.ir.program import Boundary, flat
from refcompiler.options import Options
from refcompiler.runtime import direct
from refcompiler.runtime.executable import Executable
from refcompiler.runtime.overlap import guard_overlap
from refcompiler.torch_internals import Boxed, Signature


class Built(NamedTuple):
    """As much of a compiled graph as it takes to run it."""

    plan: Plan
    sources: Mapping[torch.device, Sequence[KernelSource]]
    moved_outputs: tuple[int, ...]


class Shortcuts:
    def __init__(self, captured: fx.GraphModule, inputs: Sequence[Any], options: Options, use_cache: bool) -> None:
        self.options, self.use_cache = options, use_cache
        # A backward compiles long after this call, and must not keep its inputs alive until then.
        self._call_site: tuple[fx.GraphModule, Sequence[Any]] | None = captured, inputs
        self._input_count = len(inputs)
        self._key = graph_cache.key_of_captured(captured, inputs, options) if use_cache else None
        self._is_plain = graph_cache.has_plain_inputs(inputs) and internals.tracing_state() is not None
        self._signature: Signature | None = None
        self._built: list[Built] = []
        self._runs: list[Boxed] = []

    def load_all(self) -> Callable[..., Any] | None:
        """The captured graph's callable with no tracing at all, if the cache has it."""
        if (entry := graph_cache.load(self._key)) is None:
            return None
        self._signature, self._built = entry
        self._runs = [Executable(built.plan, built.sources, self.options).entry_point() for built in self._built]
        return self._wrap()

    def load_or_compile(
        self, aten: fx.GraphModule, role: str, boundary: Boundary, run_stages: Callable[[], Any]
    ) -> tuple[Boxed, tuple[int, ...]]:
        key = graph_cache.key_of_aten(aten, self.options, role, boundary) if self.use_cache else None
        if (built := graph_cache.load(key)) is not None:
            executable = Executable(built.plan, built.sources, self.options)
        else:
            compiled = run_stages()
            executable = compiled.executable
            built = Built(executable.plan, executable.sources, compiled.schedule.moved_outputs)
            graph_cache.save(key, built)
        self._built.append(built)
        self._runs.append(executable.entry_point())
        if role != "backward" and self._is_plain:
            is_static = all(internals.is_static(x) for node in aten.graph.nodes for x in flat(node.meta.get("val")))
            self._signature = internals.plain_signature(self._input_count) if is_static else None
        if self._is_complete():
            graph_cache.save(self._key, (self._signature, self._built))
        return self._runs[-1], built.moved_outputs

    def _is_complete(self) -> bool:
        plans = [built.plan for built in self._built]
        has_all = [plan.name for plan in plans] in (["inference"], ["forward", "backward"])
        return has_all and self._signature is not None and direct.fits(self._signature, plans, self._input_count)

    def direct_call(self) -> Callable[..., Any] | None:
        """After tracing: a callable that does without AOTAutograd's wrappers, for a plain inference graph."""
        call = self._wrap() if len(self._built) == 1 and self._is_complete() else None
        self._call_site = None
        return call

    def _wrap(self) -> Callable[..., Any]:
        assert self._signature is not None and self._call_site is not None
        captured, inputs = self._call_site
        if len(self._runs) == 1:
            call = direct.inference(self._runs[0], self._signature, inputs)
        else:
            forward, backward = self._runs
            call = direct.training(
                forward, backward, self._signature, [x is not None for x in self._built[1].plan.outputs]
            )
        return guard_overlap(call, captured, inputs, set(self._signature.mutated))
