"""The table that ends each kernel file, and says how the kernel is compiled and launched."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

ALIGNMENT = 16  # Triton's one divisibility hint: of an address in bytes, or of an integer
MAX_BLOCK = 1 << 20  # the most elements that Triton allows in a block
INT32_REACH = (1 << 31) - 2 * MAX_BLOCK  # the masked lanes of the last block must not wrap either
FAULTS, FLOAT8 = "faults", "FLOAT8"
_USUAL = [("copies", 1), ("parts", ()), ("float8", False), ("largest", {})]
_HEADING = "\nLAUNCH = "

# A size for each block parameter, "num_warps", and "num_stages" if the loads of a loop are pipelined.
Config = dict[str, int]
# A number, or a Python expression in the kernel's integer arguments.
Size = int | str


@dataclass(frozen=True)
class Entry:
    """One Triton function. It takes the file's arguments, then its block sizes, then the dtype of its indices."""

    function: str
    grid: Mapping[str, Size]  # the extent that each block parameter divides among programs
    loops: Mapping[str, Size]  # the extent that each block parameter steps through
    held: int  # the length of the longest row that it holds whole
    configs: Sequence[Config]  # the first is the default, and autotuning tries them all
    copies: Size = 1  # the grid is repeated this many times
    parts: Sequence[Size] = ()  # under horizontal fusion, each member's extent, which has programs of its own
    float8: bool = False  # whether a last argument tells it if the GPU has instructions that convert float8
    largest: Mapping[str, int] = field(default_factory=dict)  # for some blocks, the most that the source allows

    @property
    def blocks(self) -> list[str]:
        return [*self.grid, *self.loops]


class Variant(NamedTuple):
    """What a compiled binary assumes of its arguments."""

    wide: bool  # whether indices are 64 bits wide
    divisible: frozenset[str]  # the arguments that are multiples of ALIGNMENT


@dataclass(frozen=True)
class LaunchSpec:
    arguments: Mapping[str, str]  # Triton's name of each one's type, or "index"; tensors come first, and FAULTS last
    written: Sequence[str]
    reach: Sequence[Size]  # no index is greater than the greatest of these
    hints: Mapping[str, int]  # typical values of the integer arguments
    main: Entry
    ordered: Entry | None = None  # stands in for `main` when PyTorch asks for deterministic algorithms

    @functools.cached_property
    def tensors(self) -> list[str]:
        return [name for name, kind in self.arguments.items() if kind.startswith("*")]

    @functools.cached_property
    def integers(self) -> dict[str, int]:
        """The position of each integer argument."""
        return {name: k for k, (name, kind) in enumerate(self.arguments.items()) if kind == "index"}

    @property
    def entries(self) -> list[Entry]:
        return [self.main, self.ordered] if self.ordered else [self.main]

    def sizes(self, args: Sequence[Any]) -> dict[str, int]:
        return {name: int(args[position]) for name, position in self.integers.items()}

    def is_wide(self, sizes: Mapping[str, int]) -> bool:
        try:
            return max([*map(abs, sizes.values()), *(evaluate(size, sizes) for size in self.reach)]) >= INT32_REACH
        except ZeroDivisionError:  # a bound on the indices of an empty loop
            return True

    def variant(self, sizes: Mapping[str, int], addresses: Sequence[int] | None = None) -> Variant:
        """The variant for one launch. Without addresses, that for tensors fresh from the allocator.

        Sizes have two patterns at most: the multiples among the hints, or all if there are none, and no multiples.
        """
        tensors = zip(self.tensors, addresses or [0] * len(self.tensors), strict=True)
        hoped = [name for name in sizes if self.hints.get(name, 1) % ALIGNMENT == 0] or list(sizes)
        multiples = hoped if all(sizes[name] % ALIGNMENT == 0 for name in hoped) else []
        aligned = [name for name, address in tensors if address % ALIGNMENT == 0]
        return Variant(self.is_wide(sizes), frozenset([*aligned, *multiples]))

    def signature(self, wide: bool) -> dict[str, str]:
        index = "i64" if wide else "i32"
        return {name: index if kind == "index" else kind for name, kind in self.arguments.items()}

    def to_text(self) -> str:
        lines = []
        for name, value in dataclasses.asdict(self).items():
            if name in ("main", "ordered") and value:
                configs = "".join(f"            {config},\n" for config in value.pop("configs"))
                fields = "".join(
                    f"        {key!r}: {item!r},\n" for key, item in value.items() if (key, item) not in _USUAL
                )
                lines.append(f"    {name!r}: {{\n{fields}        'configs': [\n{configs}        ],\n    }},\n")
            elif value is not None:
                lines.append(f"    {name!r}: {value!r},\n")
        return f"{_HEADING}{{\n{''.join(lines)}}}\n".replace("'", '"')

    @staticmethod
    def from_text(text: str) -> LaunchSpec:
        """Reads the table from the text of a kernel file."""
        if _HEADING not in text:
            raise ValueError("this is not a Triton kernel from refcompiler: it has no LAUNCH table")
        table = ast.literal_eval(text.rpartition(_HEADING)[2])
        entries = {name: Entry(**table[name]) for name in ("main", "ordered") if name in table}
        return LaunchSpec(**{**table, **entries})


@functools.lru_cache(maxsize=1024)
def _code(expression: str) -> CodeType:
    return compile(expression, "<size>", "eval")


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else eval(_code(size), {}, sizes)


def program_count(entry: Entry, config: Config, sizes: Mapping[str, int]) -> int:
    """The grid has one dimension, because the others are limited to 65535 programs on CUDA."""

    def blocks(extent: Size, block: str) -> int:
        return -(-max(evaluate(extent, sizes), 0) // config[block])

    if entry.parts:
        return sum(blocks(part, "XBLOCK") for part in entry.parts)
    return evaluate(entry.copies, sizes) * math.prod(blocks(extent, block) for block, extent in entry.grid.items())
