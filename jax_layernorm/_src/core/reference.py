"""The whole layer in ordinary jax.numpy operations: `implementation="reference"`.

A *sample* is the set of elements that are normalised together, along `config.axes`. For each:

    xhat = (x - mean(x)) / sqrt(variance(x) + epsilon)
    y = activation(scale * xhat + bias)

Computed as written, the mean loses the differences between elements that have a large common
offset, and the squares overflow or underflow. So the statistics are those of the *deviation*,
`(x - shift) * prescale`, which is of order one and has the same xhat.

JAX differentiates this code. It has no custom primitive, bitcast, barrier, branch or variadic
reduction, so that any tool that reads a jaxpr accepts it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.core import activations, equations
from jax_layernorm._src.core.operands import Inputs, NormConfig, Outputs, get_full_shape
from jax_layernorm._src.core.statistics import find_shift_and_magnitude


class SampleStatistics(NamedTuple):
    """Each field has one value for each sample, and size 1 along the normalised axes."""

    shift: Array
    prescale: Array
    mean: Array  # of the deviation
    rstd: Array  # of the deviation: 1 / sqrt(its variance + epsilon * prescale**2)
    has_elements: Array  # False if the mask excludes the whole sample


def compute_sample_statistics(config: NormConfig, inputs: Inputs[Array]) -> SampleStatistics:
    """Returns the statistics of the elements of `inputs.x` that `inputs.mask` includes."""
    x = inputs.x
    mask = inputs.mask
    is_included = jnp.ones_like(x, bool) if mask is None else jnp.broadcast_to(mask, x.shape)
    element_count = jnp.sum(is_included.astype(x.dtype), config.axes, keepdims=True)
    has_elements = element_count > 0

    def compute_mean(values: Array) -> Array:
        total = jnp.sum(_select(mask, values, 0), config.axes, keepdims=True)
        return total / jnp.maximum(element_count, 1)

    # xhat depends on neither the shift nor the prescale, so JAX may treat them as constants.
    constant_x = lax.stop_gradient(x)
    limit = float(jnp.finfo(x.dtype).max)
    minimum = jnp.min(_select(mask, constant_x, limit), config.axes, keepdims=True)
    maximum = jnp.max(_select(mask, constant_x, -limit), config.axes, keepdims=True)
    constant_epsilon = lax.stop_gradient(inputs.epsilon)
    shift, magnitude = find_shift_and_magnitude(minimum, maximum, constant_epsilon, config.center)
    prescale = 1 / magnitude
    if config.center:
        # This adds zero to the shift. To the shift's tangent it adds the mean of x's tangent, so
        # that a tangent's common offset is removed too.
        shift += compute_mean(x - constant_x)

    deviation = _select(mask, x - shift, 0) * prescale
    mean = compute_mean(deviation) if config.center else jnp.zeros_like(shift)
    centered = deviation - mean
    variance = compute_mean(centered * centered)
    scaled_epsilon = jnp.where(has_elements, inputs.epsilon * prescale * prescale, 1)
    rstd = lax.rsqrt(variance + scaled_epsilon)
    return SampleStatistics(shift, prescale, mean, rstd, has_elements)


def apply_layer(
    config: NormConfig,
    inputs: Inputs[Array],
    get_statistics: Callable[
        [NormConfig, Inputs[Array]], SampleStatistics
    ] = compute_sample_statistics,
) -> Outputs[Array]:
    """Computes the layer.

    Args:
        config: The static options of the call.
        inputs: The operands, all of x's rank. The arithmetic is in the dtype of `inputs.epsilon`.
        get_statistics: Computes the statistics. Samples that are split across devices need
            another function than the default.

    Returns:
        y in `config.dtype`, and `x + residual` if there is a residual.
    """
    x = inputs.x if inputs.residual is None else inputs.x + inputs.residual
    x = jnp.broadcast_to(x, get_full_shape(*inputs))
    residual_out = None if inputs.residual is None else x
    x = _upcast(x, inputs.epsilon.dtype)
    statistics = get_statistics(config, inputs._replace(x=x))

    gamma = 1.0
    if inputs.scale is not None:
        gamma = equations.compute_gamma(inputs.scale.astype(x.dtype), config.scale_offset)
    beta = 0.0 if inputs.bias is None else inputs.bias.astype(x.dtype)

    def normalize(is_used: Array | None) -> Array:
        """Returns y before the activation, with a deviation of zero where `is_used` is False."""
        deviation = _select(is_used, x - statistics.shift, 0) * statistics.prescale
        xhat = equations.standardize(deviation, statistics.mean, statistics.rstd)
        y: Array = equations.compute_output(xhat, gamma, beta)
        return y

    if inputs.mask is None:
        y = normalize(None)
    else:
        # Masked elements are normalised too. One whose y is not finite must be a constant, or
        # even a zero cotangent would make the sample's gradients NaN.
        constant_y = lax.stop_gradient(normalize(statistics.has_elements))
        is_differentiable = inputs.mask | jnp.isfinite(constant_y)
        y = normalize(statistics.has_elements & is_differentiable)
        y = jnp.where(is_differentiable, y, constant_y)

    if config.activation is not None:
        y = activations.apply_fused(config.activation, y)
    return Outputs(y.astype(config.dtype), residual_out)


def _select(mask: Array | None, values: Array, fill_value: float) -> Array:
    """Replaces `values` by `fill_value` where `mask` is False. A mask of None replaces nothing."""
    return values if mask is None else jnp.where(mask, values, fill_value)


def _upcast(x: Array, dtype: jnp.dtype) -> Array:
    """Converts `x` to `dtype`, such that every use of the result sees the same value.

    The select changes no number. Without it, XLA could contract a producer such as `u * 0.1` with
    the subtraction of the shift into a fused multiply-add, which skips the product's rounding.
    """
    return jnp.where(jnp.isnan(x), -x, x).astype(dtype)
