"""Exact statistics of samples in jax.numpy, for the XLA back end and the GPU kernel's body."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.core import equations


@dataclass(frozen=True)
class Samples:
    """How an array divides into samples. A statistic has the array's shape without `axes`."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def feature_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def broadcast(self, statistic: Array) -> Array:
        sample_axes = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        return lax.broadcast_in_dim(statistic, self.shape, sample_axes)

    def mean(self, values: Array) -> Array:
        return jnp.sum(values, self.axes) / self.feature_count

    def max(self, values: Array) -> Array:
        return jnp.max(values, self.axes)

    def min(self, values: Array) -> Array:
        return jnp.min(values, self.axes)


class ExactStatistics(NamedTuple):
    """The last three are those of (x - shift) * prescale, which is of order one."""

    shift: Array
    prescale: Array
    mean: Array
    variance: Array
    prescaled_rstd: Array

    @property
    def rstd(self) -> Array:
        return self.prescaled_rstd * self.prescale

    def standardize(self, samples: Samples, x: Array) -> Array:
        deviation = (x - samples.broadcast(self.shift)) * samples.broadcast(self.prescale)
        mean = samples.broadcast(self.mean)
        xhat: Array = equations.standardize(deviation, mean, samples.broadcast(self.prescaled_rstd))
        return xhat


def compute_statistics(samples: Samples, x: Array, epsilon: Array, center: bool) -> ExactStatistics:
    """Three dependent passes. `x` is float32 or float64, and `epsilon` is like a statistic."""
    shift, prescale = find_shift_and_prescale(samples, x, epsilon, center)
    deviation = (x - samples.broadcast(shift)) * samples.broadcast(prescale)
    mean = samples.mean(deviation) if center else jnp.zeros_like(shift)
    centered = deviation - samples.broadcast(mean)
    variance = samples.mean(centered * centered)
    rstd = lax.rsqrt(variance + epsilon * prescale * prescale)
    return ExactStatistics(shift, prescale, mean, variance, rstd)


def find_shift_and_prescale(
    samples: Samples, x: Array, epsilon: Array, center: bool
) -> tuple[Array, Array]:
    """xhat depends on neither, so code that JAX differentiates may treat them as constants."""
    maximum = samples.max(x)
    minimum = samples.min(x)
    zero = jnp.zeros_like(maximum)
    # Of the points in [minimum, maximum] this is nearest zero. Subtracting it removes a common
    # offset, makes a constant sample exactly zero, and can neither overflow nor enlarge a value.
    shift = jnp.minimum(jnp.maximum(minimum, zero), maximum) if center else zero
    magnitude = jnp.maximum(maximum - shift, shift - minimum)
    return shift, compute_prescale(jnp.maximum(magnitude, jnp.sqrt(epsilon)))


def compute_prescale(magnitude: Array) -> Array:
    """2 ** -floor(log2(magnitude)), kept a normal number. Multiplying by it is exact."""
    info = jnp.finfo(magnitude.dtype)
    magnitude = jnp.minimum(jnp.maximum(magnitude, info.tiny), 1 / info.tiny)
    bits = lax.bitcast_convert_type(magnitude, jnp.dtype(f"int{info.bits}"))
    exponent = bits & (-1 << info.nmant)
    doubled_bias = 2 * (info.maxexp - 1) << info.nmant
    return lax.bitcast_convert_type(doubled_bias - exponent, magnitude.dtype)


def find_shift_and_magnitude(
    minimum: Array, maximum: Array, epsilon: Array, center: bool
) -> tuple[Array, Array]:
    """Returns the shift of each sample, and the magnitude of `x - shift` or of sqrt(epsilon)."""
    zero = jnp.zeros_like(maximum)
    shift = jnp.minimum(jnp.maximum(minimum, zero), maximum) if center else zero
    magnitude = jnp.maximum(maximum - shift, shift - minimum)
    magnitude = jnp.maximum(magnitude, jnp.sqrt(epsilon))
    tiny = jnp.finfo(magnitude.dtype).tiny
    return shift, jnp.minimum(jnp.maximum(magnitude, tiny), 1 / tiny)
