"""Statistics for CPUs: as accurate as the exact ones, usually in one pass instead of three."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_layernorm._src.backends.xla.rounding import upcast_x
from jax_layernorm._src.backends.xla.samples import MaskedSamples
from jax_layernorm._src.core.operands import Inputs
from jax_layernorm._src.core.statistics import ExactStatistics

# With fewer features, some sample of a batch is off centre by chance, and fails the check.
_MIN_FEATURE_COUNT = 16


def compute_statistics(
    samples: MaskedSamples,
    inputs: Inputs[Array],
    epsilon: Array,
    center: bool,
    compute_exact: Callable[[Array, Array], ExactStatistics],
) -> ExactStatistics:
    """Plain sums of x and its square, and a branch to `compute_exact(x, epsilon)` if they fail."""
    feature_count = samples.feature_count
    if center and isinstance(feature_count, int) and feature_count < _MIN_FEATURE_COUNT:
        return compute_exact(upcast_x(inputs), epsilon)

    x, x_copy = _upcast_twice(inputs)
    mean_square = samples.mean(x * x)
    mean = samples.mean(x_copy) if center else jnp.zeros_like(mean_square)
    limit = 2.0 ** (jnp.finfo(x.dtype).maxexp * 5 // 8)
    # With mean^2 < 4 variance, the variance loses under three bits to cancellation.
    is_centered = (5 * mean * mean < 4 * mean_square) | (mean == 0)
    is_in_range = (mean_square + epsilon < limit) & (mean_square + epsilon > 1 / limit)
    is_accurate = is_centered & is_in_range
    # XLA merges the branches of two equal calls only if neither is passed a constant.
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
    """XLA stores a conversion that two sums share. It cannot tell that these two are equal."""
    x = upcast_x(inputs)
    if (x.shape, x.dtype) == (inputs.x.shape, inputs.x.dtype):
        return inputs.x, inputs.x  # XLA would store upcast_x's select, which only x - shift needs
    if inputs.x.dtype != jnp.bfloat16 or x.shape != inputs.x.shape:
        return x, x
    first = lax.optimization_barrier(inputs.x)
    second = lax.optimization_barrier(inputs.x[None])
    return first.astype(x.dtype), second.astype(x.dtype)[0]
