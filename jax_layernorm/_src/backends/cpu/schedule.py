"""Divides a call into chunks, tasks and parts. The kernel gets the result at run time.

A *chunk* is a run of one group's blocks, which add into one partial sum of the parameter gradients.
Chunks affect the rounding of those gradients, so they depend only on the shapes and dtypes.

A *task* is a run of chunks, and is what a thread takes. If there are too few tasks to keep the
threads busy, each block is also split into *parts*. Neither tasks nor parts affect any result.
"""

import math
import os
from typing import NamedTuple

from jax_layernorm._src.backends.cpu import blocks
from jax_layernorm._src.backends.cpu.block_size import round_up
from jax_layernorm._src.backends.cpu.call_shapes import CallShapes
from jax_layernorm._src.backends.cpu.options import ParameterMode
from jax_layernorm._src.backends.cpu.variant import KernelVariant
from jax_layernorm._src.backends.cpu.workspace import WorkspaceSizes
from jax_layernorm._src.llvm.tracing import ceil_div

_MIN_TASK_BYTES = 64 << 10  # moving this many bytes takes far longer than claiming a task
_MIN_PARALLEL_BYTES = 512 << 10  # moving this many bytes takes longer than waking a thread
# With this many tasks for each thread, one more or less makes little difference.
_BALANCED_TASKS_PER_THREAD = 4
_MIN_CHUNK_TERMS = 16  # a partial sum of fewer terms costs more to zero and reduce than to compute
_MAX_CHUNK_TERMS = 1024  # a partial sum of more terms would drift in float32
REDUCTION_PIECE_SIZE = 512  # the number of parameters whose partial sums are added at a time


class Schedule[T](NamedTuple):
    """The run-time sizes of a call. T is int while lowering, and Scalar in the kernel."""

    # The shape.
    group_count: T
    samples_per_group: T
    head_count: T
    feature_count: T
    column_count: T
    channels_per_sample: T
    # The distances between the groups of two operands, or 0 if the groups share that operand.
    x_group_stride: T
    epsilon_group_stride: T
    # The division of the work.
    block_size: T  # in samples
    blocks_per_slab: T  # a slab is one (features, columns) matrix
    blocks_per_group: T
    blocks_per_chunk: T
    chunks_per_group: T
    chunks_per_task: T
    task_count: T
    reduction_task_count: T
    workspace: WorkspaceSizes[T]


