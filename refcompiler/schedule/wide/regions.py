"""Finds the wide matrices of a program. A *region* is one of them, in all the forms that it takes until it is reduced.

    logits  = call aten.mm(h, w.T)                   the seed: a product, or a Map over two thin tensors
    shifted = logits[i0, i1] - top[i0]               wide values
    total   = sum over i1 of exp(shifted[i0, i1])    a sink

The states of a loop are such a matrix too, if they are expanded from smaller tensors and reduced again. So are the
large images that a lone convolution gives, which then stay in cache until they have been pooled or normalized.
Nothing outside a region needs one of its wide values, so the scheduler is free to compute those in any pieces.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from refcompiler.backends.device import Targets
from refcompiler.ir import expr as ex
from refcompiler.ir import index as ix
from refcompiler.ir import program as pg
from refcompiler.schedule.wide.accesses import accesses_of, is_convolution, is_matmul


@dataclass(frozen=True, eq=False)
class Region:
    values: frozenset[ex.Value]  # the wide ones
    steps: tuple[pg.Step, ...]  # all that write or read one of those, in order
    seeds: tuple[pg.Step, ...]
    # The elements of the largest value and of the smallest. They differ where a distance is a sum over coordinates.
    size: int
    area: int

    @property
    def has_products(self) -> bool:
        return is_matmul(self.seeds[0])

    @property
    def has_images(self) -> bool:
        return is_convolution(self.seeds[0])

    @property
    def has_states(self) -> bool:
        return any(map(_is_recurrence, self.steps))

    def is_thin(self, elements: int) -> bool:
        return elements * (pg.EXPANDED if self.has_states else pg.THIN) <= self.area

    def derived(self) -> set[ex.Value]:
        """The wide values that follow from a seed. A mask, for one, does not."""
        found = {value for seed in self.seeds for value in seed.writes}
        for step in self.steps:
            if not found.isdisjoint(step.reads):
                found.update(self.values.intersection(step.writes))
        return found


def is_large(value: ex.Value, program: pg.Program, targets: Targets) -> bool:
    if len(value.shape) < 2 or value not in program.strides or (device := targets(value.device)) is None:
        return False
    elements = program.typical(*value.shape) * (1 if type(value.numel) is int else pg.ROOM_TO_GROW)
    return elements >= device.capabilities.smallest_wide_matrix


def wide_regions(program: pg.Program, targets: Targets) -> list[Region]:
    writer = {value: step for step in program.steps for value in step.writes if is_large(value, program, targets)}
    if not writer:
        return []
    readers = defaultdict[ex.Value, list[pg.Step]](list)
    for step in program.steps:
        for value in step.reads:
            readers[value].append(step)
    kept = {*program.returned, *(value for value in writer if program.root(value) in program.inputs)}
    free = [
        value
        for value, step in writer.items()
        if value not in kept and all(accesses_of(each) for each in (step, *readers[value]))
    ]
    pending = dict.fromkeys(sorted(free, key=lambda value: -program.typical(*value.shape)))
    turn, regions = {step: position for position, step in enumerate(program.steps)}, list[Region]()

    def add(values: list[ex.Value], is_seed: Callable[[pg.Step], bool]) -> None:
        touching = sorted({step for value in values for step in (writer[value], *readers[value])}, key=turn.__getitem__)
        writers = [step for step in touching if step.writes[0] in values]
        seeds = (
            list(filter(is_convolution, writers)) or list(filter(is_matmul, writers)) or list(filter(is_seed, writers))
        )
        sizes = [program.typical(*value.shape) for value in values]
        region = Region(frozenset(values), tuple(touching), tuple(seeds), max(sizes), min(sizes))
        if seeds and _is_reduced_again(region, program):
            regions.append(region)

    def take(first: ex.Value, neighbours: Callable[[pg.Step, ex.Value], Iterable[ex.Value]]) -> list[ex.Value]:
        values = [first]
        del pending[first]
        for value in values:
            # A product's operands and its result are different matrices.
            for step in (step for step in (writer[value], *readers[value]) if not is_matmul(step)):
                for other in filter(pending.__contains__, neighbours(step, value)):
                    del pending[other]
                    values.append(other)
        return values

    def as_large(step: pg.Step, value: ex.Value) -> Iterable[ex.Value]:
        size = program.typical(*value.shape)
        return (x for x in (*step.reads, *step.writes) if program.typical(*x.shape) * pg.EXPANDED > size)

    def not_thin(step: pg.Step, value: ex.Value) -> Iterable[ex.Value]:
        size = program.typical(*value.shape)
        return *(x for x in step.reads if program.typical(*x.shape) * pg.THIN > size), *step.writes

    for state in (value for value in free if _is_recurrence(writer[value]) and value in pending):
        states = take(state, as_large)
        add(states, lambda step, wide=frozenset(states): _is_recurrence(step) or wide.isdisjoint(step.reads))  # type: ignore[misc]
    while pending:
        add(take(next(iter(pending)), not_thin), lambda step: _is_pairwise(step, program))
    return regions


def _is_recurrence(step: pg.Step) -> bool:
    return isinstance(step, pg.Scan) and step.is_serial


def _is_pairwise(step: pg.Step, program: pg.Program) -> bool:
    """Whether it meets each row of one thin tensor with each of another."""
    if not isinstance(step, pg.Map | pg.Reduce):
        return False
    size, axes = program.typical(*step.extents), set(ix.axes(len(step.extents)))
    are_thin = all(program.typical(*load.value.shape) * pg.THIN <= size for load in step.loads)
    return are_thin and len({frozenset(axes & load.symbols) for load in step.loads} - {frozenset()}) > 1


def _is_reduced_again(region: Region, program: pg.Program) -> bool:
    def is_as_large(value: ex.Value) -> bool:
        return value not in region.values and 4 * program.typical(*value.shape) > region.size

    if region.has_images or any(map(is_convolution, region.steps)):
        # The layers of a network agree on a layout, which does not reach into a loop.
        return region.has_images and sum(map(is_convolution, program.steps)) < pg.NETWORK
    others = [step for step in region.steps if not is_matmul(step)]
    if any(is_as_large(value) for step in others for value in step.writes):
        return False
    if not region.has_products:
        return not any(is_as_large(value) for step in others for value in step.reads)
    # Between two layers of a network lies a matrix that is a few times as wide as they are. That is no burden.
    is_between_products = any(is_matmul(step) and step not in region.seeds for step in region.steps)
    shapes = [(seed.writes[0].shape[-1], seed.args[-2].shape[-1]) for seed in region.seeds]  # type: ignore[attr-defined]
    return not is_between_products or any(program.typical(n) > pg.WIDE * program.typical(k) for n, k in shapes)
