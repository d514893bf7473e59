"""Chooses how many samples a block has, so that it is still in cache when it is written."""

import math

from jax_layernorm._src.backends.cpu.blocks import MAX_STATIC_LINE_LENGTH
from jax_layernorm._src.backends.cpu.call_shapes import CallShapes
from jax_layernorm._src.backends.cpu.workspace import MAX_STACK_BLOCK_SIZE
from jax_layernorm._src.llvm import host, tile_loops
from jax_layernorm._src.llvm.tracing import ceil_div

# The byte counts below suit the L1 and L2 caches of current x86 and Arm processors.
_ROW_BLOCK_BYTES = 8 << 10  # stays in L1 with its results and the prefetched next block
_MAX_ROW_BLOCK_BYTES = 16 << 10
_MIN_UNCACHED_ROW_BYTES = 512 << 10  # not even one such row stays in L2
_MIN_COLUMN_RUN_BYTES = 512  # threads that write shorter runs contend for cache lines
_MAX_ROW_COUNT = 256
# Short columns are split into at least this many blocks if possible, for the threads to share.
_MIN_COLUMN_BLOCK_COUNT = 8


def select_block_size(call: CallShapes) -> int:
    """Returns the number of samples in a block, which is a multiple of `channels_per_sample`."""
    if call.is_columns:
        return _select_column_count(call)
    row_count = _select_row_count(call)
    return max(1, row_count // call.channels_per_sample) * call.channels_per_sample


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def _select_row_count(call: CallShapes) -> int:
    if call.segment_count > 1 and call.should_bypass_caches and not call.has_streamable_rows:
        return 1  # StoreMode.STAGED needs a contiguous segment, so the block is a single row.
    # The statistics are derived for a register of rows at a time, so a multiple of that is best.
    register_lanes = host.get_register_lanes(call.compute_dtype)
    row_count = min(_ROW_BLOCK_BYTES // call.sample_bytes, _MAX_ROW_COUNT)
    if row_count >= register_lanes:
        return row_count - row_count % register_lanes
    if call.sample_bytes >= _MIN_UNCACHED_ROW_BYTES:
        # Threads share such a block, and wait for each other after each loop. More rows make
        # that less frequent.
        return register_lanes
    # Even two long rows gain from sharing each segment of the parameters while it is in L1.
    return max(2, min(register_lanes, _MAX_ROW_BLOCK_BYTES // call.sample_bytes))


def _select_column_count(call: CallShapes) -> int:
    column_count = call.shape.column_count
    if column_count <= MAX_STATIC_LINE_LENGTH:
        return column_count
    # Wide blocks are fastest, because the processor prefetches long runs of memory best. Threads
    # can share a block only by its segments, though.
    max_size = MAX_STACK_BLOCK_SIZE
    if call.segment_count == 1:
        is_aligned = call.fills_cache_lines(column_count)
        min_size = _MIN_COLUMN_RUN_BYTES * (1 if is_aligned else 2) // call.inputs.x.dtype.itemsize
        max_size = min(max(call.sample_count // _MIN_COLUMN_BLOCK_COUNT, min_size), max_size)
    even_size = ceil_div(column_count, ceil_div(column_count, max_size))

    # A block has whole samples, and also whole tiles if that does not make it too large.
    tile_width = tile_loops.MAX_TILE_REGISTERS * host.get_register_lanes(call.compute_dtype)
    for multiple in (math.lcm(call.channels_per_sample, tile_width), call.channels_per_sample):
        size = min(round_up(even_size, multiple), column_count)
        if size <= MAX_STACK_BLOCK_SIZE:
            return size
    return max(1, even_size // call.channels_per_sample) * call.channels_per_sample
