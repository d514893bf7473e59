"""Computes a block's statistics: sums the block, and repeats that until no sample is adjusted.

block_statistics.py explains the adjustments. Nearly every block needs only one attempt.
"""

import enum
from typing import NamedTuple

import jax

from jax_layernorm._src.backends.cpu import backward, block_statistics, channels, forward, segments
from jax_layernorm._src.backends.cpu.block_statistics import (
    BlockSums,
    Normalization,
    StatisticsBuffer,
)
from jax_layernorm._src.backends.cpu.blocks import Block
from jax_layernorm._src.backends.cpu.options import LoopOptions, ParameterMode
from jax_layernorm._src.backends.cpu.segments import Summation
from jax_layernorm._src.backends.cpu.variant import MAX_FEW_FEATURES, KernelVariant
from jax_layernorm._src.backends.cpu.workspace import Workspace
from jax_layernorm._src.llvm import tile_loops
from jax_layernorm._src.llvm.functions import subroutine
from jax_layernorm._src.llvm.memory import Pointer
from jax_layernorm._src.llvm.tiles import View
from jax_layernorm._src.llvm.tracing import Index, Scalar, Variable, emit_if, emit_repeat, to_scalar
from jax_layernorm._src.llvm.vectors import FLOAT64

# A huge constant sample takes seven attempts. The limit is reached only by a sample whose squares
# all underflow. Its variance is then far below epsilon, and further attempts would change its shift
# by rounding errors alone.
_MAX_ATTEMPTS = 16
# Where dy is 0, a large gamma does not show in the sums, so dy_prescale can grow until its product
# with that gamma overflows. The last three attempts may therefore only lower it.
_MAX_GROWING_ATTEMPTS = _MAX_ATTEMPTS - 3
# A sample is shifted and summed again if mean**2 / variance reaches this ratio.
_MAX_OFFSET_RATIO = 4
# A sample of few features often has a large mean by chance, but it also has little rounding error
# to amplify, so it gets a higher limit.
_MAX_OFFSET_RATIO_OF_FEW_FEATURES = 8
# A sample of up to this many features is shifted by its first feature from the start. That keeps
# its ratio below its feature count.
_MAX_PRESHIFTED_FEATURES = 5

_MOMENT_SUMS = ("deviation", "squared_deviation", "kept_count")
_GRADIENT_SUMS = ("dxhat", "dxhat_product", "abs_dxhat")


class Stage(enum.Flag):
    """Which sums one loop over the block accumulates."""

    MOMENTS = enum.auto()
    GRADIENT = enum.auto()


class BlockContext(NamedTuple):
    """A block, and everything else that its statistics are computed from."""

    variant: KernelVariant
    block: Block
    workspace: Workspace
    epsilon: Pointer
    channels_per_sample: Scalar

    @property
    def sample_count(self) -> Scalar:
        return to_scalar(self.block.sample_count)

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.epsilon, self.channels_per_sample * self.block.feature_count)

    def get_sum_arrays(self, *names: str, is_precise: bool = False) -> BlockSums[Pointer]:
        """Returns the named sums, in float64 if `is_precise`. `kept_count` needs a mask."""
        dtype = FLOAT64 if is_precise else self.block.layout.dtype
        if self.block.inputs.mask is None:
            names = tuple(name for name in names if name != "kept_count")
        return self.workspace.get_sum_arrays(dtype).select(*names)


def compute_block_statistics(context: BlockContext) -> Index:
    """Fills in the workspace's statistics, and writes any parameter gradients that are per channel.

    Returns:
        A condition that is true if no sample was adjusted, so that the block is on the fast path.
    """
    is_fast_path: Index = _initialize_scaling(context)
    has_cancellation = Variable(to_scalar(False))
    for stage in _get_stages(context):
        is_fast_path = _repeat_until_final(context, stage, is_fast_path, has_cancellation)
    has_channel_dscale = _is_per_channel(context) and context.block.gradients.scale is not None
    if has_channel_dscale and context.block.layout.dtype != FLOAT64:
        with emit_if(has_cancellation.get()):
            _recompute_dscale_in_float64(context)
    return is_fast_path


def _get_stages(context: BlockContext) -> list[Stage]:
    if context.block.cotangents.y is None:
        return [Stage.MOMENTS]
    if context.variant.options.activation or context.block.inputs.mask is not None:
        return [Stage.MOMENTS, Stage.GRADIENT]
    return [Stage.MOMENTS | Stage.GRADIENT]


def _is_per_channel(context: BlockContext) -> bool:
    return context.variant.options.parameter_mode is ParameterMode.PER_CHANNEL


def _initialize_scaling(context: BlockContext) -> bool:
    """Sets the first attempt's prescales and shifts, and returns whether it is on the fast path."""
    variant = context.variant
    buffer = context.workspace.statistics
    block_statistics.reset_scaling(buffer, context.sample_count)
    can_shift = variant.options.center and context.block.inputs.mask is None
    is_tiny = variant.capped_feature_count <= _MAX_PRESHIFTED_FEATURES
    if can_shift and is_tiny and not variant.merges_channels:
        _shift_by_first_feature(_select_moment_operands(context.block), buffer)
        return False
    return variant.has_fast_path


@subroutine
def _shift_by_first_feature(block: Block, buffer: StatisticsBuffer) -> None:
    shift = forward.view_statistics(block, buffer).shift
    for tile in tile_loops.iterate_by_line(block._replace(feature_count=1).matrix, 1):
        tile.store(shift, forward.load_x(tile, block.inputs))


