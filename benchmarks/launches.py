"""What is counted of a plan for a GPU, whichever compiler made it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from benchmarks import ptx, sass

PROCESSORS = 132  # of an H100
LARGE = 4_000_000  # bytes; a launch that moves more should have a program for each processor

# Both compilers leave these to the library, so they would only dilute a comparison.
_SHARED_CALLS = re.compile(r"mm\b|convolution|attention")


class Launch(NamedTuple):
    """One of a generated kernel or, with no programs, of the library's."""

    kernel: str
    programs: int | None
    read: int  # bytes, counted again for each sweep over them
    written: int
    sectors: float  # that its warps ask of global memory
    instructions: float | None  # that its warps issue

    @property
    def moved(self) -> int:
        return self.read + self.written


def sectors_and_instructions(
    binary: Any, arguments: Sequence[int | str], grid: Sequence[int], index_bound: int
) -> tuple[float, float]:
    """Of one launch of a kernel that Triton has built for CUDA. The rest is as for `ptx.run`."""
    run = ptx.run(binary.asm["ptx"], arguments, grid, binary.metadata.num_warps, index_bound)
    return run.sectors, sass.issued_instructions(binary.asm["cubin"], run)


def library_launches(op: str, read: int, written: int) -> list[Launch]:
    """The library's code is not at hand, so a call is charged the least that it could touch."""
    if _SHARED_CALLS.search(op):
        return []
    return [Launch(op, None, read, written, (read + written) / ptx.SECTOR, None)]


@dataclass(frozen=True)
class Traffic:
    launches: int
    passes: float  # the bytes that are read, over those of the inputs and parameters
    moved: int
    fewest_programs: int | None  # of a large launch
    starved: float  # the share of `moved` that is in large launches which leave processors idle
    sectors: float
    instructions: float | None  # unknown if the library does a part of the work that counts

    @classmethod
    def of(cls, launches: Sequence[Launch], input_bytes: int) -> Self:
        moved, sectors = sum(each.moved for each in launches), sum(each.sectors for each in launches)
        large = [each for each in launches if each.programs is not None and each.moved > LARGE]
        passes = sum(each.read for each in launches) / input_bytes
        starved = sum(each.moved for each in large if each.programs < PROCESSORS) / max(moved, 1)
        fewest = min((each.programs for each in large), default=None)
        unknown = sum(each.sectors for each in launches if each.instructions is None)
        instructions = None if unknown > sectors / 50 else sum(each.instructions or 0 for each in launches)
        return cls(len(launches), passes, moved, fewest, starved, sectors, instructions)
