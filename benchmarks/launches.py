"""What is counted of a plan for a GPU, whichever compiler made it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

PROCESSORS = 132  # of an H100
LARGE = 4_000_000  # bytes; a launch that moves more should have a program for each processor


class Launch(NamedTuple):
    """One of a generated kernel. The library's are not counted."""

    kernel: str
    programs: int
    read: int  # bytes, counted again for each sweep over them
    written: int

    @property
    def moved(self) -> int:
        return self.read + self.written


@dataclass(frozen=True)
class Traffic:
    launches: int
    passes: float  # the bytes that are read, over those of the inputs and parameters
    moved: int
    fewest_programs: int | None  # of a large launch
    starved: float  # the share of `moved` that is in large launches which leave processors idle

    @classmethod
    def of(cls, launches: Sequence[Launch], input_bytes: int) -> Self:
        large, moved = [each for each in launches if each.moved > LARGE], sum(each.moved for each in launches)
        passes = sum(each.read for each in launches) / input_bytes
        starved = sum(each.moved for each in large if each.programs < PROCESSORS) / max(moved, 1)
        return cls(len(launches), passes, moved, min((each.programs for each in large), default=None), starved)
