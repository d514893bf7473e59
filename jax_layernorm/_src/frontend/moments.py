"""The mean and the variance of each sample, for `ln.moments`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.xla import rounding
from jax_layernorm._src.core import statistics
from jax_layernorm._src.core.operands import get_compute_dtype
from jax_layernorm._src.frontend import contexts, integers, shapes, validation
from jax_layernorm._src.frontend.validation import REFERENCE, AnyArray
from jax_layernorm._src.primitives import reduced_axes


def compute_moments(x: AnyArray, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns the mean and the variance of the user's `x` along `axes`, which are dropped."""
    converted = integers.convert_wrapping_samples(x, axes) if integers.is_narrowed(x) else None
    if converted is None:
        mean, variance = _moments(x, axes)
    else:
        # The mean needs the integers themselves. The variance needs only their differences, which
        # `shifted_values` holds with less rounding.
        values, shifted_values = converted
        mean, _ = _moments(values, axes)
        _, variance = _moments(shifted_values, axes)
    return mean, variance


@partial(jax.jit, static_argnums=1)
def _moments(operand: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The jitted part of a call. Its name appears in jaxprs and profiles."""
    x = validation.check_real("x", reduced_axes.strip_reduced_axes("x", operand))
    axes = shapes.canonicalize_reduction_axes(axes, x.shape)
    dtype = get_compute_dtype(x.dtype)
    is_reference = contexts.default_implementations.value == REFERENCE

    if x.dtype.itemsize > 1 and jnp.issubdtype(x.dtype, jnp.floating) and not is_reference:
        values = rounding.upcast(x, dtype, allow_bitcast=False)
    else:
        values = x.astype(dtype)
    mean, variance = _compute_float_moments(values, axes, is_reference)
    if integers.is_wide_integer(x):
        shifted_values = integers.subtract_maximum(x, axes, dtype)
        _, variance = _compute_float_moments(shifted_values, axes, is_reference)
    return (
        reduced_axes.restore_reduced_axes(mean, operand),
        reduced_axes.restore_reduced_axes(variance, operand),
    )


def _compute_float_moments(
    x: Array, axes: tuple[int, ...], is_reference: bool
) -> tuple[Array, Array]:
    """Computes the moments from `(x - shift) * prescale`, which neither cancels nor overflows."""
    constant_x = lax.stop_gradient(x)
    minimum = jnp.min(constant_x, axes, keepdims=True)
    maximum = jnp.max(constant_x, axes, keepdims=True)
    # With an epsilon of 1, large samples are scaled down and small ones are not scaled up.
    shift, magnitude = statistics.find_shift_and_magnitude(
        minimum, maximum, jnp.ones((), x.dtype), center=True
    )
    # A power of two scales without rounding, but computing one takes a bitcast, and
    # `implementation="reference"` promises a jaxpr without bitcasts.
    prescale = 1 / magnitude if is_reference else statistics.compute_prescale(magnitude)

    deviation = (x - shift) * prescale
    deviation_mean = jnp.mean(deviation, axes, keepdims=True)
    centered = deviation - deviation_mean
    deviation_variance = jnp.mean(centered * centered, axes, keepdims=True)
    mean = shift + deviation_mean / prescale
    variance = deviation_variance / prescale / prescale
    return jnp.squeeze(mean, axes), jnp.squeeze(variance, axes)
