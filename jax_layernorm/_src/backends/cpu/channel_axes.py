"""Recognises the calls whose samples the kernel should split into channels. See channels.py.

The normalised axes of such a call are its *channel axes* and its *pixel axes*, and the parameters
do not vary along the pixel axes. With G groups of K channels, and the normalised axes in brackets:

    layer                          x                      pixel axes   channel axes
    instance norm                  (B, C, [H, W])         H, W         none
    group norm, channels first     (B, G, [K, H, W])      H, W         K
    group norm, channels last      (B, [H, W], G, [K])    H, W         K
    group norm, channels between   (B, [H], G, [K, W])    H            K, W
    one norm per image             (B, [H, W, C])         H, W         C

The kernel is then run with only the pixel axes as features. It needs no transposition, even for
the channels-last group norm, and the parameters are not expanded to the size of an image.
"""

import math
from typing import NamedTuple

from jax import Array

from jax_layernorm._src.backends.canonical import get_parameter_axes
from jax_layernorm._src.backends.cpu.workspace import MAX_STACK_BLOCK_SIZE
from jax_layernorm._src.core.operands import Inputs

# A sample is split only if that is faster than expanding the parameters. A channel with fewer
# pixels than this costs more to merge than that saves.
_MIN_PIXEL_COUNT = 32
# Fewer interleaved channels than this fill the registers poorly.
_MIN_COLUMN_COUNT = 16
# For samples of at least this many features, a scalar scale is copied to each sample. Its gradient
# is then summed per sample, which keeps it accurate.
_MIN_SCALAR_FEATURE_COUNT = 16


class ChannelSplit(NamedTuple):
    """A partition of the normalised axes. Axes of size 1 are in neither part."""

    pixel_axes: tuple[int, ...]
    channel_axes: tuple[int, ...]
    pixel_count: int
    channel_count: int


def find_channel_split(
    axes: tuple[int, ...], inputs: Inputs[Array], shape: tuple[int, ...], is_backward: bool
) -> ChannelSplit | None:
    """Returns how to split the samples into channels, or None if they should stay whole.

    Args:
        axes: The normalised axes.
        inputs: The layer's inputs.
        shape: The shape that all operands broadcast to.
        is_backward: Whether the call computes gradients.
    """
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    features = tuple(axis for axis in long_axes if axis in axes)
    if not features or any(inputs.x.shape[axis] == 1 for axis in features):
        return None
    parameter_axes = get_parameter_axes(inputs)
    has_parameters = inputs.scale is not None or inputs.bias is not None

    def create_split(pixel_axes: tuple[int, ...]) -> ChannelSplit:
        channel_axes = tuple(axis for axis in features if axis not in pixel_axes)
        pixel_count = math.prod(shape[axis] for axis in pixel_axes)
        channel_count = math.prod(shape[axis] for axis in channel_axes)
        return ChannelSplit(pixel_axes, channel_axes, pixel_count, channel_count)

    def are_adjacent(some_axes: tuple[int, ...]) -> bool:
        return all(axis in some_axes for axis in long_axes if some_axes[0] < axis < some_axes[-1])

    # In an instance norm, a sample is one channel.
    if are_adjacent(features) and parameter_axes.isdisjoint(features):
        split = create_split(features)
        is_scalar = not parameter_axes
        is_short_scalar = is_scalar and split.pixel_count < _MIN_SCALAR_FEATURE_COUNT
        return split if has_parameters and not is_short_scalar else None
    # Otherwise the channels of a sample must be adjacent rows or adjacent columns.
    if features[-1] != long_axes[-1]:
        return None

    # These splits have the channels last. They are ordered from the most pixels to the fewest.
    splits = [create_split(features[:count]) for count in reversed(range(1, len(features)))]
    splits = [
        split
        for split in splits
        if parameter_axes.isdisjoint(split.pixel_axes)
        and are_adjacent(split.pixel_axes)
        and are_adjacent(split.channel_axes)
    ]
    if not are_adjacent(features):  # Without a split, x would have to be transposed.
        if parameter_axes and features[-1] not in parameter_axes:
            # Each position along a trailing spatial axis counts as a channel, which can give very
            # many channels of few pixels. XLA is faster on those.
            splits = [
                split
                for split in splits
                if split.pixel_count >= _MIN_PIXEL_COUNT
                or split.channel_count <= MAX_STACK_BLOCK_SIZE
            ]
        return splits[0] if splits else None

    last_parameter_axis = max(parameter_axes.intersection(features))
    channels_first = create_split(tuple(axis for axis in features if axis > last_parameter_axis))
    if channels_first.pixel_count >= _MIN_PIXEL_COUNT:
        return channels_first
    splits = [split for split in splits if split.pixel_count >= _MIN_PIXEL_COUNT]
    # A few channels, such as three colours, make enough columns together with an image's width.
    for split in splits:
        if split.channel_count >= _MIN_COLUMN_COUNT:
            return split
    # Narrow columns are slow, but only the sums per channel keep dscale accurate.
    return splits[0] if splits and is_backward else None


def get_ungrouped_shape(
    axes: tuple[int, ...], inputs: Inputs[Array], shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Returns `shape` with G and K merged into one axis, if the call looks like a group norm.

    That is the shape which x has in the rest of the program. Other calls keep their `shape`.
    """
    run_starts = [axis for axis in axes if axis > 0 and axis - 1 not in axes]
    if len(axes) < 2 or not run_starts:
        return shape
    channel_axis = run_starts[-1]
    group_axis = channel_axis - 1
    has_pixels_before_groups = len(run_starts) > 1
    has_channel_parameters = {group_axis, channel_axis} <= get_parameter_axes(inputs)
    is_group_norm = group_axis > 0 and (has_pixels_before_groups or has_channel_parameters)
    # An axis of size 1 slows no loop, and restoring it to a result could cost a copy.
    if is_group_norm and 1 not in (shape[group_axis], shape[channel_axis]):
        channel_count = shape[group_axis] * shape[channel_axis]
        return (*shape[:group_axis], channel_count, *shape[channel_axis + 1 :])
    return shape
