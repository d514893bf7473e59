"""The kernel's buffers, and where a block lies in each of them."""

from typing import Any, NamedTuple

from jax_layernorm._src.backends.cpu import blocks
from jax_layernorm._src.backends.cpu.blocks import Block, Layout
from jax_layernorm._src.backends.cpu.options import ParameterMode
from jax_layernorm._src.backends.cpu.schedule import Schedule
from jax_layernorm._src.backends.cpu.variant import KernelVariant, StoreMode
from jax_layernorm._src.backends.cpu.workspace import MAX_STACK_BLOCK_SIZE
from jax_layernorm._src.core.operands import AnyRecord, Inputs, OperandKind, Outputs, map_operands
from jax_layernorm._src.llvm.memory import WORD, Pointer, allocate_stack
from jax_layernorm._src.llvm.tiles import View
from jax_layernorm._src.llvm.tracing import (
    Index,
    Scalar,
    Variable,
    emit_loop,
    minimum,
    select,
    to_scalar,
)


class Arguments[T](NamedTuple):
    """The buffers that the kernel reads. Only the backward pass has cotangents."""

    inputs: Inputs[T]
    cotangents: Outputs[T] = Outputs()


class Results[T](NamedTuple):
    """The buffers that the kernel writes. The last two are temporary."""

    outputs: Outputs[T] = Outputs()
    gradients: Inputs[T] = Inputs()
    rstd: T | None = None
    partial_sums: Inputs[T] = Inputs()  # each chunk's terms of dscale and dbias
    scratch: T | None = None  # see workspace.py

    def get_parameter_sums(self) -> Inputs[T]:
        """Returns what the blocks write dscale and dbias to: any partial sums, or the gradients."""
        if self.partial_sums.scale is None and self.partial_sums.bias is None:
            return Inputs(scale=self.gradients.scale, bias=self.gradients.bias)
        return self.partial_sums


class KernelCall(NamedTuple):
    """Everything that a task needs to know."""

    frame_address: Scalar  # XLA's call frame, which gives access to its thread pool
    variant: KernelVariant
    schedule: Schedule[Scalar]
    arguments: Arguments[Pointer]
    results: Results[Pointer]

    @property
    def layout(self) -> Layout:
        variant = self.variant
        schedule = self.schedule
        length = schedule.column_count if variant.is_columns else schedule.feature_count
        line_length = variant.static_line_length or length
        flags = (variant.has_whole_tiles, variant.has_many_lines)
        return Layout(variant.is_columns, line_length, variant.dtype, *flags)

    @property
    def parameter_count(self) -> Scalar:
        """The size of one group's scale, if the parameters are per feature."""
        return self.schedule.head_count * self.schedule.feature_count


class BlockPosition(NamedTuple):
    """Identifies a block."""

    group: Scalar
    chunk: Scalar  # counted over all groups
    block: Index  # counted within the group


class _BlockExtent(NamedTuple):
    """Where a block lies within its group."""

    first_sample: Index
    first_element: Index
    sample_count: Index
    feature_count: Index


def locate_block(
    call: KernelCall, position: BlockPosition, saved_dy: Pointer | None
) -> tuple[Block, Index]:
    """Returns the block at `position`, and the index of its first sample among all samples.

    `saved_dy` is the workspace's memory for `Block.saved_dy`, if it has any.
    """
    _, variant, schedule, arguments, results = call
    layout = call.layout
    mode = variant.options.parameter_mode
    extent = (_locate_columns if variant.is_columns else _locate_rows)(call, position.block)
    group_start = position.group * schedule.samples_per_group
    first_sample = group_start + extent.first_sample
    first_element = group_start * extent.feature_count + extent.first_element
    head_indices = _compute_head_indices(extent, schedule.head_count) if variant.has_heads else None

    def view_record(record: AnyRecord, parameter_set: Scalar = position.group) -> Any:
        """`parameter_set` selects a group's parameters, or a chunk's partial sums."""

        def view_operand(kind: OperandKind, pointer: Pointer) -> View:
            if kind is OperandKind.ELEMENT or mode is ParameterMode.PER_ELEMENT:
                return layout.view_elements(pointer + first_element)
            if mode is ParameterMode.PER_CHANNEL:
                return layout.view_samples(pointer + first_sample)
            pointer += parameter_set * call.parameter_count
            if head_indices is None:
                return layout.view_features(pointer)
            return layout.view_elements(pointer)._replace(line_indices=head_indices)

        return map_operands(view_operand, record)

    x = arguments.inputs.x + position.group * schedule.x_group_stride + extent.first_element
    inputs = view_record(arguments.inputs)._replace(x=layout.view_elements(x), epsilon=None)
    gradient_buffers = results.get_parameter_sums()._replace(x=results.gradients.x)
    gradients = view_record(gradient_buffers, position.chunk)
    saved_dy_view = None if saved_dy is None else layout.view_elements(saved_dy)
    block_element_count = schedule.block_size * extent.feature_count
    block = Block(
        layout=layout,
        sample_count=extent.sample_count,
        feature_count=extent.feature_count,
        inputs=inputs,
        cotangents=view_record(arguments.cotangents),
        outputs=view_record(results.outputs),
        gradients=gradients,
        saved_dy=gradients.x if variant.saves_dy_in_dx else saved_dy_view,
        overwrites_saved_dy=variant.saves_dy_in_dx,
        prefetch_distance=block_element_count if variant.prefetches_next_block else None,
        is_staged=variant.store_mode is StoreMode.STAGED,
    )
    return block, first_sample


def _locate_rows(call: KernelCall, index: Index) -> _BlockExtent:
    schedule = call.schedule
    feature_count = call.layout.line_length
    first_sample = index * schedule.block_size
    return _BlockExtent(
        first_sample=first_sample,
        first_element=first_sample * feature_count,
        sample_count=minimum(schedule.block_size, schedule.samples_per_group - first_sample),
        feature_count=feature_count,
    )


def _locate_columns(call: KernelCall, index: Index) -> _BlockExtent:
    """A group consists of slabs of shape (features, columns), and a slab of one or more blocks."""
    schedule = call.schedule
    column_count = call.layout.line_length
    slab_size = schedule.feature_count * column_count
    if isinstance(column_count, int):  # The block is the whole slab.
        first_sample = index * column_count
        return _BlockExtent(first_sample, index * slab_size, column_count, schedule.feature_count)

    slab = to_scalar(index) // schedule.blocks_per_slab
    column = to_scalar(index) % schedule.blocks_per_slab * schedule.block_size
    return _BlockExtent(
        first_sample=slab * column_count + column,
        first_element=slab * slab_size + column,
        sample_count=blocks.get_piece_size(column_count, schedule.block_size, column),
        feature_count=schedule.feature_count,
    )


def _compute_head_indices(extent: _BlockExtent, head_count: Scalar) -> Pointer:
    """Returns an array with the head of each row of the block."""
    indices = allocate_stack(MAX_STACK_BLOCK_SIZE, WORD)
    head = Variable(to_scalar(extent.first_sample) % head_count)
    with emit_loop(0, extent.sample_count) as row:
        indices[row] = head.get()
        next_head = head.get() + 1
        head.set(to_scalar(select(next_head < head_count, next_head, 0)))
    return indices
