"""Chooses the static facts that a kernel is compiled for.

They include no batch size, and only small widths and lengths. A program that meets many lengths or
image sizes therefore compiles a bounded number of kernels.
"""

import enum
from typing import NamedTuple

import numpy as np

from jax_layernorm._src.backends.cpu import blocks
from jax_layernorm._src.backends.cpu.blocks import MAX_STACK_COPY_SIZE, MAX_STATIC_LINE_LENGTH
from jax_layernorm._src.backends.cpu.call_shapes import CallShapes
from jax_layernorm._src.backends.cpu.options import LoopOptions, ParameterMode
from jax_layernorm._src.backends.cpu.workspace import MAX_STACK_BLOCK_SIZE, WorkspaceNeeds
from jax_layernorm._src.llvm.tile_loops import MAX_BUFFERED_LINES

# Samples of up to this many features are special cases in convergence.py.
MAX_FEW_FEATURES = 8
# Up to this width, a run-time length would slow the backward pass by up to 15%.
_MAX_STATIC_WIDTH = 512
# Below this many elements, a specialised loop saves less time than compiling it takes.
_MIN_SPECIALIZED_SIZE = 8192
_MIN_PREFETCH_BYTES = 8 << 20  # a call of this size is unlikely to find its operands in a cache
_MAX_PREFETCHED_BLOCK_BYTES = 256 << 10  # a larger next block would evict the current one


class StoreMode(enum.Enum):
    """How the results that have x's shape are written."""

    CACHED = enum.auto()  # with ordinary stores
    STREAMED = enum.auto()  # with stores that bypass the caches, which need whole cache lines
    STAGED = enum.auto()  # to the stack, and from there with stores that bypass the caches


class DyStorage(enum.Enum):
    """Where the backward pass keeps `Block.saved_dy` between two loops."""

    NONE = enum.auto()  # nowhere, so the activation is evaluated in both loops
    STACK = enum.auto()
    DX = enum.auto()  # in the buffer of dx, which then overwrites it


class KernelVariant(NamedTuple):
    """What a kernel is compiled for, apart from the dtypes of the operands that are present."""

    options: LoopOptions
    is_columns: bool
    static_line_length: int | None  # None if the length is a run-time value
    has_whole_tiles: bool  # see `Matrix`
    has_many_lines: bool  # see `Matrix`
    capped_feature_count: int  # a whole sample's feature count, up to MAX_FEW_FEATURES + 1
    has_heads: bool  # whether consecutive rows cycle through several sets of parameters
    merges_channels: bool  # whether a sample consists of several channels
    shares_statistics: bool  # whether all groups normalise the same x, as an ensemble does
    has_fast_path: bool  # whether the loops are also compiled without prescales and shifts
    prefetches_next_block: bool
    store_mode: StoreMode
    saves_dy_in_dx: bool  # see `Block.saved_dy`
    workspace: WorkspaceNeeds

    @property
    def dtype(self) -> np.dtype:
        """The compute dtype."""
        return self.workspace.dtype


def select_variant(call: CallShapes, block_size: int) -> KernelVariant:
    """Returns the variant for `call`, whose blocks have `block_size` samples."""
    config = call.config
    shape = call.shape
    parameter_mode = _select_parameter_mode(call)
    static_line_length, has_whole_tiles = _specialize_line_length(call, parameter_mode)
    sample_feature_count = shape.feature_count * call.channels_per_sample
    has_one_x = len(call.inputs.x) == 1 and call.inputs.epsilon.size == 1
    dy_storage = _select_dy_storage(call, block_size)
    # Streaming stores would gain nothing if dx's memory is already in cache, holding dy.
    can_stream = call.should_bypass_caches and dy_storage is not DyStorage.DX
    return KernelVariant(
        options=LoopOptions(config.center, config.scale_offset, config.activation, parameter_mode),
        is_columns=call.is_columns,
        static_line_length=static_line_length,
        has_whole_tiles=has_whole_tiles,
        has_many_lines=not call.is_columns and block_size > MAX_BUFFERED_LINES,
        capped_feature_count=min(sample_feature_count, MAX_FEW_FEATURES + 1),
        has_heads=shape.head_count > 1 and parameter_mode is ParameterMode.PER_FEATURE,
        merges_channels=call.channels_per_sample > 1,
        shares_statistics=has_one_x and shape.group_count > 1 and len(call.large_operands) == 1,
        has_fast_path=call.element_count >= _MIN_SPECIALIZED_SIZE,
        prefetches_next_block=_should_prefetch_next_block(call, block_size),
        store_mode=_select_streaming_mode(call, block_size) if can_stream else StoreMode.CACHED,
        saves_dy_in_dx=dy_storage is DyStorage.DX,
        workspace=WorkspaceNeeds(
            dtype=call.compute_dtype,
            is_segmented=call.segment_count > 1,
            has_large_blocks=block_size > MAX_STACK_BLOCK_SIZE,
            saves_dy=dy_storage is DyStorage.STACK,
        ),
    )


