"""The kernel of the forward and the backward pass: its entry point, and what one task does."""

from collections.abc import Iterator

import jax

from jax_layernorm._src.backends.cpu import (
    backward,
    block_statistics,
    forward,
    reduction,
    segments,
)
from jax_layernorm._src.backends.cpu.addressing import (
    Arguments,
    BlockPosition,
    KernelCall,
    Results,
    locate_block,
)
from jax_layernorm._src.backends.cpu.block_statistics import StatisticsBuffer
from jax_layernorm._src.backends.cpu.blocks import Block
from jax_layernorm._src.backends.cpu.convergence import BlockContext, compute_block_statistics
from jax_layernorm._src.backends.cpu.options import LoopOptions, ParameterMode
from jax_layernorm._src.backends.cpu.schedule import Schedule
from jax_layernorm._src.backends.cpu.variant import KernelVariant, StoreMode
from jax_layernorm._src.backends.cpu.workspace import Workspace, allocate_workspace
from jax_layernorm._src.llvm import abi, arrays, host
from jax_layernorm._src.llvm.memory import Pointer, emit_fence, request_huge_pages
from jax_layernorm._src.llvm.threads import parallel_for
from jax_layernorm._src.llvm.tracing import (
    Index,
    Scalar,
    Variable,
    emit_if,
    emit_if_else,
    emit_loop,
    minimum,
    to_scalar,
)

_MIN_HUGE_PAGE_BYTES = 4 << 20  # a buffer of this size always covers a whole huge page


def run_layer(
    frame: abi.Struct,
    variant: KernelVariant,
    schedule: Schedule[Scalar],
    arguments: Arguments[Pointer],
    results: Results[Pointer],
) -> None:
    """Runs the backward pass if `arguments` has cotangents, and otherwise the forward pass.

    This is the function that `ffi.call_kernel` traces.
    """
    element_count = schedule.group_count * schedule.samples_per_group * schedule.feature_count
    for result in jax.tree.leaves((results.outputs, results.gradients.x)):
        with emit_if(element_count * result.dtype.itemsize >= _MIN_HUGE_PAGE_BYTES):
            request_huge_pages(result, element_count)

    call = KernelCall(frame.address, variant, schedule, arguments, results)
    parallel_for(frame, schedule.task_count, _run_task, call)
    if jax.tree.leaves(results.partial_sums):
        reduction.reduce_partial_sums(frame, call)


def _run_task(task: Scalar, call: KernelCall) -> None:
    """Computes the statistics of each of the task's blocks, and then writes the block's results."""
    frame_address, variant, schedule, arguments, results = call
    workspace = allocate_workspace(
        variant.workspace, schedule.workspace, results.scratch, task, frame_address
    )
    is_fast_path = Variable(to_scalar(False))
    for position, needs_statistics in _iterate_blocks(task, call):
        block, first_sample = locate_block(call, position, workspace.saved_dy)
        epsilon = arguments.inputs.epsilon + position.group * schedule.epsilon_group_stride
        with emit_if(needs_statistics):
            context = BlockContext(variant, block, workspace, epsilon, schedule.channels_per_sample)
            stayed_fast = compute_block_statistics(context)
            is_fast_path.set(to_scalar(stayed_fast))
        # A Python False keeps the loop of the fast path from being traced.
        has_fast_path = stayed_fast is not False
        _write_block(variant, block, workspace, has_fast_path and is_fast_path.get())
        if results.rstd is not None:
            rstd = results.rstd + first_sample
            block_statistics.write_rstd(rstd, workspace.statistics, to_scalar(block.sample_count))
    if variant.store_mode is not StoreMode.CACHED:
        emit_fence()


def _iterate_blocks(task: Scalar, call: KernelCall) -> Iterator[tuple[BlockPosition, Index]]:
    """Emits a loop over the blocks of `task`, and zeroes each chunk's partial sums before it.

    Yields:
        A block's position, and a condition that is false if the block has the same samples as the
        previous one, whose statistics are then still valid.
    """
    schedule = call.schedule
    first_chunk = task * schedule.chunks_per_task
    chunk_count = schedule.group_count * schedule.chunks_per_group
    stop_chunk = minimum(first_chunk + schedule.chunks_per_task, chunk_count)
    with emit_loop(first_chunk, stop_chunk) as chunk:
        chunk = to_scalar(chunk)
        needs_statistics: Index = True
        if call.variant.shares_statistics:
            # Each chunk is one block, and consecutive chunks are that block in each group.
            group = chunk % schedule.group_count
            first_block = chunk // schedule.group_count
            needs_statistics = group.equals(0) | chunk.equals(first_chunk)
        else:
            group = chunk // schedule.chunks_per_group
            first_block = chunk % schedule.chunks_per_group * schedule.blocks_per_chunk
        if call.variant.options.parameter_mode is ParameterMode.PER_FEATURE:
            for sums in jax.tree.leaves(call.results.get_parameter_sums()):
                arrays.zero_array(sums + chunk * call.parameter_count, call.parameter_count)

        stop_block = minimum(first_block + schedule.blocks_per_chunk, schedule.blocks_per_group)
        with emit_loop(first_block, stop_block) as index:
            yield BlockPosition(group, chunk, index), needs_statistics


def _write_block(
    variant: KernelVariant, block: Block, workspace: Workspace, is_fast_path: Index
) -> None:
    is_streamed = variant.store_mode is StoreMode.STREAMED
    arguments = (workspace.statistics, variant.options, is_streamed, is_fast_path)
    if workspace.segmentation is None:
        write_segment(block, 0, *arguments)
    else:
        segments.for_each_segment(block, workspace.segmentation, write_segment, *arguments)


def write_segment(
    segment: Block,
    _index: Index,
    buffer: StatisticsBuffer,
    options: LoopOptions,
    is_streamed: bool,
    is_fast_path: Index,
) -> None:
    """Writes the results of `segment`, with the version of the loop that applies to it.

    `_index` is the segment's index, which `segments.for_each_segment` passes.
    """
    write = forward.write_outputs if segment.cotangents.y is None else backward.write_gradients

    def write_on_current_path(target: Block) -> None:
        emit_if_else(
            is_fast_path,
            lambda: write(target, buffer, options, True),
            lambda: write(target, buffer, options, False),
        )

    if not is_streamed:
        write_on_current_path(segment)
        return
    # A streaming store needs an address on a cache line, and XLA promises less alignment than that.
    # A misaligned buffer is rare, so it gets no fast path.
    views = segment.get_large_results()
    streamed = segment.replace_large_results([view._replace(is_streamed=True) for view in views])
    misalignment = sum(view.pointer.address % host.CACHE_LINE_BYTES for view in views)
    emit_if_else(
        misalignment,
        lambda: write(segment, buffer, options, False),
        lambda: write_on_current_path(streamed),
    )