def _repeat_until_final(
    context: BlockContext, stage: Stage, starts_fast: Index, has_cancellation: Variable[Scalar]
) -> Index:
    """Runs the attempts of one stage, and returns whether the block is still on the fast path."""
    # A Python False keeps the loops of the fast path from being traced.
    has_fast_path = starts_fast is not False
    attempt = Variable(to_scalar(0))
    with emit_repeat() as break_if:
        is_fast_path = has_fast_path and attempt.get().equals(0) & starts_fast
        _sum_block(context, stage, is_fast_path)
        is_final = to_scalar(True)
        if Stage.MOMENTS in stage:
            is_final &= _finalize_moments(context)
        if Stage.GRADIENT in stage:
            if _is_per_channel(context):
                has_cancellation.set(_write_channel_gradients(context, stage))
            is_final &= _finalize_gradient(context, stage, attempt.get())
        attempt.set(attempt.get() + 1)
        break_if(is_final | (attempt.get() >= _MAX_ATTEMPTS))
    return is_fast_path


def _sum_block(context: BlockContext, stage: Stage, is_fast_path: Index) -> None:
    block = context.block.remove_results()
    options = context.variant.options
    if stage == Stage.MOMENTS:
        loop = forward.accumulate_moments
        sum_arrays = context.get_sum_arrays(*_MOMENT_SUMS)
        block = _select_moment_operands(block)
        options = LoopOptions(options.center)
    elif stage == Stage.GRADIENT:
        loop = backward.accumulate_gradient_sums
        sum_arrays = context.get_sum_arrays(*_GRADIENT_SUMS)
    else:
        loop = backward.accumulate_all_sums
        sum_arrays = context.get_sum_arrays(*_MOMENT_SUMS, *_GRADIENT_SUMS)
    summation = Summation(loop, context.workspace.statistics, sum_arrays, options, is_fast_path)
    segments.sum_block(block, context.workspace.segmentation, summation)


def _select_moment_operands(block: Block) -> Block:
    """Returns the block with only what the moments need, so that more variants share that loop."""
    inputs = block.inputs._replace(scale=None, bias=None)
    distance = None if inputs.residual is None else block.prefetch_distance
    return Block(
        block.layout, block.sample_count, block.feature_count, inputs, prefetch_distance=distance
    )


def _merge_channels(context: BlockContext, sum_arrays: BlockSums[Pointer]) -> None:
    if context.variant.merges_channels:
        arrays = jax.tree.leaves(sum_arrays)
        channels.merge_sums(arrays, context.sample_count, context.channels_per_sample)


def _finalize_moments(context: BlockContext) -> Scalar:
    sum_arrays = context.get_sum_arrays(*_MOMENT_SUMS)
    _merge_channels(context, sum_arrays)
    has_few_features = context.variant.capped_feature_count <= MAX_FEW_FEATURES
    return block_statistics.finalize_moments(
        context.workspace.statistics,
        sum_arrays,
        context.sample_count,
        context.normalization,
        _MAX_OFFSET_RATIO_OF_FEW_FEATURES if has_few_features else _MAX_OFFSET_RATIO,
    )


def _finalize_gradient(context: BlockContext, stage: Stage, attempt: Scalar) -> Scalar:
    variant = context.variant
    _merge_channels(context, context.get_sum_arrays(*_GRADIENT_SUMS))
    # All counts above 1 are equivalent. With a mask the true count is not known at trace time.
    degrees_of_freedom = 2
    if context.block.inputs.mask is None:
        degrees_of_freedom = min(2, variant.capped_feature_count - variant.options.center)
    return block_statistics.finalize_gradient(
        context.workspace.statistics,
        context.get_sum_arrays(*_GRADIENT_SUMS, "kept_count"),
        context.sample_count,
        context.normalization,
        stage == Stage.GRADIENT,
        degrees_of_freedom,
        attempt < _MAX_GROWING_ATTEMPTS,
    )


def _write_channel_gradients(context: BlockContext, stage: Stage) -> Scalar:
    """Writes dscale and dbias, and multiplies the sums by gamma. Returns whether dscale cancels."""
    block = context.block
    sum_arrays = context.get_sum_arrays(*_GRADIENT_SUMS)
    has_cancellation = channels.write_gradients(
        _get_pointer(block.gradients.scale),
        _get_pointer(block.gradients.bias),
        context.workspace.statistics,
        sum_arrays,
        context.sample_count,
        to_scalar(block.feature_count),
        stage == Stage.GRADIENT,
    )
    if block.inputs.scale is not None:
        scale_offset = context.variant.options.scale_offset
        scale = block.inputs.scale.pointer
        channels.apply_gamma(sum_arrays, scale, scale_offset, context.sample_count)
    return has_cancellation


def _get_pointer(view: View | None) -> Pointer | None:
    return None if view is None else view.pointer


def _recompute_dscale_in_float64(context: BlockContext) -> None:
    block = context.block
    assert block.gradients.scale is not None
    sample_sums = ("deviation", "kept_count")
    sum_arrays = context.get_sum_arrays(*sample_sums, "dxhat", "dxhat_product", is_precise=True)
    summation = Summation(
        backward.accumulate_precise_sums,
        context.workspace.statistics,
        sum_arrays,
        context.variant.options,
        is_fast_path=False,
    )
    segments.sum_block(block.remove_results(), context.workspace.segmentation, summation)
    _merge_channels(context, sum_arrays.select(*sample_sums))
    dscale = block.gradients.scale.pointer
    channels.write_precise_dscale(dscale, sum_arrays, context.sample_count, context.normalization)