def _specialize_line_length(
    call: CallShapes, parameter_mode: ParameterMode
) -> tuple[int | None, bool]:
    """Returns the variant's `static_line_length` and `has_whole_tiles`.

    A model has few widths but meets many lengths and image sizes. So the code is specialised more
    where a line is a layer's width.
    """
    length = call.line_length
    if length <= MAX_STATIC_LINE_LENGTH:
        return length, False
    if call.is_columns or parameter_mode is ParameterMode.PER_CHANNEL:
        return None, False
    if call.parameters and length <= _MAX_STATIC_WIDTH:
        return length, False
    return None, blocks.has_whole_tiles(length, call.compute_dtype)


def _select_dy_storage(call: CallShapes, block_size: int) -> DyStorage:
    # ReLU's derivative costs less to compute again than to store.
    if call.gradients.x is None or call.config.activation != "silu":
        return DyStorage.NONE
    if not call.is_columns and block_size * call.shape.feature_count <= MAX_STACK_COPY_SIZE:
        return DyStorage.STACK
    return DyStorage.DX if call.gradients.x.dtype == call.compute_dtype else DyStorage.NONE


def _select_parameter_mode(call: CallShapes) -> ParameterMode:
    inputs = call.inputs
    feature_count = call.shape.feature_count
    if any(parameter.shape[3] < feature_count for parameter in call.parameters):
        return ParameterMode.PER_CHANNEL
    # Each group of one sample would be a block of its own. With parameters per element, the groups
    # are the rows of a single group, and share blocks.
    has_one_sample_per_group = call.element_count == len(inputs.x) * feature_count
    can_merge_groups = has_one_sample_per_group and inputs.epsilon.size == 1
    if can_merge_groups and call.element_count >= _MIN_SPECIALIZED_SIZE:
        return ParameterMode.PER_ELEMENT
    return ParameterMode.PER_FEATURE


def _should_prefetch_next_block(call: CallShapes, block_size: int) -> bool:
    """Returns false for columns, since `Block.iterate_to_sum` prefetches within their block."""
    is_small_block = block_size * call.sample_bytes <= _MAX_PREFETCHED_BLOCK_BYTES
    return not call.is_columns and is_small_block and call.total_bytes >= _MIN_PREFETCH_BYTES


def _select_streaming_mode(call: CallShapes, block_size: int) -> StoreMode:
    """Returns how the results can bypass the caches, or CACHED if they cannot."""
    if call.is_columns:
        is_aligned = all(map(call.fills_cache_lines, (call.shape.column_count, block_size)))
        return StoreMode.STREAMED if is_aligned else StoreMode.CACHED
    if call.has_streamable_rows:
        return StoreMode.STREAMED
    # What is staged at a time, which is a segment of the block, must be contiguous and small.
    if call.segment_count > 1:
        can_stage = block_size == 1
    else:
        can_stage = block_size * call.shape.feature_count <= MAX_STACK_COPY_SIZE
    return StoreMode.STAGED if can_stage else StoreMode.CACHED
