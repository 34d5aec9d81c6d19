"""Works out from its plans how much memory a call holds, so that it needs neither a run nor the device.

A call is its forward graphs in order, and then their backward graphs in the opposite order. Each plan says where a
tensor is allocated and where it is freed. What a forward saves stays until its backward frees it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from refcompiler.ir import index as ix
from refcompiler.ir import plan as pl
from refcompiler.pipeline import CompiledGraph
from refcompiler.runtime.batches import batch_launches


class Footprint(NamedTuple):
    peak_bytes: int
    saved_bytes: int


@dataclass(eq=False)
class _Storage:
    nbytes: int
    holders: int = 0


Held = tuple[_Storage, ...]  # what a tensor keeps alive: nothing for an input, and several for a library's view


class _Heap:
    def __init__(self) -> None:
        self.live = self.peak = 0

    def hold(self, storages: Iterable[_Storage]) -> Held:
        held = tuple(storages)
        for storage in held:
            self.live += storage.nbytes * (storage.holders == 0)
            storage.holders += 1
        self.peak = max(self.peak, self.live)
        return held

    def release(self, held: Held) -> None:
        for storage in held:
            storage.holders -= 1
            self.live -= storage.nbytes * (storage.holders == 0)

    def run(self, plan: pl.Plan, hints: dict[ix.Symbol, int], inputs: Sequence[Held] = ()) -> list[Held]:
        """Takes over what the first inputs hold, and returns what each output does."""
        laid_out = (i for i in plan.instructions if isinstance(i, pl.Allocate | pl.Conform))
        nbytes = {
            i.tensor: ix.estimate(ix.storage_extent(i.shape, i.strides), hints) * i.dtype.itemsize for i in laid_out
        }
        tensors = dict[Any, Held]()
        for name, held in zip(plan.inputs, inputs, strict=False):
            tensors[name] = tensors.get(name, ()) + held  # the inputs that it does not use are all None
        for i in plan.instructions:
            if isinstance(i, pl.Allocate):
                tensors[i.tensor] = tensors.pop(i.reuses) if i.reuses else self.hold([_Storage(nbytes[i.tensor])])
            elif isinstance(i, pl.Call):
                for body in i.bodies:
                    self.release(sum(self.run(body, hints), ()))
                viewed = [storage for name in pl.tensors_in(i.arguments) for storage in tensors.get(name, ())]
                for name in (name for name in pl.defines(i) if isinstance(name, str)):
                    tensors[name] = self.hold(viewed if i.aliases else [_Storage(nbytes.get(name, 0))])
            elif isinstance(i, pl.Free):
                for name in i.tensors:
                    self.release(tensors.pop(name, ()))
        outputs = [self.hold(s for name in pl.tensors_in([x]) for s in tensors.get(name, ())) for x in plan.outputs]
        self.release(sum(tensors.values(), ()))
        return outputs


def as_it_runs(graph: CompiledGraph) -> tuple[pl.Plan, int]:
    """The plan once its launches are batched, and the bytes of the workspace that then holds their temporaries."""
    sizes, executable = [0], graph.executable
    if executable.options.absent:
        return graph.plan, 0
    measuring: Any = {
        where: SimpleNamespace(capabilities=device.capabilities, batch=lambda *args: sizes.append(args[3]))
        for where, device in executable.devices.items()
    }
    plan, _ = batch_launches(graph.plan, measuring, executable.launchers)
    return plan, max(sizes)


def footprint(graphs: Sequence[CompiledGraph]) -> Footprint:
    heap, workspace = _Heap(), 0

    def run(graph: CompiledGraph, inputs: Sequence[Held] = ()) -> list[Held]:
        nonlocal workspace
        plan, needed = as_it_runs(graph)
        workspace = max(workspace, needed)
        return heap.run(plan, dict(graph.program.hints), inputs)

    saved: list[tuple[CompiledGraph, list[Held]]] = []
    results: list[Held] = []
    for graph in (graph for graph in graphs if graph.role != "backward"):
        outputs = run(graph)
        # The code between two graphs is not known. The results of one are taken to last until the next has run.
        heap.release(sum(results, ()))
        results = outputs[: graph.first_saved]
        saved.append((graph, outputs[len(results) :]))
    saved_bytes = sum(storage.nbytes for storage in {s for _, kept in saved for held in kept for s in held})
    backwards = {id(graph.captured): graph for graph in graphs if graph.role == "backward"}
    for forward, kept in reversed(saved):
        if backward := backwards.get(id(forward.captured)):
            run(backward, kept)
    return Footprint(heap.peak + workspace, saved_bytes)
