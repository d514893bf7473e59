"""The form of the statistics for CPUs, which usually reads x once instead of three times.

The *fast path* takes the variance as `mean(x**2) - mean(x)**2`. A check on those two means shows
whether that is accurate. If any sample fails it, a branch to the *slow path* computes the exact
statistics, and uses them for the samples that failed.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.xla.rounding import upcast_x
from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.core.statistics import ExactStatistics

# Centred samples with fewer features than this go straight to the slow path. In a batch of such
# samples, some sample usually has a large mean by chance, and would fail the check.
_MIN_FEATURE_COUNT = 16


def compute_checked_statistics(
    samples: MaskedSamples,
    inputs: Inputs[Array],
    epsilon: Array,
    center: bool,
    compute_exact: Callable[[Array, Array], ExactStatistics],
) -> ExactStatistics:
    """Returns the statistics of `inputs.x`.

    Args:
        samples: The division of x into samples.
        inputs: The layer's operands, with x still in its own dtype.
        epsilon: Epsilon without the normalised axes.
        center: Whether the mean is subtracted.
        compute_exact: The slow path. It takes x in the compute dtype, and epsilon.
    """
    feature_count = samples.feature_count
    if center and isinstance(feature_count, int) and feature_count < _MIN_FEATURE_COUNT:
        return compute_exact(upcast_x(inputs), epsilon)

    x, x_copy = _upcast_twice(inputs)
    mean_square = samples.mean(x * x)
    mean = samples.mean(x_copy) if center else jnp.zeros_like(mean_square)
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 8)  # 2**80 for float32
    # The comparison is equivalent to mean**2 < 4 * variance. If it holds, the variance loses under
    # three bits to cancellation.
    has_small_mean = (5 * mean * mean < 4 * mean_square) | (mean == 0)
    is_in_range = (mean_square + epsilon < limit) & (mean_square + epsilon > 1 / limit)
    is_accurate = has_small_mean & is_in_range
    # The forward and the backward pass each trace the `lax.cond` below. XLA merges the two into one
    # only if neither has a constant operand, and epsilon is usually a constant. Storing
    # `is_accurate` in the sign bit of epsilon makes it a run-time value.
    signed_epsilon = jnp.where(is_accurate, -epsilon, epsilon)

    def run_fast_path() -> ExactStatistics:
        zeros = jnp.zeros_like(mean)
        variance = mean_square - mean * mean
        rstd = lax.rsqrt(variance + jnp.abs(signed_epsilon))
        return ExactStatistics(zeros, zeros + 1, mean, variance, rstd)

    def run_slow_path() -> ExactStatistics:
        exact = compute_exact(upcast_x(inputs), jnp.abs(signed_epsilon))
        pairs = zip(run_fast_path(), exact, strict=True)
        return ExactStatistics(*(jnp.where(jnp.signbit(signed_epsilon), *pair) for pair in pairs))

    result: ExactStatistics = lax.cond(is_accurate.all(), run_fast_path, run_slow_path)
    return result


def _upcast_twice(inputs: Inputs[Array]) -> tuple[Array, Array]:
    """Returns x in the compute dtype twice, once for each sum, in forms that XLA does not store.

    XLA writes any computed array that two sums share to memory, which costs a pass.
    """
    x = upcast_x(inputs)
    if x.shape == inputs.x.shape and x.dtype == inputs.x.dtype:
        # With nothing to convert, `upcast_x` only keeps XLA from fusing x's producer into the
        # subtraction of the shift. The sums subtract no shift, so they can read x directly.
        return inputs.x, inputs.x
    if inputs.x.dtype != jnp.bfloat16 or x.shape != inputs.x.shape:
        return x, x
    # Behind barriers of different shapes, XLA cannot tell that the two conversions are equal.
    first = lax.optimization_barrier(inputs.x)
    second = lax.optimization_barrier(inputs.x[None])
    return first.astype(x.dtype), second.astype(x.dtype)[0]
