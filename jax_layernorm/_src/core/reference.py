"""The whole layer in ordinary jax.numpy operations: `implementation="reference"`.

A *sample* is the set of elements that are normalised together, along `config.axes`. For each:

    xhat = (x - mean(x)) / sqrt(variance(x) + epsilon)
    y = activation(scale * xhat + bias)

Computed as written, the mean loses the differences between elements that have a large common
offset, and the squares overflow or underflow. So the statistics are those of the *deviation*,
`(x - shift) * prescale`, which is of order one and has the same xhat.

JAX differentiates this code. It has no custom primitive, bitcast, barrier, branch or variadic
reduction, so that tools that read a jaxpr, such as converters to ONNX, accept it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.core import activations, equations, statistics
from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs


class SampleStatistics(NamedTuple):
    """Each field has one value for each sample, and broadcasts against x."""

    shift: Array
    prescale: Array
    mean: Array  # The mean of the deviation.
    prescaled_rstd: Array  # 1 / sqrt(variance of the deviation + epsilon * prescale**2)
    has_elements: Array  # False if the mask excludes the whole sample


type StatisticsFunction = Callable[[NormConfig, Inputs[Array]], SampleStatistics]


def compute_sample_statistics(config: NormConfig, inputs: Inputs[Array]) -> SampleStatistics:
    """Returns the statistics of the elements of `inputs.x` that `inputs.mask` keeps."""
    mask = inputs.mask
    x = _select(mask, inputs.x, 0)  # Masked elements may be infinite or NaN.
    if mask is None:
        element_count = jnp.asarray(math.prod(x.shape[axis] for axis in config.axes), x.dtype)
    else:
        element_count = jnp.sum(_select(mask, jnp.ones_like(x), 0), config.axes, keepdims=True)
    has_elements = element_count > 0

    def compute_mean(values: Array) -> Array:
        total = jnp.sum(_select(mask, values, 0), config.axes, keepdims=True)
        return total / jnp.maximum(element_count, 1)

    # xhat depends on neither the shift nor the prescale, so JAX may treat them as constants.
    constant_x = lax.stop_gradient(x)
    largest_float = float(jnp.finfo(x.dtype).max)
    minimum = jnp.min(_select(mask, constant_x, largest_float), config.axes, keepdims=True)
    maximum = jnp.max(_select(mask, constant_x, -largest_float), config.axes, keepdims=True)
    shift, magnitude = statistics.find_shift_and_magnitude(
        minimum, maximum, lax.stop_gradient(inputs.epsilon), config.center
    )
    prescale = 1 / statistics.clip_magnitude(magnitude)
    if config.center:
        # `x - constant_x` is zero, but has x's tangent. So the shift keeps its value, and its
        # tangent becomes the mean of x's tangent. `x - shift` then removes the common offset of
        # that tangent too.
        shift += compute_mean(x - constant_x)

    deviation = _select(mask, x - shift, 0) * prescale
    mean = compute_mean(deviation) if config.center else jnp.zeros_like(shift)
    centered = deviation - mean
    variance = compute_mean(centered * centered)
    prescaled_epsilon = jnp.where(has_elements, inputs.epsilon * prescale * prescale, 1)
    prescaled_rstd = lax.rsqrt(variance + prescaled_epsilon)
    return SampleStatistics(shift, prescale, mean, prescaled_rstd, has_elements)


def apply_layer(
    config: NormConfig,
    inputs: Inputs[Array],
    statistics_function: StatisticsFunction = compute_sample_statistics,
) -> Outputs[Array]:
    """Computes the layer.

    Args:
        config: The static options of the call.
        inputs: The operands, all of x's rank. The arithmetic is in the dtype of `inputs.epsilon`.
        statistics_function: Computes the statistics. Only samples that are split across devices
            need another function than the default.

    Returns:
        y in `config.dtype`, and `x + residual` if there is a residual.
    """
    residual_out = None if inputs.residual is None else inputs.x + inputs.residual
    x = inputs.x if residual_out is None else residual_out
    x = statistics.upcast_rounded(x, inputs.epsilon.dtype)
    sample_statistics = statistics_function(config, inputs._replace(x=x))
    shift, prescale, mean, prescaled_rstd, has_elements = sample_statistics

    gamma = 1.0
    if inputs.scale is not None:
        gamma = equations.compute_gamma(inputs.scale.astype(x.dtype), config.scale_offset)
    beta = 0.0 if inputs.bias is None else inputs.bias.astype(x.dtype)

    def compute_preactivation(is_used: Array | None) -> Array:
        """Returns `gamma * xhat + beta`, with a deviation of zero where `is_used` is False."""
        deviation = _select(is_used, x - shift, 0) * prescale
        xhat = equations.standardize(deviation, mean, prescaled_rstd)
        y: Array = equations.compute_output(xhat, gamma, beta)
        return y

    if inputs.mask is None:
        y = compute_preactivation(None)
    else:
        # Masked elements are normalised too, and may hold any value. If the y of such an element
        # is huge or NaN, JAX must treat that y as a constant. Otherwise even a zero cotangent would
        # give 0 * inf, and make the gradients NaN. `limit` keeps 3 * y**2 finite, because the
        # derivative of a GELU after the layer computes that value.
        constant_y = lax.stop_gradient(compute_preactivation(has_elements))
        limit = math.sqrt(float(jnp.finfo(config.dtype).max)) / 2
        is_differentiable = inputs.mask | (jnp.abs(constant_y) <= limit)
        y = compute_preactivation(has_elements & is_differentiable)
        y = jnp.where(is_differentiable, y, constant_y)

    if config.activation is not None:
        y = activations.ACTIVATIONS[config.activation](y)
    return Outputs(y.astype(config.dtype), residual_out)


def _select(mask: Array | None, values: Array, fill_value: float) -> Array:
    """Replaces `values` by `fill_value` where `mask` is False. A mask of None replaces nothing."""
    return values if mask is None else jnp.where(mask, values, fill_value)
