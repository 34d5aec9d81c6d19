"""Every number that steers a GPU's kernels, with its reason. None of them can change an answer but by rounding.

They are reasoned from an H100's limits and from counts of its sectors and instructions, and no GPU has timed them.
`python -m benchmarks --suite traffic` shows the effect of changing one. What differs between GPUs is in target.py.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Loads and stores, in the time of one instruction

    # What a warp pays for each sector that it touches, and for each request that it makes.
    sector_cost: int = 2
    request_cost: int = 3
    # Finding an element's row, in a lane that runs over several axes.
    division_cost: int = 4
    # Neighbouring threads come back to the same sectors after so few elements.
    short_axis: int = 8

    # Pointwise kernels

    # A tile has at least so many elements along each side of a transpose, which is one sector of float32.
    shortest_transpose: int = 8
    # A smaller transpose than this, in elements, would leave most of a program's threads idle.
    smallest_tile: int = 128
    # A symbolic size counts as at least this, so that a tiny first call does not fix tiny blocks for the calls to come.
    least_symbolic_count: int = 128
    # Under horizontal fusion, so many tensors and a few sizes fill the 1024 bytes that every driver allows.
    most_arguments: int = 120

    # Reductions

    # Of the 128 registers that a thread of the largest program has, so many are left for a row's values.
    row_registers: int = 96
    # With more elements of a row in one thread, the unrolled code outgrows the instruction cache.
    most_held: int = 32
    # A row is held in at most so many blocks, since each repeats the source.
    most_blocks: int = 7
    # Where each thread has columns of its own, it takes so many rows at once, to have that many loads on their way.
    short_column: int = 4
    # So many terms are added in order with no compensation, and their error stays near that of eager's sums. Terms that
    # come from halves have a much larger error of their own.
    most_plain_terms: int = 32
    most_plain_terms_of_halves: int = 1024

    # Matrix products

    # Up to so many rows, one tile has them all, and the time goes to reading the right operand.
    most_skinny_rows: int = 64
    # A product is tried against the library's only from so many columns and so long a K, which fill a small tile.
    smallest_product_side: int = 32
    # And only up to so many multiplications. The larger it is, the less an epilogue saves.
    largest_product: int = 1 << 32
    # Rows, columns, K, warps and stages. The first is the default, and builds with no spill for every dtype.
    product_tiles: tuple[tuple[int, ...], ...] = (
        (64, 64, 32, 4, 3),
        (128, 128, 32, 8, 3),
        (128, 64, 32, 4, 4),
        (64, 128, 32, 4, 4),
        (64, 64, 64, 4, 3),
    )
    # The same with no rows, for a skinny product. The first three are for ever fewer columns, to fill the GPU.
    skinny_tiles: tuple[tuple[int, ...], ...] = (
        (64, 128, 4, 3),
        (32, 128, 4, 4),
        (16, 128, 2, 4),
        (32, 64, 4, 3),
        (16, 64, 2, 2),
    )
    # A chain with very few rows, as in decoding, is generated if each has so many columns.
    shortest_lone_row: int = 128
    # Rows, columns and warps of a chain, from the largest. An H100's fastest matrix instructions need 64 rows.
    chain_tiles: tuple[tuple[int, ...], ...] = (
        (128, 64, 8),
        (64, 64, 4),
        (64, 32, 4),
        (64, 16, 4),
        (32, 16, 8),
        (16, 16, 8),
    )
    # The most registers that a row may take, for the second of those tiles and each later one to build with no spill.
    # A step is light with halves and heads of up to 128.
    light_chain_registers: tuple[int, ...] = (112, 400, 512, 800)
    chain_registers: tuple[int, ...] = (0, 128, 512, 800)
    # A second copy of a light loop, for the blocks that need no mask, spills if a row takes more registers than this.
    most_unswitched_registers: int = 256


TUNING = Tuning()
