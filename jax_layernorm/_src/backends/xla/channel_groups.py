"""The passes of a channels-last group norm, arranged for a GPU.

`group_norm` splits the last axis of its input into (groups, channels per group), and merges the two
axes of the result again. On a GPU, XLA often ends a fusion at such a reshape. The functions here
therefore undo the split: they work on arrays of shape (..., *pixels, channels), and repeat each
group's statistics for its channels. XLA then cancels the reshapes, and can fuse the layer with its
neighbours.

The *pixel axes* are the normalised axes other than the last.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_layernorm._src.backends.xla import formulas
from jax_layernorm._src.backends.xla.branchless import OnePassStatistics
from jax_layernorm._src.backends.xla.rounding import upcast_x
from jax_layernorm._src.backends.xla.samples import GpuSamples
from jax_layernorm._src.core import equations
from jax_layernorm._src.core.operands import (
    Inputs,
    NormConfig,
    Outputs,
    get_full_shape,
    map_operands,
    unbroadcast,
)

# `_sum_over_pixels` divides the pixels into chunks of one of these sizes.
_CHUNK_SIZES = range(32, 256 + 1)


def is_group_norm(config: NormConfig, inputs: Inputs[Array]) -> bool:
    """Returns whether x has the shape (..., *pixels, groups, channels per group), with no mask."""
    shape = inputs.x.shape
    group_axis = len(shape) - 2
    pixel_axes = range(config.axes[0], group_axis)
    if config.axes != (*pixel_axes, group_axis + 1) or inputs.mask is not None:
        return False
    if any(map(jax.export.is_symbolic_dim, shape)) or shape != get_full_shape(*inputs):
        return False
    parameters = jax.tree.leaves((inputs.scale, inputs.bias))
    varies_by_pixel = any(value.shape[axis] > 1 for value in parameters for axis in pixel_axes)
    # Samples of one or two elements need `equations.get_degenerate_coefficients`.
    pixel_count = math.prod(shape[axis] for axis in pixel_axes)
    return pixel_count > 2 and not varies_by_pixel


def compute_group_norm(
    config: NormConfig, inputs: Inputs[Array], statistics: OnePassStatistics
) -> Array:
    """Returns y, in the shape of `inputs.x`, from the `statistics` of each group."""
    merged_inputs = _merge_inputs(inputs)
    xhat = _standardize(config, inputs, statistics)
    return formulas.compute_output(config, merged_inputs, xhat).reshape(inputs.x.shape)


def compute_group_norm_gradients(
    config: NormConfig,
    inputs: Inputs[Array],
    cotangents: Outputs[Array],
    statistics: OnePassStatistics,
) -> Inputs[Array]:
    """Returns the gradients of x and the parameters, from the `statistics` of each group.

    gamma is constant over a channel's pixels. So two sums for each channel, of dy * xhat and of dy,
    give both the parameter gradients and the two means that dx needs.
    """
    shape = inputs.x.shape
    pixel_axes = config.axes[:-1]
    merged_inputs = _merge_inputs(inputs)
    xhat = _standardize(config, inputs, statistics)
    dy = _merge_channels(cotangents.y, shape).astype(xhat.dtype)
    # Under vmap, several examples may share one cotangent, and each needs its own sum of it.
    dy = jnp.broadcast_to(dy, get_full_shape(dy, xhat))
    dy = formulas.differentiate_activation(config, merged_inputs, xhat, dy)

    terms = equations.compute_parameter_gradients(dy, xhat)
    dscale, dbias = (_split_channels(sums, shape) for sums in _sum_over_pixels(terms, pixel_axes))
    feature_count = formulas.get_samples(config, inputs.x).feature_count
    weight = formulas.get_gamma(config, inputs) / feature_count

    def average_over_group(channel_sums: Array) -> Array:
        """Given each channel's sum of some terms, returns each group's mean of gamma * terms."""
        return _merge_channels(jnp.sum(channel_sums * weight, -1, keepdims=True), shape)

    dx = equations.compute_input_gradient(
        dxhat=dy * formulas.get_gamma(config, merged_inputs),
        xhat=xhat,
        rstd=_merge_channels(jnp.expand_dims(statistics.rstd, config.axes), shape),
        mean_dxhat=average_over_group(dbias) if config.center else 0.0,
        mean_dxhat_xhat=average_over_group(dscale),
    )
    if cotangents.residual_out is not None:
        dx += _merge_channels(cotangents.residual_out, shape)
    return Inputs(
        x=_split_channels(dx.astype(inputs.x.dtype), shape),
        scale=None if inputs.scale is None else unbroadcast(dscale, inputs.scale),
        bias=None if inputs.bias is None else unbroadcast(dbias, inputs.bias),
    )


def _sum_over_pixels(terms: Sequence[Array], pixel_axes: tuple[int, ...]) -> list[Array]:
    """Sums each array in `terms` over `pixel_axes`, which remain with size 1.

    It sums chunks of pixels first, and then the chunks. A single reduction may have too few results
    to occupy a GPU, and XLA then writes the terms to memory instead of fusing their computation.
    """
    shape = terms[0].shape
    pixel_count = math.prod(shape[axis] for axis in pixel_axes)
    chunk_size = max((s for s in _CHUNK_SIZES if pixel_count % s == 0), default=pixel_count)
    chunk_axis = pixel_axes[0]
    chunked_shape = (*shape[:chunk_axis], pixel_count // chunk_size, chunk_size, shape[-1])
    sums = [term.reshape(chunked_shape) for term in terms]
    for axis in (chunk_axis + 1, chunk_axis):
        sums = GpuSamples(sums[0].shape, (axis,)).sum_each(sums)
    return [jnp.expand_dims(channel_sums, pixel_axes) for channel_sums in sums]


def _standardize(config: NormConfig, inputs: Inputs[Array], statistics: OnePassStatistics) -> Array:
    """Returns xhat with one channel axis."""
    channels_per_group = inputs.x.shape[-1]
    channel_statistics: OnePassStatistics = jax.tree.map(
        lambda statistic: jnp.repeat(statistic, channels_per_group, -1), statistics
    )
    x = upcast_x(_merge_inputs(inputs))
    return channel_statistics.standardize(GpuSamples(x.shape, config.axes[:-1]), x)


def _merge_inputs(inputs: Inputs[Array]) -> Inputs[Array]:
    return map_operands(lambda _, value: _merge_channels(value, inputs.x.shape), inputs)


def _merge_channels(value: Array, x_shape: tuple[int, ...]) -> Array:
    """Broadcasts the last two axes of `value` to those of `x_shape`, and merges them."""
    leading_shape = value.shape[:-2]
    value = jnp.broadcast_to(value, leading_shape + x_shape[-2:])
    return value.reshape(*leading_shape, math.prod(x_shape[-2:]))


def _split_channels(value: Array, x_shape: tuple[int, ...]) -> Array:
    """Splits the last axis of `value` into the last two axes of `x_shape`."""
    return value.reshape(value.shape[:-1] + x_shape[-2:])
