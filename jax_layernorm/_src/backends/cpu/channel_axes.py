"""Recognises the calls whose samples the kernel should split into channels. See channels.py.

The normalised axes of such a call are its *channel axes* and its *pixel axes*, and the parameters
do not vary along the pixel axes. With G groups of K channels, and the normalised axes in brackets:

    layer                         x                   pixel axes   channel axes
    instance norm                 (B, C, [H, W])      H, W         none
    group norm, channels first    (B, G, [K, H, W])   H, W         K
    group norm, channels last     (B, [H, W], G, [K]) H, W         K
    one norm per image            (B, [H, W, C])      H, W         C

The kernel is then run with only the pixel axes as features. It needs no transposition, even for
the channels-last group norm, and the parameters are not expanded to the size of an image.
"""

import math
from typing import NamedTuple

from jax import Array

from jax_layernorm._src.backends.canonical import get_parameter_axes
from jax_layernorm._src.core.operands import Inputs

# A shorter contiguous run would fill the registers poorly.
_MIN_LINE_LENGTH = 16
# With fewer pixels, the work per channel would outweigh the work per element.
_MIN_PIXEL_COUNT = 16


class ChannelSplit(NamedTuple):
    """A partition of the normalised axes. Axes of size 1 are in neither part."""

    pixel_axes: tuple[int, ...]
    channel_axes: tuple[int, ...]


def find_channel_split(
    axes: tuple[int, ...], inputs: Inputs[Array], shape: tuple[int, ...]
) -> ChannelSplit | None:
    """Returns how to split the normalised `axes`, or None if the samples should stay whole.

    `shape` is the shape that all operands broadcast to.
    """
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    features = tuple(axis for axis in long_axes if axis in axes)
    parameter_axes = get_parameter_axes(inputs)
    has_parameters = inputs.scale is not None or inputs.bias is not None

    def count_elements(some_axes: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in some_axes)

    def are_adjacent(some_axes: tuple[int, ...]) -> bool:
        return all(axis in some_axes for axis in long_axes if some_axes[0] < axis < some_axes[-1])

    if not features or any(inputs.x.shape[axis] == 1 for axis in features):
        return None
    if has_parameters and parameter_axes.isdisjoint(features):  # an instance norm, or a scalar
        is_worthwhile = parameter_axes or count_elements(features) >= _MIN_PIXEL_COUNT
        if are_adjacent(features) and is_worthwhile:
            return ChannelSplit(features, ())
    # The channels of a sample must be adjacent rows or adjacent columns.
    if features[-1] != long_axes[-1]:
        return None

    # These splits have the channels last. They are ordered from the most pixels to the fewest.
    splits = [
        ChannelSplit(features[:index], features[index:])
        for index in reversed(range(1, len(features)))
        if parameter_axes.isdisjoint(features[:index])
    ]
    splits = [split for split in splits if all(map(are_adjacent, split))]
    if not are_adjacent(features):  # Without a split, x would have to be transposed.
        return splits[0] if splits else None
    if parameter_axes.isdisjoint(features):
        return None

    last_parameter_axis = max(parameter_axes.intersection(features))
    trailing_axes = tuple(axis for axis in features if axis > last_parameter_axis)
    if count_elements(trailing_axes) >= _MIN_PIXEL_COUNT:
        return ChannelSplit(trailing_axes, features[: -len(trailing_axes)])
    splits = [split for split in splits if count_elements(split.pixel_axes) >= _MIN_PIXEL_COUNT]
    # Few channels, such as three colours, make longer lines together with the last spatial axis.
    long_splits = [s for s in splits if count_elements(s.channel_axes) >= _MIN_LINE_LENGTH]
    return next(iter(long_splits + splits), None)
