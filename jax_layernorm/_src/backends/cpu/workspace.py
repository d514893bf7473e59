"""The temporary memory of one task: its block's statistics and sums, and the segments' sums."""

from typing import NamedTuple

import numpy as np

from jax_layernorm._src.backends.cpu.block_statistics import (
    BlockStatistics,
    BlockSums,
    StatisticsBuffer,
)
from jax_layernorm._src.backends.cpu.blocks import MAX_STACK_COPY_SIZE, MIN_PIECE_SIZE
from jax_layernorm._src.backends.cpu.segments import Segmentation
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack
from jax_layernorm._src.llvm.tracing import Index, Scalar

# The statistics of up to this many samples are kept on the stack. Only a group norm with very many
# channels in a group has a larger block, whose statistics go in the call's scratch buffer.
MAX_STACK_BLOCK_SIZE = 512
# This leaves room for the remainder that a last block takes, and is no power of two, so that the
# arrays fall in different cache sets.
_STACK_PITCH = MAX_STACK_BLOCK_SIZE + MIN_PIECE_SIZE

# The sums have twice the room that they need in the compute dtype, since some are in float64.
_SUM_ARRAY_COUNT = 2 * len(BlockSums._fields)
_STATISTICS_ARRAY_COUNT = len(BlockStatistics._fields)
_BLOCK_ARRAY_COUNT = _STATISTICS_ARRAY_COUNT + _SUM_ARRAY_COUNT


class WorkspaceNeeds(NamedTuple):
    """The static facts that decide what a workspace has, and where."""

    dtype: np.dtype
    is_segmented: bool
    has_large_blocks: bool  # whether a block has more than MAX_STACK_BLOCK_SIZE samples
    saves_dy: bool  # whether `Block.saved_dy` is on the stack


class WorkspaceSizes[T](NamedTuple):
    """The run-time sizes of a workspace. T is int while lowering, and Scalar in the kernel."""

    pitch: T  # the length of an array with one value per sample of a block, with its padding
    segment_count: T
    part_count: T


class Workspace(NamedTuple):
    """The addresses of a task's temporary memory."""

    statistics: StatisticsBuffer
    segmentation: Segmentation | None  # None if the samples are a single segment
    saved_dy: Pointer | None  # the memory of `Block.saved_dy`, if that is on the stack

    def get_sum_arrays(self, dtype: np.dtype) -> BlockSums[Pointer]:
        """Returns the block's sums as arrays of `dtype`. All dtypes share the same memory."""
        pointer, pitch = self.statistics
        start = Pointer((pointer + _STATISTICS_ARRAY_COUNT * pitch).ir, dtype)
        return BlockSums(*(start + index * pitch for index in range(len(BlockSums._fields))))


def get_scratch_size[T: (int, Scalar)](needs: WorkspaceNeeds, sizes: WorkspaceSizes[T]) -> T:
    """Returns how many elements of the call's scratch buffer each task uses."""
    segment_array_count = sizes.segment_count * _SUM_ARRAY_COUNT * needs.is_segmented
    return sizes.pitch * (segment_array_count + _BLOCK_ARRAY_COUNT * needs.has_large_blocks)


def allocate_workspace(
    needs: WorkspaceNeeds,
    sizes: WorkspaceSizes[Scalar],
    scratch: Pointer | None,
    task: Index,
    frame_address: Scalar,
) -> Workspace:
    """Lays out the workspace of `task`.

    Args:
        needs: What the workspace must have.
        sizes: Its sizes.
        scratch: The call's scratch buffer, or None if `get_scratch_size` is zero.
        task: The index of the task, which selects its share of `scratch`.
        frame_address: The address of XLA's call frame.
    """
    if scratch is not None:
        scratch += task * get_scratch_size(needs, sizes)

    if needs.has_large_blocks:
        assert scratch is not None
        statistics = StatisticsBuffer(scratch, sizes.pitch)
        scratch += _BLOCK_ARRAY_COUNT * sizes.pitch
    else:
        pointer = allocate_stack(_BLOCK_ARRAY_COUNT * _STACK_PITCH, needs.dtype)
        statistics = StatisticsBuffer(pointer, _STACK_PITCH)

    segmentation = None
    if needs.is_segmented:
        assert scratch is not None
        counts = (sizes.segment_count, sizes.part_count)
        segmentation = Segmentation(frame_address, *counts, scratch, sizes.pitch)
    saved_dy = allocate_stack(MAX_STACK_COPY_SIZE, needs.dtype) if needs.saves_dy else None
    return Workspace(statistics, segmentation, saved_dy)
