"""The kernel's buffers, and where a block lies in each."""

from functools import partial
from typing import Any, NamedTuple

from jax_layernorm._src.backends.cpu.blocks import Block
from jax_layernorm._src.backends.cpu.forward import Parameters
from jax_layernorm._src.backends.cpu.plan import Plan, Variant
from jax_layernorm._src.core.operands import AnyRecord, Inputs, OperandKind, Outputs, map_operands
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tiles import Axis, View
from jax_layernorm._src.llvm.tracing import Index, Scalar, minimum


class Arguments[T](NamedTuple):
    inputs: Inputs[T]
    cotangents: Outputs[T] = Outputs()


class Results[T](NamedTuple):
    outputs: Outputs[T] = Outputs()
    gradients: Inputs[T] = Inputs()
    rstd: T | None = None
    partial_sums: Inputs[T] = Inputs()  # of the parameters' gradients, for each chunk
    scratch: T | None = None

    def get_parameter_sums(self) -> Inputs[T]:
        """What the blocks accumulate into: the gradients themselves, if a group has one chunk."""
        if self.partial_sums.scale is None and self.partial_sums.bias is None:
            return Inputs(scale=self.gradients.scale, bias=self.gradients.bias)
        return self.partial_sums


def locate_block(
    variant: Variant,
    plan: Plan[Scalar],
    arguments: Arguments[Pointer],
    results: Results[Pointer],
    group: Scalar,
    chunk: Scalar,
    index: Index,
) -> tuple[Block, Index]:
    """Block `index` of a group, and the index of its first sample among those of all groups."""
    layout = variant.layout
    parameters = variant.options.parameters
    if layout.is_columns:
        slab_start = index // variant.blocks_per_slab * layout.column_count
        column = index % variant.blocks_per_slab * variant.block_size
        sample = slab_start + column
        offset = slab_start * layout.feature_count + column
        remaining = layout.column_count - (column if variant.blocks_per_slab > 1 else 0)
    else:
        sample = index * variant.block_size
        offset = sample * layout.feature_count
        remaining = plan.samples_per_group - sample
    group_start = group * plan.samples_per_group
    element_offset = group_start * layout.feature_count + offset

    def view_operand(kind: OperandKind, pointer: Pointer, copy_index: Scalar) -> View:
        if kind is OperandKind.ELEMENT or parameters is Parameters.PER_ELEMENT:
            return layout.view_elements(pointer + element_offset)
        if parameters is Parameters.PER_SAMPLE:
            return layout.view_samples(pointer + group_start + sample)
        pointer += copy_index * variant.parameter_count
        view = layout.view_features(pointer)._replace(lane_period=variant.parameter_period)
        if variant.head_count == 1:
            return view
        heads = Axis(variant.head_count, stride=1)
        return view._replace(
            line_stride=variant.parameters_per_head, line_axes=(heads,), first_line=sample
        )

    def view_record(record: AnyRecord, copy_index: Scalar = group) -> Any:
        """`copy_index` selects among the parameters of the groups, or the sums of the chunks."""
        return map_operands(partial(view_operand, copy_index=copy_index), record)

    x = layout.view_elements(arguments.inputs.x + group * plan.x_group_stride + offset)
    gradients = results.get_parameter_sums()._replace(x=results.gradients.x)
    if parameters is Parameters.PER_SAMPLE:  # their gradients come from the table
        gradients = Inputs(x=results.gradients.x)
    block = Block(
        layout=layout,
        sample_count=minimum(variant.block_size, remaining),
        feature_count=layout.feature_count,
        inputs=view_record(arguments.inputs)._replace(x=x, epsilon=None),
        cotangents=view_record(arguments.cotangents),
        outputs=view_record(results.outputs),
        gradients=view_record(gradients, chunk),
        prefetch_distance=variant.prefetch_distance,
        stage_size=variant.stage_size,
    )
    return block, group_start + sample
