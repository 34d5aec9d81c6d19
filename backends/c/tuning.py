"""Every number that steers the CPU's kernels, with its reason. None of them can change an answer but by rounding.

`python -m benchmarks.sweep` and `python -m benchmarks` show the effect of changing one.
"""

from __future__ import annotations

from dataclasses import dataclass

_KB, _MB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Tuning:
    # Threads. Work is counted in additions of one element.

    # Waking a thread takes about as long as this much work.
    grain: int = 200_000
    # Taking a piece from a shared counter, to even out the threads, is negligible beside this much.
    piece: int = 800_000
    # A load or a store takes about as long as so many additions.
    access_cost: int = 4
    # A task of a pointwise kernel has so many elements, so that finding its place costs nothing.
    stretch: int = 4096
    # Where each lane is a row, a task has about so many elements in each lane, which then stay in the first cache.
    lane_elements: int = 256
    # An output of this many bytes asks for huge pages, since faulting it in would take longer than filling it.
    large_output: int = 4 * _MB
    # The threads' own arrays lie on the stack up to this many bytes, which saves a call of malloc.
    largest_stack: int = 32 * _KB

    # Vectors

    # A loop that folds waits on its accumulator. Up to these costs, it gets four accumulators, or two.
    light_loop: int = 24
    medium_loop: int = 48
    # Lanes run across rows if those are short, and have at most so many elements over all their axes.
    most_short_elements: int = 256
    # Rows of up to so many elements are transposed into the lanes. Their copies should stay in the second cache.
    longest_transposed_row: int = 4096
    # So many reads that go lane by lane cost as much as transposing one square.
    reads_for_a_square: int = 3
    # A scatter whose lanes would have to take turns is a vector loop only if its arithmetic costs more than this.
    heavy_update: int = 60
    # A masked load and store take longer than updating fewer elements than this one by one.
    shortest_masked_update: int = 5

    # Prefetching. A processor's own prefetcher stops at each page.

    # A smaller buffer, in bytes, is in cache already.
    smallest_prefetched: int = 1 * _MB
    # So many bytes ahead hide the latency of memory.
    prefetch_distance: int = 2 * _KB
    # A run of memory that is this long, in bytes, is fetched along itself. For a shorter one, a later run is fetched.
    long_run: int = 16 * _KB
    # The next row of a longer one, in elements, would push this one out of the cache.
    longest_prefetched_row: int = 1 << 16
    # Where each step of a loop is a new cache line, so many steps hide the latency.
    prefetch_steps: int = 8
    # Between the products of a chain, the work on so many rows does.
    rows_ahead: int = 2

    # Scatters of whole rows

    # With so many batches, each thread takes some. With fewer, each owns a part of the destination.
    enough_batches: int = 16
    # Every thread reads all the indices, which pays only for rows of so many elements.
    narrowest_owned_row: int = 16
    # Rows that start within so many bytes have one owner, so that threads seldom write to one cache line.
    owned_bytes: int = 1 * _KB
    # A thread lists its own among so many updates, and fetches so many lines of the one that is so many ahead.
    listed_updates: int = 512
    lines_of_an_update: int = 8
    updates_ahead: int = 6

    # Which products are generated, in multiplications

    # Below this, a kernel of its own is not worth its build time.
    smallest_product: int = 1 << 22
    # With few rows it is no more than a reduction, and builds as quickly.
    smallest_skinny_product: int = 1 << 16
    # So many, wasted lanes included, take no longer than a call of the library.
    brief_product: int = 1 << 20
    # A skinny product with one task and a longer K than this would leave the other threads idle.
    longest_lone_task: int = 1 << 13
    # How much faster than float32 the library multiplies bf16, with each set of instructions.
    bf16_speedups: tuple[tuple[str, int], ...] = (("avx512_bf16", 2), ("amx_bf16", 8))

    # GEMM

    # So many steps of K keep a panel in the second cache.
    deepest_slice: int = 1024
    # Or so many, when each step is a new cache line of the rows.
    strided_slice: int = 256
    # So many rows pay for packing a panel. More would push their sums out of the cache.
    most_rows: int = 528
    # A panel that is packed already needs no such number, and rows of this many bytes stay in cache across panels.
    row_block_bytes: int = 256 * _KB
    # The most bytes of rows that are packed, where their steps lie far apart.
    packed_row_bytes: int = 2 * _MB
    # A right operand of up to this many bytes stays in cache between calls, and is not fetched ahead.
    cached_bytes: int = 512 * _KB
    # A shallow product with so many results finishes so many columns of each row at once, and so writes long runs.
    smallest_wide_product: int = 1 << 19
    wide_product_columns: int = 256
    # It takes so many rows at a time, whose sums stay in the first cache.
    wide_product_rows: int = 12

    # A sum over each group's rows wants so many tasks for a thread, since groups differ in length.
    ragged_tasks: int = 8
    # But a task keeps so many rows, to pay for packing each panel.
    fewest_ragged_rows: int = 96
    # And at most so many, since its sums are short: the lines that it writes for each panel should stay in cache.
    most_ragged_rows: int = 264

    # Windows

    # So many terms of a panel stay in the second cache, beside the rows that pass it.
    window_slice: int = 1024
    # Or so many stay in the first, where each is a cache line of the left operand too.
    window_slice_across: int = 192
    # Up to so many terms, a thread works out where they lie only once.
    longest_table: int = 1 << 16
    # A task has about so many sums, and so many columns at most.
    window_sums: int = 6144
    window_columns: int = 128

    # GEMV

    # Up to so many rows, reading the right operand takes longer than multiplying, so packing it cannot pay.
    most_skinny_rows: int = 16
    # Memory is read fastest in so many distant streams at once, each fetched so many bytes ahead.
    gemv_streams: int = 8
    gemv_ahead_in_a_stream: int = 1 * _KB
    # A single stream needs more.
    gemv_ahead: int = 4 * _KB
    # The most columns in a task, with lanes along K or along the columns. More would leave too few tasks to share.
    gemv_stretch: int = 384
    gemv_run: int = 1024

    # Integer products

    # With fewer rows, bytes that have no groups are multiplied as floats as fast as memory serves them.
    fewest_rounded_rows: int = 2
    # The weights are fetched so many bytes ahead.
    integer_ahead: int = 2 * _KB

    # bf16 in pairs

    # With fewer rows, widening to float32 is as fast.
    fewest_paired_rows: int = 7
    # The bytes of packed rows that stay in the second cache while the columns pass.
    paired_row_bytes: int = 512 * _KB

    # Chains of products

    # Fewer rows in a block would read the panels too often, and more would blunt a mask's window. Online softmax holds
    # only a block of each row, and so has room for more.
    chain_rows: int = 48
    streamed_chain_rows: int = 96
    # Longer rows would push each other out of the cache, so they are taken so many vectors at a time. With
    # fewer, reducing across the lanes at the end of each block would take as long as the block.
    longest_held_row: int = 384
    chain_vectors: int = 32
    # Each thread packs a chain's right operand whole. With more elements than this, that memory would be a burden.
    largest_chained_operand: int = 1 << 23

    # Wide matrices, in elements

    # A smaller one stays in the last cache, and its memory is used again without page faults.
    smallest_wide_matrix: int = 1 << 22
    # So many of a chunk stay there from one kernel to the next, if rows are short enough.
    chunk_elements: int = 1 << 20
    # So many rows pay for packing the other operand again.
    chunk_rows: int = 256
    # One that is no larger than this is packed once, and then stays in the last cache.
    largest_kept_operand: int = 1 << 22


TUNING = Tuning()
