"""The kernel for the forward and the backward pass: its parallel loops, and each one's task."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from jax_layernorm._src.backends.cpu import backward, forward, reduction, statistics, table
from jax_layernorm._src.backends.cpu.addressing import Arguments, Results, locate_block
from jax_layernorm._src.backends.cpu.blocks import TABLE_SIZE, Block
from jax_layernorm._src.backends.cpu.forward import Parameters
from jax_layernorm._src.backends.cpu.plan import Plan, Stores, Variant
from jax_layernorm._src.backends.cpu.statistics import Workspace
from jax_layernorm._src.llvm import abi, arrays, host
from jax_layernorm._src.llvm.memory import Pointer, allocate_stack, emit_fence, request_huge_pages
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


class Call(NamedTuple):
    variant: Variant
    plan: Plan[Scalar]
    arguments: Arguments[Pointer]
    results: Results[Pointer]


class Work(NamedTuple):
    """One block of a task."""

    block: Block
    epsilon: Pointer
    first_sample: Index  # among those of all groups
    scratch: Pointer | None  # the block's table, and then its segments' sums
    follows_same_samples: Index  # the task's previous block had these samples, in another group


def run_layer(
    frame: abi.Struct,
    variant: Variant,
    plan: Plan[Scalar],
    arguments: Arguments[Pointer],
    results: Results[Pointer],
) -> None:
    call = Call(variant, plan, arguments, results)
    if variant.requests_huge_pages:
        size = plan.group_count * plan.samples_per_group * variant.layout.feature_count
        for result in jax.tree.leaves((results.outputs, results.gradients.x)):
            request_huge_pages(result, size)

    if variant.has_parts:
        parallel_for(frame, plan.task_count * plan.part_count, _accumulate_part, call)
        parallel_for(frame, plan.task_count, _finalize_parts, call)
        parallel_for(frame, plan.task_count * plan.part_count, _write_part, call)
    else:
        parallel_for(frame, plan.task_count, _process_blocks, call)

    if partial_sums := jax.tree.leaves(results.partial_sums):
        gradients = jax.tree.leaves((results.gradients.scale, results.gradients.bias))
        reduction.reduce_partial_sums(frame, variant, plan, partial_sums, gradients)


def _process_blocks(task: Scalar, call: Call) -> None:
    variant = call.variant
    features = (0, variant.layout.feature_count)
    memory = allocate_stack(TABLE_SIZE, variant.layout.dtype)
    is_fast_path = Variable(to_scalar(False))
    for work in _iterate_blocks(task, call, features):
        with emit_if(to_scalar(work.follows_same_samples).equals(0)):
            workspace = Workspace(memory, work.epsilon)
            stayed_fast = statistics.compute_statistics(variant, work.block, workspace)
            is_fast_path.set(to_scalar(stayed_fast))
        can_be_fast = stayed_fast is not False  # a Python False keeps that loop from being traced
        _write_block(variant, work.block, memory, features, can_be_fast and is_fast_path.get())
        _write_sample_results(call, work, memory)
    if variant.stores is not Stores.CACHED:
        emit_fence()


def _accumulate_part(task: Scalar, call: Call) -> None:
    variant = call.variant
    memory = allocate_stack(TABLE_SIZE, variant.layout.dtype)
    for work in _iterate_blocks(task // call.plan.part_count, call):
        assert work.scratch is not None
        sums = statistics.get_stages(variant, work.block)[0]
        is_fast_path = statistics.reset_table(variant, work.block, memory)
        fields = statistics.get_sum_fields(work.block, memory, sums)
        for feature, segment in work.block.iterate_segments(*_get_part_features(task, call)):
            statistics.accumulate_segment(variant, segment, memory, sums, is_fast_path)
            saved_fields = statistics.get_saved_fields(variant, work.scratch + TABLE_SIZE, feature)
            for saved_field, field in zip(saved_fields, fields, strict=False):
                arrays.copy_array(saved_field, field, to_scalar(variant.padded_block_size))


def _finalize_parts(task: Scalar, call: Call) -> None:
    for work in _iterate_blocks(task, call):
        assert work.scratch is not None
        workspace = Workspace(work.scratch, work.epsilon, saved_sums=work.scratch + TABLE_SIZE)
        statistics.compute_statistics(call.variant, work.block, workspace)
        _write_sample_results(call, work, work.scratch)


def _write_part(task: Scalar, call: Call) -> None:
    features = _get_part_features(task, call)
    for work in _iterate_blocks(task // call.plan.part_count, call, features):
        assert work.scratch is not None
        _write_block(call.variant, work.block, work.scratch, features, is_fast_path=False)
    if call.variant.stores is not Stores.CACHED:
        emit_fence()


def _get_part_features(task: Scalar, call: Call) -> tuple[Index, Index]:
    start = task % call.plan.part_count * call.plan.features_per_part
    return start, minimum(start + call.plan.features_per_part, call.variant.layout.feature_count)


def _iterate_blocks(
    task: Scalar, call: Call, written_features: tuple[Index, Index] | None = None
) -> Iterator[Work]:
    """Before a chunk's first block, this zeroes its partial sums for any `written_features`."""
    variant, plan, arguments, results = call
    first_chunk = task * plan.chunks_per_task
    chunk_count = plan.group_count * plan.chunks_per_group
    with emit_loop(first_chunk, minimum(first_chunk + plan.chunks_per_task, chunk_count)) as chunk:
        chunk = to_scalar(chunk)
        follows_same_samples: Index = False
        if variant.shares_statistics:  # each chunk is one block, and the groups take turns on it
            group = chunk % plan.group_count
            first_block = chunk // plan.group_count
            follows_same_samples = (group > 0) & (chunk > first_chunk)
        else:
            group = chunk // plan.chunks_per_group
            first_block = chunk % plan.chunks_per_group * plan.blocks_per_chunk
        if written_features and variant.options.parameters is Parameters.PER_FEATURE:
            _zero_partial_sums(call, chunk, *written_features)

        stop_block = minimum(first_block + plan.blocks_per_chunk, plan.blocks_per_group)
        with emit_loop(first_block, stop_block) as index:
            block, sample = locate_block(variant, plan, arguments, results, group, chunk, index)
            epsilon = arguments.inputs.epsilon + group * plan.epsilon_group_stride
            scratch = results.scratch
            if scratch is not None:
                scratch += (group * plan.blocks_per_group + index) * variant.scratch_size
            yield Work(block, epsilon, sample, scratch, follows_same_samples)


