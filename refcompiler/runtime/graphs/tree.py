"""Runs a region by replaying one of its recordings, and decides when to make another.

A recording has frozen the region's numbers, the addresses of its inputs, and the slots that its outputs go to. It can
be replayed when the first two match and the slots are free. A backward that reads the slots of one forward recording
is thus that recording's child, and an output that is still held makes a branch. Only temporaries live in the device's
graph pool, and none outlives a replay, so recordings may run in any order.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Device, GraphDriver
from refcompiler.ir.errors import raise_fault
from refcompiler.ir.plan import Launch
from refcompiler.runtime import host
from refcompiler.runtime.graphs.regions import Region, with_outputs_given
from refcompiler.runtime.graphs.slots import Layout, Slot, resident, span, with_headroom
from refcompiler.torch_internals import Boxed

log = logging.getLogger("refcompiler")

MOST_BRANCHES = 4  # recordings that differ only in their output slots
MOST_RECORDINGS = 128  # of one region; a layer that a model repeats needs one or two for each repeat
CALLS_PER_CAPTURE = 100  # beyond the first MOST_RECORDINGS, so that a program that never settles wastes little time
MOST_SIGNATURES = 1024

_address_of = torch.Tensor.data_ptr


@dataclass
class Pool:
    """Lives as long as a recording uses it. PyTorch does not allow a pool to be used again after its last graph."""

    handle: Any


class Tree:
    """What the recordings on one device share."""

    def __init__(self, device: Device, index: int | None, driver: GraphDriver) -> None:
        self.device, self.index, self.driver = device, index, driver
        self.lock = threading.RLock()
        self.counts: Counter[str] = Counter()  # of "captures", "replays" and "ungraphed" runs
        self._pool: Callable[[], Pool | None] = lambda: None

    def pool(self) -> Pool:
        pool = self._pool() or Pool(self.driver.new_pool())
        self._pool = weakref.ref(pool)
        return pool

    def raise_faults(self, place: str) -> None:
        if fault := self.device.pending_faults(self.index):
            raise_fault(fault, place)


@functools.cache
def tree_of(device: Device, index: int | None) -> Tree | None:
    driver = device.graph_driver(index)
    return None if driver is None else Tree(device, index, driver)


@dataclass(eq=False)
class Recording:
    copied: dict[int, tuple[Slot, Layout]]  # by position, the inputs that it reads from a slot of its own
    outputs: dict[int, tuple[Slot, Layout]]
    results: list[Any]  # with None for each of `outputs`; other results follow from the sizes alone
    pool: Pool
    graph: Any = None
    last_used: int = 0
    orphaned: bool = False  # whether memory that it reads in place has been freed
    watchers: list[Any] = field(default_factory=list)

    def is_ready(self) -> bool:
        return not self.orphaned and all(slot.is_free() for slot, _ in self.outputs.values())

    def is_spent(self) -> bool:
        return self.orphaned or not all(slot.is_intact() for slot, _ in self.outputs.values())

    def watch(self, tensors: Sequence[torch.Tensor]) -> None:
        itself = weakref.ref(self)  # a cycle would keep the slots until the collector runs

        def orphan(_: object) -> None:
            if recording := itself():
                recording.orphaned = True

        self.watchers = [weakref.ref(x.untyped_storage(), orphan) for x in tensors]


class RegionRunner:
    """Stands for a region in the plan that calls it."""

    def __init__(self, region: Region, tree: Tree, link: Callable[..., Boxed]) -> None:
        self.region, self.tree, self._link = region, tree, link
        self.refusal: str | None = None  # why it turned out that the region cannot be recorded
        self.recordings: dict[Any, list[Recording]] = {}
        self._run = link(region.plan)
        self._warm: dict[Any, list[Any]] = {}  # for each signature, the results of a run, with Layouts for tensors
        self._first_seen: list[tuple[Callable[[], object], int]] = []  # the storage and address of each input
        self._moving: list[int] = []  # the inputs that have not always been those
        self._written_before: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._calls = self._captures = 0
        launches = (i for i in region.plan.instructions if isinstance(i, Launch))
        faulting = (origin for i in launches if region.plan.kernels[i.kernel].can_fault for origin in i.origins)
        self._place = "\n  in ".join(dict.fromkeys(map(str, faulting)))

    def __call__(self, *args: Any) -> Sequence[Any]:
        tree, tensors = self.tree, args[: self.region.tensor_count]
        if not self._calls and not all(map(_is_ordinary, tensors)):
            self.refusal = "an input is sparse, conjugated or of a tensor subclass"
        with tree.lock:
            if self.refusal is None and tree.driver.ready():
                self._calls += 1
                signature = self._signature(args)
                # A dispatch mode expects to see each library call, and a replay would show it none.
                if not internals.dispatch_modes_active():
                    recording = self._find((signature, self._addresses(tensors))) or self._record(signature, args)
                    if recording:
                        return self._replay(recording, tensors)
                if signature not in self._warm:
                    return self._warm_up(signature, args)
            tree.counts["ungraphed"] += 1
        return self._run(list(args))

    def _signature(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """All that a recording freezes, beside addresses. Floats go by their bits: 0.0 is not -0.0, and NaN is NaN."""
        count = self.region.tensor_count
        return (
            tuple([x.hex() if isinstance(x, float) else x for x in args[count:]]),
            self.region.symbolic and tuple([(x.shape, x.stride()) for x in args[:count]]),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )

    def _addresses(self, tensors: Sequence[torch.Tensor]) -> tuple[int | None, ...]:
        """Where each input is read, or None for one that is copied to a slot."""
        addresses: list[int | None] = list(map(_address_of, tensors))
        for k in self._moving:
            storage = tensors[k].untyped_storage()
            if not (storage in resident or storage in self._written_before or internals.stays_in_place(tensors[k])):
                addresses[k] = None
        return tuple(addresses)

    def _find(self, key: Any) -> Recording | None:
        return next((recording for recording in self.recordings.get(key, ()) if recording.is_ready()), None)

    def _warm_up(self, signature: Any, args: Sequence[Any]) -> Sequence[Any]:
        """The first call is an ordinary one, in which kernels are loaded and tuned and libraries set themselves up."""
        self.tree.counts["ungraphed"] += 1
        self._note_movement(args[: self.region.tensor_count])
        results = self._run(list(args))
        if len(self._warm) >= MOST_SIGNATURES:
            del self._warm[next(iter(self._warm))]
        self._warm[signature] = [Layout.of(x) if isinstance(x, torch.Tensor) else x for x in results]
        return results

    def _replay(self, recording: Recording, tensors: Sequence[torch.Tensor]) -> list[Any]:
        tree, written = self.tree, self.region.written
        for k, (slot, layout) in recording.copied.items():
            extent = layout.extent
            span(slot.memory, extent).copy_(span(tensors[k], extent))
        tree.driver.replay(recording.graph)
        for k in written.intersection(recording.copied):
            slot, layout = recording.copied[k]
            internals.reinterpret(tensors[k], layout.shape, layout.strides, 0).copy_(slot.lend(layout))
            # If this one comes back it is a cache or a running statistic, and worth a recording of its own.
            self._written_before.add(tensors[k].untyped_storage())
        recording.last_used = self._calls
        tree.counts["replays"] += 1
        results = recording.results.copy()
        for k, (slot, layout) in recording.outputs.items():
            results[k] = slot.lend(layout)
        tree.raise_faults(self._place)
        return results

    # Making a recording

    def _record(self, signature: Any, args: Sequence[Any]) -> Recording | None:
        if signature not in self._warm:
            return None
        tensors = args[: self.region.tensor_count]
        self._note_movement(tensors)
        addresses = self._addresses(tensors)
        key = signature, addresses
        if found := self._find(key):
            return found
        if self._captures >= MOST_RECORDINGS + self._calls // CALLS_PER_CAPTURE:
            return None
        if sum(not recording.is_spent() for recording in self.recordings.get(key, ())) >= MOST_BRANCHES:
            return None
        # An earlier kernel's fault must be raised now. During capture it would pass for a failure to record.
        self.tree.device.synchronize(self.tree.index)
        self.tree.raise_faults("")
        self._captures += 1
        self._forget(Recording.is_spent)
        if len(everything := self._all()) >= MOST_RECORDINGS:
            oldest = min(everything, key=lambda recording: recording.last_used)
            self._forget(lambda recording: recording is oldest)
        del everything
        results = self._warm[signature]
        copied = {k: Layout.of(tensors[k]) for k, address in enumerate(addresses) if address is None}
        outputs = {k: x for k, x in enumerate(results) if isinstance(x, Layout)}
        try:
            recording = Recording(
                self._slots(copied, lambda recording: recording.copied),
                self._slots(outputs, lambda recording: recording.outputs),
                [None if isinstance(x, Layout) else x for x in results],
                self.tree.pool(),
            )
            recording.graph = self.tree.driver.capture(self._work(recording, args), recording.pool.handle)
        except Exception as error:
            # Nothing has run, so the call can still be made in the ordinary way.
            self.refusal = f"capture failed: {str(error).strip().partition(chr(10))[0]}"
            self.recordings.clear()
            log.warning("%s runs without a device graph from now on: %s", self.region.plan.name, self.refusal)
            return None
        recording.watch([x for k, x in enumerate(tensors) if k not in copied])
        self.recordings.setdefault(key, []).append(recording)
        self.tree.counts["captures"] += 1
        return recording

    def _note_movement(self, tensors: Sequence[torch.Tensor]) -> None:
        """An input is taken to stay where it is, until it is first seen elsewhere."""
        self._first_seen = self._first_seen or [(weakref.ref(x.untyped_storage()), x.data_ptr()) for x in tensors]
        moving = set(self._moving)
        for k, (x, (storage, address)) in enumerate(zip(tensors, self._first_seen, strict=True)):
            if internals.stays_in_place(x):
                resident.add(x.untyped_storage())  # the backward is given views of it
            if storage() is not x.untyped_storage() or address != x.data_ptr():
                moving.add(k)
        self._moving = sorted(moving)

    def _all(self) -> list[Recording]:
        return [recording for branches in self.recordings.values() for recording in branches]

    def _forget(self, condition: Callable[[Recording], bool]) -> None:
        kept = {key: [each for each in branches if not condition(each)] for key, branches in self.recordings.items()}
        self.recordings = {key: branches for key, branches in kept.items() if branches}

    def _slots(
        self, layouts: dict[int, Layout], side: Callable[[Recording], dict[int, tuple[Slot, Layout]]]
    ) -> dict[int, tuple[Slot, Layout]]:
        """Recordings share the slots of each position, so a branch costs only the memory of what is still held."""
        chosen, outgrown, inference = {}, set(), torch.is_inference_mode_enabled()
        sides = [side(recording) for recording in self._all()]
        for k, layout in layouts.items():
            known = dict.fromkeys(each[k][0] for each in sides if k in each)
            free = [slot for slot in known if slot.is_free() and slot.memory.is_inference() == inference]
            slot = next((slot for slot in free if slot.capacity >= layout.extent), None)
            if slot is None:
                outgrown.update(free)
                capacity = with_headroom(layout.extent) if self.region.symbolic else layout.extent
                slot = Slot(capacity, layout.dtype, self.region.device)
            chosen[k] = slot, layout
        # Smaller shapes are recorded again in the new slots. So memory follows the largest shape, not the sum of all.
        self._forget(lambda recording: any(slot in outgrown for slot, _ in side(recording).values()))
        return chosen

    @functools.cached_property
    def _into_slots(self) -> tuple[Boxed, list[int]]:
        plan, given = with_outputs_given(self.region)
        return self._link(plan, recorded=True), given

    def _work(self, recording: Recording, args: Sequence[Any]) -> Callable[[], None]:
        run, given = self._into_slots
        inputs = list(args)
        for k, (slot, layout) in recording.copied.items():
            inputs[k] = slot.lend(layout)
        outputs = {k: slot.lend(layout) for k, (slot, layout) in recording.outputs.items()}

        def work() -> None:
            results = run([*inputs, *(outputs[k] for k in given)])
            # The library allocates its own results, and does so in the pool.
            for k in sorted(outputs.keys() - given):
                layout = recording.outputs[k][1]
                span(outputs[k], layout.extent).copy_(span(host.conform(results[k], *layout), layout.extent))

        return work


def _is_ordinary(x: Any) -> bool:
    plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return plain and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
