"""Runs a region by replaying one of its recordings, and decides when to make another.

A recording has frozen the region's numbers, the addresses of its inputs, and the slots that its outputs go to. It can
be replayed when the first two match and the slots are free. A backward that reads the slots of one forward recording
is thus that recording's child, and an output that is still held makes a branch. Only temporaries live in the device's
shared pool, and none outlives a replay, so recordings may run in any order. One that adopts results from the library
has a pool to itself, and runs only while none of those is held.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from refcompiler import torch_internals as internals
from refcompiler.backends.device import Device, GraphDriver
from refcompiler.ir.errors import DeviceError, raise_fault
from refcompiler.ir.layout import Layout
from refcompiler.ir.plan import Call, Launch, Plan
from refcompiler.runtime import host
from refcompiler.runtime.graphs import placement
from refcompiler.runtime.graphs.regions import Region, with_given
from refcompiler.runtime.graphs.slots import Pool, Slot, resident, slot_of, span, with_headroom
from refcompiler.torch_internals import Boxed

log = logging.getLogger("refcompiler")

MOST_BRANCHES = 4  # recordings that differ only in their output slots
MOST_RECORDINGS = 128  # of one region; a layer that a model repeats needs one or two for each repeat
CALLS_PER_CAPTURE = 100  # beyond the first MOST_RECORDINGS, so that a program that never settles wastes little time
MOST_SIGNATURES = 1024

_address_of = torch.Tensor.data_ptr


class Tree:
    """What the recordings on one device share."""

    def __init__(self, device: Device, index: int | None, driver: GraphDriver) -> None:
        self.device, self.index, self.driver = device, index, driver
        self.lock = threading.RLock()
        self.counts: Counter[str] = Counter()  # of "captures", "replays" and "ungraphed" runs
        self._pool: Callable[[], Pool | None] = lambda: None
        # An emulator's driver stands in for the libraries too.
        pytorchs = functools.partial(internals.release_workspaces, device.name)
        self._release_workspaces = getattr(driver, "release_workspaces", pytorchs)

    def pool(self) -> Pool:
        pool = self._pool() or Pool(self.driver.new_pool())
        self._pool = weakref.ref(pool)
        return pool

    def capture(self, work: Callable[[], object], pool: Pool) -> Any:
        """Records a graph whose libraries have their scratch memory in its own pool, like any other temporary.

        PyTorch allocates one cuBLAS workspace for a stream, in whichever pool is current at the first product, and
        every later graph of that stream would freeze its address. It frees it when any one of them is destroyed
        (pytorch/pytorch#193402), and Inductor's graphs do so at each capture. So no workspace enters or leaves ours.
        """
        self._release_workspaces()
        try:
            return self.driver.capture(work, pool.handle)
        finally:
            self._release_workspaces()

    def raise_faults(self, place: str) -> None:
        if fault := self.device.pending_faults(self.index):
            raise_fault(fault, place)


@functools.cache
def tree_of(device: Device, index: int | None) -> Tree | None:
    driver = device.graph_driver(index)
    return None if driver is None else Tree(device, index, driver)


class Borrowed(NamedTuple):
    """A tensor in another recording's slot, which must not be kept alive from here."""

    slot: Callable[[], Any]
    layout: Layout
    offset: int = 0

    def tensor(self) -> torch.Tensor:
        return self.slot().lend(self.layout, self.offset)


@dataclass(eq=False)
class Recording:
    """Its dictionaries go by the position of an input or an output."""

    copied: dict[int, tuple[Slot, Layout]]  # the inputs that it reads from a slot of its own
    outputs: dict[int, tuple[Slot, Layout]]
    results: list[Any]  # with None for each tensor; other results follow from the sizes alone
    pool: Pool
    overwritten: dict[int, Borrowed]  # the inputs whose slots it takes for its own tensors
    sublet: dict[int, Borrowed]  # the outputs that it leaves in those
    adopted: dict[int, tuple[Slot, Layout]] = field(default_factory=dict)
    graph: Any = None
    last_used: int = 0
    orphaned: bool = False  # whether memory that it uses in place has been freed
    watchers: list[Any] = field(default_factory=list)

    def claim(self, args: list[Any]) -> bool:
        """Whether it can be replayed now. If so, the inputs that it overwrites have been taken out of `args`."""
        if self.orphaned or not all(slot.is_free() for slot, _ in self.outputs.values()):
            return False
        if self.adopted and not self.pool.is_idle():
            return False
        if any(slot_of(args[k]) is not each.slot() for k, each in self.overwritten.items()):
            return False
        for k in self.overwritten:
            args[k] = None
        if all(each.slot().is_free() for each in self.overwritten.values()):
            return True
        for k, each in self.overwritten.items():
            args[k] = each.tensor()
        return False

    def is_spent(self) -> bool:
        return self.orphaned or not all(slot.is_intact() for slot, _ in self.outputs.values())

    def watch(self, tensors: Sequence[torch.Tensor]) -> None:
        itself = weakref.ref(self)  # a cycle would keep the slots until the collector runs

        def orphan(_: object) -> None:
            if recording := itself():
                recording.orphaned = True

        needed = [*(x.untyped_storage() for x in tensors), *(each.slot() for each in self.overwritten.values())]
        self.watchers = [weakref.ref(each, orphan) for each in needed]


class RegionRunner:
    """Stands for a region in the plan that calls it. It adds to `waiting` each op that it sees wait for the device."""

    def __init__(self, region: Region, tree: Tree, link: Callable[..., Boxed], waiting: set[str]) -> None:
        self.region, self.tree, self._link, self._waiting = region, tree, link, waiting
        self.refusal: str | None = None  # why it turned out that the region cannot be recorded
        self.recordings: dict[Any, list[Recording]] = {}
        self._warm: dict[Any, list[Any]] = {}  # for each signature, the results of a run, with Layouts for tensors
        self._first_seen: list[tuple[Callable[[], object], int]] = []  # the storage and address of each input
        self._moving: list[int] = []  # the inputs that have not always been those
        self._written_before: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._sublets = True  # until an output of its was still held when the slot's owner wanted it back
        self._lingering: set[int] = set()  # the outputs that were still held when the rest of their pool was free
        self._calls = self._captures = 0
        launches = (i for i in region.plan.instructions if isinstance(i, Launch))
        faulting = (origin for i in launches if region.plan.kernels[i.kernel].can_fault for origin in i.origins)
        self._place = "\n  in ".join(dict.fromkeys(map(str, faulting)))

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        """It empties the list. Nothing else here may hold an input, or its slot would never be seen to be free."""
        tree = self.tree
        if not self._calls and not all(map(internals.is_plain, args[: self.region.tensor_count])):
            self.refusal = "an input is sparse, conjugated or of a tensor subclass"
        with tree.lock:
            if self.refusal is None and tree.driver.ready():
                self._calls += 1
                signature = self._signature(args)
                # A dispatch mode expects to see each library call, and a replay would show it none.
                if not internals.dispatch_modes_active():
                    recording = self._find((signature, self._addresses(args)), args) or self._record(signature, args)
                    if recording:
                        return self._replay(recording, args)
                if signature not in self._warm:
                    return self._warm_up(signature, args)
            tree.counts["ungraphed"] += 1
        return self._run(args)

    @functools.cached_property
    def _run(self) -> Boxed:
        return self._link(self.region.plan)

    def _watched(self, plan: Plan, recorded: bool) -> Boxed:
        """A wait would break a capture, and PyTorch's generator with it, so there it is stopped before it starts."""
        waiting, device_type = self._waiting, self.region.device.type

        def call(path: str, *args: Any, **kwargs: Any) -> Any:
            def notify() -> None:
                waiting.add(path)
                if recorded:
                    raise DeviceError(f"{path} waits for the device, which is not allowed during capture")

            with internals.watching_for_waits(device_type, notify):
                return host.operator(path)(*args, **kwargs)

        callees = {i.op: functools.partial(call, i.op.path) for i in plan.instructions if isinstance(i, Call)}
        return self._link(plan, recorded=recorded, callees=callees)

    def _signature(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """All that a recording freezes, beside addresses. Floats go by their bits: 0.0 is not -0.0, and NaN is NaN."""
        count = self.region.tensor_count
        return (
            tuple([x.hex() if isinstance(x, float) else x for x in args[count:]]),
            self.region.symbolic and tuple([(x.shape, x.stride()) for x in args[:count]]),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        )

    def _addresses(self, args: Sequence[Any]) -> tuple[int | None, ...]:
        """Where each input is read, or None for one that is copied to a slot."""
        tensors = args[: self.region.tensor_count]
        addresses: list[int | None] = list(map(_address_of, tensors))
        for k in self._moving:
            storage = tensors[k].untyped_storage()
            if not (storage in resident or storage in self._written_before or internals.stays_in_place(tensors[k])):
                addresses[k] = None
        return tuple(addresses)

    def _find(self, key: Any, args: list[Any]) -> Recording | None:
        return next((recording for recording in self.recordings.get(key, ()) if recording.claim(args)), None)

    def _warm_up(self, signature: Any, args: list[Any]) -> Sequence[Any]:
        """The first call is an ordinary one, in which kernels are loaded and tuned and libraries set themselves up."""
        self.tree.counts["ungraphed"] += 1
        self._note_movement(args[: self.region.tensor_count])
        results = self._watched(self.region.plan, recorded=False)(args)
        if len(self._warm) >= MOST_SIGNATURES:
            del self._warm[next(iter(self._warm))]
        self._warm[signature] = [Layout.of(x) if isinstance(x, torch.Tensor) else x for x in results]
        return results

    def _replay(self, recording: Recording, tensors: list[Any]) -> list[Any]:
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
        tensors.clear()
        for k, (slot, layout) in recording.outputs.items():
            results[k], slot.tenant = slot.lend(layout), None
        for k, (slot, layout) in recording.adopted.items():
            results[k] = slot.lend(layout)
        for k, each in recording.sublet.items():
            results[k], each.slot().tenant = each.tensor(), weakref.ref(self)
        tree.raise_faults(self._place)
        return results

    # Making a recording

    def _record(self, signature: Any, args: list[Any]) -> Recording | None:
        if signature not in self._warm:
            return None
        self._note_movement(args[: self.region.tensor_count])
        addresses = self._addresses(args)
        key = signature, addresses
        if found := self._find(key, args):
            return found
        if self._captures >= MOST_RECORDINGS + self._calls // CALLS_PER_CAPTURE:
            return None
        self._retreat()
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
        try:
            recording = self._capture(self._warm[signature], addresses, args)
        except Exception as error:
            # Nothing has run, so the call can still be made in the ordinary way.
            self.refusal = f"capture failed: {str(error).strip().partition(chr(10))[0]}"
            self.recordings.clear()
            log.warning("%s runs without a device graph from now on: %s", self.region.plan.name, self.refusal)
            return None
        recording.watch([args[k] for k, address in enumerate(addresses) if address is not None])
        self.recordings.setdefault(key, []).append(recording)
        self.tree.counts["captures"] += 1
        return recording

    def _retreat(self) -> None:
        """Gives up each saving of memory that this program has shown to cost a second copy instead."""
        for recording in self._all():
            for slot, _ in recording.outputs.values():
                if slot.tenant and not slot.is_free():
                    recording.orphaned = True
                    if tenant := slot.tenant():
                        tenant._sublets = False
                        tenant._forget(lambda each: bool(each.sublet))
            sizes = {k: layout.nbytes for k, (_, layout) in recording.adopted.items()}
            held = [k for k, (slot, _) in recording.adopted.items() if not slot.is_free()]
            if held and 2 * sum(sizes[k] for k in held) < sum(sizes.values()):
                self._lingering.update(held)
                self._forget(lambda each, pool=recording.pool: each.pool is pool)  # type: ignore[misc]

    def _given_up(self, args: list[Any]) -> dict[int, Slot]:
        """The inputs that lie in slots which nobody else holds."""
        borrowed, inference = {}, torch.is_inference_mode_enabled()
        for k in range(self.region.tensor_count):
            slot = slot_of(args[k])
            if slot and slot.memory.nbytes >= placement.SMALLEST_SAVING and slot.memory.is_inference() == inference:
                borrowed[k], args[k] = _borrowed(args[k]), None
        given = {k: each.slot() for k, each in borrowed.items() if each.slot().is_free()}
        for k, each in borrowed.items():
            args[k] = each.tensor()
        return given

    def _capture(self, results: list[Any], addresses: Sequence[int | None], args: list[Any]) -> Recording:
        tree, tensors, given = self.tree, placement.Tensors(self.region.plan, args), self._given_up(args)
        placed = tensors.in_given_slots(given, self._sublets)
        adopted = tensors.worth_adopting(placed, self._lingering)
        outputs = {k: x for k, x in enumerate(results) if isinstance(x, Layout) and k not in adopted}
        sublet = {k: placed[name] for k, name in enumerate(tensors.outputs) if name in placed}
        copied = {k: Layout.of(args[k]) for k, address in enumerate(addresses) if address is None}
        idle = (each.pool for each in self._all() if each.adopted and each.pool.is_idle())
        recording = Recording(
            self._slots(copied, lambda recording: recording.copied),
            self._slots({k: x for k, x in outputs.items() if k not in sublet}, lambda recording: recording.outputs),
            [None if isinstance(x, Layout) else x for x in results],
            (next(idle, None) or Pool(tree.driver.new_pool())) if adopted else tree.pool(),
            {k: _borrowed(args[k]) for k, slot in given.items() if slot in placed.values()},
            {k: Borrowed(weakref.ref(slot), outputs[k]) for k, slot in sublet.items()},
        )

        inputs = [x if k not in copied else recording.copied[k][0].lend(copied[k]) for k, x in enumerate(args)]
        targets = {tensors.outputs[k]: slot.lend(layout) for k, (slot, layout) in recording.outputs.items()}
        ours = {name: targets.pop(name) for name in tensors.allocated if name in targets}
        ours |= {name: slot.lend(tensors.layouts[name]) for name, slot in placed.items()}
        run, found = self._watched(with_given(self.region.plan, ours), recorded=True), {}

        def work() -> list[torch.Tensor]:
            made = dict(zip(tensors.outputs, run([*inputs, *ours.values()]), strict=True))
            # The library allocates its own results, and does so in the pool.
            for name, target in targets.items():
                layout = Layout.of(target)
                span(target, layout.extent).copy_(span(host.conform(made[name], **vars(layout)), layout.extent))
            kept = {k: host.conform(made[tensors.outputs[k]], **vars(results[k])) for k in adopted}
            found.update({k: x.data_ptr() for k, x in kept.items()})
            return list(kept.values())

        recording.graph = graph = tree.capture(work, recording.pool)
        for k, address in found.items():
            recording.adopted[k] = recording.pool.adopt(address, results[k], self.region.device, graph), results[k]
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
                slot = Slot(torch.empty(capacity, dtype=layout.dtype, device=self.region.device))
            chosen[k] = slot, layout
        # Smaller shapes are recorded again in the new slots. So memory follows the largest shape, not the sum of all.
        self._forget(lambda recording: any(slot in outgrown for slot, _ in side(recording).values()))
        return chosen


def _borrowed(x: torch.Tensor) -> Borrowed:
    return Borrowed(weakref.ref(slot_of(x)), Layout.of(x), int(x.storage_offset()))