def _zero_partial_sums(call: Call, chunk: Scalar, start: Index, stop: Index) -> None:
    variant = call.variant
    count = stop - start if variant.has_parts else variant.parameter_count
    for sums in jax.tree.leaves(call.results.get_parameter_sums()):
        arrays.zero_array(sums + chunk * variant.parameter_count + start, to_scalar(count))


def _write_sample_results(call: Call, work: Work, memory: Pointer) -> None:
    results = call.results
    sample_count = to_scalar(work.block.sample_count)
    if results.rstd is not None:
        table.write_rstd(results.rstd + work.first_sample, memory, sample_count)
    is_backward = results.gradients.x is not None
    if is_backward and call.variant.options.parameters is Parameters.PER_SAMPLE:
        gradients = jax.tree.map(
            lambda pointer: pointer + work.first_sample, results.get_parameter_sums()
        )
        table.write_parameter_gradients(gradients, memory, sample_count)


def _write_block(
    variant: Variant,
    block: Block,
    memory: Pointer,
    features: tuple[Index, Index],
    is_fast_path: Index,
) -> None:
    for _, segment in block.iterate_segments(*features):
        if variant.stores is Stores.STREAMED:
            _stream_segment(variant, segment, memory, is_fast_path)
        else:
            _write_segment(variant, segment, memory, is_fast_path)


def _stream_segment(variant: Variant, segment: Block, memory: Pointer, is_fast_path: Index) -> None:
    """Writes with streaming stores, which need results that start on a cache line.

    XLA promises less alignment than that. Misaligned results are rare, so they get no fast path.
    """
    views = segment.get_large_results()
    streamed = segment.with_large_results([view._replace(is_streamed=True) for view in views])
    misalignment = sum(view.pointer.address % host.CACHE_LINE_BYTES for view in views)
    emit_if_else(
        misalignment,
        lambda: _write_segment(variant, segment, memory, is_fast_path=False),
        lambda: _write_segment(variant, streamed, memory, is_fast_path),
    )


def _write_segment(variant: Variant, segment: Block, memory: Pointer, is_fast_path: Index) -> None:
    def write(is_fast: bool) -> None:
        if segment.cotangents.y is None:
            forward.write_outputs(segment, memory, variant.options, is_fast)
        else:
            backward.write_gradients(segment, memory, variant.options, is_fast)

    emit_if_else(is_fast_path, lambda: write(is_fast=True), lambda: write(is_fast=False))
