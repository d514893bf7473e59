"""The *exact statistics*: a mean and a variance that are accurate for any finite sample.

They are those of the *deviation*, `(x - shift) * prescale`. The shift removes a common offset, so
that no sum cancels. The prescale brings the rest to order one, so that no square overflows or
underflows. Neither changes xhat, the standardised input.

The XLA back end and the GPU kernel call `compute_statistics`. reference.py uses the same method in
a form that JAX can differentiate.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_layernorm._src.core import equations


@dataclass(frozen=True)
class Samples:
    """Describes how an array of `shape` divides into samples, and reduces over each of them.

    A *statistic* has one value for each sample: its shape is `shape` without `axes`. Subclasses
    add masks, collectives and GPU register layouts.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # the normalised axes

    @property
    def feature_count(self) -> int:
        """The number of elements in one sample."""
        return math.prod(self.shape[axis] for axis in self.axes)

    def broadcast(self, statistic: Array) -> Array:
        """Repeats each sample's value of `statistic` for all of its elements."""
        sample_axes = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        return lax.broadcast_in_dim(statistic, self.shape, sample_axes)

    def mean(self, values: Array) -> Array:
        return jnp.sum(values, self.axes) / self.feature_count

    def max(self, values: Array) -> Array:
        return jnp.max(values, self.axes)

    def min(self, values: Array) -> Array:
        return jnp.min(values, self.axes)


class ExactStatistics(NamedTuple):
    """The statistics of the deviation, `(x - shift) * prescale`, with one value for each sample."""

    shift: Array
    prescale: Array
    mean: Array
    variance: Array
    prescaled_rstd: Array  # 1 / sqrt(variance + epsilon * prescale**2)

    @property
    def rstd(self) -> Array:
        """1 / sqrt(variance + epsilon) for x itself."""
        return self.prescaled_rstd * self.prescale

    def standardize(self, samples: Samples, x: Array) -> Array:
        """Returns xhat, for the `x` that these statistics describe."""
        deviation = (x - samples.broadcast(self.shift)) * samples.broadcast(self.prescale)
        mean = samples.broadcast(self.mean)
        xhat: Array = equations.standardize(deviation, mean, samples.broadcast(self.prescaled_rstd))
        return xhat


def compute_statistics(samples: Samples, x: Array, epsilon: Array, center: bool) -> ExactStatistics:
    """Computes the exact statistics in three passes: the range, the mean and the variance.

    Args:
        samples: How `x` divides into samples.
        x: The input, in float32 or float64.
        epsilon: A scalar, or an array that broadcasts against a statistic.
        center: Whether the mean is subtracted. If False, the shift and the mean are zero.
    """
    maximum = samples.max(x)
    minimum = samples.min(x)
    shift, magnitude = find_shift_and_magnitude(minimum, maximum, epsilon, center)
    prescale = compute_prescale(magnitude)
    deviation = (x - samples.broadcast(shift)) * samples.broadcast(prescale)
    mean = samples.mean(deviation) if center else jnp.zeros_like(shift)
    centered = deviation - samples.broadcast(mean)
    variance = samples.mean(centered * centered)
    prescaled_rstd = lax.rsqrt(variance + epsilon * prescale * prescale)
    return ExactStatistics(shift, prescale, mean, variance, prescaled_rstd)


def find_shift_and_magnitude(
    minimum: Array, maximum: Array, epsilon: Array, center: bool
) -> tuple[Array, Array]:
    """Chooses each sample's shift, and measures what remains for the prescale to remove.

    The shift is the point of [minimum, maximum] that is nearest zero. Subtracting it makes a
    constant sample exactly zero, and can neither overflow nor enlarge a value.

    Args:
        minimum: The smallest element of each sample.
        maximum: The largest element of each sample.
        epsilon: The layer's epsilon.
        center: Whether the mean is subtracted. If False, the shift is zero.

    Returns:
        The shift, and the larger of `max(abs(x - shift))` and `sqrt(epsilon)`.
    """
    zero = jnp.zeros_like(maximum)
    shift = jnp.minimum(jnp.maximum(minimum, zero), maximum) if center else zero
    magnitude = jnp.maximum(maximum - shift, shift - minimum)
    return shift, jnp.maximum(magnitude, jnp.sqrt(epsilon))


def compute_prescale(magnitude: Array) -> Array:
    """Returns 2 ** -floor(log2(magnitude)). Multiplying by a power of two is exact."""
    info = jnp.finfo(magnitude.dtype)
    bits = lax.bitcast_convert_type(clip_magnitude(magnitude), jnp.dtype(f"int{info.bits}"))
    # The exponent field stores exponent + bias, so 2 * bias minus the field negates the exponent.
    exponent_field = bits & (-1 << info.nmant)
    doubled_bias = 2 * (info.maxexp - 1) << info.nmant
    return lax.bitcast_convert_type(doubled_bias - exponent_field, magnitude.dtype)


def clip_magnitude(magnitude: Array) -> Array:
    """Limits `magnitude` to the range in which both it and its reciprocal are normal numbers."""
    smallest_normal = jnp.finfo(magnitude.dtype).tiny
    return jnp.minimum(jnp.maximum(magnitude, smallest_normal), 1 / smallest_normal)


def upcast_rounded(value: Array, dtype: np.dtype) -> Array:
    """Converts `value` to `dtype`, such that every use of the result sees one value.

    XLA repeats the computation of an operand in each fusion that needs it. There it may skip the
    rounding to bfloat16, or contract a product such as `u * 0.1` with the subtraction of the shift
    into a fused multiply-add. The statistics would then describe another x than the one that is
    normalised.
    """
    if value.dtype == jnp.bfloat16:
        rounded: Array = lax.reduce_precision(value.astype(dtype), exponent_bits=8, mantissa_bits=7)
        return rounded
    # This `where` changes only the sign of a NaN. Neither XLA nor LLVM simplifies across it.
    return jnp.where(jnp.isnan(value), -value, value).astype(dtype)
