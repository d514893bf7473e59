"""The forms of the statistics for accelerators, where a branch makes the device wait for the host.

`compute_centered_statistics` and `compute_rms_statistics` read x once, so they cannot measure a
sample's magnitude before they sum its squares. They keep two or three sums instead, in each of
which x is multiplied by a different constant *range factor*. Afterwards they select the sum that
neither overflowed nor underflowed.

`standardize_in_one_fusion` needs no range factors, because it keeps each sample in registers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.xla import merging
from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core import equations

# x is multiplied by this constant first. Then no difference between two elements, or between the
# means of two parts in merging.py, can overflow, and 1 / standard deviation is never subnormal.
PRESCALE = 1 / 8


class OnePassStatistics(NamedTuple):
    """The statistics of `x * PRESCALE`. `shift` and `mean` are None if samples are not centred.

    Every fusion that recomputes xhat reads all fields, so the record holds as few as possible.
    """

    prescaled_rstd: Array
    shift: Array | None = None  # Unlike the shift of ExactStatistics, it includes the prescale.
    mean: Array | None = None  # The mean of x * PRESCALE - shift.

    @property
    def rstd(self) -> Array:
        """The rstd of x itself."""
        return self.prescaled_rstd * PRESCALE

    def standardize(self, samples: MaskedSamples, x: Array) -> Array:
        """Returns xhat for `x`, which is in the compute dtype."""
        fields = [0 if field is None else samples.broadcast(field) for field in self]
        prescaled_rstd, shift, mean = fields
        xhat: Array = equations.standardize(x * PRESCALE - shift, mean, prescaled_rstd)
        return xhat


def get_range_factors(dtype: jnp.dtype, has_moderate_epsilon: bool) -> tuple[float, ...]:
    """Returns 1, a small factor against overflow, and a large factor against underflow.

    The large factor is left out for a moderate epsilon, which outweighs any square that underflows.
    """
    large_factor = 2.0 ** (jnp.finfo(dtype).maxexp * 3 // 4)
    small_factor = 1 / large_factor
    return (1.0, small_factor) if has_moderate_epsilon else (1.0, small_factor, large_factor)


def compute_centered_statistics(
    samples: MaskedSamples, x: Array, epsilon: Array, range_factors: tuple[float, ...]
) -> OnePassStatistics:
    """Returns the statistics of centred samples, from one reduction.

    A GPU fuses that reduction into the producer of x, as it does Flax's two sums.
    """
    weights = samples.apply_mask(jnp.ones_like(x))
    prescaled_x = samples.apply_mask(x * PRESCALE)
    moments = merging.reduce_moments(prescaled_x, weights, samples.axes, range_factors)
    prescaled_rstd = _compute_prescaled_rstd(samples, moments.square_sums, epsilon, range_factors)
    return OnePassStatistics(prescaled_rstd, moments.shift, moments.mean)


def compute_rms_statistics(
    samples: MaskedSamples, x: Array, epsilon: Array, range_factors: tuple[float, ...]
) -> OnePassStatistics:
    """Returns the statistics of samples that are not centred, from plain sums of squares."""
    scaled_copies = [samples.apply_mask(x * (PRESCALE * factor)) for factor in range_factors]
    square_sums = samples.sum_each([values * values for values in scaled_copies])
    return OnePassStatistics(_compute_prescaled_rstd(samples, square_sums, epsilon, range_factors))


def _compute_prescaled_rstd(
    samples: MaskedSamples,
    square_sums: Sequence[Array],
    epsilon: Array,
    range_factors: tuple[float, ...],
) -> Array:
    """Returns the rstd of `x * PRESCALE`, from whichever of `square_sums` is within range."""
    small_factor = range_factors[1]
    unscaled_total = square_sums[0] + epsilon * PRESCALE**2
    is_finite = jnp.isfinite(unscaled_total)
    square_sum = jnp.where(is_finite, square_sums[0], square_sums[1])
    factor = jnp.where(is_finite, jnp.ones((), epsilon.dtype), small_factor)
    if len(range_factors) > 2:
        is_tiny = unscaled_total < small_factor
        # fmax removes a NaN. At the large factor, merging a huge constant with an empty part
        # computes inf * 0, where the right sum is 0.
        square_sum = jnp.where(is_tiny, jnp.fmax(square_sums[2], 0), square_sum)
        factor = jnp.where(is_tiny, range_factors[2], factor)
    # PRESCALE comes last, or an epsilon near the smallest normal number would be flushed to zero.
    scaled_epsilon = epsilon * factor * factor * PRESCALE**2
    return lax.rsqrt(samples.divide_by_count(square_sum) + scaled_epsilon) * factor


def standardize_in_one_fusion(x: Array, epsilon: Array, center: bool) -> Array:
    """Returns xhat along the last axis, for a moderate epsilon. It keeps no statistics.

    Each step combines x with one reduction of x. XLA fuses a chain of such steps into one GPU
    kernel that holds the row in registers, as it does Flax's RMSNorm.
    """
    if center:
        x *= PRESCALE
        epsilon *= PRESCALE**2
        x -= jnp.max(x, -1, keepdims=True)  # This removes a common offset exactly.
    # Only a row whose squares might overflow is scaled down. Epsilon need not be scaled with it,
    # because it is negligible beside that row's variance either way.
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 16)
    x *= jnp.minimum(limit / jnp.max(jnp.abs(x), -1, keepdims=True), 1)
    if center:
        x -= jnp.mean(x, -1, keepdims=True)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
