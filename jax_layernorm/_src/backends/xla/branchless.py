"""Statistics for accelerators, where a branch would make the device wait for the host.

Each form reads x as few times as XLA's fusions allow, and is as accurate as the exact statistics.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.xla import merging
from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core import equations, statistics

# x is multiplied by this first, so that differences of differences cannot overflow and the
# reciprocal of a standard deviation is never subnormal.
PRESCALE = 1 / 8


class Statistics(NamedTuple):
    """Of x * PRESCALE. XLA reads all three wherever it recomputes xhat, so they are few."""

    prescaled_rstd: Array
    shift: Array | None = None  # None, like `mean`, for samples that are not centred
    mean: Array | None = None  # of x * PRESCALE - shift

    @property
    def rstd(self) -> Array:
        return self.prescaled_rstd * PRESCALE

    def standardize(self, samples: MaskedSamples, x: Array) -> Array:
        rstd, shift, mean = (0 if field is None else samples.broadcast(field) for field in self)
        xhat: Array = equations.standardize(x * PRESCALE - shift, mean, rstd)
        return xhat


def get_scales(dtype: jnp.dtype, has_moderate_epsilon: bool) -> tuple[float, ...]:
    """Squares are summed at each scale: 1, one against overflow, and one against underflow.

    The last is needed only if epsilon is too small to hide the squares that underflow.
    """
    step = 2.0 ** (jnp.finfo(dtype).maxexp * 3 // 4)
    return (1.0, 1 / step) if has_moderate_epsilon else (1.0, 1 / step, step)


def merge_rows(
    samples: MaskedSamples, x: Array, epsilon: Array, scales: tuple[float, ...]
) -> Statistics:
    """One reduction, which a GPU fuses into the producer of x, as it does Flax's two sums."""
    weights = samples.apply_mask(jnp.ones_like(x))
    moments = merging.reduce_moments(
        samples.apply_mask(x * PRESCALE), weights, samples.axes, scales
    )
    rstd = _compute_rstd(samples, moments.m2, epsilon, scales)
    return Statistics(rstd, moments.shift, moments.mean)


def sum_squares(
    samples: MaskedSamples, x: Array, epsilon: Array, scales: tuple[float, ...]
) -> Statistics:
    """One pass, for samples that are not centred."""
    scaled = [samples.apply_mask(x * (PRESCALE * scale)) for scale in scales]
    m2 = samples.sum_each([values * values for values in scaled])
    return Statistics(_compute_rstd(samples, m2, epsilon, scales))


def _compute_rstd(
    samples: MaskedSamples, m2: Sequence[Array], epsilon: Array, scales: tuple[float, ...]
) -> Array:
    """From the sum of squares at the first scale that neither overflows nor underflows."""
    magnitude = m2[0] + epsilon * PRESCALE**2
    is_finite = jnp.isfinite(magnitude)
    selected_m2 = jnp.where(is_finite, m2[0], m2[1])
    scale = jnp.where(is_finite, jnp.ones((), epsilon.dtype), scales[1])
    if len(scales) > 2:
        is_tiny = magnitude < scales[1]
        # For a huge constant sample, merging an empty part gives inf * 0 at this scale.
        selected_m2 = jnp.where(is_tiny, jnp.fmax(m2[2], 0), selected_m2)
        scale = jnp.where(is_tiny, scales[2], scale)
    # PRESCALE comes last, or an epsilon near the smallest normal number would be flushed to zero.
    scaled_epsilon = epsilon * scale * scale * PRESCALE**2
    return lax.rsqrt(samples.divide_by_count(selected_m2) + scaled_epsilon) * scale


def sum_around_mean(samples: MaskedSamples, x: Array, epsilon: Array) -> Statistics:
    """Two passes of plain reductions, which any compiler can fuse into their producers."""
    x *= PRESCALE
    first = x[tuple(0 if axis in samples.axes else slice(None) for axis in range(x.ndim))]
    distance = x - samples.broadcast(first)
    # Dividing each term keeps the sum finite. For a constant sample this mean is exact.
    shift = first + jnp.sum(samples.divide_by_count(distance), samples.axes)
    magnitude = jnp.maximum(jnp.max(jnp.abs(distance), samples.axes), jnp.sqrt(epsilon))
    scale = statistics.compute_prescale(magnitude)

    deviation = (x - samples.broadcast(shift)) * samples.broadcast(scale)
    mean = samples.mean(deviation)
    variance = samples.mean(deviation * deviation) - mean * mean
    rstd = lax.rsqrt(variance + epsilon * scale * scale * PRESCALE**2) * scale
    return Statistics(rstd, shift, mean / scale)


def standardize_rows(x: Array, epsilon: Array, center: bool) -> Array:
    """xhat along the last axis, for a moderate epsilon. It keeps no statistics.

    Each step combines x with one reduction of x. XLA fuses a chain of such steps into one GPU
    kernel that holds the row in registers, as it does Flax's RMSNorm.
    """
    if center:
        x *= PRESCALE
        epsilon *= PRESCALE**2
        x -= jnp.max(x, -1, keepdims=True)
    # Only a row whose squares might overflow is scaled down. Beside its variance epsilon is zero.
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 16)
    x *= jnp.minimum(limit / jnp.max(jnp.abs(x), -1, keepdims=True), 1)
    if center:
        x -= jnp.mean(x, -1, keepdims=True)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