def create_schedule(call: CallShapes, variant: KernelVariant, block_size: int) -> Schedule[int]:
    """Returns the schedule of `call`, whose blocks have `block_size` samples."""
    shape = call.shape
    x = call.inputs.x
    parameter_mode = variant.options.parameter_mode
    group_count = 1 if parameter_mode is ParameterMode.PER_ELEMENT else shape.group_count
    samples_per_group = call.sample_count // group_count
    blocks_per_slab = blocks.count_pieces(shape.column_count, block_size)
    if call.is_columns:
        blocks_per_group = shape.row_count * blocks_per_slab
    else:
        blocks_per_group = ceil_div(samples_per_group, block_size)

    moved_bytes = call.sample_count * call.sample_bytes + call.element_count * x.dtype.itemsize
    task_bytes = select_task_bytes(moved_bytes, x.dtype.itemsize)
    is_parallel = task_bytes < moved_bytes
    block_bytes = min(block_size, samples_per_group) * call.sample_bytes
    blocks_per_task = ceil_div(task_bytes, block_bytes)

    has_parameter_gradients = call.gradients.scale is not None or call.gradients.bias is not None
    if has_parameter_gradients and parameter_mode is ParameterMode.PER_FEATURE:
        max_blocks_per_chunk = _select_blocks_per_chunk(call, block_size, blocks_per_task)
    else:
        max_blocks_per_chunk = 1 if variant.shares_statistics else blocks_per_task
    chunks_per_group = ceil_div(blocks_per_group, max_blocks_per_chunk)
    blocks_per_chunk = ceil_div(blocks_per_group, chunks_per_group)  # evens out the chunks' sizes
    chunk_count = group_count * chunks_per_group
    chunks_per_task = max(1, blocks_per_task // blocks_per_chunk) if is_parallel else chunk_count
    task_count = ceil_div(chunk_count, chunks_per_task)

    return Schedule(
        group_count=group_count,
        samples_per_group=samples_per_group,
        head_count=shape.head_count,
        feature_count=shape.feature_count,
        column_count=shape.column_count,
        channels_per_sample=call.channels_per_sample,
        x_group_stride=samples_per_group * shape.feature_count if len(x) > 1 else 0,
        epsilon_group_stride=1 if len(call.inputs.epsilon) > 1 else 0,
        block_size=block_size,
        blocks_per_slab=blocks_per_slab,
        blocks_per_group=blocks_per_group,
        blocks_per_chunk=blocks_per_chunk,
        chunks_per_group=chunks_per_group,
        chunks_per_task=chunks_per_task,
        task_count=task_count,
        reduction_task_count=_select_reduction_task_count(call, group_count, chunk_count),
        workspace=WorkspaceSizes(
            pitch=_get_array_pitch(call, block_size),
            segment_count=call.segment_count,
            part_count=_select_part_count(call, task_count, block_bytes) if is_parallel else 1,
        ),
    )


def select_task_bytes(moved_bytes: int, itemsize: int) -> int:
    """Returns how many bytes a task should move.

    Args:
        moved_bytes: The bytes that the whole call reads and writes. They make a single task if
            they are too few for several threads.
        itemsize: The size of an element of x.
    """
    # A 16-bit element takes as long as a float32 one.
    float32_bytes = moved_bytes * max(1, 4 // itemsize)
    if float32_bytes < _MIN_PARALLEL_BYTES:
        return moved_bytes
    # The square root lets both the size and the number of the tasks grow with the input.
    return max(_MIN_TASK_BYTES, math.isqrt(moved_bytes * 4096))


def _select_blocks_per_chunk(call: CallShapes, block_size: int, blocks_per_task: int) -> int:
    """Balances the work on the partial sums against the number of chunks that threads can share."""
    head_count = call.shape.head_count
    # A term is one sample's contribution to the gradient of one parameter.
    terms_per_block = block_size / head_count
    term_count = max(_MIN_CHUNK_TERMS, math.isqrt(call.sample_count // head_count))
    block_count = max(blocks_per_task, math.ceil(term_count / terms_per_block))
    if call.is_columns:  # A block of columns sums its terms first, and adds them as one.
        return min(block_count, _MAX_CHUNK_TERMS)
    return min(block_count, int(_MAX_CHUNK_TERMS / terms_per_block))


def _get_array_pitch(call: CallShapes, block_size: int) -> int:
    """Returns the padded length of an array with one value for each sample of a block."""
    if not call.is_columns:
        return round_up(block_size, blocks.MIN_PIECE_SIZE)
    # A slab's last block may be larger, and a short line is accessed in whole tiles.
    return round_up(block_size + blocks.MIN_PIECE_SIZE - 1, blocks.MAX_STATIC_LINE_LENGTH)


def _select_part_count(call: CallShapes, task_count: int, block_bytes: int) -> int:
    """Returns between how many threads a block is split: 1 if the tasks alone keep all busy."""
    thread_count = os.cpu_count() or 1
    balanced_count = _BALANCED_TASKS_PER_THREAD * thread_count
    if task_count >= balanced_count or task_count % thread_count == 0:
        return 1
    max_part_count = min(call.segment_count, block_bytes // _MIN_TASK_BYTES)
    return max(1, min(max_part_count, 2 * balanced_count))


def _select_reduction_task_count(call: CallShapes, group_count: int, chunk_count: int) -> int:
    parameter_count = call.shape.head_count * call.shape.feature_count
    # The partial sums of both dscale and dbias are read.
    partial_sum_bytes = 2 * chunk_count * parameter_count * call.compute_dtype.itemsize
    if partial_sum_bytes < _MIN_PARALLEL_BYTES:
        return 1
    piece_count = group_count * ceil_div(parameter_count, REDUCTION_PIECE_SIZE)
    return min(partial_sum_bytes // _MIN_TASK_BYTES, piece_count)
